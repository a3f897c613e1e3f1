package brew

import (
	"context"
	"crypto/sha256"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"offing/brew/archive"
	"offing/brew/syntax"
	"offing/internal/ecosystem"
	"offing/internal/lib/flight"
	"offing/internal/lib/jsonscan"
	"offing/registry"
	"offing/registry/osv"
	"offing/registry/policy"
	"offing/registry/upstream"
)

// advisoryFeed is an immutable snapshot of Homebrew's advisory feed.
type advisoryFeed struct {
	// index is nil until the feed has been loaded.
	index     *osv.Index
	etag      string
	deletions osv.Deletions
	// storedSum is the SHA-256 of the stored copy that was last read or written.
	storedSum [sha256.Size]byte
	// shrunk is nil unless upstream's current feed was rejected.
	shrunk *osv.ShrunkError
	// attemptedAt is when the last sync started, and err is its result. syncedAt is when the last successful one started.
	attemptedAt, syncedAt time.Time
	err                   error
}

// advisorySource syncs Homebrew's own advisory feed, which OSV does not export. It is safe for concurrent use.
type advisorySource struct {
	deps ecosystem.BackendDeps
	api  *upstream.Server
	// threshold is the value of brew.block.
	threshold policy.Threshold
	// isActive reports whether Homebrew is in use. Until then the feed is not fetched.
	isActive func() bool
	ctx      context.Context
	cancel   context.CancelFunc
	syncs    flight.Group
	syncMu   sync.Mutex // held during a sync
	feedMu   sync.Mutex // held while feed is replaced
	feed     atomic.Pointer[advisoryFeed]
}

func newAdvisorySource(deps ecosystem.BackendDeps, api *upstream.Server, threshold policy.Threshold, isActive func() bool) *advisorySource {
	s := &advisorySource{deps: deps, api: api, threshold: threshold, isActive: isActive}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.feed.Store(&advisoryFeed{})
	return s
}

// isRequired reports whether brew.block makes verdicts depend on the feed being loaded and current.
func (s *advisorySource) isRequired() bool { return s.threshold != policy.BlockMalware }

// isEnabled reports whether the feed is read.
func (s *advisorySource) isEnabled() bool {
	return (!s.deps.AdvisoriesOff || s.isRequired()) && s.isActive()
}

// GetAdvisories returns the feed's index, and the time until which it counts as current if it is required.
func (s *advisorySource) GetAdvisories() (*osv.Index, time.Time, error) {
	switch f := s.feed.Load(); {
	case !s.isRequired() || !s.isActive():
		return f.index, time.Time{}, nil
	case f.index == nil:
		err := registry.NewUnavailableError(5*time.Second, "Homebrew's advisories are not loaded yet, and brew.block requires them; wait, or unset brew.block")
		if f.err != nil {
			err.Message += " (" + f.err.Error() + ")"
		}
		return nil, time.Time{}, err
	default:
		return f.index, f.syncedAt.Add(s.deps.AdvisoryRefresh), nil
	}
}

// syncIfDue returns the running sync, starting one if necessary, or nil if none is due.
func (s *advisorySource) syncIfDue() *flight.Job {
	f, interval := s.feed.Load(), s.deps.AdvisoryRefresh/10*9
	if f.err != nil && s.isRequired() {
		interval = min(interval, archive.RetryInterval)
	}
	if !s.isEnabled() || s.deps.Now().Sub(f.attemptedAt).Abs() < interval {
		return nil
	}
	return s.syncs.JoinOrStart(func() error {
		_ = s.syncAdvisories(nil) // The feed holds the error.
		return nil
	})
}

// acceptFeed implements ecosystem.Advisories.AcceptExport.
func (s *advisorySource) acceptFeed(_ context.Context, accepted *osv.ShrunkError) error {
	return s.syncAdvisories(accepted)
}

// waitIfStale starts a sync if one is due. It waits up to registry.RefreshTimeout if verdicts may be wrong without it.
func (s *advisorySource) waitIfStale(ctx context.Context) {
	f := s.feed.Load()
	expired := s.isRequired() && s.deps.Now().Sub(f.syncedAt) > s.deps.AdvisoryRefresh
	if job := s.syncIfDue(); job != nil && f.err == nil && (f.index == nil || expired) {
		ctx, cancel := context.WithTimeout(ctx, registry.RefreshTimeout)
		defer cancel()
		_, _ = job.Wait(ctx) // After a timeout, the caller uses the previous feed.
	}
}

// stopSyncing cancels the running sync and waits until it no longer accesses the store.
func (s *advisorySource) stopSyncing() {
	s.cancel()
	if job := s.syncs.GetRunning(); job != nil {
		<-job.Done()
	}
}

