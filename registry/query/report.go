package query

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/evaluate"
	"offing/registry/mirror"
	"offing/registry/policy"
)

const (
	// recentReloadInterval is how often ListQuarantined looks in the store for the packages that other replicas serve.
	recentReloadInterval = 10 * time.Minute
	// A report on more than largeReportSize packages is renewed after largeReportLifetime, and not shown after
	// maxReportAge.
	maxReportAge        = time.Hour
	largeReportSize     = 2000
	largeReportLifetime = time.Minute
	// reportTimeout limits the wait for a report if there is no earlier one.
	reportTimeout     = 8 * time.Second
	reportConcurrency = 8
)

// Release is the verdict on one version of a package.
type Release struct {
	Package policy.Package
	registry.VersionVerdict
	// AgeStart is the time from which the version's age is counted.
	AgeStart   time.Time
	Advisories []policy.Advisory
	Signals    []policy.Signal
	// Partial is true if the verdict applies to some of the version's files, and the others are allowed.
	Partial bool
}

func buildRelease(e *evaluate.Evaluator, file int, verdict policy.Verdict) Release {
	f := &e.Files[file]
	return Release{
		Package: e.Package, VersionVerdict: e.BuildVersionVerdict(file, verdict), AgeStart: f.GetAgeStart(),
		Advisories: e.BuildFacts(f).Advisories, Signals: e.ListSignals(file),
	}
}

// PackageReport has the verdict on every version of a package for one ring.
type PackageReport struct {
	Package policy.Package
	// Releases are sorted newest first.
	Releases      []Release
	NewestAllowed string
	MinAge        time.Duration
	// Override is the source of MinAge, or nil.
	Override *policy.Override
	// ConfirmedAt is when upstream last confirmed the index.
	ConfirmedAt time.Time
}

// GetPackageReport evaluates every version of the package in spec. It contacts upstream only if caller may install.
func (s *Service) GetPackageReport(ctx context.Context, caller *registry.Caller, spec registry.Spec) (*PackageReport, error) {
	repository, err := s.GetRepository(spec.Ecosystem)
	if err != nil {
		return nil, err
	}
	var snapshot mirror.Snapshot
	if name := resolveVersionedName(ctx, repository, spec).Name; caller.Rights.HasAll(policy.Install) {
		snapshot, err = repository.GetSnapshot(ctx, name, mirror.SnapshotRequest{Ring: caller.Ring})
	} else {
		snapshot, err = repository.GetStoredSnapshot(ctx, name, caller.Ring)
	}
	if err != nil {
		return nil, repository.ExplainNotFound(caller.Ring, spec, err)
	}
	e := snapshot.NewEvaluator()
	report := &PackageReport{Package: e.Package, NewestAllowed: e.GetSummary().GetNewestAllowed(), MinAge: e.Rules.MinAge, Override: e.Rules.Override, ConfirmedAt: snapshot.Record.ConfirmedAt}
	for _, files := range e.GroupByVersion(func(file int) bool { return !e.IsAwaitingProbe(&e.Files[file]) }) {
		file, verdict := e.FindLeastRestricted(files)
		report.Releases = append(report.Releases, buildRelease(e, file, verdict))
	}
	slices.SortFunc(report.Releases, func(a, b Release) int {
		return cmp.Or(b.AgeStart.Compare(a.AgeStart), e.Descriptor.CompareVersions(b.Version, a.Version))
	})
	return report, nil
}

// QuarantineReport lists the held, frozen and suspicious versions of the packages in use, for one ring. It is immutable.
type QuarantineReport struct {
	// Releases are sorted by the time at which they leave quarantine. Those without such a time come last.
	Releases []Release
	// UnreadCount is the number of packages in use that could not be evaluated.
	UnreadCount int

	createdAt time.Time
}

// FilterReleases returns a copy of r with the releases that satisfy predicate.
func (r *QuarantineReport) FilterReleases(predicate func(*Release) bool) *QuarantineReport {
	filtered := &QuarantineReport{UnreadCount: r.UnreadCount}
	for i := range r.Releases {
		if predicate(&r.Releases[i]) {
			filtered.Releases = append(filtered.Releases, r.Releases[i])
		}
	}
	return filtered
}

type quarantineCache struct {
	// mu allows one report to be built at a time, so that open dashboards cannot starve installs.
	mu             sync.Mutex
	recentLoadedAt time.Time
	builds         flight.Map[*policy.Ring, *QuarantineReport]
	// largeReports maps a ring's name to its last *QuarantineReport on more than largeReportSize packages.
	largeReports sync.Map
}

