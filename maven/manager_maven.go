package maven

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/internal/lib/configfile"
	"offing/internal/lib/textfile"
	"offing/internal/lib/xmltree"
)

const (
	settingsPath = ".m2/settings.xml"
	// defaultRepositoryID is the ID of the public repository in every POM.
	defaultRepositoryID = "central"
	// allRemoteRepositories excludes the repositories on loopback and on disk, which the mirror cannot reach.
	allRemoteRepositories = "external:*"
)

func newMaven() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name: "mvn",
		Files: []ecosystem.File{
			{Path: settingsPath, Roles: ecosystem.ConfigFile | ecosystem.HomeCredentials, Directory: "m2"},
			{Path: ".m2/settings-security.xml", Roles: ecosystem.HomeCredentials},
			{Path: ".mavenrc", Roles: ecosystem.ConfigFile},
		},
		Configurer: &ecosystem.Configurer{
			Executables:       []string{"mvn", "java"}, // A project's mvnw needs only Java.
			BuildUserEdits:    buildMavenEdits,
			BuildProjectEdits: newProjectNoteBuilder("Maven", pomName),
			BuildSnippets:     newSnippetBuilder(settingsPath, buildMavenEdits),
		},
		Inspector: &ecosystem.Inspector{
			Executables: []string{"mvn"}, BuildRegistryURL: buildRepositoryURL, InspectClient: inspectMaven, ConfigHint: "~/" + settingsPath,
		},
	}
}

func buildRepositoryURL(endpoint ecosystem.Endpoint) string {
	return endpoint.BuildURL(Protocol.ID + "/")
}

// newProjectNoteBuilder returns the Configurer.BuildProjectEdits of a program that has only user-level configuration.
func newProjectNoteBuilder(program string, buildFiles ...string) func(ecosystem.User, ecosystem.Project, ecosystem.Endpoint) ([]ecosystem.ConfigEdit, string) {
	return func(_ ecosystem.User, project ecosystem.Project, _ ecosystem.Endpoint) ([]ecosystem.ConfigEdit, string) {
		if !project.HasAnyFile(buildFiles...) {
			return nil, ""
		}
		return nil, program + ` takes its mirror from the user's configuration; run "offing setup" without --project.`
	}
}

// newSnippetBuilder returns a Configurer.BuildSnippets whose command writes the file at path, below the home directory.
func newSnippetBuilder(path string, buildEdits func(ecosystem.User, ecosystem.Endpoint) []ecosystem.ConfigEdit) func(ecosystem.Endpoint) ecosystem.Snippets {
	return func(endpoint ecosystem.Endpoint) ecosystem.Snippets {
		text := buildEdits(ecosystem.User{Getenv: func(string) string { return "" }}, endpoint)[0].RenderFile()
		return ecosystem.Snippets{System: fmt.Sprintf("mkdir -p ~/%s && cat > ~/%s <<'EOF'\n%sEOF\n", filepath.ToSlash(filepath.Dir(path)), path, text)}
	}
}

func buildMavenEdits(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
	newSetting := func(element, id, name, value string) configfile.Setting {
		setting := configfile.NewStringSetting(value, "settings", element+"s", element, configfile.SelectItem(id), name)
		setting.First = true // Maven uses the first mirror whose pattern matches.
		return setting
	}
	path := filepath.Join(user.Home, settingsPath)
	settings := []configfile.Setting{
		newSetting("mirror", ecosystem.RegistryName, "mirrorOf", allRemoteRepositories),
		newSetting("mirror", ecosystem.RegistryName, "url", buildRepositoryURL(endpoint)),
	}
	// A mirror of exactly the public repository outranks every pattern, so it is disabled until setup is undone.
	const disabled = "!" + defaultRepositoryID
	if user.HasFile(path) {
		root, _ := loadSettings(path) // Setup reports an invalid file when it plans the edits.
		for _, mirror := range root.FindAll("mirrors", "mirror") {
			if id, pattern := mirror.GetText("id"), mirror.GetText("mirrorOf"); id != "" && id != ecosystem.RegistryName && (pattern == defaultRepositoryID || pattern == disabled) {
				settings = append(settings, newSetting("mirror", id, "mirrorOf", disabled))
			}
		}
	}
	if endpoint.Token != "" {
		settings = append(settings, newSetting("server", ecosystem.RegistryName, "username", ecosystem.RegistryName),
			newSetting("server", ecosystem.RegistryName, "password", endpoint.Token))
	}
	return ecosystem.NewConfigEdits(path, configfile.XML, settings...)
}

