package api

import (
	"context"
	"net/url"
	"slices"
	"time"
)

const (
	// DefaultEventLimit and MaxEventLimit are the default and the maximum of EventFilter.Limit.
	DefaultEventLimit = 1000
	MaxEventLimit     = 100_000
	// MaxReportedEvents limits the events in one request to EventsPath.
	MaxReportedEvents = 500
	// DefaultWhyWindow is the period that WhyPath covers if the request has no "since" parameter.
	DefaultWhyWindow = 15 * time.Minute
)

// EventFilter selects audit events. A zero field matches every event.
type EventFilter struct {
	Session string `json:"session,omitempty"`
	// Identity also matches the child tokens of that identity.
	Identity string `json:"identity,omitempty"`
	Ring     string `json:"ring,omitempty"`
	// Package is a package name or pattern, with an optional version or range.
	Package string      `json:"package,omitempty"`
	Kinds   []EventKind `json:"kinds,omitempty"`
	Verdict string      `json:"verdict,omitempty"`
	// Waived selects the downloads that only report mode, an exception, a grace period or the fast track allowed.
	Waived bool      `json:"waived,omitzero"`
	Since  time.Time `json:"since,omitzero"`
	Until  time.Time `json:"until,omitzero"`
	// Limit is the maximum number of results. The newest events are kept.
	Limit int `json:"limit,omitzero"`
}

// EventCursor is a position in the audit log. It maps each writer to the sequence number of its next event.
type EventCursor map[string]int64

// EventPage is the result of an audit log query.
type EventPage struct {
	// Events are sorted oldest first, except in the result of ListRecentDenials.
	Events []Event `json:"events"`
	// Next is the cursor to pass to FollowEvents.
	Next EventCursor `json:"next,omitempty"`
	// More is true if EventFilter.Limit or the limit on the size of a result truncated Events.
	More bool `json:"more,omitzero"`
	// Gaps are the intervals for which Events may be incomplete.
	Gaps []Gap `json:"gaps,omitempty"`
}

// EventList is the request body of EventsPath.
type EventList struct {
	Events []Event `json:"events"`
}

// FollowInput is the request body of FollowPath.
type FollowInput struct {
	EventFilter
	After EventCursor `json:"after"`
}

// RecordEvents appends client-reported events to the audit log. The mirror overwrites the identity, ring and source
// of each event with the caller's.
func (c *Client) RecordEvents(ctx context.Context, events []Event) error {
	for batch := range slices.Chunk(events, MaxReportedEvents) {
		if _, err := postJSON[struct{}](ctx, c, EventsPath, EventList{batch}); err != nil {
			return err
		}
	}
	return nil
}

// ListEvents returns the newest events that match filter and are visible to the caller, sorted oldest first.
func (c *Client) ListEvents(ctx context.Context, filter EventFilter) ([]Event, error) {
	page, err := c.GetEventPage(ctx, filter)
	return page.Events, err
}

// GetEventPage returns the result of ListEvents and a cursor for FollowEvents.
func (c *Client) GetEventPage(ctx context.Context, filter EventFilter) (EventPage, error) {
	return postJSON[EventPage](ctx, c, LogPath, filter)
}

// FollowEvents returns the events that match filter and follow the cursor after. It does not wait for new events.
func (c *Client) FollowEvents(ctx context.Context, filter EventFilter, after EventCursor) (EventPage, error) {
	return postJSON[EventPage](ctx, c, FollowPath, FollowInput{filter, after})
}

// ListRecentDenials returns the caller's refusal events within window, followed by its hidden-version events. Each
// group is sorted newest first. A zero window selects DefaultWhyWindow.
func (c *Client) ListRecentDenials(ctx context.Context, window time.Duration) (EventPage, error) {
	path := WhyPath
	if window != 0 {
		path += "?" + url.Values{"since": {window.String()}}.Encode()
	}
	return getJSON[EventPage](ctx, c, path)
}
