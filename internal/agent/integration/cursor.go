package integration

import (
	"slices"
	"strings"
)

// Cursor sends cursorToolEvent for every tool, and then reports a shell command or an MCP call again with one of the
// other two events. An approval passes a call once, so only the second event may use it.
const (
	cursorToolEvent  = "preToolUse"
	cursorShellEvent = "beforeShellExecution"
	cursorMCPEvent   = "beforeMCPExecution"
)

var cursor = &CodingAgent{
	Name: Cursor, Title: "Cursor",
	ConfigDir:           ".cursor",
	UserHookFile:        "hooks.json",
	sharedPatterns:      []string{"rules", "skills", "commands", "agents", "hooks"},
	ProjectInstructions: []string{"AGENTS.md", ".cursorrules"},

	managedDirs:     managedDirs{"/etc/cursor", "/Library/Application Support/Cursor", `C:\ProgramData\Cursor`},
	managedHookFile: "hooks.json",

	events:          []string{cursorToolEvent, cursorShellEvent, cursorMCPEvent},
	handlerFormat:   `{"command":%s,"timeout":%d,"failClosed":true}`,
	requiresVersion: true,

	matchConfigFile: func(grandparent, parent, name string) bool {
		return name == "hooks.json" &&
			(parent == ".cursor" || parent == "cursor" && slices.Contains([]string{"etc", "application support", "programdata"}, grandparent))
	},
	// canAsk is unset, because Cursor can run a command that is on its own allow list without showing a hook's prompt.
	buildResponse: func(level Level, message, hint string) any {
		type response struct {
			Permission   string `json:"permission"`
			UserMessage  string `json:"user_message,omitempty"`
			AgentMessage string `json:"agent_message,omitempty"`
		}
		if level == Pass {
			return response{Permission: "allow"} // With failClosed, Cursor treats empty output as a failure.
		}
		return response{level.String(), message, message + " " + hint}
	},
}

// GetFollowUpEvent returns the event with which Cursor will report c again, or "" if there is none.
func (c *Call) GetFollowUpEvent() string {
	switch {
	case c.event != cursorToolEvent:
	case c.Tool == ShellTool:
		return cursorShellEvent
	case strings.HasPrefix(c.Tool, mcpPrefix):
		return cursorMCPEvent
	}
	return ""
}

// IsRegisteredForEvent reports whether the user or managed configuration makes Cursor run command at event and fail
// closed. command is as for InstallHook.
func (m Machine) IsRegisteredForEvent(event string, command ...string) bool {
	line, err := buildCommandLine(Cursor, command)
	return err == nil && slices.ContainsFunc([]Scope{ManagedScope, UserScope}, func(scope Scope) bool {
		f := openDocument(cursor, cursor.getHookFilePath(scope, m.getConfigDir(scope, cursor)), 0)
		return f.getJSON(versionKey) == "1" &&
			slices.ContainsFunc(f.listHandlers(getEventKey(event)), func(handler keyPath) bool { return f.isHandlerValid(handler, line) })
	})
}
