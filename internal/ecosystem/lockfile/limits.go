package lockfile

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/pelletier/go-toml/v2/unstable"
)

// The size limit also bounds the elements of a file, each of which takes hundreds of bytes of memory however short its
// text is. A file may have one element for this many bytes of the limit.
const (
	bytesPerEntry         = 128
	bytesPerYAMLIndicator = 128
	bytesPerSeparator     = 32
)

func (r *Reader) getElementLimit(bytesPerElement int64) int {
	return int(max(r.maxSize, DefaultMaxSize) / bytesPerElement)
}

func (r *Reader) checkElementCount(count int, bytesPerElement int64, noun string) error {
	if limit := r.getElementLimit(bytesPerElement); count > limit {
		return fmt.Errorf("%w: it has over %d %s; raise the limit with --max-size or OFFING_MAX_LOCKFILE", ErrTooLarge, limit, noun)
	}
	return nil
}

// CheckEntryCount returns an ErrTooLarge if count exceeds the number of entries that the size limit permits.
func (r *Reader) CheckEntryCount(count int) error {
	return r.checkElementCount(count, bytesPerEntry, "entries")
}

// checkSeparatorCount returns an ErrTooLarge if r.Text has more lines and list elements than the size limit permits.
func (r *Reader) checkSeparatorCount() error {
	count := max(bytes.Count(r.Text, []byte("\n")), bytes.Count(r.Text, []byte(",")), bytes.Count(r.Text, []byte("[")))
	return r.checkElementCount(count, bytesPerSeparator, "lines or list elements")
}

// CheckYAMLNodeCount returns an ErrTooLarge if r.Text has more YAML indicators, each of which starts at most three
// nodes, than the size limit permits.
func (r *Reader) CheckYAMLNodeCount() error {
	count := 0
	for i, c := range r.Text {
		switch c {
		case ':', ',', '?', '[', '#':
			count++
		case '-':
			if i+1 < len(r.Text) && r.Text[i+1] <= ' ' {
				count++
			}
		}
	}
	return r.checkElementCount(count, bytesPerYAMLIndicator, "YAML elements")
}

// checkTOMLKeyCount rejects text if the TOML decoder's search for duplicate keys would not take linear time. For each
// key, the decoder scans all earlier keys, except those in previous elements of the array of tables called tableName.
func checkTOMLKeyCount(text []byte, tableName string) error {
	const baseComparisons, comparisonsPerByte = 200_000_000, 32
	var comparisons, outerKeys, elementKeys int64
	currentKeys := &outerKeys
	var parser unstable.Parser
	for parser.Reset(text); parser.NextExpression(); { // The decoder reports a syntax error.
		node := parser.Expression()
		keyCount := countKeyParts(node)
		if node.Kind != unstable.KeyValue {
			currentKeys = &outerKeys
			if key := node.Key(); key.Next() && string(key.Node().Data) == tableName {
				currentKeys = &elementKeys
			}
		}
		*currentKeys += keyCount
		comparisons += keyCount * (outerKeys + elementKeys)
		if node.Kind == unstable.KeyValue {
			*currentKeys += countNestedKeys(node.Value(), &comparisons)
		} else if node.Kind == unstable.ArrayTable && keyCount == 1 && currentKeys == &elementKeys {
			elementKeys = 0
		}
		if comparisons > baseComparisons+comparisonsPerByte*int64(len(text)) {
			return errors.New("the file has more TOML keys than any package manager writes")
		}
	}
	return nil
}

func countKeyParts(node *unstable.Node) (count int64) {
	for parts := node.Key(); parts.Next(); {
		count++
	}
	return count
}

// countNestedKeys returns the number of keys and inline tables in value, and adds the cost of checking them to comparisons.
func countNestedKeys(value *unstable.Node, comparisons *int64) (count int64) {
	for children := value.Children(); children.Next(); {
		child := children.Node()
		if child.Kind != unstable.KeyValue {
			count += countNestedKeys(child, comparisons)
			continue
		}
		keyCount := countKeyParts(child)
		count += keyCount
		*comparisons += keyCount * count
		count += countNestedKeys(child.Value(), comparisons)
	}
	if value.Kind == unstable.InlineTable {
		count++
	}
	return count
}
