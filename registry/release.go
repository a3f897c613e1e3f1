package registry

import "slices"

// InspectionRules enable release inspection for an ecosystem. Its Document must implement ReleaseDocument.
type InspectionRules struct {
	// SortVersions sorts in the order of Descriptor.CompareVersions, and parses each version only once.
	SortVersions func(versions []string)
	// SelectSampleFiles returns the indexes of the files that represent a version when no client has requested a
	// particular one. It is nil if every version has exactly one file.
	SelectSampleFiles func(fileNames []string) []int
}

// ReleaseDocument is a Document that supplies the metadata for release inspection.
type ReleaseDocument interface {
	// GetReleaseMetadata returns what the index states about file. The result shares no memory with the index.
	GetReleaseMetadata(file int) ReleaseMetadata
}

// ReleaseMetadata is the part of an index entry that release inspection compares between versions. A field is zero if
// the index does not state it.
type ReleaseMetadata struct {
	// Dependencies are the canonical names of the packages that an install can fetch from the same registry, with any
	// alias resolved. RemoteDependencies describe those that it fetches from elsewhere.
	Dependencies, RemoteDependencies []string
	// InstallScript describes the commands that an install runs.
	InstallScript string
	// Publisher is the account that uploaded the file. It is empty for a trusted publisher.
	Publisher string
	// Repository identifies the source repository, and is equal for all URLs of one repository.
	Repository                         string
	HasProvenance, HasTrustedPublisher bool
	// IsSource is true if clients must build the file, and would prefer a prebuilt file of the same version.
	IsSource bool
}

// NewVersionSorter returns an InspectionRules.SortVersions function. compare orders two results of parse.
func NewVersionSorter[V any](parse func(string) V, compare func(a, b V) int) func([]string) {
	type entry struct {
		text   string
		parsed V
	}
	return func(versions []string) {
		entries := make([]entry, len(versions))
		for i, version := range versions {
			entries[i] = entry{version, parse(version)}
		}
		slices.SortFunc(entries, func(a, b entry) int { return compare(a.parsed, b.parsed) })
		for i := range entries {
			versions[i] = entries[i].text
		}
	}
}

// CompareParsedVersions orders two parsed versions. nil represents an invalid version, which sorts first.
func CompareParsedVersions[V any, P interface {
	*V
	Compare(P) int
}](a, b P) int {
	switch {
	case a != nil && b != nil:
		return a.Compare(b)
	case a != nil:
		return 1
	case b != nil:
		return -1
	default:
		return 0
	}
}
