package sandbox

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// confineThread drops all capabilities of the calling thread, and applies Landlock and seccomp to block what namespaces
// do not isolate. Processes that the thread starts inherit these restrictions.
func confineThread(p *initConfig) error {
	for capability := uintptr(0); ; capability++ {
		err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0)
		if errors.Is(err, unix.EINVAL) && capability > 0 {
			break // capability is past the last one that the kernel defines.
		}
		if err != nil {
			return wrapUnsupported("drop capabilities", err)
		}
	}
	var none [2]unix.CapUserData
	if err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0]); err != nil {
		return wrapUnsupported("drop capabilities", err)
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return wrapUnsupported("set no_new_privs", err)
	}
	if p.Landlock {
		if err := scopeSockets(); err != nil {
			return wrapUnsupported("apply Landlock", err)
		}
	}
	return wrapUnsupported("apply seccomp", applySeccompFilter(p))
}

// canScopeSockets reports whether Landlock can distinguish Unix sockets created in the sandbox from the host's.
func canScopeSockets() bool {
	const firstABI = 9
	abi, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, 0, 0, unix.LANDLOCK_CREATE_RULESET_VERSION)
	return errno == 0 && abi >= firstABI
}

// scopeSockets restricts the calling thread to Unix sockets that were created in the sandbox.
func scopeSockets() error {
	// Every ruleset denies renames across directories unless a rule allows LANDLOCK_ACCESS_FS_REFER.
	handled := unix.LandlockRulesetAttr{Handled_access_fs: unix.LANDLOCK_ACCESS_FS_RESOLVE_UNIX | unix.LANDLOCK_ACCESS_FS_REFER}
	ruleset, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, uintptr(unsafe.Pointer(&handled)), unsafe.Sizeof(handled), 0)
	if errno != 0 {
		return errno
	}
	defer unix.Close(int(ruleset))
	root, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(root)
	rule := unix.LandlockPathBeneathAttr{Allowed_access: unix.LANDLOCK_ACCESS_FS_REFER, Parent_fd: int32(root)}
	if _, _, errno := unix.Syscall6(unix.SYS_LANDLOCK_ADD_RULE, ruleset, unix.LANDLOCK_RULE_PATH_BENEATH, uintptr(unsafe.Pointer(&rule)), 0, 0, 0); errno != 0 {
		return errno
	}
	if _, _, errno := unix.Syscall(unix.SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// Field offsets in struct seccomp_data. The argument offsets address the low 32 bits on a little-endian CPU.
const offsetSyscallNumber, offsetArch, offsetArg0, offsetArg1, offsetArg2 = 0, 4, 16, 24, 32

type bpfProgram []unix.SockFilter

func loadWord(offset uint32) bpfProgram {
	return bpfProgram{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}}
}

func returnAction(result uint32) bpfProgram {
	return bpfProgram{{Code: unix.BPF_RET | unix.BPF_K, K: result}}
}

func returnErrno(errno unix.Errno) bpfProgram {
	return returnAction(unix.SECCOMP_RET_ERRNO | uint32(errno))
}

// runIf returns a program that executes body if the accumulator passes the jump test against value, and skips it
// otherwise. body must end in a return instruction.
func runIf(test uint16, value uint32, body ...bpfProgram) bpfProgram {
	f := bpfProgram{{Code: unix.BPF_JMP | test | unix.BPF_K, K: value}}
	for _, part := range body {
		f = append(f, part...)
	}
	f[0].Jf = uint8(len(f) - 1)
	return f
}

// applySeccompFilter denies the system calls that bypass the namespaces: keyring access, vsock sockets, and io_uring,
// which can create sockets without a socket call. Unless p.Landlock or p.UnixSockets is set, it also denies creating
// any socket that could connect to a Unix socket of the host.
func applySeccompFilter(p *initConfig) error {
	arch, ok := map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64, "riscv64": unix.AUDIT_ARCH_RISCV64}[runtime.GOARCH]
	if !ok {
		return fmt.Errorf("unsupported architecture %s", runtime.GOARCH)
	}
	allow := returnAction(unix.SECCOMP_RET_ALLOW)
	var unixSocket, datagramPair bpfProgram
	if !p.Landlock && !p.UnixSockets {
		unixSocket = runIf(unix.BPF_JEQ, unix.AF_UNIX, returnErrno(unix.EACCES))
		// A datagram socket pair can send to any path. SOCK_RAW includes the SOCK_DGRAM bit and also creates one.
		datagramPair = runIf(unix.BPF_JEQ, unix.SYS_SOCKETPAIR, loadWord(offsetArg1), runIf(unix.BPF_JSET, unix.SOCK_DGRAM, returnErrno(unix.EACCES)), allow)
	}
	const x32 = 1 << 30
	program := append(loadWord(offsetArch), runIf(unix.BPF_JEQ, arch,
		loadWord(offsetSyscallNumber),
		runIf(unix.BPF_JGE, x32, returnErrno(unix.ENOSYS)),
		runIf(unix.BPF_JEQ, unix.SYS_KEYCTL, returnErrno(unix.ENOSYS)),
		runIf(unix.BPF_JEQ, unix.SYS_ADD_KEY, returnErrno(unix.ENOSYS)),
		runIf(unix.BPF_JEQ, unix.SYS_REQUEST_KEY, returnErrno(unix.ENOSYS)),
		runIf(unix.BPF_JEQ, unix.SYS_IO_URING_SETUP, returnErrno(unix.ENOSYS)),
		runIf(unix.BPF_JEQ, unix.SYS_SOCKET, loadWord(offsetArg0), runIf(unix.BPF_JEQ, unix.AF_VSOCK, returnErrno(unix.EAFNOSUPPORT)), unixSocket, allow),
		datagramPair,
		allow,
	)...)
	program = append(program, returnAction(unix.SECCOMP_RET_KILL_PROCESS)...) // Other architectures use different system call numbers.
	_, err := installFilter(program, 0)
	return err
}

// installFilter adds a seccomp filter to the calling thread, and returns the result of the system call.
func installFilter(program bpfProgram, flags uintptr) (int, error) {
	// Without SPEC_ALLOW, kernels before 5.16 enable speculation mitigations that slow the command and do not protect
	// the host.
	result, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags|unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW,
		uintptr(unsafe.Pointer(&unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]})))
	if errno != 0 {
		return 0, errno
	}
	return int(result), nil
}
