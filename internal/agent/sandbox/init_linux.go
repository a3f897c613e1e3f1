package sandbox

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	initName = "offing-sandbox"
	// File descriptors that the init process inherits.
	reportsFD, controlFD, guardFD, firstPublishedFD = 3, 4, 5, 6
)

// init returns immediately unless this process is a sandbox's init process (PID 1). In that case it sets up the sandbox,
// runs the command, kills the remaining processes and exits, before most of the program's packages are initialized.
func init() {
	if len(os.Args) != 1 || os.Args[0] != initName || os.Getpid() != 1 {
		return
	}
	reports := &reportChannel{reportsFD}
	finalReport := superviseCommand(reports, gob.NewDecoder(os.NewFile(controlFD, "control")))
	killRemainingProcesses()
	_ = reports.sendReport(finalReport) // This fails only if the parent has exited.
	os.Exit(0)
}

// unsupportedError wraps the failure of a step that fails only if the kernel does not support the required isolation.
type unsupportedError struct{ error }

func wrapUnsupported(step string, err error) error {
	if err == nil {
		return nil
	}
	return unsupportedError{fmt.Errorf("%s: %w", step, err)}
}

func newErrorReport(err error) report {
	if start, ok := errors.AsType[*StartError](err); ok {
		return report{eventNotStarted, start.Status, start.Message}
	}
	if _, ok := errors.AsType[unsupportedError](err); ok {
		return report{Event: eventUnsupported, Message: err.Error()}
	}
	return report{Event: eventFailed, Message: err.Error()}
}

// superviseCommand sets up the sandbox, runs the command and returns the final report for the parent.
func superviseCommand(reports *reportChannel, control *gob.Decoder) report {
	var p initConfig
	if err := control.Decode(&p); err != nil {
		return newErrorReport(err)
	}
	// The caller's shell may have leaked file descriptors, and a directory descriptor gives access to the host's file
	// system.
	if err := wrapUnsupported("close inherited file descriptors", unix.CloseRange(reportsFD, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)); err != nil {
		return newErrorReport(err)
	}
	transferredFDs, err := listenOnLoopback(p.Ports)
	if err == nil {
		err = servePublishedPorts(p.PublishedPorts)
	}
	if err != nil {
		return newErrorReport(err)
	}
	root, err := buildMountTree(&p.Spec)
	if err != nil {
		return newErrorReport(err)
	}
	attr := &syscall.ProcAttr{Dir: p.Dir, Env: p.Env, Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Setpgid: true}}
	if _, ok := findTerminalStream(); ok {
		master, err := openTerminal(attr)
		if err != nil {
			return newErrorReport(fmt.Errorf("create a pseudo-terminal: %w", err))
		}
		transferredFDs = append(transferredFDs, master)
	}
	// This process keeps its capabilities, so sandboxed processes must not ptrace it or read its /proc entries.
	if err := wrapUnsupported("make the init process non-dumpable", unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)); err != nil {
		return newErrorReport(err)
	}
	finalReport, monitor := make(chan report, 5), newResourceMonitor(&p.Spec)
	pid, err := startConfined(&p, attr, func(listener int) {
		if err := newSupervisor(&p.Spec, root).serveCalls(listener); err != nil {
			finalReport <- newErrorReport(err)
		}
	})
	if err == nil {
		err = reports.sendReport(report{Event: eventStarted}, transferredFDs...)
	}
	if err != nil {
		return newErrorReport(err)
	}
	for _, fd := range transferredFDs {
		_ = unix.Close(fd)
	}

	go func() { finalReport <- newErrorReport(root.monitorMounts(p.Guard != nil)) }()
	go func() { finalReport <- newErrorReport(forwardSignals(control, pid)) }()
	go func() {
		finalReport <- report{Event: eventLimitReached, Status: int(monitor.waitForExcess())}
	}()
	go func() {
		exitReport := reapChildren(reports, pid)
		if exitReport.Status != 0 { // The command may have failed on a hard limit since the last scan.
			if excess := monitor.findExcess(); excess != 0 {
				exitReport = report{Event: eventLimitReached, Status: int(excess)}
			}
		}
		waitForPendingFiles(p.PendingFiles)
		finalReport <- exitReport
	}()
	return <-finalReport
}

// waitForPendingFiles waits up to two seconds until no file matches pattern.
func waitForPendingFiles(pattern string) {
	for deadline := time.Now().Add(2 * time.Second); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if files, _ := filepath.Glob(pattern); len(files) == 0 {
			return
		}
	}
}

