package pypi

import (
	"path"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/shell"
)

var hookFacts = ecosystem.HookFacts{
	Executables: "pip pipx pipenv pdm poetry easy_install pip-compile pip-sync rye uv uvx",
	AnalyzeCommand: func(a *ecosystem.CommandAnalysis, c *shell.Command) {
		if shell.IsOneOf(c.Name, "uv uvx") {
			analyzeUVCommand(a, c)
		} else {
			analyzePipCommand(a, c)
		}
	},
	ClassifyVariable: classifyVariable,
	IsRegistryKey: func(key, lastSegment string) bool {
		return shell.IsOneOf(lastSegment, "registry indexurl extraindexurl defaultindex") || strings.HasPrefix(key, "pypi.") && strings.HasSuffix(key, ".url")
	},
	SetsRegistry: setsIndex,
}

func classifyVariable(name string) ecosystem.VariableKind {
	switch name {
	case "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_PYPI_URL", "UV_INDEX", "UV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL",
		"PIPENV_PYPI_MIRROR", "PDM_PYPI_URL", "POETRY_PYPI_MIRROR_URL":
		return ecosystem.RegistryVariable
	case "PIP_FIND_LINKS", "UV_FIND_LINKS":
		return ecosystem.FindLinksVariable
	case "UV_NO_CONFIG", "PIP_ISOLATED":
		return ecosystem.IgnoreConfigVariable
	case "PIP_CONFIG_FILE", "UV_CONFIG_FILE":
		return ecosystem.ConfigFileVariable
	}
	return ecosystem.UnrelatedVariable
}

// setsIndex reports whether text, written to pyproject.toml or a requirements file, selects an index.
func setsIndex(fileName, text string) bool {
	var markers []string
	switch {
	case fileName == "pyproject.toml":
		markers = []string{"tool.uv.index", "tool.poetry.source", "tool.pdm.source", "index-url"}
	case strings.HasPrefix(fileName, "requirements") && shell.IsOneOf(path.Ext(fileName), ".txt .in"):
		markers = []string{"index-url", "-i http"}
	}
	return slices.ContainsFunc(markers, func(marker string) bool { return strings.Contains(text, marker) })
}

const indexOptions = "-i --index-url --extra-index-url --pypi-url --pypi-mirror --index --default-index"

// reportPackageSources reports the indexes that parsed selects, and the requirements in specs and in its options.
func reportPackageSources(a *ecosystem.CommandAnalysis, c *shell.Command, parsed shell.Arguments, specs []string) {
	a.ReportRegistryOptions(c, parsed, indexOptions)
	for _, value := range parsed.GetValues("-f --find-links") {
		a.ReportFindLinks(c.Name+" --find-links", value)
	}
	for _, value := range parsed.GetValues("--pip-args") {
		analyzePipCommand(a, &shell.Command{Name: "pip", Args: append([]string{"install"}, strings.Fields(value)...)})
	}
	for _, spec := range slices.Concat(specs, parsed.GetValues("-e --editable -r --requirement -c --constraint --from --with --spec --git")) {
		a.ReportInstallSource(c, spec)
	}
}

// analyzePipCommand handles pip and every other Python package manager except uv.
func analyzePipCommand(a *ecosystem.CommandAnalysis, c *shell.Command) {
	args := c.Args
	if c.Name == "pip" {
		args = shell.ExpandAbbreviations(args, len("--ex"), "--index-url", "--extra-index-url", "--find-links", "--isolated", "--pypi-url")
	}
	grammar := shell.Grammar{Short: "ifercCtdw", Long: "index-url extra-index-url pypi-url pypi-mirror index find-links editable requirement " +
		"constraint target python proxy log cache-dir trusted-host cert spec pip-args source directory project git timeout retries"}
	if c.Name != "pip" {
		grammar.Short = "irC"
	}
	parsed := grammar.ParseArgs(args)
	if parsed.GetOperand(0) == "run" { // The arguments after the program belong to that program.
		grammar.StopAtOperand = true
		parsed = grammar.ParseArgs(grammar.ParseArgs(args).GetOperandsFrom(1))
		if c.Name == "pipx" {
			reportPackageSources(a, c, parsed, parsed.Operands[:min(1, len(parsed.Operands))])
		}
		return
	}
	switch command, verb := parsed.GetOperand(0), parsed.GetOperand(1); {
	case command == "config" && c.Name == "pip":
		if shell.IsOneOf(verb, "set unset edit") {
			a.ReportConfigEdit(c, parsed.GetOperandsFrom(2))
		}
	case command == "config":
		if len(parsed.Operands) > 2 || parsed.HasOption("--unset --delete -d --edit -e") {
			a.ReportConfigEdit(c, parsed.GetOperandsFrom(1))
		}
	case command == "source" && verb == "add":
		a.ReportConfigEdit(c, []string{"registry", parsed.GetOperand(3)})
	case command == "source" && verb == "remove":
		a.ReportConfigEdit(c, nil)
	case c.Name == "pip" && parsed.HasOption("--isolated") && !parsed.HasOption("-i --index-url --no-index") && shell.IsOneOf(command, "install download wheel"):
		a.ReportEffect(ecosystem.BypassesMirror, "pip --isolated ignores the configuration that selects the mirror")
	case command != "publish":
		reportPackageSources(a, c, parsed, parsed.Operands)
	}
}

func analyzeUVCommand(a *ecosystem.CommandAnalysis, c *shell.Command) {
	grammar, args := shell.UV, c.Args
	var parsed shell.Arguments
	command := "run"
	for more := c.Name == "uv"; more; more = shell.IsOneOf(command, "tool pip") {
		head := grammar.ParseArgs(args)
		parsed.Options, command, args = append(parsed.Options, head.Options...), head.GetOperand(0), head.GetOperandsFrom(1)
	}
	grammar.StopAtOperand = command == "run"
	if !grammar.StopAtOperand {
		grammar.Short += "er"
	}
	tail := grammar.ParseArgs(args)
	parsed.Options = append(parsed.Options, tail.Options...)
	if !shell.IsOneOf(command, "run add install sync lock compile upgrade export build venv tree") {
		return
	}
	if grammar.StopAtOperand {
		tail.Operands = tail.Operands[:min(1, len(tail.Operands))]
	}
	if parsed.HasOption("--no-config") && !parsed.HasOption("-i --index-url --default-index --no-index --offline") {
		a.ReportEffect(ecosystem.BypassesMirror, "uv --no-config ignores the configuration that selects the mirror")
	}
	if parsed.HasOption("--config-file") {
		a.ReportConfigOverride(c)
	}
	reportPackageSources(a, c, parsed, tail.Operands)
}
