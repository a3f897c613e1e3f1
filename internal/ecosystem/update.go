package ecosystem

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"context"
	"os"
	"path/filepath"
	"slices"

	"offing/internal/ecosystem/lockfile"
	"offing/registry"
)

// Updater moves entries of one kind of lockfile to other versions, for "offing check --fix". It does not choose the
// versions: the package manager runs against a mirror whose indexes list only the planned ones.
type Updater struct {
	// Name is the package manager's name, for messages.
	Name string
	// ReadRequirements returns the version ranges that the project's manifests declare. It omits what it cannot read,
	// because the package manager reports that.
	ReadRequirements func(file *lockfile.File) []Requirement
	// UpdateLockfile makes the package manager resolve update.Moves again, and keep the other entries. It must not run
	// a package's code or install anything into the project. On failure, the caller restores the files.
	UpdateLockfile func(ctx context.Context, update *Update) error

	// GetConflictKey returns the same text for two versions of a package that one lockfile cannot contain together.
	// It is nil if any versions can coexist.
	GetConflictKey func(version string) string
	// ExactOperator precedes a version in a requirement that admits only that version, such as "==".
	ExactOperator string
	// IsSourceArchive reports whether urlPath names a file that the package manager would build in order to read its
	// dependencies. Such a download gets the result of BuildSourceStub, and is denied if that is nil. Both may be nil.
	IsSourceArchive func(urlPath string) bool
	// BuildSourceStub returns an archive without code that has the dependencies which file records for urlPath.
	BuildSourceStub func(file *lockfile.File, urlPath string) []byte
	// FormatOverride returns the manifest's file name, and the text to add to it that forces a version on every
	// dependent. It may be nil.
	FormatOverride func(name, version string) (fileName, text string)
}

// Requirement is a version range that a manifest declares.
type Requirement struct {
	// Name is canonical, and Range has the syntax of Descriptor.ParseRange. The empty range matches every version.
	Name, Range string
	// Path is the manifest. Key and Specifier are the name and the range as it spells them.
	Path, Key, Specifier string
}

// Move is a lockfile entry that must be resolved again.
type Move struct {
	registry.Spec
	// Target is the planned version. It is empty if the package is no longer needed, and equals Version if only some
	// of the version's files are denied.
	Target string
}

// Update has the inputs of Updater.UpdateLockfile.
type Update struct {
	File  *lockfile.File
	Moves []Move
	// Retained are the denied versions that stay in the lockfile. The mirror lists them, but denies their files.
	Retained []registry.Spec
	// RegistryURL is the index that the package manager must use: the mirror's if the lockfile has its address, and
	// otherwise the public registry's. The mirror answers both.
	RegistryURL string
	// TempDir is an empty directory for caches and intermediate files. The package manager's own index cache must not
	// be used, because it may list denied versions.
	TempDir string

	// RunCommand runs a program in the lockfile's directory with the additional variables env, and returns its
	// standard output. An error has the end of its output.
	RunCommand func(ctx context.Context, env []string, program string, args ...string) ([]byte, error)
	// RestoreManifests undoes any change to the manifests. The caller also does that after UpdateLockfile.
	RestoreManifests func() error
	// IsPublicHost reports whether the mirror answers requests for host, as it does for the public registry's aliases.
	IsPublicHost func(host string) bool
	// ListAllowedFiles returns the files of a version that the mirror serves.
	ListAllowedFiles func(ctx context.Context, spec registry.Spec) ([]registry.FileVerdict, error)
}

// IsMoved reports whether a version of the package with the canonical name is one of u.Moves.
func (u *Update) IsMoved(name, version string) bool {
	return slices.ContainsFunc(u.Moves, func(m Move) bool { return m.Name == name && m.Version == version })
}

// ListMovedNames returns the distinct package names of u.Moves.
func (u *Update) ListMovedNames() (names []string) {
	for _, move := range u.Moves {
		names = append(names, move.Name)
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

// GetTempPath returns the path of name in u.TempDir.
func (u *Update) GetTempPath(name string) string { return filepath.Join(u.TempDir, name) }

// EditFile replaces the content of the existing file at path by the result of edit.
func EditFile(path string, edit func(content []byte) ([]byte, error)) error {
	content, err := os.ReadFile(path)
	if err == nil {
		content, err = edit(content)
	}
	if err != nil {
		return err
	}
	return os.WriteFile(path, content, 0o644)
}

// BuildStubArchive returns an archive that has one file. It is a zip archive if extension is ".zip", and otherwise a
// tar archive in gzip.
func BuildStubArchive(extension, name string, content []byte) []byte {
	// No write to a buffer fails.
	var output bytes.Buffer
	if extension == ".zip" {
		archive := zip.NewWriter(&output)
		if file, err := archive.Create(name); err == nil {
			_, _ = file.Write(content)
		}
		_ = archive.Close()
		return output.Bytes()
	}
	compressor := gzip.NewWriter(&output)
	archive := tar.NewWriter(compressor)
	_ = archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(content))})
	_, _ = archive.Write(content)
	_, _ = archive.Close(), compressor.Close()
	return output.Bytes()
}

// GlobProjectFiles returns the file called name in each directory below root that matches one of patterns, which are
// slash-separated.
func GlobProjectFiles(root, name string, patterns []string) (paths []string) {
	for _, pattern := range patterns {
		for _, match := range GlobCacheFiles(root, filepath.ToSlash(filepath.Join(pattern, name))) {
			paths = append(paths, filepath.Join(root, match))
		}
	}
	return paths
}
