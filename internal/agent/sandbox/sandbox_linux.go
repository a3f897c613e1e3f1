package sandbox

import (
	"encoding/gob"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// CanRemapPaths reports whether an entry's Path may differ from its Source, and whether Generated entries are created.
const CanRemapPaths = true

// Sandbox is a set of namespaces with an init process that runs one command.
type Sandbox struct {
	ports          []int
	publishedPorts []int
	cgroup         cgroup // empty unless one is delegated
	landlock       bool
	initProcess    *exec.Cmd
	controlPipe    *os.File
	controlEncoder *gob.Encoder
	reports        *reportChannel
	guardSocket    *os.File
	signals        chan os.Signal
	terminal       *terminal // nil unless a standard stream is a terminal
}

// Open creates the namespaces and starts the init process. The caller will serve the given loopback ports. Open does
// not wait for the process to initialize, so calling it early hides that latency. Connections to publishedPorts on the
// host's loopback are forwarded to the same ports in the sandbox.
func Open(ports []int, publishedPorts ...int) (*Sandbox, error) {
	publishedSockets, err := listenOnHost(publishedPorts)
	for _, socket := range publishedSockets {
		defer socket.Close()
	}
	if err != nil {
		return nil, err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	childSocket := os.NewFile(uintptr(pair[1]), "reports")
	defer childSocket.Close()
	s := &Sandbox{ports: ports, publishedPorts: publishedPorts, landlock: canScopeSockets(), reports: &reportChannel{pair[0]}, signals: make(chan os.Signal, 16)}
	guardPair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, errors.Join(err, s.reports.close())
	}
	_ = unix.SetNonblock(guardPair[0], true) // A blocking read would only occupy a thread.
	s.guardSocket = os.NewFile(uintptr(guardPair[0]), "guard")
	childGuardSocket := os.NewFile(uintptr(guardPair[1]), "guard")
	defer childGuardSocket.Close()
	control, pipe, err := os.Pipe()
	if err != nil {
		return nil, errors.Join(err, s.reports.close(), s.guardSocket.Close())
	}
	defer control.Close()
	// The first message has the trust stores. If it does not fit, the processes only take turns more often.
	_, _ = unix.FcntlInt(pipe.Fd(), unix.F_SETPIPE_SZ, 1<<20)
	s.controlPipe, s.controlEncoder = pipe, gob.NewEncoder(pipe)
	s.initProcess = &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{initName}, Env: []string{"GOGC=400", "GOMAXPROCS=8"}, Dir: "/",
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
		ExtraFiles: append([]*os.File{childSocket, control, childGuardSocket}, publishedSockets...),
		SysProcAttr: &syscall.SysProcAttr{
			Setsid:      true,
			Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWIPC,
			UidMappings: []syscall.SysProcIDMap{{ContainerID: os.Geteuid(), HostID: os.Geteuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{ContainerID: os.Getegid(), HostID: os.Getegid(), Size: 1}},
			AmbientCaps: []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_NET_BIND_SERVICE, unix.CAP_SETPCAP, unix.CAP_SYS_PTRACE},
		},
	}
	if err := startWithTimerSlack(s.initProcess); err != nil {
		return nil, errors.Join(newUnavailableError("create namespaces: "+err.Error()), pipe.Close(), s.reports.close(), s.guardSocket.Close())
	}
	// If the machine runs out of memory all the same, the kernel ends a process of the sandbox before any other.
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", s.initProcess.Process.Pid), []byte("1000"), 0)
	return s, nil
}

// startWithTimerSlack starts the init process with imprecise timers. Otherwise its runtime would poll every 20 µs after
// each supervised call, which takes a quarter of the supervisor's CPU time. GOMAXPROCS exceeds the number of its blocking
// calls, so no goroutine waits for that poll.
func startWithTimerSlack(cmd *exec.Cmd) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	setTimerSlack(5 * time.Millisecond)
	defer setTimerSlack(defaultTimerSlack)
	return cmd.Start()
}

const defaultTimerSlack = 50 * time.Microsecond

// setTimerSlack applies to the calling thread, and to the threads and processes that it starts.
func setTimerSlack(slack time.Duration) {
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(slack), 0, 0, 0) // A failure only costs CPU time.
}

// readSysctl returns the value of a kernel parameter, or "" if the kernel lacks it.
func readSysctl(name string) string {
	text, _ := os.ReadFile("/proc/sys/" + name)
	return strings.TrimSpace(string(text))
}

// newUnavailableError returns an ErrUnavailable that includes failure and a hint for the most likely cause.
func newUnavailableError(failure string) error {
	hint := "The sandbox requires Linux 5.12 or later with user namespaces. A container must allow them and leave /proc unmasked " +
		"(Docker: --security-opt seccomp=unconfined --security-opt systempaths=unconfined). offing run cannot be nested."
	switch {
	case readSysctl("user/max_user_namespaces") == "0":
		hint = "Allow user namespaces: sudo sysctl user.max_user_namespaces=15000"
	case readSysctl("kernel/unprivileged_userns_clone") == "0":
		hint = "Allow user namespaces: sudo sysctl kernel.unprivileged_userns_clone=1"
	case readSysctl("kernel/apparmor_restrict_unprivileged_userns") == "1":
		program, _ := os.Executable()
		hint = fmt.Sprintf(`AppArmor restricts user namespaces. Put 'abi <abi/4.0>, profile offing %q flags=(unconfined) { userns, }' `+
			"in /etc/apparmor.d/offing, then: sudo apparmor_parser -r /etc/apparmor.d/offing", program)
	}
	return fmt.Errorf("%w: %s\n%s", ErrUnavailable, failure, hint)
}

