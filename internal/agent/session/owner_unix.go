//go:build unix

package session

import (
	"os"
	"syscall"
)

func isOwnedByUser(path string) bool {
	var stat syscall.Stat_t
	return syscall.Stat(path, &stat) == nil && int(stat.Uid) == os.Geteuid()
}
