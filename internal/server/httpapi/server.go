// Package httpapi is the mirror's HTTP layer. It limits, validates and authenticates requests, routes them to an
// ecosystem's handler, the JSON API or the dashboard, and maps errors to responses.
package httpapi

import (
	"context"
	"crypto/tls"
	"hash/maphash"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"offing/internal/lib/failure"
	"offing/internal/lib/flight"
	"offing/internal/server/rules"
	"offing/registry"
)

const (
	headerTimeout = 10 * time.Second
	bodyTimeout   = 2 * time.Minute
	idleTimeout   = 2 * time.Minute
	drainTimeout  = 30 * time.Second
	// acceptGracePeriod is the time that the last accepted connection has to send its request during shutdown.
	acceptGracePeriod = 250 * time.Millisecond
	maxHeaderSize     = 64 << 10
	maxHeaderCount    = 128
	// maxFrameSize is the smallest limit that HTTP/2 allows. A connection allocates a frame before it reads it.
	maxFrameSize = 16 << 10
)

// HandlerFunc writes a response, or returns an error without having written anything.
type HandlerFunc = func(http.ResponseWriter, *registry.Request) error

// Mount is an ecosystem's handler, which serves the paths below "/" + Descriptor.ID + "/". The handler may also
// implement RootPathMatcher, AnonymousPathMatcher and RelayedPathMatcher.
type Mount struct {
	Descriptor *registry.Descriptor
	Handler    registry.Handler
}

// RootPathMatcher is a handler whose clients request some paths without the mount's prefix.
type RootPathMatcher interface {
	// MatchesRootPath reports whether the handler serves path, which is relative to the server's root.
	MatchesRootPath(path string) bool
}

// AnonymousPathMatcher is a handler that serves some paths to callers that fail authentication.
type AnonymousPathMatcher interface {
	// IsAnonymousPath reports whether path, which is relative to the mount, is exempt from authorization.
	IsAnonymousPath(path string) bool
}

// RelayedPathMatcher is a handler that reads a request body or an uncached upstream response into memory for some paths.
type RelayedPathMatcher interface {
	// IsRelayedPath reports whether path, which is relative to the mount, counts against the caller's memory budget.
	IsRelayedPath(path string) bool
}

// Pages are the GET handlers of the dashboard. Their paths are "" or start with Prefix.
type Pages struct {
	Prefix string
	// PublicRoutes need no authentication.
	Routes, PublicRoutes map[string]HandlerFunc
	// ServeUnauthorized answers a browser that fails authentication, and ServeNotFound any other path below Prefix.
	ServeUnauthorized, ServeNotFound HandlerFunc
}

func (p *Pages) isPagePath(path string) bool {
	return path == "" || strings.HasPrefix(path+"/", p.Prefix)
}

// Options configure a Server. PublicURL, StopDelay and Failures are optional.
type Options struct {
	Mounts   []Mount
	Services *Services
	Pages    Pages

	// GetAccess returns the current access configuration. It is called for every request.
	GetAccess func() *Access
	ChangeLog *rules.ChangeLog
	// CheckReadiness returns an error while the mirror cannot serve packages. warning describes partial readiness.
	CheckReadiness func() (warning, err error)
	// IsOwnRequest reports whether this mirror's upstream client sent a request.
	IsOwnRequest func(*http.Request) bool

	// PublicURL is the root of generated links. If it is empty, they use the request's Host header.
	PublicURL string
	// IsLoopback is true if the server listens on loopback. It then rejects unknown host names.
	IsLoopback  bool
	MaxRequests int64
	MaxBodySize int64
	// StallTimeout limits the time that a client may take to read one chunk of a response.
	StallTimeout time.Duration
	// StopDelay is how long the server keeps serving after shutdown begins.
	StopDelay time.Duration

	Metrics  *prometheus.Registry
	Log      *slog.Logger
	Failures *failure.Tracker
}

// Server serves the mirror over HTTP.
type Server struct {
	opts     Options
	mounts   []*mount
	baseURLs *baseURLResolver
	// router serves every path that is not below a mount.
	router http.Handler

	conns             *connLimiter
	requests          requestLimiter
	memory            *memoryLimiter
	gate              pauseGate
	reloadWaiterCount atomic.Int32

	statusCounts statusCounts
	isStopping   atomic.Bool
	// hijacked counts the hijacked connections, for which http.Server.Shutdown does not wait.
	hijacked sync.WaitGroup
}

