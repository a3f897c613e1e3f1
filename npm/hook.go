package npm

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
	"offing/internal/lib/shell"
)

var hookFacts = ecosystem.HookFacts{
	Executables:      "npm npx pnpm pnpx yarn yarnpkg bun bunx cnpm nrm yrm deno",
	AnalyzeCommand:   analyzeCommand,
	ClassifyVariable: classifyVariable,
	IsRegistryKey:    func(_, lastSegment string) bool { return shell.IsOneOf(lastSegment, "registry npmregistryserver") },
}

func classifyVariable(name string) ecosystem.VariableKind {
	switch tool, _, _ := strings.Cut(name, "_"); {
	case shell.IsOneOf(tool, "NPM PNPM YARN BUN COREPACK") && !strings.Contains(name, "PUBLISH") &&
		(strings.HasSuffix(name, "REGISTRY") || strings.HasSuffix(name, "REGISTRY_SERVER")):
		return ecosystem.RegistryVariable
	case shell.IsOneOf(name, "NPM_CONFIG_USERCONFIG NPM_CONFIG_GLOBALCONFIG YARN_RC_FILENAME"):
		return ecosystem.ConfigFileVariable
	}
	return ecosystem.UnrelatedVariable
}

func analyzeCommand(a *ecosystem.CommandAnalysis, c *shell.Command) {
	if shell.IsOneOf(c.Name, "nrm yrm") { // These programs only switch the registry.
		if slices.Contains(c.Args, "use") {
			a.ReportEffect(ecosystem.BypassesMirror, "`%s` changes the registry", c)
		}
		return
	}
	if c.Name == "deno" {
		analyzeDenoCommand(a, c)
		return
	}
	args := shell.ExpandAbbreviations(c.Args, len("--reg"), "--registry")
	for i, arg := range args {
		if flag, value, joined := strings.Cut(arg, "="); strings.HasPrefix(flag, "-") && a.Ecosystems.IsRegistryKey(flag) && flag != "--no-registry" {
			if args[i] = "--registry"; joined {
				args[i] += "=" + value
			}
		}
	}
	grammar := shell.Grammar{Short: "CFL", Long: "registry prefix workspace filter dir cwd userconfig globalconfig use-yarnrc cache " +
		"location loglevel tag package omit include store-dir modules-folder cache-folder pack-destination template otp access proxy https-proxy noproxy"}
	if shell.IsOneOf(c.Name, "npm npx bunx") {
		grammar.Short += "wp"
	}
	parsed := grammar.ParseArgs(args)
	if len(parsed.Operands) > 1 && strings.HasPrefix(c.Name, "yarn") {
		if skip, ok := map[string]int{"global": 1, "workspace": 2}[parsed.GetOperand(0)]; ok {
			parsed.Operands = parsed.GetOperandsFrom(skip)
		}
	}
	command, operands := parsed.GetOperand(0), parsed.GetOperandsFrom(1)
	if strings.HasSuffix(c.Name, "x") {
		command, operands = "exec", parsed.Operands
	}
	if command != "publish" { // The mirror does not accept uploads, so publishing needs another registry.
		a.ReportRegistryOptions(c, parsed, "--registry")
	}
	if c.Name == "cnpm" && !parsed.HasOption("--registry") && shell.IsOneOf(command, installCommands) {
		a.ReportEffect(ecosystem.BypassesMirror, "cnpm uses its own default registry")
	}
	if parsed.HasOption("--userconfig --globalconfig --use-yarnrc --no-default-rc") {
		a.ReportConfigOverride(c)
	}
	switch {
	case command == "set" && !strings.HasPrefix(c.Name, "yarn"):
		a.ReportConfigEdit(c, operands)
	case shell.IsOneOf(command, "config c conf") && shell.IsOneOf(parsed.GetOperand(1), "set delete del rm unset edit fix"):
		a.ReportConfigEdit(c, parsed.GetOperandsFrom(2))
	case command == "pkg" && parsed.GetOperand(1) == "set":
		for _, change := range parsed.GetOperandsFrom(2) {
			if key, spec, _ := strings.Cut(change, "="); strings.Contains(strings.ToLower(key), "dependencies") {
				reportPackageSpec(a, c, spec)
			}
		}
	case shell.IsOneOf(command, "exec x dlx create"):
		if c.Name != "npm" { // The other managers pass the options after the program to it, such as tsc's -p.
			grammar.StopAtOperand = true
			if parsed = grammar.ParseArgs(args); !strings.HasSuffix(c.Name, "x") {
				tail := grammar.ParseArgs(parsed.GetOperandsFrom(1))
				parsed.Options = append(parsed.Options, tail.Options...)
			}
		}
		operands = append(parsed.GetValues("-p --package"), operands[:min(1, len(operands))]...)
		if parsed.HasOption("-p --package") && len(operands) > 1 {
			operands = parsed.GetValues("-p --package")
		}
		fallthrough
	case shell.IsOneOf(command, installCommands):
		for _, spec := range operands {
			reportPackageSpec(a, c, spec)
		}
	}
}

