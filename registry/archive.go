package registry

// ArchiveLayout describes how an ecosystem's clients unpack one file, for release inspection.
type ArchiveLayout struct {
	// IsZip is false for a tar file. MayBeSniffed is true if a client selects the format by content.
	IsZip, MayBeSniffed bool
	// StripsRoot is true if clients remove the first component of every path.
	StripsRoot bool
	// Variant distinguishes the files of one version, and is the same in every version: a wheel's tags, for example.
	// Its most significant part is first.
	Variant []string
	// ManifestPath is the stable path of the manifest.
	ManifestPath string
	// GetStablePath removes the version from a path, so that a diff can pair the files of two releases. It may be nil.
	GetStablePath func(path string) string
	// NewAnalyzer returns the analyzer for one pass over the archive.
	NewAnalyzer func() ArchiveAnalyzer
}

// ArchiveAnalyzer finds the files of one archive that clients execute without an import. It performs no I/O.
type ArchiveAnalyzer interface {
	// GetSizeLimit returns the size in bytes up to which AnalyzeFile accepts the file at path, or zero if it does not
	// need that file.
	GetSizeLimit(path string) int64
	// AnalyzeFile must not retain content. If a path occurs twice, clients keep the last file.
	AnalyzeFile(path string, content []byte)
	// BuildSummary is called once, after the last file. Slow parsing belongs here, because a path can occur many times.
	BuildSummary() ArchiveSummary
}

// ArchiveSummary is the result of an ArchiveAnalyzer.
type ArchiveSummary struct {
	// Name and Version are those in the archive's manifest, which is the file ManifestPath. Each may be empty.
	Name, Version, ManifestPath string
	// Manifest is the zero value if the index is the only source of dependencies that clients use.
	Manifest Manifest
	// MustMatchIndex is true if the publisher uploads the index entry separately, so that it can disagree with Manifest.
	MustMatchIndex bool
	Findings       []ArchiveFinding
}

// ArchiveFinding is one occurrence of a construct that is a signal if the baseline has fewer of its kind. It is part
// of the stored format.
type ArchiveFinding struct {
	// SignalID is the ID of that signal.
	SignalID string `json:"id"`
	// Kind is a clause such as "adds an install script". It is the same in every release that has the construct.
	Kind string `json:"kind"`
	// Excerpt quotes the package, and may be empty.
	Excerpt string `json:"excerpt,omitempty"`
	// File is empty for the archive as a whole. Line counts from 1, and is zero for a file as a whole.
	File string `json:"file,omitempty"`
	Line int    `json:"line,omitzero"`
}
