package audit

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"iter"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"offing/internal/api"
	"offing/internal/lib/failure"
	"offing/registry"
	"offing/storage"
)

const (
	// At sealThreshold pending events, the background encoder is woken. At maxPendingEvents, the goroutine that adds an
	// event encodes them itself.
	sealThreshold    = 8192
	maxPendingEvents = 4 * sealThreshold
	// defaultBacklogBytes holds several million events.
	defaultBacklogBytes = 64 << 20
)

// RetentionClock has the contract of retention.Clock.
type RetentionClock interface {
	GetEarliestNow() time.Time
	GetLatestNow() time.Time
}

// Options configure a Log. Store and Protocols are required.
type Options struct {
	Store     storage.Bucket
	Protocols []*registry.Descriptor
	// GetActivity is storage.Store.GetActivity. If it is nil, the log is never idle.
	GetActivity func() storage.Activity
	// Retention is how long events are kept. If it is zero or RetentionClock is nil, they are kept forever.
	Retention      time.Duration
	RetentionClock RetentionClock
	// SpoolDirectory holds the events that the store has not accepted yet. If it is empty, they are only in memory.
	SpoolDirectory string
	// Quota is the number of bytes of its own text that a token may add to the log in a day.
	Quota    int64
	Failures *failure.Tracker
	// Backlog limits the total size in bytes of the segments that are not yet stored.
	Backlog int
	// Secrets are literal values to mask, in addition to those that sanitize.MaskSecrets detects.
	Secrets []string
	Now     func() time.Time
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// Log is one replica's handle on the shared audit log. It is safe for concurrent use.
//
// An event is first appended to pending, then encoded ("sealed") into a segment in backlog, and finally written to the
// store. While the store is behind, the backlog is copied to the spool. Queries read both the backlog and the store.
type Log struct {
	opts Options
	// writerID identifies this process. Its events have sequence numbers from zero.
	writerID     string
	hidden       hiddenDeduplicator
	segmentCache *lru.Cache[string, []byte]
	verifier     verifier
	spool        spool
	reportQuota  *quota
	// rejectedTokens has the time of the last event about each revoked or expired token, by ID.
	rejectedTokens                   *lru.Cache[string, time.Time]
	ownQuerySlots, auditorQuerySlots *semaphore.Weighted

	mu          sync.Mutex
	pending     []pendingEvent
	sealSignal  chan struct{}
	flushSignal chan struct{}

	sealMu       sync.Mutex
	spareBuffer  []pendingEvent
	encoder      *encoder
	nextSequence int64
	backlog      []segment
	// ownBacklogBytes is the size of backlog without the segments that were recovered from other writers.
	ownBacklogBytes int
	dropped         droppedEvents
	unstoredGaps    []api.Gap
	// recoveredWriters are the exited writers whose heartbeats Flush has yet to delete.
	recoveredWriters []string
	// Every event recorded before storedThrough is in the store. flushedAt is the same instant on the monotonic clock.
	storedThrough, flushedAt time.Time
	heartbeat                heartbeatTimes
	// sealedAt is the monotonic time of the last event, or of Open.
	sealedAt time.Time
	// extents has the ranges of the segments that this process has stored or recovered.
	extents map[extentID]trackedExtent

	// flushLock is a mutex whose acquisition can be cancelled.
	flushLock                                chan struct{}
	sealedCount, droppedCount, recoveryCount atomic.Int64
}

// droppedEvents describes the events that were dropped since the last gap event.
type droppedEvents struct {
	eventCount int
	span       timeRange
}

// Open returns a Log. It does no I/O.
func Open(opts Options) *Log {
	if opts.Now == nil {
		opts.Now = time.Now
	}
	opts.Log = cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	if opts.GetActivity == nil {
		opts.GetActivity = func() storage.Activity { return storage.Activity{ChangedAt: time.Now()} }
	}
	opts.Backlog = cmp.Or(opts.Backlog, defaultBacklogBytes)
	opts.Quota = cmp.Or(opts.Quota, DefaultQuota)
	l := &Log{
		opts: opts, writerID: newWriterID(), encoder: newEncoder(opts.Secrets), verifier: verifier{results: map[string]verifyResult{}},
		sealSignal: make(chan struct{}, 1), flushSignal: make(chan struct{}, 1), flushLock: make(chan struct{}, 1),
		ownQuerySlots: semaphore.NewWeighted(maxConcurrentQueries), auditorQuerySlots: semaphore.NewWeighted(maxConcurrentQueries),
		reportQuota:   newQuota(opts, "the events that it reports are refused, and wait on its machine"),
		storedThrough: opts.Now(), flushedAt: time.Now(), sealedAt: time.Now(), extents: map[extentID]trackedExtent{},
	}
	l.spool.root, l.spool.writer = opts.SpoolDirectory, l.writerID
	l.encoder.quota = newQuota(opts, "its requests are recorded without the text that it chose, such as the User-Agent")
	l.rejectedTokens, _ = lru.New[string, time.Time](maxRejectedTokens)
	l.segmentCache, _ = lru.New[string, []byte](segmentCacheEntries) // lru.New fails only for a size below 1.
	if opts.Metrics != nil {
		counter := func(name, help string, n *atomic.Int64) prometheus.Collector {
			return prometheus.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help}, func() float64 { return float64(n.Load()) })
		}
		opts.Metrics.MustRegister(
			counter("offing_audit_lines_total", "Audit events written.", &l.sealedCount),
			counter("offing_audit_dropped_total", "Audit events dropped because the store was unavailable and the backlog was full.", &l.droppedCount),
			prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "offing_audit_backlog_bytes", Help: "Size of the audit segments that are not yet in the store."}, func() float64 { return float64(l.getBacklogSize()) }),
		)
	}
	return l
}

