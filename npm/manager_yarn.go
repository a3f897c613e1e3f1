package npm

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"maps"
	"net/url"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
)

// yarnExecutables configure both Yarn 1 and Yarn Berry, because one executable runs either, depending on the project.
var yarnExecutables = []string{"yarn", "yarn4", "corepack"}

// newYarnClassic describes Yarn 1.
func newYarnClassic() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name: "yarn",
		Files: []ecosystem.File{
			{Path: ".yarnrc", Roles: ecosystem.ConfigFile | ecosystem.ProjectFile},
			{Path: "etc/yarnrc", Roles: ecosystem.ConfigFile},
		},
		Configurer: &ecosystem.Configurer{
			Executables: yarnExecutables,
			BuildUserEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				return ecosystem.NewConfigEdits(filepath.Join(user.Home, ".yarnrc"), configfile.Yarnrc,
					configfile.NewStringSetting(buildRegistryURL(endpoint), "registry"))
			},
			BuildProjectEdits: buildNpmrcProjectEdits,
			BuildEnvVars: func(endpoint ecosystem.Endpoint) []string {
				return []string{"YARN_REGISTRY=" + buildRegistryURL(endpoint)}
			},
		},
		Inspector: newInspector("yarn", inspectYarn, ".npmrc, .yarnrc or .yarnrc.yml", "NPM_CONFIG_", "YARN_"),
	}
}

// newYarnBerry describes Yarn 2 and later.
func newYarnBerry() *ecosystem.PackageManager {
	const fileName = ".yarnrc.yml"
	return &ecosystem.PackageManager{
		Name:  "yarn4",
		Files: []ecosystem.File{{Path: fileName, Roles: ecosystem.ConfigFile | ecosystem.ProjectFile}},
		Configurer: &ecosystem.Configurer{
			Executables: yarnExecutables,
			BuildUserEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				// Without an npmRegistries entry for the mirror, Yarn would send it the user's publishing token.
				registryEntry := configfile.NewBoolSetting(false, "npmRegistries", buildRegistryURL(endpoint), "npmAlwaysAuth")
				return ecosystem.NewConfigEdits(filepath.Join(user.Home, fileName), configfile.YAML, append(buildYarnBerrySettings(endpoint), registryEntry)...)
			},
			BuildProjectEdits: func(user ecosystem.User, project ecosystem.Project, endpoint ecosystem.Endpoint) ([]ecosystem.ConfigEdit, string) {
				mayUseYarn := project.HasAnyFile("yarn.lock", fileName) ||
					!project.HasAnyFile("package-lock.json", "pnpm-lock.yaml", "bun.lock", "bun.lockb") && slices.ContainsFunc(yarnExecutables, user.HasExecutable)
				if !mayUseYarn || !project.HasAnyFile("package.json") {
					return nil, ""
				}
				return ecosystem.NewConfigEdits(project.GetPath(fileName), configfile.YAML, buildYarnBerrySettings(endpoint)...), ""
			},
			BuildAuthEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				registryURL := buildRegistryURL(endpoint)
				return ecosystem.NewConfigEdits(filepath.Join(user.Home, fileName), configfile.YAML,
					configfile.NewBoolSetting(true, "npmRegistries", registryURL, "npmAlwaysAuth"),
					configfile.NewStringSetting(endpoint.Token, "npmRegistries", registryURL, "npmAuthToken"))
			},
			BuildEnvVars: func(endpoint ecosystem.Endpoint) []string {
				envVars := []string{"YARN_NPM_REGISTRY_SERVER=" + buildRegistryURL(endpoint)}
				if endpoint.IsPlainHTTP() {
					envVars = append(envVars, "YARN_UNSAFE_HTTP_WHITELIST="+endpoint.ParseRootURL().Hostname())
				}
				return envVars
			},
		},
		Inspector: newInspector("yarn4", inspectYarnBerry, fileName, "YARN_"),
	}
}

