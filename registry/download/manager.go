// Package download serves files from memory or the object store, and fetches missing files from upstream. A file is
// stored, and sent completely, only after its digest has been verified. The package applies no policy: its caller
// authorizes each download first.
package download

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net/http"
	"os"
	"sync"
	"time"

	"offing/internal/lib/memcache"
	"offing/internal/lib/response"
	"offing/registry"
	"offing/registry/policy"
	"offing/registry/upstream"
	"offing/storage"
	"offing/storage/digest"
)

const (
	// maxSmallFileSize is the size up to which a file is cached in memory.
	maxSmallFileSize  = 128 << 10
	binaryContentType = "application/octet-stream"
)

var (
	binaryContentTypeHeader = []string{binaryContentType}
	acceptRangesHeader      = []string{"bytes"}
)

// Options configure a Manager.
type Options struct {
	Blobs   *storage.Blobs
	Fetches *upstream.FetchTracker
	// MaxFileSize limits one file, in bytes.
	MaxFileSize int64
	// Pool holds the small files, of which SmallFileMemory bytes are guaranteed.
	Pool            *memcache.Pool
	SmallFileMemory int64
	Log             *slog.Logger
}

// Manager serves and fetches files. It is safe for concurrent use.
type Manager struct {
	opts          Options
	backgroundCtx context.Context
	smallFiles    *memcache.Cache[digest.Digest, *response.Cached]

	mu        sync.Mutex
	transfers map[transferKey]*transfer
}

// Target is a file or a sidecar to fetch from upstream.
type Target struct {
	Package   policy.Package
	Route     *upstream.Route
	File      registry.File
	IsSidecar bool
	// Digest is the expected digest. If it is empty, the two functions below are used.
	Digest digest.Digest
	// GetPinnedDigest returns the digest that a concurrent fetch has pinned, or the empty string.
	GetPinnedDigest func() digest.Digest
	// PinDigest records the digest of the fetched content. It fails if a different one is pinned.
	PinDigest func(digest.Digest) error
}

// New returns a Manager. Fetches, which requests share, run until ctx ends.
func New(ctx context.Context, opts Options) *Manager {
	return &Manager{
		opts: opts, backgroundCtx: ctx, transfers: map[transferKey]*transfer{},
		smallFiles: memcache.New[digest.Digest, *response.Cached](opts.Pool, opts.SmallFileMemory),
	}
}

// ServeStored serves the stored file with fileDigest, calling onStart before the first byte. It is the only source of
// range responses. It returns false and no error, having written nothing, if the file must be fetched from upstream.
func (m *Manager) ServeStored(w http.ResponseWriter, r *http.Request, fileDigest digest.Digest, onStart func(digest.Digest)) (isServed bool, err error) {
	err = m.writeStoredFile(w, r, fileDigest, onStart)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, storage.ErrUnavailable) {
		return false, nil
	}
	return err == nil, err
}

// FetchAndServe fetches target, once for all concurrent callers, and serves it. It calls onStart with the expected or
// verified digest before the first byte. A HEAD request fetches nothing.
func (m *Manager) FetchAndServe(w http.ResponseWriter, r *http.Request, target Target, onStart func(digest.Digest)) error {
	if r.Method == http.MethodHead {
		// The size is unknown, and a client needs it for range requests. Without Accept-Ranges, uv sends a plain GET.
		setFileHeaders(w.Header(), target.Digest)
		w.Header().Del("Accept-Ranges")
		return nil
	}
	t := m.joinTransfer(target, r)
	defer t.releaseReference()
	if isStreamed, err := t.streamResponse(w, r, onStart); isStreamed || err != nil {
		return err
	}
	return m.writeStoredFile(w, r, t.storedDigest, onStart)
}

// ReadFile stores target if necessary, and returns at most maxSize bytes of it. The caller must not modify them.
func (m *Manager) ReadFile(ctx context.Context, target Target, maxSize int64) ([]byte, error) {
	storedDigest, err := m.storeFile(ctx, target)
	if err != nil {
		return nil, err
	}
	small, large, err := m.openFile(ctx, storedDigest)
	if err != nil {
		return nil, err
	}
	if large == nil {
		return small.Body, nil
	}
	defer large.Close()
	return io.ReadAll(io.LimitReader(large, maxSize))
}

