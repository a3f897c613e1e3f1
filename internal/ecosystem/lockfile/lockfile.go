// Package lockfile finds and reads lockfiles and rewrites the URLs in them. The
// ecosystem packages supply the formats. An entry is either an exact version from
// a registry or has a SkipReason; no version is guessed.
package lockfile

import (
	"net/url"
	"slices"
	"strings"

	"offing/internal/lib/ascii"
	"offing/registry"
	"offing/storage/digest"
)

// Format describes one lockfile format.
type Format struct {
	// Descriptor is that of the ecosystem whose packages the format lists.
	Descriptor *registry.Descriptor
	// FileNames are the standard file names, matched without regard to case. A
	// file that the user names explicitly may have a prefix, as in "old.yarn.lock".
	FileNames []string
	// MatchPath replaces FileNames in the directory search. It may be nil.
	MatchPath func(path string) bool
	// MatchFallbackName accepts the lower-case base name of a file that ends in
	// no format's FileNames, such as "pins.txt". It may be nil.
	MatchFallbackName func(name string) bool

	// ParseFile adds the entries of reader.Text to reader. It is nil only if ConversionHint is set.
	ParseFile func(reader *Reader) error
	// ConversionHint marks an unsupported format, and makes reading it an error with this message.
	ConversionHint string
	// IsHandwritten marks a format that users edit. A file may be empty, its
	// entries keep the parser's order, and errors do not advise regenerating it.
	IsHandwritten bool

	// IsRedirectedURL reports whether the package manager sends a recorded
	// fileURL to its configured registry, not to the URL's host. It may be nil.
	IsRedirectedURL func(fileURL string) bool
	// BypassHint replaces the default advice for a bypass that cannot be rewritten. It may be empty.
	BypassHint string
	// Rewriter is nil if the format's URLs cannot be rewritten.
	Rewriter *URLRewriter
}

// File is a parsed lockfile.
type File struct {
	Path   string
	Format *Format
	// Entries are in file order, without duplicates and without the project itself.
	Entries []Entry
	// IsIncomplete marks an invalid file, of which Entries is only the readable part.
	IsIncomplete bool
	// GraphEntries are the entries with IsGraphOnly. They are not among Entries.
	GraphEntries []Entry
	// raw is the undecoded content, which RewriteURLs edits.
	raw     []byte
	maxSize int64
}

// Entry is one package in a lockfile.
type Entry struct {
	// Spec has the canonical name, with any alias resolved, and an exact version.
	// If SkipReason is set, it has no version and the name is only for display.
	Spec registry.Spec
	// SkipReason explains why the mirror cannot evaluate the entry. It is empty if the mirror can.
	SkipReason string
	// InferredVersion is the registry version that a skipped entry's archive claims to be, or zero.
	InferredVersion registry.Spec
	// IsWorkspaceMember marks a skipped entry that is part of the project.
	IsWorkspaceMember bool
	// IsBundled marks a version that is shipped inside another package's archive.
	IsBundled bool
	// IsGraphOnly marks a public version of which a client reads only the files that satisfy Descriptor.IsGraphFile.
	IsGraphOnly bool
	// Path and Line locate the entry, which may be in an included file.
	Path string
	Line int
	// URL is the first non-empty Artifact.URL, if any.
	URL string
	// HasEscapedURL marks an entry whose URL is embedded in another URL and cannot be rewritten.
	HasEscapedURL bool
	// Artifacts are the files that the lockfile records for the entry.
	Artifacts []Artifact
	// Indexes are the URLs of the registries that the lockfile selects for the entry.
	Indexes []string
	// Sources are the other locations that the entry may come from: the registries that the package manager's
	// configuration selects, or the archive of InferredVersion. They need not be URLs. They only determine whether the
	// name may be private.
	Sources []string
	// ThirdPartySource is one of the entry's locations that is neither the mirror nor a public registry, or "". Package
	// check sets it. The name of an entry that has one may be private.
	ThirdPartySource string

	format *Format
}

// Artifact is one package file that a lockfile records.
type Artifact struct {
	// Name matches registry.File.Name. It is empty if only a digest is recorded.
	Name string
	// URL is empty if none is recorded.
	URL     string
	Digests []digest.Digest
}

// Common values of Entry.SkipReason.
const (
	SkipGitSource       = "it comes from git"
	SkipLocalPath       = "it comes from a local path"
	SkipDirectURL       = "it comes from a URL, not from a registry"
	SkipWorkspaceMember = "it is a member of the workspace"
	SkipUnpinned        = "it is not pinned to one version"
)

