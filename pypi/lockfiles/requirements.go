package lockfiles

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"offing/internal/ecosystem/lockfile"

	"offing/storage/digest"
)

// getRequirementPatterns returns the patterns of pip's requirements file format and PEP 508.
var getRequirementPatterns = sync.OnceValue(func() (s struct{ requirement, clause, archive, variable, dottedVersion, coding, asciiCoding *regexp.Regexp }) {
	s.requirement = regexp.MustCompile(`^([A-Za-z0-9][\w.-]*)\s*(?:\[[\w\s,.-]*\])?\s*(?:@\s*(\S+).*|\(?([^;()]*)\)?\s*(?:;.*)?)$`)
	s.clause = regexp.MustCompile(`^\s*(===?|[~!<>]=|[<>])\s*([\w.*+!${}-]+)\s*$`)
	s.archive = regexp.MustCompile(`^[^\s=<>]+\.(whl|zip|tgz|tar(\.\w+)?)(\[.*\])?\s*(;|$)`)
	s.variable = regexp.MustCompile(`\$\{[A-Z0-9_]+\}`)
	s.dottedVersion = regexp.MustCompile(`^\d{1,8}\.\d[\w.+-]{0,30}$`)
	s.coding = regexp.MustCompile(`^(?:.*\n)??#.*?coding[:=]\s*([-\w.]+)`)
	s.asciiCoding = regexp.MustCompile(`(?i)^(utf[-_]?8|(us-)?ascii|latin|iso[-_]?8859|(cp|windows-)(9|12)\d\d|gb|big5|euc|koi8|s(hift)?[-_]?jis)`)
	return s
})

// maxIndexCount limits the indexes that apply to an entry, because each entry is compared with all of them.
const maxIndexCount = 64

// requirementSet accumulates a requirements file and all files that it includes.
type requirementSet struct {
	entries []lockfile.Entry
	indexes []string
	// seen maps the resolved path of each parsed file to whether it was included only as a constraints file.
	seen map[string]bool
}

func parseRequirements(r *lockfile.Reader) error {
	set := requirementSet{seen: map[string]bool{}}
	err := set.addFile(r, false)
	if err != nil { // The invalid part may have selected a private index.
		for i := range set.entries {
			set.entries[i].Sources = append(set.entries[i].Sources, r.Path)
		}
	}
	// An index option applies to every requirement, regardless of the file or line that has it.
	for i := range set.entries {
		if set.entries[i].SkipReason == "" {
			set.entries[i].Indexes = set.indexes
		}
	}
	r.Entries = set.entries
	return err
}

// addFile adds the entries of every valid line of r, and returns the error of the first invalid one.
func (set *requirementSet) addFile(r *lockfile.Reader, isConstraintsFile bool) error {
	resolvedPath, err := filepath.EvalSymlinks(r.Path)
	if err != nil {
		return err
	}
	if wasConstraintsFile, seen := set.seen[resolvedPath]; seen && (isConstraintsFile || !wasConstraintsFile) {
		return nil
	}
	set.seen[resolvedPath] = isConstraintsFile
	patterns := getRequirementPatterns()
	if coding := patterns.coding.FindSubmatch(r.Text); coding != nil && !patterns.asciiCoding.Match(coding[1]) {
		return fmt.Errorf("the file declares the encoding %.40q; save it as UTF-8", coding[1])
	}
	var firstErr error
	for lineNumber, line := range iterateLogicalLines(string(r.Text)) {
		if err := r.CheckEntryCount(len(set.entries)); err != nil {
			return err
		}
		// As in pip, the options start at the first word that starts with a hyphen.
		optionsStart := strings.Index(" "+line+" -", " -")
		options, err := parseOptions(line[min(optionsStart, len(line)):])
		if err == nil && optionsStart == 0 {
			err = set.applyOptions(r, lineNumber, options)
		} else if err == nil {
			err = parseRequirement(r, lineNumber, strings.TrimSpace(line[:optionsStart-1]), options)
		}
		if err != nil && firstErr == nil {
			firstErr = fmt.Errorf("line %d %w", lineNumber, err)
		}
		for _, e := range r.Entries {
			// A constraint installs nothing by itself, so only a pinned one determines a version.
			if !isConstraintsFile || e.SkipReason != lockfile.SkipUnpinned {
				set.entries = append(set.entries, e)
			}
		}
		r.Entries = r.Entries[:0]
	}
	return firstErr
}

