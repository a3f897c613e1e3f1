package integration

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tailscale/hujson"

	"offing/internal/lib/configfile"
)

// keyPath addresses a value in a document. Each segment is an object member's name or an array index.
type keyPath []string

func (k keyPath) appendSegments(segments ...string) keyPath { return slices.Concat(k, segments) }
func (k keyPath) getParent() keyPath                        { return k[:len(k)-1] }
func (k keyPath) getLastSegment() string                    { return k[len(k)-1] }
func (k keyPath) String() string                            { return strings.Join(k, ".") }

// entry is an object member or an array element. firstToken is the member's name, or the element itself.
type entry struct {
	name              string
	firstToken, value *hujson.Value
}

func listEntries(v *hujson.Value) (all []entry) {
	if v == nil {
		return nil
	}
	switch v := v.Value.(type) {
	case *hujson.Object:
		for i := range v.Members {
			m := &v.Members[i]
			all = append(all, entry{m.Name.Value.(hujson.Literal).String(), &m.Name, &m.Value})
		}
	case *hujson.Array:
		for i := range v.Elements {
			all = append(all, entry{strconv.Itoa(i), &v.Elements[i], &v.Elements[i]})
		}
	}
	return all
}

// findLastEntry returns the index of the last entry called name, or -1. JavaScript uses the last of duplicate members.
func findLastEntry(all []entry, name string) int {
	for i, e := range slices.Backward(all) {
		if e.name == name {
			return i
		}
	}
	return -1
}

func (f *configDocument) findValue(k keyPath) *hujson.Value {
	if f.Err != nil {
		return nil
	}
	v := &f.root
	for _, name := range k {
		all := listEntries(v)
		i := findLastEntry(all, name)
		if i < 0 {
			return nil
		}
		v = all[i].value
	}
	return v
}

// listChildKeys returns the paths of the members or elements of the container at k.
func (f *configDocument) listChildKeys(k keyPath) (keys []keyPath) {
	for _, e := range listEntries(f.findValue(k)) {
		keys = append(keys, k.appendSegments(e.name))
	}
	return keys
}

// getJSON returns the value at k as canonical JSON, or "" if it is absent.
func (f *configDocument) getJSON(k keyPath) string {
	v := f.findValue(k)
	if v == nil {
		return ""
	}
	return canonicalizeJSON(v.Pack())
}

func canonicalizeJSON(text jsontext.Value) string {
	_ = text.Canonicalize() // Invalid JSON is left unchanged, so it equals no required value.
	return strings.TrimSpace(string(text))
}

// getString returns the string at k, or "" if the value is absent or has another type.
func (f *configDocument) getString(k keyPath) (text string) {
	_ = json.Unmarshal([]byte(f.getJSON(k)), &text)
	return text
}

// overwrittenValue records one setting that installation changed, so that uninstallation can restore it.
type overwrittenValue struct {
	Path string  `json:"path"`
	Key  keyPath `json:"key"`
	// Previous and Current are JSON. Previous is empty if the key was absent.
	Previous string `json:"was"`
	Current  string `json:"now"`
}

// requireValue sets k to value, which is JSON. If the current value differs, it records a problem and the undo data.
func (f *configDocument) requireValue(k keyPath, value string) {
	previous := f.getJSON(k)
	if previous == value || f.Err != nil {
		return
	}
	f.addProblem("%s is %s, not %s", k, cmp.Or(previous, "unset"), value)
	f.Overwritten = append(f.Overwritten, fmt.Sprintf("%s = %s (was %s)", k, value, cmp.Or(previous, "unset")))
	f.overwrittenValues = append(f.overwrittenValues, overwrittenValue{f.Path, k, previous, value})
	f.setValue(k, value)
}

// requireValueIfPresent is requireValue for a key whose absence is acceptable.
func (f *configDocument) requireValueIfPresent(k keyPath, value string) {
	if f.findValue(k) != nil {
		f.requireValue(k, value)
	}
}

// setValue sets k to value, which is JSON. For a TOML document, value must be a string or a boolean.
func (f *configDocument) setValue(k keyPath, value string) {
	if f.isTOML() {
		setting := configfile.Setting{Key: configfile.Key(k), Value: configfile.Value{Text: value, Literal: true}}
		if text := ""; json.Unmarshal([]byte(value), &text) == nil {
			setting.Value = configfile.NewString(text)
		}
		f.editTOML(k, func(d *configfile.Document) error { return d.ApplySetting(setting) })
	} else if v := f.findValue(k); v != nil {
		f.replaceRange(v.StartOffset, v.EndOffset, value)
	} else {
		f.insertEntry(k.getParent(), "{}", configfile.QuoteString(k.getLastSegment())+": ", value)
	}
}

