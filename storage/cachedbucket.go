package storage

import (
	"context"
	"errors"
	"io"

	"offing/internal/lib/breaker"
)

// cachedBucket adds a local cache of write-once objects to S3. S3 is authoritative: Get and Put ignore a failure of the
// local disk, which Store.Err reports.
type cachedBucket struct {
	remote Bucket
	cache  *localCache
	stall  *breaker.Breaker
}

func (b *cachedBucket) Get(ctx context.Context, key string) (io.ReadCloser, error) {
	if body, err := b.cache.directory.Get(ctx, key); err == nil {
		b.cache.recordUse([]byte(key))
		return body, nil
	}
	body, err := b.remote.Get(ctx, key)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	b.cache.pinKey(key)
	defer b.cache.unpinKey(key)
	if b.cache.writeFile(key, body) == nil {
		if local, err := b.cache.directory.Get(ctx, key); err == nil {
			return local, nil
		}
	}
	return b.remote.Get(ctx, key)
}

func (b *cachedBucket) Put(ctx context.Context, key string, body io.ReadSeeker) error {
	if err := b.remote.Put(ctx, key, body); err != nil {
		return err
	}
	if _, err := body.Seek(0, io.SeekStart); err != nil || b.cache.writeFile(key, body) != nil {
		_ = b.cache.removeFile(key) // Remove any stale copy.
	}
	return nil
}

func (b *cachedBucket) List(ctx context.Context, prefix string) ([]Object, error) {
	var objects []Object
	var err error
	listed := make(chan struct{})
	go func() {
		defer close(listed)
		objects, err = b.remote.List(ctx, prefix)
	}()
	select {
	case <-listed:
		if !errors.Is(err, ErrUnavailable) {
			return objects, err
		}
	case <-b.stall.GetFailureChannel():
	}
	// Fall back to the local copies, even if ctx expired while S3 was stalled.
	if local, err := b.cache.directory.List(context.WithoutCancel(ctx), prefix); err == nil && len(local) > 0 {
		return local, nil
	}
	<-listed
	return objects, err
}

func (b *cachedBucket) Delete(ctx context.Context, key string) error {
	if err := b.remote.Delete(ctx, key); err != nil {
		return err
	}
	return b.cache.removeFile(key)
}
