package session

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"
)

// emptyDirectory is the special content value for a placeholder that is a directory.
var emptyDirectory = []byte("<directory>")

// placeholderTime is the modification time of a file that stands for a missing one.
var placeholderTime = time.Unix(0, 0)

// placeholderSet creates temporary files at protected paths that do not exist, because a mount needs an existing mount
// point. Concurrent sessions share placeholders: each placeholder has a marker file on which its sessions hold a shared
// lock. The last session removes it, even if it was left by a session that crashed.
type placeholderSet struct {
	Dir  string
	Held []placeholder
}

type placeholder struct {
	Root, Name string
	Content    []byte
	// marker is nil if the placeholder was read from a journal.
	marker *flock.Flock
}

func newPlaceholderSet(stateDir string) *placeholderSet {
	return &placeholderSet{Dir: filepath.Join(stateDir, "stand-ins")}
}

func (s *placeholderSet) getMarkerPath(path string) string {
	return filepath.Join(s.Dir, fmt.Sprintf("%x", sha256.Sum256([]byte(path))))
}

// acquireLock takes the inter-process lock that acquirePlaceholder and releasePlaceholders require.
func (s *placeholderSet) acquireLock() (unlock func(), err error) {
	if err := os.MkdirAll(s.Dir, 0o700); err != nil {
		return nil, err
	}
	lock := flock.New(s.Dir, flock.SetFlag(os.O_RDONLY))
	if err := lock.Lock(); err != nil {
		return nil, fmt.Errorf("lock %s: %w", s.Dir, err)
	}
	return func() { _ = lock.Close() }, nil
}

// acquirePlaceholder ensures that path, which is below root, exists until releasePlaceholders is called.
func (s *placeholderSet) acquirePlaceholder(root, path string, content []byte) error {
	marker := s.getMarkerPath(path)
	if !pathExists(marker) && pathExists(path) {
		return nil
	}
	name, _ := filepath.Rel(root, path) // Rel cannot fail, because both paths are absolute.
	if parent := filepath.Dir(path); parent != root {
		if err := s.acquirePlaceholder(root, parent, emptyDirectory); err != nil {
			return err
		}
	}
	lock := flock.New(marker, flock.SetFlag(os.O_CREATE|os.O_RDWR))
	if err := lock.RLock(); err != nil {
		return err
	}
	s.Held = append(s.Held, placeholder{root, name, content, lock})
	if pathExists(path) {
		return nil
	}
	dir, err := os.OpenRoot(root)
	if err != nil {
		return err
	}
	defer dir.Close()
	err = createPlaceholder(dir, name, content, bytes.Equal(content, emptyDirectory))
	// If the user cannot write to the directory or change its mode, the command cannot create the file either.
	if errors.Is(err, syscall.EROFS) || errors.Is(err, fs.ErrPermission) && !isOwnedByUser(filepath.Dir(path)) {
		return nil
	}
	return err
}

// createPlaceholder creates an empty directory, or a placeholder file with content. It fails if name exists.
func createPlaceholder(root *os.Root, name string, content []byte, isDir bool) error {
	if isDir {
		return root.Mkdir(name, 0o755)
	}
	file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return cmp.Or(err, file.Close(), root.Chtimes(name, placeholderTime, placeholderTime))
}

// releasePlaceholders removes the unmodified placeholders that no other session holds.
func (s *placeholderSet) releasePlaceholders() {
	for _, held := range slices.Backward(s.Held) {
		if held.marker == nil {
			held.marker = flock.New(s.getMarkerPath(filepath.Join(held.Root, held.Name)), flock.SetFlag(os.O_CREATE|os.O_RDWR))
		}
		if isLastHolder, _ := held.marker.TryLock(); isLastHolder {
			held.removeIfUnmodified()
			_ = os.Remove(held.marker.Path())
		}
		_ = held.marker.Close()
	}
	s.Held = nil
}

func (s placeholder) removeIfUnmodified() {
	dir, err := os.OpenRoot(s.Root)
	if err != nil {
		return
	}
	defer dir.Close()
	if info, err := dir.Lstat(s.Name); err == nil && (info.IsDir() || isPlaceholderFile(info, readSmallFile(filepath.Join(s.Root, s.Name)), s.Content)) {
		_ = dir.Remove(s.Name) // Remove fails if a directory is not empty.
	}
}

const maxSmallFileSize = 4 << 20

// readSmallFile reads a file that the command may have written. It returns nil unless path is a regular file of at most
// maxSmallFileSize.
func readSmallFile(path string) []byte {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() > maxSmallFileSize {
		return nil
	}
	text, _ := os.ReadFile(path)
	return text
}

// formatGitignore returns gitignore patterns that exclude the placeholder files in tree from commits.
func (s *placeholderSet) formatGitignore(tree string) (lines []byte) {
	for _, held := range s.Held {
		if held.Root == tree && !bytes.Equal(held.Content, emptyDirectory) && !strings.HasPrefix(held.Name, ".git/") {
			lines = fmt.Appendf(lines, "/%s\n", held.Name)
		}
	}
	return lines
}
