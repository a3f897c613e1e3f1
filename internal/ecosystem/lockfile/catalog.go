package lockfile

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Catalog finds and reads the lockfiles of a list of formats.
type Catalog struct {
	Formats []*Format
	// InstallDirectories are the names of directories that FindFiles skips, and
	// InstallMarkers the names of files whose directories it skips.
	InstallDirectories, InstallMarkers []string
}

// ReadFile parses the lockfile at path, whose name determines its format.
// maxSize limits the size of the file and of each file that it includes; zero
// means DefaultMaxSize. An error starts with path. If an invalid file has readable entries, it
// returns them in an incomplete File, together with the error.
func (c *Catalog) ReadFile(path string, maxSize int64) (*File, error) {
	reader := &Reader{Path: path, maxSize: cmp.Or(maxSize, DefaultMaxSize)}
	err := reader.loadFile()
	if err == nil {
		reader.Format, err = c.detectFormat(path)
	}
	if err == nil {
		err = reader.parseEntries()
	}
	if err != nil {
		if err = fmt.Errorf("%s: %w", path, err); len(reader.Entries) == 0 || errors.Is(err, ErrTooLarge) {
			return nil, err
		}
	}
	file := &File{Path: path, Format: reader.Format, IsIncomplete: err != nil, raw: reader.raw, maxSize: reader.maxSize}
	file.Entries = deduplicateEntries(slices.DeleteFunc(reader.Entries, func(e Entry) bool {
		if e.IsGraphOnly {
			file.GraphEntries = append(file.GraphEntries, e)
		}
		return e.IsGraphOnly
	}))
	return file, err
}

// detectFormat selects a format by the base name of path. It accepts more names
// than FindFiles does, such as "old.yarn.lock" and "pins.txt".
func (c *Catalog) detectFormat(path string) (*Format, error) {
	name := strings.ToLower(filepath.Base(path))
	for _, format := range c.Formats {
		if slices.ContainsFunc(format.FileNames, func(suffix string) bool { return strings.HasSuffix(name, strings.ToLower(suffix)) }) {
			return format, nil
		}
	}
	var supportedNames []string
	for _, format := range c.Formats {
		if format.MatchFallbackName != nil && format.MatchFallbackName(name) {
			return format, nil
		}
		if format.ParseFile != nil {
			supportedNames = append(supportedNames, format.FileNames...)
		}
	}
	return nil, fmt.Errorf("unrecognized lockfile name; Offing reads %s", strings.Join(supportedNames, ", "))
}

// FindFiles returns the lockfiles in dir and its subdirectories in lexical
// order, skipping directories of installed packages. If a directory is
// unreadable, it returns the files of the other directories and an error.
func (c *Catalog) FindFiles(dir string) ([]string, error) {
	children, err := os.ReadDir(dir)
	errs := []error{err}
	var paths []string
	for _, child := range children {
		path := filepath.Join(dir, child.Name())
		if !child.IsDir() {
			if c.isLockfile(path) {
				paths = append(paths, path)
			}
		} else if !c.isSkippedDirectory(path) {
			nestedPaths, err := c.FindFiles(path)
			paths, errs = append(paths, nestedPaths...), append(errs, err)
		}
	}
	return paths, errors.Join(errs...)
}

func (c *Catalog) isLockfile(path string) bool {
	return slices.ContainsFunc(c.Formats, func(format *Format) bool {
		if format.MatchPath != nil {
			return format.MatchPath(path)
		}
		return slices.ContainsFunc(format.FileNames, func(name string) bool { return strings.EqualFold(name, filepath.Base(path)) })
	})
}

// isSkippedDirectory reports whether dir holds version control data, a cache or installed packages.
func (c *Catalog) isSkippedDirectory(dir string) bool {
	hasFile := func(name string) bool {
		_, err := os.Lstat(filepath.Join(dir, name))
		return err == nil
	}
	name := filepath.Base(dir)
	return name == ".git" || name == ".hg" || name == ".svn" || slices.Contains(c.InstallDirectories, name) ||
		hasFile("CACHEDIR.TAG") || slices.ContainsFunc(c.InstallMarkers, hasFile)
}

// ExpandPaths replaces each directory in inputs by the lockfiles that FindFiles
// returns for it, and removes duplicates. Empty inputs means the working
// directory. A directory without lockfiles adds to errs; the other paths are still returned.
func (c *Catalog) ExpandPaths(inputs []string) (paths []string, errs []error) {
	if len(inputs) == 0 {
		inputs = []string{"."}
	}
	for _, input := range inputs {
		expanded := []string{filepath.Clean(input)} // ReadFile reports a missing file.
		if info, err := os.Stat(input); err == nil && info.IsDir() {
			if expanded, err = c.FindFiles(input); err == nil && len(expanded) == 0 {
				err = fmt.Errorf("no lockfile in or below %q; generate one with the project's package manager, or pass the file's path", input)
			}
			if err != nil {
				errs = append(errs, err)
			}
		}
		for _, path := range expanded {
			if !slices.Contains(paths, path) {
				paths = append(paths, path)
			}
		}
	}
	return paths, errs
}
