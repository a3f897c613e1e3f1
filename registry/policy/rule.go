package policy

import (
	"slices"
	"time"
)

// Action is the effect of a Rule.
type Action string

// The actions.
const (
	Allow  Action = "allow"
	Block  Action = "block"
	Freeze Action = "freeze"
	// OverrideAge describes an Override in a list of rules. No stored rule has this action.
	OverrideAge Action = "override"
)

// Rule is an exception, block or freeze that Author created.
type Rule struct {
	ID     string `json:"id"`
	Action Action `json:"action"`
	// Ring limits the rule to one ring; empty means all rings. A block or freeze also applies to the ring's
	// descendants. An exception does not.
	Ring    string    `json:"ring,omitempty"`
	Author  string    `json:"author"`
	Reason  string    `json:"reason,omitempty"`
	Created time.Time `json:"created,omitzero"`
	Expires time.Time `json:"expires,omitzero"`

	Targets []Target  `json:"targets,omitempty"` // Block
	Grants  []Grant   `json:"grants,omitempty"`  // Allow
	At      time.Time `json:"at,omitzero"`       // Freeze
	MinAge  string    `json:"min_age,omitempty"` // OverrideAge
	Rings   []string  `json:"rings,omitempty"`   // OverrideAge
}

// Target is a package pattern and a version range. An empty Range covers every version.
type Target struct {
	Package
	Range string `json:"range,omitempty"`
}

// Grant is an exception for one version. It covers only the files and causes that existed when it was created.
// The cause RefNewPackage is waived for every version.
// If Version is empty, it is a waiver: it has no Files, and waives vulnerabilities for every version of the package.
type Grant struct {
	Package
	Version string `json:"version"`
	// Files maps each file name to its digest. The digest is empty if upstream gave none and the file had not been
	// downloaded.
	Files        map[string]string `json:"files"`
	WaivedCauses []Cause           `json:"lifts"`
	// Signals are those that the version had when the exception was created.
	Signals []Signal `json:"signals,omitempty"`
	// IsAdoption is true if the version was allowed because a project already used it.
	IsAdoption bool `json:"pinned_only,omitempty"`
}

// RuleSet is a set of rules. It is immutable, because caches are keyed by its address.
type RuleSet struct{ Rules []*Rule }

// Rules is the policy that applies to one package in one ring.
type Rules struct {
	Settings
	// Override is the source of Settings.MinAge, or nil if that is the ring's.
	Override *Override
	// Excluded is true if Ring.Limits does not allow the package.
	Excluded bool
	// Applicable has the rules that apply, reduced to the targets and grants that match the package.
	Applicable []Rule
	// InRange reports whether version is in a Target's Range.
	InRange func(versionRange, version string) bool
}

// SelectRules returns the policy for pkg in ring. matches reports whether a pattern covers pkg, with its ecosystem's
// name normalization. A nil RuleSet is empty.
func (s *RuleSet) SelectRules(ring *Ring, pkg Package, matches func(pattern Package) bool) Rules {
	rules := Rules{Settings: ring.Settings, Excluded: !ring.AllowsPackage(matches)}
	if i := slices.IndexFunc(ring.Overrides, func(o Override) bool { return slices.ContainsFunc(o.Packages, matches) }); i >= 0 {
		rules.Override, rules.MinAge = &ring.Overrides[i], ring.Overrides[i].MinAge
	}
	if s == nil {
		return rules
	}
	for _, rule := range s.Rules {
		if !rule.AppliesTo(ring) {
			continue
		}
		narrowed := *rule
		narrowed.Targets = filterSlice(rule.Targets, func(t *Target) bool { return matches(t.Package) })
		narrowed.Grants = filterSlice(rule.Grants, func(g *Grant) bool { return g.Package == pkg })
		if rule.Action == Freeze || len(narrowed.Targets)+len(narrowed.Grants) > 0 {
			rules.Applicable = append(rules.Applicable, narrowed)
		}
	}
	return rules
}

func filterSlice[T any](all []T, keep func(*T) bool) (filtered []T) {
	for i := range all {
		if keep(&all[i]) {
			filtered = append(filtered, all[i])
		}
	}
	return filtered
}

// AppliesTo reports whether the rule applies to a ring.
func (r *Rule) AppliesTo(ring *Ring) bool {
	if r.Action == Allow {
		return r.Ring == "" || r.Ring == ring.Name
	}
	return ring.IsWithin(r.Ring)
}

// IsExpired reports whether the rule has expired at now.
func (r *Rule) IsExpired(now time.Time) bool { return !r.Expires.IsZero() && !now.Before(r.Expires) }

// waivesFinding reports whether g, whose rule was created at created, waives finding for the file f.
func (g *Grant) waivesFinding(finding *Finding, f *Facts, created time.Time) bool {
	digest, isListed := g.Files[f.File]
	coversFile := isListed && (digest == f.Digest || digest == "" && !f.Replaced.After(created))
	coversPackage := g.Version == "" && finding.Kind == Vulnerable || finding.Cause == Cause{Held, RefNewPackage}
	if f.IsProbed { // Such a file has no digest until it is downloaded, so only its times show whether it is the same.
		coversFile = (coversFile || !isListed && g.Version == f.Version && !f.GetAgeStart().After(created)) && !f.Replaced.After(created)
	}
	if !coversFile && !coversPackage {
		return false
	}
	return slices.ContainsFunc(g.WaivedCauses, func(waived Cause) bool {
		switch {
		case waived.Kind != finding.Kind || finding.Kind == Blocked:
			return false
		case finding.Advisory != nil:
			return finding.Advisory.HasID(waived.Ref)
		case finding.Kind == Suspicious:
			return includesSignalIDs(waived.Ref, finding.Ref)
		case finding.Kind == Removed:
			return !finding.Time.After(created)
		default:
			return waived.Ref == finding.Ref
		}
	})
}
