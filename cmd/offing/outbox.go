package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/adrg/xdg"
	"github.com/dustin/go-humanize"
	terminal "golang.org/x/term"

	"offing/internal/agent/outbox"
	"offing/internal/agent/review"
	"offing/internal/client/auditqueue"
	"offing/internal/config"
	"offing/internal/lib/sanitize"
)

type outboxCommand struct {
	Put    outboxPutCommand    `cmd:"" help:"Write a branch's new commits to the outbox, to be pushed from the host."`
	Status outboxStatusCommand `cmd:"" help:"Show what the host did with each branch's latest bundle. Use it in the sandbox."`
	Fetch  outboxFetchCommand  `cmd:"" help:"Update the origin/* branches from the configured remote. Use it in the sandbox."`
	List   outboxListCommand   `cmd:"" help:"Verify and list the bundles in the outbox."`
	Push   outboxPushCommand   `cmd:"" help:"Verify and push the bundles in the outbox with your credentials."`
}

type outboxPutCommand struct {
	Branch string `arg:"" optional:"" help:"Branch to bundle (default: the current branch)."`
	Full   bool   `help:"Also include the commits of remote-tracking branches."`
	JSON   bool   `name:"json" help:"Print JSON."`
}

func (c *outboxPutCommand) Run(ctx context.Context, term *console) error {
	result, err := outbox.PutBundle(ctx, outbox.PutOptions{Branch: c.Branch, Full: c.Full, Session: os.Getenv("OFFING_SESSION"), Env: os.Environ()})
	if err != nil {
		return err
	}
	if !outbox.DefaultBranches.MatchesBranch(result.Branch) {
		fmt.Fprintf(term.err, "By default, only branches that match %s are pushed. Create one with `git switch -c agent/NAME`.\n", outbox.DefaultBranches)
	}
	return (&clientFlags{JSON: c.JSON}).printResult(term.out, result, func(t *table) {
		t.writeRow(fmt.Sprintf("%s at %.12s is in the outbox (%s). `offing outbox push` on the host pushes it.",
			result.Branch, result.Head, humanize.IBytes(uint64(result.Size))))
	})
}

type outboxStatusCommand struct {
	JSON bool `name:"json" help:"Print JSON."`
}

func (c *outboxStatusCommand) Run(ctx context.Context, term *console) error {
	statuses, err := outbox.ListStatuses(ctx, "", os.Environ())
	if err != nil {
		return err
	}
	return (&clientFlags{JSON: c.JSON}).printResult(term.out, map[string][]outbox.Status{"branches": statuses}, func(t *table) {
		if len(statuses) == 0 {
			t.writeRow(outboxEmptyMessage)
		}
		for _, s := range statuses {
			t.writeRow(formatBundleStatus(&outbox.Bundle{Branch: fmt.Sprintf("%s at %.12s", s.Branch, s.Head), State: s.State, Reason: s.Reason}))
		}
	})
}

type outboxFetchCommand struct{}

func (outboxFetchCommand) Run(ctx context.Context) error {
	if os.Getenv("OFFING_RUN") == "" {
		return errors.New("this command works only inside `offing run`; on the host, use git fetch")
	}
	return outbox.FetchRemote(ctx, "", os.Environ(), os.Getenv("OFFING_SERVER"))
}

func buildOutboxOptions(cfg outbox.Config, workspace, configFile string) outbox.Options {
	return outbox.Options{Dir: workspace, Config: cfg, ConfigFile: configFile, StateDir: filepath.Join(xdg.StateHome, "offing", "outbox"), Env: os.Environ()}
}

// outboxFlags are the flags of the outbox commands that run on the host.
type outboxFlags struct {
	Only      []string               `arg:"" optional:"" name:"branch-or-commit" help:"Select bundles by branch name or by the full ID of their head commit."`
	Workspace string                 `default:"." placeholder:"DIR" help:"The agent's workspace (default: the current directory)."`
	Config    string                 `env:"OFFING_CONFIG" placeholder:"FILE" help:"TOML configuration file. It must be outside the workspace."`
	Remote    string                 `placeholder:"URL" help:"The repository to push to (default: outbox.remote)."`
	Branch    []outbox.BranchPattern `placeholder:"PATTERN" help:"Branches that may be pushed (default: agent/*)."`
	AllowCI   bool                   `name:"allow-ci" help:"Push changes to CI files without confirmation."`
	Patch     bool                   `short:"p" help:"Show full commit messages and diffs."`
}

