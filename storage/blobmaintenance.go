package storage

import (
	"context"
	"errors"
	"io"
	"time"

	"offing/storage/digest"
)

// BlobInfo describes one stored blob.
type BlobInfo struct {
	Digest digest.Digest
	Size   int64
	// LastUse is the start of the last UTC day on which any replica served the blob, or the time when it was stored, if
	// that is later. A replica writes its usage every five minutes and at shutdown.
	LastUse time.Time
}

// List returns the blobs in the directory or in S3, sorted by key.
func (b *Blobs) List(ctx context.Context) ([]BlobInfo, error) {
	if err := b.usage.flushRecords(ctx, b.objects, time.Now()); err != nil {
		b.log.Warn("cannot record which files were used", "error", err) // Listing must work when the store is full.
	}
	used, _, err := readUsage(ctx, b.objects)
	if err != nil {
		return nil, err
	}
	return b.listWithUsage(ctx, used)
}

func (b *Blobs) listWithUsage(ctx context.Context, used map[digest.Digest]time.Time) ([]BlobInfo, error) {
	objects, err := b.objects.List(ctx, blobPrefix)
	if err != nil {
		return nil, err
	}
	blobs := make([]BlobInfo, 0, len(objects))
	for _, object := range objects {
		d, ok := parseBlobKey(object.Key)
		if !ok {
			continue
		}
		blob := BlobInfo{d, object.Size, object.Modified}
		if used[d].After(blob.LastUse) {
			blob.LastUse = used[d]
		}
		blobs = append(blobs, blob)
	}
	return blobs, nil
}

// CompactUsage rewrites the usage records with at most one line per stored blob. It is safe while replicas are serving.
// Call it after deleting blobs.
func (b *Blobs) CompactUsage(ctx context.Context) error {
	used, records, err := readUsage(ctx, b.objects)
	if err != nil {
		return err
	}
	blobs, err := b.listWithUsage(ctx, used)
	if err != nil {
		return err
	}
	byDay := map[time.Time][]digest.Digest{}
	for _, blob := range blobs {
		if day, ok := used[blob.Digest]; ok {
			byDay[day] = append(byDay[day], blob.Digest)
		}
	}
	for day, digests := range byDay {
		if err := writeUsageRecord(ctx, b.objects, day, digests); err != nil {
			return err
		}
	}
	for _, record := range records {
		if err := b.objects.Delete(ctx, record.Key); err != nil {
			return err
		}
	}
	return nil
}

// Delete removes d from the store and from the local cache. Open file handles stay readable, and other replicas serve
// their local copies until they evict them.
func (b *Blobs) Delete(ctx context.Context, d digest.Digest) error {
	if err := d.Validate(); err != nil {
		return err
	}
	if err := b.removeLocal(d); err != nil || b.cache == nil {
		return err
	}
	return b.objects.Delete(ctx, formatBlobKey(d))
}

// BlobCondition is the result of Blobs.Verify.
type BlobCondition string

// The conditions of a blob.
const (
	Intact   BlobCondition = "intact"   // every copy matches the digest
	Repaired BlobCondition = "repaired" // a corrupt or missing copy was restored from the other
	Lost     BlobCondition = "lost"     // no copy was valid; the corrupt ones were deleted
)

// Verify hashes the local and S3 copies of d, and repairs one from the other. The error matches fs.ErrNotExist if no
// copy exists.
func (b *Blobs) Verify(ctx context.Context, d digest.Digest) (BlobCondition, error) {
	if err := d.Validate(); err != nil {
		return "", err
	}
	b.cache.pinKey(formatBlobKey(d))
	defer b.cache.unpinKey(formatBlobKey(d))
	local := b.verifyLocal(d)
	if local != nil && !isMissingOrCorrupt(local) {
		return "", local
	}
	stored := local
	if b.cache != nil {
		stored = b.verifyRemote(ctx, d)
	}
	var err error
	switch {
	case stored != nil && !isMissingOrCorrupt(stored):
		return "", stored
	case stored == nil && errors.Is(local, errCorruptBlob):
		err = b.downloadBlob(ctx, d)
	case stored == nil:
		return Intact, nil
	case local == nil:
		err = b.uploads.uploadBlob(ctx, d)
	case errors.Is(local, errCorruptBlob) || errors.Is(stored, errCorruptBlob):
		return Lost, nil
	default:
		return "", stored
	}
	if err != nil {
		return "", err
	}
	return Repaired, nil
}

// verifyRemote hashes the S3 copy of d without caching it, and deletes it if it is corrupt.
func (b *Blobs) verifyRemote(ctx context.Context, d digest.Digest) error {
	body, err := b.objects.Get(ctx, formatBlobKey(d))
	if err != nil {
		return err
	}
	defer body.Close()
	h := digest.NewDigester(d.GetAlgorithm())
	if _, err := io.Copy(h, body); err != nil {
		return err
	}
	if actual := h.GetDigest(); actual != d {
		return b.deleteCorruptRemote(ctx, d, actual)
	}
	return nil
}
