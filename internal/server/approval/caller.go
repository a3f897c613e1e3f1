package approval

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/time/rate"

	"offing/registry"
	"offing/registry/policy"
)

// A token may create maxChildTokens children at once, and then one per childTokenInterval, on each replica.
const childTokenInterval = time.Second

// callerState holds the lock and the rate limit that the callers with one key share.
type callerState struct {
	// lock makes the validation and the write of a change atomic. It is a channel so that a cancelled caller can stop
	// waiting.
	lock         chan struct{}
	childLimiter *rate.Limiter
}

// newSystemCaller returns the caller of the changes that the mirror makes on its own.
func newSystemCaller(ring string) *registry.Caller {
	return &registry.Caller{Name: registry.SystemName, Ring: &policy.Ring{Name: ring}}
}

func (s *Service) getCallerState(key string) *callerState {
	state, _ := s.callers.LoadOrStore(key, &callerState{make(chan struct{}, 1), rate.NewLimiter(rate.Every(childTokenInterval), maxChildTokens)})
	return state.(*callerState)
}

// lockCaller waits for the changes in progress that could invalidate one by caller. Each named token has its own lock,
// and its children share another, so no caller can delay another's block or revocation. Admins share one lock, which
// keeps token names unique. Other changes commute, as they must between replicas.
func (s *Service) lockCaller(ctx context.Context, caller *registry.Caller) (unlock func(), err error) {
	key := registry.GetRootTokenName(caller.Name)
	if caller.Rights.HasAll(policy.Admin) {
		key = "/" // No token has this name.
	} else if key != caller.Name {
		key += "/"
	}
	lock := s.getCallerState(key).lock
	select {
	case lock <- struct{}{}:
		return func() { <-lock }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// checkChildRate counts an attempt by caller to create a child token, and fails if it exceeds the rate limit. It does
// no I/O.
func (s *Service) checkChildRate(caller *registry.Caller) error {
	owner := registry.GetRootTokenName(caller.Name)
	if s.getCallerState(owner).childLimiter.AllowN(s.Now(), 1) {
		return nil
	}
	err := registry.NewError(registry.ErrQuotaExceeded, "%s creates child tokens too fast: the limit is %d at once, then one per %s; retry later",
		owner, maxChildTokens, childTokenInterval)
	err.RetryAfter = childTokenInterval
	s.Failures.Report("child_token_rate", owner, fmt.Sprintf(
		"The token %s has exceeded the rate limit for child tokens, so some of its jobs get none. If that is unexpected: offing token revoke %[1]s", owner))
	return err
}
