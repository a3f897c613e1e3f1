package pypi

import (
	"cmp"
	"context"
	"maps"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
)

func newPip() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name: "pip",
		Files: []ecosystem.File{
			{Path: "pip.conf", Roles: ecosystem.ConfigFile | ecosystem.ProjectFile | ecosystem.ToolchainCredentials, Directory: "pip"},
			{Path: "pip.ini", Roles: ecosystem.ConfigFile},
			{Path: ".pypirc", Roles: ecosystem.HomeCredentials},
			{Path: ".condarc", Roles: ecosystem.ToolchainCredentials},
		},
		LocateConfigFiles: func(user ecosystem.User) []string { return []string{getPipConfigPath(user)} },
		Configurer: &ecosystem.Configurer{
			// Any Python interpreter can create a virtual environment that contains pip.
			Executables:    []string{"pip", "pip3", "python", "python3", "py"},
			BuildUserEdits: buildPipEdits,
			BuildProjectEdits: func(_ ecosystem.User, project ecosystem.Project, _ ecosystem.Endpoint) ([]ecosystem.ConfigEdit, string) {
				if !project.HasAnyFile("requirements.txt", "setup.py") {
					return nil, ""
				}
				return nil, `pip has no project-level configuration: run "offing setup" without --project.`
			},
			BuildEnvVars: func(endpoint ecosystem.Endpoint) []string {
				envVars := []string{"PIP_INDEX_URL=" + buildIndexURL(endpoint)}
				if needsTrustedHost(endpoint) {
					envVars = append(envVars, "PIP_TRUSTED_HOST="+endpoint.ParseRootURL().Host)
				}
				return envVars
			},
			BuildSnippets: func(endpoint ecosystem.Endpoint) ecosystem.Snippets {
				return ecosystem.Snippets{Banner: "pip config set global.index-url " + buildIndexURL(endpoint) + "\n"}
			},
		},
		Inspector: &ecosystem.Inspector{
			Executables:      []string{"pip", "pip3"},
			BuildRegistryURL: buildIndexURL,
			InspectClient:    inspectPip,
			EnvVarPrefixes:   []string{"PIP_"},
			ConfigHint:       `the file that "pip config debug" shows`,
		},
	}
}

// newPDM describes PDM. Offing protects its configuration files but does not write them.
func newPDM() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name: "pdm",
		Files: []ecosystem.File{
			{Path: "pdm.toml", Roles: ecosystem.ConfigFile | ecosystem.ProjectFile},
			{Path: "pdm/config.toml", Roles: ecosystem.ConfigFile, Directory: "pdm"},
		},
	}
}

func buildIndexURL(endpoint ecosystem.Endpoint) string { return endpoint.BuildURL("pypi/simple/") }

// buildAuthenticatedIndexURL returns the index URL with endpoint.Token, if any,
// as its password. A netrc entry would send the token to every port of the host.
func buildAuthenticatedIndexURL(endpoint ecosystem.Endpoint) string {
	if endpoint.Token == "" {
		return buildIndexURL(endpoint)
	}
	return strings.Replace(buildIndexURL(endpoint), "://", "://"+url.UserPassword(ecosystem.RegistryName, endpoint.Token).String()+"@", 1)
}

// needsTrustedHost reports whether pip ignores the mirror unless it is listed in trusted-host.
func needsTrustedHost(endpoint ecosystem.Endpoint) bool {
	host := endpoint.ParseRootURL().Hostname()
	return endpoint.IsPlainHTTP() && host != "localhost" && !net.ParseIP(host).IsLoopback()
}

func getPipConfigPath(user ecosystem.User) string {
	// pip skips the user-level file if PIP_CONFIG_FILE names an existing file.
	if path := user.Getenv("PIP_CONFIG_FILE"); path != os.DevNull && ecosystem.PathExists(path) {
		return path
	}
	switch supportDir := filepath.Join(user.Home, "Library/Application Support/pip"); {
	case runtime.GOOS == "windows":
		return filepath.Join(user.GetConfigDir(), "pip", "pip.ini")
	case runtime.GOOS == "darwin" && user.HasFile(supportDir):
		return filepath.Join(supportDir, "pip.conf")
	case runtime.GOOS == "darwin":
		return filepath.Join(user.Home, ".config", "pip", "pip.conf")
	}
	return filepath.Join(user.GetConfigDir(), "pip", "pip.conf")
}

func buildPipEdits(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
	path, indexURL := getPipConfigPath(user), buildAuthenticatedIndexURL(endpoint)
	settings := []configfile.Setting{configfile.NewStringSetting(indexURL, "global", "index-url")}
	if host := endpoint.ParseRootURL().Host; needsTrustedHost(endpoint) {
		settings = append(settings, configfile.NewStringSetting(host, "global", "trusted-host", configfile.SelectItem(host)))
	}
	// A command's own section takes precedence over [global].
	document := user.ReadConfig(path, configfile.INI)
	for _, command := range []string{"install", "download", "wheel", "lock", "index", "list"} {
		if _, exists := document.GetValue(configfile.Key{command, "index-url"}); exists {
			settings = append(settings, configfile.NewStringSetting(indexURL, command, "index-url"))
		}
	}
	return ecosystem.NewConfigEdits(path, configfile.INI, settings...)
}

// inspectPip reports no cached packages, because pip reads the index on every install.
func inspectPip(ctx context.Context, pip ecosystem.CommandRunner) (result ecosystem.Inspection, err error) {
	stdout, err := pip.RunCommand(ctx, nil, "config", "list")
	if err != nil {
		return result, err
	}
	settings := map[string]string{}
	for line := range strings.Lines(string(stdout)) { // section.name='value', with line breaks escaped
		name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		settings[name] = strings.TrimSpace(strings.ReplaceAll(strings.Trim(value, `'"`), `\n`, " "))
	}
	result.DefaultRegistry = cmp.Or(settings[":env:.index-url"], settings["install.index-url"], settings["global.index-url"])
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		section, option, _ := strings.Cut(name, ".")
		isCommandIndex := option == "index-url" && !slices.Contains([]string{":env:", "install", "global"}, section)
		if option == "extra-index-url" || option == "find-links" || isCommandIndex {
			for indexURL := range strings.FieldsSeq(settings[name]) {
				if ecosystem.IsRemoteURL(indexURL) {
					result.ExtraRegistries = append(result.ExtraRegistries, ecosystem.RegistrySetting{Name: strings.TrimPrefix(name, ":env:."), URL: indexURL})
				}
			}
		}
	}
	return result, nil
}
