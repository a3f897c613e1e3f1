package dashboard

import (
	"slices"

	"offing/internal/api"
	"offing/internal/server/alert"
	"offing/internal/server/audit"
)

type alertRow struct {
	api.Event
	Severity alert.Severity
}

// HasVersion reports whether the alert is about a version that may have to be blocked.
func (a alertRow) HasVersion() bool { return a.Version != "" && a.Severity > alert.Low }

type alertsPage struct {
	pagedRows[alertRow]
	IsTruncated bool
}

// listAlerts returns the alerts of the period, the most severe first and then the newest first. isTruncated is true if
// older alerts are omitted.
func listAlerts(log audit.View, r *pageRequest) (rows []alertRow, isTruncated bool, err error) {
	events, isTruncated, err := searchNewestFirst(log, r, api.EventFilter{Kinds: []api.EventKind{api.EventAlert}, Since: r.getPeriodStart(), Limit: maxGroupedEvents})
	for _, e := range events {
		rows = append(rows, alertRow{e, alert.GetSeverity(&e)})
	}
	slices.SortStableFunc(rows, func(a, b alertRow) int { return int(b.Severity - a.Severity) })
	return rows, isTruncated, err
}

func (d *Dashboard) loadAlerts(r *pageRequest) (any, error) {
	rows, isTruncated, err := listAlerts(d.AuditLog.ViewFor(r.Caller), r)
	rows = slices.DeleteFunc(rows, func(a alertRow) bool { return !r.matchesSearch(a.Severity.String(), a.Action, a.Reason) })
	return alertsPage{paginateRows(r, rows), isTruncated}, err
}
