package shell

import (
	"os"
	"path"
	"slices"
	"strings"
)

func isStdin(name string) bool { return IsOneOf(name, "- /dev/stdin /dev/fd/0 /proc/self/fd/0") }

func (t *tracer) recordAccess(name string, access AccessMode) {
	if name != "" && t.consumeWork(len(t.dir)) {
		t.FileAccesses = append(t.FileAccesses, FileAccess{Path: ResolvePath(t.dir, name), Mode: access})
	}
}

// getContent returns what the traced command has written to the file name, or Unknown. It records no access.
func (t *tracer) getContent(name string) string {
	if isStdin(name) {
		return t.stdin
	}
	name = ResolvePath(t.dir, name)
	if text, ok := t.files[name]; ok {
		return text
	}
	if t.options.IsCredentialFile != nil && t.options.IsCredentialFile(name) {
		return Unknown + Credential
	}
	if strings.ContainsAny(name, "*?[") {
		for written, text := range t.files {
			if matched, _ := path.Match(name, written); t.consumeWork(0) && matched && IsUntrusted(text) {
				return text
			}
		}
	}
	for _, dir := range t.extractedDirs {
		// A file that already exists is assumed not to come from the archive.
		if t.consumeWork(0) && strings.HasPrefix(name, strings.TrimSuffix(dir, "/")+"/") {
			if _, err := os.Lstat(name); err != nil {
				return Downloaded
			}
		}
	}
	return Unknown
}

func (t *tracer) readFile(name string) string {
	t.recordAccess(name, Read)
	return t.getContent(name)
}

func (t *tracer) writeFile(name, text string) {
	name = ResolvePath(t.dir, name)
	if sink, ok := t.sinks[name]; ok {
		stdin := t.stdin
		t.stdin = text
		t.runNested(func() { t.traceStatements(sink) })
		t.stdin = stdin
	}
	if strings.HasPrefix(name, "/dev/") && !strings.HasPrefix(name, "/dev/shm/") || !t.consumeWork(len(text)) {
		return
	}
	t.FileAccesses = append(t.FileAccesses, FileAccess{Path: name, Mode: Write, Text: text})
	if IsUntrusted(t.files[name]) && !IsUntrusted(text) {
		text += deriveOutput(t.files[name]) // Keep the old placeholders, since this write may be on a branch that is not taken.
	}
	t.files[name] = text
	if IsUntrusted(text) && IsOneOf(path.Base(path.Dir(name)), "bin sbin") {
		t.installedPrograms[path.Base(name)] = true
	}
}

func (t *tracer) appendFile(name, text string) {
	name = ResolvePath(t.dir, name)
	old := t.files[name]
	accessCount := len(t.FileAccesses)
	t.writeFile(name, text)
	if len(t.FileAccesses) == accessCount+1 {
		t.FileAccesses[accessCount].IsAppend = true
	}
	// Concatenation is charged at a reduced rate, because it is much cheaper than tracing.
	if old != "" && t.consumeWork(len(old)/64) {
		t.files[name] = old + text
	}
}

// accessFiles records an access to each of names, and returns the output derived from the names, their content and
// standard input.
func (t *tracer) accessFiles(names []string, access AccessMode) string {
	text := deriveOutput(t.stdin)
	for _, name := range names {
		t.recordAccess(name, access)
		if content := t.getContent(name); t.consumeWork(len(content)) {
			text = deriveOutput(text, name, content)
		}
	}
	return text
}

