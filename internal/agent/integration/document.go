package integration

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/tailscale/hujson"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"

	"offing/internal/lib/configfile"
	"offing/internal/lib/textfile"
)

const (
	maxFileSize = 16 << 20
	// maxBrackets limits the recursion depth of the parsers, so that no file can crash the watchdog.
	maxBrackets = 20_000
)

// ErrConcurrentChange means that another process wrote a file between the read and the write.
var ErrConcurrentChange = errors.New("the file was modified concurrently; try again")

// Change is a pending edit of one configuration file.
type Change struct {
	Path string
	// Problems describe how the file on disk differs from the required state.
	Problems []string
	// Overwritten describes each scalar setting that the change writes, with its previous value.
	Overwritten []string
	// Err is set if the file cannot be read or edited. The file is then never written.
	Err error

	agent         *CodingAgent
	before, after []byte // nil if the file does not exist
	perm          fs.FileMode
}

// configDocument is a JSON or TOML configuration file that is edited in memory. Once Err is set, reads return nothing
// and edits are ignored.
type configDocument struct {
	Change
	text     []byte // always UTF-8
	encoding encoding.Encoding
	// root is the syntax tree of text. For TOML it is the tree of the equivalent JSON.
	root              hujson.Value
	overwrittenValues []overwrittenValue
	edited            bool
}

func openDocument(agent *CodingAgent, path string, perm fs.FileMode) *configDocument {
	f := &configDocument{agent: agent, Path: path, perm: perm}
	var text []byte
	if f.before, f.Err = readFile(path); f.Err == nil {
		text, f.Err = textfile.DecodeText(f.before)
	}
	if bytes.Count(text, []byte("["))+bytes.Count(text, []byte("{")) > maxBrackets {
		f.Err = fmt.Errorf("the file has more than %d brackets", maxBrackets)
	}
	f.encoding = textfile.DetectEncoding(f.before)
	if len(bytes.TrimSpace(text)) == 0 {
		text = f.getEmptyText()
	}
	f.loadText(text)
	f.edited = false
	return f
}

// readFile returns nil, nil only if path does not exist. It rejects non-regular files, since opening a pipe would
// block.
func readFile(path string) ([]byte, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, errors.New("not a regular file")
	case info.Size() > maxFileSize:
		return nil, fmt.Errorf("the file exceeds %d MiB", maxFileSize>>20)
	}
	return os.ReadFile(path)
}

func (f *configDocument) isTOML() bool { return filepath.Ext(f.Path) == ".toml" }

// getEmptyText returns the text of a document with no keys.
func (f *configDocument) getEmptyText() []byte {
	if f.isTOML() {
		return nil
	}
	return []byte("{}\n")
}

// loadText replaces the document's text and parses it.
func (f *configDocument) loadText(text []byte) {
	if f.Err != nil {
		return
	}
	f.text, f.edited = text, true
	if f.isTOML() {
		if text, f.Err = convertTOMLToJSON(text); f.Err != nil {
			return
		}
	}
	var err error
	f.root, err = hujson.Parse(text)
	switch {
	case err != nil:
		f.Err = fmt.Errorf("the file is not valid JSON (%s)", strings.TrimPrefix(err.Error(), "hujson: "))
	case !f.root.IsStandard():
		f.Err = errors.New("the file has a comment or a trailing comma, which JSON does not allow")
	case f.root.Value.Kind() != '{':
		f.Err = errors.New("the file is not a JSON object")
	case f.agent.rejectsDuplicateKeys && !jsontext.Value(text).IsValid():
		f.Err = errors.New("the file has a duplicate key or invalid UTF-8")
	}
}

func convertTOMLToJSON(text []byte) ([]byte, error) {
	data := map[string]any{}
	if err := toml.Unmarshal(text, &data); err != nil {
		if decodeErr, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, _ := decodeErr.Position()
			err = fmt.Errorf("line %d: %w", line, err)
		}
		return nil, fmt.Errorf("the file is not valid TOML (%w)", err)
	}
	// Floats become strings: JSON has no nan or inf, and no setting that this package reads is a float.
	asText := json.MarshalFunc(func(n float64) ([]byte, error) { return fmt.Appendf(nil, `"%g"`, n), nil })
	return json.Marshal(data, json.Deterministic(true), json.WithMarshalers(asText))
}

