//go:build unix

package outbox_test

import (
	"context"
	"crypto/rand"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"offing/internal/agent/outbox"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
)

func TestOutbox_PutListPush(t *testing.T) {
	for _, format := range []string{"sha1", "sha256"} {
		t.Run(format, func(t *testing.T) {
			t.Parallel()
			f := newFixtureIn(t, t.TempDir(), format, nil)
			f.runScript(`commit "src/a b.go"; commit .env`)
			f.putBundle()
			f.runScript(`git rm -q .env; commit README "Tidy up"`)
			putResult := f.putWithOptions(outbox.PutOptions{Session: "run-a_1"})
			if status := f.runScript(`git status --porcelain --ignored`); status != "" {
				t.Errorf("git status = %q, expected no output", status)
			}
			before := f.listRemoteRefs()
			bundle := assertSingleBundle(t, f.listBundles(), outbox.Ready, "")
			expected := []outbox.Change{{Path: ".env", Status: "passing"}, {Path: "README", Status: "modified"}, {Path: "src/a b.go", Status: "added"}}
			if diff := cmp.Diff(expected, bundle.Files); diff != "" || len(bundle.Commits) != 3 || bundle.Commits[2].Subject != "Tidy up" || bundle.Session != "run-a_1" || f.listRemoteRefs() != before {
				t.Errorf("unexpected bundle %+v\n%s", bundle, diff)
			}
			assertSingleBundle(t, f.pushBundles(func(*outbox.Bundle) bool { return false }), outbox.Declined, "")
			assertSingleBundle(t, f.pushBundles(nil), outbox.Pushed, "")
			texttest.AssertContains(t, f.listRemoteRefs(), "refs/heads/agent/work "+putResult.Head)
			if remaining := f.listBundles(); len(remaining) != 0 {
				t.Errorf("bundle %+v is still in the outbox", remaining[0])
			}

			f.putBundle()
			assertSingleBundle(t, f.pushBundles(nil), outbox.Present, "")
			f.runScript(`commit next`)
			f.putBundle()
			if bundle = assertSingleBundle(t, f.pushBundles(nil), outbox.Pushed, ""); len(bundle.Commits) != 1 || bundle.RemoteHead != putResult.Head {
				t.Errorf("bundle = %+v, expected only the new commit", bundle)
			}
		})
	}
}

func TestPutBundle_OmitsRemoteHistory(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	large := make([]byte, 1<<20)
	_, _ = rand.Read(large)
	assertNoError(t, os.WriteFile(f.workspace+"/large", large, 0o644))
	f.runScript(`commit large; git push -q origin HEAD:main; commit large`)
	if size := f.putBundle().Size; size > 4096 {
		t.Errorf("bundle size = %d, expected at most 4096", size)
	}
	assertSingleBundle(t, f.pushBundles(nil), outbox.Pushed, "")
	f.runScriptIn(f.remote, `git fsck --strict`)
}

func TestPutBundle_StaleTrackingBranchNeedsFull(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.runScript(`commit a; git update-ref refs/remotes/origin/deleted HEAD; commit b`)
	f.putBundle()
	assertSingleBundle(t, f.pushBundles(confirmAll), outbox.Refused, "put --full")
	f.putWithOptions(outbox.PutOptions{Full: true})
	if bundle := assertSingleBundle(t, f.pushBundles(nil), outbox.Pushed, ""); len(bundle.Commits) != 2 {
		t.Errorf("commits = %+v, expected two", bundle.Commits)
	}
}

func TestPutBundle_Errors(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.runScript(`git tag v1; git switch -q --detach`)
	for branch, expected := range map[string]string{"": "no branch is checked out", "agent/work": "has no new commits", "v1": "branch v1 does not exist", "--all": "not a valid branch name"} {
		_, err := outbox.PutBundle(t.Context(), outbox.PutOptions{Dir: f.workspace, Env: f.env, Branch: branch})
		assertErrorContains(t, err, expected)
	}
}

func TestPushBundles_AllowedBranchesAndFastForwardOnly(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.runScript(`git switch -q main; commit a`)
	f.putBundle()
	before := f.listRemoteRefs()
	assertSingleBundle(t, f.pushBundles(confirmAll), outbox.Refused, `"agent/*"`)
	if f.listRemoteRefs() != before {
		t.Fatal("main was pushed")
	}
	f.opts.Config.Branches = []outbox.BranchPattern{"main"}
	assertSingleBundle(t, f.pushBundles(nil), outbox.Pushed, "")

	before = f.listRemoteRefs()
	f.runScript(`git commit -q --amend -m Rewritten`)
	f.putBundle()
	assertSingleBundle(t, f.pushBundles(confirmAll), outbox.Refused, "not a fast-forward")
	if f.listRemoteRefs() != before {
		t.Fatal("main was rewritten")
	}
}

