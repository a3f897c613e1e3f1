// These tests use the Linux paths of the managed configuration.

//go:build linux

package integration_test

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"offing/internal/agent/integration"
	"offing/internal/testutil/testtool"
)

// fixture is a Machine in a temporary directory. File names are relative to Machine.Root.
type fixture struct {
	integration.Machine
	t       *testing.T
	command []string
}

func newFixture(t *testing.T, files map[string]string) *fixture {
	root := t.TempDir()
	f := &fixture{integration.Machine{Home: filepath.Join(root, "home"), Root: root}, t, []string{filepath.Join(t.TempDir(), "it's $here", "offing"), "hook"}}
	f.requireNoError(os.MkdirAll(filepath.Dir(f.command[0]), 0o755))
	f.requireNoError(os.WriteFile(f.command[0], []byte("#!/bin/sh\nprintf '%s|' \"$@\"\n"), 0o755))
	for name, text := range files {
		f.writeFile(name, text)
	}
	return f
}

func (f *fixture) requireNoError(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f *fixture) getPath(name string) string { return filepath.Join(f.Root, name) }

func (f *fixture) writeFile(name, text string) {
	f.requireNoError(os.MkdirAll(filepath.Dir(f.getPath(name)), 0o755))
	f.requireNoError(os.WriteFile(f.getPath(name), []byte(text), 0o644))
}

// readFiles returns the content of every file except the install record, by name.
func (f *fixture) readFiles() map[string]string {
	files, top := map[string]string{}, os.DirFS(f.Root)
	f.requireNoError(fs.WalkDir(top, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || entry.Name() == "hook-install.json" {
			return err
		}
		data, err := fs.ReadFile(top, name)
		files[name] = string(data)
		return err
	}))
	return files
}

func (f *fixture) installHook(scope integration.Scope) []integration.Change {
	f.t.Helper()
	changes, err := f.InstallHook(scope, integration.CodingAgents, f.command)
	f.requireNoError(err)
	return changes
}

func (f *fixture) uninstallHook(scope integration.Scope) []integration.Change {
	f.t.Helper()
	changes, err := f.UninstallHook(scope, integration.CodingAgents)
	f.requireNoError(err)
	return changes
}

func (f *fixture) listInactiveReasons() (reasons []string) {
	for _, status := range f.InspectHooks(f.getPath("project")) {
		if !status.Active {
			reasons = append(reasons, status.Reason)
		}
	}
	return reasons
}

// assertRoundTrip checks that installation activates the hook, that it is idempotent, and that uninstallation restores
// every byte.
func (f *fixture) assertRoundTrip(scope integration.Scope) {
	f.t.Helper()
	before := f.readFiles()
	if len(f.listInactiveReasons()) != 3 || len(f.installHook(scope)) < 3 || f.listInactiveReasons() != nil {
		f.t.Fatalf("inactive hooks after installation: %q\nfiles: %q", f.listInactiveReasons(), f.readFiles())
	}
	if again := f.installHook(scope); again != nil {
		f.t.Errorf("the second installation was not a no-op: %s", again[0].FormatProblems())
	}
	f.uninstallHook(scope)
	if diff := cmp.Diff(before, f.readFiles()); diff != "" || f.uninstallHook(scope) != nil {
		f.t.Errorf("files differ after uninstallation (-expected +actual):\n%s", diff)
	}
}

const (
	claudeFile = "home/.claude/settings.json"
	codexHooks = "home/.codex/hooks.json"
	codexFile  = "home/.codex/config.toml"
	cursorFile = "home/.cursor/hooks.json"
	policyFile = "etc/claude-code/managed-settings.json"
	codexRules = "etc/codex/requirements.toml"

	thirdPartyHooks = `{
	"big": 12345678901234567890.0,
	"hooks": {
		"PreToolUse": [
			{ "matcher": "Bash", "hooks": [{"type": "command", "command": "echo offing hook \u00e9"}] }
		]
	}
}
`
)

