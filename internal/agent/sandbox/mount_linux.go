package sandbox

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// getBaseEntries returns the devices and temporary directories that every sandbox has.
func getBaseEntries() []Entry {
	entries := []Entry{
		{Path: "/tmp", Kind: Scratch},
		{Path: "/var/tmp", Kind: Scratch},
		{Path: "/dev/shm", Kind: Scratch},
		{Path: "/dev/ptmx", Kind: Link, Source: "pts/ptmx"},
		{Path: "/dev/fd", Kind: Link, Source: "/proc/self/fd"},
	}
	for fd, name := range []string{"stdin", "stdout", "stderr"} {
		entries = append(entries, Entry{Path: "/dev/" + name, Kind: Link, Source: "/proc/self/fd/" + strconv.Itoa(fd)})
	}
	for _, name := range []string{"null", "zero", "full", "random", "urandom", "tty"} {
		entries = append(entries, Entry{Path: "/dev/" + name, Source: "/dev/" + name})
	}
	return entries
}

// mountTree is the sandbox's file system. It is built through file descriptors and never follows a symbolic link,
// because the command of an earlier session may have created one.
type mountTree struct {
	root int
	// scratchSize is the size of each Scratch directory, or zero for the kernel's default.
	scratchSize int64
	// generatedFS is the tmpfs that stores generated files. Its mount point is hidden before the command starts.
	generatedFS    int
	generatedCount int
	// monitored are the entries that are mounted over a path in a host directory.
	monitored []Entry
	// mountInfoFD is /proc/self/mountinfo, which signals POLLPRI when a mount changes.
	mountInfoFD int
	// mu serializes restoreMount.
	mu sync.Mutex
}

const generatedPath = "/.generated"

// buildMountTree mounts spec.Entries, which must be normalized, on a new root and makes that the process's root.
func buildMountTree(spec *Spec) (*mountTree, error) {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return nil, wrapUnsupported("make the mounts private", err)
	}
	root, err := newMount("tmpfs", unix.MOUNT_ATTR_NODEV, "mode", "755")
	if err == nil {
		// Path lookups that start at the old root are not affected by a mount on top of it.
		err = unix.MoveMount(root, "", unix.AT_FDCWD, "/", unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	if err != nil {
		return nil, wrapUnsupported("create the root file system", err)
	}
	t := &mountTree{root: root, scratchSize: spec.Limits.TemporarySize}
	if t.generatedFS, err = t.mountNew(generatedPath, "tmpfs", unix.MOUNT_ATTR_NODEV); err != nil {
		return nil, err
	}
	// With a writable /proc, a command started by root could change kernel parameters.
	if _, err := t.mountNew("/proc", "proc", unix.MOUNT_ATTR_RDONLY|unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOEXEC); err != nil {
		return nil, err
	}
	if _, err := t.mountNew("/dev/pts", "devpts", unix.MOUNT_ATTR_NOEXEC, "ptmxmode", "0666", "mode", "0620"); err != nil {
		return nil, err
	}
	if spec.Guard != nil {
		if err := t.bindWritable(unix.AT_FDCWD, spec.Guard.ShadowDir, generatedPath+"/"+shadowDirName); err != nil {
			return nil, fmt.Errorf("mount %s in the sandbox: %w", spec.Guard.ShadowDir, err)
		}
	}
	var shared []string
	for _, e := range spec.Entries {
		if err := t.addEntry(e); err != nil {
			return nil, fmt.Errorf("mount %s in the sandbox: %w", e.Path, err)
		}
		for _, dir := range shared {
			if IsWithin(e.Path, dir) {
				t.monitored = append(t.monitored, e)
				break
			}
		}
		if e.Source != "" && e.Kind != Link {
			shared = append(shared, e.Path)
		}
	}
	if err := t.pivotRoot(); err != nil {
		return nil, wrapUnsupported("pivot to the new root", err)
	}
	t.mountInfoFD, err = unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	return t, wrapUnsupported("open mountinfo", err)
}

func (t *mountTree) pivotRoot() error {
	if err := unix.Fchdir(t.root); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return err
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return err
	}
	// Each unmount waits for an RCU grace period, so generatedFS is hidden instead of unmounted.
	return errors.Join(t.addEntry(Entry{Path: generatedPath, Kind: Hidden}), setMountAttributes(t.root, 0, unix.MOUNT_ATTR_RDONLY))
}

// newMount creates a detached file system of type kind and returns its descriptor. options alternates keys and values.
func newMount(kind string, attributes int, options ...string) (int, error) {
	config, err := unix.Fsopen(kind, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return 0, err
	}
	defer unix.Close(config)
	for i := 0; i < len(options); i += 2 {
		err = errors.Join(err, unix.FsconfigSetString(config, options[i], options[i+1]))
	}
	if err := errors.Join(err, unix.FsconfigCreate(config)); err != nil {
		return 0, err
	}
	return unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, attributes|unix.MOUNT_ATTR_NOSUID)
}

