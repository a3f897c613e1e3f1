package session

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"offing/internal/agent/sandbox"
)

// untrustedSuffix is appended to the name of a file that the command wrote and that git on the host could execute.
const untrustedSuffix = ".untrusted"

// rebaseTodoFile lists the remaining steps of a rebase, which can include shell commands.
const rebaseTodoFile = "rebase-merge/git-rebase-todo"

// strategyFiles name the merge strategy of a rebase or cherry-pick in progress. Git executes a name that has a slash as
// a path.
var strategyFiles = []string{"rebase-merge/strategy", "sequencer/opts"}

// controlFiles maps the path of each file that can make git execute a program, or select another git directory, to its
// content. These files can appear in any directory, so mounts cannot protect them all.
type controlFiles map[string][]byte

// controlFileScan finds control files in the writable directories.
type controlFileScan struct {
	writable []string
	files    controlFiles
	isSeen   map[string]bool
	// grantsAccess is true if the scan may make a directory readable. The command could hide a repository in a
	// directory that can be entered but not listed.
	grantsAccess bool
}

func newControlFileScan(writable []string) *controlFileScan {
	return &controlFileScan{writable: writable, files: controlFiles{}, isSeen: map[string]bool{}}
}

func (c *controlFileScan) readDir(dir string) []fs.DirEntry {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrPermission) && c.grantsAccess {
		if info, err := os.Lstat(dir); err == nil && info.IsDir() && os.Chmod(dir, info.Mode()|0o700) == nil {
			entries, _ = os.ReadDir(dir)
		}
	}
	return entries
}

// scanTree adds the control files of every repository below dir, including bare ones. It omits node_modules.
func (c *controlFileScan) scanTree(dir string) {
	entries := c.readDir(dir)
	hasEntry := func(name string) bool {
		return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return entry.Name() == name })
	}
	if hasEntry(".git") {
		c.scanWorkTree(dir)
	}
	if hasEntry("HEAD") && (hasEntry("objects") && hasEntry("refs") || hasEntry("commondir")) {
		c.scanGitDir(dir)
	}
	for _, entry := range entries {
		if name := entry.Name(); entry.IsDir() && name != ".git" && name != "node_modules" && (name != "objects" || !c.isSeen[dir]) {
			c.scanTree(filepath.Join(dir, name))
		}
	}
}

// scanWorkTree adds the control files of the repository that git finds in tree.
func (c *controlFileScan) scanWorkTree(tree string) {
	dotGit := filepath.Join(tree, ".git")
	info, err := os.Lstat(dotGit)
	if err != nil || !isWithinAny(resolveSymlinks(tree), c.writable) {
		return
	}
	if !info.IsDir() {
		c.addFile(dotGit)
	}
	c.scanGitDir(findGitDir(dotGit))
}

// findGitDir returns the git directory that dotGit is or refers to.
func findGitDir(dotGit string) string {
	return cmp.Or(readPathFile(dotGit, "gitdir: "), resolveSymlinks(dotGit))
}

func (c *controlFileScan) scanGitDir(dir string) {
	if c.isSeen[dir] || !isWithinAny(dir, c.writable) {
		return
	}
	c.isSeen[dir] = true
	for _, name := range append([]string{"commondir", "config", "config.worktree", rebaseTodoFile}, strategyFiles...) {
		c.addFile(filepath.Join(dir, name))
	}
	hooks := filepath.Join(dir, "hooks")
	if entries, err := os.ReadDir(hooks); errors.Is(err, fs.ErrPermission) || resolveSymlinks(hooks) != hooks {
		c.addFile(hooks)
	} else {
		for _, hook := range entries {
			if name := hook.Name(); !strings.HasSuffix(name, ".sample") && !strings.HasSuffix(name, untrustedSuffix) {
				c.addFile(filepath.Join(hooks, name))
			}
		}
	}
	c.scanGitDir(readPathFile(filepath.Join(dir, "commondir"), ""))
	for _, name := range []string{"modules", "worktrees"} {
		path := filepath.Join(dir, name)
		if resolveSymlinks(path) != path {
			c.addFile(path)
		} else if pathExists(path) {
			c.scanRecords(path)
		}
	}
}

// scanRecords adds the git directories below dir, which is .git/modules, .git/worktrees or one of their descendants.
func (c *controlFileScan) scanRecords(dir string) {
	for _, entry := range c.readDir(dir) {
		switch path := filepath.Join(dir, entry.Name()); {
		case entry.Type() == fs.ModeSymlink && !strings.HasSuffix(path, untrustedSuffix):
			c.addFile(path)
		case !entry.IsDir():
		case pathExists(filepath.Join(path, "HEAD")) && (pathExists(filepath.Join(path, "objects")) || pathExists(filepath.Join(path, "commondir"))):
			c.scanGitDir(path)
		default:
			c.scanRecords(path)
		}
	}
}

