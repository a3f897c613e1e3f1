package maven

import (
	"iter"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/shell"
)

var hookFacts = ecosystem.HookFacts{
	Executables:    "mvn mvnw mvnd gradle gradlew",
	AnalyzeCommand: analyzeCommand,
	ClassifyVariable: func(name string) ecosystem.VariableKind {
		switch name {
		case "MVNW_REPOURL":
			return ecosystem.RegistryVariable
		case "MAVEN_ARGS", "GRADLE_USER_HOME":
			return ecosystem.ConfigFileVariable
		}
		return ecosystem.UnrelatedVariable
	},
	SetsRegistry: func(fileName, text string) bool {
		return shell.IsOneOf(fileName, "maven.config jvm.config") && replacesConfig("mvn", strings.Fields(text))
	},
}

func analyzeCommand(a *ecosystem.CommandAnalysis, c *shell.Command) {
	if replacesConfig(c.Name, c.Args) {
		a.ReportConfigOverride(c)
	}
	for key, value := range listProperties(c.Args) {
		if shell.IsOneOf(key, "remoteRepositories repoUrl maven.repo.central") {
			for repository := range strings.SplitSeq(value, ",") {
				fields := strings.Split(repository, "::") // URL or ID::LAYOUT::URL
				a.ReportRegistry(c.Name+" -D"+key, fields[len(fields)-1])
			}
		}
	}
}

// replacesConfig reports whether args make program ignore or override the files that setup writes.
func replacesConfig(program string, args []string) bool {
	for key := range listProperties(args) {
		if shell.IsOneOf(key, "user.home gradle.user.home") {
			return true
		}
	}
	if !strings.HasPrefix(program, "gradle") {
		return findSettingsOption(args) != ""
	}
	return slices.ContainsFunc(args, func(arg string) bool {
		name, _, _ := strings.Cut(arg, "=")
		return shell.IsOneOf(name, "--gradle-user-home --init-script") || strings.HasPrefix(name, "-g") || strings.HasPrefix(name, "-I")
	})
}

// findSettingsOption returns the file that Maven's arguments select as the user's settings, or "".
func findSettingsOption(args []string) string {
	for i, arg := range args {
		name, value, isJoined := strings.Cut(arg, "=")
		switch isOption := shell.IsOneOf(name, "-s --settings -settings"); {
		case isOption && isJoined:
			return value
		case isOption && i+1 < len(args):
			return args[i+1]
		case strings.HasPrefix(arg, "-s") && strings.ContainsAny(arg, "./"):
			return arg[len("-s"):]
		}
	}
	return ""
}

// listProperties yields the key and value of each -D option in args.
func listProperties(args []string) iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for i, arg := range args {
			property, isProperty := strings.CutPrefix(arg, "-D")
			if shell.IsOneOf(arg, "-D --define --system-prop") && i+1 < len(args) {
				property, isProperty = args[i+1], true
			}
			if key, value, _ := strings.Cut(property, "="); isProperty && !yield(key, value) {
				return
			}
		}
	}
}
