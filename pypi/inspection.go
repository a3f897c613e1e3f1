package pypi

import (
	"slices"
	"strings"

	"offing/registry"
)

var inspectionRules = &registry.InspectionRules{
	SortVersions:      registry.NewVersionSorter(parseVersion, parsedVersion.compareTo),
	SelectSampleFiles: selectSampleFiles,
}

func isWheel(filename string) bool { return strings.HasSuffix(filename, ".whl") }

// GetReleaseMetadata implements registry.ReleaseDocument. The dependencies are only in the file itself.
func (p *projectPage) GetReleaseMetadata(file int) registry.ReleaseMetadata {
	link := &p.links[file]
	return registry.ReleaseMetadata{HasProvenance: link.provenance != "", IsSource: !isWheel(link.Name)}
}

// selectSampleFiles returns the wheel that most clients are likely to install, and the source distribution.
func selectSampleFiles(filenames []string) (indexes []int) {
	for _, parts := range [][2]string{{"", "-any.whl"}, {"manylinux", "x86_64.whl"}, {"", ".whl"}} {
		if i := slices.IndexFunc(filenames, func(name string) bool { return strings.Contains(name, parts[0]) && strings.HasSuffix(name, parts[1]) }); i >= 0 {
			indexes = append(indexes, i)
			break
		}
	}
	if i := slices.IndexFunc(filenames, func(name string) bool { return !isWheel(name) }); i >= 0 {
		indexes = append(indexes, i)
	}
	return indexes
}
