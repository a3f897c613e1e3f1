// Package registry defines the types and interfaces that the mirror and the ecosystem packages share. It performs no
// I/O.
//
// A request flows through the subpackages in one direction: an ecosystem's Handler parses it, mirror loads the
// package's record from metadata and passes it to evaluate, and index or download writes the response.
package registry

import (
	"strings"
	"time"

	"offing/registry/policy"
)

// Descriptor defines the names and versions of one ecosystem. Its functions are safe for concurrent use.
type Descriptor struct {
	// ID is the prefix of package names and the first segment of the ecosystem's routes, such as "npm".
	ID string
	// OSVEcosystem is the ecosystem's name in OSV records. It is empty if OSV does not export the ecosystem.
	OSVEcosystem string
	// IsOptional is true if the advisories are synced only once the ecosystem is used, and never affect readiness.
	IsOptional bool
	// PURLType is the ecosystem's type in package URLs.
	PURLType string
	// IndexPath is the path below the mount that clients use as their registry URL, such as "simple/".
	IndexPath string
	// GetDefaultUpstream returns the root URL of the public registry.
	GetDefaultUpstream func() string

	// CanonicalizeName validates name and returns the spelling under which the package is stored.
	CanonicalizeName func(name string) (string, error)
	// ValidatePattern, unless it is nil, replaces the default check of a name that contains "*".
	ValidatePattern func(pattern string) error
	// FoldName maps all equivalent spellings of a name to one string. It accepts any text and preserves "*".
	FoldName func(name string) string
	// HasVersionedNames is true if a package name can look like NAME@VERSION, as "openssl@3" does.
	HasVersionedNames bool
	// HasSharedIndex is true if one index lists all packages, so that they cannot have different minimum ages.
	HasSharedIndex bool

	// CompareVersions orders any two strings, and returns zero for equivalent versions. Strings that are not valid
	// versions sort first, in lexical order.
	CompareVersions func(a, b string) int
	// IsPrerelease reports whether clients select version only on explicit request.
	IsPrerelease func(version string) bool
	// ParseRange parses a range in the ecosystem's syntax. A bare version matches only that version and its builds,
	// such as 1.0+cpu. The returned predicate uses version order alone, so it includes the prereleases between
	// the bounds.
	ParseRange func(text string) (func(version string) bool, error)

	// UploadWindow is the period after a version's first file in which further files belong to the same upload and
	// leave quarantine together. It is zero if every version has exactly one file.
	UploadWindow time.Duration
	// HasMutableFiles is true if upstream can replace or remove a file without a change to its partial index. The file is
	// then probed again from time to time. Equivalent versions of such an ecosystem have distinct files.
	HasMutableFiles bool
	// ListExtraFiles returns the File.Name values, beyond FileSource.ListVersionFiles, that warming a version probes. It
	// may be nil.
	ListExtraFiles func(name, version string) []string
	// GetFileVersion returns the version of the file with a File.Name that upstream may not have. It may be nil.
	GetFileVersion func(file string) string
	// MinBackgroundInterval is the minimum time between background revalidations of a package, for upstream's rate limit.
	MinBackgroundInterval time.Duration
	// ChecksumHeader, unless it is empty, is the canonical name of a response header with the SHA-1 of an index or a file.
	ChecksumHeader string
	// NewFileAliasMatcher returns a predicate for the files of the package called name that existing lockfiles may
	// request as alias, which is not a File.Name. It is nil if files have no aliases.
	NewFileAliasMatcher func(name, alias string) func(File) bool
	// ParseSidecarManifest reads the dependencies from a sidecar, or from the file that GetManifestFile names. It is nil
	// if the index lists the dependencies.
	ParseSidecarManifest func(sidecar []byte) Manifest
	// GetManifestFile returns the File.Name of the file that lists the dependencies of a version. It may be nil.
	GetManifestFile func(name, version string) string
	// IsGraphFile reports whether clients read the file with this File.Name to build the dependency graph, even for
	// versions that they do not install. Such a file is served for a version that is only vulnerable, and its download
	// is not a delivery. It may be nil.
	IsGraphFile func(file string) bool

	// Inspection is nil if releases are not inspected. Otherwise GetArchiveLayout is required too.
	Inspection *InspectionRules
	// GetArchiveLayout describes the archive whose File.Name is fileName. It is nil if contents are not inspected.
	GetArchiveLayout func(fileName string) ArchiveLayout
}

// MatchesName reports whether pattern matches the package called name in this ecosystem, in any spelling.
func (d *Descriptor) MatchesName(pattern policy.Package, name string) bool {
	return pattern.Ecosystem == d.ID && policy.MatchGlob(d.FoldName(pattern.Name), d.FoldName(name))
}

// IsAdmitted reports whether the package limits of ring include the package called name.
func (d *Descriptor) IsAdmitted(ring *policy.Ring, name string) bool {
	return ring.AllowsPackage(func(pattern policy.Package) bool { return d.MatchesName(pattern, name) })
}

// NewVersionComparator returns a Descriptor.CompareVersions function. parse must return nil for an invalid version.
func NewVersionComparator[V any, P interface {
	*V
	Compare(P) int
}](parse func(string) P) func(a, b string) int {
	return func(a, b string) int {
		x, y := parse(a), parse(b)
		if x == nil && y == nil {
			return strings.Compare(a, b)
		}
		return CompareParsedVersions(x, y)
	}
}
