package storage

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"os"

	lru "github.com/hashicorp/golang-lru/v2"

	"offing/internal/lib/flight"
	"offing/storage/digest"
)

// maxVerified limits the cache of verified fingerprints to about 20 MiB.
const maxVerified = 1 << 16

// errCorruptBlob reports that a copy did not match its digest and was deleted.
var errCorruptBlob = errors.New("the stored copy was corrupt")

// Blobs stores files by digest. It is safe for concurrent use.
type Blobs struct {
	backgroundCtx context.Context // canceled when the store is closed
	log           *slog.Logger
	objects       Bucket
	local         *dirBucket  // the store's directory, or that of the local cache
	cache         *localCache // nil for a directory store
	uploads       *uploader   // nil for a directory store

	verified *lru.Cache[digest.Digest, fileFingerprint]
	loads    flight.Map[digest.Digest, struct{}]
	usage    usageTracker
}

// fileFingerprint detects that a file has changed since it was hashed.
type fileFingerprint struct{ size, modified int64 }

func getFingerprint(info fs.FileInfo) fileFingerprint {
	return fileFingerprint{info.Size(), info.ModTime().UnixNano()}
}

func newBlobs(backgroundCtx context.Context, log *slog.Logger) *Blobs {
	verified, _ := lru.New[digest.Digest, fileFingerprint](maxVerified) // New fails only for a size below 1.
	return &Blobs{backgroundCtx: backgroundCtx, log: log, verified: verified}
}

// Open returns the verified local file of d, at offset 0, and its size. The error matches fs.ErrNotExist if the blob
// does not exist, or was corrupt and has been deleted.
//
// A file is hashed when this process first opens it, and again if its size or modification time changes. Concurrent
// callers share the hashing and any download from S3, which continue if ctx is canceled.
func (b *Blobs) Open(ctx context.Context, d digest.Digest) (*os.File, int64, error) {
	if file, size := b.openVerified(d); file != nil {
		return file, size, nil
	}
	if err := d.Validate(); err != nil {
		return nil, 0, err
	}
	key := formatBlobKey(d)
	b.cache.pinKey(key)
	defer b.cache.unpinKey(key)
	// Another process may replace or delete the file between loadBlob and openVerified.
	for range 5 {
		load := b.loads.JoinOrStart(d, func() (struct{}, error) { return struct{}{}, b.loadBlob(d) })
		if _, err := load.Wait(ctx); err != nil {
			return nil, 0, err
		}
		if file, size := b.openVerified(d); file != nil {
			return file, size, nil
		}
	}
	return nil, 0, WrapUnavailable(errors.New(key + " was modified after each verification"))
}

// openVerified opens the local file of d. It returns nil unless the file was verified and its fingerprint is unchanged.
func (b *Blobs) openVerified(d digest.Digest) (*os.File, int64) {
	expected, ok := b.verified.Get(d)
	if !ok {
		return nil, 0
	}
	file, info, err := b.local.openFile(formatBlobKey(d))
	if err != nil {
		return nil, 0
	}
	if getFingerprint(info) != expected {
		_ = file.Close()
		return nil, 0
	}
	return file, expected.size
}

// loadBlob ensures that the local disk has a verified copy of d.
func (b *Blobs) loadBlob(d digest.Digest) error {
	if file, _ := b.openVerified(d); file != nil {
		return file.Close() // A concurrent load has just finished.
	}
	err := b.verifyLocal(d)
	if b.cache != nil && isMissingOrCorrupt(err) {
		err = b.downloadBlob(b.backgroundCtx, d)
	}
	if isMissingOrCorrupt(err) {
		return newNotExistError(formatBlobKey(d))
	}
	return err
}

func isMissingOrCorrupt(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, errCorruptBlob)
}

// verifyLocal hashes the local copy of d, and deletes it if it is corrupt.
func (b *Blobs) verifyLocal(d digest.Digest) error {
	key := formatBlobKey(d)
	file, info, err := b.local.openFile(key)
	if err != nil {
		return err
	}
	h := digest.NewDigester(d.GetAlgorithm())
	_, err = io.Copy(h, file)
	_ = file.Close()
	if err != nil {
		return b.local.health.RecordFailure(err)
	}
	if h.GetDigest() == d {
		b.verified.Add(d, getFingerprint(info))
		b.cache.addEntry(key, info.Size())
		return nil
	}
	b.verified.Remove(d)
	b.log.Warn("deleting a corrupt file", "path", b.local.getPath(key), "actual", h.GetDigest())
	// Do not delete a valid copy that has replaced the file since it was opened.
	if now, err := os.Stat(b.local.getPath(key)); err == nil && os.SameFile(now, info) {
		if err := b.removeLocal(d); err != nil {
			return err
		}
	}
	return errCorruptBlob
}

func (b *Blobs) removeLocal(d digest.Digest) error {
	b.verified.Remove(d)
	if b.cache != nil {
		return b.cache.removeFile(formatBlobKey(d))
	}
	return b.local.removeFile(formatBlobKey(d))
}

// downloadBlob copies d from S3 into the local cache and verifies it.
func (b *Blobs) downloadBlob(ctx context.Context, d digest.Digest) error {
	body, err := b.objects.Get(ctx, formatBlobKey(d))
	if err != nil {
		return err
	}
	defer body.Close()
	upload, err := b.CreateUpload(d)
	if err != nil {
		return err
	}
	defer upload.Close()
	if _, err := io.Copy(upload, body); err != nil {
		return err
	}
	if actual := upload.hash.GetDigest(); actual != d {
		return b.deleteCorruptRemote(ctx, d, actual)
	}
	info, err := upload.commitAs(d)
	if err == nil {
		b.verified.Add(d, getFingerprint(info))
	}
	return err
}

// deleteCorruptRemote deletes the S3 copy of d, which hashed to actual, and returns errCorruptBlob.
func (b *Blobs) deleteCorruptRemote(ctx context.Context, d, actual digest.Digest) error {
	b.log.Warn("deleting a corrupt file from S3", "key", formatBlobKey(d), "actual", actual)
	if err := b.objects.Delete(ctx, formatBlobKey(d)); err != nil {
		return err
	}
	return errCorruptBlob
}

// RecordUse records a use of d, for BlobInfo.LastUse and for eviction from the local cache. It does no I/O, and does
// not allocate for a recently used digest.
func (b *Blobs) RecordUse(d digest.Digest) {
	b.usage.recordUse(d)
	if b.cache != nil {
		var key [maxBlobKey]byte
		b.cache.recordUse(appendBlobKey(key[:0], d))
	}
}
