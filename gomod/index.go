package gomod

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/mod/modfile"
	"golang.org/x/mod/module"
	"golang.org/x/mod/semver"

	"offing/registry"
	"offing/registry/policy"
)

// maxListedVersions is several times the length of the longest public list, which is that of the toolchains.
const maxListedVersions = 30_000

// The formats of a moduleIndex. latestFormat is only the version; the handler serves that version's .info file.
var (
	listFormat   = registry.IndexFormat{Name: "list", ContentType: plainTextType}
	latestFormat = registry.IndexFormat{Name: "latest", ContentType: plainTextType}
)

// The indexes of the files of one version.
const (
	infoIndex = iota
	modIndex
	zipIndex
	filesPerVersion
)

func newVersionFiles(version string) [filesPerVersion]registry.File {
	return [...]registry.File{
		infoIndex: {Name: version + infoSuffix, Version: version, IsReencodable: true},
		modIndex:  {Name: version + modSuffix, Version: version},
		zipIndex:  {Name: version + zipSuffix, Version: version},
	}
}

// moduleIndex is the index of one module. It implements registry.Document, and is part of the stored format.
type moduleIndex struct {
	// Versions are upstream's list, in ascending order.
	Versions []string `json:"versions"`
	// Retractions are those in the go.mod file of RetractedBy, which is the latest of Versions.
	Retractions []retraction `json:"retractions,omitempty"`
	RetractedBy string       `json:"retracted_by,omitempty"`
	// Head is upstream's answer to @latest. It is fetched only if Versions is empty or entirely retracted.
	Head string `json:"head,omitempty"`
}

// retraction is a closed interval of versions.
type retraction struct {
	Low  string `json:"low"`
	High string `json:"high"`
}

// parseVersionList parses the response to @v/list. Like the go command, it skips a line that has no valid version.
func parseVersionList(name string, body []byte) (*moduleIndex, error) {
	index, hasVersion := &moduleIndex{}, false
	for line := range strings.Lines(string(body)) {
		for version := range strings.FieldsSeq(line) {
			if hasVersion = hasVersion || semver.IsValid(version); isExactVersion(name, version) {
				index.Versions = append(index.Versions, version)
			}
			break // A timestamp may follow.
		}
		if len(index.Versions) > maxListedVersions {
			return nil, fmt.Errorf("the list has more than %d versions", maxListedVersions)
		}
	}
	if !utf8.Valid(body) || !hasVersion && len(bytes.TrimSpace(body)) > 0 {
		return nil, errors.New("the response is not a list of versions")
	}
	semver.Sort(index.Versions)
	index.Versions = slices.Compact(index.Versions)
	return index, nil
}

// selectLatest returns the version that the go command would treat as the latest of versions, which are in ascending
// order. It prefers a release to a prerelease, then a prerelease to a pseudo-version, and then a compatible version.
func selectLatest(versions []string) (latest string) {
	bestRank := 0
	for _, version := range versions {
		rank := 5
		if module.IsPseudoVersion(version) {
			rank = 1
		} else if semver.Prerelease(version) != "" {
			rank = 3
		}
		if semver.Build(version) == "" {
			rank++
		}
		if rank >= bestRank {
			latest, bestRank = version, rank
		}
	}
	return latest
}

// setRetractions reads the retractions from text, which is the go.mod file of version.
func (x *moduleIndex) setRetractions(version string, text []byte) {
	file, err := modfile.ParseLax("go.mod", text, nil)
	if err != nil {
		return // The go command ignores such a file's retractions too.
	}
	for _, retract := range file.Retract[:min(len(file.Retract), 1000)] {
		x.RetractedBy, x.Retractions = version, append(x.Retractions, retraction{retract.Low, retract.High})
	}
}

func (x *moduleIndex) isRetracted(version string) bool {
	return slices.ContainsFunc(x.Retractions, func(r retraction) bool {
		return semver.Compare(r.Low, version) <= 0 && semver.Compare(version, r.High) <= 0
	})
}

// listVersions returns Versions, followed by Head if they lack it.
func (x *moduleIndex) listVersions() []string {
	if x.Head == "" || slices.Contains(x.Versions, x.Head) {
		return x.Versions
	}
	return append(slices.Clip(x.Versions), x.Head)
}

// listFiles returns the files of each of listVersions.
func (x *moduleIndex) listFiles() (files []registry.File) {
	for _, version := range x.listVersions() {
		versionFiles := newVersionFiles(version)
		files = append(files, versionFiles[:]...)
	}
	return files
}

// RenderIndex implements registry.Document.
//
// The go command reads retractions from the latest listed version. If that is hidden, it would select a version that
// the author has retracted, so the list omits those too. They can still be downloaded.
func (x *moduleIndex) RenderIndex(w *bufio.Writer, format registry.IndexFormat, view *registry.View) error {
	versions := x.listVersions()
	getZipFile := func(version string) int { return slices.Index(versions, version)*filesPerVersion + zipIndex }
	appliesRetractions := false
	if slices.Contains(versions, x.RetractedBy) {
		author := view.Files[getZipFile(x.RetractedBy)]
		isTrusted := author.Verdict != policy.Malware && author.Verdict != policy.Blocked && author.Verdict != policy.Removed
		appliesRetractions = isTrusted && (author.Visibility != registry.Visible || format == latestFormat)
	}
	var selectable, denied []string
	for i, version := range versions {
		switch visibility := view.Files[i*filesPerVersion+zipIndex].Visibility; {
		case visibility == registry.Denied:
			denied = append(denied, version)
		case visibility != registry.Visible, appliesRetractions && x.isRetracted(version):
		case format == latestFormat || i < len(x.Versions):
			selectable = append(selectable, version)
		}
	}
	switch {
	case format == listFormat:
		for _, version := range selectable {
			_, _ = w.WriteString(version + "\n")
		}
	case len(selectable) > 0:
		_, _ = w.WriteString(selectLatest(selectable))
	case len(denied) > 0:
		return registry.HiddenFileError(getZipFile(selectLatest(denied)))
	default:
		return registry.NewNotFoundError("the module has no version to select")
	}
	return nil
}

// GetManifest implements registry.Document. The requirements are in each version's .mod file.
func (*moduleIndex) GetManifest(int) registry.Manifest { return registry.Manifest{} }