// appendElement appends value to the array at list. The document must be JSON.
func (f *configDocument) appendElement(list keyPath, value string) {
	f.insertEntry(list, "[]", "", value)
}

// insertEntry appends label and value to the container at k, with the indentation of its other entries. empty is "{}"
// or "[]": the required container type, and the initial value of a missing container.
func (f *configDocument) insertEntry(k keyPath, empty, label, value string) {
	if slices.Contains([]string{"", "null", "{}", "[]"}, f.getJSON(k)) && len(k) > 0 && f.Err == nil {
		f.setValue(k, empty)
	}
	container := f.findValue(k)
	if container == nil {
		return
	}
	if byte(container.Value.Kind()) != empty[0] {
		f.Err = fmt.Errorf("%s must have the form %s", k, empty)
		return
	}
	unit, oneLine := "  ", false
	if top := listEntries(&f.root); len(top) > 0 {
		var startsLine bool
		unit, startsLine = getIndentation(top[0].firstToken)
		oneLine = !startsLine
	}
	line := f.text[bytes.LastIndexByte(f.text[:container.StartOffset], '\n')+1:]
	outer := string(line[:len(line)-len(bytes.TrimLeft(line, " \t"))])
	start, end, indent := container.StartOffset+1, container.EndOffset-1, outer+unit
	opening, closing := "\n"+indent, "\n"+outer
	if all := listEntries(container); len(all) > 0 {
		last := all[len(all)-1]
		var startsLine bool
		indent, startsLine = getIndentation(last.firstToken)
		start, end, oneLine = last.value.EndOffset, last.value.EndOffset, !startsLine
		opening, closing = ",\n"+indent, ""
	}
	text := jsontext.Value(value)
	if oneLine {
		opening, closing = strings.TrimSpace(opening), ""
	} else if f.Err = text.Indent(jsontext.WithIndentPrefix(indent), jsontext.WithIndent(unit)); f.Err != nil {
		return
	}
	f.replaceRange(start, end, strings.ReplaceAll(opening+label+string(text)+closing, "\n", f.getLineEnding()))
}

// getIndentation returns the whitespace before v on its line, and whether v starts that line.
func getIndentation(v *hujson.Value) (string, bool) {
	i := bytes.LastIndexAny(v.BeforeExtra, "\r\n")
	return string(v.BeforeExtra[i+1:]), i >= 0
}

func (f *configDocument) removeKey(k keyPath) {
	if f.findValue(k) == nil {
		return
	}
	if f.isTOML() {
		f.editTOML(k, func(d *configfile.Document) error { return d.DeleteKey(configfile.Key(k)) })
		return
	}
	container := f.findValue(k.getParent())
	all := listEntries(container)
	switch i := findLastEntry(all, k.getLastSegment()); {
	case len(all) == 1:
		f.replaceRange(container.StartOffset+1, container.EndOffset-1, "")
	case i == 0:
		f.replaceRange(all[0].firstToken.StartOffset, all[1].firstToken.StartOffset, "")
	default:
		f.replaceRange(all[i-1].value.EndOffset, all[i].value.EndOffset, "")
	}
}

// pruneEmptyContainers removes the container at k if it is empty, and then each ancestor that becomes empty.
func (f *configDocument) pruneEmptyContainers(k keyPath) {
	for ; len(k) > 0 && !f.isTOML() && (f.getJSON(k) == "{}" || f.getJSON(k) == "[]"); k = k.getParent() {
		f.removeKey(k)
	}
}

func (f *configDocument) replaceRange(start, end int, text string) {
	f.loadText(slices.Concat(f.text[:start], []byte(text), f.text[end:]))
}

func (f *configDocument) editTOML(k keyPath, edit func(*configfile.Document) error) {
	if f.Err != nil {
		return
	}
	document, err := configfile.ParseDocument(configfile.TOML, f.text)
	if err == nil {
		err = edit(document)
	}
	if err != nil {
		f.Err = fmt.Errorf("edit %s: %w", k, err)
		return
	}
	f.loadText(document.Bytes())
}
