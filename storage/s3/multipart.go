package s3

import (
	"context"
	"io"
	"io/fs"
	"sync"
	"time"

	awss3 "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"golang.org/x/sync/errgroup"
)

const (
	partSize      = 16 << 20
	maxParts      = 10_000 // S3's limit
	parallelParts = 4
)

// putParts performs a multipart upload that streams each part from body. The SDK's transfer manager would buffer every
// active part in memory.
func (b *bucket) putParts(ctx context.Context, key string, body io.ReaderAt, size int64) error {
	upload, err := b.client.CreateMultipartUpload(ctx, &awss3.CreateMultipartUploadInput{Bucket: &b.name, Key: &key})
	if err != nil {
		return err
	}
	stride := max(partSize, size/maxParts+1)
	parts := make([]types.CompletedPart, (size+stride-1)/stride)
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(parallelParts)
	for i := range parts {
		group.Go(func() error {
			offset := int64(i) * stride
			length, number := min(stride, size-offset), int32(i+1) //nolint:gosec // At most maxParts.
			part, err := b.client.UploadPart(groupCtx, &awss3.UploadPartInput{
				Bucket: &b.name, Key: &key, UploadId: upload.UploadId, PartNumber: &number,
				Body: io.NewSectionReader(body, offset, length), ContentLength: &length,
			})
			if err == nil {
				parts[i] = types.CompletedPart{ETag: part.ETag, PartNumber: &number}
			}
			return err
		})
	}
	if err = group.Wait(); err == nil {
		_, err = b.client.CompleteMultipartUpload(ctx, &awss3.CompleteMultipartUploadInput{
			Bucket: &b.name, Key: &key, UploadId: upload.UploadId,
			MultipartUpload: &types.CompletedMultipartUpload{Parts: parts},
		})
	}
	if err != nil {
		// Parts are billed until the upload is aborted. If the abort fails, a lifecycle rule must delete them.
		abortCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
		defer cancel()
		_, _ = b.client.AbortMultipartUpload(abortCtx, &awss3.AbortMultipartUploadInput{Bucket: &b.name, Key: &key, UploadId: upload.UploadId})
	}
	return err
}

// revocableReader lets concurrent requests read a caller's body until revokeAccess. An HTTP transport may otherwise
// still read the body after its request has returned.
type revocableReader struct {
	mu   sync.Mutex
	body io.ReadSeeker
}

func (r *revocableReader) ReadAt(p []byte, offset int64) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.body == nil {
		return 0, fs.ErrClosed
	}
	if _, err := r.body.Seek(offset, io.SeekStart); err != nil {
		return 0, err
	}
	return io.ReadFull(r.body, p)
}

func (r *revocableReader) revokeAccess() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.body = nil
}
