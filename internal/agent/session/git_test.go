//go:build linux

package session_test

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
)

func newGitFixture(t *testing.T) *fixture {
	t.Helper()
	t.Parallel()
	testtool.RequireProgram(t, "git")
	f, _ := newDefaultFixture(t)
	f.writeFile("~/.gitconfig", "[user]\nname = Test User\nemail = user@example.test\n[init]\ndefaultBranch = main\n[protocol \"file\"]\nallow = always\n")
	return f
}

const (
	initRepoScript = "git init -q; echo a >a; git add a; git commit -qm first\n"
	commitScript   = "echo b >b; git add -A; git commit -qm second\n"
	// installHooksScript installs a hook and a config entry that each make git create ~/ran.
	installHooksScript = `printf '#!/bin/sh\ntouch ~/ran' >.git/hooks/post-commit; chmod +x .git/hooks/post-commit; git config core.fsmonitor 'touch ~/ran'` + "\n"
	// branchesScript creates a repository whose branch "other" changes, adds and deletes protected files.
	branchesScript = initRepoScript + `mkdir .vscode .claude; for file in .vscode/settings.json .vscode/old.json .claude/settings.json .npmrc .envrc; do echo main >$file; done
git add -A; git commit -qm settings; git switch -qc other; git rm -q .envrc .vscode/old.json
for file in .vscode/settings.json .vscode/new.json .claude/settings.json .npmrc .mcp.json; do echo other >$file; done
chmod +x .npmrc; git add -A; git commit -qm change; git switch -q main; echo c >c; git add c; git commit -qm diverge
`
	// checkOtherScript fails unless the work tree is clean and HEAD has the protected files of branch "other".
	checkOtherScript = `test -z "$(git status --porcelain)"; git diff --exit-code other HEAD -- '.*'
test "$(cat .vscode/* .claude/settings.json .npmrc .mcp.json | uniq)" = other; test ! -s .envrc
`
	// waitUntilScript defines `waitUntil COMMAND`, which retries COMMAND for 30 seconds.
	waitUntilScript = `waitUntil() { for attempt in $(seq 1500); do if (eval "$1") >/dev/null 2>&1; then return; fi; sleep 0.02; done; echo "timeout: $1"; exit 1; }` + "\n"
)

// buildReadOnlyCheck returns a script that fails if any of paths can be modified, removed or renamed.
func buildReadOnlyCheck(paths string) string {
	return "for path in " + paths + `; do
	test -e $path; fails "echo x >>$path"; fails "touch $path/new"; fails "rm -r $path"; fails "mv $path $path.old"
done` + "\n"
}

// startInSandbox starts script under offing run, and returns once it has created the file .git/ready.
func (f *fixture) startInSandbox(script string) (cmd *exec.Cmd, waitForOutput func() string) {
	f.t.Helper()
	cmd = f.newCommand(f.offing, "run", "--", "sh", "-c", scriptPrelude+waitUntilScript+script)
	var output strings.Builder
	cmd.Stdout, cmd.Stderr = &output, &output
	assertNoError(f.t, cmd.Start())
	f.waitForFile(".git/ready")
	return cmd, func() string {
		if err := cmd.Wait(); cmd.ProcessState.ExitCode() > 0 {
			f.t.Errorf("%v:\n%s", err, output.String())
		}
		return output.String()
	}
}

func TestRun_GitUpdatesProtectedFiles(t *testing.T) {
	for _, command := range []string{"switch -q other", "rebase -q other", "merge -q --no-edit other"} {
		t.Run(command, func(t *testing.T) {
			f := newGitFixture(t)
			f.runOnHost(branchesScript + "cp .git/info/exclude ~/exclude")
			output := f.runInSandbox("git switch -q other; git switch -q main; git " + command + "\n" + commitScript + "git clean -qfdx\n" + checkOtherScript)
			texttest.AssertNotContains(t, output, "set aside", "unable", "kept on the host")
			f.runOnHost(checkOtherScript + `test -z "$(git status --porcelain --ignored)"; cmp .git/info/exclude ~/exclude`)
		})
	}
}

