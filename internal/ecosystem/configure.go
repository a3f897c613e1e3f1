package ecosystem

import (
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/lib/configfile"
)

// RegistryName is the mirror's name in the configuration of package managers that name their registries.
const RegistryName = "offing"

// Endpoint is the mirror that package managers are configured to use. It is stored in setup's journal.
type Endpoint struct {
	// Server is the mirror's root URL.
	Server string `json:"server"`
	// Token is empty if the mirror requires none.
	Token string `json:"token,omitempty"`
	// IsTokenOmitted is set instead of Token for Configurer.BuildProjectEdits.
	IsTokenOmitted bool `json:"-"`
}

// Validate rejects a Server or Token that would need escaping in a configuration file or a shell command.
func (e Endpoint) Validate() error {
	isUnsafe := func(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune("\"'`$\\#;?", r) }
	switch root := e.ParseRootURL(); {
	case root.User != nil:
		return errors.New("the mirror URL contains credentials; remove them and pass a token with --token-stdin")
	case root.Host == "" || strings.ContainsFunc(e.Server, isUnsafe):
		return fmt.Errorf("the mirror URL %q has no host or contains characters that need escaping", e.Server)
	case strings.ContainsFunc(e.Token, isUnsafe):
		return errors.New(`the token contains invalid characters; pass only the line that "offing token create" printed`)
	}
	return nil
}

// ParseRootURL returns Server as a URL, or an empty URL if it does not parse.
func (e Endpoint) ParseRootURL() *url.URL {
	root, err := url.Parse(e.BuildURL(""))
	if err != nil {
		return &url.URL{}
	}
	return root
}

// BuildURL returns the URL of relativePath below the mirror's root.
func (e Endpoint) BuildURL(relativePath string) string {
	return strings.TrimRight(e.Server, "/") + "/" + relativePath
}

// IsPlainHTTP reports whether the mirror is served without TLS.
func (e Endpoint) IsPlainHTTP() bool { return e.ParseRootURL().Scheme == "http" }

// Configurer builds the configuration that makes a package manager use the
// mirror. Its functions may read files but never write them; each may be nil.
type Configurer struct {
	// Executables are the programs that read the configuration. User-level
	// setup applies BuildUserEdits only if one of them is installed.
	Executables []string
	// BuildUserEdits returns the user-level edits that select the mirror. They may contain the token.
	BuildUserEdits func(user User, endpoint Endpoint) []ConfigEdit
	// UserNote is shown after user-level setup if one of Executables is installed.
	UserNote string
	// BuildUserNote is like UserNote for a note that depends on the endpoint. It may return "".
	BuildUserNote func(endpoint Endpoint) string
	// BuildProjectEdits returns the edits to files in project that select the
	// mirror, and a note for the user. Both are empty if the project does not use
	// the manager. Project files are committed, so endpoint has no token.
	BuildProjectEdits func(user User, project Project, endpoint Endpoint) (edits []ConfigEdit, note string)
	// BuildAuthEdits returns the user-level edits that supply endpoint.Token and
	// do not select the mirror. It is called in both scopes, and only with a token.
	BuildAuthEdits func(user User, endpoint Endpoint) []ConfigEdit
	// ValidateConfig rejects existing configuration that is unsafe to combine
	// with the edits. project.Dir is empty in user-level setup.
	ValidateConfig func(user User, project Project) error
	// IsHostOnly omits the manager from Set.BuildConfigFiles, because its files refer to absolute paths on the host.
	IsHostOnly bool
	// BuildEnvVars returns the variables, as NAME=value, that select the mirror
	// and take precedence over a project's configuration.
	BuildEnvVars func(endpoint Endpoint) []string
	// BuildSnippets returns the manager's parts of the printed instructions.
	BuildSnippets func(endpoint Endpoint) Snippets
}

// Snippets are instructions that Offing prints for the user. Each is empty or ends in a newline, and contains no token.
type Snippets struct {
	// Shell and Dockerfile complete "setup --print" where environment variables do not suffice.
	Shell, Dockerfile string
	// System is the output of "setup --print NAME": shell commands, to run as
	// root, that configure the manager for all users.
	System string
	// Banner is one line that "offing serve" prints at startup.
	Banner string
}

