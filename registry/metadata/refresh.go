package metadata

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"offing/internal/lib/clock"
	"offing/internal/lib/flight"
	"offing/internal/lib/memcache"
	"offing/registry"
	"offing/registry/upstream"
)

const (
	// storeWriteTimeout is the maximum time that a request waits for an optional write to the object store.
	storeWriteTimeout = 400 * time.Millisecond
	// optionalSaveDelay postpones a save for which no request waits, so that it does not compete for processors with
	// the request that fetched the index.
	optionalSaveDelay = 40 * time.Millisecond
	// maxSaveWait is the maximum time that a fetched index counts against ReceiveMemory while it is being saved.
	maxSaveWait = 30 * time.Second
	// refreshRetryInterval is the delay before a package whose refresh failed is revalidated again.
	refreshRetryInterval = 2 * time.Second
	// missingLifetime is how long a name that a public upstream lacks is not looked up again. A private upstream is always
	// asked, because its packages are installed as soon as they are published.
	missingLifetime, maxMissingNames = time.Minute, 10_000
	// maxQuarantineWindow is longer than any practical minimum age.
	maxQuarantineWindow = 120 * 24 * time.Hour
)

// LoadRecord loads the record of p from the object store, or from upstream if none is stored. isRefreshed is true if
// upstream was queried. incoming is the client's request, for loop detection; it may be nil here and below.
func (s *Store) LoadRecord(ctx context.Context, p *Package, incoming *http.Request) (isRefreshed bool, err error) {
	newMissingError := func() error {
		s.packages.RemoveValue(p.ID)
		return registry.NewNotFoundError("%s does not exist upstream; check its spelling", p.ID)
	}
	if missingAt, ok := s.missingAt.Get(p.ID); ok && !p.Route.IsPrivate() && s.opts.Now().Sub(missingAt).Abs() < min(missingLifetime, s.opts.RefreshInterval) {
		return true, newMissingError()
	}
	if _, err := s.StartSync(p).Wait(ctx); p.GetRecord() != nil {
		return false, nil
	} else if err != nil {
		return false, err
	}
	_, err = p.refreshJobs.JoinOrStart(func() error {
		if p.GetRecord() != nil {
			return nil // A concurrent request has finished its refresh since the check above.
		}
		return s.refreshRecord(p, incoming, conditional)
	}).Wait(ctx)
	if upstream.IsNotFound(err) {
		s.missingAt.Add(p.ID, s.opts.Now())
		return true, newMissingError()
	}
	return true, err
}

// RefreshPackage joins or starts a refresh of p, and waits for it.
func (s *Store) RefreshPackage(ctx context.Context, p *Package, incoming *http.Request) error {
	_, err := p.refreshJobs.JoinOrStart(func() error { return s.refreshRecord(p, incoming, conditional) }).Wait(ctx)
	return err
}

// RefreshIfChanged refreshes p if its source is a registry.RevisionSource whose revision differs from the record's.
func (s *Store) RefreshIfChanged(ctx context.Context, p *Package) error {
	source, ok := p.Route.Source.(registry.RevisionSource)
	if !ok {
		return nil
	}
	revision, list := source.GetRevision(ctx), p.GetRecord().FileList
	if h := list.history; h != nil && list.sourceRevision == revision && (h.ExpiresAt.IsZero() || s.opts.Now().Before(h.ExpiresAt)) {
		return nil
	}
	_, err := p.refreshJobs.StartAfterCurrent(func() error { return s.refreshRecord(p, nil, conditional) }).Wait(ctx)
	return err
}

// fetchMode selects whether a refresh may be answered with "not modified".
type fetchMode bool

const (
	conditional   fetchMode = false
	unconditional fetchMode = true
)

// fetchLease implements registry.FetchLease.
type fetchLease struct {
	memcache.Reservation
	fetches *upstream.FetchTracker
	// isStarted is true if the source has contacted upstream.
	isStarted bool
}

func (l *fetchLease) BeginRequest() error {
	err := l.fetches.BeginFetch()
	l.isStarted = err == nil
	return err
}

// releaseLease releases lease. Its memory is released only once the fetched index has been saved, because the index
// stays in memory until then.
func (s *Store) releaseLease(p *Package, lease *fetchLease) {
	if lease.isStarted {
		lease.fetches.EndFetch()
	}
	if lease.IsHeld() {
		time.AfterFunc(optionalSaveDelay, func() {
			defer lease.ReleaseMemory()
			s.StartSync(p).WaitWithTimeout(maxSaveWait, s.opts.Storage.WatchUnavailable())
		})
	}
}

