package npm

import (
	"path"
	"strings"

	"offing/internal/ecosystem"
	"offing/npm/lockfiles"
)

// New returns the npm ecosystem, whose clients are npm, pnpm, Yarn and Bun.
func New() *ecosystem.Ecosystem {
	return &ecosystem.Ecosystem{
		Descriptor:         Protocol,
		NewConfig:          registryProtocol.NewConfig,
		ListPublicHosts:    func() []string { return ecosystem.ListDefaultRegistryHosts(Protocol.PURLType) },
		Redirect:           redirect,
		IsArtifactPath:     isArtifactPath,
		Hook:               hookFacts,
		Sandbox:            sandboxProfile,
		PackageManagers:    []*ecosystem.PackageManager{newNpm(), newPnpm(), newYarnClassic(), newYarnBerry(), newBun(), newCorepack(), newDeno()},
		ManifestFiles:      []string{"package.json"},
		FindUpdater:        findUpdater,
		LockfileFormats:    lockfiles.NewFormats(Protocol),
		InstallDirectories: []string{"node_modules", ".yarn", ".pnpm-store"},
	}
}

// isArtifactPath matches NAME/-/NAME-VERSION.tgz.
func isArtifactPath(urlPath string) bool {
	return strings.HasSuffix(urlPath, ".tgz") && path.Base(path.Dir(urlPath)) == "-"
}
