package npm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"offing/internal/lib/textfile"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
)

func newBun() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name: "bun",
		Files: []ecosystem.File{
			{Path: "bunfig.toml", Roles: ecosystem.ConfigFile | ecosystem.ProjectFile},
			{Path: ".bunfig.toml", Roles: ecosystem.ConfigFile},
		},
		Configurer: &ecosystem.Configurer{
			Executables: []string{"bun"},
			BuildUserEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				return buildBunfigEdits(user, filepath.Join(user.ResolvePath("XDG_CONFIG_HOME", ""), ".bunfig.toml"), endpoint)
			},
			BuildProjectEdits: func(user ecosystem.User, project ecosystem.Project, endpoint ecosystem.Endpoint) ([]ecosystem.ConfigEdit, string) {
				if !project.HasAnyFile("package.json") || !project.HasAnyFile("bunfig.toml", "bun.lock", "bun.lockb") {
					return nil, ""
				}
				return buildBunfigEdits(user, project.GetPath("bunfig.toml"), endpoint), ""
			},
			BuildEnvVars: func(endpoint ecosystem.Endpoint) []string {
				return []string{"BUN_CONFIG_REGISTRY=" + buildRegistryURL(endpoint)}
			},
		},
		Inspector: newInspector("bun", inspectBun, ".npmrc or bunfig.toml", "NPM_CONFIG_", "BUN_CONFIG_"),
	}
}

// buildBunfigEdits replaces all of install.registry, so that Bun does not send
// the previous registry's credentials to the mirror.
func buildBunfigEdits(user ecosystem.User, path string, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
	registryURL := buildRegistryURL(endpoint)
	setting := configfile.NewStringSetting(registryURL, "install", "registry")
	document := user.ReadConfig(path, configfile.TOML)
	if document.ApplySetting(setting) == nil {
		if endpoint.Token != "" {
			inlineTable := fmt.Sprintf("{ url = %s, token = %s }", configfile.QuoteString(registryURL), configfile.QuoteString(endpoint.Token))
			setting.Value = configfile.Value{Text: inlineTable, Literal: true}
		}
		return ecosystem.NewConfigEdits(path, configfile.TOML, setting)
	}
	// install.registry is a table with its own header, so each key is set separately.
	settings := []configfile.Setting{configfile.NewStringSetting(registryURL, "install", "registry", "url")}
	for _, name := range []string{"token", "username", "password"} {
		credential := configfile.NewStringSetting("", "install", "registry", name)
		if name == "token" {
			credential.Value.Text = endpoint.Token
		}
		if _, exists := document.GetValue(credential.Key); exists || credential.Value.Text != "" {
			settings = append(settings, credential)
		}
	}
	return ecosystem.NewConfigEdits(path, configfile.TOML, settings...)
}

// inspectBun observes Bun's requests, because Bun has no command that prints its configuration.
func inspectBun(ctx context.Context, bun ecosystem.CommandRunner) (result ecosystem.Inspection, err error) {
	if result.DefaultRegistry, err = captureBunRegistry(ctx, bun, ecosystem.ProbePackageName); err != nil {
		return result, err
	}
	for _, scope := range listBunScopes(bun) {
		registryURL, err := captureBunRegistry(ctx, bun, scope+"/"+ecosystem.ProbePackageName)
		if err != nil {
			return result, err
		}
		if registryURL != result.DefaultRegistry {
			result.ExtraRegistries = append(result.ExtraRegistries, ecosystem.RegistrySetting{Name: scope + ":registry", URL: registryURL})
		}
	}
	result.ListCachedPackages = func(ctx context.Context) ([]ecosystem.CachedPackage, error) {
		packages, err := bun.NewCacheLister(listBunCache, "pm", "cache")(ctx)
		if err != nil { // In some releases the command works only inside a project.
			packages = listBunCache(bun.User.ResolvePath("BUN_INSTALL_CACHE_DIR", ".bun/install/cache"))
		}
		return packages, nil
	}
	return result, nil
}

// captureBunRegistry makes Bun look up the package name through a loopback proxy that forwards
// nothing, and returns the URL of the registry that Bun requested.
func captureBunRegistry(ctx context.Context, bun ecosystem.CommandRunner, name string) (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	requestedURLs := make(chan string, 1)
	proxy := &http.Server{ReadHeaderTimeout: ecosystem.CommandTimeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		registryURL := "https://" + strings.TrimSuffix(r.Host, ":443") + ecosystem.UnknownPathSuffix
		if r.Method != http.MethodConnect {
			path := r.URL.EscapedPath()
			if strings.HasPrefix(name, "@") {
				path = path[:max(0, strings.LastIndex(path, "/@")+1)]
			}
			registryURL = "http://" + r.Host + strings.TrimSuffix(path, ecosystem.ProbePackageName)
		}
		select {
		case requestedURLs <- registryURL:
		default:
		}
		http.NotFound(w, r)
	})}
	go proxy.Serve(listener) //nolint:errcheck // Close stops it, and a failure is reported as a missing request.
	defer proxy.Close()

	env := []string{"NO_PROXY=", "no_proxy="}
	for _, variable := range []string{"HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"} {
		env = append(env, variable+"=http://"+listener.Addr().String())
	}
	_, err = bun.RunCommand(ctx, env, "info", name)
	select {
	case registryURL := <-requestedURLs:
		return registryURL, nil
	default:
		return "", cmp.Or(err, errors.New("bun info sent no request"))
	}
}

// listBunScopes returns the scopes that Bun's configuration files mention. captureBunRegistry determines their registries.
func listBunScopes(bun ecosystem.CommandRunner) []string {
	scopes := map[string]bool{}
	npmrcScope := regexp.MustCompile(`(?m)^\s*(@[\w.-]+):registry`)
	for _, dir := range []string{bun.Dir, bun.User.Home, cmp.Or(bun.User.Getenv("XDG_CONFIG_HOME"), bun.User.Home)} {
		// An unreadable file either has no scopes or has already made Bun fail.
		npmrc, _ := textfile.ReadText(filepath.Join(dir, ".npmrc"))
		for _, match := range npmrcScope.FindAllSubmatch(npmrc, -1) {
			scopes[string(match[1])] = true
		}
		for _, name := range []string{"bunfig.toml", ".bunfig.toml"} {
			var bunfig struct {
				Install struct{ Scopes map[string]any }
			}
			text, _ := textfile.ReadText(filepath.Join(dir, name))
			_ = toml.Unmarshal(text, &bunfig)
			for scope := range bunfig.Install.Scopes {
				scopes["@"+strings.TrimPrefix(scope, "@")] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(scopes))
}