// refreshRecord fetches the metadata of p and applies it to the record. It must run in p.refreshJobs.
func (s *Store) refreshRecord(p *Package, incoming *http.Request, mode fetchMode) error {
	ctx := s.backgroundCtx
	if incoming != nil {
		ctx = upstream.WithVia(ctx, incoming)
	}
	var sourceRevision uint64
	if source, ok := p.Route.Source.(registry.RevisionSource); ok {
		sourceRevision = source.GetRevision(ctx) // Read before the fetch, so that a concurrent change is noticed later.
	}
	lease := &fetchLease{Limiter: s.receiveLimiter, fetches: s.opts.Fetches}
	defer s.releaseLease(p, lease)
	var previous registry.IndexInfo
	record := p.GetRecord()
	if record != nil && !record.IsMissing && mode == conditional {
		previous = record.Index
	}
	result, err := s.fetchMetadata(ctx, p, previous, lease)
	if err != nil && !lease.isStarted {
		return err
	}
	switch {
	case upstream.IsNotFound(err) && record != nil && p.IsPartial():
		s.commitRecord(p, nil, func(r *PackageRecord) *PackageRecord { return r.withMissingIndex(result) })
		err = nil
	case upstream.IsNotFound(err) && record != nil:
		s.commitRecord(p, nil, func(r *PackageRecord) *PackageRecord { return r.withMissingPackage(result, false) })
		return nil
	case err != nil:
	case result.History != nil:
		s.replaceRecord(p, result, sourceRevision)
	case result.Index == nil || result.Index.Hash == previous.Hash:
		s.commitRecord(p, nil, func(r *PackageRecord) *PackageRecord { return r.withUnchangedIndex(result, previous.Hash) })
	default:
		err = s.applyIndex(p, result)
	}
	if err != nil {
		p.delayOptionalRequests()
		return upstream.WrapError(fmt.Errorf("index of %s: %w", p.ID, err))
	}
	if p.IsPartial() {
		s.finishPartialRefresh(p)
	}
	return nil
}

// fetchMetadata asks the source of p for an index that differs from previous, and records the health of its upstream.
func (s *Store) fetchMetadata(ctx context.Context, p *Package, previous registry.IndexInfo, lease *fetchLease) (fetchResult, error) {
	now := s.opts.Now()
	metadata, err := p.Route.Source.FetchMetadata(ctx, p.ID.Name, registry.FetchOptions{Now: now, MaxIndexSize: s.opts.MaxIndexSize, Lease: lease, Previous: previous})
	if lease.isStarted {
		s.opts.Fetches.RecordResult(p.ID, upstream.KindIndex, err)
		s.recordUpstreamHealth(p, err)
	}
	return fetchResult{metadata, now}, err
}

// applyIndex parses a changed index and merges its files into the record.
func (s *Store) applyIndex(p *Package, result fetchResult) error {
	encoded := result.Index
	index, size, err := s.parseIndex(p, encoded)
	if err != nil {
		s.opts.Log.Warn("cannot parse upstream's index", "package", p.ID.String(), "error", err)
		s.opts.Fetches.RecordError(p.ID, upstream.KindIndex, err)
		return err
	}
	encoded.Size = size
	if record := p.GetRecord(); record != nil && !p.IsPartial() && len(record.FileList.Files) > 0 && (index.Withdrawn || len(index.Files) == 0) {
		s.commitRecord(p, nil, func(r *PackageRecord) *PackageRecord { return r.withMissingPackage(result, index.Withdrawn) })
		return nil
	}
	s.documents.SetValue(documentKey{p.ID, encoded.Hash}, index, estimateDocumentSize(index, size))
	s.commitRecord(p, encoded, func(previous *PackageRecord) *PackageRecord {
		fetched := previous.withConfirmation(result)
		fetched.Index, fetched.IsPartial = encoded.IndexInfo, p.IsPartial()
		fetched.FileList = newFileList(index.Files, clock.GetLatest(result.checkedAt, normalizeTime(result.SeenAt)))
		return mergeRecords(previous, fetched).withUnlistedVersionsDue()
	})
	return nil
}