func (l *Log) getBacklogSize() (size int) {
	l.sealMu.Lock()
	defer l.sealMu.Unlock()
	for i := range l.backlog {
		size += len(l.backlog[i].data)
	}
	return size
}

// GetRecoveryCount returns a counter that increases when old events become readable, because a spool was recovered or
// a damaged segment was restored.
func (l *Log) GetRecoveryCount() int64 { return l.recoveryCount.Load() }

func newWriterID() string { return strings.ToLower(rand.Text()[:12]) }

// AddEvents records events without waiting for the store. A zero Time is set to the current time.
func (l *Log) AddEvents(events ...api.Event) {
	for _, event := range events {
		if event.Time.IsZero() {
			event.Time = l.opts.Now()
		}
		l.enqueueEvent(&pendingEvent{time: event.Time, event: &event})
	}
	trySignal(l.flushSignal)
}

func (l *Log) enqueueEvent(event *pendingEvent) {
	l.mu.Lock()
	l.pending = append(l.pending, *event)
	count := len(l.pending)
	l.mu.Unlock()
	switch {
	case count >= maxPendingEvents:
		l.sealPending()
	case count == sealThreshold:
		trySignal(l.sealSignal)
	}
}

func trySignal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// sealPending encodes the pending events as a segment, appends it to the backlog, and returns the backlog.
func (l *Log) sealPending() []segment {
	l.sealMu.Lock()
	defer l.sealMu.Unlock()
	isBacklogFull := l.ownBacklogBytes >= l.opts.Backlog
	if d := l.dropped; !isBacklogFull && d.eventCount > 0 {
		g := newGap(api.GapDropped, d.span.From, d.span.To)
		l.addGapLocked(g, fmt.Sprintf("%d events from %s to %s were dropped, because the store was unavailable and the backlog was full",
			d.eventCount, g.From.Format(time.RFC3339), g.To.Format(time.RFC3339)))
		l.dropped = droppedEvents{}
	}
	l.mu.Lock()
	events := l.pending
	l.pending = l.spareBuffer
	l.mu.Unlock()

	b := newSegmentBuilder()
	for i := range events {
		if event := &events[i]; isBacklogFull && !event.isCritical() {
			l.dropEvent(event)
		} else {
			l.encoder.encodeEvent(b, event)
		}
	}
	clear(events)
	l.spareBuffer = events[:0]
	if b.eventCount > 0 {
		s := b.finishSegment(l.writerID, l.nextSequence)
		// A client can report old events. Their segment must not expire before the writer's earlier segments.
		s.span.To = max(s.span.To, l.opts.Now().UnixMicro())
		// If the wall clock has stepped back, the events' times would make the segment expire early.
		if c := l.opts.RetentionClock; c != nil && c.GetLatestNow().Sub(l.opts.Now()) > time.Minute {
			s.span.To = max(s.span.To, c.GetLatestNow().UnixMicro())
		}
		l.nextSequence, l.sealedAt = s.end, time.Now()
		l.backlog = append(l.backlog, s)
		l.ownBacklogBytes += len(s.data)
		l.sealedCount.Add(b.eventCount)
	}
	return l.backlog
}

func (l *Log) dropEvent(event *pendingEvent) {
	if l.dropped.eventCount == 0 {
		l.opts.Log.Error("the audit backlog is full; downloads are not recorded until the store recovers")
	}
	l.dropped.eventCount++
	l.dropped.span.extendRange(timeRange{event.time.UnixMicro(), event.time.UnixMicro()})
	l.droppedCount.Add(1)
}

// ImportEvents writes events directly to store as full-size segments, for benchmarks and migrations. Every event must
// have a Time.
func ImportEvents(ctx context.Context, store storage.Bucket, events iter.Seq[api.Event]) error {
	writer, next, enc, b := newWriterID(), int64(0), newEncoder(nil), newSegmentBuilder()
	write := func() error {
		if b.eventCount == 0 {
			return nil
		}
		s := b.finishSegment(writer, next)
		next, b = s.end, newSegmentBuilder()
		return storage.WriteAll(ctx, store, s.getKey(), s.data)
	}
	for event := range events {
		pending := newPendingEvent(&event)
		if enc.encodeEvent(b, &pending); b.eventCount == maxSegmentEvents {
			if err := write(); err != nil {
				return err
			}
		}
	}
	return write()
}
