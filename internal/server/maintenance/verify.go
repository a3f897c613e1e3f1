package maintenance

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"offing/storage"
)

// RepairResult is what VerifyStore did with a corrupt object.
type RepairResult string

// The repair results. Only Damaged and Missing require action by the operator.
const (
	Repaired RepairResult = "repaired" // restored from its other copy
	Dropped  RepairResult = "dropped"  // deleted; the mirror recreates it
	Damaged  RepairResult = "damaged"  // left in place, because it cannot be recreated
	Missing  RepairResult = "missing"  // a change that has a receipt and is not in the store
)

// CorruptObject is one object that failed its checksum, or is missing.
type CorruptObject struct {
	// Object is a key, the digest of a package file, or the ID of a missing change.
	Object string       `json:"object"`
	Kind   string       `json:"kind"`
	Result RepairResult `json:"result"`
	Note   string       `json:"note,omitempty"`
}

// VerifyResult is the result of VerifyStore.
type VerifyResult struct {
	StoreID string `json:"store_id"`
	// OK is true if no corrupt object remains, and no change is missing.
	OK bool `json:"ok"`
	// Checked counts the objects by kind, and Bytes is their total size.
	Checked map[string]int `json:"checked"`
	Bytes   int64          `json:"bytes"`
	// CorruptObjects is sorted by Object.
	CorruptObjects []CorruptObject `json:"damage"`
}

// objectCheck verifies and repairs one object. run returns an empty result for an intact object.
type objectCheck struct {
	CorruptObject
	size int64
	run  func(context.Context) (RepairResult, error)
}

// VerifyStore verifies the stored and locally cached copies of every blob, and of every object that matches one of
// formats. It repairs what it can. progress receives byte counts, and is not called concurrently.
func VerifyStore(ctx context.Context, store *storage.Store, formats []storage.ObjectFormat, progress func(done, total int64)) (*VerifyResult, error) {
	checks, err := planChecks(ctx, store, formats)
	if err != nil {
		return nil, err
	}
	var total, done int64
	for _, check := range checks {
		total += check.size
	}
	report := &VerifyResult{StoreID: store.ID, Checked: map[string]int{}}
	if report.CorruptObjects, err = listMissingChanges(ctx, store); err != nil {
		return nil, err
	}
	var mu sync.Mutex
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(concurrency)
	for _, check := range checks {
		group.Go(func() (err error) {
			if err = ctx.Err(); err == nil {
				check.Result, err = check.run(ctx)
			}
			mu.Lock()
			defer mu.Unlock()
			done += check.size
			progress(done, total)
			switch {
			case errors.Is(err, fs.ErrNotExist): // A mirror replaced the object after the listing.
			case err != nil:
				return fmt.Errorf("verify %s: %w", check.Object, err)
			default:
				report.addCheck(&check)
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	slices.SortFunc(report.CorruptObjects, func(a, b CorruptObject) int { return strings.Compare(a.Object, b.Object) })
	report.OK = !slices.ContainsFunc(report.CorruptObjects, func(d CorruptObject) bool { return d.Result == Damaged || d.Result == Missing })
	return report, nil
}

func (v *VerifyResult) addCheck(check *objectCheck) {
	v.Checked[check.Kind]++
	v.Bytes += check.size
	if check.Result == Repaired {
		check.Note = "restored from its other copy"
	}
	if check.Result != "" {
		v.CorruptObjects = append(v.CorruptObjects, check.CorruptObject)
	}
}

func planChecks(ctx context.Context, store *storage.Store, formats []storage.ObjectFormat) (checks []objectCheck, err error) {
	blobs, err := store.Blobs.List(ctx)
	if err != nil {
		return nil, err
	}
	for _, blob := range blobs {
		object := CorruptObject{Object: string(blob.Digest), Kind: "file", Note: "it is downloaded again on the next request"}
		checks = append(checks, objectCheck{object, blob.Size, func(ctx context.Context) (RepairResult, error) {
			condition, err := store.Blobs.Verify(ctx, blob.Digest)
			return map[storage.BlobCondition]RepairResult{storage.Repaired: Repaired, storage.Lost: Dropped}[condition], err
		}})
	}
	records, err := listRecords(ctx, store, formats)
	for _, record := range records {
		if i := slices.IndexFunc(formats, func(f storage.ObjectFormat) bool { return f.MatchesKey(record.Key) }); i >= 0 {
			object := CorruptObject{Object: record.Key, Kind: formats[i].Kind, Note: formats[i].RecoveryHint}
			checks = append(checks, objectCheck{object, record.Size, func(ctx context.Context) (RepairResult, error) {
				return verifyObject(ctx, store, &formats[i], record.Key)
			}})
		}
	}
	return checks, err
}

// verifyObject verifies each copy of key. It restores a corrupt copy from an intact one, or else deletes it if format allows.
func verifyObject(ctx context.Context, store *storage.Store, format *storage.ObjectFormat, key string) (RepairResult, error) {
	copies := []storage.Bucket{store.Objects}
	if format.IsCached && store.Immutable != store.Objects {
		copies = append(copies, store.Immutable)
	}
	var validData []byte
	isCorrupt := false
	for _, bucket := range copies {
		data, err := storage.ReadAll(ctx, bucket, key)
		switch {
		case err != nil:
			return "", err
		case format.Verify(path.Base(key), data):
			validData = data
		default:
			isCorrupt = true
		}
	}
	// A write or deletion through the last bucket applies to every copy.
	target := copies[len(copies)-1]
	switch {
	case !isCorrupt:
		return "", nil
	case validData != nil:
		return Repaired, storage.WriteAll(ctx, target, key, validData)
	case format.IsRebuildable:
		return Dropped, target.Delete(ctx, key)
	default:
		return Damaged, nil
	}
}
