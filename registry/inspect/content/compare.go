package content

import (
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"

	"offing/registry"
	"offing/registry/policy"
)

// A release has a size jump if it is at least minGrowthRatio times as large as its baseline, and minGrowth bytes larger.
// Native files do not count, because they have their own signal and one change must not make a pair.
const minGrowthRatio, minGrowth = 3, 512 << 10

// Release has the inputs of Compare.
type Release struct {
	Descriptor *registry.Descriptor
	// Name and Version are those in the index.
	Name, Version string
	Facts         *Facts
	// Declared is the manifest in the index, or nil.
	Declared *registry.Manifest
	// Baseline is nil if the release has none.
	Baseline *Facts
}

// NeedsBaseline reports whether the baseline can change the result of Compare for facts by more than a size jump.
func NeedsBaseline(facts *Facts) bool { return len(facts.Findings) > 0 }

// Compare returns the signals in the content of release. Each kind of finding gives at most one.
func Compare(release Release) []policy.Signal {
	signals := compareManifests(release)
	facts, baseline := release.Facts, release.Baseline
	if baseline == nil {
		baseline = &Facts{}
	}
	for i, finding := range facts.Findings {
		if slices.ContainsFunc(facts.Findings[:i], func(f registry.ArchiveFinding) bool { return f.Kind == finding.Kind }) {
			continue
		}
		if finding.Kind == kindExtensionModule && release.Baseline == nil {
			continue // This is the ordinary way to publish compiled code for Python.
		}
		// Findings are counted instead of matched by path, because bundlers put a hash in their output's names.
		if findings, previous := selectKind(facts.Findings, finding.Kind), selectKind(baseline.Findings, finding.Kind); len(findings) > len(previous) {
			signals = append(signals, newSignal(selectNewFinding(findings, previous)))
		}
	}
	size, baselineSize := facts.Size-facts.NativeSize, baseline.Size-baseline.NativeSize
	if release.Baseline != nil && facts.IsZip == baseline.IsZip && size >= max(minGrowthRatio*baselineSize, baselineSize+minGrowth) {
		signals = append(signals, policy.Signal{
			ID:     policy.SignalSizeJump,
			Detail: fmt.Sprintf("grows from %s to %s unpacked", humanize.Bytes(uint64(baseline.Size)), humanize.Bytes(uint64(facts.Size))),
		})
	}
	return signals
}

func selectKind(findings []registry.ArchiveFinding, kind string) []registry.ArchiveFinding {
	return slices.DeleteFunc(slices.Clone(findings), func(f registry.ArchiveFinding) bool { return f.Kind != kind })
}

// selectNewFinding returns the first of findings whose file has none of previous, or else the last.
func selectNewFinding(findings, previous []registry.ArchiveFinding) registry.ArchiveFinding {
	for _, finding := range findings {
		if !slices.ContainsFunc(previous, func(f registry.ArchiveFinding) bool { return f.File == finding.File }) {
			return finding
		}
	}
	return findings[len(findings)-1]
}

func newSignal(finding registry.ArchiveFinding) policy.Signal {
	signal := policy.Signal{ID: finding.SignalID, Detail: finding.Kind, File: finding.File, Line: finding.Line}
	if finding.Excerpt != "" {
		signal.Detail += ": " + finding.Excerpt
	}
	return signal
}

// compareManifests returns a signal if the archive's manifest disagrees with the index.
func compareManifests(release Release) []policy.Signal {
	detail := describeMismatch(release)
	if detail == "" {
		return nil
	}
	return []policy.Signal{{ID: policy.SignalManifestMismatch, Detail: detail, File: release.Facts.ManifestPath}}
}

func describeMismatch(release Release) string {
	descriptor, facts := release.Descriptor, release.Facts
	switch {
	case facts.Name != "" && descriptor.FoldName(facts.Name) != descriptor.FoldName(release.Name):
		return fmt.Sprintf("has the name %.80s in its archive", facts.Name)
	case facts.Version != "" && descriptor.CompareVersions(facts.Version, release.Version) != 0:
		return fmt.Sprintf("has the version %.80s in its archive", facts.Version)
	case !facts.MustMatchIndex || release.Declared == nil:
		return ""
	}
	if facts.InstallScript && !release.Declared.InstallScript {
		return "has an install script in its archive but not in the index"
	}
	declared := listDependencyNames(release.Declared)
	if name := findMissingName(facts.Dependencies, declared); name != "" {
		return "depends on " + name + " in its archive but not in the index"
	}
	if name := findMissingName(declared, facts.Dependencies); name != "" {
		return "depends on " + name + " in the index but not in its archive"
	}
	return ""
}

// findMissingName returns the first of names that is not in sortedNames, or the empty string.
func findMissingName(names, sortedNames []string) string {
	for _, name := range names {
		if _, ok := slices.BinarySearch(sortedNames, name); !ok {
			return name
		}
	}
	return ""
}

// SelectBaselineFile returns the index of the candidate that is most like file, such as the wheel for the same
// platform. It returns -1 if there are no candidates.
func SelectBaselineFile(descriptor *registry.Descriptor, file registry.File, candidates []registry.File) int {
	variant := descriptor.GetArchiveLayout(file.Name).Variant
	bestIndex, bestScore := -1, -1
	for i, candidate := range candidates {
		candidateVariant, score := descriptor.GetArchiveLayout(candidate.Name).Variant, 0
		for j, part := range variant {
			if score *= 2; j < len(candidateVariant) && candidateVariant[j] == part {
				score++
			}
		}
		if score > bestScore {
			bestIndex, bestScore = i, score
		}
	}
	return bestIndex
}
