// Package npm implements the npm ecosystem. It parses and renders packuments, serves the routes that npm, pnpm, Yarn
// and Bun use, and describes those package managers. It contains no policy.
package npm

import (
	"errors"
	"fmt"
	"strings"

	"github.com/git-pkgs/purl"

	"offing/internal/ecosystem"
	"offing/internal/lib/ascii"
	"offing/registry"
	"offing/registry/upstream"
)

// Protocol is the npm descriptor.
var Protocol = &registry.Descriptor{
	ID:                 "npm",
	OSVEcosystem:       "npm",
	PURLType:           "npm",
	GetDefaultUpstream: getDefaultUpstream,
	CanonicalizeName:   canonicalizeName,
	// Names are case-sensitive: legacy names may contain upper-case letters, and some differ only in case.
	FoldName:            func(name string) string { return name },
	CompareVersions:     compareVersions,
	IsPrerelease:        isPrerelease,
	ParseRange:          parseRange,
	NewFileAliasMatcher: newTarballAliasMatcher,
	Inspection:          inspectionRules,
	GetArchiveLayout:    getArchiveLayout,
}

var registryProtocol = ecosystem.RegistryProtocol{
	Descriptor: Protocol,
	NewSource:  func(server *upstream.Server) registry.MetadataSource { return source{server} },
	NewHandler: func(repo registry.Repository, routes *upstream.RouteTable) registry.Handler {
		return handler{repo, routes}
	},
	FormatAuthorization: func(token string) string { return "Bearer " + token },
}

func getDefaultUpstream() string { return purl.DefaultRegistry("npm") }

const maxNameLength = 214

// canonicalizeName validates name. It accepts legacy names that the registry no longer accepts for new packages. A
// valid name needs no escaping in JSON or in a URL path.
func canonicalizeName(name string) (string, error) {
	if len(name) > maxNameLength {
		return "", fmt.Errorf("an npm name has at most %d characters", maxNameLength)
	}
	unscopedName := name
	if scoped, ok := strings.CutPrefix(name, "@"); ok {
		var scope string
		if scope, unscopedName, ok = strings.Cut(scoped, "/"); !ok || !isValidNamePart(scope) {
			return "", fmt.Errorf("%q is not an npm name: write a scoped one as @scope/name", name)
		}
	} else if strings.HasPrefix(name, ".") || strings.HasPrefix(name, "_") {
		return "", fmt.Errorf("%q is not an npm name: it cannot start with a dot or an underscore", name)
	}
	if name == "" {
		return "", errors.New("the npm name is empty")
	}
	if !isValidNamePart(unscopedName) {
		return "", fmt.Errorf("%q is not an npm name: use letters, digits, hyphens, dots and underscores", name)
	}
	return name, nil
}

func isValidNamePart(part string) bool {
	return part != "." && part != ".." && ascii.IsToken(part, "-._~!*'()")
}

// escapeName encodes name as a single path segment, as npm does.
func escapeName(name string) string { return strings.Replace(name, "/", "%2f", 1) }

func trimScope(name string) string { return name[strings.IndexByte(name, '/')+1:] }

// formatTarballPrefix returns the conventional tarball path up to the version. For any other path, pnpm and Yarn write
// the tarball URL into their lockfiles.
func formatTarballPrefix(name string) string { return name + "/-/" + trimScope(name) + "-" }

const (
	tarballSuffix    = ".tgz"
	attestationsPath = "-/npm/v1/attestations/"
)

// formatAttestationsPrefix returns the attestations path up to the version.
func formatAttestationsPrefix(name string) string { return attestationsPath + escapeName(name) + "@" }
