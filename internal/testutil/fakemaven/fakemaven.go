// Package fakemaven is an in-memory Maven repository for tests and benchmarks. Like the public one, it dates each file by
// Last-Modified, and it rejects directory listings.
package fakemaven

import (
	"archive/zip"
	"bytes"
	"cmp"
	"crypto/sha1"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"
)

// Release is one version to publish. It has a POM and a jar.
type Release struct {
	// Name has the form GROUP:ARTIFACT.
	Name, Version string
	// Published is omitted from responses if it is zero.
	Published time.Time
	// Dependencies have the form GROUP:ARTIFACT:VERSION. POMContent is further XML inside <project>.
	Dependencies []string
	POMContent   string
	// Jar replaces the generated archive. If IsPOMOnly is true, the release has none.
	Jar       []byte
	IsPOMOnly bool
	// IsUnlisted omits the version from maven-metadata.xml.
	IsUnlisted bool
}

// Repository is an http.Handler. It is safe for concurrent use.
type Repository struct {
	// OmitsChecksumHeader leaves only the .sha1 files. It must be set before the first request.
	OmitsChecksumHeader bool

	mu       sync.Mutex
	files    map[string]file     // by path
	versions map[string][]string // listed versions, by name
}

type file struct {
	content  []byte
	checksum string
	modified time.Time
}

// New returns an empty repository.
func New() *Repository { return &Repository{files: map[string]file{}, versions: map[string][]string{}} }

func formatDirectory(name string) string {
	group, artifact, _ := strings.Cut(name, ":")
	return strings.ReplaceAll(group, ".", "/") + "/" + artifact + "/"
}

// MetadataPath returns the path of an artifact's maven-metadata.xml, relative to the repository's root.
func MetadataPath(name string) string { return formatDirectory(name) + "maven-metadata.xml" }

// FilePath returns the path of a version's file, relative to the repository's root. suffix is, for example, ".jar" or
// "-sources.jar".
func FilePath(name, version, suffix string) string {
	_, artifact, _ := strings.Cut(name, ":")
	return formatDirectory(name) + version + "/" + artifact + "-" + version + suffix
}

// FormatCoordinates returns the <groupId>, <artifactId> and <version> elements for GROUP:ARTIFACT:VERSION.
func FormatCoordinates(coordinates string) string {
	parts := strings.SplitN(coordinates, ":", 3)
	return fmt.Sprintf("<groupId>%s</groupId><artifactId>%s</artifactId><version>%s</version>", parts[0], parts[1], parts[2])
}

// FormatPOM returns the POM of release.
func FormatPOM(release Release) string {
	dependencies := ""
	for _, dependency := range release.Dependencies {
		dependencies += "<dependency>" + FormatCoordinates(dependency) + "</dependency>"
	}
	return fmt.Sprintf("<project><modelVersion>4.0.0</modelVersion>%s<packaging>%s</packaging><dependencies>%s</dependencies>%s</project>\n",
		FormatCoordinates(release.Name+":"+release.Version), cmp.Or(map[bool]string{true: "pom"}[release.IsPOMOnly], "jar"), dependencies, release.POMContent)
}

// BuildJar returns an archive with one file.
func BuildJar(fileName, text string) []byte {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	entry, _ := w.Create(fileName) // Writes to a bytes.Buffer do not fail.
	_, _ = entry.Write([]byte(text))
	_ = w.Close()
	return archive.Bytes()
}

// PublishReleases adds releases, and replaces existing ones of the same version.
func (r *Repository) PublishReleases(releases ...Release) {
	for _, release := range releases {
		if release.Jar == nil {
			release.Jar = BuildJar("version.txt", release.Name+":"+release.Version)
		}
		if !release.IsPOMOnly {
			r.PutFile(FilePath(release.Name, release.Version, ".jar"), release.Jar, release.Published)
		}
		r.PutFile(FilePath(release.Name, release.Version, ".pom"), []byte(FormatPOM(release)), release.Published)
		if !release.IsUnlisted {
			r.mu.Lock()
			r.putMetadataLocked(release.Name, append(r.listOtherVersionsLocked(release.Name, release.Version), release.Version))
			r.mu.Unlock()
		}
	}
}

// PutFile adds or replaces the file at path.
func (r *Repository) PutFile(path string, content []byte, modified time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.files[path] = newFile(content, modified)
}

func newFile(content []byte, modified time.Time) file {
	return file{content, fmt.Sprintf("%x", sha1.Sum(content)), modified}
}

// UnlistVersion removes a version from maven-metadata.xml and keeps its files.
func (r *Repository) UnlistVersion(name, version string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.putMetadataLocked(name, r.listOtherVersionsLocked(name, version))
}

// RemoveVersion removes a version from maven-metadata.xml and deletes its files.
func (r *Repository) RemoveVersion(name, version string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.putMetadataLocked(name, r.listOtherVersionsLocked(name, version))
	maps.DeleteFunc(r.files, func(path string, _ file) bool { return strings.HasPrefix(path, formatDirectory(name)+version+"/") })
}

func (r *Repository) listOtherVersionsLocked(name, version string) []string {
	return slices.DeleteFunc(r.versions[name], func(other string) bool { return other == version })
}

func (r *Repository) putMetadataLocked(name string, versions []string) {
	if r.versions[name] = versions; len(versions) == 0 {
		delete(r.files, MetadataPath(name))
		return
	}
	group, artifact, _ := strings.Cut(name, ":")
	r.files[MetadataPath(name)] = newFile(fmt.Appendf(nil, "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<metadata><groupId>%s</groupId><artifactId>%s</artifactId>"+
		"<versioning><latest>%s</latest><release>%[3]s</release><versions><version>%s</version></versions><lastUpdated>20200101000000</lastUpdated></versioning></metadata>\n",
		group, artifact, versions[len(versions)-1], strings.Join(versions, "</version><version>")), time.Time{})
}

// ServeHTTP serves the files and their .sha1 files at the root.
func (r *Repository) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	path, isChecksum := strings.CutSuffix(strings.TrimPrefix(req.URL.Path, "/"), ".sha1")
	r.mu.Lock()
	f, exists := r.files[path]
	r.mu.Unlock()
	switch {
	case path == "" || strings.HasSuffix(path, "/"):
		http.Error(w, "directory listings are forbidden", http.StatusForbidden)
	case !exists:
		http.NotFound(w, req)
	case isChecksum:
		fmt.Fprintf(w, "%s  %s\n", f.checksum, path)
	default:
		if !r.OmitsChecksumHeader {
			w.Header().Set("X-Checksum-Sha1", f.checksum)
		}
		w.Header().Set("Content-Type", "application/octet-stream")
		w.Header().Set("ETag", `"`+f.checksum+`"`)
		http.ServeContent(w, req, "", f.modified, bytes.NewReader(f.content))
	}
}
