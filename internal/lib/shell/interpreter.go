package shell

import (
	"path"
	"slices"
	"strings"
)

const shells = "sh bash dash zsh ksh mksh ash rbash fish csh tcsh"

// interpreterSpec describes the command line of a language interpreter.
type interpreterSpec struct {
	name    string
	grammar Grammar
	// codeOptions take inline code as their value, and moduleOptions a module or file to load. Both are
	// space-separated.
	codeOptions, moduleOptions string
}

func getInterpreterSpec(program string) (interpreterSpec, bool) {
	switch program {
	case "python", "pypy", "py", "ipython":
		return interpreterSpec{"python", Grammar{Short: "cmWX"}, "-c", ""}, true
	case "node", "nodejs", "bun", "deno", "tsx", "ts-node", "zx":
		return interpreterSpec{"node", Grammar{Short: "erC", Long: "eval print require import loader input-type env-file conditions"},
			"-e --eval --print", "-r --require --import"}, true
	case "perl":
		return interpreterSpec{"perl", Grammar{Short: "eEI", Attached: "iMmFCdDx"}, "-e -E", "-M -m"}, true
	case "ruby":
		return interpreterSpec{"ruby", Grammar{Short: "erICE", Attached: "iFWx"}, "-e", "-r"}, true
	case "php":
		return interpreterSpec{"php", Grammar{Short: "rdcBRES"}, "-r -B -R -E", ""}, true
	case "lua", "luajit":
		return interpreterSpec{"lua", Grammar{Short: "el"}, "-e", "-l"}, true
	case "rscript", "julia", "osascript", "tclsh", "groovy", "elixir":
		return interpreterSpec{"other", Grammar{Short: "e"}, "-e", ""}, true
	}
	return interpreterSpec{}, false
}

// traceInterpreter handles programs that run code from an argument, a file or standard input, and reports whether c is
// one.
func (t *tracer) traceInterpreter(c *Command) bool {
	switch {
	case IsOneOf(c.Name, shells):
		t.writeStdout(t.captureOutput(func() { t.traceShell(c) }))
	case IsOneOf(c.Name, "awk gawk mawk nawk"):
		t.traceAwk(c)
	case IsOneOf(c.Name, "pwsh powershell"):
		t.tracePowerShell(c)
	default:
		name := c.Name
		if !IsKnown(name) && len(c.Args) > 1 && c.Args[0] == "-m" { // "$PYTHON" -m pip
			name = "python"
		}
		spec, ok := getInterpreterSpec(name)
		if ok {
			t.traceLanguageRuntime(c, spec)
		}
		return ok
	}
	return true
}

func (t *tracer) traceShell(c *Command) {
	args := slices.Clone(c.Args)
	for i, arg := range args {
		if IsOneOf(arg, "+o +O +e +x +u") {
			args[i] = "-" + arg[1:]
		}
	}
	parsed := Grammar{Short: "oO", Long: "rcfile init-file", StopAtOperand: true}.ParseArgs(args)
	switch {
	case parsed.HasOption("--version --help"), parsed.HasOption("-n") && !parsed.HasOption("-i"):
	case parsed.HasOption("-c") && !IsOneOf(c.Name, "fish csh tcsh"):
		t.withArguments(parsed.GetOperandsFrom(2), func() { t.traceScript(c.Name, parsed.GetOperand(0)) })
	case parsed.HasOption("-c"):
		// These shells do not use Bash syntax, so a parse error is ignored.
		before := t.err
		if t.traceScript(c.Name, parsed.GetOperand(0)); t.remainingWork >= 0 && t.depth < maxDepth {
			t.err = before
		}
	case parsed.HasOption("-s") || len(parsed.Operands) == 0:
		t.traceScriptFile(c.Name, Arguments{Operands: append([]string{"-"}, parsed.Operands...)})
	default:
		t.traceScriptFile(c.Name, parsed)
	}
}

// traceScriptFile traces the shell script named by the first operand of parsed.
func (t *tracer) traceScriptFile(program string, parsed Arguments) {
	name, stdin := parsed.GetOperand(0), t.stdin
	code := t.readFile(name)
	if isStdin(name) {
		t.stdin = ""
	}
	t.withArguments(parsed.GetOperandsFrom(1), func() { t.traceScript(program, code) })
	t.stdin = stdin
	t.writeStdout(deriveOutput(stdin))
}

