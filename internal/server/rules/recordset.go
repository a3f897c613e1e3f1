package rules

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"offing/storage"
	"offing/storage/replicated"
)

const (
	// storeTimeout limits one load or one write.
	storeTimeout = 20 * time.Second
	// compactionThreshold is the number of objects above which compactObjects writes a snapshot.
	compactionThreshold = 200
	// maxObjectSize limits an object that is read or written.
	maxObjectSize = 256 << 20
)

var errChecksum = errors.New("checksum mismatch")

// record is an immutable element of a recordSet.
type record interface {
	// isValid reports whether a decoded record, which may be nil, is safe to use.
	isValid() bool
	getKey() string
	// getExpiry returns the time from which the record has no effect, or zero if there is none.
	getExpiry() time.Time
}

// recordSet is a set of records that any number of processes extend, with no lock. Each object is a JSON array:
//
//	<prefix><time>-<checksum>.json             the records of one write
//	<prefix>snapshot-<time>-<checksum>.json    all records of the objects that it replaces
//
// It is safe for concurrent use.
type recordSet[T record] struct {
	// objects maps each merged object to the keys of its records.
	objects replicated.Set[[]string]
	now     func() time.Time
	// onAdd, unless nil, receives the records that are new to this process. It is called with mu held.
	onAdd func([]T)

	mu sync.Mutex
	// records keeps a record even after its object disappears, because a listing that runs concurrently with a
	// compaction can miss both the object and the snapshot.
	records map[string]T
	// unreadable has the decoding errors of the last load, by object key.
	unreadable map[string]error
}

func newRecordSet[T record](bucket storage.Bucket, prefix string, now func() time.Time) *recordSet[T] {
	isMember := func(key string) bool { return strings.HasSuffix(key, ".json") }
	return &recordSet[T]{
		objects: replicated.Set[[]string]{Bucket: sizeLimitedBucket{bucket}, Prefix: prefix, IsMember: isMember},
		now:     now, records: map[string]T{},
	}
}

// sizeLimitedBucket returns no content for an object above maxObjectSize, which therefore fails its checksum.
type sizeLimitedBucket struct{ storage.Bucket }

func (b sizeLimitedBucket) Get(ctx context.Context, key string) (io.ReadCloser, error) {
	body, err := b.Bucket.Get(ctx, key)
	if sized, ok := body.(*storage.ObjectReader); ok && sized.Size > maxObjectSize {
		return io.NopCloser(bytes.NewReader(nil)), body.Close()
	}
	return body, err
}

// loadObjects adds the records of the objects that are new. An unreadable object is read again by each call.
func (s *recordSet[T]) loadObjects(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	return s.objects.Load(ctx, func(_ []storage.Object, unmerged []replicated.Object) map[string][]string {
		var decoded []T
		merged, unreadable := map[string][]string{}, map[string]error{}
		for _, object := range unmerged {
			if records, err := decodeRecords[T](object.Key, object.Data); err != nil {
				unreadable[object.Key] = err
			} else {
				decoded, merged[object.Key] = append(decoded, records...), listKeys(records)
			}
		}
		s.addRecords(decoded)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.unreadable = unreadable
		return merged
	})
}

// loadAllObjects repeats loadObjects until two listings are identical. With no earlier state in memory, only that
// proves that no record was missed.
func (s *recordSet[T]) loadAllObjects(ctx context.Context) error {
	for {
		previousKeys := s.objects.ListMergedKeys()
		if err := s.loadObjects(ctx); err != nil || slices.Equal(previousKeys, s.objects.ListMergedKeys()) {
			return err
		}
	}
}

func (s *recordSet[T]) addRecords(records []T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var added []T
	for _, r := range records {
		if _, exists := s.records[r.getKey()]; !exists {
			s.records[r.getKey()], added = r, append(added, r)
		}
	}
	if len(added) > 0 && s.onAdd != nil {
		s.onAdd(added)
	}
}

func (s *recordSet[T]) hasKey(key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, exists := s.records[key]
	return exists
}

// listRecords returns the records in no particular order.
func (s *recordSet[T]) listRecords() []T {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.records))
}

// getUnreadable returns the decoding errors of the last load, by object key. The caller must not modify the map.
func (s *recordSet[T]) getUnreadable() map[string]error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.unreadable
}

