package storage

import (
	"errors"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/windows"
)

const readFlags = os.O_RDONLY

func isDiskFull(err error) bool {
	return errors.Is(err, windows.ERROR_DISK_FULL) || errors.Is(err, windows.ERROR_HANDLE_DISK_FULL)
}

// openLockedFile opens a file that can be renamed while it is open: os.Root requests FILE_SHARE_DELETE, and
// os.OpenFile does not.
func openLockedFile(path string, flags int) (*os.File, error) {
	dir, err := os.OpenRoot(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.OpenFile(filepath.Base(path), os.O_RDWR|flags, 0o600)
}

// removeIfAbandoned deletes path if it was not modified for 24 hours, which no active transfer allows.
func removeIfAbandoned(path string) {
	if info, err := os.Stat(path); err == nil && time.Since(info.ModTime()) > 24*time.Hour {
		_ = os.Remove(path)
	}
}

// syncDir does nothing: Windows has no such call, and NTFS journals renames.
func syncDir(string) error { return nil }
