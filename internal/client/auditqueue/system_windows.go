package auditqueue

import (
	"syscall"

	"golang.org/x/sys/windows"
)

// getDetachedProcAttr starts a process that outlives its parent's console.
func getDetachedProcAttr() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{CreationFlags: windows.DETACHED_PROCESS | windows.CREATE_NEW_PROCESS_GROUP}
}
