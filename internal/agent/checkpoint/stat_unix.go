//go:build linux || darwin

package checkpoint

import (
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"
)

// readFlags keep open from blocking if a file has been replaced with a FIFO.
const readFlags = unix.O_RDONLY | unix.O_NONBLOCK

// statFile returns the mode, size and change time of a regular file, a symbolic link or a directory.
func statFile(path string) (fileRecord, error) {
	var stat unix.Stat_t
	if err := unix.Lstat(path, &stat); err != nil {
		return fileRecord{}, err
	}
	permissions := fs.FileMode(stat.Mode) & fs.ModePerm
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		return fileRecord{Mode: permissions, Size: stat.Size, ChangeTime: stat.Ctim.Nano()}, nil
	case unix.S_IFLNK:
		return fileRecord{Mode: fs.ModeSymlink, ChangeTime: stat.Ctim.Nano()}, nil
	case unix.S_IFDIR:
		return fileRecord{Mode: fs.ModeDir | permissions}, nil
	}
	return fileRecord{}, errors.ErrUnsupported
}
