package ecosystem

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"offing/internal/config"
	"offing/registry"
	"offing/registry/upstream"
)

// RegistryProtocol is the server side of an ecosystem whose upstream has one index per package.
type RegistryProtocol struct {
	Descriptor *registry.Descriptor
	// NewSource returns the metadata source of one upstream.
	NewSource func(*upstream.Server) registry.MetadataSource
	// NewHandler returns the ecosystem's HTTP handler.
	NewHandler func(registry.Repository, *upstream.RouteTable) registry.Handler
	// FormatAuthorization returns the Authorization header in which the ecosystem's own client sends a non-empty token.
	FormatAuthorization func(token string) string
}

// NewConfig returns an empty RegistryConfig for p. Use it as Ecosystem.NewConfig.
func (p RegistryProtocol) NewConfig() BackendConfig { return new(p.NewRegistryConfig()) }

// NewRegistryConfig returns an empty RegistryConfig for p, to embed in a section that has further keys.
func (p RegistryProtocol) NewRegistryConfig() RegistryConfig { return RegistryConfig{protocol: p} }

// RegistryConfig is the BackendConfig of a RegistryProtocol.
type RegistryConfig struct {
	// Upstream is empty for the public registry.
	Upstream  config.URL              `toml:"upstream"`
	Token     string                  `toml:"token"`
	TokenFile config.Path             `toml:"token_file"`
	Private   []PrivateUpstreamConfig `toml:"private" reload:"true"`

	protocol RegistryProtocol
}

// PrivateUpstreamConfig is an [[ID.private]] table: an upstream for an organisation's own packages.
type PrivateUpstreamConfig struct {
	// Names are patterns, such as "@acme/*".
	Names     []string    `toml:"names"`
	Upstream  config.URL  `toml:"upstream"`
	Token     string      `toml:"token"`
	TokenFile config.Path `toml:"token_file"`
	// MinAge overrides the minimum age of the caller's ring, unless it is nil.
	MinAge *config.Duration `toml:"min_age"`
}

// HasPrivateUpstream implements BackendConfig.
func (c *RegistryConfig) HasPrivateUpstream() bool { return len(c.Private) > 0 }

// Validate implements BackendConfig.
func (c *RegistryConfig) Validate() error {
	descriptor := c.protocol.Descriptor
	key := descriptor.ID + ".private"
	for _, private := range c.Private {
		if private.Upstream == "" || len(private.Names) == 0 {
			return config.NewKeyError(key, "", `each [[%s]] needs names, such as ["acme-*"], and an upstream`, key)
		}
		for _, name := range private.Names {
			// With a pattern that cannot match, the private names would be sent to the public upstream.
			if target, err := registry.ParseTarget([]*registry.Descriptor{descriptor}, descriptor.ID+":"+name); err != nil || target.Range != "" {
				return config.NewKeyError(key+".names", name, `write a package name, with * as a wildcard, as in "acme-*"; for an npm scope, "@acme/*"`)
			}
		}
	}
	return nil
}

// CheckFiles implements BackendConfig.
func (c *RegistryConfig) CheckFiles(deps BackendDeps) error {
	_, err := c.NewBackend(context.Background(), deps)
	return err
}

// NewBackend implements BackendConfig.
func (c *RegistryConfig) NewBackend(_ context.Context, deps BackendDeps) (*Backend, error) {
	id, defaultURL := c.protocol.Descriptor.ID, c.protocol.Descriptor.GetDefaultUpstream()
	public, err := c.NewServer(deps, cmp.Or(string(c.Upstream), defaultURL), c.Token, c.TokenFile)
	if err != nil {
		return nil, fmt.Errorf("[%s]: %w", id, err)
	}
	var routes upstream.Routes
	for _, private := range c.Private {
		server, err := c.NewServer(deps, string(private.Upstream), private.Token, private.TokenFile)
		if err != nil {
			return nil, fmt.Errorf("[[%s.private]]: %w", id, err)
		}
		// Many private registries redirect requests for unknown packages to the public one.
		server = server.WithDeniedOrigins(public.BuildURL(""), defaultURL)
		routes = append(routes, &upstream.Route{Server: server, Source: c.protocol.NewSource(server), Names: private.Names, MinAge: (*time.Duration)(private.MinAge)})
	}
	routes = append(routes, &upstream.Route{Server: public, Source: c.protocol.NewSource(public)})
	return &Backend{Routes: routes, NewHandler: c.protocol.NewHandler}, nil
}

// NewServer returns the upstream at rootURL, which receives token or else the content of the file at tokenPath.
func (c *RegistryConfig) NewServer(deps BackendDeps, rootURL, token string, tokenPath config.Path) (*upstream.Server, error) {
	formatAuthorization := func(token string) string {
		if token == "" {
			return ""
		}
		return c.protocol.FormatAuthorization(token)
	}
	server, err := deps.Client.NewServer(rootURL, formatAuthorization(token))
	if err != nil || token != "" || tokenPath == "" {
		return server, err
	}
	file, err := openTokenFile(tokenPath, deps.Failures)
	if err != nil {
		return nil, err
	}
	return server.WithAuthorizationSource(func() string { return formatAuthorization(file.readToken()) }), nil
}
