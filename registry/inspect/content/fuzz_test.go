package content_test

import (
	"bytes"
	"encoding/json/v2"
	"fmt"
	"testing"

	"offing/internal/testutil/alloctest"
	"offing/registry"
	"offing/registry/inspect/content"
)

// maxFactsSize bounds the stored form of content.Facts for any archive, in bytes.
const maxFactsSize = 256 << 10

// checkScan scans data as an archive of f, and checks its allocations against inputSize.
func (f format) checkScan(t *testing.T, data []byte, inputSize, factor int) {
	var facts *content.Facts
	var err error
	alloctest.AssertProportional(t, inputSize, factor, func() {
		facts, err = content.Scan(t.Context(), f.descriptor, registry.File{Name: f.fileName}, bytes.NewReader(data), int64(len(data)))
	})
	if err != nil {
		t.Fatal(err)
	}
	if encoded, err := json.Marshal(facts); err != nil || len(encoded) > maxFactsSize {
		t.Errorf("the facts have %d bytes: %v", len(encoded), err)
	}
	f.formatSignals(facts, nil, &registry.Manifest{})
}

// FuzzArchive mutates the structure of archives. Most tar seeds are uncompressed, because a mutation breaks a checksum.
func FuzzArchive(f *testing.F) {
	sample, manyFiles := files{"a.js": hexIdentifiers, "a.pth": "import a", "build.rs": "mod a;"}, files{}
	for i := range 2000 {
		manyFiles[fmt.Sprint(i, ".rs")] = ""
	}
	f.Add(wheel.buildArchive(sample))
	f.Add(tarball.buildArchive(sample))
	f.Add(crate.baseFiles.Merge(sample).BuildTar("p/"))
	f.Add(manyFiles.BuildTar("p/"))
	f.Add(manyFiles.BuildZip())
	f.Fuzz(func(t *testing.T, data []byte) {
		if bytes.HasPrefix(data, []byte("BZh")) {
			t.Skip("the bzip2 decoder allocates 3.6 MB for any input")
		}
		for _, format := range []format{tarball, wheel, sdist, crate} {
			format.checkScan(t, data, len(data), 16)
		}
	})
}

// FuzzFile mutates the content of each file that is parsed.
func FuzzFile(f *testing.F) {
	targets := []struct {
		format format
		path   string
	}{
		{tarball, "package.json"}, {tarball, "npm-shrinkwrap.json"}, {tarball, "a.js"},
		{wheel, "lib-1.0.dist-info/METADATA"}, {wheel, "a.pth"}, {wheel, "a.py"}, {crate, "Cargo.toml"}, {crate, "build.rs"},
	}
	for i, seed := range []string{
		alloctest.RepeatElement(`{"scripts":{"install":"a"},"dependencies":{`, `"a#":"1",`, `"b":"1"}}`),
		alloctest.RepeatElement(`{"packages":[`, `{"resolved":"#"},`, `{}]}`),
		alloctest.RepeatElement("", "eval(_0x#);\U000e0155", ""),
		alloctest.RepeatElement(coreMetadata, "Requires-Dist: a#\n", ""),
		alloctest.RepeatElement("", "\n", "import a"),
		alloctest.RepeatElement("", "exec(", ""),
		alloctest.RepeatElement(cargoPackage+"build = [", `"#",`, "]"),
		alloctest.RepeatElement("", `mod a#;"#.rs"`, "Command::new"),
	} {
		f.Add(uint8(i), seed)
		f.Add(uint8(i), seed[:100])
	}
	f.Fuzz(func(t *testing.T, index uint8, text string) {
		target := targets[int(index)%len(targets)]
		target.format.checkScan(t, target.format.buildArchive(files{target.path: text}), len(text), 200)
	})
}
