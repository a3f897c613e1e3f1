//go:build !unix

package fix

import "os/exec"

// isolateProcessGroup does nothing, because the console delivers Ctrl-C to every descendant of cmd.
func isolateProcessGroup(*exec.Cmd) {}
