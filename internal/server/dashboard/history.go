package dashboard

import (
	"errors"
	"slices"
	"strings"

	"offing/internal/api"
	"offing/internal/server/audit"
	"offing/registry"
)

const (
	// maxPageEvents limits the audit events that one page reads.
	maxPageEvents = 10_000
	// maxGroupedEvents limits the audit events of a page that groups or sorts them.
	maxGroupedEvents = 50_000
	// maxGroupedDownloads limits the downloads in one row of a timeline.
	maxGroupedDownloads = 200
)

type exposurePage struct {
	pagedRows[api.ExposureRow]
	Identities int
	Alerts     []alertRow
	// IsQueried is true if the text is a valid query. Search has the packages that resemble it if there are no rows.
	IsQueried bool
	Search    *searchResult
}

func (d *Dashboard) loadExposure(r *pageRequest) (any, error) {
	text := normalizeQuery(r.GetParam("q"))
	if text == "" {
		alerts, _, err := listAlerts(d.AuditLog.ViewFor(r.Caller), r)
		return exposurePage{Alerts: takeFirst(slices.DeleteFunc(alerts, func(a alertRow) bool { return a.Action != "exposure" }), pageSize)}, err
	}
	query := api.ExposureQuery{Packages: []string{text}}
	if api.IsAdvisoryID(text) {
		query = api.ExposureQuery{Advisories: []string{text}}
	}
	found, err := d.Finder.FindExposure(r.Context(), r.Caller, query)
	r.addGaps(found.Gaps)
	// An empty result must not hide that the name or the version is mistyped.
	isPackage := err == nil && query.Packages != nil && !strings.ContainsAny(text, "*<>^~")
	if len(found.Fetches) == 0 && (isPackage || errors.Is(err, registry.ErrInvalidInput) || errors.Is(err, registry.ErrNotFound)) {
		if search, searchErr := d.searchPackages(r, text); searchErr == nil && (isPackage || len(search.Matches) > 0) {
			return exposurePage{IsQueried: isPackage, Search: search}, nil
		}
	}
	callers := map[string]bool{}
	for _, row := range found.Fetches {
		callers[row.FormatCaller()] = true
	}
	return exposurePage{pagedRows: paginateRows(r, found.Fetches), Identities: len(callers), IsQueried: true}, err
}

func (d *Dashboard) loadActivity(r *pageRequest) (any, error) {
	return d.loadGroupedActivity(r, (*audit.Usage).ListIdentities)
}

func (d *Dashboard) loadSessions(r *pageRequest) (any, error) {
	return d.loadGroupedActivity(r, (*audit.Usage).ListSessions)
}

func (d *Dashboard) loadGroupedActivity(r *pageRequest, group func(*audit.Usage) []audit.Activity) (any, error) {
	usage, err := d.AuditLog.ViewFor(r.Caller).GetUsage(r.Context(), r.getPeriodStart())
	if err != nil {
		return nil, err
	}
	r.addGaps(usage.Gaps)
	return paginateRows(r, slices.DeleteFunc(group(usage), func(a audit.Activity) bool { return !r.matchesSearch(a.Identity, a.Ring, a.Session) })), nil
}

// timelineRow is one event, or a group of consecutive downloads that have no waiver.
type timelineRow struct {
	api.Event
	// Group holds the events if the row has more than one.
	Group []api.Event
}

// GetOutcome returns the value that selects the row's badge and CSS class.
func (m timelineRow) GetOutcome() string {
	if len(m.Waived) > 0 {
		return "waived"
	}
	return m.Verdict
}

type timeline struct {
	pagedRows[timelineRow]
	Downloads, Refusals, Calls, Egress, Denied int
	// Identities are the identities of the events. Any caller can send any session ID, so each row shows its identity
	// if there are several.
	Identities []string
	// IsTruncated is true if older events are omitted.
	IsTruncated bool
	// HasTranscript is true if the events are those of a run whose transcript the viewer may read.
	HasTranscript bool
}

func newTimeline(r *pageRequest, events []api.Event, isTruncated bool) timeline {
	t := timeline{IsTruncated: isTruncated}
	isPlainDownload := func(e *api.Event) bool { return e.Kind == api.EventDownload && len(e.Waived) == 0 }
	var rows []timelineRow
	start := 0
	for i, e := range events {
		t.countEvent(&e)
		if from := &events[start]; i > start && i-start < maxGroupedDownloads && isPlainDownload(from) && isPlainDownload(&e) && from.Identity == e.Identity && from.Session == e.Session {
			rows[len(rows)-1].Group = events[start : i+1]
			continue
		}
		rows, start = append(rows, timelineRow{Event: e}), i
	}
	slices.Sort(t.Identities)
	t.Identities, t.pagedRows = takeFirst(slices.Compact(t.Identities), maxCardRows), paginateRows(r, rows)
	return t
}

func (t *timeline) countEvent(e *api.Event) {
	t.Identities = append(t.Identities, e.Identity)
	switch e.Kind {
	case api.EventDownload:
		t.Downloads++
	case api.EventRefusal:
		t.Refusals++
	case api.EventCall:
		t.Calls++
	case api.EventEgress:
		t.Egress++
	}
	if e.Verdict == "deny" {
		t.Denied++
	}
}

func (d *Dashboard) loadSession(r *pageRequest) (any, error) {
	if r.GetParam("name") == "" {
		return nil, registry.NewInvalidInputError("the parameter name is missing; select a session on the Sessions page")
	}
	page, err := d.AuditLog.ViewFor(r.Caller).GetTimeline(r.Context(), api.EventFilter{Session: r.query.Get("name"), Limit: maxPageEvents})
	r.addGaps(page.Gaps)
	result := newTimeline(r, page.Events, page.More)
	result.HasTranscript = d.Runs.HasTranscript(r.Context(), r.Caller, r.GetParam("name"))
	return result, err
}

func (d *Dashboard) loadIdentity(r *pageRequest) (any, error) {
	if r.GetParam("name") == "" {
		return nil, registry.NewInvalidInputError("the parameter name is missing; select an identity on the Activity page")
	}
	events, isTruncated, err := searchNewestFirst(d.AuditLog.ViewFor(r.Caller), r, api.EventFilter{Identity: r.query.Get("name"), Since: r.getPeriodStart(), Limit: maxPageEvents})
	return newTimeline(r, events, isTruncated), err
}
