// Package fakenpm is an in-memory npm registry for tests and benchmarks. It serves installable tarballs, and shares no
// code with the mirror.
package fakenpm

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/sha1" //nolint:gosec // npm's shasum.
	"crypto/sha512"
	"encoding/base64"
	"encoding/hex"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
)

// Release is a version to publish. Its module exports the string "name@version".
type Release struct {
	Name, Version string
	// Published is omitted from the packument if it is zero. RawTime, if set, replaces it.
	Published time.Time
	RawTime   string
	// Tag is the dist-tag to assign to the release. The default is "latest".
	Tag string

	Dependencies, OptionalDependencies, PeerDependencies, Scripts map[string]string
	Deprecated                                                    string
	// Extra holds additional manifest members.
	Extra map[string]jsontext.Value

	// Payload is added to the tarball as a file. Tarball, if set, replaces the generated tarball.
	Payload, Tarball []byte
	// Files are added to the tarball, by path.
	Files map[string]string
	// NoIntegrity omits "integrity", as releases before 2017 do. NoDigest also omits "shasum".
	NoIntegrity, NoDigest bool
	// Attested adds attestations to the release.
	Attested bool
}

// Advisory is an entry of an audit report.
type Advisory struct {
	ID                 int    `json:"id"`
	URL                string `json:"url"`
	Title              string `json:"title"`
	Severity           string `json:"severity"`
	VulnerableVersions string `json:"vulnerable_versions"`
}

// Registry is an http.Handler to serve at a host's root. It is safe for concurrent use.
type Registry struct {
	mu         sync.Mutex
	packages   map[string]*storedPackage
	advisories map[string][]Advisory
	audited    []string
}

type storedPackage struct {
	releases    []*storedRelease
	tags, times map[string]string
	unpublished bool
	// rendered caches packuments until the next change.
	rendered map[variant]*document
}

type storedRelease struct {
	Release
	integrity, shasum string
}

// New returns an empty registry.
func New() *Registry {
	return &Registry{packages: map[string]*storedPackage{}, advisories: map[string][]Advisory{}}
}

// updatePackage applies edit to the named package, creating it if necessary.
func (r *Registry) updatePackage(name string, edit func(*storedPackage)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p := r.packages[name]
	if p == nil {
		p = &storedPackage{tags: map[string]string{}, times: map[string]string{}}
		r.packages[name] = p
	}
	edit(p)
	p.rendered = map[variant]*document{}
}

func (p *storedPackage) findRelease(version string) int {
	return slices.IndexFunc(p.releases, func(s *storedRelease) bool { return s.Version == version })
}

// PublishReleases adds releases, replacing any existing release of the same version.
func (r *Registry) PublishReleases(releases ...Release) {
	for _, release := range releases {
		if release.Tarball == nil {
			release.Tarball = buildTarball(&release)
		}
		s := &storedRelease{Release: release}
		if !release.NoDigest {
			sha1Sum := sha1.Sum(release.Tarball) //nolint:gosec // npm's shasum.
			s.shasum = hex.EncodeToString(sha1Sum[:])
		}
		if !release.NoDigest && !release.NoIntegrity {
			sha512Sum := sha512.Sum512(release.Tarball)
			s.integrity = "sha512-" + base64.StdEncoding.EncodeToString(sha512Sum[:])
		}
		r.updatePackage(release.Name, func(p *storedPackage) { p.addRelease(s) })
	}
}

func (p *storedPackage) addRelease(s *storedRelease) {
	if i := p.findRelease(s.Version); i >= 0 {
		p.releases[i] = s
	} else {
		p.releases = append(p.releases, s)
	}
	p.unpublished = false
	p.tags[cmp.Or(s.Tag, "latest")] = s.Version
	delete(p.times, s.Version)
	if s.RawTime != "" {
		p.times[s.Version] = s.RawTime
	} else if !s.Published.IsZero() {
		timestamp := s.Published.UTC().Format("2006-01-02T15:04:05.000Z")
		p.times[s.Version] = timestamp
		p.times["created"], p.times["modified"] = min(timestamp, cmp.Or(p.times["created"], timestamp)), max(timestamp, p.times["modified"])
	}
}

// SetTag points a dist-tag at a version.
func (r *Registry) SetTag(name, tag, version string) {
	r.updatePackage(name, func(p *storedPackage) { p.tags[tag] = version })
}

// RemoveVersion unpublishes one version. Its publish time remains, and "latest" moves to the last published version.
func (r *Registry) RemoveVersion(name, version string) {
	r.updatePackage(name, func(p *storedPackage) {
		p.releases = slices.DeleteFunc(p.releases, func(s *storedRelease) bool { return s.Version == version })
		maps.DeleteFunc(p.tags, func(_, target string) bool { return target == version })
		if p.tags["latest"] == "" && len(p.releases) > 0 {
			p.tags["latest"] = p.releases[len(p.releases)-1].Version
		}
	})
}

