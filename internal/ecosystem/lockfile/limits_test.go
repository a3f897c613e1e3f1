package lockfile_test

import (
	"fmt"
	"strings"
	"testing"
)

func repeatNumbered(format string, count int) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, format, i)
	}
	return text.String()
}

func TestReadFile_RefusesInputThatNeedsExcessiveResources(t *testing.T) {
	t.Parallel()
	for _, c := range [][3]string{
		{"bun.lock", `{"a": ` + strings.Repeat("[", 100_000), "exceeded max depth"},
		{"pnpm-lock.yaml", "a: [" + strings.Repeat("1,", 1<<20) + "]", "YAML elements"},
		{"yarn.lock", "__metadata:\n" + strings.Repeat("- ", 1<<20), "YAML elements"},
		{"uv.lock", "a=[" + strings.Repeat("1,", 1<<21+1) + "]", "list elements"},
		{"uv.lock", repeatNumbered("k%d=1\n", 25_000), "TOML keys"},
		{"poetry.lock", "a={" + repeatNumbered("k%d=1,", 25_000) + "z=1}", "TOML keys"},
		{"Cargo.lock", repeatNumbered("k%d=1\n", 15_000) + strings.Repeat("[[package]]\n", 10_000), "TOML keys"},
		{"requirements.txt", repeatNumbered("-f d%d\n", 100), "64 indexes"},
	} {
		if _, err := catalog.ReadFile(writeFile(t, t.TempDir(), c[0], c[1]), 0); err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s: error is %v, expected it to contain %q", c[0], err, c[2])
		}
	}
	// The limit is not on the total number of keys.
	text := repeatNumbered("[[package]]\nname='p%d'\nversion='1'\n", 9_000) + "[metadata]"
	if f, err := catalog.ReadFile(writeFile(t, t.TempDir(), "poetry.lock", text), 0); err != nil || len(f.Entries) != 9_000 {
		t.Errorf("a file of 9,000 packages: %v", err)
	}
}
