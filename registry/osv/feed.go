// Package osv maintains a local index of OSV's advisories and matches versions against it. It reads OSV's bulk export,
// so no package name leaves the machine, and it stores the index, so that a restart needs no download.
package osv

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"offing/internal/lib/clock"
	"offing/internal/lib/failure"
	"offing/registry/policy"
	"offing/storage"
)

// DefaultSource is the root of OSV's export.
const DefaultSource = "https://storage.googleapis.com/osv-vulnerabilities"

const (
	defaultRefresh = 15 * time.Minute
	// With 50% jitter, maxBackoff detects a recovery within 20 s.
	maxBackoff = 12 * time.Second
	// shrunkRetryDelay is longer, because each retry may download the archive.
	shrunkRetryDelay = time.Minute
	// PollInterval leaves 2 s to load an index that another replica has stored, so that it applies within 5 s.
	PollInterval = 3 * time.Second
	// A sync time more than maxClockSkew in the future comes from an incorrect clock. Trusting it would release
	// versions from quarantine without current advisories.
	maxClockSkew = time.Hour
)

// Options configures a Feed.
type Options struct {
	// Source is a URL or directory with the layout of OSV's export. Default: DefaultSource.
	Source     string
	Ecosystems []Ecosystem
	Refresh    time.Duration
	// MaxAge is how long after its newest record the export counts as current. Zero means forever.
	MaxAge time.Duration
	Client interface {
		Do(*http.Request) (*http.Response, error)
	}
	// Store persists the indexes under "osv/". If it is nil, every start downloads the export.
	Store storage.Bucket
	// NewSignal, if set, is storage.Store.NewSignal.
	NewSignal func(prefix string) *storage.Signal
	// Now is the clock for every recorded time. Timers use real time.
	Now      func() time.Time
	Log      *slog.Logger
	Failures *failure.Tracker
	// Progress, if set, reports the progress of the first load in bytes of the archive. It is called concurrently for
	// different ecosystems, and not for an optional one, which loads while another program may be using the terminal.
	Progress func(ecosystem string, done, total int64)
	// OnChange, if set, is called after an index is replaced, with the packages whose records changed. It is not called
	// for the first load. Compare names through Ecosystem.NormalizeName. OnChange may call GetIndex, but not Sync or
	// Reload.
	OnChange func(ecosystem string, names []string)
}

// NotLoadedError reports that no advisories are available for an ecosystem.
type NotLoadedError struct {
	Ecosystem string
	// Cause is the last failure, or nil while the first attempt is in progress.
	Cause error
}

func (e *NotLoadedError) Error() string {
	cause := "are still loading; try again shortly"
	if e.Cause != nil {
		cause = "are not loaded: " + e.Cause.Error()
	}
	return fmt.Sprintf("the %s advisories %s. If OSV is unreachable, set --osv to a directory that contains its export, "+
		"or use --osv off to enforce only the minimum age", e.Ecosystem, cause)
}

func (e *NotLoadedError) Unwrap() error { return e.Cause }

var errUnknownEcosystem = errors.New("this mirror does not sync advisories for the ecosystem")

// Feed keeps the Index of each ecosystem up to date. It is safe for concurrent use.
type Feed struct {
	options Options
	syncers []*ecosystemSyncer
	poller  storage.Poller
}

// New returns a Feed with no index loaded. Call Run or Sync to load them.
func New(options Options) *Feed {
	options.Source = cmp.Or(options.Source, DefaultSource)
	options.Log = cmp.Or(options.Log, slog.New(slog.DiscardHandler))
	if options.Refresh <= 0 {
		options.Refresh = defaultRefresh
	}
	if options.Client == nil {
		options.Client = http.DefaultClient
	}
	if options.Now == nil {
		options.Now = time.Now
	}
	f := &Feed{options: options, poller: storage.Poller{MaxInterval: defaultRefresh}}
	if options.NewSignal != nil {
		f.poller.Signal = options.NewSignal(rootPrefix)
		f.options.Store = f.poller.Signal.WrapBucket(options.Store)
	}
	for _, ecosystem := range options.Ecosystems {
		clock := &syncClock{httpDoer: options.Client, now: options.Now}
		s := &ecosystemSyncer{
			clock:      clock,
			Feed:       f,
			firstSync:  syncResult{done: make(chan struct{})},
			ecosystem:  ecosystem,
			source:     newSource(options.Source, ecosystem.Name, clock),
			log:        options.Log.With("ecosystem", ecosystem.Name),
			syncLock:   semaphore.NewWeighted(1),
			reloadLock: semaphore.NewWeighted(1),
		}
		if s.started = make(chan struct{}); !ecosystem.IsOptional {
			s.startSyncs()
		}
		s.sourceID = fmt.Sprintf("%.8x", sha256.Sum256([]byte(s.source.getLocation(""))))
		s.current.Store(&syncState{notLoaded: &NotLoadedError{Ecosystem: ecosystem.Name}})
		f.syncers = append(f.syncers, s)
	}
	return f
}

// GetIndex returns the current index of the ecosystem with the given OSV name, and the start time of the last
// successful sync. The pointer changes only when records change. Until the ecosystem is loaded, the error is a
// *NotLoadedError. GetIndex does not lock or allocate.
func (f *Feed) GetIndex(ecosystem string) (index *Index, synced time.Time, err error) {
	s := f.findSyncer(ecosystem)
	if s == nil {
		return nil, time.Time{}, &NotLoadedError{Ecosystem: ecosystem, Cause: errUnknownEcosystem}
	}
	state := s.current.Load()
	if state.notLoaded != nil {
		return nil, time.Time{}, state.notLoaded
	}
	return state.index, state.Synced, nil
}

