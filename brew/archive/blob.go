package archive

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"github.com/klauspost/compress/gzip"
)

// OpenBlob opens the plain or compressed form of s as a verified blob, and returns its size. It creates the blob from
// the archived object if necessary.
func (p *Platform) OpenBlob(ctx context.Context, s Snapshot, compressed bool) (*os.File, int64, error) {
	sum := s.GetChecksum(compressed)
	blobs, digest := p.opts.Store.Blobs, sum.ToDigest()
	blobs.RecordUse(digest)
	file, size, err := blobs.Open(ctx, digest)
	if err == nil {
		return file, size, nil
	}
	write := p.blobWrites.JoinOrStart(sum, func() (none struct{}, _ error) {
		body, err := p.openSnapshot(p.ctx, s, compressed)
		if errors.Is(err, fs.ErrNotExist) {
			p.startReload() // Another replica has pruned the snapshot.
		}
		if err != nil {
			return none, err
		}
		defer body.Close()
		upload, err := blobs.CreateUpload(digest)
		if err != nil {
			return none, err
		}
		defer upload.Close()
		if err := p.copyIndex(upload, body); err != nil {
			return none, err
		}
		_, err = upload.Commit()
		return none, err
	})
	if _, err := write.Wait(ctx); err != nil {
		return nil, 0, err
	}
	return blobs.Open(ctx, digest)
}

// openSnapshot opens an archived index, and decompresses it unless compressed is true.
func (p *Platform) openSnapshot(ctx context.Context, s Snapshot, compressed bool) (io.ReadCloser, error) {
	body, err := p.opts.Store.Immutable.Get(ctx, p.FormatSnapshotKey(s))
	if err != nil || compressed {
		return body, err
	}
	plain, err := gzip.NewReader(body)
	if err != nil {
		return nil, errors.Join(err, body.Close())
	}
	return struct {
		io.Reader
		io.Closer
	}{plain, body}, nil
}
