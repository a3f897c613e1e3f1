package mirror

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"offing/internal/lib/clock"
	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/evaluate"
	"offing/registry/metadata"
	"offing/registry/policy"
	"offing/registry/upstream"
)

// maxStaleAge is the age up to which SnapshotRequest.acceptsStale applies.
const maxStaleAge = time.Hour

// Snapshot is the record of a package and its evaluation for one ring at one time.
type Snapshot struct {
	*evaluate.Result
	State  *metadata.Package
	Record *metadata.PackageRecord
	Now    time.Time
	// IsRefreshed is true if upstream was queried for this snapshot.
	IsRefreshed bool
}

// SnapshotRequest has the parameters of GetSnapshot.
type SnapshotRequest struct {
	Ring *policy.Ring
	// Versions limits the files of a registry.FileSource that are probed. The other versions may then be missing from the
	// snapshot or undated. The highest ones are included if NeedsNewestVersions is true or one of Versions is denied.
	Versions            []string
	NeedsNewestVersions bool
	// incoming is the client's request, or nil.
	incoming *http.Request
	// file limits the work to what one file needs. It is empty for the whole index.
	file string
	// acceptsStale lets the revalidation of a stale record continue in the background. It is set only if the snapshot
	// neither authorizes a download nor reports the verdict on one.
	acceptsStale bool
	// skipDependencyHolds is set by the dependency check itself, which must not recurse and needs no signals.
	skipDependencyHolds bool
}

// derivedState is the metadata.Package.Derived value of each package.
type derivedState struct {
	results  evaluate.Cache
	holds    atomic.Pointer[evaluate.DependencyHolds]
	holdJobs flight.Group
	// retryHoldsAt delays the next dependency check after an incomplete one. It is nil if there has been none.
	retryHoldsAt atomic.Pointer[time.Time]
	reloads      atomic.Pointer[reloadLimiters]
	inspectionState
}

func getDerivedState(p *metadata.Package) *derivedState { return p.Derived.(*derivedState) }

// GetSnapshot returns the current snapshot of the package called name. Every index and every download passes through
// it. It evaluates the cached record, and evaluates again after each step that had to update an input.
func (r *Repository) GetSnapshot(ctx context.Context, name string, request SnapshotRequest) (Snapshot, error) {
	ring := request.Ring
	p, err := r.getAdmittedPackage(name, ring)
	if err != nil {
		return Snapshot{}, err
	}
	if r.ActivateAdvisories != nil {
		r.ActivateAdvisories(ctx)
	}
	isRefreshed := false
	if p.IsPartial() {
		if isRefreshed, err = r.loadPartialRecord(ctx, p, request); err != nil {
			return Snapshot{}, err
		}
	} else if p.GetRecord() == nil {
		// There can be no verdict without advisories and rules, so check them before contacting upstream.
		if _, _, err := r.getSharedInputs(ring); err != nil {
			return Snapshot{}, err
		}
		if isRefreshed, err = r.Metadata.LoadRecord(ctx, p, request.incoming); err != nil {
			return Snapshot{}, err
		}
		if isRefreshed && !request.skipDependencyHolds {
			r.prepareEvidence(ctx, p, ring)
		}
	}
	if err := r.Metadata.RefreshIfChanged(ctx, p); err != nil {
		return Snapshot{}, err
	}

	s, err := r.evaluateCurrent(p, ring)
	if err == nil && !isRefreshed && r.Metadata.IsStale(s.Record, s.Now) && r.revalidateRecord(s, request) {
		s, err = r.evaluateCurrent(p, ring)
	}
	if err == nil && !isRefreshed && request.file != "" && s.findFile(request.file) == nil {
		// The file may be newer than the record. If upstream fails, so does the request.
		if isRefreshed, err = true, r.Metadata.RefreshPackage(ctx, p, request.incoming); err == nil {
			s, err = r.evaluateCurrent(p, ring)
		}
	}
	if err == nil && s.needsPublishTimeLookup(request.file) {
		if err = r.Metadata.WaitForPublishTimes(ctx, p); err == nil {
			s, err = r.evaluateCurrent(p, ring)
		}
	}
	if err == nil && p.IsPartial() {
		s, err = r.completePartialSnapshot(ctx, s, request)
	}
	if err == nil && !request.skipDependencyHolds && s.needsDependencyCheck(request.file) {
		r.waitForDependencyHolds(s)
		s, err = r.evaluateCurrent(p, ring)
	}
	if err == nil && !request.skipDependencyHolds && r.needsMetadataSignals(&s, request.file) {
		s, err = r.loadMetadataSignals(ctx, s)
	}
	if err != nil {
		return Snapshot{}, err
	}
	if savedAt, isUnsaved := p.GetUnsavedStart(s.Record); isUnsaved {
		// The clock is that of a replica which has only the saved confirmation.
		if freshUntil := savedAt.Add(r.opts.RefreshInterval); freshUntil.Before(s.Now) && !s.Validity.Contains(policy.Clock{Now: s.Now, FreshUntil: freshUntil}) {
			r.Metadata.SaveConfirmation(p, s.Record)
		}
	}
	r.Metadata.RecordUse(p, s.Now)
	s.IsRefreshed = isRefreshed
	return s, nil
}

