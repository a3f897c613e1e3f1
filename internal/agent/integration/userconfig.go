package integration

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"offing/internal/lib/sanitize"
	"offing/internal/lib/shell"
)

// Sandbox describes the sandbox for which ExportUserConfig adapts an agent's configuration.
type Sandbox struct {
	// Home is the home directory in the sandbox. Workspace has the same path as on the host.
	Home, Workspace string
	// ModelURL is the base URL of the agent's ModelRoute in the sandbox, or empty if that route is off. DummyKey is
	// the API key there.
	ModelURL, DummyKey string
	// Instructions are added to those of an agent that has no managed instruction file.
	Instructions string
}

// UserConfig is the part of a user's agent configuration that applies in a sandbox. Names are relative to the home
// directory.
type UserConfig struct {
	// Files has the settings files by name, without credentials and without Offing's own hook.
	Files map[string][]byte
	// SharedPaths has the host path of each instruction file, skill directory and hook script, by name.
	SharedPaths map[string]string
	// ReferencedPaths are the scripts and instruction files that are used by their absolute host path.
	ReferencedPaths []string
	// Warnings describe the hooks and settings that do not work as they do on the host.
	Warnings []string
}

// table is a decoded JSON object or TOML table.
type table = map[string]any

// configExport is the state of one ExportUserConfig call.
type configExport struct {
	UserConfig
	agent   *CodingAgent
	sandbox Sandbox
	// hostHome and hostDir are the user's home directory and the agent's configuration directory on the host.
	hostHome, hostDir string
}

// ExportUserConfig returns the user's hooks, permissions, instructions and skills for agent. It writes no file.
func (m Machine) ExportUserConfig(agent *CodingAgent, sandbox Sandbox) UserConfig {
	e := &configExport{
		Files: map[string][]byte{}, SharedPaths: map[string]string{},
		agent: agent, sandbox: sandbox, hostHome: m.Home, hostDir: m.getConfigDir(UserScope, agent),
	}
	for _, pattern := range agent.sharedPatterns {
		for _, name := range matchNames(e.hostDir, pattern) {
			e.SharedPaths[filepath.Join(agent.ConfigDir, name)] = filepath.Join(e.hostDir, name)
			e.addImportedFiles(filepath.Join(e.hostDir, name))
		}
	}
	for dir := sandbox.Workspace; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		for _, name := range agent.inheritedFiles {
			if path := filepath.Join(filepath.Dir(dir), name); isRegularFile(path) {
				e.ReferencedPaths = append(e.ReferencedPaths, path)
			}
		}
	}

	f := openDocument(agent, agent.getHookFilePath(UserScope, e.hostDir), 0)
	for _, event := range agent.events {
		f.unregisterHandlers(getEventKey(event), m.listRecordedLines(UserScope)...)
		f.pruneEmptyContainers(getEventKey(event))
	}
	settings := e.decodeSettings(f)
	if agent.requiresVersion && settings[versionKey[0]] == nil {
		settings[versionKey[0]] = 1
	}
	if agent.exportSettings != nil {
		agent.exportSettings(e, settings)
	}
	e.addSettingsFile(agent.UserHookFile, settings)
	return e.UserConfig
}

// matchNames returns the paths in dir, relative to it, that match pattern. Only the last element of pattern may have
// wildcards, and they do not match hidden files.
func matchNames(dir, pattern string) (names []string) {
	parent := filepath.Dir(pattern)
	entries, _ := os.ReadDir(filepath.Join(dir, parent)) // The directory is optional.
	for _, entry := range entries {
		if name := filepath.Join(parent, entry.Name()); !strings.HasPrefix(entry.Name(), ".") {
			if matches, _ := filepath.Match(filepath.FromSlash(pattern), name); matches {
				names = append(names, name)
			}
		}
	}
	return names
}

func isRegularFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// decodeTable returns the content of f, or an empty table if f has an error.
func (f *configDocument) decodeTable() table {
	content := table{}
	switch {
	case f.Err != nil:
	case f.isTOML():
		f.Err = toml.Unmarshal(f.text, &content)
	default:
		// As in JavaScript, the last of duplicate members applies.
		f.Err = json.Unmarshal(f.text, &content, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	}
	return content
}

// decodeSettings returns the content of f without the agent's privateKeys.
func (e *configExport) decodeSettings(f *configDocument) table {
	settings := f.decodeTable()
	if f.Err != nil {
		e.Warnings = append(e.Warnings, fmt.Sprintf("%s does not apply in the sandbox: %v", f.Path, f.Err))
	}
	removeKeys(settings, e.agent.privateKeys)
	return settings
}

// removeKeys removes keys from t and from the tables that are nested in it.
func removeKeys(t table, keys []string) {
	for key, value := range t {
		if slices.Contains(keys, key) {
			delete(t, key)
		} else if nested, ok := value.(table); ok {
			removeKeys(nested, keys)
		}
	}
}

// getTable returns the table at key in parent. It replaces any other value with an empty table.
func getTable(parent table, key string) table {
	child, ok := parent[key].(table)
	if !ok {
		child = table{}
		parent[key] = child
	}
	return child
}

// addSettingsFile masks the secrets in settings, and adds it as the file name in the agent's configuration directory.
func (e *configExport) addSettingsFile(name string, settings table) {
	e.exportValue(filepath.Join(e.hostDir, name), "", settings)
	var content []byte // Encoding cannot fail, because the values were decoded from the same format.
	if filepath.Ext(name) == ".toml" {
		content, _ = toml.Marshal(settings)
	} else {
		content, _ = json.Marshal(settings, json.Deterministic(true), jsontext.Multiline(true), jsontext.AllowInvalidUTF8(true))
	}
	e.Files[filepath.Join(e.agent.ConfigDir, name)] = content
}

// exportValue returns value, which is at key in file, with its secrets masked. It adds the scripts that commands use.
func (e *configExport) exportValue(file, key string, value any) any {
	switch value := value.(type) {
	case table:
		for _, childKey := range slices.Sorted(maps.Keys(value)) {
			value[childKey] = e.exportValue(file, childKey, value[childKey])
		}
	case []any:
		// A restriction such as "Bash(gh auth token:*)" resembles a secret, and would no longer match if it were masked.
		if key != "deny" && key != "ask" {
			for i := range value {
				value[i] = e.exportValue(file, key, value[i])
			}
		}
	case string:
		masked := strings.TrimPrefix(sanitize.MaskSecrets(key+": "+value), key+": ")
		if variable, ok := strings.CutPrefix(strings.TrimPrefix(value, "Bearer "), "$"); ok && !strings.Contains(variable, " ") || key == "env_key" {
			masked = value // A reference to a variable is not a secret.
		}
		if key == "command" {
			e.addCommandFiles(file, value)
			if masked != value {
				e.Warnings = append(e.Warnings, fmt.Sprintf("a hook in %s may fail in the sandbox, where its secret is masked: %s", file, masked))
			}
		}
		return masked
	}
	return value
}

// addCommandFiles adds the programs and scripts that command, a shell command in file, names by path. Other files,
// including those that the shell sources, may hold credentials.
func (e *configExport) addCommandFiles(file, command string) {
	previous := ""
	for _, word := range strings.FieldsFunc(strings.NewReplacer(`"`, "", "'", "").Replace(command), func(r rune) bool { return strings.ContainsRune(" \t\n;|&()", r) }) {
		path := e.expandHome(word)
		info, err := os.Stat(path)
		switch {
		case !filepath.IsAbs(path) || err != nil || !info.Mode().IsRegular() || e.isShared(path):
		case previous == "." || previous == "source":
			e.Warnings = append(e.Warnings, fmt.Sprintf("a hook in %s may fail in the sandbox, because it sources %s; move that file to %s if it has no credentials",
				file, word, filepath.Join(e.hostDir, "hooks")))
		case info.Mode()&0o111 != 0 || shell.IsOneOf(filepath.Ext(path), ".sh .bash .py .js .mjs .cjs .ts .rb .pl"):
			e.addReferencedFile(path)
		}
		previous = word
	}
}

// addImportedFiles adds the Markdown files that the instruction file at path imports with "@PATH".
func (e *configExport) addImportedFiles(path string) {
	if filepath.Ext(path) != ".md" {
		return
	}
	text, _ := readFile(path) // An unreadable file imports nothing.
	for word := range strings.FieldsSeq(string(text)) {
		imported, isImport := strings.CutPrefix(word, "@")
		if imported = e.expandHome(imported); !filepath.IsAbs(imported) {
			imported = filepath.Join(filepath.Dir(path), imported)
		}
		if isImport && filepath.Ext(imported) == ".md" && isRegularFile(imported) && !e.isShared(imported) {
			e.addReferencedFile(imported)
			e.addImportedFiles(imported)
		}
	}
}

func (e *configExport) addReferencedFile(path string) {
	if name, err := filepath.Rel(e.hostHome, path); err == nil && filepath.IsLocal(name) {
		e.SharedPaths[name] = path
	} else {
		e.ReferencedPaths = append(e.ReferencedPaths, path)
	}
}

// isShared reports whether the host path, or a directory that contains it, has already been added.
func (e *configExport) isShared(path string) bool {
	return slices.ContainsFunc(slices.AppendSeq(slices.Clone(e.ReferencedPaths), maps.Values(e.SharedPaths)), func(shared string) bool {
		return path == shared || strings.HasPrefix(path, shared+string(filepath.Separator))
	})
}

// expandHome replaces a leading "~", "$HOME" or "${HOME}" in path with the host's home directory.
func (e *configExport) expandHome(path string) string {
	if first, remainder, ok := strings.Cut(path, "/"); ok && shell.IsOneOf(first, "~ $HOME ${HOME}") {
		return filepath.Join(e.hostHome, remainder)
	}
	return path
}
