//go:build linux && !amd64

package sandbox

import "golang.org/x/sys/unix"

// The other supported architectures have no open, so no system call has the number sysOpen. Only arm64 has renameat.
const sysOpen, sysRenameat = 1<<29 + 1, 38

// legacyCalls are the system calls that convertLegacyCall converts.
var legacyCalls = []uint32{sysRenameat}

// convertLegacyCall returns the equivalent call among those that every architecture has.
func convertLegacyCall(number uint32, args [6]uint64) (uint32, [6]uint64) {
	if number == sysRenameat {
		number, args[4] = unix.SYS_RENAMEAT2, 0
	}
	return number, args
}