// RefreshSnapshot refreshes the package of s from upstream, and returns a new snapshot for request.
func (r *Repository) RefreshSnapshot(ctx context.Context, s Snapshot, request SnapshotRequest) (Snapshot, error) {
	if err := r.Metadata.RefreshPackage(ctx, s.State, nil); err != nil {
		return Snapshot{}, err
	}
	return r.GetSnapshot(ctx, s.Package.Name, request)
}

// GetVersionSnapshot returns a snapshot and the files of spec.Version, or of the highest version if that is empty.
// files is empty if upstream has never listed the version.
func (r *Repository) GetVersionSnapshot(ctx context.Context, spec registry.Spec, request SnapshotRequest) (s Snapshot, files []int, err error) {
	if spec.Version != "" {
		request.Versions = []string{spec.Version}
	}
	if s, err = r.GetSnapshot(ctx, spec.Name, request); err != nil {
		return s, nil, err
	}
	if spec.Version == "" {
		highestListed := s.FindHighestVersion(func(file int) bool {
			return s.Files[file].Removed.IsZero() && !s.IsAwaitingProbe(&s.Files[file])
		})
		return s, s.FindVersionFiles(cmp.Or(highestListed, s.FindHighestVersion(func(int) bool { return true }))), nil
	}
	if files = s.FindVersionFiles(spec.Version); len(files) > 0 || s.IsRefreshed {
		return s, files, nil
	}
	// The version may be newer than the record.
	if s, err = r.RefreshSnapshot(ctx, s, request); err != nil {
		return s, nil, err
	}
	return s, s.FindVersionFiles(spec.Version), nil
}

// GetStoredSnapshot is like GetSnapshot, but does not contact upstream and does not count as a use of the package.
func (r *Repository) GetStoredSnapshot(ctx context.Context, name string, ring *policy.Ring) (Snapshot, error) {
	p, err := r.getAdmittedPackage(name, ring)
	if err != nil {
		return Snapshot{}, err
	}
	if r.ActivateAdvisories != nil {
		r.ActivateAdvisories(ctx)
	}
	if p.GetRecord() == nil {
		if err = ctx.Err(); err == nil {
			_, err = r.Metadata.StartSync(p).Wait(ctx)
		}
		if p.GetRecord() == nil {
			return Snapshot{}, cmp.Or(err, error(registry.NewNotFoundError("no client has requested %s from this mirror; check its spelling", p.ID)))
		}
	}
	if err := r.Metadata.RefreshIfChanged(ctx, p); err != nil {
		return Snapshot{}, err
	}
	s, err := r.evaluateCurrent(p, ring)
	// If the index cannot be read, the snapshot has no signals. It authorizes no download.
	if err == nil && s.NeedsEvidence && ctx.Err() == nil && r.buildStoredEvidence(p, s.Record, s.GetInspectionStart()) == nil {
		return r.evaluateCurrent(p, ring)
	}
	return s, err
}

