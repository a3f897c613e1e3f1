package content

import (
	"fmt"
	"strings"

	udiff "github.com/aymanbagabas/go-udiff"
)

const (
	// maxLineCount limits the lines of both versions of a file together, since each takes memory during a comparison.
	maxLineCount = 200_000
	// A line is shortened to maxLineLength bytes, which start lineContextLength bytes before its first change.
	maxLineLength, lineContextLength = 400, 40
	// minCollapsedLength is the length from which a run of white space is replaced by its length.
	minCollapsedLength = 64
)

var linePrefixes = map[udiff.OpKind]string{udiff.Delete: "-", udiff.Insert: "+", udiff.Equal: " "}

// formatPatch returns the hunks that turn before into after, in at most sizeLimit bytes of printable lines.
func formatPatch(before, after string, sizeLimit int) (patch, omitReason string) {
	if strings.Count(before, "\n")+strings.Count(after, "\n") > maxLineCount {
		return "", reasonTooLarge
	}
	if sizeLimit < maxLineLength {
		return "", reasonOutputLimit
	}
	diff, err := udiff.ToUnifiedDiff("", "", before, udiff.Lines(before, after), udiff.DefaultContextLines)
	if err != nil {
		return "", err.Error()
	}
	var output strings.Builder
	appendLine := func(line string) bool {
		if output.Len()+len(line) >= sizeLimit {
			return false
		}
		output.WriteString(line + "\n")
		return true
	}
	for _, hunk := range diff.Hunks {
		linesByKind := map[udiff.OpKind][]string{}
		for _, line := range hunk.Lines {
			linesByKind[line.Kind] = append(linesByKind[line.Kind], line.Content)
		}
		deleted, inserted, equalCount := linesByKind[udiff.Delete], linesByKind[udiff.Insert], len(linesByKind[udiff.Equal])
		isComplete := appendLine(fmt.Sprintf("@@ -%s +%s @@", formatRange(hunk.FromLine, equalCount+len(deleted)), formatRange(hunk.ToLine, equalCount+len(inserted))))
		positions := map[udiff.OpKind]int{}
		for _, line := range hunk.Lines {
			// A deleted line is paired with the inserted line at the same position.
			position, commonLength := positions[line.Kind], 0
			if positions[line.Kind]++; line.Kind != udiff.Equal && position < min(len(deleted), len(inserted)) {
				commonLength = getCommonPrefixLength(deleted[position], inserted[position])
			}
			if isComplete = isComplete && appendLine(linePrefixes[line.Kind]+shortenLine(line.Content, commonLength)); !isComplete {
				return output.String(), reasonOutputLimit
			}
		}
	}
	return output.String(), ""
}

// formatRange formats the lines of one side of a hunk. An empty range is numbered by the line that precedes it.
func formatRange(firstLine, lineCount int) string {
	if lineCount == 0 {
		firstLine--
	}
	return fmt.Sprintf("%d,%d", firstLine, lineCount)
}

func getCommonPrefixLength(a, b string) (length int) {
	for length < min(len(a), len(b)) && a[length] == b[length] {
		length++
	}
	return length
}

// shortenLine returns the printable part of line that follows its first commonLength bytes, which are unchanged. So
// code that was appended to a minified line, or that follows long white space, is in view.
func shortenLine(line string, commonLength int) string {
	line = strings.TrimSuffix(strings.TrimSuffix(line, "\n"), "\r")
	var output strings.Builder
	if skippedLength := min(commonLength, len(line)) - lineContextLength; len(line) > maxLineLength && skippedLength > 0 {
		fmt.Fprintf(&output, "[%d unchanged bytes]", skippedLength)
		line = line[skippedLength:]
	}
	for line != "" && output.Len() < maxLineLength {
		remainder := strings.TrimLeft(line, " \t")
		if spaceLength := len(line) - len(remainder); spaceLength >= minCollapsedLength {
			fmt.Fprintf(&output, "[%d bytes of white space]", spaceLength)
			line = remainder
			continue
		}
		wordLength := min(len(remainder), maxLineLength-output.Len())
		if end := strings.IndexAny(remainder[:wordLength], " \t"); end >= 0 {
			wordLength = end
		}
		end := len(line) - len(remainder) + wordLength
		output.WriteString(line[:end])
		line = line[end:]
	}
	if line != "" {
		fmt.Fprintf(&output, "[%d more bytes]", len(line))
	}
	return escapeUnprintable(output.String())
}
