package pypi

import (
	"path"
	"strings"

	"offing/internal/lib/textfile"
	"offing/registry"
	"offing/registry/policy"
)

const wheelManifestPath, sdistManifestPath = ".dist-info/METADATA", "PKG-INFO"

// maxAnalyzedSize limits each file that distributionAnalyzer parses.
const maxAnalyzedSize = 4 << 20

func getArchiveLayout(fileName string) registry.ArchiveLayout {
	extension := strings.ToLower(path.Ext(fileName))
	if extension != ".whl" && extension != ".egg" {
		return registry.ArchiveLayout{
			IsZip: extension == ".zip", MayBeSniffed: true, StripsRoot: true, Variant: []string{"sdist", extension},
			ManifestPath: sdistManifestPath, NewAnalyzer: func() registry.ArchiveAnalyzer { return &distributionAnalyzer{isSdist: true} },
		}
	}
	// The name ends with the Python, ABI and platform tags. A platform tag has a version, as in manylinux_2_28_x86_64.
	remainder, platform, _ := strings.CutLast(strings.TrimSuffix(fileName, path.Ext(fileName)), "-")
	_, abi, _ := strings.CutLast(remainder, "-")
	system, _, _ := strings.Cut(platform, "_")
	_, architecture, _ := strings.CutLast(platform, "_")
	return registry.ArchiveLayout{
		IsZip: true, Variant: []string{extension, strings.TrimRight(system, "0123456789"), architecture, abi, platform},
		ManifestPath: wheelManifestPath, GetStablePath: getStableWheelPath,
		NewAnalyzer: func() registry.ArchiveAnalyzer { return &distributionAnalyzer{} },
	}
}

// getStableWheelPath removes NAME-VERSION from the directories NAME-VERSION.dist-info and NAME-VERSION.data.
func getStableWheelPath(filePath string) string {
	root, remainder, ok := strings.Cut(filePath, "/")
	if extension := path.Ext(root); ok && (extension == ".dist-info" || extension == ".data") {
		return extension + "/" + remainder
	}
	return filePath
}

// distributionAnalyzer implements registry.ArchiveAnalyzer for a wheel or an sdist.
type distributionAnalyzer struct {
	isSdist  bool
	manifest []byte
	summary  registry.ArchiveSummary
}

func (a *distributionAnalyzer) isManifest(filePath string) bool {
	if a.isSdist {
		return filePath == sdistManifestPath
	}
	return strings.HasSuffix(filePath, wheelManifestPath) && getStableWheelPath(filePath) == wheelManifestPath
}

func (a *distributionAnalyzer) GetSizeLimit(filePath string) int64 {
	if a.isManifest(filePath) || a.isStartupFile(filePath) {
		return maxAnalyzedSize
	}
	return 0
}

// isStartupFile reports whether the module site reads the file at filePath whenever an interpreter starts.
func (a *distributionAnalyzer) isStartupFile(filePath string) bool {
	directory, name := path.Split(strings.ToLower(filePath))
	switch extension := path.Ext(name); {
	case name == "__init__.py":
		directory, name = path.Split(strings.TrimSuffix(directory, "/"))
		return isCustomizationModule(name) && a.isSiteDirectory(directory)
	case extension == ".pth" || extension == ".start":
		return a.isSiteDirectory(directory)
	default:
		module, _, _ := strings.Cut(name, ".")
		return isCustomizationModule(module) && a.isSiteDirectory(directory)
	}
}

func isCustomizationModule(name string) bool {
	return name == "sitecustomize" || name == "usercustomize"
}

// isSiteDirectory reports whether the files in directory, which is empty or ends in a slash, can be installed directly
// in site-packages. For an sdist, that is up to its build backend, so this covers the conventional layouts.
func (a *distributionAnalyzer) isSiteDirectory(directory string) bool {
	if a.isSdist {
		return directory == "" || directory == "src/"
	}
	scheme, isData := strings.CutPrefix(getStableWheelPath(directory), ".data/")
	return directory == "" || isData && (scheme == "purelib/" || scheme == "platlib/" || strings.HasSuffix(scheme, "/site-packages/"))
}

func (a *distributionAnalyzer) AnalyzeFile(filePath string, content []byte) {
	if !a.isManifest(filePath) {
		if finding, ok := findStartupCode(filePath, content); ok {
			a.summary.Findings = append(a.summary.Findings, finding)
		}
		return
	}
	if previous := a.summary.ManifestPath; previous != "" && previous != filePath {
		a.summary.Findings = append(a.summary.Findings, registry.ArchiveFinding{
			SignalID: policy.SignalAmbiguousArchive, Kind: "has two .dist-info directories", File: filePath,
		})
	}
	a.summary.ManifestPath, a.manifest = filePath, append(a.manifest[:0], content...)
}

func (a *distributionAnalyzer) BuildSummary() registry.ArchiveSummary {
	a.summary.Name, a.summary.Version = getHeaderValue(a.manifest, "Name"), getHeaderValue(a.manifest, "Version")
	a.summary.Manifest = parseCoreMetadata(a.manifest)
	return a.summary
}

func getHeaderValue(metadata []byte, name string) string {
	for value := range iterateHeaderValues(metadata, name) {
		return strings.TrimSpace(value)
	}
	return ""
}

// findStartupCode returns the first line of a startup file that Python executes: an import in a .pth file, and
// anything but a comment in another file.
func findStartupCode(filePath string, content []byte) (registry.ArchiveFinding, bool) {
	isPathFile, lineNumber := strings.EqualFold(path.Ext(filePath), ".pth"), 0
	for physicalLine := range strings.Lines(string(textfile.TrimUTF8BOM(content))) {
		lineNumber++
		// These are the separators of str.splitlines.
		for line := range strings.FieldsFuncSeq(physicalLine, func(r rune) bool { return strings.ContainsRune("\n\r\v\f\x1c\x1d\x1e\u0085\u2028\u2029", r) }) {
			line = strings.TrimSpace(line)
			if strings.HasPrefix(line, "import ") || strings.HasPrefix(line, "import\t") || !isPathFile && line != "" && line[0] != '#' {
				return registry.ArchiveFinding{
					SignalID: policy.SignalStartupCode, Kind: "adds code that runs whenever Python starts", Excerpt: strings.Clone(line[:min(len(line), maxNameLength)]), File: filePath, Line: lineNumber,
				}, true
			}
		}
	}
	return registry.ArchiveFinding{}, false
}
