// Package mirror is the request pipeline. For each request it loads the package's record (package metadata), evaluates
// it for the caller's ring (package evaluate), serves an index (package index) or a file (package download), and
// reports the outcome to a registry.Observer.
package mirror

import (
	"context"
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"offing/internal/lib/failure"
	"offing/internal/lib/flight"
	"offing/internal/lib/memcache"
	"offing/registry"
	"offing/registry/download"
	"offing/registry/index"
	"offing/registry/metadata"
	"offing/registry/osv"
	"offing/registry/policy"
	"offing/registry/upstream"
	"offing/storage"
)

// Options configure a Mirror. All fields are required.
type Options struct {
	Store *storage.Store
	// GetRuleSet is called on every request. Its result keeps its address until the rules change. An error denies every install.
	GetRuleSet func() (*policy.RuleSet, error)
	// ReloadSharedState loads the rules and advisories that other replicas have stored.
	ReloadSharedState func(context.Context) error
	Observer          registry.Observer
	// OnRemoval is called when upstream removes a version that the mirror has delivered. It must not block.
	OnRemoval func(registry.Spec)
	// OnSuspicious is called, possibly more than once, for a suspicious release of a package that the mirror has
	// delivered. isInUse is true if it had delivered that version too. It must not block.
	OnSuspicious func(spec registry.Spec, signals []policy.Signal, isInUse bool)
	// GetDefaultRing returns the ring for which releases are inspected in the background.
	GetDefaultRing func() *policy.Ring
	// RefreshInterval is how long a confirmation by upstream stays current.
	RefreshInterval time.Duration
	Limits          Limits
	Now             func() time.Time
	Log             *slog.Logger
	Metrics         prometheus.Registerer
	Failures        *failure.Tracker
}

// Limits bound the mirror's resource use.
type Limits struct {
	// Index and File are the maximum sizes of one decompressed index and of one file, in bytes.
	Index, File int64
	// Memory is the budget for cached records, parsed indexes, responses and small files, in bytes.
	Memory int64
	// Fetches is the maximum number of concurrent upstream fetches. Zero means no limit.
	Fetches int64
	// Revalidations is the maximum number of background requests to upstreams per second.
	Revalidations int
}

// Ecosystem configures one Repository.
type Ecosystem struct {
	Descriptor *registry.Descriptor
	Routes     *upstream.RouteTable
	// GetAdvisories is required, and is called on every request. The index may be nil, and keeps its address until its
	// records change. Age is measured no later than freshUntil, unless that is zero. An error denies every install.
	GetAdvisories func() (index *osv.Index, freshUntil time.Time, err error)
	// ActivateAdvisories, unless it is nil, is called on every request before GetAdvisories. It may wait for their first load.
	ActivateAdvisories func(context.Context)
	// GetExportExpiry, unless it is nil, returns when the advisories exceed osv.max_age, or zero for never. Age is
	// measured no later than that.
	GetExportExpiry func() time.Time
	// OnNameConflict is called when a private package is evaluated and a public one of its name is malware. It must not
	// block.
	OnNameConflict func(pkg policy.Package, advisoryIDs []string)
	// Threshold, unless it is nil, replaces the advisory threshold of every ring.
	Threshold *policy.Threshold
	// PopularNames are canonical names that a new package must not resemble, beside those that the mirror has delivered.
	PopularNames []string
}

// pipeline holds the stages that all repositories share.
type pipeline struct {
	opts Options
	// backgroundCtx bounds the work that requests share, so that no single request can cancel it.
	backgroundCtx context.Context
	Metadata      *metadata.Store
	indexes       *index.Cache
	downloads     *download.Manager
	reloadJobs    flight.Group

	inspectionQueue chan policy.Package
	// scanSlots limits the archives that are being read.
	scanSlots  chan struct{}
	scanCounts *prometheus.CounterVec
}

// GetTime returns the time by which verdicts are decided. It has no monotonic reading, so it compares with stored
// times as they compare with each other.
func (p *pipeline) GetTime() time.Time { return p.opts.Now().UTC() }

// GetBackgroundContext returns the context of the work that requests share. It ends when the mirror is closed.
func (p *pipeline) GetBackgroundContext() context.Context { return p.backgroundCtx }

// Mirror is the set of repositories. It is safe for concurrent use.
type Mirror struct {
	*pipeline
	cancel         context.CancelFunc
	fetches        *upstream.FetchTracker
	downloadCounts *prometheus.CounterVec
	repositories   []*Repository
}

// Repository is the pipeline of one ecosystem. It implements registry.Repository.
type Repository struct {
	*pipeline
	Ecosystem
	upstreams *metadata.Ecosystem
	// downloadCounts has its labels resolved in advance, for the warm path.
	downloadCounts map[policy.Kind]prometheus.Counter
}