// OpenFile stores target if necessary, and returns it with its size and digest. The caller must close it.
func (m *Manager) OpenFile(ctx context.Context, target Target) (*os.File, int64, digest.Digest, error) {
	storedDigest, err := m.storeFile(ctx, target)
	if err != nil {
		return nil, 0, "", err
	}
	file, size, err := m.opts.Blobs.Open(ctx, storedDigest)
	if errors.Is(err, fs.ErrNotExist) { // A copy in memory has outlived the object.
		m.smallFiles.RemoveValue(storedDigest)
		if storedDigest, err = m.storeFile(ctx, target); err == nil {
			file, size, err = m.opts.Blobs.Open(ctx, storedDigest)
		}
	}
	return file, size, storedDigest, err
}

// EnsureStored verifies target in the object store, and fetches it if it is missing or corrupt. It ignores the copies
// in memory and on the local disk, which can outlive the object.
func (m *Manager) EnsureStored(ctx context.Context, target Target) (isFetched bool, err error) {
	if err := ctx.Err(); err != nil {
		return false, err
	}
	if target.Digest != "" {
		m.opts.Blobs.RecordUse(target.Digest)
		condition, err := m.opts.Blobs.Verify(ctx, target.Digest)
		if condition != storage.Lost && !errors.Is(err, fs.ErrNotExist) {
			return false, err
		}
		m.smallFiles.RemoveValue(target.Digest)
	}
	_, err = m.storeFile(ctx, target)
	return true, err
}

// storeFile waits until target is stored, and returns its digest.
func (m *Manager) storeFile(ctx context.Context, target Target) (digest.Digest, error) {
	t := m.joinTransfer(target, nil)
	defer t.releaseReference()
	final, err := t.waitForProgress(ctx, func(progress) bool { return false })
	return final.storedDigest, err
}

func (m *Manager) writeStoredFile(w http.ResponseWriter, r *http.Request, fileDigest digest.Digest, onStart func(digest.Digest)) error {
	small, large, err := m.openFile(r.Context(), fileDigest)
	if err != nil {
		return err
	}
	onStart(fileDigest)
	var content io.ReadSeeker
	switch {
	case large != nil:
		defer large.Close()
		content = large
	case r.Header["Range"] != nil:
		content = bytes.NewReader(small.Body)
	default:
		w.Header()["Accept-Ranges"] = acceptRangesHeader
		small.WriteResponse(w, r, false)
		return nil
	}
	setFileHeaders(w.Header(), fileDigest)
	http.ServeContent(w, r, "", time.Time{}, content)
	return nil
}

// openFile returns either a small file in memory, or a large file that the caller must close.
func (m *Manager) openFile(ctx context.Context, fileDigest digest.Digest) (small *response.Cached, large io.ReadSeekCloser, err error) {
	if fileDigest == "" {
		return nil, nil, fs.ErrNotExist
	}
	m.opts.Blobs.RecordUse(fileDigest)
	if small, ok := m.smallFiles.GetValue(fileDigest); ok {
		return small, nil, nil
	}
	file, size, err := m.opts.Blobs.Open(ctx, fileDigest)
	if err != nil {
		return nil, nil, err
	}
	if size > maxSmallFileSize {
		return nil, file, nil
	}
	defer file.Close()
	body := make([]byte, size)
	if _, err := io.ReadFull(file, body); err != nil {
		return nil, nil, fmt.Errorf("%w: read %s: %w", storage.ErrUnavailable, fileDigest, err)
	}
	small = response.New(body, false, binaryContentType, formatETag(fileDigest))
	m.smallFiles.SetValue(fileDigest, small, small.EstimateSize())
	return small, nil, nil
}

func formatETag(fileDigest digest.Digest) string { return `"` + fileDigest.GetHex()[:32] + `"` }

func setFileHeaders(header http.Header, fileDigest digest.Digest) {
	header["Accept-Ranges"] = acceptRangesHeader
	header["Content-Type"] = binaryContentTypeHeader
	header["Cache-Control"] = response.CacheControl
	if fileDigest != "" {
		header["Etag"] = []string{formatETag(fileDigest)}
	}
}
