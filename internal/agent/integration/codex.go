package integration

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"strings"

	"offing/internal/lib/configfile"
	"offing/internal/lib/shell"
)

var codex = &CodingAgent{
	Name: Codex, Title: "Codex",
	ConfigDir: ".codex", ConfigDirVariable: "CODEX_HOME",
	UserHookFile:        "hooks.json",
	ProjectInstructions: []string{"AGENTS.md", "AGENTS.override.md", ".agents"},
	DisablingVariables:  []string{"CODEX_HOME"},
	HasDisablingArgs: func(args []string) bool {
		parsed := shell.Grammar{Short: "c", Long: "disable config"}.ParseArgs(args)
		return parsed.HasOption("--ignore-user-config") || strings.Contains(strings.Join(parsed.GetValues("-c --config --disable"), " "), "hooks")
	},

	ModelRoute:      "openai",
	CredentialFiles: []string{".codex/auth.json"},
	LoginHint:       "set OPENAI_API_KEY, or run `codex login --with-api-key`; a ChatGPT login cannot be used in the sandbox",
	Package:         "@openai/codex",
	StartMarker:     ".codex/tmp/arg0*",

	sharedPatterns: []string{"*.md", "rules", "skills/*", "prompts", "hooks", "plugins/cache", "../.agents/skills"},
	privateKeys: []string{"mcp_servers", "otel", "experimental_bearer_token", "http_headers", "query_params", "set",
		"openai_base_url", "forced_login_method"},
	exportSettings: exportCodexSettings, readLogin: readCodexLogin,

	// Earlier versions ignore onFailure, so they compute another trust hash and do not fail closed.
	minUserHookVersion: "0.173.0",

	managedDirs:          managedDirs{"/etc/codex", "/etc/codex", `C:\ProgramData\OpenAI\Codex`},
	managedHookFile:      "requirements.toml",
	projectOverrideFiles: []string{codexConfigFile},
	userHookBlockers:     []setting{{codexManagedOnly, "true"}, {codexHooksFeature, "false"}},

	events:         []string{"PreToolUse"},
	handlerFormat:  commandHandlerFormat,
	groupsHandlers: true, rejectsDuplicateKeys: true,

	matchConfigFile: func(grandparent, parent, name string) bool {
		return (parent == ".codex" || parent == "codex" && (grandparent == "etc" || grandparent == "openai")) &&
			(name == "hooks.json" || name == "requirements.toml" || strings.HasSuffix(name, codexConfigFile))
	},
	enableHooks: func(p *editPlan, f *configDocument) {
		if p.scope == ManagedScope {
			if !p.allowsOtherHooks {
				f.requireValue(codexManagedOnly, "true")
			}
			f.requireValue(codexHooksFeature, "true")
		}
	},
	trustHandler: trustCodexHandler,
	untrustHandler: func(p *editPlan, hookFile *configDocument, handler keyPath) {
		f, state := openCodexTrustEntry(p, hookFile, handler)
		f.removeKey(state.appendSegments("enabled"))
		f.removeKey(state.appendSegments("trusted_hash"))
	},
	revertOverrides:    func(f *configDocument, _ string) { enableCodexHooksFeature(f) },
	listProjectRecords: func(dir string) []string { return []string{filepath.Join(dir, codexConfigFile)} },
}

const codexConfigFile = "config.toml"

var (
	codexManagedOnly  = keyPath{"allow_managed_hooks_only"}
	codexHooksFeature = keyPath{"features", "hooks"}
)

// openCodexTrustEntry returns the config.toml beside hookFile, and the key of the table that has handler's trust state.
func openCodexTrustEntry(p *editPlan, hookFile *configDocument, handler keyPath) (*configDocument, keyPath) {
	return p.openDocument(hookFile.agent, filepath.Join(filepath.Dir(hookFile.Path), codexConfigFile)),
		keyPath{"hooks", "state", fmt.Sprintf("%s:pre_tool_use:%s:%s", hookFile.Path, handler[2], handler.getLastSegment())}
}

// trustCodexHandler writes the entry that Codex creates when the user approves a hook. Codex skips a hook without one.
func trustCodexHandler(p *editPlan, hookFile *configDocument, handler keyPath) {
	f, state := openCodexTrustEntry(p, hookFile, handler)
	f.requirePlainUTF8()
	f.requireValue(codexHooksFeature, "true")
	enableCodexHooksFeature(f)
	f.requireValueIfPresent(state.appendSegments("enabled"), "true")
	identity := fmt.Appendf(nil, `{"event_name":"pre_tool_use","hooks":[{"async":false,%s]}`, hookFile.getJSON(handler)[1:])
	hash := fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(canonicalizeJSON(identity))))
	if key := state.appendSegments("trusted_hash"); f.getString(key) != hash {
		f.addProblem("Codex does not trust the hook")
		f.setValue(key, configfile.QuoteString(hash))
	}
}

// enableCodexHooksFeature sets both spellings of the hooks feature flag, at the top level and in every profile,
// wherever they are present.
func enableCodexHooksFeature(f *configDocument) {
	for _, table := range append(f.listChildKeys(keyPath{"profiles"}), nil) {
		f.requireValueIfPresent(table.appendSegments(codexHooksFeature...), "true")
		f.requireValueIfPresent(table.appendSegments("features", "codex_hooks"), "true")
	}
}
