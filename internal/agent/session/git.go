package session

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/adrg/xdg"

	"offing/internal/agent/sandbox"
)

// gitTimeout limits each git command that a session runs on the host.
const gitTimeout = 30 * time.Second

// ownCommonDir is the content with which a commondir file has no effect.
const ownCommonDir = "./\n"

// gitState records what protectGit found.
type gitState struct {
	// preferences has the user's identity and the other inert entries of the user's own configuration.
	preferences []gitConfigEntry
	// userExcludes is the content of the user's global ignore file.
	userExcludes []byte
	// configs maps the path of each protected config file to its original content.
	configs map[string][]byte
	// externalDir is the repository of a linked work tree or submodule, if that is outside the workspace.
	externalDir string
}

// hostGit runs git on the host, in repositories that the command may have written.
type hostGit struct {
	// Program is the path of a git executable outside the writable directories, or empty if there is none.
	Program string
}

func findHostGit(writable []string) hostGit {
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if program := filepath.Join(dir, "git"); filepath.IsAbs(dir) && pathExists(program) &&
			!isWithinAny(resolveSymlinks(dir), writable) && !isWithinAny(resolveSymlinks(program), writable) {
			return hostGit{program}
		}
	}
	return hostGit{}
}

// runCommand runs git in dir and returns its output. It disables the file system monitor and lazy fetches. args must not
// make git execute any other program that the repository configures.
func (g hostGit) runCommand(dir, input string, args ...string) (string, error) {
	if g.Program == "" {
		return "", errors.New("git was not found on PATH")
	}
	ctx, cancel := context.WithTimeout(context.Background(), gitTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, g.Program, append([]string{"-c", "core.fsmonitor=false", "-c", "core.hooksPath=" + os.DevNull}, args...)...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool { // A git hook's environment selects a repository.
		return strings.HasPrefix(variable, "GIT_") && !strings.HasPrefix(variable, "GIT_CONFIG_")
	})
	cmd.Dir, cmd.Env = dir, append(cmd.Env, "GIT_ALLOW_PROTOCOL=none", "GIT_NO_REPLACE_OBJECTS=1", "GIT_GRAFT_FILE="+os.DevNull+"/none")
	if input != "" {
		cmd.Stdin = strings.NewReader(input)
	}
	output, err := cmd.Output()
	return string(output), err
}

// readOutput is like runCommand, for callers to which a failure means that there is nothing to list.
func (g hostGit) readOutput(dir, input string, args ...string) string {
	output, _ := g.runCommand(dir, input, args...)
	return output
}

// hasRepository reports whether the workspace has a .git other than an empty directory.
func (m *mountPlan) hasRepository() bool {
	dotGit := filepath.Join(m.workspace, ".git")
	entries, err := os.ReadDir(dotGit)
	return pathExists(dotGit) && (err != nil || len(entries) > 0 || resolveSymlinks(dotGit) != dotGit)
}

// protectGit protects every file of the existing repositories through which git on the host could execute code that the
// command wrote. config is the configuration that applies in the workspace.
func (m *mountPlan) protectGit(config []gitConfigEntry) {
	m.git.configs = map[string][]byte{}
	if dotGit := filepath.Join(m.workspace, ".git"); m.guard.HasRepository {
		m.protectRepository(m.workspace)
	} else if m.guard.IsSupervised {
		m.guard.GitDirs = append(m.guard.GitDirs, dotGit)
	} else {
		m.protectPath(dotGit, emptyDirectory)
	}
	for _, tree := range slices.Concat(findNestedRepositories(m.workspace), m.writable[1:]) {
		m.protectRepository(tree)
	}
	excludesFile := filepath.Join(xdg.ConfigHome, "git", "ignore")
	for _, s := range config {
		isUserFile := filepath.IsAbs(s.file) && !isWithinAny(resolveSymlinks(s.file), m.writable)
		if s.isListedIn(preferenceKeys) && (isUserFile || strings.HasPrefix(s.key, "user.")) {
			m.git.preferences = append(m.git.preferences, s)
		} else if s.key == "core.excludesfile" && isUserFile {
			excludesFile = m.expandHome(s.value)
		}
		m.protectReferencedPath(m.workspace, s)
	}
	if _, links, _ := followSymlinks(excludesFile); filepath.IsAbs(excludesFile) && !slices.ContainsFunc(slices.Collect(maps.Keys(links)), func(link string) bool { return isWithinAny(link, m.writable) }) {
		m.git.userExcludes = readSmallFile(excludesFile)
	}
}

func (m *mountPlan) expandHome(path string) string {
	if relativePath, ok := strings.CutPrefix(path, "~/"); ok {
		return filepath.Join(m.home, relativePath)
	}
	return path
}

