package configfile

import (
	"slices"
	"strconv"
	"strings"
)

// lineEditor edits the formats that have one setting per line. If a key is repeated, the last one applies.
type lineEditor struct {
	sourceText
	format   Format
	entries  []lineEntry
	sections []lineSection
}

type lineEntry struct {
	key                    Key
	start, valueStart, end int
	hasNoValue             bool // the line has a name and no separator
}

type lineSection struct {
	name       string
	start, end int // end is the end of the section's last entry
}

func parseLines(format Format, text sourceText) *lineEditor {
	l := &lineEditor{sourceText: text, format: format}
	continuable := false
	for offset := 0; offset < len(text); offset = text.findNextLine(offset) {
		line := text.getLine(offset)
		start, end := text.skipCharacters(offset, " \t"), text.trimEnd(offset, text.findNextLine(offset))
		switch {
		case line == "" || line[0] == '#' || line[0] == ';':
			continue
		case continuable && start-offset > len(text.getIndent(l.entries[len(l.entries)-1].start)):
			l.entries[len(l.entries)-1].end = end
		case line[0] == '[' && strings.Contains(line, "]"):
			l.sections = append(l.sections, lineSection{name: line[1:strings.LastIndexByte(line, ']')], start: start})
			continuable = false
		case format == Yarnrc && start > offset: // The line belongs to a nested value.
		default:
			l.entries = append(l.entries, l.readEntry(start, end))
			continuable = format == INI
		}
		if n := len(l.sections); n > 0 {
			l.sections[n-1].end = end
		}
	}
	return l
}

func (l *lineEditor) readEntry(start, end int) lineEntry {
	line := string(l.sourceText[start:end])
	separators := map[Format]string{INI: "=:", Npmrc: "=", Env: "=", Yarnrc: " \t", Curlrc: " \t=:"}[l.format]
	separatorIndex := strings.IndexAny(line, separators)
	if separatorIndex < 0 {
		return lineEntry{key: l.normalizeKey(line), start: start, valueStart: end, end: end, hasNoValue: true}
	}
	padding := " \t"
	if l.format == Curlrc {
		padding = separators
	}
	e := lineEntry{key: l.normalizeKey(line[:separatorIndex]), start: start, valueStart: min(l.skipCharacters(start+separatorIndex+1, padding), end), end: end}
	if l.format == Npmrc || l.format == Yarnrc { // These formats allow a comment after the value.
		value := string(l.sourceText[e.valueStart:end])
		if quoted, err := strconv.QuotedPrefix(value); err == nil {
			e.end = e.valueStart + len(quoted)
		} else if comment := strings.IndexAny(value, "#;"); comment >= 0 {
			e.end = l.trimEnd(e.valueStart, e.valueStart+comment)
		}
	}
	return e
}

// normalizeKey returns the Key for name in the current section, normalized as the program that reads the format does.
func (l *lineEditor) normalizeKey(name string) Key {
	name = strings.TrimSpace(name)
	switch l.format {
	case INI:
		name = strings.TrimPrefix(strings.ReplaceAll(strings.ToLower(name), "_", "-"), "--")
	case Curlrc:
		name = strings.TrimPrefix(name, "--")
	default:
		name = unquoteString(name)
	}
	if n := len(l.sections); n > 0 {
		return Key{l.sections[n-1].name, name}
	}
	return Key{name}
}

func unquoteString(text string) string {
	if len(text) > 1 && text[0] == '\'' && text[len(text)-1] == '\'' {
		return text[1 : len(text)-1]
	}
	if unquoted, err := strconv.Unquote(text); err == nil {
		return unquoted
	}
	return text
}

// findEntry returns the effective entry for key. If key ends in a SelectItem step, that step is returned as item.
func (l *lineEditor) findEntry(key Key) (e lineEntry, item string, found bool) {
	if name, ok := parseItemSelector(key[len(key)-1]); ok {
		key, item = key[:len(key)-1], name
	}
	for _, e := range slices.Backward(l.entries) {
		if slices.Equal(e.key, key) {
			return e, item, true
		}
	}
	return lineEntry{key: key}, item, false
}

func (l *lineEditor) getRawValue(e lineEntry) string { return string(l.sourceText[e.valueStart:e.end]) }

func (l *lineEditor) getValue(key Key) (Value, bool) {
	e, item, found := l.findEntry(key)
	switch {
	case item != "":
		return NewString(item), slices.Contains(strings.Fields(l.getRawValue(e)), item)
	case l.format == INI || l.format == Env:
		return NewString(strings.TrimSpace(strings.ReplaceAll(l.getRawValue(e), "\r", ""))), found
	case l.getRawValue(e) == "true":
		return Value{Text: "true", Literal: true}, found
	}
	return NewString(unquoteString(l.getRawValue(e))), found
}

func (l *lineEditor) setValue(s Setting) string {
	e, item, found := l.findEntry(s.Key)
	name, separator, value := e.key[len(e.key)-1], "=", s.Value.Text
	switch l.format {
	case INI:
		separator, value = " = ", strings.ReplaceAll(value, "\n", "\n ")
	case Curlrc:
		separator, value = " = ", s.Value.formatSource()
	case Yarnrc:
		separator, value = " ", s.Value.formatSource()
		if strings.ContainsAny(name, ":/") {
			name = QuoteString(name)
		}
	case Npmrc:
		if strings.ContainsAny(value, `#;"'`) {
			value = QuoteString(value)
		}
	}
	switch {
	case found && e.hasNoValue:
		return l.replaceRange(e.end, e.end, separator+value)
	case found && item != "":
		return l.replaceRange(e.end, e.end, " "+value)
	case found:
		return l.replaceRange(e.valueStart, e.end, value)
	}

	line := name + separator + value + "\n"
	if len(e.key) == 1 {
		if len(l.sections) > 0 {
			return l.insertLines(l.findLineStart(l.sections[0].start), line)
		}
		return l.insertLines(len(l.sourceText), line)
	}
	for _, section := range l.sections {
		if section.name == e.key[0] {
			// In INI, a more indented next line would become a continuation, so the new line copies the section's indentation.
			indent := l.getIndent(section.start)
			for _, other := range l.entries {
				if other.key[0] == section.name {
					indent = l.getIndent(other.start)
				}
			}
			return l.insertLines(l.findNextLine(section.end), indent+line)
		}
	}
	return l.insertBlock(len(l.sourceText), "["+e.key[0]+"]\n"+line)
}

func (l *lineEditor) removeKey(key Key) string {
	e, item, _ := l.findEntry(key)
	if words := strings.Fields(l.getRawValue(e)); item != "" && len(words) > 1 {
		return l.replaceRange(e.valueStart, e.end, strings.Join(slices.DeleteFunc(words, func(w string) bool { return w == item }), " "))
	}
	for _, section := range l.sections {
		if l.findNextLine(section.start) == l.findLineStart(e.start) && l.findNextLine(section.end) == l.findNextLine(e.end) {
			return l.removeBlock(section.start, e.end)
		}
	}
	return l.removeLines(e.start, e.end)
}
