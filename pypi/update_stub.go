package pypi

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/internal/lib/textfile"
)

// uv and Poetry build a package that has no wheel in order to read its dependencies, even if its entry does not move.
// They get a stub instead: an archive without code, whose metadata has the dependencies that the lockfile records.

// lockedPackage is one [[package]] table of uv.lock or poetry.lock.
type lockedPackage struct {
	Name    string `toml:"name"`
	Version string `toml:"version"`
	// Dependencies is a list in uv.lock, and a table in poetry.lock.
	Dependencies any `toml:"dependencies"`

	UVExtras map[string][]map[string]any `toml:"optional-dependencies"`
	Wheels   []struct{}                  `toml:"wheels"`
	Source   struct {
		Registry string `toml:"registry"`
	} `toml:"source"`

	PoetryExtras map[string][]string `toml:"extras"`
	Files        []struct {
		Name string `toml:"file"`
	} `toml:"files"`

	// text is the table as the lockfile has it.
	text string
}

func (p lockedPackage) getID() string { return normalizeName(p.Name) + "==" + p.Version }

// editLockedPackages returns text, a lockfile, with each package's table replaced by the result of edit.
func editLockedPackages(text string, edit func(lockedPackage) string) string {
	tablePattern := regexp.MustCompile(`(?m)^\[\[package\]\]\r?\n(?:(?:\[\[?package\..*|[^\[\n].*|)(?:\n|\z))*`)
	return tablePattern.ReplaceAllStringFunc(text, func(table string) string {
		var document struct {
			Packages []lockedPackage `toml:"package"`
		}
		if toml.Unmarshal([]byte(table), &document) != nil || len(document.Packages) != 1 {
			return table
		}
		document.Packages[0].text = table
		return edit(document.Packages[0])
	})
}

// readLockedPackages returns the packages of file that satisfy predicate, by lockedPackage.getID.
func readLockedPackages(file *lockfile.File, predicate func(lockedPackage) bool) map[string]lockedPackage {
	packages := map[string]lockedPackage{}
	text, _ := textfile.ReadText(file.Path) // The check has just read the file.
	editLockedPackages(string(text), func(p lockedPackage) string {
		if predicate(p) {
			packages[p.getID()] = p
		}
		return ""
	})
	return packages
}

// formatMetadata returns the core metadata of p. From version 2.2, clients trust it in a source archive too.
func (p lockedPackage) formatMetadata() []byte {
	text := fmt.Appendf(nil, "Metadata-Version: 2.2\nName: %s\nVersion: %s\n", p.Name, p.Version)
	addRequirement := func(requirement string, markers ...string) {
		if markers = slices.DeleteFunc(markers, func(marker string) bool { return marker == "" }); len(markers) > 0 {
			requirement += " ; (" + strings.Join(markers, ") and (") + ")"
		}
		text = fmt.Appendf(text, "Requires-Dist: %s\n", strings.Join(strings.Fields(requirement), " "))
	}
	switch dependencies := p.Dependencies.(type) {
	case []any:
		for _, dependency := range dependencies {
			addRequirement(formatLockedDependency("", dependency))
		}
	case map[string]any:
		for name, value := range dependencies {
			alternatives, isList := value.([]any)
			if !isList {
				alternatives = []any{value}
			}
			for _, dependency := range alternatives {
				addRequirement(formatLockedDependency(name, dependency))
			}
		}
	}
	for extra, dependencies := range p.UVExtras {
		text = fmt.Appendf(text, "Provides-Extra: %s\n", extra)
		for _, dependency := range dependencies {
			requirement, marker := formatLockedDependency("", dependency)
			addRequirement(requirement, marker, fmt.Sprintf("extra == %q", extra))
		}
	}
	for extra := range p.PoetryExtras { // The marker of a dependency names its extra.
		text = fmt.Appendf(text, "Provides-Extra: %s\n", extra)
	}
	return text
}

// formatLockedDependency returns the PEP 508 form of an element of uv's list, or of Poetry's value for name.
func formatLockedDependency(name string, value any) (requirement, marker string) {
	fields, _ := value.(map[string]any)
	getText := func(key string) string {
		text, _ := fields[key].(string)
		return text
	}
	requirement = cmp.Or(name, getText("name"))
	for _, key := range []string{"extra", "extras"} {
		if extras, _ := fields[key].([]any); len(extras) > 0 {
			requirement += strings.ReplaceAll(fmt.Sprint(extras), " ", ",")
		}
	}
	constraint, _ := value.(string)
	switch constraint = cmp.Or(constraint, getText("version")); {
	case name == "" || constraint == "" || constraint == "*" || strings.Contains(constraint, "|"):
	case '0' <= constraint[0] && constraint[0] <= '9':
		requirement += "==" + constraint
	default:
		requirement += constraint
	}
	return requirement, cmp.Or(getText("marker"), getText("markers"))
}

// writeStubWheel writes the stub of p to dir.
func (p lockedPackage) writeStubWheel(dir string) error {
	stem := strings.ReplaceAll(normalizeName(p.Name), "-", "_") + "-" + p.Version
	if !filepath.IsLocal(stem) {
		return fmt.Errorf("%q is not a valid version of %s", p.Version, p.Name)
	}
	content := ecosystem.BuildStubArchive(".zip", stem+".dist-info/METADATA", p.formatMetadata())
	return errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, stem+"-py3-none-any.whl"), content, 0o600))
}

// restoreUVSource returns the table of p, which refers to a stub, with the source and the source archive of original.
func (p lockedPackage) restoreUVSource(original lockedPackage) string {
	source, archive := regexp.MustCompile(`(?m)^source = .*\n`), regexp.MustCompile(`(?m)^sdist = .*\n`)
	text := source.ReplaceAllLiteralString(archive.ReplaceAllString(p.text, ""), source.FindString(original.text))
	return regexp.MustCompile(`(?ms)^wheels = \[.*?^\]\r?\n`).ReplaceAllLiteralString(text, archive.FindString(original.text))
}

// findPoetrySubtables returns the offset of the tables of a package in poetry.lock that come from its metadata.
func findPoetrySubtables(table string) (start int) {
	if match := regexp.MustCompile(`(?m)^\[package\.`).FindStringIndex(table); match != nil {
		return match[0]
	}
	return len(table)
}

func hasOnlySourceArchives(p lockedPackage) bool {
	for _, file := range p.Files {
		if strings.HasSuffix(file.Name, ".whl") {
			return false
		}
	}
	return len(p.Files) > 0
}

// buildPoetryStub implements ecosystem.Updater.BuildSourceStub.
func buildPoetryStub(file *lockfile.File, urlPath string) []byte {
	for _, p := range readLockedPackages(file, hasOnlySourceArchives) {
		for _, locked := range p.Files {
			if locked.Name == path.Base(urlPath) {
				return ecosystem.BuildStubArchive(path.Ext(locked.Name), p.Name+"-"+p.Version+"/PKG-INFO", p.formatMetadata())
			}
		}
	}
	return nil
}
