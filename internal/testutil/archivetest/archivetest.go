// Package archivetest builds tar and ZIP archives for tests.
package archivetest

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"io"
	"maps"
	"slices"
	"sync"

	"github.com/klauspost/compress/gzip"
)

// Files maps the path of each file to its content.
type Files map[string]string

// Merge returns a copy of f with the files of overrides added or replaced.
func (f Files) Merge(overrides Files) Files {
	merged := Files{}
	maps.Copy(merged, f)
	maps.Copy(merged, overrides)
	return merged
}

// BuildTar returns an uncompressed tar file of f, sorted by path, with prefix before each path.
func (f Files) BuildTar(prefix string) []byte {
	var output bytes.Buffer
	w := tar.NewWriter(&output)
	for _, path := range slices.Sorted(maps.Keys(f)) {
		panicOnError(w.WriteHeader(&tar.Header{Name: prefix + path, Mode: 0o644, Size: int64(len(f[path]))}))
		_, err := io.WriteString(w, f[path])
		panicOnError(err)
	}
	panicOnError(w.Close())
	return output.Bytes()
}

// BuildTarGzip returns the result of BuildTar, compressed.
func (f Files) BuildTarGzip(prefix string) []byte { return CompressGzip(f.BuildTar(prefix)) }

// BuildZip returns a ZIP file of f, sorted by path.
func (f Files) BuildZip() []byte {
	var output bytes.Buffer
	w := zip.NewWriter(&output)
	for _, path := range slices.Sorted(maps.Keys(f)) {
		entry, err := w.Create(path)
		panicOnError(err)
		_, err = io.WriteString(entry, f[path])
		panicOnError(err)
	}
	panicOnError(w.Close())
	return output.Bytes()
}

var compressors = sync.Pool{New: func() any {
	w, _ := gzip.NewWriterLevel(nil, gzip.BestSpeed) // The level is valid.
	return w
}}

// CompressGzip returns data as one gzip member.
func CompressGzip(data []byte) []byte {
	var output bytes.Buffer
	w := compressors.Get().(*gzip.Writer)
	defer compressors.Put(w)
	w.Reset(&output)
	_, _ = w.Write(data) // Close repeats any error.
	panicOnError(w.Close())
	return output.Bytes()
}

// panicOnError checks in-memory writes, which fail only for an invalid path.
func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}
