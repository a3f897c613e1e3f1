// Package lockfiles parses and rewrites pip's requirements files, pylock.toml, and the lockfiles of uv, Poetry, Pipenv and PDM.
package lockfiles

import (
	"net/url"
	"path/filepath"
	"regexp"
	"strings"

	"offing/internal/ecosystem/lockfile"
	"offing/registry"
)

// NewFormats returns the lockfile formats of the ecosystem that descriptor describes.
func NewFormats(descriptor *registry.Descriptor) []*lockfile.Format {
	rewriter := &lockfile.URLRewriter{
		BuildMirrorPath: func(spec registry.Spec, fileName string) string {
			return "files/" + spec.Name + "/" + url.QueryEscape(fileName)
		},
		FormatIndexURL: func(newURL, oldURL string) string {
			return formatIndexURL(newURL, oldURL, descriptor.GetDefaultUpstream())
		},
		RewriteText: func(text string, rewrites []lockfile.URLRewrite) string {
			return replaceIndexURLs(descriptor, lockfile.ReplaceArtifactURLs(text, rewrites), rewrites)
		},
	}
	return []*lockfile.Format{
		{
			Descriptor: descriptor, FileNames: []string{"uv.lock"}, ParseFile: parseUVLock, Rewriter: rewriter,
			MatchPath: func(path string) bool {
				return getLowerCaseName(path) == "uv.lock" || isScriptLock(getLowerCaseName(path))
			},
			MatchFallbackName: isScriptLock,
		},
		{Descriptor: descriptor, FileNames: []string{"poetry.lock"}, ParseFile: parsePoetryLock, Rewriter: rewriter},
		{
			Descriptor: descriptor, FileNames: []string{"pylock.toml"}, ParseFile: parsePylock, Rewriter: rewriter,
			MatchPath:         func(path string) bool { return isPylock(getLowerCaseName(path)) },
			MatchFallbackName: isPylock,
		},
		{
			Descriptor: descriptor, FileNames: []string{"Pipfile.lock"}, ParseFile: parsePipfileLock,
			BypassHint: `set the source's URL in Pipfile to the mirror, and run "pipenv lock"`,
		},
		{
			Descriptor: descriptor, FileNames: []string{"pdm.lock"}, ParseFile: parsePDMLock,
			MatchPath:         func(path string) bool { return isPDMLock(getLowerCaseName(path)) },
			MatchFallbackName: isPDMLock,
		},
		{
			Descriptor: descriptor, FileNames: []string{"requirements.txt", "requirements.lock"}, ParseFile: parseRequirements, IsHandwritten: true,
			BypassHint: "remove that option from the file",
			MatchPath: func(path string) bool {
				name := getLowerCaseName(path)
				return (strings.HasSuffix(name, ".txt") || strings.HasSuffix(name, ".lock")) && (strings.Contains(name, "requirements") || isInRequirementsDirectory(path) && strings.HasSuffix(name, ".txt"))
			},
			MatchFallbackName: func(name string) bool {
				return strings.HasSuffix(name, ".txt") || strings.HasSuffix(name, ".in") || strings.HasSuffix(name, ".lock") && strings.Contains(name, "requirements") ||
					strings.HasPrefix(name, "requirements")
			},
		},
	}
}

func getLowerCaseName(path string) string { return strings.ToLower(filepath.Base(path)) }

// isScriptLock matches the lockfile that uv writes for a single script.
func isScriptLock(name string) bool { return strings.HasSuffix(name, ".py.lock") }

func isInRequirementsDirectory(path string) bool {
	absolutePath, _ := filepath.Abs(path) // Without a working directory, the file cannot be read either.
	return filepath.Base(filepath.Dir(absolutePath)) == "requirements"
}

func isPDMLock(name string) bool {
	return (strings.HasPrefix(name, "pdm.") || strings.HasPrefix(name, "pdm-")) && strings.HasSuffix(name, ".lock")
}

func isPylock(name string) bool {
	return strings.HasPrefix(name, "pylock.") && strings.HasSuffix(name, ".toml")
}

// formatIndexURL returns newURL, which ends in a slash, as uv would record it.
// uv records defaultURL without the slash, and any other index as the user
// spells it, for which oldURL is the only evidence.
func formatIndexURL(newURL, oldURL, defaultURL string) string {
	if newURL == defaultURL || !strings.HasSuffix(oldURL, "/") && oldURL+"/" != defaultURL {
		return strings.TrimSuffix(newURL, "/")
	}
	return newURL
}

// replaceIndexURLs replaces the "index" or "registry" value of each package in rewrites.
func replaceIndexURLs(descriptor *registry.Descriptor, text string, rewrites []lockfile.URLRewrite) string {
	type packageIndex struct{ name, url string }
	newURLs := map[packageIndex]string{}
	for _, rewrite := range rewrites {
		for _, indexURL := range rewrite.Entry.Indexes {
			newURLs[packageIndex{rewrite.Entry.Spec.Name, indexURL}] = rewrite.Index
		}
	}
	namePattern := regexp.MustCompile(`^\s*(\{\s*)?name\s*=\s*["']([^"']+)["']`)
	indexPattern := regexp.MustCompile(`(?:^index|\bregistry)\s*=\s*["']([^"']+)`)
	var output strings.Builder
	tableName := ""
	for line := range strings.Lines(text) {
		// An index belongs to the current table's package, or to a dependency in an inline table on the same line.
		name := tableName
		if match := namePattern.FindStringSubmatch(line); match != nil {
			if name = descriptor.FoldName(match[2]); match[1] == "" {
				tableName = name
			}
		}
		if strings.Contains(line, "registry") || strings.HasPrefix(line, "index") {
			if span := indexPattern.FindStringSubmatchIndex(line); span != nil {
				if newURL, ok := newURLs[packageIndex{name, line[span[2]:span[3]]}]; ok {
					line = line[:span[2]] + newURL + line[span[3]:]
				}
			}
		}
		output.WriteString(line)
	}
	return output.String()
}
