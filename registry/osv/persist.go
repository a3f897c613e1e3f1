package osv

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json/v2"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"time"

	"offing/storage"
)

// Every stored object is written once, so replicas need no lock and cannot
// overwrite each other. Under osv/<ecosystem>/:
//
//	index-<time>.<random>                   an encoded index
//	sync-<time>-<serial>-<time>.<random>    a checkpoint: JSON and a CRC-32
//
// A checkpoint associates a sync time with exactly one index. Times are Unix
// nanoseconds, zero-padded so that the newest checkpoint sorts last. A replica
// reads only the newest checkpoint, and stores another if it has records that this one lacks.
const (
	rootPrefix       = "osv/"
	indexPrefix      = "index-"
	checkpointPrefix = "sync-"
	// retainedCheckpoints gives a replica time to finish reading a checkpoint, and provides a fallback for a corrupt
	// one.
	retainedCheckpoints = 3
	maxCheckpointSize   = 1 << 20
	listTimeout         = 10 * time.Second
	storeTimeout        = 2 * time.Minute
)

// ObjectFormats describes the stored indexes and checkpoints.
var ObjectFormats = []storage.ObjectFormat{{
	Kind: "advisories", Pattern: "osv/*/*", IsRebuildable: true, RecoveryHint: "the next sync stores it again",
	Verify: func(_ string, data []byte) bool {
		_, isValid := verifyChecksum(data)
		return isValid
	},
}}

// checkpoint records when an index was last synced, and where the next sync resumes.
type checkpoint struct {
	// Synced is when the last complete sync started.
	Synced time.Time `json:"synced,omitzero"`
	// Serial orders checkpoints that have the same Synced.
	Serial int64  `json:"serial"`
	Object string `json:"index"`
	// Newest is the latest modification time of a record that was not in the future, in Unix nanoseconds.
	Newest int64      `json:"newest"`
	Cursor syncCursor `json:"position"`
	// Acceptances counts the shrunken exports that operators have accepted.
	Acceptances int64 `json:"acceptances,omitzero"`
}

func (c checkpoint) isAfter(other checkpoint) bool {
	return cmp.Or(c.Synced.Compare(other.Synced), cmp.Compare(c.Serial, other.Serial), cmp.Compare(c.Object, other.Object)) > 0
}

func (c checkpoint) getName() string {
	return fmt.Sprintf("%s%s-%012d-%s", checkpointPrefix, formatKeyTime(c.Synced), c.Serial, c.Object)
}

func parseCheckpointName(name string) (checkpoint, bool) {
	parts := strings.Split(name, "-")
	if len(parts) != 4 {
		return checkpoint{}, false
	}
	synced, errSynced := strconv.ParseInt(parts[1], 10, 64)
	serial, errSerial := strconv.ParseInt(parts[2], 10, 64)
	c := checkpoint{Synced: fromNanos(synced), Serial: serial, Object: parts[3]}
	return c, errSynced == nil && errSerial == nil && c.getName() == name
}

func formatKeyTime(s time.Time) string {
	if s.Unix() <= 0 {
		s = time.Unix(0, 0)
	}
	return fmt.Sprintf("%019d", s.UnixNano())
}

func newObjectName(now time.Time) string {
	return formatKeyTime(now) + "." + strings.ToLower(rand.Text())
}

func (s *ecosystemSyncer) getKeyPrefix() string { return rootPrefix + s.ecosystem.Name + "/" }

// storeListing lists the stored objects of one ecosystem.
type storeListing struct {
	checkpoints []checkpoint     // newest first, with only the fields that the name encodes
	future      []checkpoint     // more than maxClockSkew in the future
	indexes     map[string]int64 // sizes by object name
}

func (f *Feed) listObjects(ctx context.Context, prefix string) ([]storage.Object, error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	return f.options.Store.List(ctx, prefix)
}