// readPathFile returns the resolved path that follows prefix in a git file such as .git or commondir, or "" if there is
// none.
func readPathFile(file, prefix string) string {
	path, ok := strings.CutPrefix(strings.TrimRight(string(readSmallFile(file)), "\r\n"), prefix)
	if !ok || path == "" {
		return ""
	}
	return resolveAsKernel(filepath.Dir(file), path)
}

// resolveAsKernel resolves path, relative to dir, without simplifying "LINK/.." first. It returns "/proc" for a path
// through /proc/self, which differs for each process.
func resolveAsKernel(dir, path string) string {
	if !filepath.IsAbs(path) {
		path = dir + "/" + path
	}
	target, links, _ := followSymlinks(path) // Git cannot open a path with a cycle either.
	for link := range links {
		if sandbox.IsWithin(link, "/proc") {
			return "/proc"
		}
	}
	return target
}

func resolveRelative(dir, path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(dir, path)
}

// exposeGitDir makes the repository of a linked work tree or submodule writable. The repository must point back to the
// workspace; otherwise a downloaded directory could expose any private repository.
func (m *mountPlan) exposeGitDir(dotGit string) {
	dir := readPathFile(dotGit, "gitdir: ")
	if dir == "" || isWithinAny(dir, m.writable) {
		return
	}
	if common := readPathFile(filepath.Join(dir, "commondir"), ""); common == filepath.Dir(filepath.Dir(dir)) && readPathFile(filepath.Join(dir, "gitdir"), "") == dotGit {
		dir = common
	} else if !slices.ContainsFunc(m.guard.Git.listConfig(dir, "--file", filepath.Join(dir, "config")), func(s gitConfigEntry) bool {
		return s.key == "core.worktree" && resolveSymlinks(resolveRelative(dir, s.value)) == m.workspace
	}) {
		return
	}
	if err := m.checkWritable(dir, "the repository", "move the repository"); err != nil {
		m.errs = append(m.errs, err)
	}
	m.writable, m.git.externalDir = append(m.writable, dir), dir
}

// protectRepository protects the repository of the work tree at tree, if there is one, and those of its submodules.
func (m *mountPlan) protectRepository(tree string) {
	dotGit := filepath.Join(tree, ".git")
	info, err := os.Lstat(dotGit)
	// A nested .git directory that is not yet a repository is treated like one that the command creates.
	if err != nil || slices.Contains(m.guard.WorkTrees, tree) || tree != m.workspace && info.IsDir() && !pathExists(filepath.Join(dotGit, "HEAD")) {
		return
	}
	m.guard.WorkTrees = append(m.guard.WorkTrees, tree)
	dir := findGitDir(dotGit)
	common := cmp.Or(readPathFile(filepath.Join(dir, "commondir"), ""), dir)
	switch {
	case common != dir && !slices.Contains(m.writable, tree):
		return // So is a linked work tree below the workspace, which the command must be able to remove.
	case info.Mode().IsRegular():
		m.shadowPath(dotGit, nil)
	case !info.IsDir():
		m.addOverlay(sandbox.Entry{Path: dotGit})
		if readPathFile(dotGit, "gitdir: ") != "" {
			m.protectPath(dotGit, nil)
		}
	}
	if common != dir {
		m.protectPath(filepath.Join(dir, "commondir"), nil)
	}
	dir = common
	if !pathExists(dir) {
		m.protectPath(dir, emptyDirectory)
		return
	}
	m.protectGitDir(dir)
	if text := m.git.configs[filepath.Join(dir, "config")]; tree != m.workspace && referencesFiles(text) {
		for _, s := range m.guard.Git.listConfig(tree) {
			m.protectReferencedPath(tree, s)
		}
	}
	for line := range strings.Lines(string(readSmallFile(filepath.Join(tree, ".gitmodules")))) {
		key, path, _ := strings.Cut(line, "=")
		path = strings.Trim(path, " \t\r\n\"")
		if module := filepath.Join(tree, path); strings.TrimSpace(key) == "path" && filepath.IsLocal(path) && module != tree && resolveSymlinks(module) == module {
			m.protectRepository(module)
		}
	}
}

// referencesFiles reports whether config may contain a key that protectReferencedPath handles. It avoids running git
// for most nested repositories.
func referencesFiles(config []byte) bool {
	lower := bytes.ToLower(config)
	return bytes.Contains(lower, []byte("path")) || bytes.Contains(lower, []byte("fsmonitor"))
}

