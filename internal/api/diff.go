package api

import (
	"context"
	"fmt"
	"net/url"

	"offing/registry"
)

// DiffRelease returns the differences between a release and its baseline.
func (c *Client) DiffRelease(ctx context.Context, request registry.DiffRequest) (*registry.ReleaseDiff, error) {
	query := url.Values{"package": {request.String()}, "baseline": {request.BaselineVersion}, "file": {request.File}, "path": {request.PathPattern}}
	diff, err := getJSON[registry.ReleaseDiff](ctx, c, DiffPath+"?"+query.Encode())
	if err == nil && diff.Verdict == "" {
		err = fmt.Errorf("%w: the response has no verdict", ErrNotOffing)
	}
	return &diff, err
}
