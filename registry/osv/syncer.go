package osv

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v7"
	"golang.org/x/sync/semaphore"

	"offing/internal/lib/clock"
)

// shutdownSaveTimeout limits the time that a canceled sync spends storing the records that it has already read.
const shutdownSaveTimeout = 2 * time.Second

// ecosystemSyncer syncs one ecosystem. Syncers fail and recover independently.
type ecosystemSyncer struct {
	*Feed
	activation
	ecosystem Ecosystem
	source    exportSource
	sourceID  string
	clock     *syncClock
	log       *slog.Logger

	current atomic.Pointer[syncState]
	// installMu is held while current is replaced, so that OnChange calls are ordered.
	installMu sync.Mutex

	syncLock        *semaphore.Weighted // guards lastLoggedError
	lastLoggedError string
	firstSync       syncResult

	reloadLock          *semaphore.Weighted // guards rejectedCheckpoints
	rejectedCheckpoints map[string]bool     // names of checkpoints that need not be read again
	// hasReadStore is false until the stored records are known. A checkpoint that is written earlier could omit them.
	hasReadStore atomic.Bool
}

// syncResult is the result of one sync. err is valid once done is closed.
type syncResult struct {
	once sync.Once
	done chan struct{}
	err  error
}

// setOnce does nothing if r already has a result.
func (r *syncResult) setOnce(err error) {
	r.once.Do(func() {
		r.err = err
		close(r.done)
	})
}

// syncState is an index and its checkpoint. It is immutable once installed.
type syncState struct {
	index *Index
	checkpoint
	notLoaded *NotLoadedError // set until a sync has succeeded
}

func (s *ecosystemSyncer) runLoop(ctx context.Context) error {
	select {
	case <-s.started:
	case <-ctx.Done():
		return ctx.Err()
	}
	retry := backoff.NewExponentialBackOff()
	retry.MaxInterval = maxBackoff
	for {
		startedAt := time.Now()
		err := s.syncExport(ctx, nil)
		s.checkExportAge()
		wait := s.options.Refresh
		if _, isShrunk := errors.AsType[*ShrunkError](err); isShrunk {
			wait = min(wait, shrunkRetryDelay)
		} else if err != nil {
			wait = min(wait, retry.NextBackOff())
		} else {
			retry.Reset()
		}
		if !clock.SleepFor(ctx, max(wait-time.Since(startedAt), wait/10)) {
			return ctx.Err()
		}
	}
}

// syncExport applies the change list, and then the archive if necessary. accepted is nil except for Feed.AcceptExport.
func (s *ecosystemSyncer) syncExport(ctx context.Context, accepted *ShrunkError) error {
	if err := s.syncLock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.syncLock.Release(1)
	if err := s.reloadFromStore(ctx); err != nil && ctx.Err() == nil {
		s.log.Warn("cannot read the stored advisories", "cause", err)
	}
	isReloadDue, err := s.syncFromList(ctx)
	if err == nil {
		s.firstSync.setOnce(nil)
	}
	if ctx.Err() == nil && (isReloadDue || accepted != nil) {
		err = s.syncFromArchive(ctx, accepted)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if s.reportResult(err); err != nil {
		err = fmt.Errorf("sync the %s advisories: %w", s.ecosystem.Name, err)
	}
	s.firstSync.setOnce(err)
	return err
}

// syncFromList applies the change list, and reports whether the archive should be read next.
func (s *ecosystemSyncer) syncFromList(ctx context.Context) (isReloadDue bool, err error) {
	u := s.newAttempt(s.clock.startSync())
	err = u.applyChangeList(ctx)
	return errors.Is(err, errArchiveRequired) || u.isProbed && u.isReloadDue(), s.commitAttempt(ctx, u, err)
}

// syncFromArchive reads and applies the archive. While that takes longer than Options.Refresh, it keeps applying the
// change list.
func (s *ecosystemSyncer) syncFromArchive(ctx context.Context, accepted *ShrunkError) error {
	start, progress := s.clock.startSync(), func(int64, int64) {}
	if s.current.Load().notLoaded != nil && s.options.Progress != nil && !s.ecosystem.IsOptional {
		progress = func(done, total int64) { s.options.Progress(s.ecosystem.Name, done, total) }
	}
	timerCtx, stopTimer := context.WithCancel(ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		for clock.SleepFor(timerCtx, s.options.Refresh) {
			_, _ = s.syncFromList(ctx) // applyArchive reads the list again, and reports a failure.
		}
	})
	archive, fingerprint, err := s.loadArchive(ctx, progress)
	stopTimer()
	wg.Wait()
	if err != nil {
		return s.wrapError(archiveName, err)
	}
	u := s.newAttempt(start)
	err = s.commitAttempt(ctx, u, u.applyArchive(ctx, archive, fingerprint, accepted))
	if len(s.current.Load().index.getEncoded()) > 1<<20 {
		debug.FreeOSMemory()
	}
	return err
}

