package maven

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"offing/internal/config"
	"offing/internal/config/ringconfig"
	"offing/internal/ecosystem"
	"offing/registry"
	"offing/registry/policy"
	"offing/registry/upstream"
)

// backendConfig is the [maven] section.
type backendConfig struct {
	ecosystem.RegistryConfig
	// Block replaces osv.block, because Maven's own default plugins need versions with advisories of high severity.
	Block ringconfig.Block `toml:"block"`
	// Replaces are further URLs under which builds declare the default repository.
	Replaces     []config.URL                `toml:"replaces"`
	Repositories map[string]repositoryConfig `toml:"repositories"`
}

// repositoryConfig is a [maven.repositories.NAME] table: a further public repository.
type repositoryConfig struct {
	Upstream  config.URL   `toml:"upstream"`
	Token     string       `toml:"token"`
	TokenFile config.Path  `toml:"token_file"`
	Replaces  []config.URL `toml:"replaces"`
	// Names are the patterns of the packages that the default route also takes from this repository.
	Names []string `toml:"names"`
}

func newConfig() ecosystem.BackendConfig {
	protocol := ecosystem.RegistryProtocol{
		Descriptor: Protocol,
		NewSource:  func(server *upstream.Server) registry.MetadataSource { return &source{server: server} },
		FormatAuthorization: func(token string) string {
			if user, password, ok := strings.Cut(token, ":"); ok {
				return upstream.FormatBasicAuth(user, password)
			}
			return "Bearer " + token
		},
	}
	return &backendConfig{RegistryConfig: protocol.NewRegistryConfig(), Block: ringconfig.Block(policy.BlockCritical)}
}

// Validate implements ecosystem.BackendConfig.
func (c *backendConfig) Validate() error {
	for _, name := range slices.Sorted(maps.Keys(c.Repositories)) {
		key, repository := "maven.repositories."+name, c.Repositories[name]
		if !isRepositoryName(name) {
			return config.NewKeyError(key, "", `a repository's name has only lower-case letters, digits, "-" and "_"`)
		}
		if repository.Upstream == "" {
			return config.NewKeyError(key, "", "set upstream to the repository's root URL")
		}
		for _, pattern := range repository.Names {
			if err := validatePattern(pattern); err != nil || !strings.ContainsAny(pattern, ":*") {
				return config.NewKeyError(key+".names", pattern, `write GROUP:ARTIFACT with * as a wildcard, as in "org.example:*" or "org.example.*"`)
			}
		}
	}
	return c.RegistryConfig.Validate()
}

// CheckFiles implements ecosystem.BackendConfig.
func (c *backendConfig) CheckFiles(deps ecosystem.BackendDeps) error {
	_, err := c.NewBackend(context.Background(), deps)
	return err
}

// NewBackend implements ecosystem.BackendConfig.
func (c *backendConfig) NewBackend(ctx context.Context, deps ecosystem.BackendDeps) (*ecosystem.Backend, error) {
	backend, err := c.RegistryConfig.NewBackend(ctx, deps)
	if err != nil {
		return nil, err
	}
	h := &handler{}
	public, privateRoutes := backend.Routes.GetPublic(), backend.Routes[:len(backend.Routes)-1]
	h.addLocations(public, append([]config.URL{config.URL(Protocol.GetDefaultUpstream())}, c.Replaces...))
	var furtherRoutes upstream.Routes
	for _, name := range slices.Sorted(maps.Keys(c.Repositories)) {
		repository := c.Repositories[name]
		server, err := c.NewServer(deps, string(repository.Upstream), repository.Token, repository.TokenFile)
		if err != nil {
			return nil, fmt.Errorf("[maven.repositories.%s]: %w", name, err)
		}
		route := &upstream.Route{Server: server, Source: &source{server, name}, Qualifier: name + "/", AssignedNames: repository.Names}
		furtherRoutes, h.locations = append(furtherRoutes, route), append(h.locations, location{route.Qualifier, route})
		h.addLocations(route, repository.Replaces)
		for _, private := range privateRoutes {
			private.Server = private.Server.WithDeniedOrigins(server.BuildURL(""))
			private.Source = &source{server: private.Server}
		}
	}
	backend.Routes, backend.Threshold = slices.Concat(privateRoutes, furtherRoutes, upstream.Routes{public}), new(policy.Threshold(c.Block))
	backend.NewHandler = func(repo registry.Repository, routes *upstream.RouteTable) registry.Handler {
		h.repo, h.routes = repo, routes
		return h
	}
	return backend, nil
}

// addLocations makes the upstream URL of route, and each of otherURLs, select it.
func (h *handler) addLocations(route *upstream.Route, otherURLs []config.URL) {
	for _, rootURL := range append([]config.URL{config.URL(route.Server.BuildURL(""))}, otherURLs...) {
		h.locations = append(h.locations, location{formatLocationPrefix(string(rootURL)), route})
	}
}

// formatLocationPrefix returns the host, port and path of rootURL, which must be valid, as the Gradle init script does.
func formatLocationPrefix(rootURL string) string {
	u, err := url.Parse(rootURL)
	if err != nil {
		return rootURL
	}
	return strings.ToLower(u.Host) + strings.TrimRight(u.Path, "/") + "/"
}
