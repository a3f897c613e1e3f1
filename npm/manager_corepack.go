package npm

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
	"offing/internal/lib/textfile"
)

const (
	corepackEnvFileName    = ".corepack.env"
	corepackRegistryEnvVar = "COREPACK_NPM_REGISTRY"
	corepackTokenEnvVar    = "COREPACK_NPM_TOKEN"
	corepackEnvVarHint     = "set " + corepackRegistryEnvVar + " to the mirror's URL followed by /npm in your shell's profile, and " +
		corepackTokenEnvVar + " if the mirror requires a token."
)

// newCorepack describes Corepack, which downloads pnpm and Yarn. It reads no .npmrc, and has no user-level configuration:
// it reads the file in the home directory only below that directory, and outside a project that pins a package manager.
func newCorepack() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name:  "corepack",
		Files: []ecosystem.File{{Path: corepackEnvFileName, Roles: ecosystem.ConfigFile | ecosystem.ProjectFile | ecosystem.HomeCredentials}},
		Configurer: &ecosystem.Configurer{
			Executables: []string{"corepack"},
			BuildUserEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				return buildCorepackEdits(user.Home, endpoint)
			},
			BuildProjectEdits: func(_ ecosystem.User, project ecosystem.Project, endpoint ecosystem.Endpoint) ([]ecosystem.ConfigEdit, string) {
				switch {
				case !pinsPackageManager(project.Dir):
					return nil, ""
				case endpoint.IsTokenOmitted: // With only the URL, every download would fail.
					return nil, "Corepack reads no token from outside the project: " + corepackEnvVarHint
				}
				return buildCorepackEdits(project.Dir, endpoint), ""
			},
			BuildEnvVars: func(endpoint ecosystem.Endpoint) []string {
				return []string{corepackRegistryEnvVar + "=" + buildCorepackURL(endpoint)}
			},
		},
		Inspector: &ecosystem.Inspector{
			Executables:      []string{"corepack"},
			BuildRegistryURL: buildCorepackURL,
			InspectClient:    inspectCorepack,
			EnvVarPrefixes:   []string{"COREPACK_"},
			SetupHint:        `In a project that pins its package manager, run "offing setup --project". To cover every directory, ` + corepackEnvVarHint,
		},
	}
}

// buildCorepackURL has no trailing slash, because Corepack appends a path that starts with one.
func buildCorepackURL(endpoint ecosystem.Endpoint) string { return endpoint.BuildURL("npm") }

func buildCorepackEdits(dir string, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
	settings := []configfile.Setting{configfile.NewStringSetting(buildCorepackURL(endpoint), corepackRegistryEnvVar)}
	if endpoint.Token != "" {
		settings = append(settings, configfile.NewStringSetting(endpoint.Token, corepackTokenEnvVar))
	}
	return ecosystem.NewConfigEdits(filepath.Join(dir, corepackEnvFileName), configfile.Env, settings...)
}

// pinsPackageManager reports whether the package.json in dir has the field packageManager.
func pinsPackageManager(dir string) bool {
	var manifest configValues
	err := json.Unmarshal(textfile.TrimUTF8BOM(ecosystem.ReadRegularFile(filepath.Join(dir, "package.json"))), &manifest)
	return err == nil && manifest.getString("packageManager") != ""
}

// inspectCorepack repeats Corepack's search for its file, because no command prints the configuration. The search goes
// up from the working directory, and ends at the first such file or at a project that pins a package manager.
func inspectCorepack(_ context.Context, corepack ecosystem.CommandRunner) (ecosystem.Inspection, error) {
	user := corepack.User
	var value configfile.Value
	for dir := corepack.Dir; user.Getenv("COREPACK_ENV_FILE") != "0"; dir = filepath.Dir(dir) {
		path := cmp.Or(user.Getenv("COREPACK_ENV_FILE"), corepackEnvFileName)
		if !filepath.IsAbs(path) {
			path = filepath.Join(dir, path)
		}
		value, _ = user.ReadConfig(path, configfile.Env).GetValue(configfile.Key{corepackRegistryEnvVar})
		if ecosystem.PathExists(path) || pinsPackageManager(dir) || dir == filepath.Dir(dir) {
			break
		}
	}
	return ecosystem.Inspection{
		DefaultRegistry:    cmp.Or(user.Getenv(corepackRegistryEnvVar), strings.Trim(value.Text, `"'`)),
		IsUnused:           !slices.ContainsFunc([]string{"pnpm", "yarn"}, isCorepackShim),
		ListCachedPackages: func(context.Context) ([]ecosystem.CachedPackage, error) { return listCorepackCache(user) },
	}, nil
}

// listCorepackCache lists the directories v1/NAME/VERSION.
func listCorepackCache(user ecosystem.User) (packages []ecosystem.CachedPackage, err error) {
	cacheDir := cmp.Or(user.Getenv("XDG_CACHE_HOME"), user.ResolvePath("LOCALAPPDATA", ".cache"))
	dir, err := filepath.Abs(cmp.Or(user.Getenv("COREPACK_HOME"), filepath.Join(cacheDir, "node", "corepack")))
	for _, release := range ecosystem.GlobCacheFiles(dir, "v1/*/[0-9]*") {
		packages = append(packages, ecosystem.NewCachedPackage(Protocol.ID, path.Base(path.Dir(release)), path.Base(release), []string{filepath.Join(dir, release)}))
	}
	return packages, err
}

// isCorepackShim reports whether the program called name is one that "corepack enable" has installed.
func isCorepackShim(name string) bool {
	const maxShimSize = 4096
	path, err := exec.LookPath(name)
	if err != nil {
		return false
	}
	info, err := os.Stat(path)
	return err == nil && info.Size() <= maxShimSize && strings.Contains(string(ecosystem.ReadRegularFile(path)), "corepack")
}