// traceFileTool handles programs whose file accesses are known, and reports whether c is one.
func (t *tracer) traceFileTool(c *Command) bool {
	parsed := Grammar{}.ParseArgs(c.Args)
	switch c.Name {
	case "cat":
		if len(parsed.Operands) == 0 {
			t.writeStdout(t.stdin)
		}
		for _, name := range parsed.Operands {
			t.writeStdout(t.readFile(name))
		}
	case "tee", "sponge":
		for _, name := range parsed.Operands {
			t.writeFile(name, t.stdin)
		}
		t.writeStdout(t.stdin)
	case "rm", "unlink", "rmdir", "shred", "trash", "trash-put", "rimraf":
		t.accessFiles(parsed.Operands, Remove)
	case "chmod", "chown", "chgrp", "chattr", "chflags", "setfacl", "truncate", "touch", "vi", "vim", "nvim", "nano", "emacs", "ed", "ex", "sudoedit", "patch":
		t.accessFiles(parsed.Operands, Write)
	case "cp", "mv", "ln", "install", "rsync", "scp", "ditto":
		t.traceCopy(c)
	case "apply_patch":
		for _, file := range ParsePatch(t.stdin + "\n" + parsed.GetOperand(0)) {
			t.writeFile(file.Path, file.Text)
		}
	case "dd":
		t.traceDD(c)
	case "sed", "gsed", "yq":
		parsed = Grammar{Short: "ef", Attached: "iI", Long: "expression file"}.ParseArgs(c.Args)
		files, access := parsed.Operands, Read
		if parsed.HasOption("-i -I --in-place --inplace") {
			access = Write
		}
		t.writeStdout(t.accessFiles(files, access))
		if access == Write && len(files) > 0 {
			t.FileAccesses = append(t.FileAccesses, FileAccess{Path: c.ResolvePath(getLastWord(files)), Mode: Write, Text: strings.Join(c.Args, " ")})
		}
	case "grep", "egrep", "fgrep", "rg", "ag", "ack", "jq":
		parsed = Grammar{Short: "efmABCg", Long: "regexp file include exclude exclude-dir glob"}.ParseArgs(c.Args)
		files := parsed.GetOperandsFrom(1)
		if c.Name == "jq" || parsed.HasOption("-e -f --regexp --file") {
			files = slices.Concat(parsed.Operands, parsed.GetValues("-f --file"))
		}
		t.writeStdout(t.accessFiles(files, Read))
	case "tar", "gtar", "bsdtar", "unzip":
		t.traceArchiver(c)
	case "git":
		t.traceGit(c)
	case "ls", "stat", "file", "du", "df", "tree", "wc", "mkdir", "lsattr", "getfacl", "namei":
		t.writeStdout(Unknown) // These programs print metadata, not file content.
	default:
		return false
	}
	return true
}

// readOnlyPrograms never modify their operands.
const readOnlyPrograms = "head tail less more bat diff cmp comm cut sort uniq nl od hexdump xxd strings base64 column tac fold tr " +
	"md5sum sha1sum sha256sum sha512sum shasum cksum json.tool jsonlint shellcheck zip gzip pbcopy xclip view delta colordiff offing"

// traceUnknownProgram handles every remaining program. It assumes that any operand may be a file.
func (t *tracer) traceUnknownProgram(c *Command) bool {
	access := Use
	if IsOneOf(c.Name, readOnlyPrograms) || slices.Contains(c.Args, "--check") || t.funcs[c.Name] != nil {
		access = Read
	}
	parsed := Grammar{}.ParseArgs(c.Args)
	text := t.accessFiles(parsed.Operands, access)
	if c.Name == "java" && slices.Contains(c.Args, "-jar") && IsUntrusted(t.getContent(Grammar{Attached: "jDX"}.ParseArgs(c.Args).GetOperand(0))) ||
		c.Name == "make" && IsUntrusted(t.getContent(Grammar{Short: "f", Long: "file"}.ParseArgs(c.Args).GetValue("-f --file"))) {
		t.recordUntrustedRun(c.Name)
	}
	for _, option := range parsed.Options {
		t.recordAccess(option.Value, Read)
	}
	for _, name := range (Grammar{Short: "o", Long: "output"}).ParseArgs(c.Args).GetValues("-o --output") {
		if name != "" && !IsOneOf(c.Name, "ps pgrep mount") {
			t.writeFile(name, text)
		}
	}
	t.writeStdout(text)
	return true
}

