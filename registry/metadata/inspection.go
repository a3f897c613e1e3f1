package metadata

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"offing/internal/lib/clock"
	"offing/registry/inspect/content"
	"offing/registry/policy"
	"offing/storage/digest"
)

// maxScanCount limits the scans in the record of one package. A file whose scan was dropped is scanned again.
const maxScanCount = 256

// Scan is the result of reading one archive. It is immutable, and part of the stored format.
type Scan struct {
	// Digest identifies the content that was read, and Version is the content.Version that read it.
	Digest    digest.Digest `json:"digest"`
	Version   int           `json:"version"`
	ScannedAt time.Time     `json:"scanned"`
	// Facts is nil if upstream no longer serves the file.
	Facts *content.Facts `json:"facts,omitempty"`
	// Signals result from comparing the archive with its entry in the index.
	Signals []policy.Signal `json:"signals,omitempty"`
}

func (s Scan) isNewerThan(other Scan) bool { return s.ScannedAt.After(other.ScannedAt) }

// DependencyAge is the result of looking up a dependency. It is part of the stored format.
type DependencyAge struct {
	// FirstPublished is zero if the dependency is private or missing, or has no publish times.
	FirstPublished time.Time `json:"first_published,omitzero"`
	IsMissing      bool      `json:"missing,omitzero"`
	CheckedAt      time.Time `json:"checked"`
}

// FindScan returns the scan of the current content of f.
func (u *UsageStats) FindScan(f *FileRecord) (Scan, bool) {
	scan, ok := u.Scans[f.Name]
	return scan, ok && scan.Digest == f.Digest && scan.Version == content.Version
}

// mergeScans is like mergeMaps, but keeps only the maxScanCount most recent scans.
func mergeScans(base, other map[string]Scan) (map[string]Scan, bool) {
	merged, isChanged := mergeMaps(base, other, Scan.isNewerThan)
	if isChanged && len(merged) > maxScanCount {
		names := slices.SortedFunc(maps.Keys(merged), func(a, b string) int {
			return cmp.Or(merged[b].ScannedAt.Compare(merged[a].ScannedAt), cmp.Compare(a, b))
		})
		for _, name := range names[maxScanCount:] {
			delete(merged, name)
		}
	}
	return merged, isChanged
}

// RecordScan adds the scan of the file called name to the usage statistics of p. It replaces any earlier scan of that
// file, even if the clock has stepped back.
func (s *Store) RecordScan(p *Package, name string, scan Scan) {
	if previous, ok := p.GetUsage().Scans[name]; ok && !scan.isNewerThan(previous) {
		scan.ScannedAt = previous.ScannedAt.Add(time.Nanosecond)
	}
	s.addUsage(p, UsageStats{Scans: map[string]Scan{name: scan}})
}

// RecordDependencyAges adds ages, by dependency name, to the usage statistics of p.
func (s *Store) RecordDependencyAges(p *Package, ages map[string]DependencyAge) {
	s.addUsage(p, UsageStats{DependencyAges: ages})
}

// addUsage merges other into the usage statistics of p, and schedules a save if that changes them.
func (s *Store) addUsage(p *Package, other UsageStats) {
	if p.mergeUsage(other) {
		p.usageRevision.Add(1)
		s.unsaved.addChange(p)
	}
}

// GetFirstPublishTime returns the earliest publish time among the files that satisfy predicate. It returns zero if one
// of them has no publish time and was in the first index that the mirror saw, because that file may have any age.
func (l *FileList) GetFirstPublishTime(predicate func(*FileRecord) bool) (first time.Time) {
	firstSeen := l.GetFirstSeenTime()
	for i := range l.Files {
		switch f := &l.Files[i]; {
		case !predicate(f):
		case f.Published.IsZero() && f.FirstSeen.Equal(firstSeen):
			return time.Time{}
		default:
			first = clock.GetEarliest(first, cmp.Or(f.Published, f.FirstSeen))
		}
	}
	return first
}

// GetFirstSeenTime returns when the mirror first saw a file of the package.
func (l *FileList) GetFirstSeenTime() (first time.Time) {
	for i := range l.Files {
		first = clock.GetEarliest(first, l.Files[i].FirstSeen)
	}
	return first
}
