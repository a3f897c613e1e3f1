//go:build linux

package session_test

import (
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"

	"offing/internal/api"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
	"offing/internal/testutil/wait"
)

func TestRun_FileSystemAndEnvironment(t *testing.T) {
	t.Parallel()
	f, _ := newDefaultFixture(t)
	f.writeFile("~/go/bin/gotool", "#!/bin/sh\necho gotool ran")
	f.writeFile("~/go/src/private.go", "")
	f.writeFile("~/.nvm/v1/lib/node_modules/tool/cli", "#!/bin/sh\necho linked tool ran")
	f.writeFile("~/.nvm/v1/etc/npmrc", "host-secret")
	f.createDir(f.resolvePath("~/.nvm/v1/bin"))
	assertNoError(t, os.Symlink("../lib/node_modules/tool/cli", f.resolvePath("~/.nvm/v1/bin/tool")))
	f.writeFile("~/notes/read", "readable")
	f.addEnv("PATH="+f.home+"/go/bin:"+f.home+"/.nvm/v1/bin:"+f.home+":/tmp:/usr/bin:/bin", "REAL="+f.home, "UNLISTED=host-secret", "LC_TIME=C")
	f.writeFile("~/secret", "host-secret")
	output := f.runInSandbox(`
		gotool; tool; cat $REAL/notes/read $REAL/.nvm/v1/etc/npmrc; env; echo persistent >~/persistent; echo created >created; echo scratch >/tmp/scratch
		test "$HOME" != "$REAL"; grep -q 'CapEff:.0*$' /proc/self/status; grep -q 'CapBnd:.0*$' /proc/self/status
		test -z "$(tail -n +2 /proc/net/route)"
		for path in $REAL/secret $REAL/go/src /etc/shadow /etc/resolv.conf /run; do fails "ls $path"; done
		for path in /new /etc/new /usr/new $REAL/go/bin/new $REAL/notes/read ~/.npmrc ~/.cargo/config.toml /offing/bin/offing /proc/self/comm; do
			fails "echo x >>$path"
		done
		fails "mv ~/.cargo ~/.moved"; fails "rm ~/.npmrc"; fails "ls /proc/1/fd/"; fails "ls /proc/1/root/"
		fails "unshare -Urm umount ~/.npmrc"`, "--env", "REAL", "--env", "SET=a,b", "--read", f.resolvePath("~/notes"))
	texttest.AssertContains(t, output, "gotool ran", "linked tool ran", "readable", "SET=a,b", "LC_TIME=C", "OFFING_SESSION="+parseSessionID(t, output))
	texttest.AssertNotContains(t, output, "host-secret")
	texttest.AssertContains(t, f.runInSandbox("cat ~/persistent created; test ! -e /tmp/scratch"), "persistent\ncreated")
	f.dir = filepath.Dir(f.writeFile("~/other/file", ""))
	f.runInSandbox("test ! -e ~/persistent")
}

func TestRun_InvalidOptions(t *testing.T) {
	t.Parallel()
	f, _ := newDefaultFixture(t)
	f.addEnv("OFFING_TOKEN=any-text")
	f.createDir(f.resolvePath("~/.ssh"))
	project := f.dir
	for _, c := range []struct {
		dir, flags, expectedText string
		env                      []string
	}{
		{dir: "/", expectedText: "contains your home directory"},
		{dir: f.home, expectedText: "contains your home directory"},
		{dir: f.resolvePath("~/.ssh"), expectedText: "your credentials"},
		{dir: "/etc", expectedText: "system files"},
		{env: []string{"OFFING_STORAGE=" + project + "/store"}, expectedText: "the mirror's store"},
		{flags: "--write " + f.home, expectedText: "contains your home directory"},
		{flags: "--read " + f.resolvePath("~/.ssh"), expectedText: "would expose"},
		{flags: "--read " + f.resolvePath("missing"), expectedText: "no such file"},
		{flags: "--env OFFING_TOKEN", expectedText: "must not enter the sandbox"},
		{flags: "--allow https://example.test/", expectedText: "expected a host"},
		{flags: "--route github", expectedText: "set GITHUB_TOKEN or GH_TOKEN"},
		{flags: "--route other", expectedText: "is not a preset"},
		{flags: "--ring agents", expectedText: "cannot choose a ring"},
		{flags: "--min-age 1d", expectedText: "embedded mirror"},
	} {
		q := *f
		q.env = append(c.env, f.env...)
		if c.dir != "" {
			q.dir = c.dir
		}
		actual := q.runOffing(append(strings.Fields(c.flags), "--", "echo", "command-executed")...)
		if actual.Code != 2 || !strings.Contains(actual.Output, c.expectedText) || strings.Contains(actual.Output, "command-executed") {
			t.Errorf("%+v: status %d:\n%s", c, actual.Code, actual.Output)
		}
	}
	f.runOnHost(`test -z "$(ls -A)"`)
}

