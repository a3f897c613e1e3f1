//go:build linux

package session_test

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	"offing/internal/api"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
)

const downloadScript = `curl -sSf $OFFING_SERVER/npm/lib/-/lib-1.0.0.tgz >/dev/null`

func TestRun_UsesMirrorThatSetupSaved(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "npm")
	m := mirrortest.New(t)
	addNpmUpstream(m)
	m.Start("rings.team = {}")
	mirrorURL, err := url.Parse(m.URL)
	assertNoError(t, err)
	frontend := startServer(t, httputil.NewSingleHostReverseProxy(mirrorURL))
	f := newFixture(t)
	f.writeFile("package.json", `{"name": "app"}`)
	f.runOnHost(fmt.Sprintf("echo %s | %s setup --server %s --token-stdin", m.CreateToken("ada", "team"), f.offing, frontend.URL))
	f.runOnHost(fmt.Sprintf("OFFING_TOKEN=%s %s block npm:lib --reason wormy", mirrortest.AdminToken, f.offing))

	output := f.runInSandbox(`fails "npm install lib"; fails "` + downloadScript + `"; test ! -e node_modules/lib`)
	texttest.AssertContains(t, output, "wormy")
	assertLogged(t, getSessionEvents(t, m, parseSessionID(t, output)), api.EventRun, "", "npm install lib")

	frontend.Close()
	actual := f.runOffing("--", "touch", "started")
	texttest.AssertContains(t, actual.Output, "no mirror answers", "--server")
	f.runOnHost("test ! -e started")
	texttest.AssertContains(t, f.runInSandbox("true", "--osv", "off"), "selects the embedded mirror")
}

func TestRun_UsesMirrorOfInstalledHook(t *testing.T) {
	t.Parallel()
	m := mirrortest.New(t)
	addNpmUpstream(m)
	m.Start("")
	f := newFixture(t)
	f.runOnHost(f.offing + " hook install --only claude --server " + m.URL)
	assertLogged(t, getSessionEvents(t, m, parseSessionID(t, f.runInSandbox("true"))), api.EventRun, "", "true")
}

func TestRun_MergesHookRules(t *testing.T) {
	t.Parallel()
	m := mirrortest.New(t)
	addNpmUpstream(m)
	m.Start(`rings.agents = {}
		rings.outsiders.parent = "agents"
		rings.builders = {}
		hook.rules.shared = { command = "mailer send", ring = "agents", reason = "from the mirror" }
		hook.rules.builders = { command = "compiler", ring = "builders" }`)
	f := newMirrorFixture(t, m)
	f.addEnv("OFFING_TOKEN=" + m.CreateToken("ada", "outsiders"))
	installed := f.writeFile("installed.toml", `rings.laptop = {}
		rings.other = {}
		hook.rules.shared = { command = "printer", ring = "laptop", reason = "from the installed hook" }
		hook.rules.other = { command = "scanner", ring = "other" }`)
	f.runOnHost(f.offing + " hook install --only cursor --ring laptop --config " + installed)
	own := f.writeFile("~/run.toml", `hook.rules.shared = { command = "dialer", reason = "from the run" }`)

	output := f.runInSandbox(`for command in "mailer send" printer dialer; do fails "offing hook test '$command'"; done
		offing hook test compiler; offing hook test scanner; fails "echo >>installed.toml"`, "--config", own)
	texttest.AssertContains(t, output, "from the mirror", "from the installed hook", "from the run")

	f.writeFile("installed.toml", "hook.rules.invalid = {}")
	texttest.AssertContains(t, f.runOffing("--", "true").Output, "load the rules of the hook", "hook.rules.invalid")
}

func TestRun_AdaptsBuiltinVerdicts(t *testing.T) {
	t.Parallel()
	m := mirrortest.New(t)
	addNpmUpstream(m)
	m.Start(`hook.verdicts.url-install = "deny"`)
	f := newMirrorFixture(t, m)
	const script = `offing hook test "python3 -c 'import subprocess'"; fails "offing hook test 'npm install owner/repo'"
		fails "offing hook test 'offing thaw'"; `
	f.runInSandbox(script + `offing hook test "npm install widget --registry https://other.test"`)
	f.runInSandbox(script+`fails "offing hook test 'npm install widget --registry https://other.test'"`, "--allow", "other.test")
}

func TestRun_HookRulesUnavailable(t *testing.T) {
	t.Parallel()
	_, m := newDefaultFixture(t)
	mirrorURL, err := url.Parse(m.URL)
	assertNoError(t, err)
	for status, expectedCode := range map[int]int{http.StatusNotFound: 0, http.StatusServiceUnavailable: 2} {
		mux := http.NewServeMux()
		mux.Handle("/", httputil.NewSingleHostReverseProxy(mirrorURL))
		mux.HandleFunc(api.Root+api.HookConfigPath, func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, fmt.Sprintf(`{"status": %d, "error": "failure"}`, status), status)
		})
		actual := newFixture(t).runOffing("--server", startServer(t, mux).URL, "--", "true")
		if actual.Code != expectedCode || !strings.Contains(actual.Output, "hook rules") {
			t.Errorf("HTTP status %d: exit status = %d, expected %d:\n%s", status, actual.Code, expectedCode, actual.Output)
		}
	}
}

