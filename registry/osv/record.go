package osv

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode"

	"offing/internal/lib/textfile"
	"offing/registry/policy"
)

// record is the part of an OSV record that Offing keeps for one ecosystem. A withdrawn record has only id and modified,
// for comparison with the change list.
type record struct {
	id              string
	modified, since int64 // Unix nanoseconds; 0 if unknown
	malware         bool
	severity        policy.Severity
	aliases         []string
	summary         string
	affected        []affected
}

type affected struct {
	name     string
	notice   string
	versions []string
	ranges   [][]event
}

type eventKind uint8

const (
	introduced eventKind = iota
	fixed
	lastAffected
	limit
)

type event struct {
	kind    eventKind
	version string
}

func newUnboundedRanges() [][]event { return [][]event{{{introduced, "0"}}} }

// The wire types are the parts of the OSV schema that Offing reads. database_specific is free-form, so its fields may
// have any type.
type (
	wireRecord struct {
		ID        string                 `json:"id"`
		Modified  string                 `json:"modified"`
		Published string                 `json:"published"`
		Withdrawn string                 `json:"withdrawn"`
		Aliases   wireList[string]       `json:"aliases"`
		Summary   string                 `json:"summary"`
		Severity  wireList[wireScore]    `json:"severity"`
		Affected  wireList[wireAffected] `json:"affected"`
		Specific  wireSpecific           `json:"database_specific"`
	}
	wireScore struct {
		Score string `json:"score"`
	}
	wireAffected struct {
		Package  wirePackage         `json:"package"`
		Severity wireList[wireScore] `json:"severity"`
		Versions wireList[string]    `json:"versions"`
		Ranges   wireList[wireRange] `json:"ranges"`
		Specific wireSpecific        `json:"database_specific"`
	}
	wirePackage struct {
		Ecosystem string `json:"ecosystem"`
		Name      string `json:"name"`
	}
	wireRange struct {
		Type   string `json:"type"`
		Events wireList[struct {
			Introduced   string `json:"introduced"`
			Fixed        string `json:"fixed"`
			LastAffected string `json:"last_affected"`
			Limit        string `json:"limit"`
		}] `json:"events"`
	}
	wireSpecific struct {
		Severity      jsontext.Value `json:"severity"`
		CWEs          jsontext.Value `json:"cwe_ids"`
		Categories    jsontext.Value `json:"categories"`
		Informational jsontext.Value `json:"informational"`
	}
)

// wireList is a JSON array whose decoded size is limited to maxListExpansion times its encoded size. An array that
// follows the schema is always within the limit, and one of empty objects is not.
type wireList[T any] []T

const maxListExpansion = 6

// UnmarshalJSONFrom implements json.UnmarshalerFrom.
func (l *wireList[T]) UnmarshalJSONFrom(decoder *jsontext.Decoder) error {
	switch token, err := decoder.ReadToken(); {
	case err != nil || token.Kind() == jsontext.KindNull:
		return err
	case token.Kind() != jsontext.KindBeginArray:
		return errors.New("expected an array")
	}
	start, elementSize := decoder.InputOffset(), int64(reflect.TypeFor[T]().Size())
	for decoder.PeekKind() != jsontext.KindEndArray {
		if int64(len(*l)-1)*elementSize > maxListExpansion*(decoder.InputOffset()-start) {
			return errors.New("the array has too many empty elements")
		}
		*l = append(*l, *new(T))
		if err := json.UnmarshalDecode(decoder, &(*l)[len(*l)-1]); err != nil {
			return err
		}
	}
	_, err := decoder.ReadToken()
	return err
}

const (
	maxIDLength      = 128
	maxSummaryLength = 160
	malformedSummary = "This advisory is malformed, so it is taken to cover every version"
)

// errUnreadable is wrapped for a completely transferred record whose affected packages cannot be determined.
var errUnreadable = errors.New("unreadable record")

