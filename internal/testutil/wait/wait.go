// Package wait polls conditions in tests that depend on another goroutine or process.
package wait

import (
	"testing"
	"time"
)

const (
	timeout      = time.Minute
	pollInterval = 10 * time.Millisecond
)

// UntilTrue polls condition until it returns true, and fails the test after one minute. description completes the
// sentence "timed out waiting until".
func UntilTrue(t testing.TB, description string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(timeout); !condition(); time.Sleep(pollInterval) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out after %v waiting until %s", timeout, description)
		}
	}
}