// The command ignores SIGTERM and never exits, so the run ends only if it is killed.
func TestRun_EndsWhenTokenIsRevoked(t *testing.T) {
	t.Parallel()
	for _, target := range []string{"ada", "ada/$OFFING_RUN"} {
		t.Run(target, func(t *testing.T) {
			t.Parallel()
			f, m := newDefaultFixture(t)
			f.addEnv("OFFING_TOKEN=" + m.CreateToken("ada", "default"))
			cmd := f.newCommand(f.offing, "run", "--", "sh", "-c", `trap '' TERM; printf %s `+target+` >name; touch ready; sleep 1000`)
			var output bytes.Buffer
			cmd.Stderr = &output
			assertNoError(t, cmd.Start())
			f.waitForFile("ready")
			_, err := m.NewAPIClient(mirrortest.AdminToken).RevokeToken(t.Context(), api.Revocation{ID: f.readFile("name"), Reason: "test"})
			assertNoError(t, err)
			if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != 2 {
				t.Errorf("exit state = %v, expected status 2", cmd.ProcessState)
			}
			texttest.AssertContains(t, output.String(), "token was revoked")
		})
	}
}

func TestRun_SharesUserConfigWithoutCredentials(t *testing.T) {
	t.Parallel()
	f, _ := newDefaultFixture(t)
	f.addEnv("ANTHROPIC_API_KEY=host-secret")
	f.runInSandbox("mkdir -p ~/.claude/skills; echo earlier >~/.claude/skills/note")
	for name, content := range map[string]string{
		"~/.claude/settings.json": `{"apiKeyHelper": "echo host-secret", "env": {"DATABASE": "host-secret", "BASH_MAX_TIMEOUT_MS": "9000"},
			"permissions": {"allow": ["Bash(curl -H 'Authorization: Bearer host-secret')"], "deny": ["Bash(gh auth token:*)"]},
			"hooks": {"Stop": [{"hooks": [{"type": "command", "command": ". ~/variables.sh; ~/tools/notify --token host-secret <~/input"}]}]}}`,
		"~/.claude/.credentials.json": "host-secret", "~/.claude/history.jsonl": "host-secret", "~/variables.sh": "host-secret",
		"~/.claude/CLAUDE.md": "@~/notes/style.md", "~/notes/style.md": "imported text", "~/notes/diary.md": "host-secret",
		"~/.claude/skills/plain/SKILL.md": "plain skill", "~/.claude/skills/plain/.env": "host-secret",
		"~/dotfiles/linked/SKILL.md": "linked skill", "~/dotfiles/linked/scripts/token.json": "host-secret",
		"~/tools/notify": "#!/bin/sh\necho notifier ran", "~/CLAUDE.md": "inherited text",
		"~/.codex/auth.json": "host-secret", "~/.codex/AGENTS.md": "codex text",
		"~/.codex/config.toml": "model = 'custom'\nmcp_servers.db.env.URL = 'host-secret'\nmodel_providers.own.experimental_bearer_token = 'host-secret'",
	} {
		f.writeFile(name, content)
	}
	f.runOnHost("ln -s ../../dotfiles/linked ~/.claude/skills/linked; ln -s ~/notes/diary.md ~/.claude/skills/plain/diary.md")

	output := f.runInSandbox(`cat ~/.claude/settings.json ~/.claude/skills/*/SKILL.md ~/notes/style.md ../CLAUDE.md ~/.codex/config.toml ~/.codex/AGENTS.md
		cat ~/.claude/skills.replaced-*/note; ~/tools/notify
		grep -Rs host-secre[t] ~ `+f.home+` || true
		for path in ~/.claude/CLAUDE.md ~/.claude/settings.json ~/.claude/skills/plain/SKILL.md ~/.claude/skills/new ~/.codex/config.toml ~/tools/notify; do
			fails "echo >>$path"
		done
		fails "rm ~/.claude/skills"; fails "mv ~/.claude ~/moved"`, "--route", "anthropic")
	texttest.AssertContains(t, output, "Bash(gh auth token:*)", "BASH_MAX_TIMEOUT_MS", "plain skill", "linked skill", "imported text", "inherited text",
		"custom", "codex text", "earlier", "notifier ran", "it sources ~/variables.sh", "its secret is masked")
	texttest.AssertNotContains(t, output, "host-secret")
}
