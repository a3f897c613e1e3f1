package pypi

import (
	"bytes"
	"cmp"
	"context"
	"path/filepath"
	"runtime"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
	"offing/internal/lib/textfile"
)

// newPoetry describes Poetry, which reads sources only from a project's pyproject.toml.
func newPoetry() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name: "poetry",
		Files: []ecosystem.File{
			{Path: "poetry.toml", Roles: ecosystem.ConfigFile | ecosystem.ProjectFile},
			{Path: "pypoetry/config.toml", Roles: ecosystem.ConfigFile, Directory: "pypoetry"},
			{Path: "pypoetry/auth.toml", Roles: ecosystem.ConfigFile},
		},
		LocateConfigFiles: func(user ecosystem.User) []string { return []string{getPoetryAuthPath(user)} },
		Configurer: &ecosystem.Configurer{
			Executables:       []string{"poetry"},
			UserNote:          `Poetry has no user-level sources: run "offing setup --project" in each Poetry project.`,
			BuildProjectEdits: buildPoetryProjectEdits,
			BuildAuthEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				return ecosystem.NewConfigEdits(getPoetryAuthPath(user), configfile.TOML,
					configfile.NewStringSetting(ecosystem.RegistryName, "http-basic", ecosystem.RegistryName, "username"),
					configfile.NewStringSetting(endpoint.Token, "http-basic", ecosystem.RegistryName, "password"))
			},
		},
		Inspector: &ecosystem.Inspector{
			Executables:      []string{"poetry"},
			BuildRegistryURL: buildIndexURL,
			InspectClient:    inspectPoetry,
			ConfigHint:       "pyproject.toml",
			SetupHint:        `Run "offing setup --project", then "poetry lock".`,
			GetSkipReason: func(project ecosystem.Project) string {
				if usesPoetry(project) {
					return ""
				}
				return "Poetry was not inspected: it has sources only inside a Poetry project."
			},
		},
	}
}

func getPoetryAuthPath(user ecosystem.User) string {
	configDir := user.GetConfigDir()
	if runtime.GOOS == "darwin" {
		configDir = filepath.Join(user.Home, "Library/Application Support")
	}
	return filepath.Join(cmp.Or(user.Getenv("POETRY_CONFIG_DIR"), filepath.Join(configDir, "pypoetry")), "auth.toml")
}

func usesPoetry(project ecosystem.Project) bool {
	manifest, err := textfile.ReadText(project.GetPath("pyproject.toml"))
	return err == nil &&
		(project.HasAnyFile("poetry.lock") || bytes.Contains(manifest, []byte("[tool.poetry")) || bytes.Contains(manifest, []byte("poetry.core.masonry")))
}

// buildPoetryProjectEdits adds the mirror as a primary source, which disables
// the public index. It is appended, so that existing private sources take precedence.
func buildPoetryProjectEdits(_ ecosystem.User, project ecosystem.Project, endpoint ecosystem.Endpoint) (edits []ecosystem.ConfigEdit, note string) {
	if !usesPoetry(project) {
		return nil, ""
	}
	item := configfile.SelectItem(ecosystem.RegistryName)
	edits = ecosystem.NewConfigEdits(project.GetPath("pyproject.toml"), configfile.TOML,
		configfile.NewStringSetting(buildIndexURL(endpoint), "tool", "poetry", "source", item, "url"),
		configfile.NewStringSetting("primary", "tool", "poetry", "source", item, "priority"))
	return edits, `Poetry records its sources in poetry.lock: run "poetry lock".`
}

// inspectPoetry reports no cached packages, because Poetry looks a file up in the index before it uses its cache.
func inspectPoetry(ctx context.Context, poetry ecosystem.CommandRunner) (result ecosystem.Inspection, err error) {
	stdout, err := poetry.RunCommand(ctx, nil, "--no-plugins", "source", "show")
	if err != nil {
		return result, err
	}
	var source ecosystem.RegistrySetting
	var primaries []ecosystem.RegistrySetting
	for line := range strings.Lines(string(stdout)) {
		field, value, _ := strings.Cut(line, ":")
		switch value = strings.TrimSpace(value); strings.TrimSpace(field) {
		case "name":
			source = ecosystem.RegistrySetting{Name: "the source " + value}
		case "url":
			source.URL = value
		case "priority":
			if value == "primary" {
				primaries = append(primaries, source)
			} else {
				result.ExtraRegistries = append(result.ExtraRegistries, source)
			}
		}
	}
	if n := len(primaries); n > 0 { // The last primary source serves every package that the others lack.
		result.DefaultRegistry, result.ExtraRegistries = primaries[n-1].URL, append(primaries[:n-1], result.ExtraRegistries...)
	}
	return result, nil
}
