package fakepypi

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io/fs"
	"testing/fstest"
)

// buildBackendSource is a PEP 517 backend with no build dependencies. It returns the wheel that the sdist contains.
const buildBackendSource = `import shutil
from typing import Optional


def build_wheel(wheel_directory: str, config_settings: Optional[dict] = None, metadata_directory: Optional[str] = None) -> str:
    shutil.copy(%[1]q, wheel_directory)
    return %[1]q
`

func (f File) formatStem() string { return FormatModuleName(f.Project) + "-" + f.Version }

func (f File) formatWheelName() string { return f.formatStem() + "-" + f.Tag + ".whl" }

func (f File) buildMetadata() []byte {
	text := fmt.Appendf(nil, "Metadata-Version: 2.2\nName: %s\nVersion: %s\n", f.Project, f.Version)
	if f.RequiresPython != "" {
		text = fmt.Appendf(text, "Requires-Python: %s\n", f.RequiresPython)
	}
	for _, requirement := range f.Requires {
		text = fmt.Appendf(text, "Requires-Dist: %s\n", requirement)
	}
	return text
}

func (f File) buildWheel() []byte {
	var archive, record bytes.Buffer
	w := zip.NewWriter(&archive)
	add := func(name string, content []byte) {
		member, err := w.CreateHeader(&zip.FileHeader{Name: name, Method: zip.Deflate})
		panicOnError(err)
		_, err = member.Write(content)
		panicOnError(err)
		sum := sha256.Sum256(content)
		fmt.Fprintf(&record, "%s,sha256=%s,%d\n", name, base64.RawURLEncoding.EncodeToString(sum[:]), len(content))
	}
	info := f.formatStem() + ".dist-info/"
	add(FormatModuleName(f.Project)+"/__init__.py", fmt.Appendf(nil, "__version__: str = %q\n", f.Version))
	add(FormatModuleName(f.Project)+"/payload.bin", f.Payload)
	add(info+"METADATA", f.buildMetadata())
	add(info+"WHEEL", []byte("Wheel-Version: 1.0\nGenerator: fakepypi\nRoot-Is-Purelib: true\nTag: "+f.Tag+"\n"))
	add(info+"RECORD", []byte(record.String()+info+"RECORD,,\n"))
	panicOnError(w.Close())
	return archive.Bytes()
}

func (f File) buildSdist() []byte {
	root := f.formatStem() + "/"
	var archive bytes.Buffer
	compressor := gzip.NewWriter(&archive)
	w := tar.NewWriter(compressor)
	panicOnError(w.AddFS(fstest.MapFS{
		f.formatStem():             {Mode: 0o755 | fs.ModeDir},
		root + "PKG-INFO":          {Mode: 0o644, Data: f.buildMetadata()},
		root + "pyproject.toml":    {Mode: 0o644, Data: []byte("[build-system]\nrequires = []\nbuild-backend = \"backend\"\nbackend-path = [\".\"]\n")},
		root + "backend.py":        {Mode: 0o644, Data: fmt.Appendf(nil, buildBackendSource, f.formatWheelName())},
		root + f.formatWheelName(): {Mode: 0o644, Data: f.buildWheel()},
	}))
	panicOnError(w.Close())
	panicOnError(compressor.Close())
	return archive.Bytes()
}

// panicOnError checks in-memory writes, which fail only through a bug in this package.
func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}
