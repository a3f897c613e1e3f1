package main

import (
	"context"
	"errors"
	"os"
	"time"

	"offing/internal/agent/review"
	"offing/internal/api"
	"offing/internal/client/auditqueue"
	"offing/internal/config"
)

// reviewFlushTimeout limits the wait for the mirror. Unsent events stay in the audit queue.
const reviewFlushTimeout = 2 * time.Second

type reviewCommand struct {
	clientFlags
	Config string `type:"path" placeholder:"FILE" help:"Configuration file with a [review] section."`
}

func (c *reviewCommand) Run(ctx context.Context, term *console) error {
	cfg, err := loadHookConfig(config.Sources{File: c.Config, Env: os.Getenv})
	if err != nil {
		return err
	}
	reviewer := review.NewReviewer(cfg.Review)
	if reviewer == nil {
		return errors.New("reviews are disabled: set review.model in the --config file, or set OFFING_REVIEW_MODEL")
	}
	client, err := c.newClient()
	if err != nil {
		return err
	}
	request, err := review.ReadRequest(os.Stdin)
	if err != nil {
		return err
	}
	assessment := reviewer.ReviewAction(ctx, request)

	verdict, result := "pass", error(nil)
	if !assessment.Safe {
		verdict, result = "deny", errNotAllowed
	}
	events := auditqueue.NewQueue(client)
	events.AddEvent(api.Event{Kind: api.EventReview, Verdict: verdict, Subject: reviewer.MaskKey(request.Action), Reason: assessment.Reasoning})
	output := struct {
		Verdict string `json:"verdict"`
		review.Result
	}{assessment.GetVerdict(), assessment}
	if err := c.printResult(term.out, output, func(t *table) { t.writeRow(output.Verdict + ": " + assessment.Reasoning) }); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, reviewFlushTimeout)
	defer cancel()
	_ = events.FlushEvents(ctx) // The verdict does not depend on the mirror.
	return result
}
