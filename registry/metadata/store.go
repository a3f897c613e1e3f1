// Package metadata maintains the record of each package: it loads the record from the object store, refreshes it from
// upstream, merges it with the records of other replicas, and saves it. It applies no policy.
package metadata

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"offing/internal/lib/breaker"
	"offing/internal/lib/flight"
	"offing/internal/lib/memcache"
	"offing/registry"
	"offing/registry/policy"
	"offing/registry/upstream"
	"offing/storage"
	"offing/storage/replicated"
)

// packageOverhead is the approximate memory use of a Package without its files, in bytes.
const packageOverhead = 1500

// Options configure a Store.
type Options struct {
	Storage *storage.Store
	Fetches *upstream.FetchTracker
	// RefreshInterval is the age at which a record becomes stale.
	RefreshInterval time.Duration
	// RevalidationRate limits the background requests to upstreams, per second.
	RevalidationRate int
	// MaxIndexSize limits an index after decompression, in bytes.
	MaxIndexSize int64
	// Pool holds the packages, of which RecordMemory bytes are guaranteed.
	Pool         *memcache.Pool
	RecordMemory int64
	// DocumentMemory limits the cached parsed indexes. ReceiveMemory and ParseMemory limit the indexes that are being
	// downloaded and parsed. All are in bytes.
	DocumentMemory, ReceiveMemory, ParseMemory int64
	// NewDerived returns the initial value of Package.Derived.
	NewDerived func() any
	// OnRemoval is called when upstream is first seen to have removed a version that the mirror has delivered.
	OnRemoval func(registry.Spec)
	// OnRefresh is called after upstream has answered a request for the index of a known package. It must not block.
	OnRefresh func(*Package)
	Now       func() time.Time
	Log       *slog.Logger
	Metrics   prometheus.Registerer
}

// Store holds the packages of all ecosystems. It is safe for concurrent use.
type Store struct {
	opts Options
	// backgroundCtx bounds the work that requests share, so that no single request can cancel it.
	backgroundCtx context.Context
	ecosystems    map[string]*Ecosystem

	creationMu sync.Mutex // Makes the lookup and creation of a Package atomic.
	packages   *memcache.Cache[policy.Package, *Package]
	documents  *memcache.Cache[documentKey, *registry.Index]
	unsaved    unsavedSet
	// recent is the set of packages in use. It outlives their cached state.
	recent *lru.Cache[policy.Package, *recentPackage]
	// missingAt has the time at which a public upstream last lacked a name that has no record.
	missingAt *lru.Cache[policy.Package, time.Time]

	// revalidatedAt is the start of the last complete pass over recent.
	revalidatedAt      atomic.Pointer[time.Time]
	storedNames        storedNames
	firstDeliveryCount atomic.Uint64

	receiveLimiter, parseLimiter memcache.Limiter
	parseCounts, waitTimeouts    *prometheus.CounterVec
}

// Ecosystem is the set of upstreams of one ecosystem, with their health.
type Ecosystem struct {
	Descriptor *registry.Descriptor
	Routes     *upstream.RouteTable
	// states maps each *upstream.Route to its *routeState.
	states sync.Map
}

// routeState is the mutable state of one upstream.
type routeState struct {
	breaker breaker.Breaker
	// pendingTimeQueries counts the calls that are waiting for a registry.PublishTimeSource.
	pendingTimeQueries atomic.Int32
}

// Package is the in-memory state of one package.
type Package struct {
	ID    policy.Package
	Route *upstream.Route
	// Derived is the caller's cache of values that are computed from the record. It is evicted with the package.
	Derived any

	// selectedFrom is the last result of GetRoutes that selects Route for the package.
	selectedFrom  atomic.Pointer[upstream.Routes]
	routeState    *routeState
	fileSource    registry.FileSource // nil unless the package is partial
	record        atomic.Pointer[PackageRecord]
	usageRevision atomic.Uint64
	// useRecordedAt is the Unix time at which RecordUse last updated the package.
	useRecordedAt atomic.Int64
	// unsavedAfter is the latest ConfirmedAt that is in the object store or is being saved, in Unix nanoseconds.
	unsavedAfter atomic.Int64

	refreshJobs, publishTimeJobs, syncJobs flight.Group
	probeJobs                              flight.Map[string, struct{}]
	// storedRecords maps the key of each merged record object to the hash of its index.
	storedRecords replicated.Set[string]

	mu    sync.Mutex
	usage UsageStats
	// absentAt has the times at which ProbeVersion last found optional files to be absent.
	absentAt map[string]time.Time
	// retryRefreshAt delays revalidation after a failed refresh of this package.
	retryRefreshAt time.Time
	// publishTimesQueriedAt is when the registry.PublishTimeSource was last queried.
	publishTimesQueriedAt time.Time
	// storedConfirmedAt is the latest ConfirmedAt of a record in the object store.
	storedConfirmedAt time.Time
	// unsavedIndex holds upstream's index until it is in the object store.
	unsavedIndex *registry.EncodedIndex
}

