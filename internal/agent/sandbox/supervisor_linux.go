package sandbox

import (
	"cmp"
	"encoding/gob"
	"errors"
	"io"
	"os"
	"path"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// supervisor performs the command's intercepted calls in the init process. The kernel must not continue a call that could
// do harm, because the command could change the path in its memory after the check.
type supervisor struct {
	tree  *mountTree
	guard *Guard
	// entries has the sandbox's entries, and isAncestor their ancestors, by path in lower case.
	entries    map[string]*Entry
	isAncestor map[string]bool
	// shadowNames are the names, in lower case, with which a new directory may need a private copy.
	shadowNames []string
	requests    *gob.Encoder
	decisions   *gob.Decoder
}

func newSupervisor(spec *Spec, tree *mountTree) *supervisor {
	socket := os.NewFile(guardFD, "guard")
	s := &supervisor{tree: tree, guard: spec.Guard, entries: map[string]*Entry{}, isAncestor: map[string]bool{}, requests: gob.NewEncoder(socket), decisions: gob.NewDecoder(socket)}
	s.shadowNames = slices.Clone(spec.Guard.DirNames)
	for i, e := range spec.Entries {
		key := strings.ToLower(e.Path)
		if e.Kind == Shadow {
			s.shadowNames = append(s.shadowNames, path.Base(key))
		}
		s.entries[key] = &spec.Entries[i]
		for dir := path.Dir(key); dir != "/"; dir = path.Dir(dir) {
			s.isAncestor[dir] = true
		}
	}
	return s
}

// serveCalls performs the calls of listener until no process uses its filter.
func (s *supervisor) serveCalls(listener int) error {
	runtime.LockOSThread() // Never unlocked, because the thread has its own umask and capabilities.
	// These capabilities do not override file permissions, so the thread has the same access as the command.
	const retained = 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_SYS_PTRACE
	capabilities := [2]unix.CapUserData{{Effective: retained, Permitted: retained}}
	if err := cmp.Or(unix.Unshare(unix.CLONE_FS), unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])); err != nil {
		return wrapUnsupported("start the supervisor", errors.Join(err, unix.Close(listener)))
	}
	for call := receiveCall(listener); call != nil; call = receiveCall(listener) {
		c := supervisedCall{s, pathResolver{fileCall: call}}
		switch number, args := convertLegacyCall(call.syscallNumber, call.args); {
		case number == unix.SYS_OPENAT:
			c.serveOpen(args)
		case number == unix.SYS_MKDIRAT && !c.hasShadowName(args[1]):
			c.continueCall() // An empty directory is harmless wherever it ends up, and installs create many.
		default:
			c.sendResult(0, c.performCall(number, args))
		}
		c.closeFDs()
	}
	return nil
}

// supervisedCall is one call that a supervisor performs.
type supervisedCall struct {
	*supervisor
	pathResolver
}

func (c *supervisedCall) hasShadowName(address uint64) bool {
	text, _ := c.readString(address) // The kernel reports the error.
	return slices.Contains(c.shadowNames, strings.ToLower(path.Base(text)))
}

// findEntry returns the innermost entry that contains key, a path in lower case, or nil.
func (s *supervisor) findEntry(key string) *Entry {
	for end := len(key); end > 0; end = strings.LastIndexByte(key[:end], '/') {
		if e := s.entries[key[:end]]; e != nil {
			return e
		}
	}
	return nil
}

// decideRequest applies the entries to request, and sends it to the guard if it concerns the guard.
func (s *supervisor) decideRequest(request Request) (decision Decision, err error) {
	key := strings.ToLower(request.Path)
	e := s.findEntry(key)
	switch {
	case (request.Operation == LinkSymlink || request.Operation == MoveDir) && s.isAncestor[key]:
		return decision, unix.EBUSY
	case request.Operation == FinishMove:
	case e == nil || e.Kind == Scratch || e.Kind == Writable && e.Source != e.Path:
		return decision, nil
	case e.Kind != Shadow && e.Kind != Writable:
		if s.tree.isOverHostPath(e.Path) { // The host may have detached the mount.
			err = unix.EROFS
		}
		return decision, err
	case e.Kind == Writable && request.Operation < LinkSymlink && !slices.Contains(s.guard.Names, path.Base(key)) &&
		!slices.ContainsFunc(s.guard.DirNames, func(name string) bool { return strings.Contains(key+"/", "/"+name+"/") }):
		return decision, nil
	}
	if err = s.requests.Encode(request); err == nil {
		err = s.decisions.Decode(&decision)
	}
	if err == nil && decision.Errno != 0 {
		err = decision.Errno
	}
	return decision, err
}

// checkLocation returns the decision on an operation on l. If that has a Shadow, it redirects l to the private copy.
func (c *supervisedCall) checkLocation(l *location, operation Operation, target string) (Decision, error) {
	decision, err := c.decideRequest(Request{operation, l.path, target})
	if e := decision.Shadow; err == nil && e.Path != "" {
		if _, err := c.tree.restoreMount(e); err != nil {
			return decision, err
		}
		dirText, name := path.Split(path.Join(shadowDirName, e.Source, l.path[len(e.Path):]))
		l.name, l.isDescriptor = name, false
		l.dir, err = c.trackFD(openWithoutSymlinks(c.tree.generatedFS, dirText))
	}
	return decision, err
}

