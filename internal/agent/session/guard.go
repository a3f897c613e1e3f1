package session

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"

	"offing/internal/lib/sanitize"
)

// guardInterval is the shortest time between two synchronizations of a live session.
const guardInterval = 25 * time.Millisecond

// workspaceGuard decides which of the command's changes to protected files reach the host. Its exported fields are
// saved as a journal, so that another process can finish the review if this one is killed.
type workspaceGuard struct {
	// Dir has the journal and the private copies. It is WORKSPACE-STATE/active/SESSION-ID, and is locked while the
	// session is live.
	Dir string
	// Writable are the directories that the command can write to; Writable[0] is the workspace.
	Writable []string
	Git      hostGit
	// WorkTrees are those of the repositories that mounts protect. Protected are the paths of those mounts.
	WorkTrees, Protected []string
	// GitDirs are the git directories that mounts protect, and the workspace's .git.
	GitDirs []string
	// HistoryFile stores the repository's fileHistory.
	HistoryFile string
	// IsSupervised is true if checkRequest decides on the command's writes. Otherwise protected paths are read-only,
	// and there are no Shadows or Configs.
	IsSupervised bool
	// HasRepository is true if the workspace had a repository at the start.
	HasRepository bool
	// HasCheckpoint is true if the workspace was saved under the session's ID.
	HasCheckpoint bool
	Shadows       []*shadow
	Configs       []*configShadow
	// ControlFiles has the state at the start, unless IsSupervised is true.
	ControlFiles controlFiles
	Placeholders *placeholderSet
	Notices      []string

	lock       *flock.Flock
	history    fileHistory
	gitlinks   map[string]gitlinkList
	inertFiles controlFiles
	copyCount  int
	hasExited  bool

	// mu serializes checkRequest, the monitor and finishReview. While isMovingDir is true, Shadows may have old paths.
	mu          sync.Mutex
	isMovingDir bool
}

func newWorkspaceGuard(dir string) *workspaceGuard {
	return &workspaceGuard{Dir: dir, lock: flock.New(dir, flock.SetFlag(os.O_RDONLY)), gitlinks: map[string]gitlinkList{}, inertFiles: controlFiles{}}
}

func (g *workspaceGuard) getJournalPath() string { return filepath.Join(g.Dir, "journal") }

func (g *workspaceGuard) saveJournal() error { return writeGob(g.getJournalPath(), g) }

func (g *workspaceGuard) getWorkspaceStateDir() string { return filepath.Dir(filepath.Dir(g.Dir)) }

func (g *workspaceGuard) addNotice(format string, args ...any) {
	const maxNotices = 100
	if notice := fmt.Sprintf(format, args...); len(g.Notices) < maxNotices && !slices.Contains(g.Notices, notice) {
		g.Notices = append(g.Notices, notice)
	}
}

// formatPath returns path relative to the workspace, if it is in the workspace.
func (g *workspaceGuard) formatPath(path string) string {
	return strings.TrimPrefix(path, g.Writable[0]+string(filepath.Separator))
}

// startMonitor keeps the host and the private copies consistent, so that git on both sides sees the same work tree. The
// returned function stops it.
func (g *workspaceGuard) startMonitor() (stop func()) {
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for delay := guardInterval; ; {
			select {
			case <-stopping:
				return
			case <-time.After(delay):
			}
			start := time.Now()
			g.synchronizeWorkspace()
			// The monitor uses about 2% of a processor, unless that would delay it by more than a second.
			delay = min(max(guardInterval, 50*time.Since(start)), time.Second)
		}
	}()
	return func() { close(stopping); <-stopped }
}

