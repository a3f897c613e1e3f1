package integration

import (
	"cmp"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

// buildCommandLine returns the shell command that agent must run. command is the absolute path of the executable,
// "hook", and any flags except --agent.
func buildCommandLine(agent Agent, command []string) (string, error) {
	if len(command) < 2 || command[1] != "hook" {
		return "", fmt.Errorf("%q is not an `offing hook` command", command)
	}
	words := slices.Concat([]string{filepath.ToSlash(command[0]), "hook", "--agent", string(agent)}, command[2:])
	for i, word := range words {
		quoted, err := syntax.Quote(word, syntax.LangPOSIX)
		if err != nil {
			return "", fmt.Errorf("cannot quote %q for a shell: %w", word, err)
		}
		words[i] = quoted
	}
	return strings.Join(words, " "), nil
}

// splitHookCommand returns the words of line if it is one simple command whose first argument is "hook". Otherwise it
// returns nil.
func splitHookCommand(line string) (words []string) {
	for word, err := range syntax.NewParser().WordsSeq(strings.NewReader(line)) {
		if err != nil {
			return nil
		}
		words = append(words, joinLiteralParts(word.Parts))
	}
	if len(words) < 2 || words[1] != "hook" {
		return nil
	}
	return words
}

// GetFlag returns the value of the flag name, such as "--server", in r.CommandLine, or "" if the flag is absent.
func (r Registration) GetFlag(name string) string {
	words := splitHookCommand(r.CommandLine)
	if i := slices.Index(words, name); i >= 0 && i+1 < len(words) {
		return words[i+1]
	}
	return ""
}

// FindHookFlag returns the value of the flag name in the first recorded registration that has it, or "". The managed
// scope takes precedence. An unreadable record is skipped.
func (m Machine) FindHookFlag(name string) (value string) {
	for _, scope := range []Scope{ManagedScope, UserScope} {
		if record, _ := m.ReadRecord(scope); record != nil {
			for _, hook := range record.Hooks {
				value = cmp.Or(value, hook.GetFlag(name))
			}
		}
	}
	return value
}

// listRecordedLines returns the command lines in the install record of scope. They only identify a renamed executable,
// so an unreadable record is ignored.
func (m Machine) listRecordedLines(scope Scope) (lines []string) {
	if record, _ := m.ReadRecord(scope); record != nil {
		for _, hook := range record.Hooks {
			lines = append(lines, hook.CommandLine)
		}
	}
	return lines
}

// ListRegistrations returns the Offing hooks in the agents' configuration files, including those that were added
// manually. The managed scope is first.
func (m Machine) ListRegistrations() (hooks []Registration) {
	for _, scope := range []Scope{ManagedScope, UserScope} {
		recordedLines := m.listRecordedLines(scope)
		for _, agent := range CodingAgents {
			dir := m.getConfigDir(scope, agent)
			f := openDocument(agent, agent.getHookFilePath(scope, dir), 0)
			for _, handler := range f.listOffingHandlers(getEventKey(agent.events[0]), recordedLines...) {
				hooks = append(hooks, Registration{agent.Name, dir, f.getHandlerCommand(handler)})
			}
		}
	}
	return hooks
}

func joinLiteralParts(parts []syntax.WordPart) string {
	var text strings.Builder
	for _, part := range parts {
		switch part := part.(type) {
		case *syntax.Lit:
			text.WriteString(strings.NewReplacer(`\\`, `\`, `\$`, `$`, `\"`, `"`, "\\`", "`").Replace(part.Value))
		case *syntax.SglQuoted:
			text.WriteString(part.Value)
		case *syntax.DblQuoted:
			text.WriteString(joinLiteralParts(part.Parts))
		}
	}
	return text.String()
}

// isOffingHook reports whether line runs Offing's hook. It recognises the executable by its name, and a renamed
// executable by the presence of line in knownLines.
func isOffingHook(line string, knownLines ...string) bool {
	words := splitHookCommand(line)
	return words != nil && (strings.HasPrefix(strings.ToLower(path.Base(words[0])), "offing") || slices.Contains(knownLines, line))
}
