//go:build linux

package session_test

import (
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
)

func TestRun_Chromium(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "chromium")
	f, _ := newDefaultFixture(t)
	f.writeFile("page.html", "<script>document.write('rendered ' + 6 * 7)</script>")
	texttest.AssertContains(t, f.runInSandbox("chromium --headless --dump-dom page.html"), "rendered 42")
}

func TestRun_SdkmanMaven(t *testing.T) {
	t.Parallel()
	maven, err := filepath.EvalSymlinks(testtool.RequireProgram(t, "mvn"))
	assertNoError(t, err)
	f, _ := newDefaultFixture(t)
	f.runOnHost(`mkdir -p ~/.sdkman/candidates/maven; cd ~/.sdkman/candidates/maven; cp -RL ` + filepath.Dir(filepath.Dir(maven)) + ` 3; ln -s 3 current
		echo '<settings><servers><server><id>a</id><password>host-secret</password></server></servers></settings>' >3/conf/settings.xml`)
	f.addEnv("PATH=" + f.home + "/.sdkman/candidates/maven/current/bin:" + os.Getenv("PATH"))
	f.writeFile("pom.xml", "<project><modelVersion>4.0.0</modelVersion><groupId>test</groupId><artifactId>app</artifactId><version>1</version></project>")
	output := f.runInSandbox("mvn --batch-mode --show-version --offline validate; cat $SDKMAN_DIR/candidates/maven/current/conf/settings.xml")
	texttest.AssertContains(t, output, "Maven home: "+f.home+"/.sdkman", "BUILD SUCCESS")
	texttest.AssertNotContains(t, output, "host-secret")
}

// nvm is in no package registry. This checks what it needs: its directory, and no variable that sets npm's prefix.
func TestRun_NvmRequirements(t *testing.T) {
	t.Parallel()
	f, _ := newDefaultFixture(t)
	f.writeFile("~/.nvm/nvm.sh", `nvm() { cat "$NVM_DIR"/versions/node/$2/etc/npmrc; "$NVM_DIR"/versions/node/$2/bin/node; }`)
	f.writeFile("~/.nvm/versions/node/v1/bin/node", "#!/bin/sh\necho node v1 ran")
	f.writeFile("~/.nvm/versions/node/v1/etc/npmrc", "host-secret")
	output := f.runInSandbox(`. ~/.nvm/nvm.sh; nvm run v1; fails "env | grep -i '^\(npm_config_\)*prefix='"`)
	texttest.AssertContains(t, output, "node v1 ran")
	texttest.AssertNotContains(t, output, "host-secret")
}

func TestRun_PreCommitWithRemoteRepository(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "pre-commit")
	f, _ := newDefaultFixture(t)
	f.addEnv("GIT_AUTHOR_NAME=a", "GIT_AUTHOR_EMAIL=a@example.test", "GIT_COMMITTER_NAME=a", "GIT_COMMITTER_EMAIL=a@example.test")
	f.writeFile("~/hooks/.pre-commit-hooks.yaml", "- {id: greet, name: remote hook, entry: 'true', language: system}")
	f.runOnHost("cd ~/hooks; git init -q; git add .; git commit -qm hooks; git tag v1.0; git update-server-info; git init -q ~/project; cd ~/project; pre-commit install")
	commit := func(repository string, flags ...string) string {
		f.writeFile(".pre-commit-config.yaml", "repos: [{repo: '"+repository+"', rev: v1.0, hooks: [{id: greet}]}]")
		return f.runOffing(append(flags, "--", "sh", "-c", "git add . && git commit -m change")...).Output
	}
	texttest.AssertContains(t, commit("https://git.test/hooks"), "--allow git.test")
	address, _ := startCountingServer(t, http.FileServer(http.Dir(f.resolvePath("~/hooks/.git"))))
	texttest.AssertContains(t, commit("http://"+address+"/", "--allow", address), "remote hook.....", "Passed", "1 file changed")
}
