package integration

import (
	"cmp"
	"os"
	"path/filepath"
	"runtime"
	"strings"
)

// Scope selects the configuration in which the hook is registered.
type Scope uint8

const (
	// UserScope is the configuration in the user's home directory.
	UserScope Scope = iota
	// ManagedScope is the machine-wide configuration, which no user or project can override.
	ManagedScope
)

// Machine locates the agents' configuration directories and Offing's install records.
type Machine struct {
	Home string
	// Root, if not empty, is prepended to every machine-wide path, for example while building an image.
	Root string
	// Dirs overrides the default user configuration directory of an agent.
	Dirs map[Agent]string
	// InSandbox is true in `offing run`, where the managed files are those of BuildManagedFiles.
	InSandbox bool
}

// NewMachine returns the Machine of the user whose home directory is home. Each agent's ConfigDirVariable applies
// only if that is the current user.
func NewMachine(home string) Machine {
	m := Machine{Home: home, Dirs: map[Agent]string{}, InSandbox: os.Getenv("OFFING_RUN") != ""}
	if currentHome, err := os.UserHomeDir(); err != nil || currentHome != home {
		return m
	}
	for _, agent := range CodingAgents {
		value := os.Getenv(agent.ConfigDirVariable)
		if dir, err := filepath.Abs(value); err == nil && value != "" {
			// Codex resolves symlinks in this path, which is part of the key of its trust entries.
			resolved, _ := filepath.EvalSymlinks(dir)
			m.Dirs[agent.Name] = cmp.Or(resolved, dir)
		}
	}
	return m
}

func (m Machine) getConfigDir(scope Scope, agent *CodingAgent) string {
	if scope == UserScope {
		return cmp.Or(m.Dirs[agent.Name], filepath.Join(m.Home, agent.ConfigDir))
	}
	return m.prependRoot(agent.managedDirs.getCurrent())
}

func (m Machine) prependRoot(path string) string {
	if m.Root == "" {
		return path
	}
	return filepath.Join(m.Root, path[len(filepath.VolumeName(path)):])
}

// GetStateDir returns the directory of Offing's state files for scope. It ignores environment variables, so that a
// service and an interactive shell use the same directory.
func (m Machine) GetStateDir(scope Scope) string {
	switch {
	case scope == UserScope:
		return filepath.Join(m.Home, ".local", "state", "offing")
	case runtime.GOOS == "windows":
		return m.prependRoot(`C:\ProgramData\offing`)
	}
	return m.prependRoot("/var/lib/offing-hook")
}

// IsConfigFile reports whether a change to path could disable or bypass the hook, for any user or project. It does no
// I/O, and ignores case as macOS and Windows do.
func IsConfigFile(path string) bool {
	normalize := func(path string) string { return strings.ToLower(strings.ReplaceAll(filepath.Clean(path), `\`, "/")) }
	path = normalize(path)
	parts := strings.Split("//"+path, "/")
	grandparent, parent, name := parts[len(parts)-3], parts[len(parts)-2], parts[len(parts)-1]
	for _, agent := range CodingAgents {
		dir := os.Getenv(agent.ConfigDirVariable)
		if agent.matchConfigFile(grandparent, parent, name) ||
			dir != "" && path == normalize(filepath.Join(dir, name)) && agent.matchConfigFile(grandparent, agent.ConfigDir, name) {
			return true
		}
	}
	return name == recordFileName && (parent == "offing" || parent == "offing-hook")
}
