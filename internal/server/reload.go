package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"

	"offing/internal/config"
	"offing/internal/ecosystem"
	"offing/internal/lib/textfile"
	"offing/internal/server/httpapi"
	"offing/internal/server/identity"
	"offing/registry"
	"offing/registry/policy"
	"offing/registry/upstream"
)

// loadAccess builds the reloadable part of cfg, and reads its TLS certificate.
func loadAccess(cfg *Config) (*httpapi.Access, error) {
	rings := cfg.GetAllRings()
	oidc, err := identity.NewPolicy(cfg.OIDC, rings)
	if err != nil {
		return nil, err
	}
	access := &httpapi.Access{
		Rings: rings, OIDCRules: oidc.Rules, OIDC: oidc,
		AnonymousCaller: registry.Caller{Name: registry.Anonymous, Ring: rings[cmp.Or(cfg.Anonymous, policy.DefaultRing)]},
		AllowAnonymous:  cfg.Anonymous != "" || cfg.IsSingleUser(),
		UserHeader:      http.CanonicalHeaderKey(cfg.Proxy.UserHeader),
		ViewerRing:      rings[cfg.Proxy.Ring],
	}
	if access.AllowAnonymous {
		access.AnonymousCaller.Rights = access.AnonymousCaller.Ring.Can &^ policy.Granting
	}
	if cfg.IsSingleUser() {
		access.AnonymousCaller.Rights |= policy.Audit
		access.AnonymousCaller.WithheldRights = policy.Granting // The user can read the admin token's file.
	}
	for _, network := range cfg.Proxy.Trusted {
		access.TrustedProxies = append(access.TrustedProxies, network.GetPrefix())
	}
	if cfg.TLS.Cert == "" {
		return access, nil
	}
	chain, err := textfile.ReadText(string(cfg.TLS.Cert))
	if err != nil {
		return nil, fmt.Errorf("tls.cert: %w", err)
	}
	key, err := textfile.ReadText(string(cfg.TLS.Key))
	if err != nil {
		return nil, fmt.Errorf("tls.key: %w", err)
	}
	certificate, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return nil, fmt.Errorf("tls.cert and tls.key must be a certificate and its key, in PEM: %w", err)
	}
	access.Certificate = &certificate
	return access, nil
}

// getRings returns the rings of the current configuration, by name.
func (s *Server) getRings() map[string]*policy.Ring { return s.access.Load().Rings }

func (s *Server) listRings() []*policy.Ring { return slices.Collect(maps.Values(s.getRings())) }

// getConfig returns the configuration that was loaded last.
func (s *Server) getConfig() *Config { return cmp.Or(s.reloadedConfig.Load(), s.opts.Config) }

// CheckFiles reads the files that c names, as a start would. It opens no store and contacts no server.
func (c *Config) CheckFiles() error {
	_, accessErr := loadAccess(c)
	_, namesErr := c.readPopularNames()
	client, err := c.NewHTTPClient("")
	if err != nil {
		return errors.Join(accessErr, namesErr, err)
	}
	defer client.Close()
	errs := []error{accessErr, namesErr}
	for _, descriptor := range c.descriptors {
		errs = append(errs, c.Backends[descriptor.ID].CheckFiles(ecosystem.BackendDeps{Client: client}))
	}
	return errors.Join(errs...)
}

// ReloadConfig applies the policy, the access settings, the certificate and the private upstreams that load returns, and
// records the outcome in the audit log. It changes nothing if load fails, a file cannot be read, or a changed key
// requires a restart. It must not be called concurrently.
func (s *Server) ReloadConfig(ctx context.Context, load func() (*Config, error)) error {
	previous := s.getConfig()
	cfg, err := load()
	if err == nil {
		err = s.applyConfig(ctx, cfg)
	}
	if err != nil {
		s.recordPolicyEvent("failed", "the reload failed, and the policy is unchanged: "+err.Error())
		return err
	}
	s.recordPolicyEvent("reload", cfg.GetSharedPolicy().formatChanges(previous.GetSharedPolicy()))
	return nil
}

func (s *Server) applyConfig(ctx context.Context, cfg *Config) error {
	keys := config.ListRestartKeys(s.opts.Config.ListSections(), cfg.ListSections())
	if s.opts.Config.GetScheme() != cfg.GetScheme() {
		keys = append(keys, "tls")
	}
	if len(keys) > 0 {
		return fmt.Errorf("changing %q requires a restart", keys)
	}
	access, err := loadAccess(cfg)
	if err != nil {
		return err
	}
	routes := make([]upstream.Routes, len(s.protocols))
	for i, descriptor := range s.protocols {
		if section := cfg.Backends[descriptor.ID]; section.HasPrivateUpstream() {
			built, err := section.NewBackend(ctx, s.newBackendDeps(descriptor))
			if err != nil {
				return err
			}
			routes[i] = built.Routes
		}
	}
	// The access settings come first, because a private upstream ends single-user mode.
	s.access.Store(access)
	for i, b := range s.backends {
		b.routes.ReplacePrivate(routes[i])
	}
	s.reloadedConfig.Store(cfg)
	return nil
}

// getHookSection calls GetHookSection of the current configuration.
func (s *Server) getHookSection(ring string) (any, error) {
	if cfg := s.getConfig(); cfg.GetHookSection != nil {
		return cfg.GetHookSection(ring)
	}
	return struct{}{}, nil
}
