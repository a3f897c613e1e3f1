package metadata

import (
	"context"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"offing/internal/lib/clock"
	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/policy"
	"offing/registry/upstream"
)

const (
	// inUsePeriod is how long after its last use a package is revalidated in the background, so that a removal is noticed.
	inUsePeriod             = 14 * 24 * time.Hour
	revalidationConcurrency = 8
	maxRecentPackages       = 200_000
)

// IsStale reports whether record is due for revalidation at now. A record from the future is stale too, because the
// clock has stepped back.
func (s *Store) IsStale(record *PackageRecord, now time.Time) bool {
	age := now.Sub(record.CheckedAt)
	return age >= s.opts.RefreshInterval || age < -upstream.MaxClockSkew
}

// StartRevalidation joins or starts an optional refresh of p, unless its record has advanced past stale. It returns
// nil during the back-off after a failure of the upstream or of this package.
func (s *Store) StartRevalidation(p *Package, stale *PackageRecord, incoming *http.Request) *flight.Job {
	if job := p.refreshJobs.GetRunning(); job != nil {
		return job
	}
	if !p.allowOptionalRequest() {
		return nil
	}
	return p.refreshJobs.JoinOrStart(func() error {
		if p.GetRecord().Sequence != stale.Sequence {
			return nil
		}
		return s.refreshRecord(p, incoming, conditional)
	})
}

// allowOptionalRequest returns false during the back-off after a failure of the upstream or of this package.
func (p *Package) allowOptionalRequest() bool {
	p.mu.Lock()
	isBackingOff := time.Now().Before(p.retryRefreshAt)
	p.mu.Unlock()
	return !isBackingOff && p.routeState.breaker.AllowAttempt()
}

// delayOptionalRequests starts the back-off after a failure of this package.
func (p *Package) delayOptionalRequests() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.retryRefreshAt = time.Now().Add(refreshRetryInterval)
}

// runRevalidation passes over the packages in use, most recently used first, at most once per refresh interval.
func (s *Store) runRevalidation(ctx context.Context) {
	limiter := rate.NewLimiter(rate.Limit(s.opts.RevalidationRate), 1)
	for isLoaded, startedAt := false, time.Now(); clock.SleepFor(ctx, s.opts.RefreshInterval-time.Since(startedAt)); {
		startedAt, isLoaded = time.Now(), isLoaded || s.LoadRecentPackages(ctx) == nil
		var group errgroup.Group
		group.SetLimit(revalidationConcurrency)
		for _, id := range slices.Backward(s.ListRecentPackages()) {
			if p := s.findDuePackage(id); p != nil && limiter.Wait(ctx) == nil {
				group.Go(func() (err error) {
					defer flight.RecoverPanic(&err)
					s.revalidatePackage(ctx, p)
					return nil
				})
			}
		}
		_ = group.Wait() // A panic has been reported.
		s.revalidatedAt.Store(new(startedAt))
	}
}

// isRevalidationDue reports whether the background pass should revalidate a package that was checked at checkedAt. The
// margin includes one that the previous pass has checked.
func (s *Store) isRevalidationDue(id policy.Package, checkedAt time.Time) bool {
	return s.opts.Now().Sub(checkedAt).Abs() >= max(s.opts.RefreshInterval/10*9, s.ecosystems[id.Ecosystem].Descriptor.MinBackgroundInterval)
}

// findDuePackage returns the package id unless it has been checked recently, or is invalid. It does no I/O.
func (s *Store) findDuePackage(id policy.Package) *Package {
	var p *Package
	if ecosystem := s.ecosystems[id.Ecosystem]; ecosystem != nil {
		if c := s.getConfirmation(id); c != nil && !s.isRevalidationDue(id, fromUnixNanos(c.checkedAt)) {
			return nil
		}
		p, _ = s.GetPackage(ecosystem, id.Name) // p stays nil for an invalid name.
	}
	if p == nil {
		s.recent.Remove(id)
	} else if record := p.GetRecord(); record != nil && !s.isRevalidationDue(id, record.CheckedAt) {
		return nil
	}
	return p
}

// revalidatePackage asks upstream about p. It reads the object store only if the record is needed and not in memory, or
// if another replica may have used p more recently.
func (s *Store) revalidatePackage(ctx context.Context, p *Package) {
	c := s.getConfirmation(p.ID)
	if p.GetRecord() == nil && c != nil && s.opts.Now().Sub(fromUnixNanos(c.usedAt)) < inUsePeriod && s.renewConfirmation(p, c) {
		return
	}
	if p.GetRecord() == nil || !p.IsInUse(s.opts.Now()) {
		if _, err := s.StartSync(p).Wait(ctx); err != nil && p.GetRecord() == nil {
			return
		}
	}
	switch record := p.GetRecord(); {
	case record == nil || !p.IsInUse(s.opts.Now()):
		s.recent.Remove(p.ID)
	case s.isRevalidationDue(p.ID, record.CheckedAt):
		if job := s.StartRevalidation(p, record, nil); job != nil {
			job.WaitWithTimeout(registry.RefreshTimeout, ctx.Done())
		}
	}
}
