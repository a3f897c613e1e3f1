//go:build unix

package outbox_test

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"offing/internal/agent/outbox"
	"offing/internal/testutil/texttest"
)

func TestPushBundles_RunsNoWorkspaceCode(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.runScript(`echo '* diff=trap filter=trap' >.gitattributes; git add .gitattributes; commit a`)
	head := f.putBundle().Head
	f.runScript(`printf '#!/bin/sh\necho "$0" >>"%s/ran"\n' "$ROOT" >trap; chmod +x trap; git init -q --bare "$ROOT/decoy.git"
		git replace HEAD main; mkdir -p bin .git/hooks; echo "$ROOT/decoy.git/objects" >.git/objects/info/alternates
		for name in pre-push reference-transaction post-index-change pre-auto-gc; do cp trap .git/hooks/$name; done
		for name in git ssh git-upload-pack git-receive-pack; do cp trap bin/$name; done
		# The user's own hook could check out the commits and run their tests.
		mkdir ~/hooks; cp trap ~/hooks/pre-push; git config --global core.hooksPath ~/hooks; git config core.hooksPath "$PWD/.git/hooks"
		git config url."$ROOT/decoy.git".insteadOf "$ROOT/remote.git"; git config url."$ROOT/decoy.git".pushInsteadOf "$ROOT/remote.git"
		for name in push log fetch index-pack; do git config alias.$name "!$PWD/trap"; done
		for key in core.sshCommand core.pager core.alternateRefsCommand credential.helper diff.external diff.trap.textconv filter.trap.clean core.fsmonitor; do
			git config $key "$PWD/trap"
		done
		git status >/dev/null 2>&1 || true; rm "$ROOT/ran" # rm fails unless git ran the script.`)
	clean := f.env
	f.env = append(clean[:len(clean):len(clean)], "PATH="+f.workspace+"/bin:bin:"+os.Getenv("PATH"), "GIT_DIR="+f.workspace+"/.git", "GIT_COMMON_DIR="+f.workspace+"/.git")
	f.opts.Patch = true
	texttest.AssertContains(t, strings.Join(assertSingleBundle(t, f.listBundles(), outbox.Ready, "").Patch, "\n"), "+line of a")
	assertSingleBundle(t, f.pushBundles(nil), outbox.Pushed, "")
	f.env = clean
	if ran, err := os.ReadFile(f.root + "/ran"); err == nil {
		t.Errorf("workspace programs were executed:\n%s", ran)
	}
	texttest.AssertContains(t, f.listRemoteRefs(), "refs/heads/agent/work "+head)
	if refs := f.runScriptIn(f.root+"/decoy.git", `git for-each-ref`); refs != "" {
		t.Errorf("refs were pushed to the decoy remote: %s", refs)
	}
}