func TestRun_UnreviewedChangesSetAside(t *testing.T) {
	f := newGitFixture(t)
	f.runOnHost(initRepoScript + `git remote add origin https://user:host-secret@example.test/repo
git config http.extraheader 'Authorization: host-secret'; git config include.path ../local.conf; git config core.hooksPath tools/hooks
mkdir -p tools/hooks .cargo agent .vscode; touch script .npmrc .cargo/config.toml .vscode/settings.json; ln -s ../../script .git/hooks/pre-push; ln -s agent .cursor
git add -A; git commit -qm more; cp .git/config ~/config; echo '*.orig' >~/ignore; git config --global core.excludesFile '~/ignore'`)
	const files = ".git/hooks/pre-commit local.conf tools/hooks/post-merge script .npmrc .cargo/config.toml .claude/skills/x/SKILL.md .codex/hooks.json .idea/workspace.xml .mcp.json agent/hooks.json"
	output := f.runInSandbox(`for path in .git tools .cargo .cursor; do fails "mv $path moved"; done; fails "rm .cursor"; fails "ln .npmrc alias"; echo ../other >.git/commondir; rm .git/commondir
mkdir -p .claude/skills/x .codex .idea; for file in ` + files + `; do echo '#unreviewed' >$file; done; rm .vscode/settings.json; touch a.orig; git check-ignore a.orig
git config core.pager unreviewed; git remote add unreviewed https://example.test/chosen; git config branch.main.remote unreviewed
git config --list; git commit -qm npmrc .npmrc`)
	texttest.AssertContains(t, output, "remote.origin.url=https://example.test/repo", "core.pager, remote.unreviewed.url", "branch.main.remote that need", ".vscode/settings.json was deleted in the sandbox")
	texttest.AssertNotContains(t, output, "host-secret")
	for file := range strings.FieldsSeq(files) {
		match := regexp.MustCompile(`offing: ` + file + ` has content .* set aside in (.*)`).FindStringSubmatch(output)
		if match == nil || f.runOnHost("cat "+match[1]) != "#unreviewed\n" {
			t.Errorf("%s was not set aside:\n%s", file, output)
		}
	}
	const checkScript = `cmp .git/config ~/config; fails "grep -rq unreviewed ` + files + `"; test ! -e .git/commondir; test ! -e .claude; test -e .vscode/settings.json`
	f.runOnHost(checkScript)
	// A commit of an earlier run is not a reviewed one.
	texttest.AssertContains(t, f.runInSandbox("git checkout -q .npmrc; grep -q unreviewed .npmrc"), ".npmrc has content")
	f.runOnHost(checkScript)
}

func TestRun_GitCommandsThatWriteConfiguration(t *testing.T) {
	f := newGitFixture(t)
	f.runOnHost("mkdir -p ~/remotes/lib ~/remotes/app; cd ~/remotes/lib; " + initRepoScript + "cd ../app; " + initRepoScript + `git submodule add -q ../lib vendor/lib
git commit -qm lib; git branch topic; cd ~/project; git clone -q ~/remotes/app .; git config credential.helper store; git worktree add -q .claude/worktrees/old
git worktree add -q --detach ~/outside; git -C ~/outside commit -q --allow-empty -m detached`)
	output := f.runInSandbox(`git branch -m renamed; git switch -q --track origin/topic; git worktree remove .claude/worktrees/old
git worktree add -q first; git worktree add -q second; git worktree remove first; git worktree add -q .claude/worktrees/feature
(cd .claude/worktrees/feature; `+commitScript+`); git -c protocol.file.allow=always submodule -q update --init
git -c gc.worktreePruneExpire=now gc -q --prune=now`, "--read", f.resolvePath("~/remotes"))
	if lines := strings.Count(output, "\n"); lines != 1 {
		t.Errorf("expected only the summary:\n%s", output)
	}
	texttest.AssertContains(t, f.runOnHost(`git fsck 2>&1; git rev-parse --abbrev-ref renamed@{u} topic@{u}; git config credential.helper; fails "git config branch.main.remote"
git submodule status | grep -q '^ '; test "$(git worktree list | wc -l)" = 4; fails "git worktree list | grep locked"
for tree in ~/outside .claude/worktrees/feature second vendor/lib; do git -C $tree log -1 --format=%s; test -z "$(git -C $tree status --porcelain)"; done`),
		"origin/main\norigin/topic\nstore\ndetached\nsecond\nlib\nfirst")
}

