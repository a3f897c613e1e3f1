package lockfiles

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"regexp"
	"slices"

	"offing/internal/ecosystem/lockfile"
)

func parseBunLock(r *lockfile.Reader) error {
	var lock struct {
		Version *int `json:"lockfileVersion"`
		// A registry package is [name@version, URL, manifest, integrity]. Other packages have fewer elements.
		Packages map[string]lockfile.WithOffset[[]jsontext.Value] `json:"packages"`
	}
	if err := r.DecodeJSON(standardizeJSON(r.Text), &lock); err != nil {
		return err
	}
	if lock.Version == nil {
		return lockfile.ErrNoFormatVersion
	}
	for _, entry := range lock.Packages {
		var fields [4]string
		for i, value := range entry.Value[:min(len(entry.Value), len(fields))] {
			if value.Kind() == '"' {
				_ = json.Unmarshal(value, &fields[i]) // The outer decoder has validated the string.
			}
		}
		line := r.GetLineNumber(entry.Offset)
		name, version := splitNameAndVersion(fields[0])
		switch {
		case version == "":
			r.DeferError(fmt.Errorf("the package on line %d has no version", line))
		case version == "root:":
		case len(entry.Value) < 2 || entry.Value[1].Kind() != '"':
			addPackage(r, line, name, "", "", "", newSourceEntry(r, version, name, ""))
		default:
			addPackage(r, line, name, version, fields[1], fields[3], lockfile.Entry{})
		}
	}
	return nil
}

// standardizeJSON returns a copy of text with spaces in place of comments and trailing commas, so offsets are preserved.
// Unlike hujson, it builds no syntax tree, whose recursion overflows the stack on deeply nested input.
func standardizeJSON(text []byte) []byte {
	text = slices.Clone(text)
	pendingComma := -1
	for i := 0; i < len(text); i++ {
		switch c := text[i]; c {
		case ' ', '\t', '\n':
		case ',':
			pendingComma = i
		case '/':
			length := measureComment(text[i:])
			for offset := range length {
				text[i+offset] = ' '
			}
			if length == 0 {
				return text // The decoder reports the slash.
			}
		case '"':
			for i++; i < len(text) && text[i] != '"'; i++ {
				if text[i] == '\\' {
					i++
				}
			}
			fallthrough
		default:
			if pendingComma >= 0 && (c == ']' || c == '}') {
				text[pendingComma] = ' '
			}
			pendingComma = -1
		}
	}
	return text
}

// measureComment returns the length of the comment at the start of text, or 0 if there is no complete comment.
func measureComment(text []byte) int {
	if bytes.HasPrefix(text, []byte("//")) {
		line, _, _ := bytes.Cut(text, []byte("\n"))
		return len(line)
	}
	if body, ok := bytes.CutPrefix(text, []byte("/*")); ok {
		if length := bytes.Index(body, []byte("*/")); length >= 0 {
			return length + len("/**/")
		}
	}
	return 0
}

// rewriteBunURLs replaces the second element of each rewritten package's tuple.
// It matches by package as well as by URL, because the URL may be empty.
func rewriteBunURLs(text string, rewrites []lockfile.URLRewrite) string {
	type packageURL struct{ id, url string }
	newURLs := map[packageURL]string{}
	for _, rewrite := range rewrites {
		for i, artifact := range rewrite.Entry.Artifacts {
			newURLs[packageURL{rewrite.Entry.Spec.Name + "@" + rewrite.Entry.Spec.Version, artifact.URL}] = rewrite.URLs[i]
		}
	}
	tuplePattern := regexp.MustCompile(`(\[\s*"([^"]+)",\s*")([^"]*)"`)
	return tuplePattern.ReplaceAllStringFunc(text, func(tuple string) string {
		match := tuplePattern.FindStringSubmatch(tuple)
		if newURL, ok := newURLs[packageURL{match[2], match[3]}]; ok {
			return match[1] + newURL + `"`
		}
		return tuple
	})
}
