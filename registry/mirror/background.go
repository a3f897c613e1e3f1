package mirror

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"offing/internal/lib/clock"
	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/evaluate"
	"offing/registry/metadata"
	"offing/registry/policy"
)

const (
	// backgroundAge is the age up to which a new release of a package in use is inspected without a request, unless
	// the minimum age is longer.
	backgroundAge = 14 * 24 * time.Hour
	// maxBackgroundVersions limits the versions of one package that are inspected after one refresh.
	maxBackgroundVersions = 8
	// inspectionQueueLength limits the packages that wait. A dropped package is queued again by its next refresh.
	inspectionQueueLength = 4096
	// maxAlertedVersions limits the alerts on the undelivered versions of one package to the highest ones.
	maxAlertedVersions = 3
)

// queueInspection schedules the background inspection of p, if the mirror has delivered it. It does not block.
func (p *pipeline) queueInspection(pkg *metadata.Package) {
	isQueued := &getDerivedState(pkg).isInspectionQueued
	if len(pkg.GetUsage().FirstDownloads) == 0 || !isQueued.CompareAndSwap(false, true) {
		return
	}
	select {
	case p.inspectionQueue <- pkg.ID:
	default:
		isQueued.Store(false)
	}
}

// runInspections inspects the queued packages until ctx ends. It handles one at a time, to leave processors for requests.
func (m *Mirror) runInspections(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case id := <-m.inspectionQueue:
			r, err := m.GetRepository(id.Ecosystem)
			if err == nil {
				err = r.inspectNewReleases(ctx, id.Name)
			}
			if err != nil && ctx.Err() == nil {
				m.opts.Log.Warn("a background inspection failed, and is retried after the next refresh", "package", id.String(), "error", err)
			}
		}
	}
}

// inspectNewReleases inspects the releases of the package called name that its users are about to receive, and those
// that were delivered without an inspection.
func (r *Repository) inspectNewReleases(ctx context.Context, name string) (err error) {
	defer flight.RecoverPanic(&err)
	p, err := r.Metadata.GetPackage(r.upstreams, name)
	if err != nil {
		return err
	}
	getDerivedState(p).isInspectionQueued.Store(false)
	ring := r.opts.GetDefaultRing()
	if p.GetRecord() == nil || r.Descriptor.Inspection == nil || ring.Inspect.Mode == policy.InspectOff {
		return nil
	}
	s, err := r.evaluateCurrent(p, ring)
	if err == nil && s.needsPublishTimeLookup("") {
		if err = r.Metadata.WaitForPublishTimes(ctx, p); err == nil {
			s, err = r.evaluateCurrent(p, ring)
		}
	}
	if err != nil {
		return err
	}
	for _, files := range s.selectBackgroundVersions() {
		for _, file := range s.SelectSampleFiles(files) {
			_, inspectErr := r.InspectFile(ctx, s, file)
			err = cmp.Or(err, inspectErr)
		}
	}
	return err
}

// selectBackgroundVersions returns the files of each version that inspectNewReleases inspects, oldest first.
func (s *Snapshot) selectBackgroundVersions() [][]int {
	usage := s.State.GetUsage()
	downloads, isScanned := usage.FirstDownloads, map[string]bool{}
	since, usesPrereleases := s.Now.Add(-max(backgroundAge, s.Ring.MinAge)), false
	for i := range s.Files {
		if f := &s.Files[i]; !downloads[f.Version].IsZero() {
			_, hasScan := usage.FindScan(f)
			isScanned[f.Version] = isScanned[f.Version] || hasScan
			since = clock.GetLatest(since, clock.GetEarliest(f.GetAgeStart(), downloads[f.Version]))
			usesPrereleases = usesPrereleases || s.Descriptor.IsPrerelease(f.Version)
		}
	}
	evaluator := s.NewEvaluator()
	versions := slices.Collect(maps.Values(s.GroupByVersion(func(file int) bool {
		f := &s.Files[file]
		if !s.IsInspectable(file) {
			return false
		}
		isSelected := f.GetAgeStart().After(since) && (usesPrereleases || !s.Descriptor.IsPrerelease(f.Version))
		if fetched := downloads[f.Version]; !fetched.IsZero() && !fetched.Before(f.GetAgeStart()) {
			isSelected = !isScanned[f.Version]
		}
		return isSelected && MayFetch(evaluator.DecideFile(file))
	})))
	slices.SortFunc(versions, func(a, b []int) int { return s.Files[a[0]].GetAgeStart().Compare(s.Files[b[0]].GetAgeStart()) })
	return versions[max(0, len(versions)-maxBackgroundVersions):]
}

// MayFetch reports whether a file with verdict is fetched for inspection. Malware and removed files are not.
func MayFetch(verdict policy.Verdict) bool {
	return !slices.ContainsFunc(verdict.Findings, func(f policy.Finding) bool { return f.Kind == policy.Malware || f.Kind == policy.Removed })
}

// reportSuspiciousReleases calls OnSuspicious for the releases of result, if the mirror has delivered its package.
func (r *Repository) reportSuspiciousReleases(result *evaluate.Result) {
	for i, release := range result.SuspiciousReleases {
		if result.IsDelivered() && (release.IsInUse || len(result.SuspiciousReleases)-i <= maxAlertedVersions) {
			r.opts.OnSuspicious(registry.Spec{Package: result.Package, Version: release.Version}, release.Signals, release.IsInUse)
		}
	}
}
