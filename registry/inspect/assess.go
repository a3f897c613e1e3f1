package inspect

import (
	"cmp"
	"slices"

	"offing/registry"
	"offing/registry/inspect/content"
	"offing/registry/metadata"
	"offing/registry/policy"
)

// maxSignalsPerID limits the signals of one kind on one release.
const maxSignalsPerID = 3

// Assessment is the result of comparing one release with its baseline.
type Assessment struct {
	// Baseline is the highest lower release that was published earlier and is not rejected. It is nil if there is none.
	Baseline *Release
	// Signals apply to every file of the release, so that a client cannot fall back to another. Strong ones come first.
	Signals []policy.Signal
	// UnknownDependencies are the added dependencies that have not been looked up.
	UnknownDependencies []string

	// tasks has an entry for each file that has been scanned.
	tasks map[int]Task
}

// Task is the I/O that the inspection of one file needs next.
type Task struct {
	// Files must be scanned, and Dependencies must be looked up.
	Files        []int
	Dependencies []string
}

// IsEmpty reports whether the inspection is complete.
func (t Task) IsEmpty() bool { return len(t.Files)+len(t.Dependencies) == 0 }

// IsComplete reports whether file needs no further Task.
func (a *Assessment) IsComplete(file int) bool {
	task, isScanned := a.tasks[file]
	return isScanned && task.IsEmpty() && len(a.UnknownDependencies) == 0
}

// GetTask returns the next step in the inspection of file.
func (a *Assessment) GetTask(file int) Task {
	task, isScanned := a.tasks[file]
	if !isScanned {
		task.Files = []int{file}
	}
	task.Dependencies = slices.Concat(task.Dependencies, a.UnknownDependencies)
	return task
}

// Assessor assesses the releases of an Evidence for one ring. Its functions are called only for the releases below the
// one that is being assessed.
type Assessor struct {
	*Evidence
	Usage *metadata.UsageStats
	// IsRejected reports whether the ring denies the release as suspicious or as malware.
	IsRejected func(*Release) bool
	// IsTrusted reports whether file is old, in use or allowed by an exception, or has passed its inspection.
	IsTrusted func(file int) bool
}

// AssessRelease returns the assessment of Releases[position].
func (s *Assessor) AssessRelease(position int) *Assessment {
	r, a := s.Releases[position], &Assessment{}
	for baseline := range s.iterateBaselines(position) {
		a.Baseline = baseline
		break
	}
	a.Signals = s.listMetadataSignals(position, a.Baseline)
	if a.Baseline != nil {
		var signals []policy.Signal
		signals, a.UnknownDependencies = s.checkDependencyAges(r, r.Dependencies, a.Baseline.Dependencies)
		a.Signals = append(a.Signals, signals...)
	}
	// The size of the baseline matters only if a jump would be the second weak signal.
	needsSize := len(a.Signals) > 0 && !policy.IsSuspicious(a.Signals) && !s.isNewAt(r, a.Baseline)
	for _, file := range r.Files {
		if scan, ok := s.Usage.FindScan(&s.FileList.Files[file]); ok && scan.Facts != nil {
			if a.tasks == nil {
				a.tasks = map[int]Task{}
			}
			signals, task := s.compareContents(position, a.Baseline, file, scan.Facts, needsSize)
			a.tasks[file], a.Signals = task, slices.Concat(a.Signals, scan.Signals, signals)
		}
	}
	a.Signals = s.reduceSignals(r, a.Baseline, a.Signals)
	return a
}

// iterateBaselines yields the releases that qualify as the baseline of Releases[position], highest first.
func (s *Assessor) iterateBaselines(position int) func(yield func(*Release) bool) {
	return func(yield func(*Release) bool) {
		for _, lower := range slices.Backward(s.Releases[:position]) {
			if !lower.firstAt.After(s.Releases[position].lastAt) && !s.IsRejected(lower) && !yield(lower) {
				return
			}
		}
	}
}