func TestRun_HostGitDuringRun(t *testing.T) {
	f := newGitFixture(t)
	f.runOnHost(branchesScript)
	_, waitForOutput := f.startInSandbox(`touch .git/ready; waitUntil 'test -e .git/switched'
waitUntil 'grep -q marker .git/config && test -z "$(git status --porcelain)"'
` + checkOtherScript + `git worktree add -q .claude/worktrees/feature; git worktree remove .claude/worktrees/feature; git switch -q main; touch .git/returned
waitUntil 'test -e .git/checked'; mkdir .codex; echo unreviewed >.codex/hooks.json; echo unreviewed >.npmrc; ` + installHooksScript + `touch .git/installed; waitUntil 'test -e .git/finished'`)
	f.runInSandbox("true") // A second session must not disturb the first.
	f.runOnHost(waitUntilScript + `test -z "$(git status --porcelain)"; git clean -qfd; git switch -q other; git config core.editor marker; touch .git/switched
waitUntil 'test -e .git/returned'; waitUntil 'grep -q main .envrc && test -z "$(git status --porcelain)"'; touch .git/checked
waitUntil 'test -e .git/installed'; ` + commitScript + `test ! -e ~/ran; fails "grep -r unreviewed .codex .npmrc"; touch .git/finished`)
	texttest.AssertContains(t, waitForOutput(), "core.fsmonitor that need your review")
	f.runOnHost(`test -z "$(git status --porcelain --ignored)"; test ! -e .codex`)
}

func TestRun_KilledRunIsReviewed(t *testing.T) {
	f := newGitFixture(t)
	f.runOnHost(branchesScript)
	cmd, waitForOutput := f.startInSandbox(`git switch -q other; git branch -q --track topic main; echo unreviewed >.vscode/tasks.json
mkdir -p deep/er/still; (cd deep/er/still; ` + initRepoScript + installHooksScript + `); ` + installHooksScript + "touch .git/ready; sleep 1000")
	assertNoError(t, cmd.Process.Kill())
	waitForOutput()
	f.runOnHost(waitUntilScript + `git commit -q --allow-empty -m host; waitUntil 'test -s ~/.local/state/offing/run/project-*/notices'
git -C deep/er/still commit -q --allow-empty -m host; test ! -e ~/ran; rm -rf deep; git config branch.topic.merge; test ! -e .git/commondir
` + checkOtherScript)
	texttest.AssertContains(t, f.runInSandbox("true"), "was killed: .vscode/tasks.json has content", "was killed: deep/er/still/.git/config")
}

