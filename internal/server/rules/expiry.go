package rules

import (
	"time"

	"offing/internal/lib/clock"
)

// expiredRetention is how long an expired exception or child token is kept, for a replica whose clock is behind.
const expiredRetention = time.Hour

// clockLimits makes expiry independent of a step of the wall clock. Its zero value sets no limit.
type clockLimits struct {
	// Whatever expired before pruneCutoff is discarded. A forward step does not advance it.
	pruneCutoff time.Time
	// minTime is set while the wall clock is behind the retention clock. Whatever expired before it stays expired.
	minTime time.Time
}

// applyClock reads opts.Clock, and discards what has expired.
func (l *ChangeLog) applyClock() {
	limits := &clockLimits{pruneCutoff: l.opts.Clock.GetEarliestNow().Add(-expiredRetention)}
	if latest := l.opts.Clock.GetLatestNow(); latest.After(l.opts.Now()) {
		limits.minTime = latest
	}
	l.clockLimits.Store(limits)
	l.changes.pruneRecords(limits.pruneCutoff)
	l.children.pruneTokens(limits.pruneCutoff)
	for _, set := range l.listReceiptSets() {
		set.pruneRecords(limits.pruneCutoff)
	}
	l.changes.mu.Lock()
	defer l.changes.mu.Unlock()
	l.publishState(l.state.Load())
}

// GetExpiryTime returns the time by which tokens and exceptions expire, and from which a new lifetime counts. It is
// the current time, except after a backward step of the wall clock.
func (l *ChangeLog) GetExpiryTime() time.Time {
	return clock.GetLatest(l.opts.Now(), l.clockLimits.Load().minTime).UTC()
}
