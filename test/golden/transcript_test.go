package golden

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/aymanbagabas/go-udiff"
)

var updateGolden = flag.Bool("update", false, "rewrite testdata/*.golden from the binary's output")

// transcript collects the normalized output of one test.
type transcript struct {
	t                *testing.T
	startTime        time.Time
	literals         []string // pairs of a value that varies between runs and its placeholder
	maskedNumberKeys map[string]bool
	content          strings.Builder
}

// newTranscript returns a transcript that is compared with the test's golden file when the test ends.
func newTranscript(t *testing.T) *transcript {
	tr := &transcript{t: t, startTime: time.Now().UTC().Truncate(time.Second)}
	// These depend on compression, on the length of messages, or on the number of writes.
	tr.maskedNumberKeys = newSet("size raw bytes size_bytes record_bytes freed_bytes serial sequence")
	host, _ := os.Hostname()
	tr.addPlaceholder(strconv.Quote(host), `"<host>"`)
	t.Cleanup(tr.assertMatchesGolden)
	return tr
}

func (tr *transcript) assertMatchesGolden() {
	if tr.t.Failed() || tr.t.Skipped() {
		return
	}
	path := filepath.Join("testdata", strings.TrimPrefix(tr.t.Name(), "Test")+".golden")
	actual := strings.TrimPrefix(tr.content.String(), "\n")
	if *updateGolden {
		assertNoError(tr.t, os.WriteFile(path, []byte(actual), 0o644))
		return
	}
	expected, err := os.ReadFile(path)
	assertNoError(tr.t, err)
	if diff := udiff.Unified(path, "actual", string(expected), actual); diff != "" {
		tr.t.Errorf("the transcript differs from the golden file:\n%s", diff)
	}
}

// addPlaceholder replaces value by placeholder in everything recorded later.
func (tr *transcript) addPlaceholder(value, placeholder string) {
	if value != "" {
		tr.literals = append(tr.literals, value, placeholder)
	}
}

// maskNumbers records only the type of numeric members with these space-separated names.
func (tr *transcript) maskNumbers(keys string) { maps.Copy(tr.maskedNumberKeys, newSet(keys)) }

func (tr *transcript) writeHeading(format string, args ...any) {
	fmt.Fprintf(&tr.content, "\n## %s\n", tr.normalizeTokens(fmt.Sprintf(format, args...)))
}

func (tr *transcript) writeLine(format string, args ...any) {
	fmt.Fprintln(&tr.content, strings.TrimRight(tr.normalizeTokens(fmt.Sprintf(format, args...)), " "))
}

// writeSet writes lines in sorted order without duplicates.
func (tr *transcript) writeSet(lines []string) {
	for i, line := range lines {
		lines[i] = tr.normalizeTokens(line)
	}
	slices.Sort(lines)
	for _, line := range slices.Compact(lines) {
		fmt.Fprintln(&tr.content, line)
	}
}

// writeJSON writes each JSON value in data, normalized and with sorted keys.
func (tr *transcript) writeJSON(data []byte) {
	tr.t.Helper()
	for _, value := range decodeJSONStream(tr.t, data) {
		fmt.Fprintln(&tr.content, tr.formatValue("", value, ""))
	}
}

// maxInlineLength is the longest object or array that is written on one line.
const maxInlineLength = 120

// formatValue formats a decoded JSON value. key is the name of the nearest enclosing member.
func (tr *transcript) formatValue(key string, value any, indent string) string {
	var items []string
	var brackets string
	switch value := value.(type) {
	case map[string]any:
		if key == "next" && len(value) == 1 {
			return "{<writer>: <number>}" // an audit log cursor
		}
		brackets = "{}"
		for _, name := range slices.Sorted(maps.Keys(value)) {
			items = append(items, tr.normalizeTokens(name)+": "+tr.formatValue(name, value[name], indent+"  "))
		}
	case []any:
		brackets = "[]"
		for _, item := range value {
			items = append(items, tr.formatValue(key, item, indent+"  "))
		}
		if unorderedArrayKeys[key] {
			slices.Sort(items)
		}
	default:
		return tr.formatScalar(key, value)
	}
	if inline := strings.Join(items, ", "); len(inline) <= maxInlineLength && !strings.Contains(inline, "\n") {
		return brackets[:1] + inline + brackets[1:]
	}
	separator := "\n" + indent + "  "
	return brackets[:1] + separator + strings.Join(items, separator) + "\n" + indent + brackets[1:]
}

// flattenValue returns one "path = value" line for each leaf of a decoded JSON value, without array indexes.
func (tr *transcript) flattenValue(path, key string, value any) (lines []string) {
	switch value := value.(type) {
	case map[string]any:
		for name, member := range value {
			lines = append(lines, tr.flattenValue(path+"."+name, name, member)...)
		}
	case []any:
		for _, item := range value {
			lines = append(lines, tr.flattenValue(path+"[]", key, item)...)
		}
	}
	if lines == nil {
		return []string{path + " = " + tr.formatValue(key, value, "")}
	}
	return lines
}

var (
	// proseKeys hold messages for people, which may be reworded even to a single word.
	proseKeys = newSet("reason error detail details text problem fix next notes note why warnings description title message failure")
	// unorderedArrayKeys hold arrays whose order depends on scheduling or on random identifiers.
	unorderedArrayKeys = newSet("dropped damage required tools")
)

