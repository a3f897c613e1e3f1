package ecosystem

import (
	"errors"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// PackageManager describes one client program, or a family of programs that share their configuration.
type PackageManager struct {
	// Name is unique within a Set, such as "pnpm".
	Name string

	// Files is the only list of the manager's files. The hook and the sandbox
	// select from it by role.
	Files []File
	// LocateConfigFiles returns the absolute paths of the configuration files
	// that user's environment variables can move. It may be nil.
	LocateConfigFiles func(user User) []string

	// Configurer is nil if "offing setup" does not configure the manager.
	Configurer *Configurer
	// Inspector is nil if "offing doctor" does not inspect the manager.
	Inspector *Inspector
}

func (m *PackageManager) validateFields() error {
	switch {
	case m.Name == "":
		return errors.New("the field Name is required")
	case m.Configurer != nil && m.Configurer.BuildUserEdits != nil && !slices.ContainsFunc(m.Files, func(f File) bool { return f.Roles&ConfigFile != 0 }):
		return errors.New("the field Files must list the configuration files that Configurer writes")
	case m.Inspector != nil && (len(m.Inspector.Executables) == 0 || m.Inspector.BuildRegistryURL == nil || m.Inspector.InspectClient == nil):
		return errors.New("the fields Executables, BuildRegistryURL and InspectClient of Inspector are required")
	}
	return nil
}

// FileRole is a set of flags that state where a File occurs and what it contains.
type FileRole uint8

const (
	// ConfigFile marks a configuration file in any directory. The hook asks before a tool call writes to it.
	ConfigFile FileRole = 1 << iota
	// ProjectFile marks a file in a project's root directory. The sandbox mounts it read-only.
	ProjectFile
	// HomeCredentials marks a file in the home directory that can hold credentials. The sandbox hides it.
	HomeCredentials
	// ToolchainCredentials marks a file in a toolchain's installation prefix that can hold credentials. The sandbox hides it.
	ToolchainCredentials
)

// File is a file that a package manager reads.
type File struct {
	// Path is relative, slash-separated and in lower case. It is a path suffix
	// for ConfigFile, and is relative to the role's directory for the other roles.
	Path  string
	Roles FileRole
	// Directory is the name, without a leading dot, of the user-level directory
	// that exists only to hold this file; empty if there is none. The hook treats
	// a write to that directory as a write to the file.
	Directory string
}

// ListFiles returns the Path of every package manager's file that has role.
func (s *Set) ListFiles(role FileRole) (paths []string) {
	for _, manager := range s.managers {
		for _, file := range manager.Files {
			if file.Roles&role != 0 && !slices.Contains(paths, file.Path) {
				paths = append(paths, file.Path)
			}
		}
	}
	return paths
}

// ListConfigDirectories returns every File.Directory, and the distinct base names of the files in those directories.
func (s *Set) ListConfigDirectories() (directoryNames, fileNames []string) {
	for _, manager := range s.managers {
		for _, file := range manager.Files {
			if file.Directory == "" {
				continue
			}
			directoryNames = append(directoryNames, file.Directory)
			if name := path.Base(file.Path); !slices.Contains(fileNames, name) {
				fileNames = append(fileNames, name)
			}
		}
	}
	return directoryNames, fileNames
}

// IsConfigFile reports whether filePath is a package manager's configuration
// file, either by its name or because this process's environment variables move
// one there. Manifests such as pyproject.toml are not configuration files.
func (s *Set) IsConfigFile(filePath string) bool {
	filePath = NormalizePath(filePath)
	for _, manager := range s.managers {
		for _, file := range manager.Files {
			if parent, ok := strings.CutSuffix(filePath, file.Path); ok && file.Roles&ConfigFile != 0 && strings.HasSuffix(parent, "/") {
				return true
			}
		}
	}
	user, _ := GetCurrentUser() // The environment variables apply even without a home directory.
	return slices.ContainsFunc(s.managers, func(manager *PackageManager) bool {
		return manager.LocateConfigFiles != nil &&
			slices.ContainsFunc(manager.LocateConfigFiles(user), func(located string) bool { return NormalizePath(located) == filePath })
	})
}

// NormalizePath returns filePath in a form for suffix comparison: clean,
// slash-separated, prefixed with a slash, and in lower case because macOS and
// Windows ignore case.
func NormalizePath(filePath string) string {
	return "/" + strings.ToLower(filepath.ToSlash(filepath.Clean(strings.ReplaceAll(filePath, `\`, "/"))))
}

// PathExists reports whether filePath exists, following symbolic links.
func PathExists(filePath string) bool {
	_, err := os.Stat(filePath)
	return err == nil
}
