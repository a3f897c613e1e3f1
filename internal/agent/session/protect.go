package session

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"offing/internal/agent/integration"
	"offing/internal/agent/sandbox"
	"offing/internal/ecosystem"
)

// claudeWorkTreesDir is where `claude --worktree` creates work trees. They are work, not configuration.
const claudeWorkTreesDir = ".claude/worktrees"

// protectWorkspace saves a checkpoint, exposes the toolchains, adds the mounts that protect files in the writable
// directories, and writes the guard's journal.
func (m *mountPlan) protectWorkspace(ctx context.Context, opts *Options, sessionID string) error {
	if err := m.createGuard(opts.Messages, sessionID); err != nil {
		return err
	}
	g := m.guard
	g.Git = findHostGit(m.writable)
	m.exposeGitDir(filepath.Join(m.workspace, ".git"))
	if g.Writable = m.writable; len(m.errs) > 0 {
		return errors.Join(m.errs...)
	}

	var checkpointErr error
	var checkpointTask, tasks sync.WaitGroup
	if !opts.SkipsCheckpoint {
		checkpointTask.Go(func() { checkpointErr = m.saveCheckpoint(ctx, opts, sessionID) })
	}
	var config []gitConfigEntry
	var tips []string
	tasks.Go(func() { config = g.Git.listConfig(m.workspace) })
	if g.HasRepository = m.hasRepository(); g.HasRepository {
		tasks.Go(func() { tips = g.listTips() })
	}
	m.exposeSystemPaths()
	m.exposeToolchains(opts.Command[0])
	if !g.IsSupervised {
		scan := newControlFileScan(m.writable)
		for _, dir := range m.writable {
			scan.scanTree(dir)
		}
		g.ControlFiles = scan.files
		checkpointTask.Wait() // It must not save the placeholder directories.
	}
	tasks.Wait()
	err := m.protectPaths(opts, config, tips)
	if checkpointTask.Wait(); checkpointErr != nil {
		return checkpointErr
	}
	return err
}

// protectPaths completes protectWorkspace. config and tips are those of the workspace's repository.
func (m *mountPlan) protectPaths(opts *Options, config []gitConfigEntry, tips []string) error {
	g := m.guard
	unlock, err := m.placeholders.acquireLock()
	if err != nil {
		return err
	}
	defer unlock()
	paths := m.protectProject()
	m.protectGit(config)
	m.protectOffing(opts)
	dir := findGitDir(filepath.Join(m.workspace, ".git"))
	dir = cmp.Or(readPathFile(filepath.Join(dir, "commondir"), ""), dir)
	g.HistoryFile = filepath.Join(m.stateDir, "history", fmt.Sprintf("%x", sha256.Sum256([]byte(dir))))
	if g.HasRepository {
		m.errs = append(m.errs, g.openRepository(dir, tips, paths))
	}
	g.HasCheckpoint = !opts.SkipsCheckpoint
	m.cancelRecovery = startRecoveryProcess(m.workspaceStateDir)
	return errors.Join(append(m.errs, g.saveJournal())...)
}

// createGuard recovers the workspace's killed sessions, and creates and locks this session's state directory.
func (m *mountPlan) createGuard(messages io.Writer, sessionID string) error {
	unlock, err := m.placeholders.acquireLock()
	if err != nil {
		return err
	}
	defer unlock()
	recoverSessions(m.workspaceStateDir)
	printSavedNotices(messages, m.workspaceStateDir)
	g := newWorkspaceGuard(filepath.Join(m.workspaceStateDir, "active", sessionID))
	if err := cmp.Or(os.MkdirAll(g.getShadowDir(), 0o700), g.lock.Lock()); err != nil {
		return err
	}
	g.Placeholders, g.Writable, m.guard = m.placeholders, m.writable, g
	if g.IsSupervised = sandbox.CanSupervise(); !g.IsSupervised && sandbox.CanRemapPaths {
		printNotice(messages, "git's configuration and the other protected paths are read-only, because this system has no seccomp notifications for the run; "+
			"they require Linux 5.19, and no container runtime that already uses them")
	}
	return nil
}

