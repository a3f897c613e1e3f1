package storage_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"offing/storage"
)

func TestOpen_RefusesMissingOrReplacedStore(t *testing.T) {
	opts := newDirectoryOptions(t)
	opts.StateDir = t.TempDir()
	id := openStore(t, opts).ID
	assertRefused := func(opts storage.Options, texts ...string) {
		t.Helper()
		_, err := storage.Open(t.Context(), opts)
		assertError(t, err, storage.ErrWrongStore, texts...)
	}
	pinned := storage.Options{Location: opts.Location, ID: id}
	openStore(t, pinned)

	assertNoError(t, os.Rename(opts.Location, opts.Location+".moved"))
	assertRefused(opts, id, "To start with a new store", "offing cache recover")
	assertRefused(pinned, "remove storage_id")
	_, err := os.Stat(opts.Location)
	assertError(t, err, fs.ErrNotExist)

	assertNoError(t, os.Mkdir(opts.Location, 0o700)) // An unmounted volume leaves an empty directory.
	assertRefused(opts, "there is none")
	if entries := must(os.ReadDir(opts.Location)); len(entries) > 0 {
		t.Errorf("the mount point contains %v", entries)
	}

	otherID := openStore(t, storage.Options{Location: opts.Location}).ID
	assertRefused(opts, id, otherID)
	assertRefused(pinned, "correct storage_id")
	recovery := opts
	recovery.Mode = storage.Recover
	openStore(t, recovery)
	openStore(t, opts)
}

// Each case is the state that a kill leaves between two writes of the first start on a store with no identity.
func TestOpen_CompletesInterruptedIdentity(t *testing.T) {
	for _, files := range [][]string{{"format"}, {"format", "#tmp/partial"}, {"format", "identity/a"}, {"format", "identity/a", "identity/b"}} {
		opts := storage.Options{Location: t.TempDir(), StateDir: t.TempDir()}
		for _, file := range files {
			path := filepath.Join(opts.Location, file)
			assertNoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
			assertNoError(t, os.WriteFile(path, []byte("1\n"), 0o600))
		}
		s := openStore(t, opts)
		// A replica that started concurrently adds an ID that sorts first.
		assertNoError(t, storage.WriteAll(t.Context(), s.Objects, "identity/0", nil))
		openStore(t, opts)
		assertNoError(t, s.Objects.Delete(t.Context(), "identity/"+s.ID))
		_, err := storage.Open(t.Context(), opts)
		assertError(t, err, storage.ErrWrongStore, s.ID)
	}
}
