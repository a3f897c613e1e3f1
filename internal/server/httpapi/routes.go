package httpapi

import (
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/gorilla/mux"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"offing/internal/api"
	"offing/registry"
)

// Paths of built-in routes, in the form of registry.Request.Path.
const (
	healthPath  = "healthz"
	readyPath   = "readyz"
	metricsPath = "metrics"
)

// isProbe reports whether path is the liveness or readiness probe. Probes require no authentication.
func isProbe(path string) bool { return path == healthPath || path == readyPath }

func isAPI(path string) bool { return strings.HasPrefix(path, api.Root[1:]) }

func (s *Server) isBuiltinRoute(path string) bool {
	page, isPage := strings.CutPrefix(path, s.opts.Pages.Prefix)
	return isProbe(path) || isAPI(path) || isPage && page != "" || path == metricsPath
}

// routeHandler adapts a HandlerFunc to the router. It returns the handler's error in responseWriter.err.
type routeHandler HandlerFunc

func (handle routeHandler) ServeHTTP(httpWriter http.ResponseWriter, r *http.Request) {
	w := httpWriter.(*responseWriter)
	w.request.Request = r // The router's copy of the request has the path variables.
	w.err = handle(w, &w.request)
}

// newRouter returns the handler of the probes, the metrics, the dashboard and the JSON API.
func (s *Server) newRouter() http.Handler {
	router := mux.NewRouter().SkipClean(true)
	handleGet := func(path string, h http.Handler) { router.Handle("/"+path, h).Methods(http.MethodGet, http.MethodHead) }
	for _, pages := range []map[string]HandlerFunc{s.opts.Pages.Routes, s.opts.Pages.PublicRoutes} {
		for path, page := range pages {
			handleGet(path, routeHandler(page))
		}
	}
	handleGet(healthPath, routeHandler(func(w http.ResponseWriter, _ *registry.Request) error { return writeText(w, "ok\n") }))
	handleGet(readyPath, routeHandler(s.serveReadiness))
	handleGet(metricsPath, promhttp.HandlerFor(s.opts.Metrics, promhttp.HandlerOpts{}))
	for _, route := range s.opts.Services.listRoutes() {
		router.Handle(api.Root+route.path, routeHandler(route.serveRequest)).Methods(route.method)
	}
	router.NotFoundHandler = routeHandler(func(w http.ResponseWriter, r *registry.Request) error {
		if s.opts.Pages.isPagePath(r.Path) {
			return s.opts.Pages.ServeNotFound(w, r)
		}
		httpErr := registry.NewHTTPError(http.StatusNotFound, "there is no such route; check the registry URL against the list at %s", r.BaseURL)
		for _, m := range s.opts.Mounts {
			httpErr.Detail += fmt.Sprintf("%-7s %s%[1]s/%[3]s\n", m.Descriptor.ID, r.BaseURL, m.Descriptor.IndexPath)
		}
		return httpErr
	})
	router.MethodNotAllowedHandler = routeHandler(func(w http.ResponseWriter, r *registry.Request) error {
		allowed := strings.Join(findAllowedMethods(router, *r.Request), ", ")
		w.Header().Set("Allow", allowed)
		return registry.NewHTTPError(http.StatusMethodNotAllowed, "this route takes only %s", allowed)
	})
	return router
}

// findAllowedMethods returns the methods for which router has a route that matches the path of r.
func findAllowedMethods(router *mux.Router, r http.Request) (methods []string) {
	for _, r.Method = range []string{http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodDelete} {
		if match := (mux.RouteMatch{}); router.Match(&r, &match) && match.MatchErr == nil {
			methods = append(methods, r.Method)
		}
	}
	return methods
}

// serveBuiltinRoute passes the router a copy of the request without the path of public_url.
func (s *Server) serveBuiltinRoute(w *responseWriter) error {
	r := *w.request.Request
	r.URL = r.URL.Clone()
	r.URL.Path, r.URL.RawPath = "/"+w.request.Path, ""
	s.router.ServeHTTP(w, &r)
	return w.err
}

func (s *Server) serveReadiness(w http.ResponseWriter, _ *registry.Request) error {
	switch warning, err := s.opts.CheckReadiness(); {
	case err != nil:
		return err
	case warning != nil:
		return writeText(w, fmt.Sprintf("ready, but %v\n", warning))
	default:
		return writeText(w, "ready\n")
	}
}

func writeText(w http.ResponseWriter, text string) error {
	w.Header().Set("Content-Type", plainText)
	w.Header().Set("Cache-Control", "no-store")
	_, err := io.WriteString(w, text)
	return err
}