// addFile records path if it exists. The content follows a line that has the mode and the path that the file leads to,
// which can change although the file does not.
func (c *controlFileScan) addFile(path string) {
	if info, err := os.Lstat(path); err == nil {
		c.files[path] = append(fmt.Appendf(nil, "%v %q\n", info.Mode(), cmp.Or(readLinkedDir(path), resolveSymlinks(path))), readSmallFile(path)...)
	}
}

// readLinkedDir returns the git directory that path names if it is a .git file or a commondir file, and otherwise "".
func readLinkedDir(path string) string {
	if prefix, ok := map[string]string{".git": "gitdir: ", "commondir": ""}[filepath.Base(path)]; ok {
		return readPathFile(path, prefix)
	}
	return ""
}

func getControlFileText(recorded []byte) []byte {
	_, text, _ := bytes.Cut(recorded, []byte("\n"))
	return text
}

// reviewControlFiles disables each scanned file that has changed since the session started and could execute a program.
// It leaves a rebase in progress alone unless the command has exited. It reports whether it succeeded.
func (g *workspaceGuard) reviewControlFiles(files controlFiles) (isSafe bool) {
	isSafe = true
	for _, path := range slices.Sorted(maps.Keys(files)) {
		info, err := os.Lstat(path)
		if err != nil || bytes.Equal(files[path], g.ControlFiles[path]) || isWithinAny(path, g.Protected) ||
			!g.hasExited && (bytes.Equal(files[path], g.inertFiles[path]) || strings.HasSuffix(path, rebaseTodoFile)) {
			continue
		}
		var replacement []byte
		var isInert bool
		if info.Mode().IsRegular() && info.Size() <= maxSmallFileSize && info.Mode()&0o400 != 0 {
			replacement, isInert = g.reviewControlFile(path, getControlFileText(files[path]), getControlFileText(g.ControlFiles[path]))
		}
		if isInert {
			g.inertFiles[path] = files[path]
		} else {
			isSafe = g.disableFile(path, replacement) && isSafe
		}
	}
	return isSafe
}

// reviewSequencerFile is reviewControlFile for a file of a rebase or cherry-pick in progress.
func reviewSequencerFile(path string, text []byte) (replacement []byte, isInert bool) {
	if strings.HasSuffix(path, rebaseTodoFile) {
		replacement = regexp.MustCompile(`(?m)^[ \t\r]*(x|exec)\b.*\n?`).ReplaceAll(text, nil)
		return replacement, len(replacement) == len(text)
	}
	return nil, !bytes.Contains(text, []byte("/")) || !slices.ContainsFunc(strategyFiles, func(name string) bool { return strings.HasSuffix(path, name) })
}

// reviewControlFile reports whether the control file at path, with content text, is harmless. If it is not, replacement
// is its harmless part, or nil. originalText is the content that the user gave it.
func (g *workspaceGuard) reviewControlFile(path string, text, originalText []byte) (replacement []byte, isInert bool) {
	dir, name := filepath.Dir(path), filepath.Base(path)
	switch {
	case filepath.Base(dir) == "hooks" && !slices.Contains([]string{".git", "commondir", "config", "config.worktree"}, name):
		return nil, false
	case name == "commondir" && g.IsSupervised:
		return nil, string(text) == recordCommonDir && g.isWorkTreeRecord(dir)
	case name == ".git" || name == "commondir":
		// The scan includes the target. Git has not written an empty file yet.
		return nil, len(text) == 0 || !bytes.ContainsRune(text, 0) && isWithinAny(readLinkedDir(path), g.Writable)
	case name != "config" && name != "config.worktree":
		if !slices.Contains(controlDirNames, filepath.Base(dir)) {
			return nil, false
		}
		return reviewSequencerFile(path, text)
	}
	original, _ := g.Git.parseConfig(originalText)
	all, err := g.Git.parseConfig(text)
	retained := slices.DeleteFunc(slices.Clone(all), func(s gitConfigEntry) bool {
		switch {
		case s.key == "core.worktree": // Any other directory could be one of hooks.
			return g.IsSupervised && !g.hasExited || findGitDir(filepath.Join(resolveAsKernel(dir, s.value), ".git")) != dir
		case strings.HasPrefix(s.key, "remote.") && (dir == g.Writable[0] || !g.HasRepository && dir == filepath.Join(g.Writable[0], ".git")):
			return true // The outbox pushes with the user's credentials, so the command must not choose the remote.
		case s.getPattern() == "remote.url" && s.hasPlainURL(), slices.Contains(original, s):
			return false
		}
		return !s.isListedIn(layoutKeys) && !s.isInert(all) || name == "config.worktree" && s.isListedIn(layoutKeys)
	})
	return formatGitConfig(retained), err == nil && len(retained) == len(all)
}