func TestInstall_RoundTrip(t *testing.T) {
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(thirdPartyHooks)
	for name, files := range map[string]map[string]string{
		"no files": nil,
		"other hooks": {claudeFile: thirdPartyHooks, codexHooks: thirdPartyHooks, codexFile: "# mine\nmodel = 'x' # this one\n\n[tui]\nmouse = true\n",
			cursorFile: `{"version":1,"hooks":{"preToolUse":[{"command":"./audit"}]}}`},
		"hooks disabled": {claudeFile: `{ "disableAllHooks": true, "env": { "CLAUDE_CODE_SHELL_PREFIX": "log" } }`, codexFile: "[features]\nhooks = false\n"},
		"crlf and bom":   {claudeFile: "\ufeff" + strings.ReplaceAll(thirdPartyHooks, "\n", "\r\n"), codexFile: "model = 'x'\r\n"},
		"utf-16":         {claudeFile: utf16},
	} {
		t.Run(name, func(t *testing.T) { newFixture(t, files).assertRoundTrip(integration.UserScope) })
	}
}

func TestInstall_RoundTripOfArbitraryJSON(t *testing.T) {
	f := newFixture(t, nil)
	value := rapid.OneOf(rapid.String().AsAny(), rapid.Int().AsAny(), rapid.SliceOf(rapid.Bool()).AsAny(), rapid.MapOf(rapid.String(), rapid.Int()).AsAny())
	rapid.Check(t, func(t *rapid.T) {
		layout := rapid.SampledFrom([]json.Options{jsontext.Multiline(false), jsontext.SpaceAfterComma(true), jsontext.WithIndent("\t"), jsontext.WithIndent("    ")})
		text, err := json.Marshal(rapid.MapOfN(rapid.StringMatching(`x.*`), value, 0, 4).Draw(t, "settings"), layout.Draw(t, "layout"), json.Deterministic(true))
		f.requireNoError(err)
		f.writeFile(claudeFile, string(text))
		_, installErr := f.InstallHook(integration.UserScope, integration.CodingAgents[:1], f.command)
		installed := f.readFiles()[claudeFile]
		f.uninstallHook(integration.UserScope)
		if installErr != nil || !jsontext.Value(installed).IsValid() || !strings.Contains(installed, "onFailure") || f.readFiles()[claudeFile] != string(text) {
			t.Fatalf("error: %v\nafter installation: %s\nafter uninstallation: %s", installErr, installed, f.readFiles()[claudeFile])
		}
	})
}

func TestInstall_HandlerFailsClosedAndIsShellQuoted(t *testing.T) {
	f := newFixture(t, nil)
	f.command = append(f.command, "--config", `/a "b"/$(c); d's.toml`)
	f.installHook(integration.UserScope)
	var claude struct {
		Hooks map[string][]struct {
			Hooks []struct{ Command, OnFailure string }
		}
	}
	f.requireNoError(json.Unmarshal([]byte(f.readFiles()[claudeFile]), &claude, json.MatchCaseInsensitiveNames(true)))
	handler := claude.Hooks["PreToolUse"][0].Hooks[0]
	actual, err := exec.Command(testtool.RequireProgram(t, "sh"), "-c", handler.Command).Output()
	if err != nil || string(actual) != `hook|--agent|claude|--config|/a "b"/$(c); d's.toml|` || handler.OnFailure != "block" {
		t.Errorf("handler %+v received the arguments %q, error: %v", handler, actual, err)
	}
	if cursor := f.readFiles()[cursorFile]; strings.Count(cursor, `"failClosed": true`) != 3 || !strings.Contains(cursor, `"version": 1`) {
		t.Error(cursor)
	}
}

func TestInstall_ReinstallReplacesHandler(t *testing.T) {
	for _, scope := range []integration.Scope{integration.UserScope, integration.ManagedScope} {
		f := newFixture(t, nil)
		f.command = append(f.command, "--ring", "first")
		f.installHook(scope)
		f.command[3] = "second"
		f.installHook(scope)
		if all := strings.Join(slices.Collect(maps.Values(f.readFiles())), ""); strings.Contains(all, "first") || strings.Count(all, "--ring second") != 5 || f.listInactiveReasons() != nil {
			t.Errorf("expected 5 active handlers with the new command line; inactive: %q\nfiles: %s", f.listInactiveReasons(), all)
		}
		if f.uninstallHook(scope); len(f.readFiles()) > 0 {
			t.Errorf("files remain after uninstallation: %q", f.readFiles())
		}
	}
}

