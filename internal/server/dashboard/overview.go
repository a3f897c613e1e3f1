package dashboard

import (
	"slices"

	"offing/internal/ecosystem"

	"offing/internal/api"
	"offing/internal/server/audit"
	"offing/internal/server/httpapi"
	"offing/registry"
	"offing/registry/policy"
	"offing/registry/query"
)

// maxCardRows limits the rows in a card of the overview.
const maxCardRows = 5

type overviewPage struct {
	Health  []ecosystem.ComponentStatus
	Freezes []*api.Rule
	// Failures are the errors of sections that could not be loaded. The other sections are still shown, because the
	// overview is most needed during an outage.
	Failures []string

	// Total is nil if the audit log could not be read, and Quarantine if the packages could not be listed.
	Total               *audit.Counts
	Downloads, Refusals barChart
	Refused             []api.Event
	// Alerts are the most severe of the AlertCount alerts of the period.
	Alerts     []alertRow
	AlertCount int
	Quarantine *query.QuarantineReport
	Next       []releaseRow
	Requests   int

	// Protocols is set if the period has no activity, in which case the page shows setup instructions.
	Protocols []*registry.Descriptor
}

func (d *Dashboard) loadOverview(request *pageRequest) (any, error) {
	o := &overviewPage{
		Health:   d.getHealth(request),
		Requests: len(d.Approvals.ListRequests(request.Context(), request.Caller, false)),
		Freezes:  slices.DeleteFunc(d.Approvals.ListRules(request.Context(), request.Caller), func(rule *api.Rule) bool { return rule.Action != policy.Freeze }),
	}
	if err := o.readLog(d.AuditLog.ViewFor(request.Caller), request); err != nil {
		o.Failures = append(o.Failures, "The audit log cannot be read: "+httpapi.MapError(err).Summary)
	}
	var err error
	if o.Quarantine, err = d.listQuarantined(request); err != nil {
		o.Failures = append(o.Failures, "The quarantine cannot be listed: "+httpapi.MapError(err).Summary)
	} else {
		o.Next = buildReleaseRows(takeFirst(o.Quarantine.Releases, maxCardRows), request.Now)
	}
	if o.Failures == nil && *o.Total == (audit.Counts{Changes: o.Total.Changes}) && len(o.Next)+o.Requests == 0 {
		o.Protocols = d.Protocols
	}
	return o, nil
}

func (o *overviewPage) readLog(log audit.View, request *pageRequest) error {
	usage, err := log.GetUsage(request.Context(), request.getPeriodStart())
	if err != nil {
		return err
	}
	request.addGaps(usage.Gaps)
	total, steps := usage.GetTotal(), usage.GetSeries(request.GetPeriod().step)
	o.Total = &total
	o.Downloads = newBarChart("Downloads", steps, request.GetPeriod(), func(c audit.Counts) int64 { return c.Downloads })
	o.Refusals = newBarChart("Refusals", steps, request.GetPeriod(), func(c audit.Counts) int64 { return c.Refusals })

	refused, _, err := searchNewestFirst(log, request, api.EventFilter{Kinds: []api.EventKind{api.EventRefusal}, Since: request.getPeriodStart(), Limit: 200})
	if err != nil {
		return err
	}
	// Deduplicate by version, so that a client's retries do not fill the card.
	for _, e := range refused {
		if len(o.Refused) < maxCardRows && !slices.ContainsFunc(o.Refused, func(shown api.Event) bool { return shown.FormatSpec() == e.FormatSpec() }) {
			o.Refused = append(o.Refused, e)
		}
	}
	alerts, _, err := listAlerts(log, request)
	o.AlertCount = len(alerts)
	// Omit request alerts, because requests have their own tile and page.
	o.Alerts = takeFirst(slices.DeleteFunc(alerts, func(a alertRow) bool { return a.Action == "request" }), maxCardRows)
	return err
}

// searchNewestFirst returns the matching events newest first, and whether the limit truncated them.
func searchNewestFirst(log audit.View, request *pageRequest, filter api.EventFilter) ([]api.Event, bool, error) {
	page, err := log.SearchEvents(request.Context(), filter)
	request.addGaps(page.Gaps)
	slices.Reverse(page.Events)
	return page.Events, page.More, err
}