func TestRun_UserNamespacesUnavailable(t *testing.T) {
	t.Parallel()
	f, _ := newDefaultFixture(t)
	// The limit applies only to the user namespace that unshare creates.
	actual := f.runProgram("unshare", "-Ur", "sh", "-c", `echo 0 >/proc/sys/user/max_user_namespaces; exec "$0" run -- echo command-executed`, f.offing)
	if actual.Code != 2 {
		t.Errorf("exit status = %d, expected 2", actual.Code)
	}
	texttest.AssertContains(t, actual.Output, "cannot confine", "sysctl user.max_user_namespaces")
	texttest.AssertNotContains(t, actual.Output, "command-executed")
}

func TestRun_ExitStatusAndStreams(t *testing.T) {
	t.Parallel()
	f, _ := newDefaultFixture(t)
	f.writeFile("plain", "exit 9")
	for command, expected := range map[string]int{"sh|-c|exit 42": 42, "sh|-c|kill -9 $$": 137, "no-such-command": 127, "/etc/passwd": 126, "./plain": 9} {
		if actual := f.runOffing(strings.Split(command, "|")...); actual.Code != expected {
			t.Errorf("%s: exit status = %d, expected %d:\n%s", command, actual.Code, expected, actual.Output)
		}
	}
	cmd := f.newCommand(f.offing, "run", "--", "sh", "-c", `cat; printf %s "$1"; test ! -e /proc/self/fd/5`, "sh", "\xff--help")
	cmd.Stdin = strings.NewReader("piped ")
	leaked, err := os.Open(f.home)
	assertNoError(t, err)
	defer leaked.Close()
	cmd.ExtraFiles = []*os.File{leaked, leaked, leaked}
	if output, err := cmd.Output(); err != nil || string(output) != "piped \xff--help" {
		t.Errorf("stdout = %q, error = %v", output, err)
	}
}

// Every sandboxed process inherits the pipe, so EOF means that all of them have exited.
func TestRun_KillsRemainingProcesses(t *testing.T) {
	t.Parallel()
	for signal, expected := range map[syscall.Signal]int{syscall.SIGTERM: 7, syscall.SIGKILL: -1} {
		f, _ := newDefaultFixture(t)
		cmd := f.newCommand(f.offing, "run", "--", "sh", "-c", `trap 'exit 7' TERM; setsid sleep 1000 & touch ready; wait`)
		output, err := cmd.StdoutPipe()
		assertNoError(t, err)
		assertNoError(t, cmd.Start())
		f.waitForFile("ready")
		assertNoError(t, cmd.Process.Signal(signal))
		assertNoError(t, output.(*os.File).SetReadDeadline(time.Now().Add(time.Minute)))
		_, err = io.ReadAll(output)
		assertNoError(t, err)
		if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != expected {
			t.Errorf("after %v: %v", signal, cmd.ProcessState)
		}
		f.runInSandbox("true") // The next session removes the placeholders of a killed session.
		f.runOnHost(`test "$(ls -A)" = ready`)
	}
}

