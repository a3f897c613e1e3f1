package osv

import (
	"cmp"
	"encoding/json/v2"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	gocmp "github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"offing/internal/testutil/osvtest"
	"offing/registry/policy"
)

var (
	npm = Ecosystem{Name: "npm"}
	// testEcosystems corresponds to osvtest.Ecosystems.
	testEcosystems = []Ecosystem{npm, {Name: "PyPI", NormalizeName: normalizeSeparators}, {Name: "crates.io", NormalizeName: normalizeSeparators}}
	separators     = regexp.MustCompile(`[-_.]+`)
)

func normalizeSeparators(name string) string {
	return separators.ReplaceAllString(strings.ToLower(name), "-")
}

func assertNoError(t rapid.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func joinIDs(advisories []policy.Advisory) string {
	var ids []string
	for _, a := range advisories {
		ids = append(ids, a.ID)
	}
	return strings.Join(ids, " ")
}

func marshalRecord(r osvtest.Record) []byte {
	raw, _ := json.Marshal(r)
	return raw
}

func compileRecords(t rapid.TB, ecosystem string, records ...osvtest.Record) *Index {
	t.Helper()
	var raw [][]byte
	for _, r := range records {
		raw = append(raw, marshalRecord(r))
	}
	index, err := compileRawRecords(testEcosystems[slices.Index(osvtest.Ecosystems, ecosystem)], raw...)
	assertNoError(t, err)
	return index
}

func withEvents(ecosystem string, events ...osvtest.Event) osvtest.Record {
	r := osvtest.NewVulnerability("V-1", ecosystem, "p", "", "", "")
	r.Affected[0].Ranges[0].Events = events
	return r
}

// The test generates a set of affected minor versions and encodes it as shuffled range events.
func TestMatchVersion_GeneratedRanges(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const versions = 14
		name := func(i int) string { return fmt.Sprintf("1.%d.0", i) }
		ecosystem := rapid.SampledFrom(osvtest.Ecosystems).Draw(t, "ecosystem")
		var events []osvtest.Event
		var affected [2 * versions]bool // An odd index is a version between two bounds.
		for at := 0; at < versions && (at == 0 || rapid.Bool().Draw(t, "more")); {
			from := rapid.IntRange(at, versions-1).Draw(t, "from")
			at = rapid.IntRange(from+1, versions).Draw(t, "to")
			end := 2 * at
			events = append(events, osvtest.Event{Introduced: name(from)})
			if from == 0 && rapid.Bool().Draw(t, "zero") {
				events[0].Introduced = "0"
			}
			if rapid.Bool().Draw(t, "inclusive") {
				events, end = append(events, osvtest.Event{LastAffected: name(at - 1)}), end-1
			} else if at < versions {
				events = append(events, osvtest.Event{Fixed: name(at)})
			}
			for i := 2 * from; i < end; i++ {
				affected[i] = true
			}
		}
		upperLimit := 0
		for _, l := range rapid.SliceOfN(rapid.IntRange(1, versions), 0, 2).Draw(t, "limits") {
			events, upperLimit = append(events, osvtest.Event{Limit: name(l)}), max(upperLimit, 2*l)
		}
		records := compileRecords(t, ecosystem, withEvents(ecosystem, rapid.Permutation(events).Draw(t, "events")...)).GetRecords("p")
		for i, expected := range affected {
			v := fmt.Sprintf("1.%d.%d", i/2, i%2)
			if actual := records.MatchVersion(v) != nil; actual != (expected && (upperLimit == 0 || i < upperLimit)) {
				t.Fatalf("version %s: flagged = %v, expected the opposite", v, actual)
			}
		}
	})
}

func TestEntry_RoundTrip(t *testing.T) {
	words := rapid.SliceOf(rapid.StringMatching(`[0-2.é]{0,5}`))
	rapid.Check(t, func(t *rapid.T) {
		r := record{id: "X-1", modified: rapid.Int64().Draw(t, "modified"), since: rapid.Int64().Draw(t, "since"),
			malware: rapid.Bool().Draw(t, "malware"), aliases: words.Draw(t, "aliases"),
			summary: rapid.SampledFrom([]string{"", "text", formatDefaultSummary("npm", "1")}).Draw(t, "summary")}
		for _, name := range words.Draw(t, "names") {
			r.affected = append(r.affected, affected{name, "unsound", words.Draw(t, "versions"), [][]event{{{limit, name}}, {}}})
		}
		if diff := gocmp.Diff(r, r.encodeEntry("npm").decodeRecord("npm"), gocmp.AllowUnexported(record{}, affected{}, event{}), cmpopts.EquateEmpty()); diff != "" {
			t.Fatal(diff)
		}
	})
}

