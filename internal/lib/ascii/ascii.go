// Package ascii validates the character sets of identifiers, such as package names and versions.
package ascii

import "strings"

// IsAlphanumeric reports whether c is an ASCII letter or digit.
func IsAlphanumeric(c byte) bool { return '0' <= c && c <= '9' || 'a' <= c|0x20 && c|0x20 <= 'z' }

// IsToken reports whether text is non-empty and contains only ASCII letters, digits and bytes of punctuation.
func IsToken(text, punctuation string) bool {
	for i := range len(text) {
		if !IsAlphanumeric(text[i]) && strings.IndexByte(punctuation, text[i]) < 0 {
			return false
		}
	}
	return text != ""
}

// IsIdentifier reports whether text satisfies IsToken and starts with a letter or digit.
func IsIdentifier(text, punctuation string) bool {
	return IsToken(text, punctuation) && IsAlphanumeric(text[0])
}
