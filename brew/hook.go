package brew

import (
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/shell"
)

var hookFacts = ecosystem.HookFacts{
	Executables:    "brew",
	AnalyzeCommand: analyzeCommand,
	ClassifyVariable: func(name string) ecosystem.VariableKind {
		switch name {
		case "HOMEBREW_ARTIFACT_DOMAIN", "HOMEBREW_API_DOMAIN", "HOMEBREW_BOTTLE_DOMAIN", "HOMEBREW_PIP_INDEX_URL":
			return ecosystem.RegistryVariable
		case "HOMEBREW_NO_INSTALL_FROM_API":
			return ecosystem.IgnoreConfigVariable
		}
		return ecosystem.UnrelatedVariable
	},
}

func analyzeCommand(a *ecosystem.CommandAnalysis, c *shell.Command) {
	parsed := shell.Grammar{}.ParseArgs(c.Args)
	for _, name := range parsed.GetOperandsFrom(1) {
		thirdParty := !strings.HasPrefix(strings.ToLower(name), "homebrew/") && !strings.ContainsAny(name[:min(1, len(name))], "./")
		switch command := parsed.GetOperand(0); {
		case command == "tap" && thirdParty:
			a.ReportEffect(ecosystem.InstallsFromURL, "brew would load formulae from git, which the mirror cannot evaluate: %s", name)
		case shell.IsOneOf(command, "install reinstall upgrade fetch"):
			if a.ReportInstallSource(c, name); parsed.HasOption("--HEAD") || thirdParty && strings.Count(name, "/") == 2 {
				a.ReportEffect(ecosystem.InstallsFromURL, "brew would install from git, which the mirror cannot evaluate: %s", name)
			}
		}
	}
}
