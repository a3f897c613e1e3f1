package npm

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/Masterminds/semver/v3"

	"offing/internal/lib/ascii"
	"offing/registry"
)

// looseVersionPattern matches the legacy, non-strict version syntax that npm still accepts, such as v1.0.0, 1.02.0 and
// 0.1.0beta.
var looseVersionPattern = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^[v=\s]*(\d+)\.(\d+)\.(\d+)(?:-([0-9A-Za-z.-]+)|([A-Za-z][0-9A-Za-z.-]*))?(?:\+[0-9A-Za-z.-]+)?$`)
})

// parseVersion returns nil if text is not a strict or loose semantic version.
func parseVersion(text string) *semver.Version {
	if v, err := semver.StrictNewVersion(text); err == nil {
		return v
	}
	match := looseVersionPattern().FindStringSubmatch(text)
	if match == nil {
		return nil
	}
	var numbers [3]uint64
	for i := range numbers {
		var err error
		if numbers[i], err = strconv.ParseUint(match[i+1], 10, 64); err != nil {
			return nil
		}
	}
	return semver.New(numbers[0], numbers[1], numbers[2], match[4]+match[5], "")
}

// isPathSafeVersion reports whether version needs no escaping in a URL path or in JSON.
func isPathSafeVersion(version string) bool {
	return len(version) <= semver.MaxVersionLen && ascii.IsIdentifier(version, ".-+_")
}

var compareVersions = registry.NewVersionComparator(parseVersion)

func isPrerelease(version string) bool {
	v := parseVersion(version)
	return v != nil && v.Prerelease() != ""
}

func parseRange(text string) (func(version string) bool, error) {
	text = strings.TrimSpace(text)
	if text == "" || text == "*" {
		return func(string) bool { return true }, nil
	}
	if parseVersion(text) != nil {
		return func(version string) bool { return compareVersions(version, text) == 0 }, nil
	}
	constraints, err := semver.NewConstraint(text)
	if err != nil {
		return nil, fmt.Errorf("%q is not an npm range such as 1.2.3, ^1.2.0 or \">=1.0.0 <1.4.0\": %w", text, err)
	}
	constraints.IncludePrerelease = true
	return func(version string) bool {
		v := parseVersion(version)
		return v != nil && constraints.Check(v)
	}, nil
}
