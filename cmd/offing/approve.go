package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"offing/internal/api"
)

type approveCommand struct {
	clientFlags
	ID string `arg:"" help:"Request ID, from offing requests."`
	exceptionFlags
	Reason   string `help:"Comment for the audit log and the requester."`
	Ring     string `xor:"ring" help:"Ring to which the exception applies (default: the requester's ring)."`
	Everyone bool   `xor:"ring" help:"Apply the exception to all rings."`
}

func (c *approveCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) (*api.Request, error) {
		request, err := client.GetRequest(ctx, c.ID)
		if err != nil {
			return nil, err
		}
		input := api.Approval{ID: request.ID, Reason: c.Reason, Ring: c.Ring, Everyone: c.Everyone, Lifetime: time.Duration(c.For), Advisories: c.Advisory}
		var preview *api.ExceptionPreview
		if request.Plan != nil {
			if preview, err = client.PreviewRequest(ctx, request.ID, input.GetExceptionRing(request)); err != nil {
				return nil, err
			}
			input.PreviewHash = preview.Hash
		}
		err = c.confirmException(ctx, term, &c.clientFlags, "Approve?", func(t *table) {
			printRequest(t, request)
			if preview != nil {
				printExceptionPlan(t, &preview.ExceptionPlan)
			}
		})
		if err != nil {
			return nil, err
		}
		return client.ApproveRequest(ctx, input)
	}, func(t *table, request *api.Request) {
		if request.RuleID == "" {
			t.writeRow("Approved " + request.ID + ".")
		} else {
			t.writeRow("Approved " + request.ID + ", as rule " + request.RuleID + ".")
		}
		if len(request.RefusedRings) > 0 {
			t.writeRow("Still refused in these rings: " + strings.Join(request.RefusedRings, ", "))
			t.writeRow(fmt.Sprintf("To extend the approval: offing approve %s --ring %s, or offing approve %[1]s --everyone", request.ID, request.RefusedRings[0]))
		}
	})
}

type denyCommand struct {
	clientFlags
	ID     string `arg:"" help:"Request ID, from offing requests. Denying an approved request revokes its exception."`
	Reason string `help:"Comment for the audit log and the requester."`
}

func (c *denyCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) (*api.Request, error) {
		return client.DenyRequest(ctx, api.Revocation{ID: c.ID, Reason: c.Reason})
	}, printRequest)
}