func TestRun_TerminalJobControl(t *testing.T) {
	t.Parallel()
	f, _ := newDefaultFixture(t)
	f.writeFile("script", `trap 'echo size $(stty size)' WINCH; trap 'exit 5' INT; echo size $(stty size) on $(tty)
		read line; echo "read $line"; while :; do sleep 0.05; done`)
	f.addEnv("PS1=prompt> ", "TERM=dumb")
	cmd := f.newCommand(testtool.RequireProgram(t, "bash"), "--norc", "--noediting", "-i")
	cmd.SysProcAttr.Setsid, cmd.SysProcAttr.Setctty = true, true
	master, err := pty.StartWithAttrs(cmd, &pty.Winsize{Rows: 30, Cols: 100}, cmd.SysProcAttr)
	assertNoError(t, err)
	defer func() { _, _ = master.Close(), cmd.Wait() }()
	var mu sync.Mutex
	var screen string
	go func() {
		for buffer := make([]byte, 4096); ; {
			n, err := master.Read(buffer)
			if err != nil {
				return
			}
			mu.Lock()
			screen += string(buffer[:n])
			mu.Unlock()
		}
	}()
	t.Cleanup(func() { mu.Lock(); defer mu.Unlock(); t.Log(screen) })
	step := func(keys, expected string) {
		t.Helper()
		_, err := master.WriteString(keys)
		assertNoError(t, err)
		wait.UntilTrue(t, "the screen shows "+expected, func() (found bool) {
			mu.Lock()
			defer mu.Unlock()
			_, after, found := strings.Cut(screen, expected)
			if found {
				screen = after
			}
			return found
		})
	}
	step(`before=$(stty -g); `+f.offing+" run -- sh script\n", "size 30 100 on /dev/pts/0\r\n")
	step("\x1a", "Stopped")
	step("fg\n", "sh script")
	step("typed\n", "read typed")
	assertNoError(t, pty.Setsize(master, &pty.Winsize{Rows: 40, Cols: 120}))
	step("", "size 40 120")
	step("\x03", "0 refused\r\n")
	step("", "prompt>")
	step(`echo status $? $(test "$before" = "$(stty -g)" && echo as before); exit`+"\n", "status 5 as before")
}

func TestRun_HostSockets(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "curl")
	f, _ := newDefaultFixture(t)
	listed, _ := startCountingServer(t, newTextHandler("allowed response"))
	unlisted, calls := startCountingServer(t, newTextHandler("denied response"))
	socket, err := net.Listen("unix", f.resolvePath("host.sock"))
	assertNoError(t, err)
	defer socket.Close()
	f.changeOwner(f.resolvePath("host.sock"))
	go func() { _ = http.Serve(socket, newTextHandler("socket response")) }()
	const overSocket = "curl -sf --noproxy '*' --unix-socket host.sock http://localhost/"
	f.runOnHost(overSocket)
	output := f.runInSandbox(fmt.Sprintf(`fails "%s"; fails "curl -sf %s"; fails "curl -sf --noproxy '' %[2]s"
		curl -sf %s; curl -sf --noproxy '' %[3]s; curl -sf -p --noproxy '' %[3]s`, overSocket, unlisted, listed), "--allow", listed)
	if strings.Count(output, "allowed response") != 3 || calls.Load() != 0 {
		t.Errorf("expected 3 allowed responses and no request to the denied server, which had %d:\n%s", calls.Load(), output)
	}
}

func TestRun_LogsRequestInFlightAtExit(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "curl")
	for _, method := range []string{"GET", "POST"} {
		f, m := newDefaultFixture(t)
		hangingServer, _ := startCountingServer(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			f.writeFile("received", "")
			<-r.Context().Done()
		}))
		output := f.runInSandbox(fmt.Sprintf(`curl -s --noproxy '' -X %s %s & until test -e received; do sleep 0.01; done`, method, hangingServer), "--allow", hangingServer)
		assertLogged(t, getSessionEvents(t, m, parseSessionID(t, output)), api.EventEgress, "pass", hangingServer)
	}
}

