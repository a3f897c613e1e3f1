package session

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"offing/internal/agent/sandbox"
)

// maxShadowSize limits the content that is read from one protected path or its copy.
const maxShadowSize = 64 << 20

// shadow is a protected file or directory on the host, and the private copy that the command sees at its path.
type shadow struct {
	Path, Copy string
	// Root is the writable directory that contains Path.
	Root string
	// Placeholder is the content with which a file stands for a missing one.
	Placeholder []byte
	// SharedDir names a subdirectory that is not copied.
	SharedDir string
	// IsDiscarded is true if the command's changes are neither applied nor reported.
	IsDiscarded bool
	// IsControlFile is true if the shadow was added during the session, for a control file or directory of git.
	IsControlFile bool
	// HasCreatedPath is true if Path was created as a mount point.
	HasCreatedPath bool
	// Removed is the host's file, while the command has deleted it.
	Removed *removedFile
	// Baseline maps the relative name of each file to its digest when both sides were last equal. The name of a
	// shadowed file is ".".
	Baseline map[string]string

	hostFiles, copiedFiles fileSet
	// rejectedFile identifies the control file that was last found to be untrusted.
	rejectedFile string
}

type removedFile struct {
	Content []byte
	Mode    fs.FileMode
	// IsTrusted is true if git has the content, so that its deletion loses nothing.
	IsTrusted bool
}

func (s *shadow) getEntry() sandbox.Entry {
	return sandbox.Entry{Path: s.Path, Source: filepath.Base(s.Copy), Kind: sandbox.Shadow, SharedDir: s.SharedDir}
}

// openRoot opens s.Root, and returns the name of s.Path in it.
func (s *shadow) openRoot() (root *os.Root, name string, err error) {
	root, err = os.OpenRoot(s.Root)
	return root, s.Path[len(s.Root)+1:], err
}

// createMountPoint creates s.Path as an empty directory or a placeholder file.
func (s *shadow) createMountPoint(isDir bool) error {
	root, name, err := s.openRoot()
	if err != nil {
		return err
	}
	defer root.Close()
	return createPlaceholder(root, name, s.Placeholder, isDir)
}

func (s *shadow) restoreRemovedFile() error {
	root, name, err := s.openRoot()
	if err != nil {
		return err
	}
	defer root.Close()
	if err = cmp.Or(root.MkdirAll(filepath.Dir(name), 0o755), overwriteFile(root, name, s.Removed.Content, s.Removed.Mode)); err == nil {
		s.Removed = nil
	}
	return err
}

// isStale reports whether the host or another session has moved or removed the directory of a control file.
func (s *shadow) isStale() bool {
	dir := filepath.Dir(s.Path)
	return s.IsControlFile && (!pathExists(dir) || resolveSymlinks(dir) != dir)
}

// fileSet maps relative names to files. A missing file has the zero fileState.
type fileSet map[string]fileState

type fileState struct {
	info fs.FileInfo
	// content is the target if the file is a symbolic link. It is nil if the file is too large or unreadable.
	content []byte
	digest  string
}

// getGitMode returns the mode that git records for the file.
func (f fileState) getGitMode() string {
	switch {
	case f.info.Mode().Type() == fs.ModeSymlink:
		return "120000"
	case f.info.Mode()&0o100 != 0:
		return "100755"
	}
	return "100644"
}

// isPlaceholderFile reports whether a file with info and content stands for a missing one.
func isPlaceholderFile(info fs.FileInfo, content, placeholder []byte) bool {
	return info.ModTime().Equal(placeholderTime) && bytes.Equal(content, placeholder)
}

// scanFiles returns the files at path. It reads only those that differ from their state in cache.
func (s *shadow) scanFiles(path string, cache fileSet) fileSet {
	files, remainingSize := fileSet{}, int64(maxShadowSize)
	_ = filepath.WalkDir(path, func(file string, entry fs.DirEntry, err error) error {
		name := cmp.Or(strings.TrimPrefix(file[len(path):], string(filepath.Separator)), ".")
		if err != nil || entry.IsDir() {
			if name == s.SharedDir || s.IsDiscarded && name == "modules" {
				return fs.SkipDir
			}
			return nil
		}
		info, err := entry.Info()
		if err != nil || name == s.SharedDir || info.Mode().Type()&^fs.ModeSymlink != 0 || filepath.Base(s.Path) == "hooks" && strings.HasSuffix(name, ".sample") {
			return nil
		}
		remainingSize -= info.Size() + 4096
		f := cache[name]
		if f.info == nil || !os.SameFile(f.info, info) || !f.info.ModTime().Equal(info.ModTime()) || f.info.Size() != info.Size() || f.info.Mode() != info.Mode() {
			f = fileState{info: info}
			if remainingSize >= 0 {
				f.content = readFileOrLink(file, info)
			}
			f.digest = fmt.Sprintf("%s %d %x", f.getGitMode(), info.Size(), sha256.Sum256(f.content))
		}
		if name != "." || !isPlaceholderFile(info, f.content, s.Placeholder) {
			files[name] = f
		}
		return nil
	})
	return files
}

