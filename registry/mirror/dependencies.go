package mirror

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"offing/internal/lib/clock"
	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/evaluate"
	"offing/registry/metadata"
	"offing/registry/policy"
)

const (
	// holdRetryInterval is the delay before a dependency check is repeated because a dependency could not be read.
	holdRetryInterval = 30 * time.Second
	// maxWalkedVersions limits the versions that one dependency check visits.
	maxWalkedVersions = 1000
	// checkConcurrency is the number of versions that are checked at a time, and walkConcurrency the number of
	// dependencies that each check loads at a time.
	checkConcurrency = 4
	walkConcurrency  = 16
	maxSidecarSize   = 16 << 20
)

// GetManifest returns the install requirements of the version of s that consists of files. It reads a sidecar
// regardless of its verdict.
func (r *Repository) GetManifest(ctx context.Context, s Snapshot, files []int) (registry.Manifest, error) {
	// Clients prefer a file with a sidecar, such as a wheel, and only its dependencies can be read.
	file := files[max(0, slices.IndexFunc(files, func(i int) bool { return s.Files[i].Sidecar != "" }))]
	manifest, isListed, err := r.Metadata.GetManifest(ctx, s.State, s.Record, file)
	ref, hasManifest := metadata.FileRef{Index: file, IsSidecar: true}, s.Files[file].Sidecar != ""
	if getName := r.Descriptor.GetManifestFile; getName != nil {
		ref, hasManifest = s.findFileRef(getName(s.Package.Name, s.Files[file].Version))
	}
	if !isListed || r.Descriptor.ParseSidecarManifest == nil || !hasManifest {
		return manifest, err
	}
	sidecar, err := r.downloads.ReadFile(ctx, r.newDownloadTarget(s, ref), maxSidecarSize)
	if err == nil {
		parsed := r.Descriptor.ParseSidecarManifest(sidecar)
		manifest.Dependencies, manifest.Extras = parsed.Dependencies, parsed.Extras
	}
	return manifest, err
}

// needsDependencyCheck reports whether the version of the file called name, or any version if name is empty, is due
// for a check of its exact-version dependencies.
func (s *Snapshot) needsDependencyCheck(name string) bool {
	if len(s.UncheckedVersions) == 0 {
		return false
	}
	if file := s.findFile(name); name != "" && (file == nil || !slices.Contains(s.UncheckedVersions, file.Version)) {
		return false
	}
	retryAt := getDerivedState(s.State).retryHoldsAt.Load()
	return retryAt == nil || !time.Now().Before(*retryAt)
}

// waitForDependencyHolds computes the holds of s.UncheckedVersions. If that times out, the versions are served: they
// have reached the minimum age, and each dependency is evaluated when it is requested.
func (r *Repository) waitForDependencyHolds(s Snapshot) {
	derived := getDerivedState(s.State)
	r.Metadata.WaitForUpstream(s.State, derived.holdJobs.JoinOrStart(func() error {
		holds := make([]evaluate.DependencyHold, len(s.UncheckedVersions))
		var group errgroup.Group
		group.SetLimit(checkConcurrency)
		for i, version := range s.UncheckedVersions {
			group.Go(func() (err error) {
				defer flight.RecoverPanic(&err)
				holds[i] = r.computeDependencyHold(s, version)
				return nil
			})
		}
		err := group.Wait()
		if slices.ContainsFunc(holds, func(hold evaluate.DependencyHold) bool { return !hold.IsComplete }) {
			derived.retryHoldsAt.Store(new(time.Now().Add(holdRetryInterval)))
		}
		derived.holds.Store(derived.holds.Load().WithHolds(s.Ring, s.UncheckedVersions, holds))
		return err
	}))
}

