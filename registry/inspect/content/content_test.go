package content_test

import (
	"bytes"
	"encoding/json/v2"
	"fmt"
	"slices"
	"strings"
	"testing"

	"offing/crates"
	"offing/internal/testutil/archivetest"
	"offing/npm"
	"offing/pypi"
	"offing/registry"
	"offing/registry/inspect/content"
)

type files = archivetest.Files

// format is one kind of archive, of the release lib 1.0.0.
type format struct {
	descriptor *registry.Descriptor
	fileName   string
	// baseFiles are in every archive, unless a test replaces them.
	baseFiles files
}

const (
	coreMetadata = "Metadata-Version: 2.4\nName: Lib\nVersion: 1.0\n"
	cargoPackage = "[package]\nname = \"lib\"\nversion = \"1.0.0\"\n"
)

var (
	tarball = format{npm.Protocol, "1.0.0", files{"package.json": `{"name":"lib","version":"1.0.0"}`}}
	wheel   = format{pypi.Protocol, "lib-1.0-py3-none-any.whl", files{"lib-1.0.dist-info/METADATA": coreMetadata}}
	sdist   = format{pypi.Protocol, "lib-1.0.tar.gz", files{"PKG-INFO": coreMetadata}}
	crate   = format{crates.Protocol, "1.0.0", files{"Cargo.toml": cargoPackage}}
)

func (f format) buildArchive(extraFiles files) []byte {
	if strings.HasSuffix(f.fileName, ".whl") {
		return f.baseFiles.Merge(extraFiles).BuildZip()
	}
	return f.baseFiles.Merge(extraFiles).BuildTarGzip("lib-1.0.0/")
}

// scanArchive returns the facts of data as they are loaded from the store.
func (f format) scanArchive(t *testing.T, data []byte) *content.Facts {
	t.Helper()
	facts, err := content.Scan(t.Context(), f.descriptor, registry.File{Name: f.fileName}, bytes.NewReader(data), int64(len(data)))
	if err != nil {
		t.Fatal(err)
	}
	var decoded content.Facts
	encoded, err := json.Marshal(facts)
	if err == nil {
		err = json.Unmarshal(encoded, &decoded)
	}
	if err != nil {
		t.Fatal(err)
	}
	return &decoded
}

// formatSignals returns the signals of facts as "ID FILE:LINE", separated by commas.
func (f format) formatSignals(facts, baseline *content.Facts, declared *registry.Manifest) string {
	var texts []string
	for _, s := range content.Compare(content.Release{Descriptor: f.descriptor, Name: "lib", Version: "1.0.0", Facts: facts, Baseline: baseline, Declared: declared}) {
		texts = append(texts, fmt.Sprintf("%s %s:%d", s.ID, s.File, s.Line))
	}
	return strings.Join(texts, ", ")
}

var (
	hexIdentifiers = strings.Repeat("var _0x3f2a=a0_0x1b2c3d;", 10)
	elfHeader      = "\x7fELF" + strings.Repeat("\x00", 60)
)