func TestInstall_InvalidFileAbortsAllEdits(t *testing.T) {
	for _, c := range [][3]string{
		{claudeFile, "{\n\"a\": ", "line 2"},
		{claudeFile, "// mine\n{}", "comment"},
		{claudeFile, "[]", "not a JSON object"},
		{claudeFile, `{"hooks": "all"}`, "hooks must have the form {}"},
		{codexHooks, `{"hooks": {}, "hooks": {}}`, "duplicate key"},
		{codexFile, "\nmodel =", "line 2"},
	} {
		files := map[string]string{c[0]: c[1]}
		f := newFixture(t, files)
		_, err := f.InstallHook(integration.UserScope, integration.CodingAgents, f.command)
		if !errors.Is(err, integration.ErrInvalidConfig) || !strings.Contains(err.Error(), c[2]) || !maps.Equal(files, f.readFiles()) {
			t.Errorf("case %q: actual error %v", c, err)
		}
	}
}

func TestInstall_PreservesSymlinkAndMode(t *testing.T) {
	f := newFixture(t, map[string]string{"dotfiles/claude.json": thirdPartyHooks, "home/.claude/notes": ""})
	f.requireNoError(os.Symlink(f.getPath("dotfiles/claude.json"), f.getPath(claudeFile)))
	f.requireNoError(os.Chmod(f.getPath(claudeFile), 0o440))
	f.installHook(integration.UserScope)
	info, err := os.Stat(f.getPath(claudeFile))
	if err != nil || info.Mode() != 0o440 || !strings.Contains(f.readFiles()["dotfiles/claude.json"], "onFailure") {
		t.Errorf("expected the symlink target to be edited and keep mode 0440; actual %v, error: %v", info, err)
	}
}

// The expected hash is the one that Codex 0.177 lists for this handler.
func TestInstall_CodexTrustKeyUsesHandlerIndex(t *testing.T) {
	f := newFixture(t, map[string]string{codexHooks: "\ufeff" + thirdPartyHooks})
	f.command[0] = "/x/offing"
	f.installHook(integration.UserScope)
	for _, expected := range []string{f.getPath(codexHooks) + ":pre_tool_use:1:0", "sha256:07f646ff5e7eb8d362da6dc58e3298302bc129aa830e5b7c7f9bcbab60ee228a"} {
		if !strings.Contains(f.readFiles()[codexFile], expected) {
			t.Errorf("expected %s in %s", expected, f.readFiles()[codexFile])
		}
	}
	f.writeFile(codexHooks, strings.Replace(f.readFiles()[codexHooks], "\n\t\t]\n", `, {"hooks": [{"command": "later"}]}]`, 1))
	f.uninstallHook(integration.UserScope)
	var remaining struct{ Hooks map[string][]jsontext.Value }
	f.requireNoError(json.Unmarshal([]byte(f.readFiles()[codexHooks]), &remaining, json.MatchCaseInsensitiveNames(true)))
	if groups := remaining.Hooks["PreToolUse"]; len(groups) != 3 || strings.Contains(string(groups[1]), "offing") {
		t.Errorf("the index of a later group changed, which invalidates its trust entry: %s", groups)
	}
}

func TestInspect_ReportsInactiveReason(t *testing.T) {
	for _, c := range [][3]string{
		{"project/.claude/settings.local.json", `{"disableAllHooks": true}`, "settings.local.json: disableAllHooks is true"},
		{"project/.codex/config.toml", "x = nan\nfeatures.hooks = false", "features.hooks is false"},
		{"project/.claude/settings.json", strings.Repeat("[", 1<<20), "brackets"},
		{"project/.claude/settings.json", strings.Repeat(" ", 16<<20+1), "exceeds 16 MiB"},
		{codexFile, "features.hooks = true", "does not trust"},
		{cursorFile, "{", "not valid JSON"},
		{claudeFile, "{}", "is not in"},
		{"etc/claude-code/managed-settings.d/a.json", `{"allowManagedHooksOnly": true}`, "a user's hooks do not run"},
		{codexRules, "allow_managed_hooks_only = true", "a user's hooks do not run"},
	} {
		f := newFixture(t, nil)
		f.installHook(integration.UserScope)
		f.writeFile(c[0], c[1])
		if reasons := f.listInactiveReasons(); len(reasons) != 1 || !strings.Contains(reasons[0], c[2]) {
			t.Errorf("case %.80q: actual reasons %q", c, reasons)
		}
		if f.installHook(integration.ManagedScope); f.listInactiveReasons() != nil {
			t.Errorf("case %q deactivates the managed hook: %q", c, f.listInactiveReasons())
		}
	}
	f := newFixture(t, map[string]string{"project/.claude/settings.json": thirdPartyHooks})
	f.installHook(integration.UserScope)
	if status := f.InspectHooks(f.getPath("project"))[0]; !status.Active || len(status.Warnings) != 1 {
		t.Errorf("expected an active hook and one warning about the project's hook, actual %+v", status)
	}
	f.requireNoError(os.Remove(f.command[0]))
	if reasons := f.listInactiveReasons(); len(reasons) != 3 || !strings.Contains(reasons[0], "is not executable") {
		t.Errorf("expected 3 inactive hooks without the executable, actual %q", reasons)
	}
}

