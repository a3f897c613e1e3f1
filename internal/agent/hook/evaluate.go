package hook

import (
	"cmp"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/adrg/xdg"

	"offing/internal/agent/hook/inline"
	"offing/internal/agent/integration"
	"offing/internal/ecosystem"
	"offing/internal/lib/shell"
	"offing/registry/policy"
)

// ProtectedPaths locates the files of Offing that the hook protects. Paths use forward slashes.
type ProtectedPaths struct {
	Home string
	// DataDir holds Offing's tokens and store, and StateDir its audit queue.
	DataDir, StateDir string
	// Executable is the offing binary. ConfigFile is the hook's configuration file, or "".
	Executable, ConfigFile string
}

// GetProtectedPaths returns the paths that the current process uses.
func GetProtectedPaths(configFile string) ProtectedPaths {
	program, _ := os.Executable() // After an error, the executable is still protected by its name.
	if configFile != "" {
		configFile, _ = filepath.Abs(configFile) // Abs fails only if there is no working directory.
	}
	return ProtectedPaths{
		Home: filepath.ToSlash(xdg.Home), Executable: filepath.ToSlash(program), ConfigFile: filepath.ToSlash(configFile),
		DataDir: filepath.ToSlash(xdg.DataHome) + "/offing", StateDir: filepath.ToSlash(xdg.StateHome) + "/offing",
	}
}

// Evaluator applies the built-in rules and one ring's operator rules to calls. It never runs a command, and accesses
// the file system only to resolve paths.
type Evaluator struct {
	cfg        *Config
	rules      []namedRule
	paths      ProtectedPaths
	mirrors    []*url.URL
	ecosystems *ecosystem.Set
	// configFileNames and configDirNames are the base names of the agents' and package managers' configuration files,
	// and of the directories dedicated to them. Directory names are in lower case, without a leading dot.
	configFileNames, configDirNames []string
}

// NewEvaluator returns an Evaluator for ring. server is the mirror's URL. It fails if cfg has operator rules and does
// not define ring.
func NewEvaluator(cfg *Config, ecosystems *ecosystem.Set, ring, server string, paths ProtectedPaths) (*Evaluator, error) {
	rules, known := listRingRules(cfg, ring)
	if !known && len(cfg.Hook.Rules) > 0 {
		return nil, fmt.Errorf("the configuration has no ring %q; add its [rings.%[1]s] section, or install the hook for another ring", ring)
	}
	e := &Evaluator{cfg: cfg, rules: rules, paths: paths, ecosystems: ecosystems}
	e.configDirNames, e.configFileNames = ecosystems.ListConfigDirectories()
	for _, agent := range integration.CodingAgents {
		files, dirs := agent.ListConfigNames()
		e.configFileNames, e.configDirNames = append(e.configFileNames, files...), append(e.configDirNames, dirs...)
	}
	slices.Sort(e.configFileNames)
	e.configFileNames = slices.Compact(e.configFileNames)
	for _, address := range []string{server, string(cfg.PublicURL)} {
		if mirror := parseLenientURL(address); mirror != nil {
			e.mirrors = append(e.mirrors, mirror)
		}
	}
	return e, nil
}

// callEvaluation is the state of the evaluation of one call.
type callEvaluation struct {
	*Evaluator
	Verdict
	analysis ecosystem.CommandAnalysis
	// changedHomeVariable is a variable that the call changes and that relocates a package manager's configuration.
	changedHomeVariable string
	// changedOffingVariable is a variable that the call changes and that configures Offing.
	changedOffingVariable string
	// downloadedFiles has the paths of the files that the call downloads.
	downloadedFiles map[string]bool
}

// addFinding records that the call matches r. The verdict is that of the first finding with the highest level.
func (e *callEvaluation) addFinding(r rule, format string, args ...any) {
	if level, ok := e.cfg.Hook.Verdicts[r.id]; ok && slices.Contains(adjustableRules, r) {
		r.level = integration.Level(level)
	}
	if r.level > e.Level {
		review := e.Review
		e.Verdict = r.buildVerdict(format, args...)
		e.Review = review
	}
}

// EvaluateCall returns the verdict on call. It does not contact the reviewer or the mirror.
func (e *Evaluator) EvaluateCall(call integration.Call) Verdict {
	evaluation := &callEvaluation{Evaluator: e, downloadedFiles: map[string]bool{}}
	evaluation.analysis = ecosystem.CommandAnalysis{CommandReporter: evaluation, Ecosystems: e.ecosystems}
	evaluation.checkCall(call)
	return evaluation.Verdict
}

func (e *callEvaluation) checkCall(call integration.Call) {
	dir := filepath.ToSlash(cmp.Or(call.Dir, "/"+shell.Unknown))
	matchesTool := func(pattern string) bool {
		return policy.MatchGlob(strings.ToLower(pattern), strings.ToLower(call.Tool))
	}
	for _, rule := range e.rules {
		if slices.ContainsFunc(rule.Tool, matchesTool) && !slices.ContainsFunc(rule.ExceptTool, matchesTool) {
			e.applyOperatorRule(rule, "the tool "+call.Tool)
		}
	}
	for _, file := range call.Files {
		file.Path = shell.ResolvePath(dir, e.expandHome(filepath.ToSlash(file.Path)))
		e.checkFileAccess(file)
	}
	// A fetch tool may read a registry's web pages, but not its package files.
	if address := parseLenientURL(call.URL); address != nil && !e.isMirror(address) && e.ecosystems.IsArtifactPath(address.Path) {
		e.addFinding(ruleDirectDownload, "this call fetches a package file from %s, bypassing the mirror", address.Host)
	}
	switch {
	case int64(len(call.Command)) > int64(e.cfg.Hook.MaxCommand):
		e.addFinding(ruleTooLong, "the command has %d bytes, and the limit is %d", len(call.Command), int64(e.cfg.Hook.MaxCommand))
	case call.Tool == "PowerShell":
		e.addFinding(ruleOtherShell, "the hook cannot analyse PowerShell")
	case call.Command != "":
		// The "command" argument of any other tool is not necessarily shell code, so it may fail to parse.
		if err := e.checkShellCommand(call.Command, dir); err != nil && (call.Tool == integration.ShellTool || call.Tool == "Monitor") {
			e.addFinding(ruleUnparsed, "%v", err)
		}
	}
}

