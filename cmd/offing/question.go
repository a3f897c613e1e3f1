package main

import (
	"context"
	"fmt"

	"offing/internal/api"
)

type askCommand struct {
	clientFlags
	Question string `arg:"" optional:"" help:"Question for a person who has the approve right."`
	ID       string `placeholder:"ID" help:"Wait for the answer to this earlier question instead."`
}

func (c *askCommand) Run(ctx context.Context, term *console) error {
	client, err := c.newClient()
	if err != nil {
		return err
	}
	request, err := client.AskQuestion(ctx, api.Question{Text: c.Question, ID: c.ID})
	if err != nil {
		return err
	}
	fmt.Fprintln(term.err, "Waiting for an approver to run:", request.FormatApproveCommand())
	if request, err = client.WaitForResolution(ctx, request); err != nil {
		return err
	}
	if err := c.printResult(term.out, request, func(t *table) { printRequest(t, request) }); err != nil || request.State == api.RequestApproved {
		return err
	}
	return errNotAllowed
}

type answerCommand struct {
	clientFlags
	ID     string `arg:"" help:"ID of the question, from offing requests."`
	Answer string `arg:"" help:"Answer, which the agent receives."`
}

func (c *answerCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) (*api.Request, error) {
		request, err := client.GetRequest(ctx, c.ID)
		if err != nil {
			return nil, err
		} else if !request.IsQuestion() {
			return nil, fmt.Errorf("request %s is not a question; to review it, run: %s", request.ID, request.FormatApproveCommand())
		}
		return client.ApproveRequest(ctx, api.Approval{ID: request.ID, Reason: c.Answer})
	}, printRequest)
}
