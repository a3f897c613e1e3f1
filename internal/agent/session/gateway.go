package session

import (
	"errors"
	"net/http"
	"slices"
	"strings"

	"offing/internal/agent/egress"
	"offing/internal/agent/outbox"
	"offing/internal/api"
	"offing/internal/ecosystem"
	"offing/registry"
)

// forwardedHeaders are the only client headers that reach the mirror. A mirror behind an authenticating proxy
// could interpret other headers as an identity.
var forwardedHeaders = []string{
	"Accept", "Accept-Encoding", "Cache-Control", "Content-Encoding", "Content-Type", "If-Modified-Since",
	"If-None-Match", "If-Range", "Range", "Npm-Command", "Pacote-Req-Type", "User-Agent",
	registry.PinsHeader, registry.PublicURLHeader, // "offing check --fix" runs its own proxy inside the sandbox.
}

var errHostOnly = egress.NewDeniedError("this operation is not available in the sandbox, which can only install packages, " +
	"request approvals and read its own audit events; run it on the host")

// gateway serves the mirror's port in the sandbox. It forwards package requests and a fixed set of API routes with
// the session's identity, and denies everything else.
type gateway struct {
	mirror     *mirrorConnection
	ecosystems *ecosystem.Set
	recorder   *recorder
	// sender is empty unless the run acts for a person.
	sender string
	// gitRemote serves outbox.FetchPath. It is nil outside a sandbox.
	gitRemote http.Handler
	// baseURL is the gateway's URL in the sandbox, with a trailing slash. The mirror generates its links from it.
	// If it is empty, the links have the mirror's own URL.
	baseURL string
	// mapPath is nil unless the gateway serves a redirected host. It then returns the mirror's path for a request,
	// and publicURL is the value of registry.PublicURLHeader.
	mapPath   func(method, path string) (string, error)
	publicURL string
}

// withPathMapping returns a copy of g for a redirected host.
func (g *gateway) withPathMapping(publicURL string, mapPath func(method, path string) (string, error)) *gateway {
	mapped := *g
	mapped.publicURL, mapped.mapPath = publicURL, mapPath
	return &mapped
}

func (g *gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if g.mapPath == nil && g.gitRemote != nil && strings.HasPrefix(r.URL.Path, outbox.FetchPath+"/") {
		g.gitRemote.ServeHTTP(w, r)
		return
	}
	egress.ForwardRequest(w, r, func(r *http.Request) (resp *http.Response, err error) {
		path, err := egress.ValidatePath(r.URL)
		subject := "mirror " + path
		if err == nil && g.mapPath != nil {
			subject = r.Host + path
			path, err = g.mapPath(r.Method, path)
			r.URL.Path = path
		}
		if err == nil {
			resp, err = g.routeRequest(r, path)
		}
		if _, denied := errors.AsType[*egress.DeniedError](err); denied {
			egress.Recorder(g.recorder.addEvent).RecordAttempt(r.Method, subject, err)
		}
		return resp, err
	})
}

func (g *gateway) routeRequest(r *http.Request, path string) (*http.Response, error) {
	if route, ok := strings.CutPrefix(path, api.Root); ok {
		return g.forwardAPIRequest(r, route)
	}
	if !g.isAllowed(r.Method, path[1:]) {
		return nil, errHostOnly
	}
	resp, err := g.forwardRequest(r)
	if err == nil && r.Method == http.MethodGet {
		g.recorder.countResponse(path, resp)
	}
	return resp, err
}

// isAllowed reports whether a request outside the API is a health check or a read-only request to an ecosystem.
// path has no leading slash.
func (g *gateway) isAllowed(method, path string) bool {
	id, subpath, _ := strings.Cut(path, "/")
	mounted := g.ecosystems.FindEcosystem(id)
	switch method {
	case http.MethodGet, http.MethodHead:
		return mounted != nil || path == "healthz" || path == "readyz" ||
			slices.ContainsFunc(g.ecosystems.ListEcosystems(), func(e *ecosystem.Ecosystem) bool {
				return e.Sandbox.IsRootPath != nil && e.Sandbox.IsRootPath(path)
			})
	case http.MethodPost:
		return mounted != nil && slices.ContainsFunc(mounted.Sandbox.QueryPathPrefixes, func(prefix string) bool {
			return strings.HasPrefix(subpath, prefix)
		})
	}
	return false
}

// forwardRequest sends r to the mirror with the session's identity.
func (g *gateway) forwardRequest(r *http.Request) (*http.Response, error) {
	header := g.mirror.buildAuthHeader()
	if g.baseURL != "" {
		header.Set(registry.BaseURLHeader, g.baseURL)
	}
	header.Set("User-Agent", "") // Suppresses net/http's default if the client sent none.
	for _, name := range forwardedHeaders {
		if values, ok := r.Header[name]; ok {
			header[name] = values
		}
	}
	if g.mapPath != nil {
		header.Set(registry.PublicURLHeader, g.publicURL)
	}
	r.Header, r.Host, r.URL = header, "", g.mirror.resolveURL(r.URL)
	return g.mirror.client.Transport.RoundTrip(r)
}