// buildYarnBerrySettings selects the mirror. Yarn Berry uses plain HTTP only with hosts in unsafeHttpWhitelist.
func buildYarnBerrySettings(endpoint ecosystem.Endpoint) []configfile.Setting {
	settings := []configfile.Setting{configfile.NewStringSetting(buildRegistryURL(endpoint), "npmRegistryServer")}
	if host := endpoint.ParseRootURL().Hostname(); endpoint.IsPlainHTTP() {
		settings = append(settings, configfile.NewStringSetting(host, "unsafeHttpWhitelist", configfile.SelectItem(host)))
	}
	return settings
}

// inspectYarn inspects the Yarn version that runs in yarn.Dir, which may be Yarn Berry.
func inspectYarn(ctx context.Context, yarn ecosystem.CommandRunner) (ecosystem.Inspection, error) {
	stdout, err := yarn.RunCommand(ctx, nil, "config", "list", "--json")
	// Yarn 1 prints its own settings and then npm's, which take precedence.
	settings := configValues{}
	for line := range bytes.Lines(stdout) {
		var record struct {
			Data configValues `json:"data"`
		}
		if json.Unmarshal(line, &record) == nil {
			maps.Copy(settings, record.Data)
		}
	}
	if err != nil || len(settings) == 0 {
		if version, _ := yarn.RunForLine(ctx, "--version"); version != "" && !strings.HasPrefix(version, "1.") {
			return inspectYarnBerry(ctx, yarn)
		}
		return ecosystem.Inspection{}, cmp.Or(err, errors.New("yarn config list printed no settings"))
	}
	result := settings.toInspection()
	result.ListCachedPackages = yarn.NewCacheLister(listYarnCache, "--silent", "cache", "dir")
	return result, nil
}

func inspectYarnBerry(ctx context.Context, yarn ecosystem.CommandRunner) (ecosystem.Inspection, error) {
	stdout, err := yarn.RunCommand(ctx, nil, "config", "--json")
	if err != nil {
		return ecosystem.Inspection{}, err
	}
	settings, hasScopes := configValues{}, false
	for line := range bytes.Lines(stdout) {
		var record struct {
			Key       string         `json:"key"`
			Effective jsontext.Value `json:"effective"`
			Source    string         `json:"source"`
		}
		if json.Unmarshal(line, &record) == nil {
			settings[record.Key] = record.Effective
			hasScopes = hasScopes || record.Key == "npmScopes" && record.Source != "<default>"
		}
	}
	result := ecosystem.Inspection{DefaultRegistry: settings.getString("npmRegistryServer")}
	result.ListCachedPackages = func(context.Context) ([]ecosystem.CachedPackage, error) {
		return listYarnBerryCache(settings.getString("cacheFolder"), filepath.Join(settings.getString("globalFolder"), "cache")), nil
	}
	var httpHosts []string
	_ = json.Unmarshal(settings["unsafeHttpWhitelist"], &httpHosts) // Without the setting, no host is allowed.
	if u, err := url.Parse(result.DefaultRegistry); err == nil && u.Scheme == "http" && !slices.ContainsFunc(httpHosts, func(pattern string) bool {
		matches, _ := path.Match(pattern, u.Hostname())
		return matches
	}) {
		result.Problems = append(result.Problems, ecosystem.ConfigProblem{
			Description: "Yarn rejects plain HTTP to " + u.Hostname(), Fix: "Add that host to unsafeHttpWhitelist in .yarnrc.yml.",
		})
	}

	if hasScopes { // A scope without its own npmRegistryServer uses the public registry, not the top-level setting.
		var scopes map[string]configValues
		if stdout, err = yarn.RunCommand(ctx, nil, "config", "get", "npmScopes", "--json"); err == nil {
			err = json.Unmarshal(stdout, &scopes)
		}
		for _, scope := range slices.Sorted(maps.Keys(scopes)) {
			result.ExtraRegistries = append(result.ExtraRegistries, ecosystem.RegistrySetting{
				Name: "@" + scope + ": npmRegistryServer in npmScopes", URL: scopes[scope].getString("npmRegistryServer"),
			})
		}
	}
	return result, err
}
