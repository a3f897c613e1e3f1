package metadata

// The object store has one key prefix of write-once objects for each package:
//
//	packages/<ecosystem>[-private]/_<escaped name>/
//		<random>.table    a storedRecord, as JSON in zstd; written twice if a file's digest has changed
//		<sha256>.index    upstream's index, in upstream's gzip encoding or else in zstd
//
// Replicas share the records by the protocol of package replicated.

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"sync"

	"github.com/klauspost/compress/zstd"

	"offing/internal/lib/clock"
	"offing/registry"
	"offing/registry/policy"
	"offing/storage"
	"offing/storage/digest"
	"offing/storage/replicated"
)

const (
	packagesPrefix = "packages/"
	privateSuffix  = "-private"
	recordSuffix   = ".table"
	indexSuffix    = ".index"
)

// ObjectFormats describes this package's objects for store maintenance.
var ObjectFormats = []storage.ObjectFormat{
	{Kind: "index", Pattern: packagesPrefix + "*/*/*" + indexSuffix, Verify: verifyStoredIndex, IsCached: true, IsRebuildable: true,
		RecoveryHint: "it is fetched again on the next request"},
	{Kind: "table", Pattern: packagesPrefix + "*/*/*" + recordSuffix, Verify: storage.VerifyZstd, IsCached: true, IsRebuildable: true,
		RecoveryHint: "it is rebuilt from upstream; to keep the package's first-seen times and history, restore it from a backup"},
}

// storedRecord is the content of a record object.
type storedRecord struct {
	Record *PackageRecord `json:"table"`
	Usage  UsageStats     `json:"notes"`
}

var (
	getZstdEncoder = sync.OnceValue(func() *zstd.Encoder {
		encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(1<<20), zstd.WithLowerEncoderMem(true))
		return encoder
	})
	getZstdDecoder = sync.OnceValue(func() *zstd.Decoder {
		decoder, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(4<<30))
		return decoder
	})
)

// formatKeyPrefix returns the key prefix of the package id. Upper-case letters are escaped, because npm names are
// case-sensitive and some file systems are not. A name that is too long for a file name is replaced by its hash.
func formatKeyPrefix(id policy.Package, isPrivate bool) string {
	namespace := packagesPrefix + id.Ecosystem
	if isPrivate {
		namespace += privateSuffix
	}
	var name strings.Builder
	for _, c := range []byte(id.Name) {
		if 'a' <= c && c <= 'z' || '0' <= c && c <= '9' || strings.IndexByte("._@-", c) >= 0 {
			name.WriteByte(c)
		} else {
			fmt.Fprintf(&name, "%%%02x", c)
		}
	}
	if name.Len() > 240 {
		return fmt.Sprintf("%s/~%x/", namespace, sha256.Sum256([]byte(id.Name)))
	}
	return namespace + "/_" + name.String() + "/"
}

func isRecordKey(key string) bool { return strings.HasSuffix(key, recordSuffix) }

// parseRecordKey returns the package of a record's key. It returns false for any other key, and for a hashed name.
func parseRecordKey(key string) (policy.Package, bool) {
	namespace, remainder, _ := strings.Cut(strings.TrimPrefix(key, packagesPrefix), "/")
	directory, _, _ := strings.Cut(remainder, "/")
	escapedName, ok := strings.CutPrefix(directory, "_")
	name, err := url.PathUnescape(escapedName)
	return policy.Package{Ecosystem: strings.TrimSuffix(namespace, privateSuffix), Name: name}, ok && err == nil && isRecordKey(key)
}

func (p *Package) formatIndexKey(hash string) string {
	return p.storedRecords.Prefix + hash + indexSuffix
}

// loadFromStore merges the stored records that p has not merged yet.
func (s *Store) loadFromStore(ctx context.Context, p *Package) error {
	return p.storedRecords.Load(ctx, func(_ []storage.Object, objects []replicated.Object) map[string]string {
		// The records are applied in one update, so that no request sees only the older one.
		var loaded *PackageRecord
		indexHashes := map[string]string{}
		for _, object := range objects {
			stored, err := decodeRecord(object.Data)
			if err != nil {
				s.opts.Log.Error("a stored record is corrupt and will be rebuilt from upstream", "key", object.Key, "error", err)
				indexHashes[object.Key] = ""
				continue
			}
			indexHashes[object.Key] = stored.Record.Index.Hash
			loaded = mergeRecords(loaded, stored.Record)
			if p.mergeUsage(stored.Usage) {
				p.usageRevision.Add(1)
			}
		}
		if loaded != nil {
			s.updateRecord(p, func(current *PackageRecord) *PackageRecord {
				p.storedConfirmedAt = clock.GetLatest(p.storedConfirmedAt, loaded.ConfirmedAt)
				p.unsavedAfter.Store(p.storedConfirmedAt.UnixNano())
				return mergeRecords(current, s.applyConfirmation(p.ID, loaded))
			})
		}
		return indexHashes
	})
}

