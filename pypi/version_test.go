package pypi

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"offing/internal/testutil/alloctest"
	"offing/registry"
)

func TestCanonicalizeName(t *testing.T) {
	for name, expected := range map[string]string{
		"Flask": "flask", "zope.interface": "zope-interface", "A_-.b--C": "a-b-c", "7": "7",
		"": "", "-a": "", "a.": "", "a/b": "", "a b": "", "..": "", "\u212a": "", "a@b": "", strings.Repeat("a", 256): "",
	} {
		if actual, err := canonicalizeName(name); actual != expected || (err == nil) != (expected != "") {
			t.Errorf("canonicalizeName(%q) = %q, %v; expected %q", name, actual, err, expected)
		}
	}
	if actual := normalizeName("Acme_*"); actual != "acme-*" {
		t.Errorf("normalizeName(Acme_*) = %q", actual)
	}
}

func TestCompareVersions(t *testing.T) {
	ascending := []string{"2004d", "junk", "0.9", "1.0.dev1", "1.0a1", "1.0b2.post3", "1.0rc1", "1.0", "1.0+x", "1.0.post1", "1.10", "1!0.1"}
	for i, low := range ascending {
		for _, high := range ascending[i+1:] {
			if compareVersions(low, high) >= 0 || compareVersions(high, low) <= 0 {
				t.Errorf("%s should come before %s", low, high)
			}
		}
	}
	for a, b := range map[string]string{"1.0": "1.0.0", "1.0-RC.1": "1.0rc1", "1.0-1": "1.0.post1", "v0!1.01": "1.1"} {
		if compareVersions(a, b) != 0 {
			t.Errorf("%s should equal %s", a, b)
		}
	}
	for version, expected := range map[string]bool{"1.0": false, "1.0.post1": false, "1.0+abc.dev1": false, "junk": false, "1.0RC1": true, "1.0.post1.dev0": true} {
		if isPrerelease(version) != expected {
			t.Errorf("isPrerelease(%s) should be %t", version, expected)
		}
	}
}

func TestParseRange(t *testing.T) {
	for _, c := range []struct{ text, in, out string }{
		{"", "1 junk", ""},
		{"1.2", "1.2 1.2.0 1.2+cpu", "1.2.1 1.2rc1"},
		{"1.2+cpu", "1.2+cpu", "1.2 1.2+gpu"},
		{"==1.2", "1.2.0 1.2+cpu", "1.2.post1"},
		{"==1.2+cpu", "1.2+cpu", "1.2 1.2+gpu"},
		{"== 1.2.*", "1.2 1.2a1 1.2.9.post1", "1.3.dev0 1.20 1.1"},
		{"==1!2.*", "1!2.5", "2.5"},
		{"!=1.*", "0.9 2.0", "1.5"},
		{">=1.0, <2, !=1.5", "1.0 1.6rc1 2.0rc1", "0.9 1.5 2.0"},
		{">1,<=2", "1.1 2.0+x", "1.0 2.1"},
		{"~=1.4.2", "1.4.2 1.4.9", "1.4.1 1.5"},
		{"~=1.4rc1", "1.4 1.9", "2.0 1.4b1"},
		{"===2004D", "2004d", "2004"},
	} {
		matches, err := parseRange(c.text)
		if err != nil {
			t.Fatal(err)
		}
		for expected, versions := range map[bool]string{true: c.in, false: c.out} {
			for version := range strings.FieldsSeq(versions) {
				if matches(version) != expected {
					t.Errorf("range %q on version %s: expected %t", c.text, version, expected)
				}
			}
		}
	}
	for _, text := range []string{"^1.2", "~=1", ">=1.*", "=1", "==", ",", "latest", ">=1 <2", "==x.1.*", "==.*"} {
		if _, err := parseRange(text); err == nil {
			t.Errorf("parseRange(%q) succeeded, expected an error", text)
		}
	}
}

