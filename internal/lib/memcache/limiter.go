package memcache

import (
	"context"

	"golang.org/x/sync/semaphore"
)

// MaxUnreservedSize is the size up to which a reservation is free, so that small work never queues behind large work.
const MaxUnreservedSize = 256 << 10

// Limiter bounds the total memory of concurrent work.
type Limiter struct {
	bytes *semaphore.Weighted
	limit int64
}

// NewLimiter returns a Limiter for limit bytes.
func NewLimiter(limit int64) Limiter { return Limiter{semaphore.NewWeighted(limit), limit} }

// Reservation is the memory that one unit of work holds in a Limiter. It is not safe for concurrent use.
type Reservation struct {
	Limiter Limiter
	size    int64
}

// ReserveMemory releases the current reservation, and then blocks until size bytes are available. Work that is larger
// than the limit runs alone.
func (r *Reservation) ReserveMemory(ctx context.Context, size int64) error {
	r.ReleaseMemory()
	if size <= MaxUnreservedSize {
		return nil
	}
	size = min(size, r.Limiter.limit)
	err := r.Limiter.bytes.Acquire(ctx, size)
	if err == nil {
		r.size = size
	}
	return err
}

// IsHeld reports whether the reservation holds any memory.
func (r *Reservation) IsHeld() bool { return r.size > 0 }

// ReleaseMemory returns the reserved memory, if any, to the limiter.
func (r *Reservation) ReleaseMemory() {
	if r.IsHeld() {
		r.Limiter.bytes.Release(r.size)
		r.size = 0
	}
}