func (f *outboxFlags) openOutbox() (*outbox.Outbox, error) {
	cfg, err := loadConfig(config.Sources{File: f.Config, Env: os.Getenv})
	if err != nil {
		return nil, err
	}
	outboxConfig := cfg.Outbox
	if address := f.Remote; address != "" {
		if strings.HasPrefix(address, ".") {
			if address, err = filepath.Abs(address); err != nil {
				return nil, err
			}
		}
		if err := outboxConfig.Remote.UnmarshalText([]byte(address)); err != nil {
			return nil, fmt.Errorf("--remote: %w", err)
		}
	}
	if len(f.Branch) > 0 {
		outboxConfig.Branches = f.Branch
	}
	if f.AllowCI {
		outboxConfig.AllowCI = true
	}
	opts := buildOutboxOptions(outboxConfig, f.Workspace, f.Config)
	opts.Reviewer, opts.Only, opts.Patch = review.NewReviewer(cfg.Hook.Review), f.Only, f.Patch
	return outbox.Open(opts)
}

type outboxResult struct {
	Bundles []*outbox.Bundle `json:"bundles"`
}

const outboxEmptyMessage = "The outbox is empty."

type outboxListCommand struct {
	outboxFlags
	JSON bool `name:"json" help:"Print JSON."`
}

func (c *outboxListCommand) Run(ctx context.Context, term *console) error {
	agentOutbox, err := c.openOutbox()
	if err != nil {
		return err
	}
	bundles, err := agentOutbox.ListBundles(ctx)
	if err != nil {
		return err
	}
	return (&clientFlags{JSON: c.JSON}).printResult(term.out, outboxResult{bundles}, func(t *table) {
		if len(bundles) == 0 {
			t.writeRow(outboxEmptyMessage)
		}
		for _, bundle := range bundles {
			addBundleRows(t, bundle)
		}
	})
}

type outboxPushCommand struct {
	outboxFlags
	clientFlags
	Watch bool `help:"Poll the outbox and push new bundles without prompting."`
	Yes   bool `short:"y" help:"Push without prompting, which is required without a terminal. Bundles that need confirmation stay held."`
}

func (c *outboxPushCommand) Run(ctx context.Context, term *console) error {
	agentOutbox, err := c.openOutbox()
	if err != nil {
		return err
	}
	events, err := c.openAuditQueue()
	if err != nil {
		return err
	}
	if c.Watch {
		return c.watchOutbox(ctx, term, agentOutbox, events)
	}

	var confirm func(*outbox.Bundle) bool
	var prompted *outbox.Bundle
	if !c.Yes && terminal.IsTerminal(int(os.Stdin.Fd())) && terminal.IsTerminal(int(os.Stderr.Fd())) {
		input := bufio.NewReader(os.Stdin)
		confirm = func(bundle *outbox.Bundle) bool {
			prompted = bundle
			return confirmPush(ctx, term.err, input, bundle)
		}
	}
	if !c.Yes && confirm == nil {
		fmt.Fprintln(term.err, "There is no terminal to prompt on, so nothing is pushed. To push without a prompt, pass --yes.")
		confirm = func(*outbox.Bundle) bool { return false }
	}
	var result outboxResult
	var outcome exitStatus
	err = agentOutbox.PushBundles(ctx, confirm, func(bundle *outbox.Bundle) {
		result.Bundles = append(result.Bundles, bundle)
		if event, ok := bundle.BuildEvent(); ok {
			events.AddEvent(event)
		}
		if bundle.State == outbox.Waiting {
			outcome = 2
		} else if !bundle.IsDelivered() {
			outcome = max(outcome, 1)
		}
		if !c.JSON && bundle == prompted {
			fmt.Fprintln(term.out, formatBundleStatus(bundle))
		} else if !c.JSON {
			printBundle(term.out, bundle)
		}
	})
	if len(result.Bundles) > 0 {
		flushOutboxEvents(ctx, term, events)
	}
	switch {
	case err != nil:
		return err
	case len(result.Bundles) == 0 && len(c.Only) > 0:
		return errors.New("no bundle in the outbox matches that branch or commit; see `offing outbox list`")
	case c.JSON:
		return cmp.Or(c.printResult(term.out, result, nil), error(outcome))
	case len(result.Bundles) == 0:
		fmt.Fprintln(term.out, outboxEmptyMessage)
	}
	return outcome
}

