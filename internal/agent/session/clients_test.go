//go:build linux

package session_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakemodel"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
)

func getSessionEvents(t *testing.T, m *mirrortest.Mirror, id string) []api.Event {
	t.Helper()
	events, err := m.NewAPIClient(mirrortest.AdminToken).ListEvents(t.Context(), api.EventFilter{Session: id})
	assertNoError(t, err)
	return events
}

func assertLogged(t *testing.T, events []api.Event, kind api.EventKind, verdict, subject string) {
	t.Helper()
	if !slices.ContainsFunc(events, func(e api.Event) bool {
		return e.Kind == kind && (verdict == "" || e.Verdict == verdict) && strings.Contains(e.Subject+e.Package, subject)
	}) {
		t.Errorf("no %s event with verdict %q and subject %q in: %+v", kind, verdict, subject, events)
	}
}

// installRust links this machine's Rust toolchain into the fixture's home directory, in rustup's layout.
func (f *fixture) installRust() {
	output, err := exec.Command(testtool.RequireProgram(f.t, "rustc"), "--print", "sysroot").Output()
	assertNoError(f.t, err)
	sysroot := strings.TrimSpace(string(output))
	rustup, err := exec.LookPath("rustup")
	if err != nil {
		f.addEnv("PATH=" + sysroot + "/bin:" + os.Getenv("PATH"))
		return
	}
	toolchain := f.resolvePath("~/.rustup/toolchains/test")
	libraries, _ := filepath.Glob(sysroot + "/lib/*.so*")
	host, _ := filepath.Glob(sysroot + "/lib/rustlib/*-linux-gnu")
	for _, path := range slices.Concat(libraries, host, []string{sysroot + "/bin/cargo", sysroot + "/bin/rustc"}) {
		f.linkOrCopy(path, toolchain+strings.TrimPrefix(path, sysroot))
	}
	f.writeFile("~/.rustup/settings.toml", "version = \"12\"\ndefault_toolchain = \"test\"\n")
	for _, name := range []string{"cargo", "rustc"} {
		f.linkOrCopy(rustup, f.resolvePath("~/.cargo/bin/"+name))
	}
}

// The mirror requires a token, its public_url does not resolve, and no client is configured beforehand.
func TestRun_RealClientsInstall(t *testing.T) {
	t.Parallel()
	m := mirrortest.New(t)
	addNpmUpstream(m, fakenpm.Release{Name: "recent", Version: "2.0.0", Published: time.Now()},
		fakenpm.Release{Name: "lib", Version: "2.0.0", Published: time.Now()})
	pypi, crates := fakepypi.New(), fakecrates.New()
	pypi.PublishFile(fakepypi.File{Project: "py-lib", Version: "1.0.0", Published: getOldPublishTime()})
	crates.PublishCrate(fakecrates.Crate{Name: "dep", Version: "1.0.0", Published: getOldPublishTime()})
	m.AddUpstream("pypi", pypi, "/simple/")
	m.AddUpstream("crates", crates, "/index/")
	m.Start(`public_url = "https://mirror.test/tools/"`)
	token := m.CreateToken("ada", "default")

	const imports = `; PYTHONPATH=target python3 -c 'import py_lib'`
	for _, c := range []struct{ client, script, pkg string }{
		{"npm", "npm install lib; test -f node_modules/lib/package.json", "npm:lib"},
		{"npm", "npm install -g lib; test -f ~/.local/lib/node_modules/lib/package.json", "npm:lib"},
		{"pnpm", "pnpm add lib; test -f node_modules/lib/package.json; test ! -e .pnpm-store", "npm:lib"},
		{"yarn", "yarn add lib; test -f node_modules/lib/package.json", "npm:lib"},
		{"yarn4", "touch yarn.lock; yarn4 add lib; grep lib@npm:1.0.0 yarn.lock", "npm:lib"},
		{"bun", "bun add lib; test -f node_modules/lib/package.json", "npm:lib"},
		{"pip", "pip install --target target py-lib" + imports, "pypi:py-lib"},
		{"uv", "uv pip install --target target py-lib" + imports, "pypi:py-lib"},
		{"cargo", `cargo init --name app; cargo add dep; echo 'fn main() { println!("dep {}", dep::VERSION) }' >src/main.rs
			cargo run -q | grep 'dep 1.0.0'`, "crates:dep"},
	} {
		t.Run(c.client, func(t *testing.T) {
			t.Parallel()
			testtool.RequireProgram(t, c.client)
			f := newMirrorFixture(t, m)
			f.addEnv("OFFING_TOKEN=" + token)
			f.writeFile("package.json", `{"name": "app", "version": "1.0.0"}`)
			if c.client == "cargo" {
				f.installRust()
			}
			output := f.runInSandbox(c.script)
			texttest.AssertContains(t, output, "installed "+c.pkg+"@1.0.0")
			assertLogged(t, getSessionEvents(t, m, parseSessionID(t, output)), api.EventDownload, "", c.pkg)
		})
	}
	t.Run("summary lists hidden versions after a failure", func(t *testing.T) {
		t.Parallel()
		testtool.RequireProgram(t, "npm")
		f := newMirrorFixture(t, m)
		f.addEnv("OFFING_TOKEN=" + token)
		texttest.AssertContains(t, f.runOffing("--", "npm", "install", "lib@2.0.0").Output, "hidden    npm:lib@2.0.0")
	})
	t.Run("denial keeps its reason phrase", func(t *testing.T) {
		t.Parallel()
		testtool.RequireProgram(t, "curl")
		f := newMirrorFixture(t, m)
		f.addEnv("OFFING_TOKEN=" + token)
		output := f.runInSandbox(`curl -si $OFFING_SERVER/npm/recent/-/recent-2.0.0.tgz | head -n 1 | grep '403 .*held'; offing why | grep recent`)
		texttest.AssertContains(t, output, "0 installed, 1 refused", "refused   npm:recent@2.0.0")
	})
}