// compareContents returns the signals of the scanned file, and the work that remains for it.
func (s *Assessor) compareContents(position int, baseline *Release, file int, facts *content.Facts, needsSize bool) ([]policy.Signal, Task) {
	r := s.Releases[position]
	compare := func(previous *content.Facts) []policy.Signal {
		return content.Compare(content.Release{Descriptor: s.descriptor, Name: s.name, Version: r.Version, Facts: facts, Baseline: previous})
	}
	if baseline == nil {
		return compare(nil), Task{}
	}
	baselineFile := s.selectCounterpart(file, baseline)
	previous, isScanned := s.Usage.FindScan(&s.FileList.Files[baselineFile])
	var signals []policy.Signal
	var task Task
	if s.descriptor.ParseSidecarManifest != nil { // The index has no dependencies.
		var previousDependencies []string
		if isScanned && previous.Facts != nil {
			previousDependencies = previous.Facts.Dependencies
		}
		signals, task.Dependencies = s.checkDependencyAges(r, facts.Dependencies, previousDependencies)
	}
	if !isScanned {
		if needsSize || len(signals) > 0 || content.NeedsBaseline(facts) {
			task.Files = []int{baselineFile}
		}
		return nil, task
	}
	signals = append(signals, compare(previous.Facts)...)

	// A baseline that nobody has inspected may itself have introduced a strong signal. Comparing with the nearest
	// trusted release finds that without reading every archive in between.
	strong := slices.DeleteFunc(compare(nil), isWeak)
	if len(strong) == 0 || policy.IsSuspicious(signals) {
		return signals, task
	}
	for lower := range s.iterateBaselines(position) {
		if trustedFile := s.selectCounterpart(file, lower); s.IsTrusted(trustedFile) {
			trusted, isScanned := s.Usage.FindScan(&s.FileList.Files[trustedFile])
			if !isScanned {
				task.Files = []int{trustedFile}
				return signals, task
			}
			strong = slices.DeleteFunc(compare(trusted.Facts), isWeak)
			break
		}
	}
	return append(signals, strong...), task
}

func isWeak(signal policy.Signal) bool { return !signal.IsStrong() }

// selectCounterpart returns the file of other that corresponds to file.
func (s *Assessor) selectCounterpart(file int, other *Release) int {
	candidates := make([]registry.File, len(other.Files))
	for i, candidate := range other.Files {
		candidates[i] = s.FileList.Files[candidate].File
	}
	return other.Files[content.SelectBaselineFile(s.descriptor, s.FileList.Files[file].File, candidates)]
}

// reduceSignals sorts signals, and removes the duplicates and those that are expected in a release such as r.
func (s *Assessor) reduceSignals(r, baseline *Release, signals []policy.Signal) (reduced []policy.Signal) {
	isNew, counts := s.isNewAt(r, baseline), map[policy.SignalID]int{}
	hasLocatedScript := slices.ContainsFunc(signals, func(s policy.Signal) bool { return s.ID == policy.SignalInstallScript && s.File != "" })
	for _, signal := range signals {
		isExpected := isNew && isWeak(signal) && signal.ID != policy.SignalNewPackage &&
			(signal.ID != policy.SignalNativeExecutable || isPlatformBuild(s.name))
		isRepeated := signal.ID == policy.SignalInstallScript && signal.File == "" && hasLocatedScript
		if !isExpected && !isRepeated && counts[signal.ID] < maxSignalsPerID && !slices.Contains(reduced, signal) {
			counts[signal.ID]++
			reduced = append(reduced, signal)
		}
	}
	rank := map[bool]int{true: 1}
	slices.SortStableFunc(reduced, func(a, b policy.Signal) int { return cmp.Compare(rank[isWeak(a)], rank[isWeak(b)]) })
	return reduced
}

// subtractNames returns the elements of names that are not in other.
func subtractNames(names, other []string) []string {
	if slices.Equal(names, other) {
		return nil
	}
	isExcluded := make(map[string]bool, len(other))
	for _, name := range other {
		isExcluded[name] = true
	}
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return isExcluded[name] })
}
