package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"offing/internal/agent/transcript"
	"offing/internal/api"
	"offing/internal/lib/sanitize"
)

type runsShowCommand struct {
	clientFlags
	ID     string `arg:"" help:"Run ID, from offing runs."`
	System bool   `help:"Also print the system prompts."`
}

// findTimeline returns the timeline of the run id from this machine or, if it ran on another, from the mirror.
func findTimeline(ctx context.Context, id string, newClient func() (*api.Client, error)) (*api.Timeline, error) {
	timeline, localErr := transcript.GetUserStore().GetTimeline(id)
	if !errors.Is(localErr, transcript.ErrNotFound) {
		return timeline, localErr
	}
	client, err := newClient()
	if err == nil {
		timeline, err = client.GetRunTimeline(ctx, id)
	}
	if err != nil {
		return nil, fmt.Errorf("%.100q is not among the runs that `offing runs` lists, and %w", id, err)
	}
	return timeline, nil
}

func (c *runsShowCommand) Run(ctx context.Context, term *console) error {
	timeline, err := findTimeline(ctx, c.ID, c.newClient)
	if err != nil {
		return err
	}
	err = c.printResult(term.out, timeline, func(t *table) {
		run := &timeline.Run
		t.writeRow(fmt.Sprintf("%s: %s after %s", run.ID, run.FormatOutcome(), run.GetDuration()))
		t.writeField("Reason", run.Reason)
		t.writeField("Command", run.Command)
		t.writeField("Project", run.Project+" on "+run.Machine)
		t.writeField("Sender", run.Sender)
		t.writeField("Ring", run.Ring)
		t.writeField("Started", formatLogTime(run.Started))
		t.writeField("Tokens", formatUsage(run.Tokens))
		t.writeField("Denials", fmt.Sprint(run.Denials))
		if timeline.IsIncomplete {
			t.writeHeading("Some entries are missing from this copy of the transcript.")
		}
		t.writeRow()
	})
	if err != nil || c.JSON {
		return err
	}
	out := bufio.NewWriterSize(term.out, 64<<10)
	for i := range timeline.Entries {
		c.printEntry(out, &timeline.Entries[i])
	}
	return out.Flush()
}

func formatUsage(usage api.TokenUsage) string {
	text := fmt.Sprintf("%s input (%s cached), %s output", humanize.Comma(usage.Input), humanize.Comma(usage.CachedInput), humanize.Comma(usage.Output))
	if usage.IsEstimated {
		return text + ", estimated"
	}
	return text
}

// printEntry indents every line of the entry's text, so that no text can imitate the heading of another entry.
func (c *runsShowCommand) printEntry(out io.StringWriter, e *api.Entry) {
	heading, text := []string{fmt.Sprintf("#%d %s %s", e.Index, e.Time.UTC().Format(time.TimeOnly), e.Kind)}, e.Text
	addWords := func(condition bool, format string, args ...any) {
		if condition {
			heading = append(heading, fmt.Sprintf(format, args...))
		}
	}
	addWords(e.Thread > 1, "[thread %d]", e.Thread)
	addWords(e.Verdict != "", "%s:", e.Verdict)
	addWords(e.IsFailure, "failed:")
	addWords(e.Subject != "", "%s", e.Subject)
	addWords(e.IsDenial() && e.Cause != 0, "(caused by #%d, after the agent read #%d)", e.Cause, e.Context)
	switch {
	case e.Kind == api.EntryUsage:
		heading = append(heading, fmt.Sprintf("(turn %d: %s)", e.Turn, formatUsage(e.Usage)))
	case e.Kind == api.EntrySystem && !c.System:
		heading, text = append(heading, fmt.Sprintf("(%d bytes; --system prints them)", len(text))), ""
	}
	// The caller's Flush returns any error.
	_, _ = out.WriteString(sanitize.ReplaceUnprintable(strings.Join(heading, " ")) + "\n")
	for line := range strings.Lines(text) {
		_, _ = out.WriteString("  | " + sanitize.ReplaceUnprintable(strings.TrimRight(line, "\r\n")) + "\n")
	}
}
