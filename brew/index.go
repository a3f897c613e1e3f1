package brew

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"offing/brew/archive"
	"offing/brew/syntax"
	"offing/registry"
)

// livePrefix follows the API path in the URL that serves the newest index without delay. Bottle downloads are
// evaluated the same way for both URLs.
const livePrefix = "live/"

// serveAPI serves a signed index. It reports errors with status 200: after an error status brew silently falls back to
// the public index, whereas a 200 response that is not JSON stops it.
func (b *backend) serveAPI(w http.ResponseWriter, r *registry.Request, path string) {
	path, live := strings.CutPrefix(path, livePrefix)
	if isAnalyticsPath(path) {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Cache-Control", "no-store")
		w.Write([]byte("{}\n"))
		return
	}
	if err := b.serveIndex(w, r, path, live); err != nil {
		problem := registry.HTTPError{Summary: "Offing has no index to serve here: " + err.Error()}
		w.Header().Set("Content-Type", plainTextType)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Set("X-Reason", problem.FormatLine())
		w.Write([]byte(problem.FormatText() + "\n"))
	}
}

// isAnalyticsPath matches formula/NAME.json and cask/NAME.json. These documents are unsigned and describe the newest
// version, so they are not forwarded. `brew info` reads only their analytics, but fails unless they are JSON.
func isAnalyticsPath(path string) bool {
	return (strings.HasPrefix(path, "formula/") || strings.HasPrefix(path, "cask/")) && strings.HasSuffix(path, ".json")
}

func (b *backend) serveIndex(w http.ResponseWriter, r *registry.Request, path string, live bool) error {
	name := strings.TrimSuffix(strings.TrimPrefix(path, archive.IndexPathPrefix), archive.IndexPathSuffix)
	if path != archive.FormatIndexPath(name) || !syntax.IsValidPlatform(name) {
		return fmt.Errorf("the mirror serves only %s, which requires brew 6 or later", archive.FormatIndexPath("PLATFORM"))
	}
	platform, err := b.archive.OpenPlatform(r.Context(), name)
	if err != nil {
		return err
	}
	snapshots, err := platform.ListSnapshots()
	if !live {
		b.advisories.waitIfStale(r.Context())
		snapshots, err = platform.SelectSnapshots(r.Caller.Ring)
	}
	if err != nil {
		b.deps.Log.Info("no Homebrew index to serve", "platform", name, "reason", err)
		return err
	}
	for _, snapshot := range slices.Backward(snapshots) {
		if err = writeSnapshot(w, r, platform, snapshot); err == nil || r.Context().Err() != nil {
			break
		}
		b.deps.Log.Error("cannot read an archived Homebrew index; falling back to an older one", "key", platform.FormatSnapshotKey(snapshot), "error", err)
	}
	return err
}

// writeSnapshot serves snapshot from a verified blob, or returns an error without writing anything. It omits
// Last-Modified and ignores If-Modified-Since: brew sends the time of its last check, so curl would discard every
// delayed index.
func writeSnapshot(w http.ResponseWriter, r *registry.Request, platform *archive.Platform, snapshot archive.Snapshot) error {
	compressed := r.AcceptsGzip()
	etag := `"` + snapshot.GetChecksum(compressed).String()[:32] + `"`
	setCacheHeaders := func() http.Header {
		header := w.Header()
		header.Set("Etag", etag)
		header.Set("Cache-Control", "private, no-cache")
		header.Set("Vary", "Accept-Encoding")
		return header
	}
	if strings.Contains(r.Header.Get("If-None-Match"), etag) {
		setCacheHeaders()
		w.WriteHeader(http.StatusNotModified)
		return nil
	}
	file, size, err := platform.OpenBlob(r.Context(), snapshot, compressed)
	if err != nil {
		return err
	}
	defer file.Close()
	header := setCacheHeaders()
	header.Set("Content-Type", "application/json")
	header.Set("Content-Length", strconv.FormatInt(size, 10))
	if compressed {
		header.Set("Content-Encoding", "gzip")
	}
	if r.Method != http.MethodHead {
		_, _ = io.CopyN(w, file, size) // The client detects a truncated body by its Content-Length.
	}
	return nil
}
