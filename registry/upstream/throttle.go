package upstream

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"offing/internal/lib/clock"
)

const (
	// maxThrottleWait limits the time that one request waits for a rate limit. It is below the 30 s after which cargo
	// and uv give up.
	maxThrottleWait = 20 * time.Second
	// Without Retry-After, the pause starts at minPause and doubles up to maxPause while upstream accepts no request.
	minPause = 200 * time.Millisecond
	maxPause = 4 * time.Second
	// throttleResetInterval is the time after the end of the last pause at which concurrency is unlimited again.
	throttleResetInterval = time.Minute
)

// throttle adapts one kind of request to the rate limit of one host. A rejection pauses the requests and halves their
// concurrency, and each accepted request raises it again. A request counts as in flight until its response header
// arrives. The zero value is unlimited.
type throttle struct {
	mu       sync.Mutex
	inFlight int
	// concurrency is zero while it is unlimited.
	concurrency float64
	// generation counts the reductions of concurrency. Requests that were in flight together cause only one.
	generation int
	// released is closed when a request ends. It is nil while no request is waiting.
	released chan struct{}

	pausedUntil time.Time
	rejection   StatusError
	// rejectedSince is the time of the first rejection after the last accepted request, or zero. pause is the last
	// pause that was chosen since then.
	rejectedSince time.Time
	pause         time.Duration
}

// acquireSlot blocks until a request may be sent, and returns the generation to pass to releaseSlot. It returns the
// last rejection as a *StatusError if that would take longer than maxThrottleWait, counted from startedAt or from
// rejectedSince. So once upstream has rejected every request for that long, no request waits.
func (t *throttle) acquireSlot(ctx context.Context, startedAt time.Time) (generation int, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for {
		now := time.Now()
		if t.concurrency > 0 && now.Sub(t.pausedUntil) > throttleResetInterval {
			t.concurrency, t.rejectedSince, t.pause = 0, time.Time{}, 0
		}
		isPaused := now.Before(t.pausedUntil)
		if !isPaused && (t.concurrency == 0 || t.inFlight < int(t.concurrency)) {
			t.inFlight++
			return t.generation, nil
		}
		deadline := clock.GetEarliest(startedAt, t.rejectedSince).Add(maxThrottleWait)
		if !now.Before(deadline) || t.pausedUntil.After(deadline) {
			rejection := t.rejection
			if rejection.RetryAfter = t.pausedUntil.Sub(now); !isPaused {
				rejection.RetryAfter = time.Second
			}
			return 0, &rejection
		}
		if isPaused {
			deadline = t.pausedUntil
		}
		if err := t.waitLocked(ctx, deadline); err != nil {
			return 0, err
		}
	}
}

// waitLocked unlocks t.mu until deadline, the end of a request or the end of ctx.
func (t *throttle) waitLocked(ctx context.Context, deadline time.Time) error {
	if t.released == nil {
		t.released = make(chan struct{})
	}
	released := t.released
	t.mu.Unlock()
	defer t.mu.Lock()
	select {
	case <-released:
	case <-time.After(time.Until(deadline)):
	case <-ctx.Done():
	}
	return ctx.Err()
}

// releaseSlot ends a request. rejection is nil unless upstream has rate limited it.
func (t *throttle) releaseSlot(generation int, rejection *StatusError) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if rejection != nil {
		t.recordRejectionLocked(generation, *rejection)
	} else if t.concurrency > 0 {
		t.concurrency, t.rejectedSince, t.pause = t.concurrency+1/t.concurrency, time.Time{}, 0
	}
	t.inFlight--
	if t.released != nil {
		close(t.released)
		t.released = nil
	}
}

func (t *throttle) recordRejectionLocked(generation int, rejection StatusError) {
	now, delay := time.Now(), rejection.RetryAfter
	if generation == t.generation {
		t.generation++
		t.concurrency = max(1, float64(t.inFlight)/2)
		t.pause = min(max(2*t.pause, minPause), maxPause)
		if delay == 0 {
			delay = t.pause + rand.N(t.pause/4) // The jitter keeps replicas from retrying together.
		}
	}
	t.rejection, t.rejectedSince = rejection, clock.GetEarliest(t.rejectedSince, now)
	t.pausedUntil = clock.GetLatest(t.pausedUntil, now.Add(delay))
}