// readRecord parses one record in the OSV schema, and sets since to its publication time. Errors wrap errUnreadable.
func readRecord(ecosystem Ecosystem, raw []byte) (record, error) {
	if len(raw) > maxRecordSize {
		return record{}, fmt.Errorf("%w: it exceeds %d MiB", errUnreadable, maxRecordSize>>20)
	}
	if !bytes.HasPrefix(raw, []byte("{")) {
		raw, _ = textfile.DecodeText(raw) // A decoding error surfaces as invalid JSON.
	}
	var w wireRecord
	if err := unmarshalLenient(raw, &w); err != nil {
		var ok bool
		if w, ok = parseMalformedRecord(raw); !ok {
			return record{}, fmt.Errorf("%w: %w", errUnreadable, err)
		}
	}
	if w.ID == "" || len(w.ID) > maxIDLength || strings.ContainsFunc(w.ID, unicode.IsControl) {
		return record{}, fmt.Errorf("%w: the id field is missing or invalid", errUnreadable)
	}
	r := record{id: w.ID, modified: parseTime(w.Modified)}
	if parseTime(w.Withdrawn) != 0 {
		return r, nil
	}
	r.since = cmp.Or(parseTime(w.Published), r.modified)
	r.aliases = slices.DeleteFunc(w.Aliases, func(id string) bool { return id == "" })
	r.summary = buildSummary(w.Summary, raw)
	r.malware = isMalwareID(w.ID) || w.Specific.marksMalware()
	scores := w.Severity
	for _, a := range w.Affected {
		if !a.Package.isInEcosystem(ecosystem.Name) {
			continue
		}
		if a.Package.Name == "" {
			return record{}, fmt.Errorf("%w: a package has no name", errUnreadable)
		}
		r.malware = r.malware || a.Specific.marksMalware()
		scores = append(scores, a.Severity...)
		r.affected = append(r.affected, a.toAffected(ecosystem))
	}
	r.severity = computeSeverity(decodeString(w.Specific.Severity), scores)
	for i, a := range r.affected {
		if r.malware && len(a.versions)+len(a.ranges) == 0 {
			r.affected[i].ranges = newUnboundedRanges()
		}
	}
	return r, nil
}

// parseMalformedRecord parses a record that violates the schema but names its packages. The result covers every version
// of them.
func parseMalformedRecord(raw []byte) (wireRecord, bool) {
	var outline struct {
		ID        string         `json:"id"`
		Modified  jsontext.Value `json:"modified"`
		Withdrawn jsontext.Value `json:"withdrawn"`
		Affected  wireList[struct {
			Package wirePackage `json:"package"`
		}] `json:"affected"`
	}
	if unmarshalLenient(raw, &outline) != nil || len(outline.Affected) == 0 {
		return wireRecord{}, false
	}
	w := wireRecord{ID: outline.ID, Modified: decodeString(outline.Modified), Withdrawn: decodeString(outline.Withdrawn), Summary: malformedSummary}
	w.Specific = wireSpecific{CWEs: raw, Categories: raw} // Search the whole record for a malware label.
	for _, a := range outline.Affected {
		if a.Package.Name == "" {
			return wireRecord{}, false
		}
		// A range with no events covers every version.
		w.Affected = append(w.Affected, wireAffected{Package: a.Package, Ranges: []wireRange{{}}})
	}
	return w, true
}

func (p wirePackage) isInEcosystem(ecosystem string) bool {
	if p.Ecosystem == "" {
		return p.Name != ""
	}
	base, _, _ := strings.Cut(p.Ecosystem, ":")
	return strings.EqualFold(base, ecosystem)
}

func (w wireAffected) toAffected(ecosystem Ecosystem) affected {
	a := affected{name: ecosystem.normalizeName(w.Package.Name), notice: decodeString(w.Specific.Informational), versions: w.Versions}
	for _, r := range w.Ranges {
		if r.Type == "GIT" {
			continue
		}
		var events []event
		for _, e := range r.Events {
			for kind, version := range [...]string{introduced: e.Introduced, fixed: e.Fixed, lastAffected: e.LastAffected, limit: e.Limit} {
				if version != "" {
					events = append(events, event{eventKind(kind), version}) //nolint:gosec // An index into four elements.
				}
			}
		}
		a.ranges = append(a.ranges, events)
	}
	return a
}

// buildSummary returns one short line of printable text: summary, or if that is empty, the start of the details field
// of raw.
func buildSummary(summary string, raw []byte) string {
	if summary == "" {
		var w struct {
			Details jsontext.Value `json:"details"`
		}
		if unmarshalLenient(raw, &w) == nil {
			summary = decodeString(w.Details)
		}
	}
	summary = summary[:min(len(summary), 16*maxSummaryLength)]
	summary = strings.Join(strings.FieldsFunc(summary, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }), " ")
	if len(summary) > maxSummaryLength {
		summary = strings.ToValidUTF8(summary[:maxSummaryLength], "") + "..."
	}
	return summary
}

func unmarshalLenient(raw []byte, v any) error {
	return json.Unmarshal(raw, v, jsontext.AllowInvalidUTF8(true))
}

// decodeString returns a JSON string's value, and "" for a value of any other type.
func decodeString(v jsontext.Value) string {
	var s string
	if len(v) == 0 || unmarshalLenient(v, &s) != nil {
		return ""
	}
	return s
}

// parseTime returns Unix nanoseconds, or 0 if s is empty, invalid or outside the years 1970 to 2200.
func parseTime(s string) int64 {
	if s == "" {
		return 0
	}
	t, err := time.Parse(time.RFC3339, s)
	if err != nil || t.Year() < 1970 || t.Year() > 2200 {
		return 0
	}
	return t.UnixNano()
}

func fromNanos(n int64) time.Time {
	if n == 0 {
		return time.Time{}
	}
	return time.Unix(0, n).UTC()
}
