package sandbox

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
)

// CanRemapPaths reports whether an entry's Path may differ from its Source, and whether Generated entries are created.
const CanRemapPaths = false

// CanSupervise reports whether Spec.Guard is supported.
func CanSupervise() bool { return false }

const launcher = "/usr/bin/sandbox-exec"

// Sandbox runs a command under a Seatbelt profile. It has not been tested on macOS.
type Sandbox struct {
	listeners []net.Listener
	command   *exec.Cmd
	signals   chan os.Signal
}

// Open creates one listener for each element of ports. The loopback interface is shared with the host, so the system
// assigns the port numbers.
func Open(ports []int, _ ...int) (*Sandbox, error) {
	if _, err := os.Stat(launcher); err != nil {
		return nil, fmt.Errorf("%w: %w; use a Linux virtual machine", ErrUnavailable, err)
	}
	s := &Sandbox{signals: make(chan os.Signal, 16)}
	for range ports {
		listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		if err != nil {
			s.Close()
			return nil, err
		}
		s.listeners = append(s.listeners, listener)
	}
	return s, nil
}

// GetAddress returns the host:port at which the command reaches ports[index], as passed to Open.
func (s *Sandbox) GetAddress(index int) string { return s.listeners[index].Addr().String() }

// Start starts the command, and returns a listener for each port.
func (s *Sandbox) Start(spec Spec) ([]net.Listener, error) {
	var ports []int
	for _, listener := range s.listeners {
		ports = append(ports, listener.Addr().(*net.TCPAddr).Port)
	}
	// env resolves the command with the PATH of spec.Env.
	s.command = exec.Command(launcher, append([]string{"-p", FormatSeatbeltProfile(spec.Entries, ports), "/usr/bin/env", "--"}, spec.Command...)...)
	s.command.Dir, s.command.Env = spec.Dir, spec.Env
	s.command.Stdin, s.command.Stdout, s.command.Stderr = os.Stdin, os.Stdout, os.Stderr
	signal.Notify(s.signals, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGHUP)
	if err := s.command.Start(); err != nil {
		return nil, newStartError(spec.Command[0], err)
	}
	return s.listeners, nil
}

// Wait returns the command's exit status, or 128 plus the signal number if a signal terminated it.
func (s *Sandbox) Wait() (int, error) {
	ended := make(chan error)
	go func() { ended <- s.command.Wait() }()
	for {
		select {
		case received := <-s.signals:
			if received == syscall.SIGTERM || received == syscall.SIGHUP { // The terminal delivers SIGINT and SIGQUIT directly.
				_ = s.command.Process.Signal(received)
			}
		case err := <-ended:
			if _, exited := errors.AsType[*exec.ExitError](err); err != nil && !exited {
				return 0, err
			}
			if status := s.command.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
				return 128 + int(status.Signal()), nil
			}
			return s.command.ProcessState.ExitCode(), nil
		}
	}
}

// SendSignal sends number to the command. It may be called concurrently with Wait.
func (s *Sandbox) SendSignal(number syscall.Signal) { _ = s.command.Process.Signal(number) }

// Close closes the listeners.
func (s *Sandbox) Close() {
	signal.Stop(s.signals)
	for _, listener := range s.listeners {
		_ = listener.Close()
	}
}
