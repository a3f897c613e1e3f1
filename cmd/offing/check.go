package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"offing/internal/api"
	"offing/internal/client/check"
	"offing/internal/client/fix"
	"offing/internal/config"
	"offing/registry/policy"
)

type lockfileFlags struct {
	MaxSize    config.Size `env:"OFFING_MAX_LOCKFILE" placeholder:"SIZE" help:"Maximum size of a lockfile (default: 64MiB)."`
	PublicHost []string    `env:"OFFING_PUBLIC_HOSTS" placeholder:"HOST" help:"Host of a third-party registry that has only public packages, whose names may therefore be sent to upstream."`
}

type checkCommand struct {
	clientFlags
	lockfileFlags
	Paths   []string `arg:"" optional:"" name:"path" help:"Lockfiles, or directories to search (default: the working directory)."`
	Format  string   `enum:"text,json,sarif" default:"text" help:"Output format: text, json or sarif."`
	Strict  bool     `help:"Also fail on unpinned, git and path entries, and on URLs that bypass the mirror."`
	FixURLs string   `name:"fix-urls" enum:",public,mirror" default:"" placeholder:"public|mirror" help:"Rewrite the lockfiles' URLs to the public registry or the mirror before checking."`

	Fix     bool `help:"Move each refused entry to the nearest allowed version that the manifest permits, with the project's package manager."`
	Request bool `xor:"exception" help:"Open one request for all entries that remain refused. Requires --reason."`

	Adopt  bool            `xor:"exception" help:"Create an expiring exception for the vulnerable versions in use, and the held ones that the mirror has delivered, before checking. Requires the approve right."`
	Reason string          `help:"With --adopt or --request: reason, recorded in the audit log."`
	For    config.Duration `placeholder:"30d" help:"With --adopt: lifetime of the exception."`
	Ring   string          `help:"With --adopt: ring that the exception applies to (default: all rings)."`
}

// checkResult is the output of the command.
type checkResult struct {
	*check.Report
	Fix     *fix.Result  `json:"fix,omitempty"`
	Request *api.Request `json:"request,omitempty"`
}

func (c *checkCommand) Run(ctx context.Context, term *console) error {
	switch {
	case !c.Adopt && (c.For != 0 || c.Ring != ""):
		return errors.New("--for and --ring require --adopt")
	case !c.Adopt && !c.Request && c.Reason != "":
		return errors.New("--reason requires --adopt or --request")
	case c.Request && strings.TrimSpace(c.Reason) == "":
		return errors.New("--request requires --reason, which is shown to the approver")
	case c.JSON && c.Format == "sarif":
		return errors.New("--json and --format sarif are mutually exclusive")
	}
	client, err := c.newClient()
	if err != nil {
		return err
	}
	opts := check.Options{Ecosystems: ecosystems, Paths: c.Paths, Strict: c.Strict, PublicHosts: c.PublicHost, MaxFileSize: int64(c.MaxSize), RewriteTarget: check.URLTarget(c.FixURLs)}
	var result checkResult
	if c.Fix {
		if result.Fix, err = fixLockfiles(ctx, term, client, opts); err != nil {
			return err
		}
	}
	if c.Adopt {
		opts.Adopt = &api.Adoption{Reason: c.Reason, Ring: c.Ring, Lifetime: time.Duration(c.For)}
	}
	report, err := check.CheckLockfiles(ctx, client, opts)
	if err != nil {
		return err
	}

	if result.Report = report; c.Fix {
		report.Errors = append(report.Errors, result.Fix.Errors...)
	}
	if specs := listRequestable(report); c.Request && len(specs) > 0 {
		if result.Request, err = client.CreateRequest(ctx, api.NewRequest{Package: specs[0], OtherPackages: specs[1:], Reason: c.Reason}); err != nil {
			report.Errors = append(report.Errors, "no request was opened: "+err.Error())
		}
	}
	report.OK = report.OK && len(report.Errors) == 0

	var output any = result
	if c.Format == "sarif" {
		output = report.BuildSARIF(getVersion())
	}
	c.JSON = c.JSON || c.Format != "text"
	if err := c.printResult(term.out, output, func(t *table) {
		printFixResult(t, result.Fix)
		printCheckReport(t, report)
		c.printNextSteps(t, result)
	}); err != nil {
		return err
	}
	if err := report.JoinErrors(); err != nil || report.OK {
		return err
	}
	return errNotAllowed
}

func printCheckReport(t *table, r *check.Report) {
	for _, change := range r.Changes {
		t.writeRow(change)
	}
	if len(r.Changes) > 0 {
		t.writeRow()
	}
	printFindings(t, "Findings", r.Findings)
	printFindings(t, "Notes", r.Notes)
	if len(r.Files) > 0 {
		t.writeRow(r.FormatTotals())
	}
}

// listRequestable returns the distinct refused versions of r for which an exception can be requested.
func listRequestable(r *check.Report) (specs []string) {
	for _, f := range r.Findings {
		if slices.Contains(policy.Kinds, f.Verdict) && f.Verdict.Compare(policy.Malware) > 0 && !f.Undisclosed {
			specs = append(specs, f.FormatSubject())
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(specs)))
}

func (c *checkCommand) printNextSteps(t *table, r checkResult) {
	findVerdict := func(verdict policy.Kind) int {
		return slices.IndexFunc(r.Findings, func(f check.Finding) bool { return f.Verdict == verdict })
	}
	if i := findVerdict(policy.Malware); i >= 0 {
		t.writeRow("If that malware was ever installed, treat the machine as compromised. To see who fetched it: offing exposure " + r.Findings[i].FormatSubject())
	}
	if !c.Fix && slices.ContainsFunc(r.Findings, func(f check.Finding) bool { return f.NearestAllowed != "" }) {
		t.writeRow("To move the refused entries to allowed versions: offing check --fix")
	}
	switch requestable := listRequestable(r.Report); {
	case r.Request != nil:
		t.writeRow()
		printRequest(t, r.Request)
		if r.Request.State == api.RequestOpen {
			t.writeRow("A user with the approve right can run: offing approve " + r.Request.ID)
		}
	case c.Request && len(requestable) == 0:
		t.writeRow("No request was opened, because no entry is refused for a reason that a request can cover.")
	case !c.Request && len(requestable) > 0:
		if findVerdict(policy.Vulnerable) >= 0 {
			t.writeRow("To keep the vulnerable versions temporarily, an approver can run: offing check --adopt")
		}
		t.writeRow("To request one exception for the refused entries: offing check --request --reason WHY")
	}
}

func printFindings(t *table, title string, list []check.Finding) {
	if len(list) == 0 {
		return
	}
	t.writeRow(title)
	t.writeRow("  WHERE", "PACKAGE", "VERDICT", "NEAREST ALLOWED", "REASON")
	for _, f := range list {
		t.writeRow(fmt.Sprintf("  %s:%d", f.File, f.Line), f.FormatSubject(), string(f.Verdict), f.NearestAllowed, f.Reason)
	}
	t.writeRow()
}
