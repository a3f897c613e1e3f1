// Package clock compares times and sleeps under a context.
package clock

import (
	"context"
	"time"
)

// GetEarliest returns the earlier of a and b. It ignores a zero time, which means "never".
func GetEarliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// GetLatest returns the later of a and b.
func GetLatest(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

// SleepFor blocks for duration and returns true, or returns false as soon as ctx ends.
func SleepFor(ctx context.Context, duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return true
	case <-ctx.Done():
		return false
	}
}
