//go:build unix

package maintenance

import (
	"io/fs"
	"os"
	"syscall"
)

// isOwnedByCurrentUser reports whether the effective user owns the file.
func isOwnedByCurrentUser(info fs.FileInfo) bool {
	return int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid()
}
