// Package fakebrew simulates Homebrew's servers: the API under /api/, whose indexes are signed with a test key, and
// the bottle registry under /v2/. The real brew can install its bottles.
package fakebrew

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"sync"
	"time"

	"offing/internal/testutil/osvtest"
)

// Platform is the default platform of New.
const Platform = "x86_64_linux"

// Formula is one release of a formula. Its bottle installs a script, named after the formula, that prints the version.
type Formula struct {
	Name, Version             string
	Revision, Rebuild, Scheme int
	// Dependencies are formula names.
	Dependencies []string
	// Disabled is the date from which it is disabled, if any.
	Disabled time.Time
	// Created is the creation time in the bottle's manifest. It is omitted if it is zero.
	Created time.Time
	// Tag overrides the bottle's platform, for example with "all".
	Tag string
	// Payload is added to the bottle as a file, to vary its digest or size.
	Payload []byte
}

// Bottle has the content of a published bottle, and its paths relative to the registry root.
type Bottle struct {
	Blob, Manifest string
	Body           []byte
	sum            string
}

// Registry is an http.Handler for both the API and the bottle registry. It is safe for concurrent use.
type Registry struct {
	now       func() time.Time
	platforms []string

	mu               sync.Mutex
	formulae         map[string]Formula
	bottles          map[[2]string]Bottle // by platform and name
	casks            map[string]string
	aliases, renames map[string]string
	advisories       map[string][]osvtest.Record
	padding          int
	files            map[string][]byte
}

// New returns a registry for platforms, or for Platform if none is given. It has no index until SignIndex is called.
func New(now func() time.Time, platforms ...string) *Registry {
	if len(platforms) == 0 {
		platforms = []string{Platform}
	}
	return &Registry{
		now: now, platforms: platforms,
		formulae: map[string]Formula{}, bottles: map[[2]string]Bottle{}, casks: map[string]string{},
		aliases: map[string]string{}, renames: map[string]string{}, advisories: map[string][]osvtest.Record{},
		files: map[string][]byte{"/api/advisories.json": []byte(`{"meta":{},"advisories":{}}`)},
	}
}

func (r *Registry) withLock(edit func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	edit()
}

// PublishFormula uploads f and returns its bottle for the first platform. Like every change other than AddAdvisory and
// ReplaceFile, it appears in the index after the next SignIndex.
func (r *Registry) PublishFormula(f Formula) Bottle {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.formulae[f.Name] = f
	root := "/v2/homebrew/core/" + strings.NewReplacer("@", "/", "+", "x").Replace(f.Name)
	reference, suffix := f.formatFullVersion(), ""
	if f.Rebuild > 0 {
		reference, suffix = fmt.Sprint(reference, "-", f.Rebuild), fmt.Sprint(".", f.Rebuild)
	}
	var children []manifest
	for _, platform := range r.platforms {
		tag := cmp.Or(f.Tag, platform)
		b := Bottle{Manifest: root + "/manifests/" + reference, Body: f.buildBottle(tag)}
		b.sum = computeSHA256(b.Body)
		b.Blob = root + "/blobs/sha256:" + b.sum
		child := manifest{Annotations: map[string]string{
			"org.opencontainers.image.ref.name": f.formatFullVersion() + "." + tag + suffix,
			"sh.brew.bottle.digest":             b.sum,
			"sh.brew.tab":                       `{"homebrew_version":"6.0.0","changed_files":[],"runtime_dependencies":[]}`,
		}}
		bottleManifest := manifest{Schema: 2, Annotations: maps.Clone(child.Annotations)}
		if !f.Created.IsZero() {
			bottleManifest.Annotations["org.opencontainers.image.created"] = f.Created.UTC().Format(time.RFC3339)
		}
		child.Digest = "sha256:" + computeSHA256(marshalJSON(bottleManifest))
		children = append(children, child)
		r.files[b.Blob], r.files[root+"/manifests/"+child.Digest] = b.Body, marshalJSON(bottleManifest)
		r.bottles[[2]string{platform, f.Name}] = b
	}
	r.files[root+"/manifests/"+reference] = marshalJSON(manifest{Schema: 2, Manifests: children})
	return r.bottles[[2]string{r.platforms[0], f.Name}]
}

