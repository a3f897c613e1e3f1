package maven

import (
	"slices"

	"offing/internal/ecosystem"
)

// New returns the Maven ecosystem, whose clients are Maven and Gradle.
func New() *ecosystem.Ecosystem {
	listHosts := func() []string { return ecosystem.ListDefaultRegistryHosts(Protocol.PURLType) }
	return &ecosystem.Ecosystem{
		Descriptor:      Protocol,
		NewConfig:       newConfig,
		ListPublicHosts: listHosts,
		HasSharedDomain: true,
		Redirect: &ecosystem.Redirect{
			ListHosts:        listHosts,
			KeepsConfigFiles: true,
			JavaVariables:    []string{"MAVEN_OPTS", "GRADLE_OPTS"},
			JavaOptions: []string{
				// Maven otherwise ignores Java's proxy properties. The second name is that of Maven 3.9.
				"-Daether.transport.apache.useSystemProperties=true", "-Daether.connector.http.useSystemProperties=true",
				// Each session has its own trust store, so no later session can use its Gradle daemon.
				"-Dorg.gradle.daemon.idletimeout=600000",
			},
		},
		IsArtifactPath:      isArtifactPath,
		Hook:                hookFacts,
		Sandbox:             ecosystem.SandboxProfile{ToolchainMarkers: []string{"bin/m2.conf", "init.d/readme.txt"}},
		PackageManagers:     []*ecosystem.PackageManager{newMaven(), newGradle()},
		ManifestFiles:       slices.Concat([]string{pomName}, gradleBuildFiles),
		LockfileFormats:     newLockfileFormats(),
		InstallScriptCaveat: "a plugin or an annotation processor runs during a build, and a POM does not say whether a library is one",
	}
}
