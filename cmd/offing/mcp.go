package main

import (
	"context"

	"offing/internal/api"
	"offing/internal/client/mcp"
)

type mcpCommand struct {
	clientFlags
	lockfileFlags
}

func (c *mcpCommand) Run(ctx context.Context) error {
	client, err := c.newClient()
	if err != nil {
		return err
	}
	return mcp.Serve(ctx, mcp.Options{
		Client: client, Ecosystems: ecosystems, Version: getVersion(), Limit: int64(c.MaxSize), PublicHosts: c.PublicHost,
		FindTimeline: func(ctx context.Context, id string) (*api.Timeline, error) {
			return findTimeline(ctx, id, func() (*api.Client, error) { return client, nil })
		},
	})
}
