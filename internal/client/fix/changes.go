package fix

import (
	"cmp"
	"slices"

	"offing/internal/ecosystem/lockfile"
	"offing/registry"
	"offing/registry/policy"
)

// Change is one entry that was moved, added or removed.
type Change struct {
	File string `json:"file"`
	// Package has the form "npm:axios".
	Package string `json:"package"`
	// From is empty for an added entry, and To for a removed one. They are equal if only denied files were removed.
	From string `json:"from,omitempty"`
	To   string `json:"to,omitempty"`
	// Verdict is that on From. It is policy.Allowed if the entry had to follow a refused one.
	Verdict policy.Kind `json:"verdict,omitempty"`
}

// listVersions returns the distinct pinned versions of each package in file.
func listVersions(file *lockfile.File) map[policy.Package][]string {
	versions := map[policy.Package][]string{}
	for _, e := range file.Entries {
		if e.SkipReason == "" && !slices.Contains(versions[e.Spec.Package], e.Spec.Version) {
			versions[e.Spec.Package] = append(versions[e.Spec.Package], e.Spec.Version)
		}
	}
	return versions
}

// addChanges records the differences between two states of a lockfile. It pairs a removed version with the nearest
// version of its package in after, preferring the new ones.
func (r *Result) addChanges(before, after *lockfileState) {
	oldVersions, newVersions := listVersions(before.File), listVersions(after.File)
	var changes []Change
	isPaired := map[registry.Spec]bool{}
	for pkg, versions := range oldVersions {
		added := slices.DeleteFunc(slices.Clone(newVersions[pkg]), func(version string) bool { return slices.Contains(versions, version) })
		for _, version := range versions {
			spec := registry.Spec{Package: pkg, Version: version}
			change := Change{File: before.Path, Package: pkg.String(), From: version, Verdict: cmp.Or(before.refused[spec].Verdict, policy.Allowed)}
			isFixed := before.isRefused(spec) && !after.isRefused(spec)
			switch isKept := slices.Contains(newVersions[pkg], version); {
			case isKept && !isFixed:
				continue
			case isKept:
				change.To = version
			case len(added) > 0:
				change.To = slices.MinFunc(added, func(a, b string) int { return before.Format.Descriptor.CompareDistance(version, a, b) })
			}
			if isFixed {
				r.FixedCount++
			}
			changes, isPaired[registry.Spec{Package: pkg, Version: change.To}] = append(changes, change), true
		}
	}
	for pkg, versions := range newVersions {
		for _, version := range versions {
			if !slices.Contains(oldVersions[pkg], version) && !isPaired[registry.Spec{Package: pkg, Version: version}] {
				changes = append(changes, Change{File: before.Path, Package: pkg.String(), To: version})
			}
		}
	}
	slices.SortFunc(changes, func(a, b Change) int {
		return cmp.Or(cmp.Compare(a.Package, b.Package), cmp.Compare(a.From, b.From), cmp.Compare(a.To, b.To))
	})
	r.Changes = append(r.Changes, changes...)
}