func (r *Repository) computeDependencyHold(s Snapshot, version string) evaluate.DependencyHold {
	evaluator, files := s.NewEvaluator(), s.FindVersionFiles(version)
	file, _ := evaluator.FindLeastRestricted(files)
	facts := evaluator.BuildFacts(&s.Files[file])
	ageStart, minAge := facts.GetAgeStart(), evaluator.Rules.GetMinAge(&facts)

	w := &dependencyWalker{
		repository: r, oldestAgeStart: ageStart.Add(-evaluator.GetHoldWindow()), slots: make(chan struct{}, walkConcurrency),
		visited: map[registry.Spec]bool{{Package: s.Package, Version: version}: true},
	}
	if minAge < evaluator.Rules.MinAge {
		w.fastTrackAdvisory = facts.Fixes[0]
	}
	w.visitDependencies(r.backgroundCtx, s, files)
	w.wg.Wait()

	hold := evaluate.DependencyHold{IsComplete: !w.hasFailed, IsFastTracked: w.fastTrackAdvisory != "", RuleSet: s.RuleSet}
	if w.lastHeld != "" {
		start := clock.GetEarliest(w.lastEligibleAt.Add(-minAge), ageStart.Add(evaluator.GetHoldWindow()))
		hold.Dependency = policy.BlockingFile{Name: w.lastHeld, AgeStart: start}
	}
	return hold
}

// dependencyWalker follows the exact-version dependencies of one version transitively.
type dependencyWalker struct {
	repository *Repository
	// oldestAgeStart ends the walk: the dependencies of an older version are not visited.
	oldestAgeStart time.Time
	// fastTrackAdvisory is the advisory for which the version, and so its dependencies, are fast-tracked, or empty.
	fastTrackAdvisory string
	slots             chan struct{}
	wg                sync.WaitGroup

	mu      sync.Mutex
	visited map[registry.Spec]bool
	// lastHeld is the held dependency that leaves quarantine last, at lastEligibleAt.
	lastHeld       string
	lastEligibleAt time.Time
	hasFailed      bool
}

func (w *dependencyWalker) visitDependencies(ctx context.Context, parent Snapshot, files []int) {
	manifest, err := w.repository.GetManifest(ctx, parent, files)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.hasFailed = w.hasFailed || err != nil
	for _, dependency := range manifest.Dependencies {
		spec := registry.Spec{Ecosystem: parent.Package.Ecosystem, Name: dependency.Name, Version: dependency.Range}
		if dependency.Exact && !w.visited[spec] && len(w.visited) < maxWalkedVersions {
			w.visited[spec] = true
			w.wg.Go(func() {
				w.slots <- struct{}{}
				defer func() { <-w.slots }()
				if w.visitVersion(ctx, parent.Ring, spec) != nil {
					w.mu.Lock()
					defer w.mu.Unlock()
					w.hasFailed = true
				}
			})
		}
	}
}

// visitVersion returns an error only if a later check could have another result.
func (w *dependencyWalker) visitVersion(ctx context.Context, ring *policy.Ring, spec registry.Spec) (err error) {
	defer flight.RecoverPanic(&err)
	r := w.repository
	s, files, err := r.GetVersionSnapshot(ctx, spec, SnapshotRequest{Ring: ring, acceptsStale: true, skipDependencyHolds: true})
	if len(files) > 0 && w.fastTrackAdvisory != "" && s.Files[files[0]].GetAgeStart().After(s.Now.Add(-s.NewEvaluator().Rules.MinAge)) {
		r.Metadata.MarkFastTracked(s.State, s.Files[files[0]].Version, w.fastTrackAdvisory)
		s, err = r.evaluateCurrent(s.State, ring)
	}
	if registry.IsTransient(err) {
		return err
	}
	if err != nil || len(files) == 0 {
		return nil // A dependency that does not exist, or that can never be allowed, causes no hold.
	}
	files = s.FindVersionFiles(spec.Version)
	file, verdict := s.NewEvaluator().FindLeastRestricted(files)
	w.mu.Lock()
	if verdict.Kind == policy.Held && verdict.EligibleAt.After(w.lastEligibleAt) {
		w.lastHeld, w.lastEligibleAt = spec.String(), verdict.EligibleAt
	}
	w.mu.Unlock()
	if s.Files[file].GetAgeStart().After(w.oldestAgeStart) && verdict.Kind.Compare(policy.Held) >= 0 {
		w.visitDependencies(ctx, s, files)
	}
	return nil
}
