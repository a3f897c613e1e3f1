package npm

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"slices"
	"strings"

	"offing/internal/ecosystem"
)

// newInspector returns the Inspector of a JavaScript package manager.
func newInspector(
	executable string, inspectClient func(context.Context, ecosystem.CommandRunner) (ecosystem.Inspection, error), configHint string, envVarPrefixes ...string,
) *ecosystem.Inspector {
	return &ecosystem.Inspector{
		Executables:      []string{executable},
		BuildRegistryURL: buildRegistryURL,
		InspectClient:    inspectClient,
		Env:              []string{"COREPACK_ENABLE_NETWORK=0", "npm_config_update_notifier=false", "npm_config_logs_max=0", "YARN_ENABLE_TELEMETRY=0"},
		EnvVarPrefixes:   envVarPrefixes,
		ConfigHint:       configHint,
	}
}

// configValues maps setting names to the JSON values that a package manager prints.
type configValues map[string]jsontext.Value

func (v configValues) getString(name string) (value string) {
	_ = json.Unmarshal(v[name], &value) // A value that is not a string is not a URL or path.
	return value
}

func (v configValues) toInspection() ecosystem.Inspection {
	result := ecosystem.Inspection{DefaultRegistry: v.getString("registry")}
	for _, name := range slices.Sorted(maps.Keys(v)) {
		// pnpm has a built-in @jsr scope. JSR is a separate registry, so it does not bypass the mirror.
		isScope := strings.HasPrefix(name, "@") && strings.HasSuffix(name, ":registry") && name != "@jsr:registry"
		// In .yarnrc, a setting such as --install.registry adds a command-line option.
		if isScope || strings.HasPrefix(name, "--") && strings.HasSuffix(name, "registry") {
			result.ExtraRegistries = append(result.ExtraRegistries, ecosystem.RegistrySetting{Name: name, URL: v.getString(name)})
		}
	}
	return result
}
