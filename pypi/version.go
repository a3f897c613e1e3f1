package pypi

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/google/osv-scalibr/semantic"
)

// versionPattern is the PEP 440 grammar. Package semantic compares arbitrary text, and exposes neither validity nor the
// components of a version.
var versionPattern = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?i)^v?((?:\d+!)?\d+(?:\.\d+)*)` +
		`([-_.]?(?:alpha|beta|preview|pre|rc|a|b|c)[-_.]?\d*)?` +
		`(?:-\d+|[-_.]?(?:post|rev|r)[-_.]?\d*)?` +
		`([-_.]?dev[-_.]?\d*)?` +
		`(?:\+[a-z\d]+(?:[-_.][a-z\d]+)*)?$`)
})

// The capture groups of versionPattern.
const (
	releaseGroup = iota + 1
	preGroup
	devGroup
)

// isDottedNumeric reports whether version consists only of dot-separated numbers. It is the fast path for most
// versions.
func isDottedNumeric(version string) bool {
	for part := range strings.SplitSeq(version, ".") {
		if part == "" || strings.TrimLeft(part, "0123456789") != "" {
			return false
		}
	}
	return true
}

func isValidVersion(version string) bool {
	return isDottedNumeric(version) || versionPattern().MatchString(version)
}

func isPrerelease(version string) bool {
	if isDottedNumeric(version) {
		return false
	}
	parts := versionPattern().FindStringSubmatch(version)
	return parts != nil && (parts[preGroup] != "" || parts[devGroup] != "")
}

// parsedVersion is a version that is parsed once for repeated comparisons.
type parsedVersion struct {
	text   string
	parsed semantic.Version // nil if text is not a PEP 440 version
}

func parseVersion(version string) parsedVersion {
	if isValidVersion(version) {
		if parsed, err := semantic.ParsePyPIVersion(version); err == nil {
			return parsedVersion{version, parsed}
		}
	}
	return parsedVersion{text: version}
}

func (a parsedVersion) compareTo(b parsedVersion) int {
	switch {
	case a.parsed == nil && b.parsed == nil:
		return strings.Compare(a.text, b.text)
	case a.parsed == nil:
		return -1
	case b.parsed == nil:
		return 1
	}
	result, _ := a.parsed.Compare(b.parsed) // Compare fails only for versions of different ecosystems.
	return result
}

func compareVersions(a, b string) int {
	if a == b {
		return 0
	}
	return parseVersion(a).compareTo(parseVersion(b))
}

// parseRange parses a comma-separated list of PEP 440 specifiers.
func parseRange(text string) (func(string) bool, error) {
	var clauses []func(parsedVersion) bool
	if trimmed := strings.TrimSpace(text); trimmed != "" && trimmed != "*" {
		for specifier := range strings.SplitSeq(strings.TrimSuffix(trimmed, ","), ",") {
			clause := parseSpecifier(strings.TrimSpace(specifier))
			if clause == nil {
				return nil, fmt.Errorf("%q is not a PEP 440 range: write one such as 1.2.3, ==1.2.* or >=1.2,<2", text)
			}
			clauses = append(clauses, clause)
		}
	}
	return func(version string) bool {
		v := parseVersion(version)
		for _, matches := range clauses {
			if !matches(v) {
				return false
			}
		}
		return true
	}, nil
}

// parseSpecifier returns the predicate for one specifier, or nil if text is invalid.
func parseSpecifier(text string) func(parsedVersion) bool {
	operand := strings.TrimLeft(text, "=!<>~")
	operator := text[:len(text)-len(operand)]
	operand = strings.TrimSpace(operand)
	if operator == "===" && operand != "" {
		return func(v parsedVersion) bool { return strings.EqualFold(v.text, operand) }
	}
	if prefix, ok := strings.CutSuffix(operand, ".*"); ok {
		return parseWildcard(operator, prefix)
	}
	bound := parseVersion(operand)
	if bound.parsed == nil {
		return nil
	}
	// If the bound has no local label, ignore the candidate's: ==1.0 matches 1.0+cpu.
	compareToBound := func(v parsedVersion) int {
		if public, _, local := strings.Cut(v.text, "+"); local && !strings.Contains(operand, "+") {
			v = parseVersion(public)
		}
		return v.compareTo(bound)
	}
	switch operator {
	case "", "==":
		return func(v parsedVersion) bool { return compareToBound(v) == 0 }
	case "!=":
		return func(v parsedVersion) bool { return compareToBound(v) != 0 }
	case "<":
		return func(v parsedVersion) bool { return compareToBound(v) < 0 }
	case "<=":
		return func(v parsedVersion) bool { return compareToBound(v) <= 0 }
	case ">":
		return func(v parsedVersion) bool { return compareToBound(v) > 0 }
	case ">=":
		return func(v parsedVersion) bool { return compareToBound(v) >= 0 }
	case "~=":
		release := versionPattern().FindStringSubmatch(operand)[releaseGroup]
		if series := parseWildcard("==", release[:max(strings.LastIndexByte(release, '.'), 0)]); series != nil {
			return func(v parsedVersion) bool { return compareToBound(v) >= 0 && series(v) }
		}
	}
	return nil
}

// parseWildcard returns the predicate for "==prefix.*" or "!=prefix.*", or nil if operator or prefix is invalid.
func parseWildcard(operator, prefix string) func(parsedVersion) bool {
	last := strings.LastIndexAny(prefix, ".!v") + 1
	number, err := strconv.ParseUint(prefix[last:], 10, 63)
	if err != nil || operator != "" && operator != "==" && operator != "!=" {
		return nil
	}
	// dev0 is the lowest version of a release.
	first, next := parseVersion(prefix+".dev0"), parseVersion(prefix[:last]+strconv.FormatUint(number+1, 10)+".dev0")
	if first.parsed == nil {
		return nil
	}
	return func(v parsedVersion) bool {
		return (v.compareTo(first) >= 0 && v.compareTo(next) < 0) == (operator != "!=")
	}
}
