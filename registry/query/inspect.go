package query

import (
	"context"
	"errors"
	"slices"
	"time"

	"offing/registry"
	"offing/registry/mirror"
	"offing/registry/policy"
	"offing/registry/upstream"
)

// inspectionTimeout is how long an explanation or a plan waits for the inspection of one version.
const inspectionTimeout = 30 * time.Second

// selectSampleFiles returns the files that represent v.
func (v *resolvedVersion) selectSampleFiles() []int { return v.snapshot.SelectSampleFiles(v.files) }

// inspectFiles completes the inspection of those of files that may be fetched, and updates v to the result.
func (v *resolvedVersion) inspectFiles(ctx context.Context, files []int) (err error) {
	original, evaluator := v.snapshot, v.evaluator
	for _, file := range files {
		if !original.IsInspectable(file) || !mirror.MayFetch(evaluator.DecideFile(file)) {
			continue
		}
		var inspected mirror.Snapshot
		if inspected, err = v.repository.InspectFile(ctx, original, file); inspected.Result != nil && inspected.Result != v.snapshot.Result {
			v.snapshot, v.evaluator, v.files = inspected, inspected.NewEvaluator(), inspected.FindVersionFiles(original.Files[file].Version)
		}
		if err != nil {
			break
		}
	}
	return err
}

// inspectVersion inspects the sample files of v, even if it is held, and updates v to the result.
func (v *resolvedVersion) inspectVersion(ctx context.Context) error {
	if _, verdict := v.evaluator.FindLeastRestricted(v.files); verdict.Kind == policy.Blocked {
		return nil
	}
	inspectionCtx, cancel := context.WithTimeout(ctx, inspectionTimeout)
	defer cancel()
	err := v.inspectFiles(inspectionCtx, v.selectSampleFiles())
	if errors.Is(err, context.DeadlineExceeded) && inspectionCtx.Err() != nil && ctx.Err() == nil {
		return registry.NewUnavailableError(inspectionTimeout, "it is still in progress; try again")
	}
	return err
}

// inspectIfAllowed inspects those results of listFiles whose download would wait for that. It returns an error if the verdict
// on such a file is unknown. A file that upstream does not serve has nothing to inspect.
func (v *resolvedVersion) inspectIfAllowed(ctx context.Context, listFiles func() []int) error {
	if !slices.ContainsFunc(v.files, v.snapshot.IsInspectionDue) {
		return nil
	}
	var due []int
	for _, file := range listFiles() {
		if v.snapshot.IsInspectionDue(file) && v.snapshot.GetVisibility(file) != registry.Denied {
			due = append(due, file)
		}
	}
	if err := v.inspectFiles(ctx, due); err != nil && !upstream.IsNotFound(err) && (v.snapshot.Ring.IsInspectionEnforced() || ctx.Err() != nil) {
		return err
	}
	return nil
}
