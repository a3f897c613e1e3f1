package crates

import (
	"cmp"
	"encoding/json/v2"
	"strings"

	"github.com/Masterminds/semver/v3"

	"offing/internal/lib/jsonscan"
	"offing/registry"
)

// indexDependency is an element of "deps" in an index line.
type indexDependency struct {
	Name     string `json:"name"`
	Package  string `json:"package"`
	Req      string `json:"req"`
	Kind     string `json:"kind"`
	Target   string `json:"target"`
	Registry string `json:"registry"`
	Optional bool   `json:"optional"`
}

// GetManifest implements registry.Document. The index does not record build scripts, but build dependencies or a
// "links" key imply one.
func (d document) GetManifest(file int) (manifest registry.Manifest) {
	var entry struct {
		Links string                                   `json:"links"`
		Deps  jsonscan.ElementVisitor[indexDependency] `json:"deps"`
	}
	entry.Deps = func(dep *indexDependency) error {
		manifest.InstallScript = manifest.InstallScript || dep.Kind == "build"
		if dep.Req == "" || len(dep.Req) > registry.MaxSpecLength || dep.Kind == "dev" || dep.Registry != "" {
			return nil
		}
		if name, err := canonicalizeName(cmp.Or(dep.Package, dep.Name)); err == nil {
			dependency := registry.Dependency{Name: name, Optional: dep.Target != ""}
			dependency.Range, dependency.Exact = translateRequirement(dep.Req)
			if dep.Optional {
				manifest.Extras = append(manifest.Extras, dependency)
			} else {
				manifest.Dependencies = append(manifest.Dependencies, dependency)
			}
		}
		return nil
	}
	if json.Unmarshal(d[file].text, &entry) != nil {
		return registry.Manifest{} // cargo cannot parse the line either.
	}
	manifest.InstallScript = manifest.InstallScript || entry.Links != ""
	return manifest
}

// translateRequirement converts a cargo requirement to the syntax of parseRange. A version without an operator is a
// caret range in cargo, but an exact match in parseRange.
func translateRequirement(requirement string) (text string, exact bool) {
	requirement = strings.ReplaceAll(requirement, " ", "")
	if requirement == "*" {
		return "", false
	}
	if version, ok := strings.CutPrefix(requirement, "="); ok {
		if _, err := semver.StrictNewVersion(version); err == nil {
			return version, true
		}
	}
	comparators := strings.Split(requirement, ",")
	for i, comparator := range comparators {
		numbers, _, _ := strings.Cut(comparator, "-")
		numbers, _, _ = strings.Cut(numbers, "+")
		if isPathSafeVersion(comparator) && !strings.ContainsAny(numbers, "xX") {
			comparators[i] = "^" + comparator
		}
	}
	return strings.Join(comparators, ", "), false
}