// parseListing returns those of objects that belong to the ecosystem.
func (s *ecosystemSyncer) parseListing(objects []storage.Object) storeListing {
	listing := storeListing{indexes: map[string]int64{}}
	maxSyncTime := s.options.Now().Add(maxClockSkew)
	for _, o := range slices.Backward(objects) {
		name, ok := strings.CutPrefix(o.Key, s.getKeyPrefix())
		if !ok {
			continue
		}
		if object, ok := strings.CutPrefix(name, indexPrefix); ok {
			listing.indexes[object] = o.Size
		} else if c, ok := parseCheckpointName(name); ok && c.Synced.After(maxSyncTime) {
			listing.future = append(listing.future, c)
		} else if ok {
			listing.checkpoints = append(listing.checkpoints, c)
		}
	}
	return listing
}

func (s *ecosystemSyncer) reloadFromStore(ctx context.Context) error {
	if s.options.Store == nil {
		return nil
	}
	objects, err := s.listObjects(ctx, s.getKeyPrefix())
	if err != nil {
		return err
	}
	return s.reloadFromListing(ctx, objects)
}

// reloadFromListing merges the newest valid checkpoint among objects into the current state, if it is newer than that
// state or the store has not been read yet.
func (s *ecosystemSyncer) reloadFromListing(ctx context.Context, objects []storage.Object) error {
	if err := s.reloadLock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.reloadLock.Release(1)
	listing, isFirstRead := s.parseListing(objects), !s.hasReadStore.Load()
	candidates, futureCount := listing.checkpoints, 0
	if isFirstRead && len(listing.future) > 0 {
		// After the clock has stepped back, the newest records are in a checkpoint whose sync time is not usable.
		candidates, futureCount = slices.Concat(listing.future[:1], candidates), 1
	}
	rejected := map[string]bool{}
	defer func() { s.rejectedCheckpoints = rejected }()
	for i, c := range candidates {
		if !isFirstRead && !c.isAfter(s.current.Load().checkpoint) {
			break
		}
		if s.rejectedCheckpoints[c.getName()] || rejected[c.Object] {
			rejected[c.getName()] = true
			continue
		}
		next, err := s.loadCheckpoint(ctx, c, listing.indexes[c.Object], rejected)
		if errors.Is(err, errCorruptObject) {
			rejected[c.getName()] = true
			s.options.Failures.Report("advisories_corrupt", cmp.Or(s.ecosystem.ID, s.ecosystem.Name), fmt.Sprintf(
				"Stored advisories are ignored: %v. They are rebuilt from an older copy and the export. Check the store: offing cache verify", err))
			continue
		} else if errors.Is(err, fs.ErrNotExist) { // Pruned since the listing.
			continue
		} else if err != nil {
			return err
		}
		if i < futureCount {
			next.Synced = time.Time{}
		}
		if next.Synced.IsZero() {
			next.notLoaded = s.current.Load().notLoaded
		}
		installed, isNew := s.installState(nil, next)
		if i >= futureCount {
			if s.hasReadStore.Store(true); isNew {
				s.saveState(ctx, installed)
			}
			break
		}
	}
	s.hasReadStore.Store(true)
	return nil
}

// loadCheckpoint reads the listed checkpoint and its index of size bytes. It adds a corrupt index to rejected.
func (s *ecosystemSyncer) loadCheckpoint(ctx context.Context, listed checkpoint, size int64, rejected map[string]bool) (*syncState, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	key := s.getKeyPrefix() + listed.getName()
	object, err := s.options.Store.Get(ctx, key)
	if err != nil {
		return nil, err
	}
	defer func() { _ = object.Close() }()
	data, err := io.ReadAll(io.LimitReader(object, maxCheckpointSize))
	if err != nil {
		return nil, err
	}
	next := &syncState{}
	if body, ok := verifyChecksum(data); !ok || json.Unmarshal(body, &next.checkpoint) != nil || next.getName() != listed.getName() {
		return nil, fmt.Errorf("%s: %w", key, errCorruptObject)
	}
	if current := s.current.Load(); next.Object == current.Object && current.index != nil {
		next.index = current.index
		return next, nil
	}
	if size == 0 {
		return nil, fs.ErrNotExist // The listing ran concurrently with the write, or with pruning.
	}
	key = s.getKeyPrefix() + indexPrefix + next.Object
	if next.index, err = s.loadIndex(ctx, key, size); err != nil {
		rejected[next.Object] = errors.Is(err, errCorruptObject)
		return nil, fmt.Errorf("%s: %w", key, err)
	}
	return next, nil
}

