package npm

import (
	"slices"

	"github.com/Masterminds/semver/v3"

	"offing/registry"
)

const latestTag = "latest"

// tagResolver retargets a packument's dist-tags to Visible versions.
type tagResolver struct {
	*packument
	view *registry.View
	// parsed is parallel to releases, with nil for each version that is not Visible. It is populated on the first
	// fallback.
	parsed []*semver.Version
}

// getUpstreamTag returns the version that upstream assigns to the dist-tag name.
func (d *packument) getUpstreamTag(name string) (string, bool) {
	if i := slices.IndexFunc(d.tags, func(t distTag) bool { return t.name == name }); i >= 0 {
		return d.tags[i].version, true
	}
	return "", false
}

// resolveTags returns the dist-tags that resolve to a Visible version, with "latest" first.
func (t *tagResolver) resolveTags() []distTag {
	tags := make([]distTag, 0, len(t.tags)+1)
	add := func(original distTag) {
		if i := t.resolveTag(original); i >= 0 {
			tags = append(tags, distTag{original.name, t.releases[i].version})
		}
	}
	latest, _ := t.getUpstreamTag(latestTag)
	add(distTag{latestTag, latest})
	for _, other := range t.tags {
		if other.name != latestTag {
			add(other)
		}
	}
	return tags
}

// resolveTag returns the index of the Visible version to serve for original, or -1. It returns an adopted version only
// if there is no other.
func (t *tagResolver) resolveTag(original distTag) int {
	if i := t.resolveTagAmong(original, func(f registry.FileView) bool { return !f.IsAdopted }); i >= 0 {
		return i
	}
	return t.resolveTagAmong(original, func(f registry.FileView) bool { return f.IsAdopted })
}

// resolveTagAmong resolves original among the Visible versions that satisfy isCandidate. "latest" never moves to a
// higher version, or from a stable release to a prerelease. Other tags do so only if there is no alternative, and stay
// within their major version.
func (t *tagResolver) resolveTagAmong(original distTag, isCandidate func(registry.FileView) bool) int {
	i, exists := t.indexByVersion[original.version]
	if exists && t.view.Files[i].Visibility == registry.Visible && isCandidate(t.view.Files[i]) {
		return i
	}
	upperBound, isLatest := parseVersion(original.version), original.name == latestTag
	if upperBound == nil && (exists || !isLatest) {
		return -1
	}
	// A nil upperBound means that upstream has no usable "latest", which clients require.
	isWithinBound := func(v *semver.Version) bool {
		return upperBound == nil || (isLatest || v.Major() == upperBound.Major()) && v.Compare(upperBound) <= 0
	}
	if upperBound == nil || upperBound.Prerelease() == "" {
		stable := t.findHighestVersion(isCandidate, func(v *semver.Version) bool { return v.Prerelease() == "" && isWithinBound(v) })
		if stable >= 0 || isLatest && upperBound != nil {
			return stable
		}
	}
	if lower := t.findHighestVersion(isCandidate, isWithinBound); lower >= 0 || isLatest {
		return lower
	}
	return t.findHighestVersion(isCandidate, func(v *semver.Version) bool { return v.Major() == upperBound.Major() })
}

// findHighestVersion returns the index of the highest Visible version that satisfies both predicates, or -1.
func (t *tagResolver) findHighestVersion(isCandidate func(registry.FileView) bool, matches func(*semver.Version) bool) int {
	if t.parsed == nil {
		t.parsed = make([]*semver.Version, len(t.releases))
		for i := range t.releases {
			if t.view.Files[i].Visibility == registry.Visible {
				t.parsed[i] = parseVersion(t.releases[i].version)
			}
		}
	}
	best := -1
	// Newer versions are listed last, so iterating backward rejects most candidates at the first comparison.
	for i, v := range slices.Backward(t.parsed) {
		if v != nil && (best < 0 || v.Compare(t.parsed[best]) > 0) && isCandidate(t.view.Files[i]) && matches(v) {
			best = i
		}
	}
	return best
}
