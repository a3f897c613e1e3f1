package query

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/metadata"
	"offing/registry/mirror"
	"offing/registry/policy"
)

// warmConcurrency is the number of files of one version that are fetched at a time.
const warmConcurrency = 4

// WarmVersion stores the index of spec, and those of its files that caller may download and whose names satisfy
// isSelected, with their sidecars. isGraphOnly limits that to the graph files, which a vulnerable version has too.
// Nothing counts as a delivery. If ctx ends first, the result is Pending and the fetches that have started continue.
func (s *Service) WarmVersion(ctx context.Context, caller *registry.Caller, spec registry.Spec, isGraphOnly bool, isSelected func(file string) bool) (result registry.WarmResult) {
	s.forEachVersion(ctx, caller.Ring, []registry.Spec{spec}, false, func(_ int, v resolvedVersion, err error) {
		var inspectionErr error
		if err == nil {
			inspectionErr = v.inspectIfAllowed(ctx, func() []int {
				return slices.DeleteFunc(slices.Clone(v.files), func(file int) bool { return !isSelected(v.snapshot.Files[file].Name) })
			})
		}
		if err != nil {
			result.CheckResult = buildFailedCheckResult(err)
		} else if result.CheckResult = v.buildCheckResult(); result.Verdict == policy.Allowed || isGraphOnly && slices.ContainsFunc(v.files, v.snapshot.IsDownloadable) {
			if err = cmp.Or(v.storeFiles(ctx, isGraphOnly, isSelected, &result), inspectionErr); err != nil {
				result.Failure = formatError(err)
			}
		}
		result.Pending = err != nil && ctx.Err() != nil
	})
	result.Spec = spec
	return result
}

// probeExtraFiles adds to v those of registry.Descriptor.ListExtraFiles that exist.
func (v *resolvedVersion) probeExtraFiles(ctx context.Context) (err error) {
	s, listFiles := v.snapshot, v.snapshot.Descriptor.ListExtraFiles
	if listFiles == nil {
		return nil
	}
	file := s.Files[v.files[0]]
	if err = v.repository.Metadata.ProbeVersionFiles(ctx, s.State, append(listFiles(s.Package.Name, file.Version), file.Name)); err == nil {
		v.snapshot, v.files, err = v.repository.GetVersionSnapshot(ctx, registry.Spec{Package: s.Package, Version: file.Version}, mirror.SnapshotRequest{Ring: s.Ring})
	}
	return err
}

// storeFiles stores the selected files and the index, and updates the counts in result.
func (v resolvedVersion) storeFiles(ctx context.Context, isGraphOnly bool, isSelected func(string) bool, result *registry.WarmResult) error {
	if err := v.probeExtraFiles(ctx); err != nil {
		return err
	}
	var refs []metadata.FileRef
	for _, i := range v.files {
		if file := &v.snapshot.Files[i]; v.snapshot.IsDownloadable(i) && (!isGraphOnly || v.snapshot.IsGraphFile(i)) && isSelected(file.Name) {
			if refs = append(refs, metadata.FileRef{Index: i}); file.Sidecar != "" {
				refs = append(refs, metadata.FileRef{Index: i, IsSidecar: true})
			}
		}
	}
	if len(refs) == 0 {
		return registry.NewNotFoundError("none of its allowed files is among the requested files")
	}
	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(warmConcurrency)
	for _, ref := range refs {
		group.Go(func() (err error) {
			defer flight.RecoverPanic(&err)
			isFetched, err := v.repository.EnsureFileStored(ctx, v.snapshot, ref)
			mu.Lock()
			defer mu.Unlock()
			if err == nil && isFetched {
				result.FetchedCount++
			} else if err == nil {
				result.PresentCount++
			}
			return err
		})
	}
	return errors.Join(group.Wait(), v.repository.Metadata.EnsureStored(ctx, v.snapshot.State))
}
