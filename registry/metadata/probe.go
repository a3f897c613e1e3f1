package metadata

// This file maintains the records of a registry.FileSource, whose files are discovered and dated one at a time.

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"offing/internal/lib/clock"
	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/upstream"
)

const (
	// ProbeTimeout is the maximum time that an index request waits for the publish times of the listed files.
	ProbeTimeout = 10 * time.Second
	// probeConcurrency is the number of files of one package that are probed at a time.
	probeConcurrency = 16
	// newestVersionCount is the number of versions that ProbeNewestVersions dates.
	newestVersionCount = 2 * probeConcurrency
	// maxAbsentFiles limits the size of Package.absentAt.
	maxAbsentFiles = 64
	// absentRetryInterval is the delay before a listed file that a probe did not find is probed again.
	absentRetryInterval = time.Hour
	// removalCheckInterval is how often an unlisted file is checked for removal. One refresh checks at most
	// maxRemovalChecks files.
	removalCheckInterval = 24 * time.Hour
	maxRemovalChecks     = 3 * probeConcurrency
)

// IsPartial reports whether the package's source is a registry.FileSource.
func (p *Package) IsPartial() bool { return p.fileSource != nil }

// NeedsProbe reports whether the record of p lacks the file called name, or lacks the result of its probe.
func (p *Package) NeedsProbe(name string) bool {
	record := p.GetRecord()
	if record == nil {
		return true
	}
	i, ok := record.FileList.FindFile(name)
	return !ok || record.FileList.Files[i].IsUndated()
}

// ProbeFile adds the file called name to the record of p, which it creates if necessary. If upstream has no such file,
// the error is nil and NeedsProbe remains true. incoming is the client's request, or nil.
func (s *Store) ProbeFile(ctx context.Context, p *Package, name string, incoming *http.Request) error {
	_, err := p.probeJobs.JoinOrStart(name, func() (_ struct{}, err error) {
		if p.NeedsProbe(name) {
			err = s.probeFiles(p, []string{name}, incoming)
		}
		return struct{}{}, err
	}).Wait(ctx)
	if err != nil && ctx.Err() == nil {
		// Another replica may have probed the file before upstream failed.
		if s.WaitForStore(s.StartSync(p), registry.RefreshTimeout); !p.NeedsProbe(name) {
			return nil
		}
	}
	return err
}

// ProbeVersion calls ProbeFile for the usual files of version. Once one of them is known, the others are optional: their
// absence is remembered for the refresh interval, and a failure is ignored.
func (s *Store) ProbeVersion(ctx context.Context, p *Package, version string) error {
	return s.ProbeVersionFiles(ctx, p, p.fileSource.ListVersionFiles(p.ID.Name, version))
}

// ProbeVersionFiles is ProbeVersion for the files called names, which belong to one version.
func (s *Store) ProbeVersionFiles(ctx context.Context, p *Package, names []string) error {
	for _, name := range names {
		if !p.NeedsProbe(name) {
			continue
		}
		isOptional := slices.ContainsFunc(names, func(other string) bool { return !p.NeedsProbe(other) })
		p.mu.Lock()
		wasAbsent := s.opts.Now().Sub(p.absentAt[name]) < s.opts.RefreshInterval
		p.mu.Unlock()
		if isOptional && (wasAbsent || p.routeState.breaker.IsFailing()) {
			continue
		}
		if err := s.ProbeFile(ctx, p, name, nil); err != nil && !isOptional {
			return err
		}
		if isOptional && p.NeedsProbe(name) {
			p.mu.Lock()
			if p.absentAt == nil || len(p.absentAt) >= maxAbsentFiles {
				p.absentAt = map[string]time.Time{}
			}
			p.absentAt[name] = s.opts.Now()
			p.mu.Unlock()
		}
	}
	return nil
}

// ProbeNewestVersions probes the undated files of the highest listed versions of p, until ctx ends.
func (s *Store) ProbeNewestVersions(ctx context.Context, p *Package) error {
	_, err := p.probeJobs.JoinOrStart("", func() (struct{}, error) { return struct{}{}, s.probeListedFiles(p, newestVersionCount) }).Wait(ctx)
	return err
}

// WaitForListedFiles probes the undated files of the index of p, and waits for at most ProbeTimeout. The files that are
// still undated remain hidden. It returns an error only if no listed file is dated.
func (s *Store) WaitForListedFiles(ctx context.Context, p *Package) error {
	hasDatedFile := func() bool {
		return p.GetRecord().FileList.ContainsFunc(func(f *FileRecord) bool { return !f.IsUnlisted && !f.IsUndated() })
	}
	if p.routeState.breaker.IsFailing() && hasDatedFile() && !p.routeState.breaker.AllowAttempt() {
		return nil
	}
	job := p.publishTimeJobs.JoinOrStart(func() error { return s.probeListedFiles(p, math.MaxInt) })
	var err error = registry.NewUnavailableError(time.Second, "the publish times of %s are still being looked up; try again", p.ID)
	if job.WaitWithTimeout(ProbeTimeout, ctx.Done()) {
		_, err = job.Wait(ctx)
	}
	if hasDatedFile() {
		return nil
	}
	return err
}