func (m *mountPlan) protectGitDir(dir string) {
	config := filepath.Join(dir, "config")
	if _, done := m.git.configs[config]; done || !isWithinAny(dir, m.writable) || !pathExists(dir) {
		return
	}
	text := readSmallFile(config)
	m.git.configs[config], m.guard.GitDirs = text, append(m.guard.GitDirs, dir)
	m.shadowConfig(config)
	m.shadowPath(filepath.Join(dir, "hooks"), emptyDirectory)
	hooks, _ := os.ReadDir(filepath.Join(dir, "hooks"))
	for _, hook := range hooks {
		if hook.Type() == fs.ModeSymlink {
			m.shadowPath(filepath.Join(dir, "hooks", hook.Name()), nil)
		}
	}
	if !m.guard.IsSupervised { // commondir can redirect the configuration and the hooks to another directory.
		m.protectPath(filepath.Join(dir, "commondir"), []byte(ownCommonDir))
	}
	protectWorkTreeRecords := func(dir string) {
		if config := filepath.Join(dir, "config.worktree"); pathExists(config) || bytes.Contains(bytes.ToLower(text), []byte("worktreeconfig")) {
			m.shadowConfig(config)
		}
		m.protectModules(dir)
	}
	protectWorkTreeRecords(dir)
	records, _ := os.ReadDir(filepath.Join(dir, "worktrees"))
	for _, record := range records {
		linked := filepath.Join(dir, "worktrees", record.Name())
		switch tree := filepath.Dir(readPathFile(filepath.Join(linked, "gitdir"), "")); {
		case !record.IsDir():
		case slices.Contains(m.writable, tree):
			m.protectPath(filepath.Join(linked, "commondir"), nil)
			m.protectPath(filepath.Join(linked, "gitdir"), nil)
			protectWorkTreeRecords(linked)
		case !isWithinAny(tree, m.writable):
			// The work tree is invisible in the sandbox. Unless it is locked, git would prune its records, and then
			// the objects that only it uses.
			if s := m.addShadow(&shadow{Path: linked, IsDiscarded: true}, nil); s != nil {
				m.errs = append(m.errs, os.WriteFile(filepath.Join(s.Copy, "locked"), []byte("outside the sandbox"), 0o644))
			}
		case !slices.Contains(m.guard.WorkTrees, tree):
			m.guard.WorkTrees = append(m.guard.WorkTrees, tree)
		}
	}
}

// protectModules protects the existing repositories in dir/modules.
func (m *mountPlan) protectModules(dir string) {
	_ = filepath.WalkDir(filepath.Join(dir, "modules"), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() || !pathExists(filepath.Join(path, "HEAD")) {
			return nil
		}
		m.protectGitDir(path)
		return fs.SkipDir
	})
}

// shadowConfig gives the command a private copy, without credentials, of the git configuration file at path.
func (m *mountPlan) shadowConfig(path string) {
	target := m.prepareMountPoint(path, []byte{})
	switch text := removeCredentials(readSmallFile(target)); {
	case target == "":
	case m.guard.IsSupervised:
		c := &configShadow{Path: target, Copy: m.guard.allocateCopyPath(), Baseline: text}
		m.errs, m.guard.Configs = append(m.errs, os.WriteFile(c.Copy, text, 0o644)), append(m.guard.Configs, c)
		m.addOverlay(c.getEntry())
	case sandbox.CanRemapPaths:
		m.addOverlay(sandbox.Entry{Path: target, Kind: sandbox.Generated, Content: text})
	default:
		m.addOverlay(sandbox.Entry{Path: target})
	}
}

// protectReferencedPath protects the file or directory that s makes git read or execute.
func (m *mountPlan) protectReferencedPath(tree string, s gitConfigEntry) {
	switch path := m.expandHome(s.value); {
	case path == "":
	case s.key == "core.hookspath":
		m.shadowPath(resolveRelative(tree, path), emptyDirectory)
	case s.key == "core.fsmonitor":
		m.shadowPath(resolveRelative(tree, path), nil)
	case strings.HasPrefix(s.key, "include") && strings.HasSuffix(s.key, ".path"):
		m.shadowPath(resolveRelative(filepath.Dir(resolveRelative(tree, s.file)), path), []byte{})
	}
}

// findNestedRepositories returns the work trees one or two levels below dir.
func findNestedRepositories(dir string) (trees []string) {
	const maxDirectories = 2000
	level, seen := []string{dir}, 0
	for range 2 {
		var next []string
		for _, parent := range level {
			entries, _ := os.ReadDir(parent)
			for _, entry := range entries {
				if name := entry.Name(); entry.IsDir() && name != "node_modules" && name[0] != '.' && seen < maxDirectories {
					seen++
					next = append(next, filepath.Join(parent, name))
				}
			}
		}
		for _, tree := range next {
			if pathExists(filepath.Join(tree, ".git")) {
				trees = append(trees, tree)
			}
		}
		level = next
	}
	return trees
}
