// Package archive stores the signed indexes that Homebrew publishes, and selects the one that each ring is served. It
// also derives the history of every bottle from them: when it was first listed, and whether it was withdrawn.
package archive

import (
	"bytes"
	"context"
	"crypto/rsa"
	"fmt"
	"log/slog"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"offing/brew/syntax"
	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/policy"
	"offing/registry/upstream"
	"offing/storage"
)

// Options configures an Archive.
type Options struct {
	// API is the root of Homebrew's JSON API, and Key verifies its indexes.
	API *upstream.Server
	Key *rsa.PublicKey
	// Platforms are archived from startup. Any other platform is archived once a client requests it.
	Platforms []string
	// UsesDefaultPlatforms is true if Platforms was not configured, so that upstream may lack some of them.
	UsesDefaultPlatforms bool
	// Strict disables the cold start: no index is served until one reaches the minimum age.
	Strict bool
	// Pin, if it is not zero, is the latest generation time of an index that may be selected.
	Pin time.Time
	// Refresh is the poll interval.
	Refresh      time.Duration
	MaxIndexSize int64
	// ListRings returns every ring, so that pruning retains the snapshots that each will be served.
	ListRings func() []*policy.Ring
	// NewAgeChecker returns the function that evaluates an index for ring by its generation time. confirmedAt is when
	// upstream last confirmed the newest index. New and ImportIndex do not call it.
	NewAgeChecker func(ring *policy.Ring, confirmedAt time.Time) (func(published time.Time) policy.Verdict, error)
	// RaiseAlert must not block. key is the same on every replica for one occurrence, and version may be empty.
	RaiseAlert func(key, text, version string)
	Store      *storage.Store
	Now        func() time.Time
	Log        *slog.Logger
}

// RetryInterval is the poll interval after a failure.
const RetryInterval = 15 * time.Second

const (
	// firstPollTimeout replaces registry.RefreshTimeout for a platform that has no index yet. brew's curl aborts after
	// 5 s without data.
	firstPollTimeout = 3500 * time.Millisecond
	// maxClockSkew is how far the generation time of an index may be ahead of the local clock.
	maxClockSkew = 6 * time.Hour
	// maxPlatforms exceeds the number of platforms that Homebrew supports.
	maxPlatforms = 32
)

var errTooManyPlatforms = fmt.Errorf("the archive already has the maximum of %d platforms", maxPlatforms)

// sharedState is what an Archive and its platforms have in common.
type sharedState struct {
	opts Options
	// ctx is canceled when Run returns. Work that several requests wait for runs under it.
	ctx      context.Context
	revision atomic.Uint64
	// parseMu bounds memory use by allowing one index at a time to be parsed or compressed.
	parseMu sync.Mutex
}

func (s *sharedState) getTime() time.Time { return s.opts.Now().UTC() }

// GetMaxMinAge returns the largest minimum age of any ring.
func (s *sharedState) GetMaxMinAge() (maxMinAge time.Duration) {
	for _, ring := range s.opts.ListRings() {
		maxMinAge = max(maxMinAge, ring.MinAge)
	}
	return maxMinAge
}

// Archive holds the indexes of all platforms. It is safe for concurrent use.
type Archive struct {
	sharedState
	cancel context.CancelFunc
	// platforms is an immutable slice, sorted by name, that is replaced under mu.
	platforms atomic.Pointer[[]*Platform]
	mu        sync.Mutex
}

// New returns an archive of opts.Platforms and of the platforms in the store. It does not contact upstream.
func New(ctx context.Context, opts Options) (*Archive, error) {
	a := &Archive{}
	a.opts = opts
	a.ctx, a.cancel = context.WithCancel(context.WithoutCancel(ctx))
	a.platforms.Store(&[]*Platform{})
	for _, name := range opts.Platforms {
		if a.addPlatform(name) == nil {
			return nil, fmt.Errorf("brew.platforms has over %d names; list only those in use", maxPlatforms)
		}
	}
	if err := a.discoverPlatforms(ctx); err != nil {
		opts.Log.Warn("cannot list Homebrew's archive in the store", "error", err)
	}
	return a, nil
}

// IsActive reports whether any platform is archived. An inactive archive does not contact upstream.
func (a *Archive) IsActive() bool { return len(a.listPlatforms()) > 0 }

// GetRevision polls the platforms that are due, and returns a counter that changes whenever ListBottles may.
func (a *Archive) GetRevision(ctx context.Context) uint64 {
	refreshIfStale(ctx, a.opts.Refresh, a.listPlatforms()...)
	return a.revision.Load()
}

// Reload merges what other replicas have stored, and polls upstream at most once per second. Its waits are bounded.
func (a *Archive) Reload(ctx context.Context) {
	if a.opts.Store.Err() == nil {
		_ = a.discoverPlatforms(ctx) // The store logs its own failures.
		var reloads []*flight.Job
		for _, p := range a.listPlatforms() {
			reloads = append(reloads, p.startReload())
		}
		waitForAll(ctx, registry.RefreshTimeout, reloads)
	}
	refreshIfStale(ctx, time.Second, a.listPlatforms()...)
}

