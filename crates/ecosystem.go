package crates

import (
	"strings"

	"offing/internal/ecosystem"
)

// New returns the crates ecosystem, whose client is cargo.
func New() *ecosystem.Ecosystem {
	return &ecosystem.Ecosystem{
		Descriptor:          Protocol,
		NewConfig:           registryProtocol.NewConfig,
		ListPublicHosts:     func() []string { return ecosystem.ListDefaultRegistryHosts(Protocol.PURLType) },
		Redirect:            redirect,
		IsArtifactPath:      isArtifactPath,
		Hook:                hookFacts,
		Sandbox:             sandboxProfile,
		PackageManagers:     []*ecosystem.PackageManager{newCargo()},
		ManifestFiles:       []string{"Cargo.toml"},
		FindUpdater:         findUpdater,
		LockfileFormats:     newLockfileFormats(),
		InstallMarkers:      []string{".cargo-checksum.json"}, // A vendored crate has this file.
		InstallScriptCaveat: "the index does not say whether a crate has a build script",
	}
}

// isArtifactPath matches FILE.crate and crates/NAME/VERSION/download.
func isArtifactPath(urlPath string) bool {
	segments := strings.Split(urlPath, "/")
	tail := segments[max(0, len(segments)-4):]
	return strings.HasSuffix(urlPath, ".crate") || len(tail) == 4 && tail[0] == "crates" && tail[3] == "download"
}
