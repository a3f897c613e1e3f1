package maven

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/google/osv-scalibr/semantic"

	"offing/internal/lib/ascii"
	"offing/registry"
)

// isValidVersion reports whether text names one version and needs no escaping in a URL path or in XML. It rejects the
// dynamic versions of Maven and Gradle.
func isValidVersion(text string) bool {
	return len(text) <= registry.MaxVersionLength && ascii.IsIdentifier(text, ".-_+~") &&
		!strings.HasSuffix(text, "+") && text != "LATEST" && text != "RELEASE"
}

func isSnapshot(version string) bool { return strings.HasSuffix(version, "-SNAPSHOT") }

// parsedVersion has the order in which advisories are matched.
type parsedVersion struct{ semantic.MavenVersion }

// parseVersion returns nil if text is not a valid version.
func parseVersion(text string) *parsedVersion {
	if !isValidVersion(text) {
		return nil
	}
	return &parsedVersion{semantic.ParseMavenVersion(text)}
}

// Compare returns the order of v and other.
func (v *parsedVersion) Compare(other *parsedVersion) int {
	order, _ := v.MavenVersion.Compare(other.MavenVersion) // It fails only for another ecosystem's version.
	return order
}

var compareVersions = registry.NewVersionComparator(parseVersion)

var getPrereleasePattern = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?i)[^a-z]((alpha|beta|milestone|rc|cr|snapshot|preview|ea|dev)([^a-z]|$)|[abm]\d)`)
})

func isPrerelease(version string) bool { return getPrereleasePattern().MatchString(version) }

// interval is one bracketed part of a range. A nil bound is unbounded.
type interval struct {
	lower, upper                 *parsedVersion
	includesLower, includesUpper bool
}

func (i interval) containsVersion(v *parsedVersion) bool {
	isOrdered := func(low, high *parsedVersion, isInclusive bool) bool {
		if low == nil || high == nil {
			return true
		}
		order := low.Compare(high)
		return order < 0 || order == 0 && isInclusive
	}
	return isOrdered(i.lower, v, i.includesLower) && isOrdered(v, i.upper, i.includesUpper)
}

// parseInterval parses text such as "[1.0,2.0)" or "[1.0]", which must end in a closing bracket.
func parseInterval(text string) (i interval, isValid bool) {
	if text[0] != '[' && text[0] != '(' {
		return i, false
	}
	lower, upper, hasComma := strings.Cut(text[1:len(text)-1], ",")
	if !hasComma {
		upper = lower
	}
	i = interval{parseVersion(lower), parseVersion(upper), text[0] == '[', text[len(text)-1] == ']'}
	if i.lower == nil || i.upper == nil {
		return i, hasComma && (i.lower != nil || lower == "") && (i.upper != nil || upper == "")
	}
	order := i.lower.Compare(i.upper)
	return i, order < 0 || order == 0 && i.includesLower && i.includesUpper
}

// parseRange parses a bare version, or a comma-separated union of intervals.
func parseRange(text string) (func(string) bool, error) {
	remaining := strings.ReplaceAll(text, " ", "")
	switch {
	case remaining == "" || remaining == "*":
		return func(string) bool { return true }, nil
	case isValidVersion(strings.TrimSpace(text)):
		remaining = "[" + remaining + "]"
	}
	var intervals []interval
	for remaining != "" {
		next, isValid, end := interval{}, false, strings.IndexAny(remaining, "])")+1
		if end > 0 {
			next, isValid = parseInterval(remaining[:end])
		}
		if !isValid {
			return nil, fmt.Errorf("%q is not a Maven version range: write one such as 1.2.3, [1.2,2.0) or (,1.0],[1.2,)", text)
		}
		intervals, remaining = append(intervals, next), strings.TrimPrefix(remaining[end:], ",")
	}
	return func(version string) bool {
		v := parseVersion(version)
		return v != nil && slices.ContainsFunc(intervals, func(i interval) bool { return i.containsVersion(v) })
	}, nil
}