func TestPushBundles_BundleReplacedDuringConfirmation(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.runScript(`commit a`)
	confirmed := f.putBundle()
	assertSingleBundle(t, f.pushBundles(func(*outbox.Bundle) bool {
		f.runScript(`commit b; git bundle create -q "$ROOT/other" agent/work; cat "$ROOT/other" >` + confirmed.File)
		return true
	}), outbox.Pushed, "")
	texttest.AssertContains(t, f.listRemoteRefs(), "refs/heads/agent/work "+confirmed.Head)

	// Selecting a bundle by commit ID does not select a newer bundle of the same branch.
	f.opts.Only = []string{f.putBundle().Head}
	f.runScript(`commit c`)
	f.putBundle()
	if actual := f.pushBundles(nil); len(actual) != 0 {
		t.Errorf("unexpected bundle %+v", actual[0])
	}
}

func TestPushBundles_RemoteBranchMovedDuringConfirmation(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.runScript(`commit a`)
	f.putBundle()
	var remoteHead string
	assertSingleBundle(t, f.pushBundles(func(*outbox.Bundle) bool {
		remoteHead = f.runScript(`git switch -qc other main; commit b; git push -q origin HEAD:agent/work; git rev-parse HEAD`)
		return true
	}), outbox.Waiting, "")
	assertSingleBundle(t, f.pushBundles(confirmAll), outbox.Refused, "not a fast-forward")
	texttest.AssertContains(t, f.listRemoteRefs(), "refs/heads/agent/work "+remoteHead)
}

func TestPushBundles_HeldUntilConfirmed(t *testing.T) {
	const workflow = ".github/workflows/ci.yml"
	for name, c := range map[string]struct{ script, reason string }{
		"workflow":            {`commit ` + workflow, workflow},
		"other service":       {`commit sub/Jenkinsfile`, "sub/Jenkinsfile"},
		"symlinked directory": {`commit elsewhere/workflows/a.yml; ln -s elsewhere .github; git add .github; git commit -qm Link`, "secrets: .github;"},
		"in a merge": {`commit a; git switch -qc side main; commit b; git switch -q agent/work; git merge -q --no-commit side 2>/dev/null
			commit ` + workflow, workflow},
		"old version": {`commit ` + workflow + `; old=$(git rev-parse HEAD); commit ` + workflow + `; git push -q origin HEAD:main
			git reset -q --hard $(git commit-tree -p HEAD -p $old -m Merge $old^{tree})`, workflow},
		"other project": {`git switch -q --orphan agent/other; commit a`, "shares no history"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			f.runScript(c.script)
			f.putBundle()
			before := f.listRemoteRefs()
			if assertSingleBundle(t, f.pushBundles(nil), outbox.Held, c.reason); f.listRemoteRefs() != before {
				t.Fatal("the held bundle was pushed")
			}
			assertSingleBundle(t, f.pushBundles(confirmAll), outbox.Pushed, "")
		})
	}
}

func TestPushBundles_CIChangesNotHeld(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.runScript(`commit a; git switch -q main; commit .gitlab-ci.yml; git push -q origin main; git switch -q agent/work; git merge -q main -m Merge`)
	f.putBundle()
	if bundle := assertSingleBundle(t, f.pushBundles(nil), outbox.Pushed, ""); !cmp.Equal(bundle.Files, []outbox.Change{{Path: "a", Status: "added"}}) {
		t.Errorf("a merge of the remote's own change shows %+v", bundle.Files)
	}
	f.runScript(`commit .gitlab-ci.yml`)
	f.putBundle()
	f.opts.Config.AllowCI = true
	event, _ := assertSingleBundle(t, f.pushBundles(nil), outbox.Pushed, "").BuildEvent()
	texttest.AssertContains(t, event.Reason, "for CI: .gitlab-ci.yml")
}

