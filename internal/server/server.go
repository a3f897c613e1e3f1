// Package server constructs a mirror from its configuration, and manages its lifecycle. Its subpackages implement the
// services and the HTTP layer.
package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"offing/internal/lib/failure"
	"offing/internal/server/alert"
	"offing/internal/server/approval"
	"offing/internal/server/audit"
	"offing/internal/server/dashboard"
	"offing/internal/server/exposure"
	"offing/internal/server/httpapi"
	"offing/internal/server/identity"
	"offing/internal/server/rules"
	"offing/internal/server/runs"
	"offing/registry"
	"offing/registry/mirror"
	"offing/registry/osv"
	"offing/registry/policy"
	"offing/registry/query"
	"offing/registry/upstream"
	"offing/storage"
	"offing/storage/retention"
	"offing/storage/s3"
)

const (
	advisoryLoadTimeout = 5 * time.Second
	flushTimeout        = 30 * time.Second
)

// Options configure a Server. Only Config is required.
type Options struct {
	Config  *Config
	Now     func() time.Time
	Log     *slog.Logger
	Version string
	// AdminToken is a token with every right. If it is empty and the store has never had one, New generates one and
	// writes it to Config.AdminTokenFile.
	AdminToken string
	// IsEmbedded is true for the mirror of one `offing run`. It generates no admin token, and does not count as a replica
	// whose policy must agree with the others.
	IsEmbedded bool
	// Progress is passed to osv.Options.Progress.
	Progress func(ecosystem string, done, total int64)
}

// Server is a mirror with its services. The fields are listed in construction order, and each component depends only
// on earlier ones.
type Server struct {
	opts      Options
	protocols []*registry.Descriptor
	metrics   *prometheus.Registry
	failures  *failure.Tracker
	access    atomic.Pointer[httpapi.Access]
	client    *upstream.Client
	store     *storage.Store

	popularNames map[string][]string // by ecosystem ID

	// reloadedConfig is nil until ReloadConfig has succeeded.
	reloadedConfig atomic.Pointer[Config]

	retentionClock *retention.Clock
	changeLog      *rules.ChangeLog
	auditLog       *audit.Log
	alerts         *alert.Sender
	exposureQueue  exposure.Queue
	feed           *osv.Feed // nil if advisories are off
	mirror         *mirror.Mirror
	queries        *query.Service
	backends       []*backend // parallel to protocols

	identity  *identity.Service
	runs      *runs.Service
	approvals *approval.Service
	monitor   *exposure.Monitor
	http      *httpapi.Server
}

// New opens the store and constructs the server. ctx applies only to this call. If New succeeds, the caller must call
// Serve exactly once, which releases the server's resources.
func New(ctx context.Context, opts Options) (_ *Server, err error) {
	if opts.Now == nil {
		opts.Now = time.Now
	}
	opts.Log = cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	cfg, s := opts.Config, &Server{opts: opts, protocols: opts.Config.descriptors, metrics: prometheus.NewRegistry(), failures: &failure.Tracker{}}
	access, err := loadAccess(cfg)
	if err != nil {
		return nil, err
	}
	s.access.Store(access)
	if s.popularNames, err = cfg.readPopularNames(); err != nil {
		return nil, err
	}
	if s.client, err = cfg.NewHTTPClient(opts.Version); err != nil {
		return nil, err
	}
	if s.store, err = s3.OpenStore(ctx, cfg.GetStoreOptions(s.client, opts.Log)); err != nil {
		s.client.Close()
		return nil, fmt.Errorf("storage = %q: %w", cfg.Storage, err)
	}
	if err := s.buildComponents(ctx); err != nil {
		defer s.client.Close()
		closeCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
		defer cancel()
		return nil, errors.Join(err, s.store.Close(closeCtx))
	}
	if !opts.IsEmbedded && s.changeLog.NeedsRootToken() {
		s.createRootToken(ctx, cfg.AdminTokenFile)
	}
	return s, nil
}

