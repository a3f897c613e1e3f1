package config

import (
	"bytes"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"offing/internal/lib/textfile"
)

// decodeFile assigns the keys of a TOML file and records their lines. Relative paths in the file are resolved against
// its directory.
func (d decoder) decodeFile(name string) error {
	path, err := expandPath("", name)
	if err != nil {
		return fmt.Errorf("resolve the configuration file path: %w", err)
	}
	text, err := textfile.ReadText(path)
	if err != nil {
		return fmt.Errorf("read the configuration file: %w; check --config or OFFING_CONFIG", err)
	}
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")) // The parser preserves CRLF in multi-line strings.
	var document map[string]any
	if err := toml.Unmarshal(text, &document); err != nil {
		return newSyntaxError(name, err)
	}
	d.positions.recordKeys(name, text)
	d.baseDirectory = filepath.Dir(path)
	return d.assignTable(d.root, "", document)
}

// newSyntaxError adds the file position to a parser error. It omits the text of the line, which may contain a secret.
func newSyntaxError(name string, err error) error {
	if decodeErr, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, column := decodeErr.Position()
		name = fmt.Sprintf("%s:%d:%d", name, line, column)
	}
	return fmt.Errorf(`%s: %w; set each key once, with its value in quotes, as in min_age = "7d" or storage = 'C:\offing'`, name, err)
}

// recordKeys records the line on which each key first appears. text must be valid TOML.
func (p sourcePositions) recordKeys(fileName string, text []byte) {
	var parser unstable.Parser
	var visitNode func(node *unstable.Node, key string) string
	visitNode = func(node *unstable.Node, key string) string {
		for parts := node.Key(); parts.Next(); {
			key = joinKey(key, string(parts.Node().Data))
			if p[key] == "" {
				p[key] = fmt.Sprintf("%s:%d", fileName, parser.Shape(parts.Node().Raw).Start.Line)
			}
		}
		if node.Kind == unstable.KeyValue && node.Value().Kind == unstable.InlineTable {
			for pairs := node.Value().Children(); pairs.Next(); {
				visitNode(pairs.Node(), key)
			}
		}
		return key
	}
	tableKey := ""
	for parser.Reset(text); parser.NextExpression(); {
		if node := parser.Expression(); node.Kind == unstable.KeyValue {
			visitNode(node, tableKey)
		} else {
			tableKey = visitNode(node, "")
		}
	}
}