// ExplainNotFound replaces err, if it is of kind registry.ErrNotFound, with the denial of spec if the version is
// blocked or flagged as malware, as packages that upstream has taken down often are. Otherwise it returns err.
func (r *Repository) ExplainNotFound(ring *policy.Ring, spec registry.Spec, err error) error {
	if !errors.Is(err, registry.ErrNotFound) {
		return err
	}
	if evaluator, inputsErr := r.NewUnlistedEvaluator(ring, spec.Package); inputsErr == nil {
		if denial, ok := errors.AsType[*registry.DeniedError](evaluator.BuildUnlistedError(spec.Version)); ok {
			return denial
		}
	}
	return err
}

// NewUnlistedEvaluator returns an Evaluator with the advisories and rules of pkg, and no files. It does no I/O.
func (r *Repository) NewUnlistedEvaluator(ring *policy.Ring, pkg policy.Package) (*evaluate.Evaluator, error) {
	inputs, advisoriesFreshUntil, err := r.getSharedInputs(ring)
	if err != nil {
		return nil, err
	}
	inputs.FileList = &metadata.FileList{}
	subject := r.newSubject(pkg, r.Routes.SelectRoute(r.Descriptor, pkg.Name))
	return evaluate.EvaluatePackage(subject, inputs, metadata.UsageStats{}, r.newClock(advisoriesFreshUntil, time.Time{})).NewEvaluator(), nil
}

// getAdmittedPackage returns the state of the package called name, or a denial if the limits of ring exclude it.
func (r *Repository) getAdmittedPackage(name string, ring *policy.Ring) (*metadata.Package, error) {
	p, err := r.Metadata.GetPackage(r.upstreams, name)
	if err != nil || r.Descriptor.IsAdmitted(ring, p.ID.Name) {
		return p, err
	}
	now := r.GetTime()
	verdict := policy.Decide(&policy.Facts{}, &policy.Rules{Excluded: true}, policy.Clock{Now: now, FreshUntil: now})
	return nil, &registry.DeniedError{Package: p.ID, Verdict: verdict, Remediation: registry.Remediation{Kind: registry.RemediationAdmit, Spec: registry.Spec{Package: p.ID}}, Contact: ring.Contact}
}

// getSharedInputs returns the evaluation inputs that do not depend on the package, and the time until which the
// advisories are current.
func (r *Repository) getSharedInputs(ring *policy.Ring) (inputs evaluate.Inputs, advisoriesFreshUntil time.Time, err error) {
	inputs.Ring = ring
	if inputs.Advisories, advisoriesFreshUntil, err = r.GetAdvisories(); err != nil {
		return inputs, advisoriesFreshUntil, err
	}
	if inputs.RuleSet, err = r.opts.GetRuleSet(); err != nil {
		err = registry.NewUnavailableError(5*time.Second, "%v", err)
	}
	return inputs, advisoriesFreshUntil, err
}

// evaluateCurrent returns the snapshot of the loaded record of p, without I/O.
func (r *Repository) evaluateCurrent(p *metadata.Package, ring *policy.Ring) (Snapshot, error) {
	inputs, advisoriesFreshUntil, err := r.getSharedInputs(ring)
	if err != nil {
		return Snapshot{}, err
	}
	record, derived := p.GetRecord(), getDerivedState(p)
	inputs.FileList, inputs.Holds, inputs.UsageRevision = record.FileList, derived.holds.Load(), p.GetUsageRevision()
	inputs.Evidence = derived.evidence.Load()
	now := r.newClock(advisoriesFreshUntil, record.ConfirmedAt)
	result := derived.results.GetOrEvaluate(inputs, now, func() *evaluate.Result {
		result := evaluate.EvaluatePackage(r.newSubject(p.ID, p.Route), inputs, p.GetUsage(), now)
		if len(result.PublicMalwareIDs) > 0 {
			r.OnNameConflict(p.ID, result.PublicMalwareIDs)
		}
		r.reportSuspiciousReleases(result)
		return result
	})
	return Snapshot{Result: result, State: p, Record: record, Now: now.Now}, nil
}

