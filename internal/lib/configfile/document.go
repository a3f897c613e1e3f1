// Package configfile edits single keys of configuration files and preserves everything else: comments,
// order, line endings, encoding, file mode and symbolic links.
package configfile

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding"

	"offing/internal/lib/textfile"
)

// Format is the syntax of a file.
type Format string

// The supported formats.
const (
	TOML     Format = "toml"
	YAML     Format = "yaml"
	INI      Format = "ini"      // as in Python's configparser; a Key is a section and a name
	Npmrc    Format = "npmrc"    // name=value
	Yarnrc   Format = "yarnrc"   // name "value", as in Yarn 1
	Env      Format = "env"      // NAME=value, with no quoting
	Curlrc   Format = "curlrc"   // name = "value"
	XML      Format = "xml"      // a Key has the names of nested elements, starting with the root
	Verbatim Format = "verbatim" // the whole file is the value of any Key
)

// Key is the path to a value, starting with the outermost name.
type Key []string

func (k Key) String() string { return strings.Join(k, ".") }

func (k Key) hasPrefix(outer Key) bool {
	return len(k) >= len(outer) && slices.Equal(k[:len(outer)], outer)
}

func (k Key) appendSteps(steps ...string) Key { return slices.Concat(k, steps) }

// SelectItem returns the Key step that selects an element of a list. In TOML it selects the table
// whose "name" is name. In YAML and INI it must be the last step, and selects the element that equals
// name. In XML it follows an element's name, and selects the element whose <id> is name.
func SelectItem(name string) string { return "[" + name + "]" }

func parseItemSelector(step string) (string, bool) {
	name, ok := strings.CutPrefix(step, "[")
	return strings.TrimSuffix(name, "]"), ok
}

// Value is a string or, if Literal is set, any other value in the file's syntax.
type Value struct {
	Text    string `json:"text"`
	Literal bool   `json:"literal,omitzero"`
}

// NewString returns text as a string Value.
func NewString(text string) Value { return Value{Text: text} }

func (v Value) formatSource() string {
	if v.Literal {
		return v.Text
	}
	return QuoteString(v.Text)
}

// QuoteString returns text as a double-quoted string that is valid in JSON, TOML, YAML and curlrc.
func QuoteString(text string) string {
	quoted, _ := jsontext.AppendQuote(nil, text) // Invalid UTF-8 is replaced.
	return string(quoted)
}

// Setting is a key with its value.
type Setting struct {
	Key   Key   `json:"key"`
	Value Value `json:"value"`
	// First inserts a new TOML or XML list element before the existing ones.
	First bool `json:"first,omitzero"`
}

// NewStringSetting returns a Setting that assigns the string value to key.
func NewStringSetting(value string, key ...string) Setting {
	return Setting{Key: key, Value: NewString(value)}
}

// NewBoolSetting returns a Setting that assigns the boolean value to key.
func NewBoolSetting(value bool, key ...string) Setting {
	return Setting{Key: key, Value: Value{Text: strconv.FormatBool(value), Literal: true}}
}

// HasSameKey reports whether s and other have equal keys.
func (s Setting) HasSameKey(other Setting) bool { return slices.Equal(s.Key, other.Key) }

// ErrLayout reports a valid file in which a key cannot be changed without changing others.
var ErrLayout = errors.New("the file's layout does not allow editing this key alone")

// editor is a parsed text in one format. Its edit methods return the new text and leave the editor unchanged.
type editor interface {
	getValue(Key) (Value, bool)
	setValue(Setting) string
	removeKey(Key) string
}

// Document is a parsed configuration file.
type Document struct {
	format   Format
	encoding encoding.Encoding
	text     string
	editor   editor
}

// ParseDocument parses data as format. Empty data yields an empty document.
func ParseDocument(format Format, data []byte) (*Document, error) {
	text, err := textfile.DecodeText(data)
	if err != nil {
		return nil, err
	}
	d := &Document{format: format, encoding: textfile.DetectEncoding(data), text: string(text)}
	if bytes.IndexByte(text, 0) >= 0 || !bytes.Equal(d.Bytes(), data) {
		return nil, errors.New("the file is neither UTF-8 nor UTF-16 with a byte order mark")
	}
	if strings.Count(d.text, "\r") != strings.Count(d.text, "\r\n") {
		return nil, errors.New("a line ends in a bare CR; save the file with LF or CRLF line endings")
	}
	if d.editor, err = newEditor(format, d.text); err != nil {
		return nil, err
	}
	return d, nil
}

func newEditor(format Format, text string) (editor, error) {
	switch format {
	case TOML:
		return parseTOML(sourceText(text))
	case YAML:
		return parseYAML(sourceText(text))
	case XML:
		return parseXML(sourceText(text))
	case Verbatim:
		return verbatimEditor(text), nil
	default:
		return parseLines(format, sourceText(text)), nil
	}
}

// Bytes returns the document in its original encoding.
func (d *Document) Bytes() []byte {
	data, _ := d.encoding.NewEncoder().Bytes([]byte(d.text)) // Every supported encoding can represent any text.
	return data
}

// GetValue returns the effective value of key, and whether key exists.
func (d *Document) GetValue(key Key) (Value, bool) { return d.editor.getValue(key) }

// HasSetting reports whether s.Value is the effective value of s.Key.
func (d *Document) HasSetting(s Setting) bool {
	value, ok := d.GetValue(s.Key)
	return ok && value == s.Value
}

// ApplySetting makes s.Value the effective value of s.Key. On error the document is unchanged.
func (d *Document) ApplySetting(s Setting) error {
	if d.HasSetting(s) {
		return nil
	}
	if !d.commitEdit(d.editor.setValue(s), func(next *Document) bool { return next.HasSetting(s) }) {
		return fmt.Errorf("set %s: %w", s.Key, ErrLayout)
	}
	return nil
}

// DeleteKey removes key, and any table that becomes empty.
func (d *Document) DeleteKey(key Key) error {
	if _, ok := d.GetValue(key); !ok {
		return nil
	}
	if !d.commitEdit(d.editor.removeKey(key), func(next *Document) bool { return next.text != d.text }) {
		return fmt.Errorf("remove %s: %w", key, ErrLayout)
	}
	return nil
}

// commitEdit replaces the document by text if text parses and satisfies isApplied, and reports whether it did.
func (d *Document) commitEdit(text string, isApplied func(*Document) bool) bool {
	next := Document{format: d.format, encoding: d.encoding, text: text}
	var err error
	if next.editor, err = newEditor(d.format, text); err != nil || !isApplied(&next) {
		return false
	}
	*d = next
	return true
}
