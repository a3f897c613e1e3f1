package registry

import (
	"bufio"
	"time"

	"offing/registry/policy"
)

// RawIndex is an upstream index after decompression.
type RawIndex struct {
	// Body is never modified, so a Document may retain slices of it.
	Body        []byte
	ContentType string
	// URL is the index's URL after redirects.
	URL string
}

// Index is a parsed upstream index.
type Index struct {
	// Files have distinct names, and share no memory with RawIndex.Body.
	Files []File
	// Withdrawn is true if upstream states that the package was taken down. That needs no second confirmation.
	Withdrawn bool
	Document  Document
}

// Document is the ecosystem-specific, immutable content of an Index. A file parameter is an index into Index.Files.
type Document interface {
	// RenderIndex writes the index in format, filtered by view. The output is cached by format and view, so it must
	// depend on nothing else. Write errors remain in w. It may return a HiddenFileError or ErrNotFound instead.
	RenderIndex(w *bufio.Writer, format IndexFormat, view *View) error
	// GetManifest returns the install requirements of file.
	GetManifest(file int) Manifest
}

// IndexFormat is one representation of an index.
type IndexFormat struct {
	Name string
	// Argument is defined by the ecosystem, for example the requested version.
	Argument    string
	ContentType string
}

// Visibility is how a file may appear in an index. The zero value is the most restrictive.
type Visibility uint8

const (
	// Denied files cannot be downloaded, and an index must not lead a client to them.
	Denied Visibility = iota
	// LockfileOnly files can be downloaded. An index shows them so that a lockfile installs them and a fresh
	// resolution does not select them.
	LockfileOnly
	// Visible files appear as upstream lists them.
	Visible
)

// View is the policy's result for one index and one ring.
type View struct {
	// BaseURL is the public URL of the ecosystem's mount. It ends in a slash.
	BaseURL string
	// Files is parallel to Index.Files.
	Files []FileView
	// Notice is one line that states which versions are hidden, why, and how to request one. It is empty if none is.
	Notice string
	// GetNewestAllowed returns the highest version that a new resolution should select, or "" if there is none.
	GetNewestAllowed func() string
}

// FileView is the policy's result for one file.
type FileView struct {
	Visibility Visibility
	// Verdict is empty for a file that was not evaluated.
	Verdict policy.Kind
	// IsAdopted marks a Visible file that is vulnerable, and allowed because a project already uses it. An index should
	// make clients prefer any other version that satisfies their range.
	IsAdopted bool
	// Published is the publish time from any source. If it is unknown, FirstSeen is set instead.
	Published, FirstSeen time.Time
}

// HiddenFileError is returned by Document.RenderIndex if the requested format consists of one denied file. Its value
// is that file's index in Index.Files. The mirror responds with the file's DeniedError.
type HiddenFileError int

func (HiddenFileError) Error() string { return "the version is hidden" }

// Manifest lists the install requirements of a file.
type Manifest struct {
	// Dependencies are the packages that an ordinary install fetches from the same registry.
	Dependencies []Dependency
	// Extras are the dependencies that apply only if a feature, an extra or another package selects them.
	Extras []Dependency
	// InstallScript is true if installation runs the package's own code.
	InstallScript bool
}

// Dependency is one requirement of a version.
type Dependency struct {
	// Name is canonical, with any alias resolved.
	Name string
	// Range has the syntax of Descriptor.ParseRange. The empty range matches every version.
	Range string
	// Exact is true if Range is a bare version.
	Exact bool
	// Optional is true if the dependency is installed only where it applies, such as a platform-specific package.
	Optional bool
}