func TestCompare_SignalsAppearOnlyOnce(t *testing.T) {
	for name, c := range map[string]struct {
		format   format
		files    files
		expected string
	}{
		"install script":        {tarball, files{"package.json": "\ufeff{\"scripts\":{\n\"test\":\"t\",\n\"post\\u0069nstall\":\"node a\"}}"}, "install-script package.json:3"},
		"other script":          {tarball, files{"package.json": `{"scripts":{"prepare":"tsc","install":""}}`}, ""},
		"binding.gyp":           {tarball, files{"Binding.gyp": "{}"}, "install-script Binding.gyp:0"},
		"nested binding.gyp":    {tarball, files{"test/binding.gyp": "{}", "node_modules/a/test/binding.gyp": "{}"}, ""},
		"bundled script":        {tarball, files{"node_modules/@s/a/package.json": `{"scripts":{"install":"x"}}`}, "install-script node_modules/@s/a/package.json:1"},
		"shrinkwrap URL":        {tarball, files{"npm-shrinkwrap.json": "{\"packages\":{\"a\":{\n\"resolved\":\"https://other.test/a.tgz\"}}}"}, "remote-dependency npm-shrinkwrap.json:2"},
		"ordinary shrinkwrap":   {tarball, files{"npm-shrinkwrap.json": `{"packages":{"a":{"version":"1.0.0","resolved":"` + npm.Protocol.GetDefaultUpstream() + `/a/-/a-1.0.0.tgz"}}}`}, ""},
		"hex identifiers":       {tarball, files{"a.js": "\n" + hexIdentifiers}, "obfuscation a.js:2"},
		"in a data file":        {tarball, files{"a.dat": hexIdentifiers}, "obfuscation a.dat:1"},
		"after a NUL":           {tarball, files{"a.js": "MZ/*\x00*/" + hexIdentifiers}, "obfuscation a.js:1"},
		"hex constants":         {tarball, files{"a.js": strings.Repeat("register_0x1f00, 0x1f00, _0xFF, ", 30)}, ""},
		"eval of atob":          {tarball, files{"a.mjs": `globalThis.eval(atob("MQ=="))`}, "obfuscation a.mjs:1"},
		"Function of a buffer":  {tarball, files{"bin/a": "#!/usr/bin/env node\nnew Function('require', Buffer.from(a, 'base64').toString())"}, "obfuscation bin/a:2"},
		"ordinary eval":         {tarball, files{"a.js": `eval(source); atob(a); Function("return this")(); retrieval(atob(a)); eval("f('base64')")`}, ""},
		"white space":           {tarball, files{"a.js": "f();" + strings.Repeat(" ", 2000) + "g()"}, "obfuscation a.js:1"},
		"aligned comment":       {tarball, files{"a.js": "// | f()" + strings.Repeat(" ", 300) + "|"}, ""},
		"invisible characters":  {tarball, files{"a.js": "f(`" + strings.Repeat("\U000e0155", 40) + "`)"}, "obfuscation a.js:1"},
		"emoji flag":            {tarball, files{"a.js": "'🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f'"}, ""},
		"ELF file":              {tarball, files{"a.node": elfHeader}, "native-executable a.node:0"},
		"PE file":               {tarball, files{"a.txt": "MZ" + strings.Repeat("\x00", 58) + "\x40\x00\x00\x00PE\x00\x00"}, "native-executable a.txt:0"},
		"large ELF file":        {tarball, files{"a.node": elfHeader + strings.Repeat("\x00", 600_000)}, "native-executable a.node:0"},
		"Java class":            {tarball, files{"A.class": "\xca\xfe\xba\xbe\x00\x00\x00\x41" + strings.Repeat("\x00", 60)}, ""},
		"size jump":             {tarball, files{"a.js": strings.Repeat("f();\n", 110_000)}, "size-jump :0"},
		"duplicate path":        {tarball, files{"a.js": "1", "./a.js": "2"}, "ambiguous-archive a.js:0"},
		".pth import":           {wheel, files{"a.pth": "# comment\nlib\fimport os\n"}, "startup-code a.pth:2"},
		".pth in purelib":       {wheel, files{"lib-1.0.data/purelib/a.pth": "\ufeffimport\tos"}, "startup-code lib-1.0.data/purelib/a.pth:1"},
		".pth without code":     {wheel, files{"a.pth": "imports\n# import os", "lib/model.pth": "import os"}, ""},
		".start file":           {wheel, files{"a.start": "# comment\nlib:main"}, "startup-code a.start:2"},
		"sitecustomize":         {wheel, files{"sitecustomize/__init__.py": "f()"}, "startup-code sitecustomize/__init__.py:1"},
		".pth in an sdist":      {sdist, files{"src/a.pth": "import os"}, "startup-code src/a.pth:1"},
		"two .dist-info":        {wheel, files{"a-1.dist-info/METADATA": coreMetadata}, "ambiguous-archive lib-1.0.dist-info/METADATA:0"},
		"vendored .dist-info":   {wheel, files{"lib/a-1.dist-info/METADATA": "Name: a\n"}, ""},
		"exec of b64decode":     {sdist, files{"setup.py": "\nexec (\n  base64.b64decode(a))"}, "obfuscation setup.py:2"},
		"exec of a blob":        {wheel, files{"a.py": "exec((_)(b'" + strings.Repeat("QUJD", 50) + "'))"}, "obfuscation a.py:1"},
		"encoded Python source": {wheel, files{"a.py": `source = "aW1wb3J0IG9z"`}, "obfuscation a.py:1"},
		"ordinary exec":         {wheel, files{"a.py": "exec(source); b64decode(a); model.eval(a[::-1]); literal_eval(b64decode(a))"}, ""},
		"build.rs process":      {crate, files{"build.rs": "fn main() {\n Command::new(\"sh\");\n}"}, "build-script build.rs:2"},
		"build.rs module":       {crate, files{"build.rs": "mod a;", "a/mod.rs": `include!("../src/b.rs");`, "src/b.rs": "TcpStream::connect(a)"}, "build-script src/b.rs:1"},
		"renamed build script":  {crate, files{"Cargo.toml": cargoPackage + `build = "./x/y.rs"`, "x/y.rs": "ureq::get(a)"}, "build-script x/y.rs:1"},
		"script without .rs":    {crate, files{"Cargo.toml": cargoPackage + `build = "y.txt"`, "y.txt": "ureq::get(a)"}, "incomplete-scan y.txt:0"},
		"disabled build script": {crate, files{"Cargo.toml": cargoPackage + "build = false", "build.rs": "Command::new(a)"}, ""},
		"passive build script":  {crate, files{"build.rs": "// Command::new(a)\nfn main() {}", "src/lib.rs": "Command::new(a)"}, ""},
		"compiler probe":        {crate, files{"build.rs": `Command::new(env::var("RUSTC")?).arg("--version")`}, ""},
		"procedural macro":      {crate, files{"Cargo.toml": cargoPackage + "[lib]\nproc-macro = true", "src/lib.rs": "pub mod a;", "src/a.rs": "mod b;", "src/a/b.rs": "Command::new(a)"}, "build-script src/a/b.rs:1"},
		"invalid Cargo.toml":    {crate, files{"Cargo.toml": "["}, "incomplete-scan Cargo.toml:0"},
	} {
		t.Run(name, func(t *testing.T) {
			facts, baseline := c.format.scanArchive(t, c.format.buildArchive(c.files)), c.format.scanArchive(t, c.format.buildArchive(nil))
			if actual := c.format.formatSignals(facts, baseline, nil); actual != c.expected {
				t.Errorf("got %q, expected %q", actual, c.expected)
			}
			if actual := c.format.formatSignals(facts, facts, nil); actual != "" {
				t.Errorf("got %q, although the baseline has the same content", actual)
			}
			if actual, expected := c.format.formatSignals(facts, nil, nil), strings.TrimSuffix(c.expected, "size-jump :0"); actual != expected || content.NeedsBaseline(facts) != (expected != "") {
				t.Errorf("got %q without a baseline, expected %q; NeedsBaseline is %t", actual, expected, content.NeedsBaseline(facts))
			}
		})
	}
}

