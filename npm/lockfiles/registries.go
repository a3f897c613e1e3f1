package lockfiles

import (
	"cmp"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"go.yaml.in/yaml/v4"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
)

// defaultScope is the key of the default registry in a registryRoutes.
const defaultScope = "@"

// registryRoutes maps "@SCOPE", defaultScope or pnpm's "PREFIX:" to a registry's URL.
type registryRoutes map[string]string

// withConfiguredRegistries extends parseFile to set the Sources of each entry that records no URL. pnpm and Yarn Berry
// record none for a private scope, so only their configuration shows that its names are private.
func withConfiguredRegistries(parseFile func(*lockfile.Reader) error) func(*lockfile.Reader) error {
	return func(r *lockfile.Reader) error {
		if err := parseFile(r); err != nil {
			return err
		}
		routes := loadRegistryRoutes(r)
		for i := range r.Entries {
			e := &r.Entries[i]
			if e.SkipReason != "" || e.URL != "" {
				continue
			}
			key, _, _ := strings.Cut(e.Spec.Name, "/")
			if len(e.Sources) > 0 {
				key = e.Sources[0]
			} else if routes[key] == "" {
				key = defaultScope
			}
			if registryURL := routes[key]; registryURL != "" {
				e.Sources = []string{registryURL}
			}
		}
		return nil
	}
}

// loadRegistryRoutes reads the user's configuration, and then that of each directory from the root down to the
// lockfile's. It takes the default registry only from the lockfile's directory, because any other is not specific to the project.
func loadRegistryRoutes(r *lockfile.Reader) registryRoutes {
	routes := registryRoutes{"npmjs:": r.Format.Descriptor.GetDefaultUpstream()}
	user, _ := ecosystem.GetCurrentUser() // The environment variables apply even without a home directory.
	routes.readFiles(r, user.Home)
	routes.readNpmrc(openConfigFile(r, GetUserNpmrcPath(user)))
	routes.readYAML(openConfigFile(r, filepath.Join(GetPnpmConfigDir(user), "config.yaml")))
	routes.readNpmrc(openConfigFile(r, filepath.Join(GetPnpmConfigDir(user), "auth.ini")))
	for _, envVar := range os.Environ() {
		name, value, _ := strings.Cut(envVar, "=")
		routes.addNpmSetting(strings.TrimPrefix(strings.ToLower(name), "npm_config_"), value)
	}
	var readDirectory func(dir string)
	readDirectory = func(dir string) {
		if parent := filepath.Dir(dir); parent != dir {
			readDirectory(parent)
		}
		delete(routes, defaultScope)
		if dir != filepath.Clean(user.Home) {
			routes.readFiles(r, dir)
		}
	}
	dir, _ := filepath.Abs(filepath.Dir(r.Path)) // The lockfile has been read, so the working directory exists.
	readDirectory(dir)
	return routes
}

// openConfigFile returns a Reader without text if path is unreadable, in which case no package manager uses it either.
func openConfigFile(r *lockfile.Reader, path string) *lockfile.Reader {
	file, _ := r.OpenRelatedFile(path)
	return file
}

func (routes registryRoutes) readFiles(r *lockfile.Reader, dir string) {
	routes.readNpmrc(openConfigFile(r, filepath.Join(dir, ".yarnrc")))
	routes.readNpmrc(openConfigFile(r, filepath.Join(dir, ".npmrc")))
	routes.readYAML(openConfigFile(r, filepath.Join(dir, ".yarnrc.yml")))
	routes.readYAML(openConfigFile(r, filepath.Join(dir, "pnpm-workspace.yaml")))
}

// readNpmrc reads lines of the form NAME=VALUE, or NAME VALUE as in .yarnrc.
func (routes registryRoutes) readNpmrc(file *lockfile.Reader) {
	for line := range strings.Lines(string(file.Text)) {
		if words := strings.FieldsFunc(line, func(c rune) bool { return c <= ' ' || strings.ContainsRune(`="'`, c) }); len(words) > 1 {
			routes.addNpmSetting(words[0], words[1])
		}
	}
}

func (routes registryRoutes) addNpmSetting(name, value string) {
	if scope, ok := strings.CutSuffix(name, ":registry"); ok && strings.HasPrefix(scope, "@") {
		routes[scope] = value
	} else if name == "registry" {
		routes[defaultScope] = value
	}
}

// readYAML reads the settings of Yarn Berry and of pnpm.
func (routes registryRoutes) readYAML(file *lockfile.Reader) {
	var document yaml.Node
	if file.CheckYAMLNodeCount() != nil || yaml.Unmarshal(file.Text, &document) != nil || len(document.Content) == 0 {
		return
	}
	for name, setting := range iterateMapping(document.Content[0]) {
		switch name.Value {
		case "registry", "npmRegistryServer":
			routes[defaultScope] = setting.Value
		case "npmScopes":
			for scope, settings := range iterateMapping(setting) {
				if server := getMappingValue(settings, "npmRegistryServer"); server.Value != "" || settings.Kind == yaml.AliasNode {
					routes["@"+scope.Value] = server.Value + settings.Value // The name of an alias counts as another registry.
				}
			}
		case "namedRegistries":
			for prefix, registryURL := range iterateMapping(setting) {
				routes[prefix.Value+":"] = registryURL.Value
			}
		case "registries":
			routes.addPnpmRegistries(setting)
		}
	}
}

// addPnpmRegistries reads a mapping from scopes to URLs, or from URLs to their scopes and prefixes.
func (routes registryRoutes) addPnpmRegistries(registries *yaml.Node) {
	for key, value := range iterateMapping(registries) {
		switch {
		case key.Value == "default":
			routes[defaultScope] = value.Value
		case strings.HasPrefix(key.Value, "@"):
			routes[key.Value] = value.Value
		}
		for _, scope := range getMappingValue(value, "scopes").Content {
			routes[scope.Value] = key.Value
		}
		prefixes := getMappingValue(value, "prefix")
		for _, prefix := range append([]*yaml.Node{prefixes}, prefixes.Content...) {
			routes[prefix.Value+":"] = key.Value
		}
	}
}

// GetUserNpmrcPath returns the path of user's .npmrc.
func GetUserNpmrcPath(user ecosystem.User) string {
	return cmp.Or(user.Getenv("NPM_CONFIG_USERCONFIG"), user.Getenv("npm_config_userconfig"), filepath.Join(user.Home, ".npmrc"))
}

// GetPnpmConfigDir returns the directory of user's global pnpm configuration.
func GetPnpmConfigDir(user ecosystem.User) string {
	switch {
	case user.Getenv("PNPM_CONFIG_HOME") != "":
		return user.Getenv("PNPM_CONFIG_HOME")
	case user.Getenv("XDG_CONFIG_HOME") != "":
		return filepath.Join(user.Getenv("XDG_CONFIG_HOME"), "pnpm")
	case runtime.GOOS == "windows":
		return filepath.Join(user.ResolvePath("LOCALAPPDATA", "AppData/Local"), "pnpm", "config")
	case runtime.GOOS == "darwin":
		return filepath.Join(user.Home, "Library/Preferences/pnpm")
	}
	return filepath.Join(user.Home, ".config", "pnpm")
}
