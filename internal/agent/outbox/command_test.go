//go:build unix

package outbox_test

import (
	"bufio"
	"encoding/json/v2"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"

	"offing/internal/agent/outbox"
	"offing/internal/api"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
)

// startMirror starts a mirror and configures the fixture's commands to use it and the fixture's remote.
func (f *fixture) startMirror() *mirrortest.Mirror {
	m := mirrortest.New(f.t)
	m.AddUpstream("npm", fakenpm.New(), "/")
	m.Start("")
	f.env = append(f.env, "OFFING_SERVER="+m.URL, "OFFING_OUTBOX_REMOTE="+f.remote)
	return m
}

func (f *fixture) runOutboxCommand(status int, args ...string) string {
	f.t.Helper()
	cmd := f.newCommand(mirrortest.GetBinary(f.t), append([]string{"outbox"}, args...)...)
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != status {
		f.t.Fatalf("%v: %v, expected exit status %d:\n%s", args, err, status, out)
	}
	return string(out)
}

// getLoggedVerdicts returns the session's egress events as space-separated action:verdict pairs.
func getLoggedVerdicts(t *testing.T, m *mirrortest.Mirror, session string) string {
	t.Helper()
	events, err := m.NewAPIClient(mirrortest.AdminToken).ListEvents(t.Context(), api.EventFilter{Session: session, Kinds: []api.EventKind{api.EventEgress}})
	assertNoError(t, err)
	var verdicts []string
	for _, event := range events {
		verdicts = append(verdicts, event.Action+":"+event.Verdict)
	}
	return strings.Join(verdicts, " ")
}

func TestOutboxCommand_PutListPush(t *testing.T) {
	f := newFixture(t)
	m := f.startMirror()
	texttest.AssertContains(t, f.runOutboxCommand(0, "list"), "The outbox is empty")
	f.runScript(`odd=$(printf '\033]0;title\007\033[2J\r\302\233'); GIT_AUTHOR_NAME="A${odd}B"; export GIT_AUTHOR_NAME
		commit "file$odd" "Subject $odd end"; commit .github/workflows/ci.yml
		OFFING_SESSION=run-one ` + mirrortest.GetBinary(t) + ` outbox put; touch "$OUTBOX/9$odd.bundle"`)
	for _, out := range []string{f.runOutboxCommand(0, "list", "--patch"), f.runOutboxCommand(1, "push", "--yes")} {
		texttest.AssertContains(t, out, "agent/work: held", "added, CI", "Subject", "refused")
		if strings.ContainsAny(out, "\x1b\a\r\u009b") {
			t.Errorf("the output contains control characters: %q", out)
		}
	}
	f.runOutboxCommand(2, "push", "agent/other")
	texttest.AssertContains(t, f.runOutboxCommand(2, "push", "--remote", "origin"), "URL or absolute path")

	for _, c := range [][2]string{{"\n", "declined"}, {"y\n", "agent/work: pushed"}} {
		cmd := f.newCommand(mirrortest.GetBinary(t), "outbox", "push", "agent/work")
		terminal, err := pty.Start(cmd)
		assertNoError(t, err)
		_, err = io.WriteString(terminal, c[0])
		assertNoError(t, err)
		out, _ := io.ReadAll(terminal) // The read returns an error when the command exits.
		_ = cmd.Wait()
		terminal.Close()
		texttest.AssertContains(t, string(out), "Warning: the bundle changes CI files", "[y/N]", c[1])
	}
	if actual := getLoggedVerdicts(t, m, "run-one"); actual != "push:deny push:deny push:pass" {
		t.Errorf("logged verdicts = %q", actual)
	}

	f.runScript(`rm $OUTBOX/*; commit a`)
	f.runOutboxCommand(0, "put")
	var result struct {
		Bundles []*outbox.Bundle `json:"bundles"`
	}
	texttest.AssertContains(t, f.runOutboxCommand(0, "status"), "agent/work", "queued")
	before := f.listRemoteRefs()
	if texttest.AssertContains(t, f.runOutboxCommand(1, "push"), "--yes", "declined"); f.listRemoteRefs() != before {
		t.Fatal("the bundle was pushed without a terminal and without --yes")
	}
	assertNoError(t, json.Unmarshal([]byte(f.runOutboxCommand(0, "push", "--yes", "--json")), &result))
	assertSingleBundle(t, result.Bundles, outbox.Pushed, "")
}

func TestOutboxCommand_PutInSandboxPushOnHost(t *testing.T) {
	if _, err := os.Stat("/proc/self/ns/user"); err != nil {
		t.Skip("user namespaces are not supported")
	}
	root, err := os.MkdirTemp("", "offing-outbox") // The test user could not access a t.TempDir, which has mode 0700.
	assertNoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(root) })
	var user *syscall.Credential
	if os.Geteuid() == 0 {
		user = &syscall.Credential{Uid: 54321, Gid: 54321}
		assertNoError(t, os.Chown(root, int(user.Uid), int(user.Gid)))
	}
	f := newFixtureIn(t, root, "sha1", user)
	if out, err := f.newCommand(testtool.RequireProgram(t, "unshare"), "-Urpfm", "--mount-proc", "true").CombinedOutput(); err != nil && os.Getenv("OFFING_TEST_STRICT") == "" {
		t.Skipf("user namespaces are unavailable: %s", out)
	}
	m, offing := f.startMirror(), root+"/offing"
	install := f.newCommand("cp", mirrortest.GetBinary(t), offing)
	install.SysProcAttr = nil
	assertNoError(t, install.Run())

	f.runScriptIn(root, `git clone -q remote.git other; cd other; commit b; git push -q origin main`)
	watcher := f.newCommand(offing, "outbox", "push", "--watch", "--json")
	stdout, err := watcher.StdoutPipe()
	assertNoError(t, err)
	assertNoError(t, watcher.Start())
	out, err := f.newCommand(offing, "run", "--", "sh", "-c", scriptPrelude+`commit a
		if git push -q origin HEAD 2>/dev/null; then echo "the agent could push"; exit 1; fi
		offing outbox fetch; git merge -q origin/main -m Merge; test -f b
		offing outbox put; until offing outbox status | grep -q pushed; do sleep 0.1; done; test -z "$(git status --porcelain)"`).CombinedOutput()
	if err != nil {
		t.Fatalf("%v:\n%s", err, out)
	}
	line, err := bufio.NewReader(stdout).ReadBytes('\n')
	assertNoError(t, err)
	assertNoError(t, watcher.Process.Signal(os.Interrupt))
	assertNoError(t, watcher.Wait())

	var bundle outbox.Bundle
	assertNoError(t, json.Unmarshal(line, &bundle))
	texttest.AssertContains(t, f.listRemoteRefs(), "refs/heads/agent/work "+f.runScript(`git rev-parse HEAD`))
	texttest.AssertContains(t, string(out), "offing: "+bundle.Session+":")
	if actual := getLoggedVerdicts(t, m, bundle.Session); bundle.Session == "" || !strings.Contains(actual, "fetch:pass") || !strings.Contains(actual, "push:pass") {
		t.Errorf("logged verdicts of session %q = %q, expected fetch:pass and push:pass", bundle.Session, actual)
	}
}
