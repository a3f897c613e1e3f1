package alert

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/prometheus/client_golang/prometheus"

	"offing/internal/api"
	"offing/internal/lib/sanitize"
	"offing/storage"
)

const (
	// pollInterval is how often a replica checks the store for pending alerts from other replicas.
	pollInterval = 5 * time.Second
	// An alert is raised when the store has been unavailable for outageThreshold, and again every outageRepeatInterval.
	outageThreshold      = 2 * time.Second
	outageRepeatInterval = 15 * time.Minute
	// shutdownGracePeriod is how long Run waits for a delivery in progress after its context is cancelled.
	shutdownGracePeriod = 3 * time.Second
	// maxQueueLength limits the number of unpersisted alerts in memory.
	maxQueueLength = 20_000
	maxTextLength  = 3000
)

// Options configure a Sender. All fields except NewSignal, Webhook, Retention and Log are required.
type Options struct {
	Store storage.Bucket
	// NewSignal, if set, is storage.Store.NewSignal.
	NewSignal func(prefix string) *storage.Signal
	// StoreErr returns an error while the store is unavailable.
	StoreErr func() error
	Webhook  Webhook
	// RecordEvents adds an alert's event to the audit log.
	RecordEvents func(...api.Event)
	// Retention is the audit log's retention period, after which deduplication markers are pruned. Zero keeps them
	// forever.
	Retention time.Duration
	// GetRetentionTime returns the time from which Retention counts back. It is required unless Retention is zero.
	GetRetentionTime func() time.Time
	Now              func() time.Time
	Log              *slog.Logger
	Metrics          prometheus.Registerer
}

// Sender raises each alert once across all replicas, and retries the webhook until the receiver accepts it. After a
// crash or a store outage it may repeat an alert, with the same Key.
type Sender struct {
	opts           Options
	replicaID      string
	poller         storage.Poller
	raisedCounter  *prometheus.CounterVec
	failureCounter prometheus.Counter
	wake           chan struct{}

	mu    sync.Mutex
	queue map[string]*queuedAlert
	// persistedKeys caches the keys that are marked as raised in the store.
	persistedKeys map[string]bool
}

// queuedAlert is an alert that has not been persisted yet.
type queuedAlert struct {
	message
	// isRecorded and isPosted track the steps that were completed while the store was unavailable.
	isRecorded, isPosted bool
}

// New returns a Sender, which processes no alerts until Run is called.
func New(opts Options) *Sender {
	opts.Log = cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	s := &Sender{
		opts: opts, replicaID: rand.Text(), wake: make(chan struct{}, 1), queue: map[string]*queuedAlert{}, persistedKeys: map[string]bool{},
		raisedCounter:  prometheus.NewCounterVec(prometheus.CounterOpts{Name: "offing_alerts_total", Help: "Alerts raised, by kind."}, []string{"kind"}),
		failureCounter: prometheus.NewCounter(prometheus.CounterOpts{Name: "offing_webhook_failures_total", Help: "Failed attempts to post an alert to the webhook."}),
	}
	if s.poller.MaxInterval = 15 * time.Minute; opts.NewSignal != nil {
		s.poller.Signal = opts.NewSignal(pendingPrefix)
		s.opts.Store = s.poller.Signal.WrapBucket(opts.Store)
	}
	// Export each series at zero, because PromQL's increase() misses the first increment of a new series.
	for _, kind := range []string{"exposure", "request", "expiring", "store", "dependency_confusion", "suspicious", "run_denials"} {
		s.raisedCounter.WithLabelValues(kind)
	}
	opts.Metrics.MustRegister(s.raisedCounter, s.failureCounter)
	return s
}

// RaiseAlert queues a, unless an alert with the same Key was already raised. It does not block.
func (s *Sender) RaiseAlert(a Alert) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.persistedKeys[a.Key] || s.queue[a.Key] != nil || a.Kind == KindRule && s.opts.Webhook.URL == "" {
		return
	}
	a.Text = sanitize.SanitizeText(a.Text, maxTextLength)
	m := message{a, s.opts.Now().UTC()}
	if len(s.queue) >= maxQueueLength {
		s.opts.Log.Error("the alert queue is full; this alert is logged but not delivered", "kind", a.Kind, "text", a.Text)
		return
	}
	s.queue[a.Key] = &queuedAlert{message: m}
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// listQueued returns the queued alerts, oldest first. Only one goroutine at a time may modify them.
func (s *Sender) listQueued() []*queuedAlert {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Values(s.queue), func(a, b *queuedAlert) int { return a.compareTo(&b.message) })
}

