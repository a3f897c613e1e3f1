package sandbox

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// notification, notificationResponse and addedFD are the kernel's seccomp_notif, seccomp_notif_resp and
// seccomp_notif_addfd.
type notification struct {
	id               uint64
	pid, _           uint32
	syscallNumber, _ uint32
	_                uint64
	args             [6]uint64
}

type notificationResponse struct {
	id           uint64
	value        int64
	negatedErrno int32
	flags        uint32
}

type addedFD struct {
	id                      uint64
	_, sourceFD, _, fdFlags uint32
}

// listenerFlags include WAIT_KILLABLE_RECV, of Linux 5.19. Without it, a signal could restart a completed call.
const listenerFlags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV

// CanSupervise reports whether Spec.Guard is supported. It is not if the kernel is too old, if a container runtime
// already has a seccomp listener, or if Yama denies all access to the memory of other processes.
func CanSupervise() bool { return probeSupervision() }

var probeSupervision = sync.OnceValue(func() bool {
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // Never unlocked, so that the filter ends with the thread.
		_ = unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
		listener, err := installFilter(returnAction(unix.SECCOMP_RET_ALLOW), listenerFlags)
		if err == nil {
			_ = unix.Close(listener)
		}
		result <- err
	}()
	return <-result == nil && readSysctl("kernel/yama/ptrace_scope") != "3"
})

// interceptFileCalls installs a filter on the calling thread that sends every system call that can write to a path to
// the returned listener. It denies the calls whose effect the supervisor could not honor.
func interceptFileCalls() (listener int, err error) {
	notify, allow := returnAction(unix.SECCOMP_RET_USER_NOTIF), returnAction(unix.SECCOMP_RET_ALLOW)
	notifyIfWriting := slices.Concat(runIf(unix.BPF_JSET, unix.O_PATH, allow), runIf(unix.BPF_JSET, unix.O_ACCMODE|unix.O_CREAT|unix.O_TRUNC, notify), allow)
	program := slices.Concat(loadWord(offsetSyscallNumber),
		runIf(unix.BPF_JEQ, unix.SYS_OPENAT, loadWord(offsetArg2), notifyIfWriting), runIf(unix.BPF_JEQ, sysOpen, loadWord(offsetArg1), notifyIfWriting))
	addRules := func(action bpfProgram, numbers ...uint32) {
		for _, number := range numbers {
			program = append(program, runIf(unix.BPF_JEQ, number, action)...)
		}
	}
	addRules(notify, unix.SYS_MKDIRAT, unix.SYS_MKNODAT, unix.SYS_UNLINKAT, unix.SYS_SYMLINKAT, unix.SYS_LINKAT, unix.SYS_RENAMEAT2, unix.SYS_TRUNCATE)
	addRules(notify, legacyCalls...)
	// The flags of openat2 are in memory, and the supervisor is not subject to a caller's Landlock rules.
	addRules(returnErrno(unix.ENOSYS), unix.SYS_OPENAT2, unix.SYS_LANDLOCK_CREATE_RULESET)
	// In a nested user namespace, these could give a file another path.
	addRules(returnErrno(unix.EPERM), unix.SYS_MOUNT, unix.SYS_MOVE_MOUNT, unix.SYS_OPEN_TREE, unix.SYS_OPEN_TREE_ATTR, unix.SYS_FSOPEN, unix.SYS_PIVOT_ROOT, unix.SYS_CHROOT)
	if listener, err = installFilter(append(program, allow...), listenerFlags); err == nil {
		// This only lowers the latency, on Linux 6.6 or later.
		_ = unix.IoctlSetInt(listener, unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
	}
	return listener, wrapUnsupported("intercept file system calls", err)
}

// fileCall is an intercepted system call. Its thread waits until it gets a response.
type fileCall struct {
	notification
	listener int
}

func callListener[T any](listener int, request uintptr, argument *T) (int, error) {
	for {
		result, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(listener), request, uintptr(unsafe.Pointer(argument)))
		if errno == 0 {
			return int(result), nil
		} else if errno != unix.EINTR {
			return 0, errno
		}
	}
}

// receiveCall waits for the next call. It returns nil once no process uses the listener's filter.
func receiveCall(listener int) *fileCall {
	for call := (&fileCall{listener: listener}); ; {
		if _, err := callListener(listener, unix.SECCOMP_IOCTL_NOTIF_RECV, &call.notification); err == nil {
			return call
		}
		fds := []unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}
		if _, _ = unix.Poll(fds, -1); fds[0].Revents&(unix.POLLHUP|unix.POLLNVAL) != 0 {
			return nil
		}
	}
}

