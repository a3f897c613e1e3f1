package npm

import (
	"cmp"
	"strings"
	"testing"
)

func TestCanonicalizeName(t *testing.T) {
	for _, name := range []string{"a", "-", "JSONStream", "@s/p", "@s/_p", "lodash.get", "it's(old)!"} {
		if actual, err := canonicalizeName(name); actual != name || err != nil {
			t.Errorf("canonicalizeName(%q) = %q, %v", name, actual, err)
		}
	}
	for _, name := range []string{"", ".a", "_a", "a/b", "@s", "@s/", "@/p", "@s/..", "@s/p/q", "a b", `a"`, "a%2f", "a?b", "é", strings.Repeat("a", 215)} {
		if _, err := canonicalizeName(name); err == nil {
			t.Errorf("canonicalizeName(%q) succeeded, expected an error", name)
		}
	}
}

func TestCompareVersions(t *testing.T) {
	ascending := []string{"", "1.2", "nightly", "0.1.0alpha", "0.1.0-beta", "0.1.0", "1.0.0-rc.2", "1.0.0-rc.10", "v1.0.0", "1.02.0", "1.10.0"}
	for i, a := range ascending {
		for j, b := range ascending {
			if actual := compareVersions(a, b); actual != cmp.Compare(i, j) {
				t.Errorf("compareVersions(%q, %q) = %d", a, b, actual)
			}
		}
	}
	if compareVersions("1.0.0+a", "1.0.0") != 0 || isPrerelease("1.0.0+a-b") || !isPrerelease("0.1.0beta") {
		t.Error("build metadata or a loose prerelease was parsed incorrectly")
	}
}

func TestParseRange(t *testing.T) {
	for _, c := range []struct{ text, in, out string }{
		{"1.2.3", "1.2.3 v1.2.3", "1.2.4 1.2.3-rc.1"},
		{"^1.2.0", "1.2.0 1.9.0-rc.1", "1.2.0-rc.1 2.0.0 2.0.0-rc.1 odd"},
		{"^0.2.1", "0.2.9", "0.3.0"},
		{"~1.2", "1.2.9", "1.3.0"},
		{"1.x || >=3.0.0 <3.1.0", "1.5.0 3.0.1-beta", "2.0.0 3.1.0"},
		{"1.0.0 - 1.2", "1.2.9", "1.3.0"},
		{"*", "0.0.0-0 odd", ""},
	} {
		matches, err := parseRange(c.text)
		if err != nil {
			t.Fatal(err)
		}
		for expected, versions := range map[bool]string{true: c.in, false: c.out} {
			for version := range strings.FieldsSeq(versions) {
				if matches(version) != expected {
					t.Errorf("range %q on version %s: expected %v", c.text, version, expected)
				}
			}
		}
	}
	if _, err := parseRange("latest"); err == nil {
		t.Error("parseRange accepted a dist-tag")
	}
}
