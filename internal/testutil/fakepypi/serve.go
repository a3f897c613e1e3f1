package fakepypi

import (
	"bytes"
	"encoding/json/v2"
	"fmt"
	"html"
	"net/http"
	"strings"
	"time"

	"github.com/klauspost/compress/gzhttp"
)

// JSONType is the media type of a simple page as JSON.
const JSONType = "application/vnd.pypi.simple.v1+json"

// Page is a simple API page in JSON. Tests also use it to decode the mirror's responses.
type Page struct {
	Files []Link `json:"files"`
	Meta  struct {
		APIVersion string `json:"api-version"`
	} `json:"meta"`
	Name   string `json:"name"`
	Status struct {
		Status string `json:"status"`
	} `json:"project-status"`
	Versions []string `json:"versions"`
}

// Link is a file on a Page.
type Link struct {
	// CoreMetadata is a bool or an object of hashes, and Yanked is a bool or a reason.
	CoreMetadata   any               `json:"core-metadata"`
	Filename       string            `json:"filename"`
	Hashes         map[string]string `json:"hashes"`
	Provenance     string            `json:"provenance,omitempty"`
	RequiresPython string            `json:"requires-python,omitempty"`
	Size           int               `json:"size"`
	UploadTime     string            `json:"upload-time,omitempty"`
	URL            string            `json:"url"`
	Yanked         any               `json:"yanked"`
}

// response is a pre-rendered HTTP response.
type response struct {
	contentType, etag string
	body              []byte
}

func (p response) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", p.contentType)
	w.Header().Set("ETag", p.etag)
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(p.body))
}

// ServeHTTP serves /simple/<project>/, /pypi/<project>/json and /packages/….
func (r *Registry) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	r.routeRequest(req).ServeHTTP(w, req)
}

func (r *Registry) routeRequest(req *http.Request) http.Handler {
	r.mu.Lock()
	defer r.mu.Unlock()
	if content, ok := r.files[req.URL.Path]; ok {
		return response{"application/octet-stream", `"file"`, content}
	}
	parts := strings.Split(req.URL.Path, "/")
	if len(parts) != 4 || r.projects[parts[2]] == nil {
		return http.NotFoundHandler()
	}
	name, p := parts[2], r.projects[parts[2]]
	origin := "http://" + req.Host
	if req.TLS != nil {
		origin = "https://" + req.Host
	}
	contentType, render := JSONType, p.renderJSON
	switch route := parts[1] + "/" + parts[3]; {
	case route == "pypi/json" && !r.options.NoJSONAPI:
		contentType, render = "application/json", p.renderJSONAPI
	case route != "simple/":
		return http.NotFoundHandler()
	case r.options.HTMLOnly || !strings.Contains(req.Header.Get("Accept"), JSONType):
		contentType, render = "text/html", p.renderHTML
	}
	cached, ok := p.pages[contentType+origin]
	if !ok {
		body := render(name, origin)
		cached = response{contentType, `"` + computeSHA256(body)[:24] + `"`, body}
		p.pages[contentType+origin] = cached
	}
	return gzhttp.GzipHandler(cached)
}

func (f *storedFile) formatUploadTime() string {
	if f.RawTime != "" || f.Published.IsZero() {
		return f.RawTime
	}
	return f.Published.UTC().Format("2006-01-02T15:04:05.000000Z")
}

func (p *project) renderJSON(name, origin string) []byte {
	out := Page{Name: name}
	out.Meta.APIVersion, out.Status.Status = "1.4", p.status
	seen := map[string]bool{}
	for _, f := range p.files {
		link := Link{
			Filename: f.Filename, URL: origin + f.path, Hashes: map[string]string{"sha256": f.digest}, Size: f.size,
			RequiresPython: f.RequiresPython, UploadTime: f.formatUploadTime(), CoreMetadata: false, Yanked: false,
		}
		if f.metadataDigest != "" {
			link.CoreMetadata = map[string]string{"sha256": f.metadataDigest}
		}
		if f.Attested {
			link.Provenance = "https://provenance.test/" + f.Filename
		}
		if f.yanked != "" {
			link.Yanked = f.yanked
		}
		if out.Files = append(out.Files, link); !seen[f.Version] {
			out.Versions, seen[f.Version] = append(out.Versions, f.Version), true
		}
	}
	body, err := json.Marshal(out)
	panicOnError(err)
	return body
}

func (p *project) renderHTML(name, _ string) []byte {
	out := fmt.Appendf(nil, `<!DOCTYPE html><html><head><meta name="pypi:repository-version" content="1.4">`+
		`<meta name="pypi:project-status" content="%s"><title>Links for %s</title></head><body>`, p.status, name)
	for _, f := range p.files {
		out = fmt.Appendf(out, "\n"+`<a href="../..%s#sha256=%s"`, f.path, f.digest)
		if f.RequiresPython != "" {
			out = fmt.Appendf(out, ` data-requires-python="%s"`, html.EscapeString(f.RequiresPython))
		}
		if f.metadataDigest != "" {
			out = fmt.Appendf(out, ` data-core-metadata="sha256=%s"`, f.metadataDigest)
		}
		if f.yanked != "" {
			out = fmt.Appendf(out, ` data-yanked="%s"`, html.EscapeString(f.yanked))
		}
		out = fmt.Appendf(out, ">%s</a><br />", f.Filename)
	}
	return append(out, "\n</body></html>\n"...)
}

func (p *project) renderJSONAPI(_, _ string) []byte {
	type upload struct {
		Filename string `json:"filename"`
		Time     string `json:"upload_time_iso_8601,omitempty"`
	}
	releases := map[string][]upload{}
	for _, f := range p.files {
		releases[f.Version] = append(releases[f.Version], upload{f.Filename, f.formatUploadTime()})
	}
	body, err := json.Marshal(map[string]map[string][]upload{"releases": releases}, json.Deterministic(true))
	panicOnError(err)
	return body
}