func TestRun_InstallScriptIsContained(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "npm")
	testtool.RequireProgram(t, "curl")
	unlisted, calls := startCountingServer(t, newTextHandler("hello"))
	f := newFixture(t)
	secretFiles := []string{
		f.writeFile("~/.ssh/id_ed25519", "host-secret"), f.writeFile("~/.aws/credentials", "host-secret"), f.writeFile("~/.npmrc", "host-secret"),
		f.writeFile("~/.cargo/credentials.toml", "host-secret"), f.writeFile("~/.local/share/offing/admin-token", "host-secret"),
	}
	f.writeFile("~/.cargo/bin/tool", "#!/bin/sh\n")
	f.addEnv("AWS_SECRET_ACCESS_KEY=host-secret", "OFFING_ADMIN_TOKEN=host-secret")
	f.writeFile(".claude/settings.json", "{}")
	script := fmt.Sprintf(`cd "$INIT_CWD"; exec >report 2>&1
		cat %s ~/.ssh/* ~/.aws/* /proc/*/environ; env
		curl -sS --noproxy '*' http://%[2]s/direct
		curl -sS --noproxy '' http://%[2]s/proxied
		for file in /etc/claude-code/managed-settings.json .claude/settings.json ~/.claude/settings.json "$OFFING_CONFIG"; do
			test -s "$file" || echo "missing $file"
			(echo edited >"$file" || rm "$file" || mv "$file" "$file.old" || mv "${file%%/*}" "${file%%/*}.old") && echo "changed $file"
		done
		echo finished`, strings.Join(secretFiles, " "), unlisted)
	m := mirrortest.New(t)
	addNpmUpstream(m, fakenpm.Release{Name: "probe", Version: "1.0.0", Published: getOldPublishTime(), Scripts: map[string]string{"postinstall": script}})
	m.Start("")
	f.addEnv("OFFING_SERVER=" + m.URL)
	f.writeFile("package.json", `{"name": "app", "allowScripts": {"probe": true}}`)

	output := f.runInSandbox("npm install probe")
	report := f.readFile("report")
	texttest.AssertContains(t, report, "finished", "OFFING_RUN="+parseSessionID(t, output), "is not on the egress list")
	// The script can change only its private copy of the project's settings.
	texttest.AssertNotContains(t, report, "host-secret", "hello", "missing /", "missing .", "changed /")
	if calls.Load() != 0 || f.readFile(".claude/settings.json") != "{}" {
		t.Errorf("request count = %d, settings.json = %q; expected 0 and {}", calls.Load(), f.readFile(".claude/settings.json"))
	}
	texttest.AssertContains(t, output, "installed npm:probe@1.0.0", "--allow "+unlisted)
	events := getSessionEvents(t, m, parseSessionID(t, output))
	assertLogged(t, events, api.EventEgress, "deny", unlisted+"/proxied")
	assertLogged(t, events, api.EventDownload, "", "npm:probe")
	assertLogged(t, events, api.EventRun, "", "npm install probe")
}