// ListQuarantined returns the quarantine of ring, limited to the packages that it admits. It does not contact upstream.
// With many packages, it returns the last report at once, and renews that in the background.
func (s *Service) ListQuarantined(ctx context.Context, ring *policy.Ring) (*QuarantineReport, error) {
	buildReport := func() (*QuarantineReport, error) { return s.buildQuarantineReport(s.GetBackgroundContext(), ring) }
	if value, ok := s.quarantine.largeReports.Load(ring.Name); ok {
		report := value.(*QuarantineReport)
		if time.Since(report.createdAt) > largeReportLifetime {
			s.quarantine.builds.JoinOrStart(ring, buildReport)
		}
		// The ring's limits may have been reloaded since.
		if time.Since(report.createdAt) < maxReportAge {
			return report.FilterReleases(func(r *Release) bool { return s.IsAdmitted(ring, r.Package) }), nil
		}
	}
	waitCtx, cancel := context.WithTimeout(ctx, reportTimeout)
	defer cancel()
	report, err := s.quarantine.builds.JoinOrStart(ring, buildReport).Wait(waitCtx)
	if err != nil && waitCtx.Err() != nil && ctx.Err() == nil {
		return nil, registry.NewUnavailableError(time.Second, "the packages in use are still being read from the store; reload the page")
	}
	return report, err
}

func (s *Service) buildQuarantineReport(ctx context.Context, ring *policy.Ring) (*QuarantineReport, error) {
	cache := &s.quarantine
	cache.mu.Lock()
	defer cache.mu.Unlock()
	if time.Since(cache.recentLoadedAt) > recentReloadInterval {
		if err := s.Metadata.LoadRecentPackages(ctx); err == nil {
			cache.recentLoadedAt = time.Now()
		} else if cache.recentLoadedAt.IsZero() {
			return nil, err
		}
	}
	packages := slices.DeleteFunc(s.Metadata.ListRecentPackages(), func(pkg policy.Package) bool { return !s.IsAdmitted(ring, pkg) })
	report := &QuarantineReport{}
	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(reportConcurrency)
	for _, pkg := range packages {
		group.Go(func() (err error) {
			defer flight.RecoverPanic(&err)
			releases, err := s.listQuarantinedReleases(ctx, pkg, ring)
			mu.Lock()
			defer mu.Unlock()
			report.Releases = append(report.Releases, releases...)
			if err != nil && !errors.Is(err, registry.ErrNotFound) {
				report.UnreadCount++
			}
			return nil
		})
	}
	if err := cmp.Or(group.Wait(), ctx.Err()); err != nil {
		return nil, err
	}
	slices.SortFunc(report.Releases, func(a, b Release) int {
		order := a.Until.Compare(b.Until)
		if a.Until.IsZero() != b.Until.IsZero() {
			order = -order
		}
		return cmp.Or(order, cmp.Compare(a.Package.Name, b.Package.Name), cmp.Compare(a.Package.Ecosystem, b.Package.Ecosystem), cmp.Compare(a.Version, b.Version))
	})
	if report.createdAt = time.Now(); len(packages) > largeReportSize {
		cache.largeReports.Store(ring.Name, report)
	}
	return report, nil
}

// listQuarantinedReleases returns the versions of pkg that are below the minimum age, frozen or suspicious, whatever other findings they have. It
// returns none if pkg is no longer in use.
func (s *Service) listQuarantinedReleases(ctx context.Context, pkg policy.Package, ring *policy.Ring) (releases []Release, err error) {
	repository, err := s.GetRepository(pkg.Ecosystem)
	if err != nil {
		return nil, err
	}
	snapshot, err := repository.GetStoredSnapshot(ctx, pkg.Name, ring)
	if err != nil || !snapshot.State.IsInUse(snapshot.Now) {
		return nil, err
	}
	isDenied := func(file int) bool { return snapshot.GetVisibility(file) == registry.Denied }
	deniedFiles := snapshot.GroupByVersion(func(file int) bool {
		return isDenied(file) && snapshot.Files[file].Removed.IsZero() && !snapshot.IsAwaitingProbe(&snapshot.Files[file])
	})
	if len(deniedFiles) == 0 {
		return nil, nil
	}
	e := snapshot.NewEvaluator()
	for version, files := range deniedFiles {
		file, verdict := e.FindLeastRestricted(files)
		if slices.ContainsFunc(verdict.Findings, func(f policy.Finding) bool {
			return f.IsAgeHold() || f.Kind == policy.Frozen || f.Kind == policy.Suspicious
		}) {
			release := buildRelease(e, file, verdict)
			release.Partial = slices.ContainsFunc(e.FindVersionFiles(version), func(file int) bool { return !isDenied(file) })
			releases = append(releases, release)
		}
	}
	return releases, nil
}
