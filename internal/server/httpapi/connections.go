package httpapi

import (
	"container/list"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxNewConns limits the connections on which no request has been admitted.
	maxNewConns = 2048
	// maxOversizedConns limits the connections that have sent over maxUnadmittedSize bytes since their last admitted
	// request.
	maxOversizedConns = 128
	maxUnadmittedSize = 8 << 10
	// minOversizedAge is the time for which an oversized connection is not evicted. Otherwise clients that reconnect
	// could make the server read large headers continuously, and it would accept connections too slowly.
	minOversizedAge = time.Second
	// unadmittedRequestSize is added for each request that is not admitted, because HTTP/2 can start one with a few bytes.
	unadmittedRequestSize = 1 << 10
	// extraEstablishedConns is the number of established connections that are allowed in addition to limits.requests.
	extraEstablishedConns = 1024
)

// connQueue is one class of connections, oldest first.
type connQueue struct {
	conns     list.List // of *connEntry
	maxLength int
	// minAge is the time for which a connection keeps its position. Until then, the queue evicts the one being added.
	minAge time.Duration
}

// connLimiter bounds the number of connections, and so the memory for unfinished request headers. Each connection is
// in one queue. When a queue overflows, its oldest connection without a request in progress is closed. A new connection
// is never refused, so a client that holds connections open cannot exclude others.
type connLimiter struct {
	mu                                         sync.Mutex
	newConns, oversizedConns, establishedConns connQueue
	// onEviction is called after a connection has been closed to enforce a limit.
	onEviction func()
}

func newConnLimiter(maxRequests int, onEviction func()) *connLimiter {
	l := &connLimiter{onEviction: onEviction}
	l.newConns.maxLength, l.oversizedConns.maxLength = maxNewConns, maxOversizedConns
	l.establishedConns.maxLength = maxRequests + extraEstablishedConns
	l.oversizedConns.minAge = minOversizedAge
	return l
}

// connEntry is the state of one connection in a connLimiter. Its methods lock only when the connection changes queues.
type connEntry struct {
	limiter   *connLimiter
	closeConn func() error

	requestCount   atomic.Int32
	unadmittedSize atomic.Int64
	// queue is nil once the connection is closed. queue, element and queuedAt are written under limiter.mu.
	queue    atomic.Pointer[connQueue]
	element  *list.Element
	queuedAt time.Time
}

// addConn returns the entry of a new connection. closeConn is called to evict it.
func (l *connLimiter) addConn(closeConn func() error) *connEntry {
	e := &connEntry{limiter: l, closeConn: closeConn}
	e.moveToQueue(&l.newConns)
	return e
}

// addUnadmittedSize counts size bytes of input, unless an admitted request is in progress.
func (e *connEntry) addUnadmittedSize(size int) {
	if e.requestCount.Load() == 0 && e.unadmittedSize.Add(int64(size)) > maxUnadmittedSize {
		e.moveToQueue(&e.limiter.oversizedConns)
	}
}

// beginRequest exempts the connection from eviction until the matching endRequest.
func (e *connEntry) beginRequest() {
	e.requestCount.Add(1)
	e.unadmittedSize.Store(0)
	e.moveToQueue(&e.limiter.establishedConns)
}

func (e *connEntry) endRequest() { e.requestCount.Add(-1) }

// moveToQueue appends e to target, or removes it permanently if target is nil.
func (e *connEntry) moveToQueue(target *connQueue) {
	if e.queue.Load() == target {
		return
	}
	e.limiter.mu.Lock()
	var evicted *connEntry
	if isClosed := e.element != nil && e.queue.Load() == nil; !isClosed {
		e.removeFromQueue()
		if target != nil {
			if evicted = target.selectVictim(e); evicted != nil {
				evicted.removeFromQueue()
			}
			if evicted != e {
				e.element, e.queuedAt = target.conns.PushBack(e), time.Now()
				e.queue.Store(target)
			}
		}
	}
	e.limiter.mu.Unlock()
	if evicted != nil {
		_ = evicted.closeConn() // It fails only if the connection is already closed.
		e.limiter.onEviction()
	}
}

func (e *connEntry) removeFromQueue() {
	if queue := e.queue.Swap(nil); queue != nil {
		queue.conns.Remove(e.element)
	}
}

// selectVictim returns the connection to evict before added is appended, or nil if q is not full. It moves busy
// connections to the back, so that the next call does not scan them again.
func (q *connQueue) selectVictim(added *connEntry) *connEntry {
	if q.conns.Len() < q.maxLength {
		return nil
	}
	for range q.conns.Len() {
		oldest := q.conns.Front().Value.(*connEntry)
		switch {
		case oldest.requestCount.Load() > 0:
			q.conns.MoveToBack(oldest.element)
		case time.Since(oldest.queuedAt) < q.minAge:
			return added
		default:
			return oldest
		}
	}
	return nil
}
