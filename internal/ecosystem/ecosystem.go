// Package ecosystem defines the descriptor through which one package ecosystem
// plugs into Offing: its registry protocol, package managers and lockfile
// formats. The server, the client commands, the hook and the sandbox all work on
// a Set of these descriptors and name no ecosystem themselves.
package ecosystem

import (
	"errors"
	"fmt"
	"net/url"

	"github.com/git-pkgs/purl"

	"offing/internal/ecosystem/lockfile"
	"offing/registry"
	"offing/storage"
)

// Ecosystem describes one package ecosystem. It is immutable after NewSet, and
// its functions are safe for concurrent use.
type Ecosystem struct {
	// Descriptor has the ecosystem's ID, name rules and version rules.
	Descriptor *registry.Descriptor
	// NewConfig returns the ecosystem's configuration section with its defaults. The section builds the Backend.
	NewConfig func() BackendConfig

	// ObjectFormats describe the ecosystem's own objects in the store, for "offing cache verify". Most have none.
	ObjectFormats []storage.ObjectFormat

	// ListPublicHosts returns the hosts of the public registry's index and
	// files. The hook and the egress proxy deny each host's whole domain.
	ListPublicHosts func() []string
	// HasSharedDomain limits that denial to the hosts themselves, because their domain also has unrelated sites.
	HasSharedDomain bool
	// Redirect answers requests for the public registry from the mirror. It may be nil only if the ecosystem has no
	// lockfiles; the sandbox then configures its package managers with the gateway's URL.
	Redirect *Redirect
	// IsArtifactPath reports whether urlPath, which is clean, absolute and in
	// lower case, has the shape of a package file's path on any host.
	IsArtifactPath func(urlPath string) bool

	// PackageManagers are the clients of the registry, in reporting order.
	PackageManagers []*PackageManager
	// ManifestFiles are the file names that mark a project's root directory.
	ManifestFiles []string
	// LockfileFormats is empty if the ecosystem has no lockfiles.
	LockfileFormats []*lockfile.Format
	// FindUpdater returns the Updater with which "offing check --fix" changes file. If it is nil or returns nil, the
	// command prints the edits for the user to make.
	FindUpdater func(file *lockfile.File) *Updater
	// InstallDirectories are the names of directories that hold installed
	// packages, and InstallMarkers the names of files that mark such a
	// directory. The search for lockfiles skips both.
	InstallDirectories, InstallMarkers []string

	// Hook has the commands and variables that select a registry, for "offing hook".
	Hook HookFacts
	// Sandbox has the toolchain paths, variables and gateway paths for "offing run". Its zero value grants nothing.
	Sandbox SandboxProfile

	// InstallScriptCaveat explains why the index cannot show whether a version
	// has an install script. It is empty if the index can.
	InstallScriptCaveat string
}

// validateFields rejects a descriptor whose missing field would disable a protection silently.
func (e *Ecosystem) validateFields() error {
	switch {
	case e.NewConfig == nil:
		return errors.New("NewConfig is required")
	case e.ListPublicHosts == nil:
		return errors.New("ListPublicHosts is required")
	case e.Redirect != nil && e.Redirect.ListHosts == nil:
		return errors.New("the field ListHosts of Redirect is required")
	case e.IsArtifactPath == nil:
		return errors.New("IsArtifactPath is required")
	case e.Hook.Executables == "" || e.Hook.AnalyzeCommand == nil || e.Hook.ClassifyVariable == nil:
		return errors.New("the fields Executables, AnalyzeCommand and ClassifyVariable of Hook are required")
	case len(e.PackageManagers) == 0:
		return errors.New("PackageManagers is required")
	}
	for _, manager := range e.PackageManagers {
		if err := manager.validateFields(); err != nil {
			return fmt.Errorf("package manager %q: %w", manager.Name, err)
		}
	}
	for _, format := range e.LockfileFormats {
		if format.Descriptor != e.Descriptor || len(format.FileNames) == 0 {
			return fmt.Errorf("lockfile format %q: FileNames and the ecosystem's Descriptor are required", format.FileNames)
		}
	}
	return nil
}

// ListDefaultRegistryHosts returns the host of the default registry for
// purlType, or nil if the package URL type table has none.
func ListDefaultRegistryHosts(purlType string) []string {
	if host := GetHostname(purl.DefaultRegistry(purlType)); host != "" {
		return []string{host}
	}
	return nil
}

// GetHostname returns the host of rawURL without its port, or "" if rawURL does not parse.
func GetHostname(rawURL string) string {
	u, err := url.Parse(rawURL)
	if err != nil {
		return ""
	}
	return u.Hostname()
}
