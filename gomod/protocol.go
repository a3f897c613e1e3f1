// Package gomod implements Go modules: the GOPROXY protocol, the checksum database, module paths and versions, and the
// go command. It contains no policy.
package gomod

import (
	"cmp"
	"fmt"
	"path"
	"reflect"
	"strings"

	constraints "github.com/Masterminds/semver/v3"
	"golang.org/x/mod/modfile"
	"golang.org/x/mod/module"
	"golang.org/x/mod/semver"

	"offing/registry"
)

// Protocol is the descriptor of Go modules.
var Protocol = &registry.Descriptor{
	ID:                 "go",
	OSVEcosystem:       "Go",
	IsOptional:         true,
	PURLType:           "golang",
	GetDefaultUpstream: func() string { return "https://" + getPublicHost("proxy") + "/" },
	CanonicalizeName:   func(name string) (string, error) { return name, module.CheckPath(name) },
	// Paths that differ in case are different modules, but most code hosts serve one repository under all of them. So a
	// block or an advisory applies to every spelling.
	FoldName:             strings.ToLower,
	CompareVersions:      compareVersions,
	IsPrerelease:         func(version string) bool { return semver.Prerelease(addVersionPrefix(version)) != "" },
	ParseRange:           parseRange,
	ParseSidecarManifest: parseManifest,
	GetManifestFile:      func(_, version string) string { return version + modSuffix },
	GetFileVersion:       func(file string) string { return strings.TrimSuffix(file, path.Ext(file)) },
	IsGraphFile:          func(file string) bool { return !strings.HasSuffix(file, zipSuffix) },
}

// A version has three files, whose names are the version and one of these suffixes.
const (
	infoSuffix = ".info"
	modSuffix  = ".mod"
	zipSuffix  = ".zip"
)

// getPublicHost returns the host of one of the Go project's services, which share the domain of its libraries.
func getPublicHost(service string) string {
	domain, _, _ := strings.Cut(reflect.TypeFor[module.Version]().PkgPath(), "/")
	return service + "." + domain
}

// splitFileName returns the version and the suffix of file. ok is false for an unknown suffix.
func splitFileName(file string) (version, suffix string, ok bool) {
	suffix = path.Ext(file)
	return file[:len(file)-len(suffix)], suffix, suffix == infoSuffix || suffix == modSuffix || suffix == zipSuffix
}

// isExactVersion reports whether version is a canonical version of the module called name, and not a query such as a
// branch. It does not allocate for such a version.
func isExactVersion(name, version string) bool {
	_, pathMajor, _ := module.SplitPathVersion(name)
	base := strings.TrimSuffix(version, "+incompatible")
	return len(version) <= registry.MaxVersionLength && base != "" && semver.Canonical(base) == base && module.MatchPathMajor(version, pathMajor)
}

// escapeVersionPath returns the protocol's case encoding of name and version, joined by separator.
func escapeVersionPath(name, separator, version string) (string, error) {
	escapedName, nameErr := module.EscapePath(name)
	escapedVersion, versionErr := module.EscapeVersion(version)
	return escapedName + separator + escapedVersion, cmp.Or(nameErr, versionErr)
}

// addVersionPrefix converts the spelling of OSV, which has no leading "v", to that of the go command.
func addVersionPrefix(version string) string {
	if strings.HasPrefix(version, "v") {
		return version
	}
	return "v" + version
}

func compareVersions(a, b string) int {
	x, y := addVersionPrefix(a), addVersionPrefix(b)
	if order := semver.Compare(x, y); order != 0 || semver.IsValid(x) {
		return order
	}
	return strings.Compare(a, b)
}

func parseRange(text string) (func(string) bool, error) {
	text = strings.TrimSpace(text)
	if text == "" || text == "*" {
		return func(string) bool { return true }, nil
	}
	if exact := addVersionPrefix(text); module.CanonicalVersion(exact) == exact {
		return func(version string) bool { return compareVersions(version, exact) == 0 }, nil
	}
	bounds, err := constraints.NewConstraint(text)
	if err != nil {
		return nil, fmt.Errorf("%q is not a range of module versions: write one such as v1.2.3, v1.2 or >=v1.2.0, <v1.4.0", text)
	}
	bounds.IncludePrerelease = true
	return func(version string) bool {
		v, err := constraints.NewVersion(version)
		return err == nil && bounds.Check(v)
	}, nil
}

// parseManifest returns the requirements of a go.mod file. Each is exact, because the go command reads the go.mod file
// of that version even if it selects a higher one.
func parseManifest(text []byte) (manifest registry.Manifest) {
	file, err := modfile.ParseLax("go.mod", text, nil)
	if err != nil {
		return manifest // The go command cannot parse the file either.
	}
	for _, require := range file.Require {
		if required := require.Mod; module.CheckPath(required.Path) == nil && isExactVersion(required.Path, required.Version) {
			manifest.Dependencies = append(manifest.Dependencies, registry.Dependency{Name: required.Path, Range: required.Version, Exact: true})
		}
	}
	return manifest
}
