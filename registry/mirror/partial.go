package mirror

// This file has the steps of GetSnapshot for a package whose source is a registry.FileSource.

import (
	"context"
	"slices"

	"offing/registry"
	"offing/registry/metadata"
)

// isForIndex reports whether the request needs the whole package, not only some files or versions.
func (request *SnapshotRequest) isForIndex() bool {
	return request.file == "" && len(request.Versions) == 0
}

// loadPartialRecord ensures that the record of p has what request needs: the index, or else only the requested files.
// isRefreshed is true if the index was fetched.
func (r *Repository) loadPartialRecord(ctx context.Context, p *metadata.Package, request SnapshotRequest) (isRefreshed bool, err error) {
	if request.file != "" && !p.NeedsProbe(request.file) {
		return false, nil
	}
	if _, _, err := r.getSharedInputs(request.Ring); err != nil {
		return false, err
	}
	if request.isForIndex() {
		return r.loadPartialIndex(ctx, p, request)
	}
	if p.GetRecord() == nil {
		if _, err := r.Metadata.StartSync(p).Wait(ctx); err != nil && p.GetRecord() == nil {
			return false, err
		}
	}
	if request.file != "" {
		if err = r.Metadata.ProbeFile(ctx, p, request.file, request.incoming); err == nil && p.NeedsProbe(request.file) {
			err = registry.NewNotFoundError("upstream does not have the file %q of %s", request.file, p.ID)
			if getVersion := r.Descriptor.GetFileVersion; getVersion != nil {
				err = r.ExplainNotFound(request.Ring, registry.Spec{Package: p.ID, Version: getVersion(request.file)}, err)
			}
		}
		return false, err
	}
	for _, version := range request.Versions {
		if err := r.Metadata.ProbeVersion(ctx, p, version); err != nil {
			return false, err
		}
	}
	if p.GetRecord() == nil {
		return r.loadPartialIndex(ctx, p, request) // It distinguishes a missing version from a missing package.
	}
	return false, nil
}

func (r *Repository) loadPartialIndex(ctx context.Context, p *metadata.Package, request SnapshotRequest) (isRefreshed bool, err error) {
	if p.GetRecord() == nil {
		isRefreshed, err = r.Metadata.LoadRecord(ctx, p, request.incoming)
	}
	if record := p.GetRecord(); err == nil && record.Index.Hash == "" && !record.IsMissing {
		return true, r.Metadata.RefreshPackage(ctx, p, request.incoming)
	}
	return isRefreshed, err
}

// completePartialSnapshot returns s with the publish times of the listed versions if request needs them. A denial needs
// those of the highest versions, in order to name an allowed one, but does not fail without them.
func (r *Repository) completePartialSnapshot(ctx context.Context, s Snapshot, request SnapshotRequest) (Snapshot, error) {
	if request.isForIndex() {
		if !s.NeedsPublishTime {
			return s, nil
		}
		if err := r.Metadata.WaitForListedFiles(ctx, s.State); err != nil {
			return s, err
		}
		return r.evaluateCurrent(s.State, request.Ring)
	}
	if file := s.findFile(request.file); r.Descriptor.HasMutableFiles && file != nil && r.Metadata.NeedsReprobe(file, s.Now) {
		r.Metadata.ReprobeFile(s.State, file.Name, request.incoming)
		var err error
		if s, err = r.evaluateCurrent(s.State, request.Ring); err != nil {
			return s, err
		}
	}
	if request.skipDependencyHolds || !request.NeedsNewestVersions && !s.hasDeniedFile(request) || r.upstreams.IsFailing(s.State.Route) {
		return s, nil
	}
	indexCtx, cancel := context.WithTimeout(ctx, metadata.ProbeTimeout)
	defer cancel()
	if isRefreshed, err := r.loadPartialIndex(indexCtx, s.State, request); err == nil && (isRefreshed || s.NeedsPublishTime) {
		_ = r.Metadata.ProbeNewestVersions(indexCtx, s.State) // Its partial results are in the record.
	}
	return r.evaluateCurrent(s.State, request.Ring)
}

// hasDeniedFile reports whether s denies the file of request, or a file of one of its versions.
func (s *Snapshot) hasDeniedFile(request SnapshotRequest) bool {
	if file, ok := s.FileList.FindFile(request.file); ok {
		return !s.IsDownloadable(file)
	}
	return slices.ContainsFunc(request.Versions, func(version string) bool {
		return slices.ContainsFunc(s.FindVersionFiles(version), func(file int) bool { return s.GetVisibility(file) == registry.Denied })
	})
}
