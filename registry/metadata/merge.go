package metadata

import (
	"cmp"
	"slices"
	"time"

	"offing/internal/lib/clock"
	"offing/registry"
)

// mergeRecords combines two records, either of which may be nil. The record with the higher sequence determines which
// files upstream lists now, and both contribute to the history of each file. If no file of current changes, the result
// has current's FileList.
func mergeRecords(current, other *PackageRecord) *PackageRecord {
	if current == nil || other == nil {
		return cmp.Or(current, other)
	}
	if current.FileList.history != nil {
		return current // The source has already merged the observations of all replicas.
	}
	older, newer := current, other
	if current.Sequence > other.Sequence {
		older, newer = other, current
	}
	merged := *newer
	merged.FileList = mergeFileLists(older, newer.FileList, newer.CheckedAt)
	if slices.Equal(merged.FileList.Files, current.FileList.Files) {
		merged.FileList = current.FileList
	}
	return &merged
}

// mergeFileLists returns newer, which upstream listed at checkedAt, with the history from older. A file that only
// older has is marked as removed, or as unlisted if older is partial.
func mergeFileLists(older *PackageRecord, newer *FileList, checkedAt time.Time) *FileList {
	olderFiles, files := older.FileList.Files, slices.Clone(newer.Files)
	isStillListed := make([]bool, len(olderFiles))
	for i := range files {
		if j, ok := older.FileList.FindFileWithHint(files[i].Name, i); ok {
			files[i].inheritHistory(&olderFiles[j], older.CheckedAt)
			isStillListed[j] = true
		}
	}
	for j, file := range olderFiles {
		switch {
		case isStillListed[j]:
			continue
		case !older.IsPartial:
			file.Removed = cmp.Or(file.Removed, checkedAt)
		case !file.IsUnlisted:
			file.IsUnlisted, file.ProbedAt = true, time.Time{}
		}
		files = append(files, file)
	}
	return &FileList{Files: files}
}

// inheritHistory adds to f the history in older, which is a record of the same file as of olderCheckedAt.
func (f *FileRecord) inheritHistory(older *FileRecord, olderCheckedAt time.Time) {
	f.inheritProbes(older)
	isDigestChanged := f.Digest != "" && older.Digest != "" && f.Digest != older.Digest
	if isDigestChanged && !f.IsReencodable || older.Checksum != "" && f.Checksum != older.Checksum {
		f.Replaced = clock.GetLatest(cmp.Or(f.Replaced, f.FirstSeen), olderCheckedAt)
	} else {
		f.Digest = cmp.Or(f.Digest, older.Digest)
		f.SidecarDigest = cmp.Or(f.SidecarDigest, older.SidecarDigest)
	}
	f.Replaced = clock.GetLatest(f.Replaced, older.Replaced)
	f.FirstSeen = clock.GetEarliest(f.FirstSeen, older.FirstSeen)
	f.Published = cmp.Or(f.Published, older.Published)
	f.PublishTimeQueried = f.PublishTimeQueried || older.PublishTimeQueried
	if !f.Removed.IsZero() {
		f.Removed = clock.GetEarliest(f.Removed, older.Removed)
	}
	if f.Yanked {
		f.YankSeen = clock.GetEarliest(f.YankSeen, older.YankSeen)
	}
}

// fetchResult is the response to one fetch that started at checkedAt, by the local clock.
type fetchResult struct {
	registry.Metadata
	checkedAt time.Time
}

// withConfirmation returns a copy of r, which may be nil, with the times of result.
func (r *PackageRecord) withConfirmation(result fetchResult) *PackageRecord {
	next := &PackageRecord{Sequence: result.ConfirmedAt.UnixNano(), ConfirmedAt: result.ConfirmedAt, CheckedAt: result.checkedAt}
	if r != nil {
		next.Sequence, next.Index, next.FileList, next.IsPartial = max(next.Sequence, r.Sequence+1), r.Index, r.FileList, r.IsPartial
	}
	return next
}

// withUnchangedIndex returns r after upstream has confirmed the index with the hash confirmedHash.
func (r *PackageRecord) withUnchangedIndex(result fetchResult, confirmedHash string) *PackageRecord {
	if r.Index.Hash != confirmedHash || r.IsMissing {
		return r // A newer record from another replica was merged during the fetch.
	}
	next := r.withConfirmation(result)
	if result.Index != nil {
		next.Index.ETag, next.Index.LastModified = result.Index.ETag, result.Index.LastModified
	}
	return next
}

// withMissingPackage returns r after upstream has responded that the package does not exist. Unless isWithdrawn is
// true, the first such response removes no file: it only keeps ConfirmedAt from advancing.
func (r *PackageRecord) withMissingPackage(result fetchResult, isWithdrawn bool) *PackageRecord {
	next := r.withConfirmation(result)
	next.IsMissing, next.IsRemoved = true, isWithdrawn || r.IsMissing
	switch {
	case !next.IsRemoved:
		next.ConfirmedAt = r.ConfirmedAt
	case !r.IsRemoved:
		next.FileList = mergeFileLists(r, &FileList{}, result.checkedAt)
	}
	return next
}

// withHistory returns a copy of r, which may be nil, whose files are those of result.History.
func (r *PackageRecord) withHistory(result fetchResult, sourceRevision uint64) *PackageRecord {
	list := &FileList{history: result.History, sourceRevision: sourceRevision}
	for _, file := range result.History.Files {
		list.Files = append(list.Files, FileRecord{File: file.File, FirstSeen: file.FirstSeen, Removed: file.Removed})
		result.ConfirmedAt = clock.GetLatest(result.ConfirmedAt, file.ConfirmedAt)
	}
	next := r.withConfirmation(result)
	next.FileList = list
	return next
}
