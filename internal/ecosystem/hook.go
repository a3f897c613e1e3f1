package ecosystem

import (
	"slices"
	"strings"

	"offing/internal/lib/shell"
)

// HookFacts tells the agent hook how an ecosystem's programs choose their registry. It reports facts only: the hook
// decides whether to pass, ask or deny.
type HookFacts struct {
	// Executables lists, separated by spaces, the values of shell.Command.Name that AnalyzeCommand handles. It may
	// include programs that setup does not configure. Both fields are required.
	Executables    string
	AnalyzeCommand func(analysis *CommandAnalysis, c *shell.Command)
	// ClassifyVariable returns the meaning of an environment variable, whose name is in upper case. It is required.
	ClassifyVariable func(name string) VariableKind
	// HomeVariables maps each variable that relocates a configuration directory to that directory's default path,
	// relative to the home directory.
	HomeVariables map[string]string
	// IsRegistryKey reports whether a configuration key selects a registry. key is in lower case without "-" and "_",
	// and lastSegment is the part after its last "." or ":". It may be nil.
	IsRegistryKey func(key, lastSegment string) bool
	// SetsRegistry reports whether writing text to a manifest called fileName selects a registry. It may be nil.
	SetsRegistry func(fileName, text string) bool
}

// VariableKind is the meaning of an environment variable to a package manager.
type VariableKind uint8

const (
	// UnrelatedVariable has no effect on where packages come from.
	UnrelatedVariable VariableKind = iota
	// RegistryVariable holds registry URLs.
	RegistryVariable
	// RegistryListVariable holds registry URLs in the syntax of SplitRegistryList.
	RegistryListVariable
	// FindLinksVariable holds directories, or URLs of pages, that list package files.
	FindLinksVariable
	// IgnoreConfigVariable is a flag that makes the package manager ignore its configuration.
	IgnoreConfigVariable
	// ConfigFileVariable holds the path of an alternative configuration file.
	ConfigFileVariable
)

// CommandEffect is an effect of a command that does not depend on the mirror's URL.
type CommandEffect uint8

const (
	// BypassesMirror means that the command uses a registry other than the mirror.
	BypassesMirror CommandEffect = iota
	// ChangesConfig means that the command edits or replaces a package manager's configuration.
	ChangesConfig
	// InstallsFromURL means that the command installs code from outside any registry.
	InstallsFromURL
)

// CommandReporter receives the facts that HookFacts.AnalyzeCommand finds. The hook implements it.
type CommandReporter interface {
	// ReportEffect reports effect, with a reason in the format of fmt.Sprintf.
	ReportEffect(effect CommandEffect, format string, args ...any)
	// ReportRegistry reports that the option or key called setting selects the registries in value, which are
	// separated by white space.
	ReportRegistry(setting, value string)
	// ReportInstallSource reports that c installs spec, which is a package name, a URL or a file.
	ReportInstallSource(c *shell.Command, spec string)
}

// CommandAnalysis extends a CommandReporter with the patterns that package managers have in common.
type CommandAnalysis struct {
	CommandReporter
	Ecosystems *Set
}

// ReportRegistryOptions reports the value of each option of parsed that is in the space-separated list names.
func (a *CommandAnalysis) ReportRegistryOptions(c *shell.Command, parsed shell.Arguments, names string) {
	for _, option := range parsed.Options {
		if shell.IsOneOf(option.Name, names) {
			a.ReportRegistry(c.Name+" "+option.Name, option.Value)
		}
	}
}

// SplitRegistryList returns the elements of value, which are separated by "," or "|". It omits "off", which disables downloads.
func SplitRegistryList(value string) []string {
	elements := strings.FieldsFunc(value, func(r rune) bool { return r == ',' || r == '|' || r == ' ' })
	return slices.DeleteFunc(elements, func(element string) bool { return element == "off" })
}

// ReportRegistryList is ReportRegistry for a value in the syntax of SplitRegistryList.
func (a *CommandAnalysis) ReportRegistryList(setting, value string) {
	a.ReportRegistry(setting, strings.Join(SplitRegistryList(value), " "))
}

// ReportFindLinks is ReportRegistry for a value that may also name local directories, which it skips.
func (a *CommandAnalysis) ReportFindLinks(setting, value string) {
	for location := range strings.FieldsSeq(value) {
		if IsRemoteURL(location) {
			a.ReportRegistry(setting, location)
		}
	}
}

// ReportConfigOverride reports that c reads a configuration file of its caller's choice.
func (a *CommandAnalysis) ReportConfigOverride(c *shell.Command) {
	a.ReportEffect(ChangesConfig, "`%s` overrides the configuration that selects the mirror", c)
}

