package content_test

import (
	"bytes"
	"flag"
	"os"
	"path/filepath"
	"testing"

	"offing/registry"
	"offing/registry/inspect/content"
)

var archiveDirectory = flag.String("archives", "", "directory with the .tgz, .whl and .crate files that BenchmarkScan reads")

// BenchmarkScan reports the unpacked bytes that one goroutine scans per second.
func BenchmarkScan(b *testing.B) {
	for extension, f := range map[string]format{"tgz": tarball, "whl": wheel, "crate": crate} {
		b.Run(extension, func(b *testing.B) {
			paths, err := filepath.Glob(filepath.Join(*archiveDirectory, "*."+extension))
			if err != nil || len(paths) == 0 {
				b.Skipf("pass -archives DIRECTORY with .%s files", extension)
			}
			archives := make([][]byte, len(paths))
			for i, path := range paths {
				if archives[i], err = os.ReadFile(path); err != nil {
					b.Fatal(err)
				}
			}
			for b.Loop() {
				var unpackedSize int64
				for _, data := range archives {
					facts, err := content.Scan(b.Context(), f.descriptor, registry.File{Name: f.fileName}, bytes.NewReader(data), int64(len(data)))
					if err != nil {
						b.Fatal(err)
					}
					unpackedSize += facts.Size
				}
				b.SetBytes(unpackedSize)
			}
		})
	}
}