// loadSettings returns the root element of a settings file, or nil if the file does not exist.
func loadSettings(path string) (*xmltree.Element, error) {
	if !ecosystem.PathExists(path) {
		return nil, nil
	}
	text, err := textfile.DecodeText(ecosystem.ReadRegularFile(path))
	var root *xmltree.Element
	if err == nil {
		root, err = parseDocument(text, "settings")
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return root, nil
}

// selectMirror returns the URL of the mirror that Maven uses for the HTTPS repository with repositoryID, or "".
func selectMirror(mirrors []*xmltree.Element, repositoryID string) string {
	i := slices.IndexFunc(mirrors, func(mirror *xmltree.Element) bool { return mirror.GetText("mirrorOf") == repositoryID })
	if i < 0 {
		i = slices.IndexFunc(mirrors, func(mirror *xmltree.Element) bool {
			patterns := strings.Split(mirror.GetText("mirrorOf"), ",")
			return !slices.Contains(patterns, "!"+repositoryID) &&
				slices.ContainsFunc(patterns, func(p string) bool { return p == repositoryID || p == "*" || p == allRemoteRepositories })
		})
	}
	if i < 0 {
		return ""
	}
	return mirrors[i].GetText("url")
}

// inspectMaven reads the settings files, because Maven needs a plugin from the network to print its effective settings.
func inspectMaven(_ context.Context, mvn ecosystem.CommandRunner) (result ecosystem.Inspection, err error) {
	userPath := filepath.Join(mvn.User.Home, settingsPath)
	args := strings.Fields(mvn.User.Getenv("MAVEN_ARGS") + " " + string(ecosystem.ReadRegularFile(filepath.Join(mvn.Dir, ".mvn", "maven.config"))))
	if option := findSettingsOption(args); option != "" {
		if userPath = option; !filepath.IsAbs(option) {
			userPath = filepath.Join(mvn.Dir, option)
		}
	}
	paths := []string{userPath}
	if executable, err := exec.LookPath(mvn.Executable); err == nil {
		executable, _ = configfile.ResolveSymlinks(executable)
		paths = append(paths, filepath.Join(executable, "..", "..", "conf", "settings.xml"))
	}
	var mirrors []*xmltree.Element
	localRepository := ""
	for _, path := range paths {
		root, err := loadSettings(path)
		if err != nil {
			return result, err
		}
		mirrors, localRepository = append(mirrors, root.FindAll("mirrors", "mirror")...), cmp.Or(localRepository, root.GetText("localRepository"))
	}
	expandVariables := func(text string) string {
		return os.Expand(text, func(name string) string {
			if name == "user.home" {
				return mvn.User.Home
			}
			return mvn.User.Getenv(strings.TrimPrefix(name, "env."))
		})
	}
	result.DefaultRegistry = expandVariables(selectMirror(mirrors, defaultRepositoryID))
	for _, mirror := range mirrors {
		for id := range strings.SplitSeq(mirror.GetText("mirrorOf"), ",") {
			// A further repository of the mirror is below the default one.
			mirrorURL := expandVariables(selectMirror(mirrors, id))
			if !strings.ContainsAny(id, "!*") && id != defaultRepositoryID && !lockfile.HasURLPrefix(mirrorURL, result.DefaultRegistry) {
				result.ExtraRegistries = append(result.ExtraRegistries, ecosystem.RegistrySetting{Name: "the mirror of " + id, URL: mirrorURL})
			}
		}
	}
	if result.DefaultRegistry != "" && selectMirror(mirrors, ecosystem.ProbePackageName) == "" {
		result.Problems = append(result.Problems, ecosystem.ConfigProblem{
			Description: "the repositories that POMs declare bypass the mirror", Fix: fmt.Sprintf("Set <mirrorOf> to %s in %s.", allRemoteRepositories, userPath),
		})
	}
	result.ListCachedPackages = func(ctx context.Context) ([]ecosystem.CachedPackage, error) {
		return listLocalRepository(ctx, cmp.Or(expandVariables(localRepository), filepath.Join(mvn.User.Home, ".m2", "repository")))
	}
	return result, nil
}

// listLocalRepository returns the versions of which Maven has downloaded a file other than a graph file. Maven records
// each file in a line FILE>REPOSITORY=, with no repository for one that was built locally.
func listLocalRepository(ctx context.Context, dir string) (packages []ecosystem.CachedPackage, err error) {
	err = fs.WalkDir(os.DirFS(dir), ".", func(path string, _ fs.DirEntry, _ error) error {
		versionPath, isRecord := strings.CutSuffix(path, "/_remote.repositories")
		if !isRecord {
			return ctx.Err()
		}
		directory, version, _ := strings.CutLast(versionPath, "/")
		name, isValid := formatName(directory)
		for line := range strings.Lines(string(ecosystem.ReadCacheFile(dir, path))) {
			if file, repository, ok := strings.Cut(line, ">"); ok && isValid && !strings.HasPrefix(repository, "=") && !isGraphFile(file) && !isSnapshot(version) {
				packages = append(packages, ecosystem.NewCachedPackage(Protocol.ID, name, version, []string{filepath.Join(dir, versionPath)}))
				break
			}
		}
		return nil
	})
	return packages, err
}
