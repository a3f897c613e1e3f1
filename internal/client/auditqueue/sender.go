package auditqueue

import (
	"context"
	"errors"
	"os/exec"
	"time"
)

const (
	// senderIdleTimeout is how long a sender waits for more events, so that a burst of calls starts only one process.
	senderIdleTimeout  = 2 * time.Second
	senderPollInterval = 100 * time.Millisecond
	flushTimeout       = 30 * time.Second
	bufferFlushTimeout = 250 * time.Millisecond
)

// StartSender arranges delivery of the queued events for a process that is about to exit. Unless a sender is running,
// it starts the command from newCommand in the background; that command must call RunSender. StartSender itself
// contacts the mirror only for events that are buffered in memory, for at most bufferFlushTimeout.
func (q *Queue) StartSender(newCommand func() (*exec.Cmd, error)) error {
	var bufferErr error
	q.mu.Lock()
	buffered := len(q.buffered)
	q.mu.Unlock()
	if buffered > 0 {
		ctx, cancel := context.WithTimeout(context.Background(), bufferFlushTimeout)
		defer cancel()
		if bufferErr = q.flushBuffer(ctx); !q.hasPendingFiles() {
			return bufferErr
		}
	}
	lock, err := q.acquireLock(context.Background(), senderLock, 0)
	if errors.Is(err, errLocked) {
		return bufferErr
	} else if err != nil {
		return errors.Join(bufferErr, err)
	}
	lock.Close()
	command, err := newCommand()
	if err == nil {
		command.SysProcAttr = getDetachedProcAttr()
		err = command.Start()
	}
	return errors.Join(bufferErr, err)
}

// RunSender flushes events as they arrive, until no flush has succeeded for senderIdleTimeout. It returns immediately
// if another sender is running.
func (q *Queue) RunSender(ctx context.Context) error {
	for {
		lock, err := q.acquireLock(context.Background(), senderLock, 0)
		if errors.Is(err, errLocked) {
			return nil
		} else if err != nil {
			return err
		}
		for last := time.Now(); time.Since(last) < senderIdleTimeout && ctx.Err() == nil; time.Sleep(senderPollInterval) {
			if !q.hasPendingFiles() {
				continue
			}
			attemptCtx, cancel := context.WithTimeout(ctx, flushTimeout)
			if err = q.FlushEvents(attemptCtx); err == nil {
				last = time.Now()
			}
			cancel()
		}
		lock.Close()
		// A process that added an event while the lock was held did not start a sender, so check again.
		if err != nil || ctx.Err() != nil || !q.hasPendingFiles() {
			return err
		}
	}
}
