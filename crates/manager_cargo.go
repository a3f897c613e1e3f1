package crates

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
)

func newCargo() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name: "cargo",
		Files: []ecosystem.File{
			{Path: ".cargo/config.toml", Roles: ecosystem.ConfigFile | ecosystem.ProjectFile, Directory: "cargo"},
			{Path: ".cargo/config", Roles: ecosystem.ConfigFile | ecosystem.ProjectFile},
			{Path: ".cargo/credentials.toml", Roles: ecosystem.ConfigFile | ecosystem.HomeCredentials},
			{Path: ".cargo/credentials", Roles: ecosystem.ConfigFile | ecosystem.HomeCredentials},
			{Path: "credentials.toml", Roles: ecosystem.ToolchainCredentials},
		},
		LocateConfigFiles: func(user ecosystem.User) []string {
			cargoHome := getCargoHome(user)
			return []string{cargoHome + "/config", cargoHome + "/config.toml", cargoHome + "/credentials.toml"}
		},
		Configurer: &ecosystem.Configurer{
			Executables: []string{"cargo"},
			BuildUserEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				return buildCargoEdits(user, filepath.Join(getCargoHome(user), "config"), buildSourceSettings(endpoint)...)
			},
			UserNote: `cargo now needs --registry crates-io to publish, and --registry offing for "search" and "info".`,
			BuildProjectEdits: func(user ecosystem.User, project ecosystem.Project, endpoint ecosystem.Endpoint) ([]ecosystem.ConfigEdit, string) {
				if !project.HasAnyFile("Cargo.toml") {
					return nil, ""
				}
				return buildCargoEdits(user, project.GetPath(".cargo/config"), buildSourceSettings(endpoint)...), ""
			},
			BuildAuthEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				provider := configfile.NewStringSetting("cargo:token", "registries", ecosystem.RegistryName, "credential-provider")
				token := configfile.NewStringSetting(endpoint.Token, "registries", ecosystem.RegistryName, "token")
				return slices.Concat(
					buildCargoEdits(user, filepath.Join(getCargoHome(user), "config"), provider),
					buildCargoEdits(user, filepath.Join(getCargoHome(user), "credentials"), token))
			},
			BuildSnippets: buildCargoSnippets,
		},
		Inspector: &ecosystem.Inspector{
			Executables:      []string{"cargo"},
			BuildRegistryURL: buildIndexURL,
			InspectClient:    inspectCargo,
			EnvVarPrefixes:   []string{"CARGO_"},
			ConfigHint:       ".cargo/config.toml",
			Env:              []string{"RUSTUP_AUTO_INSTALL=0"},
		},
	}
}

func buildIndexURL(endpoint ecosystem.Endpoint) string {
	return "sparse+" + endpoint.BuildURL("crates/")
}

func getCargoHome(user ecosystem.User) string { return user.ResolvePath("CARGO_HOME", ".cargo") }

// buildCargoEdits applies settings to path if it exists, and otherwise to
// path+".toml". If both exist, cargo reads the one without an extension.
func buildCargoEdits(user ecosystem.User, path string, settings ...configfile.Setting) []ecosystem.ConfigEdit {
	if !user.HasFile(path) {
		path += ".toml"
	}
	return ecosystem.NewConfigEdits(path, configfile.TOML, settings...)
}

func buildSourceSettings(endpoint ecosystem.Endpoint) []configfile.Setting {
	return []configfile.Setting{
		configfile.NewStringSetting(ecosystem.RegistryName, "source", "crates-io", "replace-with"),
		configfile.NewStringSetting(buildIndexURL(endpoint), "registries", ecosystem.RegistryName, "index"),
	}
}

