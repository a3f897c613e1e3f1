package audit

import (
	"fmt"
	"sync"
	"time"

	"offing/internal/lib/failure"
	"offing/registry"
)

const (
	// DefaultQuota is the default of Options.Quota.
	DefaultQuota = 256 << 20
	quotaPeriod  = 24 * time.Hour
	// burstDivisor is the quota divided by the number of bytes that a token can use at once.
	burstDivisor = 16
)

// quota is a token bucket of bytes for each token, which its child tokens share. All anonymous callers share one. It is
// safe for concurrent use.
type quota struct {
	bytesPerPeriod float64
	failures       *failure.Tracker
	// effect describes what happens to a caller that has exceeded the quota.
	effect string

	mu      sync.Mutex
	buckets map[string]quotaBucket
}

type quotaBucket struct {
	usedBytes float64
	updatedAt time.Time
}

func newQuota(opts Options, effect string) *quota {
	return &quota{bytesPerPeriod: float64(opts.Quota), failures: opts.Failures, effect: effect, buckets: map[string]quotaBucket{}}
}

// chargeBytes charges size to identity and returns zero. If identity has exceeded its quota, it charges nothing and
// returns the time until it may continue. One charge can exceed the quota, so that no size is refused forever.
func (q *quota) chargeBytes(identity string, size int) (retryAfter time.Duration) {
	name, now := registry.GetRootTokenName(identity), time.Now()
	bytesPerSecond := q.bytesPerPeriod / quotaPeriod.Seconds()
	q.mu.Lock()
	defer q.mu.Unlock()
	bucket := q.buckets[name]
	used := max(bucket.usedBytes-now.Sub(bucket.updatedAt).Seconds()*bytesPerSecond, 0)
	if excess := used - q.bytesPerPeriod/burstDivisor; excess > 0 {
		q.failures.Report(failureQuota, name, fmt.Sprintf("%s has exceeded audit.quota, so %s. If the volume is unexpected, see offing log --identity %[1]s and revoke the token; otherwise raise audit.quota.", name, q.effect))
		return time.Duration(min(excess/bytesPerSecond+1, quotaPeriod.Seconds())) * time.Second
	}
	q.buckets[name] = quotaBucket{used + float64(size), now}
	return 0
}
