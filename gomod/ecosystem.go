package gomod

import (
	"strings"

	"offing/internal/ecosystem"
	"offing/storage"
)

// New returns the ecosystem of Go modules, whose client is the go command.
func New() *ecosystem.Ecosystem {
	listHosts := func() []string { return []string{ecosystem.GetHostname(Protocol.GetDefaultUpstream())} }
	return &ecosystem.Ecosystem{
		Descriptor:      Protocol,
		NewConfig:       newConfig,
		ObjectFormats:   []storage.ObjectFormat{anchorFormat},
		ListPublicHosts: listHosts,
		HasSharedDomain: true,
		Redirect: &ecosystem.Redirect{
			ListHosts: listHosts,
			// The variable overrides the go command's default, which falls back to version control. It also overrides the
			// mirror's own URL in the user's configuration, to which the go command sends no token without TLS.
			ListDefaultVariables: func() []string { return []string{"GOPROXY=" + strings.TrimSuffix(Protocol.GetDefaultUpstream(), "/")} },
		},
		IsArtifactPath:  isArtifactPath,
		Hook:            hookFacts,
		Sandbox:         ecosystem.SandboxProfile{InheritedVariables: []string{"GONOSUMDB", "GOSUMDB", "GOTOOLCHAIN"}, HomeBinDirs: []string{"go/bin"}},
		PackageManagers: []*ecosystem.PackageManager{newGoCommand()},
		ManifestFiles:   []string{"go.mod", "go.work"},
		LockfileFormats: newLockfileFormats(),
	}
}

// isArtifactPath matches MODULE/@v/VERSION.zip.
func isArtifactPath(urlPath string) bool {
	return strings.Contains(urlPath, "/@v/") && strings.HasSuffix(urlPath, zipSuffix)
}
