package osv

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	// fullReloadInterval is how often the whole archive is read, to detect what the change list omits, such as a record
	// that no longer names the ecosystem.
	fullReloadInterval = 24 * time.Hour
	// Above maxIncrementalChanges, one archive download is cheaper than one request per record.
	maxIncrementalChanges = 2000
	fetchConcurrency      = 8
)

// syncCursor identifies the state of the export that an index reflects.
type syncCursor struct {
	// Source is a hash of the export's location, because the location may contain credentials.
	Source   string          `json:"source"`
	Reloaded time.Time       `json:"reloaded,omitzero"`
	Archive  fileFingerprint `json:"archive,omitzero"`
	List     fileFingerprint `json:"list,omitzero"`
	// Revision is the parserRevision with which the archive was read.
	Revision int `json:"revision,omitzero"`
	// ListChecksum is the CRC-32 of the change list at the last complete sync.
	ListChecksum uint32 `json:"settled,omitzero"`
	// Unreadable lists the IDs of the archive's records that could not be parsed.
	Unreadable []string `json:"unreadable,omitempty"`
	// ArchiveNewest is the latest modification time in any archive so far, in Unix nanoseconds.
	ArchiveNewest int64     `json:"archive_newest,omitzero"`
	Deletions     Deletions `json:"deletions,omitempty"`
	// Shrunk is nil unless the last archive was rejected.
	Shrunk *ShrunkError `json:"shrunk,omitzero"`
}

// errArchiveRequired is the result of an attempt for which the change list was not sufficient.
var errArchiveRequired = errors.New("the archive must be read")

// syncAttempt is one attempt to update an index, from the change list or from the archive. The records that it reads
// are always applied, so that one bad record does not block the others. Unless it reads everything, it removes no
// record and returns an error, and the sync time does not advance.
type syncAttempt struct {
	*ecosystemSyncer
	start time.Time
	base  *syncState // its index is nil before the first load

	syncCursor
	entries    []entry // the result
	modified   bool    // whether entries may differ from base
	isProbed   bool    // whether the source answered the probe
	reloaded   bool    // whether the archive was read
	isAccepted bool    // whether a shrunken export replaced the known records
}

func (s *ecosystemSyncer) newAttempt(start time.Time) *syncAttempt {
	base := s.current.Load()
	return &syncAttempt{ecosystemSyncer: s, start: start, base: base, syncCursor: base.Cursor}
}

// isReloadDue reports whether the archive should be read even though the change list was sufficient.
func (u *syncAttempt) isReloadDue() bool {
	return u.start.Sub(u.Reloaded).Abs() >= fullReloadInterval || u.Revision < parserRevision
}

// applyChangeList fetches the records that the change list shows to be newer than the known ones. It returns
// errArchiveRequired if the export may contain other changes.
func (u *syncAttempt) applyChangeList(ctx context.Context) error {
	archive, err := u.source.probeArchive(ctx)
	if err != nil {
		return u.wrapError(archiveName, err)
	}
	if u.isProbed = true; u.base.index == nil {
		return errArchiveRequired
	}
	isNewSource := u.Source != u.sourceID
	archiveChanged := isNewSource || !archive.isUnchanged(u.Archive)
	known := u.List
	if archiveChanged || len(u.Unreadable) > 0 {
		known = fileFingerprint{}
	}
	list, listFingerprint, err := u.source.readFile(ctx, listName, known, maxListSize)
	switch {
	case errors.Is(err, errNotModified):
		return u.checkExport()
	case errors.Is(err, fs.ErrNotExist):
		list = nil
	case err != nil:
		return errArchiveRequired
	}
	u.entries = u.base.index.listEntries()
	changes, unlistedCount, err := diffChangeList(list, u.entries)
	if err != nil {
		return errArchiveRequired
	}
	// A process that exits before it has read the archive must still apply the newest changes.
	isTruncated := archiveChanged && len(changes) > maxIncrementalChanges
	if isTruncated {
		slices.SortFunc(changes, func(a, b change) int { return cmp.Compare(b.modified, a.modified) })
		changes = changes[:maxIncrementalChanges]
	}
	_, isDirectory := u.source.(dirSource)
	prefersArchive := isNewSource || isDirectory || len(u.Unreadable) > 0 || u.Shrunk != nil
	result := u.fetchChanges(ctx, changes)
	if archiveChanged {
		// The change list replaces a download of the new archive only if it explains the archive's change.
		if prefersArchive || isTruncated || len(changes) == 0 || unlistedCount > getDeletionLimit(len(u.entries)) ||
			len(result.missing) > 0 || result.hasStaleRecord || errors.Is(result.err, errUnreadable) {
			return errArchiveRequired
		}
		if unlistedCount > 0 {
			u.Reloaded = time.Time{} // Only the archive can confirm a deletion.
		}
	}
	return cmp.Or(u.finishSync(result, archive, listFingerprint, crc32.ChecksumIEEE(list)), u.checkExport())
}