// synchronizeWorkspace synchronizes the private copies. Without a supervisor, it instead reviews the repositories that
// git on the host would enter.
func (g *workspaceGuard) synchronizeWorkspace() {
	g.mu.Lock()
	defer g.mu.Unlock()
	noticeCount, isChanged := len(g.Notices), false
	for _, s := range g.Shadows {
		if !s.IsControlFile || !g.isMovingDir {
			_, isShadowChanged := s.synchronizeCopy(g.getTrustFunc(s))
			isChanged = isChanged || isShadowChanged
		}
	}
	for _, c := range g.Configs {
		isChanged = c.synchronizeCopy() || isChanged
	}
	if !g.IsSupervised {
		scan := newControlFileScan(g.Writable)
		g.scanReachableRepositories(scan)
		g.reviewControlFiles(scan.files)
	}
	if isChanged || len(g.Notices) > noticeCount {
		_ = g.saveJournal() // With an older journal, a recovery only sets more files aside.
	}
}

// getTrustFunc returns the function that decides which of the command's changes to s reach the host.
func (g *workspaceGuard) getTrustFunc(s *shadow) func(path string, f fileState) bool {
	if !s.IsControlFile {
		return g.isTrusted
	}
	return func(path string, f fileState) (isTrusted bool) {
		if key := path + f.digest; key != s.rejectedFile || g.hasExited { // A review may run git.
			if _, isTrusted = g.reviewControlShadow(s, path, f); !isTrusted {
				s.rejectedFile = key
			}
		}
		return isTrusted
	}
}

// finishReview applies or sets aside the changes of a command that has exited, removes the placeholders, and deletes the
// session's state. It requires the placeholders' lock.
func (g *workspaceGuard) finishReview() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.hasExited = true
	// The review of core.worktree reads the host's .git files, so those come first.
	for _, isGitFile := range []bool{true, false} {
		for _, s := range g.Shadows {
			if isGitFile == (filepath.Base(s.Path) == ".git") {
				g.finishShadow(s)
			}
		}
	}
	for _, c := range g.Configs {
		if keys, err := c.applyChanges(g.Git, filepath.Join(g.Dir, "edited-config")); err != nil {
			g.setAside(c.Path, c.Copy, fmt.Sprintf("could not be updated (%v)", err))
		} else if len(keys) > 0 {
			g.setAside(c.Path, c.Copy, "has changes to "+strings.Join(keys, ", ")+" that need your review")
		}
	}
	g.Placeholders.releasePlaceholders()
	if g.HistoryFile != "" { // The command may have started.
		if err := g.closeHistory(); err != nil {
			g.addNotice("%v", err)
		}
		if !g.IsSupervised {
			g.reviewRepositories()
		}
	}
	if g.HasCheckpoint && g.HasRepository && !pathExists(filepath.Join(findGitDir(filepath.Join(g.Writable[0], ".git")), "HEAD")) {
		g.addNotice("the repository was deleted; to bring it back: offing runs restore %s", filepath.Base(g.Dir))
	}
	g.deleteState()
}

// finishShadow applies the trusted changes of s, and sets aside or reverts the others.
func (g *workspaceGuard) finishShadow(s *shadow) {
	const deletionNotice = "%s was deleted in the sandbox, but kept on the host"
	s.copiedFiles = nil // The command can forge a modification time.
	pending, _ := s.synchronizeCopy(g.getTrustFunc(s))
	if s.Removed != nil && (!s.Removed.IsTrusted || !g.isTrusted(s.Path, fileState{})) {
		content := s.Removed.Content
		if err := s.restoreRemovedFile(); err == nil {
			g.addNotice(deletionNotice, g.formatPath(s.Path))
		} else if os.WriteFile(s.Copy, content, 0o600) == nil {
			g.setAside(s.Path, s.Copy, fmt.Sprintf("was deleted in the sandbox and could not be restored (%v)", err))
		}
	}
	for _, name := range pending {
		switch path, f := filepath.Join(s.Path, name), s.copiedFiles[name]; {
		case f.info == nil:
			g.addNotice(deletionNotice, g.formatPath(path))
		case !s.IsControlFile:
			g.setAside(path, filepath.Join(s.Copy, name), "has content that no commit from before the run had, or changed on the host too")
		case !strings.HasSuffix(s.Path, ".lock"):
			if f.content, _ = g.reviewControlShadow(s, path, f); f.content != nil && s.hostFiles[name].digest == s.Baseline[name] {
				_ = s.writeFile(s.Root, s.Path, name, f) // On failure, the host keeps its version.
			}
			g.setAside(path, filepath.Join(s.Copy, name), "could have made git execute a program on the host")
		}
	}
	if s.IsControlFile && !s.isStale() {
		s.removePlaceholderFile()
	}
}