func TestCompare_BaselineExcusesOnlyItsOwnFindings(t *testing.T) {
	for name, c := range map[string]struct {
		format            format
		baseline, release files
		expected          string
	}{
		"renamed bundle":     {tarball, files{"a-1f.js": hexIdentifiers}, files{"a-2e.js": hexIdentifiers}, ""},
		"second file":        {tarball, files{"a.js": hexIdentifiers, "c.js": hexIdentifiers}, files{"a.js": hexIdentifiers, "b.js": hexIdentifiers, "c.js": hexIdentifiers}, "obfuscation b.js:1"},
		"gyp beside a hook":  {tarball, files{"package.json": `{"scripts":{"postinstall":"a"}}`}, files{"package.json": `{"scripts":{"postinstall":"a"}}`, "binding.gyp": ""}, "install-script binding.gyp:0"},
		"probe to process":   {crate, files{"build.rs": "Command::new(rustc)"}, files{"build.rs": "Command::new(rustc)\nCommand::new(\"sh\") // rustc"}, "build-script build.rs:2"},
		"process to network": {crate, files{"build.rs": "Command::new(a)"}, files{"build.rs": "Command::new(a)\nreqwest::get(a)"}, "build-script build.rs:2"},
	} {
		facts, baseline := c.format.scanArchive(t, c.format.buildArchive(c.release)), c.format.scanArchive(t, c.format.buildArchive(c.baseline))
		if actual := c.format.formatSignals(facts, baseline, nil); actual != c.expected {
			t.Errorf("%s: got %q, expected %q", name, actual, c.expected)
		}
	}
}

func TestCompare_ExtensionModuleNeedsBaseline(t *testing.T) {
	facts := wheel.scanArchive(t, wheel.buildArchive(files{"a.abi3.so": elfHeader}))
	if first, later := wheel.formatSignals(facts, nil, nil), wheel.formatSignals(facts, &content.Facts{}, nil); first != "" || later != "native-executable a.abi3.so:0" {
		t.Errorf("got %q for a first release and %q for a later one", first, later)
	}
}

