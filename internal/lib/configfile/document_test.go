package configfile_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	. "offing/internal/lib/configfile"
)

type editCase struct {
	format        Format
	key           Key
	before, after string
}

var (
	uvIndexKey = Key{"index", SelectItem("o"), "url"}
	hostsKey   = Key{"hosts", SelectItem("V")}
)

// editCases each set their key to "V".
var editCases = []editCase{
	{Npmrc, Key{"registry"}, "", "registry=V\n"},
	{Npmrc, Key{"registry"}, "; comment\nregistry = old ; why\nfund=false\n", "; comment\nregistry = V ; why\nfund=false\n"},
	{Npmrc, Key{"registry"}, "registry=a\nregistry=b\n", "registry=a\nregistry=V\n"},
	{Npmrc, Key{"registry"}, "#registry=a\n[s]\nregistry=b\n", "#registry=a\nregistry=V\n[s]\nregistry=b\n"},
	{Yarnrc, Key{"registry"}, "# é\n\"registry\" \"old\"\n", "# é\n\"registry\" \"V\"\n"},
	{Yarnrc, Key{"//h/:a"}, "x 1\n", "x 1\n\"//h/:a\" \"V\"\n"},
	{Env, Key{"A"}, "B=#1\n", "B=#1\nA=V\n"},
	{Curlrc, Key{"write-out"}, "--write-out \"x\"\nsilent\n", "--write-out \"V\"\nsilent\n"},
	{INI, Key{"global", "index-url"}, "[global]\nIndex_URL: old\n", "[global]\nIndex_URL: V\n"},
	{INI, Key{"global", "index-url"}, "[global]\n  a =\n    b\n\n# c\n[x]\n", "[global]\n  a =\n    b\n  index-url = V\n\n# c\n[x]\n"},
	{INI, Key{"global", "index-url"}, "[x]\na = 1\n", "[x]\na = 1\n\n[global]\nindex-url = V\n"},
	{INI, Key{"global", "hosts", SelectItem("V")}, "[global]\nhosts = a\n", "[global]\nhosts = a V\n"},
	{TOML, Key{"a", "b"}, "[a] # t\nb = \"old\" # why\n", "[a] # t\nb = \"V\" # why\n"},
	{TOML, Key{"a", "b"}, "[a]\nc = [\n 1,\n]\n\n# d\n[d]\n", "[a]\nc = [\n 1,\n]\nb = \"V\"\n\n# d\n[d]\n"},
	{TOML, Key{"a", "b"}, "s = '''\n[a]\nb = 1\n'''\n", "s = '''\n[a]\nb = 1\n'''\n\n[a]\nb = \"V\"\n"},
	{TOML, Key{"a", "b"}, "a.c = 1\n[d]\n", "a.c = 1\na.b = \"V\"\n[d]\n"},
	{TOML, Key{"a", "b"}, "a = { c = 1 }\n", "a = { c = 1, b = \"V\" }\n"},
	{TOML, Key{"a", "b"}, "[a]\nb = { c = 1 }\n", "[a]\nb = \"V\"\n"},
	{TOML, uvIndexKey, "x = 1\n", "x = 1\n\n[[index]]\nname = \"o\"\nurl = \"V\"\n"},
	{TOML, uvIndexKey, "# c\n[[index]]\nurl = \"u\"\n", "[[index]]\nname = \"o\"\nurl = \"V\"\n\n# c\n[[index]]\nurl = \"u\"\n"},
	{TOML, uvIndexKey, "index = [{ url = \"u\" }]\n", "index = [{ name = \"o\", url = \"V\" }, { url = \"u\" }]\n"},
	{YAML, Key{"a"}, "# only\n", "# only\na: \"V\"\n"},
	{YAML, Key{"a"}, "a: \"old\"   # why\nb: 1\n", "a: \"V\"   # why\nb: 1\n"},
	{YAML, Key{"a"}, "b:\n- 1\n- 2\n\n# end\n", "b:\n- 1\n- 2\na: \"V\"\n\n# end\n"},
	{YAML, Key{"a"}, "{b: 1}\n", "{b: 1, a: \"V\"}\n"},
	{YAML, Key{"r", "//h:1/", "t"}, "r:\n    x:\n        t: 1\nz: 1\n", "r:\n    x:\n        t: 1\n    \"//h:1/\":\n      t: \"V\"\nz: 1\n"},
	{YAML, hostsKey, "hosts:\n  - a # why\nz: 1\n", "hosts:\n  - a # why\n  - \"V\"\nz: 1\n"},
	{YAML, hostsKey, "hosts: [a, \"*.b\"] # why\n", "hosts: [a, \"*.b\", \"V\"] # why\n"},
	{YAML, hostsKey, "z: |\n  text\n", "z: |\n  text\nhosts:\n  - \"V\"\n"},
}

var encoders = map[string]func(string) []byte{
	"plain": func(s string) []byte { return []byte(s) },
	"BOM":   func(s string) []byte { return []byte("\ufeff" + s) },
	"CRLF":  func(s string) []byte { return []byte(strings.ReplaceAll(s, "\n", "\r\n")) },
	"UTF-16": func(s string) []byte {
		data, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes([]byte(s))
		return data
	},
}