func TestMatchVersion_InvalidVersionsFailClosed(t *testing.T) {
	type events = []osvtest.Event
	for _, c := range []struct {
		ecosystem      string
		events         events
		flagged, clean string
	}{
		{"npm", events{{Introduced: "0"}, {Fixed: "0.0.0"}}, "0.0.0-0", "0.0.0"},
		{"npm", events{{Introduced: "1.0.0"}, {Fixed: "2.0.0"}}, "2.0.0-rc.1 1.0.0+build banana 3.0.0beta", "1.0.0-rc.1 2.0.0"},
		{"npm", events{{Introduced: "1.0.0"}, {Fixed: "3fa9c1d"}}, "0.1.0 99.0.0", ""},
		{"npm", events{{Introduced: "2.0a1"}, {Fixed: "2.5.0"}}, "2.0.0-alpha", "1.9.9"},
		{"npm", events{{Fixed: "2.0.0"}}, "1.0.0", "2.0.0"},
		{"npm", events{{Introduced: "1.0.0"}, {Limit: "2.0.0"}, {Limit: "*"}}, "3.0.0", "0.1.0"},
		{"npm", nil, "1.0.0", ""},
		{"PyPI", events{{Introduced: "2.0"}, {LastAffected: "2.6.0-NA"}}, "2.5 2.6 2.6.0.post1 2004d", "1.9 2.6.1"},
		{"PyPI", events{{Introduced: "1"}, {Fixed: "2.0-NA"}, {Introduced: "2.0.5"}, {Fixed: "3"}}, "2.0.1 2.5", "3.0"},
		{"PyPI", events{{Introduced: "1.0"}, {Fixed: "unknown"}}, "5.0", ""},
	} {
		records := compileRecords(t, c.ecosystem, withEvents(c.ecosystem, c.events...)).GetRecords("p")
		for expected, versions := range map[bool]string{true: c.flagged, false: c.clean} {
			for v := range strings.FieldsSeq(versions) {
				if actual := records.MatchVersion(v) != nil; actual != expected {
					t.Errorf("%s in %v: flagged = %v, expected the opposite", v, c.events, actual)
				}
			}
		}
	}
}

func TestGetRecords_NormalizesNamesAndVersions(t *testing.T) {
	for _, c := range []struct{ ecosystem, recorded, listed, queried, version, expected string }{
		{"PyPI", "My_.Lib", "1.0", "my-LIB", "1.0.0", "MAL-1"},
		{"PyPI", "lib", "1.0", "lib", "1.0.1", ""},
		{"crates.io", "My_crate", "1.0.0", "my-Crate", "1.0.0+meta", "MAL-1"},
		{"npm", "Lib", "1.0.0", "lib", "1.0.0", ""},
	} {
		index := compileRecords(t, c.ecosystem, osvtest.NewMalware("MAL-1", c.ecosystem, c.recorded, c.listed))
		if actual := joinIDs(index.GetRecords(c.queried).MatchVersion(c.version)); actual != c.expected {
			t.Errorf("%+v: matched %q", c, actual)
		}
	}
	index := compileRecords(t, "npm", osvtest.NewMalware("MAL-1", "npm", "bad"), osvtest.NewMalware("MAL-2", "PyPI", "good"))
	if n := testing.AllocsPerRun(10, func() { index.GetRecords("good").MatchVersion("1.0.0") }); n != 0 || index.Len() != 1 {
		t.Errorf("%v allocations for a clean package, %d records", n, index.Len())
	}
	if index = nil; index.GetRecords("a").MatchVersion("1") != nil || index.Len() != 0 || index.ListAffectedPackages("a") != nil {
		t.Error("a nil index is not empty")
	}
}

