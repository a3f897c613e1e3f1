package fakenpm

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

const abbreviatedType = "application/vnd.npm.install-v1+json"

// variant is the cache key of a rendered packument.
type variant struct {
	root        string
	abbreviated bool
}

type document struct {
	plain, compressed []byte
	etag              string
}

// ServeHTTP implements the routes of the public registry that the mirror uses.
func (r *Registry) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	path := strings.TrimPrefix(req.URL.Path, "/")
	switch path {
	case "-/npm/v1/security/advisories/bulk":
		r.serveAudit(w, req)
		return
	case "-/v1/search":
		r.serveSearch(w, req.URL.Query().Get("text"))
		return
	case "-/npm/v1/keys":
		writeJSON(w, http.StatusOK, jsontext.Value(`{"keys":[{"keyid":"SHA256:fake","keytype":"ecdsa-sha2-nistp256","expires":null}]}`))
		return
	}
	if spec, ok := strings.CutPrefix(path, "-/npm/v1/attestations/"); ok {
		at := max(strings.LastIndexByte(spec, '@'), 0)
		if s := r.getRelease(spec[:at], strings.TrimPrefix(spec[at:], "@")); s != nil && s.Attested {
			writeJSON(w, http.StatusOK, jsontext.Value(`{"attestations":[{"predicateType":"https://provenance.test/v1","bundle":{}}]}`))
			return
		}
	} else if name, _, ok := strings.Cut(path, "/-/"); ok {
		version := strings.TrimSuffix(strings.TrimPrefix(path, strings.TrimSuffix(TarballPath(name, ""), ".tgz")), ".tgz")
		if tarball := r.GetTarball(name, version); tarball != nil {
			w.Header().Set("Content-Type", "application/octet-stream")
			http.ServeContent(w, req, "", time.Time{}, bytes.NewReader(tarball))
			return
		}
	} else if r.servePackument(w, req, path) {
		return
	}
	writeJSON(w, http.StatusNotFound, jsontext.Value(`{"error":"Not found"}`))
}

func writeJSON(w http.ResponseWriter, status int, body jsontext.Value) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write(body)
}

// servePackument reports whether the package exists.
func (r *Registry) servePackument(w http.ResponseWriter, req *http.Request, name string) bool {
	v := variant{"http://" + req.Host + "/", strings.Contains(req.Header.Get("Accept"), abbreviatedType)}
	if req.TLS != nil {
		v.root = "https://" + req.Host + "/"
	}
	doc := r.getPackument(name, v)
	if doc == nil {
		return false
	}
	header := w.Header()
	header.Set("ETag", doc.etag)
	header.Set("Vary", "Accept, Accept-Encoding")
	if req.Header.Get("If-None-Match") == doc.etag {
		w.WriteHeader(http.StatusNotModified)
		return true
	}
	header.Set("Content-Type", "application/json")
	if v.abbreviated {
		header.Set("Content-Type", abbreviatedType)
	}
	body := doc.plain
	if strings.Contains(req.Header.Get("Accept-Encoding"), "gzip") {
		header.Set("Content-Encoding", "gzip")
		body = doc.compressed
	}
	header.Set("Content-Length", strconv.Itoa(len(body)))
	_, _ = w.Write(body)
	return true
}

func (r *Registry) getPackument(name string, v variant) *document {
	r.mu.Lock()
	defer r.mu.Unlock()
	p := r.packages[name]
	if p == nil {
		return nil
	}
	if p.rendered[v] == nil {
		plain := p.renderPackument(name, v)
		var compressed bytes.Buffer
		compressor := compressorPool.Get().(*gzip.Writer)
		defer compressorPool.Put(compressor)
		compressor.Reset(&compressed)
		_, _ = compressor.Write(plain) // Close repeats any error.
		panicOnError(compressor.Close())
		p.rendered[v] = &document{plain, compressed.Bytes(), fmt.Sprintf(`W/"%x"`, sha256.Sum256(plain))}
	}
	return p.rendered[v]
}

// renderPackument lists versions in publish order. The abbreviated format has no publish times.
func (p *storedPackage) renderPackument(name string, v variant) []byte {
	out := fmt.Appendf(nil, `{"_id":%[1]s,"name":%[1]s,`, marshalJSON(name))
	if p.unpublished {
		times := map[string]jsontext.Value{"unpublished": jsontext.Value(`{"time":"2026-01-01T00:00:00.000Z","versions":[]}`)}
		for key, timestamp := range p.times {
			times[key] = marshalJSON(timestamp)
		}
		return fmt.Appendf(out, `"time":%s}`, marshalJSON(times))
	}
	out = fmt.Appendf(out, `"dist-tags":%s,"versions":{`, marshalJSON(p.tags))
	for i, s := range p.releases {
		if i > 0 {
			out = append(out, ',')
		}
		d := dist{Integrity: s.integrity, Shasum: s.shasum, Tarball: v.root + TarballPath(name, s.Version)}
		if s.Attested {
			d.Attestations = &attestations{
				URL:        v.root + "-/npm/v1/attestations/" + strings.Replace(name, "/", "%2f", 1) + "@" + s.Version,
				Provenance: map[string]string{"predicateType": "https://provenance.test/v1"},
			}
		}
		out = fmt.Appendf(out, `%s:%s`, marshalJSON(s.Version), s.renderManifest(&d))
	}
	if v.abbreviated {
		return fmt.Appendf(out, `},"modified":%s}`, marshalJSON(p.times["modified"]))
	}
	return fmt.Appendf(out, `},"time":%s,"readme":"A package for tests."}`, marshalJSON(p.times))
}

func (r *Registry) serveAudit(w http.ResponseWriter, req *http.Request) {
	var body io.Reader = req.Body
	var err error
	if req.Header.Get("Content-Encoding") == "gzip" {
		body, err = gzip.NewReader(body)
	}
	var query map[string][]string
	if err != nil || req.Method != http.MethodPost || json.UnmarshalRead(body, &query) != nil {
		writeJSON(w, http.StatusBadRequest, jsontext.Value(`{"error":"Bad request"}`))
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	report := map[string][]Advisory{}
	for name := range query {
		r.audited = append(r.audited, name)
		if found := r.advisories[name]; found != nil {
			report[name] = found
		}
	}
	writeJSON(w, http.StatusOK, marshalJSON(report))
}

// serveSearch finds the names that contain text.
func (r *Registry) serveSearch(w http.ResponseWriter, text string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	results := []jsontext.Value{}
	for _, name := range slices.Sorted(maps.Keys(r.packages)) {
		p := r.packages[name]
		if latest := p.tags["latest"]; latest != "" && strings.Contains(name, text) {
			results = append(results, fmt.Appendf(nil, `{"package":{"name":%s,"version":%s,"date":%s,"maintainers":[]},"score":{"final":1}}`,
				marshalJSON(name), marshalJSON(latest), marshalJSON(p.times[latest])))
		}
	}
	writeJSON(w, http.StatusOK, fmt.Appendf(nil, `{"objects":%s,"total":%d}`, marshalJSON(results), len(results)))
}