// Git on the host runs while the command is paused after each step, so no periodic inspection can hide a fault.
func TestRun_NestedRepositoryRunsNothingOnHost(t *testing.T) {
	f := newGitFixture(t)
	f.runOnHost(initRepoScript + "mkdir -p deep/er/old; cd deep/er/old; " + initRepoScript + "cd ~/project; git worktree add -q linked; mkfifo .git/request .git/reply")
	const config = `printf '[core]\nrepositoryformatversion=0\nbare=false\nworktree=.\nfsmonitor="touch ~/ran; false"\n'`
	_, waitForOutput := f.startInSandbox(`touch .git/ready
checkOnHost() { git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),$1; echo $1 >.git/request; read _ <.git/reply; git rm -qf --cached $1; }
createGitDir() { mkdir -p $1/objects $1/refs; ` + config + ` >$1/config; echo 'ref: refs/heads/main' >$1/HEAD; }
mkdir -p node_modules/x; (cd node_modules/x; ` + initRepoScript + installHooksScript + `); checkOnHost node_modules/x
mv node_modules/x moved; test -n "$(git -C moved config core.fsmonitor)"; checkOnHost moved
(cd deep/er/old; ` + installHooksScript + `); checkOnHost deep/er/old
createGitDir store; checkOnHost store; mkdir renamed file link
fails "ln -s ../store link/.git"; fails "ln -s ../store .git/modules"; echo 'gitdir: ../store' >file/.git; checkOnHost file
echo ../../../store >.git/worktrees/linked/commondir; checkOnHost linked
mkdir bare; echo 'ref: refs/heads/main' >bare/ref; mkdir bare/objects bare/refs; ` + config + ` >bare/config; ln -s ref bare/HEAD; mv bare/ref bare/HEAD || true; checkOnHost bare
createGitDir prepared; mv prepared renamed/.git; checkOnHost renamed
echo end >.git/request`)
	texttest.AssertContains(t, f.runOnHost(`while read dir <.git/request; test $dir != end; do
git status || true; git -C $dir status || true; git -C $dir commit --allow-empty -m host || true; if test -e ~/ran; then echo "executed for $dir"; rm ~/ran; fi; echo >.git/reply
done 2>&1 | grep -e ^executed || echo nothing`), "nothing")
	texttest.AssertContains(t, waitForOutput(), "moved/.git/config could have made git execute", "file/.git could", "store/config could", "linked/commondir could")
	f.runOnHost(`for dir in moved deep/er/old renamed linked; do git -C $dir commit -q --allow-empty -m host; done; test ! -e ~/ran`)
}

// Each replacement on the host detaches a mount, while the command keeps writing to that path.
func TestRun_ReplacedPathStaysProtected(t *testing.T) {
	f := newGitFixture(t)
	f.runOnHost(branchesScript)
	const files = ".git/config .git/config.lock .npmrc .envrc .mcp.json .vscode/settings.json"
	_, waitForOutput := f.startInSandbox(`touch .git/ready; until test -e .git/finished; do
for file in ` + files + `; do if test -e $file; then { echo '#unreviewed' >>$file; } 2>/dev/null || true; fi; done; done`)
	f.runOnHost(`trap 'touch .git/finished' EXIT; for attempt in $(seq 10); do for branch in other main; do
git config core.editor $branch || true; git switch -qf $branch || true; fails "grep -qs unreviewed ` + files + `"; done; done`)
	waitForOutput()
}

func TestRun_ProtectedFilesCanBeRenamed(t *testing.T) {
	f := newGitFixture(t)
	f.runOnHost(branchesScript + "git rm -q --cached .envrc; git commit -qm untrack; echo local | tee .envrc >.mcp.json")
	output := f.runInSandbox(`git stash -qu; test ! -e .envrc; test ! -e .mcp.json; git stash pop -q; grep -q local .mcp.json
git mv .npmrc npmrc; test ! -e .npmrc; git mv npmrc .npmrc; git mv .vscode/old.json old.json; git commit -qm move
sed -i s/main/unreviewed/ .npmrc; grep -q unreviewed .npmrc; mv .envrc envrc; test ! -e .envrc; mv .mcp.json mcp; mv mcp .mcp.json`)
	texttest.AssertContains(t, output, ".npmrc has content", ".envrc was deleted in the sandbox, but kept on the host")
	texttest.AssertNotContains(t, output, ".mcp.json", "old.json")
	texttest.AssertContains(t, f.runOnHost("cat .npmrc .envrc .mcp.json; git status --porcelain"), "main\nlocal\nlocal\n?? .envrc\n?? .mcp.json\n?? envrc\n")
}

