package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"offing/internal/agent/transcript"
	"offing/internal/api"
	"offing/internal/config"
)

// TranscriptConfig is the [run.transcripts] section. A zero value selects the default.
type TranscriptConfig struct {
	MaxAge config.Duration `toml:"max_age"`
	// MaxSize applies to all of the user's transcripts together. One may use a quarter of it, so that a single run cannot
	// displace all the others.
	MaxSize config.Size `toml:"max_size"`
	// Upload sends each transcript to the mirror as well.
	Upload config.Bool `toml:"upload"`
}

const (
	defaultTranscriptMaxAge  = 30 * 24 * time.Hour
	defaultTranscriptMaxSize = 2 << 30
	defaultAlertAfter        = 10
	stopCheckInterval        = 200 * time.Millisecond
	uploadInterval           = 15 * time.Second
	uploadTimeout            = 20 * time.Second
)

// startTranscript makes r record a transcript of the run in workspace. It calls terminate if the run is stopped, reaches
// its token limit, or cannot be recorded. The caller must call finish with the run's result.
func (r *recorder) startTranscript(opts *Options, workspace string, terminate context.CancelCauseFunc) (finish func(status int, err error), _ error) {
	cfg, store := opts.Config.Run, transcript.GetUserStore()
	maxSize := cmp.Or(int64(cfg.Transcripts.MaxSize), defaultTranscriptMaxSize)
	run := api.Run{ID: r.mirror.client.Session, Project: workspace, Command: strings.Join(opts.Command, " "), Sender: opts.getSenderName(), Ring: r.mirror.identity.Ring}
	run.Machine, _ = os.Hostname()
	writer, err := store.CreateRun(run, transcript.Options{MaxSize: maxSize / 4, MaxTokens: int64(cfg.MaxTokens), Terminate: func(cause error) {
		if !errors.Is(cause, transcript.ErrTokenLimit) {
			cause = &TerminationError{cause.Error(), limitStatus}
		}
		terminate(cause)
	}})
	if err != nil {
		return nil, fmt.Errorf("create the run's transcript: %w; set XDG_STATE_HOME to a writable directory", err)
	}
	r.transcript, r.alertAfter = writer, cmp.Or(int(cfg.AlertAfter), defaultAlertAfter)

	ctx, cancel := context.WithCancel(context.Background())
	var workers sync.WaitGroup
	var retentionErr error
	workers.Go(func() {
		deleteExpired := func() {
			retentionErr = store.DeleteExpiredRuns(cmp.Or(time.Duration(cfg.Transcripts.MaxAge), defaultTranscriptMaxAge), maxSize, time.Now())
		}
		deleteExpired()
		repeatUntilDone(ctx, time.Hour, deleteExpired)
	})
	workers.Go(func() {
		repeatUntilDone(ctx, stopCheckInterval, func() {
			if writer.IsStopRequested() {
				terminate(errStopped)
			}
			_ = writer.SaveSummary() // Close reports an error that persists.
		})
	})
	upload := func(context.Context) error { return nil }
	if cfg.Transcripts.Upload {
		uploader := &transcript.Uploader{Writer: writer, Client: r.mirror.getLastingClient()}
		upload = func(ctx context.Context) error {
			ctx, cancel := context.WithTimeout(ctx, uploadTimeout)
			defer cancel()
			return uploader.UploadPending(ctx)
		}
		workers.Go(func() {
			_ = upload(ctx) // Each upload repeats what has failed.
			repeatUntilDone(ctx, uploadInterval, func() { _ = upload(ctx) })
		})
	}
	return func(status int, runErr error) {
		cancel()
		workers.Wait()
		if err := errors.Join(writer.Close(status, runErr), retentionErr); err != nil {
			printNotice(opts.Messages, "update the transcripts: %v", err)
		}
		if err := upload(context.Background()); err != nil {
			printNotice(opts.Messages, "the mirror lacks the end of the transcript, which is complete on this machine: %v", err)
		}
	}, nil
}

// convertEvent returns the transcript's entry for an audit event of the session.
func convertEvent(event api.Event) api.Entry {
	entry := api.Entry{Time: event.Time, Kind: api.EntryKind(event.Kind), Subject: event.Subject, Text: event.Reason, Verdict: event.Verdict}
	switch event.Kind {
	case api.EventCall:
		entry.Kind = api.EntryHook
	case api.EventEgress:
		entry.Kind, entry.Subject = api.EntryConnection, event.Action+" "+event.Subject
	case api.EventRun:
		entry.Subject = event.Action + " " + event.Subject
	}
	return entry
}
