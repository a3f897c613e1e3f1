// Package inspect derives the signals of a package's recent releases, by comparing each with its baseline. It is pure:
// package mirror loads the index, the archives and the dependencies, and package evaluate passes the signals to the policy.
//
// A file parameter in this package is an index into metadata.FileList.Files.
package inspect

import (
	"slices"
	"time"

	"offing/internal/lib/clock"
	"offing/registry"
	"offing/registry/metadata"
)

const (
	day = 24 * time.Hour
	// spareBaselineCount is the number of old releases that are kept below each recent one, in case some are malware.
	spareBaselineCount = 3
	// publisherHistoryLength is the number of old releases whose publishers are not new.
	publisherHistoryLength = 20
)

// Evidence is what one index states about the recent releases of a package and their possible baselines. It is the
// same for every ring, and immutable.
type Evidence struct {
	FileList *metadata.FileList
	// Since is the age start after which a file is recent.
	Since time.Time
	// Releases are in ascending version order.
	Releases []*Release
	// FirstPublished is the time of the package's first release, or zero if it is unknown.
	FirstPublished time.Time
	// ConfusableName is the established package that this one resembles, or empty.
	ConfusableName string

	name            string
	descriptor      *registry.Descriptor
	knownPublishers []string
}

// Release is one version of an Evidence.
type Release struct {
	Version string
	// Files are the files that upstream still lists.
	Files []int
	// IsUndated is true if the release has no publish time and was in the first index that the mirror saw.
	IsUndated bool
	registry.ReleaseMetadata

	// firstAt and lastAt are the earliest and the latest age start of its files.
	firstAt, lastAt time.Time
	// withdrawnAt is when the mirror saw that all its files were yanked or removed, or zero.
	withdrawnAt time.Time
	isAvailable bool
	// idlePeriod and withdrawnVersion are the inputs of the dormant-package and yanked-versions signals.
	idlePeriod       time.Duration
	withdrawnVersion string
}

// NewEvidence returns the evidence on the files of list whose age starts after since. index is the parsed index from
// which list was built, and name is the package's name.
func NewEvidence(d *registry.Descriptor, name string, list *metadata.FileList, index *registry.Index, since time.Time) *Evidence {
	e := &Evidence{
		FileList: list, Since: since, name: name, descriptor: d,
		FirstPublished: list.GetFirstPublishTime(func(*metadata.FileRecord) bool { return true }),
	}
	releases, getMetadata := groupReleases(d, list), newMetadataReader(list, index)
	spareCount := 0
	for i, r := range slices.Backward(releases) {
		switch {
		case len(r.Files) == 0:
			continue
		case r.lastAt.After(since):
			spareCount = spareBaselineCount
			r.withdrawnVersion = findWithdrawnVersion(r, releases[:i])
		case spareCount == 0:
			continue
		default:
			spareCount--
		}
		kept := new(*r) // A copy lets the other releases be freed.
		kept.ReleaseMetadata = mergeMetadata(r.Files, getMetadata)
		if n := len(e.Releases); n > 0 && slices.Equal(e.Releases[n-1].Dependencies, kept.Dependencies) {
			kept.Dependencies = e.Releases[n-1].Dependencies
		}
		e.Releases = append(e.Releases, kept)
	}
	slices.Reverse(e.Releases)
	e.addHistory(releases, getMetadata)
	return e
}

// groupReleases returns every version of list, including the removed ones, in ascending order.
func groupReleases(d *registry.Descriptor, list *metadata.FileList) []*Release {
	versions := make([]string, 0, len(list.Files))
	releasesByVersion, firstSeen := make(map[string]*Release, len(list.Files)), list.GetFirstSeenTime()
	for i := range list.Files {
		f := &list.Files[i]
		r := releasesByVersion[f.Version]
		if r == nil {
			r = &Release{Version: f.Version, IsUndated: true}
			releasesByVersion[f.Version], versions = r, append(versions, f.Version)
		}
		start := f.GetAgeStart()
		r.firstAt, r.lastAt = clock.GetEarliest(r.firstAt, start), clock.GetLatest(r.lastAt, start)
		r.IsUndated = r.IsUndated && f.Published.IsZero() && start.Equal(firstSeen)
		r.withdrawnAt = clock.GetLatest(r.withdrawnAt, clock.GetEarliest(f.Removed, f.YankSeen))
		if f.Removed.IsZero() {
			r.Files, r.isAvailable = append(r.Files, i), r.isAvailable || !f.Yanked
		}
	}
	d.Inspection.SortVersions(versions)
	releases := make([]*Release, len(versions))
	for i, version := range versions {
		releases[i] = releasesByVersion[version]
	}
	return releases
}

