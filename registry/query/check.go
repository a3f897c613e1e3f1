package query

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"sync/atomic"
	"time"

	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/metadata"
	"offing/registry/policy"
	"offing/registry/upstream"
)

const (
	// The results of one check may take baseCheckSize bytes, plus checkSizePerVersion for each requested version.
	baseCheckSize, checkSizePerVersion = 256 << 10, 512
	// maxLocatedFiles limits the files in the result of LocateVersions.
	maxLocatedFiles = 50_000
)

// CheckVersions returns the verdict on each of specs for caller, in the same order. A version is Pending if ctx ends,
// or the results reach their size limit, before it is evaluated. If mayBePrivate is set, the public upstream receives
// no name that it has not received before.
func (s *Service) CheckVersions(ctx context.Context, caller *registry.Caller, specs []registry.Spec, mayBePrivate bool) []registry.CheckResult {
	results := make([]registry.CheckResult, len(specs))
	var resultSize atomic.Int64
	maxResultSize := int64(baseCheckSize + checkSizePerVersion*len(specs))
	s.forEachVersion(ctx, caller.Ring, specs, mayBePrivate, func(i int, v resolvedVersion, err error) {
		if err == nil {
			err = v.inspectIfAllowed(ctx, v.selectSampleFiles)
		}
		s.checkSlots <- struct{}{}
		defer func() { <-s.checkSlots }()
		switch {
		case resultSize.Load() > maxResultSize:
			results[i] = registry.CheckResult{Pending: true, Reason: "the response has reached its size limit; check this version again"}
		case err == nil:
			results[i] = v.buildCheckResult()
		default:
			results[i] = buildFailedCheckResult(err)
			if results[i].Absent || errors.Is(err, errUndisclosed) {
				results[i] = s.checkUnlistedVersion(caller.Ring, specs[i], results[i])
			}
			results[i].Pending = ctx.Err() != nil && errors.Is(err, ctx.Err())
			if v.evaluator != nil && len(v.files) == 0 {
				results[i].NearestAllowed = v.evaluator.FindNearestAllowed(specs[i].Version)
			}
		}
		results[i].Spec = specs[i]
		resultSize.Add(estimateResultSize(&results[i]))
	})
	return results
}

var errUndisclosed = errors.New("the name may be private, so the mirror did not send it to upstream")

// checkDisclosure returns errUndisclosed unless pkg has a private upstream, or a record from the public one.
func (s *Service) checkDisclosure(ctx context.Context, ring *policy.Ring, pkg policy.Package) (err error) {
	defer flight.RecoverPanic(&err)
	repository, _ := s.GetRepository(pkg.Ecosystem) // forEachVersion has checked the ecosystem.
	if repository.Routes.SelectRoute(repository.Descriptor, pkg.Name).IsPrivate() {
		return nil
	}
	if _, err = repository.GetStoredSnapshot(ctx, pkg.Name, ring); errors.Is(err, registry.ErrNotFound) {
		return errUndisclosed
	}
	return err
}

// checkUnlistedVersion adds what the advisories and blocks say about spec to result, which is Absent or else undisclosed.
func (s *Service) checkUnlistedVersion(ring *policy.Ring, spec registry.Spec, result registry.CheckResult) registry.CheckResult {
	repository, _ := s.GetRepository(spec.Ecosystem) // forEachVersion has checked the ecosystem and the name.
	spec.Name, _ = repository.Descriptor.CanonicalizeName(spec.Name)
	e, err := repository.NewUnlistedEvaluator(ring, spec.Package)
	if err != nil {
		return buildFailedCheckResult(err)
	}
	if result.Undisclosed = !result.Absent; result.Absent && !e.Advisories.GetRecords(spec.Name).IsOrderable(spec.Version) {
		return result // Every advisory matches a string that is not a version.
	}
	file := &metadata.FileRecord{Name: spec.Version, Version: spec.Version, FirstSeen: metadata.MinValidTime}
	if advisories := e.BuildFacts(file).Advisories; len(advisories) > 0 {
		result.Advisories = listAdvisoryIDs(advisories)
	}
	if verdict := e.BuildDenial(file).Verdict; verdict.Kind.Compare(policy.Vulnerable) <= 0 {
		result.Verdict, result.Reason = verdict.Kind, verdict.FormatReason()
	}
	return result
}

