// Package content inspects the archive of a release. Scan reduces an archive to a few storable facts, Compare turns
// the facts of a release and its baseline into signals, and DiffArchives shows the differences to a person. Nothing
// is executed or written to disk.
package content

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"offing/internal/lib/archive"
	"offing/internal/lib/sanitize"
	"offing/registry"
	"offing/registry/policy"
)

// Version identifies the rules of Scan. Increase it when the same archive would give different Facts.
const Version = 1

// The limits on one archive. They also limit the time of a scan, which is linear in the decompressed size.
const (
	// An archive may expand to maxExpansionRatio times its size, but always to minSizeLimit and never beyond
	// maxSizeLimit bytes.
	maxExpansionRatio, minSizeLimit, maxSizeLimit = 32, 256 << 20, 8 << 30
	maxEntryCount                                 = 250_000
)

// The limits on Facts.
const (
	maxFindingsPerKind = 16
	maxDependencyCount = 500
	maxExcerptLength   = 80
	maxNameLength      = 300
)

// The kinds of finding with the signal policy.SignalIncompleteScan.
const (
	kindOverLimit        = "is too large to inspect in full"
	kindUnreadable       = "cannot be read in full"
	kindLargeFile        = "has a manifest or source file that is too large to inspect"
	kindManyDependencies = "has too many dependencies to inspect"
)

// Facts are the result of Scan. They are part of the stored format.
type Facts struct {
	// Name and Version are those in the archive's manifest, which is the file ManifestPath. Each may be empty.
	ManifestPath string `json:"manifest,omitempty"`
	Name         string `json:"name,omitempty"`
	Version      string `json:"version,omitempty"`
	// Dependencies are sorted, distinct, canonical names.
	Dependencies  []string `json:"dependencies,omitempty"`
	InstallScript bool     `json:"install_script,omitzero"`
	// MustMatchIndex is true if the index must have the same Dependencies and InstallScript.
	MustMatchIndex bool `json:"must_match,omitzero"`
	IsZip          bool `json:"zip,omitzero"`
	// Size is the total size of the files that were read, and NativeSize that of the native ones among them, in bytes.
	Size       int64                     `json:"size"`
	NativeSize int64                     `json:"native_size,omitzero"`
	Findings   []registry.ArchiveFinding `json:"findings,omitempty"`
}

// listDependencyNames returns the sorted, distinct names of the dependencies of manifest.
func listDependencyNames(manifest *registry.Manifest) []string {
	names := make([]string, len(manifest.Dependencies))
	for i, dependency := range manifest.Dependencies {
		names[i] = dependency.Name
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Archive is one file of a release.
type Archive struct {
	Layout  registry.ArchiveLayout
	Content io.ReaderAt
	Size    int64
}

// walkFiles calls archive.WalkFiles with the layout and the limits of a.
func (a *Archive) walkFiles(ctx context.Context, visit func(archive.File) error) ([]archive.Ambiguity, error) {
	return archive.WalkFiles(ctx, a.Content, a.Size, archive.Options{
		IsZip: a.Layout.IsZip, MayBeSniffed: a.Layout.MayBeSniffed, StripsRoot: a.Layout.StripsRoot,
		MaxSize: min(max(a.Size*maxExpansionRatio, minSizeLimit), maxSizeLimit), MaxEntryCount: maxEntryCount,
	}, visit)
}

// scanner holds the state of one call to Scan.
type scanner struct {
	facts        Facts
	analyzer     registry.ArchiveAnalyzer
	countsByKind map[string]int
	window       *windowBuffer
	// fileBuffer holds the current file if the analyzer needs it.
	fileBuffer []byte
}

var windowBuffers = sync.Pool{New: func() any { return new(windowBuffer) }}

// Scan reads the size bytes of source, which are the archive of file, in one pass. descriptor.GetArchiveLayout must
// not be nil. Scan fails only with an error of ctx or source: an archive that is corrupt or over a limit is a finding.
func Scan(ctx context.Context, descriptor *registry.Descriptor, file registry.File, source io.ReaderAt, size int64) (*Facts, error) {
	layout := descriptor.GetArchiveLayout(file.Name)
	s := scanner{facts: Facts{IsZip: layout.IsZip}, analyzer: layout.NewAnalyzer(), countsByKind: map[string]int{}, window: windowBuffers.Get().(*windowBuffer)}
	defer windowBuffers.Put(s.window)
	ambiguities, err := (&Archive{layout, source, size}).walkFiles(ctx, s.scanFile)
	switch {
	case errors.Is(err, archive.ErrLimit):
		s.addFinding(registry.ArchiveFinding{SignalID: policy.SignalIncompleteScan, Kind: kindOverLimit, Excerpt: err.Error()})
	case errors.Is(err, archive.ErrFormat):
		s.addFinding(registry.ArchiveFinding{SignalID: policy.SignalIncompleteScan, Kind: kindUnreadable, Excerpt: err.Error()})
	case err != nil:
		return nil, fmt.Errorf("read the archive %s: %w", file.Name, err)
	}
	for _, ambiguity := range ambiguities {
		s.addFinding(registry.ArchiveFinding{SignalID: policy.SignalAmbiguousArchive, Kind: ambiguity.Description, File: ambiguity.Path})
	}
	s.addSummary(s.analyzer.BuildSummary())
	facts := s.facts
	return &facts, nil
}

func (s *scanner) addSummary(summary registry.ArchiveSummary) {
	s.facts.Name, s.facts.Version = formatText(summary.Name, maxNameLength), formatText(summary.Version, maxNameLength)
	s.facts.ManifestPath = formatText(summary.ManifestPath, maxNameLength)
	for _, finding := range summary.Findings {
		s.addFinding(finding)
	}
	if names := listDependencyNames(&summary.Manifest); len(names) <= maxDependencyCount {
		s.facts.Dependencies, s.facts.InstallScript, s.facts.MustMatchIndex = names, summary.Manifest.InstallScript, summary.MustMatchIndex
	} else {
		s.addFinding(registry.ArchiveFinding{SignalID: policy.SignalIncompleteScan, Kind: kindManyDependencies})
	}
}

func (s *scanner) addFinding(finding registry.ArchiveFinding) {
	if s.countsByKind[finding.Kind]++; s.countsByKind[finding.Kind] <= maxFindingsPerKind {
		finding.File, finding.Excerpt = formatText(finding.File, maxNameLength), formatText(strings.TrimSpace(finding.Excerpt), maxExcerptLength)
		s.facts.Findings = append(s.facts.Findings, finding)
	}
}

func (s *scanner) scanFile(file archive.File) error {
	s.facts.Size += file.Size
	if sizeLimit := s.analyzer.GetSizeLimit(file.Path); sizeLimit == 0 {
		return s.scanContent(file, nil)
	} else if file.Size > sizeLimit {
		s.addFinding(registry.ArchiveFinding{SignalID: policy.SignalIncompleteScan, Kind: kindLargeFile, File: file.Path})
		return s.scanContent(file, nil)
	}
	s.fileBuffer = s.fileBuffer[:0]
	err := s.scanContent(file, func(chunk []byte) { s.fileBuffer = append(s.fileBuffer, chunk...) })
	if err == nil {
		s.analyzer.AnalyzeFile(file.Path, s.fileBuffer)
	}
	return err
}

// formatText returns a printable copy of untrusted text, of at most maxLength bytes.
func formatText(text string, maxLength int) string {
	return strings.Clone(sanitize.TruncateText(escapeUnprintable(text[:min(len(text), maxLength+1)]), maxLength))
}
