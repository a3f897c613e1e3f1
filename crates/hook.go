package crates

import (
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/shell"
)

var hookFacts = ecosystem.HookFacts{
	Executables:    "cargo",
	AnalyzeCommand: analyzeCommand,
	ClassifyVariable: func(name string) ecosystem.VariableKind {
		if shell.IsOneOf(name, "CARGO_REGISTRY_DEFAULT CARGO_REGISTRY_INDEX") || strings.HasPrefix(name, "CARGO_SOURCE_") ||
			strings.HasPrefix(name, "CARGO_REGISTRIES_") && strings.HasSuffix(name, "_INDEX") {
			return ecosystem.RegistryVariable
		}
		return ecosystem.UnrelatedVariable
	},
	HomeVariables: map[string]string{"CARGO_HOME": ".cargo"},
}

func analyzeCommand(a *ecosystem.CommandAnalysis, c *shell.Command) {
	args := c.Args
	if dashes := slices.Index(args, "--"); dashes >= 0 {
		args = args[:dashes]
	}
	parsed := shell.Grammar{Long: "registry index git config"}.ParseArgs(args)
	for _, value := range parsed.GetValues("--config") {
		key, address, isKey := strings.Cut(value, "=")
		table, _, _ := strings.Cut(strings.Trim(key, `"' `), ".")
		switch table = strings.Trim(table, `"' `); {
		case shell.IsOneOf(table, "source registries registry"):
			a.ReportRegistry("cargo --config "+key, strings.Trim(address, `"' `))
		case table == "patch" && strings.Contains(address, "://"):
			a.ReportInstallSource(c, strings.Trim(address, `"' `))
		case !isKey:
			a.ReportConfigOverride(c)
		}
	}
	if shell.HasAnyOf(parsed.Operands[:min(2, len(parsed.Operands))], "publish package login logout owner yank") {
		return
	}
	a.ReportRegistryOptions(c, parsed, "--index")
	for _, name := range parsed.GetValues("--registry") {
		if !shell.IsOneOf(name, "crates-io offing") {
			a.ReportRegistry("cargo --registry", name)
		}
	}
	if parsed.HasOption("--git") {
		a.ReportEffect(ecosystem.InstallsFromURL, "cargo would install from git, which the mirror cannot evaluate")
	}
	if parsed.GetOperand(0) == "binstall" {
		a.ReportEffect(ecosystem.InstallsFromURL, "cargo binstall would install a program from a URL, which the mirror cannot evaluate")
	}
}
