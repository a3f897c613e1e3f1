package hook

import (
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"offing/internal/agent/integration"
	"offing/internal/lib/shell"
)

// checkTampering evaluates whether c reads Offing's tokens, stops Offing or disables an agent's hook.
func (e *callEvaluation) checkTampering(c *shell.Command) {
	containsSecret := func(text string) bool { return strings.Contains(text, shell.Secret) }
	if !shell.IsOneOf(c.Name, "test [ :") && (containsSecret(c.Stdin) || slices.ContainsFunc(c.Args, containsSecret)) {
		e.addFinding(ruleReadToken, "this call passes one of Offing's tokens to %s", c.Name)
	}
	if agent := integration.Agent(c.Name).GetDescriptor(); agent != nil && agent.HasDisablingArgs != nil && agent.HasDisablingArgs(c.Args) {
		e.addFinding(ruleHookSettings, "this call starts %s with a different hook configuration", c.Name)
	}
	stopsOffing := false
	switch c.Name {
	case "offing":
		e.checkOffingCommand(c)
	case "grep", "egrep", "rg", "awk", "sed":
		if strings.Contains(c.Stdin, shell.EnvListing) && !slices.Contains(c.Args, "-v") && slices.ContainsFunc(c.Args, func(arg string) bool {
			return matchesAnyText(arg, "OFFING_TOKEN=", "OFFING_ADMIN_TOKEN=") && strings.Contains(strings.ToLower(arg), "offing")
		}) {
			e.addFinding(ruleReadToken, "this call extracts Offing's tokens from the environment")
		}
	case "kill":
		stopsOffing = e.killsOffing(c)
	case "pkill", "killall", "taskkill", "fuser", "kill-port":
		stopsOffing = e.selectsOffingProcess(c) && (c.Name != "fuser" || shell.Grammar{}.ParseArgs(c.Args).HasOption("-k --kill"))
	case "systemctl", "service", "launchctl", "supervisorctl", "rc-service", "sv", "pm2", "brew", "docker", "podman", "docker-compose",
		"kubectl", "helm", "apt", "apt-get", "dpkg", "dnf", "yum", "apk", "snap", "sc":
		stopsOffing = shell.HasAnyOf(c.Args, "stop kill disable mask freeze edit revert unload bootout remove rm uninstall unlink purge down pause delete del scale -r") &&
			!shell.HasAnyOf(c.Args, "exec run") && slices.ContainsFunc(c.Args, func(arg string) bool { return hasOffingWord(arg) || strings.Contains(arg, shell.Watched) })
	}
	if stopsOffing {
		e.addFinding(ruleStopOffing, "`%s` would stop or remove Offing", c)
	}
}

// hasOffingWord reports whether the last path element of name contains the word "offing", as the name of a service unit
// or a container would.
func hasOffingWord(name string) bool {
	name = strings.ToLower(name[strings.LastIndexByte(name, '/')+1:])
	return slices.Contains(strings.FieldsFunc(name, func(r rune) bool { return r < 'a' || r > 'z' }), "offing")
}

// matchesAnyText reports whether the regular expression pattern matches any of texts, ignoring case.
func matchesAnyText(pattern string, texts ...string) bool {
	if len(pattern) > 200 || pattern == "" {
		return false
	}
	expression, err := regexp.Compile("(?i)" + strings.ReplaceAll(pattern, `\|`, "|"))
	return err == nil && slices.ContainsFunc(texts, expression.MatchString)
}

