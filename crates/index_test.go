package crates

import (
	"bufio"
	"bytes"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"offing/internal/testutil/alloctest"
	"offing/registry"
	"offing/storage/digest"
)

var sum = strings.Repeat("ab", 32)

// formatIndexLine returns an index line for the crate Foo_bar, with fields appended to its members.
func formatIndexLine(version, fields string) string {
	return fmt.Sprintf(`{"name":"Foo_bar","vers":%q,"cksum":%q%s}`, version, sum, fields)
}

func renderIndex(index *registry.Index, visibility func(file int) registry.Visibility) string {
	view := &registry.View{}
	for i := range index.Files {
		view.Files = append(view.Files, registry.FileView{Visibility: visibility(i), Published: time.Now()})
	}
	var out bytes.Buffer
	w := bufio.NewWriter(&out)
	if index.Document.RenderIndex(w, indexFormat, view) != nil || w.Flush() != nil {
		return ""
	}
	return out.String()
}

func TestParseIndex(t *testing.T) {
	index, err := parseIndex("foo_bar", []byte("\ufeff"+formatIndexLine("0.1.0", `,"pubtime":"2020-01-01T00:00:00Z"`)+"\n\n"+
		formatIndexLine("1.0.0+b.1", `,"yanked":true,"pubtime":"2025-11-12T19:30:12Z"`)+"\r\n"+formatIndexLine("0.1.0", `,"pubtime":7`)))
	if err != nil {
		t.Fatal(err)
	}
	digest := digest.Digest("sha256:" + sum)
	expected := []registry.File{
		{Name: "0.1.0", Version: "0.1.0", Location: "Foo_bar", Digest: digest},
		{Name: "1.0.0+b.1", Version: "1.0.0+b.1", Location: "Foo_bar", Digest: digest, Yanked: true, Published: time.Date(2025, 11, 12, 19, 30, 12, 0, time.UTC)},
	}
	if diff := cmp.Diff(expected, index.Files); diff != "" {
		t.Error(diff)
	}
}

func TestParseIndex_RejectsInvalidIndex(t *testing.T) {
	good := formatIndexLine("1.0.0", `,"deps":[{"name":"a"}],"yanked":false`)
	bad := []string{
		"", "\n", "<html></html>", `{"errors":[]}`, good + good, good + "\n[]", strings.Replace(good, "Foo_bar", "foo-bar", 1),
		strings.Replace(good, sum, "abc", 1), formatIndexLine("../1", ""), formatIndexLine("", ""), formatIndexLine("1.0.0", `,"yanked":true,"y\u0061nked":false`),
	}
	for end := 1; end < len(good); end++ {
		bad = append(bad, good+"\n"+good[:end])
	}
	for _, text := range bad {
		if _, err := parseIndex("foo_bar", []byte(text)); err == nil {
			t.Errorf("parseIndex(%q) succeeded, expected an error", text)
		}
	}
}

func TestRender_ChangesOnlyYankedField(t *testing.T) {
	suffixes := [][2]string{ // the upstream members, and the expected members for a hidden version
		{`,"yanked":false`, `,"yanked":true`},
		{`,"yanked":true,"v":2`, `,"yanked":true,"v":2`},
		{` , "yanked" : null , "new":[1.50]`, ` , "yanked" : true , "new":[1.50]`},
		{`,"features":{"yanked":false},"links":"\"yanked\":false"`, `,"features":{"yanked":false},"links":"\"yanked\":false","yanked":true`},
		{`,"y\u0061nked":false`, `,"y\u0061nked":true`},
	}
	rapid.Check(t, func(t *rapid.T) {
		visibilities := rapid.SliceOfN(rapid.SampledFrom([]registry.Visibility{registry.Denied, registry.LockfileOnly, registry.Visible}), 1, 10).Draw(t, "visibilities")
		var body, expected string
		for i, visibility := range visibilities {
			version, suffix := fmt.Sprintf("1.%d.0", i), rapid.SampledFrom(suffixes).Draw(t, "suffix")
			newline := rapid.SampledFrom([]string{"\n", "\r\n"}).Draw(t, "newline")
			if visibility == registry.Visible {
				suffix[1] = suffix[0]
			}
			body, expected = body+formatIndexLine(version, suffix[0])+newline, expected+formatIndexLine(version, suffix[1])+newline
		}
		index, err := parseIndex("foo_bar", []byte(body))
		if err != nil {
			t.Fatal(err)
		}
		if actual := renderIndex(index, func(i int) registry.Visibility { return visibilities[i] }); actual != expected {
			t.Fatalf("actual\n%sexpected\n%s", actual, expected)
		}
	})
}

