package storage

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"time"
)

var (
	// ErrUnavailable is wrapped by every failure of the store itself: an outage, a timeout, a full disk or denied
	// access. Such an error never matches fs.ErrNotExist.
	ErrUnavailable = errors.New("storage is unavailable")
	// ErrInvalidKey is wrapped when a key or prefix violates the syntax that Bucket documents.
	ErrInvalidKey = errors.New("invalid storage key")
)

// Object describes one stored object.
type Object struct {
	Key      string
	Size     int64
	Modified time.Time
}

// Bucket is a set of named objects, safe for concurrent use by any number of processes.
//
// A key is a slash-separated path of at most 900 bytes. Each segment has 1 to 255 of the characters [A-Za-z0-9._@%+=~-]
// and is neither "." nor "..". The directory backend stores each key as a file, so callers must not use a key that is
// the parent of another, nor two keys that differ only in case.
type Bucket interface {
	// Get opens an object. The error matches fs.ErrNotExist only if the object does not exist.
	Get(ctx context.Context, key string) (io.ReadCloser, error)
	// Put stores all of body, from offset 0. The write is atomic, and durable when Put returns.
	Put(ctx context.Context, key string, body io.ReadSeeker) error
	// List returns every object under prefix, which ends in "/", sorted by key.
	List(ctx context.Context, prefix string) ([]Object, error)
	// Delete removes an object. It returns nil if the object does not exist.
	Delete(ctx context.Context, key string) error
}

// ReadAll returns the content of the object named key.
func ReadAll(ctx context.Context, b Bucket, key string) ([]byte, error) {
	body, err := b.Get(ctx, key)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	var buf bytes.Buffer
	if sized, ok := body.(*ObjectReader); ok && sized.Size > 0 {
		buf.Grow(int(min(sized.Size, 256<<20)) + bytes.MinRead)
	}
	if _, err := buf.ReadFrom(body); err != nil {
		return nil, err
	}
	return buf.Bytes(), nil
}

// WriteAll stores data as the object named key.
func WriteAll(ctx context.Context, b Bucket, key string, data []byte) error {
	return b.Put(ctx, key, bytes.NewReader(data))
}

// ObjectReader is the body that a backend's Get returns.
type ObjectReader struct {
	// Size is the expected length, which ReadAll uses to size its buffer.
	io.ReadCloser
	Size int64
	// WrapError converts a read error to one that wraps ErrUnavailable.
	WrapError func(error) error
}

func (r *ObjectReader) Read(p []byte) (int, error) {
	n, err := r.ReadCloser.Read(p)
	if err != nil && err != io.EOF { //nolint:errorlint // Only an unwrapped EOF is a normal end.
		err = r.WrapError(err)
	}
	return n, err
}

// WrapUnavailable wraps err with ErrUnavailable. It removes fs.ErrNotExist from the chain, so that a missing file such
// as a credentials file is not mistaken for a missing object.
func WrapUnavailable(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		err = errors.New(err.Error())
	}
	return fmt.Errorf("%w: %w", ErrUnavailable, err)
}

func newNotExistError(key string) error {
	return &fs.PathError{Op: "get", Path: key, Err: fs.ErrNotExist}
}

const (
	maxKeyLength     = 900 // leaves space for a prefix within S3's limit of 1,024
	maxSegmentLength = 255 // the file name limit of common file systems
)

// ValidateKey returns an error that wraps ErrInvalidKey unless key has the syntax that Bucket documents.
func ValidateKey(key string) error {
	if len(key) > maxKeyLength {
		return fmt.Errorf("%w: the key is longer than %d bytes", ErrInvalidKey, maxKeyLength)
	}
	for segment := range strings.SplitSeq(key, "/") {
		if !isValidSegment(segment) {
			return fmt.Errorf("%w: %q", ErrInvalidKey, key)
		}
	}
	return nil
}

// ValidatePrefix is ValidateKey for a key followed by a slash.
func ValidatePrefix(prefix string) error {
	key, ok := strings.CutSuffix(prefix, "/")
	if !ok {
		return fmt.Errorf("%w: the prefix %q does not end in a slash", ErrInvalidKey, prefix)
	}
	return ValidateKey(key)
}

func isValidSegment(segment string) bool {
	if segment == "" || segment == "." || segment == ".." || len(segment) > maxSegmentLength {
		return false
	}
	return !strings.ContainsFunc(segment, func(c rune) bool {
		alphanumeric := 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9'
		return !alphanumeric && !strings.ContainsRune("._@%+=~-", c)
	})
}

// SortByKey sorts objects in the order that Bucket.List requires.
func SortByKey(objects []Object) {
	slices.SortFunc(objects, func(a, b Object) int { return strings.Compare(a.Key, b.Key) })
}