// loadArchive downloads and parses the archive. It reports the progress in bytes.
func (s *ecosystemSyncer) loadArchive(ctx context.Context, progress func(done, total int64)) (archiveContents, fileFingerprint, error) {
	// Downloading and parsing each count as half of the progress.
	downloaded := false
	file, fingerprint, err := s.source.openArchive(ctx, func(done, total int64) {
		downloaded = true
		progress(done/2, total)
	})
	if err != nil {
		return archiveContents{}, fingerprint, err
	}
	defer s.source.closeArchive(file)
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return archiveContents{}, fingerprint, err
	}
	var reported int64
	contents, err := readArchive(ctx, s.ecosystem, io.NewSectionReader(file, 0, size), func(done int64) {
		if downloaded {
			done = (size + done) / 2
		}
		reported = max(reported, done)
		progress(reported, size)
	})
	if err == nil {
		progress(size, size)
	}
	return contents, fingerprint, err
}

// applyArchive applies the archive and the changes that are newer than it. Known records that the export lacks are
// removed only if they are within the deletion limit, or if accepted, which may be nil, covers them.
func (u *syncAttempt) applyArchive(ctx context.Context, archive archiveContents, fingerprint fileFingerprint, accepted *ShrunkError) error {
	// OSV has records for every ecosystem. On a first load, there are no known records that would show the loss.
	if u.base.notLoaded != nil && len(archive.entries) == 0 && u.options.Source == DefaultSource {
		return u.wrapError(archiveName, errors.New("the archive has no records"))
	}
	if u.Revision == 0 {
		// Such a cursor has no ArchiveNewest. An archive lags its change list by much less than a day.
		u.ArchiveNewest = max(0, u.base.Newest-int64(fullReloadInterval))
	}
	u.entries, u.modified, u.reloaded = archive.entries, true, true
	u.Source, u.Revision, u.Reloaded, u.Archive, u.List = u.sourceID, parserRevision, u.start, fingerprint, fileFingerprint{}
	if u.Unreadable = slices.Sorted(maps.Keys(archive.unreadable)); len(u.Unreadable) > 0 {
		u.log.Error("cannot read an OSV record", "id", u.Unreadable[0], "cause", archive.unreadable[u.Unreadable[0]], "unreadable", len(u.Unreadable))
	}
	newest, newestPast := findNewest(u.entries, u.start)
	isArchiveOlder := newest < u.ArchiveNewest && len(u.Unreadable) == 0
	isListRead, err := u.applyLaterChanges(ctx, newest, isArchiveOlder)

	known := u.base.index.listEntries()
	c := compareEntries(known, u.entries, u.start)
	// Without the change list, a known record may be newer than the archive only because the archive lags.
	isComplete := isListRead && err == nil
	c.IsOlder = isArchiveOlder || c.IsOlder && isComplete
	u.Shrunk = c.checkShrinkage(u.Deletions, u.start)
	switch {
	case u.Shrunk != nil && err == nil && accepted.CoversError(u.Shrunk):
		u.log.Warn("removed advisories, because the smaller export was accepted", "records", c.MissingCount)
		u.Shrunk, u.Deletions, u.ArchiveNewest, u.isAccepted = nil, nil, newestPast, true
		return nil
	case u.Shrunk != nil || !isComplete:
		c.deletedIDs = nil
	case len(c.deletedIDs) > 0:
		u.log.Warn("removed advisories that the export has deleted", "ids", c.deletedIDs)
	}
	u.Deletions, u.ArchiveNewest = u.Deletions.addIDs(c.deletedIDs, u.start), max(u.ArchiveNewest, newestPast)
	u.entries = retainEntries(known, u.entries, Deletions{}.addIDs(c.deletedIDs, u.start))
	return cmp.Or(err, u.checkExport())
}

