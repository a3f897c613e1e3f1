package configfile

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"
)

// tomlEditor has the position of each table and value in a TOML text.
type tomlEditor struct {
	sourceText
	tables []*tomlTable // starts with the root table
}

// tomlTable is a table, an inline table or an array.
type tomlTable struct {
	key Key
	// kind is Table, which includes the root, ArrayTable, InlineTable or Array.
	kind unstable.Kind
	// start is the offset of the header or opening bracket, and end the offset after the last entry.
	start, end int
	entries    []tomlEntry
}

type tomlEntry struct {
	name                   Key // relative to its table
	value                  Value
	start, valueStart, end int
}

func parseTOML(text sourceText) (*tomlEditor, error) {
	var decoded any
	if err := toml.Unmarshal([]byte(text), &decoded); err != nil {
		if decodeErr, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, _ := decodeErr.Position()
			return nil, fmt.Errorf("line %d: %w", line, err)
		}
		return nil, err
	}
	table := &tomlTable{kind: unstable.Table}
	t := &tomlEditor{sourceText: text, tables: []*tomlTable{table}}
	var parser unstable.Parser
	for parser.Reset([]byte(text)); parser.NextExpression(); {
		node := parser.Expression()
		if node.Kind == unstable.KeyValue {
			t.readEntry(table, node)
			continue
		}
		key, end := readTOMLKey(node)
		table = &tomlTable{key: key, kind: node.Kind, start: text.findLineStart(end), end: end}
		t.tables = append(t.tables, table)
	}
	for _, table := range t.tables {
		if table.kind == unstable.ArrayTable {
			table.key = table.key.appendSteps(table.getItemSelector())
		}
	}
	return t, parser.Error()
}

func readTOMLKey(node *unstable.Node) (key Key, end int) {
	for steps := node.Key(); steps.Next(); {
		step := steps.Node()
		key, end = append(key, string(step.Data)), int(step.Raw.Offset+step.Raw.Length)
	}
	return key, end
}

func (t *tomlEditor) readEntry(table *tomlTable, node *unstable.Node) {
	name, nameEnd := readTOMLKey(node)
	e := tomlEntry{name: name, start: int(node.Raw.Offset), valueStart: t.skipCharacters(nameEnd, " \t="), end: int(node.Raw.Offset + node.Raw.Length)}
	e.value = Value{Text: string(t.sourceText[e.valueStart:e.end]), Literal: true}
	key := table.key.appendSteps(name...)
	switch value := node.Value(); value.Kind {
	case unstable.String:
		e.value = NewString(string(value.Data))
	case unstable.InlineTable:
		t.readInlineTable(key, value)
	case unstable.Array:
		t.tables = append(t.tables, &tomlTable{key: key, kind: unstable.Array, start: e.valueStart, end: e.end})
		for items := value.Children(); items.Next(); {
			if items.Node().Kind == unstable.InlineTable {
				item := t.readInlineTable(key, items.Node())
				item.key = key.appendSteps(item.getItemSelector())
			}
		}
	}
	table.entries, table.end = append(table.entries, e), e.end
}

func (t *tomlEditor) readInlineTable(key Key, node *unstable.Node) *tomlTable {
	table := &tomlTable{key: key, kind: unstable.InlineTable, start: int(node.Raw.Offset), end: int(node.Raw.Offset) + 1}
	t.tables = append(t.tables, table)
	for entries := node.Children(); entries.Next(); {
		t.readEntry(table, entries.Node())
	}
	return table
}

// getItemSelector returns the Key step that selects t from its list.
func (t *tomlTable) getItemSelector() string {
	for _, e := range t.entries {
		if slices.Equal(e.name, Key{"name"}) {
			return SelectItem(e.value.Text)
		}
	}
	return SelectItem("")
}

func (t *tomlEditor) findEntry(key Key) (*tomlTable, tomlEntry) {
	for _, table := range t.tables {
		for _, e := range table.entries {
			if key.hasPrefix(table.key) && slices.Equal(key[len(table.key):], e.name) {
				return table, e
			}
		}
	}
	return nil, tomlEntry{}
}

func (t *tomlEditor) getValue(key Key) (Value, bool) {
	table, e := t.findEntry(key)
	return e.value, table != nil
}

func formatDottedKey(key Key) string {
	steps := slices.Clone(key)
	for i, step := range steps {
		if strings.Trim(strings.ToLower(step), "abcdefghijklmnopqrstuvwxyz0123456789-_") != "" {
			steps[i] = QuoteString(step)
		}
	}
	return steps.String()
}

