package lockfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/pelletier/go-toml/v2"

	"offing/internal/lib/textfile"
	"offing/registry"
)

// DefaultMaxSize is the default limit, in bytes, on the size of a lockfile.
const DefaultMaxSize = 64 << 20

var (
	// ErrTooLarge reports a file that exceeds the size limit.
	ErrTooLarge = errors.New("the file exceeds the size limit")
	// ErrNoFormatVersion reports a file that lacks its format's version field.
	ErrNoFormatVersion = errors.New("the lockfile format version is missing")
	// ErrTruncated reports a file that parses but lacks content that its format requires.
	ErrTruncated = errors.New("the file is truncated")
)

// NewMissingEntryError returns an ErrTruncated for a dependency that has no entry.
func NewMissingEntryError(name string) error {
	return fmt.Errorf("%w: dependency %q has no entry", ErrTruncated, name)
}

// Reader holds the text of one file and accumulates its entries.
type Reader struct {
	Path   string
	Format *Format
	// Text is the content as UTF-8 with LF line endings.
	Text []byte
	// Entries are those added so far. A parser may filter them.
	Entries []Entry

	// deferredErr is the first error that was passed to DeferError.
	deferredErr error
	maxSize     int64
	raw         []byte
	// lineEnds has the offset of the last byte of each line. It is computed on first use.
	lineEnds []int64
}

// OpenRelatedFile returns a Reader for an included file or a manifest, with the same format and size limit.
func (r *Reader) OpenRelatedFile(path string) (*Reader, error) {
	related := &Reader{Path: path, Format: r.Format, maxSize: r.maxSize}
	return related, related.loadFile()
}

// OpenSiblingFile is OpenRelatedFile for the file called name in the directory of r.Path. If that file is missing or
// unreadable, the result has no text.
func (r *Reader) OpenSiblingFile(name string) *Reader {
	sibling, _ := r.OpenRelatedFile(filepath.Join(filepath.Dir(r.Path), name))
	return sibling
}

// loadFile reads and decodes r.Path. Its errors omit the path.
func (r *Reader) loadFile() error {
	info, err := os.Stat(r.Path)
	switch {
	case err != nil:
	case !info.Mode().IsRegular():
		return errors.New("not a regular file")
	case info.Size() > r.maxSize:
		return fmt.Errorf("%w of %s; raise it with --max-size or OFFING_MAX_LOCKFILE", ErrTooLarge, humanize.IBytes(uint64(r.maxSize)))
	default:
		r.raw, err = os.ReadFile(r.Path)
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	if err != nil {
		return err
	}
	return r.decodeText()
}

// decodeText sets r.Text from r.raw.
func (r *Reader) decodeText() (err error) {
	if r.Text, err = textfile.DecodeText(r.raw); bytes.IndexByte(r.Text, '\r') >= 0 {
		r.Text = []byte(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(r.Text)))
	}
	return err
}

// parseEntries sets r.Entries from r.Text.
func (r *Reader) parseEntries() error {
	if r.Format.ConversionHint != "" {
		return errors.New(r.Format.ConversionHint)
	}
	if offset := bytes.Index(append([]byte("\n"), r.Text...), []byte("\n<<<<<<< ")); offset >= 0 {
		return fmt.Errorf("line %d starts a merge conflict; resolve it first", r.GetLineNumber(int64(offset)))
	}
	if err := r.checkSeparatorCount(); err != nil {
		return err
	}
	if r.Format.IsHandwritten {
		return cmp.Or(r.Format.ParseFile(r), r.deferredErr)
	}
	err := errors.New("the file is empty")
	if len(bytes.TrimSpace(r.Text)) > 0 {
		err = cmp.Or(r.Format.ParseFile(r), r.deferredErr)
	}
	if err := r.CheckEntryCount(len(r.Entries)); err != nil {
		return err
	}
	slices.SortStableFunc(r.Entries, func(a, b Entry) int { return cmp.Or(a.Line-b.Line, strings.Compare(a.Spec.Name, b.Spec.Name)) })
	if err == nil || errors.Is(err, ErrTooLarge) {
		return err
	}
	return fmt.Errorf("%w; restore the file or regenerate it with its package manager", err)
}

