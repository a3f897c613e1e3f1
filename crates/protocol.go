// Package crates implements the Rust ecosystem: the sparse index, crate downloads, crate names and versions, and cargo.
// It contains no policy.
package crates

import (
	"fmt"
	"strings"

	"github.com/Masterminds/semver/v3"
	"github.com/git-pkgs/purl"

	"offing/internal/ecosystem"
	"offing/internal/lib/ascii"
	"offing/registry"
	"offing/registry/upstream"
)

// Protocol is the crates descriptor.
var Protocol = &registry.Descriptor{
	ID:                 "crates",
	OSVEcosystem:       "crates.io",
	PURLType:           "cargo",
	GetDefaultUpstream: func() string { return strings.Replace(purl.DefaultRegistry("cargo"), "://", "://index.", 1) + "/" },
	CanonicalizeName:   canonicalizeName,
	FoldName:           func(name string) string { return strings.ReplaceAll(strings.ToLower(name), "_", "-") },
	CompareVersions:    compareVersions,
	IsPrerelease:       isPrerelease,
	ParseRange:         parseRange,
	Inspection:         inspectionRules,
	GetArchiveLayout:   getArchiveLayout,
}

var registryProtocol = ecosystem.RegistryProtocol{
	Descriptor: Protocol,
	NewSource:  newSource,
	NewHandler: func(repo registry.Repository, routes *upstream.RouteTable) registry.Handler {
		return handler{repo, routes}
	},
	FormatAuthorization: func(token string) string { return token },
}

const maxNameLength = 64

// canonicalizeName validates name and converts it to lower case. Like the index, it distinguishes "-" from "_".
func canonicalizeName(name string) (string, error) {
	if len(name) > maxNameLength {
		return "", fmt.Errorf("a crate name has at most %d characters", maxNameLength)
	}
	if !ascii.IsToken(name, "-_") || name[0] == '-' {
		return "", fmt.Errorf("%q is not a crate name: use letters, digits, '-' and '_'", name)
	}
	return strings.ToLower(name), nil
}

// isPathSafeVersion reports whether text has the character set of a version, and so needs no escaping in a URL path.
func isPathSafeVersion(text string) bool {
	return len(text) <= semver.MaxVersionLen && ascii.IsToken(text, ".+-") && '0' <= text[0] && text[0] <= '9'
}

// formatIndexPrefix returns the directory of a crate's index file. It preserves the case of name.
func formatIndexPrefix(name string) string {
	switch len(name) {
	case 1:
		return "1"
	case 2:
		return "2"
	case 3:
		return "3/" + name[:1]
	default:
		return name[:2] + "/" + name[2:4]
	}
}

// compareVersions ignores build metadata, like the registry's uniqueness check.
var compareVersions = registry.NewVersionComparator(parseVersion)

// parseVersion returns nil if version is not a semantic version.
func parseVersion(version string) *semver.Version {
	v, _ := semver.StrictNewVersion(version)
	return v
}

func isPrerelease(version string) bool {
	version, _, _ = strings.Cut(version, "+")
	return strings.Contains(version, "-")
}

func parseRange(text string) (func(string) bool, error) {
	if text = strings.TrimSpace(text); text == "" || text == "*" {
		return func(string) bool { return true }, nil
	}
	constraints, err := semver.NewConstraint(text)
	if err != nil {
		return nil, fmt.Errorf("%q is not a cargo version range: write one such as 1.2.3, ^1.2 or >=1.2, <2", text)
	}
	constraints.IncludePrerelease = true
	return func(version string) bool {
		v, err := semver.StrictNewVersion(version)
		return err == nil && constraints.Check(v)
	}, nil
}