func (t *tomlEditor) setValue(s Setting) string {
	if table, e := t.findEntry(s.Key); table != nil {
		return t.replaceRange(e.valueStart, e.end, s.Value.formatSource())
	}
	parent := t.tables[0]
	for _, table := range t.tables {
		if len(table.key) > len(parent.key) && len(table.key) < len(s.Key) && s.Key.hasPrefix(table.key) {
			parent = table
		}
	}
	last, remainingKey := len(s.Key)-1, s.Key[len(parent.key):]
	pair := func(name Key) string { return formatDottedKey(name) + " = " + s.Value.formatSource() }
	if len(remainingKey) > 1 {
		if name, ok := parseItemSelector(s.Key[last-1]); ok {
			return t.addItem(parent, s, "name = "+QuoteString(name), pair(s.Key[last:]))
		}
	}
	switch {
	case parent.kind == unstable.InlineTable && len(parent.entries) == 0:
		return t.replaceRange(parent.end, parent.end, pair(remainingKey))
	case parent.kind == unstable.InlineTable:
		return t.replaceRange(parent.end, parent.end, ", "+pair(remainingKey))
	case len(remainingKey) > 1 && !slices.ContainsFunc(parent.entries, func(e tomlEntry) bool { return e.name[0] == remainingKey[0] }):
		return t.insertBlock(len(t.sourceText), "["+formatDottedKey(s.Key[:last])+"]\n"+pair(s.Key[last:])+"\n")
	case parent.end == 0:
		return t.insertLines(0, pair(remainingKey)+"\n")
	}
	return t.insertLines(t.findNextLine(parent.end), pair(remainingKey)+"\n")
}

// addItem adds a table with the entries name and pair to a list of tables.
func (t *tomlEditor) addItem(parent *tomlTable, s Setting, name, pair string) string {
	if parent.kind == unstable.Array {
		item, closing := "{ "+name+", "+pair+" }", parent.end-1
		if s.First || t.trimEnd(parent.start, closing) == parent.start+1 {
			return t.replaceRange(parent.start+1, parent.start+1, item+", ")
		}
		if t.sourceText[t.trimEnd(parent.start, closing)-1] != ',' {
			item = ", " + item
		}
		return t.replaceRange(closing, closing, item)
	}
	list := s.Key[:len(s.Key)-2]
	block := "[[" + formatDottedKey(list) + "]]\n" + name + "\n" + pair + "\n"
	for _, table := range t.tables {
		if s.First && table.kind == unstable.ArrayTable && table.key.hasPrefix(list) {
			offset := table.start
			for offset > 0 && strings.HasPrefix(t.getLine(offset-1), "#") { // A comment belongs to the table below it.
				offset = t.findLineStart(offset - 1)
			}
			return t.insertLines(offset, block+"\n")
		}
	}
	return t.insertBlock(len(t.sourceText), block)
}

func (t *tomlEditor) removeKey(key Key) string {
	table, e := t.findEntry(key)
	becomesEmpty := len(table.key) > 0 && len(table.entries) == 1
	if len(table.key) > 0 && table.key[len(table.key)-1] == table.getItemSelector() {
		becomesEmpty = len(table.entries) == 2 && e.name[0] != "name"
	}
	inline := table.kind == unstable.InlineTable
	switch {
	case inline && becomesEmpty && len(table.entries) == 2:
		return t.removeInlineElement(table.start, t.skipCharacters(table.end, " \t\r\n,")+1)
	case inline:
		return t.removeInlineElement(e.start, e.end)
	case becomesEmpty && !strings.Contains(string(t.sourceText[table.start:t.findNextLine(table.end)]), "#"):
		return t.removeBlock(table.start, table.end)
	case becomesEmpty && table.kind == unstable.ArrayTable: // An element with only a name is invalid, so remove it and keep its comments.
		var comments strings.Builder
		for line := range strings.Lines(string(t.sourceText[table.start:t.findNextLine(table.end)])) {
			if strings.HasPrefix(strings.TrimSpace(line), "#") {
				comments.WriteString(line)
			}
		}
		return t.replaceRange(table.start, t.findNextLine(table.end), comments.String())
	}
	return t.removeLines(e.start, e.end)
}

// removeInlineElement removes the range from start to end of an inline table or array, and one adjacent comma.
func (t *tomlEditor) removeInlineElement(start, end int) string {
	if after := t.skipCharacters(end, " \t"); t.sourceText[after] == ',' {
		end = t.skipCharacters(after+1, " \t")
	} else if before := t.trimEnd(t.findLineStart(start), start); t.sourceText[before-1] == ',' {
		start = before - 1
	}
	return t.replaceRange(start, end, "")
}
