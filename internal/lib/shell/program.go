package shell

import (
	"path"
	"slices"
	"strconv"
	"strings"

	"mvdan.cc/sh/v3/expand"
	"mvdan.cc/sh/v3/syntax"
)

// NormalizeProgramName converts word, the first word of a command, to a Command.Name.
func NormalizeProgramName(word string) string {
	name := strings.ToLower(word[strings.LastIndexAny(word, `/\`)+1:])
	for _, ending := range []string{".exe", ".cmd"} {
		name = strings.TrimSuffix(name, ending)
	}
	if bare := strings.TrimRight(name, "0123456789.-"); IsOneOf(bare, "python pypy pip perl ruby php lua ksh node tclsh") {
		return bare
	}
	return name
}

// traceProgram records one program invocation and traces its effects.
func (t *tracer) traceProgram(argv []string) {
	if len(argv) == 0 || !t.consumeWork(len(t.stdin)+len(t.dir)+stepWork*len(argv)) {
		return
	}
	c := &Command{Name: NormalizeProgramName(argv[0]), Args: argv[1:], Dir: t.dir, Stdin: t.stdin, IsOtherUser: t.isOtherUser}
	t.Commands = append(t.Commands, c)
	if body := t.funcs[argv[0]]; body != nil {
		// The function is removed during the call, so recursion is traced once. The program of the same name is traced
		// as well, since the definition may be on a branch that is not taken.
		delete(t.funcs, argv[0])
		t.traceFunctionCall(body, c.Args)
		t.funcs[argv[0]] = body
	}
	if t.options.IsWatched != nil && t.options.IsWatched(c) {
		t.writeStdout(Watched)
	}
	t.runNested(func() {
		t.traceExecutableFile(argv[0], c)
		_ = t.traceBuiltin(c) || t.traceWrapper(c) || t.traceInterpreter(c) || t.traceDownloader(c) || t.traceDecoder(c) || t.traceFileTool(c) || t.traceUnknownProgram(c)
	})
}

// traceExecutableFile traces the executable word itself, if the traced command wrote that file or computed its name.
func (t *tracer) traceExecutableFile(word string, c *Command) {
	if IsUntrusted(word) && (strings.HasPrefix(word, placeholderPrefix) && !strings.Contains(word, "/")) {
		t.recordUntrustedRun("the shell")
		return
	}
	if !IsKnown(c.Name) && IsUntrusted(t.stdin) && len(Grammar{}.ParseArgs(c.Args).Operands) == 0 {
		t.recordUntrustedRun("a program whose name is computed at run time")
	}
	if !strings.Contains(word, "/") && IsKnown(word) {
		if t.installedPrograms[word] {
			t.recordUntrustedRun(word)
		}
		return
	}
	text := t.getContent(word)
	first, _, _ := strings.Cut(text, "\n")
	if IsUntrusted(text) || IsKnown(first) && (!strings.HasPrefix(first, "#!") || strings.HasSuffix(first, "sh")) {
		t.withArguments(c.Args, func() { t.writeStdout(t.captureOutput(func() { t.traceScript(FormatText(word), text) })) })
	}
}

func (t *tracer) recordUntrustedRun(program string) {
	t.UntrustedRunners = append(t.UntrustedRunners, program)
}

// traceScript traces the shell code that program runs.
func (t *tracer) traceScript(program, code string) {
	switch {
	case IsUntrusted(code):
		t.recordUntrustedRun(program)
	case strings.Trim(code, allPlaceholders+" \n") == "":
	case program == "zsh":
		t.traceSource(code, syntax.LangZsh)
	default:
		t.traceSource(code, syntax.LangBash)
	}
}

func (t *tracer) traceBuiltin(c *Command) bool {
	switch c.Name {
	case "cd", "pushd":
		target := Grammar{}.ParseArgs(c.Args).GetOperand(0)
		if target == "" {
			target = t.lookupVariable("HOME")
		}
		t.dir = c.ResolvePath(target)
	case "pwd":
		t.writeStdout(t.dir)
	case "echo":
		t.writeStdout(formatEcho(c.Args))
	case "printf":
		parsed := Grammar{Short: "v", StopAtOperand: true}.ParseArgs(c.Args)
		if text := t.formatPrintf(parsed.GetOperand(0), parsed.GetOperandsFrom(1)); parsed.HasOption("-v") {
			t.setVariable(parsed.GetValue("-v"), text)
		} else {
			t.writeStdout(text)
		}
	case "read", "mapfile", "readarray":
		parsed := Grammar{Short: "adnNptu"}.ParseArgs(c.Args)
		for _, name := range slices.Concat(parsed.Operands, parsed.GetValues("-a"), []string{"REPLY"}) {
			t.vars[name] = deriveOutput(t.stdin) + name + Unknown
		}
	case "export", "declare", "typeset": // The parser yields a DeclClause for these, unless they are quoted or follow a wrapper.
		t.applyAssignments(Grammar{}.ParseArgs(c.Args).Operands)
	case "unset":
		for _, name := range c.Args {
			t.unsetVariable(name)
		}
	case "set":
		if operands := (Grammar{Short: "o", StopAtOperand: true}).ParseArgs(c.Args).Operands; len(c.Args) == 0 {
			t.writeStdout(EnvListing)
		} else if len(operands) > 0 && !strings.HasPrefix(operands[0], "+") {
			t.arrays["@"] = operands
		}
	case "shift":
		if args := t.arrays["@"]; len(args) > 0 {
			t.arrays["@"] = args[1:]
		}
	case "printenv":
		if len(c.Args) == 0 {
			t.writeStdout(EnvListing)
		}
		for _, name := range c.Args {
			t.traceProgram([]string{"echo", t.lookupVariable(name)})
		}
	case "which", "type", "whereis":
		t.writeStdout(getProgramPath(getLastWord(c.Args)))
	case "mktemp":
		t.writeStdout(Unknown + strconv.Itoa(len(t.Commands)))
	case "realpath", "readlink":
		t.writeStdout(c.ResolvePath(getLastWord(c.Args)))
	case "dirname":
		t.writeStdout(path.Dir(getLastWord(c.Args)))
	case "basename":
		t.writeStdout(path.Base(Grammar{}.ParseArgs(c.Args).GetOperand(0)))
	case "eval":
		t.traceScript("eval", strings.Join(c.Args, " "))
	case "source", ".":
		t.traceScriptFile("source", Arguments{Operands: c.Args})
	case "trap":
		if operands := (Grammar{StopAtOperand: true}).ParseArgs(c.Args).Operands; len(operands) > 1 {
			t.captureOutput(func() { t.traceScript("trap", operands[0]) })
		}
	case "alias":
		for _, arg := range c.Args {
			if name, value, ok := strings.Cut(arg, "="); ok {
				t.defineAlias(name, value)
			}
		}
	case ":", "true", "false", "test", "[", "exit", "return", "sleep", "wait":
	default:
		return false
	}
	return true
}

// defineAlias models an alias as a function. It ignores a value that is not a complete command.
func (t *tracer) defineAlias(name, value string) {
	if file, err := syntax.NewParser().Parse(strings.NewReader(value+` "$@"`), ""); err == nil {
		t.funcs[name] = &syntax.Stmt{Cmd: &syntax.Block{Stmts: file.Stmts}}
	}
}

// applyAssignments applies the leading NAME=VALUE arguments, and returns the remaining ones.
func (t *tracer) applyAssignments(args []string) []string {
	for len(args) > 0 {
		name, value, ok := strings.Cut(args[0], "=")
		if !ok {
			break
		}
		t.setVariable(name, value)
		args = args[1:]
	}
	return args
}

// getProgramPath returns a path in an unknown bin directory, as the result of a PATH lookup of name.
func getProgramPath(name string) string { return Unknown + "/bin/" + name }

func formatEcho(args []string) string {
	end, escapes := "\n", false
	for len(args) > 0 && len(args[0]) > 1 && args[0][0] == '-' && strings.Trim(args[0][1:], "neE") == "" {
		if strings.Contains(args[0], "n") {
			end = ""
		}
		escapes, args = escapes || strings.Contains(args[0], "e"), args[1:]
	}
	text := strings.Join(args, " ")
	if escapes {
		if plain, _, err := expand.Format(nil, "%b", []string{text}); err == nil {
			text = plain
		}
	}
	return text + end
}

// formatPrintf evaluates only %s and %b, since a field width can produce unbounded output.
func (t *tracer) formatPrintf(format string, args []string) string {
	if strings.Count(format, "%") != strings.Count(format, "%s")+strings.Count(format, "%b") {
		return deriveOutput(append([]string{format}, args...)...)
	}
	var out strings.Builder
	for t.consumeWork(len(format)) {
		text, used, err := expand.Format(nil, format, args)
		if err != nil {
			return deriveOutput(append([]string{format}, args...)...)
		}
		out.WriteString(text)
		if args = args[min(used, len(args)):]; used == 0 || len(args) == 0 {
			break
		}
	}
	return out.String()
}
