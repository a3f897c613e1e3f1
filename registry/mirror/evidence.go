package mirror

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/evaluate"
	"offing/registry/inspect"
	"offing/registry/metadata"
	"offing/registry/policy"
)

// lookupRetryInterval is the delay before a request for an index repeats a failed lookup of dependencies.
const lookupRetryInterval = 30 * time.Second

// inspectionState is the part of derivedState that belongs to release inspection.
type inspectionState struct {
	evidence                           atomic.Pointer[inspect.Evidence]
	evidenceJobs, lookupJobs, nameJobs flight.Group
	scanJobs                           flight.Map[registry.File, struct{}]
	// retryLookupsAt and nameCheck are nil until there has been a failed lookup, or a check of the name.
	retryLookupsAt atomic.Pointer[time.Time]
	nameCheck      atomic.Pointer[nameCheck]

	isInspectionQueued atomic.Bool
}

// nameCheck records the search for a confusable name. It is outdated once the mirror delivers another package.
type nameCheck struct {
	confusableName string
	deliveryCount  uint64
	checkedAt      time.Time
}

// needsMetadataSignals reports whether the file called name, or the index if name is empty, lacks an input of its
// metadata signals.
func (r *Repository) needsMetadataSignals(s *Snapshot, name string) bool {
	if !s.NeedsEvidence && !r.needsNameCheck(s) && !s.needsDependencyAges() {
		return false
	}
	if name == "" {
		return true
	}
	// A file that is in use needs no signals. One that has passed its inspection can still gain a confusable name.
	ref, ok := s.findFileRef(name)
	return ok && (s.IsInspectionDue(ref.Index) || !s.NeedsEvidence && s.IsInspectable(ref.Index))
}

func (s *Snapshot) needsDependencyAges() bool {
	if len(s.ListUnknownDependencies()) == 0 {
		return false
	}
	retryAt := getDerivedState(s.State).retryLookupsAt.Load()
	return retryAt == nil || !time.Now().Before(*retryAt)
}

// needsNameCheck reports whether the package is new and has not been compared with the current set of delivered names.
func (r *Repository) needsNameCheck(s *Snapshot) bool {
	if s.Evidence == nil || !s.Evidence.IsNewPackage() {
		return false
	}
	check := getDerivedState(s.State).nameCheck.Load()
	if check == nil || check.confusableName != s.Evidence.ConfusableName {
		return true
	}
	// Other replicas deliver packages too, so the result also expires.
	return check.confusableName == "" && !s.IsDelivered() &&
		(check.deliveryCount != r.Metadata.CountFirstDeliveries() || s.Now.Sub(check.checkedAt) > r.opts.RefreshInterval)
}

// loadMetadataSignals returns s with the signals that need no archive. It waits only briefly for the ages of
// dependencies. A file that still lacks one is due for inspection, so it is not delivered without it.
func (r *Repository) loadMetadataSignals(ctx context.Context, s Snapshot) (Snapshot, error) {
	s, err := r.loadEvidence(ctx, s)
	if err != nil || !s.needsDependencyAges() {
		return s, err
	}
	derived, p, names := getDerivedState(s.State), s.State, s.ListUnknownDependencies()
	job := derived.lookupJobs.JoinOrStart(func() error {
		err := r.lookUpDependencies(r.backgroundCtx, p, names)
		if err != nil {
			derived.retryLookupsAt.Store(new(time.Now().Add(lookupRetryInterval)))
		}
		return err
	})
	r.Metadata.WaitForUpstream(p, job)
	if s, err = r.evaluateCurrent(p, s.Ring); err != nil {
		return s, err
	}
	return r.loadEvidence(ctx, s) // The index may have changed during the wait.
}

// loadEvidence returns a snapshot of the package of s whose evidence is current.
func (r *Repository) loadEvidence(ctx context.Context, s Snapshot) (_ Snapshot, err error) {
	const maxAttempts = 8 // Each attempt after the first two needs a concurrent change of the package.
	derived := getDerivedState(s.State)
	for attempt, isNameChecked := 0, false; s.NeedsEvidence || !isNameChecked && r.needsNameCheck(&s); attempt++ {
		var job *flight.Job
		switch current := s; {
		case attempt == maxAttempts:
			return s, registry.NewUnavailableError(time.Second, "%s keeps changing while it is being inspected; try again", s.Package)
		case s.NeedsEvidence:
			job, isNameChecked = derived.evidenceJobs.JoinOrStart(func() error { return r.buildEvidence(current) }), false
		default:
			job, isNameChecked = derived.nameJobs.JoinOrStart(func() error { return r.checkName(current) }), true
		}
		if _, err := job.Wait(ctx); err != nil {
			return s, err
		}
		if s, err = r.evaluateCurrent(s.State, s.Ring); err != nil {
			return s, err
		}
	}
	return s, nil
}

// prepareEvidence builds the first evidence of p, whose index was just fetched, so that p is evaluated once instead of
// twice. After a failure, loadEvidence repeats the work and reports the error.
func (r *Repository) prepareEvidence(ctx context.Context, p *metadata.Package, ring *policy.Ring) {
	derived, record := getDerivedState(p), p.GetRecord()
	inputs, advisoriesFreshUntil, _ := r.getSharedInputs(ring)
	inputs.FileList = record.FileList
	if since, isNeeded := evaluate.FindEvidenceStart(r.newSubject(p.ID, p.Route), inputs, r.newClock(advisoriesFreshUntil, record.ConfirmedAt)); isNeeded {
		_, _ = derived.evidenceJobs.JoinOrStart(func() error {
			if derived.evidence.Load() != nil {
				return nil
			}
			return r.buildStoredEvidence(p, record, since)
		}).Wait(ctx)
	}
}

