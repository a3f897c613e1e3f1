package shell

import (
	"cmp"
	"slices"
	"strings"
)

// UV is the grammar of the uv and uvx options that precede the program to run.
var UV = Grammar{Short: "pifwcCP", StopAtOperand: true, Long: "python with with-editable with-requirements from project directory " +
	"package extra group only-group no-group env-file index default-index index-url extra-index-url find-links " +
	"config-file cache-dir color constraints overrides index-strategy exclude-newer resolution prerelease link-mode " +
	"python-preference allow-insecure-host spec pip-args"}

// NPX is the grammar of the options of npx, pnpx and bunx that precede the program to run.
var NPX = Grammar{Short: "pcwCF", StopAtOperand: true, Long: "package call workspace prefix registry cache userconfig filter dir cwd"}

// getWrapperGrammar returns the grammar of name if it runs its operands as a command. skip is the number of operands
// that precede that command.
func getWrapperGrammar(name string) (grammar Grammar, skip int, ok bool) {
	switch name {
	case "nohup", "setsid", "builtin", "busybox", "toybox", "unbuffer", "chronic", "caffeinate", "noglob",
		"fakeroot", "torsocks", "proxychains", "proxychains4", "eatmydata", "valgrind", "unshare", "firejail", "arch":
	case "sudo", "doas", "pkexec", "run0":
		grammar = Grammar{Short: "ugCDhpRrTtU", Long: "user group chdir host prompt chroot role type"}
	case "exec":
		grammar = Grammar{Short: "a"}
	case "time":
		grammar = Grammar{Short: "fo", Long: "format output"}
	case "nice", "ionice":
		grammar = Grammar{Short: "nc", Long: "adjustment class classdata"}
	case "stdbuf":
		grammar = Grammar{Short: "ioe", Long: "input output error"}
	case "strace", "ltrace":
		grammar = Grammar{Short: "eopsuEP"}
	case "xvfb-run", "systemd-run", "nsenter":
		grammar = Grammar{Short: "stE", Long: "unit property target"}
	case "screen":
		grammar = Grammar{Short: "cehpSstT"}
	case "cross-env":
	case "timeout", "gtimeout":
		grammar, skip = Grammar{Short: "sk", Long: "signal kill-after"}, 1
	case "chroot", "taskset", "chrt", "gosu", "su-exec", "setarch", "faketime":
		skip = 1
	default:
		return grammar, 0, false
	}
	grammar.StopAtOperand = true
	return grammar, skip, true
}

// traceWrapper handles programs that run another program, and reports whether c is one.
func (t *tracer) traceWrapper(c *Command) bool {
	if IsOneOf(c.Name, "sudo doas pkexec run0 su runuser") {
		t.isOtherUser = true
		defer func() { t.isOtherUser = c.IsOtherUser }()
	}
	if grammar, skip, ok := getWrapperGrammar(c.Name); ok {
		parsed := grammar.ParseArgs(c.Args)
		inner := t.applyAssignments(parsed.GetOperandsFrom(skip))
		switch sudo := IsOneOf(c.Name, "sudo doas"); {
		case sudo && parsed.HasOption("-e --edit"):
			inner = append([]string{"sudoedit"}, inner...)
		case sudo && len(inner) == 0 && parsed.HasOption("-s -i --shell --login"):
			inner = []string{"sh"}
		}
		t.traceProgram(inner)
		return true
	}
	switch c.Name {
	case "corepack":
		t.tracePackageBinary(c.Args)
	case "env":
		t.traceEnv(c)
	case "command":
		if parsed := (Grammar{StopAtOperand: true}).ParseArgs(c.Args); parsed.HasOption("-v -V") {
			t.writeStdout(getProgramPath(parsed.GetOperand(0)))
		} else {
			t.traceProgram(parsed.Operands)
		}
	case "xargs", "parallel":
		t.traceXargs(c)
	case "find":
		t.traceFind(c)
	case "su", "runuser", "script", "sg":
		parsed := Grammar{Short: "csgGu", Long: "command shell group user"}.ParseArgs(c.Args)
		switch {
		case parsed.HasOption("-c --command"):
			t.traceProgram([]string{"sh", "-c", parsed.GetValue("-c --command")})
		case parsed.HasOption("-u --user"):
			t.traceProgram(parsed.Operands)
		default:
			t.traceProgram([]string{"sh"})
		}
	case "flock":
		inner := Grammar{Short: "wE", Long: "timeout", StopAtOperand: true}.ParseArgs(c.Args).GetOperandsFrom(1)
		if len(inner) > 1 && IsOneOf(inner[0], "-c --command") {
			inner = []string{"sh", "-c", inner[1]}
		}
		t.traceProgram(inner)
	case "watch":
		t.traceScript(c.Name, strings.Join(Grammar{Short: "n", Long: "interval", StopAtOperand: true}.ParseArgs(c.Args).Operands, " "))
	case "tmux":
		if parsed := (Grammar{Short: "LSf", StopAtOperand: true}).ParseArgs(c.Args); IsOneOf(parsed.GetOperand(0), "new new-session new-window neww split-window splitw") {
			// tmux passes a single operand to a shell, and runs several operands directly.
			inner := Grammar{Short: "cefFlnstxy", StopAtOperand: true}.ParseArgs(parsed.GetOperandsFrom(1)).Operands
			if len(inner) == 1 {
				inner = []string{"sh", "-c", inner[0]}
			}
			t.traceProgram(inner)
		}
	case "at", "batch":
		t.traceProgram([]string{"sh"})
	case "ssh":
		remote := Grammar{Short: "BbcDEeFIiJLlmOoPpQRSWw", StopAtOperand: true}
		if line := strings.Join(remote.ParseArgs(remote.ParseArgs(c.Args).GetOperandsFrom(1)).Operands, " "); line != "" {
			t.traceProgram([]string{"sh", "-c", line})
		} else {
			t.traceProgram([]string{"sh"})
		}
	default:
		return t.traceRunner(c)
	}
	return true
}