// commitRecord applies update to the record and schedules the save. newIndex is nil unless the index has changed.
func (s *Store) commitRecord(p *Package, newIndex *registry.EncodedIndex, update func(*PackageRecord) *PackageRecord) {
	var storedConfirmedAt time.Time
	previous, updated := s.updateRecord(p, func(previous *PackageRecord) *PackageRecord {
		if newIndex != nil {
			p.unsavedIndex = newIndex
		}
		storedConfirmedAt = p.storedConfirmedAt
		return update(previous)
	})
	hasChangedFiles := previous == nil || previous.FileList != updated.FileList
	switch {
	case previous == nil && !updated.FileList.ContainsFunc(lacksPublishTime):
		s.unsaved.addChange(p)
		time.AfterFunc(optionalSaveDelay, func() { s.StartSync(p) })
	case hasChangedFiles, updated.IsMissing != previous.IsMissing:
		// Other replicas, and this one after a crash, need a first-seen time or a removal. For a confirmation that releases
		// a version, see SaveConfirmation.
		s.WaitForStore(s.startSave(p), storeWriteTimeout)
	case newIndex != nil, updated.ConfirmedAt.Sub(storedConfirmedAt) > useInterval:
		s.unsaved.addChange(p)
	}
	if hasChangedFiles && previous != nil {
		s.reportRemovals(p, previous.FileList, updated.FileList)
	}
	s.retryPublishTimes(p, updated)
	if previous != nil {
		s.opts.OnRefresh(p)
	}
}

// replaceRecord replaces the record with the source's authoritative history. The record is saved only to keep the
// usage statistics, and so that each removal is reported once.
func (s *Store) replaceRecord(p *Package, result fetchResult, sourceRevision uint64) {
	previous, updated := s.updateRecord(p, func(r *PackageRecord) *PackageRecord { return r.withHistory(result, sourceRevision) })
	if previous == nil || !slices.Equal(previous.FileList.Files, updated.FileList.Files) {
		s.unsaved.addChange(p)
	}
	if previous != nil {
		s.reportRemovals(p, previous.FileList, updated.FileList)
	}
}

// reportRemovals logs each version that is removed in after and not in before, and calls OnRemoval if it was delivered.
func (s *Store) reportRemovals(p *Package, before, after *FileList) {
	isReported := map[string]bool{}
	for i := range after.Files {
		file := &after.Files[i]
		if file.Removed.IsZero() || isReported[file.Version] {
			continue
		}
		if j, ok := before.FindFile(file.Name); ok && !before.Files[j].Removed.IsZero() {
			continue
		}
		isReported[file.Version] = true
		_, wasDelivered := p.GetUsage().FirstDownloads[file.Version]
		s.opts.Log.Info("upstream removed a version", "package", p.ID.String(), "version", file.Version, "fetched", wasDelivered)
		if wasDelivered {
			s.opts.OnRemoval(registry.Spec{Package: p.ID, Version: file.Version})
		}
	}
}

// recordUpstreamHealth updates the health of the upstream of p after a fetch that ended with err. A 4xx response other
// than 429 concerns only the package, so it counts as a success.
func (s *Store) recordUpstreamHealth(p *Package, err error) {
	status, hasResponse := errors.AsType[*upstream.StatusError](err)
	if err != nil && (!hasResponse || status.Status >= http.StatusInternalServerError || status.Status == http.StatusTooManyRequests) {
		s.recordUpstreamFailure(p, err)
	} else if p.routeState.breaker.RecordSuccess() {
		s.opts.Log.Info("upstream has recovered", "ecosystem", p.ID.Ecosystem)
	}
}

func (s *Store) recordUpstreamFailure(p *Package, cause error) {
	if p.routeState.breaker.RecordFailure() && s.backgroundCtx.Err() == nil {
		s.opts.Log.Warn("upstream is failing; cached indexes are served and no version leaves quarantine", "ecosystem", p.ID.Ecosystem, "error", cause)
	}
}

var errSlowUpstream = errors.New("no response within the refresh timeout")

// WaitForUpstream waits up to registry.RefreshTimeout for job, which is optional work that needs the upstream of p. On
// timeout it marks the upstream as failing, so that an install waits once and not once for each package.
func (s *Store) WaitForUpstream(p *Package, job *flight.Job) {
	if job.WaitTimedOut(registry.RefreshTimeout, p.routeState.breaker.GetFailureChannel()) {
		s.waitTimeouts.WithLabelValues("upstream").Inc()
	}
	if !job.IsDone() && time.Since(job.GetStartTime()) < 2*registry.RefreshTimeout {
		s.recordUpstreamFailure(p, errSlowUpstream)
	}
}

// WaitForStore waits up to timeout for job, which is optional work that needs the object store. It does not wait while
// the object store is unavailable.
func (s *Store) WaitForStore(job *flight.Job, timeout time.Duration) {
	if job.WaitTimedOut(timeout, s.opts.Storage.WatchUnavailable()) {
		s.waitTimeouts.WithLabelValues("store").Inc()
	}
}
