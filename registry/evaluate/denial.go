package evaluate

import (
	"slices"
	"time"

	"offing/registry"
	"offing/registry/metadata"
	"offing/registry/policy"
)

// BuildDenial returns the error that explains the verdict on f.
func (e *Evaluator) BuildDenial(f *metadata.FileRecord) *registry.DeniedError {
	verdict := e.decideRecord(f)
	return &registry.DeniedError{
		Package: e.Package, File: f.Name, Version: f.Version, Digest: string(f.Digest), Verdict: verdict,
		NewestAllowed: e.GetSummary().GetNewestAllowed(), Remediation: e.FindRemediation(f, &verdict), Rights: e.Ring.Can, Contact: e.Ring.Contact,
	}
}

// FindRemediation returns the action that resolves verdict, which denies or hides f.
func (e *Evaluator) FindRemediation(f *metadata.FileRecord, verdict *policy.Verdict) registry.Remediation {
	remediation := registry.Remediation{Kind: registry.RemediationException, Spec: registry.Spec{Package: e.Package, Version: f.Version}}
	switch verdict.Kind {
	case policy.Blocked:
		if remediation.Kind, remediation.IDs = registry.RemediationUnblock, []string{verdict.Findings[0].Ref}; e.Rules.Excluded {
			remediation.Kind = registry.RemediationAdmit
		}
	case policy.Malware:
		remediation.Kind = registry.RemediationReplace
	case policy.Removed:
		// After upstream has deleted a file, an exception can serve only a stored copy.
		if !f.Removed.IsZero() && e.usage.FirstDownloads[f.Version].IsZero() {
			remediation.Kind = registry.RemediationReplace
		}
	case policy.Vulnerable:
		if fix, until := e.findHeldFix(verdict); fix != "" {
			remediation.Kind, remediation.Spec.Version, remediation.HeldUntil = registry.RemediationHeldFix, fix, until
		} else if remediation.IDs = e.listUnfixedAdvisories(f.Version, verdict); remediation.IDs != nil {
			remediation.Kind = registry.RemediationWaiver
		}
	}
	return remediation
}

// findHeldFix returns the highest version that an advisory of verdict names as fixed, and when it leaves quarantine. It
// returns "" unless that version is held.
func (e *Evaluator) findHeldFix(verdict *policy.Verdict) (fix string, heldUntil time.Time) {
	for _, finding := range verdict.Findings {
		if a := finding.Advisory; a != nil && a.Fixed != "" && (fix == "" || e.Descriptor.CompareVersions(a.Fixed, fix) > 0) {
			fix = a.Fixed
		}
	}
	if files := e.FindVersionFiles(fix); fix != "" && len(files) > 0 {
		if file, fixVerdict := e.FindLeastRestricted(files); !fixVerdict.GetHeldUntil().IsZero() {
			return e.Files[file].Version, fixVerdict.GetHeldUntil()
		}
	}
	return "", time.Time{}
}

// listUnfixedAdvisories returns one ID for each vulnerability that denies version. It returns nil if one of them has a
// fix, if verdict has another kind of finding, or if a higher version is allowed.
func (e *Evaluator) listUnfixedAdvisories(version string, verdict *policy.Verdict) (ids []string) {
	for _, finding := range verdict.Findings {
		if finding.Kind != policy.Vulnerable || finding.Advisory.Fixed != "" {
			return nil
		}
		if !slices.ContainsFunc(ids, finding.Advisory.HasID) {
			ids = append(ids, finding.Ref)
		}
	}
	if newest := e.FindHighestVersion(e.IsResolvable); newest != "" && e.Descriptor.CompareVersions(newest, version) > 0 {
		return nil
	}
	return ids
}

// ListAdvisories returns the advisories that affect some version of the package, each once.
func (e *Evaluator) ListAdvisories() (advisories []policy.Advisory) {
	isListed := map[string]bool{}
	for i := range e.Files {
		for _, advisory := range e.BuildFacts(&e.Files[i]).Advisories {
			if !isListed[advisory.ID] {
				isListed[advisory.ID], advisories = true, append(advisories, advisory)
			}
		}
	}
	return advisories
}

// BuildUnlistedError returns the error for a version that upstream has never listed. It is a registry.DeniedError if
// the version is blocked or flagged as malware, which upstream has usually taken down, and otherwise of kind
// registry.ErrNotFound.
func (e *Evaluator) BuildUnlistedError(version string) error {
	denial := e.BuildDenial(&metadata.FileRecord{Name: version, Version: version, FirstSeen: metadata.MinValidTime})
	switch kind := denial.Verdict.Kind; {
	case kind == policy.Malware && !e.advisories.IsOrderable(version) && e.FileList.ContainsFunc(e.isListedAndNotMalware):
		// Every advisory matches a string that is not a version, such as a tag or a range.
		return registry.NewNotFoundError("upstream does not list %s; name one exact version, or for the newest: offing explain %s", denial.GetSpec(), e.Package)
	case kind == policy.Malware || kind == policy.Blocked:
		return denial
	default:
		return registry.NewNotFoundError("upstream does not list %s; for its versions: offing explain %s", denial.GetSpec(), e.Package)
	}
}

func (e *Evaluator) isListedAndNotMalware(f *metadata.FileRecord) bool {
	return f.Removed.IsZero() && !slices.ContainsFunc(e.advisories.MatchVersion(f.Version), func(a policy.Advisory) bool { return a.Malware })
}
