package evaluate

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"offing/internal/lib/sanitize"
	"offing/registry"
	"offing/registry/policy"
)

// The maximum number of sentences in a notice: for held versions, and for each other verdict.
const (
	maxHeldSentences  = 6
	maxOtherSentences = 12
)

// reasonGroup is a set of hidden versions with the same primary finding.
type reasonGroup struct {
	// file and verdict are those of the highest version, and finding is the primary finding.
	file            int
	verdict         policy.Verdict
	finding         policy.Finding
	versions        []string
	lowest, highest string
}

// formatNotice describes the hidden versions, given one file of each. A client prints the notice whichever version was
// requested, so versions are grouped by reason in order to cover as many as possible in a readable length.
func (e *Evaluator) formatNotice(files []int, newestAllowed string) string {
	var text strings.Builder
	fmt.Fprintf(&text, "Offing hides %d of the versions of %s.", len(files), e.Package)
	sentenceCounts, omittedCount := map[policy.Kind]int{}, 0
	groups := e.groupByReason(files)
	for _, group := range groups {
		kind, maxSentences := group.verdict.Kind, maxOtherSentences
		if kind == policy.Held {
			maxSentences = maxHeldSentences
		}
		if sentenceCounts[kind]++; sentenceCounts[kind] > maxSentences {
			omittedCount += len(group.versions)
			continue
		}
		text.WriteString(" " + group.formatSentence(e.Descriptor.CompareVersions))
	}
	if omittedCount > 0 {
		fmt.Fprintf(&text, " For the other %d: offing explain %s.", omittedCount, e.Package)
	}
	text.WriteString(" " + registry.FormatHint(newestAllowed, e.formatNoticeStep(groups), e.Ring.Contact))
	return sanitize.ReplaceUnprintable(text.String())
}

// formatNoticeStep returns the next step for the version that a client most likely requested: the highest one that an
// exception can allow. An index is shared by a ring's callers, so the step assumes no granting right.
func (e *Evaluator) formatNoticeStep(groups []*reasonGroup) string {
	group := groups[max(0, slices.IndexFunc(groups, func(g *reasonGroup) bool { return g.verdict.Kind.Compare(policy.Malware) > 0 }))]
	remediation := e.FindRemediation(&e.Files[group.file], &group.verdict)
	step := remediation.FormatStep(e.Ring.Can &^ policy.Granting)
	if remediation.Kind == registry.RemediationException || len(groups) == 1 && len(group.versions) == 1 {
		return step
	}
	return "Next step for " + group.highest + ": " + step
}

// groupByReason groups the versions of files. The groups that users are most likely to request come first: those with
// a stable version, and then those with the highest version.
func (e *Evaluator) groupByReason(files []int) []*reasonGroup {
	type groupKey struct {
		policy.Cause
		verdict policy.Kind
		// detail is the fixed version for an advisory, which keeps release lines apart, and otherwise the finding's text.
		detail string
	}
	d := e.Descriptor
	var groups []*reasonGroup
	groupsByKey := map[groupKey]*reasonGroup{}
	for _, file := range files {
		verdict, version := e.DecideFile(file), e.Files[file].Version
		finding := getPrimaryFinding(&verdict)
		key := groupKey{Cause: finding.Cause, verdict: verdict.Kind}
		if finding.Advisory != nil {
			key.detail = finding.Advisory.Fixed
		} else if finding.Kind != policy.Suspicious { // The Ref of that kind has the signals' IDs.
			key.detail = finding.String()
		}
		group := groupsByKey[key]
		switch {
		case group == nil:
			group = &reasonGroup{file: file, verdict: verdict, finding: finding, lowest: version, highest: version}
			groupsByKey[key], groups = group, append(groups, group)
		case d.CompareVersions(version, group.lowest) < 0:
			group.lowest = version
		case d.CompareVersions(version, group.highest) > 0:
			group.highest, group.file, group.verdict = version, file, verdict
		}
		group.versions = append(group.versions, version)
	}
	slices.SortStableFunc(groups, func(a, b *reasonGroup) int { return d.CompareVersions(b.highest, a.highest) })
	var stable, prerelease []*reasonGroup
	for _, group := range groups {
		if slices.ContainsFunc(group.versions, func(version string) bool { return !d.IsPrerelease(version) }) {
			stable = append(stable, group)
		} else {
			prerelease = append(prerelease, group)
		}
	}
	return append(stable, prerelease...)
}

// getPrimaryFinding returns the strongest finding that hides a version. Among advisories, it returns the most severe.
func getPrimaryFinding(verdict *policy.Verdict) policy.Finding {
	findings := verdict.Findings
	if verdict.Kind == policy.Allowed {
		findings = verdict.Waived // The version is served only to lockfiles.
	}
	getSeverity := func(f policy.Finding) policy.Severity {
		if f.Advisory == nil {
			return policy.Unscored
		}
		return f.Advisory.Severity
	}
	return slices.MinFunc(findings, func(a, b policy.Finding) int {
		return cmp.Or(a.Kind.Compare(b.Kind), cmp.Compare(getSeverity(b), getSeverity(a)))
	})
}

func (g *reasonGroup) formatSentence(compareVersions func(a, b string) int) string {
	const maxNamedVersions = 6
	if len(g.versions) == 1 {
		return fmt.Sprintf("%s is %s.", g.highest, g.verdict.FormatReason())
	}
	reason := g.finding.String()
	if g.finding.Kind == policy.Suspicious {
		reason = "suspicious (" + strings.ReplaceAll(g.finding.Ref, ",", ", ") + ")"
	}
	if g.verdict.Kind == policy.Allowed {
		reason += ", and served only to lockfiles"
	}
	if len(g.versions) > maxNamedVersions {
		return fmt.Sprintf("%d versions from %s to %s are %s.", len(g.versions), g.lowest, g.highest, reason)
	}
	slices.SortFunc(g.versions, compareVersions)
	return fmt.Sprintf("%s are %s.", strings.Join(g.versions, ", "), reason)
}
