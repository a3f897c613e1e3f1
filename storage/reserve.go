package storage

import (
	"context"
	"crypto/rand"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
)

const (
	// reserveDir contains files whose only purpose is to occupy disk space. It is not a valid key.
	reserveDir = "#reserve"
	// reserveFileCount is the number of files of each reservedBucket.
	reserveFileCount = 64
	reserveFileSize  = 16 << 10
)

// reservedBucket is a directory whose Put succeeds on a full disk, by overwriting a file in reserveDir and renaming it
// to the key. Deleting the file instead would let any concurrent writer take the space.
type reservedBucket struct {
	*dirBucket
	// namePrefix starts the names of this bucket's files.
	namePrefix string
	// isComplete is false while a file may be missing from reserveDir.
	isComplete atomic.Bool
}

// openReserve returns a reservedBucket for dir. In the mode Serve, it keeps the bucket's files complete.
func (s *Store) openReserve(dir *dirBucket, namePrefix string, mode Mode) Bucket {
	b := &reservedBucket{dirBucket: dir, namePrefix: namePrefix}
	if mode == Serve {
		b.refillReserve()
		s.workers.Go(func() { runPeriodically(s.Blobs.backgroundCtx, probeInterval, b.refillReserve) })
	}
	return b
}

func (b *reservedBucket) getReservePath(index int) string {
	return b.getPath(reserveDir + "/" + b.namePrefix + strconv.Itoa(index))
}

func (b *reservedBucket) Put(ctx context.Context, key string, body io.ReadSeeker) error {
	err := b.dirBucket.Put(ctx, key, body)
	for i := 0; i < reserveFileCount && isDiskFull(err); i++ {
		path := filepath.Join(b.getPath(tempDir), rand.Text())
		if os.Rename(b.getReservePath(i), path) != nil {
			continue // An earlier write or another process has used this file.
		}
		b.isComplete.Store(false)
		if err = b.overwriteAndCommit(path, key, body); err != nil {
			// body is larger than the file, or the file system is copy-on-write. The deleted file has freed space.
			err = b.dirBucket.Put(ctx, key, body)
		}
	}
	return err
}

// overwriteAndCommit writes body over the file at path, and renames it to key. On failure it deletes the file.
func (b *reservedBucket) overwriteAndCommit(path, key string, body io.ReadSeeker) error {
	file, err := openLockedFile(path, 0)
	if err != nil {
		_ = os.Remove(path) // On failure, removeAbandonedFiles deletes it later.
		return err
	}
	temp := &tempFile{directory: b.dirBucket, file: file, path: path}
	defer temp.Close()
	if _, err := body.Seek(0, io.SeekStart); err != nil {
		return err
	}
	size, err := io.Copy(temp, body)
	if err != nil {
		return err
	}
	if err := file.Truncate(size); err != nil {
		return err
	}
	return temp.commitAs(key)
}

// refillReserve creates the missing files of reserveDir. It stops at the first failure; the next call continues.
func (b *reservedBucket) refillReserve() {
	if b.isComplete.Swap(true) {
		return
	}
	content := make([]byte, reserveFileSize)
	for i := range reserveFileCount {
		if info, err := os.Stat(b.getReservePath(i)); err == nil && info.Size() == reserveFileSize {
			continue
		}
		_, _ = rand.Read(content) // A compressing file system would allocate no space for zeros. Read never fails.
		if b.createReserveFile(b.getReservePath(i), content) != nil {
			b.isComplete.Store(false)
			return
		}
	}
}

// createReserveFile does not sync the file, because refillReserve replaces one that a crash has truncated.
func (b *reservedBucket) createReserveFile(path string, content []byte) error {
	temp, err := b.createTemp()
	if err != nil {
		return err
	}
	defer temp.Close()
	if err := b.makeDirs(filepath.Dir(path)); err != nil {
		return err
	}
	if _, err := temp.Write(content); err != nil {
		return err
	}
	return os.Rename(temp.path, path)
}
