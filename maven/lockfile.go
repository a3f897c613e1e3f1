package maven

import (
	"bytes"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"

	"offing/internal/ecosystem/lockfile"
	"offing/internal/lib/xmltree"
	"offing/storage/digest"
)

func newLockfileFormats() []*lockfile.Format {
	return []*lockfile.Format{
		{Descriptor: Protocol, FileNames: []string{"gradle.lockfile", "buildscript-gradle.lockfile", "settings-gradle.lockfile"}, ParseFile: parseGradleLockfile},
		{Descriptor: Protocol, FileNames: []string{"verification-metadata.xml"}, ParseFile: parseVerificationMetadata},
		{Descriptor: Protocol, FileNames: []string{pomName}, MatchPath: isProjectPOM, ParseFile: parseProjectPOM, IsHandwritten: true},
	}
}

// addEntry is lockfile.Reader.AddEntry with Maven's rules for versions, which need not start with a digit.
func addEntry(r *lockfile.Reader, line int, name, version string, entry lockfile.Entry) {
	switch {
	case entry.SkipReason != "":
	case isSnapshot(version):
		entry.SkipReason = "it is a snapshot, which the mirror does not serve"
	case !isValidVersion(version):
		entry.SkipReason = lockfile.SkipUnpinned
	}
	r.AddEntry(line, name, "0", entry)
	if added := &r.Entries[len(r.Entries)-1]; added.SkipReason == "" {
		added.Spec.Version = version
	}
}

// newFileEntry returns an entry for the version's file with extension, whose verdict can differ from the version's.
func newFileEntry(name, version, extension string, sources []string) lockfile.Entry {
	return lockfile.Entry{Artifacts: []lockfile.Artifact{{Name: formatFileName(name, version, extension)}}, Sources: sources}
}

// listGradleSources returns a lockfile.Entry.Sources value if a build script beside or above the file of r declares a
// repository by its URL. The file does not say which packages come from there, and their names may be private.
func listGradleSources(r *lockfile.Reader) []string {
	const maxDepth = 8
	declaration := regexp.MustCompile(`\bmaven\s*[({]`)
	dir, _ := filepath.Abs(r.Path)
	for range maxDepth {
		dir = filepath.Dir(dir)
		isRoot := false
		for _, name := range gradleBuildFiles {
			script, err := r.OpenRelatedFile(filepath.Join(dir, name))
			if err == nil && declaration.Match(script.Text) {
				return []string{"a repository in " + name}
			}
			isRoot = isRoot || err == nil && strings.HasPrefix(name, "settings")
		}
		if isRoot {
			break
		}
	}
	return nil
}

// parseGradleLockfile parses lines of the form GROUP:ARTIFACT:VERSION=CONFIGURATIONS. Gradle ends the file with "empty=".
func parseGradleLockfile(r *lockfile.Reader) error {
	lineNumber, isComplete, sources := 0, false, listGradleSources(r)
	for line := range bytes.Lines(r.Text) {
		lineNumber++
		text := string(bytes.TrimSpace(line))
		key, _, hasConfigurations := strings.Cut(text, "=")
		switch name, version, _ := strings.CutLast(key, ":"); {
		case text == "" || text[0] == '#':
		case key == "empty":
			isComplete = true
		case hasConfigurations && strings.Count(key, ":") == 2:
			addEntry(r, lineNumber, name, version, newFileEntry(name, version, "jar", sources))
		default:
			return fmt.Errorf("line %d: expected GROUP:ARTIFACT:VERSION=CONFIGURATIONS", lineNumber)
		}
	}
	if !isComplete {
		return fmt.Errorf(`%w: it has no "empty=" line`, lockfile.ErrTruncated)
	}
	return nil
}

func parseVerificationMetadata(r *lockfile.Reader) error {
	root, err := xmltree.ParseDocument(r.Text)
	if err != nil {
		return err
	}
	if root.Name != "verification-metadata" {
		return errors.New("the root element is not <verification-metadata>")
	}
	sources := listGradleSources(r)
	for _, component := range root.FindAll("components", "component") {
		version, entry := component.GetAttribute("version"), lockfile.Entry{Sources: sources}
		for _, element := range component.FindAll("artifact") {
			artifact := lockfile.Artifact{Name: version + "/" + element.GetAttribute("name")}
			for _, checksum := range element.Children {
				if d, err := digest.Parse(checksum.Name + ":" + checksum.GetAttribute("value")); err == nil {
					artifact.Digests = append(artifact.Digests, d)
				}
			}
			entry.Artifacts = append(entry.Artifacts, artifact)
		}
		addEntry(r, r.GetLineNumber(int64(component.Start)), component.GetAttribute("group")+":"+component.GetAttribute("name"), version, entry)
	}
	return nil
}
