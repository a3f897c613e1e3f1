package auditqueue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gofrs/flock"
)

var errLocked = errors.New("another process holds the lock")

// acquireLock locks the file name in the queue's directory, until the result is closed or the process exits. It makes
// at least one attempt, and returns errLocked once timeout has elapsed or ctx is done.
func (q *Queue) acquireLock(ctx context.Context, name string, timeout time.Duration) (*flock.Flock, error) {
	lock, deadline := flock.New(q.getPath(name)), time.Now().Add(timeout)
	for delay := 50 * time.Microsecond; ; delay = min(2*delay, 20*time.Millisecond) {
		locked, err := lock.TryLock()
		if locked {
			return lock, nil
		}
		if err != nil || ctx.Err() != nil || !time.Now().Before(deadline) {
			return nil, fmt.Errorf("lock %s: %w", lock.Path(), cmp.Or(err, errLocked))
		}
		time.Sleep(delay)
	}
}
