package configfile

import "strings"

// sourceText is a file's text. Positions are byte offsets. Inserted text uses "\n", which is converted
// to the file's line ending.
type sourceText string

func (s sourceText) replaceRange(start, end int, text string) string {
	if first, _, ok := strings.Cut(string(s), "\n"); ok && strings.HasSuffix(first, "\r") {
		text = strings.ReplaceAll(strings.ReplaceAll(text, "\r\n", "\n"), "\n", "\r\n")
	}
	return string(s[:start]) + text + string(s[end:])
}

// insertLines inserts complete lines at offset, which is the start of a line or the end of the text.
func (s sourceText) insertLines(offset int, lines string) string {
	if offset > 0 && s[offset-1] != '\n' {
		lines = "\n" + lines
	}
	return s.replaceRange(offset, offset, lines)
}

// insertBlock is insertLines with an empty line before lines.
func (s sourceText) insertBlock(offset int, lines string) string {
	if offset > 0 {
		lines = "\n" + lines
	}
	return s.insertLines(offset, lines)
}

// removeLines removes every line that overlaps the range from start to end.
func (s sourceText) removeLines(start, end int) string {
	return s.replaceRange(s.findLineStart(start), s.findNextLine(end), "")
}

// removeBlock is removeLines that also removes one empty line before the range, or after it at the start of the text.
func (s sourceText) removeBlock(start, end int) string {
	start, end = s.findLineStart(start), s.findNextLine(end)
	if start > 0 && s.getLine(start-1) == "" {
		start = s.findLineStart(start - 1)
	} else if start == 0 && s.getLine(end) == "" {
		end = s.findNextLine(end)
	}
	return s.replaceRange(start, end, "")
}

func (s sourceText) findLineStart(offset int) int {
	return strings.LastIndexByte(string(s[:offset]), '\n') + 1
}

func (s sourceText) findNextLine(offset int) int {
	if n := strings.IndexByte(string(s[offset:]), '\n'); n >= 0 {
		return offset + n + 1
	}
	return len(s)
}

// getLine returns the line that contains offset, without surrounding white space.
func (s sourceText) getLine(offset int) string {
	return strings.TrimSpace(string(s[s.findLineStart(offset):s.findNextLine(offset)]))
}

// getIndent returns the leading white space of the line that contains offset.
func (s sourceText) getIndent(offset int) string {
	start := s.findLineStart(offset)
	return string(s[start:s.skipCharacters(start, " \t")])
}

// skipCharacters returns the first position at or after offset whose byte is not in characters.
func (s sourceText) skipCharacters(offset int, characters string) int {
	return len(s) - len(strings.TrimLeft(string(s[offset:]), characters))
}

// trimEnd returns end moved back over white space, but not before start.
func (s sourceText) trimEnd(start, end int) int {
	return start + len(strings.TrimRight(string(s[start:end]), " \t\r\n"))
}
