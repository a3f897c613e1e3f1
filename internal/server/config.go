package server

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/adrg/xdg"

	"offing/internal/config"
	"offing/internal/config/ringconfig"
	"offing/internal/ecosystem"
	"offing/internal/lib/textfile"
	"offing/internal/server/audit"
	"offing/internal/server/identity"
	"offing/registry"
	"offing/registry/policy"
	"offing/registry/upstream"
	"offing/storage"
)

// Config is the server's configuration. ReloadConfig can change only the fields that are tagged reload:"true".
type Config struct {
	ringconfig.Config

	Listen    config.Address   `toml:"listen"`
	PublicURL config.PublicURL `toml:"public_url"`
	Storage   config.Location  `toml:"storage"`
	Refresh   config.Interval  `toml:"refresh"`
	// StorageID, unless empty, is the ID that the store must have.
	StorageID string `toml:"storage_id"`
	// StateDir holds this machine's records of the stores that it has used.
	StateDir config.Path `toml:"state_dir"`
	// Anonymous is the ring of callers with no token.
	Anonymous string        `toml:"anonymous" reload:"true"`
	CAFiles   []config.Path `toml:"ca_files"`
	// AdminTokenFile is the file to which the first token is written.
	AdminTokenFile config.Path `toml:"admin_token_file"`

	TLS     TLSConfig     `toml:"tls" reload:"true"`
	Proxy   ProxyConfig   `toml:"proxy" reload:"true"`
	S3      S3Config      `toml:"s3"`
	Limits  LimitsConfig  `toml:"limits"`
	Audit   AuditConfig   `toml:"audit"`
	Webhook WebhookConfig `toml:"webhook"`

	OIDC     []identity.IssuerConfig `toml:"oidc" reload:"true"`
	Approval ApprovalConfig          `toml:"approval" reload:"true"`

	// GetHookSection returns the [hook] section with only the rules of a ring, which the API sends to `offing run`. The
	// server does not interpret it. Nil means that there are no rules.
	GetHookSection func(ring string) (any, error)
	// HookSection points to the whole [hook] section, which is part of the shared policy. It may be nil.
	HookSection any

	// Backends has the section of each ecosystem, by ID.
	Backends    map[string]ecosystem.BackendConfig
	descriptors []*registry.Descriptor
}

// TLSConfig is the [tls] section: the paths of PEM files, which are read again on reload.
type TLSConfig struct {
	Cert config.Path `toml:"cert"`
	Key  config.Path `toml:"key"`
}

// ProxyConfig is the [proxy] section: the reverse proxies in front of the server.
type ProxyConfig struct {
	// Trusted are the addresses from which X-Forwarded-For and UserHeader are accepted.
	Trusted []Network `toml:"trusted"`
	// UserHeader is the header in which a single sign-on proxy sends the user name. Such a user is in Ring and has
	// read-only access.
	UserHeader string `toml:"user_header"`
	Ring       string `toml:"ring"`
}

// S3Config is the [s3] section. It applies if Config.Storage is an s3:// URL.
type S3Config struct {
	Endpoint config.URL  `toml:"endpoint"`
	CacheDir config.Path `toml:"cache_dir"`
}

// LimitsConfig is the [limits] section: size, concurrency and time limits.
type LimitsConfig struct {
	Index  config.Size `toml:"index"`
	File   config.Size `toml:"file"`
	Body   config.Size `toml:"body"`
	Memory config.Size `toml:"memory"`
	Cache  config.Size `toml:"cache"`

	Requests config.Count    `toml:"requests"`
	Fetches  config.Count    `toml:"fetches"`
	Stall    config.Interval `toml:"stall"`
	// Revalidations limits the background requests to upstreams, per second.
	Revalidations config.Count `toml:"revalidations"`
	// StopDelay is nil unless it is set; see Config.GetStopDelay.
	StopDelay *config.Duration `toml:"stop_delay"`
}

// AuditConfig is the [audit] section.
type AuditConfig struct {
	// Retention is how long audit events are kept.
	Retention config.Interval `toml:"retention"`
	// TranscriptRetention is how long uploaded transcripts are kept.
	TranscriptRetention config.Interval `toml:"transcript_retention"`
	// Quota is the number of bytes of its own text that a token may add to the audit log in a day.
	Quota config.Size `toml:"quota"`
}

