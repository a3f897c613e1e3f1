package fix

import (
	"cmp"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/internal/lib/textfile"
)

// Edit is a change that the user must make to a file.
type Edit struct {
	File string `json:"file"`
	// Line is zero, and Old is empty, if New is to be added to the file.
	Line int `json:"line,omitzero"`
	// Package has the form "npm:axios".
	Package string `json:"package"`
	Version string `json:"version"`
	Old     string `json:"old,omitempty"`
	New     string `json:"new"`
}

// listManifestEdits returns the edits that would let a later run replace p.retained.
func listManifestEdits(p *plan, ecosystemID, lockfilePath string, updater *ecosystem.Updater) (edits []Edit) {
	for requirement, change := range p.newVersions {
		specifier := formatSpecifier(requirement.Specifier, change, updater.ExactOperator)
		for _, edit := range findSpecifierEdits(requirement, specifier) {
			edit.Package, edit.Version = ecosystemID+":"+requirement.Name, change.version
			edits = append(edits, edit)
		}
	}
	slices.SortFunc(edits, func(a, b Edit) int {
		return cmp.Or(cmp.Compare(a.File, b.File), a.Line-b.Line, cmp.Compare(a.Package, b.Package))
	})
	for _, spec := range p.overrides {
		if updater.FormatOverride != nil {
			fileName, text := updater.FormatOverride(spec.Name, spec.Version)
			edits = append(edits, Edit{File: filepath.Join(filepath.Dir(lockfilePath), fileName), Package: spec.Package.String(), Version: spec.Version, New: text})
		}
	}
	return edits
}

// formatSpecifier returns a specifier that admits change.version. It changes only the lower bound of specifier if
// that suffices.
func formatSpecifier(specifier string, change requirementChange, exactOperator string) string {
	match := regexp.MustCompile(`^((?:>=|[\^~=]*)\s*)v?\d[\w.+!-]*((?:\s*,|\s)[^|]*)?$`).FindStringSubmatch(specifier)
	if match == nil || match[2] != "" && !change.isDowngrade {
		return exactOperator + change.version
	}
	return match[1] + change.version + match[2]
}

// findSpecifierEdits returns an edit for each place in which the manifest declares requirement. The specifier follows
// the key directly, or in the "version" field of a table.
func findSpecifierEdits(requirement ecosystem.Requirement, newSpecifier string) (edits []Edit) {
	content, _ := textfile.ReadText(requirement.Path) // The updater has just read the file.
	text := string(content)
	const separator = `(?:\s*\[[^\]\n]*\])?["']?\s*[:=(@]?\s*["']?(?:npm:\S+@)?|["']?\s*(?:=\s*\{[^}]*?|\.|\][^\[]*?)\bversion\s*=\s*["']`
	pattern := regexp.MustCompile(`(?m)(?:^|[\s"'.{,])` + regexp.QuoteMeta(requirement.Key) + `(?:` + separator + `)(` + regexp.QuoteMeta(requirement.Specifier) + `)(?:[^\w.]|$)`)
	for _, match := range pattern.FindAllStringSubmatchIndex(text, -1) {
		start, end := match[2], match[3]
		before := text[strings.LastIndexByte(text[:start], '\n')+1 : start]
		after, _, _ := strings.Cut(text[end:], "\n")
		edits = append(edits, Edit{
			File: requirement.Path, Line: strings.Count(text[:start], "\n") + 1,
			Old: strings.TrimSpace(before + requirement.Specifier + after), New: strings.TrimSpace(before + newSpecifier + after),
		})
	}
	if len(edits) == 0 {
		return []Edit{{File: requirement.Path, Old: requirement.Key + " " + requirement.Specifier, New: requirement.Key + " " + newSpecifier}}
	}
	return edits
}

// buildManualEdit returns the replacement of the refused entry e, which no updater can change, by version. It quotes
// the entry's line if that has the version and no digest depends on it.
func buildManualEdit(e *lockfile.Entry, version string) Edit {
	edit := Edit{File: e.Path, Line: e.Line, Package: e.Spec.Package.String(), Version: version, Old: e.Spec.Name + " " + e.Spec.Version}
	content, _ := textfile.ReadText(e.Path) // The check has just read the file.
	if lines := strings.Split(string(content), "\n"); len(e.Artifacts) == 0 && 0 < e.Line && e.Line <= len(lines) && strings.Contains(lines[e.Line-1], e.Spec.Version) {
		edit.Old = strings.TrimSpace(lines[e.Line-1])
	}
	before, after, _ := strings.CutLast(edit.Old, e.Spec.Version)
	edit.New = before + version + after
	return edit
}
