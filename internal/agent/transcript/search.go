package transcript

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"offing/internal/api"
)

// maxLineSize exceeds the size of an entry whose every byte is escaped.
const maxLineSize = 8 * maxTextSize

// Match is a run that contains some text.
type Match struct {
	api.Run
	// Kind and Excerpt describe the first occurrence.
	Kind    api.EntryKind `json:"match_kind,omitempty"`
	Excerpt string        `json:"match,omitempty"`
}

// SearchRuns returns those of runs whose summary or transcript contains text, ignoring the case of ASCII letters. Empty
// text matches every run.
func (s Store) SearchRuns(ctx context.Context, runs []api.Run, text string) ([]Match, error) {
	matches, pattern := make([]Match, len(runs)), appendLowerASCII(nil, []byte(text))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, run := range runs {
		if matches[i].Run = run; text == "" {
			continue
		}
		group.Go(func() error {
			match := &matches[i]
			match.Kind = api.EntryRun
			if match.Excerpt = findExcerpt(pattern, run.ID, run.Project, run.Command, run.Sender, run.Reason); match.Excerpt == "" && ctx.Err() == nil {
				return s.searchTranscript(match, pattern)
			}
			return ctx.Err()
		})
	}
	err := group.Wait()
	return slices.DeleteFunc(matches, func(match Match) bool { return text != "" && match.Excerpt == "" }), err
}

// searchTranscript sets the Kind and the Excerpt of match. It decodes only the lines that contain the encoded pattern.
func (s Store) searchTranscript(match *Match, pattern []byte) error {
	file, err := os.Open(s.getPath(match.ID, transcriptSuffix))
	if errors.Is(err, fs.ErrNotExist) { // The run has just expired.
		return nil
	} else if err != nil {
		return err
	}
	defer file.Close()
	quoted, _ := jsontext.AppendQuote(nil, pattern) // Invalid UTF-8 is replaced, as it is in a transcript.
	var lowered []byte
	lines := bufio.NewScanner(file)
	lines.Buffer(make([]byte, 64<<10), maxLineSize)
	for match.Excerpt == "" && lines.Scan() {
		lowered = appendLowerASCII(lowered[:0], lines.Bytes())
		if !bytes.Contains(lowered, quoted[1:len(quoted)-1]) {
			continue
		}
		var entry api.Entry
		if json.Unmarshal(lines.Bytes(), &entry) == nil {
			match.Kind, match.Excerpt = entry.Kind, findExcerpt(pattern, entry.Subject, entry.Text)
		}
	}
	return lines.Err()
}

// appendLowerASCII differs from bytes.ToLower in that it keeps every offset valid.
func appendLowerASCII(buffer, text []byte) []byte {
	buffer = append(buffer, text...)
	for i, c := range buffer {
		buffer[i] = lowerCaseBytes[c]
	}
	return buffer
}

var lowerCaseBytes = func() (table [256]byte) {
	for i := range table {
		if table[i] = byte(i); 'A' <= i && i <= 'Z' {
			table[i] += 'a' - 'A'
		}
	}
	return table
}()

// findExcerpt returns the first occurrence of pattern in texts, with some text on each side, or "" if there is none.
func findExcerpt(pattern []byte, texts ...string) string {
	const margin = 40
	for _, text := range texts {
		if start := bytes.Index(appendLowerASCII(nil, []byte(text)), pattern); start >= 0 {
			return strings.ToValidUTF8(text[max(0, start-margin):min(len(text), start+len(pattern)+margin)], "")
		}
	}
	return ""
}