// openRepository reads the history of the workspace's protected files and of projectPaths. dir is
// the common git directory.
func (g *workspaceGuard) openRepository(dir string, tips, projectPaths []string) error {
	workspace := g.Writable[0]
	var existingPaths, trackedPaths []string
	for _, s := range g.Shadows {
		if path := g.formatPath(s.Path); filepath.IsLocal(path) && !sandbox.IsWithin(s.Path, dir) && filepath.Base(path) != ".git" {
			if projectPaths = append(projectPaths, path); len(s.Baseline) > 0 {
				existingPaths = append(existingPaths, path)
			}
		}
	}
	if len(existingPaths) > 0 {
		trackedPaths = strings.Split(g.Git.readOutput(workspace, "", slices.Concat([]string{"--git-dir=.git", "--literal-pathspecs", "ls-files", "-z", "--"}, existingPaths)...), "\x00")
	}
	return g.openHistory(tips, projectPaths, trackedPaths)
}

// protectProject protects the project files through which a coding agent, an editor or a package manager could execute
// code on the host. It returns their relative paths, whether or not they exist.
func (m *mountPlan) protectProject() (paths []string) {
	protect := func(name string, placeholderContent []byte) {
		s := &shadow{Path: filepath.Join(m.workspace, name)}
		if shared := filepath.Join(m.workspace, claudeWorkTreesDir); m.guard.IsSupervised && filepath.Dir(shared) == s.Path && resolveSymlinks(shared) == shared {
			// The ignore file keeps `git clean` on the host from removing the shared directory.
			if !pathExists(s.Path) || m.placeholders.acquirePlaceholder(m.workspace, filepath.Join(shared, ".gitignore"), []byte("/.gitignore\n")) == nil && pathExists(shared) {
				s.SharedDir = filepath.Base(shared)
			}
		}
		m.addShadow(s, placeholderContent)
		paths = append(paths, name)
	}
	for _, agent := range integration.CodingAgents {
		protect(agent.ConfigDir, emptyDirectory)
		for name, content := range agent.ProjectPlaceholders {
			protect(name, []byte(content))
		}
	}
	// An editor that trusts the project also trusts its new settings.
	protect(".vscode", emptyDirectory)
	protect(".idea", emptyDirectory)
	// These need no placeholder: a new one takes effect only after the user allows it, installs its hook, or runs a
	// package manager, which would also run the project's scripts.
	toolFiles := []string{".envrc", ".husky", ".pre-commit-config.yaml", "lefthook.yml"}
	for _, name := range slices.Concat(toolFiles, m.ecosystems.ListFiles(ecosystem.ProjectFile)) {
		protect(name, nil)
	}
	return paths
}

// findMountPoint makes each symbolic link on the way to path read-only if it is in a writable directory. It returns the
// resolved path and its writable directory, or empty strings if the path needs no protection.
func (m *mountPlan) findMountPoint(path string) (target, root string) {
	target, links, err := followSymlinks(path)
	for link := range links {
		if isWithinAny(link, m.writable) && !m.isProtected(link) {
			m.addOverlay(sandbox.Entry{Path: link})
		}
	}
	// A path that the user explicitly made writable stays writable.
	i := slices.IndexFunc(m.writable, func(dir string) bool { return sandbox.IsWithin(target, dir) })
	if slices.Contains(m.writable[1:], target) && filepath.Base(filepath.Dir(path)) == ".git" && m.guard != nil {
		m.guard.Protected = append(m.guard.Protected, target) // Nor is it reviewed.
	}
	if err != nil || i < 0 || slices.Contains(m.writable, target) || m.isProtected(target) {
		return "", ""
	}
	return target, m.writable[i]
}