func TestApplySetting_ChangesOnlyItsKeyAndIsReversible(t *testing.T) {
	for _, e := range editCases {
		for name, encode := range encoders {
			if e.before == "" && name != "plain" {
				continue
			}
			d, err := ParseDocument(e.format, encode(e.before))
			if err != nil {
				t.Fatal(err)
			}
			old, existed := d.GetValue(e.key)
			if err := d.ApplySetting(Setting{Key: e.key, Value: NewString("V"), First: true}); err != nil || !bytes.Equal(d.Bytes(), encode(e.after)) {
				t.Errorf("%s, %s: %q became %q, %v; expected %q", e.format, name, e.before, d.Bytes(), err, e.after)
				continue
			}
			if existed {
				err = d.ApplySetting(Setting{Key: e.key, Value: old})
			} else {
				err = d.DeleteKey(e.key)
			}
			if err != nil || !bytes.Equal(d.Bytes(), encode(e.before)) {
				t.Errorf("%s, %s: %q was reverted to %q, %v", e.format, name, e.before, d.Bytes(), err)
			}
		}
	}
}

func TestApplySetting_UnusualLayouts(t *testing.T) {
	for _, e := range []editCase{
		{Npmrc, Key{"registry"}, "a=1", "a=1\nregistry=V\n"},
		{Npmrc, Key{"registry"}, "registry\n# \xe9\n", "registry=V\n# \xe9\n"},
		{YAML, Key{"a"}, "a:\nb: 1", "a: \"V\"\nb: 1"},
		{YAML, Key{"a"}, "a: # why\n", "a: \"V\" # why\n"},
		{YAML, Key{"a"}, "---\n", "---\na: \"V\"\n"},
		{YAML, hostsKey, "hosts: a\n", "hosts: [a, \"V\"]\n"},
		{YAML, hostsKey, "hosts: [\n  a,\n]\nb: 1\n", "hosts: [a, \"V\"]\nb: 1\n"},
		{TOML, uvIndexKey, "[[index]]\nurl = \"u\"", "[[index]]\nurl = \"u\"\n\n[[index]]\nname = \"o\"\nurl = \"V\"\n"},
		{TOML, uvIndexKey, "index = [{ url = \"u\" }]", "index = [{ url = \"u\" }, { name = \"o\", url = \"V\" }]"},
	} {
		d, err := ParseDocument(e.format, []byte(e.before))
		if err == nil {
			err = d.ApplySetting(Setting{Key: e.key, Value: NewString("V")})
		}
		if err != nil || string(d.Bytes()) != e.after {
			t.Errorf("%q became %q, %v; expected %q", e.before, d.Bytes(), err, e.after)
		}
	}
}

func TestDocument_RejectsInvalidInput(t *testing.T) {
	for text, format := range map[string]Format{"a = \n": TOML, "a = 1\na = 2\n": TOML, "- a\n": YAML, "a: [\n": YAML, "a\x00=\x001\x00": Npmrc, "[a]\rb = 1\r": INI} {
		if _, err := ParseDocument(format, []byte(text)); err == nil {
			t.Errorf("%q parsed as %s", text, format)
		}
	}
	d, _ := ParseDocument(TOML, []byte("a = 1\n"))
	if err := d.ApplySetting(Setting{Key: Key{"a", "b"}, Value: NewString("V")}); !errors.Is(err, ErrLayout) || string(d.Bytes()) != "a = 1\n" {
		t.Errorf("document is %q and error is %v, expected an unchanged document and ErrLayout", d.Bytes(), err)
	}
}

// For any combination of lines, an edit either fails or preserves the other keys.
func TestApplySetting_PreservesOtherKeys(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		e := rapid.SampledFrom(editCases).Draw(t, "edit")
		var pool []string
		var others []Key
		for _, other := range editCases {
			if other.format == e.format {
				pool = append(pool, strings.Split(other.before+other.after, "\n")...)
				if other.key[0] != e.key[0] {
					others = append(others, other.key)
				}
			}
		}
		text := strings.Join(rapid.SliceOfN(rapid.SampledFrom(pool), 0, 6).Draw(t, "lines"), "\n")
		before, err := ParseDocument(e.format, []byte(text))
		if err != nil {
			return
		}
		after, _ := ParseDocument(e.format, []byte(text))
		if after.ApplySetting(Setting{Key: e.key, Value: NewString("V")}) == nil && rapid.Bool().Draw(t, "delete") {
			_ = after.DeleteKey(e.key) // A failed deletion changes nothing.
		}
		for _, key := range others {
			if value, ok := before.GetValue(key); ok && !after.HasSetting(Setting{Key: key, Value: value}) {
				t.Fatalf("%s changed in %q", key, after.Bytes())
			}
		}
	})
}

func TestWriteFile_PreservesSymlinkAndMode(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("the test uses Unix symbolic links and file modes")
	}
	dir := t.TempDir()
	link, target := filepath.Join(dir, "link"), filepath.Join(dir, "new", "target")
	if err := errors.Join(os.Symlink("new/target", link), WriteFile(link, []byte("1"), 0o600), WriteFile(link, []byte("2"), 0o644)); err != nil {
		t.Fatal(err)
	}
	data, _ := os.ReadFile(target)
	info, _ := os.Stat(target)
	if _, err := os.Readlink(link); err != nil || string(data) != "2" || info.Mode().Perm() != 0o600 {
		t.Errorf("target has content %q and mode %v; Readlink error: %v", data, info.Mode(), err)
	}
}