// HasOnlyGraphFiles reports whether e records files, and registry.Descriptor.IsGraphFile is true for each.
func (e *Entry) HasOnlyGraphFiles() bool {
	isGraphFile := e.format.Descriptor.IsGraphFile
	return isGraphFile != nil && len(e.Artifacts) > 0 && !slices.ContainsFunc(e.Artifacts, func(a Artifact) bool { return !isGraphFile(a.Name) })
}

// FindBypassOrigin returns the origin of the first URL that the package manager
// would request for e and that is not below one of mirrorRoots. It returns "" if
// there is none.
func (e *Entry) FindBypassOrigin(mirrorRoots ...string) string {
	for _, indexURL := range e.Indexes {
		if !HasURLPrefix(indexURL, mirrorRoots...) {
			return FormatOrigin(indexURL)
		}
	}
	for _, artifact := range e.Artifacts {
		if artifact.URL != "" && !HasURLPrefix(artifact.URL, mirrorRoots...) && (e.format.IsRedirectedURL == nil || !e.format.IsRedirectedURL(artifact.URL)) {
			return FormatOrigin(artifact.URL)
		}
	}
	return ""
}

// FormatOrigin returns the scheme and host of rawURL, or a description if it has none.
func FormatOrigin(rawURL string) string {
	if u, err := url.Parse(rawURL); err == nil && u.Host != "" {
		return u.Scheme + "://" + u.Host
	}
	return "a local directory or a URL in a variable"
}

// HasURLPrefix reports whether rawURL is equal to or below one of roots. It
// compares normalized origins and whole path segments.
func HasURLPrefix(rawURL string, roots ...string) bool {
	// Most URLs spell their root exactly, and parsing them would be a third of a check's time.
	for _, root := range roots {
		if rest, ok := strings.CutPrefix(rawURL, strings.TrimSuffix(root, "/")); ok && strings.Contains(root, "://") && strings.HasPrefix(rest, "/") {
			return true
		}
	}
	rawURL = normalizeURLPrefix(rawURL)
	return slices.ContainsFunc(roots, func(root string) bool { return strings.HasPrefix(rawURL, normalizeURLPrefix(root)) })
}

func normalizeURLPrefix(rawURL string) string {
	u, err := url.Parse(rawURL)
	if err != nil {
		return rawURL
	}
	host := strings.TrimSuffix(strings.ToLower(u.Host), map[string]string{"http": ":80", "https": ":443"}[u.Scheme])
	if u.Hostname() == "localhost" {
		host = strings.Replace(host, "localhost", "127.0.0.1", 1)
	}
	return u.Scheme + "://" + host + strings.TrimSuffix(u.Path, "/") + "/"
}

// NewExactSpec returns the canonical Spec for name and version, or zero if name
// is invalid or version is not exact.
func NewExactSpec(descriptor *registry.Descriptor, name, version string) (spec registry.Spec) {
	if canonicalName, err := descriptor.CanonicalizeName(name); err == nil && IsExactVersion(version) {
		spec.Ecosystem, spec.Name, spec.Version = descriptor.ID, canonicalName, version
	}
	return spec
}

// IsExactVersion reports whether text has the syntax of a single version, not of a range, tag or URL.
func IsExactVersion(text string) bool {
	text = strings.TrimPrefix(text, "v")
	return text != "" && '0' <= text[0] && text[0] <= '9' && ascii.IsToken(text, ".-+_!")
}

// IsHTTPURL reports whether text starts with "http://" or "https://".
func IsHTTPURL(text string) bool {
	return strings.HasPrefix(text, "https://") || strings.HasPrefix(text, "http://")
}

// IsArchive reports whether source, a path or URL, has the file name extension of a package archive.
func IsArchive(source string) bool {
	source = source[:strings.IndexAny(source+"#", "#?")]
	return slices.ContainsFunc([]string{".tgz", ".whl", ".zip", ".tar", ".tar.gz", ".tar.bz2", ".tar.xz"}, func(extension string) bool {
		return strings.HasSuffix(source, extension)
	})
}

// ClassifySource returns the Entry.SkipReason for source, a path or URL that is not a registry.
func ClassifySource(source string) string {
	scheme, _, hasScheme := strings.Cut(source, ":")
	switch {
	case scheme == "workspace":
		return SkipWorkspaceMember
	case hasScheme && (strings.HasPrefix(scheme, "git") || scheme == "ssh" || scheme == "bitbucket"),
		strings.Contains(source, ".git#"), strings.Contains(source, "#commit="):
		return SkipGitSource
	case IsHTTPURL(source):
		return SkipDirectURL
	case !hasScheme, len(scheme) == 1, scheme == "file", scheme == "link", scheme == "portal": // One letter is a Windows drive.
		return SkipLocalPath
	}
	return "it comes from a source that is not a registry"
}