func TestPushBundles_MalformedBundles(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.runScript(`commit a; git tag -am Tag v1`)
	putResult, before := f.putBundle(), f.listRemoteRefs()
	valid, err := os.ReadFile(putResult.File)
	assertNoError(t, err)
	ref := putResult.Head + " refs/heads/agent/work"
	replaceRef := func(line string) []byte { return bytes.Replace(valid, []byte(ref), []byte(line), 1) }
	flipped := bytes.Clone(valid)
	flipped[len(flipped)-40] ^= 1
	packed := func(head, objects string) []byte {
		f.runScript(fmt.Sprintf(`head=%s; { printf '# v2 git bundle\n%%s refs/heads/agent/work\n\n' $head; echo $head | git pack-objects -q --stdout %s; } >"$ROOT/made"`, head, objects))
		content, err := os.ReadFile(f.root + "/made")
		assertNoError(t, err)
		return content
	}
	type bad struct {
		content []byte
		reason  string
	}
	cases := map[string]bad{
		"empty":        {nil, "not a git bundle"},
		"truncated":    {valid[:len(valid)-30], "corrupt"},
		"flipped bit":  {flipped, "corrupt"},
		"two refs":     {replaceRef(ref + "\n" + putResult.Head + " refs/heads/main"), "not a git bundle"},
		"filter":       {bytes.Replace(valid, []byte("# v2 git bundle\n"), []byte("# v3 git bundle\n@filter=blob:none\n"), 1), "not a git bundle"},
		"deletion":     {replaceRef(strings.Repeat("0", 40) + " refs/heads/agent/work"), "corrupt"},
		"only commit":  {packed("$(git rev-parse HEAD)", ""), "corrupt"},
		"tag object":   {packed("$(git rev-parse v1)", "--revs"), "does not point to a commit"},
		"tree of .git": {packed(`$(git commit-tree -p main -m Tree $(printf '040000 tree %s\t.git\n' $(git rev-parse HEAD^{tree}) | git mktree))`, "--revs"), "hasDotgit"},
	}
	for _, name := range []string{"HEAD", "refs/tags/agent/v1", "refs/replace/" + putResult.Head} {
		cases[name] = bad{replaceRef(putResult.Head + " " + name), "only branches"}
	}
	for _, name := range []string{"agent/../main", "agent/a:refs/heads/main", "agent/a --force", "agent/$(id)", "agent/*", "agent/\x1b[2J", "agent/\u202e", "agent/\xff", "agent/a.lock", "agent/", "-agent"} {
		cases[name] = bad{replaceRef(putResult.Head + " refs/heads/" + name), "not a valid branch name"}
	}
	for name, c := range cases {
		assertNoError(t, os.WriteFile(putResult.File, c.content, 0o644))
		if actual := f.pushBundles(confirmAll); len(actual) != 1 || actual[0].State != outbox.Refused || !strings.Contains(actual[0].Reason, c.reason) {
			t.Errorf("%q: bundle = %+v, expected state refused with reason %q", name, *actual[0], c.reason)
		}
	}
	if after := f.listRemoteRefs(); after != before {
		t.Errorf("the remote has changed:\n%s", after)
	}
	assertNoError(t, os.WriteFile(putResult.File, valid, 0o644))
	assertSingleBundle(t, f.pushBundles(nil), outbox.Pushed, "")
}

func TestPushBundles_IrregularOrOversizedFiles(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.runScript(`commit a`)
	f.runScript(`mv ` + f.putBundle().File + ` "$ROOT/real.bundle"`)
	f.opts.Config.MaxSize = 4096
	for script, reason := range map[string]string{
		`ln -s "$ROOT/real.bundle" $f`: "not a regular file", `mkfifo $f`: "not a regular file", `mkdir $f`: "not a regular file",
		`head -c 4097 /dev/zero >$f`: "larger than 4.0 KiB",
	} {
		f.runScript(`f=$OUTBOX/a.bundle; rm -rf $f; ` + script)
		assertSingleBundle(t, f.pushBundles(confirmAll), outbox.Refused, reason)
	}
	for _, c := range [][2]string{
		{`cd $OUTBOX; touch $(seq 1001)`, "more than 1000"},
		{`rm -r $OUTBOX; ln -s "$ROOT" $OUTBOX`, "is not a directory"},
		{`rm $OUTBOX; mkfifo $OUTBOX`, "is not a directory"},
		{`mv .git "$ROOT/other.git"; echo "gitdir: $ROOT/other.git" >.git`, "does not point to a repository"},
		{`mkfifo pipe; echo "gitdir: pipe" >.git`, "does not point to a repository"},
	} {
		f.runScript(c[0])
		_, err := f.openOutbox().ListBundles(t.Context())
		assertErrorContains(t, err, c[1])
	}
}

func TestOpen_RejectsPathsInWorkspace(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.runScript(`commit a; ln -s "$ROOT/remote.git" link`)
	f.putBundle()
	for _, change := range []func(*outbox.Options){
		func(o *outbox.Options) { o.ConfigFile = f.workspace + "/offing.toml" },
		func(o *outbox.Options) { o.StateDir = f.workspace + "/state" },
		func(o *outbox.Options) { o.Config.Remote = outbox.Remote(f.workspace + "/link") },
		func(o *outbox.Options) { o.Config.Remote = outbox.Remote("file://" + f.workspace) },
	} {
		opts := f.opts
		change(&opts)
		_, err := outbox.Open(opts)
		assertErrorContains(t, err, "is in the workspace")
	}
	f.opts.Config.Remote = ""
	assertSingleBundle(t, f.listBundles(), outbox.Waiting, "no remote is set")
	assertErrorContains(t, f.openOutbox().PushBundles(t.Context(), confirmAll, nil), "no remote is set")
}
