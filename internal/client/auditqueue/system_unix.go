//go:build unix

package auditqueue

import (
	"syscall"
)

// getDetachedProcAttr starts a process in a new session, so that it outlives its parent's process group.
func getDetachedProcAttr() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setsid: true} }
