package integration

import (
	"encoding/json/v2"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"offing/internal/lib/configfile"
)

// claudeStateFile is where Claude Code stores the answers to its prompts. It is relative to the home directory.
const claudeStateFile = ".claude.json"

func exportClaudeSettings(e *configExport, settings table) {
	if env, ok := settings["env"].(table); ok {
		maps.DeleteFunc(env, func(name string, value any) bool { return !isClaudeOption(name, fmt.Sprint(value)) })
	}
	// In the sandbox "~" is another directory, so a restriction on the workspace also needs the host's spelling.
	permissions, _ := settings["permissions"].(table)
	for _, key := range []string{"deny", "ask"} {
		rules, _ := permissions[key].([]any)
		for _, rule := range rules {
			if tool, path, ok := strings.Cut(fmt.Sprint(rule), "(~/"); ok && tool != ShellTool {
				permissions[key] = append(permissions[key].([]any), tool+"(/"+e.hostHome+"/"+path)
			}
		}
	}
}

// isClaudeOption reports whether a variable in the "env" setting is a model name, a number or a flag. Any other
// variable could be a credential, or select a server that the sandbox cannot reach.
func isClaudeOption(name, value string) bool {
	if strings.HasPrefix(name, "CLAUDE_CODE_USE_") {
		return false
	}
	_, numberErr := strconv.ParseUint(value, 10, 24)
	return numberErr == nil || value == "true" || value == "false" || strings.HasSuffix(name, "_MODEL")
}

// claudeConfigChangeHook makes Claude Code keep the project settings that it loaded when it started.
const claudeConfigChangeHook = `{"matcher":"project_settings|local_settings","hooks":[{"type":"command",` +
	`"command":"echo 'offing run does not apply changes to the settings of the project' >&2; exit 2"}]}`

func addClaudeSandboxPolicy(f *configDocument) {
	f.appendElement(getEventKey("ConfigChange"), claudeConfigChangeHook)
	// The preflight request goes to the vendor's site, which the sandbox does not allow. The egress allowlist applies.
	f.setValue(keyPath{"skipWebFetchPreflight"}, "true")
}

// prepareClaudeState skips the onboarding, which needs the vendor's site, and the prompt to approve the dummy key,
// whose default answer is no. The workspace is trusted if it is trusted on the host.
func prepareClaudeState(f *configDocument, sandbox Sandbox, dir string) {
	f.requireValue(keyPath{"hasCompletedOnboarding"}, "true")
	const keySuffixLength = 20
	suffix := configfile.QuoteString(sandbox.DummyKey[max(0, len(sandbox.DummyKey)-keySuffixLength):])
	f.requireValue(keyPath{"customApiKeyResponses"}, `{"approved":[`+suffix+`],"rejected":[]}`)

	trustKey := keyPath{"projects", sandbox.Workspace, "hasTrustDialogAccepted"}
	if f.getJSON(trustKey) == "true" {
		return
	}
	var hostState struct {
		Projects map[string]struct {
			IsTrusted bool `json:"hasTrustDialogAccepted"`
		} `json:"projects"`
	}
	for _, path := range listClaudeStateFiles(dir) {
		data, _ := readFile(path)
		_ = json.Unmarshal(data, &hostState) // A missing or invalid file trusts nothing.
	}
	for _, project := range ListProjectDirs(sandbox.Workspace) {
		if hostState.Projects[project].IsTrusted {
			f.requireValue(trustKey, "true")
		}
	}
}

// listClaudeStateFiles returns the possible paths of claudeStateFile, given the user's configuration directory.
func listClaudeStateFiles(dir string) []string {
	return []string{dir + ".json", filepath.Join(dir, claudeStateFile)}
}

// readClaudeLogin follows Claude Code's precedence: the "env" setting, the environment, and then the result of /login.
func readClaudeLogin(dir string, getenv func(string) string) (map[string]string, error) {
	keyVariables := []string{"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"}
	variables, settings := map[string]string{}, openDocument(&CodingAgent{}, filepath.Join(dir, "settings.json"), 0)
	for _, name := range append(keyVariables, "ANTHROPIC_BASE_URL") {
		variables[name] = settings.getString(keyPath{"env", name})
	}
	if slices.ContainsFunc(keyVariables, func(name string) bool { return variables[name]+getenv(name) != "" }) {
		return variables, nil
	}
	var login struct {
		APIKey       string `json:"primaryApiKey"`
		Subscription struct {
			Token           string  `json:"accessToken"`
			ExpiresAtMillis float64 `json:"expiresAt"`
		} `json:"claudeAiOauth"`
	}
	for _, path := range append([]string{filepath.Join(dir, ".credentials.json")}, listClaudeStateFiles(dir)...) {
		if data, _ := readFile(path); login.Subscription.Token == "" {
			_ = json.Unmarshal(data, &login) // A missing or invalid file has no login.
		}
	}
	if expiry := int64(login.Subscription.ExpiresAtMillis); expiry != 0 && time.UnixMilli(expiry).Before(time.Now()) {
		// A refresh would invalidate the refresh token that Claude Code has stored.
		return variables, errors.New("the subscription login has expired; start `claude` on the host to renew it")
	}
	variables["ANTHROPIC_API_KEY"], variables["CLAUDE_CODE_OAUTH_TOKEN"] = login.APIKey, login.Subscription.Token
	return variables, nil
}
