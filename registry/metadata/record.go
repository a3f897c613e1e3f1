package metadata

import (
	"slices"
	"strings"
	"sync"
	"time"

	"offing/registry"
	"offing/registry/policy"
	"offing/storage/digest"
)

// PackageRecord is everything that the mirror knows about one package from upstream. Downloads are evaluated from the
// record alone, without the index. A record is immutable, and any two merge, so replicas share them without a lock.
// It is part of the stored format.
type PackageRecord struct {
	// Sequence orders the records of a package. It follows the clock, but never decreases.
	Sequence int64 `json:"sequence"`
	// ConfirmedAt is when upstream last confirmed the file list, by the earlier of the two clocks.
	ConfirmedAt time.Time `json:"confirmed"`
	// CheckedAt is when upstream last responded, by the local clock.
	CheckedAt time.Time `json:"checked"`
	// IsMissing is true if upstream's last response said that the package does not exist. IsRemoved is true once that
	// has been confirmed.
	IsMissing bool `json:"missing,omitzero"`
	IsRemoved bool `json:"gone,omitzero"`
	// IsPartial is true if the source is a registry.FileSource. IsMissing then concerns only the index.
	IsPartial bool `json:"partial,omitzero"`
	// Index describes the stored copy of upstream's index. It is zero if the source supplies a registry.History, and
	// in a partial record whose index is missing or has not been needed.
	Index registry.IndexInfo `json:"index"`
	// FileList keeps its address until a file changes, so caches compare it by pointer.
	FileList *FileList `json:"listing"`
}

// FileList has every file that upstream has ever listed: the files of the latest index in its order, followed by the
// removed files. It is immutable.
type FileList struct {
	Files []FileRecord `json:"files"`

	// history is the authoritative origin of Files, to which its files are parallel. It is nil for a list that was
	// merged or read from the store. sourceRevision is the source's revision at that time.
	history        *registry.History
	sourceRevision uint64

	indexOnce   sync.Once
	indexByName map[string]int32
}

// FileRecord is one file and the times at which the mirror observed its changes.
type FileRecord struct {
	registry.File
	FirstSeen time.Time `json:"first_seen"`
	Replaced  time.Time `json:"replaced,omitzero"`
	Removed   time.Time `json:"removed,omitzero"`
	YankSeen  time.Time `json:"yank_seen,omitzero"`
	// PublishTimeQueried is true once a registry.PublishTimeSource has been queried for this file, or a probe has found it.
	PublishTimeQueried bool `json:"asked,omitzero"`
	// In a partial record, IsUnlisted is true if the index omits the file, and ProbedAt is when upstream last answered a
	// request about it. ProbedAt is reset when the index drops the file.
	IsUnlisted bool      `json:"unlisted,omitzero"`
	ProbedAt   time.Time `json:"probed,omitzero"`
}

// FileRef identifies a file of a FileList, or its sidecar.
type FileRef struct {
	Index     int
	IsSidecar bool
}

// MinValidTime precedes every registry. An earlier publish time is a placeholder.
var MinValidTime = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

// normalizeTime returns t in UTC, or zero if t is not a plausible publish time.
func normalizeTime(t time.Time) time.Time {
	if t.Before(MinValidTime) || t.Year() > 9000 {
		return time.Time{}
	}
	return t.UTC()
}

// newFileList returns the list of files as if all of them were first seen at seenAt.
func newFileList(files []registry.File, seenAt time.Time) *FileList {
	list := &FileList{Files: make([]FileRecord, len(files))}
	for i, file := range files {
		file.Published = normalizeTime(file.Published)
		list.Files[i] = FileRecord{File: file, FirstSeen: seenAt}
		if file.Yanked {
			list.Files[i].YankSeen = seenAt
		}
	}
	return list
}

// FindFile returns the index of the file called name.
func (l *FileList) FindFile(name string) (int, bool) {
	l.indexOnce.Do(func() {
		l.indexByName = make(map[string]int32, len(l.Files))
		for i := range l.Files {
			l.indexByName[l.Files[i].Name] = int32(i)
		}
	})
	i, ok := l.indexByName[name]
	return int(i), ok
}

// FindFileWithHint is like FindFile, but builds no lookup table if the file is at likelyIndex.
func (l *FileList) FindFileWithHint(name string, likelyIndex int) (int, bool) {
	if likelyIndex < len(l.Files) && l.Files[likelyIndex].Name == name {
		return likelyIndex, true
	}
	return l.FindFile(name)
}

// FindFileOrSidecar is like FindFile, but name may have the file's sidecar suffix.
func (l *FileList) FindFileOrSidecar(name string) (FileRef, bool) {
	if i, ok := l.FindFile(name); ok {
		return FileRef{Index: i}, true
	}
	dot := max(strings.LastIndexByte(name, '.'), 0)
	i, ok := l.FindFile(name[:dot])
	return FileRef{Index: i, IsSidecar: true}, ok && l.Files[i].Sidecar == name[dot:]
}

// ContainsFunc reports whether any file satisfies predicate.
func (l *FileList) ContainsFunc(predicate func(*FileRecord) bool) bool {
	for i := range l.Files {
		if predicate(&l.Files[i]) {
			return true
		}
	}
	return false
}

// GetHistory returns the source's history of the package, or the zero value if it supplies none.
func (l *FileList) GetHistory() registry.History {
	if l.history == nil {
		return registry.History{}
	}
	return *l.history
}

// GetFileHistory returns what the source states about the file called name, or nil if it supplies no history of it.
func (l *FileList) GetFileHistory(name string) *registry.FileHistory {
	if l.history != nil {
		if i, ok := l.FindFile(name); ok {
			return &l.history.Files[i]
		}
	}
	return nil
}

// estimateSize returns the approximate memory use of the list, its evaluations and its evidence, in bytes.
func (l *FileList) estimateSize() int64 {
	const bytesPerFile = 620
	size := len(l.Files) * bytesPerFile
	for i := range l.Files {
		f := &l.Files[i]
		size += len(f.Name) + len(f.Version) + len(f.Location) + len(f.Digest) + len(f.Checksum) + len(f.SidecarDigest)
	}
	return int64(size)
}

// GetDigest returns the digest of the file or of its sidecar. It is empty if it is unknown.
func (f *FileRecord) GetDigest(isSidecar bool) digest.Digest { return *f.getDigestField(isSidecar) }

func (f *FileRecord) getDigestField(isSidecar bool) *digest.Digest {
	if isSidecar {
		return &f.SidecarDigest
	}
	return &f.Digest
}

// GetAgeStart returns the time from which the file's age is counted.
func (f *FileRecord) GetAgeStart() time.Time {
	facts := policy.Facts{Published: f.Published, FirstSeen: f.FirstSeen, Replaced: f.Replaced}
	return facts.GetAgeStart()
}

// withEditedFiles returns a copy of r in which edit has been applied to each file.
func (r *PackageRecord) withEditedFiles(edit func(*FileRecord)) *PackageRecord {
	edited := *r
	edited.FileList = &FileList{Files: slices.Clone(r.FileList.Files)}
	for i := range edited.FileList.Files {
		edit(&edited.FileList.Files[i])
	}
	return &edited
}
