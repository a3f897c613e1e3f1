package gomod

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/mod/sumdb/note"

	"offing/internal/config"
	"offing/internal/config/ringconfig"
	"offing/internal/ecosystem"
	"offing/registry"
	"offing/registry/policy"
	"offing/registry/upstream"
)

// publicKeySuffix follows the name in the Ed25519 verifier key of the public checksum database.
const publicKeySuffix = "+033de0ae+Ac4zctda0e5eza+HJyk9SxEdh+s3Ux18htTTAD8OuAn8"

var registryProtocol = ecosystem.RegistryProtocol{
	Descriptor:          Protocol,
	NewSource:           func(server *upstream.Server) registry.MetadataSource { return &source{server: server} },
	FormatAuthorization: func(token string) string { return "Bearer " + token },
}

// backendConfig is the [go] section.
type backendConfig struct {
	ecosystem.RegistryConfig
	// Index is the URL of the module index feed, "off", or empty for the public feed.
	Index string `toml:"index"`
	// SumDB has the syntax of GOSUMDB. It is empty for the public checksum database.
	SumDB string           `toml:"sumdb"`
	Block ringconfig.Block `toml:"block"`
}

func newConfig() ecosystem.BackendConfig {
	return &backendConfig{RegistryConfig: registryProtocol.NewRegistryConfig(), Block: ringconfig.Block(policy.BlockCritical)}
}

func isOff(value string) bool { return strings.EqualFold(value, config.Off) }

// Validate implements ecosystem.BackendConfig.
func (c *backendConfig) Validate() error {
	if c.Index != "" && !isOff(c.Index) {
		if err := new(config.URL).UnmarshalText([]byte(c.Index)); err != nil {
			return config.NewKeyError("go.index", "", `%w, or write "off"`, err)
		}
	}
	if !isOff(c.SumDB) {
		verifier, _, err := c.parseSumDB()
		if err != nil {
			return config.NewKeyError("go.sumdb", "", "%w", err)
		}
		// Record numbers date a version only if the database logs what the feed lists, when the feed lists it.
		if verifier.Name() != getPublicHost("sum") && c.Index == "" {
			return config.NewKeyError("go.sumdb", "", `the public feed cannot date the records of another checksum database; set go.index to that database's feed, or to "off"`)
		}
	}
	return c.RegistryConfig.Validate()
}

// parseSumDB returns the verifier of the checksum database, and its URL if c.SumDB has one.
func (c *backendConfig) parseSumDB() (verifier note.Verifier, address string, err error) {
	publicName := getPublicHost("sum")
	key, address, _ := strings.Cut(strings.Join(strings.Fields(cmp.Or(c.SumDB, publicName)), " "), " ")
	if key == publicName {
		key += publicKeySuffix
	}
	if verifier, err = note.NewVerifier(key); err != nil {
		return nil, "", fmt.Errorf(`%w; write "VERIFIER-KEY URL" as in GOSUMDB, or "off"`, err)
	}
	if address != "" {
		err = new(config.URL).UnmarshalText([]byte(address))
	}
	return verifier, address, err
}

// NewBackend implements ecosystem.BackendConfig.
func (c *backendConfig) NewBackend(ctx context.Context, deps ecosystem.BackendDeps) (*ecosystem.Backend, error) {
	backend, err := c.RegistryConfig.NewBackend(ctx, deps)
	if err != nil {
		return nil, err
	}
	routes := backend.Routes
	addRelatedPatterns(routes)
	public := routes.GetPublic().Source.(*source)
	if !isOff(c.SumDB) {
		if public.checksums, err = c.newChecksumDB(deps, public.server); err != nil {
			return nil, fmt.Errorf("go.sumdb: %w", err)
		}
	}
	if !isOff(c.SumDB) && !isOff(c.Index) {
		root := strings.TrimSuffix(cmp.Or(c.Index, "https://"+getPublicHost("index")), "/")
		if !strings.HasSuffix(root, "//"+feedPath) {
			root = strings.TrimSuffix(root, "/"+feedPath)
		}
		feed, err := deps.Client.NewServer(root, "")
		if err != nil {
			return nil, fmt.Errorf("go.index: %w", err)
		}
		public.timeline = newTimeline(deps, feed, public.checksums)
	}
	backend.Threshold = new(policy.Threshold(c.Block))
	backend.NewHandler = func(repo registry.Repository, table *upstream.RouteTable) registry.Handler {
		return &handler{repo, table, public.checksums}
	}
	return backend, nil
}

func (c *backendConfig) newChecksumDB(deps ecosystem.BackendDeps, proxy *upstream.Server) (*checksumDB, error) {
	verifier, address, err := c.parseSumDB()
	if err != nil {
		return nil, err
	}
	if address != "" {
		proxy = nil
	}
	direct, err := deps.Client.NewServer(cmp.Or(address, "https://"+verifier.Name()), "")
	return newChecksumDB(verifier, direct, proxy, deps.Now), err
}

// addRelatedPatterns extends each private route to the paths below its patterns and to their literal prefixes. The go
// command requests every prefix of an import path, and none of these may reach the public upstream.
func addRelatedPatterns(routes upstream.Routes) {
	for _, route := range routes {
		patterns := route.Names
		for _, pattern := range patterns {
			route.Names = append(slices.Clip(route.Names), pattern+"/*")
		}
	}
	for _, route := range routes {
		for _, pattern := range route.Names {
			literal, _, _ := strings.Cut(pattern, "*")
			for prefix := path.Dir(literal); prefix != "." && prefix != "/"; prefix = path.Dir(prefix) {
				if !routes.SelectRoute(Protocol, prefix).IsPrivate() {
					route.Names = append(route.Names, prefix)
				}
			}
		}
	}
}
