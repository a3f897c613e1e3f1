// Package pypi implements the Python ecosystem: the simple API in JSON and HTML, distribution file names, PEP 440
// versions, and the Python package managers. It contains no policy.
package pypi

import (
	"fmt"
	"strings"
	"time"

	"github.com/git-pkgs/purl"

	"offing/internal/ecosystem"
	"offing/internal/lib/ascii"
	"offing/registry"
	"offing/registry/upstream"
)

// Protocol is the PyPI descriptor.
var Protocol = &registry.Descriptor{
	ID:                   "pypi",
	OSVEcosystem:         "PyPI",
	PURLType:             "pypi",
	IndexPath:            "simple/",
	GetDefaultUpstream:   func() string { return purl.DefaultRegistry("pypi") + "/simple/" },
	CanonicalizeName:     canonicalizeName,
	FoldName:             normalizeName,
	CompareVersions:      compareVersions,
	IsPrerelease:         isPrerelease,
	ParseRange:           parseRange,
	UploadWindow:         6 * time.Hour,
	ParseSidecarManifest: parseCoreMetadata,
	Inspection:           inspectionRules,
	GetArchiveLayout:     getArchiveLayout,
}

var registryProtocol = ecosystem.RegistryProtocol{
	Descriptor:          Protocol,
	NewSource:           func(server *upstream.Server) registry.MetadataSource { return source{server} },
	NewHandler:          newHandler,
	FormatAuthorization: func(token string) string { return upstream.FormatBasicAuth("__token__", token) },
}

// maxNameLength limits project and file names to the usual file system limit.
const maxNameLength = 255

func canonicalizeName(name string) (string, error) {
	if len(name) > maxNameLength {
		return "", fmt.Errorf("a PyPI project name has at most %d characters", maxNameLength)
	}
	if !ascii.IsIdentifier(name, "-_.") || !ascii.IsAlphanumeric(name[len(name)-1]) {
		return "", fmt.Errorf("%q is not a PyPI project name: use letters and digits, with '-', '_' or '.' between them", name)
	}
	return normalizeName(name), nil
}

// normalizeName normalises name as specified by PEP 503.
func normalizeName(name string) string {
	name = strings.ToLower(name)
	if !strings.ContainsAny(name, "_.") && !strings.Contains(name, "--") {
		return name
	}
	normalized := make([]byte, 0, len(name))
	for i := range len(name) {
		switch {
		case !isSeparator(name[i]):
			normalized = append(normalized, name[i])
		case i == 0 || !isSeparator(name[i-1]):
			normalized = append(normalized, '-')
		}
	}
	return string(normalized)
}

func isSeparator(c byte) bool { return c == '-' || c == '_' || c == '.' }