// getStoredKeys returns the keys of the records whose objects existed at the last load, or were written since.
func (s *recordSet[T]) getStoredKeys() map[string]bool {
	stored := map[string]bool{}
	for _, keys := range s.objects.ListMergedValues() {
		for _, key := range keys {
			stored[key] = true
		}
	}
	return stored
}

// pruneRecords forgets the records that expired before cutoff. The next snapshot omits them.
func (s *recordSet[T]) pruneRecords(cutoff time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.records, func(_ string, r T) bool { return isExpired(r, cutoff) })
}

func isExpired(r record, now time.Time) bool {
	expiry := r.getExpiry()
	return !expiry.IsZero() && expiry.Before(now)
}

// appendRecords stores records, if there are any, as one object, and then adds them to the set.
func (s *recordSet[T]) appendRecords(ctx context.Context, records ...T) error {
	return s.appendThrough(ctx, s.objects.Bucket, records)
}

// appendThrough is appendRecords through bucket, which must access the same objects as the set's own.
func (s *recordSet[T]) appendThrough(ctx context.Context, bucket storage.Bucket, records []T) error {
	if len(records) == 0 {
		return nil
	}
	key, err := s.writeObject(ctx, bucket, "", records)
	if err == nil {
		s.addRecords(records)
		s.objects.MarkMerged(key, listKeys(records))
	}
	return err
}

// compactObjects replaces the merged objects with one snapshot if there are more than compactionThreshold.
func (s *recordSet[T]) compactObjects(ctx context.Context) error {
	if len(s.objects.ListMergedValues()) <= compactionThreshold {
		return nil
	}
	_, err := s.objects.Replace(ctx, func() (string, []string, error) {
		records := s.listRecords()
		slices.SortFunc(records, func(a, b T) int { return strings.Compare(a.getKey(), b.getKey()) })
		key, err := s.writeObject(ctx, s.objects.Bucket, "snapshot-", records)
		return key, listKeys(records), err
	})
	return err
}

func (s *recordSet[T]) writeObject(ctx context.Context, bucket storage.Bucket, namePrefix string, records []T) (key string, err error) {
	data, err := json.Marshal(records, json.Deterministic(true), jsontext.AllowInvalidUTF8(true))
	if err != nil {
		return "", fmt.Errorf("encode an object for %s: %w", s.objects.Prefix, err)
	}
	if len(data) > maxObjectSize {
		return "", fmt.Errorf("an object for %s has %d bytes, and the limit is %d", s.objects.Prefix, len(data), maxObjectSize)
	}
	key = s.objects.Prefix + namePrefix + s.now().UTC().Format("20060102t150405") + formatChecksumSuffix(data)
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	return key, storage.WriteAll(ctx, bucket, key, data)
}

func listKeys[T record](records []T) []string {
	keys := make([]string, len(records))
	for i, r := range records {
		keys[i] = r.getKey()
	}
	return keys
}

func formatChecksumSuffix(data []byte) string { return fmt.Sprintf("-%.12x.json", sha256.Sum256(data)) }

func hasValidChecksum(key string, data []byte) bool {
	return strings.HasSuffix(key, formatChecksumSuffix(data))
}

// decodeRecords verifies the checksum in key before it parses data, and stops at the first invalid record.
func decodeRecords[T record](key string, data []byte) (records []T, err error) {
	if !hasValidChecksum(key, data) {
		return nil, errChecksum
	}
	// An unknown member may be a restriction, so ignoring it would fail open.
	decoder := jsontext.NewDecoder(bytes.NewBuffer(data), json.RejectUnknownMembers(true))
	if token, err := decoder.ReadToken(); err != nil || token.Kind() != '[' {
		return nil, errors.New("the object is not a JSON array")
	}
	for decoder.PeekKind() != ']' {
		var r T
		if err := json.UnmarshalDecode(decoder, &r); err != nil {
			return nil, fmt.Errorf("a newer version of Offing may have written it: %w", err)
		}
		if !r.isValid() {
			return nil, fmt.Errorf("element %d has no ID, or contains null", len(records))
		}
		records = append(records, r)
	}
	return records, nil
}