func (m *message) compareTo(other *message) int {
	return cmp.Or(m.Time.Compare(other.Time), cmp.Compare(m.Key, other.Key))
}

func (s *Sender) markPersisted(q *queuedAlert) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if delete(s.queue, q.Key); len(s.persistedKeys) >= maxQueueLength {
		clear(s.persistedKeys)
	}
	s.persistedKeys[q.Key] = true
}

// recordAlert writes q to the audit log, the metric and the server log, at most once.
func (s *Sender) recordAlert(q *queuedAlert) {
	if q.isRecorded || q.Kind == KindRule {
		return
	}
	q.isRecorded = true
	s.opts.RecordEvents(*q.buildEvent())
	s.raisedCounter.WithLabelValues(q.Kind).Inc()
	s.opts.Log.Warn("alert", "kind", q.Kind, "key", sanitize.ReplaceUnprintable(q.Key), "text", q.Text)
}

func (s *Sender) postAlert(ctx context.Context, m message) error {
	err := s.opts.Webhook.postMessage(ctx, m, s.opts.Now())
	if err != nil && ctx.Err() == nil {
		s.failureCounter.Inc()
		s.opts.Log.Warn("the webhook failed and will be retried; check webhook.url and the receiver", "key", sanitize.ReplaceUnprintable(m.Key), "error", err)
	}
	return err
}

// Run processes alerts until ctx is cancelled. Call Close after it returns.
func (s *Sender) Run(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { s.monitorStore(ctx) })
	// A post that is interrupted before its pending object is deleted would be sent twice, so shutdown allows it
	// shutdownGracePeriod to finish.
	workCtx, cancelWork := context.WithCancel(context.WithoutCancel(ctx))
	defer cancelWork()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(shutdownGracePeriod, cancelWork) })()
	retry := &backoff.ExponentialBackOff{InitialInterval: 250 * time.Millisecond, RandomizationFactor: 0.5, Multiplier: 2, MaxInterval: 12 * time.Second}
	var lastPrunedAt time.Time
	for ctx.Err() == nil {
		delay := pollInterval
		switch err := s.processAlerts(workCtx); {
		case errors.Is(err, errLeaseElapsed):
			delay = 0
		case err != nil:
			delay = retry.NextBackOff()
		default:
			retry.Reset()
			if time.Since(lastPrunedAt) > 24*time.Hour && s.pruneRaised(ctx) == nil {
				lastPrunedAt = time.Now()
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-s.wake:
		case <-time.After(delay):
		}
	}
}

// processAlerts runs one round of processing. If the store is unavailable, it records and posts the queued alerts
// directly, without deduplication across replicas.
func (s *Sender) processAlerts(ctx context.Context) error {
	err := s.opts.StoreErr()
	if err == nil {
		if len(s.listQueued()) > 0 || s.opts.Webhook.URL == "" {
			err = s.processUnderLease(ctx)
		} else {
			err = s.poller.LoadIfChanged(ctx, s.processUnderLease)
		}
		if !errors.Is(err, storage.ErrUnavailable) {
			return err
		}
	}
	queue := s.listQueued()
	for _, q := range queue {
		s.recordAlert(q)
	}
	for _, q := range queue {
		if s.opts.Webhook.URL == "" || q.isPosted {
			continue
		}
		postErr := s.postAlert(ctx, q.message)
		if q.isPosted = postErr == nil; !q.isPosted && !errors.Is(postErr, errRejected) {
			break
		}
	}
	return err
}

func (s *Sender) monitorStore(ctx context.Context) {
	tick := time.NewTicker(outageThreshold / 4)
	defer tick.Stop()
	for lastAvailableAt := time.Now(); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		if err := s.opts.StoreErr(); err == nil {
			lastAvailableAt = time.Now()
		} else if time.Since(lastAvailableAt) >= outageThreshold {
			s.RaiseAlert(Alert{
				Key:  "store/" + s.opts.Now().UTC().Truncate(outageRepeatInterval).Format(time.RFC3339),
				Kind: "store",
				Text: fmt.Sprintf("Offing's store is unavailable: %v. The mirror serves cached content, rejects rule changes, and queues audit events on local disk. Restore the store; no restart is needed.", err),
			})
		}
	}
}

// Close persists the queued alerts, so that another replica or the next process delivers them.
func (s *Sender) Close(ctx context.Context) error {
	for _, q := range s.listQueued() {
		if q.isPosted {
			continue
		}
		if err := s.persistAlert(ctx, q); err != nil {
			return fmt.Errorf("persist queued alerts: %w", err)
		}
	}
	return nil
}
