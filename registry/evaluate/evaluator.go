package evaluate

import (
	"cmp"
	"slices"
	"time"

	"offing/internal/lib/clock"
	"offing/registry"
	"offing/registry/metadata"
	"offing/registry/osv"
	"offing/registry/policy"
)

// Evaluator builds the policy.Facts of a Result's files and calls policy.Decide. It is not safe for concurrent use.
type Evaluator struct {
	*Result
	// Rules are the rules and settings that apply to the package in the ring.
	Rules policy.Rules
	// InspectionFailure is why a query could not complete an inspection, or empty. It holds the files that are due for one.
	InspectionFailure string

	advisories   osv.Records
	excludedIDs  []string
	uploadGroups map[string]uploadGroup
	// lastVersion caches the advisories of one version, because the files of a version are usually adjacent.
	lastVersion struct {
		version    string
		advisories []policy.Advisory
		fixes      []string
	}
}

// NewEvaluator returns an Evaluator with the inputs and the clock of r.
func (r *Result) NewEvaluator() *Evaluator {
	e := &Evaluator{Result: r, advisories: r.Advisories.GetRecords(r.Package.Name)}
	if r.IsPrivate {
		e.advisories, e.excludedIDs = e.advisories.ExcludePublicMalware()
	}
	e.Rules = r.RuleSet.SelectRules(r.Ring, r.Package, r.matchesName)
	e.Rules.InRange = newRangeMatcher(r.Descriptor)
	e.Rules.Applicable = append(e.Rules.Applicable, r.selectAliasBlocks()...)
	if threshold := cmp.Or(r.FileList.GetHistory().Threshold, r.Threshold); threshold != nil {
		e.Rules.Block = *threshold
	}
	if r.MinAge != nil {
		e.Rules.MinAge, e.Rules.Override = *r.MinAge, nil
	}
	e.uploadGroups = groupUploads(r.Files, min(r.Descriptor.UploadWindow, e.Rules.MinAge))
	return e
}

func (r *Result) matchesName(pattern policy.Package) bool {
	return r.Descriptor.MatchesName(pattern, r.Package.Name)
}

// selectAliasBlocks returns the blocks that name the package indirectly: by an alias, or by a name such as "openssl@3"
// that was parsed as a name and a range.
func (r *Result) selectAliasBlocks() (blocks []policy.Rule) {
	aliases := r.FileList.GetHistory().Aliases
	if r.RuleSet == nil || len(aliases) == 0 && !r.Descriptor.HasVersionedNames {
		return nil
	}
	matchesAlias := func(pattern policy.Package) bool {
		return slices.ContainsFunc(aliases, func(alias string) bool { return r.Descriptor.MatchesName(pattern, alias) })
	}
	for _, rule := range r.RuleSet.Rules {
		if rule.Action != policy.Block || !rule.AppliesTo(r.Ring) {
			continue
		}
		block := *rule
		block.Targets = nil
		for _, target := range rule.Targets {
			versionedName := policy.Package{Ecosystem: target.Ecosystem, Name: target.Name + "@" + target.Range}
			switch {
			case target.Range != "" && (r.matchesName(versionedName) || matchesAlias(versionedName)):
				block.Targets = append(block.Targets, policy.Target{Package: versionedName})
			case matchesAlias(target.Package) && !r.matchesName(target.Package):
				block.Targets = append(block.Targets, target)
			}
		}
		if block.Targets != nil {
			blocks = append(blocks, block)
		}
	}
	return blocks
}

// newRangeMatcher returns a policy.Rules.InRange function that parses each range once. An invalid range matches every
// version, so that a block with such a range fails closed.
func newRangeMatcher(descriptor *registry.Descriptor) func(versionRange, version string) bool {
	var predicates map[string]func(string) bool
	return func(versionRange, version string) bool {
		predicate, ok := predicates[versionRange]
		if !ok {
			var err error
			if predicate, err = descriptor.ParseRange(versionRange); err != nil {
				predicate = func(string) bool { return true }
			}
			if predicates == nil {
				predicates = map[string]func(string) bool{}
			}
			predicates[versionRange] = predicate
		}
		return predicate(version)
	}
}

// DecideFile returns the verdict on file.
func (e *Evaluator) DecideFile(file int) policy.Verdict { return e.decideRecord(&e.Files[file]) }