// estimateResultSize returns the approximate encoded size of the parts of result that the request's size does not bound.
func estimateResultSize(result *registry.CheckResult) int64 {
	const advisorySize, fileSize, signalSize = 32, 400, 300
	return int64(len(result.Reason) + advisorySize*len(result.Advisories) + fileSize*len(result.DeniedFiles) + signalSize*len(result.Signals))
}

func buildFailedCheckResult(err error) registry.CheckResult {
	if denial, ok := errors.AsType[*registry.DeniedError](err); ok {
		explanation := explainDenial(denial)
		return registry.CheckResult{Verdict: explanation.Verdict, Reason: explanation.Reason, Advisories: explanation.Advisories}
	}
	return registry.CheckResult{Reason: formatError(err), Absent: errors.Is(err, registry.ErrNotFound)}
}

func (v resolvedVersion) buildCheckResult() registry.CheckResult {
	e := v.evaluator
	file, verdict := e.FindLeastRestricted(v.files)
	summary := e.BuildVersionVerdict(file, verdict)
	result := registry.CheckResult{
		Verdict: summary.Verdict, Reason: summary.Reason, Until: summary.Until,
		Advisories: listAdvisoryIDs(e.BuildFacts(&e.Files[file]).Advisories),
	}
	if signals := e.ListSignals(file); policy.IsSuspicious(signals) {
		result.Signals = signals
	}
	if verdict.Kind != policy.Allowed {
		result.NearestAllowed = e.FindNearestAllowed(summary.Version)
		return result
	}
	result.Waived = len(verdict.Waived) > 0
	result.AllowedByMode = slices.ContainsFunc(verdict.Waived, func(f policy.Finding) bool {
		return f.Kind == policy.Vulnerable && f.IsWaivedByMode()
	})
	for _, file := range v.files {
		if e.GetVisibility(file) == registry.Denied {
			denied := buildFileVerdict(e, file)
			denied.Published = time.Time{} // A check result has no publish times.
			result.DeniedFiles = append(result.DeniedFiles, denied)
		}
	}
	return result
}

// LocateVersions returns the upstream URLs of the files of each of specs, in the same order. It omits the URLs of a
// private package, of malware and of a blocked version. It fails if the versions have over maxLocatedFiles files.
func (s *Service) LocateVersions(ctx context.Context, caller *registry.Caller, specs []registry.Spec) ([]registry.VersionLocation, error) {
	var fileCount atomic.Int64
	locations := make([]registry.VersionLocation, len(specs))
	s.forEachVersion(ctx, caller.Ring, specs, false, func(i int, v resolvedVersion, err error) {
		if fileCount.Add(int64(len(v.files))) > maxLocatedFiles {
			return
		}
		if err == nil {
			locations[i], err = v.locateFiles(ctx)
		}
		if err != nil {
			locations[i] = registry.VersionLocation{OmitReason: formatError(err)}
		}
	})
	if fileCount.Load() > maxLocatedFiles {
		return nil, registry.NewError(registry.ErrTooLarge, "these versions have more than %d files; locate fewer versions at a time", maxLocatedFiles)
	}
	return locations, nil
}

func (v resolvedVersion) locateFiles(ctx context.Context) (location registry.VersionLocation, err error) {
	e, route := v.evaluator, v.snapshot.State.Route
	if location.Private = route.IsPrivate(); location.Private {
		location.OmitReason = "it is a private package, which has no public URL"
	} else if _, verdict := e.FindLeastRestricted(v.files); verdict.Kind == policy.Malware || verdict.Kind == policy.Blocked {
		location.OmitReason = "it is " + verdict.FormatReason()
	}
	for _, i := range v.files {
		file := registry.FileLocation{Name: e.Files[i].Name, Digest: e.Files[i].Digest}
		if location.OmitReason == "" {
			fileURL, err := route.Source.ResolveFileURL(ctx, e.Package.Name, e.Files[i].File)
			if err != nil {
				return location, upstream.WrapError(err)
			}
			if u, err := url.Parse(fileURL); err != nil || u.User != nil || u.RawQuery != "" {
				location.OmitReason = "its upstream URL may contain a secret"
			} else {
				file.URL = fileURL
			}
		}
		location.Files = append(location.Files, file)
	}
	return location, nil
}
