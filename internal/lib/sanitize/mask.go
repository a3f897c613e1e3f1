package sanitize

import (
	"iter"
	"slices"
	"strings"
)

// Masked is the text that replaces a secret.
const Masked = "[masked]"

// MaskSecrets replaces likely secrets in a command or other text with Masked: URL credentials; the value of a flag,
// variable, header or key whose name suggests a secret; tokens with a well-known prefix; and private keys. It uses no
// regular expression, because compiling one would take longer than the rest of a hook invocation.
func MaskSecrets(text string) string {
	var out strings.Builder
	copied := 0
	for secret := range scanSecrets(text) {
		out.WriteString(text[copied:secret.start] + Masked)
		copied = secret.end
	}
	return out.String() + text[copied:]
}

// secretMatch is the byte range of a likely secret. name is the word that introduces it, or empty for a token that is
// recognised by its own prefix.
type secretMatch struct {
	name       string
	start, end int
}

// scanSecrets yields the likely secrets in text, in order. They do not overlap.
func scanSecrets(text string) iter.Seq[secretMatch] {
	return func(yield func(secretMatch) bool) {
		passwordFlag := false // True if the current program takes a password with -p.
		for offset := 0; offset < len(text); {
			n := 0
			for offset+n < len(text) && isNameRune(rune(text[offset+n])) {
				n++
			}
			if n == 0 {
				passwordFlag = passwordFlag && !strings.Contains(";|&\n", text[offset:offset+1])
				offset++
				continue
			}
			name := text[offset : offset+n]
			var start, end int
			passwordFlag = passwordFlag || slices.Contains([]string{"mysql", "mysqldump", "mariadb", "sshpass", "login"}, name)
			switch {
			case isToken(name):
				name, end = "", n
			case passwordFlag && strings.HasPrefix(name, "-p"):
				name = "-p"
				start, end = findValue(text[offset+len(name):], " ")
			default:
				start, end = findSecret(name, text[offset+n:])
			}
			offset += len(name)
			// Never match a command substitution, or a secret's name could be used to hide a command from the log.
			if end > start && !strings.Contains(text[offset+start:offset+end], "$(") && !strings.Contains(text[offset+start:offset+end], "`") {
				if !yield(secretMatch{name, offset + start, offset + end}) {
					return
				}
				offset += end
			}
		}
	}
}

func isNameRune(r rune) bool {
	return r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z' || r >= '0' && r <= '9' || r == '_' || r == '-' || r == '.'
}

func isToken(word string) bool {
	prefixes := []string{"offing_", "sk-", "sk_live_", "rk_live_", "ghp_", "gho_", "ghs_", "ghu_", "ghr_", "github_pat_",
		"glpat-", "xox", "AKIA", "ASIA", "AIza", "ya29.", "npm_", "pypi-", "hf_", "cio", "eyJ"}
	return len(word) >= 20 && strings.ContainsAny(word, "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ") &&
		!strings.HasPrefix(word, "npm_config_") &&
		slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(word, prefix) })
}

// findSecret returns the byte range of remainder that holds the secret value of name. The range is empty if there is
// none.
func findSecret(name, remainder string) (start, end int) {
	lower := strings.ToLower(name)
	switch {
	case strings.HasPrefix(remainder, "://"):
		authority := remainder[:3+indexAnyOrEnd(remainder[3:], "/ \t\n\"'")]
		return 3, strings.LastIndexByte(authority, '@')
	case name == "-----BEGIN" && strings.Contains(remainder[:indexAnyOrEnd(remainder, "\n")], "PRIVATE KEY"):
		key, _, _ := strings.Cut(remainder, "-----END")
		return 1, indexAnyOrEnd(key, "|;&\"'")
	case name == "-u" || name == "--user" || name == "--proxy-user":
		start, end = findValue(remainder, " =")
		if colon := strings.IndexByte(remainder[start:end], ':'); colon >= 0 {
			return start + colon + 1, end
		}
	case lower == "bearer":
		return findValue(remainder, " ")
	case (strings.HasSuffix(lower, "authorization") || strings.HasSuffix(lower, "cookie")) && strings.HasPrefix(remainder, ":"):
		return 1, 1 + indexAnyOrEnd(remainder[1:], "\"'\n")
	case (isSecretName(lower) || lower == "value") && strings.HasPrefix(remainder, ">"): // An XML element. <value> holds a header.
		if end := indexAnyOrEnd(remainder, "<"); strings.HasPrefix(remainder[end:], "</"+name+">") {
			return 1, indexAnyOrEnd(remainder, "< \t\r\n;&|")
		}
	case isSecretName(lower):
		// A space separates a value only from a flag or a configuration key, not from a word in a sentence.
		afterQuotes := strings.TrimLeft(remainder, `\"' `)
		if strings.HasPrefix(afterQuotes, "=") || strings.HasPrefix(afterQuotes, ":") {
			skipped := len(remainder) - len(afterQuotes) + 1
			start, end = findValue(remainder[skipped:], " ")
			return skipped + start, skipped + end
		}
		if strings.HasPrefix(remainder, " ") && strings.ContainsAny(name, "-_.") && !strings.HasPrefix(afterQuotes, "-") {
			return findValue(remainder, " ")
		}
	}
	return 0, 0
}

func isSecretName(lower string) bool {
	suffixes := []string{"token", "secret", "password", "passwd", "passphrase", "_pass", "-pass", "_pwd", "_key", "-key", "apikey",
		"secretkey", "accesskey", "privatekey", "credential", "credentials", "auth", "authorization", "authident", "signature"}
	return lower == "key" || lower == "sig" || lower == "pass" ||
		slices.ContainsFunc(suffixes, func(suffix string) bool { return strings.HasSuffix(lower, suffix) })
}

// findValue returns the byte range of the quoted or unquoted value that follows any leading separators in text.
func findValue(text, separators string) (start, end int) {
	start = len(text) - len(strings.TrimLeft(text, separators))
	for _, quote := range []string{`"`, `'`, `\"`} {
		if value, ok := strings.CutPrefix(text[start:], quote); ok {
			value, _, _ = strings.Cut(value, quote)
			return start + len(quote), start + len(quote) + len(value)
		}
	}
	return start, start + indexAnyOrEnd(text[start:], " \t\r\n\"';&|)")
}

// indexAnyOrEnd is strings.IndexAny, but returns len(text) if there is no match.
func indexAnyOrEnd(text, chars string) int {
	if n := strings.IndexAny(text, chars); n >= 0 {
		return n
	}
	return len(text)
}

// SanitizeText masks the secrets in untrusted text, replaces unprintable characters and truncates the result to
// maxBytes.
func SanitizeText(text string, maxBytes int) string {
	// The margin keeps a secret that crosses maxBytes complete, so that MaskSecrets recognises it.
	const margin = 1024
	return TruncateText(ReplaceUnprintable(MaskSecrets(TruncateText(text, maxBytes+margin))), maxBytes)
}