func (r *Repository) newSubject(pkg policy.Package, route *upstream.Route) evaluate.Subject {
	_, isPartial := route.Source.(registry.FileSource)
	return evaluate.Subject{
		Package: pkg, Descriptor: r.Descriptor, IsPrivate: route.IsPrivate(), IsPartial: isPartial,
		MinAge: route.MinAge, Threshold: r.Threshold, RefreshInterval: r.opts.RefreshInterval,
	}
}

// newClock returns a clock whose FreshUntil is the earliest of the current time, advisoriesFreshUntil, the export's
// expiry, and the end of the refresh interval after indexConfirmedAt. So no version leaves quarantine during an outage.
func (r *Repository) newClock(advisoriesFreshUntil, indexConfirmedAt time.Time) policy.Clock {
	now := r.GetTime()
	freshUntil := clock.GetEarliest(clock.GetEarliest(now, advisoriesFreshUntil), indexConfirmedAt.Add(r.opts.RefreshInterval))
	var expiredAt time.Time
	if r.GetExportExpiry != nil {
		if expiry := r.GetExportExpiry(); expiry.Before(now) {
			expiredAt = expiry
		}
	}
	return policy.Clock{Now: now, FreshUntil: clock.GetEarliest(freshUntil, expiredAt), ExportExpiredAt: expiredAt}
}

// revalidateRecord starts the revalidation of the stale record of s, and reports whether it waited for it. With
// request.acceptsStale, it waits only if the record is older than maxStaleAge or a confirmation would change a verdict.
func (r *Repository) revalidateRecord(s Snapshot, request SnapshotRequest) bool {
	job := r.Metadata.StartRevalidation(s.State, s.Record, request.incoming)
	if job == nil {
		return false
	}
	areVerdictsStable := s.Validity.Contains(policy.Clock{Now: s.Now, FreshUntil: s.Record.ConfirmedAt}) &&
		s.Validity.Contains(policy.Clock{Now: s.Now, FreshUntil: s.Now})
	if request.acceptsStale && areVerdictsStable && s.Now.Sub(s.Record.ConfirmedAt).Abs() <= maxStaleAge {
		return false
	}
	r.Metadata.WaitForUpstream(s.State, job)
	return true
}

// ReloadSources calls Reload on each of the repository's sources that is a registry.RevisionSource.
func (r *Repository) ReloadSources(ctx context.Context) {
	for _, route := range *r.Routes.GetRoutes() {
		if source, ok := route.Source.(registry.RevisionSource); ok {
			source.Reload(ctx)
		}
	}
}

// findFile returns the record of the file called name, which may have a sidecar suffix, or nil.
func (s *Snapshot) findFile(name string) *metadata.FileRecord {
	if ref, ok := s.findFileRef(name); ok {
		return &s.Files[ref.Index]
	}
	return nil
}

// findFileRef returns the file or sidecar called name, or else the first file that has name as an alias.
func (s *Snapshot) findFileRef(name string) (metadata.FileRef, bool) {
	if ref, ok := s.FileList.FindFileOrSidecar(name); ok || s.Descriptor.NewFileAliasMatcher == nil {
		return ref, ok
	}
	hasAlias := s.Descriptor.NewFileAliasMatcher(s.Package.Name, name)
	i := slices.IndexFunc(s.Files, func(f metadata.FileRecord) bool { return hasAlias(f.File) })
	return metadata.FileRef{Index: i}, i >= 0
}

// needsPublishTimeLookup reports whether the file called name, or any file if name is empty, awaits the first lookup
// of its publish time.
func (s *Snapshot) needsPublishTimeLookup(name string) bool {
	if !s.NeedsPublishTime || !s.State.HasPublishTimeSource() {
		return false
	}
	file := s.findFile(name)
	return name == "" || file != nil && file.NeedsPublishTime()
}

// HasPackage reports whether the record of the package called name can be loaded and is current.
func (r *Repository) HasPackage(ctx context.Context, name string) bool {
	p, err := r.Metadata.GetPackage(r.upstreams, name)
	if err == nil && p.GetRecord() == nil {
		_, err = r.Metadata.LoadRecord(ctx, p, nil)
	}
	return err == nil && r.Metadata.RefreshIfChanged(ctx, p) == nil
}
