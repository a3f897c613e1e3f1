package npm

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"slices"
	"strings"

	"offing/internal/lib/jsonscan"
	"offing/registry"
)

// GetManifest implements registry.Document. It ignores members of an unexpected JSON type, which old manifests contain.
func (d *packument) GetManifest(file int) registry.Manifest {
	rel := &d.releases[file]
	fields := readMembers(rel.manifest.sliceBytes(d.body))
	requirements := listRequirements(fields)
	manifest := registry.Manifest{InstallScript: rel.hasInstallScript}
	for _, name := range slices.Sorted(maps.Keys(requirements)) {
		if required := requirements[name]; required.spec.Kind() == '"' {
			if dependency, ok := parseDependency(name, string(jsonscan.Unquote(required.spec))); ok {
				dependency.Optional = required.optional
				manifest.Dependencies = append(manifest.Dependencies, dependency)
			}
		}
	}
	jsonscan.VisitMembers(fields["peerDependencies"], func(name string, spec jsontext.Value) {
		if _, isRequired := requirements[name]; !isRequired && spec.Kind() == '"' {
			if dependency, ok := parseDependency(name, string(jsonscan.Unquote(spec))); ok {
				manifest.Extras = append(manifest.Extras, dependency)
			}
		}
	})
	return manifest
}

// readMembers returns the members of a JSON object by name. The last duplicate takes precedence.
func readMembers(object []byte) map[string]jsontext.Value {
	members := map[string]jsontext.Value{}
	jsonscan.VisitMembers(object, func(name string, value jsontext.Value) { members[name] = value })
	return members
}

type requirement struct {
	spec     jsontext.Value
	optional bool
}

// listRequirements returns what an install of the manifest with fields fetches, by directory name in node_modules. As
// in npm, each dependency kind overrides the previous ones.
func listRequirements(fields map[string]jsontext.Value) map[string]requirement {
	requirements := map[string]requirement{}
	jsonscan.VisitMembers(fields["peerDependencies"], func(name string, spec jsontext.Value) { requirements[name] = requirement{spec: spec} })
	jsonscan.VisitMembers(fields["peerDependenciesMeta"], func(name string, meta jsontext.Value) {
		jsonscan.VisitMembers(meta, func(key string, value jsontext.Value) {
			if key == "optional" && isTrue(value) {
				delete(requirements, name)
			}
		})
	})
	jsonscan.VisitMembers(fields["dependencies"], func(name string, spec jsontext.Value) { requirements[name] = requirement{spec: spec} })
	jsonscan.VisitMembers(fields["optionalDependencies"], func(name string, spec jsontext.Value) { requirements[name] = requirement{spec, true} })

	removeBundled := func(name string, _ jsontext.Value) { delete(requirements, name) }
	for _, bundled := range []jsontext.Value{fields["bundleDependencies"], fields["bundledDependencies"]} {
		removeListed := jsonscan.ElementVisitor[string](func(name *string) error {
			delete(requirements, *name)
			return nil
		})
		if isTrue(bundled) {
			jsonscan.VisitMembers(fields["dependencies"], removeBundled)
		} else if bundled.Kind() == '[' {
			_ = json.Unmarshal(bundled, &removeListed) // An element that is not a string ends the list.
		}
	}
	return requirements
}

func isTrue(value jsontext.Value) bool { return string(value) == "true" }

// parseDependency parses one dependency. It returns false if the dependency is not installed from the registry.
func parseDependency(name, spec string) (registry.Dependency, bool) {
	name, spec, ok := resolveRegistrySpec(name, strings.TrimSpace(spec))
	if !ok {
		return registry.Dependency{}, false
	}
	if parseVersion(spec) != nil {
		return registry.Dependency{Name: name, Range: strings.TrimLeft(spec, "v= "), Exact: true}, true
	}
	if _, err := parseRange(spec); err != nil {
		spec = "" // spec is a dist-tag, which can point to any version.
	}
	return registry.Dependency{Name: name, Range: spec}, true
}

// resolveRegistrySpec resolves an alias, and reports whether the dependency is installed from the registry.
func resolveRegistrySpec(name, spec string) (resolvedName, selector string, ok bool) {
	if alias, ok := strings.CutPrefix(spec, "npm:"); ok {
		name, spec = splitSpec(alias)
	}
	// Every git, URL, file and workspace spec matches one of these tests, and no range or tag does.
	isLocal := strings.HasPrefix(spec, ".") || strings.HasSuffix(spec, ".tgz") || strings.HasSuffix(spec, ".tar.gz") || strings.HasSuffix(spec, ".tar")
	_, err := canonicalizeName(name)
	return name, spec, err == nil && !isLocal && !strings.ContainsAny(spec, `:/\`)
}

// splitSpec splits "name@selector". The name may be scoped, and the selector may be absent.
func splitSpec(spec string) (name, selector string) {
	if name, selector, _ = strings.CutLast(spec, "@"); name != "" {
		return name, selector
	}
	return spec, ""
}
