// Package evaluate applies the policy to the files of one package. It is pure: the result depends only on the record,
// the rules, the advisories and the clock that it is given. Indexes, downloads and reports all use the same Result.
//
// A file parameter in this package is an index into Result.Files.
package evaluate

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"offing/registry"
	"offing/registry/inspect"
	"offing/registry/metadata"
	"offing/registry/osv"
	"offing/registry/policy"
)

// Subject is the package to evaluate, with the configuration that does not change while the process runs.
type Subject struct {
	Package    policy.Package
	Descriptor *registry.Descriptor
	// IsPrivate is true if the package comes from a private upstream.
	IsPrivate bool
	// IsPartial is true if the package's source is a registry.FileSource.
	IsPartial bool
	// MinAge and Threshold, unless they are nil, replace the ring's minimum age and advisory threshold.
	MinAge    *time.Duration
	Threshold *policy.Threshold
	// RefreshInterval is how long a confirmation by upstream stays current.
	RefreshInterval time.Duration
}

// Inputs are the variable inputs of an evaluation other than the clock. Each value is immutable, so equal Inputs give
// equal verdicts. Advisories, RuleSet, Holds and Evidence may be nil.
type Inputs struct {
	FileList   *metadata.FileList
	Ring       *policy.Ring
	Advisories *osv.Index
	RuleSet    *policy.RuleSet
	Holds      *DependencyHolds
	Evidence   *inspect.Evidence
	// UsageRevision identifies the metadata.UsageStats that are passed with the inputs.
	UsageRevision uint64
}

// Result has the verdict on every file of a package for one ring. It is immutable.
type Result struct {
	Subject
	Inputs
	// Files is Inputs.FileList.Files.
	Files []metadata.FileRecord
	// Validity is the range of clocks in which the verdicts stay the same.
	Validity policy.ClockRange
	// NeedsPublishTime is true if metadata.FileRecord.NeedsPublishTime is true for some file.
	NeedsPublishTime bool
	// UncheckedVersions have recently reached the minimum age, and need a DependencyHold.
	UncheckedVersions []string
	// PublicMalwareIDs are the malware advisories on a public package that has the name of this private one.
	PublicMalwareIDs []string
	// NeedsEvidence is true if some file is inspectable and Inputs.Evidence is missing or outdated. No signal is then known.
	NeedsEvidence bool
	// SuspiciousReleases are in ascending version order.
	SuspiciousReleases []SuspiciousRelease

	// assessments are by version.
	assessments         map[string]*inspect.Assessment
	unknownDependencies []string

	usage metadata.UsageStats
	clock policy.Clock
	// fileResults is parallel to Files. Full verdicts are recomputed on demand, because few are ever displayed.
	fileResults []fileResult

	summaryOnce sync.Once
	summary     *Summary
}

type fileResult struct {
	visibility           registry.Visibility
	hasWaiver, isAdopted bool
	// isGraphOnly is true for a denied file that is served because of registry.Descriptor.IsGraphFile.
	isGraphOnly     bool
	isInspectionDue bool
	verdict         policy.Kind
}

// EvaluatePackage evaluates every file of inputs.FileList.
func EvaluatePackage(subject Subject, inputs Inputs, usage metadata.UsageStats, clock policy.Clock) *Result {
	files := inputs.FileList.Files
	r := &Result{
		Subject: subject, Inputs: inputs, Files: files, usage: usage, clock: clock, fileResults: make([]fileResult, len(files)),
		NeedsPublishTime: inputs.FileList.ContainsFunc((*metadata.FileRecord).NeedsPublishTime),
	}
	evaluator := r.NewEvaluator()
	r.PublicMalwareIDs = evaluator.excludedIDs
	evaluator.assessReleases()
	for i := range files {
		verdict := evaluator.DecideFile(i)
		r.Validity.IntersectWith(verdict.Validity)
		r.fileResults[i] = fileResult{
			visibility: GetVerdictVisibility(&verdict), hasWaiver: len(verdict.Waived) > 0, isAdopted: verdict.IsAdopted, verdict: verdict.Kind,
			isGraphOnly: r.IsGraphFile(i) && exemptsGraphFiles(&verdict), isInspectionDue: r.IsInspectionDue(i),
		}
		if version := files[i].Version; evaluator.needsDependencyCheck(version, &verdict) && !slices.Contains(r.UncheckedVersions, version) {
			r.UncheckedVersions = append(r.UncheckedVersions, version)
		}
	}
	return r
}

// GetVisibility returns how file may appear in an index.
func (r *Result) GetVisibility(file int) registry.Visibility { return r.fileResults[file].visibility }

// IsDownloadable reports whether file may be served.
func (r *Result) IsDownloadable(file int) bool {
	return r.GetVisibility(file) != registry.Denied || r.fileResults[file].isGraphOnly
}

// IsGraphFile applies registry.Descriptor.IsGraphFile to file.
func (r *Result) IsGraphFile(file int) bool {
	return r.Descriptor.IsGraphFile != nil && r.Descriptor.IsGraphFile(r.Files[file].Name)
}

// IsAwaitingProbe reports whether file is listed by a partial index and has not been found upstream yet. Such a file has
// no age, so it is held and is not reported as a hidden version.
func (r *Result) IsAwaitingProbe(file *metadata.FileRecord) bool {
	return r.IsPartial && file.IsUndated()
}

// exemptsGraphFiles reports whether verdict denies a version only for its vulnerabilities, or because the package is new.
func exemptsGraphFiles(verdict *policy.Verdict) bool {
	return verdict.Kind != policy.Allowed &&
		!slices.ContainsFunc(verdict.Findings, func(f policy.Finding) bool { return f.Kind != policy.Vulnerable && f.Ref != policy.RefNewPackage })
}

// HasWaiver reports whether a rule or setting waives a finding against file.
func (r *Result) HasWaiver(file int) bool { return r.fileResults[file].hasWaiver }

// GetVerdictVisibility returns how a file with verdict may appear in an index.
func GetVerdictVisibility(verdict *policy.Verdict) registry.Visibility {
	switch {
	case verdict.Kind != policy.Allowed:
		return registry.Denied
	case verdict.PinnedOnly:
		return registry.LockfileOnly
	default:
		return registry.Visible
	}
}

// Cache holds the latest Result of one package for each ring. The zero value is empty. It is safe for concurrent use.
type Cache struct {
	results atomic.Pointer[[]*Result]
	mu      sync.Mutex // Serialises evaluations, so that concurrent requests share one.
}

// GetOrEvaluate returns the cached Result that is valid for inputs and clock. If there is none, it calls evaluate.
func (c *Cache) GetOrEvaluate(inputs Inputs, clock policy.Clock, evaluate func() *Result) *Result {
	if result := c.findResult(inputs, clock); result != nil {
		return result
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if result := c.findResult(inputs, clock); result != nil {
		return result
	}
	results := []*Result{evaluate()}
	if previous := c.results.Load(); previous != nil {
		for _, other := range *previous {
			if other.Ring.Name != inputs.Ring.Name && other.FileList == inputs.FileList && other.Advisories == inputs.Advisories {
				results = append(results, other)
			}
		}
	}
	c.results.Store(&results)
	return results[0]
}

func (c *Cache) findResult(inputs Inputs, clock policy.Clock) *Result {
	if results := c.results.Load(); results != nil {
		for _, result := range *results {
			if result.Inputs == inputs && result.Validity.Contains(clock) && result.clock.ExportExpiredAt.Equal(clock.ExportExpiredAt) {
				return result
			}
		}
	}
	return nil
}
