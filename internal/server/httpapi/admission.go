package httpapi

import (
	"hash/maphash"
	"net/http"
	"sync/atomic"
	"time"

	"offing/registry"
	"offing/registry/policy"
)

const (
	// callerBucketCount is the number of counters among which callers are distributed by a randomly seeded hash. A
	// fixed array needs neither a lock nor an allocation.
	callerBucketCount = 4096
	// fairShare is the number of concurrent requests that a caller may have in the last quarter of limits.requests.
	fairShare = 16
	// maxPriorityRequests is the number of concurrent priority requests of one caller that limits.requests does not
	// apply to.
	maxPriorityRequests = 64

	// overloadFailure is the failure kind for a limit that rejects requests or closes connections.
	overloadFailure = "overload"
)

var (
	errBusy       = newBusyError("the mirror has reached its limit of concurrent requests (limits.requests); try again")
	errCallerBusy = newBusyError("the mirror is near its limit of concurrent requests (limits.requests), and this caller is over its share; try again")
)

func newBusyError(summary string) *registry.HTTPError {
	return &registry.HTTPError{Status: http.StatusServiceUnavailable, Summary: summary, RetryAfter: time.Second}
}

// callerKey identifies the holder of a share of the limits. Child tokens use the share of their parent.
type callerKey struct {
	// name is the token's name, or the IP address of an anonymous caller.
	name string
	// isPriority is true for an API request by a caller that can change rules or tokens. No other request can delay its
	// admission.
	isPriority bool
}

func newCallerKey(caller *registry.Caller, isAPIRequest bool) callerKey {
	if caller.Name == registry.Anonymous {
		return callerKey{name: caller.RemoteAddress}
	}
	return callerKey{registry.GetRootTokenName(caller.Name), isAPIRequest && caller.Rights&policy.Granting != 0}
}

// requestLimiter enforces limits.requests so that one caller cannot use all of it.
type requestLimiter struct {
	maxRequests int64
	seed        maphash.Seed
	inFlight    atomic.Int64
	// ordinaryCounts and priorityCounts count the requests in progress by caller.
	ordinaryCounts, priorityCounts [callerBucketCount]atomic.Int32
}

// acquireSlot admits a request, or returns errBusy or errCallerBusy. On success, pass callerCount to releaseSlot.
func (l *requestLimiter) acquireSlot(key callerKey) (callerCount *atomic.Int32, err error) {
	bucket := maphash.String(l.seed, key.name) % callerBucketCount
	if callerCount = &l.ordinaryCounts[bucket]; key.isPriority {
		callerCount = &l.priorityCounts[bucket]
	}
	switch total, count := l.inFlight.Add(1), callerCount.Add(1); {
	case key.isPriority && count <= maxPriorityRequests:
		return callerCount, nil
	case total > l.maxRequests:
		err = errBusy
	case total > l.maxRequests-l.maxRequests/4 && count > fairShare:
		err = errCallerBusy
	default:
		return callerCount, nil
	}
	l.releaseSlot(callerCount)
	return nil, err
}

func (l *requestLimiter) releaseSlot(callerCount *atomic.Int32) {
	callerCount.Add(-1)
	l.inFlight.Add(-1)
}

// admitRequest acquires the request slot and the memory for an authorized request. finishRequest releases them.
func (s *Server) admitRequest(w *responseWriter, target *mount, path string) (err error) {
	key := newCallerKey(&w.caller, target == nil && isAPI(path))
	if w.callerCount, err = s.requests.acquireSlot(key); err == nil {
		if w.conn != nil {
			w.conn.entry.beginRequest()
		}
		if size := s.estimateMemory(w.request.Request, target, path); size > 0 {
			w.releaseMemory, err = s.memory.reserveMemory(w.request.Context(), key, size)
		}
	}
	if isOverloadError(err) {
		name := registry.GetRootTokenName(w.caller.Name)
		s.opts.Failures.Report(overloadFailure, name, "The mirror is overloaded, and answers 503 to requests of "+name+
			". If that caller sends too many, revoke its token; otherwise add a replica or raise limits.requests.")
	}
	return err
}

func isOverloadError(err error) bool {
	return err == errBusy || err == errCallerBusy || err == errMemoryBusy //nolint:errorlint // These are never wrapped.
}

// finishRequest releases what admitRequest acquired, if anything.
func (s *Server) finishRequest(w *responseWriter) {
	if w.releaseMemory != nil {
		w.releaseMemory()
	}
	if w.callerCount != nil {
		s.requests.releaseSlot(w.callerCount)
	}
	if w.conn != nil && w.callerCount != nil {
		w.conn.entry.endRequest()
	} else if w.conn != nil {
		w.conn.entry.addUnadmittedSize(unadmittedRequestSize)
	}
}
