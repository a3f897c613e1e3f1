package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"

	"offing/internal/agent/session"
	"offing/internal/agent/transcript"
	"offing/internal/config"
	"offing/internal/lib/sanitize"
)

type runsCommand struct {
	List    runsListCommand    `cmd:"" default:"withargs" help:"List the live and recent runs on this machine. This is the default."`
	Show    runsShowCommand    `cmd:"" help:"Print a run's timeline: conversation, tool calls, installs, refusals and connections."`
	Stop    runsStopCommand    `cmd:"" help:"Terminate a run on this machine, or on another through the mirror."`
	Restore runsRestoreCommand `cmd:"" help:"Return a workspace to its state before a run. The current state is saved first."`
	Recover runsRecoverCommand `cmd:"" hidden:"" help:"Finish the review of a workspace's killed runs."`
}

type runsListCommand struct {
	Search string       `placeholder:"TEXT" help:"List only the runs whose command, project, sender or transcript contains TEXT."`
	Limit  config.Count `short:"n" default:"50" placeholder:"N" help:"List at most N runs (default: 50)."`
	JSON   bool         `name:"json" help:"Print JSON."`
}

func (c *runsListCommand) Run(ctx context.Context, term *console) error {
	store := transcript.GetUserStore()
	runs, err := store.ListRuns()
	if err != nil {
		return err
	}
	matches, err := store.SearchRuns(ctx, runs, c.Search)
	if err != nil {
		return err
	}
	if len(matches) > int(c.Limit) {
		defer fmt.Fprintf(term.err, "Showing %d of %d runs. For more, increase --limit.\n", c.Limit, len(matches))
		matches = matches[:c.Limit]
	}
	return (&clientFlags{JSON: c.JSON}).printResult(term.out, matches, func(t *table) {
		if len(matches) == 0 {
			t.writeRow("No runs.")
			return
		}
		header := []string{"ID", "STATE", "STARTED", "DURATION", "TOKENS", "DENIALS", "SENDER", "PROJECT", "COMMAND"}
		if c.Search != "" {
			header = append(header, "MATCH")
		}
		t.writeRow(header...)
		for _, run := range matches {
			t.writeRow([]string{
				run.ID, run.FormatOutcome(), formatLogTime(run.Started), run.GetDuration().String(), humanize.Comma(run.Tokens.GetTotal()), strconv.Itoa(run.Denials),
				cmp.Or(run.Sender, "-"), cmp.Or(run.Project, "-"), truncateCell(run.Command), fmt.Sprintf("%s: %s", run.Kind, run.Excerpt),
			}[:len(header)]...)
		}
	})
}

type runsStopCommand struct {
	Server string `env:"OFFING_SERVER" placeholder:"URL" help:"URL of the mirror, for a run on another machine (default: the URL saved by setup, or ${server})."`
	ID     string `arg:"" help:"Run ID, from offing runs, the dashboard or an alert."`
}

func (c *runsStopCommand) Run(ctx context.Context, term *console) error {
	const localTimeout = time.Minute
	localCtx, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	if err := transcript.GetUserStore().StopRun(localCtx, c.ID); !errors.Is(err, transcript.ErrNotFound) {
		if err == nil {
			fmt.Fprintf(term.out, "Stopped %s.\n", c.ID)
		}
		return err
	}
	client, err := (&clientFlags{Server: c.Server}).newClient()
	isFound := false
	if err == nil {
		isFound, err = client.StopRun(ctx, c.ID)
	}
	if err == nil && !isFound {
		err = errors.New("the mirror lists no token of it for you; either it has ended, it was started without a token, or you need the admin right")
	}
	if err != nil {
		return fmt.Errorf("%.100q is not among the runs that `offing runs` lists, and %w", c.ID, err)
	}
	fmt.Fprintf(term.out, "Revoked the token of %s. The run ends within 10 s if it can reach the mirror.\n", c.ID)
	return nil
}

type runsRestoreCommand struct {
	ID string `arg:"" help:"ID from the run's summary, or from an earlier restore."`
}

func (c *runsRestoreCommand) Run(ctx context.Context, term *console) error {
	result, err := session.RestoreCheckpoint(ctx, c.ID, term.err)
	if err == nil {
		fmt.Fprintf(term.out, "Restored %s to its state before %s: %d written, %d removed.\n",
			sanitize.ReplaceUnprintable(result.Workspace), c.ID, result.WrittenCount, result.RemovedCount)
	}
	if result.IsBackedUp {
		fmt.Fprintf(term.out, "To undo this: offing runs restore %s\n", result.BackupID)
	}
	return err
}

type runsRecoverCommand struct {
	StateDir string `arg:"" help:"State directory of the workspace."`
}

func (c *runsRecoverCommand) Run() error { return session.RecoverSessions(c.StateDir) }
