package maven

import (
	"context"
	_ "embed"
	"path/filepath"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
)

// initScriptPath is relative to Gradle's user home.
const initScriptPath = "init.d/offing.init.gradle"

//go:embed offing.init.gradle
var initScriptTemplate string

var gradleBuildFiles = []string{"build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts"}

func newGradle() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name: "gradle",
		Files: []ecosystem.File{
			{Path: initScriptPath, Roles: ecosystem.ConfigFile},
			{Path: ".gradle/" + initScriptPath, Roles: ecosystem.HomeCredentials},
			{Path: ".gradle/init.gradle", Roles: ecosystem.ConfigFile},
			{Path: ".gradle/init.gradle.kts", Roles: ecosystem.ConfigFile},
			{Path: ".gradle/gradle.properties", Roles: ecosystem.HomeCredentials},
		},
		Configurer: &ecosystem.Configurer{
			Executables:       []string{"gradle", "java"}, // A project's gradlew needs only Java.
			BuildUserEdits:    buildGradleEdits,
			BuildProjectEdits: newProjectNoteBuilder("Gradle", gradleBuildFiles...),
			BuildSnippets:     newSnippetBuilder(".gradle/"+initScriptPath, buildGradleEdits),
		},
		Inspector: &ecosystem.Inspector{
			Executables: []string{"gradle"}, BuildRegistryURL: buildRepositoryURL, InspectClient: inspectGradle, ConfigHint: "~/.gradle/" + initScriptPath,
		},
	}
}

func getGradleHome(user ecosystem.User) string {
	return user.ResolvePath("GRADLE_USER_HOME", ".gradle")
}

// buildGradleEdits needs no escaping, because Endpoint.Validate rejects quotes and backslashes.
func buildGradleEdits(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
	script := strings.NewReplacer("{{mirrorURL}}", buildRepositoryURL(endpoint), "{{token}}", endpoint.Token, "\r", "").Replace(initScriptTemplate)
	return ecosystem.NewConfigEdits(filepath.Join(getGradleHome(user), initScriptPath), configfile.Verbatim, configfile.NewStringSetting(script, "script"))
}

// inspectGradle reads the init script, because Gradle reports its repositories only by running the project's build.
func inspectGradle(_ context.Context, gradle ecosystem.CommandRunner) (result ecosystem.Inspection, err error) {
	home := getGradleHome(gradle.User)
	_, remaining, _ := strings.Cut(string(ecosystem.ReadRegularFile(filepath.Join(home, initScriptPath))), "\ndef mirrorURL = '")
	result.DefaultRegistry, _, _ = strings.Cut(remaining, "'")
	result.ListCachedPackages = func(context.Context) ([]ecosystem.CachedPackage, error) {
		return listGradleCache(filepath.Join(home, "caches", "modules-2", "files-2.1")), nil
	}
	return result, nil
}

// listGradleCache returns the versions that have a file GROUP/ARTIFACT/VERSION/HASH/NAME other than a graph file.
func listGradleCache(dir string) (packages []ecosystem.CachedPackage) {
	previousPath := ""
	for _, file := range ecosystem.GlobCacheFiles(dir, "*/*/*/*/*") {
		segments := strings.Split(file, "/")
		if path := filepath.Join(dir, segments[0], segments[1], segments[2]); path != previousPath && !isGraphFile(file) && !isSnapshot(segments[2]) {
			previousPath, packages = path, append(packages, ecosystem.NewCachedPackage(Protocol.ID, segments[0]+":"+segments[1], segments[2], []string{path}))
		}
	}
	return packages
}