// ReportConfigEdit reports that c sets or removes configuration keys. args has them as KEY VALUE or KEY=VALUE.
func (a *CommandAnalysis) ReportConfigEdit(c *shell.Command, args []string) {
	// Any argument may be a key, except an absolute path.
	isSensitive := func(arg string) bool {
		return !isHarmlessSetting(arg) && (!strings.HasPrefix(arg, "/") || strings.HasPrefix(arg, "//"))
	}
	if len(args) == 0 || slices.ContainsFunc(args, isSensitive) {
		a.ReportEffect(ChangesConfig, "`%s` changes a package manager's configuration", c)
	}
	for i, arg := range args {
		key, value, joined := strings.Cut(arg, "=")
		if !joined && i+1 < len(args) {
			value = args[i+1]
		}
		switch {
		case !a.Ecosystems.IsRegistryKey(key):
		case value == "":
			a.ReportEffect(BypassesMirror, "`%s` replaces the mirror with the public registry", c)
		default:
			a.ReportRegistry(c.Name+"'s "+key, value)
		}
	}
}

// sensitiveKeyParts occur in the configuration keys of any package manager that can affect where packages come from,
// how they are authenticated or selected, or which programs run. They are in lower case, without "-" and "_".
const sensitiveKeyParts = "registr index source repositor mirror url findlinks proxy host ssl cert cafile authtoken authident " +
	"token password credential keyring trust isolated patch override replace releaseage minimalage excludenewer prefix config " +
	"include rcfile script build shell hook pnpmfile plugin preload require nodeoptions nodegyp yarnpath alias runner wrapper " +
	"rustc editor viewer browser"

// isHarmlessSetting reports whether text, which is a configuration key, a value or KEY=VALUE, is unrelated to
// registries, scripts and hooks.
func isHarmlessSetting(text string) bool {
	key, _, _ := strings.Cut(strings.NewReplacer("-", "", "_", "", `"`, "", "'", "", " ", "").Replace(strings.ToLower(text)), "=")
	lastSegment := key[strings.LastIndexAny(key, ".:/[")+1:]
	return shell.IsKnown(text) && !strings.Contains(text, "://") && !strings.ContainsAny(text, `\{`) &&
		!shell.IsOneOf(strings.TrimRight(lastSegment, "]"), "ca key auth git env linker python") &&
		!slices.ContainsFunc(strings.Fields(sensitiveKeyParts), func(part string) bool { return strings.Contains(key, part) })
}

// HasOnlyHarmlessKeys reports whether every line of the configuration text is blank, a comment, a section header or a
// setting, and is unrelated to registries, scripts and hooks.
func HasOnlyHarmlessKeys(text string) bool {
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(line)
		isComment := line == "" || line[0] == '#' || line[0] == ';'
		if !shell.IsKnown(line) || strings.Contains(line, "\r") || !isComment && (!strings.ContainsAny(line, "=:[") || !isHarmlessSetting(line)) {
			return false
		}
	}
	return true
}

// IsRemoteURL reports whether text is a URL with a scheme other than file.
func IsRemoteURL(text string) bool {
	scheme, _, found := strings.Cut(text, "://")
	return found && !strings.HasSuffix(scheme, "file")
}

// FindHookFacts returns the facts of the ecosystem that analyses the program called name, or nil.
func (s *Set) FindHookFacts(name string) *HookFacts {
	for _, e := range s.ecosystems {
		if shell.IsOneOf(name, e.Hook.Executables) {
			return &e.Hook
		}
	}
	return nil
}

// ClassifyVariable returns the meaning of the environment variable name, in any case, to any ecosystem.
func (s *Set) ClassifyVariable(name string) VariableKind {
	name = strings.ToUpper(name)
	for _, e := range s.ecosystems {
		if kind := e.Hook.ClassifyVariable(name); kind != UnrelatedVariable {
			return kind
		}
	}
	return UnrelatedVariable
}

// IsRegistryKey reports whether a configuration key or option name selects a registry in any ecosystem.
func (s *Set) IsRegistryKey(key string) bool {
	key = strings.NewReplacer("-", "", "_", "").Replace(strings.ToLower(key))
	lastSegment := key[strings.LastIndexAny(key, ".:")+1:]
	return slices.ContainsFunc(s.ecosystems, func(e *Ecosystem) bool { return e.Hook.IsRegistryKey != nil && e.Hook.IsRegistryKey(key, lastSegment) })
}

// SetsRegistry reports whether writing text to a manifest called fileName selects a registry in any ecosystem.
func (s *Set) SetsRegistry(fileName, text string) bool {
	return slices.ContainsFunc(s.ecosystems, func(e *Ecosystem) bool { return e.Hook.SetsRegistry != nil && e.Hook.SetsRegistry(fileName, text) })
}
