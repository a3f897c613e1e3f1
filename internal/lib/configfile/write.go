package configfile

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2/maybe"
)

// ResolveSymlinks returns path with all symbolic links resolved. Unlike filepath.EvalSymlinks, it
// accepts a path or link target that does not exist.
func ResolveSymlinks(path string) (string, error) {
	resolved, err := filepath.EvalSymlinks(path)
	if !errors.Is(err, fs.ErrNotExist) || filepath.Dir(path) == path {
		return resolved, err
	}
	dir, err := ResolveSymlinks(filepath.Dir(path))
	if err != nil {
		return "", err
	}
	target, err := os.Readlink(path)
	if err != nil {
		return filepath.Join(dir, filepath.Base(path)), nil
	}
	if !filepath.IsAbs(target) {
		target = filepath.Join(dir, target)
	}
	return ResolveSymlinks(target)
}

// WriteFile replaces the content of path, atomically except on Windows, and creates its parent
// directories. It preserves a symbolic link and an existing file's mode; a new file gets perm.
func WriteFile(path string, data []byte, perm fs.FileMode) error {
	target, err := ResolveSymlinks(path)
	if err != nil {
		return err
	}
	if info, err := os.Stat(target); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	return maybe.WriteFile(target, data, perm)
}
