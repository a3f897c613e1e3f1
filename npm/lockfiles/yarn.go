package lockfiles

import (
	"bytes"
	"fmt"
	"net/url"
	"strings"

	"offing/internal/ecosystem/lockfile"
)

func parseYarnLock(r *lockfile.Reader) error {
	if bytes.HasPrefix(r.Text, []byte("__metadata:")) || bytes.Contains(r.Text, []byte("\n__metadata:")) {
		return parseYarnBerryLock(r)
	}
	return parseYarnClassicLock(r)
}

// parseYarnClassicLock parses the Yarn 1 format. Each block has a line of the patterns that a package
// satisfies, followed by fields that are indented by two spaces.
func parseYarnClassicLock(r *lockfile.Reader) error {
	type block struct {
		line    int
		pattern string
		fields  map[string]string
	}
	var blocks []block
	lineNumber := 0
	for line := range strings.Lines(string(r.Text)) {
		lineNumber++
		switch content := strings.TrimSpace(line); {
		case content == "", content[0] == '#', len(blocks) > 0 && strings.HasPrefix(line, "    "):
		case line[0] != ' ' && strings.HasSuffix(content, ":"):
			pattern, _, _ := strings.Cut(strings.TrimSuffix(content, ":"), ",")
			blocks = append(blocks, block{lineNumber, strings.Trim(pattern, `"`), map[string]string{}})
		case len(blocks) > 0 && strings.HasPrefix(line, "  ") && strings.Count(content, `"`)%2 == 0:
			key, value, _ := strings.Cut(content, " ")
			blocks[len(blocks)-1].fields[strings.Trim(key, `":`)] = strings.Trim(value, `" `)
		default:
			r.DeferError(fmt.Errorf("line %d is not valid yarn.lock syntax", lineNumber))
		}
	}
	if len(blocks) == 0 && !bytes.Contains(r.Text, []byte("yarn lockfile v1")) {
		r.DeferError(lockfile.ErrNoFormatVersion)
	}
	for _, b := range blocks {
		if b.fields["version"] == "" {
			r.DeferError(fmt.Errorf("the package on line %d has no version", b.line))
			continue
		}
		name, requested := splitNameAndVersion(b.pattern)
		if alias, ok := strings.CutPrefix(requested, "npm:"); ok {
			name, requested = splitNameAndVersion(alias)
		}
		var e lockfile.Entry
		if b.fields["resolved"] == "" && strings.ContainsAny(requested, ":/") {
			e = newSourceEntry(r, requested, name, b.fields["version"])
		}
		addPackage(r, b.line, name, b.fields["version"], b.fields["resolved"], b.fields["integrity"], e)
	}
	return nil
}

// resolveBerryPatch returns the package that source patches, through at most maxPatchDepth patches. It returns any
// other source unchanged.
func resolveBerryPatch(name, source string) (patchedName, patchedSource string) {
	const maxPatchDepth = 8
	for range maxPatchDepth {
		patch, isPatch := strings.CutPrefix(source, "patch:")
		patch, _, _ = strings.Cut(patch, "#")
		patched, err := url.PathUnescape(patch)
		if !isPatch || err != nil {
			break
		}
		name, source = splitNameAndVersion(patched)
	}
	return name, source
}

// parseYarnBerryLock parses the YAML format of Yarn 2 and later, in which a resolution is NAME@PROTOCOL:SOURCE::PARAMETERS.
func parseYarnBerryLock(r *lockfile.Reader) error {
	documents, err := parseYAMLDocuments(r)
	if err != nil {
		return err
	}
	hasRootEntry := false
	for _, lock := range documents {
		for key, p := range iterateMapping(lock) {
			if key.Value == "__metadata" {
				continue
			}
			name, source := splitNameAndVersion(getMappingValue(p, "resolution").Value)
			if source == "" {
				r.DeferError(fmt.Errorf("the package on line %d has no resolution", key.Line))
				continue
			}
			if source == "workspace:." {
				hasRootEntry = true
				continue
			}
			name, source = resolveBerryPatch(name, source)
			source, query, _ := strings.Cut(source, "::")
			parameters, _ := url.ParseQuery(query) // Yarn also ignores invalid parameters.
			if version, ok := strings.CutPrefix(source, "npm:"); ok {
				addPackage(r, key.Line, name, version, parameters.Get("__archiveUrl"), "", lockfile.Entry{HasEscapedURL: true})
			} else {
				addPackage(r, key.Line, name, "", "", "", newSourceEntry(r, source, name, getMappingValue(p, "version").Value))
			}
		}
	}
	// Yarn accepts a file without the root workspace's entry, but never generates one.
	if !hasRootEntry && (len(r.Entries) == 0 || bytes.HasPrefix(r.Text, []byte("# This file is generated"))) {
		return fmt.Errorf("%w: the root workspace has no entry", lockfile.ErrTruncated)
	}
	return nil
}