func buildAdminPolicy() map[string]string {
	return map[string]string{
		policyFile: `{"permissions": {"deny": ["WebFetch"]}}`,
		"etc/claude-code/managed-settings.d/10-off.json": `{"disableAllHooks": true}`,
		"etc/claude-code/CLAUDE.md":                      "Be kind.",
		codexRules:                                       "# Ours.\nallowed_approval_policies = ['never']\n\n[[hooks.PreToolUse]]\n[[hooks.PreToolUse.hooks]]\ntype = 'command'\ncommand = 'audit'\n",
	}
}

func TestInstall_ManagedRoundTrip(t *testing.T) {
	newFixture(t, nil).assertRoundTrip(integration.ManagedScope)
	newFixture(t, buildAdminPolicy()).assertRoundTrip(integration.ManagedScope)
}

func TestBuildManagedFiles_PreservesAdminPolicy(t *testing.T) {
	inline := buildAdminPolicy()
	inline[codexRules] = "allowed_approval_policies = ['never']\nfeatures = {hooks = false}\nhooks = {PreToolUse = [{hooks = [{command = 'audit'}, {command = '/old/offing hook'}]}]}\n"
	inline["etc/cursor/hooks.json"] = "broken"
	for _, policy := range []map[string]string{buildAdminPolicy(), inline} {
		f := newFixture(t, policy)
		files := f.BuildManagedFiles(f.command...)
		if !maps.Equal(policy, f.readFiles()) {
			t.Error("BuildManagedFiles modified files on disk")
		}
		sandbox := newFixture(t, nil)
		sandbox.InSandbox = true
		for path, data := range files {
			sandbox.writeFile(strings.TrimPrefix(path, f.Root), string(data))
		}
		all := strings.Join(slices.Collect(maps.Values(sandbox.readFiles())), "")
		for _, expected := range []string{"WebFetch", "Be kind.", "never", "audit"} {
			if !strings.Contains(all, expected) || sandbox.listInactiveReasons() != nil {
				t.Fatalf("expected %s and active hooks; inactive: %q\n%s", expected, sandbox.listInactiveReasons(), all)
			}
		}
	}
}

func TestIsConfigFile_MatchesAgentFiles(t *testing.T) {
	t.Setenv("CODEX_HOME", "/srv/cx")
	for _, path := range []string{".claude/settings.json", "/p/.Claude/x/../settings.local.json", "~/.codex/config.toml", "/srv/cx/hooks.json",
		"/etc/codex/requirements.toml", "/etc/claude-code/managed-settings.d/a.json", `C:\ProgramData\Cursor\hooks.json`, "/h/.cursor/hooks.json",
		integration.Machine{Home: "/h"}.GetRecordPath(integration.UserScope)} {
		if !integration.IsConfigFile(path) {
			t.Errorf("IsConfigFile(%q) = false, expected true", path)
		}
	}
	for _, path := range []string{"", "/", "settings.json", ".vscode/settings.json", ".claude/skills/a/settings.json", "src/codex/config.toml", "cmd/offing/hook.go"} {
		if integration.IsConfigFile(path) {
			t.Errorf("IsConfigFile(%q) = true, expected false", path)
		}
	}
}

func TestReadRecord_RejectsUnknownAgent(t *testing.T) {
	f := newFixture(t, map[string]string{"home/.local/state/offing/hook-install.json": `{"hooks": [{"agent": "other"}]}`})
	if _, err := f.ReadRecord(integration.UserScope); err == nil || !strings.Contains(err.Error(), `unknown agent "other"`) {
		t.Errorf("expected an error that names the agent, actual %v", err)
	}
}
