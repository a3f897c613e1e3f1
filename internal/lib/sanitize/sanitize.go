// Package sanitize makes untrusted text safe to print, log and store.
package sanitize

import (
	"strings"
	"unicode"
)

// ReplaceUnprintable replaces each unprintable character of text, including line breaks and terminal escape
// characters, with a space.
func ReplaceUnprintable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
}

// TruncateText returns text if it has at most maxBytes bytes. Otherwise it returns a prefix that is valid UTF-8,
// followed by an ellipsis, of at most maxBytes bytes in total. maxBytes must be at least 3.
func TruncateText(text string, maxBytes int) string {
	const ellipsis = "…"
	if len(text) <= maxBytes {
		return text
	}
	return strings.ToValidUTF8(text[:maxBytes-len(ellipsis)], "") + ellipsis
}