// buildComponents constructs everything that depends on the store. It starts no background work.
func (s *Server) buildComponents(ctx context.Context) (err error) {
	cfg, now, log := s.opts.Config, s.opts.Now, s.opts.Log
	if s.retentionClock, err = retention.OpenClock(ctx, s.store.Objects, now); err != nil {
		return err
	}
	s.changeLog, err = rules.OpenChangeLog(ctx, rules.Options{
		Store: s.store, AdminSecret: s.opts.AdminToken, Now: now, Clock: s.retentionClock, Log: log, Failures: s.failures,
	})
	if err != nil {
		return err
	}
	spoolDirectory := ""
	if s.store.StateDir != "" {
		spoolDirectory = filepath.Join(s.store.StateDir, "audit")
	}
	s.auditLog = audit.Open(audit.Options{
		SpoolDirectory: spoolDirectory,
		Store:          s.store.Objects,
		GetActivity:    s.store.GetActivity,
		Protocols:      s.protocols,
		Retention:      time.Duration(cfg.Audit.Retention),
		RetentionClock: s.retentionClock,
		Quota:          int64(cfg.Audit.Quota),
		Failures:       s.failures,
		Secrets:        []string{s.opts.AdminToken, cfg.Webhook.URL, cfg.Webhook.Secret},
		Now:            now, Log: log, Metrics: s.metrics,
	})
	s.alerts = alert.New(alert.Options{
		Store:     s.store.Objects,
		NewSignal: s.store.NewSignal,
		StoreErr:  s.store.Err,
		Webhook: alert.Webhook{
			URL: cfg.Webhook.URL, Secret: cfg.Webhook.Secret,
			Transport: s.client.NewPlainClient().Transport, UserAgent: "offing/" + cmp.Or(s.opts.Version, "dev"),
		},
		RecordEvents:     s.auditLog.AddEvents,
		GetRetentionTime: s.retentionClock.GetEarliestNow,
		Retention:        time.Duration(cfg.Audit.Retention),
		Now:              now, Log: log, Metrics: s.metrics,
	})
	s.alerts.WatchFailures(s.failures)
	s.feed = s.newFeed()
	s.mirror = mirror.New(mirror.Options{
		Store:             s.store,
		GetRuleSet:        s.changeLog.GetRuleSet,
		ReloadSharedState: s.reloadSharedState,
		Observer:          s.auditLog,
		OnRemoval:         s.exposureQueue.AddRemovedVersion,
		OnSuspicious:      s.raiseSuspicionAlert,
		GetDefaultRing:    func() *policy.Ring { return s.getRings()[policy.DefaultRing] },
		RefreshInterval:   time.Duration(cfg.Refresh),
		Limits:            mirror.Limits{Index: int64(cfg.Limits.Index), File: int64(cfg.Limits.File), Memory: int64(cfg.Limits.Memory), Fetches: int64(cfg.Limits.Fetches), Revalidations: int(cfg.Limits.Revalidations)},
		Now:               now, Log: log, Metrics: s.metrics, Failures: s.failures,
	})
	s.queries = query.New(s.mirror)
	var sources []exposure.Source
	for _, p := range s.protocols {
		b, err := s.openBackend(ctx, p)
		if err != nil {
			return err
		}
		s.backends, sources = append(s.backends, b), append(sources, b.advisories)
	}
	s.identity = &identity.Service{
		GetPolicy: func() *identity.Policy { return s.access.Load().OIDC },
		Transport: s.client.NewPlainClient().Transport, Store: s.store.Objects, Failures: s.failures, Log: log, Now: now,
	}
	s.runs = &runs.Service{
		Store: s.store.Objects, AuditLog: s.auditLog, RaiseAlert: s.alerts.RaiseAlert,
		Retention: time.Duration(cfg.Audit.TranscriptRetention), GetRetentionTime: s.retentionClock.GetEarliestNow, Log: log,
	}
	s.approvals = &approval.Service{
		RequiresSecondPerson: func() bool { return bool(s.getConfig().Approval.RequireSecondPerson) }, OnBlock: s.exposureQueue.AddBlock,
		ChangeLog: s.changeLog, Planner: s.queries, Protocols: s.protocols, GetRings: s.getRings,
		CommitEvents: s.auditLog.CommitEvents, RaiseAlert: s.alerts.RaiseAlert, Failures: s.failures, Now: now,
	}
	s.monitor = &exposure.Monitor{
		Finder: exposure.NewFinder(s.auditLog, sources), Queue: &s.exposureQueue, Store: s.store.Objects, GetRings: s.getRings,
		ExplainVersion: s.queries.ExplainVersion, RaiseAlert: s.alerts.RaiseAlert, RequestFix: s.approvals.RequestFix,
		Now: now, Log: log,
	}
	s.registerMetrics()
	s.http, err = s.newHTTPServer()
	return err
}

// reloadSharedState loads the rules and advisories that other replicas have stored.
func (s *Server) reloadSharedState(ctx context.Context) error {
	err := s.changeLog.ReloadIfChanged(ctx)
	if s.feed != nil {
		err = errors.Join(err, s.feed.ReloadIfChanged(ctx))
	}
	return err
}

