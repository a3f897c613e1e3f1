package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"offing/internal/api"
	"offing/registry"
)

type exposureCommand struct {
	clientFlags
	Subjects []string `arg:"" optional:"" sep:"none" name:"package-or-advisory" help:"A package, such as npm:axios@1.14.1, 'pypi:requests@<2.32', 'npm:@scope/*', or an advisory ID or alias."`
	From     string   `placeholder:"FILE" help:"Read packages and advisories from a file, one on each line."`
}

func (c *exposureCommand) buildQuery() (q api.ExposureQuery, err error) {
	subjects := c.Subjects
	if c.From != "" {
		entries, err := readList(c.From)
		if err != nil {
			return q, err
		}
		for _, entry := range entries {
			subjects = append(subjects, entry.text)
		}
	}
	var packages []string
	for _, subject := range subjects {
		if id := strings.Trim(subject, `"',; `); api.IsAdvisoryID(id) {
			q.Advisories = append(q.Advisories, id)
		} else {
			packages = append(packages, subject)
		}
	}
	switch {
	case len(subjects) == 0:
		return q, errors.New("pass a package, such as npm:axios@1.14.1 or 'npm:@scope/*', an advisory ID, or --from FILE")
	case len(packages) == 0:
		return q, nil
	case len(q.Advisories) == 0:
		_, err = readTargets(c.Subjects, c.From) // Called for its errors, which include line numbers.
	}
	targets, parseErr := readTargets(packages, "")
	for _, target := range targets {
		q.Packages = append(q.Packages, registry.Spec{Package: target.Package, Version: target.Range}.String())
	}
	return q, cmp.Or(err, parseErr)
}

func (c *exposureCommand) Run(ctx context.Context, term *console) error {
	query, err := c.buildQuery()
	if err != nil {
		return err
	}
	client, err := c.newClient()
	if err != nil {
		return err
	}
	report, err := client.FindExposure(ctx, query)
	if err != nil {
		return err
	}
	return c.printResult(term.out, report, func(t *table) { printExposure(t, report) })
}

func printExposure(t *table, report api.Exposure) {
	for _, g := range report.Gaps {
		t.writeRow(g.FormatWarning())
	}
	rows := report.Fetches
	if len(rows) == 0 && len(report.Gaps) > 0 {
		t.writeRow("No matching download was found, but there may have been one in those intervals. Installs from a package manager's local cache are not logged.")
	} else if len(rows) == 0 {
		t.writeRow("The audit log has no matching download. Installs from a package manager's local cache are not logged.")
	}
	for i, row := range rows {
		if i == 0 || row.GetSpec() != rows[i-1].GetSpec() {
			if i > 0 {
				t.writeRow()
			}
			title := row.GetSpec().String()
			if row.Malware {
				title += ", malware"
			}
			if len(row.Advisories) > 0 {
				title += " (" + strings.Join(row.Advisories, ", ") + ")"
			}
			t.writeRow(title)
			t.writeRow("  IDENTITY", "RING", "DOWNLOADS", "FIRST", "LAST", "DIGESTS")
		}
		t.writeRow("  "+row.FormatCaller(), row.Ring, fmt.Sprint(row.Downloads), formatLogTime(row.First), formatLogTime(row.Last), strings.Join(row.Digests, " "))
	}
}
