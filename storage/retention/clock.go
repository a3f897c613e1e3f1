// Package retention provides the time by which stored data expires. A wall clock can step by years, and data that was
// deleted in the meantime cannot be restored, so deletion never depends on the wall clock alone.
package retention

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"sync"
	"time"

	"offing/internal/lib/clock"
	"offing/internal/lib/failure"
	"offing/storage"
)

const (
	// Key names the object that holds the Clock's last time, in RFC 3339 format.
	Key = "clock"
	// fallbackPrefix contains the objects whose newest modification time substitutes for a missing Key.
	fallbackPrefix = "audit/"

	day = 24 * time.Hour
	// maxDowntime is the largest advance since the stored time that OpenClock accepts at once.
	maxDowntime = 7 * day
	// slewFactor limits how fast a Clock approaches the wall clock, as a multiple of elapsed monotonic time.
	slewFactor = 10
	// A wall clock that is more than maxLead ahead of the Clock, or maxLag behind it, is a failure.
	maxLead, maxLag = 60 * day, day

	checkInterval = time.Second
	saveInterval  = 10 * time.Minute
	failureKind   = "clock_step"
)

// Clock follows the wall clock, but no faster than slewFactor times the monotonic clock, and is persisted in the store
// across restarts. It is safe for concurrent use.
type Clock struct {
	store   storage.Bucket
	getWall func() time.Time

	mu        sync.Mutex
	current   time.Time
	updatedAt time.Time // Has a monotonic reading.
}

// OpenClock returns the Clock of store, to which it writes nothing. getWall returns the wall clock's time.
func OpenClock(ctx context.Context, store storage.Bucket, getWall func() time.Time) (*Clock, error) {
	wall := getWall().Round(0)
	stored, err := readStoredTime(ctx, store, wall)
	if err != nil {
		return nil, fmt.Errorf("read the retention clock: %w", err)
	}
	if downtime := wall.Sub(stored); stored.IsZero() || 0 < downtime && downtime <= maxDowntime {
		stored = wall
	}
	return &Clock{store: store, getWall: getWall, current: stored, updatedAt: time.Now()}, nil
}

// readStoredTime returns the last time at which the store is known to have been in use, or zero if there is none.
func readStoredTime(ctx context.Context, store storage.Bucket, wall time.Time) (stored time.Time, err error) {
	data, err := storage.ReadAll(ctx, store, Key)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return stored, err
	}
	if parsed, err := time.Parse(time.RFC3339, strings.TrimSpace(string(data))); err == nil {
		return parsed, nil
	}
	objects, err := store.List(ctx, fallbackPrefix)
	for _, o := range objects {
		stored = clock.GetLatest(stored, clock.GetEarliest(o.Modified, wall))
	}
	return stored, err
}

func (c *Clock) readTimes() (current, wall time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	wall = c.getWall().Round(0)
	maxStep := slewFactor * now.Sub(c.updatedAt)
	c.current, c.updatedAt = c.current.Add(min(max(wall.Sub(c.current), -maxStep), maxStep)), now
	return c.current, wall
}

// GetEarliestNow returns the earlier of the Clock's time and the wall clock's. Use it to decide what has expired.
func (c *Clock) GetEarliestNow() time.Time { return clock.GetEarliest(c.readTimes()) }

// GetLatestNow returns the later of the two times. Use it as the creation time of data that expires.
func (c *Clock) GetLatestNow() time.Time { return clock.GetLatest(c.readTimes()) }

// Run stores the Clock's time, and records a failure while it is far from the wall clock's, until ctx is done.
func (c *Clock) Run(ctx context.Context, failures *failure.Tracker) {
	var savedAt time.Time
	for isActive := true; isActive; isActive = clock.SleepFor(ctx, checkInterval) {
		current, wall := c.readTimes()
		if lead := wall.Sub(current); lead > maxLead || lead < -maxLag {
			failures.Set(failureKind, "", fmt.Sprintf("This machine's clock shows %s, but the store's is at %s. Data expires by the earlier of the two. "+
				"Correct the machine's clock; if it is right, the store's clock catches up without action.", formatTime(wall), formatTime(current)))
		} else {
			failures.Clear(failureKind, "")
		}
		// The store reports its own failures, and the next iteration retries.
		if time.Since(savedAt) >= saveInterval && storage.WriteAll(ctx, c.store, Key, []byte(formatTime(current)+"\n")) == nil {
			savedAt = time.Now()
		}
	}
}

func formatTime(t time.Time) string { return t.UTC().Format(time.RFC3339) }
