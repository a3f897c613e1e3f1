// Package archive streams the files of an untrusted tar or ZIP archive within limits. It writes nothing to disk. It
// also reports the constructs that different readers unpack differently.
package archive

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"path"
	"slices"
	"strings"
	"unicode"

	"offing/internal/lib/sanitize"
)

// maxPathLength is PATH_MAX of Linux, in bytes.
const maxPathLength = 4096

// Errors of WalkFiles that depend only on the archive's bytes and the options.
var (
	// ErrLimit reports an archive that exceeds a limit.
	ErrLimit = errors.New("limit exceeded")
	// ErrFormat reports an archive that is corrupt or has an unsupported format.
	ErrFormat = errors.New("invalid or unsupported archive")
)

// Options are the parameters of WalkFiles.
type Options struct {
	// IsZip selects the ZIP format. Otherwise the archive is a tar file, optionally compressed with gzip or bzip2.
	IsZip bool
	// MayBeSniffed is true if some reader selects the format by content, so that a tar file must not also be a ZIP file.
	MayBeSniffed bool
	// StripsRoot removes the first component of every path.
	StripsRoot bool
	// MaxSize limits the decompressed bytes, and MaxEntryCount the number of entries.
	MaxSize       int64
	MaxEntryCount int
}

// File is a regular file of an archive.
type File struct {
	// Path is clean, relative and separated by slashes. It may contain any other byte.
	Path string
	Size int64
	// Content is valid until the visitor returns. The visitor need not read it.
	Content io.Reader
}

// Ambiguity is a construct that different readers unpack differently.
type Ambiguity struct {
	// Description is a constant clause whose subject is the archive.
	Description string
	// Path is the first affected entry, as valid UTF-8. It is empty for the archive as a whole.
	Path string
}

// The values of Ambiguity.Description.
const (
	duplicatePath  = "has two entries with one path and different content"
	unsafePath     = "has a path that is absolute, leaves the directory or contains a control character"
	specialEntry   = "has a link or another special entry"
	headerConflict = "has an entry whose headers disagree"
	unlistedData   = "has data outside the listed entries"
	secondFormat   = "is both a tar file and a ZIP file"
)

// walker holds the state of one call to WalkFiles.
type walker struct {
	Options
	ctx         context.Context
	source      *sourceReader
	visit       func(File) error
	ambiguities []Ambiguity

	entryCount int
	totalSize  int64
	// contentHashes maps the hash of each case-folded path to the hash of its content. The seed is random, so an
	// archive cannot contain a deliberate collision.
	contentHashes map[uint64]uint64
	seed          maphash.Seed
	content       hashingReader
}

// WalkFiles calls visit for each regular file, in archive order, and returns the first occurrence of each kind of
// ambiguity. The error matches ErrLimit or ErrFormat if the archive cannot be read in full. Any other error is that of
// ctx or source. If visit fails, it must return an error of File.Content or one that matches ErrLimit.
func WalkFiles(ctx context.Context, source io.ReaderAt, size int64, options Options, visit func(File) error) ([]Ambiguity, error) {
	w := &walker{
		Options: options, ctx: ctx, source: &sourceReader{source: source}, visit: visit,
		contentHashes: map[uint64]uint64{}, seed: maphash.MakeSeed(),
	}
	walk := w.walkTar
	if options.IsZip {
		walk = w.walkZip
	}
	err := walk(size)
	if failure := cmp.Or(w.source.err, ctx.Err()); failure != nil {
		return nil, failure
	}
	if err != nil && !errors.Is(err, ErrLimit) {
		err = fmt.Errorf("%w: %w", ErrFormat, err)
	}
	return w.ambiguities, err
}

func (w *walker) addAmbiguity(description, entryPath string) {
	if !slices.ContainsFunc(w.ambiguities, func(a Ambiguity) bool { return a.Description == description }) {
		w.ambiguities = append(w.ambiguities, Ambiguity{description, strings.ToValidUTF8(sanitize.TruncateText(entryPath, maxPathLength), "?")})
	}
}

// countEntry checks the limits for one more entry, which declares size bytes.
func (w *walker) countEntry(size int64) error {
	if w.entryCount++; w.entryCount > w.MaxEntryCount {
		return fmt.Errorf("%w: more than %d entries", ErrLimit, w.MaxEntryCount)
	}
	if size < 0 || size > w.MaxSize-w.totalSize {
		return w.newSizeError()
	}
	w.totalSize += size
	return w.ctx.Err()
}

func (w *walker) newSizeError() error {
	return fmt.Errorf("%w: more than %d bytes after decompression", ErrLimit, w.MaxSize)
}

// cleanPath converts the name of an entry to a File.Path.
func (w *walker) cleanPath(name string) string {
	if len(name) > maxPathLength {
		w.addAmbiguity(unsafePath, name)
		name = name[:maxPathLength]
	}
	cleaned := strings.ReplaceAll(name, `\`, "/")
	if strings.HasPrefix(cleaned, "/") || strings.Contains("/"+cleaned+"/", "/../") || strings.ContainsFunc(cleaned, unicode.IsControl) {
		w.addAmbiguity(unsafePath, name)
	}
	if _, remainder, ok := strings.Cut(cleaned, "/"); ok && w.StripsRoot {
		cleaned = remainder
	}
	return path.Clean("/" + cleaned)[1:]
}

// visitFile passes the first size bytes of content to the visitor, and consumes them.
func (w *walker) visitFile(filePath string, size int64, content io.Reader) error {
	w.content.source, w.content.ctx = io.LimitedReader{R: content, N: size}, w.ctx
	w.content.hash.SetSeed(w.seed)
	if err := w.visit(File{filePath, size, &w.content}); err != nil {
		return err
	}
	if _, err := io.Copy(io.Discard, &w.content); err != nil {
		return err
	}
	if w.content.source.N > 0 {
		return io.ErrUnexpectedEOF
	}
	// The default file systems of macOS and Windows ignore case.
	pathHash, contentHash := maphash.String(w.seed, strings.ToLower(filePath)), w.content.hash.Sum64()
	if previous, ok := w.contentHashes[pathHash]; ok && previous != contentHash {
		w.addAmbiguity(duplicatePath, filePath)
	}
	w.contentHashes[pathHash] = contentHash
	return nil
}

// hashingReader hashes what is read from source, and fails when ctx ends.
type hashingReader struct {
	ctx    context.Context
	source io.LimitedReader
	hash   maphash.Hash
}

func (r *hashingReader) Read(p []byte) (int, error) {
	n, err := r.source.Read(p)
	_, _ = r.hash.Write(p[:n])
	return n, cmp.Or(err, r.ctx.Err())
}

// sourceReader records a failure of source, so that it is not mistaken for a corrupt archive.
type sourceReader struct {
	source io.ReaderAt
	err    error
}

func (r *sourceReader) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, errors.New("negative offset")
	}
	n, err := r.source.ReadAt(p, offset)
	if err != nil && !errors.Is(err, io.EOF) {
		r.err = err
	}
	return n, err
}
