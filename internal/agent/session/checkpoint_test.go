//go:build linux

package session_test

import (
	"regexp"
	"testing"

	"offing/internal/testutil/texttest"
)

// describeRepoScript prints the refs, the index, and the changes in the work tree.
const describeRepoScript = "git fsck --no-dangling; git for-each-ref; git stash list; git ls-files --stage; git status --porcelain --branch; git diff; cat .git/config untracked/*\n"

func (f *fixture) restoreRun(id string) (backupID string) {
	f.t.Helper()
	return regexp.MustCompile(`restore-\w+`).FindString(f.assertSuccess(f.runProgram(f.offing, "runs", "restore", id)))
}

func TestRestore_DestroyedRepository(t *testing.T) {
	for name, script := range map[string]string{
		"deleted":     `rm -rf ./* .gitignore .git 2>/dev/null || true; test ! -e .git/HEAD; echo later >added`,
		"overwritten": `git commit -qam later; git branch later; git branch -qD other; find .git/objects -type f -exec sh -c 'chmod u+w $0; echo >$0' {} \; ; echo later >added; rm -r untracked; ln -s /tmp untracked`,
	} {
		t.Run(name, func(t *testing.T) {
			f := newGitFixture(t)
			f.runOnHost("mkdir ~/lib; cd ~/lib; " + initRepoScript + "cd ~/project; " + branchesScript + `git submodule add -q ~/lib lib; git commit -qm lib; git gc -q
echo stashed >a; git stash -q; echo staged >a; git add a; echo modified >a; mkdir untracked; echo text >untracked/file; ln -s file untracked/link
echo .env >.gitignore; echo secret >.env; cd lib; ` + commitScript)
			expected := f.runOnHost(describeRepoScript + "git -C lib log")
			f.runInSandbox("true")
			id := parseSessionID(t, f.runInSandbox(script))
			backupID := f.restoreRun(id)
			if actual := f.runOnHost(describeRepoScript + "git -C lib log; test -e .env"); actual != expected {
				t.Errorf("restored:\n%s\nexpected:\n%s", actual, expected)
			}
			f.restoreRun(backupID)
			f.runOnHost("grep -q later added; test -e .env")
		})
	}
}

func TestRestore_LinkedWorkTree(t *testing.T) {
	f := newGitFixture(t)
	f.runOnHost(initRepoScript + "git worktree add -q ~/linked; cd ~/linked; " + commitScript)
	main := f.dir
	f.dir = f.resolvePath("~/linked")
	output := f.runInSandbox("rm -rf ./* " + main + "/.git 2>/dev/null || true")
	id := parseSessionID(t, output)
	texttest.AssertContains(t, output, "offing runs restore "+id)
	f.dir = f.home
	f.restoreRun(id)
	texttest.AssertContains(t, f.runOnHost(`cd linked; git fsck; test -z "$(git status --porcelain)"; git log --format=%s; git -C ../project log --format=%s`), "second\nfirst\nfirst")
}

func TestRestore_PlainDirectory(t *testing.T) {
	f := newGitFixture(t)
	f.runOnHost("mkdir -p notes/empty node_modules; echo text >notes/file; truncate -s 2G node_modules/large")
	id := parseSessionID(t, f.runInSandbox("rm -r notes; git init -q; touch added"))
	f.restoreRun(id)
	f.runOnHost(`test "$(ls -A | xargs)" = "node_modules notes"; grep -q text notes/file; test -d notes/empty; mv node_modules/large .`)

	actual := f.runOffing("--", "echo", "command-executed")
	texttest.AssertContains(t, actual.Output, "has 2.0 GiB outside any git repository", "--no-checkpoint")
	texttest.AssertNotContains(t, actual.Output, "command-executed")
	id = parseSessionID(t, f.runInSandbox("true", "--no-checkpoint"))
	texttest.AssertContains(t, f.runProgram(f.offing, "runs", "restore", id).Output, "has no checkpoint")
}

func TestRestore_RefusedDuringRun(t *testing.T) {
	f := newGitFixture(t)
	f.runOnHost(initRepoScript)
	_, waitForOutput := f.startInSandbox(`echo $OFFING_RUN >.git/id; touch .git/ready; waitUntil 'test -e .git/finished'`)
	texttest.AssertContains(t, f.runOnHost(`fails "`+f.offing+` runs restore $(cat .git/id) 2>&1"; touch .git/finished`), "is still running")
	waitForOutput()
}