// updateFeed replaces s.feed with a copy that modify has changed.
func (s *advisorySource) updateFeed(modify func(*advisoryFeed)) {
	s.feedMu.Lock()
	defer s.feedMu.Unlock()
	previous := s.feed.Load()
	next := *previous
	if modify(&next); next.shrunk != nil {
		s.deps.Failures.Set(osv.FailureShrunk, Protocol.ID, next.shrunk.FormatFailure(Protocol.ID))
	} else {
		s.deps.Failures.Clear(osv.FailureShrunk, Protocol.ID)
	}
	if s.feed.Store(&next); previous.index != next.index {
		s.deps.NotifyAdvisoriesChanged()
	}
}

// syncAdvisories applies upstream's feed. It removes the records that a shrunken feed lacks only if accepted covers them.
func (s *advisorySource) syncAdvisories(accepted *osv.ShrunkError) error {
	s.syncMu.Lock()
	defer s.syncMu.Unlock()
	startedAt := s.deps.Now().UTC()
	storeErr := s.mergeStoredFeed()
	fetched, err := s.fetchFeed(s.feed.Load().etag, startedAt)
	s.updateFeed(func(f *advisoryFeed) {
		if err == nil && fetched.index != nil {
			err = s.applyFetchedFeed(f, fetched, accepted, startedAt)
		}
		if err == nil {
			f.syncedAt = startedAt
		} else if f.err == nil && s.ctx.Err() == nil {
			s.deps.Log.Warn("cannot read Homebrew's advisories", "error", err)
		}
		f.attemptedAt, f.err = startedAt, err
	})
	// A stored copy that could not be read may have records that the feed has lost.
	if err == nil && fetched.index != nil && storeErr == nil {
		s.storeFeed(fetched.gzipData)
	}
	return err
}

// fetchedFeed is one response from upstream. Its index is nil if the feed has not changed.
type fetchedFeed struct {
	index    *osv.Index
	etag     string
	gzipData []byte
}

// fetchFeed requests the feed, unless it still has the given etag. startedAt becomes the gzip modification time.
func (s *advisorySource) fetchFeed(etag string, startedAt time.Time) (fetched fetchedFeed, err error) {
	header := http.Header{"Accept-Encoding": {"gzip"}}
	if etag != "" {
		header.Set("If-None-Match", etag)
	}
	resp, err := s.api.Get(s.ctx, s.api.BuildURL("advisories.json"), header)
	if err != nil {
		return fetched, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fetched, nil
	}
	body, err := archive.DecodeBody(resp)
	if err != nil {
		return fetched, err
	}
	fetched.etag = resp.Header.Get("Etag")
	fetched.gzipData, err = archive.CompressGzip(startedAt, func(w io.Writer) (err error) {
		fetched.index, err = compileAdvisories(io.TeeReader(io.LimitReader(body, s.deps.MaxIndexSize), w))
		return err
	})
	return fetched, err
}

func (s *advisorySource) applyFetchedFeed(f *advisoryFeed, fetched fetchedFeed, accepted *osv.ShrunkError, now time.Time) error {
	update, err := f.index.ApplyUpdate(fetched.index, f.deletions, now)
	if err != nil {
		return err
	}
	if update.Shrunk != nil && accepted.CoversError(update.Shrunk) {
		update = osv.Update{Index: fetched.index}
	}
	if f.index, f.deletions, f.shrunk, f.etag = update.Index, update.Deletions, update.Shrunk, ""; f.shrunk != nil {
		return f.shrunk
	}
	if len(update.DeletedIDs) > 0 {
		s.deps.Log.Warn("removed advisories that Homebrew's feed has deleted", "ids", update.DeletedIDs)
	}
	f.etag, f.storedSum = fetched.etag, sha256.Sum256(fetched.gzipData)
	return nil
}

// compileAdvisories parses {"advisories": {FORMULA: [RECORD, ...]}}, with one record in memory at a time.
func compileAdvisories(r io.Reader) (*osv.Index, error) {
	return osv.CompileIndex(osv.Ecosystem{Name: "Homebrew", CompareVersions: syntax.CompareVersions}, func(addRecord func([]byte) error) error {
		hasAdvisories := false
		readAdvisories := json.UnmarshalFromFunc(func(decoder *jsontext.Decoder, _ *advisoryLists) error {
			hasAdvisories = decoder.PeekKind() == jsontext.KindBeginObject
			return jsonscan.ElementVisitor[jsontext.Value](func(record *jsontext.Value) error { return addRecord(*record) }).UnmarshalJSONFrom(decoder)
		})
		var feed struct {
			Advisories advisoryLists `json:"advisories"`
		}
		// The check for duplicate names would keep every name in memory.
		if err := json.UnmarshalRead(r, &feed, json.WithUnmarshalers(readAdvisories), jsontext.AllowDuplicateNames(true)); err != nil || hasAdvisories {
			return err
		}
		return errors.New(`the feed has no "advisories"`)
	})
}

// advisoryLists marks the member that compileAdvisories streams.
type advisoryLists struct{}
