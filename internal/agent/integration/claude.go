package integration

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/lib/shell"
)

var claudeCode = &CodingAgent{
	Name: Claude, Title: "Claude Code",
	ConfigDir: ".claude", ConfigDirVariable: "CLAUDE_CONFIG_DIR",
	UserHookFile:        "settings.json",
	ProjectInstructions: []string{"CLAUDE.md", "CLAUDE.local.md"},
	DisablingVariables:  []string{"CLAUDE_CONFIG_DIR", "CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE"},
	HasDisablingArgs: func(args []string) bool {
		return shell.Grammar{}.ParseArgs(args).HasOption("--bare --safe-mode --settings --setting-sources")
	},

	ModelRoute:      "anthropic",
	CredentialFiles: []string{".claude/.credentials.json"},
	LoginHint:       "set ANTHROPIC_API_KEY, or run `claude setup-token` and set CLAUDE_CODE_OAUTH_TOKEN to the result",
	Package:         "@anthropic-ai/claude-code",
	StartMarker:     claudeStateFile, StateFile: claudeStateFile,
	ProjectPlaceholders: map[string]string{".mcp.json": `{"mcpServers":{}}` + "\n"},
	SandboxEnv:          []string{"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"},

	sharedPatterns: []string{"*.md", "rules", "skills", "commands", "agents", "output-styles", "hooks", "scripts", "keybindings.json",
		"plugins/cache", "plugins/marketplaces", "plugins/installed_plugins.json", "plugins/known_marketplaces.json"},
	inheritedFiles: []string{"CLAUDE.md", "CLAUDE.local.md"},
	privateKeys: []string{"apiKeyHelper", "awsAuthRefresh", "awsCredentialExport", "gcpAuthRefresh", "otelHeadersHelper",
		"forceLoginMethod", "forceLoginOrgUUID", "mcpServers", "pluginConfigs"},
	exportSettings: exportClaudeSettings, addSandboxPolicy: addClaudeSandboxPolicy,
	prepareState: prepareClaudeState, readLogin: readClaudeLogin,

	managedDirs:     managedDirs{"/etc/claude-code", "/Library/Application Support/ClaudeCode", `C:\Program Files\ClaudeCode`},
	managedHookFile: "managed-settings.json", managedDropInDir: "managed-settings.d", managedInstructionFile: "CLAUDE.md",
	projectOverrideFiles: []string{"settings.json", "settings.local.json"},
	userHookBlockers:     []setting{{claudeManagedOnly, "true"}, {claudeDisableHooks, "true"}},

	events:         []string{"PreToolUse"},
	handlerFormat:  commandHandlerFormat,
	groupsHandlers: true, readsAnyEncoding: true,

	matchConfigFile: func(_, parent, name string) bool {
		return name == "managed-settings.json" || parent == "managed-settings.d" ||
			parent == ".claude" && (name == "settings.json" || name == "settings.local.json")
	},
	enableHooks:        enableClaudeHooks,
	revertOverrides:    revertClaudeOverrides,
	listProjectRecords: listClaudeProjectRecords,
	canAsk:             canClaudeAsk,
	buildResponse:      buildClaudeResponse,
}

// commandHandlerFormat is the handler format of both Claude Code and Codex.
const commandHandlerFormat = `{"type":"command","command":%s,"timeout":%d,"onFailure":"block"}`

var (
	claudeDisableHooks = keyPath{"disableAllHooks"}
	claudeManagedOnly  = keyPath{"allowManagedHooksOnly"}
	// claudeShellPrefix names a program that Claude Code runs in place of each hook.
	claudeShellPrefix = keyPath{"env", "CLAUDE_CODE_SHELL_PREFIX"}
)

func enableClaudeHooks(p *editPlan, f *configDocument) {
	if p.scope == UserScope {
		resetClaudeDisablingKeys(f)
		return
	}
	// Any other hook could rewrite a command after Offing has allowed it.
	if !p.allowsOtherHooks {
		f.requireValue(claudeManagedOnly, "true")
	}
	if f.findValue(claudeShellPrefix) == nil {
		f.requireValue(claudeShellPrefix, `""`)
	}
	for _, policy := range p.openManagedPolicies(f.agent, filepath.Dir(f.Path)) {
		policy.requireValueIfPresent(claudeDisableHooks, "false")
		if !p.allowsOtherHooks {
			policy.requireValueIfPresent(claudeManagedOnly, "true")
		}
	}
}

func resetClaudeDisablingKeys(f *configDocument) {
	f.requireValueIfPresent(claudeDisableHooks, "false")
	f.requireValueIfPresent(claudeShellPrefix, `""`)
}

func revertClaudeOverrides(f *configDocument, line string) {
	resetClaudeDisablingKeys(f)
	// If two handlers have the same command, Claude Code keeps only the project's, which may be unable to block.
	list := getEventKey(f.agent.events[0])
	for _, handler := range slices.Backward(f.listHandlers(list)) {
		if f.getHandlerCommand(handler) == line && !f.isHandlerValid(handler, line) {
			f.addProblem("the file replaces the hook with a weaker handler")
			f.removeHandler(list, handler)
		}
	}
}

func listClaudeProjectRecords(dir string) []string {
	paths := listClaudeStateFiles(dir)
	sessions, _ := os.ReadDir(filepath.Join(dir, "sessions")) // The directory does not exist before the first session.
	for _, session := range sessions {
		if filepath.Ext(session.Name()) == ".json" {
			paths = append(paths, filepath.Join(dir, "sessions", session.Name()))
		}
	}
	return paths
}

func canClaudeAsk(call *Call, getenv func(string) string) bool {
	// The entry point is sdk-cli under -p, and sdk-ts or sdk-py under the SDKs.
	entryPoint := getenv("CLAUDE_CODE_ENTRYPOINT")
	headless := strings.HasPrefix(entryPoint, "sdk-") || entryPoint == "claude-code-github-action"
	// Cursor also runs the hooks in Claude Code's configuration, and cannot prompt from them.
	// In every other permission mode, such as auto or bypassPermissions, a prompt may be resolved without the user.
	return !headless && call.event != cursorToolEvent && slices.Contains([]string{"", "default", "acceptEdits", "plan"}, call.permissionMode)
}

// buildClaudeResponse returns a body only for Ask. The exit status alone expresses Pass and Deny.
func buildClaudeResponse(level Level, message, _ string) any {
	if level != Ask {
		return nil
	}
	type output struct {
		Event    string `json:"hookEventName"`
		Decision string `json:"permissionDecision"`
		Reason   string `json:"permissionDecisionReason"`
	}
	return map[string]output{"hookSpecificOutput": {"PreToolUse", "ask", message}}
}
