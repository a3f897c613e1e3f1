package brew

import (
	"encoding/json/v2"
	"net/http"
	"path"
	"strings"

	"offing/brew/syntax"
	"offing/registry"
)

const plainTextType = "text/plain; charset=utf-8"

// ServeRequest implements registry.Handler.
func (b *backend) ServeRequest(w http.ResponseWriter, r *registry.Request) error {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD")
		return registry.NewHTTPError(http.StatusMethodNotAllowed, "this mirror is read-only")
	}
	if remainder, ok := strings.CutPrefix(r.Path, Protocol.IndexPath); ok {
		b.serveAPI(w, r, remainder)
		return nil
	}
	if r.Path == "status" {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Cache-Control", "no-store")
		return json.MarshalWrite(w, b.archive.GetStatus(r.Caller.Ring))
	}
	if remainder, ok := strings.CutPrefix(r.Path, corePath); ok {
		directory, last := path.Split(remainder)
		if image, ok := strings.CutSuffix(directory, "/blobs/"); ok && syntax.IsIdentifier(image, "-._/") {
			return b.serveBlob(w, r, image, last)
		}
		if image, ok := strings.CutSuffix(directory, "/manifests/"); ok && syntax.IsIdentifier(image, "-._/") {
			return b.serveManifest(w, r, image, last)
		}
	}
	return registry.NewNotFoundError("this is Offing's mirror of the homebrew/core tap only; set HOMEBREW_ARTIFACT_DOMAIN to %s and HOMEBREW_API_DOMAIN to %sapi",
		strings.TrimSuffix(r.BaseURL, "/"), r.BaseURL)
}

// IsAnonymousPath reports whether path belongs to the index API, which is served without authorization: if an index
// request fails, brew falls back to the public index and bypasses the mirror.
func (*backend) IsAnonymousPath(path string) bool { return strings.HasPrefix(path, Protocol.IndexPath) }

// FormatError implements registry.Handler. brew prints only the URL, so the body is for a user who opens it in a
// browser.
func (*backend) FormatError(p *registry.HTTPError, _ *registry.Request, header http.Header) []byte {
	header.Set("Content-Type", plainTextType)
	return []byte(p.FormatText() + "\n")
}