// New returns a server, and registers its metrics with opts.Metrics.
func New(opts Options) (*Server, error) {
	baseURLs, err := newBaseURLResolver(&opts)
	if err != nil {
		return nil, err
	}
	s := &Server{opts: opts, baseURLs: baseURLs, memory: newMemoryLimiter()}
	s.requests.maxRequests, s.requests.seed = opts.MaxRequests, maphash.MakeSeed()
	s.conns = newConnLimiter(int(opts.MaxRequests), func() {
		opts.Failures.Report(overloadFailure, "", "The mirror has too many idle or unauthenticated connections, and closes the oldest. Find their source, or add a replica.")
	})
	for i, m := range opts.Mounts {
		rootPaths, _ := m.Handler.(RootPathMatcher)
		anonymousPaths, _ := m.Handler.(AnonymousPathMatcher)
		relayedPaths, _ := m.Handler.(RelayedPathMatcher)
		s.mounts = append(s.mounts, &mount{Handler: m.Handler, id: m.Descriptor.ID, index: i, rootPaths: rootPaths, anonymousPaths: anonymousPaths, relayedPaths: relayedPaths})
	}
	s.router = s.newRouter()
	s.registerMetrics()
	return s, nil
}

func (s *Server) registerMetrics() {
	requests := prometheus.NewDesc("offing_http_requests_total", "Completed requests, by status; 499 means that the client disconnected first.", []string{"status"}, nil)
	s.opts.Metrics.MustRegister(
		prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
			for status := range s.statusCounts {
				if count := s.statusCounts[status].Load(); count > 0 {
					out <- prometheus.MustNewConstMetric(requests, prometheus.CounterValue, float64(count), strconv.Itoa(status))
				}
			}
		}),
		prometheus.NewGaugeFunc(
			prometheus.GaugeOpts{Name: "offing_http_requests_in_flight", Help: "Requests in progress, including this one."},
			func() float64 { return float64(s.requests.inFlight.Load()) }),
	)
}

// Serve accepts connections until ctx is done or listener fails, and then waits for the requests in progress.
func (s *Server) Serve(ctx context.Context, listener net.Listener) (err error) {
	defer flight.AddPanicHandler(s.handlePanic)()
	server := &http.Server{
		Handler:             s,
		ReadHeaderTimeout:   headerTimeout,
		IdleTimeout:         idleTimeout,
		MaxHeaderBytes:      maxHeaderSize,
		MaxHeaderValueCount: maxHeaderCount,
		HTTP2:               &http.HTTP2Config{MaxReadFrameSize: maxFrameSize},
		ConnContext:         withConn,
		ErrorLog:            slog.NewLogLogger(s.opts.Log.Handler(), slog.LevelWarn),
	}
	listener = deadlineListener{listener, s.conns, s.opts.StallTimeout}
	serveErr := make(chan error, 1)
	go func() {
		if s.opts.GetAccess().Certificate == nil {
			serveErr <- server.Serve(listener)
			return
		}
		server.TLSConfig = &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return s.opts.GetAccess().Certificate, nil }}
		serveErr <- server.ServeTLS(listener, "", "")
	}()
	select {
	case err = <-serveErr:
	case <-ctx.Done():
		s.beginShutdown(listener)
	}
	s.drainRequests(context.WithoutCancel(ctx), server)
	return err
}

// beginShutdown keeps serving for StopDelay, during which the readiness probe fails and each response closes its
// connection. A load balancer therefore stops sending requests before the listener closes, and no keep-alive
// connection is closed while a request is in transit.
func (s *Server) beginShutdown(listener net.Listener) {
	s.isStopping.Store(true)
	if s.opts.StopDelay > 0 {
		time.Sleep(s.opts.StopDelay)
		_ = listener.Close() // Shutdown would close it too, but would drop the connections that it had just accepted.
		time.Sleep(acceptGracePeriod)
	}
}

// drainRequests closes the listener, and waits up to drainTimeout for the requests in progress.
func (s *Server) drainRequests(ctx context.Context, server *http.Server) {
	ctx, cancel := context.WithTimeout(ctx, drainTimeout)
	defer cancel()
	if server.Shutdown(ctx) != nil && ctx.Err() != nil {
		s.opts.Log.Warn("aborting the requests that did not finish before the shutdown timeout", "waited", drainTimeout)
		_ = server.Close() // Only closing the listener can fail, and it is already closed.
		return
	}
	s.hijacked.Wait()
}
