// Package query reports verdicts without serving packages: it explains a version, checks the versions of a lockfile,
// plans an exception and lists the quarantine. It uses the same snapshots as indexes and downloads.
package query

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/evaluate"
	"offing/registry/mirror"
	"offing/registry/policy"
	"offing/registry/upstream"
)

// packageConcurrency is the number of packages that one batch query loads at a time.
const packageConcurrency = 32

// maxRateLimitDelay is the longest Retry-After of an upstream for which a batch query waits.
const maxRateLimitDelay = time.Minute

// Service runs queries on a mirror. It is safe for concurrent use.
type Service struct {
	*mirror.Mirror
	quarantine quarantineCache
	// checkSlots limits the versions that all checks evaluate at a time, so that checks leave processors for other requests.
	checkSlots chan struct{}
	// Each of these admits one comparison of archives at a time. Other callers cannot delay an approver's.
	diffSlot, approverDiffSlot chan struct{}
}

// New returns the query service of m.
func New(m *mirror.Mirror) *Service {
	return &Service{
		Mirror:     m,
		checkSlots: make(chan struct{}, max(1, runtime.GOMAXPROCS(0)/2)),
		diffSlot:   make(chan struct{}, 1), approverDiffSlot: make(chan struct{}, 1),
	}
}

// resolvedVersion is one version of a package, ready for evaluation.
type resolvedVersion struct {
	repository *mirror.Repository
	snapshot   mirror.Snapshot
	// evaluator is nil if the package could not be loaded.
	evaluator *evaluate.Evaluator
	files     []int
}

// resolveVersion returns spec.Version, or the highest version if that is empty. If upstream does not list it, the
// error is its denial or else of kind registry.ErrNotFound.
func (s *Service) resolveVersion(ctx context.Context, ring *policy.Ring, spec registry.Spec) (resolvedVersion, error) {
	repository, err := s.GetRepository(spec.Ecosystem)
	if err != nil {
		return resolvedVersion{}, err
	}
	repository.ReloadSources(ctx)
	spec = resolveVersionedName(ctx, repository, spec)
	snapshot, files, err := repository.GetVersionSnapshot(ctx, spec, mirror.SnapshotRequest{Ring: ring, NeedsNewestVersions: true})
	if err != nil {
		return resolvedVersion{}, repository.ExplainNotFound(ring, spec, err)
	}
	v := resolvedVersion{repository, snapshot, snapshot.NewEvaluator(), files}
	if len(files) == 0 {
		err = v.evaluator.BuildUnlistedError(spec.Version)
	}
	return v, err
}

// resolveVersionedName reinterprets NAME@VERSION as one package name, if the ecosystem has a package of that name.
func resolveVersionedName(ctx context.Context, repository *mirror.Repository, spec registry.Spec) registry.Spec {
	if repository.Descriptor.HasVersionedNames && spec.Version != "" && !strings.Contains(spec.Name, "@") {
		if name := spec.Name + "@" + spec.Version; repository.HasPackage(ctx, name) {
			spec.Name, spec.Version = name, ""
		}
	}
	return spec
}

