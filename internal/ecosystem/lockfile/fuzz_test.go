package lockfile_test

import (
	"bytes"
	"os"
	"path"
	"path/filepath"
	"slices"
	"testing"

	"offing/internal/ecosystem/lockfile"

	"github.com/rogpeppe/go-internal/txtar"
)

func FuzzReadFile(f *testing.F) {
	archive, err := txtar.ParseFile("testdata/formats.txtar")
	if err != nil {
		f.Fatal(err)
	}
	var names []string
	for _, file := range archive.Files {
		if name := path.Base(file.Name); name != "expected" && name != "Cargo.toml" && name != "package.json" {
			f.Add(uint(len(names)), file.Data)
			names = append(names, path.Base(file.Name))
		}
	}
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, nameIndex uint, data []byte) {
		name := filepath.Join(dir, names[nameIndex%uint(len(names))])
		if err := os.WriteFile(name, data, 0o600); err != nil {
			t.Fatal(err)
		}
		defer os.Remove(name)
		file, err := catalog.ReadFile(name, 0)
		if err != nil {
			return
		}
		lineCount := bytes.Count(data, []byte("\n")) + bytes.Count(data, []byte("\r")) + 1
		if i := slices.IndexFunc(file.Entries, func(e lockfile.Entry) bool { return e.Line < 0 || e.Line > lineCount }); i >= 0 {
			t.Errorf("the file has %d lines, but an entry is %+v", lineCount, file.Entries[i])
		}
	})
}