// saveToStore writes the index and the record of p, and then deletes the objects that they supersede.
func (s *Store) saveToStore(ctx context.Context, p *Package) error {
	if p.GetRecord() == nil {
		return nil
	}
	bucket := s.opts.Storage.Immutable
	var indexHash string
	superseded, err := p.storedRecords.Replace(ctx, func() (string, string, error) {
		p.mu.Lock()
		stored, index := storedRecord{p.GetRecord(), p.usage}, p.unsavedIndex
		p.mu.Unlock()
		indexHash = stored.Record.Index.Hash
		if index != nil && index.Hash == indexHash {
			if err := storage.WriteAll(ctx, bucket, p.formatIndexKey(indexHash), encodeStoredIndex(index)); err != nil {
				return "", "", err
			}
		}
		key := p.storedRecords.Prefix + strings.ToLower(rand.Text()) + recordSuffix
		data, err := encodeRecord(stored)
		if err == nil {
			err = storage.WriteAll(ctx, bucket, key, data)
		}
		// Upstream cannot tell that a digest has changed, so a rebuilt record would release the new content at once.
		if err == nil && stored.Record.FileList.ContainsFunc(func(f *FileRecord) bool { return !f.Replaced.IsZero() }) {
			copyKey := p.storedRecords.Prefix + strings.ToLower(rand.Text()) + recordSuffix
			if err = storage.WriteAll(ctx, bucket, copyKey, data); err == nil {
				p.storedRecords.MarkMerged(copyKey, indexHash)
			}
		}
		if err != nil {
			return "", "", err
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.unsavedIndex == index {
			p.unsavedIndex = nil
		}
		p.storedConfirmedAt = stored.Record.ConfirmedAt
		p.unsavedAfter.Store(p.storedConfirmedAt.UnixNano())
		return key, indexHash, nil
	})
	for _, hash := range superseded {
		if hash != indexHash && hash != "" {
			_ = bucket.Delete(ctx, p.formatIndexKey(hash)) // An unreferenced index only takes up space.
		}
	}
	return err
}

func encodeRecord(stored storedRecord) ([]byte, error) {
	text, err := json.Marshal(stored, jsontext.AllowInvalidUTF8(true))
	return getZstdEncoder().EncodeAll(text, nil), err
}

func decodeRecord(data []byte) (stored storedRecord, err error) {
	text, err := getZstdDecoder().DecodeAll(data, nil)
	if err == nil {
		err = json.Unmarshal(text, &stored)
	}
	isInvalid := func(d digest.Digest) bool {
		_, err := digest.Parse(string(d))
		return d != "" && err != nil
	}
	switch {
	case err != nil:
	case stored.Record == nil || stored.Record.FileList == nil:
		err = errors.New("the object contains no file list")
	case stored.Record.FileList.ContainsFunc(func(f *FileRecord) bool { return isInvalid(f.Digest) || isInvalid(f.SidecarDigest) }):
		err = digest.ErrInvalid
	}
	return stored, err
}

// ListStoredDigests returns the digests of the files and sidecars of spec, whose name must be canonical, from the
// records in bucket. It skips a corrupt record.
func ListStoredDigests(ctx context.Context, bucket storage.Bucket, spec registry.Spec) (digests []digest.Digest, err error) {
	for _, isPrivate := range []bool{false, true} {
		_, objects, err := replicated.ReadObjects(ctx, bucket, formatKeyPrefix(spec.Package, isPrivate), isRecordKey)
		if err != nil {
			return nil, err
		}
		for _, object := range objects {
			stored, err := decodeRecord(object.Data)
			if err != nil {
				continue
			}
			for _, file := range stored.Record.FileList.Files {
				for _, fileDigest := range []digest.Digest{file.Digest, file.SidecarDigest} {
					if file.Version == spec.Version && fileDigest != "" {
						digests = append(digests, fileDigest)
					}
				}
			}
		}
	}
	return digests, nil
}
