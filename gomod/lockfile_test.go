package gomod_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"offing/gomod"
	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/internal/testutil/texttest"
)

// writeFiles creates files, whose keys are relative paths, in a new directory, and returns a catalog and that directory.
func writeFiles(t *testing.T, files map[string]string) (*lockfile.Catalog, string) {
	for _, name := range []string{"GOPRIVATE", "GONOPROXY", "GONOSUMDB", "GOWORK"} {
		t.Setenv(name, "")
	}
	directory := t.TempDir()
	t.Setenv("GOENV", filepath.Join(directory, "env"))
	for name, text := range files {
		path := filepath.Join(directory, name)
		requireNoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		requireNoError(t, os.WriteFile(path, []byte(text), 0o644))
	}
	return ecosystem.NewSet(gomod.New()).NewLockfileCatalog(), directory
}

// assertEntries compares the entries of the file at path, in the form "LINE SPEC SKIP-REASON SOURCES", with expected.
func assertEntries(t *testing.T, catalog *lockfile.Catalog, path string, expected ...string) {
	t.Helper()
	file, err := catalog.ReadFile(path, 0)
	requireNoError(t, err)
	var actual []string
	for _, e := range file.Entries {
		actual = append(actual, strings.Join(strings.Fields(fmt.Sprintln(e.Line, e.Spec, e.SkipReason, strings.Join(e.Sources, ""))), " "))
	}
	if !slices.Equal(actual, expected) {
		t.Errorf("%s: entries = %q, expected %q", filepath.Base(path), actual, expected)
	}
}

func TestGoMod_ReplacementsAndPrivateModules(t *testing.T) {
	catalog, directory := writeFiles(t, map[string]string{"env": "GOPRIVATE=*.corp.test\n", "go.mod": `module app.test
go 1.27
require (
	a.test/Plain v1.0.0 // indirect
	a.test/forked v1.0.0
	a.test/exact v1.0.0
	a.test/other v1.0.0
	a.test/local v0.0.0
	git.corp.test/lib v1.0.0
)
replace a.test/forked => b.test/fork v1.5.0
replace a.test/exact v1.0.0 => a.test/exact v1.0.1
replace a.test/exact => a.test/exact v1.0.2
replace a.test/other v1.9.0 => ./unused
replace a.test/local => ../local
`, "old/go.mod": "module old.test\nrequire a.test/lib v1.0.0\n", "testdata/go.mod": "invalid", "cache/lib@v1.0.0/go.mod": "invalid"})
	assertEntries(t, catalog, filepath.Join(directory, "go.mod"),
		"4 go:a.test/Plain@v1.0.0", "5 go:b.test/fork@v1.5.0", "6 go:a.test/exact@v1.0.1", "7 go:a.test/other@v1.0.0",
		"8 go:a.test/local "+lockfile.SkipLocalPath, "9 go:git.corp.test/lib@v1.0.0 GOPRIVATE")
	assertEntries(t, catalog, filepath.Join(directory, "old/go.mod"),
		"2 go:a.test/lib@v1.0.0", `1 go:old.test before go 1.17, go.mod omits indirect requirements; run "go mod tidy -go=1.17"`)
	if paths, err := catalog.FindFiles(directory); err != nil || len(paths) != 2 {
		t.Errorf("FindFiles returned %q, %v; expected the two modules", paths, err)
	}
}

func TestGoWork_SelectsAcrossModules(t *testing.T) {
	catalog, directory := writeFiles(t, map[string]string{
		"go.work":        "go 1.27\nuse ./a\nuse ./b\nreplace x.test/forked => y.test/fork v2.0.0+incompatible\n",
		"a/go.mod":       "module a.test\ngo 1.27\nrequire b.test v0.0.0\nrequire x.test/lib v1.2.0\n",
		"b/go.mod":       "module b.test\ngo 1.27\nrequire x.test/lib v1.10.0\nrequire x.test/forked v1.0.0\nreplace x.test/forked => ./fork\n",
		"outside/go.mod": "module c.test\ngo 1.27\nrequire x.test/lib v1.0.0\n",
	})
	memberEntries := []string{"3 go:b.test " + lockfile.SkipWorkspaceMember, "4 go:x.test/lib@v1.10.0"}
	assertEntries(t, catalog, filepath.Join(directory, "a/go.mod"), memberEntries...)
	assertEntries(t, catalog, filepath.Join(directory, "go.work"), append(memberEntries, "4 go:y.test/fork@v2.0.0+incompatible")...)
	assertEntries(t, catalog, filepath.Join(directory, "outside/go.mod"), "3 go:x.test/lib@v1.0.0")
	t.Setenv("GOWORK", "off")
	assertEntries(t, catalog, filepath.Join(directory, "a/go.mod"), "3 go:b.test@v0.0.0", "4 go:x.test/lib@v1.2.0")
}

func TestGoMod_InvalidFiles(t *testing.T) {
	for _, c := range []struct{ name, text, expected string }{
		{"go.mod", "", "no module directive"},
		{"go.mod", "module a.test\nrequire (\n\tx.test/lib v1.0.0\n", "go.mod:"},
		{"go.mod", "module a.test\nrequire x.test/lib main\n", "go.mod:2"},
		{"go.work", "go 1.27\nuse ./missing\n", "line 2 uses"},
	} {
		catalog, directory := writeFiles(t, map[string]string{c.name: c.text})
		_, err := catalog.ReadFile(filepath.Join(directory, c.name), 0)
		texttest.AssertContains(t, fmt.Sprint(err), c.expected)
	}
}