// New returns a mirror without repositories.
func New(opts Options) *Mirror {
	ctx, cancel := context.WithCancel(context.Background())
	getShare := func(percent int64) int64 { return opts.Limits.Memory / 100 * percent }
	pool, fetches := &memcache.Pool{}, upstream.NewFetchTracker(opts.Limits.Fetches, opts.Metrics, opts.Failures)
	p := &pipeline{
		opts: opts, backgroundCtx: ctx,
		inspectionQueue: make(chan policy.Package, inspectionQueueLength), scanSlots: make(chan struct{}, 2*runtime.GOMAXPROCS(0)),
		scanCounts: promauto.With(opts.Metrics).NewCounterVec(
			prometheus.CounterOpts{Name: "offing_scans_total", Help: "Archives read for release inspection."}, []string{"ecosystem", "result"}),
	}
	p.Metadata = metadata.New(ctx, metadata.Options{
		Storage: opts.Store, Fetches: fetches, RefreshInterval: opts.RefreshInterval, MaxIndexSize: opts.Limits.Index, RevalidationRate: opts.Limits.Revalidations,
		Pool: pool, RecordMemory: getShare(35), DocumentMemory: getShare(15), ReceiveMemory: getShare(50), ParseMemory: getShare(25),
		NewDerived: func() any { return &derivedState{} }, OnRemoval: opts.OnRemoval, OnRefresh: p.queueInspection,
		Now: p.GetTime, Log: opts.Log, Metrics: opts.Metrics,
	})
	p.indexes = index.New(ctx, index.Options{Pool: pool, ResponseMemory: getShare(35), RenderMemory: getShare(25), Metrics: opts.Metrics})
	p.downloads = download.New(ctx, download.Options{
		Blobs: opts.Store.Blobs, Fetches: fetches, MaxFileSize: opts.Limits.File, Pool: pool, SmallFileMemory: getShare(15), Log: opts.Log,
	})
	return &Mirror{pipeline: p, cancel: cancel, fetches: fetches, downloadCounts: promauto.With(opts.Metrics).NewCounterVec(
		prometheus.CounterOpts{Name: "offing_downloads_total", Help: "Downloads evaluated."}, []string{"ecosystem", "verdict"})}
}

// AddRepository adds an ecosystem to the mirror. It must be called before Run and before the first request.
func (m *Mirror) AddRepository(ecosystem Ecosystem) *Repository {
	id := ecosystem.Descriptor.ID
	r := &Repository{m.pipeline, ecosystem, m.Metadata.AddEcosystem(ecosystem.Descriptor, ecosystem.Routes), map[policy.Kind]prometheus.Counter{}}
	for _, kind := range policy.Kinds {
		r.downloadCounts[kind] = m.downloadCounts.WithLabelValues(id, string(kind))
	}
	m.fetches.AddEcosystem(id)
	m.indexes.AddEcosystem(id)
	m.repositories = append(m.repositories, r)
	return r
}

// GetRepository returns the repository of the ecosystem with the given ID.
func (m *Mirror) GetRepository(id string) (*Repository, error) {
	for _, r := range m.repositories {
		if r.Descriptor.ID == id {
			return r, nil
		}
	}
	return nil, registry.NewInvalidInputError("this mirror does not serve %q", id)
}

// IsAdmitted reports whether the package limits of ring include pkg.
func (m *Mirror) IsAdmitted(ring *policy.Ring, pkg policy.Package) bool {
	if len(ring.Limits) == 0 {
		return true
	}
	r, err := m.GetRepository(pkg.Ecosystem)
	return err == nil && r.Descriptor.IsAdmitted(ring, pkg.Name)
}

// ListFailingUpstreams returns the IDs of the ecosystems that have an upstream whose last request failed.
func (m *Mirror) ListFailingUpstreams() (ids []string) {
	for _, r := range m.repositories {
		if slices.ContainsFunc(*r.Routes.GetRoutes(), r.upstreams.IsFailing) {
			ids = append(ids, r.Descriptor.ID)
		}
	}
	return ids
}

// ListFetchErrors returns the recent fetches from upstream that failed and have not succeeded since, oldest first.
func (m *Mirror) ListFetchErrors() []upstream.FetchError { return m.fetches.ListErrors() }

// Run retries failed saves, and revalidates and inspects the packages in use, until ctx ends.
func (m *Mirror) Run(ctx context.Context) {
	var wg sync.WaitGroup
	wg.Go(func() { m.runInspections(ctx) })
	m.Metadata.Run(ctx)
	wg.Wait()
}

// Close saves all unsaved changes, and then cancels the work that requests share.
func (m *Mirror) Close(ctx context.Context) error {
	defer m.cancel()
	return m.Metadata.SaveAll(ctx)
}