// DeferError makes the file invalid without ending the parse, so that its remaining entries are still evaluated.
func (r *Reader) DeferError(err error) { r.deferredErr = cmp.Or(r.deferredErr, err) }

// GetLineNumber returns the 1-based number of the line that contains the byte at offset in r.Text.
func (r *Reader) GetLineNumber(offset int64) int {
	if r.lineEnds == nil {
		var length int64
		for line := range bytes.Lines(r.Text) {
			length += int64(len(line))
			r.lineEnds = append(r.lineEnds, length-1)
		}
	}
	index, _ := slices.BinarySearch(r.lineEnds, offset)
	return min(index+1, len(r.lineEnds))
}

// AddEntry completes entry with its position, name and version, and appends it
// to r.Entries. It sets SkipReason if name is invalid or version is not exact.
func (r *Reader) AddEntry(line int, name, version string, entry Entry) {
	if len(r.Entries) > r.getElementLimit(bytesPerEntry) {
		return // parseEntries reports the error.
	}
	entry.Path, entry.Line, entry.format = r.Path, line, r.Format
	entry.Spec.Ecosystem, entry.Spec.Name = r.Format.Descriptor.ID, name
	canonicalName, err := r.Format.Descriptor.CanonicalizeName(name)
	if err == nil {
		entry.Spec.Name = canonicalName
	}
	switch {
	case entry.SkipReason != "":
	case err != nil:
		entry.SkipReason = "its name is not a valid package name"
	case !IsExactVersion(version):
		entry.SkipReason = SkipUnpinned
	default:
		entry.Spec.Version = version
	}
	entry.IsWorkspaceMember = entry.SkipReason == SkipWorkspaceMember
	if entry.SkipReason != "" {
		entry.Artifacts, entry.Indexes = nil, nil
	} else if index := slices.IndexFunc(entry.Artifacts, func(a Artifact) bool { return a.URL != "" }); index >= 0 {
		entry.URL = entry.Artifacts[index].URL
	}
	r.Entries = append(r.Entries, entry)
}

// DecodeTOML unmarshals r.Text into target. getTableLine returns the line
// number of the [[tableName]] header with the given 0-based index.
func (r *Reader) DecodeTOML(target any, tableName string) (getTableLine func(index int) int, err error) {
	if err := checkTOMLKeyCount(r.Text, tableName); err != nil {
		return nil, err
	}
	if err := toml.Unmarshal(r.Text, target); err != nil {
		if decodeErr, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, _ := decodeErr.Position()
			return nil, fmt.Errorf("line %d: %w", line, err)
		}
		return nil, err
	}
	var headerLines []int
	lineNumber, header := 0, []byte("[["+tableName+"]]")
	for line := range bytes.Lines(r.Text) {
		if lineNumber++; bytes.HasPrefix(bytes.TrimSpace(line), header) {
			headerLines = append(headerLines, lineNumber)
		}
	}
	return func(index int) int {
		if index < len(headerLines) {
			return headerLines[index]
		}
		return 1 // The tables are inline and have no headers.
	}, nil
}

func deduplicateEntries(entries []Entry) []Entry {
	type entryKey struct {
		spec, inferredVersion   registry.Spec
		skipReason, url, source string
		isBundled               bool
	}
	seen := make(map[entryKey]bool, len(entries))
	return slices.DeleteFunc(entries, func(e Entry) bool {
		key := entryKey{e.Spec, e.InferredVersion, e.SkipReason, e.URL, strings.Join(e.Sources, " "), e.IsBundled}
		isDuplicate := seen[key]
		seen[key] = true
		return isDuplicate
	})
}