func TestPushBundles_UserCredentialsOverHTTP(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	backend := &cgi.Handler{Path: testtool.RequireProgram(t, "git"), Args: []string{"http-backend"},
		Env: []string{"GIT_PROJECT_ROOT=" + f.root, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=user", "HOME=" + f.root}}
	server := httptest.NewServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "hunter2" {
			rw.Header().Set("WWW-Authenticate", "Basic")
			rw.WriteHeader(http.StatusUnauthorized)
			return
		}
		backend.ServeHTTP(rw, r)
	}))
	defer server.Close()
	f.env = append(f.env, "GIT_TERMINAL_PROMPT=0")
	f.opts.Config.Remote = outbox.Remote(server.URL + "/remote.git")
	f.runScript(`commit a; git tag -am Tag v1`)
	head := f.putBundle().Head
	assertSingleBundle(t, f.pushBundles(nil), outbox.Waiting, "")

	f.runScript(`git config --global credential.helper '!f() { echo username=user; echo password=hunter2; }; f'; git config --global push.followTags true
		printf '#!/bin/sh\necho closed today; exit 1\n' >"$ROOT/remote.git/hooks/pre-receive"; chmod +x "$ROOT/remote.git/hooks/pre-receive"`)
	assertSingleBundle(t, f.pushBundles(nil), outbox.Refused, "closed today")
	assertNoError(t, os.Remove(f.remote+"/hooks/pre-receive"))
	f.opts.Config.Remote = outbox.Remote(strings.Replace(server.URL, "//", "//user:hunter2@", 1) + "/remote.git")
	bundle := assertSingleBundle(t, f.pushBundles(nil), outbox.Pushed, "")
	if refs := f.listRemoteRefs(); !strings.Contains(refs, head) || strings.Contains(refs, "refs/tags") || strings.Contains(bundle.Remote, "hunter2") {
		t.Errorf("pushed to %s:\n%s", bundle.Remote, refs)
	}
}

func TestOutbox_LinkedWorkTreeAndSubmodule(t *testing.T) {
	for name, script := range map[string]string{
		"work tree": `git worktree add -q --detach "$ROOT/work/second"`,
		"submodule": `git -c protocol.file.allow=always submodule -q add "$ROOT/remote.git" second`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			f.runScript(script + `; cd second; git switch -qc agent/second; commit sub/a`)
			f.workspace += "/second/sub"
			f.opts.Dir = f.workspace
			f.putBundle()
			assertSingleBundle(t, f.pushBundles(nil), outbox.Pushed, "")
		})
	}
}

func TestWatchBundles_ReportsEachState(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	// watch starts WatchBundles. next waits for the next result and checks its state and reason.
	watch := func() (next func(outbox.State, string), stop func()) {
		ctx, cancel := context.WithCancel(t.Context())
		outboxClient, results, ended := f.openOutbox(), make(chan *outbox.Bundle, 100), make(chan error)
		go func() {
			ended <- outboxClient.WatchBundles(ctx, func(bundle *outbox.Bundle) { results <- bundle }, func(err error) { t.Error(err) })
		}()
		return func(state outbox.State, reason string) {
			t.Helper()
			select {
			case bundle := <-results:
				assertSingleBundle(t, []*outbox.Bundle{bundle}, state, reason)
			case <-time.After(time.Minute):
				t.Fatal("timed out waiting for a result from WatchBundles")
			}
		}, func() { cancel(); assertNoError(t, <-ended) }
	}
	next, stop := watch()
	f.runScript(`mkdir -p $OUTBOX; echo junk >junk; mv junk $OUTBOX/0.bundle`)
	next(outbox.Refused, "not a git bundle")
	f.runScript(`commit a; mv "$ROOT/remote.git" "$ROOT/moved"`)
	f.putBundle()
	next(outbox.Waiting, "remote is unavailable")
	f.runScript(`mv "$ROOT/moved" "$ROOT/remote.git"`)
	next(outbox.Pushed, "")
	stop()

	f.runScript(`rm $OUTBOX/0.bundle; git -C "$ROOT/remote.git" branch -qD agent/work`)
	next, stop = watch()
	defer stop()
	f.putBundle()
	next(outbox.Held, "pushed before")
	if refs := f.listRemoteRefs(); strings.Contains(refs, "agent/work") {
		t.Errorf("the deleted branch was pushed again:\n%s", refs)
	}
}

func TestConfig_RemoteAndBranchPattern(t *testing.T) {
	t.Parallel()
	for text, valid := range map[string]bool{"origin": false, "../x.git": false, "-oProxyCommand=x:y": false, "a/b:c": false,
		"git@git.test:a/b.git": true, "https://git.test/a": true, "/srv/a.git": true} {
		if err := new(outbox.Remote).UnmarshalText([]byte(text)); (err == nil) != valid {
			t.Errorf("remote %q: %v", text, err)
		}
	}
	for _, c := range []struct {
		pattern  outbox.BranchPattern
		branch   string
		expected bool
	}{{"agent/*", "agent/a/b", true}, {"agent/*", "agents/a", false}, {"main", "main2", false}, {"ab*bc", "abc", false}, {"*-wip", "a-wip", true}} {
		if actual := c.pattern.MatchesBranch(c.branch); actual != c.expected {
			t.Errorf("%q.MatchesBranch(%q) = %v, expected %v", c.pattern, c.branch, actual, c.expected)
		}
	}
}
