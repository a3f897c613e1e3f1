package audit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"offing/internal/api"
	"offing/storage"
)

const (
	flushInterval = 500 * time.Millisecond
	// urgentFlushInterval applies after AddEvents, whose events a client may soon query on another replica.
	urgentFlushInterval = 50 * time.Millisecond
	// commitDelay is how long CommitEvents waits for the store before it uses the spool, and commitTimeout limits the
	// write that it leaves running.
	commitDelay   = 100 * time.Millisecond
	commitTimeout = 20 * time.Second
	// startTimeout limits the wait for the first heartbeat.
	startTimeout = time.Second
)

// CommitEvents records events, and returns once they are in the store or in the spool, so it does not wait for a
// backlog. After an error they remain in memory, and are written when the store recovers.
func (l *Log) CommitEvents(ctx context.Context, events ...api.Event) error {
	l.AddEvents(events...)
	flushed := make(chan error, 1)
	go func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), commitTimeout)
		defer cancel()
		flushed <- l.Flush(ctx)
	}()
	select {
	case err := <-flushed:
		if err == nil || l.spoolEvents(true) == nil {
			return nil
		}
		return err
	case <-time.After(commitDelay):
	}
	if l.spoolEvents(true) == nil {
		return nil
	}
	select {
	case err := <-flushed:
		return err
	case <-ctx.Done():
		return newFlushTimeoutError(ctx)
	}
}

func newFlushTimeoutError(ctx context.Context) error {
	return fmt.Errorf("write the audit log: %w: %w", storage.ErrUnavailable, ctx.Err())
}

// Flush waits until every event and gap recorded so far is in the store.
func (l *Log) Flush(ctx context.Context) error {
	select {
	case l.flushLock <- struct{}{}:
		defer func() { <-l.flushLock }()
	case <-ctx.Done():
		return newFlushTimeoutError(ctx)
	}
	if err := l.flushLocked(ctx); err != nil {
		return fmt.Errorf("write the audit log: %w", err)
	}
	return nil
}

func (l *Log) flushLocked(ctx context.Context) error {
	// Store the existing backlog before sealing, so that the space is free for the pending events.
	l.sealMu.Lock()
	backlog, recoveredWriters := l.backlog, l.recoveredWriters
	l.sealMu.Unlock()
	if err := l.storeSegments(ctx, backlog); err != nil {
		return err
	}
	sealedThrough, sealedAt := l.opts.Now(), time.Now()
	if err := l.storeSegments(ctx, l.sealPending()); err != nil {
		return err
	}
	l.sealMu.Lock()
	gaps := l.unstoredGaps
	l.sealMu.Unlock()
	for _, g := range gaps {
		if err := storage.WriteAll(ctx, l.opts.Store, formatGapKey(g), nil); err != nil {
			return err
		}
	}
	for _, writer := range recoveredWriters {
		if err := l.opts.Store.Delete(ctx, heartbeatPrefix+writer); err != nil {
			return err
		}
	}
	l.sealMu.Lock()
	defer l.sealMu.Unlock()
	l.unstoredGaps, l.recoveredWriters = slices.Clone(l.unstoredGaps[len(gaps):]), l.recoveredWriters[len(recoveredWriters):]
	l.storedThrough, l.flushedAt = sealedThrough, sealedAt
	return nil
}

// storeSegments writes segments, which must be a prefix of the backlog, in order, and removes each from the backlog.
func (l *Log) storeSegments(ctx context.Context, segments []segment) error {
	for _, s := range segments {
		if err := storage.WriteAll(ctx, l.opts.Store, s.getKey(), s.data); err != nil {
			return err
		}
		l.sealMu.Lock()
		l.addToExtentLocked(&s)
		if s.writer == l.writerID {
			l.ownBacklogBytes -= len(s.data)
		}
		if l.backlog = l.backlog[1:]; len(l.backlog) == 0 {
			l.backlog = nil // Release the backing array and the segments that it references.
		}
		l.sealMu.Unlock()
	}
	return nil
}

// StartWriter recovers the events that exited processes left in the spool, and writes the first heartbeat. Call it before
// events are recorded, so that a crash is detected. Run retries whatever fails.
func (l *Log) StartWriter(ctx context.Context) {
	if err := l.recoverSpools(); err != nil && !errors.Is(err, errNoSpool) {
		l.opts.Log.Warn("cannot use the audit spool; check state_dir", "error", err)
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	_ = l.writeHeartbeat(ctx) // The store logs its own failures.
}

// Run flushes, spools, verifies, compacts and prunes the log until ctx is cancelled. Call Close after it returns.
func (l *Log) Run(ctx context.Context) {
	var wg sync.WaitGroup
	// Shutdown can block on the store until the process is killed, so spool first. spoolEvents reports its failures.
	defer func() { wg.Wait(); _ = l.spoolEvents(true) }()
	// Encoding and spooling have their own goroutines, so that a blocked store write delays neither.
	wg.Go(func() {
		for waitForSignal(ctx, nil, l.sealSignal) {
			l.sealPending()
		}
	})
	wg.Go(func() {
		for tick := time.Tick(spoolInterval); waitForSignal(ctx, tick, nil); {
			_ = l.spoolEvents(l.isStoreBehind())
		}
	})
	wg.Go(func() {
		var compactedAt time.Time
		for tick := time.Tick(min(compactionInterval, cmp.Or(l.opts.Retention, compactionInterval))); waitForSignal(ctx, tick, nil); {
			_ = l.recoverSpools() // StartWriter has logged a persistent error.
			if l.isIdle() && time.Since(compactedAt) < idleCompactionInterval {
				continue
			}
			compactedAt = time.Now()
			if err := l.CompactSegments(ctx); err != nil && ctx.Err() == nil && !isStoreUnavailable(err) {
				l.opts.Log.Warn("cannot compact the audit log", "error", err)
			}
		}
	})
	for tick := time.Tick(flushInterval); waitForSignal(ctx, tick, l.flushSignal); {
		delay := urgentFlushInterval
		if l.Flush(ctx) != nil || l.writeHeartbeat(ctx) != nil { // The store logs its own failures.
			delay = flushInterval
		}
		waitForSignal(ctx, time.After(delay), nil)
	}
}

// Close stores the remaining events and deletes the heartbeat. If the store fails, the events stay in the spool.
func (l *Log) Close(ctx context.Context) error {
	err := l.Flush(ctx)
	if err == nil {
		err = l.storeExtents(ctx)
	}
	if err == nil {
		err = l.opts.Store.Delete(ctx, heartbeatPrefix+l.writerID)
	}
	if spoolErr := l.closeSpool(err == nil); err == nil || spoolErr != nil {
		return errors.Join(err, spoolErr)
	}
	return fmt.Errorf("%w; the events are in %s, and are stored at the next start", err, l.spool.root)
}

// waitForSignal waits for tick, wake or cancellation, and reports whether ctx is still active.
func waitForSignal(ctx context.Context, tick <-chan time.Time, wake <-chan struct{}) bool {
	select {
	case <-ctx.Done():
	case <-tick:
	case <-wake:
	}
	return ctx.Err() == nil
}
