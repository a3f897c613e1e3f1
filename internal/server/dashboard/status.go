package dashboard

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"offing/registry"
	"offing/registry/policy"
	"offing/registry/query"
)

// versionStatus is the current verdict on a version in the viewer's ring, and what the viewer can do about it.
type versionStatus struct {
	// Verdict is empty if the mirror does not know the version.
	Verdict policy.Kind
	Reason  string
	// Command blocks the version. It is empty if the version is blocked, or the viewer cannot run it.
	Command string
}

// getStoredReport returns the verdicts on pkg, or nil if the mirror has no record of it. It does not contact upstream.
func (r *pageRequest) getStoredReport(pkg policy.Package) *query.PackageReport {
	report, isLoaded := r.reports[pkg]
	if !isLoaded {
		report, _ = r.dashboard.Queries.GetPackageReport(r.Context(), &registry.Caller{Ring: r.Caller.Ring}, registry.Spec{Package: pkg})
		r.reports[pkg] = report
	}
	return report
}

// findRelease returns the release of report that has version in any spelling, or nil. report may be nil.
func (d *Dashboard) findRelease(report *query.PackageReport, version string) *query.Release {
	if report == nil {
		return nil
	}
	descriptor := d.Protocols[slices.IndexFunc(d.Protocols, func(p *registry.Descriptor) bool { return p.ID == report.Package.Ecosystem })]
	for _, matches := range []func(query.Release) bool{
		func(r query.Release) bool { return r.Version == version },
		func(r query.Release) bool {
			return strings.TrimPrefix(r.Version, "v") == strings.TrimPrefix(version, "v")
		},
		func(r query.Release) bool { return descriptor.CompareVersions(r.Version, version) == 0 },
	} {
		if i := slices.IndexFunc(report.Releases, matches); i >= 0 {
			return &report.Releases[i]
		}
	}
	return nil
}

// GetStatus returns the status of a version of pkg, which has the form "npm:axios".
func (r *pageRequest) GetStatus(pkg, version string) (status versionStatus) {
	spec, cause := registry.Spec{Package: parsePackage(pkg), Version: version}, ""
	if release := r.dashboard.findRelease(r.getStoredReport(spec.Package), version); release != nil {
		status.Verdict, status.Reason = release.Verdict, release.Reason
		if i := slices.IndexFunc(release.Advisories, func(a policy.Advisory) bool { return a.Malware }); i >= 0 {
			cause = "malware, " + release.Advisories[i].ID
		} else if release.Verdict != policy.Allowed {
			cause = string(release.Verdict)
		}
	}
	if status.Verdict != policy.Blocked && r.CanApprove() {
		target, targetErr := quoteShellArgument(spec.String())
		reason, reasonErr := quoteShellArgument(cmp.Or(cause, "under investigation"))
		if targetErr == nil && reasonErr == nil {
			status.Command = fmt.Sprintf("offing block %s --reason %s", target, reason)
		}
	}
	return status
}

// CanApprove reports whether the viewer can run the commands that need the approve right, in a terminal.
func (r *pageRequest) CanApprove() bool { return r.Caller.WithheldRights.HasAll(policy.Approve) }

func parsePackage(pkg string) policy.Package {
	ecosystem, name, _ := strings.Cut(pkg, ":")
	return policy.Package{Ecosystem: ecosystem, Name: name}
}