func (f *Feed) findSyncer(ecosystem string) *ecosystemSyncer {
	for _, s := range f.syncers {
		if s.ecosystem.Name == ecosystem {
			return s
		}
	}
	return nil
}

// GetExportExpiry returns the time of the newest record in any ecosystem plus Options.MaxAge, or the zero time if there
// is no such record. It does not lock or allocate.
func (f *Feed) GetExportExpiry() time.Time {
	var newest int64
	for _, s := range f.syncers {
		newest = max(newest, s.current.Load().Newest)
	}
	if newest == 0 || f.options.MaxAge == 0 {
		return time.Time{}
	}
	return fromNanos(newest).Add(f.options.MaxAge)
}

// GetShrunkError returns why the export of the ecosystem with the given OSV name was rejected, or nil.
func (f *Feed) GetShrunkError(ecosystem string) *ShrunkError {
	if s := f.findSyncer(ecosystem); s != nil {
		return s.current.Load().Cursor.Shrunk
	}
	return nil
}

// AcceptExport reads the export of ecosystem again, and removes the known records that it lacks. It removes none, and
// fails, unless accepted, a result of GetShrunkError, covers them.
func (f *Feed) AcceptExport(ctx context.Context, ecosystem string, accepted *ShrunkError) error {
	s := f.findSyncer(ecosystem)
	if s == nil {
		return errUnknownEcosystem
	}
	return s.syncExport(ctx, accepted)
}

// Run loads the stored indexes, then syncs every Options.Refresh until ctx is canceled. It logs a failure and retries
// within 20 s. It also calls ReloadIfChanged every PollInterval.
func (f *Feed) Run(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() {
		for clock.SleepFor(ctx, PollInterval) {
			_ = f.ReloadIfChanged(ctx) // The store reports its own outage.
			f.checkExportAge()
		}
	})
	_ = f.forEachSyncer(func(s *ecosystemSyncer) error { return s.runLoop(ctx) })
}

// WaitForFirstSync returns the result of the first sync of Run. If the change list was sufficient, it does not wait for
// the daily reload of the archive. It ignores the optional ecosystems.
func (f *Feed) WaitForFirstSync(ctx context.Context) error {
	return f.forEachSyncer(func(s *ecosystemSyncer) error {
		if s.ecosystem.IsOptional {
			return nil
		}
		select {
		case <-s.firstSync.done:
			return s.firstSync.err
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}

// Sync syncs every active ecosystem now, after any sync that is in progress.
func (f *Feed) Sync(ctx context.Context) error {
	defer f.checkExportAge()
	return f.forEachSyncer(func(s *ecosystemSyncer) error {
		if !s.isActive() {
			return nil
		}
		return s.syncExport(ctx, nil)
	})
}

// ReloadIfChanged calls Reload if the store's signal shows that a replica has stored something.
func (f *Feed) ReloadIfChanged(ctx context.Context) error {
	return f.poller.LoadIfChanged(ctx, f.Reload)
}

// Reload loads the records and sync times that other replicas have stored. If there are none, it costs one List call.
func (f *Feed) Reload(ctx context.Context) error {
	if f.options.Store == nil {
		return nil
	}
	objects, err := f.listObjects(ctx, rootPrefix)
	if err != nil {
		return err
	}
	return f.forEachSyncer(func(s *ecosystemSyncer) error { return s.reloadFromListing(ctx, objects) })
}

func (f *Feed) forEachSyncer(do func(*ecosystemSyncer) error) error {
	errs := make([]error, len(f.syncers))
	var wg sync.WaitGroup
	for i, s := range f.syncers {
		wg.Go(func() { errs[i] = do(s) })
	}
	wg.Wait()
	return errors.Join(errs...)
}

// checkExportAge records a failure while the export is past Options.MaxAge or has no record in any ecosystem.
func (f *Feed) checkExportAge() {
	const kind = "advisories_expired"
	isAnyLoaded, isEmpty := false, true
	for _, s := range f.syncers {
		if !s.isActive() {
			continue
		}
		state := s.current.Load()
		if state.notLoaded != nil && state.notLoaded.Cause == nil {
			return // This ecosystem may have the newest record.
		}
		isAnyLoaded = isAnyLoaded || state.notLoaded == nil
		isEmpty = isEmpty && (state.index == nil || len(state.index.offsets) == 0)
	}
	switch expiry := f.GetExportExpiry(); {
	case isAnyLoaded && isEmpty:
		f.options.Failures.Set(kind, "", "The OSV export has no records, so known malware is not denied. Set osv.source to a complete export.")
	case !expiry.IsZero() && f.options.Now().After(expiry):
		f.options.Failures.Set(kind, "", fmt.Sprintf("The newest record of the OSV export is from %s, which is more than osv.max_age (%s) ago. "+
			"Later advisories are unknown, so no version leaves quarantine. Update the export.",
			policy.FormatTime(expiry.Add(-f.options.MaxAge)), policy.FormatDuration(f.options.MaxAge)))
	default:
		f.options.Failures.Clear(kind, "")
	}
}