func TestCompare_ManifestMismatch(t *testing.T) {
	const mismatch = "manifest-mismatch package.json:0"
	declared := registry.Manifest{Dependencies: []registry.Dependency{{Name: "a"}}}
	for manifest, expected := range map[string]string{
		`{"name":"lib","version":"v1.0.0","dependencies":{"alias":"npm:a@1"},"devDependencies":{"b":"1"}}`: "",
		`{"name":"other","dependencies":{"a":"1"}}`:                                                        mismatch,
		`{"version":"1.0.1","dependencies":{"a":"1"}}`:                                                     mismatch,
		`{"dependencies":{"a":"1"},"optionalDependencies":{"b":"1"}}`:                                      mismatch,
		`{"dependencies":{"a":"npm:b@1"}}`:                                                                 mismatch,
		`{}`:                                                                                               mismatch,
		`{"dependencies":{"a":"1"},"scripts":{"preinstall":"x"}}`:                                          mismatch,
	} {
		facts := tarball.scanArchive(t, tarball.buildArchive(files{"package.json": manifest}))
		if actual := tarball.formatSignals(facts, facts, &declared); actual != expected {
			t.Errorf("%s: got %q, expected %q", manifest, actual, expected)
		}
	}
	// The Python index lists no dependencies, so the archive's are no mismatch.
	facts := wheel.scanArchive(t, wheel.buildArchive(files{"lib-1.0.dist-info/METADATA": coreMetadata + "Requires-Dist: B_c>=1\nRequires-Dist: d; extra == 'x'\n"}))
	if actual := wheel.formatSignals(facts, nil, &registry.Manifest{}); actual != "" || !slices.Equal(facts.Dependencies, []string{"b-c"}) {
		t.Errorf("got %q and the dependencies %q", actual, facts.Dependencies)
	}
}

func TestScan_PaddingHidesNothing(t *testing.T) {
	const payload = "eval(atob(a))"
	// The payload crosses each offset near the first two window boundaries, and lies deep in a large file.
	offsets := []int{4 << 20}
	for _, boundary := range []int{65_024, 65_536, 129_536, 130_048} {
		for offset := boundary - len(payload); offset <= boundary; offset += 2 {
			offsets = append(offsets, offset)
		}
	}
	for _, offset := range offsets {
		data := tarball.baseFiles.Merge(files{"a.js": strings.Repeat("\n", offset) + payload + strings.Repeat("\n", 1000)}).BuildTar("p/")
		if actual, expected := tarball.formatSignals(tarball.scanArchive(t, data), nil, nil), fmt.Sprint("obfuscation a.js:", offset+1); actual != expected {
			t.Errorf("got %q, expected %q", actual, expected)
		}
	}

	paddedManifest := files{"package.json": strings.Repeat(" ", 4<<20) + `{"scripts":{"install":"x"}}`}.BuildTar("p/")
	// The header of this archive declares a file of 8 GiB.
	oversized := files{"a": ""}.BuildTar("p/")
	copy(oversized[124:], "77777777777")
	copy(oversized[148:], "        ")
	checksum := 0
	for _, c := range oversized[:512] {
		checksum += int(c)
	}
	copy(oversized[148:], fmt.Sprintf("%06o\x00", checksum))
	var previous *content.Facts
	for _, data := range [][]byte{paddedManifest, oversized, []byte("not an archive")} {
		facts := tarball.scanArchive(t, data)
		if actual := tarball.formatSignals(facts, previous, nil); !strings.HasPrefix(actual, "incomplete-scan ") || tarball.formatSignals(facts, facts, nil) != "" {
			t.Errorf("got %q, expected a signal unless the baseline has the same limitation", actual)
		}
		previous = facts
	}
}

func TestScan_EvidenceIsPrintable(t *testing.T) {
	facts := wheel.scanArchive(t, wheel.buildArchive(files{"\xff\u202e.pth": "import a\x1b[2J" + strings.Repeat("é", 1000)}))
	if finding := facts.Findings[0]; finding.File != `\xff\u202e.pth` || !strings.HasPrefix(finding.Excerpt, `import a\x1b[2Jé`) || len(finding.Excerpt) > 80 {
		t.Errorf("got %+v", finding)
	}
}

func TestSelectBaselineFile(t *testing.T) {
	var candidates []registry.File
	for _, suffix := range []string{".tar.gz", "-cp313-cp313-win_amd64.whl", "-cp313-cp313-musllinux_1_2_x86_64.whl", "-cp312-cp312-manylinux2014_x86_64.whl", "-cp313-cp313-manylinux2014_aarch64.whl", "-cp313-cp313-manylinux2014_x86_64.whl"} {
		candidates = append(candidates, registry.File{Name: "lib-1" + suffix})
	}
	for name, expected := range map[string]int{"lib-2.tar.gz": 0, "lib-2-cp314-cp314-win_amd64.whl": 1, "lib-2-cp313-cp313-manylinux_2_28_x86_64.whl": 5} {
		if actual := content.SelectBaselineFile(pypi.Protocol, registry.File{Name: name}, candidates); actual != expected {
			t.Errorf("%s: got candidate %d, expected %d", name, actual, expected)
		}
	}
}
