package storage

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// dirBucket is a Bucket that stores each object as a file.
type dirBucket struct {
	root   string
	health Health
	// identity is the file info of root when it was opened. It is nil for a local cache or a state directory, whose
	// root may be deleted at any time and is then recreated.
	identity fs.FileInfo
}

func openDirBucket(root string) (*dirBucket, error) {
	if err := makeDirs(root, ""); err != nil {
		return nil, WrapUnavailable(err)
	}
	// Stat on an open file reads the file ID now. With os.Stat, Windows defers that until os.SameFile.
	dir, err := os.Open(root)
	if err != nil {
		return nil, WrapUnavailable(err)
	}
	defer dir.Close()
	identity, err := dir.Stat()
	if err != nil {
		return nil, WrapUnavailable(err)
	}
	b := &dirBucket{root: root, identity: identity}
	b.removeAbandonedFiles()
	return b, nil
}

func (b *dirBucket) getPath(key string) string {
	return b.root + string(filepath.Separator) + filepath.FromSlash(key)
}

// checkRoot fails if root was removed, replaced or unmounted. Otherwise such a store would appear empty, and all its
// rules would stop applying.
func (b *dirBucket) checkRoot() error {
	if b.identity == nil {
		return nil
	}
	if now, err := os.Stat(b.root); err != nil || !os.SameFile(now, b.identity) {
		return b.health.RecordFailure(fmt.Errorf("the directory %s was removed, replaced or unmounted; restore it or restart", b.root))
	}
	return nil
}

// ignoreNotExist returns nil if err means that a path below an intact root does not exist. Otherwise it records and
// returns a failure.
func (b *dirBucket) ignoreNotExist(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return b.checkRoot()
	}
	return b.health.RecordFailure(err)
}

// openFile opens the regular file of key with one open and one fstat call.
func (b *dirBucket) openFile(key string) (*os.File, fs.FileInfo, error) {
	file, err := os.OpenFile(b.getPath(key), readFlags, 0)
	if err != nil {
		if err := b.ignoreNotExist(err); err != nil {
			return nil, nil, err
		}
		return nil, nil, newNotExistError(key)
	}
	info, err := file.Stat()
	if err == nil && info.Mode().IsRegular() {
		return file, info, nil
	}
	_ = file.Close()
	if err != nil {
		return nil, nil, b.health.RecordFailure(err)
	}
	return nil, nil, newNotExistError(key)
}

func (b *dirBucket) Get(_ context.Context, key string) (io.ReadCloser, error) {
	if err := ValidateKey(key); err != nil {
		return nil, err
	}
	file, info, err := b.openFile(key)
	if err != nil {
		return nil, err
	}
	return &ObjectReader{file, info.Size(), b.health.RecordFailure}, nil
}

func (b *dirBucket) Put(_ context.Context, key string, body io.ReadSeeker) error {
	if err := ValidateKey(key); err != nil {
		return err
	}
	if _, err := body.Seek(0, io.SeekStart); err != nil {
		return fmt.Errorf("put %s: %w", key, err)
	}
	_, err := b.writeFile(key, body)
	return err
}

// writeFile atomically stores body under key, and returns its size.
func (b *dirBucket) writeFile(key string, body io.Reader) (int64, error) {
	temp, err := b.createTemp()
	if err != nil {
		return 0, err
	}
	defer temp.Close()
	size, err := io.Copy(temp, body)
	if err != nil {
		return 0, err
	}
	return size, temp.commitAs(key)
}

func (b *dirBucket) List(ctx context.Context, prefix string) ([]Object, error) {
	if err := ValidatePrefix(prefix); err != nil {
		return nil, err
	}
	objects, err := b.walkPrefix(ctx, prefix, nil)
	SortByKey(objects)
	return objects, err
}

// walkPrefix appends the objects under prefix, in no particular order.
func (b *dirBucket) walkPrefix(ctx context.Context, prefix string, objects []Object) ([]Object, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(b.getPath(prefix))
	if err != nil {
		return objects, b.ignoreNotExist(err)
	}
	for _, entry := range entries {
		if !isValidSegment(entry.Name()) {
			continue
		}
		key := prefix + entry.Name()
		info, err := os.Stat(b.getPath(key))
		switch {
		case err != nil:
			err = b.ignoreNotExist(err)
		case info.IsDir():
			objects, err = b.walkPrefix(ctx, key+"/", objects)
		case info.Mode().IsRegular():
			objects = append(objects, Object{key, info.Size(), info.ModTime()})
		}
		if err != nil {
			return nil, err
		}
	}
	return objects, nil
}

func (b *dirBucket) Delete(_ context.Context, key string) error {
	if err := ValidateKey(key); err != nil {
		return err
	}
	return b.removeFile(key)
}

func (b *dirBucket) removeFile(key string) error {
	path := b.getPath(key)
	if info, err := os.Lstat(path); err == nil && info.IsDir() {
		return nil // The key is a prefix, not an object.
	}
	if err := os.Remove(path); err != nil {
		return b.ignoreNotExist(err)
	}
	return nil
}

// makeDirs creates dir below root. It recreates root only for a local cache: recreating the root of a moved or
// unmounted store would obstruct its restoration.
func (b *dirBucket) makeDirs(dir string) error {
	if b.identity == nil {
		return makeDirs(dir, "")
	}
	return makeDirs(dir, b.root)
}

// makeDirs is os.MkdirAll with mode 0700 and an fsync for each new entry. It never creates base.
func makeDirs(dir, base string) error {
	parent := filepath.Dir(dir)
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || parent == dir || dir == base {
		return err
	}
	if err := makeDirs(parent, base); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return syncDir(parent)
}
