package ecosystem

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"offing/internal/lib/configfile"
)

// User is the account whose package managers are configured or inspected.
type User struct {
	// Home is the home directory. If it is empty, the user has no existing
	// files, and all paths are relative to a home directory that is yet to be created.
	Home string
	// Getenv returns the value of one of the user's environment variables.
	Getenv func(name string) string
	// HasExecutable reports whether a program is on the user's PATH.
	HasExecutable func(name string) bool
}

// GetCurrentUser returns the user of this process. If the home directory is
// unknown, it returns a usable User with an empty Home as well as the error.
func GetCurrentUser() (User, error) {
	home, err := os.UserHomeDir()
	return User{Home: home, Getenv: os.Getenv, HasExecutable: func(name string) bool {
		_, err := exec.LookPath(name)
		return err == nil
	}}, err
}

// ResolvePath returns the value of envVar, or defaultPath below the home directory if the variable is empty.
func (u User) ResolvePath(envVar, defaultPath string) string {
	return cmp.Or(u.Getenv(envVar), filepath.Join(u.Home, defaultPath))
}

// GetConfigDir returns %APPDATA% on Windows and $XDG_CONFIG_HOME elsewhere, with their defaults.
func (u User) GetConfigDir() string {
	if runtime.GOOS == "windows" {
		return u.ResolvePath("APPDATA", "AppData/Roaming")
	}
	return u.ResolvePath("XDG_CONFIG_HOME", ".config")
}

// HasFile reports whether path exists. It is always false if Home is empty.
func (u User) HasFile(path string) bool { return u.Home != "" && PathExists(path) }

// ReadConfig parses the user's configuration file at path. It returns an empty
// document if the file is missing or invalid; setup reports an invalid file
// when it plans the edits to it.
func (u User) ReadConfig(path string, format configfile.Format) *configfile.Document {
	if u.Home != "" {
		if document, _, err := configfile.LoadDocument(path, format); err == nil {
			return document
		}
	}
	document, _ := configfile.ParseDocument(format, nil) // Empty input is valid in every format.
	return document
}