func FuzzParse(f *testing.F) {
	f.Add(formatIndexLine("1.0.0", `,"deps":[{"name":"a","req":"1"}],"yanked":false`) + "\n" + formatIndexLine("2.0.0-a+b", "") + "\n")
	f.Add(alloctest.RepeatElement("", formatIndexLine("1.0.#", "")+"\n", ""))
	f.Add(alloctest.RepeatElement("", "\n", ""))
	f.Add(formatIndexLine("1.0.0", alloctest.RepeatElement(`,"deps":[`, "{},", "{}]")))
	f.Add(formatIndexLine("1.0.0", alloctest.RepeatElement(`,"deps":[`, `{"name":"a","req":"1"},`, "{}]")))
	f.Fuzz(func(t *testing.T, body string) {
		alloctest.AssertProportional(t, len(body), 16, func() {
			if index, err := parseIndex("foo_bar", []byte(body)); err == nil {
				index.Document.GetManifest(0)
			}
		})
		index, err := parseIndex("foo_bar", []byte(body))
		if err != nil {
			return
		}
		hidden, err := parseIndex("foo_bar", []byte(renderIndex(index, func(int) registry.Visibility { return registry.Denied })))
		if err != nil {
			t.Fatal(err)
		}
		for i := range index.Files {
			index.Document.GetManifest(i)
			index.Files[i].Yanked = true
		}
		if diff := cmp.Diff(index.Files, hidden.Files); diff != "" {
			t.Fatal(diff)
		}
	})
}

func TestGetManifest(t *testing.T) {
	index, err := parseIndex("foo_bar", []byte(strings.ReplaceAll(formatIndexLine("1.0.0", `,"links":null,"deps":[
		{"name":"Plain","req":"1.2","kind":null,"target":null,"registry":null},
		{"name":"alias","package":"real","req":"= 1.2.3","kind":"build"},
		{"name":"windows","req":"*","kind":"normal","target":"cfg(windows)"},
		{"name":"test","req":"1","kind":"dev"},
		{"name":"feature","req":"1","optional":true},
		{"name":"foreign","req":"1","registry":"sparse+https://other.test/"}]`), "\n", "")))
	if err != nil {
		t.Fatal(err)
	}
	expected := registry.Manifest{InstallScript: true, Dependencies: []registry.Dependency{
		{Name: "plain", Range: "^1.2"}, {Name: "real", Range: "1.2.3", Exact: true}, {Name: "windows", Optional: true},
	}, Extras: []registry.Dependency{{Name: "feature", Range: "^1"}}}
	if diff := cmp.Diff(expected, index.Document.GetManifest(0)); diff != "" {
		t.Error(diff)
	}
}

func TestTranslateRequirement_MatchesCargoSemantics(t *testing.T) {
	for _, c := range []struct{ requirement, in, out string }{
		{"1.2.3", "1.2.3 1.9.0 1.5.0-rc.1", "1.2.2 2.0.0"},
		{"0.2", "0.2.0 0.2.9", "0.3.0"},
		{"^0.0.3", "0.0.3", "0.0.4"},
		{"0", "0.0.1 0.9.0", "1.0.0"},
		{"~1.2", "1.2.9", "1.3.0"},
		{"1.2.*", "1.2.9", "1.3.0"},
		{"1.2.x", "1.2.9", "1.3.0"},
		{"=1.2", "1.2.9", "1.3.0"},
		{"=1.2.3", "1.2.3 1.2.3+b", "1.2.4"},
		{"1.0.0-next.1", "1.0.0-next.2 1.4.0", "2.0.0"},
		{">= 1.2, < 1.5", "1.2.0 1.4.9", "1.5.0 junk"},
		{"1.2, <1.5", "1.4.0", "1.1.0 1.5.0"},
	} {
		text, _ := translateRequirement(c.requirement)
		matches, err := parseRange(text)
		if err != nil {
			t.Fatal(err)
		}
		for expected, versions := range map[bool]string{true: c.in, false: c.out} {
			for version := range strings.FieldsSeq(versions) {
				if matches(version) != expected {
					t.Errorf("requirement %q, translated to %q, on version %s: expected %t", c.requirement, text, version, expected)
				}
			}
		}
	}
	if _, err := parseRange("newest"); err == nil {
		t.Error("parseRange accepted an invalid range")
	}
}

func TestNamesAndVersions(t *testing.T) {
	for name, expected := range map[string]string{"Foo_Bar-2": "foo_bar-2", "": "", "-a": "", "a.b": "", "\u212a": "", strings.Repeat("a", 65): ""} {
		if actual, err := canonicalizeName(name); actual != expected || (err == nil) != (expected != "") {
			t.Errorf("canonicalizeName(%q) = %q, %v; expected %q", name, actual, err, expected)
		}
	}
	ascending := []string{"1.0", "junk", "0.9.0", "1.0.0-alpha.2", "1.0.0-alpha.10", "1.0.0", "1.10.0"}
	for i, high := range ascending[1:] {
		if compareVersions(ascending[i], high) >= 0 || compareVersions(high, ascending[i]) <= 0 {
			t.Errorf("%s should come before %s", ascending[i], high)
		}
	}
	if compareVersions("1.0.0+a-b", "1.0.0") != 0 || isPrerelease("1.0.0+a-b") || !isPrerelease("1.0.0-a+b") {
		t.Error("build metadata must be ignored")
	}
}

func BenchmarkParse(b *testing.B) {
	deps := strings.Repeat(`{"name":"serde","req":"^1.0","features":["derive"],"optional":false,"default_features":true,"target":null,"kind":"normal"},`, 8)
	var body []byte
	for i := range 300 {
		body = append(body, formatIndexLine(fmt.Sprintf("1.0.%d", i), `,"deps":[`+deps+`{}],"yanked":false,"pubtime":"2025-11-12T19:30:12Z"`)+"\n"...)
	}
	b.ReportAllocs()
	b.SetBytes(int64(len(body)))
	for b.Loop() {
		if _, err := parseIndex("foo_bar", body); err != nil {
			b.Fatal(err)
		}
	}
}
