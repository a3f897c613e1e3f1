package main

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
)

var errServerExited = errors.New("the server process exited")

// newCommand returns a command with a minimal environment and a home directory below tempDir.
func (b *benchmark) newCommand(program string, args ...string) *exec.Cmd {
	if _, err := exec.LookPath(program); err != nil && program == "nginx" {
		program = "/usr/sbin/nginx" // On Debian, only root has /usr/sbin on PATH.
	}
	cmd := exec.CommandContext(b.ctx, program, args...)
	cmd.Dir, cmd.Env = b.tempDir, []string{"PATH=" + os.Getenv("PATH"), "HOME=" + filepath.Join(b.tempDir, "home"), "TMPDIR=" + b.tempDir}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 10 * time.Second
	return cmd
}

// runCommand runs cmd and returns its standard output. It returns an error unless the exit code equals status.
func runCommand(cmd *exec.Cmd, status int) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil || cmd.ProcessState.ExitCode() != status {
		if err == nil {
			err = fmt.Errorf("exit status 0, expected %d", status)
		}
		return "", fmt.Errorf("%s: %w\n%s%s", filepath.Base(cmd.Path), err, truncateOutput(stdout.Bytes()), truncateOutput(stderr.Bytes()))
	}
	return stdout.String(), nil
}

// runTimedCommand is runCommand, and also returns the wall-clock time of the process.
func runTimedCommand(cmd *exec.Cmd, status int) (string, time.Duration, error) {
	start := time.Now()
	text, err := runCommand(cmd, status)
	return text, time.Since(start), err
}

func truncateOutput(text []byte) []byte { return text[max(0, len(text)-1000):] }

// A process is a server that the benchmark started.
type process struct {
	cmd         *exec.Cmd
	exited      chan struct{}
	startupTime time.Duration
}

// startProcess starts cmd and waits until the URL probe returns 200. The process runs until Stop or until the benchmark
// is closed.
func (b *benchmark) startProcess(cmd *exec.Cmd, probe string) (*process, error) {
	logFile, err := os.CreateTemp(b.tempDir, "log")
	if err != nil {
		return nil, err
	}
	defer logFile.Close()
	cmd.Stdout, cmd.Stderr = logFile, logFile
	startTime := time.Now()
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &process{cmd: cmd, exited: make(chan struct{})}
	go func() {
		defer close(p.exited)
		_ = cmd.Wait() // If it exits early, requests fail and report the problem.
	}()
	b.addCleanup(p.Stop)
	err = b.retryUntilSuccess(5*time.Millisecond, func() error {
		select {
		case <-p.exited:
			return errServerExited
		default:
			_, err := b.sendRequest(request{url: probe, status: http.StatusOK})
			return err
		}
	})
	if p.startupTime = time.Since(startTime); err != nil {
		p.Stop()
		text, _ := os.ReadFile(logFile.Name())
		return nil, fmt.Errorf("start %s: %w\n%s", strings.Join(cmd.Args, " "), err, truncateOutput(text))
	}
	return p, nil
}

// Stop sends SIGTERM, and kills the process if it has not exited after a minute. It is idempotent.
func (p *process) Stop() {
	_ = p.cmd.Process.Signal(syscall.SIGTERM) // The process may have exited already.
	select {
	case <-p.exited:
	case <-time.After(time.Minute):
		_ = p.cmd.Process.Kill()
		<-p.exited
	}
}

func findFreeAddress() (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return listener.Addr().String(), listener.Close()
}

// A processID identifies a process to inspect through /proc. It is 0 if the process is unknown.
type processID int

// getCPUTime returns the total CPU time of the live threads of the process and its children.
func (id processID) getCPUTime() time.Duration {
	var total time.Duration
	all, _ := procfs.AllProcs() // An unreadable process has exited and is skipped.
	for _, p := range all {
		if stat, err := p.Stat(); err != nil || id == 0 || p.PID != int(id) && stat.PPID != int(id) {
			continue
		}
		threads, _ := procfs.AllThreads(p.PID)
		for _, thread := range threads {
			if stat, err := thread.Schedstat(); err == nil {
				total += time.Duration(stat.RunningNanoseconds)
			}
		}
	}
	return total
}

// waitUntilIdle waits up to 30 s for the process to become idle, so that background work from one measurement does not
// slow the next. It returns the CPU time at that point.
func (id processID) waitUntilIdle() time.Duration {
	const interval = 50 * time.Millisecond
	cpuTime := id.getCPUTime()
	for range 30 * time.Second / interval {
		time.Sleep(interval)
		before := cpuTime
		if cpuTime = id.getCPUTime(); cpuTime-before < interval/20 {
			break
		}
	}
	return cpuTime
}

// getPeakRSS returns the peak resident set size in bytes since the process started or since the previous call.
func (id processID) getPeakRSS() (uint64, error) {
	p, err := procfs.NewProc(int(id))
	if err != nil {
		return 0, err
	}
	status, err := p.NewStatus()
	return status.VmHWM, errors.Join(err, os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", id), []byte("5"), 0))
}
