package mirrortest

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"

	"offing/internal/testutil/testtool"
)

// GetBinary returns the path of the offing binary: the value of OFFING_TEST_BINARY, or else a binary that is built from
// this source tree once per test process.
func GetBinary(t testing.TB) string {
	t.Helper()
	if path := os.Getenv("OFFING_TEST_BINARY"); path != "" {
		return path
	}
	path, err := buildBinary()
	if err != nil {
		t.Fatalf("build offing: %v", err)
	}
	return path
}

// buildBinary keeps one binary for each source tree in the user's cache directory, because tests share it and none of
// them could delete it. go build relinks it only if it is out of date.
var buildBinary = sync.OnceValues(func() (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	tree := sha256.Sum256([]byte(testtool.FindModuleRoot()))
	path := filepath.Join(cache, "offing-test", fmt.Sprintf("%x", tree[:6]), "offing")
	if runtime.GOOS == "windows" {
		path += ".exe"
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return "", err
	}
	// The tests of another package may be running the binary, so it is replaced with an atomic rename.
	tempDir, err := os.MkdirTemp(filepath.Dir(path), "build")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(tempDir)
	tempPath := filepath.Join(tempDir, filepath.Base(path))
	_ = os.Link(path, tempPath) // If there is no earlier binary, go build links a new one.
	cmd := exec.Command("go", "build", "-buildvcs=false", "-o", tempPath, "./cmd/offing")
	cmd.Dir = testtool.FindModuleRoot()
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, output)
	}
	return path, os.Rename(tempPath, path)
})

// Process is a running `offing serve`.
type Process struct {
	*Client

	cmd    *exec.Cmd
	output *logBuffer
	stop   context.CancelFunc
	done   chan struct{}
}

// StartServer runs `offing serve` with args on a free port, until Stop or the end of the test. It returns once /healthz
// succeeds, which can be before the mirror is ready.
func (s *Shell) StartServer(args ...string) *Process {
	s.t.Helper()
	return s.StartServerAt(FindFreeAddress(s.t), args...)
}

// FindFreeAddress returns a loopback address that is unused at the time of the call.
func FindFreeAddress(t testing.TB) string {
	t.Helper()
	listener := listenOnLoopback(t)
	defer listener.Close()
	return listener.Addr().String()
}

// StartServerAt runs `offing serve` as StartServer does, listening on address.
func (s *Shell) StartServerAt(address string, args ...string) *Process {
	s.t.Helper()
	program := GetBinary(s.t)
	ctx, stop := context.WithCancel(context.Background())
	p := &Process{Client: NewClient(s.t, address), output: newLogBuffer(s.t), stop: stop, done: make(chan struct{})}
	p.cmd = s.buildCommand(ctx, program, append([]string{"serve", "--listen", address}, args...)...)
	p.cmd.Stdout, p.cmd.Stderr = p.output, p.output
	if runtime.GOOS != "windows" {
		p.cmd.Cancel = func() error { return p.cmd.Process.Signal(syscall.SIGTERM) }
		p.cmd.WaitDelay = waitTimeout
	}
	s.requireNoError(p.cmd.Start())
	go func() {
		defer close(p.done)
		_ = p.cmd.Wait() // Stop reports the exit status.
	}()
	s.t.Cleanup(func() { p.Stop() })
	p.waitForOK("/healthz", p.done)
	return p
}

// WaitReady waits until /readyz succeeds.
func (p *Process) WaitReady() {
	p.t.Helper()
	p.waitForOK("/readyz", p.done)
}

// WaitOutput waits until the process has printed text.
func (p *Process) WaitOutput(text string) {
	p.t.Helper()
	p.waitWhileRunning(p.done, fmt.Sprintf("the output contains %q", text), func() bool { return strings.Contains(p.GetOutput(), text) })
}

// GetOutput returns the output of the process so far.
func (p *Process) GetOutput() string { return p.output.String() }

// PID returns the process ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// SendSignal sends signal to the process.
func (p *Process) SendSignal(signal os.Signal) {
	p.t.Helper()
	if err := p.cmd.Process.Signal(signal); err != nil {
		p.t.Fatal(err)
	}
}

// Stop shuts the process down, with SIGTERM where the OS has it, and waits for it to exit. It is idempotent.
func (p *Process) Stop() Result {
	p.http.CloseIdleConnections()
	p.stop()
	return p.Wait()
}

// Wait waits for the process to exit.
func (p *Process) Wait() Result {
	<-p.done
	return Result{Output: p.GetOutput(), Code: p.cmd.ProcessState.ExitCode()}
}

func listenOnLoopback(t testing.TB) *net.TCPListener {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	return listener
}
