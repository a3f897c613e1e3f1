package crates

import (
	"cmp"
	"encoding/json/v2"
	"slices"
	"strings"

	"offing/internal/lib/jsonscan"
	"offing/registry"
)

var inspectionRules = &registry.InspectionRules{SortVersions: registry.NewVersionSorter(parseVersion, registry.CompareParsedVersions)}

// GetReleaseMetadata implements registry.ReleaseDocument. It includes the optional dependencies that the default
// features enable.
func (d document) GetReleaseMetadata(file int) (metadata registry.ReleaseMetadata) {
	var entry struct {
		Deps jsonscan.ElementVisitor[indexDependency] `json:"deps"`
	}
	isEnabled := findDefaultDependencies(d[file].text)
	entry.Deps = func(dep *indexDependency) error {
		switch name, err := canonicalizeName(cmp.Or(dep.Package, dep.Name)); {
		case err != nil || dep.Kind == "dev":
		case dep.Registry != "":
			metadata.RemoteDependencies = append(metadata.RemoteDependencies, name+"@"+dep.Registry)
		case !dep.Optional || isEnabled[dep.Name]:
			metadata.Dependencies = append(metadata.Dependencies, name)
		}
		return nil
	}
	_ = json.Unmarshal(d[file].text, &entry) // After an error, cargo cannot parse the line either.
	slices.Sort(metadata.Dependencies)
	metadata.Dependencies = slices.Compact(metadata.Dependencies)
	return metadata
}

// findDefaultDependencies returns a set that has the names of the dependencies that the feature "default" of an index
// line enables, and the names of the features on the way.
func findDefaultDependencies(line []byte) map[string]bool {
	var entry struct {
		Features map[string][]string `json:"features"`
		// Features2 has the features that use the syntax "dep:NAME" or "NAME?/FEATURE".
		Features2 map[string][]string `json:"features2"`
	}
	_ = json.Unmarshal(line, &entry) // After an error, cargo cannot parse the line either.
	isEnabled := map[string]bool{}
	for queue := []string{"default"}; len(queue) > 0; queue = queue[1:] {
		name, _, _ := strings.Cut(strings.TrimPrefix(queue[0], "dep:"), "/")
		if !isEnabled[name] {
			isEnabled[name] = true
			queue = append(append(queue, entry.Features[name]...), entry.Features2[name]...)
		}
	}
	return isEnabled
}
