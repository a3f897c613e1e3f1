// Package checkpoint saves a workspace before a sandboxed command runs, and restores it. A checkpoint has the git
// directories and every file that git does not ignore. The content is copied, because the command could modify a hard
// link's target.
//
// Each workspace has one store directory:
//
//	ID.checkpoint   the name of the checkpoint's manifest; its modification time is the checkpoint's time
//	ID.manifest     the list of files; checkpoints of an unchanged workspace share one
//	ID.segment      the concatenated content of the files that no earlier segment had
//	latest          the name of the manifest that the next checkpoint is compared with
package checkpoint

import (
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/gofrs/flock"
)

const (
	checkpointSuffix, manifestSuffix, segmentSuffix = ".checkpoint", ".manifest", ".segment"
	latestName                                      = "latest"
	// maxRehashedSize is how much unchanged content may be read again before a new manifest records its timestamps.
	maxRehashedSize = 2 << 20
	// timestampResolution is the coarsest resolution of a file system's timestamps.
	timestampResolution = 2 * time.Second
)

// ErrTooLarge means that the files outside any repository exceed Options.MaxDirectorySize.
var ErrTooLarge = errors.New("too large for a checkpoint")

// Options describe a workspace and its store.
type Options struct {
	// StoreDir is the workspace's store. Its parent contains only stores.
	StoreDir string
	// Roots are the workspace and, if it is elsewhere, the workspace's git directory.
	Roots []string
	// RunGit runs git in dir and returns the NUL-separated fields of its output.
	RunGit func(dir string, args ...string) ([]string, error)
	// IsTemporary reports whether the file at an absolute path must be omitted.
	IsTemporary func(path string) bool
	// MaxDirectorySize limits the total size of the files that are in no repository. Zero means no limit.
	MaxDirectorySize int64
	// Messages receives progress and warnings.
	Messages io.Writer
}

type manifest struct {
	Roots []string
	Files []fileRecord
}

// location identifies a file by an index of manifest.Roots and a path relative to that root.
type location struct {
	Root int
	Path string
}

type fileRecord struct {
	Location location
	Mode     fs.FileMode
	Size     int64
	// ChangeTime is the inode's ctime, which a process cannot set. It is zero if it was too recent to prove that
	// the file is unchanged.
	ChangeTime int64
	// Hash is the SHA-256 of the content, or the target of a symbolic link.
	Hash    string
	Segment string
	Offset  int64
	// IsObject is true for a loose git object or a part of a pack.
	IsObject bool
}

func (f *fileRecord) hasSameContent(other *fileRecord) bool {
	return other != nil && f.Mode == other.Mode && f.Hash == other.Hash
}

func (m *manifest) indexByLocation() map[location]*fileRecord {
	index := make(map[location]*fileRecord, len(m.Files))
	for i := range m.Files {
		index[m.Files[i].Location] = &m.Files[i]
	}
	return index
}

// SaveWorkspace saves the workspace as checkpoint id.
func SaveWorkspace(ctx context.Context, opts *Options, id string) error {
	unlock, err := lockStore(opts.StoreDir)
	if err != nil {
		return err
	}
	defer unlock()
	_, name, err := saveCheckpoint(ctx, opts, id, nil)
	if err != nil || name != id+manifestSuffix {
		return err
	}
	return os.WriteFile(filepath.Join(opts.StoreDir, latestName), []byte(name), 0o600)
}

func lockStore(dir string) (unlock func(), err error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	lock := flock.New(dir, flock.SetFlag(os.O_RDONLY))
	if err := lock.Lock(); err != nil {
		return nil, fmt.Errorf("lock %s: %w", dir, err)
	}
	return func() { _ = lock.Close() }, nil
}

// readManifest returns the manifest whose name is in the file pointerName.
func readManifest(storeDir, pointerName string) (*manifest, string, error) {
	name, err := os.ReadFile(filepath.Join(storeDir, pointerName))
	if err != nil {
		return nil, "", err
	}
	file, err := os.Open(filepath.Join(storeDir, string(name)))
	if err != nil {
		return nil, "", err
	}
	defer file.Close()
	m := &manifest{}
	if err := gob.NewDecoder(bufio.NewReader(file)).Decode(m); err != nil {
		return nil, "", fmt.Errorf("read %s: %w", file.Name(), err)
	}
	return m, string(name), nil
}