func (s *ecosystemSyncer) loadIndex(ctx context.Context, key string, size int64) (*Index, error) {
	if size > maxIndexSize {
		return nil, errCorruptObject
	}
	body, err := s.options.Store.Get(ctx, key)
	if err != nil {
		return nil, err
	}
	defer func() { _ = body.Close() }()
	data := make([]byte, size) // The exact size, because the Index retains the buffer.
	if _, err := io.ReadFull(body, data); err != nil {
		return nil, err
	}
	return openIndex(s.ecosystem, data)
}

// saveState stores next for other replicas and the next process. It logs a failure, and the next sync retries.
func (s *ecosystemSyncer) saveState(ctx context.Context, next *syncState) {
	if !s.hasReadStore.Load() {
		return
	}
	if err := s.writeState(ctx, next); err != nil {
		s.log.Warn("cannot store the advisories; they are in effect, and the next sync retries the write", "cause", err)
	}
}

// writeState writes the index of next unless it is stored already, then writes its checkpoint, and then prunes old
// objects.
func (s *ecosystemSyncer) writeState(ctx context.Context, next *syncState) error {
	store := s.options.Store
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	objects, err := s.listObjects(ctx, s.getKeyPrefix())
	if err != nil {
		return err
	}
	listing := s.parseListing(objects)
	if listing.indexes[next.Object] != int64(len(next.index.data)) {
		if err := store.Put(ctx, s.getKeyPrefix()+indexPrefix+next.Object, bytes.NewReader(next.index.data)); err != nil {
			return err
		}
	}
	body, err := json.Marshal(next.checkpoint)
	if err != nil {
		return err
	}
	if err := storage.WriteAll(ctx, store, s.getKeyPrefix()+next.getName(), appendChecksum(body)); err != nil {
		return err
	}
	if err := s.pruneStore(ctx, listing, next.checkpoint); err != nil {
		s.log.Warn("cannot delete old advisories from the store", "cause", err)
	}
	return nil
}

func (s *ecosystemSyncer) pruneStore(ctx context.Context, listing storeListing, saved checkpoint) error {
	if len(listing.checkpoints) < retainedCheckpoints {
		return nil
	}
	retained, expired := listing.checkpoints[:retainedCheckpoints-1], listing.checkpoints[retainedCheckpoints-1:]
	// Delete future checkpoints too. Otherwise one would become valid at its time and restore its stale index.
	for _, c := range slices.Concat(expired, listing.future) {
		if c.getName() == saved.getName() {
			continue
		}
		if err := s.options.Store.Delete(ctx, s.getKeyPrefix()+c.getName()); err != nil {
			return err
		}
	}
	for _, c := range slices.Concat(retained, listing.future, []checkpoint{saved}) {
		delete(listing.indexes, c.Object)
	}
	// An index newer than cutoff may belong to a replica that is about to write its checkpoint.
	cutoff := formatKeyTime(retained[len(retained)-1].Synced)
	for object := range listing.indexes {
		if object < cutoff {
			if err := s.options.Store.Delete(ctx, s.getKeyPrefix()+indexPrefix+object); err != nil {
				return err
			}
		}
	}
	return nil
}

// appendChecksum appends a CRC-32 to data, which verifyChecksum checks and removes.
func appendChecksum(data []byte) []byte {
	return binary.LittleEndian.AppendUint32(data, crc32.ChecksumIEEE(data))
}

func verifyChecksum(data []byte) ([]byte, bool) {
	bodyLength := len(data) - crc32.Size
	if bodyLength < 0 {
		return nil, false
	}
	return data[:bodyLength], crc32.ChecksumIEEE(data[:bodyLength]) == binary.LittleEndian.Uint32(data[bodyLength:])
}
