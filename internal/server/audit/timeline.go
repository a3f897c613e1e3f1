package audit

import (
	"context"
	"slices"
	"time"

	"offing/internal/api"
)

// callAttributionWindow is how long after a tool call an install is attributed to that call.
const callAttributionWindow = 10 * time.Minute

// GetTimeline is like SearchEvents, but if f names a session it also returns the installs that the session's tool calls
// probably caused. Package managers send no session ID, so such an event is attributed to the latest call from the same
// identity and address, and marked as inferred. Attribution happens at query time, because a call's event may arrive
// later or at another replica.
func (v View) GetTimeline(ctx context.Context, f api.EventFilter) (api.EventPage, error) {
	page, err := v.SearchEvents(ctx, f)
	// A caller inside a session is sandboxed, and must not see what others install from its address.
	if err != nil || f.Session == "" || v.viewer != nil && v.viewer.Session != "" {
		return page, err
	}
	sessionEvents, err := v.SearchEvents(ctx, api.EventFilter{Session: f.Session, Kinds: []api.EventKind{api.EventCall, api.EventRun}, Limit: api.MaxEventLimit})
	if err != nil || len(sessionEvents.Events) == 0 || slices.ContainsFunc(sessionEvents.Events, func(e api.Event) bool { return e.Kind == api.EventRun }) {
		return page, err // Inside `offing run`, every event already has a session.
	}
	matcher, err := v.newEventMatcher(f)
	if err != nil {
		return page, err
	}
	first, last := sessionEvents.Events[0], sessionEvents.Events[len(sessionEvents.Events)-1]
	candidates, err := v.SearchEvents(ctx, api.EventFilter{
		Identity: last.Identity, Kinds: []api.EventKind{api.EventCall, api.EventDownload, api.EventRefusal, api.EventHidden},
		Since: first.Time, Until: last.Time.Add(callAttributionWindow), Limit: api.MaxEventLimit,
	})
	page.More = page.More || sessionEvents.More || candidates.More
	page.Gaps = selectGaps(slices.Concat(page.Gaps, candidates.Gaps), matcher.span)
	latest := map[[2]string]*api.Event{}
	for i, e := range candidates.Events {
		caller := [2]string{e.Identity, e.Source}
		switch call := latest[caller]; {
		case e.Kind == api.EventCall && e.Verdict != "deny":
			latest[caller] = &candidates.Events[i]
		case e.Kind != api.EventCall && e.Session == "" && call != nil && e.Time.Sub(call.Time) <= callAttributionWindow:
			if e.Session, e.Inferred = call.Session, true; matcher.matchesEvent(&e) {
				page.Events = append(page.Events, e)
			}
		}
	}
	slices.SortStableFunc(page.Events, func(a, b api.Event) int { return a.Time.Compare(b.Time) })
	if excess := len(page.Events) - matcher.Limit; excess > 0 {
		page.Events, page.More = page.Events[excess:], true
	}
	return page, err
}
