package gomod

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/mod/module"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
)

func newGoCommand() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name:              "go",
		Files:             []ecosystem.File{{Path: "go/env", Roles: ecosystem.ConfigFile}, {Path: ".config/go/env", Roles: ecosystem.HomeCredentials}},
		LocateConfigFiles: func(user ecosystem.User) []string { return []string{getEnvFile(user)} },
		Configurer: &ecosystem.Configurer{
			Executables:    []string{"go"},
			BuildUserEdits: buildUserEdits,
			BuildUserNote: func(endpoint ecosystem.Endpoint) string {
				if endpoint.Token == "" || !endpoint.IsPlainHTTP() {
					return ""
				}
				return `The go command sends no token over plain HTTP. Run it as "offing exec -- go ...", or serve the mirror over TLS and run setup again.`
			},
			BuildProjectEdits: func(_ ecosystem.User, project ecosystem.Project, endpoint ecosystem.Endpoint) ([]ecosystem.ConfigEdit, string) {
				if !project.HasAnyFile("go.mod", "go.work") {
					return nil, ""
				}
				return nil, fmt.Sprintf(`The go command has no project configuration. Run "offing setup" without --project, or set GOPROXY=%s.`, buildProxyURL(endpoint))
			},
			BuildEnvVars: func(endpoint ecosystem.Endpoint) []string { return []string{"GOPROXY=" + buildProxyURL(endpoint)} },
			BuildSnippets: func(endpoint ecosystem.Endpoint) ecosystem.Snippets {
				return ecosystem.Snippets{Banner: "go env -w GOPROXY=" + buildProxyURL(endpoint) + "\n"}
			},
		},
		Inspector: &ecosystem.Inspector{
			Executables:      []string{"go"},
			BuildRegistryURL: buildProxyURL,
			InspectClient:    inspectGoCommand,
			EnvVarPrefixes:   []string{"GOPROXY"},
			ConfigHint:       "GOPROXY",
			Env:              []string{"GOTOOLCHAIN=local", "GOWORK=off", "GO111MODULE=off"},
		},
	}
}

// buildProxyURL returns a GOPROXY with no fallback. After ",direct", a module that upstream lacks would come from its
// repository without any check.
func buildProxyURL(endpoint ecosystem.Endpoint) string { return endpoint.BuildURL(Protocol.ID) }

// getEnvFile returns the path of the file that "go env -w" edits.
func getEnvFile(user ecosystem.User) string {
	if file := user.Getenv("GOENV"); file != "" && file != "off" {
		return file
	}
	if runtime.GOOS == "darwin" {
		return filepath.Join(user.Home, "Library", "Application Support", "go", "env")
	}
	return filepath.Join(user.GetConfigDir(), "go", "env")
}

// readSetting returns the value of one of the go command's variables, from the environment or the user's file.
func readSetting(user ecosystem.User, name string) string {
	value, _ := user.ReadConfig(getEnvFile(user), configfile.Env).GetValue(configfile.Key{name})
	return cmp.Or(user.Getenv(name), value.Text)
}

// buildUserEdits puts the token in the URL only with TLS. The go command rejects an http URL with credentials.
func buildUserEdits(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
	if endpoint.Token != "" && !endpoint.IsPlainHTTP() {
		root := endpoint.ParseRootURL()
		root.User = url.UserPassword(ecosystem.RegistryName, endpoint.Token)
		endpoint.Server = root.String()
	}
	return ecosystem.NewConfigEdits(getEnvFile(user), configfile.Env, configfile.NewStringSetting(buildProxyURL(endpoint), "GOPROXY"))
}

func inspectGoCommand(ctx context.Context, command ecosystem.CommandRunner) (result ecosystem.Inspection, err error) {
	var settings struct{ GOPROXY, GONOPROXY, GOMODCACHE string }
	stdout, err := command.RunCommand(ctx, nil, "env", "-json", "GOPROXY", "GONOPROXY", "GOMODCACHE")
	if err == nil {
		err = json.Unmarshal(stdout, &settings)
	}
	if err != nil {
		return result, err
	}
	for i, proxy := range ecosystem.SplitRegistryList(settings.GOPROXY) {
		switch {
		case i == 0:
			result.DefaultRegistry = proxy
		case ecosystem.GetHostname(result.DefaultRegistry) != getPublicHost("proxy"): // Otherwise setup corrects both.
			result.ExtraRegistries = append(result.ExtraRegistries, ecosystem.RegistrySetting{Name: "a fallback in GOPROXY", URL: proxy})
		}
	}
	if result.DefaultRegistry = cmp.Or(result.DefaultRegistry, settings.GOPROXY); settings.GONOPROXY != "" && settings.GONOPROXY != "none" {
		result.Problems = append(result.Problems, ecosystem.ConfigProblem{
			Description: fmt.Sprintf("GOPRIVATE or GONOPROXY makes it fetch %q from version control, which bypasses the mirror", settings.GONOPROXY),
			Fix:         `Add these modules to [[go.private]] in the mirror's configuration, and run "go env -w GONOPROXY=none".`,
		})
	}
	result.ListCachedPackages = func(context.Context) ([]ecosystem.CachedPackage, error) {
		return listCachedModules(settings.GOMODCACHE), nil
	}
	return result, nil
}

// listCachedModules returns the versions whose code is in the module cache at dir. It skips unreadable directories, from
// which the go command cannot install either.
func listCachedModules(dir string) (packages []ecosystem.CachedPackage) {
	downloads := filepath.Join(dir, "cache", "download")
	_ = fs.WalkDir(os.DirFS(downloads), ".", func(path string, _ fs.DirEntry, _ error) error {
		if path == "sumdb" {
			return fs.SkipDir
		}
		stem, isZip := strings.CutSuffix(path, zipSuffix)
		escapedName, escapedVersion, _ := strings.Cut(stem, "/@v/")
		if name, version, err := unescapeNames(escapedName, escapedVersion); isZip && err == nil && module.Check(name, version) == nil {
			archive := filepath.Join(downloads, path)
			paths := []string{filepath.Join(dir, escapedName+"@"+escapedVersion), archive, archive + "hash"}
			packages = append(packages, ecosystem.NewCachedPackage(Protocol.ID, name, version, paths))
		}
		return nil
	})
	return packages
}
