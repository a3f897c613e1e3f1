package configfile

import (
	"errors"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
)

// yamlEditor edits a YAML mapping. It edits block collections by whole lines, and reformats a flow-style value entirely.
type yamlEditor struct {
	sourceText
	root *yaml.Node
}

func parseYAML(text sourceText) (*yamlEditor, error) {
	var document yaml.Node
	if err := yaml.Unmarshal([]byte(text), &document); err != nil {
		return nil, err
	}
	y := &yamlEditor{sourceText: text, root: &yaml.Node{Kind: yaml.MappingNode}}
	if len(document.Content) > 0 && document.Content[0].Tag != "!!null" {
		y.root = document.Content[0]
	}
	if y.root.Kind != yaml.MappingNode {
		return nil, errors.New("the top-level YAML node is not a mapping")
	}
	return y, nil
}

// findChildIndex returns the index in parent.Content of the value that step selects, or -1.
func findChildIndex(parent *yaml.Node, step string) int {
	name, isItem := parseItemSelector(step)
	for i, node := range slices.Backward(parent.Content) {
		switch {
		case isItem && parent.Kind == yaml.SequenceNode && node.Value == name:
			return i
		case !isItem && parent.Kind == yaml.MappingNode && i%2 == 0 && node.Value == step:
			return i + 1
		}
	}
	return -1
}

// yamlStep is an entry of a collection. head is its key in a mapping, and its value in a sequence.
type yamlStep struct{ parent, head, value *yaml.Node }

// walkKey returns the steps of the longest prefix of key that exists.
func (y *yamlEditor) walkKey(key Key) (steps []yamlStep) {
	parent := y.root
	for _, step := range key {
		i := findChildIndex(parent, step)
		if i < 0 {
			break
		}
		found := yamlStep{parent, parent.Content[i], parent.Content[i]}
		if parent.Kind == yaml.MappingNode {
			found.head = parent.Content[i-1]
		}
		steps, parent = append(steps, found), found.value
	}
	return steps
}

func (y *yamlEditor) getValue(key Key) (Value, bool) {
	steps := y.walkKey(key)
	if len(steps) < len(key) {
		return Value{}, false
	}
	node := steps[len(key)-1].value
	if node.Tag == "!!str" {
		return NewString(node.Value), true
	}
	return Value{Text: formatFlow(node), Literal: true}, true
}

// formatFlow returns node in flow style, without comments.
func formatFlow(node *yaml.Node) string {
	var parts []string
	for i, inner := range node.Content {
		if node.Kind == yaml.MappingNode && i%2 == 1 {
			parts[i/2] += ": " + formatFlow(inner)
		} else {
			parts = append(parts, formatFlow(inner))
		}
	}
	switch {
	case node.Kind == yaml.MappingNode:
		return "{" + strings.Join(parts, ", ") + "}"
	case node.Kind == yaml.SequenceNode:
		return "[" + strings.Join(parts, ", ") + "]"
	case node.Kind == yaml.AliasNode:
		return "*" + node.Value
	case node.Style != 0 || strings.ContainsAny(node.Value, ",[]{}"):
		return QuoteString(node.Value)
	}
	return node.Value
}

// buildNestedNode returns a node tree that has value at key.
func buildNestedNode(key Key, value Value) *yaml.Node {
	if len(key) == 0 {
		node := &yaml.Node{Kind: yaml.ScalarNode, Value: value.Text, Style: yaml.DoubleQuotedStyle}
		var literal yaml.Node
		if value.Literal && yaml.Unmarshal([]byte("- "+value.Text), &literal) == nil {
			node = literal.Content[0].Content[0]
		}
		return node
	}
	if _, ok := parseItemSelector(key[0]); ok {
		return &yaml.Node{Kind: yaml.SequenceNode, Content: []*yaml.Node{buildNestedNode(nil, value)}}
	}
	return &yaml.Node{Kind: yaml.MappingNode, Content: []*yaml.Node{{Kind: yaml.ScalarNode, Value: formatYAMLKey(key[0])}, buildNestedNode(key[1:], value)}}
}

func formatYAMLKey(name string) string {
	if strings.ContainsAny(name, ":/@") {
		return QuoteString(name)
	}
	return name
}

// formatBlock returns block-style lines that have value at key.
func formatBlock(indent string, key Key, value Value) string {
	if _, ok := parseItemSelector(key[0]); ok {
		return indent + "- " + value.formatSource() + "\n"
	}
	if len(key) == 1 {
		return indent + formatYAMLKey(key[0]) + ": " + value.formatSource() + "\n"
	}
	return indent + formatYAMLKey(key[0]) + ":\n" + formatBlock(indent+"  ", key[1:], value)
}

func isBlock(node *yaml.Node) bool {
	return (node.Kind == yaml.MappingNode || node.Kind == yaml.SequenceNode) && node.Style&yaml.FlowStyle == 0
}