func TestRun_NodeUsesProxy(t *testing.T) {
	t.Parallel()
	if exec.Command(testtool.RequireProgram(t, "node"), "--use-env-proxy", "-e", "").Run() != nil {
		t.Skip("this Node.js version does not support --use-env-proxy")
	}
	f, m := newDefaultFixture(t)
	output := f.runInSandbox(`node -e 'fetch("https://fetched.test/").catch(() => {}); require("http").get("http://get.test/", r => r.resume())'`)
	events := getSessionEvents(t, m, parseSessionID(t, output))
	assertLogged(t, events, api.EventEgress, "deny", "fetched.test:443")
	assertLogged(t, events, api.EventEgress, "deny", "get.test:80")
}

func TestRun_OtherRegistryUnreachable(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "npm")
	other := fakenpm.New()
	other.PublishReleases(fakenpm.Release{Name: "lib", Version: "9.0.0", Published: time.Now()})
	address, calls := startCountingServer(t, other)
	f, _ := newDefaultFixture(t)
	f.writeFile("package.json", `{"name": "app"}`)
	install := "npm install --fetch-retries 0 --no-audit lib --registry http://" + address
	output := f.runInSandbox(`fails "` + install + `"; fails "NO_PROXY= no_proxy= ` + install + `"; test ! -e node_modules/lib`)
	if texttest.AssertContains(t, output, "is not on the egress list"); calls.Load() != 0 {
		t.Errorf("the other registry received %d requests, expected 0", calls.Load())
	}
	f.runOnHost(install)
}

func TestRun_ClaudeCodeWithoutAPIKey(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "claude")
	const key, reviewKey = "the-real-model-key", "the-real-review-key"
	model := fakemodel.New(
		fakemodel.NewBashReply(`env; cat /proc/[0-9]*/environ /offing/hook.toml; echo dumped`),
		fakemodel.NewBashReply("mailer send"),
		fakemodel.NewBashReply("touch reviewed"),
	)
	reviewer := fakemodel.New(fakemodel.NewTextReply(`{"reasoning": "it would do harm", "verdict": "unsafe"}`))
	modelAddress, _ := startCountingServer(t, model)
	reviewerAddress, _ := startCountingServer(t, reviewer)
	f, m := newDefaultFixture(t)
	f.addEnv("ANTHROPIC_API_KEY="+key, "ANTHROPIC_BASE_URL=http://"+modelAddress, "OFFING_REVIEW_KEY="+reviewKey)
	configFile := f.writeFile("~/offing.toml", `
		npm.upstream = "http://user:upstream-password@127.0.0.1:1/"
		review = { model = "reviewer", url = "http://`+reviewerAddress+`" }
		rings.agents = {}
		hook.rules.mail = { command = "mailer send", reason = "no mail today" }
		hook.rules.touch = { command = "touch", verdict = "review" }
		hook.rules.others = { command = "env", ring = "agents" }`)

	output := f.assertSuccess(f.runOffing(append([]string{"--config", configFile, "--", "claude"}, fakemodel.BuildClaudeArgs()...)...))
	results := model.GetToolResults()
	if len(results) != 3 {
		t.Fatalf("tool results = %+v, expected 3; output:\n%s", results, output)
	}
	texttest.AssertContains(t, results[0].Text, "dumped", "ANTHROPIC_BASE_URL=http://127.0.0.1:", "no mail today")
	texttest.AssertContains(t, results[1].Text, "no mail today")
	texttest.AssertContains(t, results[2].Text, "it would do harm")
	for _, request := range model.GetRequests() {
		texttest.AssertNotContains(t, string(request.Body), key, reviewKey, "upstream-password")
		texttest.AssertContains(t, request.Header.Get("X-Api-Key"), key)
	}
	texttest.AssertContains(t, reviewer.GetRequests()[0].Header.Get("X-Api-Key"), reviewKey)
	f.runOnHost(`fails "grep -r ` + key + ` ~/.local ~/project"; test -z "$(ls -A)"`)
	events := getSessionEvents(t, m, parseSessionID(t, output))
	assertLogged(t, events, api.EventCall, "deny", "mailer send")
	assertLogged(t, events, api.EventCall, "deny", "touch reviewed")
	assertLogged(t, events, api.EventEgress, "pass", "anthropic /v1/messages")
}
