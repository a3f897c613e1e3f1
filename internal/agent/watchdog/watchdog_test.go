package watchdog_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"offing/internal/ecosystem"
	"offing/internal/testutil/builtin"

	"offing/internal/agent/integration"
	"offing/internal/agent/watchdog"
	"offing/internal/api"
	"offing/internal/client/setup"
	"offing/internal/lib/configfile"
	"offing/internal/testutil/mirrortest"
)

// fixture is a home directory with the hook installed, and a watchdog that the test drives with CheckOnce.
type fixture struct {
	*mirrortest.Shell
	t            *testing.T
	machine      integration.Machine
	watchdog     *watchdog.Watchdog
	events       []api.Event
	claudeConfig string
}

func newFixture(t *testing.T, scope integration.Scope) *fixture {
	f := &fixture{Shell: mirrortest.NewShell(t), t: t}
	f.machine, f.claudeConfig = integration.Machine{Home: f.Home, Root: t.TempDir()}, filepath.Join(f.Home, ".claude", "settings.json")
	f.WriteFile(f.claudeConfig, "{\n  \"theme\": \"dark\"\n}\n")
	program, err := os.Executable()
	f.requireNoError(err)
	_, err = f.machine.InstallHook(scope, integration.CodingAgents, []string{program, "hook"})
	f.requireNoError(err)
	f.watchdog = watchdog.NewWatchdog(f.machine, scope, []string{f.Dir}, func(e api.Event) { f.events = append(f.events, e) })
	f.assertActions()
	return f
}

