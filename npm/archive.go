package npm

import (
	"bytes"
	"encoding/json/jsontext"
	"maps"
	"path"
	"slices"
	"strings"

	"offing/internal/lib/jsonscan"
	"offing/internal/lib/textfile"
	"offing/registry"
	"offing/registry/policy"
)

const manifestFile, gypFile, shrinkwrapFile = "package.json", "binding.gyp", "npm-shrinkwrap.json"

// maxManifestSize limits each file that tarballAnalyzer parses.
const maxManifestSize = 4 << 20

func getArchiveLayout(string) registry.ArchiveLayout {
	return registry.ArchiveLayout{StripsRoot: true, ManifestPath: manifestFile, NewAnalyzer: func() registry.ArchiveAnalyzer {
		return &tarballAnalyzer{findingsByPath: map[string]registry.ArchiveFinding{}}
	}}
}

// tarballAnalyzer implements registry.ArchiveAnalyzer. It ignores the case of paths, as macOS and Windows do.
type tarballAnalyzer struct {
	manifest       []byte
	findingsByPath map[string]registry.ArchiveFinding
}

// GetSizeLimit selects the files of bundled dependencies too, because npm runs their install scripts.
func (a *tarballAnalyzer) GetSizeLimit(filePath string) int64 {
	directory, name := path.Split(filePath)
	if (strings.EqualFold(name, manifestFile) || strings.EqualFold(name, gypFile)) && isPackageRoot(strings.ToLower(directory)) || strings.EqualFold(filePath, shrinkwrapFile) {
		return maxManifestSize
	}
	return 0
}

// isPackageRoot reports whether directory, which is empty or ends in a slash, is the root of the package or of a
// bundled dependency.
func isPackageRoot(directory string) bool {
	_, name, _ := strings.CutLast(directory, "node_modules/")
	return directory == "" || strings.HasPrefix(directory, "node_modules/") && strings.Count(name, "/") == 1+strings.Count(name, "@")
}

func (a *tarballAnalyzer) AnalyzeFile(filePath string, content []byte) {
	content = textfile.TrimUTF8BOM(content)
	directory, name := path.Split(strings.ToLower(filePath))
	var finding registry.ArchiveFinding
	switch name {
	case gypFile:
		finding = registry.ArchiveFinding{SignalID: policy.SignalInstallScript, Kind: "adds a binding.gyp, for which npm runs node-gyp"}
	case shrinkwrapFile:
		finding = findRemoteResolution(content)
	default:
		if finding = findInstallScript(content); directory == "" {
			a.manifest = append(a.manifest[:0], content...)
		}
	}
	if finding.Kind == "" {
		return
	}
	if finding.File = filePath; directory != "" {
		finding.Kind += " (in a bundled dependency)"
	}
	a.findingsByPath[filePath] = finding
}

func (a *tarballAnalyzer) BuildSummary() registry.ArchiveSummary {
	summary := summarizeManifest(a.manifest)
	for _, filePath := range slices.Sorted(maps.Keys(a.findingsByPath)) {
		summary.Findings = append(summary.Findings, a.findingsByPath[filePath])
	}
	return summary
}

// summarizeManifest reads a package.json with the code that reads a version in a packument. Of invalid JSON, it
// returns what precedes the error.
func summarizeManifest(content []byte) registry.ArchiveSummary {
	summary := registry.ArchiveSummary{ManifestPath: manifestFile, MustMatchIndex: len(content) > 0}
	jsonscan.VisitMembers(content, func(name string, value jsontext.Value) {
		switch name {
		case "name":
			summary.Name = string(jsonscan.Unquote(value))
		case "version":
			summary.Version = string(jsonscan.Unquote(value))
		}
	})
	document := packument{body: content, releases: []release{{manifest: span{0, len(content)}, hasInstallScript: findInstallScript(content).Kind != ""}}}
	summary.Manifest = document.GetManifest(0)
	return summary
}

// findInstallScript returns the first install script of a package.json, or the zero value.
func findInstallScript(manifest []byte) (finding registry.ArchiveFinding) {
	jsonscan.VisitMembers(manifest, func(name string, scripts jsontext.Value) {
		if name != "scripts" {
			return
		}
		jsonscan.VisitMembers(scripts, func(event string, command jsontext.Value) {
			if text := jsonscan.Unquote(command); finding.Kind == "" && isInstallEvent(event) && len(text) > 0 {
				finding = registry.ArchiveFinding{
					SignalID: policy.SignalInstallScript, Kind: "adds an install script", Excerpt: event + ": " + string(text[:min(len(text), maxNameLength)]), Line: getLineNumber(manifest, command),
				}
			}
		})
	})
	return finding
}

func isInstallEvent(name string) bool {
	return name == "preinstall" || name == "install" || name == "postinstall"
}

// findRemoteResolution returns the first entry of an npm-shrinkwrap.json that npm would fetch from outside the
// registry, or the zero value.
func findRemoteResolution(shrinkwrap []byte) registry.ArchiveFinding {
	decoder := jsontext.NewDecoder(bytes.NewBuffer(shrinkwrap), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	registryRoot := getDefaultUpstream() + "/"
	for isLocation := false; ; {
		token, err := decoder.ReadToken()
		if err != nil {
			return registry.ArchiveFinding{}
		}
		var text string
		if token.Kind() == '"' {
			text = token.String()
		}
		if isLocation && strings.Contains(text, ":") && !slices.ContainsFunc([]string{registryRoot, "npm:", "file:"}, func(prefix string) bool { return strings.HasPrefix(text, prefix) }) {
			return registry.ArchiveFinding{
				SignalID: policy.SignalRemoteDependency, Kind: "adds a shrinkwrap entry from outside the registry", Excerpt: text,
				Line: 1 + bytes.Count(shrinkwrap[:decoder.InputOffset()], []byte("\n")),
			}
		}
		isLocation = text == "resolved" || text == "version" // Version 1 lockfiles have git URLs in "version".
	}
}

// getLineNumber returns the line of document on which value first occurs.
func getLineNumber(document, value []byte) int {
	return 1 + bytes.Count(document[:max(0, bytes.Index(document, value))], []byte("\n"))
}