// analyzeDenoCommand reports the registry from which Deno would install npm packages. Deno has no option for it, and
// reads NPM_CONFIG_REGISTRY, the project's .npmrc and the user's .npmrc, in that order.
func analyzeDenoCommand(a *ecosystem.CommandAnalysis, c *shell.Command) {
	namesNpmPackage := slices.ContainsFunc(c.Args, func(arg string) bool { return strings.HasPrefix(arg, "npm:") || arg == "--npm" })
	if !namesNpmPackage && !shell.IsOneOf(shell.Grammar{}.ParseArgs(c.Args).GetOperand(0), "install i") {
		return
	}
	user, _ := ecosystem.GetCurrentUser() // Without a home directory, no .npmrc is read.
	registry := user.Getenv("NPM_CONFIG_REGISTRY")
	for _, dir := range []string{c.Dir, user.Home} {
		value, _ := user.ReadConfig(filepath.Join(dir, ".npmrc"), configfile.Npmrc).GetValue(configfile.Key{"registry"})
		registry = cmp.Or(registry, value.Text)
	}
	if registry == "" {
		a.ReportEffect(ecosystem.BypassesMirror, "no .npmrc selects the mirror, so deno would use the public registry; the user can run `offing setup`")
	}
	a.ReportRegistry("deno's registry", registry)
}

const installCommands = "install i in ins inst insta instal isnt isnta isntal isntall add a it install-test up update upgrade pack link"

func reportPackageSpec(a *ecosystem.CommandAnalysis, c *shell.Command, spec string) {
	if a.ReportInstallSource(c, spec); isHostedGitSpec(spec) {
		a.ReportEffect(ecosystem.InstallsFromURL, "%s would install from git, which the mirror cannot evaluate: %s", c.Name, spec)
	}
}

// isHostedGitSpec reports whether npm resolves spec to a hosted git repository, as it does owner/name.
func isHostedGitSpec(spec string) bool {
	if at := strings.IndexByte(spec[min(1, len(spec)):], '@'); at >= 0 && (spec[0] == '@' || !strings.Contains(spec[:at+1], "/")) {
		spec = spec[at+2:] // NAME@SPEC
	}
	if host, _, found := strings.Cut(spec, ":"); found && !strings.Contains(host, "#") {
		return shell.IsOneOf(host, "github gitlab bitbucket gist")
	}
	repository, _, _ := strings.Cut(spec, "#")
	owner, name, _ := strings.Cut(repository, "/")
	return owner != "" && name != "" && shell.IsKnown(owner) && !strings.ContainsAny(owner[:1], "@.~") && !strings.ContainsAny(name, "/*") &&
		!strings.HasSuffix(name, ".tgz") && !strings.HasSuffix(name, ".tar.gz") && !strings.HasSuffix(name, ".tar")
}
