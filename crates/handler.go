package crates

import (
	"encoding/json/v2"
	"net/http"
	"path"
	"strings"

	"offing/registry"
	"offing/registry/upstream"
)

const plainTextType = "text/plain; charset=utf-8"

var indexFormat = registry.IndexFormat{Name: "index", ContentType: plainTextType}

type handler struct {
	repo   registry.Repository
	routes *upstream.RouteTable
}

// ServeRequest implements registry.Handler.
func (h handler) ServeRequest(w http.ResponseWriter, r *registry.Request) error {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		return registry.NewHTTPError(http.StatusMethodNotAllowed, "this mirror is read-only; to publish or yank, name the real registry, as in --registry crates-io")
	}
	if remainder, ok := strings.CutPrefix(r.Path, "files/"); ok {
		name, remainder, _ := strings.Cut(remainder, "/")
		version, ok := strings.CutSuffix(remainder, "/download")
		if !ok || !isPathSafeVersion(version) {
			return registry.NewInvalidInputError("downloads are at %sfiles/<crate>/<version>/download", r.BaseURL)
		}
		return h.repo.ServeFile(w, r, name, version)
	}
	if r.Path == searchPath {
		return h.serveSearch(w, r)
	}
	if r.Path == "config.json" {
		serveConfig(w, r)
		return nil
	}
	directory, file := path.Split(r.Path)
	if file == "" {
		return registry.NewNotFoundError("this is Offing's cargo index; set cargo's index to sparse+%s", r.BaseURL)
	}
	name, err := canonicalizeName(file)
	if err != nil {
		return registry.NewInvalidInputError("%v", err)
	}
	if name != file || strings.TrimSuffix(directory, "/") != formatIndexPrefix(name) {
		return registry.NewNotFoundError("the index file of %s is at %s%s/%s", name, r.BaseURL, formatIndexPrefix(name), name)
	}
	return h.repo.ServeIndex(w, r, name, indexFormat)
}

// serveConfig writes config.json. Without "auth-required", cargo sends its token only for config.json.
func serveConfig(w http.ResponseWriter, r *registry.Request) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "private, no-cache")
	config := indexConfig{
		Download:     r.BaseURL + "files/{crate}/{version}/download",
		API:          strings.TrimSuffix(r.BaseURL, "/"),
		AuthRequired: r.Caller.Name != registry.Anonymous && !r.ViaGateway, // The sandbox gateway adds the token; cargo has none.
	}
	if r.MirrorBaseURL != "" {
		config = buildPublicIndexConfig()
	}
	_ = json.MarshalWrite(w, config) // A write error means that the client disconnected.
}

// FormatError implements registry.Handler. cargo prints the response body verbatim.
func (handler) FormatError(p *registry.HTTPError, _ *registry.Request, header http.Header) []byte {
	if p.Status == http.StatusMethodNotAllowed {
		header.Set("Allow", "GET, HEAD")
	}
	header.Set("Content-Type", plainTextType)
	return []byte(p.FormatText() + "\n")
}
