package metadata

import (
	"context"
	"sync/atomic"
	"time"

	"offing/registry"
	"offing/registry/policy"
)

// recentPackage is what remains of a package in use after its record has been evicted from memory. It lets a
// confirmation by upstream be obtained and kept without a request to the object store.
type recentPackage struct {
	confirmation atomic.Pointer[confirmation]
}

// confirmation describes upstream's last response with an index. Its times are in Unix nanoseconds, to save memory.
type confirmation struct {
	hash, etag, lastModified       string
	confirmedAt, checkedAt, usedAt int64
}

func fromUnixNanos(nanos int64) time.Time { return time.Unix(0, nanos).UTC() }

// markRecent makes id the most recently used package.
func (s *Store) markRecent(id policy.Package) {
	if _, exists := s.recent.Get(id); !exists {
		s.recent.Add(id, &recentPackage{})
	}
}

// getConfirmation returns the confirmation of the package id, or nil.
func (s *Store) getConfirmation(id policy.Package) *confirmation {
	if recent, ok := s.recent.Peek(id); ok {
		return recent.confirmation.Load()
	}
	return nil
}

// keepConfirmation copies the confirmation of the record of p, if p is in use. Only a complete index has one.
func (s *Store) keepConfirmation(p *Package) {
	recent, isInUse := s.recent.Peek(p.ID)
	switch record := p.GetRecord(); {
	case !isInUse:
	case record == nil || record.IsMissing || record.IsPartial || record.Index.Hash == "":
		recent.confirmation.Store(nil)
	default:
		recent.confirmation.Store(&confirmation{
			record.Index.Hash, record.Index.ETag, record.Index.LastModified,
			record.ConfirmedAt.UnixNano(), record.CheckedAt.UnixNano(), max(p.GetUsage().UsedAt.Unix(), 0) * int64(time.Second),
		})
	}
}

// applyConfirmation returns record, which was read from the object store, with any later confirmation of its index.
func (s *Store) applyConfirmation(id policy.Package, record *PackageRecord) *PackageRecord {
	c := s.getConfirmation(id)
	if c == nil || !fromUnixNanos(c.confirmedAt).After(record.ConfirmedAt) {
		return record
	}
	return record.withUnchangedIndex(fetchResult{registry.Metadata{ConfirmedAt: fromUnixNanos(c.confirmedAt)}, fromUnixNanos(c.checkedAt)}, c.hash)
}

// renewConfirmation sends a conditional request for p, whose record is not in memory. It returns false if the record
// must be loaded, because the index has changed or is missing.
func (s *Store) renewConfirmation(p *Package, previous *confirmation) bool {
	if !p.allowOptionalRequest() {
		return true
	}
	lease := &fetchLease{Limiter: s.receiveLimiter, fetches: s.opts.Fetches}
	defer s.releaseLease(p, lease)
	result, err := s.fetchMetadata(s.backgroundCtx, p, registry.IndexInfo{Hash: previous.hash, ETag: previous.etag, LastModified: previous.lastModified}, lease)
	if err != nil || result.Index != nil && result.Index.Hash != previous.hash {
		return p.routeState.breaker.IsFailing()
	}
	renewed := *previous
	renewed.confirmedAt, renewed.checkedAt = result.ConfirmedAt.UnixNano(), result.checkedAt.UnixNano()
	if recent, ok := s.recent.Peek(p.ID); ok {
		recent.confirmation.CompareAndSwap(previous, &renewed)
	}
	return true
}

// ListRecentPackages returns the packages in use, least recently used first.
func (s *Store) ListRecentPackages() []policy.Package { return s.recent.Keys() }

// LoadRecentPackages adds the packages that were in use before a restart, or on another replica, to the recent ones.
func (s *Store) LoadRecentPackages(ctx context.Context) error {
	objects, err := s.opts.Storage.Objects.List(ctx, packagesPrefix)
	usedHere := s.recent.Keys()
	for _, object := range objects {
		if id, ok := parseRecordKey(object.Key); ok && time.Since(object.Modified) < inUsePeriod {
			s.recent.ContainsOrAdd(id, &recentPackage{})
		}
	}
	for _, id := range usedHere {
		s.recent.Get(id) // They stay the most recent.
	}
	return err
}