// openAuditQueue returns the audit queue for the --server mirror, or else for the mirror in the user-level setup. It
// ignores project-level setup, which the agent could modify.
func (c *outboxPushCommand) openAuditQueue() (*auditqueue.Queue, error) {
	client, savedToken, err := newSetupClient(c.clientFlags, xdg.Home, xdg.Home)
	if err == nil {
		client.Token = cmp.Or(client.Token, savedToken)
	} else if client, err = c.newClient(); err != nil {
		return nil, err
	}
	return auditqueue.NewQueue(client), nil
}

func (c *outboxPushCommand) watchOutbox(ctx context.Context, term *console, agentOutbox *outbox.Outbox, events *auditqueue.Queue) error {
	if agentOutbox.GetRemote() == "" {
		return outbox.ErrNoRemote
	}
	fmt.Fprintf(term.err, "Pushing new bundles to %s. Press Ctrl-C to stop.\n", sanitize.ReplaceUnprintable(agentOutbox.GetRemote()))
	added := make(chan struct{}, 1)
	// An interrupt must not cancel a flush in progress, or its events would be sent twice.
	flushCtx, stop := context.WithCancel(context.WithoutCancel(ctx))
	var flusher sync.WaitGroup
	defer flusher.Wait()
	defer stop()
	flusher.Go(func() { flushPeriodically(flushCtx, term, events, added) })
	err := agentOutbox.WatchBundles(ctx, func(bundle *outbox.Bundle) {
		if event, ok := bundle.BuildEvent(); ok {
			events.AddEvent(event)
		}
		select {
		case added <- struct{}{}:
		default:
		}
		if !c.JSON {
			printBundle(term.out, bundle)
		} else if line, err := json.Marshal(bundle); err == nil {
			fmt.Fprintf(term.out, "%s\n", line)
		}
	}, func(err error) { fmt.Fprintln(term.err, "offing:", sanitize.ReplaceUnprintable(err.Error())) })
	if err == nil {
		flushOutboxEvents(ctx, term, events)
	}
	return err
}

// flushOutboxEvents makes a final attempt to send the queued events, even if ctx is canceled.
func flushOutboxEvents(ctx context.Context, term *console, events *auditqueue.Queue) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	if err := events.FlushEvents(ctx); err != nil {
		fmt.Fprintln(term.err, "Audit events remain queued on disk until the mirror accepts them:", sanitize.ReplaceUnprintable(err.Error()))
	}
}

func confirmPush(ctx context.Context, out io.Writer, input *bufio.Reader, bundle *outbox.Bundle) bool {
	printBundle(out, bundle)
	// Repeat the reason, because a long file list may have scrolled it off the screen.
	if bundle.State == outbox.Held {
		fmt.Fprintln(out, "Warning:", bundle.Reason)
	}
	fmt.Fprintf(out, "Push %s to %s? [y/N] ", bundle.Branch, sanitize.ReplaceUnprintable(bundle.Remote))
	response := make(chan string, 1)
	go func() {
		line, _ := input.ReadString('\n') // EOF declines the push.
		response <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case line := <-response:
		return line == "y" || line == "yes"
	case <-ctx.Done():
		return false
	}
}

func formatBundleStatus(bundle *outbox.Bundle) string {
	line := fmt.Sprintf("%s: %s", cmp.Or(bundle.Branch, bundle.File), bundle.State)
	if bundle.Reason != "" {
		line += ": " + bundle.Reason
	}
	return line
}

// printBundle ignores write errors, so that they do not abort the remaining pushes.
func printBundle(out io.Writer, bundle *outbox.Bundle) {
	_ = (&clientFlags{}).printResult(out, nil, func(t *table) { addBundleRows(t, bundle) })
}

func addBundleRows(t *table, bundle *outbox.Bundle) {
	t.writeRow(formatBundleStatus(bundle))
	t.writeField("bundle", fmt.Sprintf("%s (%s)", bundle.File, humanize.IBytes(uint64(bundle.Size))))
	t.writeField("remote", bundle.Remote)
	t.writeField("from", bundle.RemoteHead)
	t.writeField("head", bundle.Head)
	for _, commit := range bundle.Commits {
		t.writeField("commit", fmt.Sprintf("%.12s %.200s (%.100s)", commit.ID, commit.Subject, commit.Author))
	}
	for _, file := range bundle.Files {
		if file.CI {
			t.writeField(file.Status+", CI", file.Path)
		} else {
			t.writeField(file.Status, file.Path)
		}
	}
	for _, line := range bundle.Patch {
		t.writeRow("  | " + line)
	}
	t.writeRow()
}
