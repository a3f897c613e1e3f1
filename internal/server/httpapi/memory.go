package httpapi

import (
	"context"
	"net/http"
	"strings"
	"sync"

	"golang.org/x/sync/semaphore"

	"offing/internal/api"
	"offing/registry"
)

// Memory estimates and budgets, in bytes.
const (
	callerMemory = 128 << 20
	totalMemory  = 3 * callerMemory
	// queryMemory is the minimum for a request whose response is not shared with other requests, and reportMemory the
	// minimum for one whose response can be much larger than its body.
	queryMemory  = 1 << 20
	reportMemory = 32 << 20
	// bodyMemoryFactor is the memory for each byte of a decompressed body, including the response.
	bodyMemoryFactor = 16
)

// memoryTimeout limits the wait for memory, so that a batch still finishes before the client times out.
const memoryTimeout = api.CallTimeout - batchTimeout

var errMemoryBusy = newBusyError("too many queries are in progress, from this caller or in total; send fewer at a time, and try again")

// estimateMemory returns the memory that r needs. It returns zero for an index or a file, which limits.memory covers.
func (s *Server) estimateMemory(r *http.Request, target *mount, routePath string) int64 {
	var size int64
	switch {
	case target == nil && s.isReport(routePath):
		size = reportMemory
	case target == nil || target.relayedPaths != nil && target.relayedPaths.IsRelayedPath(routePath):
		size = queryMemory
	default:
		return 0
	}
	bodySize := r.ContentLength
	if bodySize < 0 {
		bodySize = s.opts.MaxBodySize
	}
	if r.Header["Content-Encoding"] != nil {
		bodySize = min(bodySize, callerMemory) * registry.MaxCompressionRatio
	}
	return max(size, min(bodySize, callerMemory/bodyMemoryFactor)*bodyMemoryFactor)
}

// isReport reports whether routePath is a dashboard page, or an API route that searches the audit log or lists files
// or dependencies.
func (s *Server) isReport(routePath string) bool {
	switch strings.TrimPrefix(routePath, api.Root[1:]) {
	case api.LogPath, api.FollowPath, api.WhyPath, api.ExposurePath, api.DiffPath, api.LocatePath, api.DependenciesPath:
		return true
	}
	return s.opts.Pages.Routes[routePath] != nil
}

// memoryLimiter queues requests until their estimated memory fits in the budget of their caller and in the total budget.
type memoryLimiter struct {
	total *semaphore.Weighted

	mu sync.Mutex
	// budgets has an entry only for a caller with a request that is running or queued.
	budgets map[callerKey]*callerBudget
}

type callerBudget struct {
	available    *semaphore.Weighted
	requestCount int
}

func newMemoryLimiter() *memoryLimiter {
	return &memoryLimiter{total: semaphore.NewWeighted(totalMemory), budgets: map[callerKey]*callerBudget{}}
}

// reserveMemory blocks until size bytes, at most callerMemory, are available. It returns errMemoryBusy after
// memoryTimeout. The total budget does not apply to a priority request. Call release even if err is not nil.
func (l *memoryLimiter) reserveMemory(ctx context.Context, key callerKey, size int64) (release func(), err error) {
	budgets := []*semaphore.Weighted{l.addRequestCount(key, 1).available}
	if !key.isPriority {
		budgets = append(budgets, l.total)
	}
	release = func() {
		for _, budget := range budgets {
			budget.Release(size)
		}
		l.addRequestCount(key, -1)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, memoryTimeout, errMemoryBusy)
	defer cancel()
	for i, budget := range budgets {
		if budget.Acquire(ctx, size) != nil {
			budgets = budgets[:i]
			return release, context.Cause(ctx)
		}
	}
	return release, nil
}

// addRequestCount adds delta to the number of requests of key, and returns its budget.
func (l *memoryLimiter) addRequestCount(key callerKey, delta int) *callerBudget {
	l.mu.Lock()
	defer l.mu.Unlock()
	budget := l.budgets[key]
	if budget == nil {
		budget = &callerBudget{available: semaphore.NewWeighted(callerMemory)}
		l.budgets[key] = budget
	}
	if budget.requestCount += delta; budget.requestCount == 0 {
		delete(l.budgets, key)
	}
	return budget
}
