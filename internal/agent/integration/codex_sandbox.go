package integration

import (
	"cmp"
	"maps"
	"path/filepath"
	"slices"
	"strings"
)

const (
	// codexProvider is the name of the model provider that points to the credential route. The built-in provider ignores
	// OPENAI_BASE_URL, and uses WebSockets, which a route does not forward.
	codexProvider  = "offing"
	codexNoSandbox = "danger-full-access"
)

// exportCodexSettings adds config.toml and the profiles' files. The settings in hooks.json need no change.
func exportCodexSettings(e *configExport, _ table) {
	for _, name := range matchNames(e.hostDir, "*."+codexConfigFile) {
		e.addSettingsFile(name, readCodexSettings(e, name))
	}
	settings := readCodexSettings(e, codexConfigFile)
	if settings["sandbox_mode"] == nil && settings["default_permissions"] == nil {
		settings["sandbox_mode"] = codexNoSandbox
	}
	if e.sandbox.ModelURL != "" {
		getTable(settings, "model_providers")[codexProvider] = table{"name": "OpenAI", "base_url": e.sandbox.ModelURL, "env_key": "OPENAI_API_KEY"}
		settings["model_provider"] = cmp.Or(settings["model_provider"], any(codexProvider))
	}
	if e.sandbox.Instructions != "" {
		userInstructions, _ := settings["developer_instructions"].(string)
		settings["developer_instructions"] = strings.TrimSpace(userInstructions + "\n\n" + e.sandbox.Instructions)
	}
	trustCodexWorkspace(e, getTable(settings, "projects"))
	// These requests go to hosts that the sandbox does not allow.
	settings["check_for_update_on_startup"] = false
	getTable(settings, "analytics")["enabled"] = false
	if settings["plugins"] == nil {
		getTable(settings, "features")["plugins"] = false
	}
	e.addSettingsFile(codexConfigFile, settings)
}

// trustCodexWorkspace replaces the trust prompt, whose answer Codex cannot save in the read-only config.toml. It trusts
// the workspace only if the user has not decided, and if that would load no configuration.
func trustCodexWorkspace(e *configExport, projects table) {
	dirs := ListProjectDirs(e.sandbox.Workspace)
	if slices.ContainsFunc(dirs, func(dir string) bool { return projects[dir] != nil }) {
		return
	}
	if path := filepath.Join(e.sandbox.Workspace, e.agent.ConfigDir, codexConfigFile); isRegularFile(path) {
		e.Warnings = append(e.Warnings, "Codex ignores "+path+" until you trust the project; start `codex` once on the host to do that")
		return
	}
	projects[e.sandbox.Workspace] = table{"trust_level": "trusted"}
}

// readCodexSettings returns the content of the user's file name, with the values replaced that fail in the sandbox.
func readCodexSettings(e *configExport, name string) table {
	path := filepath.Join(e.hostDir, name)
	settings := e.decodeSettings(openDocument(e.agent, path, 0))

	// The key of a trust entry starts with the path of the file that defines the hook.
	hooks, _ := settings["hooks"].(table)
	trustEntries, _ := hooks["state"].(table)
	for key, entry := range maps.Clone(trustEntries) {
		if suffix, ok := strings.CutPrefix(key, e.hostDir+string(filepath.Separator)); ok {
			trustEntries[filepath.Join(e.sandbox.Home, e.agent.ConfigDir, suffix)] = entry
		}
	}
	if e.sandbox.ModelURL != "" && settings["model_provider"] == "openai" {
		settings["model_provider"] = codexProvider
	}
	// Codex's own sandbox cannot be nested. Offing's replaces workspace-write, but not a stricter mode.
	switch mode := settings["sandbox_mode"]; {
	case mode == "workspace-write":
		settings["sandbox_mode"] = codexNoSandbox
	case name == codexConfigFile && (mode == "read-only" || settings["default_permissions"] != nil):
		e.Warnings = append(e.Warnings, "Codex cannot run commands with the permissions in "+path+
			", because its sandbox cannot be nested; to lift them, start it with --sandbox "+codexNoSandbox)
	}
	return settings
}

// readCodexLogin returns the API key that `codex login` stored, unless a variable has one, and the configured base URL.
func readCodexLogin(dir string, getenv func(string) string) (map[string]string, error) {
	readString := func(file, key string) string {
		return openDocument(&CodingAgent{}, filepath.Join(dir, file), 0).getString(keyPath{key})
	}
	return map[string]string{
		"OPENAI_API_KEY":  cmp.Or(getenv("CODEX_API_KEY"), getenv("OPENAI_API_KEY"), readString("auth.json", "OPENAI_API_KEY")),
		"OPENAI_BASE_URL": readString(codexConfigFile, "openai_base_url"),
	}, nil
}
