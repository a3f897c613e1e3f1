package storage

import (
	"io/fs"
	"os"
	"time"

	"offing/storage/digest"
)

// Upload is a blob that is being written. One goroutine calls Write and Commit; any number may call ReadAt
// concurrently.
type Upload struct {
	blobs    *Blobs
	temp     *tempFile
	hash     digest.Digester
	expected digest.Digest
	err      error // once set, Write and Commit return it
}

// CreateUpload starts a blob that must hash to expected. If expected is empty, any content is accepted and is hashed
// with sha256. The caller must Close the upload.
func (b *Blobs) CreateUpload(expected digest.Digest) (*Upload, error) {
	algorithm := "sha256"
	if expected != "" {
		if err := expected.Validate(); err != nil {
			return nil, err
		}
		algorithm = expected.GetAlgorithm()
	}
	temp, err := b.local.createTemp()
	if err != nil {
		return nil, err
	}
	return &Upload{blobs: b, temp: temp, hash: digest.NewDigester(algorithm), expected: expected}, nil
}

// Write appends to the blob. After a failed Write, Commit fails too.
func (u *Upload) Write(p []byte) (int, error) {
	if u.err != nil {
		return 0, u.err
	}
	var n int
	n, u.err = u.temp.Write(p)
	_, _ = u.hash.Write(p[:n]) // A hash's Write never fails.
	return n, u.err
}

// ReadAt reads the bytes written so far, which are unverified until Commit succeeds. It is valid until Close.
func (u *Upload) ReadAt(p []byte, off int64) (int, error) {
	return u.temp.file.ReadAt(p, off)
}

// Commit verifies the blob and makes it durable on the local disk. On a digest mismatch it returns a
// *digest.MismatchError and stores nothing. The upload to S3 runs in the background and is retried, across restarts,
// until it succeeds.
func (u *Upload) Commit() (digest.Digest, error) {
	if u.err != nil {
		return "", u.err
	}
	u.err = fs.ErrClosed
	d := u.hash.GetDigest()
	if u.expected != "" && d != u.expected {
		return "", &digest.MismatchError{Actual: d, Expected: u.expected}
	}
	if uploads := u.blobs.uploads; uploads != nil {
		// Write the marker first, so that a crash cannot leave a blob that is never uploaded.
		if err := uploads.markPending(d); err != nil {
			return "", err
		}
		defer uploads.enqueueBlob(d)
	}
	if _, err := u.commitAs(d); err != nil {
		return "", err
	}
	// A load that started before the commit will find nothing in S3, so later callers must not join it.
	u.blobs.loads.ForgetKey(d)
	return d, nil
}

func (u *Upload) commitAs(d digest.Digest) (fs.FileInfo, error) {
	// Backdate the file, so that any later write changes the modification time, even within one tick of the file
	// system's clock.
	_ = os.Chtimes(u.temp.path, time.Time{}, time.Now().Add(-2*time.Second))
	if err := u.temp.commitAs(formatBlobKey(d)); err != nil {
		return nil, err
	}
	info, err := u.temp.file.Stat()
	if err != nil {
		return nil, WrapUnavailable(err)
	}
	u.blobs.cache.addEntry(formatBlobKey(d), info.Size())
	return info, nil
}

// Close releases the upload, and discards it unless it was committed.
func (u *Upload) Close() error { return u.temp.Close() }
