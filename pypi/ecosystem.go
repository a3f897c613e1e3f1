package pypi

import (
	"path"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/pypi/lockfiles"
)

// New returns the PyPI ecosystem, whose clients are pip, uv and Poetry.
func New() *ecosystem.Ecosystem {
	return &ecosystem.Ecosystem{
		Descriptor:         Protocol,
		NewConfig:          registryProtocol.NewConfig,
		ListPublicHosts:    func() []string { return ecosystem.ListDefaultRegistryHosts(Protocol.PURLType) },
		Redirect:           redirect,
		IsArtifactPath:     isArtifactPath,
		Hook:               hookFacts,
		Sandbox:            sandboxProfile,
		PackageManagers:    []*ecosystem.PackageManager{newPip(), newUV(), newPoetry(), newPDM()},
		ManifestFiles:      []string{"pyproject.toml", "requirements.txt"},
		FindUpdater:        findUpdater,
		LockfileFormats:    lockfiles.NewFormats(Protocol),
		InstallDirectories: []string{"site-packages"},
		InstallMarkers:     []string{"pyvenv.cfg"},
	}
}

// isArtifactPath matches packages/AB/CD/DIGEST/FILE and packages/source/N/NAME/FILE.
func isArtifactPath(urlPath string) bool {
	segments := strings.Split(urlPath, "/")
	tail := segments[max(0, len(segments)-5):]
	return len(tail) == 5 && tail[0] == "packages" && (len(tail[1]) == 2 && len(tail[2]) == 2 || len(tail[2]) == 1) &&
		slices.Contains([]string{".whl", ".gz", ".zip", ".bz2", ".egg"}, path.Ext(urlPath))
}
