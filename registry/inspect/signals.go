package inspect

import (
	"fmt"
	"path"
	"slices"
	"time"

	"offing/internal/lib/sanitize"
	"offing/registry/policy"
)

const (
	// youngAge is the age below which a package counts as new.
	youngAge = 30 * day
	// dormantPeriod is the time without a release after which a package counts as dormant.
	dormantPeriod = 365 * day
	// burstPeriod is the time within which releases and yanks count as one event.
	burstPeriod = 7 * day
	// maxAddedDependencies limits the lookups for one release. More added dependencies are a signal.
	maxAddedDependencies = 200
	maxExcerptLength     = 120
)

// isNewAt reports whether the package was new when r was published. If every earlier release is rejected, the package
// stays new for as long as its first release is recent.
func (e *Evidence) isNewAt(r, baseline *Release) bool {
	return !e.FirstPublished.IsZero() && r.lastAt.Sub(e.FirstPublished) < youngAge || baseline == nil && e.IsNewPackage()
}

// quoteExcerpt bounds and quotes text that the publisher chose.
func quoteExcerpt(text string) string {
	return `"` + sanitize.TruncateText(sanitize.ReplaceUnprintable(text), maxExcerptLength) + `"`
}

func formatDate(t time.Time) string { return t.UTC().Format(time.DateOnly) }

type signalList []policy.Signal

func (l *signalList) addSignal(id policy.SignalID, format string, args ...any) {
	*l = append(*l, policy.Signal{ID: id, Detail: fmt.Sprintf(format, args...)})
}

// listMetadataSignals returns the signals of Releases[position] that need only the index. baseline may be nil.
func (s *Assessor) listMetadataSignals(position int, baseline *Release) (signals signalList) {
	r, previous, comparison := s.Releases[position], &Release{}, ""
	if baseline != nil {
		previous, comparison = baseline, ", which "+baseline.Version+" does not have"
	}
	switch {
	case r.InstallScript == "" || r.InstallScript == previous.InstallScript:
	case previous.InstallScript == "":
		signals.addSignal(policy.SignalInstallScript, "adds the install script %s%s", quoteExcerpt(r.InstallScript), comparison)
	default:
		signals.addSignal(policy.SignalScriptChanged, "changes the install script of %s to %s", previous.Version, quoteExcerpt(r.InstallScript))
	}
	added := subtractNames(r.RemoteDependencies, previous.RemoteDependencies)
	for _, dependency := range added[:min(len(added), maxSignalsPerID)] {
		signals.addSignal(policy.SignalRemoteDependency, "adds the dependency %s from outside the registry", quoteExcerpt(dependency))
	}
	if baseline == nil && s.ConfusableName != "" && s.IsNewPackage() {
		signals.addSignal(policy.SignalConfusableName, "is a new package whose name resembles %s", s.ConfusableName)
	}
	if s.isNewAt(r, baseline) {
		signals.addSignal(policy.SignalNewPackage, "belongs to a package that was first published on %s", formatDate(s.FirstPublished))
	}
	if r.idlePeriod >= dormantPeriod {
		signals.addSignal(policy.SignalDormantPackage, "follows %d days without a release", r.idlePeriod/day)
	}
	if r.withdrawnVersion != "" {
		signals.addSignal(policy.SignalYankedVersions, "follows %s, which upstream has since yanked or removed", r.withdrawnVersion)
	}
	if baseline != nil {
		s.addOriginSignals(&signals, position, baseline)
	}
	return signals
}

// addOriginSignals adds the signals on who published Releases[position], and how.
func (s *Assessor) addOriginSignals(signals *signalList, position int, baseline *Release) {
	r := s.Releases[position]
	switch {
	case baseline.HasProvenance && !r.HasProvenance:
		signals.addSignal(policy.SignalProvenanceLost, "has no provenance, which %s has", baseline.Version)
	case baseline.HasTrustedPublisher && !r.HasTrustedPublisher:
		signals.addSignal(policy.SignalProvenanceLost, "does not come from a trusted publisher, as %s does", baseline.Version)
	}
	if r.Publisher != "" && (baseline.Publisher != "" || baseline.HasTrustedPublisher) && !s.isKnownPublisher(position) {
		signals.addSignal(policy.SignalNewPublisher, "was published by %s, who published none of the preceding releases", quoteExcerpt(r.Publisher))
	}
	// A project that resumes after a pause has often moved to an organization, or into its owner's monorepo.
	isRevival := r.idlePeriod >= dormantPeriod && (path.Base(r.Repository) == path.Base(baseline.Repository) || path.Dir(r.Repository) == path.Dir(baseline.Repository))
	if r.Repository != baseline.Repository && r.Repository != "" && baseline.Repository != "" && !isRevival {
		signals.addSignal(policy.SignalRepositoryChanged, "changes the repository from %s to %s", quoteExcerpt(baseline.Repository), quoteExcerpt(r.Repository))
	}
	if r.IsSource && !baseline.IsSource {
		signals.addSignal(policy.SignalSourceOnly, "has only source files, whose installation runs code, unlike %s", baseline.Version)
	}
}

func (s *Assessor) isKnownPublisher(position int) bool {
	publisher := s.Releases[position].Publisher
	for lower := range s.iterateBaselines(position) {
		if lower.Publisher == publisher {
			return true
		}
	}
	return slices.Contains(s.knownPublishers, publisher)
}

// checkDependencyAges returns the signals on the dependencies that r adds to previous, and those of them that must be
// looked up.
func (s *Assessor) checkDependencyAges(r *Release, current, previous []string) (signals signalList, unknown []string) {
	added := slices.DeleteFunc(subtractNames(current, previous), func(name string) bool { return r.IsUndated || isExemptDependency(s.name, name, previous) })
	if len(added) > maxAddedDependencies {
		signals.addSignal(policy.SignalYoungDependency, "adds %d dependencies, too many to check their age", len(added))
		return signals, nil
	}
	for _, name := range added {
		switch age, ok := s.Usage.DependencyAges[name]; {
		case !ok || age.IsMissing && r.lastAt.Sub(age.CheckedAt) > youngAge:
			unknown = append(unknown, name)
		case age.IsMissing:
			signals.addSignal(policy.SignalYoungDependency, "adds the dependency %s, which did not exist on %s", name, formatDate(age.CheckedAt))
		case age.FirstPublished.IsZero() || r.lastAt.Sub(age.FirstPublished) >= youngAge:
		case hasSameFamily(s.name, name) || slices.ContainsFunc(previous, func(other string) bool { return extendsName(name, other) }):
			signals.addSignal(policy.SignalYoungSibling, "adds the dependency %s, first published on %s", name, formatDate(age.FirstPublished))
		default:
			signals.addSignal(policy.SignalYoungDependency, "adds the dependency %s, first published on %s", name, formatDate(age.FirstPublished))
		}
	}
	return signals, unknown
}