// prepareMountPoint returns the target of findMountPoint if it exists, and otherwise "". If placeholderContent is not
// nil, it creates a missing one as a placeholder for the duration of the session.
func (m *mountPlan) prepareMountPoint(path string, placeholderContent []byte) string {
	target, root := m.findMountPoint(path)
	if target != "" && placeholderContent != nil {
		if err := m.placeholders.acquirePlaceholder(root, target, placeholderContent); err != nil {
			m.errs = append(m.errs, fmt.Errorf("protect %s: %w", path, err))
		}
	}
	if !pathExists(target) {
		return ""
	}
	return target
}

// addOverlay adds a mount that keeps the command from changing the host's file at e.Path.
func (m *mountPlan) addOverlay(e sandbox.Entry) {
	if m.overlays = append(m.overlays, e); m.guard != nil && e.SharedDir == "" {
		m.guard.Protected = append(m.guard.Protected, e.Path)
	}
}

// protectPath makes path read-only if it is in a writable directory. placeholderContent is as for prepareMountPoint.
func (m *mountPlan) protectPath(path string, placeholderContent []byte) {
	if target := m.prepareMountPoint(path, placeholderContent); target != "" {
		m.addOverlay(sandbox.Entry{Path: target})
	}
}

// shadowPath is like protectPath, but gives the command a writable private copy.
func (m *mountPlan) shadowPath(path string, placeholderContent []byte) {
	m.addShadow(&shadow{Path: path}, placeholderContent)
}

// addShadow completes and returns s. It returns nil if s.Path needs no protection, or is read-only because it cannot be
// copied. A missing path is protected unless placeholderContent is nil.
func (m *mountPlan) addShadow(s *shadow, placeholderContent []byte) *shadow {
	if !m.guard.IsSupervised {
		m.protectPath(s.Path, placeholderContent)
		return nil
	}
	if s.Path, s.Root = m.findMountPoint(s.Path); s.Path == "" || placeholderContent == nil && !pathExists(s.Path) {
		return nil
	}
	if s.Copy = m.guard.allocateCopyPath(); !bytes.Equal(placeholderContent, emptyDirectory) {
		s.Placeholder = placeholderContent
	}
	if info, err := os.Lstat(s.Path); err == nil && (!info.IsDir() && !info.Mode().IsRegular() || s.createCopy(info.IsDir()) != nil) {
		m.addOverlay(sandbox.Entry{Path: s.Path})
		return nil
	}
	m.guard.Shadows = append(m.guard.Shadows, s)
	m.addOverlay(s.getEntry())
	return s
}

// isProtected reports whether the innermost overlay that contains path keeps the command from changing the host's file.
func (m *mountPlan) isProtected(path string) bool {
	innermost := sandbox.Entry{Kind: sandbox.Writable}
	for _, e := range m.overlays {
		if sandbox.IsWithin(path, e.Path) && len(e.Path) >= len(innermost.Path) {
			innermost = e
		}
	}
	return innermost.Kind != sandbox.Writable && (innermost.SharedDir == "" || !sandbox.IsWithin(path, filepath.Join(innermost.Path, innermost.SharedDir)))
}

// cleanUp reviews the command's changes, removes the placeholders and writes notices to out.
func (m *mountPlan) cleanUp(out io.Writer) {
	_ = m.waitForPlan() // RunCommand reports the error.
	if !sandbox.CanRemapPaths {
		_ = os.RemoveAll(m.runtimeDir)
	}
	if m.guard == nil {
		return
	}
	unlock, err := m.placeholders.acquireLock()
	if err != nil {
		printNotices(out, "the next run will review this one's changes: ", []string{err.Error()})
		return
	}
	defer unlock()
	if m.guard.finishReview(); m.cancelRecovery != nil {
		m.cancelRecovery()
	}
	printNotices(out, "", m.guard.Notices)
}
