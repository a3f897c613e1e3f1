package policy

import (
	"slices"
	"strings"
	"time"
)

// DefaultRing is the name of the ring that the top-level configuration keys define.
const DefaultRing = "default"

// Threshold is the lowest advisory severity that denies a version.
type Threshold uint8

// The thresholds, strictest first.
const (
	BlockAny Threshold = iota
	BlockModerate
	BlockHigh
	BlockCritical
	BlockMalware
)

// coversSeverity reports whether an advisory of severity s denies a version. Unscored counts as High.
func (t Threshold) coversSeverity(s Severity) bool {
	if s == Unscored {
		s = High
	}
	return t != BlockMalware && s >= Low+Severity(t)
}

// Settings is the policy configuration of a ring.
type Settings struct {
	MinAge time.Duration
	// FastTrack is the minimum age for a version that OSV names as a fix. Zero disables it.
	FastTrack time.Duration
	// Report allows held, vulnerable and suspicious versions, and only records the findings.
	Report bool
	Block  Threshold
	// AllowUnfixed waives advisories that name no fix, except for malware.
	AllowUnfixed bool
	// Grace is how long after a new advisory lockfiles may still fetch a version that was downloaded before it.
	Grace time.Duration
	// RequestNewPackages holds every version of a public package that the mirror has never delivered.
	RequestNewPackages bool
	Inspect            InspectSettings
}

// GetMinAge returns the minimum age that applies to f.
func (s *Settings) GetMinAge(f *Facts) time.Duration {
	if s.FastTrack > 0 && len(f.Fixes) > 0 {
		return min(s.MinAge, s.FastTrack)
	}
	return s.MinAge
}

// Ring is a group of callers that share Settings. It must not be modified once in use, because caches are keyed by its
// address.
type Ring struct {
	Name string
	// Ancestors are the rings whose blocks and freezes this one inherits.
	Ancestors []string
	Settings
	// Can is the set of rights of the ring's tokens. It is not inherited.
	Can Rights
	// Contact names the approver in denial messages.
	Contact string
	// Limits has one list of name patterns for each ring, among this one and its ancestors, that sets a list. A package
	// must match every list.
	Limits [][]Package
	// Overrides replace MinAge for some packages. The first one that matches a package applies.
	Overrides []Override
}

// OverrideIDPrefix starts every Override.ID.
const OverrideIDPrefix = "override-"

// Override is another minimum age for the packages that match one of its name patterns.
type Override struct {
	// ID is OverrideIDPrefix followed by the position of the override in the configuration, counted from 1.
	ID       string
	Packages []Package
	MinAge   time.Duration
}

// IsWithin reports whether r is the ring name or one of its descendants. An empty name matches every ring.
func (r *Ring) IsWithin(name string) bool {
	return name == "" || name == r.Name || slices.Contains(r.Ancestors, name)
}

// AllowsPackage reports whether a package satisfies Limits. matches reports whether a pattern covers that package.
func (r *Ring) AllowsPackage(matches func(pattern Package) bool) bool {
	for _, limit := range r.Limits {
		if !slices.ContainsFunc(limit, matches) {
			return false
		}
	}
	return true
}

// Package identifies a package. As a pattern, each * in Name matches any sequence of characters.
type Package struct {
	Ecosystem string `json:"ecosystem"`
	Name      string `json:"name"`
}

func (p Package) String() string { return p.Ecosystem + ":" + p.Name }

// MatchGlob reports whether name matches pattern, in which each * matches any sequence of characters, including
// slashes.
func MatchGlob(pattern, name string) bool {
	head, remaining, hasWildcard := strings.Cut(pattern, "*")
	if !hasWildcard {
		return pattern == name
	}
	name, ok := strings.CutPrefix(name, head)
	for ok {
		var part string
		if part, remaining, hasWildcard = strings.Cut(remaining, "*"); !hasWildcard {
			return strings.HasSuffix(name, part)
		}
		_, name, ok = strings.Cut(name, part)
	}
	return false
}
