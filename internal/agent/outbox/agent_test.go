//go:build unix

package outbox_test

import (
	"net/http/httptest"
	"strings"
	"testing"

	"offing/internal/agent/outbox"
	"offing/internal/testutil/texttest"
)

func TestListStatuses_FollowsLatestBundle(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	assertStatus := func(state outbox.State, reason string) {
		t.Helper()
		statuses, err := outbox.ListStatuses(t.Context(), f.workspace, f.env)
		assertNoError(t, err)
		if len(statuses) != 1 || statuses[0].Branch != "agent/work" || statuses[0].Head != f.runScript(`git rev-parse HEAD`) ||
			statuses[0].State != state || !strings.Contains(statuses[0].Reason, reason) {
			t.Fatalf("statuses = %+v, expected HEAD to be %s (%s)", statuses, state, reason)
		}
	}
	f.runScript(`commit a`)
	f.putBundle()
	assertStatus(outbox.Queued, "")
	f.pushBundles(nil)
	assertStatus(outbox.Pushed, "")

	// The host must replace a link at the status file's name, and not write through it.
	f.runScript(`commit Jenkinsfile; echo intact >"$ROOT/target"
		for file in $OUTBOX/*.status; do ln -sf "$ROOT/target" "$file"; ln -s "$ROOT/target" "$file.part"; done`)
	f.putBundle()
	assertStatus(outbox.Queued, "")
	f.pushBundles(nil)
	assertStatus(outbox.Held, "Jenkinsfile")
	texttest.AssertContains(t, f.runScript(`cat "$ROOT/target"`), "intact")
}

// startFetchServer also returns the result of each contact with the remote.
func (f *fixture) startFetchServer() (*httptest.Server, <-chan error) {
	results := make(chan error, 10)
	f.opts.Env = f.env
	server := httptest.NewServer(outbox.NewFetchHandler(f.opts, func(_, _ string, err error) { results <- err }))
	f.t.Cleanup(server.Close)
	return server, results
}

func TestFetchHandler_ServesRemoteReadOnly(t *testing.T) {
	for _, format := range []string{"sha1", "sha256"} {
		t.Run(format, func(t *testing.T) {
			t.Parallel()
			f := newFixtureIn(t, t.TempDir(), format, nil)
			expectedHead := f.runScriptIn(f.root, `git clone -q remote.git other; cd other; commit b; git push -q origin main; git rev-parse HEAD`)
			server, results := f.startFetchServer()
			f.runScript(`commit a`)
			assertNoError(t, outbox.FetchRemote(t.Context(), f.workspace, f.env, server.URL))
			assertNoError(t, <-results)
			texttest.AssertContains(t, f.runScript(`git rev-parse origin/main; git show origin/main:b`), expectedHead, "line of b")

			before := f.listRemoteRefs()
			output := f.runScript(`! git push ` + server.URL + outbox.FetchPath + ` HEAD:refs/heads/agent/work`)
			if texttest.AssertContains(t, output, "offing outbox put"); f.listRemoteRefs() != before {
				t.Error("the push changed the remote")
			}
		})
	}
}

func TestFetchHandler_ReportsUnavailableRemote(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.runScript(`rm -rf "$ROOT/remote.git"`)
	server, results := f.startFetchServer()
	assertErrorContains(t, outbox.FetchRemote(t.Context(), f.workspace, f.env, server.URL), "the remote is unavailable")
	assertErrorContains(t, <-results, "the remote is unavailable")

	f.opts.Config.Remote = ""
	server, _ = f.startFetchServer()
	assertErrorContains(t, outbox.FetchRemote(t.Context(), f.workspace, f.env, server.URL), "set outbox.remote")
}
