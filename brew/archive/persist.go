package archive

// The archive is stored in write-once objects:
//
//	brew/platforms/<platform>/
//		index.<generated>.<sha256>.<sha256 of the gzip>   a signed index, gzipped
//		ledger.<random>                                   a bottleHistory as gzipped JSON
//		confirmed.<Unix nanoseconds>.<sha256>             empty: upstream served that index at that time
//
// Histories are shared through package replicated. An index is stored after the history that includes its bottles.

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json/v2"
	"fmt"
	"io"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/klauspost/compress/gzip"

	"offing/storage"
	"offing/storage/replicated"
)

const platformsPrefix = "brew/platforms/"

// ObjectFormats describes the archive's objects for `cache verify`.
var ObjectFormats = []storage.ObjectFormat{{
	Kind: "brew index", Pattern: platformsPrefix + "*/index.*", IsCached: true,
	Verify: func(name string, data []byte) bool {
		return strings.HasSuffix(name, fmt.Sprintf(".%x", sha256.Sum256(data)))
	},
	RecoveryHint: "an older index is served instead; restore it from a backup, or delete it",
}, {
	Kind: "brew ledger", Pattern: platformsPrefix + "*/ledger.*", IsCached: true, Verify: storage.VerifyGzip,
	RecoveryHint: "the next mirror to start rebuilds it from the archived indexes",
}}

// Snapshot identifies one archived index.
type Snapshot struct {
	generatedAt       int64
	plainSum, gzipSum Checksum
}

// GetChecksum returns the checksum of the index, either gzipped or plain.
func (s Snapshot) GetChecksum(compressed bool) Checksum {
	if compressed {
		return s.gzipSum
	}
	return s.plainSum
}

// archiveState is an immutable view of one platform's archive.
type archiveState struct {
	// history is nil until an index has been seen.
	history *bottleHistory
	// snapshots is sorted oldest first.
	snapshots []Snapshot
	// confirmedAt is when upstream last confirmed that the history's head is its current index.
	confirmedAt time.Time
}

// getRetentionCutoff returns the time before which no retained index lists a bottle.
func (s *archiveState) getRetentionCutoff() int64 {
	if s.history == nil || len(s.snapshots) == 0 {
		return 0
	}
	return min(s.snapshots[0].generatedAt, s.history.Head.GeneratedAt-int64(historyRetention/time.Second))
}

func (s *archiveState) setSnapshots(snapshots []Snapshot) {
	isHead := func(snapshot Snapshot) int {
		if s.history != nil && snapshot.plainSum == s.history.Head.Sum {
			return 1
		}
		return 0
	}
	s.snapshots = slices.SortedStableFunc(slices.Values(snapshots), func(a, b Snapshot) int {
		return cmp.Or(cmp.Compare(a.generatedAt, b.generatedAt), isHead(a)-isHead(b))
	})
}

func (p *Platform) formatKey(parts ...any) string {
	key := platformsPrefix + p.name + "/"
	for _, part := range parts {
		key += fmt.Sprint(part, ".")
	}
	return strings.TrimSuffix(key, ".")
}

// FormatSnapshotKey returns the object key of s.
func (p *Platform) FormatSnapshotKey(s Snapshot) string {
	return p.formatKey("index", s.generatedAt, s.plainSum, s.gzipSum)
}

func isHistoryKey(key string) bool { return strings.HasPrefix(path.Base(key), "ledger.") }

// loadFromStore merges the stored snapshots, histories and confirmations into the state. The caller holds p.mu.
func (p *Platform) loadFromStore(ctx context.Context) error {
	return p.histories.Load(ctx, func(listing []storage.Object, unmerged []replicated.Object) map[string]struct{} {
		next := *p.state.Load()
		snapshots, confirmationKeys, confirmedAt := parseListing(listing)
		next.setSnapshots(snapshots)
		merged := map[string]struct{}{}
		for _, object := range unmerged {
			next.history = mergeHistories(next.history, p.decodeHistory(object), next.getRetentionCutoff())
			merged[object.Key] = struct{}{}
		}
		if next.history != nil {
			next.confirmedAt = getLaterTime(next.confirmedAt, confirmedAt[next.history.Head.Sum])
			next.setSnapshots(snapshots)
		}
		p.confirmationKeys = confirmationKeys
		p.setState(&next)
		return merged
	})
}

// parseListing parses the keys of a platform's objects. confirmedAt has the latest confirmation of each index.
func parseListing(listing []storage.Object) (snapshots []Snapshot, confirmationKeys []string, confirmedAt map[Checksum]time.Time) {
	confirmedAt = map[Checksum]time.Time{}
	for _, object := range listing {
		parts := append(strings.Split(path.Base(object.Key), "."), "", "", "")
		timestamp, err := strconv.ParseInt(parts[1], 10, 64)
		s := Snapshot{generatedAt: timestamp}
		switch {
		case err != nil || s.plainSum.UnmarshalText([]byte(parts[2])) != nil:
		case parts[0] == "confirmed":
			confirmationKeys = append(confirmationKeys, object.Key)
			confirmedAt[s.plainSum] = getLaterTime(confirmedAt[s.plainSum], time.Unix(0, timestamp).UTC())
		case parts[0] == "index" && s.gzipSum.UnmarshalText([]byte(parts[3])) == nil:
			snapshots = append(snapshots, s)
		}
	}
	return snapshots, confirmationKeys, confirmedAt
}

// decodeHistory decodes a stored history. If it is corrupt, decodeHistory returns nil and schedules a rebuild from the
// archived indexes, which can only make bottles appear newer.
func (p *Platform) decodeHistory(object replicated.Object) *bottleHistory {
	var history bottleHistory
	reader, err := gzip.NewReader(bytes.NewReader(object.Data))
	if err == nil {
		err = json.UnmarshalRead(reader, &history)
	}
	if err == nil && history.StartedAt > 0 && history.Formulae != nil {
		return &history
	}
	p.opts.Log.Error("a bottle history in Homebrew's archive is corrupt and will be rebuilt from the indexes", "key", object.Key, "error", err)
	p.needsRebuild = true
	return nil
}

// saveToStore stores the history if it has changed, and deletes the objects that it supersedes. The caller holds p.mu.
func (p *Platform) saveToStore(ctx context.Context) error {
	if !p.dirty {
		return nil
	}
	_, err := p.histories.Replace(ctx, func() (key string, none struct{}, err error) {
		data, err := CompressGzip(p.getTime(), func(w io.Writer) error { return json.MarshalWrite(w, p.state.Load().history) })
		if err != nil {
			return "", none, err
		}
		key = p.formatKey("ledger", strings.ToLower(rand.Text()))
		return key, none, storage.WriteAll(ctx, p.opts.Store.Immutable, key, data)
	})
	p.dirty = err != nil
	return err
}

// recordConfirmation records that the history's head was upstream's current index at confirmedAt.
func (p *Platform) recordConfirmation(ctx context.Context, confirmedAt time.Time) error {
	next := *p.state.Load()
	next.confirmedAt = confirmedAt
	key := p.formatKey("confirmed", confirmedAt.UnixNano(), next.history.Head.Sum)
	// Write first, so that other replicas can read the confirmation before this one acts on it.
	err := storage.WriteAll(ctx, p.opts.Store.Immutable, key, nil)
	p.setState(&next)
	if err == nil {
		for _, old := range p.confirmationKeys {
			if old < key {
				_ = p.opts.Store.Immutable.Delete(ctx, old) // After a failure, the next load lists the key again.
			}
		}
		p.confirmationKeys = nil
	}
	return err
}

func getLaterTime(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
