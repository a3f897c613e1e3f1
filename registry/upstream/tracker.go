package upstream

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"offing/internal/lib/failure"
	"offing/registry"
	"offing/registry/policy"
)

// Request kinds, for WithRequestKind. The first two are the values of the "kind" label of
// offing_upstream_requests_total.
const (
	KindIndex        = "index"
	KindFile         = "file"
	KindPublishTimes = "publish times"
)

const (
	rateLimitFailure = "upstream_rate_limited"
	// A FetchError is kept for fetchErrorLifetime, unless a fetch of the same kind and package succeeds first.
	fetchErrorLifetime = 15 * time.Minute
	maxFetchErrors     = 1000
)

// FetchTracker limits the concurrent fetches of indexes and files, and counts their results.
type FetchTracker struct {
	inFlight atomic.Int64
	limit    int64
	results  *prometheus.CounterVec
	failures *failure.Tracker

	mu sync.Mutex
	// errors has the fetches whose last attempt failed.
	errors *simplelru.LRU[fetchKey, FetchError]
}

type fetchKey struct {
	pkg  policy.Package
	kind string
}

// FetchError is a failed fetch of an index or a file of Package.
type FetchError struct {
	Package policy.Package
	Kind    string
	Err     error
	Time    time.Time
}

// NewFetchTracker returns a tracker that allows limit concurrent fetches, or any number if limit is zero.
func NewFetchTracker(limit int64, metrics prometheus.Registerer, failures *failure.Tracker) *FetchTracker {
	factory := promauto.With(metrics)
	t := &FetchTracker{limit: limit, failures: failures, results: factory.NewCounterVec(
		prometheus.CounterOpts{Name: "offing_upstream_requests_total", Help: "Upstream requests for an index or a file."},
		[]string{"ecosystem", "kind", "result"})}
	t.errors, _ = simplelru.NewLRU[fetchKey, FetchError](maxFetchErrors, nil) // It fails only for a size below 1.
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "offing_fetches_in_flight", Help: "Indexes and files that are being fetched from upstream."},
		func() float64 { return float64(t.inFlight.Load()) })
	return t
}

// AddEcosystem creates the ecosystem's counters, so that they are exported before the first fetch.
func (t *FetchTracker) AddEcosystem(ecosystem string) {
	for _, kind := range []string{KindIndex, KindFile} {
		t.results.WithLabelValues(ecosystem, kind, "ok")
		t.results.WithLabelValues(ecosystem, kind, "error")
	}
}

// BeginFetch fails if the limit is reached. Otherwise the caller must call EndFetch.
func (t *FetchTracker) BeginFetch() error {
	if t.inFlight.Add(1) > t.limit && t.limit > 0 {
		t.EndFetch()
		return registry.NewUnavailableError(time.Second, "the mirror already has %d upstream fetches in flight (limits.fetches); try again", t.limit)
	}
	return nil
}

// EndFetch releases the slot that BeginFetch acquired.
func (t *FetchTracker) EndFetch() { t.inFlight.Add(-1) }

// RecordResult counts a fetch of the given kind that ended with err. A rate limit that outlasted the retries is a failure
// until a fetch of that kind succeeds.
func (t *FetchTracker) RecordResult(pkg policy.Package, kind string, err error) {
	t.RecordError(pkg, kind, err)
	ecosystem, result := pkg.Ecosystem, "ok"
	switch {
	case IsNotFound(err):
		result = "absent"
	case err != nil:
		result = "error"
	}
	t.results.WithLabelValues(ecosystem, kind, result).Inc()
	if status, ok := errors.AsType[*StatusError](err); ok && status.IsRateLimit() {
		t.failures.Set(rateLimitFailure, ecosystem+"/"+kind, fmt.Sprintf(
			"%s is rate limiting the mirror's %s %s requests, so uncached packages cannot be installed. Configure credentials for that upstream, or ask its operator for a higher limit.",
			status.Host, ecosystem, kind))
	} else if err == nil {
		t.failures.Clear(rateLimitFailure, ecosystem+"/"+kind)
	}
}

// RecordError sets the outcome of the last fetch of the given kind for pkg, without counting a fetch.
func (t *FetchTracker) RecordError(pkg policy.Package, kind string, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil || IsNotFound(err) || errors.Is(err, context.Canceled) {
		t.errors.Remove(fetchKey{pkg, kind})
	} else {
		t.errors.Add(fetchKey{pkg, kind}, FetchError{pkg, kind, err, time.Now()})
	}
}

// ListErrors returns the recent fetches that failed and have not succeeded since, oldest first.
func (t *FetchTracker) ListErrors() []FetchError {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.DeleteFunc(t.errors.Values(), func(e FetchError) bool { return time.Since(e.Time) > fetchErrorLifetime })
}
