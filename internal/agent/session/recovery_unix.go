//go:build unix

package session

import (
	"os"
	"os/exec"
	"syscall"
)

// startRecoveryProcess starts a shell that runs `offing runs recover` if this process dies before it calls cancel. If
// that is not possible, or the shell is killed too, the workspace's next session does the recovery.
func startRecoveryProcess(workspaceStateDir string) (cancel func()) {
	program, _ := os.Executable()
	cmd := exec.Command("/bin/sh", "-c", `read -r _; exec "$0" runs recover "$1"`, program, workspaceStateDir)
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true}
	if _, err := cmd.StdinPipe(); err != nil || cmd.Start() != nil {
		return func() {}
	}
	return func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
}
