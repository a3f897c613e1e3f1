//go:build !unix

package session

// isOwnedByUser is unreachable, because sandbox.Open fails on this system.
func isOwnedByUser(string) bool { return true }
