package npm

import (
	"context"
	"encoding/json/v2"
	"maps"
	"path/filepath"
	"slices"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
	"offing/npm/lockfiles"
)

// newPnpm describes pnpm, which reads the .npmrc that npm's Configurer writes, unless one of its own files sets a registry.
func newPnpm() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name: "pnpm",
		Files: []ecosystem.File{
			{Path: ".pnpmfile.cjs", Roles: ecosystem.ConfigFile | ecosystem.ProjectFile},
			{Path: "pnpm/rc", Roles: ecosystem.ConfigFile},
			{Path: "pnpm/config.yaml", Roles: ecosystem.ConfigFile},
			{Path: "pnpm/auth.ini", Roles: ecosystem.ConfigFile},
			{Path: "pnpm/config/rc", Roles: ecosystem.ConfigFile},
			{Path: "pnpm/config/config.yaml", Roles: ecosystem.ConfigFile},
		},
		LocateConfigFiles: func(user ecosystem.User) []string { return append(listPnpmRCPaths(user), getPnpmConfigPath(user)) },
		Configurer: &ecosystem.Configurer{
			Executables: []string{"pnpm", "corepack"},
			BuildUserEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				edits := buildPnpmOverrideEdits(user, getPnpmConfigPath(user), configfile.YAML, endpoint)
				for _, path := range listPnpmRCPaths(user) {
					edits = append(edits, buildPnpmOverrideEdits(user, path, configfile.Npmrc, endpoint)...)
				}
				return edits
			},
			BuildProjectEdits: func(user ecosystem.User, project ecosystem.Project, endpoint ecosystem.Endpoint) ([]ecosystem.ConfigEdit, string) {
				edits, note := buildNpmrcProjectEdits(user, project, endpoint)
				return append(edits, buildPnpmOverrideEdits(user, project.GetPath("pnpm-workspace.yaml"), configfile.YAML, endpoint)...), note
			},
			BuildEnvVars: func(endpoint ecosystem.Endpoint) []string {
				return []string{"pnpm_config_registry=" + buildRegistryURL(endpoint)}
			},
		},
		Inspector: newInspector("pnpm", inspectPnpm, ".npmrc, pnpm-workspace.yaml, or pnpm's config.yaml or auth.ini", "NPM_CONFIG_", "PNPM_CONFIG_"),
	}
}

func getPnpmConfigPath(user ecosystem.User) string {
	return filepath.Join(lockfiles.GetPnpmConfigDir(user), "config.yaml")
}

// listPnpmRCPaths returns the file that "pnpm config set registry" writes, and its name up to pnpm 10.
func listPnpmRCPaths(user ecosystem.User) []string {
	return []string{filepath.Join(lockfiles.GetPnpmConfigDir(user), "auth.ini"), filepath.Join(lockfiles.GetPnpmConfigDir(user), "rc")}
}

// buildPnpmOverrideEdits replaces the default registry in the file at path, if it sets one.
func buildPnpmOverrideEdits(user ecosystem.User, path string, format configfile.Format, endpoint ecosystem.Endpoint) (edits []ecosystem.ConfigEdit) {
	document := user.ReadConfig(path, format)
	for _, key := range []configfile.Key{{"registry"}, {"registries", "default"}} {
		if _, exists := document.GetValue(key); exists {
			edits = append(edits, ecosystem.NewConfigEdits(path, format, configfile.NewStringSetting(buildRegistryURL(endpoint), key...))...)
		}
	}
	return edits
}

func inspectPnpm(ctx context.Context, pnpm ecosystem.CommandRunner) (ecosystem.Inspection, error) {
	var settings configValues
	stdout, err := pnpm.RunCommand(ctx, nil, "config", "list", "--json")
	if err == nil {
		err = json.Unmarshal(stdout, &settings)
	}
	if err != nil {
		return ecosystem.Inspection{}, err
	}
	result := settings.toInspection()
	var registries map[string]configValues
	_ = json.Unmarshal(settings["registries"], &registries) // An earlier release has no named registries here.
	for _, registryURL := range slices.Sorted(maps.Keys(registries)) {
		if prefix := registries[registryURL].getString("prefix"); prefix != "" && prefix != "gh" && prefix != "npmjs" { // Those two are built in.
			result.ExtraRegistries = append(result.ExtraRegistries, ecosystem.RegistrySetting{Name: "the named registry " + prefix, URL: registryURL})
		}
	}
	store := &pnpmStore{runner: pnpm, evictedIDs: map[string][]string{}}
	result.ListCachedPackages, result.CommitEvictions = pnpm.NewCacheLister(store.listPackages, "store", "path"), store.commitEvictions
	return result, nil
}
