// Package fakego is an in-memory Go module proxy for tests and benchmarks, with a signed checksum database and an index
// feed. Its modules compile.
package fakego

import (
	"archive/zip"
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/mod/module"
	"golang.org/x/mod/sumdb"
	"golang.org/x/mod/sumdb/dirhash"
	"golang.org/x/mod/sumdb/note"
)

// SumDBName is the name of the checksum database.
const SumDBName = "sum.test"

// Module is one version to publish. Its package is called lib, and has one constant, Version.
type Module struct {
	Path, Version string
	// Cached is when the proxy first fetched the version. If it is zero, the feed omits the version, and the checksum
	// database logs it on its first lookup. The log is append-only, so after the first request it cannot be in the past.
	Cached time.Time
	// Committed is the time in the .info file. It defaults to Cached.
	Committed time.Time
	// Directives are appended to go.mod.
	Directives string
	// Files are added to the archive, by path relative to the module's root.
	Files map[string][]byte
	// GoMod and Zip, if set, replace the generated files.
	GoMod, Zip []byte
}

// Proxy is an http.Handler. It is safe for concurrent use.
type Proxy struct {
	// VerifierKey is the key of the checksum database, in the syntax of GOSUMDB.
	VerifierKey string

	now func() time.Time
	log *sumdb.TestServer
	// sums maps each module.Version to its go.sum lines.
	sums sync.Map

	mu      sync.Mutex
	modules map[string]map[string]*Module // by path and version
	queries map[module.Version]string
	// pending entries move to feed, and into the log, at the first request after their time.
	pending, feed []feedEntry
	hasRequest    bool
}

type feedEntry struct {
	Path, Version string
	Timestamp     time.Time
}

// New returns an empty proxy whose clock is now.
func New(now func() time.Time) *Proxy {
	signerKey, verifierKey, err := note.GenerateKey(rand.Reader, SumDBName)
	panicOnError(err)
	p := &Proxy{VerifierKey: verifierKey, now: now, modules: map[string]map[string]*Module{}, queries: map[module.Version]string{}}
	p.log = sumdb.NewTestServer(signerKey, func(path, version string) ([]byte, error) {
		if sums, ok := p.sums.Load(module.Version{Path: path, Version: version}); ok {
			return sums.([]byte), nil
		}
		return nil, fs.ErrNotExist
	})
	return p
}

// GetSettings returns the keys of the [go] section for the proxy at rootURL, which has no trailing slash.
func (p *Proxy) GetSettings(rootURL string) map[string]string {
	return map[string]string{"upstream": rootURL, "index": rootURL + "/index", "sumdb": p.VerifierKey + " " + rootURL + "/sumdb/" + SumDBName}
}

// FormatConfig returns GetSettings as top-level TOML keys.
func (p *Proxy) FormatConfig(rootURL string) (text string) {
	for key, value := range p.GetSettings(rootURL) {
		text += fmt.Sprintf("go.%s = %q\n", key, value)
	}
	return text
}

// PublishModule adds m, and returns it with its defaults and its effective Cached time. It replaces the files of an
// existing version, but not a record that the checksum database has already logged.
func (p *Proxy) PublishModule(m Module) Module {
	m.buildFiles()
	p.sums.Store(module.Version{Path: m.Path, Version: m.Version}, []byte(m.FormatSums()))
	p.mu.Lock()
	defer p.mu.Unlock()
	if now := p.now(); p.hasRequest && !m.Cached.IsZero() && m.Cached.Before(now) {
		m.Cached = now
	}
	if m.Committed = cmp.Or(m.Committed, m.Cached); p.modules[m.Path] == nil {
		p.modules[m.Path] = map[string]*Module{}
	}
	if p.modules[m.Path][m.Version] == nil && !m.Cached.IsZero() {
		p.pending = append(p.pending, feedEntry{m.Path, m.Version, m.Cached})
		p.addUnrelatedEntry(m.Cached.Truncate(time.Hour).Add(time.Hour))
	}
	p.modules[m.Path][m.Version] = new(m)
	return m
}

// addUnrelatedEntry adds another module to the feed at the given time, in place of the public feed's continuous traffic.
func (p *Proxy) addUnrelatedEntry(at time.Time) {
	m := module.Version{Path: "unrelated.test/lib", Version: fmt.Sprintf("v0.0.%d", at.Unix())}
	if _, exists := p.sums.LoadOrStore(m, fmt.Appendf(nil, "%s %s h1:AA==\n%[1]s %[2]s/go.mod h1:AA==\n", m.Path, m.Version)); !exists {
		p.pending = append(p.pending, feedEntry{m.Path, m.Version, at})
	}
}

// RemoveVersion removes a version from the proxy. The checksum database keeps its record.
func (p *Proxy) RemoveVersion(path, version string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.modules[path], version)
}

// SetQuery makes query, such as a branch, resolve to a published version.
func (p *Proxy) SetQuery(path, query, version string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.queries[module.Version{Path: path, Version: query}] = version
}

// logDueEntries appends the pending entries whose time has come. The caller holds p.mu.
func (p *Proxy) logDueEntries() {
	p.hasRequest = true
	slices.SortStableFunc(p.pending, func(a, b feedEntry) int { return a.Timestamp.Compare(b.Timestamp) })
	for len(p.pending) > 0 && !p.pending[0].Timestamp.After(p.now()) {
		entry := p.pending[0]
		_, err := p.log.Lookup(context.Background(), module.Version{Path: entry.Path, Version: entry.Version})
		panicOnError(err)
		p.feed, p.pending = append(p.feed, entry), p.pending[1:]
	}
}

func (m *Module) buildFiles() {
	if m.GoMod == nil {
		m.GoMod = fmt.Appendf(nil, "module %s\n\ngo 1.21\n\n%s\n", m.Path, m.Directives)
	}
	if m.Zip != nil {
		return
	}
	files := map[string][]byte{"go.mod": m.GoMod, "lib.go": fmt.Appendf(nil, "package lib\n\nconst Version = %q\n", m.Version)}
	maps.Copy(files, m.Files)
	var archive bytes.Buffer
	writer := zip.NewWriter(&archive)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		file, err := writer.CreateHeader(&zip.FileHeader{Name: m.Path + "@" + m.Version + "/" + name, Method: zip.Store})
		panicOnError(err)
		_, err = file.Write(files[name])
		panicOnError(err)
	}
	panicOnError(writer.Close())
	m.Zip = archive.Bytes()
}

// FormatSums returns the go.sum lines of a result of PublishModule.
func (m *Module) FormatSums() string {
	archive, err := zip.NewReader(bytes.NewReader(m.Zip), int64(len(m.Zip)))
	panicOnError(err)
	filesByName := map[string]*zip.File{}
	for _, file := range archive.File {
		filesByName[file.Name] = file
	}
	zipHash, err := dirhash.Hash1(slices.Collect(maps.Keys(filesByName)), func(name string) (io.ReadCloser, error) { return filesByName[name].Open() })
	panicOnError(err)
	modHash, err := dirhash.Hash1([]string{"go.mod"}, func(string) (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(m.GoMod)), nil })
	panicOnError(err)
	return fmt.Sprintf("%s %s %s\n%[1]s %[2]s/go.mod %[4]s\n", m.Path, m.Version, zipHash, modHash)
}

// panicOnError checks in-memory operations, which fail only through a bug in a test or in this package.
func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}
