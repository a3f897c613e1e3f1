package maintenance

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"offing/internal/server/rules"
	"offing/registry"
	"offing/registry/metadata"
	"offing/registry/policy"
	"offing/storage"
	"offing/storage/digest"
	"offing/storage/retention"
)

const (
	day = 24 * time.Hour
	// gcBatchSize is the number of blobs that are processed between two reloads of the exceptions.
	gcBatchSize = 256
)

// GCOptions selects the package files to delete. A zero limit is disabled.
type GCOptions struct {
	// MaxSize is the target size of the whole store. The least recently used files are deleted until it is met.
	MaxSize int64
	// UnusedFor deletes every file whose last use is at least this old.
	UnusedFor time.Duration
	DryRun    bool
	Now       time.Time
}

// GCResult is the result of CollectGarbage.
type GCResult struct {
	DryRun bool `json:"dry_run"`
	// Deleted lists the files that were deleted, or that a dry run would delete, least recently used first.
	Deleted    []File `json:"dropped"`
	FreedBytes int64  `json:"freed_bytes"`
	// SizeBytes is the remaining size of the store. RecordBytes is the part that is not package files.
	SizeBytes   int64 `json:"size_bytes"`
	RecordBytes int64 `json:"record_bytes"`
	// KeptForExceptions counts the files that were kept only because an exception covers them.
	KeptForExceptions int `json:"kept_for_exceptions"`
	// Fits is false if the objects that must be kept exceed MaxSize.
	Fits bool `json:"fits"`
	// AsOf is the time of the store's retention clock, at which ages were measured, if that is before GCOptions.Now.
	AsOf time.Time `json:"as_of,omitzero"`
}

// File is one package file.
type File struct {
	Digest  digest.Digest `json:"digest"`
	Size    int64         `json:"size"`
	LastUse time.Time     `json:"last_use"`
}

// CollectGarbage deletes package files, and no other objects. It keeps the files that an active exception covers, and
// fails if it cannot read the exceptions. formats determines which prefixes count towards the size of the store.
func CollectGarbage(ctx context.Context, store *storage.Store, formats []storage.ObjectFormat, opts GCOptions) (*GCResult, error) {
	wallTime := opts.Now
	retentionClock, err := retention.OpenClock(ctx, store.Objects, func() time.Time { return wallTime })
	if err != nil {
		return nil, err
	}
	opts.Now = retentionClock.GetEarliestNow()
	changeLog, err := rules.OpenChangeLog(ctx, rules.Options{Store: store, Now: func() time.Time { return opts.Now }})
	if err != nil {
		return nil, err
	}
	report, blobs, err := measureStore(ctx, store, formats)
	if err != nil {
		return nil, err
	}
	if report.DryRun = opts.DryRun; opts.Now.Before(wallTime) {
		report.AsOf = opts.Now.UTC().Truncate(time.Second)
	}
	exceptions := exceptionTracker{changeLog: changeLog, store: store.Objects, now: opts.Now}
	for batch := range slices.Chunk(blobs, gcBatchSize) {
		if err := exceptions.refreshDigests(ctx); err != nil {
			return nil, fmt.Errorf("stopped after %d files, because the exceptions cannot be read: %w", len(report.Deleted), err)
		}
		var group errgroup.Group
		group.SetLimit(concurrency)
		for _, blob := range batch {
			switch {
			case opts.isWithinMaxSize(report.SizeBytes) && !opts.isUnused(blob.LastUse):
			case exceptions.digests[blob.Digest]:
				report.KeptForExceptions++
			default:
				report.Deleted = append(report.Deleted, File(blob))
				report.FreedBytes, report.SizeBytes = report.FreedBytes+blob.Size, report.SizeBytes-blob.Size
				if !opts.DryRun {
					group.Go(func() error { return store.Blobs.Delete(ctx, blob.Digest) })
				}
			}
		}
		if err := group.Wait(); err != nil {
			return nil, err
		}
	}
	if report.Fits = opts.isWithinMaxSize(report.SizeBytes); opts.DryRun {
		return report, nil
	}
	return report, store.Blobs.CompactUsage(ctx)
}

// measureStore returns the store's sizes, and its blobs, least recently used first.
func measureStore(ctx context.Context, store *storage.Store, formats []storage.ObjectFormat) (*GCResult, []storage.BlobInfo, error) {
	records, err := listRecords(ctx, store, formats)
	if err != nil {
		return nil, nil, err
	}
	report := &GCResult{}
	for _, record := range records {
		report.RecordBytes += record.Size
	}
	blobs, err := store.Blobs.List(ctx)
	report.SizeBytes = report.RecordBytes
	for _, blob := range blobs {
		report.SizeBytes += blob.Size
	}
	slices.SortStableFunc(blobs, func(a, b storage.BlobInfo) int {
		return getLatestPossibleUse(a.LastUse).Compare(getLatestPossibleUse(b.LastUse))
	})
	return report, blobs, err
}

// getLatestPossibleUse returns the end of the day if last is a usage date, which is recorded as the start of its day.
func getLatestPossibleUse(lastUse time.Time) time.Time {
	if lastUse.Equal(lastUse.Truncate(day)) {
		return lastUse.Add(day)
	}
	return lastUse
}

func (o *GCOptions) isWithinMaxSize(size int64) bool { return o.MaxSize == 0 || size <= o.MaxSize }

func (o *GCOptions) isUnused(lastUse time.Time) bool {
	if o.UnusedFor >= day {
		lastUse = lastUse.Truncate(day) // A use later on the day of storage is not recorded.
	}
	return o.UnusedFor > 0 && o.Now.Sub(getLatestPossibleUse(lastUse)) >= o.UnusedFor
}

// exceptionTracker maintains the set of digests that the active exceptions cover.
type exceptionTracker struct {
	changeLog *rules.ChangeLog
	store     storage.Bucket
	now       time.Time

	ruleSet *policy.RuleSet
	digests map[digest.Digest]bool
}

func (t *exceptionTracker) refreshDigests(ctx context.Context) error {
	if err := t.changeLog.Reload(ctx); err != nil {
		return err
	}
	ruleSet, err := t.changeLog.GetRuleSet()
	if err != nil || ruleSet == t.ruleSet {
		return err
	}
	t.ruleSet, t.digests = ruleSet, map[digest.Digest]bool{}
	for _, rule := range ruleSet.Rules {
		if rule.IsExpired(t.now) {
			continue
		}
		for _, grant := range rule.Grants {
			for _, text := range grant.Files {
				t.digests[digest.Digest(text)] = true
			}
			// Only the package record has the digests of sidecars, and digests that were recorded after the grant.
			digests, err := metadata.ListStoredDigests(ctx, t.store, registry.Spec{Package: grant.Package, Version: grant.Version})
			if err != nil {
				return err
			}
			for _, digest := range digests {
				t.digests[digest] = true
			}
		}
	}
	return nil
}
