package ecosystem

// SandboxProfile describes what `offing run` exposes and forwards for an ecosystem's tools. The files
// to hide or write-protect come from PackageManager.Files.
type SandboxProfile struct {
	// ToolchainMarkers are paths relative to a prefix. A prefix that contains one is a toolchain and is exposed in full.
	ToolchainMarkers []string
	// ToolchainRoots are the directories of version managers. They are exposed read-only.
	ToolchainRoots []ToolchainRoot
	// InheritedVariables are the names of host environment variables that the sandbox inherits.
	InheritedVariables []string
	// Variables are default NAME=value pairs. "$HOME" in a value is replaced by the sandbox's home directory.
	Variables []string
	// HomeFiles has the content of read-only files, by path relative to the sandbox's home directory.
	HomeFiles map[string]string
	// HomeBinDirs are directories relative to the sandbox's home directory. They are appended to PATH.
	HomeBinDirs []string

	// QueryPathPrefixes are the path prefixes, relative to the ecosystem's mount, at which POST is a read-only
	// query. Everywhere else the gateway forwards only GET and HEAD.
	QueryPathPrefixes []string
	// IsRootPath reports whether a path outside the ecosystem's mount, without the leading slash, also belongs
	// to the ecosystem. It may be nil.
	IsRootPath func(path string) bool
}

// ToolchainRoot is a directory that a tool locates through an environment variable. The sandbox has a different
// home directory, so it always sets the variable.
type ToolchainRoot struct {
	Variable string
	// HomeDir and DataDir give the default location, relative to the user's home directory or to XDG_DATA_HOME.
	// At most one is set.
	HomeDir, DataDir string
}