// traceRunner handles tools with a subcommand that runs a program, such as `uv run`, and reports whether c is such an
// invocation.
func (t *tracer) traceRunner(c *Command) bool {
	grammar, subcommands := Grammar{StopAtOperand: true}, "run exec"
	switch c.Name {
	case "npx", "pnpx", "bunx":
		grammar, subcommands = NPX, ""
	case "npm", "pnpm", "yarn":
		if HasAnyOf(c.Args, "get") && getLastWord(c.Args) == "userconfig" {
			t.writeStdout(t.lookupVariable("HOME") + "/.npmrc\n")
			return true
		}
		grammar, subcommands = NPX, "exec x dlx"
	case "uvx":
		grammar, subcommands = UV, ""
	case "uv", "pipx":
		grammar = UV
	case "conda", "mamba", "micromamba":
		grammar.Short, grammar.Long = "np", "name prefix"
	case "poetry", "pdm", "pipenv", "hatch", "rye", "pixi", "bundle", "pyenv", "rbenv", "asdf", "volta":
	case "rustup", "direnv", "nvm":
		if len(c.Args) < 3 || !IsOneOf(c.Args[0], subcommands) {
			return false
		}
		t.traceProgram(c.Args[2:])
		return true
	case "go":
		if len(c.Args) < 2 || c.Args[0] != "run" {
			return false
		}
		inner := grammar.ParseArgs(c.Args[1:]).Operands
		if len(inner) > 0 && IsUntrusted(t.getContent(inner[0])) {
			t.recordUntrustedRun("go run")
		}
		t.tracePackageBinary(inner)
		return true
	case "offing", "mise", "nix", "fnm", "op", "doppler", "dotenv", "kubectl":
		dashes := slices.Index(c.Args, "--")
		if dashes >= 0 {
			t.traceProgram(c.Args[dashes+1:])
		}
		return dashes >= 0
	case "docker", "podman", "nerdctl":
		return t.traceContainer(c)
	default:
		return false
	}
	parsed := grammar.ParseArgs(c.Args)
	if c.Name == "uv" && parsed.GetOperand(0) == "tool" {
		parsed = grammar.ParseArgs(parsed.GetOperandsFrom(1))
	}
	if subcommands != "" {
		if !IsOneOf(parsed.GetOperand(0), subcommands) {
			return false
		}
		parsed = grammar.ParseArgs(parsed.GetOperandsFrom(1))
	}
	switch first := parsed.GetOperand(0); {
	case grammar == NPX && parsed.HasOption("-c --call"):
		t.traceProgram([]string{"sh", "-c", parsed.GetValue("-c --call")})
	case grammar == UV && strings.HasPrefix(first, "http") && strings.HasSuffix(first, ".py"):
		t.recordUntrustedRun(c.Name)
	case grammar == UV && parsed.HasOption("-m --module"):
		t.traceProgram(append([]string{"python", "-m"}, parsed.Operands...))
	case first == "-" || strings.HasSuffix(first, ".py"):
		t.traceProgram(append([]string{"python"}, parsed.Operands...))
	default:
		t.tracePackageBinary(parsed.Operands)
	}
	return true
}

// tracePackageBinary traces argv, whose first element is a package name with an optional @version.
func (t *tracer) tracePackageBinary(argv []string) {
	if len(argv) == 0 {
		return
	}
	name := argv[0]
	if at := strings.LastIndexByte(name, '@'); at > 0 {
		name = name[:at]
	}
	t.traceProgram(append([]string{name}, argv[1:]...))
}

