package content

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"path"
	"strings"

	"offing/internal/lib/archive"
	"offing/registry"
	"offing/registry/policy"
)

// A file is scanned in overlapping windows, so that its size does not matter. A detector sees at least contextSize
// bytes on each side of a match, unless the file starts or ends there.
const windowSize, contextSize = 64 << 10, 512

type windowBuffer [windowSize]byte

// language is a bit set of the kinds of file to which a detector applies.
type language uint8

const (
	javaScript language = 1 << iota
	python
	// otherText can be code too, since Node.js runs a file with any unknown extension as JavaScript.
	otherText
)

// classifyLanguage returns zero for a file that needs no scan. head is the start of the file.
func classifyLanguage(filePath string, head []byte) language {
	switch strings.ToLower(path.Ext(filePath)) {
	case ".js", ".cjs", ".mjs", ".jsx", ".ts", ".cts", ".mts", ".tsx":
		return javaScript
	case ".py", ".pyw":
		return python
	case ".json", ".map", ".rs", ".c", ".h":
		return 0
	}
	firstLine, _, _ := bytes.Cut(head[:min(len(head), contextSize)], []byte("\n"))
	switch isScript := bytes.HasPrefix(firstLine, []byte("#!")); {
	case isScript && bytes.Contains(firstLine, []byte("python")):
		return python
	case isScript && bytes.Contains(firstLine, []byte("node")):
		return javaScript
	case bytes.IndexByte(head[:min(len(head), contextSize)], 0) >= 0:
		return 0
	default:
		return otherText
	}
}

// isNativeExecutable reports whether head is the start of an ELF, Mach-O or PE file.
func isNativeExecutable(head []byte) bool {
	if len(head) < 64 {
		return false
	}
	switch string(head[:4]) {
	case "\x7fELF", "\xce\xfa\xed\xfe", "\xcf\xfa\xed\xfe":
		return true
	case "\xca\xfe\xba\xbe":
		// A universal binary continues with its number of architectures, and a Java class with a version of 45 or more.
		return binary.BigEndian.Uint32(head[4:]) < 45
	}
	headerOffset := min(uint64(binary.LittleEndian.Uint32(head[0x3c:])), uint64(len(head)))
	return string(head[:2]) == "MZ" && bytes.HasPrefix(head[headerOffset:], []byte("PE\x00\x00"))
}

const kindExtensionModule = "adds a Python extension module"

func (s *scanner) addNativeFile(file archive.File) {
	kind, name := "adds a native executable", path.Base(file.Path)
	if strings.HasSuffix(name, ".pyd") || strings.HasSuffix(name, ".abi3.so") || strings.HasSuffix(name, ".so") && strings.Contains(name, ".cpython-") {
		kind = kindExtensionModule
	}
	s.facts.NativeSize += file.Size
	s.addFinding(registry.ArchiveFinding{SignalID: policy.SignalNativeExecutable, Kind: kind, File: file.Path})
}

// scanContent adds the findings in the content of one file. Unless onChunk is nil, it receives all of the content.
func (s *scanner) scanContent(file archive.File, onChunk func([]byte)) error {
	var matchCounts [len(detectors)]int
	var fileLanguage language
	// Matches are searched from window[start], which is on line lineNumber.
	window, start, lineNumber := s.window[:0], 0, 1
	for isFirst := true; ; isFirst = false {
		n, err := io.ReadFull(file.Content, window[len(window):windowSize])
		isLast := errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) // archive.WalkFiles detects truncation.
		if err != nil && !isLast {
			return err
		}
		if window = window[:len(window)+n]; onChunk != nil {
			onChunk(window[len(window)-n:])
		}
		if isFirst {
			if fileLanguage = classifyLanguage(file.Path, window); isNativeExecutable(window) {
				s.addNativeFile(file)
			}
		}
		end := len(window)
		if !isLast {
			end -= contextSize
		}
		for i := range detectors {
			if d := &detectors[i]; d.languages&fileLanguage != 0 && matchCounts[i] < d.minMatchCount {
				if offset := d.findMatch(window, start, end, &matchCounts[i]); offset >= 0 {
					s.addFinding(registry.ArchiveFinding{
						SignalID: policy.SignalObfuscation, Kind: d.kind, Excerpt: getExcerpt(window[offset:]),
						File: file.Path, Line: lineNumber + bytes.Count(window[start:offset], []byte("\n")),
					})
				}
			}
		}
		if isLast || fileLanguage == 0 && onChunk == nil {
			return nil
		}
		lineNumber += bytes.Count(window[start:end], []byte("\n"))
		window, start = window[:copy(window, window[end-contextSize:])], contextSize
	}
}

// getExcerpt returns the start of the first line of text, without its indentation.
func getExcerpt(text []byte) string {
	text = bytes.TrimLeft(text, " \t")
	line, _, _ := bytes.Cut(text[:min(len(text), maxExcerptLength+1)], []byte("\n"))
	return string(line)
}
