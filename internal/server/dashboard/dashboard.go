// Package dashboard serves the read-only web UI. Pages are rendered on the server, load no external resources, and show
// a viewer only the data that the API would return to the same caller.
package dashboard

import (
	"bytes"
	"context"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"html/template"
	"io/fs"
	"net/http"
	"net/url"
	"path"
	"slices"
	"sync"
	"time"

	"offing/internal/api"
	"offing/internal/ecosystem"

	"offing/internal/lib/failure"
	"offing/internal/server/approval"
	"offing/internal/server/audit"
	"offing/internal/server/exposure"
	"offing/internal/server/httpapi"
	"offing/internal/server/identity"
	"offing/internal/server/runs"
	"offing/registry"
	"offing/registry/osv"
	"offing/registry/policy"
	"offing/registry/query"
)

// Prefix is the path prefix of every page and asset except the overview, which is at the root.
const Prefix = "dashboard/"

const contentSecurityPolicy = "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; " +
	"form-action 'self'; base-uri 'self'; frame-ancestors 'none'"

//go:embed pages assets
var files embed.FS

// Dashboard holds the services from which the pages load their data. Only Feed may be nil.
type Dashboard struct {
	Queries   *query.Service
	Protocols []*registry.Descriptor
	Approvals *approval.Service
	AuditLog  *audit.Log
	Finder    *exposure.Finder
	Identity  *identity.Service
	Runs      *runs.Service
	// FeedRefresh is the expected interval between syncs of Feed.
	Feed        *osv.Feed
	FeedRefresh time.Duration
	StoreErr    func() error
	Failures    *failure.Tracker
	// ListBackendStatuses returns the health rows that the ecosystems' backends report for a ring.
	ListBackendStatuses func(*policy.Ring) []ecosystem.ComponentStatus
	Now                 func() time.Time
}

// page is a template in pages/ and the function that loads its data.
type page struct {
	name, title string
	// section is the name of the menu entry to highlight. It is empty if the page has its own entry.
	section string
	// requiredRights are those that the viewer needs.
	requiredRights policy.Rights
	load           func(*Dashboard, *pageRequest) (any, error)
}

func listPages() []page {
	return []page{
		{"overview", "Overview", "", 0, (*Dashboard).loadOverview},
		{"alerts", "Alerts", "", policy.Audit, (*Dashboard).loadAlerts},
		{"exposure", "Exposure", "", policy.Audit, (*Dashboard).loadExposure},
		{"refusals", "Refusals", "", 0, (*Dashboard).loadRefusals},
		{"quarantine", "Quarantine", "", 0, (*Dashboard).loadQuarantine},
		{"requests", "Requests", "", 0, (*Dashboard).loadRequests},
		{"rules", "Rules", "", 0, (*Dashboard).loadRules},
		{"activity", "Activity", "", 0, (*Dashboard).loadActivity},
		{"sessions", "Sessions", "", 0, (*Dashboard).loadSessions},
		{"machines", "Machines", "", 0, (*Dashboard).loadMachines},
		{"search", "Search", "search", 0, (*Dashboard).loadSearch},
		{"package", "Package", "search", 0, (*Dashboard).loadPackage},
		{"release", "Release", "search", 0, (*Dashboard).loadRelease},
		{"identity", "Identity", "activity", 0, (*Dashboard).loadIdentity},
		{"session", "Session", "sessions", 0, (*Dashboard).loadSession},
		{"run", "Run", "sessions", 0, (*Dashboard).loadRun},
	}
}

func (p page) getPath() string {
	if p.name == "overview" {
		return ""
	}
	return Prefix + p.name
}

