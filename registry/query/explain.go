package query

import (
	"context"
	"errors"
	"slices"

	"offing/registry"
	"offing/registry/evaluate"
	"offing/registry/mirror"
	"offing/registry/policy"
	"offing/registry/upstream"
)

// ExplainVersion returns the verdict on spec for caller. If spec has no version, it explains the highest one.
func (s *Service) ExplainVersion(ctx context.Context, caller *registry.Caller, spec registry.Spec) (*registry.Explanation, error) {
	v, err := s.resolveVersion(ctx, caller.Ring, spec)
	if denial, ok := errors.AsType[*registry.DeniedError](err); ok {
		explanation := explainDenial(denial)
		explanation.NextStep = denial.Remediation.FormatStep(caller.Rights)
		return explanation, nil
	}
	if err != nil {
		return nil, err
	}
	var inspectionFailure string
	if err := v.inspectVersion(ctx); err != nil {
		inspectionFailure = formatError(err)
		if _, verdict := v.evaluator.FindLeastRestricted(v.files); verdict.Kind == policy.Allowed && !upstream.IsNotFound(err) {
			v.evaluator.InspectionFailure = inspectionFailure
		}
	}
	e := v.evaluator
	file, verdict := e.FindLeastRestricted(v.files)
	summary, advisories := e.BuildVersionVerdict(file, verdict), e.BuildFacts(&e.Files[file]).Advisories
	explanation := &registry.Explanation{
		Package: e.Package.String(), Version: summary.Version,
		Verdict: summary.Verdict, Reason: summary.Reason, Published: summary.Published, Until: summary.Until,
		Advisories: listAdvisoryIDs(advisories), Details: advisories, Signals: e.ListSignals(file), InspectionFailure: inspectionFailure,
		NewestAllowed: e.GetSummary().GetNewestAllowed(), MinAge: policy.FormatDuration(e.Rules.MinAge), Contact: e.Ring.Contact,
	}
	if e.Rules.Override != nil {
		explanation.Override = e.Rules.Override.ID
	}
	if verdict.Kind != policy.Allowed {
		explanation.NextStep = e.FindRemediation(&e.Files[file], &verdict).FormatStep(caller.Rights)
	}
	if history := e.FileList.GetFileHistory(e.Files[file].Name); history != nil && history.Remark != "" {
		explanation.Reason += "; " + history.Remark
	}
	for _, file := range v.files {
		explanation.Files = append(explanation.Files, buildFileVerdict(e, file))
	}
	if spec.Version == "" || e.Package.Name == spec.Name+"@"+spec.Version {
		explanation.Hidden = e.BuildVerdicts(e.ListHiddenVersions())
	}
	return explanation, nil
}

func buildFileVerdict(e *evaluate.Evaluator, file int) registry.FileVerdict {
	f, v := &e.Files[file], e.BuildVersionVerdict(file, e.DecideFile(file))
	return registry.FileVerdict{Name: f.Name, Digest: string(f.Digest), Verdict: v.Verdict, Reason: v.Reason, Published: v.Published, Until: v.Until}
}

func explainDenial(denial *registry.DeniedError) *registry.Explanation {
	var advisories []policy.Advisory
	for _, finding := range denial.Verdict.Findings {
		if finding.Advisory != nil {
			advisories = append(advisories, *finding.Advisory)
		}
	}
	return &registry.Explanation{
		Package: denial.Package.String(), Version: denial.Version, Verdict: denial.Verdict.Kind, Reason: denial.Verdict.FormatReason(),
		Advisories: listAdvisoryIDs(advisories), Details: advisories, NewestAllowed: denial.NewestAllowed, Contact: denial.Contact,
	}
}

// listAdvisoryIDs never returns nil, so that an empty result is encoded as [].
func listAdvisoryIDs(advisories []policy.Advisory) []string {
	ids := make([]string, len(advisories))
	for i, advisory := range advisories {
		ids[i] = advisory.ID
	}
	return ids
}

// FindNewestVersion returns the highest version in target.Range that caller may install. An empty range matches all.
func (s *Service) FindNewestVersion(ctx context.Context, caller *registry.Caller, target policy.Target) (*registry.NewestVersion, error) {
	repository, err := s.GetRepository(target.Ecosystem)
	if err != nil {
		return nil, err
	}
	descriptor, isInRange := repository.Descriptor, func(string) bool { return true }
	if target.Range != "" {
		if isInRange, err = descriptor.ParseRange(target.Range); err != nil {
			return nil, registry.NewInvalidInputError("%v", err)
		}
	}
	snapshot, err := repository.GetSnapshot(ctx, target.Name, mirror.SnapshotRequest{Ring: caller.Ring})
	if err != nil {
		return nil, repository.ExplainNotFound(caller.Ring, registry.Spec{Package: target.Package}, err)
	}
	newest := snapshot.FindHighestVersion(func(file int) bool { return snapshot.IsResolvable(file) && isInRange(snapshot.Files[file].Version) })
	hidden := slices.DeleteFunc(snapshot.ListHiddenVersions(), func(file int) bool {
		version := snapshot.Files[file].Version
		return !isInRange(version) || newest != "" && descriptor.CompareVersions(version, newest) <= 0
	})
	return &registry.NewestVersion{
		Package: snapshot.Package.String(), Range: target.Range, Version: newest, Prerelease: newest != "" && descriptor.IsPrerelease(newest),
		Hidden: snapshot.NewEvaluator().BuildVerdicts(hidden[:min(len(hidden), evaluate.MaxHiddenVersions)]),
	}, nil
}
