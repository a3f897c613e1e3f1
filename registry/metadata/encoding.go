package metadata

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io"
	"strings"

	"github.com/klauspost/compress/gzip"

	"offing/internal/lib/memcache"
	"offing/registry"
	"offing/registry/upstream"
	"offing/storage"
)

// decompressIndex returns the decompressed body of index, after reserving memory for it. It fails above maxSize bytes.
func decompressIndex(ctx context.Context, index *registry.EncodedIndex, memory *memcache.Reservation, maxSize int64) ([]byte, error) {
	readBody := func(size int64) ([]byte, error) {
		if size > maxSize {
			return nil, upstream.NewIndexSizeError(maxSize)
		}
		if err := memory.ReserveMemory(ctx, size); err != nil || !index.Gzip {
			return index.Body, err
		}
		reader, err := gzip.NewReader(bytes.NewReader(index.Body))
		if err != nil {
			return nil, err
		}
		return upstream.ReadIndexBody(reader, size, size)
	}
	size := int64(len(index.Body))
	if !index.Gzip || size < 4 {
		return readBody(size)
	}
	size = int64(binary.LittleEndian.Uint32(index.Body[size-4:])) // A gzip member ends with its decompressed size.
	if body, err := readBody(size); err == nil || size > maxSize {
		return body, err
	}
	// A stream with several members, or a decompression bomb, is longer than its trailer states. Measure it before
	// allocating more memory.
	memory.ReleaseMemory()
	reader, err := gzip.NewReader(bytes.NewReader(index.Body))
	if err == nil {
		size, err = io.Copy(io.Discard, io.LimitReader(reader, maxSize+1))
	}
	if err != nil {
		return nil, err
	}
	return readBody(size)
}

// encodeStoredIndex returns the content of the index's object.
func encodeStoredIndex(index *registry.EncodedIndex) []byte {
	if index.Gzip {
		return index.Body
	}
	return getZstdEncoder().EncodeAll(index.Body, nil)
}

// decodeStoredIndex is the inverse of encodeStoredIndex. It verifies the result against info.Hash.
func decodeStoredIndex(info registry.IndexInfo, data []byte) (_ *registry.EncodedIndex, err error) {
	if !info.Gzip {
		if data, err = getZstdDecoder().DecodeAll(data, nil); err != nil {
			return nil, err
		}
	}
	if sum := sha256.Sum256(data); hex.EncodeToString(sum[:]) != info.Hash {
		return nil, errors.New("the content does not match its hash")
	}
	return &registry.EncodedIndex{IndexInfo: info, Body: data}, nil
}

// verifyStoredIndex reports whether data, as it is or after zstd decompression, has the hash in the object's name.
func verifyStoredIndex(name string, data []byte) bool {
	expected, hash := strings.TrimSuffix(name, indexSuffix), sha256.New()
	if sum := sha256.Sum256(data); hex.EncodeToString(sum[:]) == expected {
		return true
	}
	return storage.DecompressZstd(hash, data) == nil && hex.EncodeToString(hash.Sum(nil)) == expected
}
