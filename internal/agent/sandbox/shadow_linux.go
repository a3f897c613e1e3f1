package sandbox

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// shadowDirName is the name at which Guard.ShadowDir is mounted in generatedFS. The host's paths are unreachable once
// the command has started.
const shadowDirName = "shadows"

// replaceTimeout is how long a path that was removed on the host may stay missing. Some programs, such as git, delete a
// file before they create it again.
const replaceTimeout = 100 * time.Millisecond

// cloneWritable returns a detached, writable bind mount of name in dir.
func cloneWritable(dir int, name string) (int, error) {
	mount, err := unix.OpenTree(dir, name, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE|unix.AT_SYMLINK_NOFOLLOW)
	if err != nil {
		return -1, err
	}
	return mount, setMountAttributes(mount, 0, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV)
}

func (t *mountTree) bindWritable(dir int, name, path string) error {
	mount, err := cloneWritable(dir, name)
	if err != nil {
		return err
	}
	defer unix.Close(mount)
	return t.attachMount(mount, path)
}

// mountShadow does nothing if the Source of e does not exist.
func (t *mountTree) mountShadow(e Entry) error {
	source := shadowDirName + "/" + e.Source
	if unix.Faccessat(t.generatedFS, source, unix.F_OK, 0) != nil {
		return nil
	} else if e.SharedDir == "" {
		return t.bindWritable(t.generatedFS, source, e.Path)
	}
	sharedPath := e.Path + "/" + e.SharedDir
	dir, name, err := t.openParent(sharedPath)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	_ = unix.Mkdirat(dir, name, 0o755) // It usually exists.
	shared, err := cloneWritable(dir, name)
	if err != nil {
		return err
	}
	defer unix.Close(shared)
	if err := t.bindWritable(t.generatedFS, source, e.Path); err != nil {
		return err
	}
	return t.attachMount(shared, sharedPath)
}

func (t *mountTree) isOverHostPath(path string) bool {
	return slices.ContainsFunc(t.monitored, func(e Entry) bool { return e.Path == path })
}

// monitorMounts remounts a monitored entry when its file is replaced on the host, which detaches the mount. Without a
// supervisor only the mount protects the path, so monitorMounts returns if the path stays missing.
func (t *mountTree) monitorMounts(isSupervised bool) error {
	missingSince := make([]time.Time, len(t.monitored))
	for timeout := -1; ; {
		if _, err := unix.Poll([]unix.PollFd{{Fd: int32(t.mountInfoFD), Events: unix.POLLPRI}}, timeout); err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
		timeout = -1
		for i, e := range t.monitored {
			if missingSince[i].IsZero() {
				missingSince[i] = time.Now()
			}
			switch isMissing, err := t.restoreMount(e); {
			case !isMissing && err == nil:
				missingSince[i] = time.Time{}
			case time.Since(missingSince[i]) < replaceTimeout && e.Kind != Shadow:
				timeout = 1
			case !isSupervised && e.Kind != Hidden && e.Kind != Writable && t.hasPath(filepath.Dir(e.Path)):
				return fmt.Errorf("the command was terminated: %s was removed on the host and can no longer be protected", e.Path)
			case timeout < 0 && e.Kind != Shadow:
				timeout = int(replaceTimeout.Milliseconds()) // No event signals that the path exists again.
			}
		}
	}
}

func (t *mountTree) hasPath(path string) bool {
	_, err := t.statPath(path)
	return err == nil
}

// restoreMount mounts e if its path exists and is not a mount point.
func (t *mountTree) restoreMount(e Entry) (isMissing bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch stat, err := t.statPath(e.Path); {
	case err != nil || stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0:
		return err != nil, nil
	case e.Source != "" && e.Kind != Shadow:
		return false, errors.New("the mount source is not accessible from the sandbox")
	}
	return false, t.addEntry(e)
}
