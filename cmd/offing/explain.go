package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"offing/registry"
	"offing/registry/policy"
)

type explainCommand struct {
	clientFlags
	Package string `arg:"" help:"Package, such as npm:axios@1.14.1, pypi:requests, crates:serde@1.0.0 or a purl. The default version is the newest."`
}

func (c *explainCommand) Run(ctx context.Context, term *console) error {
	spec, err := registry.ParseSpec(ecosystems.ListDescriptors(), c.Package)
	if err != nil {
		return err
	}
	client, err := c.newClient()
	if err != nil {
		return err
	}
	explanation, err := client.ExplainPackage(ctx, spec)
	if err != nil {
		return err
	}
	if err := c.printResult(term.out, explanation, func(t *table) { printExplanation(t, explanation) }); err != nil {
		return err
	}
	if explanation.Verdict != policy.Allowed {
		return errNotAllowed
	}
	return nil
}

func printExplanation(t *table, e *registry.Explanation) {
	t.writeRow(fmt.Sprintf("%s@%s is %s", e.Package, e.Version, e.Reason))
	t.writeField("Verdict", string(e.Verdict))
	t.writeField("Published", cmp.Or(formatTime(e.Published), "unknown"))
	t.writeField("Served from", formatTime(e.Until))
	if e.Override != "" {
		t.writeField("Minimum age", e.MinAge+", set by "+e.Override+" (see: offing rules)")
	}
	t.writeField("Newest allowed", cmp.Or(e.NewestAllowed, "none"))
	if e.Verdict != policy.Allowed {
		t.writeField("Next step", e.NextStep)
		t.writeField("Ask", e.Contact)
	}

	t.writeField("Not inspected", e.InspectionFailure)
	if len(e.Signals) > 0 {
		t.writeHeading(fmt.Sprintf("Signals (to see the changes: offing diff %s@%s)", e.Package, e.Version))
		for _, signal := range e.Signals {
			t.writeRow("  " + formatSignal(signal))
		}
	}
	if len(e.Details) > 0 {
		t.writeHeading("Advisories")
		for _, advisory := range e.Details {
			t.writeRow("  "+advisory.ID, formatAdvisoryKind(advisory), formatAdvisoryFix(advisory), advisory.Summary)
		}
	}
	// List the files only if a file's verdict differs from the version's.
	if slices.ContainsFunc(e.Files, func(f registry.FileVerdict) bool { return f.Verdict != e.Verdict }) {
		t.writeHeading("Files")
		for _, file := range e.Files {
			t.writeRow("  "+file.Name, file.Reason)
		}
	}
	if len(e.Hidden) > 0 {
		const maxHiddenVersions = 10
		t.writeHeading("Hidden versions")
		for _, hidden := range e.Hidden[:min(len(e.Hidden), maxHiddenVersions)] {
			t.writeRow("  "+hidden.Version, hidden.Reason)
		}
		if omittedCount := len(e.Hidden) - maxHiddenVersions; omittedCount > 0 {
			t.writeRow(fmt.Sprintf("  and %d more; --json lists them all", omittedCount))
		}
	}
}

func formatSignal(s policy.Signal) string {
	if s.IsStrong() {
		return "strong " + s.String()
	}
	return "weak " + s.String()
}

func formatAdvisoryKind(a policy.Advisory) string {
	if a.Malware {
		return "malware"
	}
	return cmp.Or(a.Notice, a.Severity.String())
}

func formatAdvisoryFix(a policy.Advisory) string {
	if a.Fixed == "" {
		return "no fix"
	}
	return "fixed in " + a.Fixed
}

// formatTime formats t, or returns "" if t is zero.
func formatTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return policy.FormatTime(t)
}