// GetRoutes returns the handlers by path, relative to the mirror's base URL.
func (d *Dashboard) GetRoutes() httpapi.Pages {
	redirectToRoot := func(w http.ResponseWriter, r *registry.Request) error { return redirectTo(w, r, r.BaseURL) }
	pages := httpapi.Pages{
		Prefix: Prefix, Routes: map[string]httpapi.HandlerFunc{}, ServeUnauthorized: d.serveUnauthorized,
		PublicRoutes: map[string]httpapi.HandlerFunc{
			Prefix: redirectToRoot, path.Clean(Prefix): redirectToRoot,
			Prefix + "login": d.startLogin, callbackPath: d.completeLogin, Prefix + "logout": d.endSession,
		},
		ServeNotFound: func(w http.ResponseWriter, r *registry.Request) error {
			return d.servePage(w, r, page{name: "missing", title: "Not found", load: func(*Dashboard, *pageRequest) (any, error) {
				return nil, registry.NewNotFoundError("There is no such page. Select one in the menu, or search for a package.")
			}})
		},
	}
	for _, p := range listPages() {
		pages.Routes[p.getPath()] = func(w http.ResponseWriter, r *registry.Request) error { return d.servePage(w, r, p) }
	}
	for name, contentType := range map[string]string{"style.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"} {
		pages.PublicRoutes[Prefix+name] = func(w http.ResponseWriter, r *registry.Request) error { return serveAsset(w, r, name, contentType) }
	}
	return pages
}

// pageRequest is one request for a page. It is the root value of the page's template.
type pageRequest struct {
	*registry.Request
	dashboard *Dashboard
	query     url.Values
	page      page
	// reports caches the results of getStoredReport.
	reports map[policy.Package]*query.PackageReport

	Now time.Time
	// Root is the path of the mirror's base URL. Every link is relative to it.
	Root  string
	Data  any
	Error *registry.HTTPError
	// Gaps are the intervals for which the page's audit data may be incomplete.
	Gaps []api.Gap
}

func (d *Dashboard) newPageRequest(r *registry.Request, p page) (*pageRequest, error) {
	root, err := url.Parse(r.BaseURL)
	if err != nil {
		return nil, err
	}
	return &pageRequest{Request: r, dashboard: d, query: r.URL.Query(), page: p, reports: map[policy.Package]*query.PackageReport{}, Now: d.Now().UTC(), Root: root.EscapedPath()}, nil
}

// WithData returns a copy of r that has data, as the argument of a template that several pages share.
func (r *pageRequest) WithData(data any) *pageRequest {
	copied := *r
	copied.Data = data
	return &copied
}

func (r *pageRequest) addGaps(gaps []api.Gap) {
	for _, g := range gaps {
		if !slices.Contains(r.Gaps, g) {
			r.Gaps = append(r.Gaps, g)
		}
	}
}

var getTemplates = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("").Funcs(getTemplateFuncs()).ParseFS(files, "pages/*.html"))
})

func (d *Dashboard) servePage(w http.ResponseWriter, r *registry.Request, p page) error {
	request, err := d.newPageRequest(r, p)
	if err != nil {
		return err
	}
	if err = r.Caller.RequireRight(p.requiredRights); err == nil {
		request.Data, err = p.load(d, request)
	}
	switch {
	case errors.Is(err, context.Canceled):
		return err
	case err != nil:
		request.Error = httpapi.MapError(err)
		return request.renderPage(w, request.Error.Status, "error")
	}
	return request.renderPage(w, http.StatusOK, p.name)
}

func (r *pageRequest) renderPage(w http.ResponseWriter, status int, name string) error {
	var body bytes.Buffer
	if err := getTemplates().ExecuteTemplate(&body, name+".html", r); err != nil {
		return fmt.Errorf("render the page %s: %w", name, err)
	}
	setHeaders(w, "text/html", "private, no-store")
	w.WriteHeader(status)
	w.Write(body.Bytes())
	return nil
}

func serveAsset(w http.ResponseWriter, r *registry.Request, name, contentType string) error {
	content, err := fs.ReadFile(files, path.Join("assets", name))
	if err != nil {
		return err
	}
	setHeaders(w, contentType, "private, no-cache")
	w.Header().Set("Etag", fmt.Sprintf(`"%x"`, sha256.Sum256(content)))
	http.ServeContent(w, r.Request, name, time.Time{}, bytes.NewReader(content))
	return nil
}

func setHeaders(w http.ResponseWriter, contentType, cacheControl string) {
	header := w.Header()
	header.Set("Content-Type", contentType+"; charset=utf-8")
	header.Set("Cache-Control", cacheControl)
	header.Set("Content-Security-Policy", contentSecurityPolicy)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Referrer-Policy", "no-referrer")
	header.Set("Cross-Origin-Resource-Policy", "same-origin")
}