// sendResult makes the call return value, or the errno of err.
func (c *fileCall) sendResult(value int, err error) {
	response := notificationResponse{id: c.id, value: int64(value)}
	if err != nil {
		errno, _ := errors.AsType[unix.Errno](err)
		response.value, response.negatedErrno = 0, -int32(cmp.Or(errno, unix.EIO))
	}
	_, _ = callListener(c.listener, unix.SECCOMP_IOCTL_NOTIF_SEND, &response) // This fails if the caller was killed.
}

// continueCall lets the kernel perform the call. The caller may have changed its path by then.
func (c *fileCall) continueCall() {
	_, _ = callListener(c.listener, unix.SECCOMP_IOCTL_NOTIF_SEND, &notificationResponse{id: c.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE})
}

// sendFile makes an open call with flags return fd, unless err is not nil. It closes fd before the caller continues,
// because a file that is open for writing cannot be executed.
func (c *fileCall) sendFile(fd, flags int, err error) {
	var callerFD int
	if err == nil {
		callerFD, err = callListener(c.listener, unix.SECCOMP_IOCTL_NOTIF_ADDFD, &addedFD{id: c.id, sourceFD: uint32(fd), fdFlags: uint32(flags & unix.O_CLOEXEC)})
		_ = unix.Close(fd)
	}
	c.sendResult(callerFD, err)
}

// readString returns the path at address in the caller's memory.
func (c *fileCall) readString(address uint64) (string, error) {
	var buffer [unix.PathMax]byte
	for length := 0; length < len(buffer); {
		// A read that ends at a page boundary does not touch the next page, which may be unmapped.
		size := min(len(buffer)-length, 4096-int((address+uint64(length))%4096))
		local := unix.Iovec{Base: &buffer[length]}
		local.SetLen(size)
		if _, err := unix.ProcessVMReadv(int(c.pid), []unix.Iovec{local}, []unix.RemoteIovec{{Base: uintptr(address) + uintptr(length), Len: size}}, 0); err != nil {
			return "", err
		}
		length += size
		if end := bytes.IndexByte(buffer[:length], 0); end >= 0 {
			return string(buffer[:end]), nil
		}
	}
	return "", unix.ENAMETOOLONG
}

func (c *fileCall) getProcPath(name string) string {
	return "/proc/" + strconv.Itoa(int(c.pid)) + "/" + name
}

// readStatus returns a numeric field near the start of the caller's status file.
func (c *fileCall) readStatus(field string, base int) (int, error) {
	fd, err := unix.Open(c.getProcPath("status"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	var buffer [256]byte
	_, _ = unix.Read(fd, buffer[:]) // After a failure, ParseInt fails.
	_, text, _ := bytes.Cut(buffer[:], []byte("\n"+field+":\t"))
	text, _, _ = bytes.Cut(text, []byte("\n"))
	value, err := strconv.ParseInt(string(text), base, 0)
	return int(value), err
}

// adoptUmask sets the supervisor thread's umask to the caller's.
func (c *fileCall) adoptUmask() error {
	mask, err := c.readStatus("Umask", 8)
	unix.Umask(mask)
	return err
}

// duplicateFD returns a descriptor for the caller's descriptor fd, which may be AT_FDCWD.
func (c *fileCall) duplicateFD(fd int) (int, error) {
	if fd == unix.AT_FDCWD {
		return unix.Open(c.getProcPath("cwd"), unix.O_PATH|unix.O_CLOEXEC, 0)
	}
	duplicate, err := unix.Open(c.getProcPath("fd/"+strconv.Itoa(fd)), unix.O_PATH|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) {
		return -1, unix.EBADF
	} else if !errors.Is(err, unix.EACCES) {
		return duplicate, err
	}
	// The directory is inaccessible because the caller is not dumpable.
	processID, _ := c.readStatus("Tgid", 10) // After a failure, PidfdOpen fails.
	process, err := unix.PidfdOpen(processID, 0)
	if err != nil {
		return -1, err
	}
	defer unix.Close(process)
	return unix.PidfdGetfd(process, fd, 0)
}

// findTerminal returns the path of the caller's controlling terminal.
func (c *fileCall) findTerminal() (string, error) {
	const deviceIndex = 4 // Of the fields that follow the command's name.
	text, _ := os.ReadFile(c.getProcPath("stat"))
	_, suffix, _ := strings.CutLast(string(text), ")")
	if fields := strings.Fields(suffix); len(fields) > deviceIndex {
		if device, _ := strconv.ParseUint(fields[deviceIndex], 10, 64); device != 0 {
			return "/dev/pts/" + strconv.Itoa(int(unix.Minor(device))), nil
		}
	}
	return "", unix.ENXIO
}