func (t *tracer) traceLanguageRuntime(c *Command, spec interpreterSpec) {
	spec.grammar.StopAtOperand = true
	args := c.Args
	if IsOneOf(c.Name, "deno bun") && len(args) > 0 && IsOneOf(args[0], "run eval") {
		if args = args[1:]; c.Args[0] == "eval" {
			args = append([]string{"-p"}, args...)
		}
	}
	parsed := spec.grammar.ParseArgs(args)
	if spec.name == "python" {
		// All arguments after -m or -c belong to the Python program, including options.
		for n := 1; n <= min(len(args), 16); n++ {
			if head := spec.grammar.ParseArgs(args[:n]); head.GetValue("-m -c") != "" {
				parsed = Arguments{head.Options, args[n:]}
				break
			}
		}
		if parsed.HasOption("-m") {
			t.traceProgram(append([]string{strings.TrimSuffix(parsed.GetValue("-m"), ".__main__")}, parsed.Operands...))
			return
		}
	}
	code, operands := parsed.GetValues(spec.codeOptions), parsed.Operands
	switch script := parsed.GetOperand(0); {
	case len(code) > 0:
	case spec.name == "node" && parsed.HasOption("-p"):
		code, operands = []string{script}, parsed.GetOperandsFrom(1)
	case parsed.HasOption("--version --help -V --check"), IsOneOf(spec.name, "node perl ruby") && parsed.HasOption("-c"), spec.name == "php" && parsed.HasOption("-l -S"):
	case script == "" || isStdin(script):
		code, operands = []string{t.stdin}, parsed.GetOperandsFrom(1)
	case strings.HasPrefix(script, "/dev/fd/"):
		code, operands = []string{t.readFile(script)}, parsed.GetOperandsFrom(1)
	case c.Name == "deno" && strings.HasPrefix(script, "http"), IsUntrusted(t.readFile(script)):
		t.recordUntrustedRun(c.Name)
	case spec.name == "node" && IsOneOf(path.Base(script), "npm npm-cli.js npx npx-cli.js pnpm.cjs yarn.js"):
		t.traceProgram(append([]string{strings.TrimSuffix(strings.TrimSuffix(path.Base(script), path.Ext(script)), "-cli")}, parsed.GetOperandsFrom(1)...))
		return
	default:
		operands = parsed.GetOperandsFrom(1)
	}

	text := strings.Join(code, "\n")
	for _, module := range parsed.GetValues(spec.moduleOptions) {
		if IsUntrusted(t.getContent(module)) {
			t.recordUntrustedRun(c.Name)
		}
		if len(code) > 0 {
			text = "require '" + module + "';\n" + text
		}
	}
	access := Use
	if IsOneOf(spec.name, "perl ruby") && parsed.HasOption("-i") {
		access = Write
	} else if len(code) > 0 {
		access = Read
	}
	t.recordInlineCode(c, spec.name, text, operands, access)
}

// recordInlineCode records text, unless it is empty, as the code that c runs, and records an access to each of
// operands.
func (t *tracer) recordInlineCode(c *Command, language, text string, operands []string, access AccessMode) {
	input := t.accessFiles(operands, access)
	if IsUntrusted(text) {
		t.recordUntrustedRun(c.Name)
	} else if text != "" {
		t.InlineCode = append(t.InlineCode, InlineCode{Language: language, Text: text, Input: input, Dir: c.Dir})
	}
	t.writeStdout(input)
}

func (t *tracer) traceAwk(c *Command) {
	parsed := Grammar{Short: "Ffvie", Long: "file assign field-separator include source", StopAtOperand: true}.ParseArgs(c.Args)
	text, files, access := parsed.GetOperand(0), parsed.GetOperandsFrom(1), Read
	if parsed.HasOption("-f --file") {
		text, files = deriveOutput(t.readFile(parsed.GetValue("-f --file"))), parsed.Operands
	} else if parsed.HasOption("-e --source") {
		text, files = parsed.GetValue("-e --source"), parsed.Operands
	}
	if parsed.GetValue("-i --include") == "inplace" {
		access = Write
	}
	t.recordInlineCode(c, "awk", text, files, access)
}

func (t *tracer) tracePowerShell(c *Command) {
	for i, arg := range c.Args {
		switch flag := strings.ToLower(arg); {
		case IsOneOf(flag, "-e -ec -enc -encodedcommand"):
			t.recordUntrustedRun(c.Name)
			return
		case IsOneOf(flag, "-c -command") && getLastWord(c.Args) != "-":
			t.recordInlineCode(c, "powershell", strings.Join(c.Args[i+1:], " "), nil, Read)
			return
		case strings.HasSuffix(flag, ".ps1"):
			t.recordInlineCode(c, "powershell", deriveOutput(t.readFile(arg)), nil, Read)
			return
		}
	}
	t.recordInlineCode(c, "powershell", t.stdin, nil, Read)
}