// disableFile renames the file at path so that git ignores it, and writes replacement, unless that is nil, in its place.
// It reports whether it succeeded.
func (g *workspaceGuard) disableFile(path string, replacement []byte) bool {
	rootDir := g.Writable[slices.IndexFunc(g.Writable, func(dir string) bool { return sandbox.IsWithin(path, dir) })]
	root, err := os.OpenRoot(rootDir)
	if err == nil {
		defer root.Close()
		name, _ := filepath.Rel(rootDir, path) // Both paths are absolute.
		renamed := name + untrustedSuffix
		for n := 2; pathExists(filepath.Join(rootDir, renamed)); n++ {
			renamed = fmt.Sprint(name, ".", n, untrustedSuffix)
		}
		if err = root.Rename(name, renamed); errors.Is(err, fs.ErrPermission) {
			err = cmp.Or(root.Chmod(filepath.Dir(name), 0o755), root.Rename(name, renamed))
		}
		if err == nil && replacement != nil {
			err = root.WriteFile(name, replacement, 0o644)
		}
	}
	if err != nil {
		g.addNotice("do not run git in %s until you have inspected %s: %v", filepath.Dir(path), filepath.Base(path), err)
	} else {
		g.addNotice("%s could have made git execute a program on the host; renamed to *%s", g.formatPath(path), untrustedSuffix)
	}
	return err == nil
}

// reviewRepositories reviews every repository in the writable directories, after a session that had no supervisor.
func (g *workspaceGuard) reviewRepositories() {
	scan := newControlFileScan(g.Writable)
	scan.grantsAccess = true
	for _, dir := range g.Writable {
		scan.scanTree(dir)
	}
	g.scanReachableRepositories(scan)
	g.reviewControlFiles(scan.files)
}

// scanReachableRepositories scans the repositories that git enters when it is run at the top of a known work tree:
// `git status` recurses into every gitlink in the index.
func (g *workspaceGuard) scanReachableRepositories(scan *controlFileScan) {
	trees := slices.Clone(g.WorkTrees)
	for i := 0; i < len(trees); i++ {
		tree := trees[i]
		scan.scanWorkTree(tree)
		// If .git is invalid, git treats the work tree itself as a repository if it has a repository's layout.
		if pathExists(filepath.Join(tree, "HEAD")) && (pathExists(filepath.Join(tree, "objects")) || pathExists(filepath.Join(tree, "commondir"))) {
			scan.scanGitDir(tree)
		}
		for _, module := range g.listGitlinks(tree) {
			if module = resolveSymlinks(module); !slices.Contains(trees, module) && isWithinAny(module, g.Writable) {
				trees = append(trees, module)
			}
		}
	}
}

// gitlinkList is the cached result of listGitlinks.
type gitlinkList struct {
	index fs.FileInfo
	trees []string
}

// listGitlinks returns the paths of the nested work trees in the index of tree.
func (g *workspaceGuard) listGitlinks(tree string) []string {
	dir := findGitDir(filepath.Join(tree, ".git"))
	index, err := os.Stat(filepath.Join(dir, "index"))
	if err != nil || !index.Mode().IsRegular() {
		return nil
	}
	list := g.gitlinks[tree]
	if list.index == nil || !os.SameFile(index, list.index) || !index.ModTime().Equal(list.index.ModTime()) || index.Size() != list.index.Size() {
		list = gitlinkList{index: index}
		// The repository may not have been reviewed yet, which hostGit allows for.
		for line := range strings.SplitSeq(g.Git.readOutput(tree, "", "--git-dir", dir, "ls-files", "--stage", "-z"), "\x00") {
			if _, path, _ := strings.Cut(line, "\t"); strings.HasPrefix(line, "160000 ") && filepath.IsLocal(path) {
				list.trees = append(list.trees, filepath.Join(tree, path))
			}
		}
		g.gitlinks[tree] = list
	}
	return list.trees
}

// writeFileInRoot writes dir/name without following symbolic links out of dir.
func writeFileInRoot(dir, name string, content []byte) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	return errors.Join(root.MkdirAll(filepath.Dir(name), 0o755), root.WriteFile(name, content, 0o644))
}
