package sanitize

import (
	"iter"
	"slices"
	"strings"
)

// Credential is a secret that FindCredentials found.
type Credential struct {
	// Kind is "token", "private key" or "password".
	Kind, Value string
}

// FindCredentials yields the secrets that MaskSecrets would mask in text and whose values look generated. Masking can
// afford false positives; this function skips placeholders, variable references and identifiers, so that it suits
// source code.
func FindCredentials(text string) iter.Seq[Credential] {
	return func(yield func(Credential) bool) {
		for match := range scanSecrets(text) {
			if credential, ok := classifySecret(text, match); ok && !yield(credential) {
				return
			}
		}
	}
}

func classifySecret(text string, match secretMatch) (Credential, bool) {
	value, name := strings.TrimSpace(text[match.start:match.end]), strings.ToLower(match.name)
	switch {
	case name == "":
		// Base64 data, such as a digest or a source map, contains short token prefixes by chance. A JSON Web Token has
		// three parts.
		isInBase64 := match.start > 0 && text[match.start-1] == '+' || !strings.ContainsAny(value, "_-.") &&
			(len(value) != 20 && len(value) < 35 || strings.HasPrefix(text[match.end:], "+") || match.start > 0 && text[match.start-1] == '/')
		// The tokens with these prefixes use too few character classes for looksGenerated, but have a fixed length.
		hasFixedForm := len(value) == 20 && value[0] == 'A' && value == strings.ToUpper(value) && !strings.Contains(value, "EXAMPLE") ||
			len(value) == 33 && strings.HasPrefix(value, "offing_") && strings.Count(value, "_") == 1
		return Credential{"token", value}, !isInBase64 && (hasFixedForm || looksGenerated(value)) && (!strings.HasPrefix(value, "eyJ") || strings.Count(value, ".") == 2)
	case name == "-----begin" || strings.Contains(value, "PRIVATE KEY-----"):
		// The body may be in a string literal with escaped line breaks.
		lines := strings.FieldsFunc(value, func(r rune) bool { return r == '\n' || r == '\\' || r == ' ' || r == '\r' })
		if i := slices.IndexFunc(lines, func(line string) bool { return len(line) >= 40 && !strings.ContainsAny(line, ",:.-") }); i >= 0 {
			return Credential{"private key", strings.Join(lines[i:], "")}, true
		}
		return Credential{}, false
	case strings.HasPrefix(text[:match.start][max(0, match.start-3):], "://"):
		value = value[strings.IndexByte(value, ':')+1:]
	case strings.HasSuffix(name, "authorization"):
		value = value[strings.LastIndexByte(value, ' ')+1:]
	case !slices.ContainsFunc([]string{"token", "secret", "pass", "pwd", "api", "access", "private", "auth", "bearer"}, func(part string) bool { return strings.Contains(name, part) }):
		return Credential{}, false // Most values of a name such as "key" or "signature" are public.
	}
	return Credential{"password", value}, looksGenerated(value) && !strings.ContainsAny(value, " ${}<>()[]")
}

// looksGenerated reports whether value resembles random text instead of words: it is long and varied, and alternates
// often between digits, lower-case letters and upper-case letters.
func looksGenerated(value string) bool {
	const minLength, minDistinctBytes = 16, 10
	getClass := func(c byte) int {
		return slices.IndexFunc([]string{"09", "az", "AZ"}, func(bounds string) bool { return bounds[0] <= c && c <= bounds[1] })
	}
	distinctBytes, switchCount := map[byte]bool{}, 0
	for i := range len(value) {
		distinctBytes[value[i]] = true
		// The step from an upper-case to a lower-case letter is not counted, because every word in camelCase has one.
		if previous, current := getClass(value[max(0, i-1)]), getClass(value[i]); previous != current && previous >= 0 && current >= 0 && (previous != 2 || current != 1) {
			switchCount++
		}
	}
	lower := strings.ToLower(value)
	return len(value) >= minLength && len(distinctBytes) >= minDistinctBytes && switchCount*5 >= len(value)-minLength/2 && switchCount >= 2 &&
		(strings.ContainsAny(value, "0123456789") || switchCount*4 >= len(value)) && !strings.Contains(lower, "example") && !strings.Contains(lower, "xxxx")
}
