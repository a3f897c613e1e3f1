package main

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"offing/internal/api"
	"offing/internal/config"
	"offing/internal/lib/sanitize"
)

type logCommand struct {
	clientFlags
	Identity string          `placeholder:"NAME" help:"Filter by identity, including its child tokens."`
	Ring     string          `placeholder:"RING" help:"Filter by ring."`
	Session  string          `placeholder:"ID" help:"Filter by session: an agent run or a CI job."`
	Package  string          `placeholder:"PKG" help:"Filter by package, such as npm:axios, npm:axios@1.14.1 or 'npm:@scope/*'."`
	Kind     []api.EventKind `placeholder:"KIND" help:"Filter by event kind: download, refusal, hidden, rule, request, token, alert, policy, gap, call, review, restore, egress, run, doctor."`
	Verdict  string          `placeholder:"VERDICT" help:"Filter by verdict, such as held, malware or deny."`
	Waived   bool            `help:"Show only downloads that were allowed by report mode, an exception, a grace period or the fast track."`
	Since    logTimeFlag     `placeholder:"TIME" help:"Start of the time range: a time, a date or a duration before now, such as 2026-03-31 or 2h."`
	Until    logTimeFlag     `placeholder:"TIME" help:"End of the time range, in the same format as --since."`
	Limit    config.Count    `short:"n" default:"1000" placeholder:"N" help:"Show the newest N events (default: 1000)."`
	Follow   bool            `short:"f" help:"Keep running and print new events."`
}

// logTimeFlag is a flag value that accepts a time, a UTC date, or a duration before now.
type logTimeFlag struct{ at time.Time }

func (m *logTimeFlag) UnmarshalText(text []byte) error {
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", time.DateTime, time.DateOnly} {
		if at, err := time.Parse(layout, strings.TrimSpace(string(text))); err == nil {
			m.at = at
			return nil
		}
	}
	elapsed, err := config.ParseDuration(string(text))
	if err != nil {
		return fmt.Errorf("%w; or write a time such as 2026-03-31 or 2026-03-31T14:00:00Z", err)
	}
	m.at = time.Now().Add(-elapsed)
	return nil
}

func (c *logCommand) Run(ctx context.Context, term *console) error {
	if c.Follow && !c.Until.at.IsZero() {
		return errors.New("--follow and --until cannot be used together")
	}
	client, err := c.newClient()
	if err != nil {
		return err
	}
	filter := api.EventFilter{
		Identity: c.Identity, Ring: c.Ring, Session: c.Session, Package: c.Package, Kinds: c.Kind,
		Verdict: c.Verdict, Waived: c.Waived, Since: c.Since.at, Until: c.Until.at, Limit: int(c.Limit),
	}
	page, err := client.GetEventPage(ctx, filter)
	if err != nil {
		return err
	}
	if err := c.printEvents(term, page.Events); err != nil {
		return err
	}
	printGaps(term.err, page.Gaps)
	switch {
	case c.Follow:
		filter.Limit = 0
		return c.followEvents(ctx, term, client, filter, page)
	case page.More && len(page.Events) < filter.Limit:
		fmt.Fprintf(term.err, "Showing the newest %d events, because the result reached the mirror's size limit. For older ones, set --until.\n", len(page.Events))
	case page.More:
		fmt.Fprintf(term.err, "Showing the newest %d events. For more, increase --limit or set --until.\n", len(page.Events))
	case len(page.Events) == 0 && !c.JSON:
		fmt.Fprintln(term.err, "No event that is visible to you matches the filter.")
	}
	return nil
}

// followEvents prints the events after the page first until ctx is cancelled. It retries while the mirror is unavailable, and
// keeps the cursor so that no event is skipped.
func (c *logCommand) followEvents(ctx context.Context, term *console, client *api.Client, filter api.EventFilter, first api.EventPage) error {
	const interval = 500 * time.Millisecond
	cursor, knownGaps := first.Next, first.Gaps
	for unavailable := false; ; {
		page, err := client.FollowEvents(ctx, filter, cursor)
		apiErr, isAPIError := errors.AsType[*api.Error](err)
		switch {
		case ctx.Err() != nil:
			return nil
		case err == nil:
			printGaps(term.err, slices.DeleteFunc(slices.Clone(page.Gaps), func(g api.Gap) bool { return slices.Contains(knownGaps, g) }))
			cursor, unavailable, knownGaps = page.Next, false, page.Gaps
			if err := c.printEvents(term, page.Events); err != nil {
				return err
			}
		case errors.Is(err, api.ErrNoToken) || isAPIError && apiErr.Status < http.StatusInternalServerError && apiErr.Status != http.StatusTooManyRequests:
			return err
		case !unavailable:
			unavailable = true
			fmt.Fprintf(term.err, "offing: %s; retrying\n", sanitize.ReplaceUnprintable(err.Error()))
		}
		if !page.More {
			select {
			case <-ctx.Done():
			case <-time.After(interval):
			}
		}
	}
}

func (c *logCommand) printEvents(term *console, events []api.Event) error {
	if !c.JSON {
		return c.printResult(term.out, nil, func(t *table) {
			for _, e := range events {
				callerLabel := cmp.Or(e.Identity, "-")
				if e.Inferred {
					callerLabel += " [probably " + e.Session + "]"
				} else if e.Session != "" {
					callerLabel += " [" + e.Session + "]"
				}
				t.writeRow(formatLogTime(e.Time), string(e.Kind), callerLabel, formatEventDetail(&e))
			}
		})
	}
	encoder := jsontext.NewEncoder(term.out, jsontext.AllowInvalidUTF8(true))
	for _, e := range events {
		if err := json.MarshalEncode(encoder, &e); err != nil {
			return err
		}
	}
	return nil
}

func printGaps(w io.Writer, gaps []api.Gap) {
	for _, g := range gaps {
		fmt.Fprintln(w, sanitize.ReplaceUnprintable(g.FormatWarning()))
	}
}

func formatLogTime(t time.Time) string { return t.UTC().Format(time.RFC3339) }

// formatEventDetail returns a one-line description of e.
func formatEventDetail(e *api.Event) string {
	switch {
	case e.Kind == api.EventHidden:
		var versions []string
		for _, v := range e.Hidden {
			versions = append(versions, fmt.Sprintf("%s (%s)", v.Version, v.Verdict))
		}
		if e.More > 0 {
			versions = append(versions, fmt.Sprintf("and %d more", e.More))
		}
		return e.Package + ": " + strings.Join(versions, ", ")
	case e.Kind == api.EventAlert || e.Kind == api.EventGap:
		return e.Reason
	case e.Kind == api.EventDownload && e.Reason == "":
		return e.FormatSpec()
	case e.Kind == api.EventDownload || e.Kind == api.EventRefusal:
		return e.FormatSpec() + " is " + e.Reason
	}
	words := []string{e.Verdict, e.Action, e.ID, cmp.Or(e.Subject, e.FormatSpec())}
	if e.Kind == api.EventDoctor {
		words = append(words, e.FormatSpec())
	}
	if e.Reason != "" {
		words = append(words, "("+e.Reason+")")
	}
	return strings.Join(slices.DeleteFunc(words, func(word string) bool { return word == "" }), " ")
}
