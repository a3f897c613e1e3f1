package configfile

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// maxFileSize is far above the size of any real configuration file.
const maxFileSize = 16 << 20

// FileState is the content and mode of a file, or its absence. Its JSON form is stored in setup's journal.
type FileState struct {
	Exists bool        `json:"exists"`
	Data   []byte      `json:"data"`
	Mode   fs.FileMode `json:"mode"`
}

// IsEqual reports whether both files are absent, or have the same data and mode.
func (s FileState) IsEqual(other FileState) bool {
	return s.Exists == other.Exists && (!s.Exists || s.Mode == other.Mode && bytes.Equal(s.Data, other.Data))
}

// ReadFileState returns the state of the file at path. A missing file is not an
// error, and has the Mode with which to create it.
func ReadFileState(path string) (FileState, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return FileState{Mode: 0o644}, nil
	case err != nil:
		return FileState{}, err
	case !info.Mode().IsRegular() || info.Size() > maxFileSize:
		return FileState{}, fmt.Errorf("%s is not a regular file of at most 16 MiB", path)
	}
	data, err := os.ReadFile(path)
	return FileState{Exists: true, Data: data, Mode: info.Mode().Perm()}, err
}

// LoadDocument reads and parses the file at path. A missing file yields an empty document.
func LoadDocument(path string, format Format) (*Document, FileState, error) {
	state, err := ReadFileState(path)
	if err != nil {
		return nil, state, err
	}
	document, err := ParseDocument(format, state.Data)
	if err != nil {
		return nil, state, fmt.Errorf("%s: %w", path, err)
	}
	return document, state, nil
}

// WriteToPath writes or removes the file at path so that it has state s. It
// narrows the mode before writing, so that a token in s.Data is never on disk
// with a wider mode than s.Mode.
func (s FileState) WriteToPath(path string) error {
	target, err := ResolveSymlinks(path)
	if err != nil {
		return err
	}
	if !s.Exists {
		return os.Remove(target)
	}
	if info, err := os.Stat(target); err == nil && info.Mode().Perm()&^s.Mode != 0 {
		if err := os.Chmod(target, info.Mode().Perm()&s.Mode); err != nil {
			return err
		}
	}
	if err := WriteFile(target, s.Data, s.Mode); err != nil {
		return err
	}
	return os.Chmod(target, s.Mode)
}
