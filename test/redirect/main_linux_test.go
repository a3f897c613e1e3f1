package redirect

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"offing/internal/api"
	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
)

const namespaceVariable = "OFFING_TEST_NETWORK_NAMESPACE"

// TestMain executes the test binary again in new user and network namespaces.
func TestMain(m *testing.M) {
	if os.Getenv(namespaceVariable) != "" {
		if err := enableLoopback(); err != nil {
			fmt.Println(err)
			os.Exit(1)
		}
		os.Exit(m.Run())
	}
	cmd := exec.Command(os.Args[0], os.Args[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), namespaceVariable+"=1"), os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNET, Pdeathsig: unix.SIGKILL,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}, GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
	if err := cmd.Run(); cmd.ProcessState == nil && os.Getenv("OFFING_TEST_STRICT") == "" {
		fmt.Println("skipped, because user namespaces are unavailable:", err)
		return
	}
	os.Exit(cmd.ProcessState.ExitCode())
}

// enableLoopback brings the loopback interface up, and fails if another interface is up.
func enableLoopback() error {
	interfaces, err := net.Interfaces()
	for _, i := range interfaces {
		if i.Flags&net.FlagUp != 0 {
			err = fmt.Errorf("interface %s is up, so this is not a new network namespace", i.Name)
		}
	}
	socket, socketErr := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	request, requestErr := unix.NewIfreq("lo")
	if err = errors.Join(err, socketErr, requestErr); err != nil {
		return err
	}
	defer unix.Close(socket)
	request.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}

// testMirror is a mirror whose packages have version 1.0.0, which is 30 days old, and version 2.0.0, which is new.
type testMirror struct {
	*mirrortest.Mirror
	npm  *fakenpm.Registry
	pypi *fakepypi.Registry
	// token is in a ring that allows 1.0.0, and strictToken in one that holds both versions.
	token, strictToken string
}

func startMirror(t *testing.T, configText string) *testMirror {
	m := &testMirror{Mirror: mirrortest.New(t), npm: fakenpm.New(), pypi: fakepypi.New()}
	crates := fakecrates.New()
	for _, release := range []struct {
		version   string
		published time.Time
	}{{"1.0.0", time.Now().AddDate(0, 0, -30)}, {"2.0.0", time.Now()}} {
		version, published := release.version, release.published
		m.npm.PublishReleases(
			fakenpm.Release{Name: "lib", Version: version, Published: published, Dependencies: map[string]string{"@scope/dep": "*"}},
			fakenpm.Release{Name: "@scope/dep", Version: version, Published: published})
		m.pypi.PublishFile(fakepypi.File{Project: "py-lib", Version: version, Published: published, Requires: []string{"py-dep"}})
		m.pypi.PublishFile(fakepypi.File{Project: "py-dep", Version: version, Published: published})
		crates.PublishCrate(fakecrates.Crate{Name: "dep", Version: version, Published: published})
	}
	m.AddUpstream("npm", m.npm, "/")
	m.AddUpstream("pypi", m.pypi, "/simple/")
	m.AddUpstream("crates", crates, "/index/")
	m.Start(configText + "\n[rings.strict]\nmin_age = \"60d\"")
	m.token, m.strictToken = m.CreateToken("ada", "default"), m.CreateToken("bob", "strict")
	return m
}

func (m *testMirror) listEvents(t *testing.T) []api.Event {
	t.Helper()
	events, err := m.NewAPIClient(mirrortest.AdminToken).ListEvents(t.Context(), api.EventFilter{})
	if err != nil {
		t.Fatal(err)
	}
	return events
}

// user is a shell with empty caches and a project directory.
type user struct {
	*mirrortest.Shell
	t *testing.T
}

func (m *testMirror) newUser(t *testing.T, token string, files map[string]string) user {
	u := user{mirrortest.NewShell(t), t}
	u.Setenv("OFFING_SERVER", m.URL)
	u.Setenv("OFFING_TOKEN", token)
	u.Setenv("npm_config_fetch_retries", "0")
	for name, text := range files {
		u.WriteFile(name, text)
	}
	return u
}

// runScript runs script under command, which is "run" or "exec" followed by any flags.
func (u user) runScript(command, script string) mirrortest.Result {
	u.t.Helper()
	return u.Run(mirrortest.GetBinary(u.t), append(strings.Fields(command), "--", "sh", "-ec", script)...)
}

// requireSuccess is runScript for a script that must exit with status 0. It returns the output.
func (u user) requireSuccess(command, script string) string {
	u.t.Helper()
	result := u.runScript(command, script)
	if result.Code != 0 {
		u.t.Fatalf("offing %s -- %s: exit status %d:\n%s", command, script, result.Code, result.Output)
	}
	return result.Output
}
