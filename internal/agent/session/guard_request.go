package session

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"offing/internal/agent/sandbox"
)

func (g *workspaceGuard) getShadowDir() string { return filepath.Join(g.Dir, "copies") }

func (g *workspaceGuard) allocateCopyPath() string {
	g.copyCount++
	return filepath.Join(g.getShadowDir(), fmt.Sprint(g.copyCount))
}

// buildSandboxGuard returns nil if the command's writes cannot be supervised.
func (g *workspaceGuard) buildSandboxGuard() *sandbox.Guard {
	if !g.IsSupervised {
		return nil
	}
	return &sandbox.Guard{ShadowDir: g.getShadowDir(), CheckRequest: g.checkRequest, Names: append([]string{".git", "head"}, controlFileNames...), DirNames: controlDirNames}
}

// checkRequest implements sandbox.Guard.CheckRequest.
func (g *workspaceGuard) checkRequest(r sandbox.Request) sandbox.Decision {
	g.mu.Lock()
	defer g.mu.Unlock()
	decision, err := g.decideRequest(r)
	if err != nil {
		errno, _ := errors.AsType[syscall.Errno](err)
		return sandbox.Decision{Errno: cmp.Or(errno, syscall.EPERM)}
	}
	return decision
}

func (g *workspaceGuard) decideRequest(r sandbox.Request) (decision sandbox.Decision, err error) {
	switch g.isMovingDir = r.Operation == sandbox.MoveDir; r.Operation {
	case sandbox.FinishMove:
		return decision, g.exchangeShadowPaths(r.Path, r.Target)
	case sandbox.LinkSymlink: // A shadow below the path is stale, and must not be synchronized through the link.
		g.Shadows = slices.DeleteFunc(g.Shadows, func(s *shadow) bool { return s.IsControlFile && sandbox.IsWithin(filepath.Dir(s.Path), r.Path) })
	default:
	}
	if i := slices.IndexFunc(g.Configs, func(c *configShadow) bool { return strings.EqualFold(c.Path, r.Path) }); i >= 0 {
		return g.Configs[i].decideRequest(r)
	}
	var root string
	for _, dir := range g.Writable {
		if sandbox.IsWithin(r.Path, dir) && len(dir) > len(root) {
			root = dir
		}
	}
	if root == "" { // The path differs in case from a writable directory.
		return decision, nil
	}
	s := g.findShadow(root, r.Path)
	if s == nil {
		controlPath := g.findControlPath(root, r)
		if controlPath == "" || r.Operation == sandbox.RemovePath {
			return decision, g.checkGitDirChange(r)
		}
		s = &shadow{Path: controlPath, Root: root, Copy: g.allocateCopyPath(), IsControlFile: true, Placeholder: g.getControlPlaceholder(controlPath)}
	}
	switch {
	case !sandbox.IsWithin(r.Path, s.Path): // They differ in case.
		return decision, syscall.EPERM
	case s.SharedDir != "" && r.Path == filepath.Join(s.Path, s.SharedDir):
		return decideSharedDirRequest(r)
	case r.Path != s.Path:
		if !pathExists(s.Copy) {
			err = g.prepareShadow(s, true)
		}
		if dir := filepath.Dir(r.Path[len(s.Path)+1:]); err == nil && dir != "." {
			err = createDirInRoot(s.Copy, dir) // The copy lacks the host's empty directories.
		}
		return sandbox.Decision{Shadow: s.getEntry()}, err
	case r.Operation == sandbox.RemovePath:
		return sandbox.Decision{IsDone: true}, g.removeShadowedPath(s)
	case r.Operation == sandbox.WriteFile || r.Operation == sandbox.CreateDir:
		return sandbox.Decision{Shadow: s.getEntry(), IsDone: true}, g.prepareShadow(s, r.Operation == sandbox.CreateDir)
	}
	return decision, syscall.EXDEV
}

func createDirInRoot(rootDir, name string) error {
	root, err := os.OpenRoot(rootDir)
	if err != nil {
		return err
	}
	defer root.Close()
	return root.MkdirAll(name, 0o755)
}

// findShadow returns the shadow below root that contains path regardless of case, or nil.
func (g *workspaceGuard) findShadow(root, path string) (innermost *shadow) {
	for _, s := range g.Shadows {
		if len(path) >= len(s.Path) && sandbox.IsWithin(path, path[:len(s.Path)]) && strings.EqualFold(path[:len(s.Path)], s.Path) && sandbox.IsWithin(s.Path, root) &&
			(s.SharedDir == "" || !sandbox.IsWithin(filepath.Dir(path), filepath.Join(s.Path, s.SharedDir))) && (innermost == nil || len(s.Path) > len(innermost.Path)) {
			innermost = s
		}
	}
	return innermost
}

