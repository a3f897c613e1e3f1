package npm

import (
	"strings"

	"github.com/Masterminds/semver/v3"

	"offing/registry"
)

// splitTarballPath splits [PREFIX/]NAME/-/FILE.tgz into NAME and FILE.tgz. PREFIX is the path of the registry through
// which a lockfile was written, such as "artifactory/api/npm/npm-virtual": npm keeps it when it replaces the host.
func splitTarballPath(path string) (name, file string, ok bool) {
	if !strings.HasSuffix(path, tarballSuffix) {
		return "", "", false
	}
	directory, file, ok := strings.CutLast(path, "/-/")
	if !ok {
		return "", "", false
	}
	start := strings.LastIndexByte(directory, '/') + 1
	if scopeStart := strings.LastIndexByte(directory[:max(start-1, 0)], '/') + 1; strings.HasPrefix(directory[scopeStart:], "@") {
		start = scopeStart
	}
	return directory[start:], file, true
}

// isTarballPath reports whether path, relative to the server's root, belongs to the npm handler even if it is outside
// its mount. Some npm releases omit the registry's path from tarball URLs, even for the package named "npm".
func isTarballPath(path string) bool {
	_, _, ok := splitTarballPath(path)
	return ok
}

// newTarballAliasMatcher implements registry.Descriptor.NewFileAliasMatcher. The registry normalised the versions in
// old packuments but not their tarball names, so lockfiles have widget-3001.0001.0000-dev.tgz for 3001.1.0-dev. alias
// matches the version whose upstream tarball has that name. A loose version also matches its normalised form, because
// an upstream proxy may have renamed the tarball.
func newTarballAliasMatcher(name, alias string) func(registry.File) bool {
	suffix := "/" + trimScope(name) + "-" + alias + tarballSuffix
	var normalized string
	if _, err := semver.StrictNewVersion(alias); err != nil {
		if version := parseVersion(alias); version != nil {
			normalized = version.String()
		}
	}
	return func(file registry.File) bool {
		return file.Version == normalized || strings.HasSuffix(file.Location, suffix)
	}
}
