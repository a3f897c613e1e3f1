package lockfile

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/google/renameio/v2/maybe"

	"offing/internal/lib/textfile"
	"offing/registry"
)

// URLRewriter has the format-specific parts of "offing check --fix-urls".
type URLRewriter struct {
	// BuildMirrorPath returns the escaped URL path, relative to the ecosystem's
	// mount on the mirror, of the file fileName of spec.
	BuildMirrorPath func(spec registry.Spec, fileName string) string
	// FormatIndexURL returns newURL as the package manager would record it in
	// place of oldURL. It is required if entries have Indexes.
	FormatIndexURL func(newURL, oldURL string) string
	// OmitsPublicURLs marks a format that records an empty URL for a file from the ecosystem's default upstream.
	OmitsPublicURLs bool
	// RewriteText applies rewrites to the text of a file and preserves every
	// other byte. ReplaceArtifactURLs suits most formats.
	RewriteText func(text string, rewrites []URLRewrite) string
}

// URLRewrite assigns new URLs to an entry.
type URLRewrite struct {
	Entry *Entry
	// URLs is parallel to Entry.Artifacts.
	URLs []string
	// Index replaces each of Entry.Indexes.
	Index string
}

// IsRewritable reports whether File.RewriteURLs can change the URLs of e.
func (e *Entry) IsRewritable() bool {
	rewriter := e.format.Rewriter
	return rewriter != nil && !e.HasEscapedURL && (e.URL != "" || rewriter.OmitsPublicURLs && len(e.Artifacts) > 0)
}

// ReplaceArtifactURLs replaces every occurrence in text of an artifact URL of
// rewrites. It preserves URL fragments, which hold digests.
func ReplaceArtifactURLs(text string, rewrites []URLRewrite) string {
	newURLs := map[string]string{}
	for _, rewrite := range rewrites {
		for i, artifact := range rewrite.Entry.Artifacts {
			newURLs[trimFragment(artifact.URL)] = rewrite.URLs[i]
		}
	}
	return regexp.MustCompile(`https?://[^\s"',}#]+`).ReplaceAllStringFunc(text, func(oldURL string) string {
		if newURL, ok := newURLs[oldURL]; ok {
			return newURL
		}
		return oldURL
	})
}

func trimFragment(rawURL string) string {
	rawURL, _, _ = strings.Cut(rawURL, "#")
	return rawURL
}

// RewriteURLs applies rewrites, whose entries must be rewritable, to f and
// atomically to the file on disk. It preserves every other byte, except that it
// converts UTF-16, which no package manager reads, to UTF-8. It writes nothing
// unless the result parses and has the new URLs.
func (f *File) RewriteURLs(rewrites []URLRewrite) error {
	text := f.raw
	if !utf8.Valid(text) {
		text, _ = textfile.DecodeText(text) // ReadFile has already decoded it without error.
	}
	text = []byte(f.Format.Rewriter.RewriteText(string(text), rewrites))
	entries, err := f.verifyRewrites(text, rewrites)
	if err == nil {
		err = f.writeIfUnchanged(text)
	}
	if err != nil {
		return fmt.Errorf("%s was not modified: %w", f.Path, err)
	}
	f.raw, f.Entries = text, entries
	return nil
}

// verifyRewrites parses text, checks that it has every URL of rewrites, and returns its entries.
func (f *File) verifyRewrites(text []byte, rewrites []URLRewrite) ([]Entry, error) {
	reader := &Reader{Path: f.Path, Format: f.Format, maxSize: f.maxSize, raw: text}
	if err := errors.Join(reader.decodeText(), reader.parseEntries()); err != nil {
		return nil, fmt.Errorf("the new URLs would make it invalid: %w", err)
	}
	type packageURL struct {
		spec registry.Spec
		url  string
	}
	isRecorded := map[packageURL]bool{}
	for _, entry := range reader.Entries {
		for _, artifact := range entry.Artifacts {
			isRecorded[packageURL{entry.Spec, trimFragment(artifact.URL)}] = true
		}
	}
	for _, rewrite := range rewrites {
		for _, newURL := range rewrite.URLs {
			if !isRecorded[packageURL{rewrite.Entry.Spec, newURL}] {
				return nil, fmt.Errorf("cannot rewrite the URL of %s; regenerate the lockfile with its package manager", rewrite.Entry.Spec)
			}
		}
	}
	return deduplicateEntries(reader.Entries), nil
}

// writeIfUnchanged replaces the file's content by text, unless the file has changed since it was read.
func (f *File) writeIfUnchanged(text []byte) error {
	path, err := filepath.EvalSymlinks(f.Path)
	if err != nil {
		return err
	}
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if current, err := os.ReadFile(path); err != nil || !bytes.Equal(current, f.raw) {
		return errors.New("the file changed after it was read; run the command again")
	}
	return maybe.WriteFile(path, text, info.Mode().Perm())
}
