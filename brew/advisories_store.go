package brew

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/klauspost/compress/gzip"

	"offing/internal/lib/clock"
	"offing/registry/osv"
	"offing/storage"
)

// followStoredFeed applies the feed that another replica stores, until ctx is canceled.
func (s *advisorySource) followStoredFeed(ctx context.Context) {
	var mergedSum []byte
	for clock.SleepFor(ctx, osv.PollInterval) {
		if !s.isEnabled() {
			continue
		}
		// The store logs its own failures.
		sum, err := storage.ReadAll(ctx, s.deps.Store.Objects, advisoriesSumKey)
		if err == nil && !bytes.Equal(sum, mergedSum) && s.mergeStoredFeed() == nil {
			mergedSum = sum
		}
	}
}

// storeFeed stores gzipData, and then its SHA-256, which other replicas poll. The store logs its own failures.
func (s *advisorySource) storeFeed(gzipData []byte) {
	if storage.WriteAll(s.ctx, s.deps.Store.Objects, advisoriesKey, gzipData) == nil {
		_ = storage.WriteAll(s.ctx, s.deps.Store.Objects, advisoriesSumKey, fmt.Appendf(nil, "%x\n", sha256.Sum256(gzipData)))
	}
}

// mergeStoredFeed adds the records of the stored copy to s.feed. It ignores a missing or corrupt copy.
func (s *advisorySource) mergeStoredFeed() error {
	data, err := storage.ReadAll(s.ctx, s.deps.Store.Objects, advisoriesKey)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	sum := sha256.Sum256(data)
	if f := s.feed.Load(); err != nil || sum == f.storedSum && f.shrunk == nil {
		return err
	}
	var index *osv.Index
	stored, err := gzip.NewReader(bytes.NewReader(data))
	if err == nil {
		index, err = compileAdvisories(io.LimitReader(stored, s.deps.MaxIndexSize))
	}
	if err != nil {
		s.deps.Log.Warn("ignoring the stored copy of Homebrew's advisories", "error", err)
		return nil
	}
	s.updateFeed(func(f *advisoryFeed) {
		// The stored copy is current as of its gzip modification time. A copy that is newer than this replica's rejected
		// feed was accepted on another replica.
		isAccepted := f.shrunk != nil && stored.ModTime.After(f.syncedAt)
		if f.storedSum = sum; f.index == nil || isAccepted {
			f.index, f.syncedAt = index, stored.ModTime.UTC()
		} else if merged, err := index.RetainRecords(f.index, nil); err == nil {
			f.index = merged
		}
	})
	return nil
}
