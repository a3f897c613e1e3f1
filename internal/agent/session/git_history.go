package session

import (
	"bytes"
	"cmp"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/gob"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// maxScannedCommits bounds the time that the first session in a large repository spends on its history.
const maxScannedCommits = "20000"

// fileHistory lists the versions of protected files that the user's own commits contain. It is read before the command
// starts and stored outside the sandbox, because the command can forge git objects. Commits that appear while a session
// is live are never scanned; otherwise a session could commit content for the next one to apply.
type fileHistory struct {
	// Versions has the keys "PATH" and "MODE OBJECT PATH", with paths relative to the work tree.
	Versions map[string]bool
	// SeenCommits have been scanned or excluded, together with their ancestors.
	SeenCommits map[string]bool
	// LiveSessions has the state directories of the sessions whose commits are not yet in SeenCommits.
	LiveSessions map[string]bool

	tree string
}

// isTrusted reports whether a scanned commit has the state f at the absolute path. A missing file is trusted if the
// user's commits track it and git has removed it from the index.
func (g *workspaceGuard) isTrusted(path string, f fileState) bool {
	h := &g.history
	name, err := filepath.Rel(h.tree, path)
	if err != nil || !h.Versions[name] {
		return false
	}
	if f.info == nil {
		output, err := g.Git.runCommand(h.tree, "", "--git-dir=.git", "--literal-pathspecs", "ls-files", "--", name)
		return err == nil && output == ""
	}
	// With core.autocrlf or an eol attribute, the work tree's line endings differ from the blob's.
	for _, content := range [][]byte{f.content, bytes.ReplaceAll(f.content, []byte("\r\n"), []byte("\n"))} {
		blob := formatBlob(content)
		if h.Versions[fmt.Sprintf("%s %x %s", f.getGitMode(), sha1.Sum(blob), name)] || h.Versions[fmt.Sprintf("%s %x %s", f.getGitMode(), sha256.Sum256(blob), name)] {
			return true
		}
	}
	return false
}

// formatBlob returns the bytes whose hash is the name of the git blob with content.
func formatBlob(content []byte) []byte {
	return append(fmt.Appendf(nil, "blob %d\x00", len(content)), content...)
}

func readGob(path string, value any) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return gob.NewDecoder(bytes.NewReader(content)).Decode(value)
}

func writeGob(path string, value any) error {
	var content bytes.Buffer
	if err := cmp.Or(os.MkdirAll(filepath.Dir(path), 0o700), gob.NewEncoder(&content).Encode(value)); err != nil {
		return err
	}
	return cmp.Or(os.WriteFile(path+".new", content.Bytes(), 0o600), os.Rename(path+".new", path))
}

// loadHistory reads the repository's history file. It requires the placeholders' lock.
func (g *workspaceGuard) loadHistory() {
	g.history = fileHistory{Versions: map[string]bool{}, SeenCommits: map[string]bool{}, LiveSessions: map[string]bool{}, tree: g.Writable[0]}
	_ = readGob(g.HistoryFile, &g.history) // The first session has no file.
}

// listTips returns the commits that the refs and the work trees' HEADs name.
func (g *workspaceGuard) listTips() []string {
	return strings.Fields(g.Git.readOutput(g.Writable[0], "", "--git-dir=.git", "rev-list", "--no-walk", "--ignore-missing", "--all"))
}

// openHistory adds the versions of paths in the commits that lead to tips, and registers the session as live.
func (g *workspaceGuard) openHistory(tips, paths, trackedPaths []string) error {
	g.loadHistory()
	h := &g.history
	maps.DeleteFunc(h.LiveSessions, func(dir string, _ bool) bool { return !pathExists(dir) })
	tips = slices.DeleteFunc(tips, func(tip string) bool { return h.SeenCommits[tip] })
	if len(tips) > 0 && len(h.LiveSessions) == 0 {
		revisions := strings.Join(slices.Concat([]string{strings.Join(tips, "\n")}, slices.Collect(maps.Keys(h.SeenCommits))), "\n^") + "\n"
		commits := g.Git.readOutput(h.tree, revisions, "--git-dir=.git", "rev-list", "--ignore-missing", "--max-count="+maxScannedCommits, "--stdin")
		changes := g.Git.readOutput(h.tree, commits, slices.Concat([]string{"--git-dir=.git", "--literal-pathspecs", "diff-tree", "--stdin", "--no-commit-id", "--root", "-m", "-r", "-z", "--"}, paths)...)
		// Each change is ":MODE MODE OBJECT OBJECT STATUS" and a path. The old side may be a session's.
		for fields := strings.Split(changes, "\x00"); len(fields) >= 2; fields = fields[2:] {
			if change := strings.Fields(fields[0]); len(change) == 5 {
				h.Versions[fields[1]], h.Versions[change[1]+" "+change[3]+" "+fields[1]] = true, true
			}
		}
		for _, tip := range tips {
			h.SeenCommits[tip] = true
		}
	}
	g.trustHostFiles(trackedPaths)
	h.LiveSessions[g.Dir] = true
	return writeGob(g.HistoryFile, h)
}

// trustHostFiles adds the tracked files as the host has them at the start. The user may have accepted one from an
// earlier session, and the command must be able to switch back to it.
func (g *workspaceGuard) trustHostFiles(trackedPaths []string) {
	for _, s := range g.Shadows {
		for name, f := range s.hostFiles {
			if path, err := filepath.Rel(g.history.tree, filepath.Join(s.Path, name)); err == nil && slices.Contains(trackedPaths, path) {
				blob := formatBlob(f.content)
				g.history.Versions[path], g.history.Versions[fmt.Sprintf("%s %x %s", f.getGitMode(), sha256.Sum256(blob), path)] = true, true
			}
		}
	}
}

// closeHistory excludes the commits that appeared during the session from later scans.
func (g *workspaceGuard) closeHistory() error {
	if !g.HasRepository && !pathExists(filepath.Join(g.Writable[0], ".git")) {
		return nil
	}
	g.loadHistory()
	for _, tip := range g.listTips() {
		g.history.SeenCommits[tip] = true
	}
	delete(g.history.LiveSessions, g.Dir)
	return writeGob(g.HistoryFile, &g.history)
}
