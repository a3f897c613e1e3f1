package sandbox

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// TestMain also runs the test binary as the sandboxed command.
func TestMain(m *testing.M) {
	if os.Args[0] == "/probe" {
		runProbe()
		return
	}
	os.Exit(m.Run())
}

// runProbe tries several socket and file operations, and writes the names of those that succeed to the file
// "succeeded".
func runProbe() {
	var succeeded []string
	try := func(name string, err error) {
		if err == nil {
			succeeded = append(succeeded, name)
		}
	}
	_, err := net.Dial("unix", "host.sock")
	try("host", err)
	if _, err = net.Listen("unix", "/tmp/own.sock"); err == nil {
		_, err = net.Dial("unix", "/tmp/own.sock")
	}
	try("own", err)
	_, err = unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	try("pair", err)
	_, err = unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM, 0)
	try("datagrams", err)
	_, err = net.Dial("tcp", "127.0.0.1:7447")
	try("port", err)
	try("rename", errors.Join(os.MkdirAll("/tmp/a/b", 0o755), os.Rename("/tmp/a/b", "/tmp/b")))
	_ = os.WriteFile("succeeded", fmt.Append(nil, strings.Join(succeeded, " ")), 0o644)
}

func runProbeInSandbox(t *testing.T, landlock bool, spec Spec) error {
	t.Helper()
	sandbox, err := Open([]int{7447})
	if err == nil {
		defer sandbox.Close()
		sandbox.landlock = landlock
		spec.Command, spec.Env = []string{"/probe"}, []string{"GORACE=atexit_sleep_ms=0"}
		program, _ := os.Executable()
		spec.Entries = append(spec.Entries, Entry{Path: "/probe", Source: program}, Entry{Path: spec.Dir, Source: spec.Dir, Kind: Writable})
		for _, path := range []string{"/usr", "/lib", "/lib64"} {
			if source, err := filepath.EvalSymlinks(path); err == nil {
				spec.Entries = append(spec.Entries, Entry{Path: path, Source: source})
			}
		}
		var listeners []net.Listener
		if listeners, err = sandbox.Start(spec); err == nil {
			defer listeners[0].Close()
			_, err = sandbox.Wait()
		}
	}
	if errors.Is(err, ErrUnavailable) && os.Getenv("OFFING_TEST_STRICT") == "" {
		t.Skip(err)
	}
	return err
}

func TestSandbox_HostUnixSocketsUnreachable(t *testing.T) {
	for _, c := range []struct {
		landlock, unixSockets bool
		expected              string
	}{
		{true, false, "own pair datagrams port rename"},
		{false, false, "pair port rename"},
		{false, true, "host own pair datagrams port rename"},
	} {
		if c.landlock && !canScopeSockets() {
			t.Log("this kernel's Landlock cannot scope sockets")
			continue
		}
		dir := t.TempDir()
		host, err := net.Listen("unix", dir+"/host.sock")
		if err != nil {
			t.Fatal(err)
		}
		defer host.Close()
		err = runProbeInSandbox(t, c.landlock, Spec{Dir: dir, UnixSockets: c.unixSockets})
		if actual, _ := os.ReadFile(dir + "/succeeded"); err != nil || string(actual) != c.expected {
			t.Errorf("%+v: succeeded operations = %q, error = %v", c, actual, err)
		}
	}
}

func TestSandbox_SymlinkInEntryPath(t *testing.T) {
	dir, targetDir := t.TempDir(), t.TempDir()
	if err := os.Symlink(targetDir, dir+"/settings"); err != nil {
		t.Fatal(err)
	}
	err := runProbeInSandbox(t, false, Spec{Dir: dir, Entries: []Entry{{Path: dir + "/settings/file", Kind: Generated}}})
	if created, _ := os.ReadDir(targetDir); err == nil || !strings.Contains(err.Error(), "symbolic link") || len(created) > 0 {
		t.Errorf("expected a symbolic link error and no new files; error = %v, files = %v", err, created)
	}
}
