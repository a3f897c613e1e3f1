package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	xterm "golang.org/x/term"

	"offing/internal/api"
	"offing/internal/config"
	"offing/registry"
)

// exceptionFlags are shared by the commands that create an exception.
type exceptionFlags struct {
	For      config.Duration `placeholder:"30d" help:"Lifetime of the exception."`
	Advisory []string        `placeholder:"ID" help:"ID of an advisory to waive: for one version, a malware report that is a false positive; for a package with no version, a vulnerability."`
	Yes      bool            `short:"y" help:"Do not ask for confirmation."`
}

// confirmException prints a preview of the exception. If standard input is a terminal and --yes is not set, it then
// prompts, and returns an error unless the user confirms.
func (f *exceptionFlags) confirmException(ctx context.Context, term *console, flags *clientFlags, question string, printPreview func(*table)) error {
	out := term.out
	if flags.JSON {
		out = term.err
	}
	if err := (&clientFlags{}).printResult(out, nil, func(t *table) { printPreview(t); t.writeRow() }); err != nil || f.Yes || !xterm.IsTerminal(int(os.Stdin.Fd())) {
		return err
	}
	fmt.Fprint(term.err, question+" [y/N] ")
	inputLines := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(os.Stdin).ReadString('\n')
		inputLines <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case input := <-inputLines:
		if input == "y" || input == "yes" {
			return nil
		}
	case <-ctx.Done():
	}
	return errors.New("not confirmed; nothing was changed")
}

type allowCommand struct {
	clientFlags
	Package string `arg:"" help:"Package version, such as npm:axios@1.14.1. With --advisory, omit the version to waive a vulnerability for every version."`
	Reason  string `required:"" help:"Reason, recorded in the audit log with your identity."`
	Ring    string `help:"Ring to which the exception applies (default: all rings)."`
	exceptionFlags
}

func (c *allowCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) (*api.Rule, error) {
		input := api.NewException{Package: c.Package, Reason: c.Reason, Ring: c.Ring, Lifetime: time.Duration(c.For), Advisories: c.Advisory}
		if spec, err := registry.ParseSpec(ecosystems.ListDescriptors(), c.Package); err == nil && spec.Version == "" && len(c.Advisory) > 0 {
			return client.CreateException(ctx, input) // The command line names all that a waiver grants, so it has no preview.
		}
		preview, err := client.PreviewException(ctx, c.Package, c.Ring)
		if err == nil && preview.IsNeeded() {
			err = c.confirmException(ctx, term, &c.clientFlags, "Allow?", func(t *table) {
				t.writeRow("Exception for " + preview.Versions[0].GetSpec().String())
				printExceptionPlan(t, &preview.ExceptionPlan)
			})
		}
		if err != nil {
			return nil, err
		}
		input.PreviewHash = preview.Hash
		return client.CreateException(ctx, input)
	}, func(t *table, rule *api.Rule) {
		if rule == nil {
			t.writeRow(c.Package + " is allowed without an exception.")
		} else {
			printRule(t, rule)
		}
	})
}

// printExceptionPlan prints each version in p with the facts that an approver needs for the decision.
func printExceptionPlan(t *table, p *registry.ExceptionPlan) {
	for _, v := range p.Versions {
		title := v.GetSpec().String()
		if v.NeededBy != "" {
			title += ", needed by " + v.NeededBy
		}
		if v.IsNewDependency {
			title += " (NEW dependency)"
		}
		t.writeHeading(title)
		t.writeField("Status", v.Reason)
		t.writeField("Age", formatPublishAge(v.Published))
		if len(v.Advisories) == 0 {
			t.writeField("Advisories", "none")
		}
		for _, advisory := range v.Advisories {
			t.writeField("Advisory", fmt.Sprintf("%s (%s, %s) %s", advisory.ID, formatAdvisoryKind(advisory), formatAdvisoryFix(advisory), advisory.Summary))
		}
		for _, signal := range v.Signals {
			t.writeField("Signal", formatSignal(signal))
		}
		t.writeField("Install script", formatInstallScript(v))
		t.writeField("New dependencies", strings.Join(v.NewDependencies, ", "))
	}
	if len(p.Blockers) > 0 {
		t.writeHeading("The install may still fail:")
	}
	for _, blocker := range p.Blockers {
		t.writeRow("  " + blocker)
	}
}

func formatPublishAge(published time.Time) string {
	if published.IsZero() {
		return "unknown"
	}
	return "published " + humanize.Time(published)
}

func formatInstallScript(v *registry.PlannedVersion) string {
	switch e := ecosystems.FindEcosystem(v.Ecosystem); {
	case e != nil && e.InstallScriptCaveat != "":
		return "unknown: " + e.InstallScriptCaveat
	case v.AddsInstallScript && v.PreviousVersion != "":
		return "ADDS an install script; " + v.PreviousVersion + " has none"
	case v.AddsInstallScript:
		return "HAS an install script, and there is no allowed version to compare with"
	case v.InstallScript:
		return "yes, as " + v.PreviousVersion + " has"
	default:
		return "none"
	}
}