func (e *Evaluator) expandHome(name string) string {
	if strings.HasPrefix(name, "~/") {
		return e.paths.Home + name[1:]
	}
	return name
}

func (e *callEvaluation) checkShellCommand(text, dir string) error {
	effects, err := shell.TraceCommand(text, shell.TraceOptions{
		Dir: dir, Vars: e.buildShellVariables(), IsWatched: e.selectsOffingProcess,
		IsPackageManager: func(name string) bool { return e.ecosystems.FindHookFacts(name) != nil },
		IsCredentialFile: e.isCredentialFile,
	})
	for _, program := range effects.UntrustedRunners {
		e.addFinding(ruleDownloadedCode, "%s would run code that this command downloads or decodes", program)
	}
	for _, variable := range effects.Variables {
		e.checkVariable(variable)
	}
	for _, access := range effects.FileAccesses {
		if strings.Contains(access.Text, shell.Downloaded) {
			e.downloadedFiles[access.Path] = true
		}
	}
	for _, c := range effects.Commands {
		e.checkPackageManager(c)
		e.checkTampering(c)
		for _, rule := range e.rules {
			if slices.ContainsFunc(rule.Command, func(pattern string) bool { return matchesCommand(pattern, c) }) {
				e.applyOperatorRule(rule, "`"+c.String()+"`")
			}
		}
	}
	for _, address := range effects.Downloads {
		e.checkDownload(address)
	}
	for _, upload := range effects.Uploads {
		e.checkUpload(upload)
	}
	for _, code := range effects.InlineCode {
		e.checkInlineCode(code)
	}
	seen := map[shell.FileAccess]bool{}
	for _, access := range effects.FileAccesses {
		if !seen[access] {
			seen[access] = true
			e.checkFileAccess(access)
		}
	}
	return err
}

// matchesCommand reports whether c runs the program in the first word of pattern, with arguments that match all other
// words in any order.
func matchesCommand(pattern string, c *shell.Command) bool {
	words := strings.Fields(pattern)
	if len(words) == 0 || !policy.MatchGlob(shell.NormalizeProgramName(words[0]), c.Name) {
		return false
	}
	for _, word := range words[1:] {
		if !slices.ContainsFunc(c.Args, func(arg string) bool {
			flag, _, _ := strings.Cut(arg, "=")
			bundled := len(word) == 2 && word[0] == '-' && len(flag) > 2 && flag[0] == '-' && flag[1] != '-' && strings.Contains(flag, word[1:])
			return policy.MatchGlob(word, arg) || bundled || word[0] == '-' && policy.MatchGlob(word, flag)
		}) {
			return false
		}
	}
	return true
}

// applyOperatorRule records that r matches. subject describes the matching command or tool.
func (e *callEvaluation) applyOperatorRule(r namedRule, subject string) {
	reasonSuffix := ""
	if r.Reason != "" {
		reasonSuffix = ": " + r.Reason
	}
	switch r.Verdict {
	case ActionDeny:
		e.addFinding(rule{r.name, integration.Deny, hintAskUser}, "the operator forbids %s%s", subject, reasonSuffix)
	case ActionAsk:
		e.addFinding(rule{r.name, integration.Ask, hintAskUser}, "the operator requires approval for %s%s", subject, reasonSuffix)
	case ActionReview:
		e.Review = cmp.Or(e.Review, r.name)
	}
}

func (e *callEvaluation) checkInlineCode(code shell.InlineCode) {
	findings := inline.ScanCode(code.Language, code.Text)
	if findings.Evaluates && (findings.Decodes || shell.IsUntrusted(code.Input)) {
		e.addFinding(ruleDownloadedCode, "the inline %s code runs text that is downloaded or decoded", code.Language)
	}
	if findings.StartsProcess || findings.EscapeName != "" && (findings.Evaluates || findings.Decodes || !namesOnlyLoopback(findings.Strings)) {
		e.addFinding(ruleInlineCode, "the inline %s code starts a process or may reach a remote host, with %s", code.Language, findings.EscapeName)
	}
	if strings.Contains(code.Text, shell.Secret) {
		e.addFinding(ruleReadToken, "this call passes one of Offing's tokens to inline code")
	}
	access := shell.Read
	if findings.Writes {
		access = shell.Write
	}
	for _, text := range findings.Strings {
		if shell.IsOneOf(text, "OFFING_TOKEN OFFING_ADMIN_TOKEN") && !findings.Writes {
			e.addFinding(ruleReadToken, "the inline %s code reads %s", code.Language, text)
		}
		if text != "" && len(text) < 256 && !strings.ContainsAny(text, "\n*?[") && strings.Trim(text, "./~") != "" {
			e.checkFileAccess(shell.FileAccess{Path: shell.ResolvePath(code.Dir, e.expandHome(text)), Mode: access})
		}
	}
}
