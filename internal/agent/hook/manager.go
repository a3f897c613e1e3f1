package hook

import (
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/sanitize"
	"offing/internal/lib/shell"
)

// checkPackageManager evaluates c if it is a package manager.
func (e *callEvaluation) checkPackageManager(c *shell.Command) {
	switch facts := e.ecosystems.FindHookFacts(c.Name); {
	case facts != nil:
		facts.AnalyzeCommand(&e.analysis, c)
		isInstall := shell.HasAnyOf(c.Args, "install i ci add update upgrade sync download fetch")
		if isInstall && c.IsOtherUser {
			e.addFinding(rulePackageSettings, "as another user, %s would not read your configuration, which selects the mirror", c.Name)
		}
		if isInstall && e.changedHomeVariable != "" {
			e.addFinding(rulePackageSettings, "with %s changed, %s would not read the configuration that selects the mirror", e.changedHomeVariable, c.Name)
		}
	case shell.IsOneOf(c.Name, "dpkg apt apt-get rpm dnf yum apk"):
		if shell.HasAnyOf(c.Args, "install localinstall add --install -i -U -ivh -Uvh") {
			for _, name := range c.Args {
				e.checkPackageFile(c, name)
			}
		}
	case !shell.IsKnown(c.Name) && shell.HasAnyOf(c.Args, "install add"): // "$PIP" install --index-url URL
		parsed := shell.Grammar{Long: "registry index-url extra-index-url"}.ParseArgs(c.Args)
		e.analysis.ReportRegistryOptions(c, parsed, "--registry --index-url --extra-index-url")
	}
}

// ReportEffect implements ecosystem.CommandReporter.
func (e *callEvaluation) ReportEffect(effect ecosystem.CommandEffect, format string, args ...any) {
	switch effect {
	case ecosystem.ChangesConfig:
		e.addFinding(rulePackageSettings, format, args...)
	case ecosystem.InstallsFromURL:
		e.addFinding(ruleURLInstall, format, args...)
	default:
		e.addFinding(ruleOtherRegistry, format, args...)
	}
}

// ReportRegistry implements ecosystem.CommandReporter.
func (e *callEvaluation) ReportRegistry(setting, value string) {
	for address := range strings.FieldsSeq(value) {
		if name, remainder, named := strings.Cut(address, "="); named && !strings.Contains(name, "/") {
			address = remainder // NAME=URL
		}
		if !e.isMirror(parseLenientURL(address)) {
			e.addFinding(ruleOtherRegistry, "%s names a registry other than the mirror: %s", setting, sanitize.RedactURL(address))
		}
	}
}

// ReportInstallSource implements ecosystem.CommandReporter.
func (e *callEvaluation) ReportInstallSource(c *shell.Command, spec string) {
	address := spec
	if before, _, ok := strings.Cut(spec, "://"); ok {
		address = spec[strings.LastIndexAny(before, "@ =")+1:] // NAME@URL
	}
	switch remote := ecosystem.IsRemoteURL(address); {
	case remote && (e.isMirror(parseLenientURL(address)) || e.checkDownload(address)):
	case remote, strings.HasPrefix(spec, "git@"), strings.Contains(spec, "git+") && !strings.Contains(spec, "git+file:"):
		e.addFinding(ruleURLInstall, "%s would install from a URL or git, which the mirror cannot evaluate: %s", c.Name, sanitize.RedactURL(address))
	default:
		e.checkPackageFile(c, strings.TrimPrefix(spec, "file:"))
	}
}

// checkPackageFile adds a finding if the file name, which c installs, is downloaded by the same call.
func (e *callEvaluation) checkPackageFile(c *shell.Command, name string) {
	if e.downloadedFiles[c.ResolvePath(name)] {
		e.addFinding(ruleURLInstall, "%s would install a file that this command downloads, which the mirror cannot evaluate: %s", c.Name, name)
	}
}
