//go:build !unix

package session

// startRecoveryProcess is unreachable, because this system has no sandbox.
func startRecoveryProcess(string) (cancel func()) { return func() {} }
