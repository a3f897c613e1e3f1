// Package shell statically analyses a shell command: it reports the programs, file accesses, variables and downloads
// that the command could involve, without running it.
//
// The analysis tracks text through variables, pipes, files and substitutions. Text that is only known at run time is
// represented by a Placeholder, a Unicode noncharacter that identifies its origin. A value is therefore an ordinary
// string, and keeps its origin when it is concatenated, split or parsed again.
package shell

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

// Placeholder represents text that is only known at run time.
type Placeholder = string

// Every placeholder except Unknown propagates from a program's input to its output.
const (
	Unknown    Placeholder = "\uFDD0"
	Downloaded Placeholder = "\uFDD1"
	Decoded    Placeholder = "\uFDD2"
	// The caller introduces Secret through TraceOptions.Vars, and Watched through TraceOptions.IsWatched.
	Secret  Placeholder = "\uFDD3"
	Watched Placeholder = "\uFDD4"
	// EnvListing is the output of a command that lists all environment variables.
	EnvListing Placeholder = "\uFDD5"
	// Credential is the content of a file for which TraceOptions.IsCredentialFile returns true.
	Credential Placeholder = "\uFDD6"

	allPlaceholders = Unknown + Downloaded + Decoded + Secret + Watched + EnvListing + Credential
	// placeholderPrefix is the first two bytes of every placeholder in UTF-8.
	placeholderPrefix = "\xef\xb7"
)

// IsKnown reports whether text contains no placeholder.
func IsKnown(text string) bool { return !strings.Contains(text, placeholderPrefix) }

// IsUntrusted reports whether any part of text is downloaded or decoded.
func IsUntrusted(text string) bool {
	return strings.Contains(text, Downloaded) || strings.Contains(text, Decoded)
}

// FormatText returns text for display, with each placeholder replaced by an ellipsis.
func FormatText(text string) string {
	return strings.Map(func(r rune) rune {
		if strings.ContainsRune(allPlaceholders, r) {
			return '…'
		}
		return r
	}, text)
}

// deriveOutput returns the output of a program that reads inputs: Unknown, plus every other placeholder in them.
func deriveOutput(inputs ...string) string {
	text := Unknown
	for _, input := range inputs {
		if IsKnown(input) {
			continue
		}
		for _, placeholder := range []Placeholder{Downloaded, Decoded, Secret, Watched, EnvListing, Credential} {
			if strings.Contains(input, placeholder) && !strings.Contains(text, placeholder) {
				text += placeholder
			}
		}
	}
	return text
}

// TraceOptions is the initial state of a trace. Paths use forward slashes.
type TraceOptions struct {
	Dir  string
	Vars map[string]string
	// IsWatched reports whether a command's output gets the Watched placeholder. It may be nil.
	IsWatched func(*Command) bool
	// IsPackageManager reports whether name is a package manager, which is then traced among the arguments of a
	// container command. It may be nil.
	IsPackageManager func(name string) bool
	// IsCredentialFile reports whether the file at an absolute path usually holds credentials. It may be nil.
	IsCredentialFile func(path string) bool
}

// Command is one program invocation. A wrapper such as sudo and the program that it runs are separate Commands.
type Command struct {
	// Name is the lower-case base name, without ".exe" or ".cmd". Interpreters and pip also lose their version suffix.
	Name  string
	Args  []string
	Dir   string
	Stdin string
	// IsOtherUser is true if a wrapper such as sudo runs the command with another user's home directory.
	IsOtherUser bool
}

func (c *Command) String() string {
	return FormatText(strings.TrimSpace(c.Name + " " + strings.Join(c.Args, " ")))
}

// ResolvePath returns name as an absolute path, relative to c.Dir.
func (c *Command) ResolvePath(name string) string { return ResolvePath(c.Dir, name) }

// ResolvePath returns name as a clean absolute path, relative to dir.
func ResolvePath(dir, name string) string {
	if path.IsAbs(name) || len(name) > 2 && name[1:3] == ":/" {
		return path.Clean(name)
	}
	if strings.HasPrefix(name, placeholderPrefix) {
		dir = "/"
	}
	return path.Join(dir, name)
}

// AccessMode is the kind of a file access.
type AccessMode uint8

// The access modes, from least to most destructive.
const (
	// Read may apply recursively to a directory.
	Read AccessMode = iota
	// Use is an access by an unknown program, which may write.
	Use
	Write
	// Remove may apply recursively to a directory.
	Remove
)

