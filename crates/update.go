package crates

import (
	"cmp"
	"context"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/internal/lib/textfile"
)

// findUpdater implements ecosystem.Ecosystem.FindUpdater.
func findUpdater(file *lockfile.File) *ecosystem.Updater {
	if filepath.Base(file.Path) != "Cargo.lock" {
		return nil
	}
	return &ecosystem.Updater{Name: "cargo", ReadRequirements: readRequirements, UpdateLockfile: updateCargoLock, GetConflictKey: getCompatibilityKey, ExactOperator: "="}
}

// getCompatibilityKey returns version up to its first non-zero component. cargo selects one version for each such prefix.
func getCompatibilityKey(version string) string {
	rest := strings.TrimPrefix(strings.TrimPrefix(version, "0."), "0.")
	return version[:len(version)-len(strings.TrimLeft(rest, "0123456789"))]
}

// updateCargoLock uses cargo's own cache, because "cargo update" revalidates each index file that it reads.
func updateCargoLock(ctx context.Context, u *ecosystem.Update) error {
	args := []string{"update", "--quiet"}
	for _, move := range u.Moves {
		args = append(args, "--package", move.Name+"@"+move.Version)
	}
	_, err := u.RunCommand(ctx, []string{"CARGO_NET_OFFLINE=false"}, "cargo", args...)
	return err
}

// dependencyTables are the tables of a manifest, or of one of its targets. A value is a requirement or a table.
type dependencyTables struct {
	Normal map[string]any `toml:"dependencies"`
	Dev    map[string]any `toml:"dev-dependencies"`
	Build  map[string]any `toml:"build-dependencies"`
}

// readRequirements reads the manifest beside file, and those of the workspace's members and path dependencies.
func readRequirements(file *lockfile.File) (requirements []ecosystem.Requirement) {
	paths := []string{filepath.Join(filepath.Dir(file.Path), manifestFile)}
	addPath := func(path string) {
		if !slices.Contains(paths, path) {
			paths = append(paths, path)
		}
	}
	for i := 0; i < len(paths); i++ {
		var manifest struct {
			dependencyTables
			Target    map[string]dependencyTables `toml:"target"`
			Workspace struct {
				dependencyTables
				Members []string `toml:"members"`
			} `toml:"workspace"`
		}
		path, dir := paths[i], filepath.Dir(paths[i])
		text, _ := textfile.ReadText(path)
		_ = toml.Unmarshal(text, &manifest)
		for _, member := range ecosystem.GlobProjectFiles(dir, manifestFile, manifest.Workspace.Members) {
			addPath(member)
		}
		for _, tables := range append(slices.Collect(maps.Values(manifest.Target)), manifest.dependencyTables, manifest.Workspace.dependencyTables) {
			for _, table := range []map[string]any{tables.Normal, tables.Dev, tables.Build} {
				for _, key := range slices.Sorted(maps.Keys(table)) {
					fields, _ := table[key].(map[string]any)
					specifier, _ := table[key].(string)
					getField := func(name string) string { value, _ := fields[name].(string); return value }
					name, err := canonicalizeName(cmp.Or(getField("package"), key))
					if specifier = cmp.Or(specifier, getField("version")); getField("path") != "" {
						addPath(filepath.Join(dir, getField("path"), manifestFile))
					} else if err == nil && specifier != "" && getField("git")+getField("registry") == "" {
						versionRange, _ := translateRequirement(specifier)
						requirements = append(requirements, ecosystem.Requirement{Name: name, Range: versionRange, Path: path, Key: key, Specifier: specifier})
					}
				}
			}
		}
	}
	return requirements
}
