package evaluate

import (
	"maps"
	"slices"
	"time"

	"offing/registry/policy"
)

// dependencyHoldWindow is how long after reaching the minimum age a version is checked for held dependencies, and the
// maximum time by which they delay it. Older versions cause no dependency checks.
const dependencyHoldWindow = 48 * time.Hour

// GetHoldWindow returns dependencyHoldWindow, plus the time by which an override lets the package leave quarantine
// before its dependencies.
func (e *Evaluator) GetHoldWindow() time.Duration {
	if e.Rules.Override == nil {
		return dependencyHoldWindow
	}
	return dependencyHoldWindow + max(0, e.Ring.MinAge-e.Rules.MinAge)
}

// DependencyHold is the result of checking the exact-version dependencies of one version. A version cannot be
// installed until those are allowed too, and they are often published minutes after it.
type DependencyHold struct {
	// Dependency is the held dependency that leaves quarantine last. It is zero if none is held.
	Dependency policy.BlockingFile
	// The check is repeated if it was not complete, or if the rules or the version's fast-track status have changed.
	IsComplete, IsFastTracked bool
	RuleSet                   *policy.RuleSet
}

// DependencyHolds are the holds of one package by ring and version. The set is immutable, and nil is the empty set.
type DependencyHolds struct{ holds map[holdKey]DependencyHold }

type holdKey struct{ ring, version string }

// WithHolds returns a copy of h in which each of versions has the corresponding element of holds in ring.
func (h *DependencyHolds) WithHolds(ring *policy.Ring, versions []string, holds []DependencyHold) *DependencyHolds {
	updated := &DependencyHolds{map[holdKey]DependencyHold{}}
	if h != nil {
		maps.Copy(updated.holds, h.holds)
	}
	for i, version := range versions {
		updated.holds[holdKey{ring.Name, version}] = holds[i]
	}
	return updated
}

func (h *DependencyHolds) findHold(ring *policy.Ring, version string) (hold DependencyHold, ok bool) {
	if h != nil {
		hold, ok = h.holds[holdKey{ring.Name, version}]
	}
	return hold, ok
}

// needsDependencyCheck reports whether version, one of whose files has verdict, lacks a current DependencyHold.
func (e *Evaluator) needsDependencyCheck(version string, verdict *policy.Verdict) bool {
	isFastTrackWaiver := func(f policy.Finding) bool { return f.Waiver == policy.WaiverFastTrack }
	switch hold, ok := e.Holds.findHold(e.Ring, version); {
	case ok && hold.Dependency.Name != "" && verdict.Kind == policy.Held:
		return hold.RuleSet != e.RuleSet || !hold.IsComplete
	case ok && hold.IsComplete && (hold.IsFastTracked || !slices.ContainsFunc(verdict.Waived, isFastTrackWaiver)):
		return false
	}
	sinceEligible := e.clock.FreshUntil.Sub(verdict.EligibleAt)
	return e.Rules.MinAge > 0 && verdict.Kind == policy.Allowed && sinceEligible >= 0 && sinceEligible < e.GetHoldWindow()
}