// listenOnLoopback brings up the loopback interface, the only one in the namespace, and returns a listening socket for
// each port.
func listenOnLoopback(ports []int) ([]int, error) {
	socket := func() (int, error) { return unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0) }
	control, err := socket()
	if err != nil {
		return nil, wrapUnsupported("create a socket", err)
	}
	defer unix.Close(control)
	lo, _ := unix.NewIfreq("lo") // NewIfreq fails only if the name is too long.
	lo.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	if err := unix.IoctlIfreq(control, unix.SIOCSIFFLAGS, lo); err != nil {
		return nil, wrapUnsupported("bring up the loopback interface", err)
	}
	fds := make([]int, len(ports))
	for i, port := range ports {
		if fds[i], err = socket(); err == nil {
			// Loopback has no packet loss, and a host default such as BBR would add pacing. A failure only reduces
			// throughput.
			_ = unix.SetsockoptString(fds[i], unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
			err = errors.Join(unix.Bind(fds[i], &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: port}), unix.Listen(fds[i], unix.SOMAXCONN))
		}
		if err != nil {
			return nil, fmt.Errorf("listen on sandbox port %d: %w", port, err)
		}
	}
	return fds, nil
}

// startConfined starts the command from a dedicated thread that has dropped all privileges. Capabilities are per
// thread, so the other threads can still restore mounts. If p has a Guard, it calls serveCalls in a new goroutine.
func startConfined(p *initConfig, attr *syscall.ProcAttr, serveCalls func(listener int)) (pid int, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // Never unlocked, so that the runtime terminates the thread when the goroutine returns.
		setTimerSlack(defaultTimerSlack)
		if err = confineThread(p); err == nil && p.Guard != nil {
			var listener int
			if listener, err = interceptFileCalls(); err == nil {
				go serveCalls(listener)
			}
		}
		if err == nil {
			pid, err = startCommand(p.Command, attr)
		}
	}()
	<-done
	return pid, err
}

func startCommand(command []string, attr *syscall.ProcAttr) (int, error) {
	if err := os.Chdir(attr.Dir); err != nil {
		return 0, err
	}
	for _, variable := range attr.Env {
		if value, ok := strings.CutPrefix(variable, "PATH="); ok {
			_ = os.Setenv("PATH", value)
		}
	}
	program, err := exec.LookPath(command[0])
	if errors.Is(err, fs.ErrNotExist) {
		err = exec.ErrNotFound
	}
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return 0, newStartError(command[0], err)
	}
	pid, err := syscall.ForkExec(program, command, attr)
	if errors.Is(err, unix.ENOEXEC) { // Like a shell, run a file with no #! line as a script.
		pid, err = syscall.ForkExec("/bin/sh", append([]string{"sh", program}, command[1:]...), attr)
	}
	if errors.Is(err, unix.ENOENT) {
		err = errors.New("interpreter not found in the sandbox; expose its directory with --read")
	}
	if err != nil {
		return 0, newStartError(command[0], err)
	}
	return pid, nil
}

// forwardSignals sends each signal read from control to the command. It returns when the parent has exited.
func forwardSignals(control *gob.Decoder, pid int) error {
	for {
		var received syscall.Signal
		if err := control.Decode(&received); err != nil {
			return err
		}
		target := pid
		if received == unix.SIGINT || received == unix.SIGQUIT || received == unix.SIGHUP || received == unix.SIGCONT {
			target = -pid // A terminal sends these signals to the process group.
		}
		if unix.Kill(target, received) != nil {
			_ = unix.Kill(pid, received) // The command has left its process group, or has exited.
		}
	}
}

// reapChildren reaps orphaned processes until the process with PID command exits, and returns its exit report.
func reapChildren(reports *reportChannel, command int) report {
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, unix.WUNTRACED, nil)
		switch {
		case err != nil && !errors.Is(err, unix.EINTR):
			return newErrorReport(err)
		case pid != command:
		case status.Stopped():
			_ = reports.sendReport(report{Event: eventStopped}) // forwardSignals detects that the parent has exited.
		case status.Signaled():
			return report{Event: eventExited, Status: 128 + int(status.Signal())}
		default:
			return report{Event: eventExited, Status: status.ExitStatus()}
		}
	}
}

// killRemainingProcesses kills and reaps every other process in the PID namespace.
func killRemainingProcesses() {
	_ = unix.Kill(-1, unix.SIGKILL)
	for {
		if _, err := unix.Wait4(-1, nil, unix.WALL, nil); err != nil && !errors.Is(err, unix.EINTR) {
			return
		}
	}
}
