package download

import (
	"context"
	"io"
	"net/http"
	"strconv"
	"sync"

	"offing/registry/policy"
	"offing/storage"
	"offing/storage/digest"
)

const (
	// maxBufferedSize is the size up to which a file is verified before any of it is sent, so that a failure is an
	// ordinary error response.
	maxBufferedSize = 1 << 20
	// withheldTailSize is the number of final bytes of a larger file that are sent only after its digest has matched.
	withheldTailSize = 64 << 10
)

type copyBuffer [128 << 10]byte

var copyBuffers = sync.Pool{New: func() any { return new(copyBuffer) }}

type transferKey struct {
	pkg       policy.Package
	file      string
	isSidecar bool
	digest    digest.Digest
}

// transfer is one fetch of a file from upstream into the store. Any number of clients read from it while it runs, and
// it continues if they disconnect.
type transfer struct {
	expectedDigest digest.Digest

	mu sync.Mutex
	progress
	// changed is closed and replaced whenever progress changes.
	changed        chan struct{}
	referenceCount int
	upload         *storage.Upload
}

type progress struct {
	// size is upstream's Content-Length, or -1.
	size, bytesWritten int64
	// If isDone is true and err is nil, the file is verified and stored under storedDigest.
	isDone       bool
	storedDigest digest.Digest
	err          error
}

// getSendableSize returns the length of the prefix of the file that clients may receive.
func (p progress) getSendableSize() int64 {
	switch {
	case p.isDone:
		return p.bytesWritten
	case p.size >= 0:
		return min(p.bytesWritten, p.size-withheldTailSize)
	default:
		return p.bytesWritten - withheldTailSize
	}
}

func (t *transfer) addReference() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.referenceCount++
}

// releaseReference closes the upload's temporary file when the last reference is released.
func (t *transfer) releaseReference() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.referenceCount--; t.referenceCount == 0 && t.upload != nil {
		_ = t.upload.Close()
	}
}

// updateProgress calls update with t.mu held, and wakes the waiting clients.
func (t *transfer) updateProgress(update func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	update()
	close(t.changed)
	t.changed = make(chan struct{})
}

// waitForProgress blocks until the transfer is done or isReady returns true.
func (t *transfer) waitForProgress(ctx context.Context, isReady func(progress) bool) (progress, error) {
	for {
		t.mu.Lock()
		current, changed := t.progress, t.changed
		t.mu.Unlock()
		if current.isDone || isReady(current) {
			return current, current.err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return current, ctx.Err()
		}
	}
}

// Write appends upstream's bytes to the upload.
func (t *transfer) Write(p []byte) (int, error) {
	n, err := t.upload.Write(p)
	t.updateProgress(func() { t.bytesWritten += int64(n) })
	return n, err
}

// streamResponse sends a large file while it is being fetched, and aborts the connection if verification fails. For a
// small file or a range request, it waits until the file is stored and returns false.
func (t *transfer) streamResponse(w http.ResponseWriter, r *http.Request, onStart func(digest.Digest)) (isStreamed bool, err error) {
	current, err := t.waitForProgress(r.Context(), func(p progress) bool {
		// Without a Content-Length or chunked encoding, a client cannot distinguish an abort from the end of the body.
		isFramed := p.size >= 0 || r.ProtoAtLeast(1, 1)
		return r.Header["Range"] == nil && isFramed && max(p.size, p.bytesWritten) > maxBufferedSize
	})
	if err != nil || current.isDone {
		return false, err
	}
	onStart(t.expectedDigest)
	setFileHeaders(w.Header(), t.expectedDigest)
	if current.size >= 0 {
		w.Header().Set("Content-Length", strconv.FormatInt(current.size, 10))
	}
	if t.copyToClient(r.Context(), w) != nil {
		panic(http.ErrAbortHandler)
	}
	return true, nil
}

func (t *transfer) copyToClient(ctx context.Context, w http.ResponseWriter) error {
	buffer := copyBuffers.Get().(*copyBuffer)
	defer copyBuffers.Put(buffer)
	var bytesSent int64
	for {
		if err := http.NewResponseController(w).Flush(); err != nil {
			return err
		}
		current, err := t.waitForProgress(ctx, func(p progress) bool { return p.getSendableSize() > bytesSent })
		if err != nil {
			return err
		}
		// The struct hides the ReadFrom method of w, which would ignore the buffer.
		n, err := io.CopyBuffer(struct{ io.Writer }{w}, io.NewSectionReader(t.upload, bytesSent, current.getSendableSize()-bytesSent), buffer[:])
		if bytesSent += n; err != nil || current.isDone {
			return err
		}
	}
}