// buildEvidence is like buildStoredEvidence. If the index is lost, it only recovers the index.
func (r *Repository) buildEvidence(s Snapshot) error {
	err := r.buildStoredEvidence(s.State, s.Record, s.GetInspectionStart())
	if errors.Is(err, metadata.ErrIndexLost) {
		return r.Metadata.RecoverIndex(r.backgroundCtx, s.State)
	}
	return err
}

// buildStoredEvidence builds the evidence on the files of record whose age starts after since, without contacting upstream.
func (r *Repository) buildStoredEvidence(p *metadata.Package, record *metadata.PackageRecord, since time.Time) error {
	index, err := r.Metadata.GetIndex(r.backgroundCtx, p, record)
	if err != nil {
		return err
	}
	derived := getDerivedState(p)
	evidence := inspect.NewEvidence(r.Descriptor, p.ID.Name, record.FileList, index, since)
	if check := derived.nameCheck.Load(); check != nil {
		evidence.ConfusableName = check.confusableName
	}
	derived.evidence.Store(evidence)
	return nil
}

// checkName adds to the evidence of s the established name that the package's name resembles, if there is one.
func (r *Repository) checkName(s Snapshot) (err error) {
	check := &nameCheck{deliveryCount: r.Metadata.CountFirstDeliveries(), checkedAt: s.Now}
	if check.confusableName, err = r.findConfusableName(r.backgroundCtx, s.Package.Name, s.Evidence); err != nil {
		return fmt.Errorf("compare the name of %s with the delivered packages: %w", s.Package, err)
	}
	derived := getDerivedState(s.State)
	derived.nameCheck.Store(check)
	for {
		if current := derived.evidence.Load(); derived.evidence.CompareAndSwap(current, current.WithConfusableName(check.confusableName)) {
			return nil
		}
	}
}

// findConfusableName returns the first popular or delivered name that name resembles, or "".
func (r *Repository) findConfusableName(ctx context.Context, name string, evidence *inspect.Evidence) (string, error) {
	if slices.Contains(r.PopularNames, name) {
		return "", nil
	}
	isConfusable := inspect.NewConfusionTest(name)
	if i := slices.IndexFunc(r.PopularNames, isConfusable); i >= 0 {
		return r.PopularNames[i], nil
	}
	knownNames, err := r.Metadata.ListKnownNames(ctx, r.Descriptor.ID)
	if err != nil {
		return "", err
	}
	candidates := map[string]bool{}
	for known := range knownNames {
		if isConfusable(known) {
			candidates[known] = true
		}
	}
	for _, candidate := range slices.Sorted(maps.Keys(candidates)) {
		p, err := r.Metadata.GetPackage(r.upstreams, candidate)
		if err != nil {
			continue // The key does not belong to a valid name.
		}
		if p.GetRecord() == nil {
			if _, err := r.Metadata.StartSync(p).Wait(ctx); err != nil {
				return "", err
			}
		}
		if record := p.GetRecord(); record != nil && len(p.GetUsage().FirstDownloads) > 0 &&
			evidence.IsEstablished(record.FileList.GetFirstPublishTime(func(*metadata.FileRecord) bool { return true })) {
			return candidate, nil
		}
	}
	return "", nil
}

// lookUpDependencies records in p when each package in names was first published. It continues after a failure.
func (r *Repository) lookUpDependencies(ctx context.Context, p *metadata.Package, names []string) error {
	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(walkConcurrency)
	ages := map[string]metadata.DependencyAge{}
	for _, name := range names {
		group.Go(func() (err error) {
			defer flight.RecoverPanic(&err)
			age, err := r.lookUpDependency(ctx, name)
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				ages[name] = age
			}
			return err
		})
	}
	err := group.Wait()
	r.Metadata.RecordDependencyAges(p, ages)
	return err
}

func (r *Repository) lookUpDependency(ctx context.Context, name string) (metadata.DependencyAge, error) {
	age := metadata.DependencyAge{CheckedAt: r.GetTime()}
	p, err := r.Metadata.GetPackage(r.upstreams, name)
	if err != nil || p.Route.IsPrivate() {
		return age, nil // An invalid name cannot be installed, and a private package is not inspected.
	}
	if p.GetRecord() == nil {
		_, err = r.Metadata.LoadRecord(ctx, p, nil)
	}
	if err == nil && p.HasPublishTimeSource() && p.GetRecord().FileList.ContainsFunc((*metadata.FileRecord).NeedsPublishTime) {
		err = r.Metadata.WaitForPublishTimes(ctx, p)
	}
	isListed := func(f *metadata.FileRecord) bool { return f.Removed.IsZero() }
	switch {
	case errors.Is(err, registry.ErrNotFound) || err == nil && !p.GetRecord().FileList.ContainsFunc(isListed):
		age.IsMissing = true
	case err != nil:
		return age, err
	default:
		age.FirstPublished = p.GetRecord().FileList.GetFirstPublishTime(isListed)
	}
	return age, nil
}