func (s *Server) newHTTPServer() (*httpapi.Server, error) {
	cfg := s.opts.Config
	var mounts []httpapi.Mount
	publicUpstreams := map[string]string{}
	for i, p := range s.protocols {
		mounts = append(mounts, httpapi.Mount{Descriptor: p, Handler: s.backends[i].handler})
		publicUpstreams[p.ID] = s.backends[i].Routes.GetPublic().Server.BuildURL("")
	}
	pages := &dashboard.Dashboard{
		Queries:             s.queries,
		Protocols:           s.protocols,
		Approvals:           s.approvals,
		AuditLog:            s.auditLog,
		Finder:              s.monitor.Finder,
		Identity:            s.identity,
		Runs:                s.runs,
		Feed:                s.feed,
		FeedRefresh:         time.Duration(cfg.OSV.Refresh),
		StoreErr:            s.store.Err,
		Failures:            s.failures,
		ListBackendStatuses: s.listBackendStatuses,
		Now:                 s.opts.Now,
	}
	return httpapi.New(httpapi.Options{
		Mounts: mounts,
		Services: &httpapi.Services{
			Protocols: s.protocols, Queries: s.queries, Approvals: s.approvals,
			AuditLog: s.auditLog, Exposure: s.monitor.Finder, PublicUpstreams: publicUpstreams,
			Identity:         s.identity,
			Runs:             s.runs,
			GetHookSection:   s.getHookSection,
			AcceptAdvisories: s.acceptAdvisories,
		},
		Pages:          pages.GetRoutes(),
		GetAccess:      s.access.Load,
		ChangeLog:      s.changeLog,
		CheckReadiness: s.checkReadiness,
		IsOwnRequest:   s.client.IsOwnRequest,
		PublicURL:      string(cfg.PublicURL),
		IsLoopback:     cfg.Listen.IsLoopback(),
		MaxRequests:    int64(cfg.Limits.Requests),
		MaxBodySize:    int64(cfg.Limits.Body),
		StallTimeout:   time.Duration(cfg.Limits.Stall),
		StopDelay:      cfg.GetStopDelay(),
		Failures:       s.failures,
		Metrics:        s.metrics,
		Log:            s.opts.Log,
	})
}

// Serve handles requests and runs the background work until ctx is done. It then waits for the requests in progress,
// flushes pending writes, and closes the store.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	// Requests in progress depend on the background work, so it continues after ctx is done.
	backgroundCtx, stopBackground := context.WithCancel(context.WithoutCancel(ctx))
	var startup sync.WaitGroup
	if s.feed != nil {
		// Connections wait in the listener's backlog until the stored advisories are loaded. Otherwise a load balancer
		// without a readiness probe would forward 503 responses.
		startup.Go(func() {
			loadCtx, cancel := context.WithTimeout(ctx, advisoryLoadTimeout)
			defer cancel()
			_ = s.feed.Reload(loadCtx) // Run retries, and logs the error.
		})
	}
	s.auditLog.StartWriter(backgroundCtx)
	var workers sync.WaitGroup
	if !s.opts.IsEmbedded {
		s.recordStart(ctx)
		workers.Go(func() { s.watchPolicy(backgroundCtx) })
	}
	for _, run := range []func(context.Context){s.changeLog.Run, s.auditLog.Run, s.alerts.Run, s.mirror.Run, s.approvals.Run, s.monitor.Run, s.identity.Run, s.runs.Run} {
		workers.Go(func() { run(backgroundCtx) })
	}
	workers.Go(func() { s.retentionClock.Run(backgroundCtx, s.failures) })
	for _, b := range s.backends {
		if b.Run != nil {
			workers.Go(func() { b.Run(backgroundCtx) })
		}
	}
	if startup.Wait(); s.feed != nil {
		workers.Go(func() { s.feed.Run(backgroundCtx) })
	}
	err := s.http.Serve(ctx, listener)
	stopBackground()
	workers.Wait()

	flushCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
	defer cancel()
	defer s.client.Close()
	if s.store.Err() == nil {
		_ = s.changeLog.SaveLastUses(flushCtx) // Only the times in `offing token list` depend on it.
	}
	// Each component can write to the next: a removal raises an alert, and an alert adds an audit event.
	return errors.Join(err, s.mirror.Close(flushCtx), s.monitor.Close(flushCtx), s.alerts.Close(flushCtx), s.auditLog.Close(flushCtx), s.store.Close(flushCtx))
}