// applyLaterChanges adds the changes that the archive lacks to u.entries. archiveNewest is the archive's latest
// modification time. isListRead is false if the change list exists and cannot be read, which is not an error.
func (u *syncAttempt) applyLaterChanges(ctx context.Context, archiveNewest int64, isArchiveOlder bool) (isListRead bool, err error) {
	var changes []change
	list, listFingerprint, err := u.source.readFile(ctx, listName, fileFingerprint{}, maxListSize)
	if err == nil {
		changes, _, err = diffChangeList(list, u.entries)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		u.log.Warn("ignoring OSV's change list", "cause", u.wrapError(listName, err))
		return false, cmp.Or(ctx.Err(), u.checkUnreadable())
	}
	// A known record that is newer than the archive is confirmed by its line. For an older one that the archive lacks,
	// its file shows whether it was deleted, unless the archive lacks too many to request.
	var confirmed []entry
	skipsKnown := isArchiveOlder || len(changes) > maxIncrementalChanges
	changes = slices.DeleteFunc(changes, func(c change) bool {
		e := u.base.index.findEntry([]byte(c.id))
		switch {
		case e == nil || isNewerThan(c.modified, e):
			return false
		case e.getModified() > archiveNewest && !isArchiveOlder && !slices.Contains(u.Unreadable, c.id):
			confirmed = append(confirmed, e)
			return true
		}
		return skipsKnown
	})
	u.entries = mergeEntries(deduplicateByID(confirmed), u.entries)
	return true, u.finishSync(u.fetchChanges(ctx, changes), u.Archive, listFingerprint, crc32.ChecksumIEEE(list))
}

// checkExport returns u.Shrunk as an error.
func (u *syncAttempt) checkExport() error {
	if u.Shrunk == nil {
		return nil
	}
	return u.wrapError(archiveName, u.Shrunk)
}

// fetchResult is the outcome of fetchChanges.
type fetchResult struct {
	missing        []change // changes whose record file does not exist
	hasStaleRecord bool     // some record was older than its line in the list
	err            error
}

// fetchChanges fetches the record file of each change and merges it into u.entries.
func (u *syncAttempt) fetchChanges(ctx context.Context, changes []change) (result fetchResult) {
	entries, errs := make([]entry, len(changes)), make([]error, len(changes))
	var budget entryBudget
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(fetchConcurrency)
	for i, c := range changes {
		if ctx.Err() != nil {
			errs[i] = ctx.Err()
			continue
		}
		group.Go(func() error {
			if entries[i], errs[i] = u.fetchRecord(ctx, c.id); errs[i] == nil {
				return budget.addEntry(entries[i])
			}
			// An error response affects only this record. Any other failure cancels the remaining requests.
			if _, hasResponse := errors.AsType[statusError](errs[i]); hasResponse ||
				slices.ContainsFunc([]error{fs.ErrNotExist, errUnreadable, errCorrupt, errTooLarge}, func(e error) bool { return errors.Is(errs[i], e) }) {
				return nil
			}
			return errs[i]
		})
	}
	result.err = group.Wait()
	for i, c := range changes {
		switch {
		case errors.Is(errs[i], fs.ErrNotExist):
			result.missing = append(result.missing, c)
		case errs[i] != nil:
			result.err = cmp.Or(result.err, errs[i])
		case isNewerThan(c.modified, entries[i]):
			result.hasStaleRecord = true
		default:
			u.Unreadable = slices.DeleteFunc(slices.Clone(u.Unreadable), func(id string) bool { return id == c.id })
		}
	}
	if entries = slices.DeleteFunc(entries, func(e entry) bool { return e == nil }); len(entries) > 0 {
		u.entries, u.modified = mergeEntries(u.entries, deduplicateByID(entries)), true
	}
	return result
}

