package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v7"

	"offing/storage/digest"
)

const (
	pendingDir    = "#pending"
	uploadWorkers = 4
)

// uploader copies committed blobs from the local cache to S3. From before its commit until S3 has it, a blob is pinned
// and has a marker file in pendingDir.
type uploader struct {
	cache  *localCache
	remote Bucket
	log    *slog.Logger
	wake   chan struct{}

	mu      sync.Mutex
	queue   []digest.Digest
	pending int           // the number of blobs that are marked and not yet uploaded
	idle    chan struct{} // closed when pending reaches zero
}

// newUploader returns an uploader whose queue has the blobs that earlier processes left pending.
func newUploader(cache *localCache, remote Bucket, log *slog.Logger) (*uploader, error) {
	u := &uploader{cache: cache, remote: remote, log: log, wake: make(chan struct{}, uploadWorkers)}
	markers, err := os.ReadDir(cache.directory.getPath(pendingDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, WrapUnavailable(err)
	}
	for _, marker := range markers {
		if d, err := digest.Parse(strings.Replace(marker.Name(), "-", ":", 1)); err == nil {
			u.addPending(d)
			u.enqueueBlob(d)
		}
	}
	return u, nil
}

func getMarkerKey(d digest.Digest) string {
	return pendingDir + "/" + d.GetAlgorithm() + "-" + d.GetHex()
}

// markPending durably records that d must be uploaded. The caller must then call enqueueBlob.
func (u *uploader) markPending(d digest.Digest) error {
	directory := u.cache.directory
	err := directory.makeDirs(directory.getPath(pendingDir))
	if err == nil {
		err = os.WriteFile(directory.getPath(getMarkerKey(d)), nil, 0o600)
	}
	if err == nil {
		err = syncDir(directory.getPath(pendingDir))
	}
	if err != nil {
		return directory.health.RecordFailure(err)
	}
	u.addPending(d)
	return nil
}

func (u *uploader) addPending(d digest.Digest) {
	u.cache.pinKey(formatBlobKey(d))
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.pending++; u.pending == 1 {
		u.idle = make(chan struct{})
	}
}

func (u *uploader) removePending(d digest.Digest) {
	_ = u.cache.directory.removeFile(getMarkerKey(d)) // A leftover marker causes only one redundant upload.
	u.cache.unpinKey(formatBlobKey(d))
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.pending--; u.pending == 0 {
		close(u.idle)
	}
}

func (u *uploader) enqueueBlob(d digest.Digest) {
	u.mu.Lock()
	u.queue = append(u.queue, d)
	u.mu.Unlock()
	select {
	case u.wake <- struct{}{}:
	default:
	}
}

func (u *uploader) dequeueBlob() (digest.Digest, bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(u.queue) == 0 {
		return "", false
	}
	d := u.queue[0]
	u.queue = u.queue[1:]
	return d, true
}

// runWorker uploads queued blobs until ctx is canceled. A failed blob moves to the end of the queue, so that a blob
// that S3 keeps rejecting does not block the others.
func (u *uploader) runWorker(ctx context.Context) {
	retryBackoff := backoff.NewExponentialBackOff()
	retryBackoff.InitialInterval, retryBackoff.MaxInterval = 100*time.Millisecond, 5*time.Second
	for ctx.Err() == nil {
		d, ok := u.dequeueBlob()
		if !ok {
			select {
			case <-ctx.Done():
			case <-u.wake:
			}
			continue
		}
		// fs.ErrNotExist means that the blob was deleted or never committed.
		err := u.uploadBlob(ctx, d)
		if err == nil || errors.Is(err, fs.ErrNotExist) {
			u.removePending(d)
			retryBackoff.Reset()
			continue
		}
		u.log.Debug("upload to S3 failed and will be retried", "digest", d, "error", err)
		select {
		case <-ctx.Done():
		case <-time.After(retryBackoff.NextBackOff()):
			u.enqueueBlob(d)
		}
	}
}

func (u *uploader) uploadBlob(ctx context.Context, d digest.Digest) error {
	file, _, err := u.cache.directory.openFile(formatBlobKey(d))
	if err != nil {
		return err
	}
	defer file.Close()
	return u.remote.Put(ctx, formatBlobKey(d), file)
}

// waitUntilIdle blocks until no upload is pending. It returns an error if ctx is canceled first.
func (u *uploader) waitUntilIdle(ctx context.Context) error {
	for {
		u.mu.Lock()
		pending, idle := u.pending, u.idle
		u.mu.Unlock()
		if pending == 0 {
			return nil
		}
		if err := ctx.Err(); err != nil {
			return WrapUnavailable(fmt.Errorf("uploads to S3 still pending: %d; they resume at the next start: %w", pending, err))
		}
		select {
		case <-idle:
		case <-ctx.Done():
		}
	}
}