func TestResolveFileVersion(t *testing.T) {
	for _, c := range []struct{ project, listed, filename, expected string }{
		{"a-b", "", "a_b-1.0-py3-none-any.whl", "1.0"},
		{"a-b", "", "A.B-1.0-2-cp39-cp39-win_amd64.whl", "1.0"},
		{"a-b", "", "a-b-1.0rc1.tar.gz", "1.0rc1"},
		{"a-2", "", "a-2-3.tar.gz", "3"},
		{"a", "", "a-1.0_1-py2-none-any.whl", "1.0-1"},
		{"a", "1.0", "a-1.0+cpu-py3-none-any.whl", "1.0+cpu"},
		{"a", "1.0+cpu", "a-1.0_cpu-py3-none-any.whl", "1.0+cpu"},
		{"a", "", "a-1!2.0.zip", "1!2.0"},
		{"a", "", "a-0.6c11-py2.7.egg", "0.6c11"},
		{"a", "", "a-1.0.win32-py2.7.exe", "1.0"},
		{"a", "", "a-1.0b1.win-amd64.msi", "1.0b1"},
		{"a", "", "a-1.0.linux-x86_64.tar.gz", "1.0"},
		{"a", "", "a-1.0.macosx-10.6-intel.tar.gz", "1.0"},
		{"a", "", "a-1.0-py2.7.tar.bz2", "1.0"},
		{"a", "", "a-1.0-1.noarch.rpm", "1.0"},
		{"a", "", "a_1.0.TGZ", "1.0"},
		{"a", "1.0.0", "a-1.0.tar.gz", "1.0.0"},
		{"a", "1.0.2", "a-1.0.2-2.tar.gz", "1.0.2"},
		{"a", "1.0.2 1.0.2.post2", "a-1.0.2-2.tar.gz", "1.0.2.post2"},
		{"a", "1.0", "a-1.0-fixed.tar.gz", "1.0"},
		// These files have no valid PEP 440 version, so they are omitted.
		{"a", "", "a-1.0-fixed.tar.gz", ""},
		{"a", "1.0 1.0-fixed", "a-1.0-fixed.tar.gz", ""},
		{"a", "2004d", "a-2004d.tar.gz", ""},
		{"a", "1.0", "a-latest.tar.gz", ""},
		{"a", "1.0", "a.tar.gz", ""},
		{"a", "1.0", "a-b-1.0.tar.gz", ""},
		{"a", "1.0", "ab-1.0-py3-none-any.whl", ""},
		{"a", "1.0", "a-1.0.txt", ""},
		{"a", "1.0", "a-1.0-py3-none-any.whl.metadata", ""},
	} {
		if actual := newVersionResolver(c.project, strings.Fields(c.listed)).resolveFileVersion(c.filename); actual != c.expected {
			t.Errorf("%s among %q: actual %q, expected %q", c.filename, c.listed, actual, c.expected)
		}
	}
}

func TestParseCoreMetadata(t *testing.T) {
	actual := parseCoreMetadata([]byte(strings.Join([]string{
		"Name: app", "License: one\f", "        ", "        Requires-Dist: in-the-licence",
		"Requires-Dist: Plain_Name", "requires-dist: old (>=1.0,", "  <2)", "Requires-Dist: pinned[fast] == 1.2",
		"Requires-Dist: series==1.*", `Requires-Dist: win==2.0; sys_platform == "win32"`, "Requires-Dist: odd>=1.*",
		`Requires-Dist: test; python_version > "3" and extra == 'dev'`, "Requires-Dist: direct @ https://files.test/d.zip",
		"", "Requires-Dist: in-the-description",
	}, "\r\n")))
	expected := []registry.Dependency{
		{Name: "plain-name"}, {Name: "old", Range: ">=1.0,<2"}, {Name: "pinned", Range: "1.2", Exact: true},
		{Name: "series", Range: "==1.*"}, {Name: "win", Range: "2.0", Exact: true, Optional: true}, {Name: "odd"},
	}
	if diff := cmp.Diff(registry.Manifest{Dependencies: expected, Extras: []registry.Dependency{{Name: "test", Optional: true}}}, actual); diff != "" {
		t.Error(diff)
	}
}

func FuzzParseCoreMetadata(f *testing.F) {
	f.Add("Requires-Dist: a[b] (~=1.0, !=1.2.*); os_name == 'nt'\nRequires-Dist: b===1\n")
	f.Add(alloctest.RepeatElement("Requires-Dist: a\n", " b\n", ""))
	f.Add(alloctest.RepeatElement("", "Requires-Dist: a\n", ""))
	f.Add(alloctest.RepeatElement("", "Requires-Dist: a>1,>2,>3,>4,>5,>6\n", ""))
	f.Fuzz(func(t *testing.T, metadata string) {
		// Nearly all of this is garbage from validating one range at a time.
		alloctest.AssertProportional(t, len(metadata), 256, func() { parseCoreMetadata([]byte(metadata)) })
		for _, dependency := range parseCoreMetadata([]byte(metadata)).Dependencies {
			matches, err := parseRange(dependency.Range)
			if err != nil || dependency.Exact && !matches(dependency.Range) {
				t.Fatalf("%+v has a range that does not parse or does not match itself: %v", dependency, err)
			}
		}
	})
}