// readFileOrLink returns the content of the file that info describes, or the target of a symbolic link. It returns nil
// if path has become another file, as it does when the command replaces an ancestor with a link to a host directory.
func readFileOrLink(path string, info fs.FileInfo) []byte {
	if info.Mode().Type() == fs.ModeSymlink {
		target, _ := os.Readlink(path)
		return []byte(target)
	}
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	if opened, err := file.Stat(); err != nil || !os.SameFile(opened, info) {
		return nil
	}
	content, err := io.ReadAll(io.LimitReader(file, info.Size()))
	if err != nil {
		return nil
	}
	return content
}

// createCopy fills the private copy. It fails if a file cannot be read or the path exceeds maxShadowSize.
func (s *shadow) createCopy(isDir bool) (err error) {
	if isDir {
		err = os.MkdirAll(filepath.Join(s.Copy, s.SharedDir), 0o755)
	} else {
		err = s.writeFile(filepath.Dir(s.Copy), s.Copy, ".", fileState{})
	}
	s.Baseline, s.hostFiles = map[string]string{}, s.scanFiles(s.Path, nil)
	for name, f := range s.hostFiles {
		s.Baseline[name] = f.digest
		err = cmp.Or(err, s.writeFile(filepath.Dir(s.Copy), s.Copy, name, f))
	}
	return err
}

// writeFile gives the file name below path the state f, without leaving rootDir. It overwrites a regular file in place,
// because replacing it would detach its mounts. For the same reason, a missing shadowed file becomes a placeholder.
func (s *shadow) writeFile(rootDir, path, name string, f fileState) error {
	if f.info != nil && f.content == nil {
		return errors.New("the file is too large or unreadable")
	}
	if name != "." {
		rootDir = path
	}
	root, err := os.OpenRoot(rootDir)
	if err != nil {
		return err
	}
	defer root.Close()
	target, _ := filepath.Rel(rootDir, filepath.Join(path, name)) // Both paths are absolute.
	if f.info == nil && name == "." {
		return cmp.Or(overwriteFile(root, target, s.Placeholder, 0o644), root.Chtimes(target, placeholderTime, placeholderTime))
	}
	if existing, err := root.Lstat(target); f.info == nil || err == nil && (!existing.Mode().IsRegular() || !f.info.Mode().IsRegular()) {
		if err := root.Remove(target); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if f.info == nil {
		for dir := filepath.Dir(target); dir != "." && root.Remove(dir) == nil; {
			dir = filepath.Dir(dir)
		}
		return nil
	}
	if err := root.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	if f.info.Mode().IsRegular() {
		return overwriteFile(root, target, f.content, f.info.Mode().Perm()&0o755|0o600)
	}
	return root.Symlink(string(f.content), target)
}

func overwriteFile(root *os.Root, name string, content []byte, mode fs.FileMode) error {
	file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|syscall.O_NONBLOCK, mode)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return cmp.Or(err, file.Chmod(mode), file.Close())
}

// synchronizeCopy copies the host's changes to the private copy, and applies those changes of the command that isTrusted
// accepts. It returns the names of the files whose changes remain private, and whether Baseline changed.
func (s *shadow) synchronizeCopy(isTrusted func(path string, f fileState) bool) (pending []string, isChanged bool) {
	if s.Baseline == nil { // The journal omits an empty map.
		s.Baseline = map[string]string{}
	}
	if s.isStale() || s.Removed != nil && !pathExists(s.Path) {
		return nil, false
	} else if s.Removed != nil { // The host has created the file again.
		s.Removed, s.Baseline, isChanged = nil, map[string]string{}, true
	}
	s.hostFiles, s.copiedFiles = s.scanFiles(s.Path, s.hostFiles), s.scanFiles(s.Copy, s.copiedFiles)
	names := slices.Concat(slices.Collect(maps.Keys(s.hostFiles)), slices.Collect(maps.Keys(s.copiedFiles)), slices.Collect(maps.Keys(s.Baseline)))
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		host, copied, baseline := s.hostFiles[name], s.copiedFiles[name], s.Baseline[name]
		var digest string
		switch {
		case host.digest == copied.digest:
			digest = host.digest
		case copied.digest == baseline:
			if digest = host.digest; s.writeFile(filepath.Dir(s.Copy), s.Copy, name, host) != nil {
				continue
			}
		case s.IsDiscarded:
			continue
		case host.digest == baseline && isTrusted(filepath.Join(s.Path, name), copied) && s.writeFile(s.Root, s.Path, name, copied) == nil:
			digest = copied.digest
		default:
			pending = append(pending, name)
			continue
		}
		if digest != baseline {
			s.Baseline[name], isChanged = digest, true
		}
	}
	return pending, isChanged
}

// removeEmptyMountPoint removes a placeholder file at Path, or a directory that is empty because of the session.
func (s *shadow) removeEmptyMountPoint() {
	s.removePlaceholderFile()
	if s.HasCreatedPath && s.SharedDir != "" {
		_ = syscall.Rmdir(filepath.Join(s.Path, s.SharedDir))
	}
	if s.HasCreatedPath || len(s.Baseline) > 0 || s.IsDiscarded {
		_ = syscall.Rmdir(s.Path)
	}
}

func (s *shadow) removePlaceholderFile() {
	if info, err := os.Lstat(s.Path); err == nil && info.Mode().IsRegular() && isPlaceholderFile(info, readSmallFile(s.Path), s.Placeholder) {
		_ = os.Remove(s.Path)
	}
}