// buildCargoSnippets works around cargo having neither an environment variable
// for source replacement nor a command that edits its configuration.
func buildCargoSnippets(endpoint ecosystem.Endpoint) ecosystem.Snippets {
	var quotedSettings []string
	for _, setting := range buildSourceSettings(endpoint) {
		quotedSettings = append(quotedSettings, fmt.Sprintf("'%s=%q'", setting.Key, setting.Value.Text))
	}
	return ecosystem.Snippets{
		Shell: "# cargo has no variable for a mirror, so this function affects only cargo commands typed in this shell.\n" +
			"cargo() { command cargo --config " + strings.Join(quotedSettings, " --config ") + " \"$@\"; }\n",
		Dockerfile: "# cargo reads .cargo/config.toml in every ancestor directory of a project.\n" +
			`RUN mkdir -p /.cargo && printf '%s\n' ` + strings.Join(quotedSettings, " ") + " > /.cargo/config.toml\n",
		Banner: fmt.Sprintf("source = { crates-io.replace-with = %q, %[1]s.registry = %q }  # first line of ~/.cargo/config.toml\n",
			ecosystem.RegistryName, buildIndexURL(endpoint)),
	}
}

// cargoConfig is the part of cargo's configuration that selects registries.
type cargoConfig struct {
	Source map[string]struct {
		ReplaceWith   string `json:"replace-with"`
		Registry      string `json:"registry"`
		LocalRegistry string `json:"local-registry"`
		Directory     string `json:"directory"`
	} `json:"source"`
	Registries map[string]struct {
		Index string `json:"index"`
	} `json:"registries"`
}

func inspectCargo(ctx context.Context, cargo ecosystem.CommandRunner) (result ecosystem.Inspection, err error) {
	// "cargo config get" is unstable. RUSTC_BOOTSTRAP enables it in a stable cargo.
	stdout, err := cargo.RunCommand(ctx, []string{"RUSTC_BOOTSTRAP=1"}, "-Zunstable-options", "config", "get", "--format", "json")
	var settings cargoConfig
	if err == nil {
		err = json.Unmarshal(stdout, &settings)
	}
	if err != nil {
		return result, err
	}
	// The output does not reflect environment variables.
	getIndexURL := func(name string) string {
		variable := "CARGO_REGISTRIES_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_")) + "_INDEX"
		return cmp.Or(cargo.User.Getenv(variable), settings.Registries[name].Index)
	}
	activeSource := "crates-io"
	for range len(settings.Source) {
		activeSource = cmp.Or(settings.Source[activeSource].ReplaceWith, activeSource)
	}
	source := settings.Source[activeSource]
	result.DefaultRegistry = cmp.Or(source.Registry, source.LocalRegistry, source.Directory, getIndexURL(activeSource))
	for _, name := range slices.Sorted(maps.Keys(settings.Registries)) {
		if name != activeSource && getIndexURL(name) != "" {
			result.ExtraRegistries = append(result.ExtraRegistries, ecosystem.RegistrySetting{Name: "registries." + name, URL: getIndexURL(name)})
		}
	}
	result.ListCachedPackages = func(context.Context) ([]ecosystem.CachedPackage, error) {
		dir, err := filepath.Abs(filepath.Join(getCargoHome(cargo.User), "registry"))
		return listCargoCache(dir), err
	}
	return result, nil
}

// listCargoCache lists the files named cache/REGISTRY/NAME-VERSION.crate, which cargo unpacks to src/REGISTRY/NAME-VERSION.
func listCargoCache(dir string) (packages []ecosystem.CachedPackage) {
	namePattern := regexp.MustCompile(`^cache/([^/]+/(.+?)-(\d+\.\d+\.\d+.*))\.crate$`)
	for _, file := range ecosystem.GlobCacheFiles(dir, "cache/*/*.crate") {
		if match := namePattern.FindStringSubmatch(file); match != nil {
			packages = append(packages, ecosystem.NewCachedPackage(Protocol.ID, match[2], match[3], []string{filepath.Join(dir, file), filepath.Join(dir, "src", match[1])}))
		}
	}
	return packages
}
