package sandbox

import (
	"errors"
	"io"
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// findTerminalStream returns the descriptor of a standard stream that is a terminal, preferring the output streams.
func findTerminalStream() (int, bool) {
	for _, fd := range []int{1, 2, 0} {
		if term.IsTerminal(fd) {
			return fd, true
		}
	}
	return 0, false
}

// openTerminal creates a pseudo-terminal for the command and returns its master. With the caller's terminal, the
// command could inject input into the user's shell. openTerminal runs in the init process.
func openTerminal(attr *syscall.ProcAttr) (int, error) {
	outer, _ := findTerminalStream()
	master, err := unix.Open("/dev/pts/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return 0, err
	}
	number, err := unix.IoctlGetUint32(master, unix.TIOCGPTN)
	if err := errors.Join(err, unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0)); err != nil {
		return 0, err
	}
	// This process is a session leader, so opening the terminal makes it the controlling terminal.
	inner, err := unix.Open("/dev/pts/"+strconv.Itoa(int(number)), unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	modes, err := unix.IoctlGetTermios(outer, unix.TCGETS)
	if err != nil {
		return 0, err
	}
	for fd := range attr.Files {
		if term.IsTerminal(fd) {
			attr.Files[fd] = uintptr(inner)
		}
	}
	attr.Sys.Foreground, attr.Sys.Ctty = true, inner
	return master, errors.Join(unix.IoctlSetTermios(inner, unix.TCSETS, modes), copyWindowSize(outer, inner))
}

func copyWindowSize(from, to int) error {
	size, err := unix.IoctlGetWinsize(from, unix.TIOCGWINSZ)
	if err != nil {
		return err
	}
	return unix.IoctlSetWinsize(to, unix.TIOCSWINSZ, size)
}

// terminal relays between the caller's terminal and the command's pseudo-terminal. Errors are ignored: after a hangup
// every call fails, and there is no recovery.
type terminal struct {
	hostFD         int
	master         *os.File
	drained        chan struct{}
	startInputCopy sync.Once
	// savedModes are the original modes of the caller's terminal while it is in raw mode.
	savedModes *unix.Termios
}

func relayTerminal(master *os.File) *terminal {
	t := &terminal{master: master, drained: make(chan struct{})}
	t.hostFD, _ = findTerminalStream()
	t.enterRawMode()
	go func() {
		defer close(t.drained)
		_, _ = io.Copy([]*os.File{os.Stdin, os.Stdout, os.Stderr}[t.hostFD], master)
		_, _ = io.Copy(io.Discard, master)
	}()
	return t
}

// enterRawMode forwards all keystrokes to the command. It does nothing if stdin is not a terminal or the job is in the
// background.
func (t *terminal) enterRawMode() {
	modes, err := unix.IoctlGetTermios(0, unix.TCGETS)
	if err != nil || t.savedModes != nil {
		return
	}
	if group, err := unix.IoctlGetUint32(0, unix.TIOCGPGRP); err == nil && int(group) != unix.Getpgrp() {
		return
	}
	raw := *modes
	raw.Iflag &^= unix.BRKINT | unix.ISTRIP | unix.INLCR | unix.IGNCR | unix.ICRNL | unix.IXON
	raw.Lflag &^= unix.ECHO | unix.ECHONL | unix.ICANON | unix.ISIG | unix.IEXTEN
	raw.Cc[unix.VMIN], raw.Cc[unix.VTIME] = 1, 0
	if t.hostFD == 1 { // Otherwise the next program in a pipeline may also write to the terminal.
		raw.Oflag &^= unix.OPOST
	}
	if unix.IoctlSetTermios(0, unix.TCSETS, &raw) == nil {
		t.savedModes = modes
		t.startInputCopy.Do(func() { go func() { _, _ = io.Copy(t.master, os.Stdin) }() })
	}
}

func (t *terminal) restoreModes() {
	if t.savedModes != nil {
		_ = unix.IoctlSetTermios(0, unix.TCSETS, t.savedModes)
		t.savedModes = nil
	}
}

func (t *terminal) syncWindowSize() {
	if conn, err := t.master.SyscallConn(); err == nil {
		_ = conn.Control(func(fd uintptr) { _ = copyWindowSize(t.hostFD, int(fd)) })
	}
}

// suspendJob stops the caller's process group as Ctrl-Z does. It returns false, and does nothing, if the terminal is
// not in raw mode.
func (t *terminal) suspendJob() bool {
	if t.savedModes == nil {
		return false
	}
	t.restoreModes()
	_ = unix.Kill(0, unix.SIGTSTP)
	time.Sleep(100 * time.Millisecond) // The signal is delivered asynchronously.
	return true
}

// drainAndClose copies the command's remaining output and restores the caller's terminal modes.
func (t *terminal) drainAndClose() {
	<-t.drained
	t.restoreModes()
	_ = t.master.Close()
}
