package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"offing/internal/api"
	"offing/internal/config"
	"offing/registry"
	"offing/registry/policy"
)

type whyCommand struct {
	clientFlags
	Since config.Interval `default:"15m" placeholder:"AGE" help:"Time window to search (default: 15m)."`
	All   bool            `help:"List every package with a hidden version."`
}

func (c *whyCommand) Run(ctx context.Context, term *console) error {
	client, err := c.newClient()
	if err != nil {
		return err
	}
	page, err := client.ListRecentDenials(ctx, time.Duration(c.Since))
	if err != nil {
		return err
	}
	printGaps(term.err, page.Gaps)
	if page.More {
		fmt.Fprintln(term.err, "Older events in this window are omitted, because there are too many. To list them: offing log --kind refusal,hidden --until TIME")
	}
	events := page.Events
	return c.printResult(term.out, events, func(t *table) {
		if len(events) == 0 {
			t.writeRow(fmt.Sprintf("No version was denied to you or hidden from you in the last %s.", config.Duration(c.Since)))
			t.writeRow(`To search a longer window, use --since. To check that your package managers use this mirror and your token: offing doctor`)
			return
		}
		firstHidden := len(events)
		if i := slices.IndexFunc(events, func(e api.Event) bool { return e.Kind == api.EventHidden }); i >= 0 {
			firstHidden = i
		}
		steps := &stepFinder{ctx: ctx, client: client}
		printRefusals(t, events[:firstHidden], steps)
		c.printHiddenVersions(t, events[firstHidden:], firstHidden > 0, steps)
	})
}

// stepFinder asks the mirror for the current next step, which an audit event does not record.
type stepFinder struct {
	ctx        context.Context
	client     *api.Client
	queryCount int
}

// findStep returns the next step for version of pkg. If the mirror does not answer, or after maxQueries calls, the step
// is the command that prints it.
func (s *stepFinder) findStep(pkg, version string) string {
	const maxQueries = 10
	ecosystem, name, _ := strings.Cut(pkg, ":")
	spec := registry.Spec{Ecosystem: ecosystem, Name: name, Version: version}
	if s.queryCount++; s.queryCount <= maxQueries {
		if explanation, err := s.client.ExplainPackage(s.ctx, spec); err == nil {
			return cmp.Or(explanation.NextStep, "A lockfile can install "+explanation.Version+" now.")
		}
	}
	return "More: offing explain " + spec.String()
}

func printRefusals(t *table, events []api.Event, steps *stepFinder) {
	if len(events) == 0 {
		return
	}
	t.writeRow("Refused")
	for _, e := range events {
		t.writeRow(fmt.Sprintf("  %s is %s", e.FormatSpec(), e.Reason))
		details := "    Requested at " + formatLogTime(e.Time) + "."
		if e.NewestAllowed != "" {
			details += " Newest allowed version: " + e.NewestAllowed + "."
		}
		t.writeRow(details)
		t.writeRow("    " + steps.findStep(e.Package, e.Version))
	}
	t.writeRow()
}

// printHiddenVersions first lists the packages with no allowed version, which fail an install, and then those whose
// newest hidden version is held, which an install has most likely skipped. Without --all, it omits the packages that
// are less likely to have caused a failure than a refusal or than a package with no allowed version.
func (c *whyCommand) printHiddenVersions(t *table, events []api.Event, hasRefusals bool, steps *stepFinder) {
	const maxPackages, maxVersionsPerPackage = 10, 3
	if len(events) == 0 {
		return
	}
	slices.SortStableFunc(events, func(a, b api.Event) int {
		return cmp.Or(min(len(a.NewestAllowed), 1)-min(len(b.NewestAllowed), 1), policy.Kind(b.Verdict).Compare(policy.Kind(a.Verdict)))
	})
	shownEvents := events
	if !c.All {
		count := min(len(events), maxPackages)
		if i := slices.IndexFunc(events[:count], func(e api.Event) bool { return e.NewestAllowed != "" }); i > 0 {
			count = i
		}
		if shownEvents = events[:count]; hasRefusals {
			shownEvents = nil
		}
	}
	if len(shownEvents) > 0 {
		t.writeRow("Hidden from the index, so your package manager could not select them")
	}
	for _, e := range shownEvents {
		shown := e.Hidden[:min(len(e.Hidden), maxVersionsPerPackage)]
		for i, v := range shown {
			if t.writeRow(fmt.Sprintf("  %s@%s is %s", e.Package, v.Version, v.Reason)); i == 0 {
				t.writeRow("    " + registry.FormatHint(e.NewestAllowed, steps.findStep(e.Package, v.Version), ""))
			}
		}
		if omittedCount := len(e.Hidden) + e.More - len(shown); omittedCount > 0 {
			t.writeRow(fmt.Sprintf("    and %d more: offing explain %s", omittedCount, e.Package))
		}
	}
	if omittedCount := len(events) - len(shownEvents); omittedCount > 0 {
		t.writeRow(fmt.Sprintf("Packages with hidden versions that are not listed: %d. To list them: offing why --all", omittedCount))
	}
}
