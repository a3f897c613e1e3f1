package storage

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"path"
	"strings"
	"sync"
	"time"

	"offing/storage/digest"
)

// usageTracker collects the digests that were served, and writes each to the store at most once per day. Every record
// is a new object, so replicas never conflict.
type usageTracker struct {
	mu        sync.Mutex
	unflushed map[digest.Digest]struct{} // used since the last flush

	flushing sync.Mutex
	day      string
	recorded map[digest.Digest]bool // already written for day
}

func (u *usageTracker) recordUse(d digest.Digest) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.unflushed == nil {
		u.unflushed = map[digest.Digest]struct{}{}
	}
	u.unflushed[d] = struct{}{}
}

// flushRecords writes the unflushed digests that are not yet recorded for the UTC day of now. On failure it keeps them
// for the next call.
func (u *usageTracker) flushRecords(ctx context.Context, b Bucket, now time.Time) error {
	u.flushing.Lock()
	defer u.flushing.Unlock()
	if day := now.UTC().Format(time.DateOnly); day != u.day {
		u.day, u.recorded = day, map[digest.Digest]bool{}
	}
	var digests []digest.Digest
	u.mu.Lock()
	for d := range u.unflushed {
		if !u.recorded[d] && d.Validate() == nil {
			digests = append(digests, d)
		}
	}
	clear(u.unflushed)
	u.mu.Unlock()
	if len(digests) == 0 {
		return nil
	}
	err := writeUsageRecord(ctx, b, now, digests)
	for _, d := range digests {
		if err != nil {
			u.recordUse(d)
		} else {
			u.recorded[d] = true
		}
	}
	return err
}

func writeUsageRecord(ctx context.Context, b Bucket, day time.Time, digests []digest.Digest) error {
	var lines bytes.Buffer
	for _, d := range digests {
		lines.WriteString(string(d))
		lines.WriteByte('\n')
	}
	return WriteAll(ctx, b, usedPrefix+day.UTC().Format(time.DateOnly)+"/"+rand.Text(), lines.Bytes())
}

// readUsage returns the last day of use of each digest, and the records that it read.
func readUsage(ctx context.Context, b Bucket) (map[digest.Digest]time.Time, []Object, error) {
	for {
		records, err := b.List(ctx, usedPrefix)
		if err != nil {
			return nil, nil, err
		}
		// A record that disappears was compacted into one that this listing may lack, so list again.
		if lastUse, err := mergeUsageRecords(ctx, b, records); !errors.Is(err, fs.ErrNotExist) {
			return lastUse, records, err
		}
	}
}

// mergeUsageRecords returns the last day of use of each digest. records must be sorted by key, which sorts them by day.
func mergeUsageRecords(ctx context.Context, b Bucket, records []Object) (map[digest.Digest]time.Time, error) {
	lastUse := map[digest.Digest]time.Time{}
	for _, record := range records {
		day, err := time.Parse(time.DateOnly, path.Base(path.Dir(record.Key)))
		if err != nil {
			continue
		}
		data, err := ReadAll(ctx, b, record.Key)
		if err != nil {
			return nil, err
		}
		for line := range strings.FieldsSeq(string(data)) {
			lastUse[digest.Digest(strings.Clone(line))] = day
		}
	}
	return lastUse, nil
}
