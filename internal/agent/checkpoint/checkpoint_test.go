//go:build linux || darwin

package checkpoint_test

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"offing/internal/agent/checkpoint"
)

type fixture struct {
	t    *testing.T
	opts *checkpoint.Options
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	return &fixture{t, &checkpoint.Options{
		StoreDir: filepath.Join(t.TempDir(), "store"), Roots: []string{t.TempDir()}, Messages: io.Discard,
		IsTemporary: func(string) bool { return false },
	}}
}

func (f *fixture) assertNoError(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f *fixture) getPath(name string) string { return filepath.Join(f.opts.Roots[0], name) }

func (f *fixture) writeFile(name, text string) {
	f.assertNoError(errors.Join(os.MkdirAll(filepath.Dir(f.getPath(name)), 0o755), os.WriteFile(f.getPath(name), []byte(text), 0o644)))
}

func (f *fixture) createCheckpoint(id string, age time.Duration) {
	f.assertNoError(checkpoint.SaveWorkspace(f.t.Context(), f.opts, id))
	f.assertNoError(os.Chtimes(filepath.Join(f.opts.StoreDir, id+".checkpoint"), time.Time{}, time.Now().Add(-age)))
}

func (f *fixture) assertRestored(id, name, expected string) {
	f.t.Helper()
	_, err := checkpoint.RestoreWorkspace(f.t.Context(), f.opts, id, "backup-"+id)
	if actual, _ := os.ReadFile(f.getPath(name)); err != nil || string(actual) != expected {
		f.t.Errorf("%s in %s = %.20q, expected %.20q; error = %v", name, id, actual, expected, err)
	}
}

func (f *fixture) assertStoreFiles(pattern, expected string) {
	f.t.Helper()
	paths, _ := filepath.Glob(filepath.Join(f.opts.StoreDir, pattern))
	if actual := strings.ReplaceAll(strings.Join(paths, " "), f.opts.StoreDir+"/", ""); actual != expected {
		f.t.Errorf("%s = %q, expected %q", pattern, actual, expected)
	}
}

func TestSaveWorkspace_StoresOnlyChanges(t *testing.T) {
	f := newFixture(t)
	f.writeFile("large", strings.Repeat("x", 100_000))
	f.writeFile("small", "first")
	f.createCheckpoint("a", 0)
	f.createCheckpoint("b", 0)
	f.assertStoreFiles("b.*", "b.checkpoint")

	info, err := os.Stat(f.getPath("small"))
	f.assertNoError(err)
	f.writeFile("small", "other") // The size and the modification time stay the same.
	f.assertNoError(errors.Join(os.Chtimes(f.getPath("small"), time.Time{}, info.ModTime()), os.Rename(f.getPath("large"), f.getPath("moved"))))
	f.createCheckpoint("c", 0)
	if segment, _ := os.ReadFile(filepath.Join(f.opts.StoreDir, "c.segment")); string(segment) != "other" {
		t.Errorf("c.segment = %.20q, expected only the changed file", segment)
	}
	f.assertRestored("b", "small", "first")
	f.assertRestored("c", "small", "other")
}

func TestSaveWorkspace_MissingSegmentIsCopiedAgain(t *testing.T) {
	f := newFixture(t)
	f.writeFile("file", "text")
	f.createCheckpoint("a", 0)
	f.assertNoError(os.Remove(filepath.Join(f.opts.StoreDir, "a.segment")))
	f.createCheckpoint("b", 0)
	f.writeFile("file", "changed")
	f.assertRestored("b", "file", "text")
}

func TestRestore_CorruptSegment(t *testing.T) {
	f := newFixture(t)
	f.writeFile("file", "text")
	f.createCheckpoint("a", 0)
	f.assertNoError(os.WriteFile(filepath.Join(f.opts.StoreDir, "a.segment"), []byte("junk"), 0o600))
	f.writeFile("file", "changed")
	_, err := checkpoint.RestoreWorkspace(t.Context(), f.opts, "a", "backup")
	if actual, _ := os.ReadFile(f.getPath("file")); err == nil || !strings.Contains(err.Error(), "corrupt") || string(actual) != "changed" {
		t.Errorf("file = %q, error = %v", actual, err)
	}
}

func TestRestore_ChangedFileTypes(t *testing.T) {
	f := newFixture(t)
	outside := t.TempDir()
	f.writeFile("dir/file", "text")
	f.writeFile("file", "text")
	f.createCheckpoint("a", 0)
	f.assertNoError(errors.Join(os.RemoveAll(f.getPath("dir")), os.Symlink(outside, f.getPath("dir")), os.Remove(f.getPath("file"))))
	f.writeFile("file/node_modules/omitted", "overwritten")
	f.assertRestored("a", "dir/file", "text")
	if entries, _ := os.ReadDir(outside); len(entries) > 0 {
		t.Errorf("the restore followed a symbolic link: %v", entries)
	}
	f.assertRestored("backup-a", "file/node_modules/omitted", "overwritten")
}

func TestPruneStores_ByAgeAndSize(t *testing.T) {
	const day = 24 * time.Hour
	f := newFixture(t)
	f.writeFile("unchanged", "shared")
	for i, age := range []time.Duration{20 * day, 3 * day, 2 * day, 2 * time.Hour, time.Hour} {
		id := string(rune('a' + i))
		f.writeFile("file", strings.Repeat(id, 100_000))
		f.createCheckpoint(id, age)
	}
	prune := func(maxSize int64, delay time.Duration) {
		f.assertNoError(checkpoint.PruneStores(filepath.Dir(f.opts.StoreDir), 14*day, maxSize, time.Now().Add(delay)))
	}
	prune(1<<30, 0)
	f.assertStoreFiles("*.checkpoint", "b.checkpoint c.checkpoint d.checkpoint e.checkpoint")
	prune(450_000, 2*time.Hour)
	f.assertStoreFiles("*.segment", "a.segment c.segment d.segment e.segment")
	prune(1, 4*time.Hour)
	f.assertStoreFiles("*.checkpoint", "d.checkpoint e.checkpoint")
	f.assertNoError(os.Remove(f.getPath("unchanged")))
	f.assertRestored("d", "unchanged", "shared")
	prune(1<<30, 15*day)
	f.assertStoreFiles("*", "")
}