// FileAccess is one access to a file. Path may contain wildcards and placeholders.
type FileAccess struct {
	Path string
	Mode AccessMode
	// Text is the content that is written, to the extent that it is known.
	Text string
	// IsAppend is true for a Write that keeps the existing content, and IsRestore for one that restores the content
	// that git has for the current commit or index.
	IsAppend, IsRestore bool
}

// Upload is a request body that a command sends to URLs. Body may contain placeholders.
type Upload struct {
	URLs []string
	Body string
}

// Variable is an assignment to a variable, or its removal if Unset is true.
type Variable struct {
	Name, Value string
	Unset       bool
}

// InlineCode is source code that a non-shell interpreter receives in an argument or on standard input.
type InlineCode struct {
	// Language is python, node, perl, ruby, php, lua, awk, powershell or other.
	Language, Text string
	// Input has the placeholders of the data that the code reads.
	Input string
	Dir   string
}

// Effects is the union of a command's effects over all of its branches.
type Effects struct {
	Commands     []*Command
	FileAccesses []FileAccess
	Variables    []Variable
	InlineCode   []InlineCode
	Downloads    []string
	Uploads      []Upload
	// UntrustedRunners names the programs that would run downloaded or decoded code.
	UntrustedRunners []string
}

// ErrTooComplex means that a trace exceeded its work budget or its nesting limit.
var ErrTooComplex = errors.New("the command is too complex to analyse: it exceeds the expansion or nesting limit")

const (
	// A trace may process baseWork bytes, plus workPerByte for each byte of the command. Each step costs stepWork more.
	workPerByte = 64
	baseWork    = 8 << 20
	stepWork    = 32
	maxDepth    = 32
)

// tracer holds the state of the simulated shell.
type tracer struct {
	Effects
	options       TraceOptions
	err           error
	remainingWork int
	depth         int

	dir    string
	vars   map[string]string
	arrays map[string][]string // The key "@" holds the positional parameters.
	funcs  map[string]*syntax.Stmt
	// files maps each path that the command writes to its content. extractedDirs lists the directories into which it
	// extracts a downloaded archive.
	files         map[string]string
	extractedDirs []string
	// installedPrograms has the base names of untrusted files that the command writes to a bin directory.
	installedPrograms map[string]bool
	// sinks maps the path of each >(...) process substitution to its statements.
	sinks       map[string][]*syntax.Stmt
	isOtherUser bool
	stdin       string
	out         *strings.Builder
}

// TraceCommand analyses a Bash command. It returns an error, along with the effects found so far, if the command or any
// nested shell code does not parse, or ErrTooComplex.
func TraceCommand(command string, options TraceOptions) (*Effects, error) {
	t := &tracer{
		options: options, remainingWork: baseWork + workPerByte*len(command),
		dir: options.Dir, vars: map[string]string{"SHELL": "sh", "BASH": "bash"}, arrays: map[string][]string{},
		funcs: map[string]*syntax.Stmt{}, files: map[string]string{}, sinks: map[string][]*syntax.Stmt{},
		installedPrograms: map[string]bool{}, out: &strings.Builder{},
	}
	maps.Copy(t.vars, options.Vars)
	t.traceSource(command, syntax.LangBash)
	return &t.Effects, t.err
}

func (t *tracer) traceSource(code string, dialect syntax.LangVariant) {
	if !t.consumeWork(len(code)) {
		return
	}
	file, err := syntax.NewParser(syntax.Variant(dialect)).Parse(strings.NewReader(code), "")
	if err != nil {
		t.err = fmt.Errorf("the command has a syntax error: %w", err)
		return
	}
	t.runNested(func() { t.traceStatements(file.Stmts) })
}

// consumeWork subtracts work from the budget, and reports whether the trace may continue.
func (t *tracer) consumeWork(work int) bool {
	if t.remainingWork -= work + stepWork; t.remainingWork < 0 && t.err == nil {
		t.err = ErrTooComplex
	}
	return t.err == nil
}

func (t *tracer) runNested(step func()) {
	if t.depth++; t.depth > maxDepth && t.err == nil {
		t.err = ErrTooComplex
	}
	if t.err == nil {
		step()
	}
	t.depth--
}

// captureOutput runs step as if in a subshell, and returns its standard output.
func (t *tracer) captureOutput(step func()) string {
	out, dir := t.out, t.dir
	t.out = &strings.Builder{}
	step()
	text := t.out.String()
	t.out, t.dir = out, dir
	return text
}

func (t *tracer) writeStdout(text string) {
	if t.consumeWork(len(text)) {
		t.out.WriteString(text)
	}
}