// forEachVersion calls visit once for each index of specs, concurrently for different packages, with the version or
// with the reason why it has no files. It loads each package once. If mayBePrivate is set, a package whose name the
// public upstream has not yet received is not loaded, and the reason is errUndisclosed.
func (s *Service) forEachVersion(ctx context.Context, ring *policy.Ring, specs []registry.Spec, mayBePrivate bool, visit func(i int, v resolvedVersion, err error)) {
	indexesByPackage := map[policy.Package][]int{}
	for i, spec := range specs {
		repository, err := s.GetRepository(spec.Ecosystem)
		if err == nil {
			if spec.Name, err = repository.Descriptor.CanonicalizeName(spec.Name); err != nil {
				err = registry.NewInvalidInputError("%v", err)
			} else if spec.Version == "" {
				err = registry.NewInvalidInputError("%s names no version", spec)
			} else if len(spec.Version) > registry.MaxVersionLength {
				err = registry.NewInvalidInputError("the version is longer than %d bytes", registry.MaxVersionLength)
			}
		}
		if err != nil {
			visit(i, resolvedVersion{}, err)
			continue
		}
		indexesByPackage[spec.Package] = append(indexesByPackage[spec.Package], i)
	}

	var group errgroup.Group
	group.SetLimit(packageConcurrency)
	for pkg, indexes := range indexesByPackage {
		group.Go(func() error {
			visitedCount := 0
			var err error
			if mayBePrivate {
				err = s.checkDisclosure(ctx, ring, pkg)
			}
			if err == nil {
				err = s.visitPackageVersions(ctx, ring, pkg, specs, indexes, func(i int, v resolvedVersion, err error) {
					visit(i, v, err)
					visitedCount++
				})
			}
			for _, i := range indexes[visitedCount:] {
				visit(i, resolvedVersion{}, err)
			}
			return nil
		})
	}
	_ = group.Wait() // Every failure has been passed to visit.
}

// visitPackageVersions loads pkg, and calls visit for each of indexes in order. It stops and returns an error if ctx
// ends or a panic is recovered.
func (s *Service) visitPackageVersions(ctx context.Context, ring *policy.Ring, pkg policy.Package, specs []registry.Spec, indexes []int, visit func(int, resolvedVersion, error)) (err error) {
	defer flight.RecoverPanic(&err)
	repository, _ := s.GetRepository(pkg.Ecosystem) // forEachVersion has checked the ecosystem.
	request := mirror.SnapshotRequest{Ring: ring}
	for _, i := range indexes {
		request.Versions = append(request.Versions, specs[i].Version)
	}
	var v resolvedVersion
	loadErr := upstream.RetryWhileRateLimited(ctx, maxRateLimitDelay, func() (err error) {
		v, err = loadPackage(ctx, repository, request, pkg.Name, func(snapshot mirror.Snapshot) bool {
			return slices.ContainsFunc(indexes, func(i int) bool { return len(snapshot.FindVersionFiles(specs[i].Version)) == 0 })
		})
		return err
	})
	for _, i := range indexes {
		if loadErr == nil && ctx.Err() != nil {
			return ctx.Err()
		}
		spec := registry.Spec{Package: pkg, Version: specs[i].Version}
		if v.evaluator != nil {
			v.files = v.snapshot.FindVersionFiles(spec.Version)
		}
		switch {
		case len(v.files) > 0 && !errors.Is(loadErr, registry.ErrNotFound):
			visit(i, v, nil)
		case loadErr != nil:
			visit(i, resolvedVersion{}, repository.ExplainNotFound(ring, spec, loadErr))
		default:
			visit(i, v, v.evaluator.BuildUnlistedError(spec.Version))
		}
	}
	return nil
}

// loadPackage returns the package called name, without files. If isIncomplete returns true for a snapshot that did not
// come from upstream, it refreshes the package once. If only that fails, it returns the first snapshot and the error.
func loadPackage(ctx context.Context, repository *mirror.Repository, request mirror.SnapshotRequest, name string, isIncomplete func(mirror.Snapshot) bool) (resolvedVersion, error) {
	if err := ctx.Err(); err != nil {
		return resolvedVersion{}, err
	}
	snapshot, err := repository.GetSnapshot(ctx, name, request)
	if err != nil {
		return resolvedVersion{}, err
	}
	if !snapshot.IsRefreshed && isIncomplete(snapshot) {
		var refreshed mirror.Snapshot
		if refreshed, err = repository.RefreshSnapshot(ctx, snapshot, request); err == nil {
			snapshot = refreshed
		}
	}
	return resolvedVersion{repository: repository, snapshot: snapshot, evaluator: snapshot.NewEvaluator()}, err
}

// formatError returns the message of err for a client, without the context that wraps a registry.Error.
func formatError(err error) string {
	if domainErr, ok := errors.AsType[*registry.Error](err); ok {
		return domainErr.Message
	}
	return err.Error()
}