// ApprovalConfig is the [approval] section.
type ApprovalConfig struct {
	// RequireSecondPerson makes every command that creates or extends an exception open a request instead.
	RequireSecondPerson config.Bool `toml:"require_second_person"`
}

// WebhookConfig is the [webhook] section. URL is a secret too, because services such as Slack put a token in its path.
type WebhookConfig struct {
	URL    string `toml:"url"`
	Secret string `toml:"secret"`
}

// Network is an IP address or a CIDR range, such as 10.0.0.0/8.
type Network string

// UnmarshalText implements encoding.TextUnmarshaler.
func (n *Network) UnmarshalText(text []byte) error {
	if *n = Network(text); !n.GetPrefix().IsValid() {
		return errors.New(`write an address or a range, such as "10.0.0.7" or "10.0.0.0/8"`)
	}
	return nil
}

// GetPrefix returns n as a prefix, or an invalid prefix if n does not parse.
func (n Network) GetPrefix() netip.Prefix {
	if addr, err := netip.ParseAddr(string(n)); err == nil {
		return netip.PrefixFrom(addr, addr.BitLen())
	}
	prefix, _ := netip.ParsePrefix(string(n))
	return prefix
}

// NewConfig returns the defaults of a server for ecosystems.
func NewConfig(ecosystems *ecosystem.Set) *Config {
	descriptors, backends := ecosystems.ListDescriptors(), map[string]ecosystem.BackendConfig{}
	for _, e := range ecosystems.ListEcosystems() {
		backends[e.Descriptor.ID] = e.NewConfig()
	}
	return &Config{
		Config:         *ringconfig.New(func(text string) (policy.Target, error) { return registry.ParseTarget(descriptors, text) }),
		Listen:         config.DefaultListen,
		Storage:        config.Location(filepath.Join(xdg.DataHome, "offing", "store")),
		StateDir:       config.Path(filepath.Join(xdg.StateHome, "offing", "server")),
		AdminTokenFile: config.Path(filepath.Join(xdg.DataHome, "offing", "admin-token")),
		Refresh:        config.Interval(5 * time.Minute),
		S3:             S3Config{CacheDir: config.Path(filepath.Join(xdg.CacheHome, "offing", "s3"))},
		Limits: LimitsConfig{
			Index: 256 << 20, File: 8 << 30, Body: 16 << 20, Memory: 256 << 20, Cache: 20 << 30,
			Requests: 10_000, Fetches: 4000, Revalidations: 35, Stall: config.Interval(2 * time.Minute),
		},
		Audit:       AuditConfig{Retention: config.Interval(400 * 24 * time.Hour), TranscriptRetention: config.Interval(30 * 24 * time.Hour), Quota: audit.DefaultQuota},
		Backends:    backends,
		descriptors: descriptors,
	}
}

// ListSections returns the arguments with which config.Load fills in c.
func (c *Config) ListSections() []config.Section {
	sections := []config.Section{{Value: c}}
	for _, descriptor := range c.descriptors {
		sections = append(sections, config.Section{Key: descriptor.ID, Value: c.Backends[descriptor.ID]})
	}
	return sections
}

// Validate implements config.Validator.
func (c *Config) Validate() error {
	return cmp.Or(c.Config.Validate(), c.validateOverrideEcosystems(), c.validateAnonymousRing(), c.TLS.validateKeyPair(), c.validateProxy(), c.Webhook.validateURL(),
		identity.ValidateConfig(c.OIDC, &c.Config))
}

func (c *Config) validateOverrideEcosystems() error {
	for _, override := range c.Overrides {
		for _, pattern := range override.Packages {
			if slices.ContainsFunc(c.descriptors, func(d *registry.Descriptor) bool { return d.HasSharedIndex && strings.HasPrefix(pattern, d.ID+":") }) {
				return config.NewKeyError("overrides.packages", pattern, "this ecosystem has one index for all packages, so they share the ring's min_age; remove the pattern")
			}
		}
	}
	return nil
}

