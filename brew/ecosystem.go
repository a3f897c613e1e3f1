package brew

import (
	"strings"

	"offing/internal/ecosystem"
)

// New returns the Homebrew ecosystem.
func New() *ecosystem.Ecosystem {
	return &ecosystem.Ecosystem{
		Descriptor:      Protocol,
		NewConfig:       newConfig,
		ListPublicHosts: func() []string { return ecosystem.ListDefaultRegistryHosts(Protocol.PURLType) },
		IsArtifactPath:  isArtifactPath,
		ObjectFormats:   objectFormats,
		Hook:            hookFacts,
		Sandbox:         sandboxProfile,
		PackageManagers: []*ecosystem.PackageManager{newHomebrew()},
	}
}

// isArtifactPath matches a bottle or its manifest: /v2/homebrew/TAP/NAME/...
func isArtifactPath(urlPath string) bool {
	imagePath, ok := strings.CutPrefix(urlPath, "/v2/homebrew/")
	return ok && strings.Contains(imagePath, "/")
}
