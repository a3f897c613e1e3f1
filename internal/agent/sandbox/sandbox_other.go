//go:build !linux && !darwin

package sandbox

import (
	"fmt"
	"net"
	"runtime"
	"syscall"
)

// CanRemapPaths reports whether an entry's Path may differ from its Source, and whether Generated entries are created.
const CanRemapPaths = false

// CanSupervise reports whether Spec.Guard is supported.
func CanSupervise() bool { return false }

// Sandbox is not supported on this system.
type Sandbox struct{}

// Open returns ErrUnavailable.
func Open([]int, ...int) (*Sandbox, error) {
	return nil, fmt.Errorf("%w: %s is not supported; use Linux, for example in WSL 2 or a virtual machine", ErrUnavailable, runtime.GOOS)
}

// GetAddress is unreachable, because Open fails.
func (*Sandbox) GetAddress(int) string { return "" }

// Start is unreachable, because Open fails.
func (*Sandbox) Start(Spec) ([]net.Listener, error) { return nil, ErrUnavailable }

// Wait is unreachable, because Open fails.
func (*Sandbox) Wait() (int, error) { return 0, ErrUnavailable }

// SendSignal is unreachable, because Open fails.
func (*Sandbox) SendSignal(syscall.Signal) {}

// Close is unreachable, because Open fails.
func (*Sandbox) Close() {}
