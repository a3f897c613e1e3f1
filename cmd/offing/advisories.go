package main

import (
	"context"
	"fmt"

	"offing/internal/api"
)

type advisoriesCommand struct {
	Accept acceptAdvisoriesCommand `cmd:"" help:"Accept a smaller or older advisory export, and remove the advisories that it lacks."`
}

type acceptAdvisoriesCommand struct {
	clientFlags
	Ecosystem string `arg:"" help:"Ecosystem that the alert names, such as npm."`
	Reason    string `required:"" help:"Reason, recorded in the audit log with your identity."`
}

func (c *acceptAdvisoriesCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) (api.AcceptedAdvisories, error) {
		return client.AcceptAdvisories(ctx, api.AdvisoryAcceptance{Ecosystem: c.Ecosystem, Reason: c.Reason})
	}, func(t *table, accepted api.AcceptedAdvisories) {
		t.writeRow(fmt.Sprintf("Accepted the %s export. Advisories: %d, previously %d.", accepted.Ecosystem, accepted.Count, accepted.PreviousCount))
	})
}
