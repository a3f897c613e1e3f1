//go:build unix

package golden

import (
	"os"
	"syscall"
	"testing"
)

// lockFile holds an exclusive lock on path until the test ends.
func lockFile(t *testing.T, path string) {
	t.Helper()
	file, err := os.Open(path)
	assertNoError(t, err)
	t.Cleanup(func() { file.Close() })
	assertNoError(t, syscall.Flock(int(file.Fd()), syscall.LOCK_EX))
}