// isProbeDue reports whether f is a listed file whose publish time should be probed at now.
func (f *FileRecord) isProbeDue(now time.Time) bool {
	isRetryDue := now.Sub(f.ProbedAt) >= absentRetryInterval && now.Sub(f.FirstSeen) < maxQuarantineWindow
	return f.IsUndated() && !f.IsUnlisted && (f.ProbedAt.IsZero() || isRetryDue)
}

// probeListedFiles probes the due files of the versionCount highest listed versions of p, highest first. It stops at
// the first failure.
func (s *Store) probeListedFiles(p *Package, versionCount int) error {
	compareVersions := s.ecosystems[p.ID.Ecosystem].Descriptor.CompareVersions
	for now := s.opts.Now(); ; {
		// One probe usually describes all files of its version, so each pass takes one file per version.
		dueNames := map[string]string{}
		for _, f := range p.GetRecord().FileList.Files {
			if _, ok := dueNames[f.Version]; !ok && !f.IsUnlisted {
				dueNames[f.Version] = ""
			}
			if f.isProbeDue(now) {
				dueNames[f.Version] = f.Name
			}
		}
		versions := slices.SortedFunc(maps.Keys(dueNames), func(a, b string) int { return compareVersions(b, a) })
		var names []string
		for _, version := range versions[:min(len(versions), versionCount)] {
			if dueNames[version] != "" {
				names = append(names, dueNames[version])
			}
		}
		if len(names) == 0 {
			return nil
		}
		for batch := range slices.Chunk(names, probeConcurrency) {
			if err := s.probeFiles(p, batch, nil); err != nil {
				return err
			}
		}
	}
}

// probeFiles probes names concurrently, and applies the successful probes to the record in one update.
func (s *Store) probeFiles(p *Package, names []string, incoming *http.Request) error {
	ctx := s.backgroundCtx
	if incoming != nil {
		ctx = upstream.WithVia(ctx, incoming)
	}
	results, probedNames := make([][]registry.File, len(names)), make([]string, len(names))
	var group errgroup.Group
	for i, name := range names {
		group.Go(func() error {
			err := s.sendProbe(p, func() (err error) {
				results[i], err = p.fileSource.ProbeFiles(ctx, p.ID.Name, name)
				return err
			})
			if err != nil && !upstream.IsNotFound(err) {
				return upstream.WrapError(fmt.Errorf("%s of %s: %w", name, p.ID, err))
			}
			probedNames[i] = name
			return nil
		})
	}
	err := group.Wait()
	files, now := slices.Concat(results...), s.opts.Now()
	previous, updated := s.updateRecord(p, func(r *PackageRecord) *PackageRecord { return r.withProbes(probedNames, files, now) })
	switch {
	case updated == previous:
	case slices.ContainsFunc(files, func(f registry.File) bool { return f.Published.IsZero() }):
		s.WaitForStore(s.startSave(p), storeWriteTimeout) // Unlike a publish time, a first-seen time cannot be probed again.
	default:
		s.unsaved.addChange(p)
	}
	return err
}

// sendProbe calls send within the limit on concurrent fetches, and records its result.
func (s *Store) sendProbe(p *Package, send func() error) (err error) {
	defer flight.RecoverPanic(&err)
	if err := s.opts.Fetches.BeginFetch(); err != nil {
		return err
	}
	defer s.opts.Fetches.EndFetch()
	err = send()
	s.opts.Fetches.RecordResult(p.ID, upstream.KindIndex, err)
	s.recordUpstreamHealth(p, err)
	return err
}

// withProbes returns r, which may be nil, after probes of names have returned files at now. A new record has the
// sequence zero, so that any record with an index supersedes it.
func (r *PackageRecord) withProbes(names []string, files []registry.File, now time.Time) *PackageRecord {
	next := *cmp.Or(r, &PackageRecord{ConfirmedAt: now, CheckedAt: now, IsPartial: true, FileList: &FileList{}})
	known := next.FileList
	records := slices.Clone(known.Files)
	for _, name := range names {
		if i, ok := known.FindFile(name); ok && records[i].IsUndated() {
			records[i].ProbedAt = now
		}
	}
	for _, file := range files {
		file.Published = normalizeTime(file.Published)
		switch i := slices.IndexFunc(records, func(f FileRecord) bool { return f.Name == file.Name }); {
		case i < 0:
			records = append(records, FileRecord{File: file, FirstSeen: now, PublishTimeQueried: true, IsUnlisted: true, ProbedAt: now})
		case records[i].IsUndated():
			// The file may have been created long after the index first listed its version.
			records[i].File, records[i].PublishTimeQueried, records[i].ProbedAt = file, true, now
			if !known.Files[i].ProbedAt.IsZero() {
				records[i].FirstSeen = now
			}
		}
	}
	if slices.Equal(records, known.Files) {
		return r
	}
	next.FileList = &FileList{Files: records}
	return &next
}

