package sandbox

import "golang.org/x/sys/unix"

const sysOpen = unix.SYS_OPEN

// legacyCalls are the system calls, other than sysOpen, that convertLegacyCall converts.
var legacyCalls = []uint32{unix.SYS_CREAT, unix.SYS_MKDIR, unix.SYS_MKNOD, unix.SYS_UNLINK, unix.SYS_RMDIR, unix.SYS_SYMLINK, unix.SYS_LINK, unix.SYS_RENAME, unix.SYS_RENAMEAT}

// convertLegacyCall returns the equivalent call among those that every architecture has.
func convertLegacyCall(number uint32, a [6]uint64) (uint32, [6]uint64) {
	switch number {
	case unix.SYS_OPEN:
		return unix.SYS_OPENAT, [6]uint64{cwdArgument, a[0], a[1], a[2]}
	case unix.SYS_CREAT:
		return unix.SYS_OPENAT, [6]uint64{cwdArgument, a[0], unix.O_WRONLY | unix.O_CREAT | unix.O_TRUNC, a[1]}
	case unix.SYS_MKDIR:
		return unix.SYS_MKDIRAT, [6]uint64{cwdArgument, a[0], a[1]}
	case unix.SYS_MKNOD:
		return unix.SYS_MKNODAT, [6]uint64{cwdArgument, a[0], a[1], a[2]}
	case unix.SYS_UNLINK:
		return unix.SYS_UNLINKAT, [6]uint64{cwdArgument, a[0]}
	case unix.SYS_RMDIR:
		return unix.SYS_UNLINKAT, [6]uint64{cwdArgument, a[0], unix.AT_REMOVEDIR}
	case unix.SYS_SYMLINK:
		return unix.SYS_SYMLINKAT, [6]uint64{a[0], cwdArgument, a[1]}
	case unix.SYS_LINK:
		return unix.SYS_LINKAT, [6]uint64{cwdArgument, a[0], cwdArgument, a[1]}
	case unix.SYS_RENAME:
		return unix.SYS_RENAMEAT2, [6]uint64{cwdArgument, a[0], cwdArgument, a[1]}
	case unix.SYS_RENAMEAT:
		return unix.SYS_RENAMEAT2, [6]uint64{a[0], a[1], a[2], a[3]}
	}
	return number, a
}