// traceContainer traces the program of `docker run` or `docker exec`. It searches for known program names, because
// these commands have too many options to parse.
func (t *tracer) traceContainer(c *Command) bool {
	start := slices.IndexFunc(c.Args, func(arg string) bool { return IsOneOf(arg, "run exec") })
	if start < 0 {
		return false
	}
	// The first operand after the subcommand is the image or container.
	found := false
	for i := start + 2; i < len(c.Args); i++ {
		switch name := NormalizeProgramName(c.Args[i]); {
		case strings.HasPrefix(c.Args[i-1], "-"):
		case IsOneOf(name, shells+" curl wget offing"):
			t.traceProgram(c.Args[i:])
			return true
		case t.options.IsPackageManager != nil && t.options.IsPackageManager(name):
			t.traceProgram(c.Args[i:])
			found = true // The search continues, since an image may be named after a package manager.
		}
	}
	return found
}

func (t *tracer) traceEnv(c *Command) {
	parsed := Grammar{Short: "uCSP", Long: "unset chdir split-string", StopAtOperand: true}.ParseArgs(c.Args)
	for _, name := range parsed.GetValues("-u --unset") {
		t.unsetVariable(name)
	}
	inner := parsed.Operands
	if parsed.GetOperand(0) == "-" {
		inner = inner[1:]
	}
	if parsed.HasOption("-i --ignore-environment") || parsed.GetOperand(0) == "-" {
		t.unsetVariable("HOME")
	}
	if parsed.HasOption("-S --split-string") {
		t.withArguments(inner, func() { t.traceScript("env", "env "+parsed.GetValue("-S --split-string")+` "$@"`) })
		return
	}
	if inner = t.applyAssignments(inner); len(inner) == 0 {
		t.writeStdout(EnvListing)
	}
	t.dir = c.ResolvePath(parsed.GetValue("-C --chdir"))
	t.traceProgram(inner)
	t.dir = c.Dir
}

func (t *tracer) traceXargs(c *Command) {
	parsed := Grammar{Short: "adEIJLnPsj", Attached: "eil", StopAtOperand: true,
		Long: "arg-file delimiter max-args max-procs max-chars jobs"}.ParseArgs(c.Args)
	inner, input := parsed.Operands, t.stdin
	if parsed.HasOption("-a --arg-file") {
		input = t.readFile(parsed.GetValue("-a --arg-file"))
	}
	if list := slices.Index(inner, ":::"); list >= 0 {
		inner, input = inner[:list], strings.Join(inner[list+1:], "\n")
	}
	input = cmp.Or(strings.TrimSpace(input), Unknown)
	t.stdin = ""
	defer func() { t.stdin = c.Stdin }()
	switch marker := cmp.Or(parsed.GetValue("-I -J -i --replace"), "{}"); {
	case c.Name == "parallel":
		line := strings.Join(inner, " ")
		t.traceScript(c.Name, cmp.Or(strings.ReplaceAll(line, marker, Unknown), input))
	case len(inner) == 0:
		t.writeStdout(input)
	case parsed.HasOption("-I -J -i --replace"):
		for line := range strings.SplitSeq(input, "\n") {
			t.traceProgram(t.replaceMarker(inner, marker, line))
		}
	case parsed.HasOption("-0 --null -d --delimiter"):
		t.traceProgram(append(slices.Clone(inner), input))
	default:
		t.traceProgram(slices.Concat(inner, strings.Fields(input)))
	}
}

func (t *tracer) replaceMarker(words []string, marker, value string) (replaced []string) {
	for _, word := range words {
		if !t.consumeWork(len(word) + strings.Count(word, marker)*len(value)) {
			return nil
		}
		replaced = append(replaced, strings.ReplaceAll(word, marker, value))
	}
	return replaced
}

// traceFind approximates the results of find as one file that matches -name, directly below the starting directory.
func (t *tracer) traceFind(c *Command) {
	root, name := cmp.Or(Grammar{StopAtOperand: true}.ParseArgs(c.Args).GetOperand(0), "."), Unknown
	for i := 0; i < len(c.Args); i++ {
		switch arg := c.Args[i]; {
		case IsOneOf(arg, "-name -iname") && i+1 < len(c.Args) && !IsOneOf(c.Args[max(i-1, 0)], "! -not"):
			name = strings.ReplaceAll(c.Args[i+1], "*", Unknown)
		case arg == "-delete":
			t.recordAccess(root+"/"+name, Remove)
		case IsOneOf(arg, "-exec -execdir -ok -okdir"):
			inner := c.Args[i+1:]
			if end := slices.IndexFunc(inner, func(arg string) bool { return arg == ";" || arg == "+" }); end >= 0 {
				inner = inner[:end]
			}
			t.traceProgram(t.replaceMarker(inner, "{}", root+"/"+name))
			i += len(inner)
		}
	}
	t.writeStdout(root + "/" + name + "\n")
}
