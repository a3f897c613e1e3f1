package hook

import (
	"cmp"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/adrg/xdg"

	"offing/internal/agent/integration"
	"offing/internal/ecosystem"
	"offing/internal/lib/shell"
)

// buildShellVariables returns the variables with which the analysis of a shell command starts.
func (e *Evaluator) buildShellVariables() map[string]string {
	vars := map[string]string{
		"HOME": e.paths.Home, "OFFING_TOKEN": shell.Secret, "OFFING_ADMIN_TOKEN": shell.Secret, "OFFING_REVIEW_KEY": shell.Secret,
		"XDG_DATA_HOME": path.Dir(e.paths.DataDir), "XDG_STATE_HOME": path.Dir(e.paths.StateDir), "XDG_CONFIG_HOME": filepath.ToSlash(xdg.ConfigHome),
	}
	// The agent's shell inherits the same environment as the hook. These values affect how a command expands, and
	// never which rules apply.
	if server := os.Getenv("OFFING_SERVER"); server != "" {
		vars["OFFING_SERVER"] = server
	}
	addDirVariable := func(name, defaultDir string) { vars[name] = cmp.Or(os.Getenv(name), e.paths.Home+"/"+defaultDir) }
	for _, agent := range integration.CodingAgents {
		if agent.ConfigDirVariable != "" {
			addDirVariable(agent.ConfigDirVariable, agent.ConfigDir)
		}
	}
	for _, eco := range e.ecosystems.ListEcosystems() {
		for name, defaultDir := range eco.Hook.HomeVariables {
			addDirVariable(name, defaultDir)
		}
	}
	return vars
}

// getDefaultHomeValue returns the default value of the variable name, and whether that variable relocates a package
// manager's configuration.
func (e *Evaluator) getDefaultHomeValue(name string) (string, bool) {
	switch name {
	case "HOME":
		return e.paths.Home, true
	case "XDG_CONFIG_HOME":
		return e.paths.Home + "/.config", true
	}
	for _, eco := range e.ecosystems.ListEcosystems() {
		if dir, ok := eco.Hook.HomeVariables[name]; ok {
			return e.paths.Home + "/" + dir, true
		}
	}
	return "", false
}

func isHookDisablingVariable(name string) bool {
	return slices.ContainsFunc(integration.CodingAgents, func(agent *integration.CodingAgent) bool { return slices.Contains(agent.DisablingVariables, name) })
}

// isOffingVariable reports whether the variable name, in any case, can configure Offing.
func isOffingVariable(name string) bool {
	prefix, _, _ := strings.Cut(name, "_")
	return strings.EqualFold(prefix, "OFFING")
}

func (e *callEvaluation) checkVariable(v shell.Variable) {
	defaultValue, isHome := e.getDefaultHomeValue(v.Name)
	switch kind := e.ecosystems.ClassifyVariable(v.Name); {
	case (kind == ecosystem.RegistryVariable || kind == ecosystem.RegistryListVariable) && (v.Unset || v.Value == ""):
		// Removing an extra registry leaves the main one in effect.
		if !strings.Contains(strings.ToUpper(v.Name), "EXTRA") {
			e.addFinding(ruleOtherRegistry, "without %s, packages may come from the public registry", v.Name)
		}
	case kind == ecosystem.RegistryVariable:
		e.ReportRegistry(v.Name, v.Value)
	case kind == ecosystem.RegistryListVariable:
		e.analysis.ReportRegistryList(v.Name, v.Value)
	case isHome && v.Value != defaultValue:
		e.changedHomeVariable = v.Name
	case isOffingVariable(v.Name) && !shell.IsOneOf(v.Name, "OFFING_SESSION OFFING_TOKEN"):
		e.changedOffingVariable = v.Name
	case v.Unset:
	case kind == ecosystem.FindLinksVariable:
		e.analysis.ReportFindLinks(v.Name, v.Value)
	case kind == ecosystem.IgnoreConfigVariable && v.Value != "" && !shell.IsOneOf(v.Value, "0 false none"),
		kind == ecosystem.ConfigFileVariable && shell.IsOneOf(v.Value, "/dev/null off"):
		e.addFinding(ruleOtherRegistry, "%s makes a package manager ignore the configuration that selects the mirror", v.Name)
	case kind == ecosystem.ConfigFileVariable:
		e.addFinding(rulePackageSettings, "%s overrides the configuration that selects the mirror", v.Name)
	case isHookDisablingVariable(v.Name):
		e.addFinding(ruleHookSettings, "%s starts an agent without its hook configuration", v.Name)
	}
}
