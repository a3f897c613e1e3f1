// Package brew implements the Homebrew ecosystem. Homebrew's index is signed and cannot be filtered, so the mirror
// archives each index (package archive) and serves one that has reached the minimum age, unmodified. Bottle downloads
// are evaluated like those of any ecosystem: a formula is a package, and its bottles are its files. Package policy
// decides every verdict, including an index's.
package brew

import (
	"strings"

	"github.com/git-pkgs/purl"

	"offing/brew/syntax"
	"offing/registry"
)

// Protocol is the Homebrew descriptor.
var Protocol = &registry.Descriptor{
	ID:                 "brew",
	PURLType:           "brew",
	IndexPath:          "api/",
	GetDefaultUpstream: func() string { return strings.TrimSuffix(purl.DefaultRegistry("brew"), "/") + "/api/" },
	CanonicalizeName:   syntax.CanonicalizeName,
	FoldName:           syntax.NormalizeName,
	HasVersionedNames:  true,
	HasSharedIndex:     true,
	CompareVersions:    syntax.CompareVersions,
	// An index lists one version of each formula, and brew installs it regardless of its name.
	IsPrerelease: func(string) bool { return false },
	ParseRange:   syntax.ParseRange,
}
