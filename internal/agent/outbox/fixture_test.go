//go:build unix

package outbox_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"offing/internal/agent/outbox"
	"offing/internal/config"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
)

// fixture consists of a home directory, a bare remote with one commit on main, and a clone with agent/work checked out.
type fixture struct {
	t                       *testing.T
	root, workspace, remote string
	env                     []string
	opts                    outbox.Options
	// user is the credential for child processes, or nil for the current user.
	user *syscall.Credential
}

func newFixture(t *testing.T) *fixture {
	t.Helper()
	return newFixtureIn(t, t.TempDir(), "sha1", nil)
}

func newFixtureIn(t *testing.T, root, format string, user *syscall.Credential) *fixture {
	t.Helper()
	testtool.RequireProgram(t, "git")
	root, err := filepath.EvalSymlinks(root)
	assertNoError(t, err)
	f := &fixture{t: t, root: root, workspace: root + "/work", remote: root + "/remote.git", user: user}
	f.env = []string{"HOME=" + root + "/home", "PATH=" + os.Getenv("PATH"), "ROOT=" + root, "GIT_CONFIG_NOSYSTEM=1"}
	cfg := outbox.NewConfig()
	cfg.Remote, cfg.Interval = outbox.Remote(f.remote), config.Interval(10*time.Millisecond)
	f.opts = outbox.Options{Dir: f.workspace, Config: cfg, StateDir: root + "/home/state"}
	f.runScriptIn(root, `mkdir home; printf '[user]\nname=Agent\nemail=agent@example.test\n' >home/.gitconfig
		git init -q --bare -b main --object-format=`+format+` remote.git; git init -q -b main --object-format=`+format+` work; cd work
		commit README; git remote add origin "$ROOT/remote.git"; git push -q origin main; git switch -qc agent/work`)
	return f
}

// scriptPrelude defines the shell function `commit FILE [MESSAGE]`, which appends a line to FILE and commits it.
const scriptPrelude = `set -e; OUTBOX=.git/offing/outbox
commit() { mkdir -p "$(dirname "$1")"; echo "line of $1" >>"$1"; git add -- "$1"; git commit -qm "${2:-Change $1}"; }
`

func (f *fixture) newCommand(program string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	f.t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = f.workspace, f.env, &syscall.SysProcAttr{Credential: f.user}
	return cmd
}

func (f *fixture) runScriptIn(dir, script string) string {
	f.t.Helper()
	cmd := f.newCommand("/bin/sh", "-c", scriptPrelude+script)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		f.t.Fatalf("%v:\n%s", err, out)
	}
	return strings.TrimSpace(string(out))
}

func (f *fixture) runScript(script string) string {
	f.t.Helper()
	return f.runScriptIn(f.workspace, script)
}

func (f *fixture) listRemoteRefs() string {
	return f.runScriptIn(f.remote, `git for-each-ref --format='%(refname) %(objectname)'`)
}

func (f *fixture) putBundle() *outbox.PutResult {
	f.t.Helper()
	return f.putWithOptions(outbox.PutOptions{})
}

func (f *fixture) putWithOptions(bundle outbox.PutOptions) *outbox.PutResult {
	f.t.Helper()
	bundle.Dir, bundle.Env = f.workspace, f.env
	putResult, err := outbox.PutBundle(f.t.Context(), bundle)
	assertNoError(f.t, err)
	return putResult
}

func (f *fixture) openOutbox() *outbox.Outbox {
	f.t.Helper()
	f.opts.Env = f.env
	outboxClient, err := outbox.Open(f.opts)
	assertNoError(f.t, err)
	return outboxClient
}

func (f *fixture) listBundles() []*outbox.Bundle {
	f.t.Helper()
	bundles, err := f.openOutbox().ListBundles(f.t.Context())
	assertNoError(f.t, err)
	return bundles
}

func (f *fixture) pushBundles(confirm func(*outbox.Bundle) bool) (bundles []*outbox.Bundle) {
	f.t.Helper()
	assertNoError(f.t, f.openOutbox().PushBundles(f.t.Context(), confirm, func(bundle *outbox.Bundle) { bundles = append(bundles, bundle) }))
	return bundles
}

func confirmAll(*outbox.Bundle) bool { return true }

// assertSingleBundle checks that bundles has one element, with the given state and a Reason that contains reason.
func assertSingleBundle(t *testing.T, bundles []*outbox.Bundle, state outbox.State, reason string) *outbox.Bundle {
	t.Helper()
	if len(bundles) != 1 {
		t.Fatalf("bundle count = %d, expected 1", len(bundles))
	}
	if bundle := bundles[0]; bundle.State != state || !strings.Contains(bundle.Reason, reason) {
		t.Fatalf("state = %s (%s), expected %s (%s)", bundle.State, bundle.Reason, state, reason)
	}
	return bundles[0]
}

func assertNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertErrorContains(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil {
		t.Fatalf("expected an error that contains %q", part)
	}
	texttest.AssertContains(t, err.Error(), part)
}
