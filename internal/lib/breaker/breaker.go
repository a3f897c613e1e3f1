// Package breaker is a circuit breaker. It tracks whether a dependency is
// failing, so that callers can skip waiting for it and retry with backoff.
package breaker

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v7"
)

const (
	initialRetryInterval = 100 * time.Millisecond
	maxRetryInterval     = 8 * time.Second
)

// ErrTimeout is the failure that StartTimeout records.
var ErrTimeout = errors.New("no response within the timeout")

var errUnspecified = errors.New("the dependency is failing")

// Breaker is failing from a recorded failure until the next RecordSuccess. The zero
// value is healthy, and it is safe for concurrent use.
type Breaker struct {
	// failure is nil while healthy. It is written under mu and read without it.
	failure atomic.Pointer[error]

	mu          sync.Mutex
	failed      chan struct{} // closed while failing; created on first use
	backoff     *backoff.ExponentialBackOff
	nextAttempt time.Time
	timeout     *time.Timer // set from StartTimeout until the next success
}

// New returns a healthy Breaker.
func New() *Breaker { return &Breaker{} }

// IsFailing reports whether a failure was recorded after the last success.
func (b *Breaker) IsFailing() bool { return b.failure.Load() != nil }

// Err returns the most recent failure, or nil while healthy. It does not lock.
func (b *Breaker) Err() error {
	if failure := b.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// GetFailureChannel returns a channel that is closed if the breaker is failing, or
// when it next fails.
func (b *Breaker) GetFailureChannel() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.getChannelLocked()
}

func (b *Breaker) getChannelLocked() chan struct{} {
	if b.failed == nil {
		b.failed = make(chan struct{})
	}
	return b.failed
}

// RecordFailure is RecordError for callers that do not use Err.
func (b *Breaker) RecordFailure() (wasHealthy bool) { return b.RecordError(errUnspecified) }

// RecordError records err, which must not be nil. It reports whether the
// breaker was healthy, so that callers can log an outage once.
func (b *Breaker) RecordError(err error) (wasHealthy bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.recordFailureLocked(err)
}

func (b *Breaker) recordFailureLocked(err error) bool {
	if b.failure.Swap(&err) != nil {
		return false
	}
	b.backoff = backoff.NewExponentialBackOff()
	b.backoff.InitialInterval, b.backoff.MaxInterval = initialRetryInterval, maxRetryInterval
	b.backoff.Reset()
	b.nextAttempt = time.Now().Add(b.backoff.NextBackOff())
	close(b.getChannelLocked())
	return true
}

// RecordSuccess makes the breaker healthy and cancels StartTimeout. It reports
// whether the breaker was failing.
func (b *Breaker) RecordSuccess() (wasFailing bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.recordSuccessLocked()
}

func (b *Breaker) recordSuccessLocked() bool {
	if b.timeout != nil {
		b.timeout.Stop()
		b.timeout = nil
	}
	if b.failure.Swap(nil) == nil {
		return false
	}
	b.failed = nil
	return true
}

// AllowAttempt reports whether optional work should contact the dependency now:
// always while healthy, and once per backoff interval while failing.
func (b *Breaker) AllowAttempt() bool {
	if !b.IsFailing() {
		return true
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if time.Now().Before(b.nextAttempt) {
		return false
	}
	b.nextAttempt = time.Now().Add(b.backoff.NextBackOff())
	return true
}

// RunProbe calls probe if the breaker is failing, and reports whether the
// breaker recovered. It recovers if probe returns nil and no other failure was
// recorded during the call.
func (b *Breaker) RunProbe(probe func() error) (recovered bool) {
	failure := b.failure.Load()
	if failure == nil || probe() != nil {
		return false
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.failure.Load() == failure && b.recordSuccessLocked()
}

// StartTimeout records ErrTimeout unless RecordSuccess is called within timeout.
// Further calls do nothing until the next success, so the timeout counts from
// the first request that has no response.
func (b *Breaker) StartTimeout(timeout time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.timeout != nil {
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(timeout, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		if b.timeout == timer {
			b.recordFailureLocked(ErrTimeout)
		}
	})
	b.timeout = timer
}