func (y *yamlEditor) getOffset(node *yaml.Node) (offset int) {
	for range node.Line - 1 {
		offset = y.findNextLine(offset)
	}
	line := []rune(string(y.sourceText[offset:y.findNextLine(offset)]))
	return offset + len(string(line[:min(node.Column-1, len(line))]))
}

// findEntryEnd returns the end offset of the last line of a block entry, excluding the comments below it.
func (y *yamlEditor) findEntryEnd(step yamlStep) int {
	start := y.getOffset(step.head)
	depth, end := len(y.getIndent(start)), y.findNextLine(start)
	for offset := end; offset < len(y.sourceText); offset = y.findNextLine(offset) {
		line, indent := y.getLine(offset), len(y.getIndent(offset))
		if line == "" || line[0] == '#' {
			continue
		}
		// A sequence or a closing bracket may have the same indentation as its key.
		isUnindentedPart := step.value.Kind == yaml.SequenceNode && strings.HasPrefix(line, "- ") || line[0] == ']' || line[0] == '}'
		if indent < depth || indent == depth && !isUnindentedPart {
			break
		}
		end = y.findNextLine(offset)
	}
	return y.trimEnd(start, end)
}

// rewriteAsFlow applies change to a copy of the tree, and reformats the subtree below the last block
// entry on key's path in flow style.
func (y *yamlEditor) rewriteAsFlow(key Key, change func(steps []yamlStep, root *yaml.Node)) string {
	reparsed, _ := parseYAML(y.sourceText) // The text has parsed before. The copy keeps y.root unchanged.
	steps := reparsed.walkKey(key)
	if !isBlock(reparsed.root) {
		change(steps, reparsed.root)
		return y.replaceRange(y.getOffset(y.root), y.trimEnd(0, len(y.sourceText)), formatFlow(reparsed.root))
	}
	outer := steps[len(steps)-1]
	if i := slices.IndexFunc(steps, func(s yamlStep) bool { return !isBlock(s.value) }); i >= 0 {
		outer = steps[i]
	}
	start, end, gap := y.getOffset(outer.value), y.findEntryEnd(outer), ""
	for _, comment := range []string{outer.value.LineComment, outer.head.LineComment} {
		if comment != "" && strings.HasSuffix(string(y.sourceText[:end]), comment) {
			end = y.trimEnd(0, end-len(comment))
		}
	}
	switch {
	case isBlock(outer.value):
		start, gap = y.trimEnd(0, start), " "
	case start >= end: // The key has no value yet.
		start, gap = end, " "
	}
	change(steps, reparsed.root)
	return y.replaceRange(start, end, gap+formatFlow(outer.value))
}

func (y *yamlEditor) setValue(s Setting) string {
	steps, parent := y.walkKey(s.Key), y.root
	if len(steps) > 0 {
		parent = steps[len(steps)-1].value
	}
	remainingKey := s.Key[len(steps):]
	added := buildNestedNode(remainingKey, s.Value)
	switch {
	case len(y.root.Content) == 0 && isBlock(y.root):
		return y.insertLines(len(y.sourceText), formatBlock("", remainingKey, s.Value))
	case len(remainingKey) > 0 && isBlock(parent):
		n := len(parent.Content)
		last := yamlStep{head: parent.Content[n-1], value: parent.Content[n-1]}
		if parent.Kind == yaml.MappingNode {
			last.head = parent.Content[n-2]
		}
		return y.insertLines(y.findNextLine(y.findEntryEnd(last)), formatBlock(y.getIndent(y.getOffset(last.head)), remainingKey, s.Value))
	}
	return y.rewriteAsFlow(s.Key, func(steps []yamlStep, node *yaml.Node) {
		if len(steps) > 0 {
			node = steps[len(steps)-1].value
		}
		switch {
		case len(remainingKey) == 0 || node.Tag == "!!null":
			*node = *added
		case node.Kind == added.Kind:
			node.Content = append(node.Content, added.Content...)
		case node.Kind == yaml.ScalarNode && added.Kind == yaml.SequenceNode: // A scalar is equivalent to a list with one element.
			scalar := *node
			*node = yaml.Node{Kind: yaml.SequenceNode, Content: []*yaml.Node{&scalar, added.Content[0]}}
		}
	})
}

func (y *yamlEditor) removeKey(key Key) string {
	steps := y.walkKey(key)
	isOnlyEntry := func(s yamlStep) bool {
		return s.parent.Content[0] == s.head && s.parent.Content[len(s.parent.Content)-1] == s.value
	}
	for len(steps) > 1 && isOnlyEntry(steps[len(steps)-1]) {
		steps = steps[:len(steps)-1]
	}
	if step := steps[len(steps)-1]; isBlock(step.parent) {
		return y.removeLines(y.getOffset(step.head), y.findEntryEnd(step))
	}
	return y.rewriteAsFlow(key[:len(steps)], func(steps []yamlStep, _ *yaml.Node) {
		step := steps[len(steps)-1]
		step.parent.Content = slices.DeleteFunc(step.parent.Content, func(n *yaml.Node) bool { return n == step.head || n == step.value })
	})
}