func (c *Config) validateAnonymousRing() error {
	if c.Anonymous == "" {
		return nil
	}
	if ring, ok := c.GetRing(c.Anonymous); ok && ring.Can&policy.Granting != 0 {
		return config.NewKeyError("anonymous", c.Anonymous, "granting always needs a token; use a ring that has neither approve nor admin")
	}
	return c.ValidateRingName("anonymous", c.Anonymous)
}

func (t *TLSConfig) validateKeyPair() error {
	switch {
	case t.Cert != "" && t.Key == "":
		return config.NewKeyError("tls.cert", string(t.Cert), "set tls.key too")
	case t.Key != "" && t.Cert == "":
		return config.NewKeyError("tls.key", string(t.Key), "set tls.cert too")
	}
	return nil
}

func (c *Config) validateProxy() error {
	switch proxy := c.Proxy; {
	case proxy.UserHeader != "" && (len(proxy.Trusted) == 0 || proxy.Ring == ""):
		return config.NewKeyError("proxy.user_header", proxy.UserHeader, "set proxy.trusted to the proxy's address, and proxy.ring to the ring of its users")
	case proxy.Ring != "":
		return c.ValidateRingName("proxy.ring", proxy.Ring)
	}
	return nil
}

func (w *WebhookConfig) validateURL() error {
	if w.URL == "" {
		return nil
	}
	if parsed, err := url.Parse(w.URL); err != nil || parsed.Hostname() == "" || parsed.Scheme != "http" && parsed.Scheme != "https" {
		return config.NewKeyError("webhook.url", "", "write a URL that starts with https:// or http://, with any password percent-encoded")
	}
	return nil
}

// IsSingleUser reports whether the server listens on loopback and has no key set that implies other users. Such a
// server needs no token to install packages, open requests or read the audit log.
func (c *Config) IsSingleUser() bool {
	for _, backend := range c.Backends {
		if backend.HasPrivateUpstream() {
			return false
		}
	}
	return c.Listen.IsLoopback() && c.PublicURL == "" && len(c.Rings) == 0 && len(c.Proxy.Trusted) == 0 && len(c.OIDC) == 0
}

// ListWarnings describes the settings that turn a protection off.
func (c *Config) ListWarnings() []string {
	warnings := []string{}
	if c.OSV.Source == config.SourceOff {
		warnings = append(warnings, "advisories are off: only age is checked, and known malware is served once it reaches min_age")
	}
	if c.Mode == ringconfig.Report {
		warnings = append(warnings, "report mode: held and vulnerable versions are logged and served")
	}
	return warnings
}

// GetScheme returns the URL scheme of the server's own listener.
func (c *Config) GetScheme() string {
	if c.TLS.Cert != "" {
		return "https"
	}
	return "http"
}

// GetStopDelay returns how long the server keeps serving after shutdown begins, so that a load balancer can detect it.
// The default is zero on loopback, where there is usually no load balancer.
func (c *Config) GetStopDelay() time.Duration {
	switch {
	case c.Limits.StopDelay != nil:
		return time.Duration(*c.Limits.StopDelay)
	case c.Listen.IsLoopback():
		return 0
	default:
		return 5 * time.Second
	}
}

// NewHTTPClient returns a client for outbound requests that also trusts ca_files. The caller must close it.
func (c *Config) NewHTTPClient(version string) (*upstream.Client, error) {
	opts := upstream.Options{UserAgent: "offing/" + cmp.Or(version, "dev"), CACertificates: map[string][]byte{}}
	for _, file := range c.CAFiles {
		pem, err := textfile.ReadText(string(file))
		if err != nil {
			return nil, fmt.Errorf("ca_files: %w", err)
		}
		opts.CACertificates[string(file)] = pem
	}
	client, err := upstream.New(opts)
	if err != nil {
		return nil, fmt.Errorf("ca_files: %w", err)
	}
	return client, nil
}

// GetStoreOptions returns the options for storage.Open.
func (c *Config) GetStoreOptions(client *upstream.Client, log *slog.Logger) storage.Options {
	return storage.Options{
		Location: string(c.Storage), Endpoint: string(c.S3.Endpoint),
		ID: c.StorageID, StateDir: string(c.StateDir),
		CacheDir: string(c.S3.CacheDir), CacheSize: int64(c.Limits.Cache),
		HTTPClient: client.NewPlainClient(), Log: log,
	}
}
