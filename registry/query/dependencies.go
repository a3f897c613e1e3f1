package query

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"

	"offing/registry"
	"offing/registry/mirror"
	"offing/registry/policy"
)

// maxListedDependencies limits the dependencies in the result of ListDependencies.
const maxListedDependencies = 100_000

// ListAllowedVersions returns the versions of pkg that a fresh resolution by caller may select, in ascending order. It
// returns none for a package that upstream does not have or that the caller's ring excludes.
func (s *Service) ListAllowedVersions(ctx context.Context, caller *registry.Caller, pkg policy.Package) ([]string, error) {
	repository, err := s.GetRepository(pkg.Ecosystem)
	if err != nil {
		return nil, err
	}
	snapshot, err := repository.GetSnapshot(ctx, pkg.Name, mirror.SnapshotRequest{Ring: caller.Ring})
	if _, isDenied := errors.AsType[*registry.DeniedError](err); isDenied || errors.Is(err, registry.ErrNotFound) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return slices.SortedFunc(maps.Keys(snapshot.GroupByVersion(snapshot.IsResolvable)), repository.Descriptor.CompareVersions), nil
}

// ListDependencies returns the dependencies of each of specs, in the same order and regardless of their verdicts. It
// fails if one of them is temporarily unreadable, or if they have over maxListedDependencies dependencies.
func (s *Service) ListDependencies(ctx context.Context, caller *registry.Caller, specs []registry.Spec) ([]registry.VersionDependencies, error) {
	results := make([]registry.VersionDependencies, len(specs))
	var count atomic.Int64
	var transientErr atomic.Pointer[error]
	s.forEachVersion(ctx, caller.Ring, specs, false, func(i int, v resolvedVersion, err error) {
		var manifest registry.Manifest
		if err == nil && count.Load() <= maxListedDependencies {
			manifest, err = v.repository.GetManifest(ctx, v.snapshot, v.files)
		}
		if err != nil {
			if results[i].Failure = formatError(err); registry.IsTransient(err) || ctx.Err() != nil {
				transientErr.Store(&err)
			}
			return
		}
		for n, dependency := range slices.Concat(manifest.Dependencies, manifest.Extras) {
			listed := registry.ListedDependency{Name: dependency.Name, Range: dependency.Range, IsExtra: n >= len(manifest.Dependencies)}
			results[i].Dependencies = append(results[i].Dependencies, listed)
		}
		count.Add(int64(len(results[i].Dependencies)))
	})
	if err := transientErr.Load(); err != nil {
		return nil, *err
	}
	if count.Load() > maxListedDependencies {
		return nil, registry.NewError(registry.ErrTooLarge, "these versions have more than %d dependencies; list fewer versions at a time", maxListedDependencies)
	}
	return results, nil
}
