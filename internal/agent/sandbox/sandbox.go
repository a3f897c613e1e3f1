// Package sandbox runs one command with a restricted file system and no network except a few loopback ports, which the
// caller serves. It needs no privileges and contains no policy.
//
// Call Open, and then GetAddress, Start, Wait and Close in that order. On Linux the program re-executes itself as the
// sandbox's init process.
package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// ErrUnavailable means that this system does not support the required isolation. The command was not started.
var ErrUnavailable = errors.New("cannot confine a command on this system")

// Spec describes a command and its file system. The command inherits the caller's standard streams.
type Spec struct {
	Command []string
	Env     []string
	Dir     string
	// Entries may be in any order. If two have the same Path, the later one takes precedence.
	Entries []Entry
	// UnixSockets allows Unix sockets on a kernel that cannot distinguish the sandbox's sockets from the host's. If it
	// is false, the command cannot create Unix sockets on such a kernel.
	UnixSockets bool
	// PendingFiles is a glob pattern for files in the sandbox that a background process sends and then deletes. After
	// the command exits, the remaining processes are killed once no file matches, or after two seconds.
	PendingFiles string
	// Guard may be nil, unless Entries has a Shadow.
	Guard *Guard
	// Limits apply only if HasNamespaces is true.
	Limits Limits
}

// Kind is the mount type of an Entry.
type Kind uint8

// Values of Kind.
const (
	// ReadOnly mounts Source read-only. If Source is empty, it makes the path of an enclosing entry read-only.
	ReadOnly Kind = iota
	// Writable is like ReadOnly, but allows writes.
	Writable
	// Generated is a read-only file that contains Content.
	Generated
	// Link is a symbolic link to Source.
	Link
	// Hidden masks the path of an enclosing entry with an empty file or directory.
	Hidden
	// Scratch is an empty, writable directory that is discarded when the command exits.
	Scratch
	// Shadow mounts Source, the name of a file or directory in Guard.ShadowDir, writable over the path of an enclosing
	// entry. If Source does not exist, nothing is mounted until a Decision names the entry.
	Shadow
)

// Entry describes one absolute path in the sandbox. The command cannot rename Path or its ancestors. No ancestor
// may be a symbolic link.
type Entry struct {
	Path    string
	Kind    Kind
	Source  string
	Content []byte
	// SharedDir names a subdirectory of a Shadow directory that is the host's own, and writable.
	SharedDir string
}

// StartError means that the sandbox was set up, but the command could not be executed.
type StartError struct {
	Message string
	// Status is the exit status that a shell would use: 127 if the command was not found, and 126 otherwise.
	Status int
}

func (e *StartError) Error() string { return e.Message }

func newStartError(name string, err error) *StartError {
	if errors.Is(err, exec.ErrNotFound) {
		return &StartError{fmt.Sprintf("%s: command not found in the sandbox; add it to PATH, or expose its directory with --read", name), 127}
	}
	return &StartError{fmt.Sprintf("%s: %v", name, err), 126}
}

// IsWithin reports whether path is dir or a descendant of dir. Both must be clean paths.
func IsWithin(path, dir string) bool {
	suffix, ok := strings.CutPrefix(path, dir)
	return ok && (suffix == "" || suffix[0] == filepath.Separator || dir[len(dir)-1] == filepath.Separator)
}

// normalizeEntries deduplicates entries and sorts them so that parents precede children. Unless isSupervised is true,
// it adds an entry for each writable ancestor of an entry, because a directory that is not a mount point could be renamed.
func normalizeEntries(entries []Entry, isSupervised bool) []Entry {
	byPath := make(map[string]Entry, len(entries))
	for _, e := range entries {
		byPath[e.Path] = e
	}
	for _, e := range entries {
		var between []string
		for dir := filepath.Dir(e.Path); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
			outer, ok := byPath[dir]
			if !ok {
				between = append(between, dir)
				continue
			}
			if !isSupervised && (outer.Kind == Writable || outer.Kind == Scratch) {
				for _, dir := range between {
					byPath[dir] = Entry{Path: dir, Kind: Writable}
				}
			}
			break
		}
	}
	normalized := make([]Entry, 0, len(byPath))
	for _, e := range byPath {
		normalized = append(normalized, e)
	}
	slices.SortFunc(normalized, func(a, b Entry) int { return cmp.Compare(a.Path, b.Path) })
	return normalized
}
