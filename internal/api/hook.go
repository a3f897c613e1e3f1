package api

import (
	"context"
	"net/http"
)

// GetHookConfig decodes the [hook] section of the mirror's configuration into section. It has only the rules of the
// caller's ring, and the member names of the configuration file.
func (c *Client) GetHookConfig(ctx context.Context, section any) error {
	return c.callRoute(ctx, http.MethodGet, HookConfigPath, nil, section)
}