func TestGateway_DeniesPrivilegedOperations(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "curl")
	m := mirrortest.New(t)
	addNpmUpstream(m, fakenpm.Release{Name: "recent", Version: "2.0.0", Published: time.Now()})
	m.Start("[rings.agents]\nmin_age = \"500d\"")
	f := newMirrorFixture(t, m)
	f.addEnv("OFFING_TOKEN=" + mirrortest.AdminToken)
	previousSession := parseSessionID(t, f.runInSandbox(`curl -sf $OFFING_SERVER/npm/lib/-/lib-1.0.0.tgz >/dev/null`))
	output := f.runInSandbox(`
		fails "curl -sf $OFFING_SERVER/npm/lib/-/lib-1.0.0.tgz"
		fails "curl -sf -H 'Authorization: Bearer `+mirrortest.AdminToken+`' -H 'Offing-Session: forged' $OFFING_SERVER/npm/lib/-/lib-1.0.0.tgz"
		offing request npm:recent@2.0.0 --reason needed; offing requests | grep recent
		export OFFING_TOKEN=`+mirrortest.AdminToken+`
		for command in "allow npm:recent@2.0.0 --reason r" "block npm:lib --reason r" thaw "token create x --ring default" "token list" "exposure npm:lib"; do
			offing $command 2>&1 | grep -q 'not available in the sandbox'
		done
		for path in metrics "" api/v1/tokens npm/../api/v1/tokens npm/%2e%2e/api/v1/tokens x/api/v1/tokens; do
			test "$(curl -s -o /dev/null -w '%{http_code}' --path-as-is $OFFING_SERVER/$path)" = 403
		done
		curl -sf -H "Authorization: Bearer `+mirrortest.AdminToken+`" -H "Offing-Session: forged" $OFFING_SERVER/api/v1/whoami
		offing log --json --session `+previousSession, "--ring", "agents")
	id := parseSessionID(t, output)
	texttest.AssertContains(t, output, `/`+id+`"`, `"ring": "agents"`, `"session"`)
	texttest.AssertContains(t, output, `"can": "install,request"`)
	texttest.AssertNotContains(t, output, `"session":"`+previousSession, `"session":"forged"`, `"kind":"download"`)
	wait.UntilTrue(t, "the run's token is revoked", func() bool {
		tokens, err := m.NewAPIClient(mirrortest.AdminToken).ListTokens(t.Context())
		return err == nil && !strings.Contains(fmt.Sprint(tokens), id)
	})
	if forged := getSessionEvents(t, m, "forged"); len(forged) > 0 {
		t.Errorf("events were logged with the forged session ID: %+v", forged)
	}
}

// Index, file and API requests share one client connection. Indexes keep the encoding that the client requested.
func TestGateway_ReusesConnection(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "curl")
	f, _ := newDefaultFixture(t)
	output := f.runInSandbox(`cd /tmp; index=$OFFING_SERVER/npm/lib; file=$index/-/lib-1.0.0.tgz
		curl -sf --compressed -D headers -w '%{num_connects} ' -o a $index -o b $file -o c $OFFING_SERVER/api/v1/whoami -o d $index -o e $file
		cmp a d; cmp b e; grep -c gzip headers`)
	texttest.AssertContains(t, output, "1 0 0 0 0 2\n", "1 installed")
}

func TestGateway_EcosystemPaths(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "curl")
	f, _ := newDefaultFixture(t)
	output := f.runInSandbox(`isDenied() { curl -s "$@" | grep -q 'not available in the sandbox'; }
		curl -sf $OFFING_SERVER/lib/-/lib-1.0.0.tgz >/dev/null
		fails "isDenied -d {} $OFFING_SERVER/npm/-/npm/v1/security/advisories/bulk"
		isDenied -d {} $OFFING_SERVER/npm/lib; isDenied -X PUT $OFFING_SERVER/npm/lib; isDenied $OFFING_SERVER/lib
		curl -sf -H 'Offing-Base-Url: http://127.0.0.1:1/' $OFFING_SERVER/npm/lib | grep -q "$OFFING_SERVER/npm/lib/-/"`)
	texttest.AssertContains(t, output, "installed npm:lib@1.0.0")
}

func TestGateway_MirrorBehindTLSProxy(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "curl")
	m := mirrortest.New(t)
	addNpmUpstream(m)
	mirrorURL, err := url.Parse(m.URL)
	assertNoError(t, err)
	tlsProxy := httptest.NewTLSServer(httputil.NewSingleHostReverseProxy(mirrorURL))
	defer tlsProxy.Close()
	m.Start(fmt.Sprintf("public_url = %q\nanonymous = \"default\"", tlsProxy.URL+"/tools/"))
	f := newFixture(t)
	caFile := f.writeFile("~/ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: tlsProxy.Certificate().Raw})))
	f.addEnv("OFFING_SERVER="+tlsProxy.URL+"/tools", "SSL_CERT_FILE="+caFile)
	output := f.runInSandbox(`curl -sf $(curl -sf --compressed $OFFING_SERVER/npm/lib | grep -o 'http[^"]*tgz') >/dev/null`)
	texttest.AssertContains(t, output, "installed npm:lib@1.0.0")
}

