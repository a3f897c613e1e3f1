package pypi

import (
	"iter"
	"regexp"
	"strings"
	"sync"

	"offing/registry"
)

var (
	// requirementPattern matches a PEP 508 requirement without a URL: name, extras, specifiers and marker.
	requirementPattern = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`^\s*([\w.-]+)\s*(?:\[[^\]]*\])?\s*\(?([^;()@]*)\)?\s*(?:;([\s\S]*))?$`)
	})
	extraMarkerPattern = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\bextra\s*==|==\s*extra\b`) })
)

var lineBreakRemover = strings.NewReplacer("\r", "", "\n", "")

// Values of a header beyond these limits are ignored. That releases nothing, because each dependency is evaluated when a
// client requests it.
const maxValueCount, maxValueLength = 10_000, 4096

// parseCoreMetadata returns the dependencies in a core metadata file.
func parseCoreMetadata(metadata []byte) (manifest registry.Manifest) {
	for value := range iterateHeaderValues(metadata, "Requires-Dist") {
		switch dependency, isExtra, ok := parseRequirement(value); {
		case ok && isExtra:
			manifest.Extras = append(manifest.Extras, dependency)
		case ok:
			manifest.Dependencies = append(manifest.Dependencies, dependency)
		}
	}
	return manifest
}

// iterateHeaderValues yields the values of the header name in a core metadata file, whose headers end at an empty line.
// It does not use net/textproto, which rejects the control characters that some licence texts contain.
func iterateHeaderValues(metadata []byte, name string) iter.Seq[string] {
	return func(yield func(string) bool) {
		text := string(metadata)
		for valueCount := 0; text != "" && text[0] != '\r' && text[0] != '\n' && valueCount < maxValueCount; {
			var header string
			header, text = cutHeader(text)
			if field, value, _ := strings.Cut(header, ":"); strings.EqualFold(field, name) && len(value) <= maxValueLength {
				if valueCount++; !yield(lineBreakRemover.Replace(value)) {
					return
				}
			}
		}
	}
}

// cutHeader splits text after its first header, which includes the indented lines that follow it.
func cutHeader(text string) (header, remainder string) {
	end := 0
	for line := range strings.Lines(text) {
		if end > 0 && line[0] != ' ' && line[0] != '\t' {
			break
		}
		end += len(line)
	}
	return text[:end], text[end:]
}

// parseRequirement parses one Requires-Dist value. ok is false for a requirement that is not fetched from the index.
func parseRequirement(text string) (dependency registry.Dependency, isExtra, ok bool) {
	parts := requirementPattern().FindStringSubmatch(text)
	if parts == nil {
		return dependency, false, false
	}
	specifiers, marker := strings.Join(strings.Fields(parts[2]), ""), strings.TrimSpace(parts[3])
	name, err := canonicalizeName(parts[1])
	if err != nil {
		return dependency, false, false
	}
	dependency = registry.Dependency{Name: strings.Clone(name), Range: strings.Clone(specifiers), Optional: marker != ""}
	if version := strings.TrimLeft(dependency.Range, "="); strings.HasPrefix(specifiers, "==") && isValidVersion(version) {
		dependency.Range, dependency.Exact = version, true
	} else if _, err := parseRange(specifiers); err != nil {
		dependency.Range = ""
	}
	return dependency, extraMarkerPattern().MatchString(marker), true
}
