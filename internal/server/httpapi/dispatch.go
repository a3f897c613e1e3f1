package httpapi

import (
	"errors"
	"net/http"
	"strings"
	"time"

	"offing/internal/api"
	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/policy"
)

var errStopping = newBusyError("this replica is stopping")

// mount is a Mount with its optional interfaces resolved.
type mount struct {
	registry.Handler
	id string
	// index is the position in Options.Mounts.
	index          int
	rootPaths      RootPathMatcher      // nil if not implemented
	anonymousPaths AnonymousPathMatcher // nil if not implemented
	relayedPaths   RelayedPathMatcher   // nil if not implemented
}

// ServeHTTP is the entry point of every request. It allocates once before it calls an ecosystem's handler.
func (s *Server) ServeHTTP(httpWriter http.ResponseWriter, r *http.Request) {
	w := &responseWriter{ResponseWriter: httpWriter, request: registry.Request{Request: r}, counts: &s.statusCounts}
	if r.ProtoMajor > 1 {
		w.stallTimeout = s.opts.StallTimeout
	}
	w.conn, _ = r.Context().Value(connKey{}).(*deadlineConn)
	target, path := s.findRoute(r.URL.Path)
	defer s.finishRequest(w)
	err := s.dispatchRequest(w, target, path)
	if target == nil && errors.Is(err, errUnauthenticated) && s.opts.Pages.isPagePath(path) && strings.Contains(r.Header.Get("Accept"), "text/html") {
		err = s.opts.Pages.ServeUnauthorized(w, &w.request)
	}
	if err != nil {
		s.writeError(w, selectErrorFormatter(target, path), err)
	}
	w.recordStatus(http.StatusOK)
}

// dispatchRequest validates and admits a request, and calls its handler. Probes need no admission, so that an
// overloaded replica is not restarted as if it were dead.
func (s *Server) dispatchRequest(w *responseWriter, target *mount, path string) (err error) {
	defer flight.RecoverPanic(&err)
	if s.isStopping.Load() {
		w.Header().Set("Connection", "close")
		if target == nil && path == readyPath {
			return errStopping
		}
	}
	isUrgent := target == nil && isUrgentRoute(path)
	if !isUrgent {
		s.gate.waitForPause()
	}
	if err := s.validateRequest(w, target, path); err != nil {
		return err
	}
	if target != nil || !isProbe(path) {
		if err := s.admitRequest(w, target, path); err != nil {
			return err
		}
	}
	if isUrgent && w.caller.Rights&policy.Granting != 0 {
		defer s.gate.beginPause()()
	}
	if target != nil {
		return target.ServeRequest(w, &w.request)
	}
	return s.serveBuiltinRoute(w)
}

// findRoute returns the mount that serves path, or nil for a built-in route, and the path relative to it without a
// leading slash.
func (s *Server) findRoute(path string) (*mount, string) {
	path = strings.TrimPrefix(path, "/")
	target := s.findRootPathMount(path)
	if target == nil && s.baseURLs.prefix != "" {
		path = s.stripPrefix(path)
		target = s.findRootPathMount(path)
	}
	if target != nil {
		return target, path
	}
	id, subpath, _ := strings.Cut(path, "/")
	if target = s.findMount(id); target != nil {
		return target, subpath
	}
	return nil, path
}

func (s *Server) findMount(id string) *mount {
	for _, m := range s.mounts {
		if m.id == id {
			return m
		}
	}
	return nil
}

func (s *Server) findRootPathMount(path string) *mount {
	for _, m := range s.mounts {
		if m.rootPaths != nil && m.rootPaths.MatchesRootPath(path) {
			return m
		}
	}
	return nil
}

// stripPrefix removes the path of public_url, unless a reverse proxy has already done so. If that path is also the
// name of a route, as in /npm/npm/, it is removed only when another route follows it.
func (s *Server) stripPrefix(path string) string {
	subpath, ok := strings.CutPrefix(path, s.baseURLs.prefix)
	if !ok || subpath != "" && subpath[0] != '/' {
		return path
	}
	subpath = strings.TrimPrefix(subpath, "/")
	if s.isRoute(path) && !s.isRoute(subpath) {
		return path
	}
	return subpath
}

func (s *Server) isRoute(path string) bool {
	id, _, _ := strings.Cut(path, "/")
	return s.findMount(id) != nil || s.isBuiltinRoute(path)
}

// validateRequest checks the host, the caller, the path and the body size, and completes w.request.
func (s *Server) validateRequest(w *responseWriter, target *mount, path string) error {
	r := w.request.Request
	urls, err := s.baseURLs.resolveHost(r.Host)
	if err != nil {
		return err
	}
	w.request.Path, w.request.BaseURL = path, urls.root
	if target != nil {
		w.request.BaseURL = urls.mounts[target.index]
	}
	if s.opts.IsOwnRequest(r) {
		return registry.NewHTTPError(http.StatusLoopDetected, "this mirror sent the request itself: an upstream URL leads back to it, so configure another")
	}
	if target != nil || !isProbe(path) {
		if err := s.authorizeRequest(w, target, path); err != nil {
			return err
		}
	}
	if err := applyGatewayURL(&w.request, target); err != nil {
		return err
	}
	if err := validatePath(r.URL.Path); err != nil {
		return err
	}
	if r.ContentLength > s.opts.MaxBodySize {
		return &http.MaxBytesError{Limit: s.opts.MaxBodySize}
	}
	if r.ContentLength != 0 {
		// net/http clears the deadline once the body has been read.
		_ = http.NewResponseController(w.ResponseWriter).SetReadDeadline(time.Now().Add(bodyTimeout))
		r.Body = http.MaxBytesReader(w.ResponseWriter, r.Body, s.opts.MaxBodySize)
	}
	return nil
}

// authorizeRequest sets w.request.Caller, and rejects a caller that may not use the route.
func (s *Server) authorizeRequest(w *responseWriter, target *mount, path string) error {
	r := w.request.Request
	isRead := r.Method == http.MethodGet || r.Method == http.MethodHead
	w.request.Caller = &w.caller
	isPage := target == nil && isRead && s.opts.Pages.isPagePath(path)
	err := s.authenticateCaller(r, &w.caller, target == nil && isRead, isPage)
	switch {
	case isPage && s.opts.Pages.PublicRoutes[path] != nil, target == nil && isRead && path == api.Root[1:]+api.LoginPath:
		return nil
	case target != nil && target.anonymousPaths != nil && target.anonymousPaths.IsAnonymousPath(path):
		return nil
	case err != nil:
		return err
	case !isRead && isFromBrowser(r):
		return registry.NewHTTPError(http.StatusForbidden, "nothing can be changed from a browser; use the offing command")
	case target != nil:
		return w.caller.RequireRight(policy.Install)
	}
	return nil
}
