package pypi

import (
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/internal/lib/textfile"
)

const (
	projectFile      = "pyproject.toml"
	scriptLockSuffix = ".py.lock"
)

// projectManifest has the requirements in a pyproject.toml, or in the inline metadata of a script.
type projectManifest struct {
	ScriptDependencies []any `toml:"dependencies"`
	Project            struct {
		Dependencies []any            `toml:"dependencies"`
		Extras       map[string][]any `toml:"optional-dependencies"`
	} `toml:"project"`
	Groups map[string][]any `toml:"dependency-groups"`
	Tool   struct {
		UV struct {
			Dev         []any `toml:"dev-dependencies"`
			Constraints []any `toml:"constraint-dependencies"`
			Overrides   []any `toml:"override-dependencies"`
			Workspace   struct {
				Members []string `toml:"members"`
			} `toml:"workspace"`
		} `toml:"uv"`
		Poetry struct {
			Dependencies map[string]any `toml:"dependencies"`
			Dev          map[string]any `toml:"dev-dependencies"`
			Groups       map[string]struct {
				Dependencies map[string]any `toml:"dependencies"`
			} `toml:"group"`
		} `toml:"poetry"`
	} `toml:"tool"`
}

// readProjectManifest returns an empty manifest if the file is missing or invalid.
func readProjectManifest(path string) (manifest projectManifest) {
	text, _ := textfile.ReadText(path)
	if filepath.Ext(path) == ".py" {
		block := regexp.MustCompile(`(?ms)^# /// script\s*$.*?^# ///\s*$`).Find(text)
		text = regexp.MustCompile(`(?m)^#( ///.*)?`).ReplaceAll(block, nil)
	}
	_ = toml.Unmarshal(text, &manifest)
	return manifest
}

// readProjectRequirements implements ecosystem.Updater.ReadRequirements for uv and Poetry.
func readProjectRequirements(file *lockfile.File) (requirements []ecosystem.Requirement) {
	dir := filepath.Dir(file.Path)
	paths := []string{strings.TrimSuffix(file.Path, ".lock")}
	if !strings.HasSuffix(file.Path, scriptLockSuffix) {
		root := filepath.Join(dir, projectFile)
		paths = append([]string{root}, ecosystem.GlobProjectFiles(dir, projectFile, readProjectManifest(root).Tool.UV.Workspace.Members)...)
	}
	for _, path := range paths {
		m := readProjectManifest(path)
		lists := [][]any{m.ScriptDependencies, m.Project.Dependencies, m.Tool.UV.Dev, m.Tool.UV.Constraints, m.Tool.UV.Overrides}
		lists = slices.AppendSeq(slices.AppendSeq(lists, maps.Values(m.Project.Extras)), maps.Values(m.Groups))
		for _, value := range slices.Concat(lists...) {
			text, _ := value.(string)
			requirements = appendRequirement(requirements, path, text)
		}
		tables := []map[string]any{m.Tool.Poetry.Dependencies, m.Tool.Poetry.Dev}
		for _, group := range m.Tool.Poetry.Groups {
			tables = append(tables, group.Dependencies)
		}
		for _, table := range tables {
			for _, key := range slices.Sorted(maps.Keys(table)) {
				specifier, _ := table[key].(string)
				if fields, isTable := table[key].(map[string]any); isTable {
					specifier, _ = fields["version"].(string)
				}
				if name, err := canonicalizeName(key); err == nil {
					requirements = append(requirements, ecosystem.Requirement{Name: name, Range: translatePoetryConstraint(specifier), Path: path, Key: key, Specifier: specifier})
				}
			}
		}
	}
	return requirements
}

// appendRequirement appends text, a PEP 508 requirement in the manifest at path, unless it is invalid or has a URL.
func appendRequirement(requirements []ecosystem.Requirement, path, text string) []ecosystem.Requirement {
	if parts := requirementPattern().FindStringSubmatch(text); parts != nil {
		if name, err := canonicalizeName(parts[1]); err == nil {
			specifier := strings.TrimSpace(parts[2])
			return append(requirements, ecosystem.Requirement{Name: name, Range: specifier, Path: path, Key: parts[1], Specifier: specifier})
		}
	}
	return requirements
}

// translatePoetryConstraint replaces Poetry's operators ^ and ~ by PEP 440 specifiers.
func translatePoetryConstraint(constraint string) string {
	pattern := regexp.MustCompile(`([\^~])\s*(\d+(?:\.\d+)*)([^,\s]*)`)
	return pattern.ReplaceAllStringFunc(constraint, func(clause string) string {
		match := pattern.FindStringSubmatch(clause)
		components := strings.Split(match[2], ".")
		last := min(1, len(components)-1)
		if match[1] == "^" {
			if last = slices.IndexFunc(components, func(c string) bool { return c != "0" }); last < 0 {
				last = len(components) - 1
			}
		}
		number, _ := strconv.Atoi(components[last]) // The pattern admits only digits.
		return ">=" + match[2] + match[3] + ",<" + strings.Join(append(components[:last], strconv.Itoa(number+1)), ".")
	})
}

// readPinnedRequirements implements ecosystem.Updater.ReadRequirements for a requirements file. Any pin may move,
// within the ranges of the .in file from which it was compiled. None is removed, because the project may import it.
func readPinnedRequirements(file *lockfile.File) (requirements []ecosystem.Requirement) {
	for _, e := range file.Entries {
		requirements = append(requirements, ecosystem.Requirement{Name: e.Spec.Name})
	}
	if path := strings.TrimSuffix(file.Path, filepath.Ext(file.Path)) + ".in"; path != file.Path {
		text, _ := textfile.ReadText(path)
		for line := range strings.Lines(string(text)) {
			line, _, _ = strings.Cut(line, "#")
			requirements = appendRequirement(requirements, path, line)
		}
	}
	return requirements
}