func (g *workspaceGuard) deleteState() {
	if os.RemoveAll(g.Dir) != nil { // The command has revoked access to a private directory.
		_ = os.Remove(g.getJournalPath())
	}
	_ = g.lock.Close()
	// The mount points of a live session must stay.
	if others, _ := os.ReadDir(filepath.Dir(g.Dir)); len(others) == 0 {
		for _, s := range g.Shadows {
			if !s.IsControlFile {
				s.removeEmptyMountPoint()
			}
		}
	}
}

// setAside moves the private copy of path to a directory that outlives the session, and reports it.
func (g *workspaceGuard) setAside(path, privateCopy, reason string) {
	target := filepath.Join(g.getWorkspaceStateDir(), "set-aside", filepath.Base(g.Dir), g.formatPath(path))
	if err := cmp.Or(os.MkdirAll(filepath.Dir(target), 0o700), os.Rename(privateCopy, target)); err != nil {
		g.addNotice("%s %s; the command's version could not be saved: %v", g.formatPath(path), reason, err)
	} else {
		g.addNotice("%s %s; the command's version is set aside in %s", g.formatPath(path), reason, target)
	}
}

// recoverSessions finishes the review of the workspace's sessions that were killed, and saves their notices for
// printSavedNotices. It returns the IDs of the live sessions. It requires the placeholders' lock.
func recoverSessions(workspaceStateDir string) (liveIDs []string) {
	entries, _ := os.ReadDir(filepath.Join(workspaceStateDir, "active")) // The first session has no directory.
	for _, entry := range entries {
		g := newWorkspaceGuard(filepath.Join(workspaceStateDir, "active", entry.Name()))
		if isKilled, _ := g.lock.TryLock(); !isKilled {
			liveIDs = append(liveIDs, entry.Name())
			continue
		}
		if readGob(g.getJournalPath(), g) != nil { // The command never started.
			g.Shadows = nil
			g.deleteState()
			continue
		}
		g.loadHistory()
		g.finishReview()
		if file, err := os.OpenFile(filepath.Join(workspaceStateDir, "notices"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err == nil {
			printNotices(file, entry.Name()+" was killed: ", g.Notices)
			_ = file.Close()
		}
	}
	return liveIDs
}

func printNotices(out io.Writer, prefix string, notices []string) {
	for _, notice := range notices {
		fmt.Fprintln(out, "offing:", prefix+sanitize.ReplaceUnprintable(notice))
	}
}

func printSavedNotices(out io.Writer, workspaceStateDir string) {
	path := filepath.Join(workspaceStateDir, "notices")
	if text, err := os.ReadFile(path); err == nil {
		_, _ = out.Write(text)
		_ = os.Remove(path)
	}
}

// RecoverSessions finishes the review of the killed sessions whose state is in workspaceStateDir. The process that
// startRecoveryProcess starts calls it.
func RecoverSessions(workspaceStateDir string) error {
	if !pathExists(filepath.Join(workspaceStateDir, "active")) {
		return errors.New(workspaceStateDir + " is not the state directory of a workspace")
	}
	time.Sleep(250 * time.Millisecond) // The sandbox's init process is killing the command.
	unlock, err := newPlaceholderSet(filepath.Dir(workspaceStateDir)).acquireLock()
	if err != nil {
		return err
	}
	defer unlock()
	recoverSessions(workspaceStateDir)
	return nil
}
