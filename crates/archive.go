package crates

import (
	"path"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"offing/internal/lib/textfile"
	"offing/registry"
	"offing/registry/policy"
)

const manifestFile = "Cargo.toml"

// The limits on the files that crateAnalyzer parses. TOML takes many times its size in memory.
const maxManifestSize, maxSourceSize = 1 << 20, 16 << 20

func getArchiveLayout(string) registry.ArchiveLayout {
	return registry.ArchiveLayout{StripsRoot: true, ManifestPath: manifestFile, NewAnalyzer: func() registry.ArchiveAnalyzer {
		return &crateAnalyzer{sources: map[string]rustSource{}}
	}}
}

// cargoManifest has the keys of Cargo.toml that identify a crate and select its build-time code.
type cargoManifest struct {
	Package struct {
		Name, Version string
		// Build is a path, a list of paths or a boolean.
		Build any
	}
	Lib struct {
		Path string
		// cargo accepts both spellings of each key.
		ProcMacro       bool     `toml:"proc-macro"`
		LegacyProcMacro bool     `toml:"proc_macro"`
		CrateType       []string `toml:"crate-type"`
		LegacyCrateType []string `toml:"crate_type"`
	}
}

// listEntryPoints returns the root files of the build scripts, and of the library if it is a procedural macro.
func (m *cargoManifest) listEntryPoints() (paths []string) {
	switch build := m.Package.Build.(type) {
	case string:
		paths = append(paths, build)
	case []any:
		for _, element := range build {
			script, _ := element.(string)
			paths = append(paths, script)
		}
	default:
		if build != false {
			paths = append(paths, "build.rs")
		}
	}
	if lib := m.Lib; lib.ProcMacro || lib.LegacyProcMacro || slices.Contains(slices.Concat(lib.CrateType, lib.LegacyCrateType), "proc-macro") {
		if lib.Path == "" {
			return append(paths, "src/lib.rs")
		}
		return append(paths, lib.Path)
	}
	return paths
}

// crateAnalyzer implements registry.ArchiveAnalyzer. The manifest may come after the sources, so it records all of them.
type crateAnalyzer struct {
	manifest []byte
	// sources is keyed by foldPath.
	sources        map[string]rustSource
	referenceCount int
}

// foldPath maps the spellings of a path that name one file on macOS or Windows to one string.
func foldPath(filePath string) string {
	return path.Clean(strings.ToLower(strings.ReplaceAll(filePath, `\`, "/")))
}

func (a *crateAnalyzer) GetSizeLimit(filePath string) int64 {
	switch {
	case strings.EqualFold(filePath, manifestFile):
		return maxManifestSize
	case strings.EqualFold(path.Ext(filePath), ".rs"):
		return maxSourceSize
	default:
		return 0
	}
}

func (a *crateAnalyzer) AnalyzeFile(filePath string, content []byte) {
	if strings.EqualFold(filePath, manifestFile) {
		a.manifest = append(a.manifest[:0], content...)
	} else if source := parseRustSource(filePath, content); a.referenceCount+len(source.references) <= maxReferenceCount {
		a.sources[foldPath(filePath)], a.referenceCount = source, a.referenceCount+len(source.references)
	} else {
		a.sources[foldPath(filePath)] = rustSource{findings: []registry.ArchiveFinding{
			{SignalID: policy.SignalIncompleteScan, Kind: "has too many modules to inspect", File: filePath},
		}}
	}
}

func (a *crateAnalyzer) BuildSummary() registry.ArchiveSummary {
	var manifest cargoManifest
	err := toml.Unmarshal(textfile.TrimUTF8BOM(a.manifest), &manifest)
	summary := registry.ArchiveSummary{Name: manifest.Package.Name, Version: manifest.Package.Version, ManifestPath: manifestFile}
	if err != nil {
		summary.Findings = append(summary.Findings, registry.ArchiveFinding{
			SignalID: policy.SignalIncompleteScan, Kind: "has a manifest that cannot be parsed", Excerpt: err.Error(), File: manifestFile,
		})
	}
	// Follow modules and includes from the entry points. Each source is removed when it is visited.
	for queue := manifest.listEntryPoints(); len(queue) > 0; queue = queue[1:] {
		filePath := foldPath(queue[0])
		source := a.sources[filePath]
		delete(a.sources, filePath)
		if path.Ext(filePath) != ".rs" {
			source.findings = []registry.ArchiveFinding{{SignalID: policy.SignalIncompleteScan, Kind: "has build-time code outside .rs files", File: queue[0]}}
		}
		for _, finding := range source.findings {
			if !slices.ContainsFunc(summary.Findings, func(f registry.ArchiveFinding) bool { return f.Kind == finding.Kind }) {
				summary.Findings = append(summary.Findings, finding)
			}
		}
		for _, reference := range source.references {
			queue = append(queue, listReferencedPaths(filePath, reference)...)
		}
	}
	return summary
}

// listReferencedPaths returns the files that a reference in the source at filePath can name.
func listReferencedPaths(filePath, reference string) []string {
	directory := path.Dir(filePath)
	if strings.HasSuffix(reference, ".rs") {
		return []string{path.Join(directory, reference)}
	}
	// The submodules of a root file or a mod.rs are beside it. Those of a.rs are in the directory a.
	beside, below := path.Join(directory, reference), path.Join(strings.TrimSuffix(filePath, ".rs"), reference)
	return []string{beside + ".rs", beside + "/mod.rs", below + ".rs", below + "/mod.rs"}
}