// iterateLogicalLines yields each non-empty line of text, with continuation lines joined and comments
// removed, and the number of its first physical line.
func iterateLogicalLines(text string) iter.Seq2[int, string] {
	return func(yield func(int, string) bool) {
		var joined strings.Builder
		lineNumber, firstLineNumber := 0, 0
		// pip splits lines as Python's str.splitlines does, which includes form feeds.
		normalizer := strings.NewReplacer("\t", " ", "\u00a0", " ",
			"\v", "\n", "\f", "\n", "\x1c", "\n", "\x1d", "\n", "\x1e", "\n", "\u0085", "\n", "\u2028", "\n", "\u2029", "\n")
		for line := range strings.SplitSeq(normalizer.Replace(text)+"\n", "\n") {
			lineNumber++
			firstLineNumber = cmp.Or(firstLineNumber, lineNumber)
			// uv does not treat a backslash in a comment as a continuation, so the next line must be parsed.
			if line, _, _ = strings.Cut(line, " #"); strings.HasPrefix(line, "#") {
				line = ""
			}
			line, continued := strings.CutSuffix(strings.TrimRight(line, " "), `\`)
			if joined.WriteString(line); continued {
				continue
			}
			if logicalLine := strings.TrimSpace(joined.String()); logicalLine != "" && !yield(firstLineNumber, logicalLine) {
				return
			}
			joined.Reset()
			firstLineNumber = 0
		}
	}
}

func (set *requirementSet) applyOptions(r *lockfile.Reader, lineNumber int, options []option) error {
	for _, o := range options {
		switch o.name {
		case "--requirement", "--constraint":
			if err := set.includeFile(r, lineNumber, o.value, o.name == "--constraint"); err != nil {
				return err
			}
		case "--editable":
			addSource(r, lineNumber, o.value)
		case "--index-url", "--pypi-url", "--extra-index-url", "--find-links":
			if o.value == "" || slices.Contains(set.indexes, o.value) {
				continue
			}
			if len(set.indexes) == maxIndexCount {
				return fmt.Errorf("exceeds the limit of %d indexes", maxIndexCount)
			}
			set.indexes = append(set.indexes, o.value)
		}
	}
	return nil
}

// expandVariables replaces each ${NAME} in text whose value is not empty, as pip does, and satisfies isAccepted.
func expandVariables(text string, isAccepted func(value string) bool) string {
	if !strings.Contains(text, "${") {
		return text
	}
	return getRequirementPatterns().variable.ReplaceAllStringFunc(text, func(reference string) string {
		if value := os.Getenv(strings.Trim(reference, "${}")); value != "" && isAccepted(value) {
			return value
		}
		return reference
	})
}

func (set *requirementSet) includeFile(r *lockfile.Reader, lineNumber int, name string, isConstraintsFile bool) error {
	// A variable may hold a secret, so messages have name instead of filePath.
	filePath := expandVariables(name, func(string) bool { return true })
	if lockfile.IsHTTPURL(filePath) {
		r.AddEntry(lineNumber, formatSourceName(name), "", lockfile.Entry{SkipReason: "it is a requirements file on a remote server"})
		return nil
	}
	if u, err := url.Parse(filePath); err == nil && u.Scheme == "file" {
		filePath = cmp.Or(u.Opaque, u.Path)
	}
	if filePath = filepath.FromSlash(filePath); !filepath.IsAbs(filePath) {
		filePath = filepath.Join(filepath.Dir(r.Path), filePath)
	}
	included, err := r.OpenRelatedFile(filePath)
	if err == nil {
		err = set.addFile(included, isConstraintsFile)
	}
	if err != nil {
		return fmt.Errorf("includes %s: %w", name, err)
	}
	return nil
}

var errInvalidRequirement = errors.New(`is not a requirement; write "name==version", or start a comment with #`)

func parseRequirement(r *lockfile.Reader, lineNumber int, line string, options []option) error {
	patterns := getRequirementPatterns()
	line = expandVariables(line, patterns.dottedVersion.MatchString) // Any other value may be a secret, which the report would show.
	match := patterns.requirement.FindStringSubmatch(line)
	if match != nil && match[2] != "" {
		r.AddEntry(lineNumber, match[1], "", newSourceEntry(r, strings.TrimSuffix(match[2], ";"), "", ""))
		return nil
	}
	source, _, _ := strings.Cut(line, ";")
	if line[0] == '.' || strings.HasPrefix(line, "${") || patterns.archive.MatchString(line) ||
		strings.ContainsAny(line[:strings.IndexAny(line+" ", " ;=<>")], `/\`) {
		addSource(r, lineNumber, strings.TrimSpace(source))
		return nil
	}
	if match == nil {
		return errInvalidRequirement
	}
	var version, minVersion, maxVersion string
	for clause := range strings.SplitSeq(match[3], ",") {
		parts := patterns.clause.FindStringSubmatch(clause)
		if parts == nil && strings.TrimSpace(clause) != "" {
			return errInvalidRequirement
		}
		if parts == nil || !lockfile.IsExactVersion(strings.ToLower(parts[2])) {
			continue
		}
		switch operand := strings.TrimPrefix(parts[2], "V"); parts[1] {
		case "==", "===":
			version = operand
		case ">=":
			minVersion = operand
		case "<=":
			maxVersion = operand
		}
	}
	if version == "" && r.Format.Descriptor.CompareVersions(minVersion, maxVersion) == 0 {
		version = minVersion
	}
	var e lockfile.Entry
	for _, o := range options {
		if parsed, err := digest.Parse(strings.ToLower(o.value)); err == nil && o.name == "--hash" {
			e.Artifacts = append(e.Artifacts, lockfile.Artifact{Digests: []digest.Digest{parsed}})
		}
	}
	r.AddEntry(lineNumber, match[1], version, e)
	return nil
}

// addSource adds a requirement that is a path or a URL.
func addSource(r *lockfile.Reader, lineNumber int, source string) {
	location, _, _ := strings.Cut(source, "[")
	e := newSourceEntry(r, location, "", "")
	if path.Clean(strings.TrimPrefix(location, "file:")) == "." {
		e.SkipReason = lockfile.SkipWorkspaceMember
	}
	r.AddEntry(lineNumber, formatSourceName(source), "", e)
}

// formatSourceName returns a display name for a path or URL, without credentials or query.
func formatSourceName(source string) string {
	if _, egg, ok := strings.Cut(source, "#egg="); ok {
		return egg[:strings.IndexAny(egg+"&", "&[")]
	}
	if !strings.Contains(source, "://") {
		return source
	}
	if u, err := url.Parse(source); err == nil {
		return u.Host + u.Path
	}
	return "(a URL)"
}
