package checkpoint

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// ErrNotFound means that no store has a checkpoint with the given ID.
var ErrNotFound = errors.New("no such checkpoint")

// FindStore returns the store below parentDir that has checkpoint id, and the checkpoint's Options.Roots.
func FindStore(parentDir, id string) (storeDir string, roots []string, err error) {
	stores, _ := os.ReadDir(parentDir) // Without the directory, there is no checkpoint.
	for _, store := range stores {
		storeDir = filepath.Join(parentDir, store.Name())
		if _, err := os.Stat(filepath.Join(storeDir, id+checkpointSuffix)); err == nil && filepath.Base(id) == id {
			m, _, err := readManifest(storeDir, id+checkpointSuffix)
			if err != nil {
				return "", nil, err
			}
			return storeDir, m.Roots, nil
		}
	}
	return "", nil, ErrNotFound
}

// Result counts the files that RestoreWorkspace changed.
type Result struct {
	// IsBackedUp is true if the previous state was saved. It is set even if RestoreWorkspace fails later.
	IsBackedUp                 bool
	WrittenCount, RemovedCount int
}

// RestoreWorkspace saves the workspace as checkpoint backupID, and then returns it to the state of checkpoint id. It removes
// files that were added since, but nothing that the backup lacks or that git ignores. It keeps the new objects of a
// repository with linked work trees, which may use them.
func RestoreWorkspace(ctx context.Context, opts *Options, id, backupID string) (result Result, err error) {
	unlock, err := lockStore(opts.StoreDir)
	if err != nil {
		return result, err
	}
	defer unlock()
	target, _, err := readManifest(opts.StoreDir, id+checkpointSuffix)
	if err != nil {
		return result, err
	}
	for _, dir := range opts.Roots {
		err = errors.Join(err, os.MkdirAll(dir, 0o755))
	}
	if err != nil {
		return result, err
	}
	roots, closeRoots, err := openRoots(opts.Roots)
	if err != nil {
		return result, err
	}
	defer closeRoots()
	for _, f := range target.Files {
		grantAccess(roots[f.Location.Root], f.Location.Path, f.Mode)
	}
	restored := target.indexByLocation()
	backup, _, err := saveCheckpoint(ctx, opts, backupID, restored)
	if err != nil {
		return result, fmt.Errorf("save the current state: %w", err)
	}
	result.IsBackedUp = true
	saved := backup.indexByLocation()
	for _, f := range target.Files {
		if f.hasSameContent(saved[f.Location]) {
			continue
		}
		if writeErr := restoreFile(opts.StoreDir, roots[f.Location.Root], &f); writeErr != nil {
			err = errors.Join(err, fmt.Errorf("restore %s: %w", f.Location.Path, writeErr))
		} else if !f.Mode.IsDir() {
			result.WrittenCount++
		}
	}
	if err != nil {
		return result, err
	}
	// The list is made again, because the command may have deleted the ignore rules.
	for _, f := range slices.Backward(listWorkspace(opts, restored).files) {
		objects := location{f.location.Root, f.objectsDir}
		isShared := restored[objects] != nil && saved[objects.getParent().getChild("worktrees")] != nil
		if saved[f.location] == nil || restored[f.location] != nil || isShared {
			continue
		}
		root := roots[f.location.Root]
		if root.Remove(f.location.Path) == nil && !saved[f.location].Mode.IsDir() { // Remove fails if a directory is not empty.
			result.RemovedCount++
		}
		for dir := f.location.getParent(); restored[dir] == nil && root.Remove(dir.Path) == nil; {
			dir = dir.getParent()
		}
	}
	return result, nil
}

// grantAccess gives the owner access to path and its ancestors, if the command has revoked it.
func grantAccess(root *os.Root, path string, mode fs.FileMode) {
	required := fs.FileMode(0o400)
	if mode.IsDir() {
		required = 0o700
	}
	if path != "." {
		grantAccess(root, filepath.Dir(path), fs.ModeDir)
	}
	if info, err := root.Lstat(path); err == nil && info.Mode().Type() == mode.Type() && info.Mode()&required != required {
		_ = root.Chmod(path, info.Mode()|required) // If this fails, so does the access.
	}
}

// createDirectory creates dir and its ancestors, and replaces any file or symbolic link at their paths.
func createDirectory(root *os.Root, dir string) error {
	if dir == "." {
		return nil
	}
	if err := createDirectory(root, filepath.Dir(dir)); err != nil {
		return err
	}
	if info, err := root.Lstat(dir); err == nil && info.IsDir() {
		return nil
	}
	_ = root.Remove(dir) // Usually nothing is there.
	return root.Mkdir(dir, 0o755)
}

// restoreFile writes f under a temporary name, and renames it once its content is verified.
func restoreFile(storeDir string, root *os.Root, f *fileRecord) error {
	path := f.Location.Path
	if f.Mode.IsDir() {
		return cmp.Or(createDirectory(root, path), root.Chmod(path, f.Mode.Perm()|0o700))
	}
	if err := createDirectory(root, filepath.Dir(path)); err != nil {
		return err
	}
	temporaryPath := filepath.Join(filepath.Dir(path), ".offing-"+strings.ToLower(rand.Text()[:10]))
	var err error
	if f.Mode.IsRegular() {
		err = extractFile(storeDir, root, temporaryPath, f)
	} else {
		err = root.Symlink(f.Hash, temporaryPath)
	}
	if info, statErr := root.Lstat(path); err == nil && statErr == nil && info.IsDir() {
		err = root.RemoveAll(path)
	}
	if err == nil {
		err = root.Rename(temporaryPath, path)
	}
	if err != nil {
		_ = root.Remove(temporaryPath)
	}
	return err
}

func extractFile(storeDir string, root *os.Root, path string, f *fileRecord) error {
	var content io.Reader = strings.NewReader("")
	if f.Segment != "" {
		segment, err := os.Open(filepath.Join(storeDir, f.Segment))
		if err != nil {
			return err
		}
		defer segment.Close()
		content = io.NewSectionReader(segment, f.Offset, f.Size)
	}
	file, err := root.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	hash := sha256.New()
	if _, err = io.Copy(io.MultiWriter(hash, file), content); err == nil && string(hash.Sum(nil)) != f.Hash {
		err = fmt.Errorf("its copy in %s is corrupt; try an earlier checkpoint", f.Segment)
	}
	return cmp.Or(err, file.Chmod(f.Mode), file.Close())
}
