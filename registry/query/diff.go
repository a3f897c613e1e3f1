package query

import (
	"context"
	"errors"
	"os"
	"slices"

	"offing/registry"
	"offing/registry/inspect/content"
	"offing/registry/policy"
)

const maxPathPatternLength = 512

// DiffRelease compares one file of a release with its counterpart in the baseline. The result contains package code, so
// a caller without the right policy.Approve gets it only for files that it could download.
func (s *Service) DiffRelease(ctx context.Context, caller *registry.Caller, request registry.DiffRequest) (*registry.ReleaseDiff, error) {
	result, err := s.compareRelease(ctx, caller, request)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() != nil {
		err = registry.NewUnavailableError(inspectionTimeout, "the comparison of %s timed out; its downloads continue, so try again", request.Spec)
	}
	return result, err
}

func (s *Service) compareRelease(ctx context.Context, caller *registry.Caller, request registry.DiffRequest) (*registry.ReleaseDiff, error) {
	if len(request.PathPattern) > maxPathPatternLength {
		return nil, registry.NewInvalidInputError("the path pattern is longer than %d bytes", maxPathPatternLength)
	}
	v, err := s.resolveVersion(ctx, caller.Ring, request.Spec)
	if err != nil {
		return nil, err
	}
	if descriptor := v.snapshot.Descriptor; descriptor.GetArchiveLayout == nil {
		return nil, registry.NewInvalidInputError("Offing does not read the archives of %s packages; use offing explain", descriptor.ID)
	}
	file, err := v.selectDiffFile(request.File)
	if err != nil {
		return nil, err
	}
	release, err := openRelease(ctx, caller, v, file)
	if err != nil {
		return nil, err
	}
	defer release.stored.Close()
	e := release.evaluator
	verdict := e.BuildVersionVerdict(release.file, e.DecideFile(release.file))
	result := &registry.ReleaseDiff{
		Package: e.Package.String(), Version: verdict.Version, File: e.Files[release.file].Name,
		Verdict: verdict.Verdict, Reason: verdict.Reason, Signals: e.ListSignals(release.file),
	}

	var baseline openedRelease
	if file, err = release.selectBaselineFile(caller, request.BaselineVersion, result); err != nil {
		return nil, err
	} else if file >= 0 {
		result.BaselineVersion, result.BaselineFile = e.Files[file].Version, e.Files[file].Name
		if baseline, err = openRelease(ctx, caller, release.resolvedVersion, file); err != nil {
			return nil, err
		}
		defer baseline.stored.Close()
	}

	slot := s.diffSlot
	if caller.Rights.HasAll(policy.Approve) {
		slot = s.approverDiffSlot
	}
	select {
	case slot <- struct{}{}:
		defer func() { <-slot }()
		return result, content.DiffArchives(ctx, result, release.archive, baseline.archive, request.PathPattern)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// openedRelease is one inspected and stored file of a release.
type openedRelease struct {
	resolvedVersion
	file    int
	stored  *os.File
	archive *content.Archive
}

// openRelease inspects and opens file of v, unless caller may not read its code. The caller must close stored.
func openRelease(ctx context.Context, caller *registry.Caller, v resolvedVersion, file int) (openedRelease, error) {
	if err := v.authorizeReading(caller, file); err != nil {
		return openedRelease{}, err
	}
	name := v.snapshot.Files[file].Name
	if err := v.inspectFiles(ctx, []int{file}); err != nil {
		return openedRelease{}, err
	}
	file, ok := v.snapshot.FileList.FindFile(name)
	if !ok {
		return openedRelease{}, registry.NewNotFoundError("upstream no longer lists %s of %s", name, v.snapshot.Package)
	}
	if err := v.authorizeReading(caller, file); err != nil {
		return openedRelease{}, err
	}
	stored, size, err := v.repository.OpenFile(ctx, v.snapshot, file)
	return openedRelease{v, file, stored, &content.Archive{Layout: v.snapshot.Descriptor.GetArchiveLayout(name), Content: stored, Size: size}}, err
}

// selectDiffFile returns the file of v called name, or a typical one if name is empty.
func (v *resolvedVersion) selectDiffFile(name string) (int, error) {
	files := v.snapshot.Files
	if name == "" {
		return append(v.selectSampleFiles(), v.files[0])[0], nil
	}
	if i := slices.IndexFunc(v.files, func(file int) bool { return files[file].Name == name }); i >= 0 {
		return v.files[i], nil
	}
	return 0, registry.NewNotFoundError("%s@%s has no file %.300q; offing explain --json lists its files", v.snapshot.Package, files[v.files[0]].Version, name)
}

// selectBaselineFile returns the counterpart of r.file in version, or in the baseline if version is empty. It returns
// -1 if there is none. If caller may not read the baseline, it adds a warning to result and takes an allowed version.
func (r *openedRelease) selectBaselineFile(caller *registry.Caller, version string, result *registry.ReleaseDiff) (int, error) {
	e := r.evaluator
	if version != "" {
		if file := r.selectCounterpart(e.FindVersionFiles(version)); file >= 0 {
			return file, nil
		}
		return 0, registry.NewNotFoundError("upstream does not list the baseline %.256q of %s", version, e.Package)
	}
	file := r.selectCounterpart(e.FindBaselineFiles(r.file))
	if file < 0 || r.authorizeReading(caller, file) == nil {
		return file, nil
	}
	result.Warnings = append(result.Warnings, "the signals compare with "+e.Files[file].Version+", which is refused, so the changes compare with the highest allowed version below it")
	isLowerAndAllowed := func(i int) bool {
		return e.GetVisibility(i) != registry.Denied && e.Descriptor.CompareVersions(e.Files[i].Version, e.Files[file].Version) < 0
	}
	return r.selectCounterpart(slices.DeleteFunc(e.FindVersionFiles(e.FindHighestVersion(isLowerAndAllowed)), func(i int) bool { return !isLowerAndAllowed(i) })), nil
}

// selectCounterpart returns the one of files that is most like r.file, or -1 if files is empty.
func (r *openedRelease) selectCounterpart(files []int) int {
	if len(files) == 0 {
		return -1
	}
	candidates := make([]registry.File, len(files))
	for i, file := range files {
		candidates[i] = r.snapshot.Files[file].File
	}
	return files[content.SelectBaselineFile(r.snapshot.Descriptor, r.snapshot.Files[r.file].File, candidates)]
}

// authorizeReading returns an error of kind registry.ErrForbidden unless caller may read the code of file.
func (v *resolvedVersion) authorizeReading(caller *registry.Caller, file int) error {
	e := v.evaluator
	verdict, spec := e.DecideFile(file), registry.Spec{Package: e.Package, Version: e.Files[file].Version}
	switch {
	case e.GetVisibility(file) != registry.Denied:
		return nil
	case slices.ContainsFunc(verdict.Findings, func(f policy.Finding) bool { return f.Kind == policy.Malware }):
		return registry.NewError(registry.ErrForbidden, "%s is %s, and the mirror does not fetch known malware", spec, verdict.FormatReason())
	case !caller.Rights.HasAll(policy.Approve):
		return registry.NewError(registry.ErrForbidden, "%s is %s, and only a token with the right %q may read its code; for its signals, run: offing explain %[1]s",
			spec, verdict.FormatReason(), policy.Approve)
	default:
		return nil
	}
}