func newSet(words string) map[string]bool {
	set := map[string]bool{}
	for word := range strings.FieldsSeq(words) {
		set[word] = true
	}
	return set
}

func (tr *transcript) formatScalar(key string, value any) string {
	switch value := value.(type) {
	case nil:
		return "null"
	case json.Number:
		if tr.maskedNumberKeys[key] {
			return "<number>"
		}
		return tr.normalizeTokens(value.String())
	case string:
		if instant, err := time.Parse(time.RFC3339Nano, value); err == nil && tr.maskedNumberKeys[key] {
			return "<time>"
		} else if err == nil {
			return tr.formatTime(instant)
		}
		if key == "etag" || key == "filter" {
			return "<" + key + ">"
		}
		if value != "" && proseKeys[key] || strings.ContainsAny(value, " \n") {
			return "<text>"
		}
		return tr.normalizeTokens(`"` + value + `"`)
	}
	return fmt.Sprint(value)
}

// formatTime formats an instant as whole hours from the start of the test.
func (tr *transcript) formatTime(instant time.Time) string {
	if instant.IsZero() {
		return "<zero time>"
	}
	hours := int(instant.Sub(tr.startTime).Round(time.Hour).Hours())
	if hours == 0 {
		return "<now>"
	}
	return fmt.Sprintf("<now%+dh>", hours)
}

// tokenPatterns match values that vary between runs. They apply in order.
var tokenPatterns = []struct {
	pattern     *regexp.Regexp
	placeholder string
}{
	{regexp.MustCompile(`"[A-Za-z0-9+/]{43}="`), `"<base64 of 32 bytes>"`}, // This is first, because other patterns can match within it.
	{regexp.MustCompile(`127\.0\.0\.1:\d+`), "127.0.0.1:<port>"},
	{regexp.MustCompile(`offing_[a-z2-7]{26}\b`), "offing_<secret>"},
	{regexp.MustCompile(`\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z`), "<time>"},
	{regexp.MustCompile(`\b\d{4}-\d\d-\d\d\b`), "<date>"},
	{regexp.MustCompile(`\b[a-z2-7]{12}-\d{12}-\d{12}\b`), "<writer>-<digits12>-<digits12>"},
	{regexp.MustCompile(`\b\d{8}t\d{6}-[0-9a-f]{24}\b`), "<YYYYMMDDtHHMMSS>-<hex24>"},
	{regexp.MustCompile(`/[0-9a-f]{2}/[0-9a-f]{2}/[0-9a-f]{60}/`), "/<pypi path>/"},
	{regexp.MustCompile(`/[0-9a-f]{2}/`), "/<hex2>/"},
	{regexp.MustCompile(`\b[0-9a-f]{128}\b`), "<hex128>"},
	{regexp.MustCompile(`\b[0-9a-f]{64}\b`), "<hex64>"},
	{regexp.MustCompile(`\b[0-9a-f]{40}\b`), "<hex40>"},
	{regexp.MustCompile(`\b[0-9a-f]{32}\b`), "<hex32>"},
	{regexp.MustCompile(`\b[0-9a-f]{24}\b`), "<hex24>"},
	{regexp.MustCompile(`\b\d{8}T\d{6}\.\d{6}_`), "<YYYYMMDDTHHMMSS.micros>_"},
	{regexp.MustCompile(`\b[A-Z2-7]{26}\b`), "<BASE32>"},
	{regexp.MustCompile(`\b[a-z2-7]{26}\b`), "<base32>"},
	{regexp.MustCompile(`\b\d{20}\b`), "<digits20>"},
	{regexp.MustCompile(`\b\d{19}\b`), "<digits19>"},
	{regexp.MustCompile(`\b[0-9a-f]{16}\b`), "<hex16>"},
	{regexp.MustCompile(`\b[12]\d{9}\b`), "<unix seconds>"},
}

// normalizeTokens replaces the registered literals and all matches of tokenPatterns in text.
func (tr *transcript) normalizeTokens(text string) string {
	for pair := range slices.Chunk(tr.literals, 2) {
		text = strings.ReplaceAll(text, pair[0], pair[1])
	}
	for _, token := range tokenPatterns {
		text = token.pattern.ReplaceAllLiteralString(text, token.placeholder)
	}
	return text
}

// decodeJSONStream decodes zero or more concatenated JSON values.
func decodeJSONStream(t *testing.T, data []byte) (values []any) {
	t.Helper()
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	for {
		var value any
		if err := decoder.Decode(&value); errors.Is(err, io.EOF) {
			return values
		} else if err != nil {
			t.Fatalf("invalid JSON: %v\n%s", err, data)
		}
		values = append(values, value)
	}
}

// getString returns the string at path in a JSON document. A path element is a member name or an array index.
func getString(t *testing.T, data []byte, path ...any) string {
	t.Helper()
	var value any
	assertNoError(t, json.Unmarshal(data, &value))
	for _, element := range path {
		switch container := value.(type) {
		case map[string]any:
			value = container[fmt.Sprint(element)]
		case []any:
			if index, ok := element.(int); ok && index < len(container) {
				value = container[index]
			}
		}
	}
	text, ok := value.(string)
	if !ok {
		t.Fatalf("no string at %v in %s", path, data)
	}
	return text
}

func assertNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
