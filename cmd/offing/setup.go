package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"offing/internal/ecosystem"

	"github.com/alecthomas/kong"
	terminal "golang.org/x/term"

	"offing/internal/agent/hook"
	"offing/internal/api"
	"offing/internal/client/doctor"
	"offing/internal/client/login"
	"offing/internal/client/setup"
	"offing/internal/lib/sanitize"
	"offing/registry/policy"
)

type setupCommand struct {
	clientFlags
	Project    bool        `xor:"scope" help:"Configure the project in the working directory, using files that can be committed."`
	DryRun     bool        `xor:"output" help:"Print a diff and write no files."`
	NoVerify   bool        `help:"Do not query the package managers afterwards, and so do not fail if one still bypasses the mirror."`
	Undo       bool        `xor:"action" help:"Revert the changes that setup made."`
	TokenStdin bool        `xor:"action" help:"Read a token for the package managers from standard input. It must not have the approve or admin right."`
	Print      setupTarget `xor:"scope,output,action" placeholder:"TARGET" help:"Write no files and print the configuration for: shell (the default), dockerfile, ci, brew, or agent (a paragraph for a coding agent's instructions)."`
	Config     string      `type:"path" placeholder:"FILE" help:"Configuration file of the hook, for --print agent (default: the file that it was installed with)."`
}

// setupTarget is the value of --print, which is optional.
type setupTarget string

// Decode implements kong.MapperValue.
func (t *setupTarget) Decode(ctx *kong.DecodeContext) error {
	*t = "shell"
	if ctx.Scan.Peek().IsValue() {
		*t = setupTarget(strings.ToLower(ctx.Scan.Pop().String()))
	}
	return nil
}

// newSetupClient returns a client for --server or, by default, for the mirror that setup saved for
// dir, and the token that setup saved for that mirror.
func newSetupClient(flags clientFlags, home, dir string) (client *api.Client, savedToken string, err error) {
	saved, err := setup.LoadSavedEndpoint(home, dir)
	if err != nil {
		return nil, "", err
	}
	if client, savedToken, err = flags.newClientFromSaved(saved); err != nil {
		return nil, "", err
	}
	return client, savedToken, ecosystem.Endpoint{Server: client.Server}.Validate()
}

func (c *setupCommand) Run(ctx context.Context, term *console) error {
	user, err := ecosystem.GetCurrentUser()
	if err != nil {
		return err
	}
	var projectDir string
	if c.Project {
		if projectDir, err = os.Getwd(); err != nil {
			return err
		}
	}
	if c.Undo {
		plan, err := setup.PlanUndo(user, projectDir)
		if err != nil {
			return err
		}
		return c.applyPlan(term, plan, nil)
	}

	client, savedToken, err := newSetupClient(c.clientFlags, user.Home, projectDir)
	if err != nil {
		return err
	}
	if c.Print != "" {
		client.Token = cmp.Or(client.Token, savedToken)
		text, err := c.formatSnippet(ctx, user, client)
		fmt.Fprint(term.out, text)
		return err
	}
	endpoint := ecosystem.Endpoint{Server: client.Server, Token: savedToken}
	if c.TokenStdin {
		if endpoint.Token, err = readTokenFromStdin(term); err != nil {
			return err
		}
	} else if login.IsOIDCToken(client.Token) {
		endpoint.Token = client.Token
	} else if jobToken, err := login.FetchJobToken(ctx, os.Getenv); err != nil {
		return err
	} else if jobToken != "" {
		endpoint.Token = jobToken
	}
	if login.IsOIDCToken(endpoint.Token) && !c.DryRun {
		exchanged, err := exchangeOIDCToken(ctx, term.err, endpoint)
		if err != nil {
			return err
		}
		endpoint.Token = cmp.Or(exchanged, savedToken)
	}
	return c.configureClients(ctx, term, user, projectDir, endpoint)
}

// configureClients makes the package managers use endpoint, in the project projectDir unless that is empty.
func (c *setupCommand) configureClients(ctx context.Context, term *console, user ecosystem.User, projectDir string, endpoint ecosystem.Endpoint) error {
	// A container image may be built where the mirror is unreachable, so that is only a warning. A new
	// token must always be verified.
	verifyErr := setup.VerifyEndpoint(ctx, endpoint)
	if verifyErr != nil && (c.TokenStdin || !errors.Is(verifyErr, api.ErrNoServer)) {
		return verifyErr
	}
	plan, err := setup.PlanSetup(ecosystems, user, projectDir, endpoint)
	if err != nil {
		return err
	}
	if verifyErr != nil {
		plan.Notes = append(plan.Notes, fmt.Sprintf("Installs will fail until the mirror is reachable: %v.", verifyErr))
	}
	if c.DryRun || c.NoVerify {
		return c.applyPlan(term, plan, nil)
	}
	dir, err := os.Getwd()
	if err != nil {
		return err
	}
	opts := doctor.Options{Ecosystems: ecosystems, User: user, Dir: dir, API: &api.Client{Server: endpoint.Server, Token: endpoint.Token}}
	err = c.applyPlan(term, plan, func() *doctor.Report { return doctor.FindBypasses(ctx, opts, plan.ProjectManagers) })
	return cmp.Or(ctx.Err(), err)
}