func TestOpenIndex_NormalizesStoredNames(t *testing.T) {
	verbatim, err := compileRawRecords(Ecosystem{Name: "crates.io"}, marshalRecord(osvtest.NewMalware("MAL-1", "crates.io", "My_crate")))
	assertNoError(t, err)
	index, err := openIndex(Ecosystem{Name: "crates.io", NormalizeName: normalizeSeparators}, verbatim.data)
	assertNoError(t, err)
	if actual := joinIDs(index.GetRecords("my-Crate").MatchVersion("1.0.0")); actual != "MAL-1" {
		t.Errorf("matched %q, expected MAL-1", actual)
	}
}

func TestMatchVersion_MergesOnlyMatchingAliases(t *testing.T) {
	alias := func(r osvtest.Record, ids ...string) osvtest.Record {
		r.Aliases = ids
		return r
	}
	withdrawn := osvtest.NewMalware("MAL-2", "npm", "p")
	withdrawn.Withdrawn = epoch
	scored := alias(osvtest.NewVulnerability("B", "npm", "p", "2.0.0", "4.0.0", ""), "CVE-1")
	scored.Severity = []osvtest.Score{{Type: "CVSS_V4", Score: "CVSS:4.0/AV:N/AC:L/AT:N/PR:N/UI:N/VC:H/VI:H/VA:H/SC:N/SI:N/SA:N"}}
	index := compileRecords(t, "npm", scored, withdrawn,
		alias(osvtest.NewVulnerability("A", "npm", "p", "0", "4.0.0", "LOW"), "CVE-1", "MAL-2", "MAL-3"),
		alias(osvtest.NewMalware("MAL-1", "npm", "p", "3.0.0"), "B"),
		osvtest.NewMalware("MAL-3", "npm", "other"),
		alias(osvtest.NewVulnerability("C", "npm", "q", "0", "", ""), "MAL-404"))
	for version, expected := range map[string]string{"1.0.0": "low false", "2.0.0": "critical false", "3.0.0": "critical true"} {
		a := index.GetRecords("p").MatchVersion(version)[0]
		if actual := fmt.Sprint(a.Severity, a.Malware); actual != expected || !a.HasID("MAL-1") || a.Fixed != "4.0.0" {
			t.Errorf("%s: matched %+v, expected %s", version, a, expected)
		}
	}
	if !index.GetRecords("q").MatchVersion("1.0.0")[0].Malware {
		t.Error("a MAL alias that is not in the export did not mark the record as malware")
	}
	if actual := index.ListAffectedPackages("CVE-1"); !slices.Equal(actual, []string{"other", "p"}) {
		t.Errorf("ListAffectedPackages returned %v, expected other and p", actual)
	}
}

func TestListFixedAdvisories_OmitsNoticesAndMalware(t *testing.T) {
	notice := osvtest.NewVulnerability("N", "PyPI", "p", "0", "2.0", "")
	notice.Affected[0].DatabaseSpecific.Informational = "unsound"
	records := compileRecords(t, "PyPI", notice,
		osvtest.NewVulnerability("MAL-1", "PyPI", "p", "0", "2.0", ""),
		osvtest.NewVulnerability("V", "PyPI", "p", "0", "2.0", "HIGH")).GetRecords("p")
	if actual := records.ListFixedAdvisories("2.0.0"); !slices.Equal(actual, []string{"V"}) || records.ListFixedAdvisories("2.0.1") != nil {
		t.Errorf("ListFixedAdvisories returned %v, expected V for 2.0.0 only", actual)
	}
}

func TestCompileIndex_CustomVersionOrder(t *testing.T) {
	raw := marshalRecord(osvtest.NewVulnerability("BREW-1", "Homebrew", "xz", "xx", "xxxx", ""))
	homebrew := Ecosystem{Name: "Homebrew", CompareVersions: func(a, b string) int { return cmp.Compare(len(a), len(b)) }}
	index, err := compileRawRecords(homebrew, raw)
	assertNoError(t, err)
	if records := index.GetRecords("xz"); records.MatchVersion("aaa") == nil || records.MatchVersion("z") != nil || records.MatchVersion("aaaa") != nil {
		t.Error("CompareVersions was not used")
	}
	if _, err := compileRawRecords(homebrew, raw, raw[:20]); err == nil {
		t.Error("an unreadable record was dropped")
	}
}