type manifest struct {
	Schema      int               `json:"schemaVersion,omitzero"`
	Digest      string            `json:"digest,omitempty"`
	Manifests   []manifest        `json:"manifests,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
}

// GetBottle returns the current bottle of the formula name for platform.
func (r *Registry) GetBottle(platform, name string) (b Bottle) {
	r.withLock(func() { b = r.bottles[[2]string{platform, name}] })
	return b
}

// RemoveFormula removes a formula from the index. Its bottles remain in the registry.
func (r *Registry) RemoveFormula(name string) { r.withLock(func() { delete(r.formulae, name) }) }

// RenameFormula removes the formula from and records to as its new name. The caller must publish the formula to.
func (r *Registry) RenameFormula(from, to string) {
	r.withLock(func() { delete(r.formulae, from); r.renames[from] = to })
}

// AddAlias gives a formula a second name.
func (r *Registry) AddAlias(alias, name string) { r.withLock(func() { r.aliases[alias] = name }) }

// SetCask sets a cask's version.
func (r *Registry) SetCask(name, version string) { r.withLock(func() { r.casks[name] = version }) }

// SetPadding adds count generated formulae and count casks to each index. 8,000 yields the size of the real index, 16
// MB.
func (r *Registry) SetPadding(count int) { r.withLock(func() { r.padding = count }) }

// AddAdvisory adds a record to the advisory feed.
func (r *Registry) AddAdvisory(name string, record osvtest.Record) {
	r.withLock(func() {
		r.advisories[name] = append(r.advisories[name], record)
		r.files["/api/advisories.json"] = marshalJSON(map[string]map[string][]osvtest.Record{"meta": {}, "advisories": r.advisories})
	})
}

// ReplaceFile makes the registry serve body at path.
func (r *Registry) ReplaceFile(path string, body []byte) { r.withLock(func() { r.files[path] = body }) }

// IndexPath returns the URL path of a platform's signed index.
func IndexPath(platform string) string { return "/api/internal/packages." + platform + ".jws.json" }

// ServeHTTP requires an Authorization header under /v2/ and redirects blob requests, like the real registry.
func (r *Registry) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	path, redirected := strings.CutPrefix(req.URL.Path, "/download")
	r.mu.Lock()
	body, ok := r.files[path]
	r.mu.Unlock()
	switch {
	case !redirected && strings.HasPrefix(path, "/v2/") && req.Header.Get("Authorization") == "":
		http.Error(w, "authentication required", http.StatusUnauthorized)
	case !ok:
		http.NotFound(w, req)
	case !redirected && strings.Contains(path, "/blobs/"):
		http.Redirect(w, req, "/download"+path, http.StatusTemporaryRedirect)
	default:
		w.Header().Set("Etag", `"`+computeSHA256(body)[:20]+`"`)
		http.ServeContent(w, req, "", time.Time{}, bytes.NewReader(body))
	}
}

func (f *Formula) formatFullVersion() string {
	if f.Revision > 0 {
		return fmt.Sprint(f.Version, "_", f.Revision)
	}
	return f.Version
}

// buildBottle returns the bottle archive. It ignores errors, because in-memory writes cannot fail.
func (f *Formula) buildBottle(tag string) []byte {
	var out bytes.Buffer
	compressor, _ := gzip.NewWriterLevel(&out, gzip.BestSpeed)
	files := tar.NewWriter(compressor)
	add := func(name string, body []byte) {
		_ = files.WriteHeader(&tar.Header{Name: f.Name + "/" + f.formatFullVersion() + "/" + name, Mode: 0o755, Size: int64(len(body))})
		_, _ = files.Write(body)
	}
	add("bin/"+f.Name, fmt.Appendf(nil, "#!/bin/sh\n# %s %d\necho %s\n", tag, f.Rebuild, f.formatFullVersion()))
	class := strings.ToUpper(f.Name[:1]) + strings.NewReplacer("@", "AT", "+", "x", ".", "", "-", "").Replace(f.Name[1:])
	add(".brew/"+f.Name+".rb", fmt.Appendf(nil, "class %s < Formula\n  url %q\n  version %q\nend\n", class, "https://source.test/"+f.Name+".tar.gz", f.Version))
	add("libexec/filler", f.Payload)
	_, _ = files.Close(), compressor.Close()
	return out.Bytes()
}

func computeSHA256(data []byte) string {
	digest := sha256.Sum256(data)
	return hex.EncodeToString(digest[:])
}
