package fakego

import (
	"bytes"
	"encoding/json/v2"
	"maps"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/mod/module"
	"golang.org/x/mod/semver"
	"golang.org/x/mod/sumdb"
)

// ServeHTTP serves the GOPROXY protocol at the root, the checksum database at /sumdb/sum.test/, and the feed at /index.
func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	p.logDueEntries()
	body, exists := p.renderResponse(r)
	p.mu.Unlock()
	switch {
	case exists:
		w.Header().Set("Content-Type", "application/octet-stream")
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(body))
	case strings.HasPrefix(r.URL.Path, "/sumdb/"):
		http.StripPrefix("/sumdb/"+SumDBName, sumdb.NewServer(p.log)).ServeHTTP(w, r)
	default:
		http.NotFound(w, r)
	}
}

func (p *Proxy) renderResponse(r *http.Request) (body []byte, exists bool) {
	switch r.URL.Path {
	case "/sumdb/" + SumDBName + "/supported":
		return nil, true
	case "/index":
		return p.renderFeed(r), true
	}
	escapedPath, file, _ := strings.Cut(r.URL.Path[1:], "/@")
	modulePath, _ := module.UnescapePath(escapedPath)
	versions := slices.SortedFunc(maps.Keys(p.modules[modulePath]), semver.Compare)
	if len(versions) == 0 {
		return nil, false
	}
	if file == "v/list" {
		return []byte(strings.Join(append(slices.DeleteFunc(versions, module.IsPseudoVersion), ""), "\n")), true
	}
	suffix := path.Ext(file)
	version, _ := module.UnescapeVersion(strings.TrimSuffix(strings.TrimPrefix(file, "v/"), suffix))
	if file == "latest" {
		version, suffix = versions[len(versions)-1], ".info"
	} else if resolved, ok := p.queries[module.Version{Path: modulePath, Version: version}]; ok && suffix == ".info" {
		version = resolved
	}
	m := p.modules[modulePath][version]
	if m == nil {
		return nil, false
	}
	body, exists = map[string][]byte{".info": marshalJSON(map[string]any{"Version": m.Version, "Time": m.Committed.UTC()}), ".mod": m.GoMod, ".zip": m.Zip}[suffix]
	return body, exists
}

func (p *Proxy) renderFeed(r *http.Request) (body []byte) {
	since, _ := time.Parse(time.RFC3339, r.URL.Query().Get("since"))
	limit, _ := strconv.Atoi(r.URL.Query().Get("limit"))
	for _, entry := range p.feed {
		if !entry.Timestamp.Before(since) && limit > 0 {
			body, limit = append(append(body, marshalJSON(entry)...), '\n'), limit-1
		}
	}
	return body
}

func marshalJSON(value any) []byte {
	body, err := json.Marshal(value, json.Deterministic(true))
	panicOnError(err)
	return body
}
