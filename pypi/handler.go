package pypi

import (
	"encoding/json/v2"
	"net/http"
	"strings"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/munnerz/goautoneg"

	"offing/registry"
	"offing/registry/upstream"
)

// Clients send few distinct Accept headers, so the negotiated format is cached for each.
const (
	acceptCacheSize       = 64
	maxCachedAcceptLength = 512
)

type handler struct {
	repo           registry.Repository
	routes         *upstream.RouteTable
	formatByAccept *lru.Cache[string, registry.IndexFormat]
}

func newHandler(repo registry.Repository, routes *upstream.RouteTable) registry.Handler {
	formats, _ := lru.New[string, registry.IndexFormat](acceptCacheSize) // New fails only for a size below 1.
	return &handler{repo: repo, routes: routes, formatByAccept: formats}
}

// ServeRequest implements registry.Handler.
func (h *handler) ServeRequest(w http.ResponseWriter, r *registry.Request) error {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		return registry.NewHTTPError(http.StatusMethodNotAllowed, "this mirror is read-only; upload to the upstream index")
	}
	switch route, remainder, _ := strings.Cut(r.Path, "/"); {
	case route == "simple" && remainder != "":
		return h.servePage(w, r, remainder)
	case route == "files":
		project, filename, _ := strings.Cut(remainder, "/")
		if !isValidFilename(strings.TrimSuffix(filename, sidecarSuffix)) {
			return registry.NewInvalidInputError("invalid distribution file name; files are at %sfiles/<project>/<filename>", r.BaseURL)
		}
		return h.repo.ServeFile(w, r, project, filename)
	case route == "simple":
		return registry.NewNotFoundError("this is Offing's Python index; it has no project list, so request a project by name: %ssimple/<project>/", r.BaseURL)
	case isJSONAPIPath(r.Path):
		return h.serveRelease(w, r)
	default:
		return registry.NewNotFoundError("there is no such route; set the index URL to %ssimple/, or request %[1]spypi/<project>/json", r.BaseURL)
	}
}

func (h *handler) servePage(w http.ResponseWriter, r *registry.Request, path string) error {
	requestedName, hasTrailingSlash := strings.CutSuffix(path, "/")
	project, err := canonicalizeName(requestedName)
	if err != nil {
		return registry.NewInvalidInputError("%v", err)
	}
	if !hasTrailingSlash || requestedName != project {
		http.Redirect(w, r.Request, r.BaseURL+"simple/"+project+"/", http.StatusMovedPermanently)
		return nil
	}
	accept := strings.Join(r.Header["Accept"], ",")
	format, ok := h.formatByAccept.Peek(accept)
	if !ok {
		if format = negotiateFormat(accept); len(accept) <= maxCachedAcceptLength {
			h.formatByAccept.Add(accept, format)
		}
	}
	return h.repo.ServeIndex(w, r, project, h.selectLinkStyle(r, project, format))
}

// negotiateFormat returns the format with the highest quality value in accept. JSON wins a tie if it is named
// explicitly. A wildcard or no match selects text/html, as PEP 691 recommends.
func negotiateFormat(accept string) registry.IndexFormat {
	quality := map[string]float64{}
	for _, clause := range goautoneg.ParseAccept(strings.ToLower(accept)) {
		quality[clause.Type+"/"+strings.Replace(clause.SubType, ".latest+", ".v1+", 1)] = clause.Q
	}
	best, bestQuality := legacyHTMLFormat, 0.0
	for _, format := range []registry.IndexFormat{legacyHTMLFormat, htmlFormat, jsonFormat} {
		mediaType, _, _ := strings.Cut(format.ContentType, ";")
		family, _, _ := strings.Cut(mediaType, "/")
		for _, key := range []string{mediaType, family + "/*", "*/*"} {
			if q, ok := quality[key]; ok {
				if q > bestQuality || q > 0 && q == bestQuality && key == mediaType {
					best, bestQuality = format, q
				}
				break
			}
		}
	}
	return best
}

// FormatError implements registry.Handler. uv prints RFC 9457 problem details. pip and Poetry print no response body,
// so other clients receive human-readable text.
func (*handler) FormatError(p *registry.HTTPError, r *registry.Request, header http.Header) []byte {
	if p.Status == http.StatusMethodNotAllowed {
		header.Set("Allow", "GET, HEAD")
	}
	if !strings.HasPrefix(r.UserAgent(), "uv/") && !strings.Contains(r.Header.Get("Accept"), "json") {
		header.Set("Content-Type", "text/plain; charset=utf-8")
		return []byte(p.FormatText() + "\n")
	}
	header.Set("Content-Type", "application/problem+json")
	body, _ := json.Marshal(struct { // Marshal fails only on invalid UTF-8, which FormatText replaces.
		Title  string `json:"title"`
		Status int    `json:"status"`
		Detail string `json:"detail"`
	}{http.StatusText(p.Status), p.Status, p.FormatText()})
	return body
}
