package pypi

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"sync"

	"offing/internal/lib/ascii"
)

// isValidFilename reports whether name is a syntactically valid distribution file name. A valid name needs no escaping
// in JSON or HTML.
func isValidFilename(name string) bool {
	return len(name) <= maxNameLength && ascii.IsToken(name, "-_.+!")
}

// cutProjectPrefix removes the project name, in any equivalent spelling, and one separator from the start of filename.
// project must be normalised.
func cutProjectPrefix(filename, project string) (remainder string, ok bool) {
	offset := 0
	for i := range len(project) {
		switch {
		case offset == len(filename):
			return "", false
		case project[i] == '-' && isSeparator(filename[offset]):
			for offset < len(filename) && isSeparator(filename[offset]) {
				offset++
			}
		case ascii.IsAlphanumeric(filename[offset]) && filename[offset]|0x20 == project[i]:
			offset++
		default:
			return "", false
		}
	}
	if offset == len(filename) || !isSeparator(filename[offset]) {
		return "", false
	}
	return filename[offset+1:], true
}

// These patterns match the suffixes that follow the version in files other than wheels and eggs.
var (
	archiveSuffixPattern = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`(?i)(\.(tar(\.(gz|bz2|xz|lz|lzma|z))?|tgz|tbz2?|txz|tlz|zip|exe|msi|dmg)|-\d+\.\w+\.rpm)$`)
	})
	platformSuffixPattern = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`(?i)[-.](win32|win-|linux[-_]|macosx-|darwin-|cygwin-|freebsd-|openbsd-|solaris-|py\d).*$`)
	})
)

// versionResolver derives versions from the file names of one project.
type versionResolver struct {
	project string
	// listed is the set of versions that upstream lists. It is empty if upstream provides no list.
	listed map[string]bool
	sorted []parsedVersion // listed, parsed and sorted on first use
	cache  map[string]string
}

func newVersionResolver(project string, listed []string) *versionResolver {
	r := &versionResolver{project: project, listed: make(map[string]bool, len(listed)), cache: make(map[string]string, len(listed))}
	for _, version := range listed {
		r.listed[version] = true
	}
	return r
}

// resolveFileVersion returns the version of filename, spelled as in upstream's version list if it is listed. It returns
// "" if the version is not valid under PEP 440, because such a version cannot be compared with an advisory's range.
func (r *versionResolver) resolveFileVersion(filename string) string {
	text, ok := cutProjectPrefix(filename, r.project)
	if !ok {
		return ""
	}
	if strings.HasSuffix(text, ".whl") || strings.HasSuffix(text, ".egg") {
		text, _, _ = strings.Cut(text[:len(text)-len(".whl")], "-")
	} else if text, ok = cutArchiveSuffix(text); !ok {
		return ""
	}
	version, ok := r.cache[text]
	if !ok {
		version = strings.Clone(r.resolveVersionText(text))
		r.cache[text] = version
	}
	return version
}

func cutArchiveSuffix(text string) (string, bool) {
	if stem, ok := strings.CutSuffix(text, ".tar.gz"); ok && isDottedNumeric(stem) {
		return stem, true
	}
	suffix := archiveSuffixPattern().FindString(text)
	return platformSuffixPattern().ReplaceAllLiteralString(strings.TrimSuffix(text, suffix), ""), suffix != ""
}

// resolveVersionText maps the version part of a file name to a valid version, or to "".
func (r *versionResolver) resolveVersionText(text string) string {
	if r.listed[text] && isValidVersion(text) {
		return text
	}
	// Old wheels and eggs replace "-" or "+" in a version with "_".
	dashed, local := strings.ReplaceAll(text, "_", "-"), strings.Replace(text, "_", "+", 1)
	for _, candidate := range []string{text, dashed, local} {
		if version, ok := r.findListedVersion(candidate); ok {
			if !isValidVersion(version) {
				return ""
			}
			return version
		}
	}
	// A rebuild such as 1.0.2-2 or 1.0-fixed belongs to the listed version that is its prefix.
	for end := strings.LastIndexByte(dashed, '-'); end > 0; end = strings.LastIndexByte(dashed[:end], '-') {
		if version, ok := r.findListedVersion(dashed[:end]); ok && isValidVersion(version) {
			return version
		}
	}
	if isValidVersion(dashed) {
		return dashed
	}
	return ""
}

// findListedVersion returns the listed version that is equal to text under PEP 440.
func (r *versionResolver) findListedVersion(text string) (string, bool) {
	if r.listed[text] || len(r.listed) == 0 {
		return text, r.listed[text]
	}
	if r.sorted == nil {
		for version := range r.listed {
			r.sorted = append(r.sorted, parseVersion(version))
		}
		// Break ties by text, so that the choice between 1.0 and 1.0.0 is deterministic.
		slices.SortFunc(r.sorted, func(a, b parsedVersion) int {
			return cmp.Or(a.compareTo(b), strings.Compare(a.text, b.text))
		})
	}
	index, ok := slices.BinarySearchFunc(r.sorted, parseVersion(text), parsedVersion.compareTo)
	if !ok {
		return "", false
	}
	return r.sorted[index].text, true
}
