package outbox

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
)

const (
	// directoryName is the outbox's path relative to the git directory.
	directoryName   = "offing/outbox"
	bundleExtension = ".bundle"
	maxEntries      = 1000
)

// formatBundleName returns a file name that sorts by time. It omits session if that is not safe in a file name.
func formatBundleName(at time.Time, branch, session string) string {
	if !isValidSessionID(session) {
		session = ""
	}
	return at.UTC().Format("20060102T150405.000000") + formatBranchInfix(branch) + session + bundleExtension
}

func formatBranchInfix(branch string) string { return "_" + hashStrings(branch) + "_" }

func parseSessionID(name string) string {
	if parts := strings.SplitN(strings.TrimSuffix(name, bundleExtension), "_", 3); len(parts) == 3 && isValidSessionID(parts[2]) {
		return parts[2]
	}
	return ""
}

func isValidSessionID(text string) bool {
	return len(text) <= 100 && strings.Trim(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-") == ""
}

// findWorkspace returns dir or its nearest ancestor that contains .git.
func findWorkspace(dir string) (string, error) {
	start, err := filepath.Abs(dir)
	if err == nil {
		start, err = filepath.EvalSymlinks(start)
	}
	if err != nil {
		return "", fmt.Errorf("find the workspace: %w", err)
	}
	for dir = start; ; dir = filepath.Dir(dir) {
		if _, err := os.Lstat(filepath.Join(dir, ".git")); err == nil {
			return dir, nil
		}
		if dir == filepath.Dir(dir) {
			return "", fmt.Errorf("%s is not in a git repository; change to the agent's workspace, or pass --workspace", start)
		}
	}
}

// directory is an open outbox directory. The agent can modify it concurrently, so all access is confined to root.
type directory struct {
	root *os.Root
	path string
}

// fileFingerprint identifies one version of a file.
type fileFingerprint struct {
	name           string
	size, modified int64
}

// openDirectory opens the workspace's outbox directory. It returns nil, nil if the directory does not exist.
func openDirectory(workspace string) (*directory, error) {
	base, path := workspace, ".git/"+directoryName
	if info, err := os.Lstat(filepath.Join(workspace, ".git")); err == nil && info.Mode().IsRegular() {
		if base, err = resolveLinkedGitDir(workspace); err != nil {
			return nil, err
		}
		path = directoryName
	}
	root, err := openRoot(base)
	if err != nil {
		return nil, err
	}
	step := ""
	for part := range strings.SplitSeq(path, "/") {
		step = filepath.Join(step, part)
		info, err := root.Lstat(step)
		if err == nil && !info.IsDir() {
			err = fmt.Errorf("%s is not a directory; remove it", filepath.Join(base, step))
		}
		if err != nil {
			root.Close()
			if errors.Is(err, fs.ErrNotExist) {
				err = nil
			}
			return nil, err
		}
	}
	return &directory{root, path}, nil
}

// openRoot is os.OpenRoot with "/." appended to dir, so that opening a FIFO fails instead of blocking.
func openRoot(dir string) (*os.Root, error) {
	return os.OpenRoot(dir + string(filepath.Separator) + ".")
}

// resolveLinkedGitDir returns the git directory named by the .git file of a linked work tree or submodule. That
// directory must belong to workspace; otherwise the file could point to another project's outbox.
func resolveLinkedGitDir(workspace string) (string, error) {
	dotGit := filepath.Join(workspace, ".git")
	if dir := readPathFile(workspace, ".git", "gitdir: "); dir != "" {
		super, _, isModule := strings.Cut(filepath.ToSlash(dir), "/.git/modules/")
		if readPathFile(dir, "gitdir", "") == dotGit || isModule && strings.HasPrefix(filepath.ToSlash(workspace), super+"/") {
			return dir, nil
		}
	}
	return "", fmt.Errorf("%s does not point to a repository that has this directory as a work tree or submodule; check its contents", dotGit)
}

// readPathFile reads the path that follows prefix in the file dir/name, and resolves its symbolic links. It returns ""
// on any error.
func readPathFile(dir, name, prefix string) string {
	root, err := openRoot(dir)
	if err != nil {
		return ""
	}
	defer root.Close()
	var text strings.Builder
	if copyRegularFile(&text, root, name, 4096) != nil {
		return ""
	}
	path, ok := strings.CutPrefix(strings.TrimRight(text.String(), "\r\n"), prefix)
	if !filepath.IsAbs(path) {
		path = filepath.Join(dir, path)
	}
	if path, err = filepath.EvalSymlinks(path); err != nil || !ok {
		return ""
	}
	return path
}

func (d *directory) close() { d.root.Close() }

// listBundles returns the directory entries that have the bundle extension, oldest first.
func (d *directory) listBundles() ([]fileFingerprint, error) {
	dir, err := d.root.OpenFile(d.path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(maxEntries + 1)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if len(names) > maxEntries {
		return nil, fmt.Errorf("%s contains more than %d files; remove those that should not be pushed", filepath.Clean(dir.Name()), maxEntries)
	}
	slices.Sort(names)
	var found []fileFingerprint
	for _, name := range names {
		if info, err := d.root.Lstat(d.path + "/" + name); err == nil && strings.HasSuffix(name, bundleExtension) {
			found = append(found, fileFingerprint{name, info.Size(), info.ModTime().UnixNano()})
		}
	}
	return found, nil
}

func (d *directory) copyBundle(to io.Writer, name string, limit int64) error {
	return copyRegularFile(to, d.root, d.path+"/"+name, limit)
}

func (d *directory) removeBundle(name string) error { return d.root.Remove(d.path + "/" + name) }

// copyRegularFile copies a regular file of at most limit bytes. It does not block if the file is replaced by a FIFO or
// a device.
func copyRegularFile(to io.Writer, root *os.Root, name string, limit int64) error {
	errIrregular := errors.New("the bundle is not a regular file; remove it")
	errTooLarge := fmt.Errorf("the bundle is larger than %s; remove large files from the commits, or increase outbox.max_size", humanize.IBytes(uint64(limit)))
	named, err := root.Lstat(name)
	switch {
	case err != nil:
		return err
	case !named.Mode().IsRegular():
		return errIrregular
	case named.Size() > limit:
		return errTooLarge
	}
	file, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if opened, err := file.Stat(); err != nil || !opened.Mode().IsRegular() || !os.SameFile(named, opened) {
		return errIrregular
	}
	copied, err := io.Copy(to, io.LimitReader(file, limit+1))
	if copied > limit {
		return errTooLarge
	}
	return err
}