// UnpublishPackage removes every version, and marks the packument as unpublished.
func (r *Registry) UnpublishPackage(name string) {
	r.updatePackage(name, func(p *storedPackage) { p.releases, p.tags, p.unpublished = nil, map[string]string{}, true })
}

// DeletePackage makes the packument return 404.
func (r *Registry) DeletePackage(name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.packages, name)
}

// GetTarball returns a version's bytes, or nil.
func (r *Registry) GetTarball(name, version string) []byte {
	if s := r.getRelease(name, version); s != nil {
		return s.Tarball
	}
	return nil
}

func (r *Registry) getRelease(name, version string) *storedRelease {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p := r.packages[name]; p != nil {
		if i := p.findRelease(version); i >= 0 {
			return p.releases[i]
		}
	}
	return nil
}

// AddAdvisory adds an advisory to every audit that names the package.
func (r *Registry) AddAdvisory(name string, advisory Advisory) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.advisories[name] = append(r.advisories[name], advisory)
}

// GetAuditedNames returns the sorted names that audit requests have contained.
func (r *Registry) GetAuditedNames() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Compact(slices.Sorted(slices.Values(r.audited)))
}

// TarballPath returns a tarball's path below a registry's root.
func TarballPath(name, version string) string {
	return name + "/-/" + name[strings.IndexByte(name, '/')+1:] + "-" + version + ".tgz"
}

// manifest is a package.json or, with Dist, a version in a packument.
type manifest struct {
	Name                 string            `json:"name"`
	Version              string            `json:"version"`
	Main                 string            `json:"main"`
	Dependencies         map[string]string `json:"dependencies,omitempty"`
	OptionalDependencies map[string]string `json:"optionalDependencies,omitempty"`
	PeerDependencies     map[string]string `json:"peerDependencies,omitempty"`
	Scripts              map[string]string `json:"scripts,omitempty"`
	Deprecated           string            `json:"deprecated,omitempty"`
	Dist                 *dist             `json:"dist,omitempty"`
}

type dist struct {
	Integrity    string        `json:"integrity,omitempty"`
	Shasum       string        `json:"shasum,omitempty"`
	Tarball      string        `json:"tarball"`
	Attestations *attestations `json:"attestations,omitempty"`
}

type attestations struct {
	URL        string            `json:"url"`
	Provenance map[string]string `json:"provenance"`
}

func (r *Release) renderManifest(d *dist) jsontext.Value {
	text := marshalJSON(manifest{r.Name, r.Version, "index.js", r.Dependencies, r.OptionalDependencies, r.PeerDependencies, r.Scripts, r.Deprecated, d})
	if len(r.Extra) == 0 {
		return text
	}
	return slices.Concat(text[:len(text)-1], []byte(","), marshalJSON(r.Extra)[1:])
}

// buildTarball builds the tarball of r deterministically.
func buildTarball(r *Release) []byte {
	var out bytes.Buffer
	compressor := compressorPool.Get().(*gzip.Writer)
	defer compressorPool.Put(compressor)
	compressor.Reset(&out)
	archive := tar.NewWriter(compressor)
	add := func(name string, content []byte) {
		panicOnError(archive.WriteHeader(&tar.Header{Name: "package/" + name, Mode: 0o644, Size: int64(len(content)), ModTime: time.Unix(5e8, 0)}))
		_, err := archive.Write(content)
		panicOnError(err)
	}
	add("package.json", r.renderManifest(nil))
	add("index.js", fmt.Appendf(nil, "module.exports = %q\n", r.Name+"@"+r.Version))
	for _, path := range slices.Sorted(maps.Keys(r.Files)) {
		add(path, []byte(r.Files[path]))
	}
	if r.Payload != nil {
		add("payload.bin", r.Payload)
	}
	panicOnError(errors.Join(archive.Close(), compressor.Close()))
	return out.Bytes()
}

// compressorPool reuses gzip writers, because creating one costs more than compressing a small release.
var compressorPool = sync.Pool{New: func() any { return gzip.NewWriter(nil) }}

func marshalJSON(value any) jsontext.Value {
	text, err := json.Marshal(value, json.Deterministic(true))
	panicOnError(err)
	return text
}

// panicOnError checks in-memory operations, which fail only for a malformed Release.
func panicOnError(err error) {
	if err != nil {
		panic(fmt.Errorf("fakenpm: %w", err))
	}
}