// newMetadataReader returns a function that finds a file of list in index, and returns its metadata.
func newMetadataReader(list *metadata.FileList, index *registry.Index) func(file int) registry.ReleaseMetadata {
	return func(file int) registry.ReleaseMetadata {
		// A merged list usually keeps the order of the index.
		name, position := list.Files[file].Name, file
		if position >= len(index.Files) || index.Files[position].Name != name {
			position = slices.IndexFunc(index.Files, func(f registry.File) bool { return f.Name == name })
		}
		if position < 0 {
			return registry.ReleaseMetadata{}
		}
		return index.Document.(registry.ReleaseDocument).GetReleaseMetadata(position)
	}
}

// mergeMetadata returns the metadata of a version, which has provenance or is source only if that is true of all files.
func mergeMetadata(files []int, getMetadata func(int) registry.ReleaseMetadata) registry.ReleaseMetadata {
	merged := getMetadata(files[0])
	for _, file := range files[1:] {
		next := getMetadata(file)
		merged.HasProvenance, merged.IsSource = merged.HasProvenance && next.HasProvenance, merged.IsSource && next.IsSource
	}
	return merged
}

// findWithdrawnVersion returns the established version that preceded r, if it was yanked or removed around the time of
// r or later. lower has the versions below r. A release that is withdrawn soon after its upload is routine.
func findWithdrawnVersion(r *Release, lower []*Release) string {
	for _, previous := range slices.Backward(lower) {
		if r.lastAt.Sub(previous.firstAt) < youngAge {
			continue
		}
		if !previous.isAvailable && r.lastAt.Sub(previous.withdrawnAt) < burstPeriod {
			return previous.Version
		}
		break
	}
	return ""
}

// addHistory sets the fields that depend on the order of publication. It reorders releases.
func (e *Evidence) addHistory(releases []*Release, getMetadata func(int) registry.ReleaseMetadata) {
	slices.SortFunc(releases, func(a, b *Release) int { return a.firstAt.Compare(b.firstAt) })
	countBefore := func(t time.Time) int {
		count, _ := slices.BinarySearchFunc(releases, t, func(r *Release, t time.Time) int { return r.firstAt.Compare(t) })
		return count
	}
	unconfirmedPublishers := map[string]bool{}
	for _, r := range e.Releases {
		// A burst of releases does not end the idle period for its own members.
		if count := countBefore(r.lastAt.Add(-burstPeriod)); count > 0 {
			r.idlePeriod = r.lastAt.Sub(releases[count-1].firstAt)
		}
		if r.Publisher != "" && r.lastAt.After(e.Since) {
			unconfirmedPublishers[r.Publisher] = true
		}
	}
	old := releases[:countBefore(e.Since)]
	for _, r := range slices.Backward(old[max(0, len(old)-publisherHistoryLength):]) {
		if len(unconfirmedPublishers) > 0 && len(r.Files) > 0 {
			publisher := getMetadata(r.Files[0]).Publisher
			e.knownPublishers = append(e.knownPublishers, publisher)
			delete(unconfirmedPublishers, publisher)
		}
	}
}

// IsNewPackage reports whether the package's first release is recent.
func (e *Evidence) IsNewPackage() bool { return e.FirstPublished.After(e.Since) }

// IsEstablished reports whether another package, first published at firstPublished, is old enough for this one to
// imitate it. A zero time means unknown.
func (e *Evidence) IsEstablished(firstPublished time.Time) bool {
	return e.FirstPublished.Sub(firstPublished) >= youngAge
}

// WithConfusableName returns e, or a copy of it, whose ConfusableName is name.
func (e *Evidence) WithConfusableName(name string) *Evidence {
	if name == e.ConfusableName {
		return e
	}
	updated := *e
	updated.ConfusableName = name
	return &updated
}
