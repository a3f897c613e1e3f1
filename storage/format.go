package storage

import (
	"bytes"
	"io"
	"path"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

// ObjectFormat describes one kind of checksummed object for `offing cache verify`.
// The package that writes the objects exports their format.
type ObjectFormat struct {
	// Kind names the format in reports.
	Kind string
	// Pattern selects keys, in the syntax of path.Match. Its first segment must be a literal.
	Pattern string
	// Verify reports whether data is intact. name is the last segment of the key.
	Verify func(name string, data []byte) bool
	// IsCached is true if the objects are accessed through Store.Immutable, so
	// that the local cache may have a second copy.
	IsCached bool
	// IsRebuildable is true if the mirror recreates a missing object. Only then
	// is a corrupt object deleted.
	IsRebuildable bool
	// RecoveryHint tells the operator what happens, or what to do, if no copy is intact.
	RecoveryHint string
}

// MatchesKey reports whether key matches Pattern.
func (f *ObjectFormat) MatchesKey(key string) bool {
	matches, _ := path.Match(f.Pattern, key) // A malformed pattern matches nothing.
	return matches
}

// VerifyGzip is an ObjectFormat.Verify that checks the CRC of a gzip stream.
func VerifyGzip(_ string, data []byte) bool {
	reader, err := gzip.NewReader(bytes.NewReader(data))
	if err == nil {
		_, err = io.Copy(io.Discard, reader)
	}
	return err == nil
}

// VerifyZstd is an ObjectFormat.Verify that checks the checksums of a non-empty zstd stream.
func VerifyZstd(_ string, data []byte) bool {
	return len(data) > 0 && DecompressZstd(io.Discard, data) == nil
}

// DecompressZstd streams the decompressed content of data to destination.
func DecompressZstd(destination io.Writer, data []byte) error {
	decoder, err := zstd.NewReader(bytes.NewReader(data), zstd.WithDecoderConcurrency(1))
	if err != nil {
		return err
	}
	defer decoder.Close()
	_, err = decoder.WriteTo(destination)
	return err
}
