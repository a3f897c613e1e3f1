package integration

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"strings"
	"unicode"

	"mvdan.cc/sh/v3/syntax"

	"offing/internal/lib/shell"
	"offing/internal/lib/textfile"
)

// Call is one tool call of an agent, in a form that is independent of the agent.
type Call struct {
	Tool, Dir, Session string
	// Command is the shell command, if the tool runs one.
	Command string
	// Files are the tool's file accesses, with unresolved paths.
	Files []shell.FileAccess
	URL   string
	// Input holds the tool's arguments.
	Input jsontext.Value

	// event is the agent's name of the hook event, and permissionMode that of its permission mode.
	event, permissionMode string
}

// ShellTool is the Call.Tool of every agent's shell tool.
const ShellTool = "Bash"

const mcpPrefix = "mcp__"

// envelope has the fields that the hook needs from the input of every supported agent.
type envelope struct {
	Session      string         `json:"session_id"`
	Conversation string         `json:"conversation_id"`
	Dir          string         `json:"cwd"`
	Roots        []string       `json:"workspace_roots"`
	Event        string         `json:"hook_event_name"`
	Mode         string         `json:"permission_mode"`
	Tool         string         `json:"tool_name"`
	Input        jsontext.Value `json:"tool_input"`
	// Server names the MCP server in Cursor's beforeMCPExecution event.
	Server string `json:"mcp_server_name"`
	// Cursor's beforeShellExecution and beforeReadFile events have these fields instead of a tool.
	Command *string `json:"command"`
	File    string  `json:"file_path"`
}

// ParseCall decodes the standard input of the hook, as written by any supported agent.
func ParseCall(data []byte) (Call, error) {
	var message envelope
	data, err := textfile.DecodeText(data)
	if err == nil {
		err = json.Unmarshal(data, &message, jsontext.AllowInvalidUTF8(true))
	}
	if err != nil {
		return Call{}, fmt.Errorf("the input is not a tool call in JSON: %w", err)
	}
	call := Call{Tool: message.Tool, Dir: message.Dir, Session: cmp.Or(message.Session, message.Conversation), Input: message.Input, event: message.Event, permissionMode: message.Mode}
	if call.Dir == "" && len(message.Roots) > 0 {
		call.Dir = message.Roots[0]
	}
	// Cursor's MCP tool names are converted to the format of the other agents, so that one rule matches in all of them.
	if name, hasPrefix := strings.CutPrefix(message.Tool, "MCP:"); hasPrefix || name != "" && message.Event == cursorMCPEvent {
		call.Tool = mcpPrefix + message.Server + "__" + name
	}
	switch {
	case message.Tool != "":
		return call, call.readInput()
	case message.Command != nil:
		call.Tool, call.Command = ShellTool, *message.Command
	case message.File != "":
		call.Tool, call.Files = "Read", []shell.FileAccess{{Path: message.File}}
	default:
		return call, errors.New("the input names no tool")
	}
	return call, nil
}

