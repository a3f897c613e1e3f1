package audit

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2/maybe"

	"offing/internal/api"
	"offing/storage"
)

const (
	spoolInterval = 250 * time.Millisecond
	// spoolDelay is how long after the last successful Flush the pending events are spooled too.
	spoolDelay = flushInterval + spoolInterval

	lockSuffix   = ".lock"
	writerSuffix = ".id"
	completeFile = "complete"
)

// spool is a copy of the backlog on local disk. Several processes may share root:
//
//	WRITER.lock       locked while the writer runs; its modification time is the checkpoint, before which every event
//	                  is in the store or in the spool
//	WRITER/SEGMENT    a segment, named as in the store
//	WRITER/EXTENT     an extent that is not in the store yet, named as it will be there
//	WRITER/complete   exists if the writer stopped after it had spooled every event
//	WRITER/OTHER.id   empty; the writer has taken over the spool of OTHER, and is to delete its heartbeat
type spool struct {
	root, writer string

	mu   sync.Mutex
	lock *flock.Flock // nil until the directory has been created
	// fileNames has the segments and extents that are in the directory.
	fileNames map[string]bool
}

var errNoSpool = errors.New("there is no state directory")

func (s *spool) getDirectory(writer string) string { return filepath.Join(s.root, writer) }

// createDirectory takes the lock before it creates the directory, so that no other process sees it as abandoned.
func (s *spool) createDirectory() error {
	if s.root == "" {
		return errNoSpool
	}
	if s.lock == nil {
		if err := os.MkdirAll(s.root, 0o700); err != nil {
			return err
		}
		lock := flock.New(s.getDirectory(s.writer) + lockSuffix)
		if _, err := lock.TryLock(); err != nil {
			return err
		}
		s.lock, s.fileNames = lock, map[string]bool{}
	}
	return os.MkdirAll(s.getDirectory(s.writer), 0o700)
}

// syncFiles makes contentByName the directory's segments and extents, and then sets the checkpoint.
func (s *spool) syncFiles(contentByName map[string][]byte, checkpoint time.Time) error {
	err := s.createDirectory()
	if err != nil {
		return err
	}
	for name, content := range contentByName {
		if err == nil && !s.fileNames[name] {
			err = maybe.WriteFile(filepath.Join(s.getDirectory(s.writer), name), content, 0o600)
			s.fileNames[name] = err == nil
		}
	}
	// Obsolete files are removed after a failure too, because that frees space.
	for name := range s.fileNames {
		if _, isCurrent := contentByName[name]; !isCurrent {
			_ = os.Remove(filepath.Join(s.getDirectory(s.writer), name)) // Storing a leftover file again is harmless.
			delete(s.fileNames, name)
		}
	}
	if err != nil {
		return err
	}
	return s.setCheckpoint(checkpoint)
}

func (s *spool) setCheckpoint(t time.Time) error { return os.Chtimes(s.lock.Path(), t, t) }

// spoolContent is what an exited writer left in its directory.
type spoolContent struct {
	segments, extents []segment
	// writers has the exited writer, and those whose spools it had taken over.
	writers    []string
	isComplete bool
}

// takeContent moves the files of an exited writer into this spool. It returns what it moved, even on error.
func (s *spool) takeContent(writer string) (content spoolContent, err error) {
	if err := os.WriteFile(filepath.Join(s.getDirectory(writer), writer+writerSuffix), nil, 0o600); err != nil {
		return content, err
	}
	entries, err := os.ReadDir(s.getDirectory(writer))
	for i := 0; err == nil && i < len(entries); i++ {
		name := entries[i].Name()
		source, destination := filepath.Join(s.getDirectory(writer), name), filepath.Join(s.getDirectory(s.writer), name)
		if seg, isSegment := parseSegment(storage.Object{Key: keyPrefix + name}); isSegment {
			if seg.data, err = os.ReadFile(source); err == nil {
				err = os.Rename(source, destination)
			}
			if err == nil {
				seg.size, s.fileNames[name] = int64(len(seg.data)), true
				content.segments = append(content.segments, seg)
			}
		} else if extent, isExtent := parseExtent(storage.Object{Key: statePrefix + name}); isExtent {
			content.extents, err = append(content.extents, extent), os.Rename(source, destination)
			s.fileNames[name] = err == nil
		} else if id, isWriter := strings.CutSuffix(name, writerSuffix); isWriter && storage.ValidateKey(id) == nil {
			content.writers, err = append(content.writers, id), os.Rename(source, destination)
		}
		content.isComplete = content.isComplete || name == completeFile
	}
	return content, err
}

