//go:build unix

package storage

import (
	"errors"
	"io/fs"
	"os"
	"syscall"
)

// readFlags includes O_NONBLOCK, which has no effect on a regular file, because package os otherwise makes four fcntl
// calls to set and clear it.
const readFlags = os.O_RDONLY | syscall.O_NONBLOCK

func isDiskFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

// openLockedFile opens a file with os.O_RDWR and flags, and takes an exclusive flock on it. The kernel releases the
// lock when the process exits for any reason, which lets removeIfAbandoned delete the file.
func openLockedFile(path string, flags int) (*os.File, error) {
	for {
		file, err := os.OpenFile(path, os.O_RDWR|flags, 0o600)
		if err != nil {
			return nil, err
		}
		// If the file system does not support locks, removeIfAbandoned cannot lock either and deletes nothing.
		_ = syscall.Flock(int(file.Fd()), syscall.LOCK_EX)
		if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
			return file, nil
		}
		_ = file.Close() // removeIfAbandoned deleted the file between OpenFile and Flock.
	}
}

func removeIfAbandoned(path string) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return
	}
	defer file.Close()
	if syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) == nil {
		_ = os.Remove(path)
	}
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	// Some network file systems cannot sync a directory.
	if err := dir.Sync(); err != nil && !errors.Is(err, errors.ErrUnsupported) && !errors.Is(err, syscall.EINVAL) {
		return err
	}
	return nil
}