// decideSharedDirRequest decides on a request for a shadow's SharedDir, which is a mount point.
func decideSharedDirRequest(r sandbox.Request) (sandbox.Decision, error) {
	if r.Operation == sandbox.CreateDir {
		return sandbox.Decision{}, nil
	} else if entries, _ := os.ReadDir(r.Path); r.Operation == sandbox.RemovePath && len(entries) == 0 {
		return sandbox.Decision{IsDone: true}, nil
	}
	return sandbox.Decision{}, syscall.EBUSY
}

// exchangeShadowPaths updates the shadows below two directories after one was renamed to the other.
func (g *workspaceGuard) exchangeShadowPaths(a, b string) error {
	var isChanged bool
	for _, s := range g.Shadows {
		switch dir := filepath.Dir(s.Path); {
		case !s.IsControlFile:
		case sandbox.IsWithin(dir, a):
			s.Path, isChanged = b+s.Path[len(a):], true
		case sandbox.IsWithin(dir, b):
			s.Path, isChanged = a+s.Path[len(b):], true
		}
	}
	if !isChanged {
		return nil
	}
	return g.saveJournal()
}

// prepareShadow makes s.Path and s.Copy exist, so that the sandbox can mount one over the other. isDir is their type
// if the host has no such path.
func (g *workspaceGuard) prepareShadow(s *shadow, isDir bool) error {
	info, statErr := os.Lstat(s.Path)
	switch {
	case statErr == nil:
		isDir = info.IsDir()
	case s.Removed != nil && isDir:
		return syscall.EBUSY
	case s.Removed != nil: // The host keeps its own version until the new one is trusted.
		return cmp.Or(os.WriteFile(s.Copy, nil, 0o600), s.restoreRemovedFile(), g.saveJournal())
	}
	if copied, err := os.Lstat(s.Copy); err == nil && copied.IsDir() == isDir && copied.Mode().Type() != os.ModeSymlink {
		s.synchronizeCopy(func(string, fileState) bool { return false })
	} else if err := cmp.Or(os.RemoveAll(s.Copy), s.createCopy(isDir)); err != nil {
		return errors.Join(syscall.EROFS, os.RemoveAll(s.Copy))
	}
	if !slices.Contains(g.Shadows, s) {
		g.Shadows = append(g.Shadows, s)
	} else if statErr == nil {
		return nil
	}
	s.HasCreatedPath = statErr != nil
	if err := g.saveJournal(); err != nil || statErr == nil {
		return err
	}
	return s.createMountPoint(isDir)
}

// removeShadowedPath removes s.Path from the sandbox's view. A mount cannot hide a path, so this removes the host's
// file too, and saves it in s.Removed.
func (g *workspaceGuard) removeShadowedPath(s *shadow) error {
	if entries, _ := os.ReadDir(s.Copy); slices.ContainsFunc(entries, func(entry os.DirEntry) bool { return entry.Name() != s.SharedDir }) {
		return syscall.ENOTEMPTY
	}
	root, name, err := s.openRoot()
	if err != nil {
		return err
	}
	defer root.Close()
	info, err := root.Lstat(name)
	switch {
	case err != nil:
		return err
	case s.IsControlFile: // Git executes nothing because a file is missing.
		g.Shadows = slices.DeleteFunc(g.Shadows, func(other *shadow) bool { return other == s })
		return cmp.Or(g.saveJournal(), root.RemoveAll(name), os.RemoveAll(s.Copy))
	case info.IsDir():
		if root.Remove(name) != nil && !pathExists(s.Copy) { // The directory stays while the host keeps files in it.
			return syscall.ENOTEMPTY
		}
		return nil
	case !info.Mode().IsRegular() || info.Size() > maxShadowSize:
		return syscall.EBUSY
	}
	if content := readFileOrLink(s.Path, info); content == nil {
		return syscall.EACCES
	} else if !isPlaceholderFile(info, content, s.Placeholder) {
		s.Removed = &removedFile{content, info.Mode().Perm(), g.isTrusted(s.Path, fileState{info: info, content: content})}
	}
	if err := g.saveJournal(); err != nil {
		return err
	}
	return cmp.Or(root.Remove(name), s.writeFile(filepath.Dir(s.Copy), s.Copy, ".", fileState{}))
}