// readInput extracts the command, the files and the URL from c.Input.
func (c *Call) readInput() error {
	isShell := shell.IsOneOf(strings.ToLower(c.Tool), "bash shell local_shell shell_command exec_command run_terminal_cmd")
	if isShell {
		c.Tool = ShellTool
	}
	if text, ok := decodeString(c.Input); ok { // Cursor encodes an MCP tool's arguments as a JSON string.
		if c.Input = jsontext.Value(text); !c.Input.IsValid() {
			c.Input, _ = json.Marshal(map[string]string{"input": text}, jsontext.AllowInvalidUTF8(true)) // Encoding a string cannot fail.
		}
	}
	var fields map[string]jsontext.Value
	if len(c.Input) > 0 {
		if err := json.Unmarshal(c.Input, &fields, jsontext.AllowInvalidUTF8(true)); err != nil {
			return fmt.Errorf("the tool's input is not an object: %w", err)
		}
	}
	values := func(keys ...string) (all []string) {
		for _, key := range keys {
			all = append(all, decodeStrings(fields[key])...)
		}
		return all
	}
	text := func(keys ...string) string { return strings.Join(values(keys...), "\n") }

	if c.Tool == "apply_patch" {
		c.Files = shell.ParsePatch(text("command", "input", "patch"))
		return nil
	}
	if dir := values("workdir", "working_directory", "cwd"); len(dir) > 0 {
		c.Dir = shell.ResolvePath(c.Dir, dir[0])
	}
	words := values("command", "cmd")
	switch {
	case isShell && len(words) == 0:
		return errors.New("the shell tool's input has no command")
	case len(words) == 1:
		c.Command = words[0]
	default:
		for _, word := range words {
			quoted, err := syntax.Quote(word, syntax.LangBash)
			if err != nil {
				return fmt.Errorf("the command has an argument that cannot be quoted for a shell: %w", err)
			}
			c.Command += quoted + " "
		}
	}
	c.URL = text("url")
	paths := values("file_path", "notebook_path", "target_file", "path", "paths", "source", "destination")
	if len(paths) == 0 && shell.IsOneOf(c.Tool, "Write Edit MultiEdit NotebookEdit Read Delete") {
		return fmt.Errorf("the input of %s names no file", c.Tool)
	}
	if access, accessesContent := inferFileAccess(c.Tool); accessesContent {
		// Text that an edit removes is evaluated like text that it inserts.
		changed := text("content", "contents", "old_string", "new_string") + "\n" + strings.ReplaceAll(string(fields["edits"]), `\n`, "\n")
		for _, name := range paths {
			c.Files = append(c.Files, shell.FileAccess{Path: name, Mode: access, Text: changed})
		}
	}
	return nil
}

// inferFileAccess infers from the words in the name of tool how it accesses a file. An unrecognised tool is assumed to
// write.
func inferFileAccess(tool string) (access shell.AccessMode, accessesContent bool) {
	var spaced strings.Builder
	for _, r := range tool[strings.LastIndex(tool, "__")+1:] {
		if !unicode.IsLower(r) { // read_file, readFile
			spaced.WriteByte(' ')
		}
		if unicode.IsLetter(r) {
			spaced.WriteRune(unicode.ToLower(r))
		}
	}
	words := strings.Fields(spaced.String())
	switch {
	case shell.HasAnyOf(words, "delete remove move rename"):
		return shell.Remove, true
	case shell.HasAnyOf(words, "write edit create replace update"):
		return shell.Write, true
	case shell.HasAnyOf(words, "glob ls list tree"):
		return shell.Read, false
	case shell.HasAnyOf(words, "read grep search get view"):
		return shell.Read, true
	}
	return shell.Write, true
}

func decodeString(value jsontext.Value) (string, bool) {
	if value.Kind() != '"' {
		return "", false
	}
	text, _ := jsontext.AppendUnquote(nil, value) // Invalid UTF-8 is replaced.
	return string(text), true
}

// decodeStrings returns the elements of a JSON string array, or a JSON string as one element. Any other value yields
// nil.
func decodeStrings(value jsontext.Value) (list []string) {
	if text, ok := decodeString(value); ok {
		return []string{text}
	}
	if value.Kind() != '[' || json.Unmarshal(value, &list, jsontext.AllowInvalidUTF8(true)) != nil {
		return nil
	}
	return list
}

// GetSummary returns the command, paths or URL of c, for the audit log. It omits the content that a file tool writes.
func (c *Call) GetSummary() string {
	if c.Command != "" || c.Tool == ShellTool {
		return c.Command
	}
	if len(c.Files) == 0 {
		return cmp.Or(c.URL, string(c.Input))
	}
	var names []string
	for _, file := range c.Files {
		names = append(names, file.Path)
	}
	return strings.Join(names, " ")
}

// GetCanonicalInput returns everything that determines the effect of c. It omits a shell command's description, which
// an agent rewrites at each attempt.
func (c *Call) GetCanonicalInput() string {
	if c.Tool == ShellTool || len(c.Input) == 0 {
		return c.GetSummary()
	}
	input := c.Input.Clone()
	if input.Format(jsontext.ReorderRawObjects(true), jsontext.AllowInvalidUTF8(true)) != nil {
		return string(c.Input)
	}
	return string(input)
}

// ComputeDigest returns a SHA-256 digest of the tool, directory and canonical input of c. An approval applies to one
// digest.
func (c *Call) ComputeDigest() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q", c.Tool, c.Dir, c.GetCanonicalInput()))
	return hex.EncodeToString(sum[:])
}