func (t *mountTree) mountNew(path, kind string, attributes int, options ...string) (int, error) {
	mount, err := newMount(kind, attributes, options...)
	if err == nil {
		err = t.attachMount(mount, path)
	}
	return mount, wrapUnsupported("mount "+path, err)
}

func setMountAttributes(mount int, flags uint, attributes uint64) error {
	return unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH|flags, &unix.MountAttr{Attr_set: attributes})
}

func (t *mountTree) addEntry(e Entry) error {
	from, source := unix.AT_FDCWD, e.Source
	var err error
	switch {
	case e.Kind == Scratch:
		options := []string{"mode", "1777"}
		if t.scratchSize > 0 {
			options = append(options, "size", strconv.FormatInt(t.scratchSize, 10))
		}
		mount, err := t.mountNew(e.Path, "tmpfs", unix.MOUNT_ATTR_NODEV, options...)
		if err != nil {
			return err
		}
		return unix.Close(mount)
	case e.Kind == Link:
		dir, name, err := t.openParent(e.Path)
		if err != nil {
			return err
		}
		defer unix.Close(dir)
		return unix.Symlinkat(e.Source, dir, name)
	case e.Kind == Shadow:
		return t.mountShadow(e)
	case e.Kind == Generated || e.Kind == Hidden:
		from = t.generatedFS
		source, err = t.createGeneratedFile(e)
	case source == "":
		if from, source, err = t.openParent(e.Path); err == nil {
			defer unix.Close(from)
			if e.Kind == Writable {
				_ = unix.Mkdirat(from, source, 0o755) // The parent directory of another entry may not exist yet.
			}
		}
	}
	if err != nil {
		return err
	}
	mount, err := unix.OpenTree(from, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE|unix.AT_SYMLINK_NOFOLLOW)
	if err != nil {
		return err
	}
	defer unix.Close(mount)
	if e.Kind == Writable {
		err = unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH, getWritableAttributes(e))
	} else {
		err = setMountAttributes(mount, unix.AT_RECURSIVE, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_RDONLY)
	}
	if err != nil {
		return err
	}
	return t.attachMount(mount, e.Path)
}

func getWritableAttributes(e Entry) *unix.MountAttr {
	attr := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV}
	if e.Source == "" {
		attr.Attr_clr = unix.MOUNT_ATTR_RDONLY // The path may be below a directory that was just made read-only.
	}
	return attr
}

// createGeneratedFile creates the file or directory for a Generated or Hidden entry in generatedFS, and returns its name.
func (t *mountTree) createGeneratedFile(e Entry) (string, error) {
	t.generatedCount++
	name := strconv.Itoa(t.generatedCount)
	if stat, err := t.statPath(e.Path); e.Kind == Hidden && err == nil && stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		return name, unix.Mkdirat(t.generatedFS, name, 0o555)
	}
	fd, err := unix.Openat(t.generatedFS, name, unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o644)
	if err != nil {
		return "", err
	}
	file := os.NewFile(uintptr(fd), name)
	_, err = file.Write(e.Content)
	return name, errors.Join(err, file.Close())
}

// attachMount attaches mount at path. It creates the mount point if it does not exist.
func (t *mountTree) attachMount(mount int, path string) error {
	var stat unix.Stat_t
	if err := unix.Fstat(mount, &stat); err != nil {
		return err
	}
	dir, name, err := t.openParent(path)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		err = unix.Mkdirat(dir, name, 0o755)
	} else {
		err = unix.Mknodat(dir, name, unix.S_IFREG|0o644, 0)
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	return unix.MoveMount(mount, "", dir, name, unix.MOVE_MOUNT_F_EMPTY_PATH)
}

// openParent opens the parent directory of path, creating it if necessary. It returns the descriptor and the base name
// of path.
func (t *mountTree) openParent(path string) (int, string, error) {
	slash := strings.LastIndexByte(path, '/')
	parentPath, name := path[:slash], path[slash+1:]
	dir, err := openWithoutSymlinks(t.root, "."+parentPath)
	if errors.Is(err, unix.ELOOP) {
		return 0, "", fmt.Errorf("the path %s contains a symbolic link; replace the link with a directory", parentPath)
	}
	if !errors.Is(err, unix.ENOENT) || parentPath == "" {
		return dir, name, err
	}
	outer, missing, err := t.openParent(parentPath)
	if err != nil {
		return 0, "", err
	}
	defer unix.Close(outer)
	if err := unix.Mkdirat(outer, missing, 0o755); err != nil && !errors.Is(err, unix.EEXIST) {
		return 0, "", err
	}
	dir, err = openWithoutSymlinks(outer, missing)
	return dir, name, err
}

func (t *mountTree) statPath(path string) (stat unix.Statx_t, err error) {
	err = unix.Statx(t.root, "."+path, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_TYPE, &stat)
	return stat, err
}