func (t *tracer) traceCopy(c *Command) {
	grammar := Grammar{Short: "tS", Long: "target-directory suffix exclude include"}
	switch c.Name {
	case "install":
		grammar.Short += "mog"
	case "rsync", "scp":
		grammar.Short = "eiP"
	}
	parsed := grammar.ParseArgs(c.Args)
	sources, target := parsed.Operands, parsed.GetValue("-t --target-directory")
	if target == "" && len(sources) > 1 {
		sources, target = sources[:len(sources)-1], getLastWord(sources)
	}
	info, err := os.Stat(c.ResolvePath(target))
	toDirectory := err == nil && info.IsDir() || len(parsed.Operands) != 2 || parsed.HasOption("-t --target-directory") ||
		strings.HasSuffix(target, "/") || IsOneOf(target, ". ..") || target == t.lookupVariable("HOME")
	for _, source := range sources {
		text := t.readFile(source)
		switch c.Name {
		case "mv":
			t.recordAccess(source, Remove)
		case "ln": // A later write to the link modifies source.
			t.recordAccess(source, Use)
		}
		if pathInTarget := path.Join(c.ResolvePath(target), path.Base(source)); toDirectory {
			t.writeFile(pathInTarget, text)
		} else {
			t.writeFile(target, text)
			t.files[pathInTarget] = text // target may be a directory that the command creates first.
		}
	}
}

func (t *tracer) traceDD(c *Command) {
	text, output := t.stdin, ""
	for _, arg := range c.Args {
		key, name, _ := strings.Cut(arg, "=")
		switch name = t.expandTilde(name, name); key {
		case "if":
			text = t.readFile(name)
		case "of":
			output = name
		}
	}
	if output == "" {
		t.writeStdout(text)
	} else {
		t.writeFile(output, text)
	}
}

func (t *tracer) traceArchiver(c *Command) {
	args := slices.Clone(c.Args)
	if c.Name != "unzip" && len(args) > 0 && !strings.HasPrefix(args[0], "-") {
		args[0] = "-" + args[0] // tar xzf FILE
	}
	parsed := Grammar{Short: "fCd", Long: "file directory exclude"}.ParseArgs(args)
	text := t.accessFiles(append(parsed.GetValues("-f --file"), parsed.Operands...), Read)
	t.writeStdout(text)
	if c.Name != "unzip" && !parsed.HasOption("-x --extract") || parsed.HasOption("-O --to-stdout -l") {
		return
	}
	dir := c.ResolvePath(parsed.GetValue("-C --directory -d"))
	t.recordAccess(dir+"/"+Unknown, Write)
	if strings.Contains(text, Downloaded) {
		t.extractedDirs = append(t.extractedDirs, dir)
	}
}

func (t *tracer) traceGit(c *Command) {
	global := Grammar{Short: "Cc", Long: "git-dir work-tree", StopAtOperand: true}.ParseArgs(c.Args)
	parsed := Grammar{Short: "mbB", Long: "message source"}.ParseArgs(global.GetOperandsFrom(1))
	access, isRestore := Read, false
	switch command := global.GetOperand(0); {
	case parsed.HasOption("--cached --staged") && !parsed.HasOption("--worktree"):
	case IsOneOf(command, "rm mv clean"):
		access = Remove
	case IsOneOf(command, "checkout restore"):
		// Without a revision, the content comes from the index.
		revisions := global.GetOperandsFrom(1)
		revisions = revisions[:max(0, slices.Index(revisions, "--"))]
		access, isRestore = Write, !parsed.HasOption("-s --source") && (command == "restore" || len(parsed.Operands) == 1 ||
			slices.Contains(global.Operands, "--") && (len(revisions) == 0 || slices.Equal(revisions, []string{"HEAD"})))
	}
	t.dir = c.ResolvePath(global.GetValue("-C"))
	// Git does not modify untracked files, so "." does not count as an access to the whole directory.
	accessCount := len(t.FileAccesses)
	t.writeStdout(t.accessFiles(slices.DeleteFunc(parsed.Operands, func(name string) bool { return name == "." }), access))
	for i := accessCount; i < len(t.FileAccesses); i++ {
		t.FileAccesses[i].IsRestore = isRestore
	}
	t.dir = c.Dir
}

// ParsePatch returns a Write access for each file that patch changes. patch is in the format of Codex's apply_patch.
func ParsePatch(patch string) (files []FileAccess) {
	for section := range strings.SplitSeq("\n"+patch, "*** ") {
		header, body, _ := strings.Cut(section, "\n")
		if verb, name, ok := strings.Cut(header, ": "); ok && slices.Contains([]string{"Add File", "Update File", "Delete File", "Move to"}, verb) {
			files = append(files, FileAccess{Path: strings.TrimSpace(name), Mode: Write, Text: body})
		}
	}
	return files
}