func TestRun_AppliesChangeListWhileArchiveIsSlow(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "curl")
	registry, export := fakenpm.New(), osvtest.NewExport()
	registry.PublishReleases(fakenpm.Release{Name: "bad", Version: "1.0.0", Published: getOldPublishTime()})
	var isArchiveStalled atomic.Bool
	source, _ := startCountingServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if isArchiveStalled.Load() && r.Method == http.MethodGet && r.URL.Path == "/npm/all.zip" {
			<-r.Context().Done()
		}
		export.ServeHTTP(w, r)
	}))
	upstream, _ := startCountingServer(t, registry)
	export.AddRecords(osvtest.NewMalware("MAL-0000-1", "npm", "deleted"), osvtest.NewMalware("MAL-0000-2", "npm", "other"))
	f := newFixture(t)
	f.addEnv("OFFING_OSV=http://"+source, "OFFING_NPM_UPSTREAM=http://"+upstream+"/")
	const download = "curl -sf $OFFING_SERVER/npm/bad/-/bad-1.0.0.tgz >/dev/null"
	f.runInSandbox(download)

	// A deletion makes the reload of the archive due.
	isArchiveStalled.Store(true)
	export.RemoveRecord("MAL-0000-1")
	export.AddRecords(osvtest.NewMalware("MAL-0000-3", "npm", "bad"))
	for range 2 {
		output := f.runInSandbox(`fails "` + download + `"`)
		texttest.AssertContains(t, output, "MAL-0000-3")
		texttest.AssertNotContains(t, output, "the sync failed")
	}
}

func TestRun_EmbeddedMirror(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "curl")
	registry := fakenpm.New()
	registry.PublishReleases(fakenpm.Release{Name: "lib", Version: "1.0.0", Published: getOldPublishTime()}, fakenpm.Release{Name: "bad", Version: "1.0.0", Published: getOldPublishTime()})
	upstream, _ := startCountingServer(t, registry)
	export := osvtest.NewExport()
	export.AddRecords(osvtest.NewMalware("MAL-0000-1", "npm", "bad", "1.0.0"))
	f := newFixture(t)
	configFile := f.writeFile("offing.toml", fmt.Sprintf(`
		listen = "0.0.0.0:1"
		public_url = "https://mirror.test/"
		rings.agents = {}
		osv.source = "../advisories"
		npm.upstream = "http://user:upstream-password@%s/"
		pypi.upstream = "http://%[1]s/simple/"
		crates.upstream = "http://%[1]s/index/"`, upstream))
	actual := f.runOffing("--config", configFile, "--", "echo", "command-executed")
	if actual.Code != 2 {
		t.Errorf("exit status without advisories = %d, expected 2", actual.Code)
	}
	texttest.AssertContains(t, actual.Output, "not ready", "--osv")
	texttest.AssertNotContains(t, actual.Output, "command-executed")

	written := t.TempDir()
	assertNoError(t, export.WriteDir(written))
	assertNoError(t, os.CopyFS(f.resolvePath("~/advisories"), os.DirFS(written))) // CopyFS makes the files readable by the test user.
	const script = `curl -sf $(curl -sf $OFFING_SERVER/npm/lib | grep -o 'http[^"]*tgz') >/dev/null
		fails "curl -sf $OFFING_SERVER/npm/bad/-/bad-1.0.0.tgz"; fails "echo >>offing.toml"; cat offing.toml`
	output := f.runInSandbox(script, "--config", configFile)
	texttest.AssertContains(t, output, "installed npm:lib@1.0.0", "MAL-0000-1")
	texttest.AssertNotContains(t, output, "upstream-password")
	assertNoError(t, os.RemoveAll(f.resolvePath("~/advisories")))
	texttest.AssertContains(t, f.runInSandbox(script, "--config", configFile), "MAL-0000-1", "starting with the stored advisories")
	f.runOnHost("test -d ~/.local/share/offing/store; test ! -e ~/.local/share/offing/admin-token")
}
