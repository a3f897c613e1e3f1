package brew

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
)

const (
	curlrcFileName = "offing.curlrc"
	curlrcEnvVar   = "HOMEBREW_CURLRC"
)

func newHomebrew() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name: "brew",
		Files: []ecosystem.File{
			{Path: "brew.env", Roles: ecosystem.ConfigFile, Directory: "homebrew"},
			{Path: curlrcFileName, Roles: ecosystem.ConfigFile},
		},
		Configurer: &ecosystem.Configurer{
			Executables:    []string{"brew"},
			IsHostOnly:     true,
			BuildUserEdits: buildBrewEdits,
			BuildAuthEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				return ecosystem.NewConfigEdits(getBrewEnvPath(user), configfile.Env, configfile.NewStringSetting(endpoint.Token, "HOMEBREW_DOCKER_REGISTRY_TOKEN"))
			},
			BuildSnippets: buildBrewSnippets,
		},
		Inspector: &ecosystem.Inspector{
			Executables:      []string{"brew"},
			BuildRegistryURL: buildArtifactDomain,
			InspectClient:    inspectBrew,
			EnvVarPrefixes:   []string{"HOMEBREW_"},
			ConfigHint:       "brew.env",
		},
	}
}

func buildArtifactDomain(endpoint ecosystem.Endpoint) string { return endpoint.BuildURL("brew") }

func getBrewEnvPath(user ecosystem.User) string {
	if configDir := user.Getenv("XDG_CONFIG_HOME"); configDir != "" {
		return filepath.Join(configDir, "homebrew", "brew.env")
	}
	return filepath.Join(user.Home, ".homebrew", "brew.env")
}

func buildDomainSettings(endpoint ecosystem.Endpoint) []configfile.Setting {
	return []configfile.Setting{
		configfile.NewStringSetting(endpoint.BuildURL("brew/api"), "HOMEBREW_API_DOMAIN"),
		configfile.NewStringSetting(buildArtifactDomain(endpoint), "HOMEBREW_ARTIFACT_DOMAIN"),
		configfile.NewStringSetting("1", "HOMEBREW_ARTIFACT_DOMAIN_NO_FALLBACK"),
	}
}

// buildCurlrcEdit makes curl print the X-Reason header of a denied download, which brew does not show.
func buildCurlrcEdit(path string) ecosystem.ConfigEdit {
	writeOut := configfile.NewStringSetting("%{onerror}%{stderr}%header{x-reason}\n", "write-out")
	return ecosystem.ConfigEdit{Path: path, Format: configfile.Curlrc, Settings: []configfile.Setting{writeOut}}
}

func buildBrewEdits(user ecosystem.User, endpoint ecosystem.Endpoint) (edits []ecosystem.ConfigEdit) {
	envPath, settings := getBrewEnvPath(user), buildDomainSettings(endpoint)
	curlrcPath, currentCurlrc := filepath.Join(filepath.Dir(envPath), curlrcFileName), user.Getenv(curlrcEnvVar)
	if value, ok := user.ReadConfig(envPath, configfile.Env).GetValue(configfile.Key{curlrcEnvVar}); ok {
		currentCurlrc = value.Text
	}
	// brew accepts only one curlrc, and the user's own may configure a proxy, so it is not replaced.
	if currentCurlrc == "" || currentCurlrc == curlrcPath {
		edits = append(edits, buildCurlrcEdit(curlrcPath))
		settings = append(settings, configfile.NewStringSetting(curlrcPath, curlrcEnvVar))
	}
	return append(edits, ecosystem.NewConfigEdits(envPath, configfile.Env, settings...)...)
}

func buildBrewSnippets(endpoint ecosystem.Endpoint) ecosystem.Snippets {
	const systemDir = "/etc/homebrew/"
	var exports strings.Builder
	for _, setting := range buildDomainSettings(endpoint) {
		fmt.Fprintf(&exports, "export %s='%s'\n", setting.Key, setting.Value.Text)
	}
	systemEnv := ecosystem.ConfigEdit{Format: configfile.Env, Settings: append(buildDomainSettings(endpoint),
		configfile.NewStringSetting(systemDir+curlrcFileName, curlrcEnvVar), configfile.NewStringSetting("1", "HOMEBREW_SYSTEM_ENV_TAKES_PRIORITY"))}
	return ecosystem.Snippets{
		Shell: exports.String(),
		System: fmt.Sprintf("mkdir -p %[1]s\ncat >> %[1]sbrew.env <<'END'\n%[2]sEND\ncat > %[1]s%[3]s <<'END'\n%[4]sEND\n",
			systemDir, systemEnv.RenderFile(), curlrcFileName, buildCurlrcEdit("").RenderFile()),
	}
}

func inspectBrew(ctx context.Context, brew ecosystem.CommandRunner) (result ecosystem.Inspection, err error) {
	// Without this variable, "brew config" downloads the formula index first.
	const noAPIEnvVar = "HOMEBREW_NO_INSTALL_FROM_API"
	stdout, err := brew.RunCommand(ctx, []string{noAPIEnvVar + "=1"}, "config")
	if err != nil {
		return result, err
	}
	settings := map[string]string{}
	for line := range strings.Lines(string(stdout)) {
		name, value, _ := strings.Cut(line, ":")
		if value = strings.TrimSpace(value); value == "false" { // brew prints a boolean setting as "set" or "false".
			value = ""
		}
		settings[strings.TrimPrefix(name, "HOMEBREW_")] = value
	}
	result.DefaultRegistry = settings["ARTIFACT_DOMAIN"]
	addProblemIf := func(condition bool, description, fix string) {
		if condition {
			result.Problems = append(result.Problems, ecosystem.ConfigProblem{Description: description, Fix: fix})
		}
	}
	if result.DefaultRegistry != "" {
		addProblemIf(ecosystem.NormalizeURL(settings["API_DOMAIN"]) != ecosystem.NormalizeURL(result.DefaultRegistry)+"/api",
			"HOMEBREW_API_DOMAIN does not point to the mirror, so brew selects versions that are still in quarantine", `Run "offing setup".`)
		addProblemIf(settings["ARTIFACT_DOMAIN_NO_FALLBACK"] == "",
			"HOMEBREW_ARTIFACT_DOMAIN_NO_FALLBACK is not set, so brew downloads a denied bottle from the public registry", `Run "offing setup".`)
	}
	const removeHint = "Remove it from your shell's profile and from brew.env."
	addProblemIf(settings["BOTTLE_DOMAIN"] != "", "HOMEBREW_BOTTLE_DOMAIN bypasses the mirror", removeHint)
	envFile, _ := os.ReadFile(getBrewEnvPath(brew.User)) // The file is optional.
	addProblemIf(brew.User.Getenv(noAPIEnvVar) != "" || strings.Contains("\n"+string(envFile), "\n"+noAPIEnvVar+"="), noAPIEnvVar+" bypasses the mirror's index", removeHint)
	return result, nil
}
