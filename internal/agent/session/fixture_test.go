//go:build linux

package session_test

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/wait"
)

// testUID is the user ID of child processes when the tests run as root.
const testUID = 54321

// fixture is an unprivileged user with a temporary home directory and a project directory.
type fixture struct {
	t                  *testing.T
	root, home, offing string
	dir                string
	env                []string
}

func newFixture(t *testing.T) *fixture {
	t.Helper()
	root, err := os.MkdirTemp("", "offing-run") // The test user could not access a t.TempDir, which has mode 0700.
	assertNoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(root) })
	assertNoError(t, os.Chmod(root, 0o755))
	f := &fixture{t: t, root: root, home: root + "/home", dir: root + "/home/project", offing: root + "/bin/offing"}
	f.createDir(f.dir)
	f.linkOrCopy(mirrortest.GetBinary(t), f.offing)
	f.env = []string{"HOME=" + f.home, "PATH=" + f.home + "/.cargo/bin:" + f.home + "/go/bin:" + os.Getenv("PATH"), "LANG=C.UTF-8", "NO_COLOR=1"}
	// Any request to a host other than loopback goes to this proxy and fails the test.
	denyProxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		t.Errorf("unexpected request to %s", r.Host)
		w.WriteHeader(http.StatusForbidden)
	}))
	t.Cleanup(denyProxy.Close)
	f.addEnv("HTTP_PROXY="+denyProxy.URL, "HTTPS_PROXY="+denyProxy.URL, "NO_PROXY=127.0.0.1")
	if actual := f.runProgram(testtool.RequireProgram(t, "unshare"), "-Urpfm", "--mount-proc", "true"); actual.Code != 0 && os.Getenv("OFFING_TEST_STRICT") == "" {
		t.Skip("user namespaces are unavailable:", actual.Output)
	}
	return f
}

// newMirrorFixture returns a fixture whose sessions use m, which must be started.
func newMirrorFixture(t *testing.T, m *mirrortest.Mirror) *fixture {
	t.Helper()
	f := newFixture(t)
	f.addEnv("OFFING_SERVER=" + m.URL)
	return f
}

// newDefaultFixture returns a fixture and a mirror with one npm package, "lib", that is past the minimum age.
func newDefaultFixture(t *testing.T) (*fixture, *mirrortest.Mirror) {
	t.Helper()
	m := mirrortest.New(t)
	addNpmUpstream(m)
	m.Start("")
	return newMirrorFixture(t, m), m
}

func getOldPublishTime() time.Time { return time.Now().AddDate(-1, 0, 0) }

func addNpmUpstream(m *mirrortest.Mirror, releases ...fakenpm.Release) string {
	registry := fakenpm.New()
	registry.PublishReleases(append(releases, fakenpm.Release{Name: "lib", Version: "1.0.0", Published: getOldPublishTime()})...)
	return m.AddUpstream("npm", registry, "/").URL
}

func assertNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (f *fixture) addEnv(variables ...string) { f.env = append(f.env, variables...) }

func (f *fixture) changeOwner(path string) {
	if os.Geteuid() == 0 {
		assertNoError(f.t, os.Lchown(path, testUID, testUID))
	}
}

func (f *fixture) createDir(dir string) {
	if _, err := os.Stat(dir); err != nil {
		f.createDir(filepath.Dir(dir))
		assertNoError(f.t, os.Mkdir(dir, 0o755))
		f.changeOwner(dir)
	}
}

func (f *fixture) resolvePath(name string) string {
	if relativePath, ok := strings.CutPrefix(name, "~/"); ok {
		return filepath.Join(f.home, relativePath)
	}
	return filepath.Join(f.dir, name)
}

func (f *fixture) writeFile(name, text string) string {
	path := f.resolvePath(name)
	f.createDir(filepath.Dir(path))
	assertNoError(f.t, os.WriteFile(path, []byte(text), 0o755))
	f.changeOwner(path)
	return path
}

func (f *fixture) readFile(name string) string {
	text, _ := os.ReadFile(f.resolvePath(name))
	return string(text)
}

// linkOrCopy makes the file or tree at from readable at to. It does not change the owner or mode, which a hard link
// shares with the original.
func (f *fixture) linkOrCopy(from, to string) {
	f.t.Helper()
	from, err := filepath.EvalSymlinks(from)
	assertNoError(f.t, err)
	assertNoError(f.t, filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		target := to + strings.TrimPrefix(path, from)
		if f.createDir(filepath.Dir(target)); os.Link(path, target) == nil {
			return nil
		}
		source, err := os.Open(path)
		if err != nil {
			return err
		}
		defer source.Close()
		// A concurrent fork would inherit the write descriptor, and executing the copy would fail with ETXTBSY.
		syscall.ForkLock.RLock()
		defer syscall.ForkLock.RUnlock()
		copied, err := os.OpenFile(target, os.O_CREATE|os.O_WRONLY, 0o755)
		if err != nil {
			return err
		}
		_, err = io.Copy(copied, source)
		return errors.Join(err, copied.Close())
	}))
}

func (f *fixture) newCommand(program string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	f.t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = f.dir, f.env, &syscall.SysProcAttr{}
	if os.Geteuid() == 0 {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: testUID, Gid: testUID}
	}
	return cmd
}

func (f *fixture) runProgram(program string, args ...string) mirrortest.Result {
	f.t.Helper()
	cmd := f.newCommand(program, args...)
	output, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		f.t.Fatal(err)
	}
	return mirrortest.Result{Output: string(output), Code: cmd.ProcessState.ExitCode()}
}

func (f *fixture) runOffing(args ...string) mirrortest.Result {
	f.t.Helper()
	return f.runProgram(f.offing, append([]string{"run"}, args...)...)
}

// scriptPrelude makes a script exit at its first failure. `fails COMMAND` exits if COMMAND succeeds.
const scriptPrelude = `set -e; fails() { if (eval "$1") 2>/dev/null; then echo "unexpected success: $1"; exit 1; fi; }` + "\n"

// runInSandbox runs script under offing run and returns its output. It fails the test if the exit status is not 0.
func (f *fixture) runInSandbox(script string, flags ...string) string {
	f.t.Helper()
	return f.assertSuccess(f.runOffing(append(flags, "--", "sh", "-c", scriptPrelude+script)...))
}

func (f *fixture) runOnHost(script string) string {
	f.t.Helper()
	return f.assertSuccess(f.runProgram("/bin/sh", "-c", scriptPrelude+script))
}

func (f *fixture) assertSuccess(actual mirrortest.Result) string {
	f.t.Helper()
	if actual.Code != 0 {
		f.t.Fatalf("exit status %d:\n%s", actual.Code, actual.Output)
	}
	return actual.Output
}

func (f *fixture) waitForFile(name string) {
	f.t.Helper()
	wait.UntilTrue(f.t, name+" exists", func() bool { _, err := os.Stat(f.resolvePath(name)); return err == nil })
}

func parseSessionID(t *testing.T, output string) string {
	t.Helper()
	found := regexp.MustCompile(`offing: (run-\w+):`).FindStringSubmatch(output)
	if found == nil {
		t.Fatalf("no session summary in:\n%s", output)
	}
	return found[1]
}

// startCountingServer serves h on loopback and counts its requests.
func startCountingServer(t *testing.T, h http.Handler) (address string, requests *atomic.Int64) {
	requests = new(atomic.Int64)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		h.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String(), requests
}

func newTextHandler(text string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, text) })
}
