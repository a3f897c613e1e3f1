package crates

import (
	"bufio"
	"bytes"
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"strings"
	"time"

	"offing/internal/lib/jsonscan"
	"offing/internal/lib/textfile"
	"offing/registry"
	"offing/storage/digest"
)

// document is a parsed index file. It is parallel to Index.Files.
type document []indexLine

// indexLine is the line of one version. text references the upstream response body.
type indexLine struct {
	text []byte
	// text[yankedStart:yankedEnd] is the value of "yanked". If the member is absent, both are the offset of the closing
	// brace.
	yankedStart, yankedEnd int
}

// The indexes of fieldNames.
const (
	nameField = iota
	versionField
	checksumField
	timeField
	yankedField
)

var fieldNames = [...]string{"name", "vers", "cksum", "pubtime", "yanked"}

func parseIndex(name string, body []byte) (*registry.Index, error) {
	const minLineLength = 100 // bytes; prevents blank lines from inflating the preallocation
	count := min(bytes.Count(body, []byte("\n")), len(body)/minLineLength) + 1
	files, lines := make([]registry.File, 0, count), make(document, 0, count)
	indexByVersion := make(map[string]int, count)
	s := lineParser{crate: name, scanner: jsonscan.Scanner{RequireUTF8: true}}
	lineNumber := 0
	for text := range bytes.Lines(textfile.TrimUTF8BOM(body)) {
		if lineNumber++; len(bytes.TrimSpace(text)) == 0 {
			continue
		}
		l := indexLine{text: bytes.TrimSuffix(text, []byte("\n"))}
		file, err := s.parseLine(&l)
		if err != nil {
			return nil, fmt.Errorf("line %d of the index of %s: %w", lineNumber, name, err)
		}
		// cargo uses the last line of a duplicated version, so only that line is evaluated and served.
		if index, isDuplicate := indexByVersion[file.Name]; isDuplicate {
			files[index], lines[index] = file, l
			continue
		}
		indexByVersion[file.Name] = len(files)
		files, lines = append(files, file), append(lines, l)
	}
	if len(files) == 0 {
		return nil, fmt.Errorf("the index of %s is empty", name)
	}
	return &registry.Index{Files: files, Document: lines}, nil
}

// lineParser parses the index lines of one crate.
type lineParser struct {
	crate string
	// declaredName is the "name" of the previous line, in its original case. Reusing it avoids an allocation per line.
	declaredName string
	scanner      jsonscan.Scanner
}

func (s *lineParser) parseLine(l *indexLine) (registry.File, error) {
	fields, err := s.readFields(l)
	if err != nil {
		return registry.File{}, err
	}
	if name := jsonscan.Unquote(fields[nameField]); string(name) != s.declaredName {
		s.declaredName = string(name)
	}
	if len(s.declaredName) != len(s.crate) || !strings.EqualFold(s.declaredName, s.crate) {
		return registry.File{}, fmt.Errorf("unexpected crate name %.100q", s.declaredName)
	}
	version := string(jsonscan.Unquote(fields[versionField]))
	if !isPathSafeVersion(version) {
		return registry.File{}, fmt.Errorf("%.300q is not a version", version)
	}
	digest, err := digest.Parse("sha256:" + string(jsonscan.Unquote(fields[checksumField])))
	if err != nil {
		return registry.File{}, fmt.Errorf("invalid cksum: %w", err)
	}
	return registry.File{
		Name: version, Version: version, Location: s.declaredName, Digest: digest,
		Published: parseTime(jsonscan.Unquote(fields[timeField])), Yanked: string(fields[yankedField]) == "true",
	}, nil
}

// readFields returns the raw values of fieldNames, and sets l.yankedStart and l.yankedEnd.
func (s *lineParser) readFields(l *indexLine) (fields [len(fieldNames)]jsontext.Value, err error) {
	scanner := &s.scanner
	scanner.Reset(l.text)
	for scanner.ExpectToken('{'); scanner.HasNext(); {
		field := slices.Index(fieldNames[:], string(scanner.ReadString()))
		value := scanner.ReadValue()
		if field < 0 {
			continue
		}
		if fields[field] != nil {
			return fields, fmt.Errorf("duplicate member %q", fieldNames[field])
		}
		if fields[field] = value; field == yankedField {
			l.yankedStart, l.yankedEnd = scanner.GetOffset()-len(value), scanner.GetOffset()
		}
	}
	if fields[yankedField] == nil {
		l.yankedStart, l.yankedEnd = scanner.GetOffset()-1, scanner.GetOffset()-1
	}
	return fields, scanner.Finish()
}

// parseTime returns the zero time if text is invalid or is a placeholder that predates cargo.
func parseTime(text []byte) (parsed time.Time) {
	if len(text) > 0 && parsed.UnmarshalText(text) == nil && parsed.Year() >= 2010 {
		return parsed.UTC()
	}
	return time.Time{}
}

// RenderIndex implements registry.Document. It marks a hidden version as yanked instead of omitting it, so that a
// lockfile that pins the version still requests the download and receives the denial reason.
func (d document) RenderIndex(w *bufio.Writer, format registry.IndexFormat, view *registry.View) error {
	if format == newestFormat {
		_, _ = w.WriteString(view.GetNewestAllowed())
		return nil
	}
	for i, l := range d {
		remainder := l.text
		if view.Files[i].Visibility != registry.Visible {
			_, _ = w.Write(l.text[:l.yankedStart])
			if l.yankedStart == l.yankedEnd {
				_, _ = w.WriteString(`,"yanked":`)
			}
			_, _ = w.WriteString("true")
			remainder = l.text[l.yankedEnd:]
		}
		_, _ = w.Write(remainder)
		_ = w.WriteByte('\n')
	}
	return nil
}
