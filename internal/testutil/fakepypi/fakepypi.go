// Package fakepypi is an in-memory Python package index for tests and benchmarks. It serves the simple API at
// /simple/, and installable files.
package fakepypi

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
)

// File is one file to publish.
type File struct {
	Project, Version string
	// Published is omitted from responses if it is zero.
	Published time.Time
	// RawTime replaces Published in responses, to simulate an invalid timestamp.
	RawTime string
	// Sdist selects a source archive. Otherwise the file is a wheel for Tag, which defaults to py3-none-any.
	Sdist bool
	Tag   string
	// Filename overrides the default file name.
	Filename string
	// Requires holds PEP 508 requirements.
	Requires       []string
	RequiresPython string
	// Payload is added to the archive as a data file. Content, if set, replaces the entire archive.
	Payload, Content []byte
	// NoMetadata omits a wheel's .metadata file.
	NoMetadata bool
	// Attested adds a provenance URL to the JSON page.
	Attested bool
}

// Options disables features, to simulate a minimal index.
type Options struct {
	// HTMLOnly serves every page as HTML, with relative links and no upload times.
	HTMLOnly bool
	// NoJSONAPI makes /pypi/<project>/json return 404.
	NoJSONAPI bool
}

// Registry is an http.Handler. It is safe for concurrent use.
type Registry struct {
	mu       sync.Mutex
	options  Options
	projects map[string]*project
	files    map[string][]byte // by path
}

type project struct {
	status string
	files  []*storedFile
	pages  map[string]response // rendered responses, by content type and origin
}

// storedFile is a published file.
type storedFile struct {
	File
	path, digest, metadataDigest string
	size                         int
	yanked                       string
}

// New returns an empty index.
func New() *Registry {
	return &Registry{projects: map[string]*project{}, files: map[string][]byte{}}
}

// SetOptions replaces the index's options.
func (r *Registry) SetOptions(options Options) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.options = options
}

var separators = regexp.MustCompile(`[-_.]+`)

func normalizeName(name string) string {
	return separators.ReplaceAllString(strings.ToLower(name), "-")
}

// FormatModuleName returns the name under which a project's files are imported. The module has a __version__.
func FormatModuleName(project string) string {
	return strings.ReplaceAll(normalizeName(project), "-", "_")
}

// PublishFile adds f and returns its file name and content. It replaces an existing file of the same name.
func (r *Registry) PublishFile(f File) (filename string, content []byte) {
	f.Tag = cmp.Or(f.Tag, "py3-none-any")
	defaultName, build := f.formatWheelName(), f.buildWheel
	if f.Sdist {
		defaultName, build = f.formatStem()+".tar.gz", f.buildSdist
	}
	if f.Filename = cmp.Or(f.Filename, defaultName); f.Content == nil {
		f.Content = build()
	}
	file := &storedFile{File: f, digest: computeSHA256(f.Content), size: len(f.Content)}
	file.path = "/packages/" + file.digest[:2] + "/" + file.digest[2:4] + "/" + file.digest[4:] + "/" + f.Filename
	r.updateProject(f.Project, func(p *project) {
		r.files[file.path] = f.Content
		if !f.Sdist && !f.NoMetadata {
			metadata := f.buildMetadata()
			r.files[file.path+".metadata"], file.metadataDigest = metadata, computeSHA256(metadata)
		}
		if index := slices.IndexFunc(p.files, func(old *storedFile) bool { return old.Filename == f.Filename }); index >= 0 {
			p.files[index] = file
		} else {
			p.files = append(p.files, file)
		}
	})
	return f.Filename, f.Content
}

// YankVersion yanks every file of version. An empty reason reverts the yank.
func (r *Registry) YankVersion(name, version, reason string) {
	r.updateProject(name, func(p *project) {
		for _, file := range p.files {
			if file.Version == version {
				file.yanked = reason
			}
		}
	})
}

// RemoveVersion removes version from the project page. Its files remain downloadable, as on the real file host.
func (r *Registry) RemoveVersion(name, version string) {
	r.updateProject(name, func(p *project) {
		p.files = slices.DeleteFunc(p.files, func(file *storedFile) bool { return file.Version == version })
	})
}

// DeleteProject makes the project page return 404.
func (r *Registry) DeleteProject(name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.projects, normalizeName(name))
}

// QuarantineProject removes all files from the project page and sets the PEP 792 status "quarantined".
func (r *Registry) QuarantineProject(name string) {
	r.updateProject(name, func(p *project) { p.status, p.files = "quarantined", nil })
}

func (r *Registry) updateProject(name string, edit func(*project)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	name = normalizeName(name)
	if r.projects[name] == nil {
		r.projects[name] = &project{status: "active"}
	}
	r.projects[name].pages = map[string]response{}
	edit(r.projects[name])
}

func computeSHA256(content []byte) string { return fmt.Sprintf("%x", sha256.Sum256(content)) }
