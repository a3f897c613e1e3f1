//go:build !linux

package outbox

// limitMemory does nothing, because this system cannot set the resource limits of another process.
func limitMemory(int) {}
