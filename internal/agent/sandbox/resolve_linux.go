package sandbox

import (
	"cmp"
	"errors"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// cwdArgument is AT_FDCWD as the argument of a system call.
	cwdArgument = 1<<32 + unix.AT_FDCWD
	maxSymlinks = 40
)

// location is a directory entry, which need not exist. The command cannot change what it refers to while the supervisor
// uses it, because the supervisor performs one call at a time.
type location struct {
	dir  int
	name string
	// path is absolute and has no symbolic links.
	path string
	// stat describes the entry without following a symbolic link. It is zero if the entry does not exist.
	stat unix.Stat_t
	// isDescriptor is true if name is the supervisor's /proc link to the file dir, which is then not a directory.
	isDescriptor bool
}

func (l *location) getType() uint32 { return l.stat.Mode & unix.S_IFMT }

func formatDescriptorPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func readLink(dir int, name string) (string, error) {
	var buffer [unix.PathMax]byte
	length, err := unix.Readlinkat(dir, name, buffer[:])
	return string(buffer[:max(length, 0)]), err
}

// pathResolver resolves the paths of one call as the kernel would for its caller.
type pathResolver struct {
	*fileCall
	openFDs      []int
	symlinkCount int
}

// trackFD returns its arguments, and makes closeFDs close fd.
func (r *pathResolver) trackFD(fd int, err error) (int, error) {
	if err == nil {
		r.openFDs = append(r.openFDs, fd)
	}
	return fd, err
}

func (r *pathResolver) closeFDs() {
	for _, fd := range r.openFDs {
		_ = unix.Close(fd)
	}
}

// resolveArgument resolves the path at address, relative to the caller's descriptor dirArgument. It follows a symbolic
// link in the last component if follows is true.
func (r *pathResolver) resolveArgument(dirArgument, address uint64, follows bool) (*location, error) {
	text, err := r.readString(address)
	if err != nil || text == "" {
		return nil, cmp.Or(err, error(unix.ENOENT))
	}
	base := unix.AT_FDCWD
	if !path.IsAbs(text) {
		if base, err = r.trackFD(r.duplicateFD(int(int32(dirArgument)))); err != nil {
			return nil, err
		}
	}
	return r.resolvePath(base, text, follows)
}

func (r *pathResolver) resolvePath(base int, text string, follows bool) (l *location, err error) {
	dirText, name := path.Split(cmp.Or(strings.TrimRight(text, "/"), "/."))
	l, symlinkCount := &location{name: name, path: text}, r.symlinkCount
	if l.dir, err = r.openDirectory(base, cmp.Or(dirText, ".")); err != nil {
		return nil, err
	}
	if !path.IsAbs(text) || r.symlinkCount > symlinkCount || path.Clean(text) != text {
		if l.path, err = readLink(unix.AT_FDCWD, formatDescriptorPath(l.dir)); err != nil {
			return nil, err
		}
		l.path = path.Join(l.path, name)
	}
	if err := unix.Fstatat(l.dir, name, &l.stat, unix.AT_SYMLINK_NOFOLLOW); err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, err
	}
	switch {
	case strings.HasSuffix(text, "/"):
		l.name += "/" // The kernel then requires a directory.
	case !follows || l.getType() != unix.S_IFLNK:
	case strings.HasPrefix(l.path, "/proc/"):
		return r.resolveProcLink(l)
	default:
		if text, err = r.readSymlink(l.dir, name); err != nil {
			return nil, err
		}
		return r.resolvePath(l.dir, text, follows)
	}
	return l, nil
}

// resolveProcLink follows a link such as /proc/PID/fd/1, whose target may have no path.
func (r *pathResolver) resolveProcLink(link *location) (*location, error) {
	processID, _, _ := strings.Cut(strings.TrimPrefix(link.path, "/proc/"), "/")
	if unix.Access("/proc/self/task/"+processID, unix.F_OK) == nil {
		return nil, unix.EACCES // The link is the supervisor's own.
	}
	return r.locateDescriptor(unix.Openat(link.dir, link.name, unix.O_PATH|unix.O_CLOEXEC, 0))
}

// locateDescriptor returns the location of the file fd, unless err is not nil.
func (r *pathResolver) locateDescriptor(fd int, err error) (*location, error) {
	if _, err := r.trackFD(fd, err); err != nil {
		return nil, err
	}
	l := &location{dir: fd, name: formatDescriptorPath(fd), isDescriptor: true}
	l.path, err = readLink(unix.AT_FDCWD, l.name)
	return l, cmp.Or(err, unix.Fstat(fd, &l.stat))
}

func (r *pathResolver) readSymlink(dir int, name string) (string, error) {
	if r.symlinkCount++; r.symlinkCount > maxSymlinks {
		return "", unix.ELOOP
	}
	if name == "self" || name == "thread-self" {
		if dirPath, _ := readLink(unix.AT_FDCWD, formatDescriptorPath(dir)); dirPath == "/proc" {
			return strconv.Itoa(int(r.pid)), nil
		}
	}
	return readLink(dir, name)
}

func openWithoutSymlinks(base int, text string) (int, error) {
	return unix.Openat2(base, text, &unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
}

// openDirectory follows symbolic links by their text, because the kernel would resolve /proc/self to the supervisor.
func (r *pathResolver) openDirectory(base int, text string) (int, error) {
	dir, err := r.trackFD(openWithoutSymlinks(base, text))
	if !errors.Is(err, unix.ELOOP) {
		return dir, err
	}
	parentText, name := path.Split(strings.TrimRight(text, "/"))
	if parentText != "" {
		if base, err = r.openDirectory(base, parentText); err != nil {
			return -1, err
		}
		return r.openDirectory(base, name)
	}
	if text, err = r.readSymlink(base, name); err != nil {
		return -1, err
	}
	return r.openDirectory(base, text)
}
