// Package fakecrates is an in-memory cargo registry for tests and benchmarks. It serves a sparse index at /index/, and
// crates that compile.
package fakecrates

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"testing/fstest"
	"time"
)

// Crate is one version to publish. Its library has one constant, VERSION.
type Crate struct {
	Name, Version string
	// Published is omitted from responses if it is zero.
	Published time.Time
	// NoPubtime omits "pubtime" from the index, so that only the API has the time. RawTime replaces "pubtime", to
	// simulate an invalid value.
	NoPubtime bool
	RawTime   string
	Deps      []Dep
	// Payload is added to the archive as a data file. Content, if set, replaces the entire archive.
	Payload, Content []byte
}

// Dep is a dependency on another crate of the registry.
type Dep struct {
	Name string `json:"name"`
	Req  string `json:"req"`
	// Kind is "normal", which is the default, "build" or "dev".
	Kind     string `json:"kind"`
	Optional bool   `json:"optional"`
}

// Options disables features, to simulate a minimal registry.
type Options struct {
	// NoAPI omits "api" from config.json.
	NoAPI bool
}

// Registry is an http.Handler. It is safe for concurrent use.
type Registry struct {
	mu       sync.Mutex
	options  Options
	versions map[string][]*storedCrate // by lower-case name
	rendered map[string]response       // index files, by lower-case name
	files    map[string][]byte         // by path
}

type storedCrate struct {
	Crate
	checksum string
	yanked   bool
}

// New returns an empty registry.
func New() *Registry {
	return &Registry{versions: map[string][]*storedCrate{}, rendered: map[string]response{}, files: map[string][]byte{}}
}

// SetOptions replaces the registry's options.
func (r *Registry) SetOptions(options Options) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.options = options
}

// PublishCrate adds c and returns its archive. It replaces an existing crate of the same version.
func (r *Registry) PublishCrate(c Crate) []byte {
	if c.Content == nil {
		c.Content = c.buildArchive()
	}
	version := &storedCrate{Crate: c, checksum: computeSHA256(c.Content)}
	r.updateVersions(c.Name, c.Version, func(versions []*storedCrate, index int) []*storedCrate {
		r.files["/crates/"+c.Name+"/"+c.Version+"/download"] = c.Content
		if index < 0 {
			return append(versions, version)
		}
		return slices.Replace(versions, index, index+1, version)
	})
	return c.Content
}

// SetYanked sets the yanked flag of a published version.
func (r *Registry) SetYanked(name, version string, yanked bool) {
	r.updateVersions(name, version, func(versions []*storedCrate, index int) []*storedCrate {
		versions[index].yanked = yanked
		return versions
	})
}

// RemoveVersion removes a published version from the index. A crate with no versions returns 404.
func (r *Registry) RemoveVersion(name, version string) {
	r.updateVersions(name, version, func(versions []*storedCrate, index int) []*storedCrate {
		return slices.Delete(versions, index, index+1)
	})
}

// updateVersions replaces a crate's versions with the result of edit, which receives the index of version, or -1.
func (r *Registry) updateVersions(name, version string, edit func(versions []*storedCrate, index int) []*storedCrate) {
	r.mu.Lock()
	defer r.mu.Unlock()
	name = strings.ToLower(name)
	r.versions[name] = edit(r.versions[name], slices.IndexFunc(r.versions[name], func(v *storedCrate) bool { return v.Version == version }))
	delete(r.rendered, name)
}

func (c Crate) buildArchive() []byte {
	manifest := fmt.Appendf(nil, "[package]\nname = %q\nversion = %q\nedition = \"2021\"\n", c.Name, c.Version)
	for _, dep := range c.Deps {
		table := strings.TrimPrefix(cmp.Or(dep.Kind, "normal")+"-dependencies", "normal-")
		manifest = fmt.Appendf(manifest, "\n[%s.%s]\nversion = %q\noptional = %t\n", table, dep.Name, dep.Req, dep.Optional)
	}
	root := c.Name + "-" + c.Version
	var archive bytes.Buffer
	compressor := gzip.NewWriter(&archive)
	w := tar.NewWriter(compressor)
	panicOnError(w.AddFS(fstest.MapFS{
		root:                  {Mode: 0o755 | fs.ModeDir},
		root + "/Cargo.toml":  {Mode: 0o644, Data: manifest},
		root + "/payload.bin": {Mode: 0o644, Data: c.Payload},
		root + "/src":         {Mode: 0o755 | fs.ModeDir},
		root + "/src/lib.rs":  {Mode: 0o644, Data: fmt.Appendf(nil, "pub const VERSION: &str = %q;\n", c.Version)},
	}))
	panicOnError(w.Close())
	panicOnError(compressor.Close())
	return archive.Bytes()
}

func computeSHA256(content []byte) string { return fmt.Sprintf("%x", sha256.Sum256(content)) }

// panicOnError checks in-memory writes, which fail only through a bug in this package.
func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}
