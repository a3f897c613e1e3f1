package pypi

import (
	"bytes"
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"offing/internal/lib/textfile"
	"offing/registry"
	"offing/storage/digest"
)

const sidecarSuffix = ".metadata"

// projectPage is a parsed simple API page, from either JSON or HTML. It does not reference the response body.
type projectPage struct {
	project              string
	bodySize             int
	status, statusReason string
	links                []fileLink
	// versions is upstream's version list, or nil if it has none.
	versions []string
}

// fileLink is one file on a projectPage.
type fileLink struct {
	registry.File
	requiresPython, yankReason, provenance string
	// size is negative if it is unknown.
	size int64
	// hasInvalidDigest is true if a digest is malformed, so that the file cannot be verified.
	hasInvalidDigest bool
}

// parsePage detects JSON or HTML from the body instead of Content-Type, because a directory on a static web server is a
// valid index and may send any content type.
func parsePage(project string, raw registry.RawIndex) (*registry.Index, error) {
	base, err := url.Parse(raw.URL)
	if err != nil {
		return nil, fmt.Errorf("parse the page URL of %s: %w", project, err)
	}
	p := &projectPage{project: project, bodySize: len(raw.Body)}
	body := bytes.TrimSpace(textfile.TrimUTF8BOM(raw.Body))
	if bytes.HasPrefix(body, []byte("{")) {
		err = p.readJSON(body)
	} else {
		base, err = p.readHTML(body, base)
	}
	if err != nil {
		return nil, fmt.Errorf("parse the page of %s: %w", project, err)
	}
	withdrawn := p.status == "quarantined"
	if withdrawn {
		p.links = nil
	}
	return &registry.Index{Files: p.resolveLinks(base), Withdrawn: withdrawn, Document: p}, nil
}

// addLink appends l, unless it is not a file of the project. It fails if the page has too many
// files for its size.
func (p *projectPage) addLink(l fileLink) error {
	if _, isProjectFile := cutProjectPrefix(l.Name, p.project); isProjectFile && isValidFilename(l.Name) {
		p.links = append(p.links, l)
	}
	return registry.CheckEntryCount(len(p.links), p.bodySize)
}

// resolveLinks sets the version and absolute URL of each link, and drops links that are duplicates or cannot be
// evaluated or verified.
func (p *projectPage) resolveLinks(base *url.URL) []registry.File {
	resolver := newVersionResolver(p.project, p.versions)
	seen := make(map[string]bool, len(p.links))
	files := make([]registry.File, 0, len(p.links))
	kept := p.links[:0]
	for _, l := range p.links {
		if l.hasInvalidDigest || seen[l.Name] {
			continue
		}
		l.Version, l.Location = resolver.resolveFileVersion(l.Name), resolveURL(base, l.Location)
		if l.Version == "" || l.Location == "" {
			continue
		}
		if !strings.HasPrefix(l.provenance, "https://") {
			l.provenance = ""
		}
		seen[l.Name] = true
		kept, files = append(kept, l), append(files, l.File)
	}
	p.links, p.versions = kept, nil
	return files
}

// resolveURL returns reference as an absolute URL without a fragment, or "" if it is invalid.
func resolveURL(base *url.URL, reference string) string {
	reference, _, _ = strings.Cut(reference, "#")
	if reference == "" || strings.HasPrefix(reference, "https://") || strings.HasPrefix(reference, "http://") {
		return reference
	}
	resolved, _ := registry.ResolveRelativeURL(base, reference)
	return resolved
}

// algorithms lists the supported digest algorithms in order of preference. SHA-256 is first because lockfiles use it,
// and so that a file's digest does not change when upstream adds another algorithm.
var algorithms = []string{"sha256", "sha512", "sha384", "sha224", "sha1", "md5"}

// updateDigest replaces *best with the hex digest text if algorithm is preferred to that of *best.
func (l *fileLink) updateDigest(best *digest.Digest, algorithm, text []byte) {
	rank := slices.Index(algorithms, string(algorithm))
	if rank < 0 || len(text) == 0 || *best != "" && slices.Index(algorithms, best.GetAlgorithm()) <= rank {
		return
	}
	digest, err := digest.Parse(algorithms[rank] + ":" + string(text))
	*best, l.hasInvalidDigest = digest, l.hasInvalidDigest || err != nil
}

// parseTime returns the zero time if text is invalid or is a placeholder, such as the Unix epoch.
func parseTime(text []byte) time.Time {
	var t time.Time
	if t.UnmarshalText(text) != nil || t.UTC().Year() < 2000 {
		return time.Time{}
	}
	return t.UTC()
}

// checkAPIVersion rejects an unknown major version of the simple API, as PEP 629 requires.
func checkAPIVersion(version string) error {
	if major, _, _ := strings.Cut(cmp.Or(version, "1"), "."); major != "1" {
		return fmt.Errorf("unsupported simple API version %q: expected 1.x", version)
	}
	return nil
}

// GetManifest implements registry.Document. It returns no dependencies, because they are in the sidecar file.
func (p *projectPage) GetManifest(file int) registry.Manifest {
	return registry.Manifest{InstallScript: !strings.HasSuffix(p.links[file].Name, ".whl")}
}
