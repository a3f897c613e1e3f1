package outbox

import "golang.org/x/sys/unix"

// limitMemory limits the heap of process pid to 1 GiB. A few tree objects that reference each other repeatedly can
// expand to billions of paths, and git loads all of them before it prints any.
func limitMemory(pid int) {
	const maxDataSize = 1 << 30
	// Prlimit fails only if the process has exited or already has a lower limit.
	_ = unix.Prlimit(pid, unix.RLIMIT_DATA, &unix.Rlimit{Cur: maxDataSize, Max: maxDataSize}, nil)
}