func (e *Evaluator) decideRecord(f *metadata.FileRecord) policy.Verdict {
	facts, fileClock := e.BuildFacts(f), e.clock
	if history := e.FileList.GetFileHistory(f.Name); history != nil {
		// The files of such a package come from several indexes, each of which is confirmed separately.
		fileClock.FreshUntil = clock.GetEarliest(fileClock.FreshUntil, history.ConfirmedAt.Add(e.RefreshInterval))
	}
	return policy.Decide(&facts, &e.Rules, fileClock)
}

// BuildFacts returns the input of policy.Decide for f.
func (e *Evaluator) BuildFacts(f *metadata.FileRecord) policy.Facts {
	last := &e.lastVersion
	if last.version != f.Version || f.Version == "" {
		last.version, last.advisories, last.fixes = f.Version, e.advisories.MatchVersion(f.Version), nil
		if e.Rules.FastTrack > 0 {
			last.fixes = e.advisories.ListFixedAdvisories(f.Version)
		}
	}
	facts := policy.Facts{
		File: f.Name, Version: f.Version, Digest: string(f.Digest), IsProbed: e.IsPartial,
		Published: f.Published, FirstSeen: f.FirstSeen, Replaced: f.Replaced, Removed: f.Removed, Yanked: f.YankSeen,
		Fetched: e.usage.FirstDownloads[f.Version], Advisories: last.advisories, Fixes: last.fixes,
		BlockingFile:       e.uploadGroups[f.Version].newestFile,
		IsInspectionWaived: e.usage.WaivedInspections[f.Version], IsNewPackage: !e.IsPrivate && !e.IsDelivered(),
	}
	if assessment := e.assessments[f.Version]; assessment != nil {
		facts.Signals = assessment.Signals
	}
	if e.InspectionFailure != "" {
		if file, ok := e.FileList.FindFile(f.Name); ok && e.IsInspectionDue(file) {
			facts.InspectionFailure = e.InspectionFailure
		}
	}
	if e.IsAwaitingProbe(f) {
		facts.FirstSeen = time.Time{}
	}
	if advisoryID, ok := e.usage.FastTrackedBy[f.Version]; ok && len(facts.Fixes) == 0 {
		facts.Fixes = []string{advisoryID}
	}
	if hold, _ := e.Holds.findHold(e.Ring, f.Version); hold.Dependency.AgeStart.After(facts.BlockingFile.AgeStart) {
		facts.BlockingFile = hold.Dependency
	}
	return facts
}

// FindLeastRestricted returns the file among files with the weakest verdict, and that verdict. Among equal verdicts it
// prefers the file that reaches the minimum age first. files must not be empty.
func (e *Evaluator) FindLeastRestricted(files []int) (file int, verdict policy.Verdict) {
	for n, candidate := range files {
		v := e.DecideFile(candidate)
		if order := v.Kind.Compare(verdict.Kind); n == 0 || order > 0 || order == 0 && v.EligibleAt.Before(verdict.EligibleAt) {
			file, verdict = candidate, v
		}
	}
	return file, verdict
}

// uploadGroup is the set of files of one version that were uploaded together. They leave quarantine together, so that
// pip does not build from source while the wheels are still held.
type uploadGroup struct {
	start      time.Time
	newestFile policy.BlockingFile
}

// groupUploads returns, by version, the group of files whose age starts within window of the version's first file.
// window must not exceed the minimum age, so that a late file never returns an allowed file to quarantine.
func groupUploads(files []metadata.FileRecord, window time.Duration) map[string]uploadGroup {
	if window == 0 {
		return nil
	}
	groups := map[string]uploadGroup{}
	for i := range files {
		f := &files[i]
		groups[f.Version] = uploadGroup{start: clock.GetEarliest(groups[f.Version].start, f.GetAgeStart())}
	}
	for i := range files {
		f := &files[i]
		group := groups[f.Version]
		if start := f.GetAgeStart(); f.Removed.IsZero() && start.Sub(group.start) < window && start.After(group.newestFile.AgeStart) {
			group.newestFile = policy.BlockingFile{Name: f.Name, AgeStart: start}
			groups[f.Version] = group
		}
	}
	return groups
}