// readReusableManifest returns the latest manifest without the files whose segment is missing, truncated or mostly
// obsolete. Those files are copied again, so that the segment can be pruned.
func readReusableManifest(opts *Options) (*manifest, string) {
	m, name, err := readManifest(opts.StoreDir, latestName)
	if err != nil || !slices.Equal(m.Roots, opts.Roots) {
		return &manifest{}, ""
	}
	usedSizes, ends := map[string]int64{}, map[string]int64{}
	for _, f := range m.Files {
		if f.Segment != "" {
			usedSizes[f.Segment] += f.Size
			ends[f.Segment] = max(ends[f.Segment], f.Offset+f.Size)
		}
	}
	for segment, usedSize := range usedSizes {
		if info, err := os.Stat(filepath.Join(opts.StoreDir, segment)); err != nil || info.Size() < ends[segment] || info.Size() > 2*usedSize+1<<20 {
			m.Files, name = slices.DeleteFunc(m.Files, func(f fileRecord) bool { return f.Segment == segment }), ""
		}
	}
	return m, name
}

// saveCheckpoint writes checkpoint id, and returns its manifest and the manifest's name. If restoreTarget is not nil,
// the checkpoint also has every file that restoring it would overwrite.
func saveCheckpoint(ctx context.Context, opts *Options, id string, restoreTarget map[location]*fileRecord) (*manifest, string, error) {
	cutoff := time.Now().Add(-timestampResolution).UnixNano()
	var list *fileList
	var listing sync.WaitGroup
	listing.Go(func() {
		list = listWorkspace(opts, restoreTarget)
		list.addOverwrittenFiles()
	})
	// Most files are those of the previous checkpoint, so their status is read while git lists the workspace. A git
	// object's name determines its content, and only a restore has to detect that one was overwritten.
	previous, name := readReusableManifest(opts)
	statuses := statFiles(opts.Roots, previous.Files, restoreTarget == nil)
	previousIndexes := make(map[location]int, len(previous.Files))
	for i := range previous.Files {
		previousIndexes[previous.Files[i].Location] = i
	}
	listing.Wait()

	current := &manifest{Roots: opts.Roots, Files: make([]fileRecord, 0, len(list.files))}
	var changed []int
	var changedSize, directorySize int64
	var hasNewTimestamp bool
	for _, listed := range list.files {
		var before *fileRecord
		var f fileRecord
		if i, isKnown := previousIndexes[listed.location]; isKnown {
			before, f = &previous.Files[i], statuses[i]
		} else {
			f = statLocation(opts.Roots, listed.location)
		}
		if f.Location.Path == "" {
			continue
		}
		if !listed.isInRepository {
			directorySize += f.Size
		}
		if before != nil && before.Mode == f.Mode && before.Size == f.Size && (f.Mode.IsDir() || before.ChangeTime == f.ChangeTime) {
			current.Files = append(current.Files, *before)
		} else if !opts.IsTemporary(list.getAbsolutePath(f.Location)) {
			if f.ChangeTime > cutoff {
				f.ChangeTime = 0
			}
			hasNewTimestamp = hasNewTimestamp || before != nil && before.ChangeTime == 0 && f.ChangeTime != 0
			f.IsObject = listed.objectsDir != ""
			changed, changedSize = append(changed, len(current.Files)), changedSize+max(f.Size, 4096)
			current.Files = append(current.Files, f)
		}
	}
	if opts.MaxDirectorySize > 0 && directorySize > opts.MaxDirectorySize {
		return nil, "", fmt.Errorf("%s has %s outside any git repository, which is %w (limit: %s)", opts.Roots[0], formatSize(directorySize), ErrTooLarge, formatSize(opts.MaxDirectorySize))
	}
	if changedSize > 256<<20 {
		fmt.Fprintf(opts.Messages, "offing: saving a checkpoint of %s; later runs save only changes\n", formatSize(changedSize))
	}
	if err := copyChangedFiles(ctx, opts, id+segmentSuffix, previous, current, changed); err != nil {
		return nil, "", err
	}
	if name == "" || hasNewTimestamp || changedSize > maxRehashedSize ||
		!slices.EqualFunc(current.Files, previous.Files, func(a, b fileRecord) bool { return a.Location == b.Location && a.hasSameContent(&b) }) {
		name = id + manifestSuffix
		if err := writeManifest(filepath.Join(opts.StoreDir, name), current); err != nil {
			return nil, "", err
		}
	}
	return current, name, os.WriteFile(filepath.Join(opts.StoreDir, id+checkpointSuffix), []byte(name), 0o600)
}