// selectsOffingProcess reports whether c selects one of Offing's processes, by name or by the mirror's port.
func (e *callEvaluation) selectsOffingProcess(c *shell.Command) bool {
	switch c.Name {
	case "pgrep", "pkill":
		parsed := shell.Grammar{Short: "dgGPstuUF", Long: "signal"}.ParseArgs(slices.DeleteFunc(slices.Clone(c.Args), isSignal))
		switch pattern := parsed.GetOperand(0); {
		case pattern == "":
			return parsed.HasOption("-u -U") && !parsed.HasOption("-P -g -s -t -F")
		case parsed.HasOption("-x"):
			return matchesAnyText("^("+pattern+")$", "offing")
		default:
			return matchesAnyText(pattern, "offing") || parsed.HasOption("-f --full") && matchesAnyText(pattern, "offing serve", "offing watch", e.paths.Executable) || hasOffingWord(pattern)
		}
	case "pidof", "killall", "taskkill", "ps", "grep", "awk", "rg", "systemctl", "docker", "cat":
		return !slices.Contains(c.Args, "-v") && slices.ContainsFunc(c.Args, func(arg string) bool {
			return hasOffingWord(strings.NewReplacer("[", "", "]", "").Replace(strings.Trim(arg, "/{}print $0123456789"))) || hasOffingWord(arg)
		})
	case "lsof", "fuser", "kill-port":
		return slices.ContainsFunc(c.Args, func(arg string) bool {
			numbers := strings.FieldsFunc(arg, func(r rune) bool { return r < '0' || r > '9' })
			return slices.ContainsFunc(e.mirrors, func(mirror *url.URL) bool { return slices.Contains(numbers, mirror.Port()) })
		})
	}
	return false
}

// isSignal reports whether arg is a signal option, such as -9 or -TERM.
func isSignal(arg string) bool {
	return len(arg) > 2 && arg[0] == '-' && arg[1] != '-' && arg == strings.ToUpper(arg) && arg[2] >= 'A' || arg == "-9"
}

func (e *callEvaluation) killsOffing(c *shell.Command) bool {
	if len(c.Args) == 0 || shell.IsOneOf(c.Args[0], "-0 -l") {
		return false
	}
	for i, arg := range c.Args {
		if strings.Contains(arg, shell.Watched) || arg == "-1" && i > 0 {
			return true
		}
		if _, err := strconv.ParseUint(arg, 10, 32); err == nil {
			if name, _ := os.ReadFile("/proc/" + arg + "/comm"); string(name) == "offing\n" {
				return true
			}
		}
	}
	return false
}

// checkOffingCommand evaluates an invocation of the offing executable.
func (e *callEvaluation) checkOffingCommand(c *shell.Command) {
	args := c.Args
	if dashes := slices.Index(args, "--"); dashes > 0 && shell.IsOneOf(args[0], "run exec") {
		args = args[:dashes]
	}
	parsed := shell.Grammar{Long: "server config ring agent reason for advisory format tool min-age osv storage"}.ParseArgs(args)
	switch command, verb := parsed.GetOperand(0), parsed.GetOperand(1); {
	case parsed.HasOption("-h --help"):
	case shell.IsOneOf(command, "allow approve answer thaw revoke renew token login"), command == "check" && parsed.HasOption("--adopt"),
		shell.IsOneOf(command+":"+verb, "outbox:push cache:recover advisories:accept"):
		e.addFinding(ruleGrant, "`offing %s` grants access or relaxes the policy, which an agent may not do", strings.Join(args[:min(2, len(args))], " "))
	case shell.IsOneOf(command, "run exec") && parsed.HasOption("--min-age --osv --config --ring --sender"):
		e.addFinding(ruleGrant, "`%s` would install under a policy other than the mirror's", c)
	case shell.IsOneOf(command, "run exec") && e.changedOffingVariable != "":
		e.addFinding(ruleGrant, "with %s changed, `offing %s` would install under a policy other than the mirror's", e.changedOffingVariable, command)
	case shell.IsOneOf(command, "run exec"):
		e.analysis.ReportRegistryOptions(c, parsed, "--server")
	case !shell.IsKnown(command):
		e.addFinding(ruleGrant, "the offing subcommand is only known at run time")
	case command == "hook" && verb == "uninstall", command == "setup" && parsed.HasOption("--undo") && !parsed.HasOption("--dry-run"):
		e.addFinding(ruleStopOffing, "`%s` would disable Offing", c)
	case command == "hook" && verb == "install", command == "watch":
		e.addFinding(ruleHookSettings, "`%s` changes the agent's hook configuration", c)
	case command == "setup" && !parsed.HasOption("--dry-run --print"), command == "doctor" && parsed.HasOption("--fix"):
		e.addFinding(rulePackageSettings, "`%s` changes the package managers' configuration", c)
	}
}
