package evaluate

import (
	"slices"
	"time"

	"offing/registry/inspect"
	"offing/registry/metadata"
	"offing/registry/policy"
)

// SuspiciousRelease is a version whose signals make it suspicious, and which no exception allows.
type SuspiciousRelease struct {
	Version string
	Signals []policy.Signal
	// IsInUse is true if the version is served nevertheless, because the mirror had already delivered it.
	IsInUse bool
}

// GetInspectionStart returns the age start after which a file is subject to inspection. Like every age, it does not
// advance while the index or the advisories are stale.
func (r *Result) GetInspectionStart() time.Time {
	return r.clock.FreshUntil.Add(-r.Ring.Inspect.MaxAge)
}

// IsInspectable reports whether file is subject to release inspection.
func (r *Result) IsInspectable(file int) bool {
	f := &r.Files[file]
	return r.Descriptor.Inspection != nil && !r.IsPrivate && r.Ring.Inspect.Mode != policy.InspectOff &&
		f.Removed.IsZero() && f.GetAgeStart().After(r.GetInspectionStart())
}

// FindEvidenceStart returns the inspect.Evidence.Since that an evaluation with these arguments needs. It returns false
// if no file is inspectable.
func FindEvidenceStart(subject Subject, inputs Inputs, clock policy.Clock) (since time.Time, isNeeded bool) {
	r := Result{Subject: subject, Inputs: inputs, Files: inputs.FileList.Files, clock: clock}
	for file := range slices.Backward(r.Files) {
		if r.IsInspectable(file) {
			return r.GetInspectionStart(), true
		}
	}
	return time.Time{}, false
}

// IsDelivered reports whether the mirror has delivered any version of the package.
func (r *Result) IsDelivered() bool { return len(r.usage.FirstDownloads) > 0 }

// IsInspectionDue reports whether file must not be delivered until its inspection is complete, whatever its visibility.
func (r *Result) IsInspectionDue(file int) bool { return r.fileResults[file].isInspectionDue }

// GetAssessment returns the assessment of the version of file. It is nil if the version is not inspectable, or if
// NeedsEvidence is true.
func (r *Result) GetAssessment(file int) *inspect.Assessment {
	return r.assessments[r.Files[file].Version]
}

// ListSignals returns the known signals of the version of file, strong ones first.
func (r *Result) ListSignals(file int) []policy.Signal {
	if a := r.GetAssessment(file); a != nil {
		return a.Signals
	}
	return nil
}

// FindBaselineFiles returns the files of the release with which the version of file is compared, or nil.
func (e *Evaluator) FindBaselineFiles(file int) []int {
	if a := e.GetAssessment(file); a != nil && a.Baseline == nil {
		return nil
	} else if a != nil {
		return a.Baseline.Files
	}
	subject := &e.Files[file]
	version := e.FindHighestVersion(func(i int) bool {
		f := &e.Files[i]
		return !f.GetAgeStart().After(subject.GetAgeStart()) && e.Descriptor.CompareVersions(f.Version, subject.Version) < 0 && e.isListedAndNotMalware(f)
	})
	if version == "" {
		return nil
	}
	return slices.DeleteFunc(e.FindVersionFiles(version), func(i int) bool { return !e.Files[i].Removed.IsZero() })
}

// ListUnknownDependencies returns the dependencies whose age the metadata signals need.
func (r *Result) ListUnknownDependencies() []string { return r.unknownDependencies }

// isInUse is policy.Facts.IsInUse for f.
func (r *Result) isInUse(f *metadata.FileRecord) bool {
	facts := policy.Facts{
		Published: f.Published, FirstSeen: f.FirstSeen, Replaced: f.Replaced,
		Fetched: r.usage.FirstDownloads[f.Version], IsInspectionWaived: r.usage.WaivedInspections[f.Version],
	}
	return facts.IsInUse()
}

// assessReleases sets the fields of the Result that come from release inspection. It visits the versions in ascending
// order, because the verdict on a version determines whether it can be the baseline of a higher one.
func (e *Evaluator) assessReleases() {
	evidence, hasInspectable := e.Evidence, false
	isCurrent := evidence != nil && evidence.FileList == e.FileList
	for i := range e.Files {
		if e.IsInspectable(i) {
			hasInspectable, e.fileResults[i].isInspectionDue = true, !e.isInUse(&e.Files[i])
			isCurrent = isCurrent && e.Files[i].GetAgeStart().After(evidence.Since)
		}
	}
	if e.NeedsEvidence = hasInspectable && !isCurrent; !hasInspectable || !isCurrent {
		return
	}
	e.assessments = map[string]*inspect.Assessment{}
	isRejected, isExcepted := map[*inspect.Release]bool{}, map[string]bool{}
	assessor := inspect.Assessor{
		Evidence: evidence, Usage: &e.usage,
		IsRejected: func(r *inspect.Release) bool { return isRejected[r] },
		IsTrusted:  func(file int) bool { return !e.IsInspectionDue(file) || isExcepted[e.Files[file].Version] },
	}
	for position, release := range evidence.Releases {
		if slices.ContainsFunc(release.Files, e.IsInspectable) {
			e.addAssessment(release, assessor.AssessRelease(position))
		}
		// The history that precedes the first index has no order, so one old change must not reject all that follow it.
		isSuspicious, isMalware, hasException := e.classifyRelease(release)
		isRejected[release], isExcepted[release.Version] = isMalware || isSuspicious && !release.IsUndated, hasException || release.IsUndated
		if signals := e.ListSignals(release.Files[0]); policy.IsSuspicious(signals) && !hasException && !isMalware {
			e.SuspiciousReleases = append(e.SuspiciousReleases, SuspiciousRelease{release.Version, signals, !isSuspicious})
		}
	}
	slices.Sort(e.unknownDependencies)
	e.unknownDependencies = slices.Compact(e.unknownDependencies)
}

func (e *Evaluator) addAssessment(release *inspect.Release, a *inspect.Assessment) {
	e.assessments[release.Version] = a
	e.unknownDependencies = append(e.unknownDependencies, a.UnknownDependencies...)
	for _, file := range release.Files {
		if a.IsComplete(file) {
			e.fileResults[file].isInspectionDue = false
		}
	}
}

// classifyRelease reports whether a file of release is denied as suspicious or as malware, counting those that only
// report mode allows, and whether an exception waives its signals.
func (e *Evaluator) classifyRelease(release *inspect.Release) (isSuspicious, isMalware, hasException bool) {
	files := release.Files
	if !policy.IsSuspicious(e.ListSignals(files[0])) {
		files = files[:1] // Advisories apply to all files alike.
	}
	for _, file := range files {
		verdict := e.DecideFile(file)
		for _, finding := range slices.Concat(verdict.Findings, verdict.Waived) {
			isDenied := finding.Waiver == "" || finding.Waiver == policy.WaiverReport
			isMalware = isMalware || finding.Kind == policy.Malware && isDenied
			if finding.Kind == policy.Suspicious {
				isSuspicious, hasException = isSuspicious || isDenied, hasException || !isDenied
			}
		}
	}
	return isSuspicious, isMalware, hasException && !isSuspicious
}