// OpenPlatform returns the platform with the given valid name. It adds the platform if it is new, and polls it if due.
func (a *Archive) OpenPlatform(ctx context.Context, name string) (*Platform, error) {
	p := a.findPlatform(name)
	if p == nil {
		a.removeUnknownPlatforms()
		if p = a.addPlatform(name); p == nil {
			return nil, errTooManyPlatforms
		}
	}
	refreshIfStale(ctx, a.opts.Refresh, p)
	return p, nil
}

func (a *Archive) listPlatforms() []*Platform { return *a.platforms.Load() }

func (a *Archive) findPlatform(name string) *Platform {
	for _, p := range a.listPlatforms() {
		if p.name == name {
			return p
		}
	}
	return nil
}

// addPlatform returns the named platform, adding it if necessary. It returns nil if maxPlatforms is reached.
func (a *Archive) addPlatform(name string) *Platform {
	a.mu.Lock()
	defer a.mu.Unlock()
	if p := a.findPlatform(name); p != nil || len(a.listPlatforms()) >= maxPlatforms {
		return p
	}
	p := newPlatform(&a.sharedState, name)
	platforms := append(slices.Clone(a.listPlatforms()), p)
	slices.SortFunc(platforms, func(a, b *Platform) int { return strings.Compare(a.name, b.name) })
	a.platforms.Store(&platforms)
	return p
}

// removeUnknownPlatforms removes the platforms that a client requested but upstream does not have, so that a
// nonexistent name costs one upstream request.
func (a *Archive) removeUnknownPlatforms() {
	a.mu.Lock()
	defer a.mu.Unlock()
	platforms := slices.DeleteFunc(slices.Clone(a.listPlatforms()), func(p *Platform) bool {
		return p.isAbsentUpstream() && p.state.Load().history == nil && !slices.Contains(a.opts.Platforms, p.name)
	})
	a.platforms.Store(&platforms)
}

// discoverPlatforms adds the platforms that an earlier run or another replica has archived.
func (a *Archive) discoverPlatforms(ctx context.Context) error {
	objects, err := a.opts.Store.Immutable.List(ctx, platformsPrefix)
	for _, object := range objects {
		if name := path.Base(path.Dir(object.Key)); syntax.IsValidPlatform(name) {
			a.addPlatform(name)
		}
	}
	return err
}

// ImportIndex archives a signed index from another source. Its generation time is signed, so an old index safely
// shortens the cold start.
func (a *Archive) ImportIndex(ctx context.Context, index []byte) error {
	file, err := a.copyToTempFile(bytes.NewReader(index))
	if err != nil {
		return err
	}
	defer file.Close()
	name, history, err := a.verifyAndParse(file)
	if err != nil {
		return err
	}
	p := a.addPlatform(name)
	if p == nil {
		return errTooManyPlatforms
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.loadFromStore(ctx); err != nil || p.state.Load().hasSnapshot(file.sum) {
		return err
	}
	history.Head.SeenAt = time.Time{} // An upstream index from the same second remains the head.
	return p.archiveIndex(ctx, file, history)
}

// Run polls every platform until ctx is canceled. It calls onTick at least once per second.
func (a *Archive) Run(ctx context.Context, onTick func()) {
	defer a.stopBackgroundWork()
	// Poll slightly early, so that the last confirmation never expires.
	interval := a.opts.Refresh / 10 * 9
	ticks := time.NewTicker(min(a.opts.Refresh/20, time.Second))
	defer ticks.Stop()
	for lastDiscovery := time.Now(); ctx.Err() == nil; {
		if time.Since(lastDiscovery) > a.opts.Refresh {
			lastDiscovery = time.Now()
			_ = a.discoverPlatforms(ctx) // The store logs its own failures.
		}
		a.removeUnknownPlatforms()
		for _, p := range a.listPlatforms() {
			if p.isPollDue(interval) || p.health.IsFailing() && !p.isAbsentUpstream() && p.isPollDue(RetryInterval) {
				p.startPoll()
			}
		}
		onTick()
		select {
		case <-ticks.C:
		case <-ctx.Done():
		}
	}
}

// stopBackgroundWork cancels polls and reloads, and waits until none of them accesses the store.
func (a *Archive) stopBackgroundWork() {
	a.cancel()
	for _, p := range a.listPlatforms() {
		<-p.startReload().Done()
	}
}

// refreshIfStale polls the platforms whose last poll is older than maxAge, and waits a bounded time for those that are
// not failing.
func refreshIfStale(ctx context.Context, maxAge time.Duration, platforms ...*Platform) {
	var polls []*flight.Job
	timeout := registry.RefreshTimeout
	for _, p := range platforms {
		if !p.isPollDue(maxAge) {
			continue
		}
		failing := p.health.IsFailing()
		if poll := p.startPoll(); !failing {
			polls = append(polls, poll)
			if p.state.Load().history == nil {
				timeout = firstPollTimeout
			}
		}
	}
	if !waitForAll(ctx, timeout, polls) && ctx.Err() == nil {
		// Mark the platforms as failing, so that an install waits once instead of once per bottle.
		for _, p := range platforms {
			p.recordPollTimeout(maxAge)
		}
	}
}

// waitForAll reports whether all jobs finished within timeout.
func waitForAll(ctx context.Context, timeout time.Duration, jobs []*flight.Job) bool {
	if len(jobs) == 0 {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for _, job := range jobs {
		select {
		case <-job.Done():
		case <-ctx.Done():
			return false
		}
	}
	return true
}
