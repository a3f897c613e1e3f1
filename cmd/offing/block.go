package main

import (
	"context"

	"offing/internal/api"
)

type blockCommand struct {
	clientFlags
	Packages []string `arg:"" optional:"" help:"Packages to block, such as npm:axios, 'npm:axios@>=1.14 <2' or 'npm:@scope/*'."`
	From     string   `placeholder:"FILE" help:"Read packages from a file, one on each line."`
	Reason   string   `required:"" help:"Reason, shown with your identity in each denial."`
	Ring     string   `help:"Apply the block to this ring and its descendants (default: all rings)."`
}

func (c *blockCommand) Run(ctx context.Context, term *console) error {
	targets, err := readTargets(c.Packages, c.From)
	if err != nil {
		return err
	}
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) (*api.Rule, error) {
		return client.CreateBlock(ctx, api.NewBlock{Targets: targets, Reason: c.Reason, Ring: c.Ring})
	}, printRule)
}