func (f *configDocument) addProblem(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(f.Problems, text) {
		f.Problems = append(f.Problems, text)
	}
}

// requirePlainUTF8 converts the document to UTF-8 without a byte order mark, unless the agent can read its encoding.
func (f *configDocument) requirePlainUTF8() {
	if !f.agent.readsAnyEncoding && f.encoding != encoding.Nop && (!f.isTOML() || f.encoding != unicode.UTF8BOM) {
		f.encoding, f.edited = encoding.Nop, true
		f.addProblem("the file is not UTF-8 without a byte order mark")
	}
}

func (f *configDocument) getLineEnding() string {
	if bytes.Contains(f.text, []byte("\r\n")) {
		return "\r\n"
	}
	return "\n"
}

// buildChange returns the result of the edits, and whether it has an error or differs from the file on disk.
func (f *configDocument) buildChange() (Change, bool) {
	if f.Err == nil && f.edited {
		f.after, f.Err = f.encoding.NewEncoder().Bytes(f.text)
		f.after = append([]byte{}, f.after...)
	}
	return f.Change, f.Err != nil || f.edited && !bytes.Equal(f.before, f.after)
}

// ApplyToDisk writes the change in place, so that the file keeps its owner, mode, links and any read-only bind mount of
// a sandbox. It returns ErrConcurrentChange if the file was modified after it was read.
func (c Change) ApplyToDisk() error {
	err := c.Err
	switch {
	case err != nil:
	case c.before == nil:
		err = c.createFile()
	case c.after == nil:
		err = os.Remove(c.Path)
	default:
		err = c.overwriteFile()
	}
	if err != nil {
		return fmt.Errorf("%s: %w", c.Path, err)
	}
	return nil
}

func (c Change) createFile() error {
	if _, err := os.Stat(c.Path); err == nil {
		return ErrConcurrentChange
	}
	if err := makeDir(filepath.Dir(c.Path), c.perm); err != nil {
		return err
	}
	if err := configfile.WriteFile(c.Path, c.after, c.perm); err != nil {
		return err
	}
	// The umask must not apply: an agent silently skips managed configuration that it cannot read.
	return os.Chmod(c.Path, c.perm)
}

// makeDir creates dir and its missing parents. Regardless of the umask, they are accessible to every user who can read
// a file with mode perm.
func makeDir(dir string, perm fs.FileMode) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || dir == filepath.Dir(dir) {
		return err
	}
	if err := makeDir(filepath.Dir(dir), perm); err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return os.Chmod(dir, perm|perm>>2&0o111)
}

func (c Change) overwriteFile() error {
	out, err := openForWriting(c.Path)
	if err != nil {
		return err
	}
	defer out.Close()
	current, err := io.ReadAll(io.LimitReader(out, maxFileSize+1))
	if err != nil {
		return err
	}
	if !bytes.Equal(current, c.before) {
		return ErrConcurrentChange
	}
	// Pad the file to its new size first, so that a full disk causes an error while the old content is intact.
	if _, err := out.Write(bytes.Repeat([]byte{' '}, max(0, len(c.after)-len(current)))); err != nil {
		return errors.Join(err, out.Truncate(int64(len(current))))
	}
	if _, err := out.WriteAt(c.after, 0); err != nil {
		return err
	}
	return errors.Join(out.Truncate(int64(len(c.after))), out.Sync())
}

// openForWriting opens path for reading and writing, even if its owner has made it read-only. The file's mode is
// preserved.
func openForWriting(path string) (*os.File, error) {
	out, err := os.OpenFile(path, os.O_RDWR, 0)
	if !errors.Is(err, fs.ErrPermission) {
		return out, err
	}
	info, statErr := os.Stat(path)
	if statErr != nil || os.Chmod(path, info.Mode()|0o200) != nil {
		return nil, err
	}
	defer os.Chmod(path, info.Mode()) //nolint:errcheck // The Chmod call above succeeded on the same path.
	return os.OpenFile(path, os.O_RDWR, 0)
}
