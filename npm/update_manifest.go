package npm

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/internal/lib/textfile"
)

const (
	pnpmWorkspaceFile = "pnpm-workspace.yaml"
	// maxWorkspaceDepth limits the directories that "**" matches in a workspace pattern.
	maxWorkspaceDepth = 4
)

// projectFile is a package.json, or a YAML file with catalogs and overrides.
type projectFile struct {
	path   string
	fields map[string]any
}

// readProjectFile returns no fields if the file is missing or invalid.
func readProjectFile(path string) projectFile {
	file := projectFile{path: path}
	if text, _ := textfile.ReadText(path); filepath.Ext(path) == ".json" {
		_ = json.Unmarshal(text, &file.fields, jsontext.AllowDuplicateNames(true))
	} else {
		_ = yaml.Unmarshal(text, &file.fields)
	}
	return file
}

func getObject(value any) map[string]any {
	object, _ := value.(map[string]any)
	return object
}

// readRequirements implements ecosystem.Updater.ReadRequirements for every client.
func readRequirements(file *lockfile.File) (requirements []ecosystem.Requirement) {
	dir := filepath.Dir(file.Path)
	root, workspace := readProjectFile(filepath.Join(dir, manifestFile)), readProjectFile(filepath.Join(dir, pnpmWorkspaceFile))
	files := []projectFile{root, workspace, readProjectFile(filepath.Join(dir, ".yarnrc.yml"))}
	for _, path := range listWorkspaceManifests(dir, root.fields["workspaces"], getObject(root.fields["workspaces"])["packages"], workspace.fields["packages"]) {
		files = append(files, readProjectFile(path))
	}
	// The key of an override may select by parent and by version, as in "parent>name@^1" and "**/parent/name".
	overrideName := regexp.MustCompile(`((?:@[\w.-]+/)?[\w.-]+)(?:@[^/]*)?$`)
	for _, f := range files {
		addTable := func(table any, isOverride bool) {
			for _, key := range slices.Sorted(maps.Keys(getObject(table))) {
				name := key
				if match := overrideName.FindStringSubmatch(key); isOverride && match != nil {
					name = match[1]
				}
				spec, isText := getObject(table)[key].(string)
				if dependency, ok := parseDependency(name, spec); ok && isText {
					if alias, isAlias := strings.CutPrefix(spec, "npm:"); isAlias {
						_, spec = splitSpec(alias)
					}
					requirements = append(requirements, ecosystem.Requirement{Name: dependency.Name, Range: dependency.Range, Path: f.path, Key: key, Specifier: spec})
				}
			}
		}
		for _, fields := range []map[string]any{f.fields, getObject(f.fields["pnpm"]), getObject(f.fields["workspaces"])} {
			for _, field := range []string{"dependencies", "devDependencies", "optionalDependencies", "peerDependencies", "catalog", "overrides", "resolutions"} {
				addTable(fields[field], field == "overrides" || field == "resolutions")
			}
			for _, catalog := range getObject(fields["catalogs"]) {
				addTable(catalog, false)
			}
		}
	}
	// pnpm locks its own version.
	if manager, _ := root.fields["packageManager"].(string); strings.HasPrefix(manager, "pnpm@") {
		specifier := manager[len("pnpm@"):]
		version, _, _ := strings.Cut(specifier, "+")
		requirements = append(requirements, ecosystem.Requirement{Name: "pnpm", Range: version, Path: root.path, Key: "pnpm", Specifier: specifier})
	}
	return requirements
}

// listWorkspaceManifests returns the manifests below dir that the glob patterns in any of lists select.
func listWorkspaceManifests(dir string, lists ...any) []string {
	var included, excluded []string
	for _, list := range lists {
		patterns, _ := list.([]any)
		for _, value := range patterns {
			pattern, _ := value.(string)
			pattern, isNegated := strings.CutPrefix(pattern, "!")
			for depth := range maxWorkspaceDepth + 1 {
				if expanded := strings.ReplaceAll(pattern, "**", "."+strings.Repeat("/*", depth)); isNegated {
					excluded = append(excluded, expanded)
				} else {
					included = append(included, expanded)
				}
			}
		}
	}
	excluded = ecosystem.GlobProjectFiles(dir, manifestFile, slices.Compact(excluded))
	return slices.DeleteFunc(ecosystem.GlobProjectFiles(dir, manifestFile, slices.Compact(included)), func(path string) bool {
		return slices.Contains(excluded, path) || strings.Contains(strings.TrimPrefix(path, dir), "node_modules")
	})
}
