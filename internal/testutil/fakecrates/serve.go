package fakecrates

import (
	"bytes"
	"cmp"
	"encoding/json/v2"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/klauspost/compress/gzhttp"
)

// IndexPath returns the path of a crate's index file, relative to the index root.
func IndexPath(name string) string {
	name = strings.ToLower(name)
	if len(name) > 3 {
		return path.Join(name[:2], name[2:4], name)
	}
	return path.Join([]string{"", "1", "2", "3/" + name[:1]}[len(name)], name)
}

// response is a pre-rendered HTTP response.
type response struct {
	contentType, etag string
	body              []byte
}

func newResponse(contentType string, body []byte) response {
	return response{contentType, `"` + computeSHA256(body)[:24] + `"`, body}
}

func (resp response) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", resp.contentType)
	w.Header().Set("ETag", resp.etag)
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(resp.body))
}

// ServeHTTP serves /index/…, /crates/<name>/<version>/download, /api/v1/crates/<name>/versions and the search.
func (r *Registry) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	r.routeRequest(req).ServeHTTP(w, req)
}

func (r *Registry) routeRequest(req *http.Request) http.Handler {
	r.mu.Lock()
	defer r.mu.Unlock()
	requestPath := req.URL.Path
	if content, ok := r.files[requestPath]; ok {
		return response{"application/gzip", `"file"`, content}
	}
	if requestPath == "/index/config.json" {
		origin := "http://" + req.Host
		if req.TLS != nil {
			origin = "https://" + req.Host
		}
		config := map[string]string{"dl": origin + "/crates"}
		if !r.options.NoAPI {
			config["api"] = origin
		}
		return newResponse("application/json", marshalJSON(config))
	}
	if name := path.Base(requestPath); len(r.versions[name]) > 0 && requestPath == "/index/"+IndexPath(name) {
		if _, ok := r.rendered[name]; !ok {
			r.rendered[name] = newResponse("text/plain", renderIndex(r.versions[name]))
		}
		return gzhttp.GzipHandler(r.rendered[name])
	}
	if name := path.Base(path.Dir(requestPath)); len(r.versions[name]) > 0 && requestPath == "/api/v1/crates/"+name+"/versions" {
		return newResponse("application/json", renderVersionsAPI(r.versions[name]))
	}
	if requestPath == "/api/v1/crates" {
		return newResponse("application/json", r.renderSearchResults(req.URL.Query().Get("q")))
	}
	return http.NotFoundHandler()
}

// renderSearchResults lists the last version of each crate whose name contains text.
func (r *Registry) renderSearchResults(text string) []byte {
	var results []map[string]any
	for _, name := range slices.Sorted(maps.Keys(r.versions)) {
		if versions := r.versions[name]; len(versions) > 0 && strings.Contains(name, text) {
			last := versions[len(versions)-1]
			results = append(results, map[string]any{"name": last.Name, "max_version": last.Version, "description": nil})
		}
	}
	return marshalJSON(map[string]any{"crates": results, "meta": map[string]int{"total": len(results)}})
}

func renderIndex(versions []*storedCrate) []byte {
	type dependency struct {
		Dep
		Features        []string `json:"features"`
		DefaultFeatures bool     `json:"default_features"`
		Target          *string  `json:"target"`
	}
	var body []byte
	for _, v := range versions {
		line := struct {
			Name     string       `json:"name"`
			Version  string       `json:"vers"`
			Deps     []dependency `json:"deps"`
			Checksum string       `json:"cksum"`
			Features struct{}     `json:"features"`
			Yanked   bool         `json:"yanked"`
			Pubtime  string       `json:"pubtime,omitempty"`
		}{Name: v.Name, Version: v.Version, Checksum: v.checksum, Yanked: v.yanked, Pubtime: v.RawTime}
		if v.RawTime == "" && !v.NoPubtime {
			line.Pubtime = v.formatPublishTime(time.RFC3339)
		}
		for _, dep := range v.Deps {
			dep.Kind = cmp.Or(dep.Kind, "normal")
			line.Deps = append(line.Deps, dependency{Dep: dep, DefaultFeatures: true})
		}
		body = append(append(body, marshalJSON(line)...), '\n')
	}
	return body
}

func renderVersionsAPI(versions []*storedCrate) []byte {
	type version struct {
		Number  string `json:"num"`
		Created string `json:"created_at,omitempty"`
	}
	var list []version
	for _, v := range versions {
		list = append(list, version{v.Version, v.formatPublishTime("2006-01-02T15:04:05.000000-07:00")})
	}
	return marshalJSON(map[string][]version{"versions": list})
}

func (v *storedCrate) formatPublishTime(layout string) string {
	if v.Published.IsZero() {
		return ""
	}
	return v.Published.UTC().Format(layout)
}

func marshalJSON(value any) []byte {
	body, err := json.Marshal(value, json.Deterministic(true))
	panicOnError(err)
	return body
}