func TestCompileIndex_ByteOrderMarks(t *testing.T) {
	clean := marshalRecord(osvtest.NewVulnerability("V", "npm", "p", "0", "2.0.0", "HIGH"))
	expected, err := compileRawRecords(npm, clean)
	assertNoError(t, err)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes(clean)
	assertNoError(t, err)
	for _, raw := range [][]byte{utf16, slices.Concat([]byte("\ufeff\r\n"), clean, []byte("\r\n"))} {
		if actual, err := compileRawRecords(npm, raw); err != nil || !actual.isEqual(expected) {
			t.Errorf("%q: %v", raw[:8], err)
		}
	}
}

func TestMatchVersion_MalformedRecordCoversEveryVersion(t *testing.T) {
	raw := `{"id":"G","affected":[{"package":{"ecosystem":"npm","name":"p"},"versions":"1.0.0"}],"database_specific":{"cwe_ids":["CWE-506"]}}`
	index, err := compileRawRecords(npm, []byte(raw))
	assertNoError(t, err)
	if actual := index.GetRecords("p").MatchVersion("9.0.0"); len(actual) != 1 || !actual[0].Malware || actual[0].Summary != malformedSummary {
		t.Errorf("matched %+v, expected one malformed malware advisory", actual)
	}
}

func queryAllRecords(index *Index, version string) {
	for _, e := range index.listEntries() {
		for _, name := range index.ListAffectedPackages(string(e.getID())) {
			index.GetRecords(name).MatchVersion(version)
			index.GetRecords(name).ListFixedAdvisories(version)
		}
	}
}

func TestMatchVersion_CoversLocalVersions(t *testing.T) {
	for name, record := range map[string]osvtest.Record{
		"last_affected": withEvents("PyPI", osvtest.Event{Introduced: "2.12.0"}, osvtest.Event{LastAffected: "2.12.0"}),
		"fixed":         withEvents("PyPI", osvtest.Event{Introduced: "2.12.0"}, osvtest.Event{Fixed: "2.12.1"}),
		"versions":      osvtest.NewMalware("MAL-1", "PyPI", "p", "2.12"),
	} {
		records := compileRecords(t, "PyPI", record).GetRecords("p")
		for version, expectedCount := range map[string]int{"2.12.0": 1, "2.12.0+cpu": 1, "2.12.1+cpu": 0, "2.11.0+cpu": 0} {
			if actual := records.MatchVersion(version); len(actual) != expectedCount {
				t.Errorf("%s: %s matched %v, expected %d advisories", name, version, actual, expectedCount)
			}
		}
	}
}

func TestExcludePublicMalware_KeepsVersionSpecificRecords(t *testing.T) {
	everyVersion := osvtest.NewMalware("MAL-1", "npm", "p")
	everyVersion.Affected[0].Versions = []string{"99.0.0"}
	alias := osvtest.NewVulnerability("GHSA-1", "npm", "p", "0.0.0", "", "HIGH")
	alias.Aliases = []string{"MAL-1"}
	public := compileRecords(t, "npm", everyVersion, alias,
		osvtest.NewVulnerability("MAL-2", "npm", "p", "2.0.0", "3.0.0", ""), osvtest.NewVulnerability("V-1", "npm", "p", "0", "", "LOW")).GetRecords("p")
	private, excludedIDs := public.ExcludePublicMalware()
	for version, expected := range map[string]string{"1.0.0": "V-1", "2.0.0": "MAL-2 V-1", "99.0.0": "MAL-1 V-1"} {
		if actual := joinIDs(private.MatchVersion(version)); actual != expected {
			t.Errorf("%s matched %q, expected %q", version, actual, expected)
		}
	}
	if actual := joinIDs(public.MatchVersion("1.0.0")); actual != "GHSA-1 MAL-1 V-1" || !slices.Equal(excludedIDs, []string{"GHSA-1", "MAL-1"}) {
		t.Errorf("the public package matched %q, and excludedIDs is %v", actual, excludedIDs)
	}
}

func compileRawRecords(ecosystem Ecosystem, records ...[]byte) (*Index, error) {
	return CompileIndex(ecosystem, func(addRecord func([]byte) error) (err error) {
		for _, raw := range records {
			err = cmp.Or(err, addRecord(raw))
		}
		return err
	})
}
