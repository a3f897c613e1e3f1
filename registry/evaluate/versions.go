package evaluate

import (
	"cmp"
	"slices"
	"strings"

	"offing/registry"
	"offing/registry/metadata"
)

// FindVersionFiles returns the files of version, which may be in any equivalent spelling. If upstream lists only
// builds of version, such as 1.0+cpu, it returns the files of the build that pip selects.
func (r *Result) FindVersionFiles(version string) (files []int) {
	if !r.Descriptor.HasMutableFiles && !r.FileList.ContainsFunc(func(f *metadata.FileRecord) bool { return f.Version == version }) {
		i := slices.IndexFunc(r.Files, func(f metadata.FileRecord) bool { return r.Descriptor.CompareVersions(f.Version, version) == 0 })
		if i >= 0 {
			version = r.Files[i].Version
		} else if version = r.findHighestBuild(version); version == "" {
			return nil
		}
	}
	for i := range r.Files {
		if f := &r.Files[i]; f.Version == version && !r.IsAwaitingProbe(f) {
			files = append(files, i)
		}
	}
	return files
}

// findHighestBuild returns the highest version that is version plus a local label, preferring one that is not denied.
func (r *Result) findHighestBuild(version string) string {
	isBuild := func(file int) bool {
		public, _, hasLabel := strings.Cut(r.Files[file].Version, "+")
		return hasLabel && r.Descriptor.CompareVersions(public, version) == 0
	}
	return cmp.Or(r.FindHighestVersion(func(file int) bool { return isBuild(file) && r.GetVisibility(file) != registry.Denied }), r.FindHighestVersion(isBuild))
}

// GroupByVersion returns the files that satisfy predicate, by version.
func (r *Result) GroupByVersion(predicate func(file int) bool) map[string][]int {
	groups := map[string][]int{}
	for i := range r.Files {
		if version := r.Files[i].Version; predicate(i) {
			groups[version] = append(groups[version], i)
		}
	}
	return groups
}

// IsResolvable reports whether a fresh resolution should select file.
func (r *Result) IsResolvable(file int) bool {
	return r.isSelectable(file) && !r.fileResults[file].isAdopted
}

// isSelectable reports whether a fresh resolution can select file, if only as its last resort.
func (r *Result) isSelectable(file int) bool {
	return r.GetVisibility(file) == registry.Visible && !r.Files[file].Yanked
}

// FindHighestVersion returns the highest stable version among the files that satisfy predicate, or else the highest
// prerelease, or else the empty string.
func (r *Result) FindHighestVersion(predicate func(file int) bool) string {
	d := r.Descriptor
	highest, isStable, previous := "", false, ""
	// Upstream usually lists versions in ascending order, so a backward scan seldom replaces its first candidate.
	for i, v := range slices.Backward(r.Files) {
		version := v.Version
		if version == previous || !predicate(i) {
			continue
		}
		previous = version
		if isStable {
			if d.CompareVersions(version, highest) > 0 && !d.IsPrerelease(version) {
				highest = version
			}
		} else if isStable = !d.IsPrerelease(version); isStable || highest == "" || d.CompareVersions(version, highest) > 0 {
			highest = version
		}
	}
	return highest
}

// findNewestAllowed returns the highest resolvable version, or else the highest adopted one, or else the empty string.
func (r *Result) findNewestAllowed() string {
	if version := r.FindHighestVersion(r.IsResolvable); version != "" {
		return version
	}
	return r.FindHighestVersion(r.isSelectable)
}

// FindNearestAllowed returns the next resolvable version above or below version, whichever shares more leading
// components with it. On a tie it returns the higher one. It returns a prerelease only if version is one.
func (r *Result) FindNearestAllowed(version string) string {
	d := r.Descriptor
	isStable := !d.IsPrerelease(version)
	var above, below, previous string
	for i := range r.Files {
		candidate := r.Files[i].Version
		if candidate == previous || !r.IsResolvable(i) {
			continue
		}
		if previous = candidate; isStable && d.IsPrerelease(candidate) {
			continue
		}
		switch order := d.CompareVersions(candidate, version); {
		case order > 0 && (above == "" || d.CompareVersions(candidate, above) < 0):
			above = candidate
		case order < 0 && (below == "" || d.CompareVersions(candidate, below) > 0):
			below = candidate
		}
	}
	if above == "" || d.CompareDistance(version, below, above) < 0 {
		return below
	}
	return above
}

// ListHiddenVersions returns one hidden file of each version that upstream still lists and that has one, newest first.
func (r *Result) ListHiddenVersions() (files []int) {
	isListed := map[string]bool{}
	for i := range r.Files {
		if f := &r.Files[i]; r.GetVisibility(i) != registry.Visible && f.Removed.IsZero() && !r.IsAwaitingProbe(f) && !isListed[f.Version] {
			isListed[f.Version] = true
			files = append(files, i)
		}
	}
	slices.SortFunc(files, func(a, b int) int {
		return cmp.Or(r.Files[b].GetAgeStart().Compare(r.Files[a].GetAgeStart()), b-a)
	})
	return files
}
