package sandbox

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// initConfig is the first message on the control pipe to the init process. All later messages are signals to forward.
type initConfig struct {
	Spec
	Ports, PublishedPorts []int
	// Landlock selects Landlock instead of seccomp to block the host's Unix sockets.
	Landlock bool
}

type eventType byte

const (
	// eventStarted carries the listeners' descriptors, followed by the pseudo-terminal master if there is one.
	eventStarted eventType = iota
	eventStopped
	eventExited
	// eventUnsupported means that the kernel rejected a setup step. eventFailed is any other sandbox error.
	eventUnsupported
	eventFailed
	eventNotStarted
	// eventLimitReached has a LimitError as its status.
	eventLimitReached
)

// report is a status message from the init process to its parent.
type report struct {
	Event   eventType
	Status  int
	Message string
}

// The kernel passes at most 253 file descriptors in one message (SCM_MAX_FD).
const maxFiles, maxMessageSize = 253, 4096

// reportChannel is a Unix socket that transfers reports and file descriptors.
type reportChannel struct{ fd int }

func (c *reportChannel) sendReport(r report, fds ...int) error {
	message := append([]byte{byte(r.Event), byte(r.Status)}, r.Message[:min(len(r.Message), maxMessageSize)]...)
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	return unix.Sendmsg(c.fd, message, rights, nil, unix.MSG_NOSIGNAL)
}

func (c *reportChannel) receiveReport() (report, []*os.File, error) {
	message, rights := make([]byte, 2+maxMessageSize), make([]byte, unix.CmsgSpace(4*maxFiles))
	n, rightsLength, _, _, err := unix.Recvmsg(c.fd, message, rights, unix.MSG_CMSG_CLOEXEC)
	if errors.Is(err, unix.EINTR) {
		return c.receiveReport()
	}
	if err != nil || n < 2 {
		return report{}, nil, errors.Join(err, io.ErrUnexpectedEOF)
	}
	controls, err := unix.ParseSocketControlMessage(rights[:rightsLength])
	var fds []int
	if len(controls) > 0 {
		fds, err = unix.ParseUnixRights(&controls[0])
	}
	files := make([]*os.File, len(fds))
	for i, fd := range fds {
		files[i] = os.NewFile(uintptr(fd), "sandbox")
	}
	return report{eventType(message[0]), int(message[1]), string(message[2:n])}, files, err
}

func (c *reportChannel) close() error { return unix.Close(c.fd) }
