package pypi

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
)

func newUV() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name:              "uv",
		Files:             []ecosystem.File{{Path: "uv.toml", Roles: ecosystem.ConfigFile | ecosystem.ProjectFile, Directory: "uv"}},
		LocateConfigFiles: func(user ecosystem.User) []string { return []string{getUVConfigPath(user)} },
		Configurer: &ecosystem.Configurer{
			Executables: []string{"uv"},
			BuildUserEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				return buildUVIndexEdits(getUVConfigPath(user), endpoint)
			},
			BuildProjectEdits: buildUVProjectEdits,
			// uv reuses the credentials of every configured index, and resolves
			// nothing from an explicit one, so this index only supplies the token.
			BuildAuthEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				item := configfile.SelectItem(ecosystem.RegistryName + "-token")
				return ecosystem.NewConfigEdits(getUVConfigPath(user), configfile.TOML,
					configfile.NewStringSetting(buildAuthenticatedIndexURL(endpoint), "index", item, "url"),
					configfile.NewBoolSetting(true, "index", item, "explicit"))
			},
			BuildEnvVars: func(endpoint ecosystem.Endpoint) []string {
				return []string{"UV_DEFAULT_INDEX=" + buildIndexURL(endpoint)}
			},
		},
		Inspector: &ecosystem.Inspector{
			Executables:      []string{"uv"},
			BuildRegistryURL: buildIndexURL,
			InspectClient:    inspectUV,
			EnvVarPrefixes:   []string{"UV_"},
			ConfigHint:       "uv.toml or pyproject.toml",
		},
	}
}

func getUVConfigPath(user ecosystem.User) string {
	return cmp.Or(user.Getenv("UV_CONFIG_FILE"), filepath.Join(user.GetConfigDir(), "uv", "uv.toml"))
}

func buildUVProjectEdits(user ecosystem.User, project ecosystem.Project, endpoint ecosystem.Endpoint) (edits []ecosystem.ConfigEdit, note string) {
	switch {
	case project.HasAnyFile("uv.toml"): // With this file, uv ignores its settings in pyproject.toml.
		edits = buildUVIndexEdits(project.GetPath("uv.toml"), endpoint)
	case project.HasAnyFile("pyproject.toml") && (!usesPoetry(project) || project.HasAnyFile("uv.lock")):
		edits = buildUVIndexEdits(project.GetPath("pyproject.toml"), endpoint, "tool", "uv")
	case project.HasAnyFile("requirements.txt") && user.HasExecutable("uv"):
		edits = buildUVIndexEdits(project.GetPath("uv.toml"), endpoint)
	}
	return edits, ""
}

// buildUVIndexEdits adds the mirror as the first index in the table tableKey,
// because uv uses the first index that has default = true.
func buildUVIndexEdits(path string, endpoint ecosystem.Endpoint, tableKey ...string) []ecosystem.ConfigEdit {
	buildKey := func(name string) configfile.Key {
		return slices.Concat(tableKey, []string{"index", configfile.SelectItem(ecosystem.RegistryName), name})
	}
	return ecosystem.NewConfigEdits(path, configfile.TOML,
		configfile.Setting{Key: buildKey("url"), Value: configfile.NewString(buildIndexURL(endpoint)), First: true},
		configfile.NewBoolSetting(true, buildKey("default")...))
}

// inspectUV runs two commands, because "uv pip" has settings that project commands ignore.
func inspectUV(ctx context.Context, uv ecosystem.CommandRunner) (ecosystem.Inspection, error) {
	result, err := readUVIndexes(ctx, uv, "lock", "--show-settings")
	if err != nil {
		return result, err
	}
	pipResult, err := readUVIndexes(ctx, uv, "pip", "install", "--show-settings", ecosystem.ProbePackageName)
	if err != nil {
		return result, err
	}
	if pipResult.DefaultRegistry != result.DefaultRegistry {
		result.ExtraRegistries = append(result.ExtraRegistries, ecosystem.RegistrySetting{Name: `the default index of "uv pip"`, URL: pipResult.DefaultRegistry})
	}
	for _, setting := range pipResult.ExtraRegistries {
		if !slices.Contains(result.ExtraRegistries, setting) {
			result.ExtraRegistries = append(result.ExtraRegistries, setting)
		}
	}
	result.ListCachedPackages = uv.NewCacheLister(listUVCache, "cache", "dir")
	return result, nil
}

// readUVIndexes runs uv with args, which include --show-settings, and parses the indexes from its Rust debug output.
func readUVIndexes(ctx context.Context, uv ecosystem.CommandRunner, args ...string) (result ecosystem.Inspection, err error) {
	stdout, err := uv.RunCommand(ctx, nil, args...)
	if err != nil {
		return result, err
	}
	_, locations, ok := strings.Cut(string(stdout), "IndexLocations {")
	if !ok {
		return result, errors.New("the output of --show-settings has no IndexLocations")
	}
	locations, _, _ = strings.Cut(locations, "no_index:")
	indexes, flatIndexes, _ := strings.Cut(locations, "flat_index:")
	urlPattern := regexp.MustCompile(`given: Some\(\s*"([^"]*)"`)
	for i, list := range []string{indexes, flatIndexes} {
		for _, index := range strings.Split(list, " Index {")[1:] {
			match := urlPattern.FindStringSubmatch(index)
			switch isDefault := strings.Contains(index, "default: true"); {
			case match == nil:
				return result, errors.New("the output of --show-settings has an index without a URL")
			case isDefault: // uv uses only the first default index.
				result.DefaultRegistry = cmp.Or(result.DefaultRegistry, match[1])
			case ecosystem.IsRemoteURL(match[1]):
				result.ExtraRegistries = append(result.ExtraRegistries, ecosystem.RegistrySetting{Name: []string{"an extra index", "find-links"}[i], URL: match[1]})
			}
		}
	}
	return result, nil
}

// listUVCache lists uv's download records: wheels-vN/SOURCE/NAME/VERSION-TAGS.http, which has a link to the unpacked
// wheel beside it, and sdists-vN/SOURCE/NAME/VERSION/revision.http.
func listUVCache(dir string) (packages []ecosystem.CachedPackage) {
	for _, file := range ecosystem.GlobCacheFiles(dir, "wheels-v*/pypi/*/*.http", "wheels-v*/index/*/*/*.http", "sdists-v*/pypi/*/*/revision.http", "sdists-v*/index/*/*/*/revision.http") {
		release := strings.TrimSuffix(strings.TrimSuffix(file, "/revision.http"), ".http")
		version, _, _ := strings.Cut(path.Base(release), "-")
		cached := ecosystem.NewCachedPackage(Protocol.ID, path.Base(path.Dir(release)), version, nil)
		cached.Evict = func(context.Context) error {
			paths := []string{filepath.Join(dir, file), filepath.Join(dir, release)}
			if target, err := os.Readlink(paths[1]); err == nil && strings.HasPrefix(filepath.Base(filepath.Dir(target)), "archive-v") {
				paths = append(paths, filepath.Join(dir, filepath.Base(filepath.Dir(target)), filepath.Base(target)))
			}
			return ecosystem.RemoveCachePaths(paths...)
		}
		packages = append(packages, cached)
	}
	return packages
}
