package memcache

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestCache_BorrowsOnlyUnusedShares(t *testing.T) {
	pool := &Pool{}
	a, b := New[int, int](pool, 30), New[int, int](pool, 70)
	fillCache := func(c *Cache[int, int]) {
		for i := range 200 {
			c.SetValue(i, i, 1)
		}
	}
	if fillCache(a); a.lru.Len() != 100 {
		t.Errorf("the only cache in use has %d values, expected the pool's 100", a.lru.Len())
	}
	fillCache(b)
	if fillCache(a); a.lru.Len() != 30 || b.lru.Len() != 70 {
		t.Errorf("the caches have %d and %d values, expected their shares of 30 and 70", a.lru.Len(), b.lru.Len())
	}
}

func TestReservation_OnlyLargeWorkWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := NewLimiter(1 << 20)
		first, second := Reservation{Limiter: limiter}, Reservation{Limiter: limiter}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := errors.Join(first.ReserveMemory(ctx, 5<<20), second.ReserveMemory(ctx, MaxUnreservedSize)); err != nil {
			t.Fatal(err)
		}
		if err := second.ReserveMemory(ctx, MaxUnreservedSize+1); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("a reservation in a full limiter returned %v, expected a timeout", err)
		}
		first.ReleaseMemory()
		if err := second.ReserveMemory(t.Context(), 1<<20); err != nil {
			t.Fatal(err)
		}
	})
}
