//go:build unix

package fix

import (
	"os/exec"
	"syscall"
)

// isolateProcessGroup makes a cancellation kill cmd and its descendants, so that none of them writes the lockfile after
// it has been restored.
func isolateProcessGroup(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
}
