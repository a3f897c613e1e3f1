package outbox

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"offing/internal/lib/sanitize"
)

// FetchPath is the path, on the mirror's port in a sandbox, at which git can fetch the configured remote.
const FetchPath = "/remote.git"

const (
	// minFetchInterval limits how often the agent can make the host contact the remote.
	minFetchInterval    = 2 * time.Second
	maxFetchRequestSize = 16 << 20
)

// fetchHandler serves the branches of the remote by git's smart HTTP protocol, from the host's private copy.
type fetchHandler struct {
	outbox *Outbox
	record func(action, subject string, err error)

	// mu allows one git process at a time, which bounds the host's resources that the agent can use.
	mu           sync.Mutex
	snapshot     *remoteSnapshot
	fetchedAt    time.Time
	objectFormat string
}

// NewFetchHandler returns a read-only git server for FetchPath. The agent's requests never reach the remote: the handler
// updates the private copy with the user's credentials, passes the result to record, and serves that copy. If opts has
// no usable remote, every response has the reason.
func NewFetchHandler(opts Options, record func(action, subject string, err error)) http.Handler {
	var o *Outbox
	err := errors.New("the run has no remote; ask the user to set outbox.remote or OFFING_OUTBOX_REMOTE, and to start the run again")
	if opts.Config.Remote != "" {
		o, err = Open(opts)
	}
	if err != nil {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, err.Error(), http.StatusForbidden) })
	}
	o.git.disablePrompts()
	return &fetchHandler{outbox: o, record: record, objectFormat: "sha1"}
}

func (h *fetchHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	defer h.mu.Unlock()
	var err error
	switch r.Method + " " + strings.TrimPrefix(r.URL.RequestURI(), FetchPath) {
	case "GET /info/refs?service=git-upload-pack":
		if err = h.updateSnapshot(r.Context()); err == nil {
			w.Header().Set("Content-Type", "application/x-git-upload-pack-advertisement")
			fmt.Fprint(w, "001e# service=git-upload-pack\n0000")
			h.runUploadPack(w, r, nil, "--advertise-refs")
		}
	case "POST /git-upload-pack":
		var body io.Reader = r.Body
		if r.Header.Get("Content-Encoding") == "gzip" {
			body, err = gzip.NewReader(body)
		}
		var request []byte
		if err == nil {
			request, err = io.ReadAll(io.LimitReader(body, maxFetchRequestSize))
		}
		if err == nil && (h.snapshot == nil || h.snapshot.err != nil) {
			err = errors.New("request the list of branches first")
		}
		if err == nil {
			w.Header().Set("Content-Type", "application/x-git-upload-pack-result")
			h.runUploadPack(w, r, bytes.NewReader(request))
		}
	default:
		http.Error(w, "The remote is read-only in the sandbox. To push a branch, run `offing outbox put`.", http.StatusForbidden)
	}
	if err != nil {
		http.Error(w, sanitize.ReplaceUnprintable(err.Error()), http.StatusBadGateway)
	}
}

func (h *fetchHandler) updateSnapshot(ctx context.Context) error {
	if time.Since(h.fetchedAt) >= minFetchInterval {
		remote := h.outbox.remote
		remote.clearSnapshots()
		// A fetch fails if the copy has another hash algorithm than the remote.
		if h.snapshot = remote.getSnapshot(ctx, h.objectFormat); h.snapshot.err != nil {
			h.objectFormat = cmp.Or(remote.fetchObjectFormat(ctx), h.objectFormat)
			h.snapshot = remote.getSnapshot(ctx, h.objectFormat)
		}
		h.fetchedAt = time.Now()
		h.record("fetch", h.outbox.GetRemote(), h.snapshot.err)
	}
	return h.snapshot.err
}

func (h *fetchHandler) runUploadPack(w io.Writer, r *http.Request, stdin io.Reader, options ...string) {
	repo := filepath.Dir(h.snapshot.objectsDir)
	// After a failure the response is incomplete, which the client's git reports.
	_ = h.outbox.git.streamIsolated(r.Context(), repo, stdin, func(stdout io.Reader) error {
		_, err := io.Copy(w, stdout)
		return err
	}, append(append([]string{"upload-pack", "--stateless-rpc", "--strict"}, options...), repo)...)
}

// FetchRemote updates the origin/* branches of the repository in dir through the sandbox's mirror port at serverURL. It
// must be called only on the agent's side.
func FetchRemote(ctx context.Context, dir string, env []string, serverURL string) error {
	_, err := runAgentGit(ctx, dir, env, "fetch", "--prune", strings.TrimSuffix(serverURL, "/")+FetchPath, "+refs/heads/*:refs/remotes/origin/*")
	return err
}
