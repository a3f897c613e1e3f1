package sanitize

import "strings"

// RedactURL replaces the credentials and the query of a URL with "***". text need not be a valid URL.
func RedactURL(text string) string {
	end := len(text)
	if query := strings.Index(text, "?"); query >= 0 {
		end = query + 1
	}
	redacted := text[:end]
	if at := strings.LastIndex(text, "@"); at >= 0 {
		start := 0
		if scheme := strings.Index(text[:min(at, end)], "://"); scheme >= 0 {
			start = scheme + len("://")
		}
		redacted = text[:start] + "***" + text[min(at, end):end]
	}
	if end < len(text) && !strings.HasSuffix(redacted, "***") {
		redacted += "***"
	}
	return redacted
}
