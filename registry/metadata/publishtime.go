package metadata

import (
	"context"
	"time"

	"offing/registry"
)

// publishTimeTimeout is the maximum time that a request waits for a registry.PublishTimeSource.
const publishTimeTimeout = 3 * time.Second

func lacksPublishTime(f *FileRecord) bool { return f.Published.IsZero() && f.Removed.IsZero() }

// IsUndated reports whether the file has no publish time and no lookup has established that none exists.
func (f *FileRecord) IsUndated() bool { return lacksPublishTime(f) && !f.PublishTimeQueried }

// NeedsPublishTime reports whether the file has no publish time and no lookup has been attempted for it.
func (f *FileRecord) NeedsPublishTime() bool {
	return f.IsUndated() && f.ProbedAt.IsZero() && !f.IsUnlisted
}

// HasPublishTimeSource reports whether the package's source can look up missing publish times.
func (p *Package) HasPublishTimeSource() bool {
	_, ok := p.Route.Source.(registry.PublishTimeSource)
	return ok
}

// WaitForPublishTimes waits for the first lookup of the missing publish times of p. On timeout it returns an error of
// kind registry.ErrUnavailable, because the age of those files is not yet known to be unknown.
func (s *Store) WaitForPublishTimes(ctx context.Context, p *Package) error {
	ctx, cancel := context.WithTimeout(ctx, publishTimeTimeout)
	defer cancel()
	if _, err := p.publishTimeJobs.JoinOrStart(func() error { return s.queryPublishTimes(p) }).Wait(ctx); err != nil {
		// The source makes one lookup per second, and cargo honours a Retry-After of at most ten seconds.
		retryAfter := time.Duration(min(max(p.routeState.pendingTimeQueries.Load(), 1), 10)) * time.Second
		return registry.NewUnavailableError(retryAfter, "the publish times of %s are being looked up within upstream's rate limit; try again", p.ID)
	}
	return nil
}

// retryPublishTimes repeats an unsuccessful lookup in the background, for as long as its result could shorten a hold.
func (s *Store) retryPublishTimes(p *Package, record *PackageRecord) {
	if !p.HasPublishTimeSource() {
		return
	}
	now := s.opts.Now()
	p.mu.Lock()
	isDue := now.Sub(p.publishTimesQueriedAt) >= s.opts.RefreshInterval
	p.mu.Unlock()
	if isDue && record.FileList.ContainsFunc(func(f *FileRecord) bool {
		return lacksPublishTime(f) && f.PublishTimeQueried && now.Sub(f.FirstSeen) < maxQuarantineWindow
	}) {
		p.publishTimeJobs.JoinOrStart(func() error { return s.queryPublishTimes(p) })
	}
}

// queryPublishTimes adds the source's publish times to the record. A file without one ages from its first-seen time.
func (s *Store) queryPublishTimes(p *Package) error {
	queried := p.GetRecord().FileList
	if !queried.ContainsFunc(lacksPublishTime) {
		return nil
	}
	p.routeState.pendingTimeQueries.Add(1)
	times, err := p.Route.Source.(registry.PublishTimeSource).FetchPublishTimes(s.backgroundCtx, p.ID.Name)
	p.routeState.pendingTimeQueries.Add(-1)
	if s.backgroundCtx.Err() != nil {
		return s.backgroundCtx.Err()
	}
	if err != nil {
		s.opts.Log.Warn("upstream provides no publish times; age counts from the first-seen time", "package", p.ID.String(), "error", err)
	}
	s.updateRecord(p, func(record *PackageRecord) *PackageRecord {
		p.publishTimesQueriedAt = s.opts.Now()
		return record.withEditedFiles(func(f *FileRecord) {
			if _, ok := queried.FindFile(f.Name); ok && lacksPublishTime(f) {
				f.Published, f.PublishTimeQueried = normalizeTime(times[f.Name]), true
			}
		})
	})
	s.startSave(p)
	return nil
}