// New returns a Store without ecosystems. Work that requests share runs until ctx ends.
func New(ctx context.Context, opts Options) *Store {
	factory := promauto.With(opts.Metrics)
	s := &Store{
		opts: opts, backgroundCtx: ctx, ecosystems: map[string]*Ecosystem{},
		packages: memcache.New[policy.Package, *Package](opts.Pool, opts.RecordMemory),
		// A parsed index is needed only until its formats are rendered, so this cache borrows no memory.
		documents:      memcache.New[documentKey, *registry.Index](&memcache.Pool{}, opts.DocumentMemory),
		receiveLimiter: memcache.NewLimiter(opts.ReceiveMemory),
		parseLimiter:   memcache.NewLimiter(opts.ParseMemory),
		parseCounts: factory.NewCounterVec(
			prometheus.CounterOpts{Name: "offing_index_parses_total", Help: "Upstream indexes parsed."}, []string{"ecosystem"}),
		waitTimeouts: factory.NewCounterVec(
			prometheus.CounterOpts{Name: "offing_vain_waits_total", Help: "Waits for upstream or the store that timed out."}, []string{"for"}),
	}
	s.recent, _ = lru.New[policy.Package, *recentPackage](maxRecentPackages) // It fails only for a capacity below one.
	s.missingAt, _ = lru.New[policy.Package, time.Time](maxMissingNames)
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "offing_revalidation_lag_seconds", Help: "Time since the start of the last complete revalidation of the packages in use."},
		func() float64 { return time.Since(*s.revalidatedAt.Load()).Seconds() })
	s.revalidatedAt.Store(new(time.Now()))
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "offing_unsaved_packages", Help: "Packages with changes that are not in the store yet."},
		func() float64 { return float64(len(s.unsaved.listPackages())) })
	return s
}

// AddEcosystem registers an ecosystem. It must be called before the store is used concurrently.
func (s *Store) AddEcosystem(descriptor *registry.Descriptor, routes *upstream.RouteTable) *Ecosystem {
	e := &Ecosystem{Descriptor: descriptor, Routes: routes}
	s.ecosystems[descriptor.ID] = e
	s.parseCounts.WithLabelValues(descriptor.ID)
	return e
}

// IsFailing reports whether the last request to route, which is one of e.Routes, failed or timed out.
func (e *Ecosystem) IsFailing(route *upstream.Route) bool {
	return e.getState(route).breaker.IsFailing()
}

func (e *Ecosystem) getState(route *upstream.Route) *routeState {
	state, ok := e.states.Load(route)
	if !ok {
		state, _ = e.states.LoadOrStore(route, &routeState{})
	}
	return state.(*routeState)
}

// GetPackage returns the state of the package called name, without I/O. Its record is nil until it is loaded.
func (s *Store) GetPackage(e *Ecosystem, name string) (*Package, error) {
	// Only canonical names are cached, so a hit needs no validation.
	if p, ok := s.packages.GetValue(policy.Package{Ecosystem: e.Descriptor.ID, Name: name}); ok && p.selectedFrom.Load() == e.Routes.GetRoutes() {
		return p, nil
	}
	name, err := e.Descriptor.CanonicalizeName(name)
	if err != nil {
		return nil, registry.NewInvalidInputError("%v", err)
	}
	id := policy.Package{Ecosystem: e.Descriptor.ID, Name: name}

	s.creationMu.Lock()
	defer s.creationMu.Unlock()
	routes := e.Routes.GetRoutes()
	route := routes.SelectRoute(e.Descriptor, name)
	p, isCached := s.packages.GetValue(id)
	if !isCached {
		p = s.unsaved.findPackage(id) // An evicted package with unsaved changes is more recent than the object store.
	}
	if p == nil || p.Route != route {
		p = &Package{ID: id, Route: route, Derived: s.opts.NewDerived(), routeState: e.getState(route), storedRecords: replicated.Set[string]{
			Bucket: s.opts.Storage.Immutable, Prefix: formatKeyPrefix(id, route.IsPrivate()), IsMember: isRecordKey,
		}}
		p.fileSource, _ = route.Source.(registry.FileSource)
	}
	p.selectedFrom.Store(routes)
	s.cachePackage(p)
	return p, nil
}

// GetRecord returns the package's current record, or nil if it has not been loaded.
func (p *Package) GetRecord() *PackageRecord { return p.record.Load() }

// cachePackage adds p to the cache, or updates its size.
func (s *Store) cachePackage(p *Package) {
	size := int64(packageOverhead)
	if record := p.GetRecord(); record != nil {
		size += record.FileList.estimateSize()
	}
	s.packages.SetValue(p.ID, p, size)
}

// updateRecord replaces the record of p with the result of update, which is called with p.mu held.
func (s *Store) updateRecord(p *Package, update func(previous *PackageRecord) *PackageRecord) (previous, updated *PackageRecord) {
	p.mu.Lock()
	previous = p.GetRecord()
	updated = update(previous)
	p.record.Store(updated)
	p.mu.Unlock()
	s.keepConfirmation(p)
	if updated != nil && (previous == nil || previous.FileList != updated.FileList) {
		s.cachePackage(p)
	}
	return previous, updated
}

// Run retries failed saves and revalidates the packages in use until ctx ends.
func (s *Store) Run(ctx context.Context) {
	var wg sync.WaitGroup
	wg.Go(func() { s.runSaveLoop(ctx) })
	wg.Go(func() { s.runRevalidation(ctx) })
	wg.Wait()
}
