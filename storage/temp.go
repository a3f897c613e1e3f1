package storage

import (
	"crypto/rand"
	"os"
	"path/filepath"
)

// tempDir contains files that are still being written. It is not a valid key.
const tempDir = "#tmp"

// tempFile is a file in tempDir that commitAs turns into an object.
type tempFile struct {
	directory   *dirBucket
	file        *os.File
	path        string
	isCommitted bool
}

func (b *dirBucket) createTemp() (*tempFile, error) {
	if err := b.checkRoot(); err != nil {
		return nil, err
	}
	dir := b.getPath(tempDir)
	if err := b.makeDirs(dir); err != nil {
		return nil, b.health.RecordFailure(err)
	}
	path := filepath.Join(dir, rand.Text())
	file, err := openLockedFile(path, os.O_CREATE|os.O_EXCL)
	if err != nil {
		return nil, b.health.RecordFailure(err)
	}
	return &tempFile{directory: b, file: file, path: path}, nil
}

func (t *tempFile) Write(p []byte) (int, error) {
	n, err := t.file.Write(p)
	if err != nil {
		err = t.directory.health.RecordFailure(err)
	}
	return n, err
}

// commitAs syncs the file and renames it to key. The file stays open.
func (t *tempFile) commitAs(key string) error {
	path := t.directory.getPath(key)
	err := t.file.Sync()
	if err == nil {
		err = t.directory.makeDirs(filepath.Dir(path))
	}
	if err == nil {
		err = os.Rename(t.path, path)
	}
	if err == nil {
		t.isCommitted = true
		err = syncDir(filepath.Dir(path))
	}
	if err != nil {
		return t.directory.health.RecordFailure(err)
	}
	return nil
}

// Close closes the file, and deletes it unless it was committed.
func (t *tempFile) Close() error {
	if !t.isCommitted {
		_ = os.Remove(t.path) // On failure, removeAbandonedFiles deletes it later.
	}
	return t.file.Close()
}

// removeAbandonedFiles deletes the temporary files of processes that have exited. It ignores errors, because the next
// call retries.
func (b *dirBucket) removeAbandonedFiles() {
	dir := b.getPath(tempDir)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		removeIfAbandoned(filepath.Join(dir, entry.Name()))
	}
}