// removeDirectory deletes the directory and the lock file of writer, and releases lock.
func (s *spool) removeDirectory(writer string, lock *flock.Flock) error {
	if err := errors.Join(os.RemoveAll(s.getDirectory(writer)), lock.Close()); err != nil {
		return err
	}
	_ = os.Remove(lock.Path()) // A lock file without a directory is ignored.
	return nil
}

// spoolEvents copies the backlog and the unstored extents to the spool. If includePending is true, it first seals the pending events.
func (l *Log) spoolEvents(includePending bool) error {
	l.spool.mu.Lock()
	defer l.spool.mu.Unlock()
	l.sealMu.Lock()
	backlog, checkpoint := l.backlog, l.storedThrough
	l.sealMu.Unlock()
	if includePending {
		checkpoint = l.opts.Now()
		backlog = l.sealPending()
	}
	contentByName := map[string][]byte{}
	for i := range backlog {
		contentByName[path.Base(backlog[i].getKey())] = backlog[i].data
	}
	// The extents are read after the backlog, so a segment that has just been stored is in at least one of the two.
	for _, extent := range l.listUnstoredExtents() {
		contentByName[path.Base(formatExtentKey(extent.segment))] = nil
	}
	err := l.spool.syncFiles(contentByName, l.limitToLocalGaps(checkpoint))
	if err != nil && !errors.Is(err, errNoSpool) && includePending && len(backlog) > 0 && l.isStoreBehind() {
		l.opts.Failures.Set(failureSpool, "", fmt.Sprintf("Audit events cannot be written to the store or to local disk (%v), so they are lost if this replica exits. Free disk space, or set state_dir to a writable directory.", err))
	} else {
		l.opts.Failures.Clear(failureSpool, "")
	}
	return err
}

func (l *Log) isStoreBehind() bool {
	l.sealMu.Lock()
	defer l.sealMu.Unlock()
	return time.Since(l.flushedAt) > spoolDelay
}

// recoverSpools moves the spooled segments of exited processes into the backlog.
func (l *Log) recoverSpools() error {
	l.spool.mu.Lock()
	defer l.spool.mu.Unlock()
	if err := l.spool.createDirectory(); err != nil {
		return err
	}
	entries, err := os.ReadDir(l.spool.root)
	for _, entry := range entries {
		if entry.IsDir() && entry.Name() != l.writerID && l.getBacklogSize() < l.opts.Backlog {
			err = errors.Join(err, l.recoverSpool(entry.Name()))
		}
	}
	return err
}

func (l *Log) recoverSpool(writer string) error {
	lock := flock.New(l.spool.getDirectory(writer) + lockSuffix)
	defer lock.Close()
	if isLocked, err := lock.TryLock(); !isLocked {
		return err
	}
	info, err := os.Stat(lock.Path())
	if err != nil {
		return err
	}
	content, err := l.spool.takeContent(writer)
	if errors.Is(err, fs.ErrNotExist) && content.segments == nil {
		return l.spool.removeDirectory(writer, lock) // Another process has just recovered it.
	}
	l.sealMu.Lock()
	l.backlog = slices.Concat(l.backlog, content.segments)
	for i := range content.extents {
		l.addToExtentLocked(&content.extents[i])
	}
	if err == nil && !slices.Contains(l.recoveredWriters, writer) {
		l.recoveredWriters = slices.Concat(l.recoveredWriters, content.writers)
		if g := newGap(api.GapCrash, info.ModTime().UnixMicro(), l.opts.Now().UnixMicro()); !content.isComplete {
			l.addGapLocked(g, g.FormatWarning())
		}
	}
	storedThrough := l.storedThrough
	l.sealMu.Unlock()
	l.recoveryCount.Add(int64(len(content.segments)))
	if err == nil {
		err = l.spool.setCheckpoint(l.limitToLocalGaps(storedThrough))
	}
	if err != nil {
		return err
	}
	return l.spool.removeDirectory(writer, lock)
}

// closeSpool deletes the spool if isStored is true. Otherwise it leaves it for the next process, and marks it as
// complete if it has every event.
func (l *Log) closeSpool(isStored bool) error {
	var err error
	if !isStored {
		err = l.spoolEvents(true)
	}
	l.spool.mu.Lock()
	defer l.spool.mu.Unlock()
	if l.spool.lock == nil {
		return err
	}
	defer l.spool.lock.Close()
	if isStored {
		return l.spool.removeDirectory(l.writerID, l.spool.lock)
	}
	if err != nil || len(l.listLocalGaps()) > 0 {
		return err
	}
	return os.WriteFile(filepath.Join(l.spool.getDirectory(l.writerID), completeFile), nil, 0o600)
}
