package dashboard

import (
	"time"

	"offing/internal/api"
	"offing/registry"
	"offing/registry/policy"
	"offing/registry/query"
)

// ownEventsWindow is how far back a page searches for the packages that a viewer requested.
const ownEventsWindow = 14 * day

// releaseRow is a release with a countdown to the end of its quarantine.
type releaseRow struct {
	query.Release
	// Remaining is empty if the version does not become allowed by age alone. Elapsed is the completed share of its
	// quarantine.
	Remaining string
	Elapsed   percent
}

func buildReleaseRows(releases []query.Release, now time.Time) []releaseRow {
	rows := make([]releaseRow, len(releases))
	for i, r := range releases {
		rows[i].Release = r
		if r.Until.After(r.AgeStart) {
			rows[i].Remaining = formatCountdown(r.Until.Sub(now))
			rows[i].Elapsed = min(max(100*percent(now.Sub(r.AgeStart))/percent(r.Until.Sub(r.AgeStart)), 0), 100)
		}
	}
	return rows
}

// listQuarantined returns the versions that are quarantined for the viewer's ring. The packages that others use are
// visible only with the audit right, so without it the result is limited to the packages in the viewer's own hidden and
// refusal events.
func (d *Dashboard) listQuarantined(request *pageRequest) (*query.QuarantineReport, error) {
	report, err := d.Queries.ListQuarantined(request.Context(), request.Caller.Ring)
	if err != nil || request.CanAudit() {
		return report, err
	}
	isRequested, err := d.getOwnPackages(request, api.EventHidden, api.EventRefusal)
	if err != nil {
		return nil, err
	}
	return report.FilterReleases(func(r *query.Release) bool { return isRequested(r.Package) }), nil
}

type quarantinePage struct {
	pagedRows[releaseRow]
	UnreadCount int
}

func (d *Dashboard) loadQuarantine(request *pageRequest) (any, error) {
	report, err := d.listQuarantined(request)
	if err != nil {
		return nil, err
	}
	report = report.FilterReleases(func(r *query.Release) bool {
		return request.matchesSearch(r.Package.String()+"@"+r.Version, string(r.Verdict))
	})
	return quarantinePage{paginateRows(request, buildReleaseRows(report.Releases, request.Now)), report.UnreadCount}, nil
}

type packagePage struct {
	*query.PackageReport
	pagedRows[releaseRow]
	Chart ageChart
	// MissingVersion is the version that the viewer has named, if the package lacks it.
	MissingVersion string
}

func (d *Dashboard) loadPackage(request *pageRequest) (any, error) {
	spec, report, err := d.loadPackageReport(request)
	if err != nil {
		return nil, err
	}
	result := packagePage{PackageReport: report, Chart: newAgeChart(report.Releases, report.MinAge, request.Now)}
	if result.pagedRows = paginateRows(request, buildReleaseRows(report.Releases, request.Now)); d.findRelease(report, spec.Version) == nil {
		result.MissingVersion = spec.Version
	}
	return result, nil
}

// loadPackageReport returns the package that the query parameter name selects, and its verdicts.
func (d *Dashboard) loadPackageReport(request *pageRequest) (spec registry.Spec, report *query.PackageReport, err error) {
	if err := request.Caller.RequireRight(policy.Install); err != nil && !request.CanAudit() {
		return spec, nil, err
	}
	if spec, err = registry.ParseSpec(d.Protocols, normalizeQuery(request.GetParam("name"))); err != nil {
		return spec, nil, err
	}
	if report, err = d.Queries.GetPackageReport(request.Context(), request.Caller, spec); err == nil {
		request.reports[report.Package] = report
	}
	return spec, report, err
}