func (c *supervisedCall) serveOpen(args [6]uint64) {
	flags := int(int32(args[2]))
	const exclusive = unix.O_CREAT | unix.O_EXCL
	l, err := c.resolveArgument(args[0], args[1], flags&unix.O_NOFOLLOW == 0 && flags&exclusive != exclusive)
	if err == nil && l.getType() == unix.S_IFIFO && flags&(unix.O_EXCL|unix.O_NONBLOCK) == 0 {
		// Opening a FIFO blocks until it has a reader, which may depend on later calls.
		go func(fifo int, err error) {
			var fd int
			if err == nil {
				fd, err = unix.Open(formatDescriptorPath(fifo), flags&^unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
				_ = unix.Close(fifo)
			}
			c.sendFile(fd, flags, err)
		}(openLocation(l, unix.O_PATH, 0))
		return
	}
	var fd int
	if err == nil {
		fd, err = c.openFile(l, flags, uint32(args[3]))
	}
	c.sendFile(fd, flags, err)
}

func openLocation(l *location, flags int, mode uint32) (int, error) {
	if !l.isDescriptor {
		flags |= unix.O_NOFOLLOW
	}
	return unix.Openat(l.dir, l.name, flags|unix.O_CLOEXEC|unix.O_NOCTTY, mode)
}

// openFile opens l for writing.
func (c *supervisedCall) openFile(l *location, flags int, mode uint32) (fd int, err error) {
	isNew := l.getType() == 0
	switch {
	case isNew && flags&unix.O_CREAT == 0:
		return -1, unix.ENOENT
	case isNew && strings.HasSuffix(l.name, "/"):
		return -1, unix.EISDIR
	case !isNew && flags&unix.O_CREAT != 0 && flags&unix.O_EXCL != 0:
		return -1, unix.EEXIST
	case l.getType() == unix.S_IFCHR && path.Base(l.path) == "tty":
		terminal, err := c.findTerminal()
		if err != nil {
			return -1, err
		}
		return openLocation(&location{name: terminal}, flags, 0)
	case isNew || flags&unix.O_TMPFILE == unix.O_TMPFILE:
		if err := c.adoptUmask(); err != nil {
			return -1, err
		}
	}
	if flags&unix.O_TMPFILE == unix.O_TMPFILE { // The file has no name until it is linked.
		return openLocation(l, flags, mode)
	}
	decision, err := c.checkLocation(l, WriteFile, "")
	if err != nil {
		return -1, err
	} else if !isNew || len(decision.Shadow.Path) != len(l.path) {
		return openLocation(l, flags, mode)
	}
	// The guard has created the file, because it is a mount's source.
	mask, _ := c.readStatus("Umask", 8) // adoptUmask has reported any error.
	if fd, err = openLocation(l, flags&^unix.O_EXCL|unix.O_TRUNC, 0); err == nil {
		_ = unix.Fchmod(fd, mode&^uint32(mask)|0o600)
	}
	return fd, err
}

// performCall performs any call other than openat.
func (c *supervisedCall) performCall(number uint32, args [6]uint64) error {
	switch number {
	case unix.SYS_LINKAT:
		return c.linkFile(args)
	case unix.SYS_RENAMEAT2:
		return c.renamePath(args)
	case unix.SYS_TRUNCATE:
		return c.truncateFile(args[0], int64(args[1]))
	case unix.SYS_UNLINKAT:
		l, err := c.resolveArgument(args[0], args[1], false)
		if err != nil {
			return err
		}
		return c.removePath(l, int(int32(args[2])))
	case unix.SYS_SYMLINKAT:
		target, err := c.readString(args[0])
		if err != nil {
			return err
		}
		return c.createPath(args[1], args[2], LinkSymlink, target, func(l *location) error { return unix.Symlinkat(target, l.dir, l.name) })
	case unix.SYS_MKDIRAT:
		return c.createPath(args[0], args[1], CreateDir, "", func(l *location) error { return unix.Mkdirat(l.dir, l.name, uint32(args[2])) })
	default:
		return c.createPath(args[0], args[1], LinkFile, "", func(l *location) error { return unix.Mknodat(l.dir, l.name, uint32(args[2]), int(uint32(args[3]))) })
	}
}

// createPath calls create for the path at address, unless it exists or the guard intervenes.
func (c *supervisedCall) createPath(dirArgument, address uint64, operation Operation, target string, create func(*location) error) error {
	l, err := c.resolveArgument(dirArgument, address, false)
	if err != nil || l.getType() != 0 {
		return cmp.Or(err, error(unix.EEXIST))
	}
	if decision, err := c.checkLocation(l, operation, target); err != nil || decision.IsDone {
		return err
	} else if err := c.adoptUmask(); err != nil {
		return err
	}
	return create(l)
}

func (c *supervisedCall) removePath(l *location, flags int) error {
	switch isDir := l.getType() == unix.S_IFDIR; {
	case l.getType() == 0:
		return unix.ENOENT
	case isDir && flags&unix.AT_REMOVEDIR == 0:
		return unix.EISDIR
	case !isDir && flags&unix.AT_REMOVEDIR != 0:
		return unix.ENOTDIR
	}
	if decision, err := c.checkLocation(l, RemovePath, ""); err != nil || decision.IsDone {
		return err
	}
	return unix.Unlinkat(l.dir, l.name, flags)
}

func (c *supervisedCall) truncateFile(address uint64, size int64) error {
	l, err := c.resolveArgument(cwdArgument, address, true)
	if err != nil {
		return err
	}
	fd, err := c.openFile(l, unix.O_WRONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return unix.Ftruncate(fd, size)
}

// getLinkOperation returns the operation that gives l another name.
func getLinkOperation(l *location) Operation {
	switch l.getType() {
	case unix.S_IFDIR:
		return MoveDir
	case unix.S_IFLNK:
		return LinkSymlink
	}
	return LinkFile
}

func (c *supervisedCall) linkFile(args [6]uint64) error {
	source, err := c.resolveArgument(args[0], args[1], args[4]&unix.AT_SYMLINK_FOLLOW != 0)
	if text, _ := c.readString(args[1]); args[4]&unix.AT_EMPTY_PATH != 0 && text == "" {
		source, err = c.locateDescriptor(c.duplicateFD(int(int32(args[0]))))
	}
	if err == nil && source.getType() == unix.S_IFDIR {
		err = unix.EPERM
	} else if err == nil {
		_, err = c.checkLocation(source, getLinkOperation(source), "")
	}
	if err != nil {
		return err
	}
	var flags int
	if source.isDescriptor {
		flags = unix.AT_SYMLINK_FOLLOW
	}
	return c.createPath(args[2], args[3], getLinkOperation(source), "", func(l *location) error { return unix.Linkat(source.dir, source.name, l.dir, l.name, flags) })
}

func (c *supervisedCall) renamePath(args [6]uint64) error {
	source, sourceErr := c.resolveArgument(args[0], args[1], false)
	target, targetErr := c.resolveArgument(args[2], args[3], false)
	flags := uint(uint32(args[4]))
	switch err := cmp.Or(sourceErr, targetErr); {
	case err != nil:
		return err
	case source.getType() == 0:
		return unix.ENOENT
	case target.getType() != 0 && flags&unix.RENAME_NOREPLACE != 0:
		return unix.EEXIST
	case target.getType() != 0 && flags&unix.RENAME_EXCHANGE != 0 && getLinkOperation(source) != getLinkOperation(target):
		return unix.EINVAL
	}
	operation := getLinkOperation(source)
	checkedSource, checkedTarget := *source, *target
	sourceDecision, sourceErr := c.checkLocation(&checkedSource, operation, "")
	targetDecision, targetErr := c.checkLocation(&checkedTarget, operation, "")
	err := cmp.Or(sourceErr, targetErr)
	isGuarded := err != nil || sourceDecision.Shadow.Path != "" || targetDecision.Shadow.Path != ""
	if err == nil {
		err = unix.Renameat2(checkedSource.dir, checkedSource.name, checkedTarget.dir, checkedTarget.name, flags)
	}
	switch {
	case errors.Is(err, unix.EXDEV) && isGuarded && source.getType() == unix.S_IFREG && flags&^unix.RENAME_NOREPLACE == 0:
		return c.moveByCopying(source, target, targetErr == nil)
	case operation == MoveDir && err == nil:
		_, _ = c.decideRequest(Request{FinishMove, source.path, target.path}) // The rename cannot be undone.
	case operation == MoveDir:
		_, _ = c.decideRequest(Request{FinishMove, source.path, source.path})
	}
	return err
}

// moveByCopying emulates a rename of the regular file source to or from a private copy. Unless isReplaceable is true,
// target is overwritten in place, because it is a mount point.
func (c *supervisedCall) moveByCopying(source, target *location, isReplaceable bool) error {
	if source.stat.Dev == target.stat.Dev && source.stat.Ino == target.stat.Ino {
		return nil
	}
	sourceFD, err := openLocation(source, unix.O_RDONLY, 0)
	if err != nil {
		return err
	}
	reader := os.NewFile(uintptr(sourceFD), source.path)
	defer reader.Close()
	if isReplaceable && target.getType() != 0 {
		if err := c.removePath(new(*target), 0); err != nil {
			return err
		}
		target.stat = unix.Stat_t{}
	}
	targetFD, err := c.openFile(target, unix.O_WRONLY|unix.O_CREAT, 0o600)
	if err != nil {
		return err
	}
	writer := os.NewFile(uintptr(targetFD), target.path)
	size, err := io.Copy(writer, reader)
	if err := cmp.Or(err, writer.Truncate(size), unix.Fchmod(targetFD, source.stat.Mode&0o777), writer.Close()); err != nil {
		return err
	}
	return c.removePath(source, 0)
}
