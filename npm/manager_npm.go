package npm

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
	"offing/npm/lockfiles"
)

// newNpm describes npm. Its Configurer writes .npmrc, which pnpm, Yarn 1, Bun and Deno also read.
func newNpm() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name: "npm",
		Files: []ecosystem.File{
			{Path: ".npmrc", Roles: ecosystem.ConfigFile | ecosystem.ProjectFile | ecosystem.HomeCredentials | ecosystem.ToolchainCredentials},
			{Path: "etc/npmrc", Roles: ecosystem.ConfigFile | ecosystem.ToolchainCredentials},
			{Path: "npm/npmrc", Roles: ecosystem.ConfigFile},
			{Path: "lib/node_modules/npm/npmrc", Roles: ecosystem.ToolchainCredentials},
		},
		LocateConfigFiles: func(user ecosystem.User) []string { return []string{lockfiles.GetUserNpmrcPath(user)} },
		Configurer: &ecosystem.Configurer{
			Executables: []string{"npm", "pnpm", "yarn", "yarn4", "bun", "corepack", "deno"},
			BuildUserEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				return append(buildNpmrcEdits(lockfiles.GetUserNpmrcPath(user), endpoint), buildPlaceholderTokenEdits(user, endpoint)...)
			},
			UserNote:          `The mirror is read-only: to publish to npm, select the registry with --registry or publishConfig.registry.`,
			BuildProjectEdits: buildNpmrcProjectEdits,
			BuildAuthEdits:    buildNpmrcAuthEdits,
			ValidateConfig:    rejectUnscopedCredentials,
			BuildEnvVars: func(endpoint ecosystem.Endpoint) []string {
				return []string{
					"npm_config_registry=" + buildRegistryURL(endpoint),
					"npm_config_omit_lockfile_registry_resolved=true",
				}
			},
			BuildSnippets: func(endpoint ecosystem.Endpoint) ecosystem.Snippets {
				return ecosystem.Snippets{Banner: "npm config set registry " + buildRegistryURL(endpoint) + "\n"}
			},
		},
		Inspector: newInspector("npm", inspectNpm, ".npmrc", "NPM_CONFIG_"),
	}
}

func buildRegistryURL(endpoint ecosystem.Endpoint) string { return endpoint.BuildURL("npm/") }

// buildNpmrcEdits selects the mirror, and keeps its URL out of package-lock.json.
func buildNpmrcEdits(path string, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
	return ecosystem.NewConfigEdits(path, configfile.Npmrc,
		configfile.NewStringSetting(buildRegistryURL(endpoint), "registry"), configfile.NewBoolSetting(true, "omit-lockfile-registry-resolved"))
}

func buildNpmrcProjectEdits(_ ecosystem.User, project ecosystem.Project, endpoint ecosystem.Endpoint) (edits []ecosystem.ConfigEdit, note string) {
	if !project.HasAnyFile("package.json") {
		return nil, ""
	}
	return buildNpmrcEdits(project.GetPath(".npmrc"), endpoint), ""
}

// formatNpmrcKeyPrefix returns "//HOST/PATH/". A key of the form "//HOST/PATH/:NAME" applies to that registry only.
func formatNpmrcKeyPrefix(endpoint ecosystem.Endpoint) string {
	_, keyPrefix, _ := strings.Cut(buildRegistryURL(endpoint), ":")
	return keyPrefix
}

// buildPlaceholderTokenEdits sets a token that the mirror ignores, unless the user has one. Without any token, "npm
// publish" sends no request and tells the user to log in to the mirror; with one, it prints the mirror's advice.
func buildPlaceholderTokenEdits(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
	path, placeholder := lockfiles.GetUserNpmrcPath(user), configfile.NewStringSetting("anonymous", formatNpmrcKeyPrefix(endpoint)+":_authToken")
	document := user.ReadConfig(path, configfile.Npmrc)
	for _, name := range []string{":_authToken", ":_auth", ":_password"} {
		if value, exists := document.GetValue(configfile.Key{formatNpmrcKeyPrefix(endpoint) + name}); user.Home == "" || exists && value != placeholder.Value {
			return nil
		}
	}
	return ecosystem.NewConfigEdits(path, configfile.Npmrc, placeholder)
}

func buildNpmrcAuthEdits(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
	keyPrefix := formatNpmrcKeyPrefix(endpoint)
	settings := []configfile.Setting{configfile.NewStringSetting(endpoint.Token, keyPrefix+":_authToken")}
	// Without always-auth, Yarn 1 sends the token only for scoped packages. It reads the key from no file that npm does not.
	if user.HasExecutable("yarn") {
		settings = append(settings, configfile.NewBoolSetting(true, keyPrefix+":always-auth"))
	}
	return ecosystem.NewConfigEdits(lockfiles.GetUserNpmrcPath(user), configfile.Npmrc, settings...)
}

// rejectUnscopedCredentials fails if an .npmrc has credentials that are not
// scoped to a registry. pnpm and Yarn 1 send those to the default registry, so
// they would leak to the mirror.
func rejectUnscopedCredentials(user ecosystem.User, project ecosystem.Project) error {
	paths := append(listPnpmRCPaths(user), lockfiles.GetUserNpmrcPath(user))
	if project.Dir != "" {
		paths = append(paths, project.GetPath(".npmrc"))
	}
	for _, path := range paths {
		document, _, err := configfile.LoadDocument(path, configfile.Npmrc)
		if err != nil {
			return err
		}
		for _, key := range []string{"_authToken", "_auth", "_password"} {
			if value, _ := document.GetValue(configfile.Key{key}); value.Text != "" {
				return fmt.Errorf("%s sets %s without a registry prefix, so pnpm and Yarn would send it to the mirror\n"+
					`no file was changed; add the prefix, as in "//HOST/:%[2]s=", or run "npm config fix"; then run this command again`, path, key)
			}
		}
	}
	return nil
}

// inspectNpm parses the plain-text listing, because the JSON listing omits URLs that contain a password.
func inspectNpm(ctx context.Context, npm ecosystem.CommandRunner) (ecosystem.Inspection, error) {
	stdout, err := npm.RunCommand(ctx, nil, "config", "list", "--long", "--no-json")
	if err != nil && strings.Contains(err.Error(), "ENOWORKSPACES") { // A workspace member uses the configuration of the workspace root.
		if npm.Dir, err = npm.RunForLine(ctx, "prefix"); err == nil {
			stdout, err = npm.RunCommand(ctx, nil, "config", "list", "--long", "--no-json")
		}
	}
	if err != nil {
		return ecosystem.Inspection{}, err
	}
	settings := configValues{}
	for line := range strings.Lines(string(stdout)) { // npm prints an overridden setting as a comment.
		name, value, _ := strings.Cut(line, " = ")
		settings[name] = jsontext.Value(value)
	}
	result := settings.toInspection()
	result.ListCachedPackages = func(context.Context) ([]ecosystem.CachedPackage, error) {
		return listNpmCache(settings.getString("cache")), nil
	}
	if settings.getString("replace-registry-host") == "never" {
		result.Problems = append(result.Problems, ecosystem.ConfigProblem{
			Description: "replace-registry-host=never makes the public URLs in package-lock.json bypass the mirror", Fix: "Remove it from .npmrc.",
		})
	}
	return result, nil
}
