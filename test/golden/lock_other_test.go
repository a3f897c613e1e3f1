//go:build !unix

package golden

import "testing"

func lockFile(t *testing.T, _ string) { t.Skip("flock is not available") }
