package session

import (
	"bytes"
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"offing/internal/agent/sandbox"
)

// A repository can appear in any directory, so its control files are recognized by name and get a shadow on the
// command's first write. Git finds a git directory in three ways, and the command can forge none of them:
//
//   - It is named .git, or is a record in .git/modules or .git/worktrees. Every file there was written under the name
//     that it has, because no directory can be moved in and no symbolic link created.
//   - A .git file or a commondir file names it. They reach the host only if they name a directory of the first kind.
//   - It has a valid HEAD. Elsewhere, a new HEAD reaches the host only after the run and a review of its directory.
var (
	controlFileNames = []string{"commondir", "config", "config.lock", "config.worktree", "config.worktree.lock"}
	controlDirNames  = []string{"hooks", "rebase-merge", "sequencer"}
)

// recordCommonDir is the content of the commondir file in a work tree's record.
const recordCommonDir = "../..\n"

// cutGitDir returns the part of path that follows a .git component or a known git directory, in lower case. Unless it
// is empty, it ends in a slash.
func (g *workspaceGuard) cutGitDir(path string) (suffix string, isInGitDir bool) {
	path = strings.ToLower(path) + "/"
	_, suffix, isInGitDir = strings.CutLast(path, "/.git/")
	for i := 0; !isInGitDir && i < len(g.GitDirs); i++ {
		suffix, isInGitDir = strings.CutPrefix(path, strings.ToLower(g.GitDirs[i])+"/")
	}
	return suffix, isInGitDir
}

// isGitDir reports whether git could use dir as a git directory.
func (g *workspaceGuard) isGitDir(dir string) bool {
	suffix, isInGitDir := g.cutGitDir(dir)
	if !isInGitDir {
		info, err := os.Lstat(filepath.Join(dir, "HEAD")) // The command may be able to make it valid through an open file.
		return err == nil && !info.IsDir()
	}
	kind, name, _ := strings.Cut(suffix, "/")
	return suffix == "" || name != "" && (kind == "modules" || kind == "worktrees")
}

// isValidHead reports whether git accepts text as a HEAD: a symbolic ref, or a hash of at least SHA-1's length.
func isValidHead(text []byte) bool {
	return bytes.HasPrefix(text, []byte("ref:")) || len(text)-len(bytes.TrimLeft(text, "0123456789abcdefABCDEF")) >= 40
}

func hasValidHead(dir string) bool {
	path := filepath.Join(dir, "HEAD")
	info, err := os.Lstat(path)
	return err == nil && info.Mode().IsRegular() && isValidHead(readSmallFile(path))
}

// findControlPath returns the control file or directory below root that r would change, or "".
func (g *workspaceGuard) findControlPath(root string, r sandbox.Request) (controlPath string) {
	for path := r.Path; len(path) > len(root); path = filepath.Dir(path) {
		var isControl bool
		switch dir, name := filepath.Dir(path), strings.ToLower(filepath.Base(path)); {
		case slices.Contains(controlDirNames, name):
			isControl = g.isGitDir(dir) && !slices.Contains(g.GitDirs, path)
		case path != r.Path || r.Operation == sandbox.CreateDir || r.Operation == sandbox.MoveDir:
		case name == "head": // Git accepts a symbolic link only if it leads to a ref.
			_, isInGitDir := g.cutGitDir(dir)
			isControl = !isInGitDir && !hasValidHead(dir) && (r.Target == "" || strings.HasPrefix(r.Target, "refs/"))
		default:
			isControl = name == ".git" || slices.Contains(controlFileNames, name) && g.isGitDir(dir)
		}
		if isControl {
			controlPath = path
		}
	}
	return controlPath
}

// checkGitDirChange denies a request that could give a git directory content that was written under another path. The
// link to "testing" is how git init detects support for symbolic links.
func (g *workspaceGuard) checkGitDirChange(r sandbox.Request) error {
	if _, isInGitDir := g.cutGitDir(r.Path); isInGitDir && (r.Operation == sandbox.MoveDir || r.Operation == sandbox.LinkSymlink && r.Target != "testing") {
		return syscall.EXDEV // mv then copies.
	}
	return nil
}

// getControlPlaceholder returns the host's content for a new control file, until that is trusted.
func (g *workspaceGuard) getControlPlaceholder(path string) []byte {
	switch {
	case filepath.Base(path) != "commondir":
		return nil
	case g.isWorkTreeRecord(filepath.Dir(path)):
		return []byte(recordCommonDir)
	}
	return []byte(ownCommonDir)
}

func (g *workspaceGuard) isWorkTreeRecord(dir string) bool {
	commonDir := filepath.Dir(filepath.Dir(dir))
	_, isInGitDir := g.cutGitDir(commonDir)
	return isInGitDir && filepath.Base(filepath.Dir(dir)) == "worktrees" && g.isGitDir(commonDir)
}

// isStableGitFile reports whether the .git file at path, with content text, names a git directory by a path that the
// command cannot redirect later.
func (g *workspaceGuard) isStableGitFile(path string, text []byte) bool {
	target, ok := strings.CutPrefix(strings.TrimRight(string(text), "\r\n"), "gitdir: ")
	dir := resolveRelative(filepath.Dir(path), target)
	_, isInGitDir := g.cutGitDir(dir)
	return ok && target == filepath.Clean(target) && !strings.ContainsRune(target, 0) && isWithinAny(dir, g.Writable) && isInGitDir && g.isGitDir(dir) &&
		(isWithinAny(target, g.GitDirs) || regexp.MustCompile(`^(\.\./)*\.git/`).MatchString(target))
}

// reviewControlShadow reports whether the state f of the control file at path, which belongs to s, may reach the host. If it may
// not, replacement is its harmless part, or nil.
func (g *workspaceGuard) reviewControlShadow(s *shadow, path string, f fileState) (replacement []byte, isHarmless bool) {
	switch name := strings.ToLower(filepath.Base(s.Path)); {
	case f.info == nil:
		return nil, true
	case !f.info.Mode().IsRegular() || f.content == nil || name == "hooks" || strings.HasSuffix(name, ".lock"):
		return nil, false
	case name == ".git":
		return nil, g.isStableGitFile(path, f.content)
	case name == "head":
		return nil, !isValidHead(f.content) || g.hasExited && g.reviewBareRepository(s)
	case slices.Contains(controlDirNames, name) && path != s.Path:
		return reviewSequencerFile(strings.ToLower(path), f.content)
	}
	return g.reviewControlFile(path, f.content, readSmallFile(path))
}

// reviewBareRepository disables the control files beside the new HEAD s, which the command wrote as ordinary files. It
// reports whether it succeeded.
func (g *workspaceGuard) reviewBareRepository(s *shadow) bool {
	dir := filepath.Dir(s.Path)
	scan := newControlFileScan([]string{dir})
	scan.scanGitDir(dir)
	if !g.reviewControlFiles(scan.files) {
		return false
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return false
	}
	defer root.Close()
	for _, name := range controlFileNames {
		if text := readSmallFile(filepath.Join(dir, name)); text != nil { // A new file has no other hard link.
			err = cmp.Or(err, root.Remove(name), root.WriteFile(name, text, 0o644))
		}
	}
	return err == nil
}
