package query

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"offing/internal/lib/clock"
	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/evaluate"
	"offing/registry/mirror"
	"offing/registry/policy"
)

const (
	// maxPlannedVersions limits one exception to a size that an approver can review.
	maxPlannedVersions = 500
	// maxTreeSize replaces that limit in a ring that holds new packages, whose exceptions cover whole dependency trees.
	maxTreeSize = 3000
)

// PlanException computes the exception that lets specs install in all of rings. If skipDependencies is true, the plan
// has only specs themselves.
func (s *Service) PlanException(ctx context.Context, rings []*policy.Ring, specs []registry.Spec, skipDependencies bool) (*registry.ExceptionPlan, error) {
	if len(specs) == 0 || len(specs) > maxPlannedVersions {
		return nil, registry.NewInvalidInputError("an exception covers 1 to %d versions, not %d", maxPlannedVersions, len(specs))
	}
	p := &planner{skipDependencies: skipDependencies, maxVersions: maxPlannedVersions}
	if slices.ContainsFunc(rings, func(ring *policy.Ring) bool { return ring.RequestNewPackages }) {
		p.maxVersions = maxTreeSize
	}
	requestedByRing := map[*policy.Ring][]resolvedVersion{}
	for _, spec := range specs {
		if spec.Version == "" {
			return nil, registry.NewInvalidInputError("an exception is for one version; write %s@VERSION, or waive an advisory for every version with: offing allow %[1]s --advisory ID", spec)
		}
		var exclusionErr error
		isAdmitted := false
		for _, ring := range rings {
			v, err := s.resolveVersion(ctx, ring, spec)
			if denial, ok := errors.AsType[*registry.DeniedError](err); ok && denial.Version == "" {
				exclusionErr = err // An exception does not apply to a ring that is limited to other packages.
				continue
			}
			if err != nil {
				return nil, err
			}
			p.getOrAddEntry(v.getSpec(), nil)
			requestedByRing[ring], isAdmitted = append(requestedByRing[ring], v), true
		}
		if !isAdmitted {
			return nil, exclusionErr
		}
	}
	p.requested = p.ListRequested()
	for _, ring := range rings {
		p.visited = map[registry.Spec]bool{}
		for _, step := range mapConcurrently(requestedByRing[ring], func(v resolvedVersion) planStep { return p.inspectVersion(ctx, v) }) {
			p.addStep(ctx, step, nil)
		}
	}
	if p.isTooLarge {
		return nil, registry.NewError(registry.ErrTooLarge,
			"%s needs over %d versions that are held; allow its dependencies first, or wait", specs[0], p.maxVersions)
	}
	return &p.ExceptionPlan, ctx.Err()
}

func (v resolvedVersion) getSpec() registry.Spec {
	return registry.Spec{Package: v.snapshot.Package, Version: v.snapshot.Files[v.files[0]].Version}
}

// ListAdvisories returns the advisories that affect some version of pkg.
func (s *Service) ListAdvisories(ctx context.Context, ring *policy.Ring, pkg policy.Package) ([]policy.Advisory, error) {
	v, err := s.resolveVersion(ctx, ring, registry.Spec{Package: pkg})
	if err != nil {
		return nil, err
	}
	return v.evaluator.ListAdvisories(), nil
}

type planner struct {
	registry.ExceptionPlan
	skipDependencies bool
	requested        []registry.Spec
	// visited has the versions that have been added for the current ring.
	visited     map[registry.Spec]bool
	maxVersions int
	isTooLarge  bool
}

// planStep is a version for the planner to visit, unless its evaluator is nil.
type planStep struct {
	resolvedVersion
	// needsNoEntry is true if only the version's dependencies can need the exception.
	needsNoEntry bool
	// blocker is an element of registry.ExceptionPlan.Blockers, or empty.
	blocker string
}