func (u *syncAttempt) fetchRecord(ctx context.Context, id string) (entry, error) {
	name := id + ".json"
	raw, _, err := u.source.readFile(ctx, name, fileFingerprint{}, maxRecordSize)
	if err != nil {
		return nil, u.wrapError(name, err)
	}
	r, err := readRecord(u.ecosystem, raw)
	if err == nil && r.id != id {
		err = fmt.Errorf("%w: the file contains the record %q", errUnreadable, r.id)
	}
	if err != nil {
		return nil, u.wrapError(name, err)
	}
	return r.encodeEntry(u.ecosystem.Name), nil
}

// finishSync returns an error unless the sync is complete. If it is, finishSync records the fingerprints that let the
// next sync skip unchanged files.
func (u *syncAttempt) finishSync(result fetchResult, archive, list fileFingerprint, listSum uint32) error {
	u.List = fileFingerprint{}
	if err := cmp.Or(result.err, u.checkUnreadable()); err != nil {
		return err
	}
	// A listed record with no file was either removed, if the archive is newer than the list, or is not exported yet,
	// if the list is newer.
	var newest int64
	if len(result.missing) > 0 {
		newest, _ = findNewest(u.entries, u.start)
	}
	for _, c := range result.missing {
		if c.isNew && c.modified > max(newest, u.base.Newest) && u.base.index.findEntry([]byte(c.id)) == nil && listSum != u.ListChecksum {
			return fmt.Errorf("%s lists %s, which is not in %s and has no file of its own: complete the export, or remove the list",
				u.source.getLocation(listName), c.id, archiveName)
		}
	}
	u.Archive, u.ListChecksum = archive, listSum
	if !result.hasStaleRecord {
		u.List = list
	}
	return nil
}

func (u *syncAttempt) checkUnreadable() error {
	if len(u.Unreadable) == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w %q (%d in total): use a copy of the export in which it is fixed or omitted",
		u.source.getLocation(archiveName), errUnreadable, u.Unreadable[0], len(u.Unreadable))
}

func (s *ecosystemSyncer) wrapError(name string, err error) error {
	if name == archiveName && errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("the export has no %s advisories: %s: %w", s.ecosystem.Name, s.source.getLocation(name), err)
	}
	return fmt.Errorf("%s: %w", s.source.getLocation(name), err)
}

// buildIndex returns the resulting index, which is that of u.base if no record changed. Until a sync has succeeded,
// records count as known since their publication.
func (u *syncAttempt) buildIndex() (*Index, error) {
	base := u.base.index
	if !u.modified {
		return base, nil
	}
	now, known := u.start.UnixNano(), base.listEntries()
	data := encodeIndex(u.ecosystem.Name, u.entries, func(e entry) int64 {
		for len(known) > 0 && bytes.Compare(known[0].getID(), e.getID()) < 0 {
			known = known[1:]
		}
		switch {
		case !e.isLive():
			return 0
		case len(known) > 0 && bytes.Equal(known[0].getID(), e.getID()) && known[0].isLive():
			return known[0].getSince()
		case u.base.notLoaded != nil:
			return min(e.getSince(), now)
		}
		return now
	})
	u.entries = nil
	if bytes.Equal(data, base.getEncoded()) {
		return base, nil
	}
	return openIndex(u.ecosystem, data)
}