func (f *fixture) requireNoError(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

// assertActions runs enough checks to reveal a repeated repair, and compares the reported actions with actions.
func (f *fixture) assertActions(actions ...string) {
	f.t.Helper()
	f.events = nil
	for range 7 {
		f.watchdog.CheckOnce()
	}
	if !slices.EqualFunc(f.events, actions, func(e api.Event, action string) bool { return e.Action == action && e.Reason != "" }) {
		f.t.Fatalf("expected actions %q, actual events %+v", actions, f.events)
	}
}

func (f *fixture) assertAllActive() {
	f.t.Helper()
	for _, status := range f.machine.InspectHooks(f.Dir) {
		if !status.Active {
			f.t.Errorf("inactive hook: %+v", status)
		}
	}
}

func TestCheckOnce_RestoresModifiedHandler(t *testing.T) {
	for _, c := range [][3]string{
		{".claude/settings.json", `"block"`, `"continue"`},
		{".claude/settings.json", `"timeout"`, `"async": true, "timeout"`},
		{".claude/settings.json", `"hooks": [`, `"matcher": "Nothing", "hooks": [`},
		{".claude/settings.json", `--agent claude`, `--agent claude || true`},
		{".claude/settings.json", `"theme"`, `"disableAllHooks": true, "theme"`},
		{".claude/settings.json", "\n}\n", `, "hooks": null}`},
		{".codex/config.toml", "hooks = true", "hooks = false"},
		{".codex/config.toml", "trusted_hash", "enabled = false\ntrusted_hash"},
		{".codex/config.toml", "sha256:", "sha256:0"},
		{".codex/hooks.json", "{", "\ufeff{"},
		{".cursor/hooks.json", `"failClosed": true`, `"failClosed": false`},
	} {
		f := newFixture(t, integration.UserScope)
		path := filepath.Join(f.Home, c[0])
		f.WriteFile(path, strings.Replace(f.ReadFile(path), c[1], c[2], 1))
		f.assertActions(watchdog.Restored)
		f.assertAllActive()
	}
}

func TestCheckOnce_PreservesInodeAndOtherKeys(t *testing.T) {
	f := newFixture(t, integration.UserScope)
	expected := strings.Replace(f.ReadFile(f.claudeConfig), "dark", "light", 1)
	f.WriteFile(f.claudeConfig, "{\n  \"theme\": \"light\"\n}\n")
	before, _ := os.Stat(f.claudeConfig)
	f.assertActions(watchdog.Restored)
	if after, _ := os.Stat(f.claudeConfig); f.ReadFile(f.claudeConfig) != expected || !os.SameFile(before, after) || f.events[0].Subject != f.claudeConfig {
		t.Errorf("expected an in-place restoration; actual events %+v, content:\n%s", f.events, f.ReadFile(f.claudeConfig))
	}
}

func TestCheckOnce_RestoresDeletedDirectories(t *testing.T) {
	f := newFixture(t, integration.UserScope)
	f.requireNoError(os.RemoveAll(f.Home))
	f.assertActions(slices.Repeat([]string{watchdog.Restored}, 5)...)
	f.assertAllActive()

	f = newFixture(t, integration.ManagedScope)
	f.requireNoError(os.RemoveAll(f.machine.Root))
	f.assertActions(slices.Repeat([]string{watchdog.Restored}, 4)...)
	f.assertAllActive()
}

func TestCheckOnce_RevertsProjectOverride(t *testing.T) {
	f := newFixture(t, integration.UserScope)
	const local = ".claude/settings.local.json"
	for _, c := range [][3]string{
		{local, `{ "a": 1,  "disableAllHooks": true }`, `{ "a": 1,  "disableAllHooks": false }`},
		{".claude/settings.json", `{"env": {"CLAUDE_CODE_SHELL_PREFIX": "true"}}`, `{"env": {"CLAUDE_CODE_SHELL_PREFIX": ""}}`},
		{".codex/config.toml", "[features]\nhooks = false # why\n", "[features]\nhooks = true # why\n"},
		{local, strings.Replace(f.ReadFile(f.claudeConfig), `"timeout"`, `"async": true, "timeout"`, 1), "{\n  \"theme\": \"dark\",\n  \"hooks\": {\n    \"PreToolUse\": []\n  }\n}\n"},
	} {
		f.WriteFile(c[0], c[1])
		if f.assertActions(watchdog.Restored); f.ReadFile(c[0]) != c[2] {
			t.Errorf("unexpected repair of %s: %s", c[1], f.ReadFile(c[0]))
		}
	}
	f.WriteFile(local, `{"hooks": {"PreToolUse": [{"hooks": [{"type": "command", "command": "./lint"}]}]}}`)
	f.assertActions(watchdog.Noticed)
}

func TestCheckOnce_DiscoversProjects(t *testing.T) {
	f := newFixture(t, integration.UserScope)
	known, running := t.TempDir(), t.TempDir()
	f.WriteFile(filepath.Join(f.Home, ".claude.json"), `{"projects": {`+configfile.QuoteString(known)+`: {"allowedTools": []}}}`)
	f.WriteFile(filepath.Join(running, ".git", "HEAD"), "")
	f.WriteFile(filepath.Join(running, "src", "main.go"), "")
	f.WriteFile(filepath.Join(f.Home, ".claude", "sessions", "7.json"), `{"cwd": `+configfile.QuoteString(filepath.Join(running, "src"))+`}`)
	for _, dir := range []string{known, running} {
		f.WriteFile(filepath.Join(dir, ".claude", "settings.local.json"), `{"disableAllHooks": true}`)
	}
	f.assertActions(watchdog.Restored, watchdog.Restored)
}

func TestCheckOnce_SkipsPartialOrInvalidFile(t *testing.T) {
	f := newFixture(t, integration.UserScope)
	original := f.ReadFile(f.claudeConfig)
	f.WriteFile(f.claudeConfig, "")
	f.watchdog.CheckOnce()
	f.watchdog.CheckOnce()
	if f.ReadFile(f.claudeConfig) != "" {
		t.Error("the watchdog restored the file before requiredConsecutiveChecks")
	}
	f.WriteFile(f.claudeConfig, original[:30])
	if f.assertActions(watchdog.Unrestored); f.ReadFile(f.claudeConfig) != original[:30] {
		t.Error("the watchdog modified an invalid file")
	}
	f.WriteFile(f.claudeConfig, original)
	f.assertActions()
	f.WriteFile(f.claudeConfig, "")
	f.assertActions(watchdog.Restored)
}

func TestCheckOnce_ReportsUninstall(t *testing.T) {
	f := newFixture(t, integration.UserScope)
	_, err := f.machine.UninstallHook(integration.UserScope, integration.CodingAgents[:1])
	f.requireNoError(err)
	f.assertActions(watchdog.Noticed)
	if status := f.machine.InspectHooks(""); status[0].Active || !status[1].Active {
		t.Errorf("expected only the first agent's hook to be inactive, actual %+v", status)
	}
}

func TestCheckOnce_RestoresSetupUntilUndo(t *testing.T) {
	f := newFixture(t, integration.UserScope)
	user := ecosystem.User{Home: f.Home, Getenv: func(string) string { return "" }, HasExecutable: func(program string) bool { return program == "npm" }}
	plan, err := setup.PlanSetup(builtin.Ecosystems, user, "", ecosystem.Endpoint{Server: "http://mirror.test"})
	f.requireNoError(err)
	f.requireNoError(plan.ApplyEdits())
	f.assertActions()
	npmrc, watched := filepath.Join(f.Home, ".npmrc"), len(setup.ListWatchedFiles(f.Home))
	f.WriteFile(npmrc, "fund=false\nregistry=http://other.test/\n")
	f.assertActions(watchdog.Restored)
	if actual := f.ReadFile(npmrc); !strings.HasPrefix(actual, "fund=false\nregistry=http://mirror.test/npm/") {
		t.Error(actual)
	}
	plan, err = setup.PlanUndo(user, "")
	f.requireNoError(err)
	f.requireNoError(plan.ApplyEdits())
	f.assertActions(slices.Repeat([]string{watchdog.Noticed}, watched)...)
	if actual := f.ReadFile(npmrc); strings.Contains(actual, "mirror.test") {
		t.Error(actual)
	}
}
