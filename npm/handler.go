package npm

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/http"
	"strings"

	"offing/registry"
	"offing/registry/upstream"
)

// handler serves the npm routes. It parses paths itself because a scoped name contains a slash, which clients may or
// may not escape.
type handler struct {
	repo   registry.Repository
	routes *upstream.RouteTable
}

const (
	searchPath = "-/v1/search"
	keysPath   = "-/npm/v1/keys"
	auditPath  = "-/npm/v1/security/advisories/bulk"
)

// ServeRequest implements registry.Handler.
func (h handler) ServeRequest(w http.ResponseWriter, r *registry.Request) error {
	path := strings.TrimSuffix(r.Path, "/")
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		return h.serveWrite(w, r, path)
	}
	if name, file, ok := splitTarballPath(path); ok {
		return h.serveTarball(w, r, name, file)
	}
	name, remainder := splitName(path)
	switch {
	case path == "" || name == "-" && remainder != "" && parseVersion(remainder) == nil && remainder != latestTag:
		// A package named "-" exists, so "-/VERSION" and "-/latest" are manifest paths instead of endpoints.
		return h.serveEndpoint(w, r, path)
	case remainder == "":
		return h.repo.ServeIndex(w, r, name, selectPackumentFormat(r.Header))
	case strings.Contains(remainder, "/"):
		return newUnknownRouteError(path)
	default:
		return h.repo.ServeIndex(w, r, name, newManifestFormat(remainder))
	}
}

// MatchesRootPath implements httpapi.RootPathMatcher.
func (handler) MatchesRootPath(path string) bool { return isTarballPath(path) }

// splitName splits path into a package name, which may be scoped, and the remainder after the next slash.
func splitName(path string) (name, remainder string) {
	name, remainder, _ = strings.Cut(path, "/")
	if strings.HasPrefix(name, "@") && remainder != "" {
		var unscopedName string
		unscopedName, remainder, _ = strings.Cut(remainder, "/")
		name = path[:len(name)+1+len(unscopedName)]
	}
	return name, remainder
}

func selectPackumentFormat(header http.Header) registry.IndexFormat {
	if !strings.Contains(header.Get("Accept"), abbreviatedType) {
		return fullFormat
	}
	// Pacote-Req-Type identifies npm itself; other clients inherit or imitate its User-Agent. The listed commands
	// resolve ranges from the full format, so they request the abbreviated format only for locked versions. Other
	// commands, such as exec and pack, resolve ranges from the abbreviated format.
	if header.Get("Pacote-Req-Type") != "" {
		switch header.Get("Npm-Command") {
		case "ci", "install", "install-ci-test", "install-test", "update", "uninstall", "dedupe", "prune", "link":
			return lockfileFormat
		}
	}
	return abbreviatedFormat
}

func (h handler) serveTarball(w http.ResponseWriter, r *registry.Request, name, file string) error {
	// Lockfiles generated through some registries repeat the scope in the file name.
	unscopedName := trimScope(name)
	file = strings.TrimPrefix(file, name[:len(name)-len(unscopedName)])
	remainder, hasName := strings.CutPrefix(file, unscopedName)
	remainder, hasHyphen := strings.CutPrefix(remainder, "-")
	version, hasSuffix := strings.CutSuffix(remainder, tarballSuffix)
	if !hasName || !hasHyphen || !hasSuffix || !isPathSafeVersion(version) {
		return registry.NewNotFoundError("%.300q is not a tarball of %.214q: expected the path NAME/-/NAME-VERSION.tgz", file, name)
	}
	return h.repo.ServeFile(w, r, name, version)
}

func (h handler) serveEndpoint(w http.ResponseWriter, r *registry.Request, path string) error {
	switch path {
	case "", "-/ping":
		return writeJSON(w, struct{}{})
	case "-/whoami":
		return writeJSON(w, struct {
			Username string `json:"username"`
		}{r.Caller.Name})
	case searchPath:
		return h.serveSearch(w, r)
	case keysPath:
		public := h.routes.GetPublic().Server
		return relayJSON(w, r, public, keysPath, "signing keys")
	}
	if spec, ok := strings.CutPrefix(path, attestationsPath); ok {
		return h.serveAttestations(w, r, spec)
	}
	if subject, ok := strings.CutPrefix(path, "-/package/"); ok {
		if name, remainder := splitName(subject); remainder == "dist-tags" {
			return h.repo.ServeIndex(w, r, name, tagsFormat)
		}
	}
	return newUnknownRouteError(path)
}

func (h handler) serveAttestations(w http.ResponseWriter, r *registry.Request, spec string) error {
	name, version := splitSpec(spec)
	if !isPathSafeVersion(version) {
		return registry.NewInvalidInputError("invalid attestation subject %.300q: expected NAME@VERSION", spec)
	}
	if err := h.repo.AuthorizeDownload(r, name, version); err != nil {
		return err
	}
	server := h.routes.SelectRoute(Protocol, name).Server
	return relayJSON(w, r, server, formatAttestationsPrefix(name)+version, "attestations for "+spec)
}

func (h handler) serveWrite(w http.ResponseWriter, r *registry.Request, path string) error {
	switch {
	case r.Method == http.MethodPost && path == auditPath:
		return h.serveAudit(w, r)
	case r.Method == http.MethodPost && strings.TrimSuffix(path, "/quick") == treeAuditPath:
		return h.serveTreeAudit(w, r)
	}
	return registry.NewHTTPError(http.StatusMethodNotAllowed,
		"Offing is a read-only mirror: to publish, log in or change a package, select its registry with --registry or publishConfig.registry")
}

func newUnknownRouteError(path string) error {
	return registry.NewNotFoundError("Offing has no npm route %.300q: for commands other than installs, select the upstream registry with --registry", "/"+path)
}

// FormatError implements registry.Handler. npm prints the Npm-Notice header even for an optional dependency, whose
// errors it otherwise ignores. The header is omitted for 404, which npm often expects, for example before a first
// publish.
func (handler) FormatError(p *registry.HTTPError, _ *registry.Request, header http.Header) []byte {
	header.Set("Content-Type", jsonType)
	if p.Status != http.StatusNotFound {
		header.Set("Npm-Notice", p.FormatLine())
	}
	if p.Status == http.StatusMethodNotAllowed {
		header.Set("Allow", "GET, HEAD")
	}
	return []byte(`{"error":` + quoteJSON(p.FormatText()) + "}\n")
}

// writeJSON writes value as an uncacheable JSON response.
func writeJSON(w http.ResponseWriter, value any) error {
	body, err := json.Marshal(value, json.Deterministic(true), jsontext.AllowInvalidUTF8(true))
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", jsonType)
	w.Header().Set("Cache-Control", "no-store")
	_, _ = w.Write(body) // A write error means that the client disconnected.
	return nil
}