// withMissingIndex returns the partial record r after upstream has responded that the package has no index.
func (r *PackageRecord) withMissingIndex(result fetchResult) *PackageRecord {
	next := r.withConfirmation(result)
	next.IsMissing, next.Index, next.FileList = true, registry.IndexInfo{}, &FileList{}
	if r.IsMissing {
		return mergeRecords(r, next)
	}
	return mergeRecords(r, next).withUnlistedVersionsDue()
}

// inheritProbes adds to f what the probes in older have found.
func (f *FileRecord) inheritProbes(older *FileRecord) {
	if older.Checksum != "" && older.Replaced.After(f.Replaced) {
		f.File = older.File // Only older has seen that upstream replaced the file.
	}
	f.Location, f.Checksum = cmp.Or(f.Location, older.Location), cmp.Or(f.Checksum, older.Checksum)
	f.IsReencodable = f.IsReencodable || older.IsReencodable
	if !f.ProbedAt.IsZero() && !older.ProbedAt.IsZero() {
		f.Published = clock.GetEarliest(f.Published, older.Published) // Two replicas have probed the file.
	}
	if older.ProbedAt.After(f.ProbedAt) {
		if f.ProbedAt = older.ProbedAt; f.IsUnlisted {
			f.Removed = older.Removed
		}
	}
}

// checkUnlistedFiles asks upstream whether it still has the files that the index has dropped, and the unlisted files
// that are recent and were delivered. A failed check is repeated after the next refresh.
func (s *Store) checkUnlistedFiles(p *Package) {
	now, downloads := s.opts.Now(), p.GetUsage().FirstDownloads
	var delivered, others []registry.File
	for _, f := range p.GetRecord().FileList.Files {
		_, isDelivered := downloads[f.Version]
		isMonitored := isDelivered && now.Sub(f.GetAgeStart()) < maxQuarantineWindow || !f.Removed.IsZero()
		isUnconfirmed := !f.Removed.IsZero() && now.Sub(f.Removed) < absentRetryInterval // Upstream's 404 may have been transient.
		switch {
		case !f.IsUnlisted || f.IsUndated():
		case !f.ProbedAt.IsZero() && !isUnconfirmed && (!isMonitored || now.Sub(f.ProbedAt) < removalCheckInterval):
		case isDelivered:
			delivered = append(delivered, f.File)
		default:
			others = append(others, f.File)
		}
	}
	files := append(delivered, others...)
	files = files[:min(len(files), maxRemovalChecks)]
	exists, errs := make([]bool, len(files)), make([]error, len(files))
	var group errgroup.Group
	group.SetLimit(probeConcurrency)
	for i, file := range files {
		group.Go(func() error {
			errs[i] = s.sendProbe(p, func() (err error) {
				exists[i], err = p.fileSource.HasFile(s.backgroundCtx, p.ID.Name, file)
				return err
			})
			return nil
		})
	}
	if _ = group.Wait(); !slices.Contains(errs, nil) {
		return
	}
	s.commitRecord(p, nil, func(r *PackageRecord) *PackageRecord {
		return r.withEditedFiles(func(f *FileRecord) {
			switch i := slices.IndexFunc(files, func(file registry.File) bool { return file.Name == f.Name }); {
			case i < 0 || errs[i] != nil:
			case exists[i]:
				f.ProbedAt, f.Removed = now, time.Time{}
			default:
				f.ProbedAt, f.Removed = now, cmp.Or(f.Removed, now)
			}
		})
	})
}

// finishPartialRefresh checks for removals after the index of p has been refreshed, and probes the listed files again
// that were absent earlier.
func (s *Store) finishPartialRefresh(p *Package) {
	s.checkUnlistedFiles(p)
	now := s.opts.Now()
	if p.GetRecord().FileList.ContainsFunc(func(f *FileRecord) bool { return !f.ProbedAt.IsZero() && f.isProbeDue(now) }) {
		p.publishTimeJobs.JoinOrStart(func() error { return s.probeListedFiles(p, math.MaxInt) })
	}
}
