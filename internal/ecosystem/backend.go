package ecosystem

import (
	"context"
	"log/slog"
	"time"

	"offing/internal/config"
	"offing/internal/lib/failure"
	"offing/registry"
	"offing/registry/osv"
	"offing/registry/policy"
	"offing/registry/upstream"
	"offing/storage"
)

// BackendConfig is an ecosystem's section of the configuration file, whose key is the ecosystem's ID. It is a pointer
// to a struct with toml tags, and may also implement config.ConditionalDefaulter.
type BackendConfig interface {
	config.Validator
	// HasPrivateUpstream reports whether the backend serves private packages. If so, even a mirror on loopback
	// requires a token.
	HasPrivateUpstream() bool
	// CheckFiles reads the files that the section names. deps has only a Client.
	CheckFiles(deps BackendDeps) error
	// NewBackend builds the backend without contacting upstream. ctx applies only to this call. If the section has a
	// private upstream, each reload calls it again, and uses only the private routes of the result.
	NewBackend(ctx context.Context, deps BackendDeps) (*Backend, error)
}

// BackendDeps are the services and the global configuration that the server provides to a backend.
type BackendDeps struct {
	Client *upstream.Client
	Store  *storage.Store
	Log    *slog.Logger
	Now    func() time.Time
	// Refresh, AdvisoryRefresh and MaxIndexSize are the values of refresh, osv.refresh and limits.index.
	Refresh, AdvisoryRefresh time.Duration
	MaxIndexSize             int64
	// AdvisoriesOff is true if osv.source is "off".
	AdvisoriesOff bool
	// ListRings returns the rings of the current configuration.
	ListRings func() []*policy.Ring
	// RaiseAlert sends an alert once per key, across all replicas. version may be empty. It does not block.
	RaiseAlert func(key, text, version string)
	// Failures receives the failures that an operator must know about.
	Failures *failure.Tracker
	// NotifyAdvisoriesChanged schedules an exposure check after Backend.Advisories has changed. It does not block.
	NotifyAdvisoriesChanged func()
}

// Backend is the server side of one ecosystem.
type Backend struct {
	// Routes must end with the public upstream.
	Routes upstream.Routes
	// NewHandler returns the ecosystem's HTTP handler, which must select upstreams from the table and not from Routes. The server calls it once, before Run.
	NewHandler func(registry.Repository, *upstream.RouteTable) registry.Handler
	// Advisories replaces OSV for this ecosystem, unless it is nil.
	Advisories *Advisories
	// Threshold, unless it is nil, replaces the advisory threshold of every ring.
	Threshold *policy.Threshold
	// Run does background work until its context is canceled. It may be nil.
	Run func(context.Context)
	// ListStatuses returns the backend's dashboard rows for a ring. It may be nil.
	ListStatuses func(*policy.Ring) []ComponentStatus
}

// Advisories is an ecosystem's own advisory feed.
type Advisories struct {
	// GetAdvisories has the contract of mirror.Ecosystem.GetAdvisories, and is used for verdicts.
	GetAdvisories func() (index *osv.Index, freshUntil time.Time, err error)
	// GetIndex returns the loaded advisories, or nil, for exposure queries.
	GetIndex func() (*osv.Index, error)
	// GetShrunkError and AcceptExport have the contracts of the osv.Feed methods with these names.
	GetShrunkError func() *osv.ShrunkError
	AcceptExport   func(ctx context.Context, accepted *osv.ShrunkError) error
}
