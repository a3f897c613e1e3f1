// Package memcache bounds memory use: it provides LRU caches that share a budget of bytes, and a limiter for the
// memory of work in progress.
package memcache

import (
	"context"
	"math"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"offing/internal/lib/flight"
)

// Pool is a budget of bytes that several caches share. Each cache is guaranteed its own share, and may borrow what
// the others leave unused. The zero value is an empty pool.
type Pool struct {
	usedBytes atomic.Int64
	limit     int64
	members   []poolMember
}

type poolMember interface {
	// getExcess returns the number of bytes by which the cache exceeds its share, and whether it can evict a value.
	getExcess() (bytes int64, canEvict bool)
	evictOldest()
}

// evictToLimit evicts from the cache that most exceeds its share until the pool is within its limit.
func (p *Pool) evictToLimit() {
	for p.usedBytes.Load() > p.limit {
		var victim poolMember
		var maxExcess int64
		for _, member := range p.members {
			if excess, canEvict := member.getExcess(); canEvict && excess > maxExcess {
				victim, maxExcess = member, excess
			}
		}
		if victim == nil {
			return
		}
		victim.evictOldest()
	}
}

// Cache keeps the most recently used values that fit in its Pool. It is safe for concurrent use.
type Cache[K comparable, V any] struct {
	builds flight.Map[K, V]
	pool   *Pool

	mu               sync.Mutex
	lru              *simplelru.LRU[K, sizedValue[V]]
	usedBytes, share int64
}

type sizedValue[V any] struct {
	value V
	size  int64
}

// New returns a cache with a share of the given number of bytes, and adds both to pool, which must not be in use yet.
func New[K comparable, V any](pool *Pool, share int64) *Cache[K, V] {
	c := &Cache[K, V]{pool: pool, share: share}
	// NewLRU fails only for a capacity below one.
	c.lru, _ = simplelru.NewLRU(math.MaxInt, func(_ K, evicted sizedValue[V]) { c.addUsage(-evicted.size) })
	pool.limit, pool.members = pool.limit+share, append(pool.members, c)
	return c
}

func (c *Cache[K, V]) addUsage(size int64) {
	c.usedBytes += size
	c.pool.usedBytes.Add(size)
}

// The newest value is kept even if it alone exceeds the budget, because its callers hold it in memory anyway.
func (c *Cache[K, V]) getExcess() (int64, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.usedBytes - c.share, c.lru.Len() > 1
}

func (c *Cache[K, V]) evictOldest() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lru.Len() > 1 {
		c.lru.RemoveOldest()
	}
}

// GetValue returns the value of key and marks it as recently used.
func (c *Cache[K, V]) GetValue(key K) (V, bool) {
	c.mu.Lock()
	item, ok := c.lru.Get(key)
	c.mu.Unlock()
	return item.value, ok
}

// SetValue adds or replaces the value of key, which occupies size bytes.
func (c *Cache[K, V]) SetValue(key K, value V, size int64) {
	c.mu.Lock()
	c.lru.Remove(key)
	c.lru.Add(key, sizedValue[V]{value, size})
	c.addUsage(size)
	c.mu.Unlock()
	c.pool.evictToLimit()
}

// RemoveValue removes the value of key, if there is one.
func (c *Cache[K, V]) RemoveValue(key K) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lru.Remove(key)
}

// GetOrBuild returns the value of key. On a miss it calls build once for all concurrent callers, in a goroutine that
// continues if ctx is canceled. build returns the value and its size. An error is not cached.
func (c *Cache[K, V]) GetOrBuild(ctx context.Context, key K, build func() (V, int64, error)) (V, error) {
	if value, ok := c.GetValue(key); ok {
		return value, nil
	}
	return c.builds.JoinOrStart(key, func() (V, error) {
		if value, ok := c.GetValue(key); ok {
			return value, nil // Another build finished after the first lookup.
		}
		value, size, err := build()
		if err == nil {
			c.SetValue(key, value, size)
		}
		return value, err
	}).Wait(ctx)
}