func readTokenFromStdin(term *console) (string, error) {
	stdin := int(os.Stdin.Fd())
	if !terminal.IsTerminal(stdin) {
		return setup.ReadToken(os.Stdin)
	}
	fmt.Fprint(term.err, "Token: ")
	input, err := terminal.ReadPassword(stdin)
	if fmt.Fprintln(term.err); err != nil {
		return "", err
	}
	return setup.ReadToken(strings.NewReader(string(input)))
}

func (c *setupCommand) formatSnippet(ctx context.Context, user ecosystem.User, client *api.Client) (string, error) {
	if snippet, ok := setup.FormatSnippet(ecosystems, string(c.Print), client.Server); ok {
		return snippet, nil
	}
	if c.Print != "agent" {
		return "", fmt.Errorf(`--print has no target %q; "offing setup --help" lists the targets`, c.Print)
	}
	identity, err := client.GetIdentity(ctx)
	if err != nil {
		return "", err
	}
	cfg, err := loadInstalledHookConfig(user, c.Config)
	if err != nil {
		return "", err
	}
	paragraph := setup.FormatAgentInstructions(ecosystems, identity.MinAge, identity.Contact, identity.Rights.HasAll(policy.Request), hook.DescribeRules(cfg, identity.Ring))
	return sanitize.ReplaceUnprintable(paragraph) + "\n", nil
}

// setupResult lists the files that setup changed, or would change with --dry-run.
type setupResult struct {
	Files []setupFile `json:"files"`
	Notes []string    `json:"notes"`
	// Clients and Findings are those of the verification, if there was one.
	Clients  []doctor.Client  `json:"clients,omitempty"`
	Findings []doctor.Finding `json:"findings,omitempty"`
}

type setupFile struct {
	Path   string `json:"path"`
	Action string `json:"action"`
	Diff   string `json:"diff,omitempty"`
}

// applyPlan writes the files, calls findBypasses unless it is nil, and prints the result.
func (c *setupCommand) applyPlan(term *console, plan *setup.Plan, findBypasses func() *doctor.Report) error {
	result := setupResult{Notes: plan.Notes}
	for _, edit := range plan.Edits {
		file := setupFile{Path: edit.Path, Action: edit.GetAction()}
		if c.DryRun {
			file.Diff = plan.FormatDiff(edit)
		}
		result.Files = append(result.Files, file)
	}
	if !c.DryRun {
		if err := plan.ApplyEdits(); err != nil {
			return err
		}
	}
	if findBypasses != nil {
		report := findBypasses()
		result.Clients, result.Findings, result.Notes = report.Clients, report.Findings, append(result.Notes, report.Notes...)
	}
	if err := c.printResult(term.out, result, func(t *table) { printSetupResult(t, &result, c.DryRun) }); err != nil || len(result.Findings) == 0 {
		return err
	}
	return errNotAllowed
}

func printSetupResult(t *table, result *setupResult, isDryRun bool) {
	if len(result.Files) == 0 {
		t.writeRow("Nothing to change.")
	}
	for _, file := range result.Files {
		if !isDryRun {
			t.writeRow(file.Action+"d", file.Path)
		}
		for line := range strings.Lines(file.Diff) {
			t.writeRow(strings.TrimSuffix(line, "\n"))
		}
	}
	var verified []string
	for _, client := range result.Clients {
		if client.Mirrored && !slices.ContainsFunc(result.Findings, func(f doctor.Finding) bool { return f.Subject == client.Name }) {
			verified = append(verified, client.Name)
		}
	}
	if len(verified) > 0 {
		t.writeRow("Verified to use the mirror: " + strings.Join(verified, ", ") + ".")
	}
	for _, note := range result.Notes {
		t.writeRow(note)
	}
	if printDoctorFindings(t, result.Findings); len(result.Findings) > 0 {
		t.writeHeading("The files were written, but these findings remain. If they are intended, add --no-verify.")
	}
}