// GetAddress returns the host:port at which the command reaches ports[index], as passed to Open.
func (s *Sandbox) GetAddress(index int) string { return formatLoopbackAddress(s.ports[index]) }

func formatLoopbackAddress(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

// Start starts the command and returns a listener for each port. Until Close, signals that would terminate the caller
// are forwarded to the command.
func (s *Sandbox) Start(spec Spec) ([]net.Listener, error) {
	spec.Entries = normalizeEntries(append(getBaseEntries(), spec.Entries...), spec.Guard != nil)
	s.cgroup = findOwnCgroup().confineProcess(s.initProcess.Process.Pid, spec.Limits)
	if spec.Guard != nil {
		go s.serveGuard(spec.Guard)
	}
	signal.Notify(s.signals, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2, unix.SIGWINCH, unix.SIGCONT, unix.SIGPIPE)
	// If the init process has exited, receiveReport returns its report or an error.
	_ = s.controlEncoder.Encode(initConfig{Spec: spec, Ports: s.ports, PublishedPorts: s.publishedPorts, Landlock: s.landlock})
	message, files, err := s.reports.receiveReport()
	switch {
	case err != nil:
		return nil, newUnavailableError("the init process exited during setup")
	case message.Event == eventUnsupported:
		return nil, newUnavailableError(message.Message)
	case message.Event == eventNotStarted:
		return nil, &StartError{message.Message, message.Status}
	case message.Event != eventStarted:
		return nil, errors.New(message.Message)
	}
	listeners := make([]net.Listener, len(s.ports))
	for i := range listeners {
		if listeners[i], err = net.FileListener(files[i]); err != nil {
			return nil, err
		}
		_ = files[i].Close()
	}
	if len(files) > len(listeners) {
		s.terminal = relayTerminal(files[len(listeners)])
	}
	return listeners, nil
}

// serveGuard answers the supervisor's requests until the init process exits.
func (s *Sandbox) serveGuard(guard *Guard) {
	requests, decisions := gob.NewDecoder(s.guardSocket), gob.NewEncoder(s.guardSocket)
	for {
		var request Request
		if requests.Decode(&request) != nil || decisions.Encode(guard.CheckRequest(request)) != nil {
			return
		}
	}
}

// Wait waits until the command and all its descendants have exited. It returns the command's exit status, or 128 plus
// the signal number if a signal terminated it.
func (s *Sandbox) Wait() (int, error) {
	reports := make(chan report)
	go func() {
		for {
			message, _, err := s.reports.receiveReport()
			if err != nil {
				_ = s.initProcess.Wait() // When Wait returns, the kernel has killed all other processes in the namespace.
				message = report{Event: eventFailed, Message: "the sandbox was terminated by a signal"}
			}
			if reports <- message; message.Event != eventStopped {
				return
			}
		}
	}()
	for {
		select {
		case received := <-s.signals:
			s.forwardSignal(received.(syscall.Signal))
		case message := <-reports:
			if message.Event == eventStopped {
				if s.terminal != nil && s.terminal.suspendJob() {
					s.forwardSignal(unix.SIGCONT)
				}
				continue
			}
			if s.terminal != nil {
				s.terminal.drainAndClose()
			}
			switch {
			case s.cgroup.hasReachedMemoryLimit():
				return 0, ErrMemoryLimit
			case message.Event == eventLimitReached:
				return 0, LimitError(message.Status)
			case message.Event != eventExited:
				return 0, errors.New(message.Message)
			}
			return message.Status, nil
		}
	}
}

func (s *Sandbox) forwardSignal(received syscall.Signal) {
	if s.terminal != nil && received == unix.SIGCONT {
		s.terminal.enterRawMode()
	}
	if s.terminal != nil && (received == unix.SIGWINCH || received == unix.SIGCONT) {
		s.terminal.syncWindowSize()
	}
	// SIGPIPE is caught only so that a closed stream cannot terminate the caller before it cleans up.
	if received != unix.SIGWINCH && received != unix.SIGPIPE {
		_ = s.controlEncoder.Encode(received) // This fails if the command has just exited.
	}
}

// SendSignal sends number to the command, or to every process in the sandbox if it is SIGKILL. It may be called
// concurrently with Wait.
func (s *Sandbox) SendSignal(number syscall.Signal) {
	if number == unix.SIGKILL {
		_ = s.initProcess.Process.Kill() // This fails if the process has exited.
		return
	}
	select {
	case s.signals <- number:
	default:
	}
}

// Close kills all processes in the sandbox and waits for them to exit.
func (s *Sandbox) Close() {
	signal.Stop(s.signals)
	_ = s.initProcess.Process.Kill()
	_ = s.initProcess.Wait() // The command's exit status is sent in a report.
	_ = s.controlPipe.Close()
	_ = s.reports.close()
	_ = s.guardSocket.Close()
}
