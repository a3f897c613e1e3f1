package osv

import (
	"net/http"
	"sync/atomic"
	"time"

	"offing/registry/upstream"
)

// syncClock is an HTTP client that records the time of the first response of a sync, bounded by its Date header. If the
// local clock is ahead, a sync time taken from it alone would keep the advisories fresh long after the last contact
// with OSV.
type syncClock struct {
	httpDoer
	now             func() time.Time
	firstResponseAt atomic.Pointer[time.Time]
}

// startSync resets c for a new sync, and returns the local time.
func (c *syncClock) startSync() time.Time {
	c.firstResponseAt.Store(nil)
	return c.now().UTC()
}

func (c *syncClock) Do(req *http.Request) (*http.Response, error) {
	resp, err := c.httpDoer.Do(req)
	if err == nil {
		earliest, _ := upstream.GetResponseTimeBounds(resp, c.now().UTC())
		c.firstResponseAt.CompareAndSwap(nil, &earliest)
	}
	return resp, err
}

// getSyncTime returns the earlier of start and the time of the first response.
func (c *syncClock) getSyncTime(start time.Time) time.Time {
	if first := c.firstResponseAt.Load(); first != nil && first.Before(start) {
		return *first
	}
	return start
}