// commitAttempt installs and stores the result of u, which ended with attemptErr, and returns that error. New records
// take effect immediately. The sync time advances only after saveState, so that other replicas can load the data that
// justifies whatever this one releases.
func (s *ecosystemSyncer) commitAttempt(ctx context.Context, u *syncAttempt, attemptErr error) error {
	index, err := u.buildIndex()
	if index == nil || attemptErr != nil && index == u.base.index && !u.reloaded {
		return cmp.Or(err, attemptErr)
	}
	next := *u.base
	next.index, next.Cursor = index, u.syncCursor
	_, next.Newest = findNewest(index.listEntries(), u.start)
	if next.Serial++; index != u.base.index {
		next.Object = newObjectName(u.start)
	}
	if u.isAccepted {
		next.Acceptances++
	}
	installed, _ := s.installState(u.base, &next)

	saved := *installed
	if attemptErr == nil {
		saved.notLoaded = nil
		if syncTime := s.clock.getSyncTime(u.start); syncTime.After(saved.Synced) || saved.Synced.Sub(syncTime) > maxClockSkew {
			saved.Synced = syncTime
		}
	}
	saveCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(shutdownSaveTimeout, cancel) })()
	s.saveState(saveCtx, &saved)
	s.installState(installed, &saved)
	return attemptErr
}

// installState makes next the current state. Unless that is still base, from which next was derived, it merges the two.
// isNew is true if the result has records that its checkpoint lacked, so that it should be stored.
func (s *ecosystemSyncer) installState(base, next *syncState) (installed *syncState, isNew bool) {
	s.installMu.Lock()
	defer s.installMu.Unlock()
	current := s.current.Load()
	if current != base {
		next, isNew = s.mergeStates(*current, *next)
	}
	changed := !next.index.isEqual(current.index)
	if !changed {
		next.index = current.index
	}
	s.current.Store(next)
	s.startSyncs()
	if id := cmp.Or(s.ecosystem.ID, s.ecosystem.Name); next.Cursor.Shrunk != nil {
		s.options.Failures.Set(FailureShrunk, id, next.Cursor.Shrunk.FormatFailure(id))
	} else {
		s.options.Failures.Clear(FailureShrunk, id)
	}
	switch {
	case next.notLoaded != nil:
	case current.notLoaded != nil:
		s.log.Info("advisories loaded", "records", next.index.Len(), "synced", next.Synced)
		if next.index.Len() == 0 {
			s.log.Warn("the OSV export has no records for this ecosystem, so it flags nothing", "source", s.source.getLocation(""))
		}
	case changed:
		names := listChangedPackages(current.index, next.index)
		s.log.Info("advisories changed", "records", next.index.Len(), "packages", len(names))
		if s.options.OnChange != nil {
			s.options.OnChange(s.ecosystem.Name, names)
		}
	}
	return next, isNew
}

// mergeStates returns the later of two states, with the records of the earlier one that it lacks and did not delete.
// So a replica with an older or smaller export removes no record from the others.
func (s *ecosystemSyncer) mergeStates(earlier, later syncState) (merged *syncState, isNew bool) {
	if later.index == nil || earlier.index != nil && earlier.isAfter(later.checkpoint) {
		earlier, later = later, earlier
	}
	if later.Acceptances > earlier.Acceptances {
		return &later, false
	}
	later.Acceptances = earlier.Acceptances
	index, err := later.index.RetainRecords(earlier.index, later.Cursor.Deletions)
	if err != nil {
		s.log.Error("cannot merge the advisories of another replica", "cause", err)
		return &earlier, false
	}
	if index == later.index {
		return &later, false
	}
	if index.Len()-later.index.Len() > getDeletionLimit(index.Len()) {
		later.Cursor.Archive = fileFingerprint{} // The next sync checks whether the export has shrunk.
	}
	later.index, later.Object, later.Newest = index, newObjectName(s.options.Now()), max(later.Newest, earlier.Newest)
	later.Serial++
	return &later, true
}

// reportResult records and logs the result of a sync. It does not log the same error twice in a row.
func (s *ecosystemSyncer) reportResult(err error) {
	s.installMu.Lock()
	state := *s.current.Load()
	if err != nil && state.notLoaded != nil {
		state.notLoaded = &NotLoadedError{Ecosystem: s.ecosystem.Name, Cause: err}
		s.current.Store(&state)
	}
	s.installMu.Unlock()
	errorText := ""
	if err != nil {
		errorText = err.Error()
	}
	switch {
	case errorText == s.lastLoggedError:
	case err == nil:
		s.log.Info("advisories are in sync again")
	case state.notLoaded != nil:
		s.log.Error(state.notLoaded.Error())
	default:
		s.log.Warn("cannot sync the advisories; no version leaves quarantine until a sync succeeds", "cause", err, "synced", state.Synced)
	}
	s.lastLoggedError = errorText
}