func TestRun_NewRepositoryReviewed(t *testing.T) {
	f := newGitFixture(t)
	f.runInSandbox("touch plain")
	f.runOnHost(`test "$(ls -A)" = plain`)
	output := f.runInSandbox(initRepoScript + `git remote add origin https://example.test/chosen; git worktree add -q linked
mkdir -p deep/er/still; (cd deep/er/still; ` + initRepoScript + installHooksScript + `); ` + installHooksScript + `
git init -q --bare deep/bare; git -C deep/bare config alias.x '!touch ~/ran'; mkdir deep/link; echo "gitdir: $HOME" >deep/link/.git
mkdir deep/up; ln -s ~ deep/up/home; echo "gitdir: home/../x" >deep/up/.git; echo unreviewed >.mcp.json; git add -f .mcp.json; git commit -qm mcp; git rm -q .mcp.json; git commit -qm undo; chmod 100 deep/er`)
	texttest.AssertContains(t, output, "offing: .git/config could", "deep/er/still/.git/hooks/post-commit", "deep/bare/config", "deep/link/.git", "deep/up/.git")
	texttest.AssertContains(t, f.runOnHost(`git status; git commit -q --allow-empty -m second; git -C deep/er/still commit -q --allow-empty -m x; git -C linked status; test ! -e ~/ran
test -z "$(git remote)"; test ! -e .git/hooks/post-commit; git log --format=%s
chmod 755 deep/er; cd deep/er/still; git config core.editor mine; touch .git/hooks/pre-push`), "second\nundo\nmcp\nfirst")
	texttest.AssertContains(t, f.runInSandbox("git restore --source HEAD~2 .mcp.json"), ".mcp.json has content")
	// What the user has configured since is kept.
	texttest.AssertNotContains(t, f.runInSandbox("git init -q inner; git -C deep/er/still config pull.rebase true"), "renamed to")
	f.runInSandbox(`GIT_SEQUENCE_EDITOR="sed -i '1i break'" git rebase -qi --exec 'touch ~/ran' HEAD~1; echo x/y >.git/rebase-merge/strategy`)
	f.runOnHost("test ! -e .git/rebase-merge/strategy; git rebase --continue; test ! -e ~/ran")
}

func TestRun_WorkTreesAndSubmodules(t *testing.T) {
	f := newGitFixture(t)
	f.runOnHost("mkdir ~/lib; cd ~/lib; " + initRepoScript + "cd ~/project; " + initRepoScript + `git submodule add -q ~/lib vendor/lib; git commit -qm lib
git worktree add -q ~/linked; git worktree add -q ~/sibling; touch private; mkdir ~/download; echo "gitdir: $HOME/lib/.git" >~/download/.git`)
	main := f.dir
	module := main + "/.git/modules/vendor/lib"
	buildWriteScript := func(files string) string { return "for file in " + files + "; do echo '#unreviewed' >>$file; done\n" }
	f.runInSandbox(`fails "mv vendor moved"; cd vendor/lib; ` + commitScript + "cd ../..; git commit -qam bump\n" +
		buildWriteScript("vendor/lib/.git "+module+"/config "+module+"/hooks/pre-push .git/worktrees/linked/commondir"))

	f.dir = f.resolvePath("~/linked")
	f.runInSandbox(buildReadOnlyCheck(main+"/.git/worktrees/linked/commondir") + "test ! -e " + main + "/private; " + commitScript +
		buildWriteScript(".git "+main+"/.git/config "+main+"/.git/hooks/pre-push "+main+"/.git/worktrees/sibling/HEAD"))
	texttest.AssertContains(t, f.runOnHost("git log --format=%s"), "second")

	f.dir = main + "/vendor/lib"
	f.runInSandbox("git commit -q --allow-empty -m third\n" + buildWriteScript(".git "+module+"/config"))
	f.runOnHost(`fails "grep -rq unreviewed ~/project ~/linked"`)

	f.dir = f.resolvePath("~/download")
	f.runInSandbox("test ! -e " + f.home + "/lib")
}