// mapConcurrently returns the result of transform for each of inputs, in order.
func mapConcurrently[T any](inputs []T, transform func(T) planStep) []planStep {
	steps := make([]planStep, len(inputs))
	var group errgroup.Group
	group.SetLimit(packageConcurrency)
	for i, input := range inputs {
		group.Go(func() (err error) {
			defer flight.RecoverPanic(&err)
			steps[i] = transform(input)
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		panic(err) // The HTTP server reports it as it does any panic of the handler.
	}
	return steps
}

// inspectVersion returns the step for v after its inspection, so that the approver sees the signals of a held version.
func (p *planner) inspectVersion(ctx context.Context, v resolvedVersion) (step planStep) {
	if !p.skipDependencies {
		if err := v.inspectVersion(ctx); err != nil {
			step.blocker = fmt.Sprintf("%s has not been inspected: %s", v.getSpec(), formatError(err))
		}
	}
	step.resolvedVersion = v
	return step
}

// addStep adds the version of step, as evaluated for one ring, and then its dependencies. parent is nil for a
// requested version.
func (p *planner) addStep(ctx context.Context, step planStep, parent *registry.PlannedVersion) {
	if step.blocker != "" {
		p.addBlocker("%s", step.blocker)
	}
	v := step.resolvedVersion
	if v.evaluator == nil || p.visited[v.getSpec()] || p.isTooLarge {
		return
	}
	spec := v.getSpec()
	p.visited[spec] = true
	planned := &registry.PlannedVersion{Package: spec.Package, Version: spec.Version}
	if !step.needsNoEntry {
		planned = p.getOrAddEntry(spec, parent)
		addFindings(planned, v)
	}
	if planned.NeededBy != "" { // The waiver of a dependency's other findings is a separate decision.
		if planned.Verdict == policy.Suspicious {
			p.addBlocker("%s is suspicious, which only an exception of its own waives", spec)
		}
		planned.WaivedCauses = slices.DeleteFunc(planned.WaivedCauses, func(c policy.Cause) bool { return c.Kind != policy.Held && c.Kind != policy.Frozen })
	}
	if p.isTooLarge = max(len(p.Versions), len(p.visited)) > p.maxVersions; p.skipDependencies {
		return
	}
	manifest, err := v.repository.GetManifest(ctx, v.snapshot, v.files)
	if err != nil {
		p.addBlocker("the dependencies of %s could not be read: %v", spec, err)
		return
	}
	if planned.PreviousVersion == "" && !step.needsNoEntry {
		compareWithPrevious(ctx, planned, v, manifest)
	}
	for _, next := range mapConcurrently(manifest.Dependencies, func(d registry.Dependency) planStep { return p.resolveDependency(ctx, v, d) }) {
		p.addStep(ctx, next, planned)
	}
}

func (p *planner) getOrAddEntry(spec registry.Spec, parent *registry.PlannedVersion) *registry.PlannedVersion {
	if i := slices.IndexFunc(p.Versions, func(v *registry.PlannedVersion) bool { return v.GetSpec() == spec }); i >= 0 {
		return p.Versions[i]
	}
	planned := &registry.PlannedVersion{Package: spec.Package, Version: spec.Version, Files: map[string]string{}, Verdict: policy.Allowed}
	if parent != nil {
		planned.NeededBy, planned.IsNewDependency = parent.GetSpec().String(), slices.Contains(parent.NewDependencies, spec.Name)
	}
	p.Versions = append(p.Versions, planned)
	return planned
}

func (p *planner) addBlocker(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(p.Blockers, text) {
		p.Blockers = append(p.Blockers, text)
	}
}

// addFindings adds the digests and findings of the files of v to planned. It includes the findings that are currently
// waived, because their waiver may expire first.
func addFindings(planned *registry.PlannedVersion, v resolvedVersion) {
	e := v.evaluator
	bestFile, bestVerdict := e.FindLeastRestricted(v.files)
	if planned.Reason == "" || bestVerdict.Kind.Compare(planned.Verdict) < 0 {
		planned.Verdict, planned.Reason = bestVerdict.Kind, bestVerdict.FormatReason()
	}
	facts := e.BuildFacts(&e.Files[bestFile])
	planned.Published, planned.Advisories = facts.Published, facts.Advisories
	if len(facts.Signals) > len(planned.Signals) { // The baseline can differ between rings.
		planned.Signals = facts.Signals
	}
	deliveredAt := v.snapshot.State.GetUsage().FirstDownloads[planned.Version] // facts.Fetched can be older than a delivery.
	planned.IsDelivered = !deliveredAt.IsZero()
	for _, i := range v.files {
		file, verdict := &e.Files[i], e.DecideFile(i)
		if !file.Removed.IsZero() && facts.Removed.IsZero() {
			continue // A request for a listed version does not cover a file that upstream has removed from it.
		}
		planned.Files[file.Name], planned.EligibleAt = string(file.Digest), clock.GetLatest(planned.EligibleAt, verdict.EligibleAt)
		if e.IsPartial && file.Replaced.IsZero() {
			planned.Files[file.Name] = "" // The digest is pinned by the first download, which may be the plan's own.
		}
		planned.IsDenied = planned.IsDenied || evaluate.GetVerdictVisibility(&verdict) != registry.Visible
		planned.IsAllowedByMode = planned.IsAllowedByMode || slices.ContainsFunc(verdict.Waived, policy.Finding.IsWaivedByMode)
		planned.IsDelivered = planned.IsDelivered && !clock.GetLatest(file.FirstSeen, file.Replaced).After(deliveredAt)
		for _, finding := range slices.Concat(verdict.Findings, verdict.Waived) {
			if finding.Kind != policy.Blocked && !slices.Contains(planned.WaivedCauses, finding.Cause) {
				planned.WaivedCauses = append(planned.WaivedCauses, finding.Cause)
			}
		}
	}
}

// compareWithPrevious records in planned what manifest adds to that of the highest visible version below it.
func compareWithPrevious(ctx context.Context, planned *registry.PlannedVersion, v resolvedVersion, manifest registry.Manifest) {
	s := v.snapshot
	planned.PreviousVersion = s.FindHighestVersion(func(i int) bool {
		return s.GetVisibility(i) == registry.Visible && s.Descriptor.CompareVersions(s.Files[i].Version, planned.Version) < 0
	})
	var previous registry.Manifest
	if planned.PreviousVersion != "" {
		// If the manifest cannot be read, everything is reported as new, which is the safe error.
		previous, _ = v.repository.GetManifest(ctx, s, s.FindVersionFiles(planned.PreviousVersion))
	}
	planned.InstallScript, planned.AddsInstallScript = manifest.InstallScript, manifest.InstallScript && !previous.InstallScript
	planned.NewDependencies = nil
	for _, dependency := range manifest.Dependencies {
		if !slices.ContainsFunc(previous.Dependencies, func(d registry.Dependency) bool { return d.Name == dependency.Name }) {
			planned.NewDependencies = append(planned.NewDependencies, dependency.Name)
		}
	}
}

// resolveDependency returns the oldest held version that satisfies dependency, unless an allowed or a requested version
// satisfies it. In a ring that holds new packages, it prefers the version that a client would select. It is safe for
// concurrent use.
func (p *planner) resolveDependency(ctx context.Context, parent resolvedVersion, dependency registry.Dependency) planStep {
	repository := parent.repository
	required := registry.Spec{Ecosystem: repository.Descriptor.ID, Name: dependency.Name, Version: dependency.Range}
	isInRange, err := repository.Descriptor.ParseRange(dependency.Range)
	if dependency.Range == "" || err != nil {
		isInRange = func(string) bool { return true }
	}
	if slices.ContainsFunc(p.requested, func(spec registry.Spec) bool { return spec.Package == required.Package && isInRange(spec.Version) }) {
		return planStep{}
	}
	request := mirror.SnapshotRequest{Ring: parent.snapshot.Ring}
	if dependency.Exact {
		request.Versions = []string{dependency.Range}
	}
	// The dependency of a new version may be newer than its record.
	v, err := loadPackage(ctx, repository, request, dependency.Name, func(s mirror.Snapshot) bool {
		return selectCandidate(s.NewEvaluator(), isInRange) == nil
	})
	if err != nil {
		return planStep{blocker: fmt.Sprintf("%s needs %s: %v", parent.getSpec(), required, err)}
	}
	if version := findResolvedVersion(v.evaluator, isInRange); version != "" {
		if v.files = v.snapshot.FindVersionFiles(version); v.snapshot.IsDelivered() || v.snapshot.IsPrivate {
			return planStep{resolvedVersion: v, needsNoEntry: true}
		}
		return p.inspectVersion(ctx, v)
	}
	switch selected := selectCandidate(v.evaluator, isInRange); {
	case selected == nil:
		return planStep{blocker: fmt.Sprintf("%s needs %s, which no allowed, held or frozen version satisfies", parent.getSpec(), required)}
	case !selected.isAllowed:
		v.files = v.snapshot.FindVersionFiles(selected.version)
		return p.inspectVersion(ctx, v)
	default:
		return planStep{}
	}
}

// findResolvedVersion returns the highest version in the range that a client could select once the package is approved.
// It returns "" if there is none, or if the ring does not hold new packages.
func findResolvedVersion(e *evaluate.Evaluator, isInRange func(string) bool) string {
	isOtherCause := func(f policy.Finding) bool { return f.Ref != policy.RefNewPackage }
	if !e.Rules.RequestNewPackages {
		return ""
	}
	return e.FindHighestVersion(func(file int) bool {
		return !e.Files[file].Yanked && isInRange(e.Files[file].Version) && !slices.ContainsFunc(e.DecideFile(file).Findings, isOtherCause)
	})
}

type candidate struct {
	version             string
	isAllowed, isStable bool
	ageStart            time.Time
}

// selectCandidate returns the version in the range that needs the smallest exception, or nil. It prefers a stable
// version to a prerelease, then an allowed version to a held or frozen one, and then the oldest.
func selectCandidate(e *evaluate.Evaluator, isInRange func(string) bool) (best *candidate) {
	isUnrelatedToAge := func(f policy.Finding) bool { return f.Kind != policy.Held && f.Kind != policy.Frozen }
	for i := range e.Files {
		file := &e.Files[i]
		if !isInRange(file.Version) || e.IsAwaitingProbe(file) {
			continue
		}
		next := &candidate{version: file.Version, isStable: !e.Descriptor.IsPrerelease(file.Version), ageStart: file.GetAgeStart()}
		if next.isAllowed = e.GetVisibility(i) == registry.Visible && !e.HasWaiver(i); !next.isAllowed {
			verdict := e.DecideFile(i)
			if slices.ContainsFunc(verdict.Findings, isUnrelatedToAge) {
				continue
			}
			// The waiver of an advisory is a separate decision, which this exception does not renew.
			if next.isAllowed = slices.ContainsFunc(verdict.Waived, isUnrelatedToAge); next.isAllowed && verdict.Kind != policy.Allowed {
				continue
			}
		}
		if next.isAllowed && next.isStable {
			return next
		}
		if best == nil || next.isStable && !best.isStable ||
			next.isStable == best.isStable && !best.isAllowed && (next.isAllowed || next.ageStart.Before(best.ageStart)) {
			best = next
		}
	}
	return best
}
