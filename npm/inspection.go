package npm

import (
	"encoding/json/jsontext"
	"maps"
	"slices"
	"strings"

	"offing/internal/lib/jsonscan"
	"offing/registry"
)

var inspectionRules = &registry.InspectionRules{SortVersions: registry.NewVersionSorter(parseVersion, registry.CompareParsedVersions)}

// GetReleaseMetadata implements registry.ReleaseDocument.
func (d *packument) GetReleaseMetadata(file int) registry.ReleaseMetadata {
	rel := &d.releases[file]
	fields := readMembers(rel.manifest.sliceBytes(d.body))
	user := readMembers(fields["_npmUser"])
	metadata := registry.ReleaseMetadata{
		Repository:          normalizeRepository(fields["repository"]),
		HasProvenance:       rel.provenance != span{},
		HasTrustedPublisher: user["trustedPublisher"].Kind() == '{',
	}
	if !metadata.HasTrustedPublisher {
		metadata.Publisher = string(jsonscan.Unquote(user["name"]))
	}
	if rel.hasInstallScript {
		metadata.InstallScript = describeInstallScripts(readMembers(fields["scripts"]))
	}
	requirements := listRequirements(fields)
	for _, alias := range slices.Sorted(maps.Keys(requirements)) {
		spec := strings.TrimSpace(string(jsonscan.Unquote(requirements[alias].spec)))
		if name, _, ok := resolveRegistrySpec(alias, spec); ok {
			metadata.Dependencies = append(metadata.Dependencies, name)
		} else if protocol, _, _ := strings.Cut(spec, ":"); protocol != "workspace" && protocol != "catalog" {
			location, _, _ := strings.Cut(spec, "#") // A new commit of the same repository is not a new dependency.
			metadata.RemoteDependencies = append(metadata.RemoteDependencies, alias+"@"+location)
		}
	}
	return metadata
}

func describeInstallScripts(scripts map[string]jsontext.Value) string {
	var commands []string
	for _, hook := range []string{"preinstall", "install", "postinstall"} {
		if command := jsonscan.Unquote(scripts[hook]); len(command) > 0 {
			commands = append(commands, hook+": "+string(command))
		}
	}
	if commands == nil {
		return "install: node-gyp rebuild" // The manifest has only "gypfile" or "hasInstallScript".
	}
	return strings.Join(commands, "; ")
}

// normalizeRepository returns the "owner/name" of the manifest member "repository", which is a URL, a shorthand such as
// "github:owner/name", or an object with a URL.
func normalizeRepository(value jsontext.Value) string {
	if value.Kind() == '{' {
		value = readMembers(value)["url"]
	}
	location, _, _ := strings.Cut(strings.ToLower(string(jsonscan.Unquote(value))), "#")
	segments := strings.FieldsFunc(location, func(r rune) bool { return r == '/' || r == ':' })
	if host := slices.IndexFunc(segments, func(s string) bool { return strings.Contains(s, ".") }); host >= 0 && host < len(segments)-2 {
		segments = segments[host+1 : host+3] // Further segments are a directory of the repository.
	}
	return strings.TrimSuffix(strings.Join(segments[max(0, len(segments)-2):], "/"), ".git")
}