func writeManifest(path string, m *manifest) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return cmp.Or(gob.NewEncoder(file).Encode(m), file.Sync(), file.Close())
}

// segmentWriter appends file content to a new segment, unless a segment already has that content.
type segmentWriter struct {
	file   *os.File
	size   int64
	buffer []byte
	byHash map[string]fileRecord
}

// copyChangedFiles completes the records of current at the indexes in changed. It removes those of files that have
// disappeared or cannot be read.
func copyChangedFiles(ctx context.Context, opts *Options, segment string, previous, current *manifest, changed []int) (err error) {
	if len(changed) == 0 {
		return nil
	}
	roots, closeRoots, err := openRoots(opts.Roots)
	if err != nil {
		return err
	}
	defer closeRoots()
	w := &segmentWriter{buffer: make([]byte, 256<<10), byHash: make(map[string]fileRecord, len(previous.Files))}
	if w.file, err = os.OpenFile(filepath.Join(opts.StoreDir, segment), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		return err
	}
	defer func() {
		if err == nil && w.size > 0 {
			err = cmp.Or(w.file.Truncate(w.size), w.file.Sync())
		}
		if err = cmp.Or(err, w.file.Close()); err != nil || w.size == 0 {
			_ = os.Remove(w.file.Name())
		}
	}()
	for _, f := range previous.Files {
		if f.Segment != "" {
			w.byHash[f.Hash] = f
		}
	}
	for _, i := range changed {
		f := &current.Files[i]
		var source *os.File
		var openErr error
		switch root := roots[f.Location.Root]; {
		case f.Mode.IsRegular():
			if source, openErr = root.OpenFile(f.Location.Path, readFlags, 0); openErr == nil {
				err = cmp.Or(w.appendFile(f, source), source.Close(), ctx.Err())
			}
		case !f.Mode.IsDir():
			f.Hash, openErr = root.Readlink(f.Location.Path)
		}
		if err != nil {
			return err
		}
		if openErr != nil {
			warnUnreadable(opts, openErr)
			f.Location.Path = ""
		}
	}
	current.Files = slices.DeleteFunc(current.Files, func(f fileRecord) bool { return f.Location.Path == "" })
	return nil
}

func (w *segmentWriter) appendFile(f *fileRecord, source io.Reader) (err error) {
	hash := sha256.New()
	if f.Size, err = io.CopyBuffer(io.MultiWriter(hash, io.NewOffsetWriter(w.file, w.size)), io.LimitReader(source, f.Size), w.buffer); err != nil {
		return err
	}
	f.Hash = string(hash.Sum(nil))
	if stored, ok := w.byHash[f.Hash]; ok {
		f.Segment, f.Offset = stored.Segment, stored.Offset
	} else if f.Size > 0 {
		f.Segment, f.Offset = filepath.Base(w.file.Name()), w.size
		w.byHash[f.Hash] = *f
		w.size += f.Size
	}
	return nil
}

// openRoots opens each directory so that no symbolic link can lead out of it.
func openRoots(dirs []string) (roots []*os.Root, closeAll func(), err error) {
	closeAll = func() {
		for _, root := range roots {
			_ = root.Close()
		}
	}
	for _, dir := range dirs {
		root, err := os.OpenRoot(dir)
		if err != nil {
			closeAll()
			return nil, nil, err
		}
		roots = append(roots, root)
	}
	return roots, closeAll, nil
}