// ConfigEdit lists settings to apply to one configuration file.
type ConfigEdit struct {
	Path     string
	Format   configfile.Format
	Settings []configfile.Setting
}

// NewConfigEdits returns a list with one ConfigEdit.
func NewConfigEdits(path string, format configfile.Format, settings ...configfile.Setting) []ConfigEdit {
	return []ConfigEdit{{path, format, settings}}
}

// RenderFile returns the content of a new file that has only e.Settings.
func (e ConfigEdit) RenderFile() []byte {
	// An empty document is valid in every format and accepts any key.
	document, _ := configfile.ParseDocument(e.Format, nil)
	for _, setting := range e.Settings {
		_ = document.ApplySetting(setting)
	}
	return document.Bytes()
}

// Project is a project's root directory.
type Project struct{ Dir string }

// GetPath returns the path of the project file name.
func (p Project) GetPath(name string) string { return filepath.Join(p.Dir, name) }

// HasAnyFile reports whether the project has a file with one of names.
func (p Project) HasAnyFile(names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return PathExists(p.GetPath(name)) })
}

// MergeConfigEdits returns one ConfigEdit for each path in edits. Of two settings with the same key, it keeps the later.
func MergeConfigEdits(edits []ConfigEdit) (merged []ConfigEdit) {
	for _, edit := range edits {
		i := slices.IndexFunc(merged, func(other ConfigEdit) bool { return other.Path == edit.Path })
		if i < 0 {
			i, merged = len(merged), append(merged, ConfigEdit{Path: edit.Path, Format: edit.Format})
		}
		for _, setting := range edit.Settings {
			merged[i].Settings = append(slices.DeleteFunc(merged[i].Settings, setting.HasSameKey), setting)
		}
	}
	return merged
}

// ListConfigurers returns the Configurer of every package manager that has one.
func (s *Set) ListConfigurers() (configurers []*Configurer) {
	for _, manager := range s.managers {
		if manager.Configurer != nil {
			configurers = append(configurers, manager.Configurer)
		}
	}
	return configurers
}

// BuildEnvVars returns the variables, as NAME=value, that make package managers
// use the mirror at serverURL without a token. They take precedence over a
// project's configuration. Some managers have no such variable and need BuildConfigFiles.
func (s *Set) BuildEnvVars(serverURL string) (envVars []string) {
	for _, configurer := range s.ListConfigurers() {
		if configurer.BuildEnvVars != nil {
			envVars = append(envVars, configurer.BuildEnvVars(Endpoint{Server: serverURL})...)
		}
	}
	return envVars
}

// BuildConfigFiles returns the files that make package managers use the mirror
// at serverURL without a token. The keys are slash-separated paths relative to an
// empty home directory, and assume that variables such as XDG_CONFIG_HOME are unset.
func (s *Set) BuildConfigFiles(serverURL string) map[string][]byte {
	newUser := User{Getenv: func(string) string { return "" }, HasExecutable: func(string) bool { return true }}
	var edits []ConfigEdit
	for _, configurer := range s.ListConfigurers() {
		if configurer.BuildUserEdits != nil && !configurer.IsHostOnly {
			edits = append(edits, configurer.BuildUserEdits(newUser, Endpoint{Server: serverURL})...)
		}
	}
	files := map[string][]byte{}
	for _, edit := range MergeConfigEdits(edits) {
		files[filepath.ToSlash(edit.Path)] = edit.RenderFile()
	}
	return files
}

// BuildSnippets returns the Snippets of all package managers for the mirror at serverURL, concatenated field by field.
func (s *Set) BuildSnippets(serverURL string) (all Snippets) {
	for _, configurer := range s.ListConfigurers() {
		if configurer.BuildSnippets != nil {
			snippets := configurer.BuildSnippets(Endpoint{Server: serverURL})
			all.Shell += snippets.Shell
			all.Dockerfile += snippets.Dockerfile
			all.System += snippets.System
			all.Banner += snippets.Banner
		}
	}
	return all
}
