package gomod

import (
	"cmp"
	"errors"
	"net/http"
	"strings"

	"golang.org/x/mod/module"
	"golang.org/x/mod/sumdb/tlog"

	"offing/registry"
	"offing/registry/upstream"
)

const plainTextType = "text/plain; charset=utf-8"

type handler struct {
	repo   registry.Repository
	routes *upstream.RouteTable
	// checksums is nil if go.sumdb is off.
	checksums *checksumDB
}

// ServeRequest implements registry.Handler.
func (h *handler) ServeRequest(w http.ResponseWriter, r *registry.Request) error {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		return registry.NewHTTPError(http.StatusMethodNotAllowed, "this mirror is read-only; to publish a module, push a tag to its repository")
	}
	if path, ok := strings.CutPrefix(r.Path, "sumdb/"); ok {
		return h.serveChecksumDB(w, r, path)
	}
	name, file, hasFile := strings.Cut(r.Path, "/@v/")
	name, isLatest := strings.CutSuffix(name, "/@latest")
	if hasFile == isLatest {
		return registry.NewNotFoundError("this is Offing's module proxy; set GOPROXY=%s", strings.TrimSuffix(r.BaseURL, "/"))
	}
	name, file, err := unescapeNames(name, file)
	if err != nil {
		return err
	}
	switch version, suffix, hasSuffix := splitFileName(file); {
	case isLatest:
		return h.serveLatest(w, r, name)
	case file == "list":
		return h.repo.ServeIndex(w, r, name, listFormat)
	case hasSuffix && isExactVersion(name, version):
		return h.repo.ServeFile(w, r, name, file)
	case suffix == infoSuffix:
		return h.serveQuery(w, r, name, version)
	default:
		return registry.NewNotFoundError("%.100q is not a file of a canonical version of %s, such as v1.2.3.zip", file, name)
	}
}

// unescapeNames reverses the protocol's case encoding, in which "!a" is "A". It does not allocate if there is no "!".
func unescapeNames(name, version string) (string, string, error) {
	var nameErr, versionErr error
	if strings.Contains(name, "!") {
		name, nameErr = module.UnescapePath(name)
	}
	if strings.Contains(version, "!") {
		version, versionErr = module.UnescapeVersion(version)
	}
	if err := cmp.Or(nameErr, versionErr); err != nil {
		return "", "", registry.NewInvalidInputError("%v", err)
	}
	return name, version, nil
}

// serveLatest serves the .info file of the latest allowed version. If there is none, the denial makes the go command
// print the reason, which it does not for an empty list.
func (h *handler) serveLatest(w http.ResponseWriter, r *registry.Request, name string) error {
	rendered, err := h.repo.RenderIndex(r, name, latestFormat)
	version := string(rendered)
	if denial, ok := errors.AsType[*registry.DeniedError](err); ok {
		if denial.Version == "" {
			return cmp.Or(h.repo.AuthorizePackage(r, name), err)
		}
		// The list lacks pseudo-versions, of which an earlier one may be allowed.
		if version = denial.NewestAllowed; !module.IsPseudoVersion(version) {
			return cmp.Or(h.repo.AuthorizeDownload(r, name, denial.File), err)
		}
	} else if err != nil {
		return err
	}
	return h.repo.ServeFile(w, r, name, version+infoSuffix)
}

// serveQuery resolves a branch, a tag or a commit hash upstream, and serves the .info file of the resulting version. The
// resolution is never cached.
func (h *handler) serveQuery(w http.ResponseWriter, r *registry.Request, name, query string) error {
	if err := h.repo.AuthorizePackage(r, name); err != nil {
		return err
	}
	path, err := formatFilePath(name, query+infoSuffix)
	if err != nil || len(query) > registry.MaxVersionLength {
		return registry.NewInvalidInputError("%.100q is not a version, a branch, a tag or a commit hash", query)
	}
	version, err := h.routes.SelectRoute(Protocol, name).Source.(*source).resolveQuery(upstream.WithVia(r.Context(), r.Request), name, path)
	if upstream.IsNotFound(err) {
		return registry.NewNotFoundError("upstream has no revision %q of %s", query, name)
	} else if err != nil {
		return upstream.WrapError(err)
	}
	return h.repo.ServeFile(w, r, name, version+infoSuffix)
}

// serveChecksumDB relays the checksum database. The bytes are unchanged, because the client verifies them.
func (h *handler) serveChecksumDB(w http.ResponseWriter, r *registry.Request, path string) error {
	if h.checksums == nil || !strings.HasPrefix(path, h.checksums.verifier.Name()+"/") {
		return registry.NewNotFoundError("this mirror does not relay that checksum database; see go.sumdb in its configuration")
	}
	body, err := h.readChecksumDB(r, path[len(h.checksums.verifier.Name())+1:])
	if upstream.IsNotFound(err) {
		return registry.NewNotFoundError("the checksum database has no such entry")
	} else if err != nil {
		if _, isDenied := errors.AsType[*registry.DeniedError](err); isDenied {
			return err
		}
		return upstream.WrapError(err)
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Cache-Control", "private, no-cache")
	w.Write(body)
	return nil
}

func (h *handler) readChecksumDB(r *registry.Request, path string) ([]byte, error) {
	ctx := upstream.WithVia(r.Context(), r.Request)
	if path == "supported" {
		return nil, nil
	}
	if tile, err := tlog.ParseTilePath(path); path == latestPath || err == nil && tile.H == tileHeight && tile.L >= 0 {
		return h.checksums.readResponse(ctx, path)
	}
	key, isLookup := strings.CutPrefix(path, lookupPrefix)
	name, version, _ := strings.Cut(key, "@")
	name, version, err := unescapeNames(name, version)
	switch {
	case err != nil:
		return nil, err
	case !isLookup || !isExactVersion(name, version):
		return nil, registry.NewNotFoundError("the checksum database serves lookup/MODULE@VERSION, tile/ and latest")
	case h.routes.SelectRoute(Protocol, name).IsPrivate():
		return nil, registry.NewNotFoundError("%s is private, so the mirror does not look it up in the checksum database; add it to GONOSUMDB", name)
	}
	if err := h.repo.AuthorizeDownload(r, name, version+modSuffix); err != nil {
		return nil, err
	}
	record, err := h.checksums.lookUpRecord(ctx, name, version)
	if err != nil {
		return nil, err
	}
	return record.response, nil
}

// FormatError implements registry.Handler. The go command prints the lines of the body that fit in 648 bytes, and omits
// a longer line entirely, so the summary starts a new line with each sentence.
func (*handler) FormatError(err *registry.HTTPError, _ *registry.Request, header http.Header) []byte {
	if err.Status == http.StatusMethodNotAllowed {
		header.Set("Allow", "GET, HEAD")
	}
	header.Set("Content-Type", plainTextType)
	summary, detail, _ := strings.Cut(err.FormatText(), "\n")
	return []byte(strings.TrimSpace(strings.ReplaceAll(summary, ". ", ".\n")+"\n"+detail) + "\n")
}
