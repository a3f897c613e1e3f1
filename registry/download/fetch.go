package download

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/dustin/go-humanize"

	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/upstream"
	"offing/storage"
	"offing/storage/digest"
)

// ErrTooLarge is wrapped by the error for a file that is larger than Options.MaxFileSize.
var ErrTooLarge = errors.New("the file is over the limit")

// joinTransfer returns the transfer of target, and starts it if necessary. The caller must call releaseReference.
// incoming is the client's request, for loop detection, or nil.
func (m *Manager) joinTransfer(target Target, incoming *http.Request) *transfer {
	key := transferKey{target.Package, target.File.Name, target.IsSidecar, target.Digest}
	m.mu.Lock()
	defer m.mu.Unlock()
	if t := m.transfers[key]; t != nil {
		t.addReference()
		return t
	}
	// The caller and the goroutine below each hold one reference.
	t := &transfer{expectedDigest: target.Digest, size: -1, changed: make(chan struct{}), referenceCount: 2}
	if target.File.IsReencodable {
		t.expectedDigest = ""
	}
	m.transfers[key] = t
	ctx := m.backgroundCtx
	if incoming != nil {
		ctx = upstream.WithVia(ctx, incoming)
	}
	go func() {
		defer t.releaseReference()
		storedDigest, err := m.fetchFile(ctx, target, t)
		if err != nil {
			err = fmt.Errorf("fetch %s of %s: %w", key.file, key.pkg, err)
			m.opts.Log.Warn("a file was not stored", "error", err)
			if !errors.Is(err, storage.ErrUnavailable) {
				err = upstream.WrapError(err)
			}
		}
		m.mu.Lock()
		delete(m.transfers, key)
		m.mu.Unlock()
		t.updateProgress(func() { t.isDone, t.err, t.storedDigest = true, err, storedDigest })
	}()
	return t
}

// fetchFile stores target unless it is stored already, and returns its digest.
func (m *Manager) fetchFile(ctx context.Context, target Target, t *transfer) (_ digest.Digest, err error) {
	defer flight.RecoverPanic(&err)
	// An earlier transfer may have finished since the caller looked in the store.
	expected := target.Digest
	if expected == "" {
		expected = target.GetPinnedDigest()
	}
	if _, large, err := m.openFile(ctx, expected); err == nil {
		if large != nil {
			_ = large.Close()
		}
		return expected, nil
	}

	if target.File.IsReencodable {
		expected = ""
	}
	if err := m.opts.Fetches.BeginFetch(); err != nil {
		return "", err
	}
	defer m.opts.Fetches.EndFetch()
	actual, err := m.copyFromUpstream(ctx, target, t, expected)
	m.opts.Fetches.RecordResult(target.Package, upstream.KindFile, err)
	if err == nil && expected == "" {
		err = target.PinDigest(actual)
	}
	return actual, err
}

// copyFromUpstream downloads target through t into the store, and verifies it against expected unless that is empty.
func (m *Manager) copyFromUpstream(ctx context.Context, target Target, t *transfer, expected digest.Digest) (digest.Digest, error) {
	fileURL, err := target.Route.Source.ResolveFileURL(ctx, target.Package.Name, target.File)
	if err == nil && target.IsSidecar {
		fileURL, err = appendToURLPath(fileURL, target.File.Sidecar)
	}
	if err != nil {
		return "", err
	}
	resp, err := target.Route.Server.Get(upstream.WithRequestKind(ctx, upstream.KindFile), fileURL, http.Header{"Accept-Encoding": {"identity"}})
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return "", upstream.ErrUnexpectedNotModified
	}
	maxSize := m.opts.MaxFileSize
	errTooLarge := fmt.Errorf("%w of %s; raise limits.file if it is genuine", ErrTooLarge, humanize.IBytes(uint64(maxSize)))
	if resp.ContentLength > maxSize {
		return "", errTooLarge
	}
	upload, err := m.opts.Blobs.CreateUpload(expected)
	if err != nil {
		return "", err
	}
	t.updateProgress(func() { t.upload, t.size = upload, resp.ContentLength })

	buffer := copyBuffers.Get().(*copyBuffer)
	defer copyBuffers.Put(buffer)
	size, err := io.CopyBuffer(t, io.LimitReader(resp.Body, maxSize+1), buffer[:])
	switch {
	case err != nil:
		return "", err
	case size > maxSize:
		return "", errTooLarge
	}
	if verifier, ok := target.Route.Source.(registry.FileVerifier); ok {
		if err := verifier.VerifyFile(ctx, target.Package.Name, target.File, io.NewSectionReader(upload, 0, size)); err != nil {
			return "", err
		}
	}
	return upload.Commit()
}

func appendToURLPath(rawURL, suffix string) (string, error) {
	u, err := url.Parse(rawURL)
	if err != nil {
		return "", fmt.Errorf("%w: it is not a URL", upstream.ErrForbiddenURL)
	}
	u.Path, u.RawPath = u.Path+suffix, u.EscapedPath()+suffix
	return u.String(), nil
}
