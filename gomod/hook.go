package gomod

import (
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/shell"
)

var hookFacts = ecosystem.HookFacts{Executables: "go", AnalyzeCommand: analyzeCommand, ClassifyVariable: classifyVariable}

func classifyVariable(name string) ecosystem.VariableKind {
	switch name {
	case "GOPROXY":
		return ecosystem.RegistryListVariable
	case "GONOPROXY", "GOPRIVATE":
		return ecosystem.IgnoreConfigVariable
	case "GOENV":
		return ecosystem.ConfigFileVariable
	default:
		return ecosystem.UnrelatedVariable
	}
}

// analyzeCommand reports the changes of "go env -w" and "go env -u". No other command has an option that selects a proxy.
func analyzeCommand(a *ecosystem.CommandAnalysis, c *shell.Command) {
	parsed := shell.Grammar{Short: "C"}.ParseArgs(c.Args)
	isEdit := func(arg string) bool {
		name, _, _ := strings.Cut(arg, "=")
		return shell.IsOneOf(name, "-w --w -u --u")
	}
	if parsed.GetOperand(0) != "env" || !slices.ContainsFunc(c.Args, isEdit) {
		return
	}
	for _, setting := range parsed.Operands[1:] {
		name, value, _ := strings.Cut(setting, "=")
		kind := classifyVariable(name)
		if kind != ecosystem.UnrelatedVariable || !shell.IsKnown(name) || shell.IsOneOf(name, "GOSUMDB GONOSUMDB GOINSECURE GOAUTH GOVCS GOFLAGS") {
			a.ReportEffect(ecosystem.ChangesConfig, "`%s` changes a package manager's configuration", c)
		}
		switch {
		case kind == ecosystem.RegistryListVariable && value == "":
			a.ReportEffect(ecosystem.BypassesMirror, "`%s` replaces the mirror with the public registry", c)
		case kind == ecosystem.RegistryListVariable:
			a.ReportRegistryList(name, value)
		case kind == ecosystem.IgnoreConfigVariable && value != "" && value != "none":
			a.ReportEffect(ecosystem.BypassesMirror, "%s makes the go command fetch modules from their repositories, not from the mirror", name)
		}
	}
}
