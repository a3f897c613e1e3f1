package main

import (
	"cmp"
	"context"
	"fmt"

	"offing/internal/api"
)

type requestCommand struct {
	clientFlags
	Package string `arg:"" help:"Package version, such as npm:axios@1.14.1."`
	Reason  string `required:"" help:"Reason for the request, shown to the approver."`
	Wait    bool   `help:"Wait until the request is resolved. The exit status is 0 if it is approved, and 1 otherwise."`
}

func (c *requestCommand) Run(ctx context.Context, term *console) error {
	client, err := c.newClient()
	if err != nil {
		return err
	}
	request, err := client.CreateRequest(ctx, api.NewRequest{Package: c.Package, Reason: c.Reason})
	if err != nil {
		return err
	}
	if c.Wait && request.State == api.RequestOpen {
		fmt.Fprintf(term.err, "Waiting for an approver to run: offing approve %s\n", request.ID)
		if request, err = client.WaitForResolution(ctx, request); err != nil {
			return err
		}
	}
	err = c.printResult(term.out, request, func(t *table) {
		printRequest(t, request)
		if request.State == api.RequestOpen && request.Plan != nil {
			printExceptionPlan(t, request.Plan)
			t.writeHeading("A user with the approve right can run: offing approve " + request.ID)
		}
	})
	if err == nil && (request.State == api.RequestDenied || request.State == api.RequestExpired) {
		return errNotAllowed
	}
	return err
}

func printRequest(t *table, r *api.Request) {
	if r.State == api.RequestUnnecessary {
		t.writeRow(r.FormatSubject() + " is allowed without an exception.")
		return
	}
	t.writeRow(fmt.Sprintf("Request %s is %s: %s", r.ID, r.State, r.FormatSubject()))
	t.writeField("Requested by", fmt.Sprintf("%s (ring %s) at %s", r.Author, cmp.Or(r.Ring, "all"), formatTime(r.Created)))
	t.writeField("Session", r.Session)
	t.writeField("Reason", r.Reason)
	t.writeField("Resolved by", r.ResolvedBy)
	if r.IsQuestion() {
		t.writeField("Answer", r.Resolution)
	} else {
		t.writeField("Resolution", r.Resolution)
	}
	t.writeField("Rule", r.RuleID)
}

type requestsCommand struct {
	clientFlags
	All bool `help:"Include closed requests."`
}

func (c *requestsCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) ([]*api.Request, error) { return client.ListRequests(ctx, c.All) },
		func(t *table, requests []*api.Request) {
			if len(requests) == 0 {
				t.writeRow("No requests.")
				return
			}
			t.writeRow("ID", "STATE", "CREATED", "BY", "RING", "FOR", "REASON")
			for _, r := range requests {
				t.writeRow(r.ID, string(r.State), formatTime(r.Created), r.Author, r.Ring, truncateCell(r.FormatSubject()), truncateCell(r.Reason))
			}
		})
}

// truncateCell limits text to the width of a table column.
func truncateCell(text string) string {
	const maxLength = 70
	if runes := []rune(text); len(runes) > maxLength {
		return string(runes[:maxLength-1]) + "…"
	}
	return text
}
