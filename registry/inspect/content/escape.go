package content

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// escapeUnprintable writes each control character, invisible character and invalid byte of text as a Go escape
// sequence. Unlike a replacement by spaces, that shows a reviewer what the package contains.
func escapeUnprintable(text string) string {
	var escaped strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&escaped, `\x%02x`, text[0])
		case r == '\t':
			escaped.WriteString("    ")
		case !unicode.IsPrint(r) || r >= utf8.RuneSelf && unicode.In(r, unicode.Variation_Selector, unicode.Other_Default_Ignorable_Code_Point):
			escaped.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		default:
			escaped.WriteRune(r)
		}
		text = text[size:]
	}
	return escaped.String()
}
