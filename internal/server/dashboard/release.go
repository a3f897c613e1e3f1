package dashboard

import (
	"context"
	"strings"
	"time"

	"offing/internal/server/httpapi"
	"offing/registry"
	"offing/registry/policy"
	"offing/registry/query"
)

// diffTimeout limits the wait for the two archives of a comparison. Their downloads continue after it.
const diffTimeout = 20 * time.Second

type releasePage struct {
	*query.Release
	// Diff is nil if the viewer may not read the code, or the comparison has failed. DiffError then has the cause.
	Diff      *registry.ReleaseDiff
	DiffError string
}

func (d *Dashboard) loadRelease(r *pageRequest) (any, error) {
	spec, report, err := d.loadPackageReport(r)
	if err != nil {
		return nil, err
	}
	result := releasePage{Release: d.findRelease(report, spec.Version)}
	if result.Release == nil {
		return nil, registry.NewNotFoundError("%s has no version %.100q that this mirror knows of", report.Package, spec.Version)
	}
	// Reading code grants nothing, so an approver may do it in a browser.
	reader := *r.Caller
	if reader.Name != registry.Anonymous && r.CanApprove() {
		reader.Rights |= policy.Approve
	}
	ctx, cancel := context.WithTimeout(r.Context(), diffTimeout)
	defer cancel()
	if !reader.Rights.HasAll(policy.Approve) {
		err = reader.RequireRight(policy.Install)
	}
	if err == nil {
		result.Diff, err = d.Queries.DiffRelease(ctx, &reader, registry.DiffRequest{Package: report.Package, Version: result.Version})
	}
	if err != nil {
		result.Diff, result.DiffError = nil, httpapi.MapError(err).Summary
	} else {
		result.Signals = result.Diff.Signals
	}
	return result, nil
}

// patchLine is one line of a unified diff, with its CSS class.
type patchLine struct{ Class, Text string }

func splitPatch(patch string) (lines []patchLine) {
	for line := range strings.Lines(patch) {
		lines = append(lines, patchLine{map[byte]string{'+': "added", '-': "deleted", '@': "dim"}[line[0]], line})
	}
	return lines
}
