package inline

import "strings"

type tokenKind uint8

const (
	tokenIdentifier tokenKind = iota
	// tokenString is a string literal, without its quotes.
	tokenString
	// tokenBacktick is a backquoted string in a language that runs it as a shell command.
	tokenBacktick
	tokenSymbol
)

type token struct {
	kind tokenKind
	text string
}

func isIdentifierByte(b byte) bool {
	return b >= 'a' && b <= 'z' || b >= 'A' && b <= 'Z' || b >= '0' && b <= '9' || b == '_'
}

// tokenizeCode splits code into tokens, precisely enough to distinguish an identifier from text in a string, a comment
// or a regular expression.
func tokenizeCode(language, code string) (tokens []token) {
	comment := "#"
	switch language {
	case "node":
		comment = "//"
	case "lua":
		comment = "--"
	}
	for code != "" {
		previous := token{tokenSymbol, ";"}
		if len(tokens) > 0 {
			previous = tokens[len(tokens)-1]
		}
		var body string
		switch c := code[0]; {
		case c == ' ' || c == '\t' || c == '\r' || c == '\n':
			code = code[1:]
		case c == '\\':
			// Skip the escaped character, so that escaped quotes cannot cause a quadratic search for a closing quote.
			if code = code[1:]; code != "" && !isIdentifierByte(code[0]) {
				code = code[1:]
			}
		case strings.HasPrefix(code, comment) && previous.text != "$":
			_, code, _ = strings.Cut(code, "\n")
		case strings.HasPrefix(code, "/*") && (language == "node" || language == "php"):
			_, code, _ = strings.Cut(code, "*/")
		case isIdentifierByte(c):
			n := 1
			for n < len(code) && isIdentifierByte(code[n]) {
				n++
			}
			word := code[:n]
			if code = code[n:]; language == "perl" && !strings.Contains("$@%", previous.text) {
				if remainder, ok := skipPerlRegexp(word, code); ok {
					tokens, code = append(tokens, token{tokenString, ""}), remainder
					continue
				}
			}
			tokens = append(tokens, token{tokenIdentifier, word})
		case c == '"' || c == '\'' || c == '`':
			quote := code[:1]
			if triple := strings.Repeat(quote, 3); language == "python" && strings.HasPrefix(code, triple) {
				quote = triple
			}
			body, code = cutDelimited(code[len(quote):], quote)
			if c == '`' && language != "node" && language != "python" {
				tokens = append(tokens, token{tokenBacktick, body})
				continue
			}
			tokens = append(tokens, token{tokenString, body})
			formatted := language == "python" && previous.kind == tokenIdentifier && strings.Trim(strings.ToLower(previous.text), "r") == "f"
			if formatted || c == '`' || language == "ruby" && c == '"' {
				tokens = append(tokens, tokenizeInterpolations(language, body)...)
			}
		case c == '/' && startsRegexp(language, previous):
			_, code = cutDelimited(code[1:], "/")
			tokens = append(tokens, token{tokenString, ""})
		default:
			tokens, code = append(tokens, token{tokenSymbol, code[:1]}), code[1:]
		}
	}
	return tokens
}

// cutDelimited returns the text before and after the first unescaped occurrence of end. If there is none, the opening
// delimiter did not start a literal, and it returns "", code.
func cutDelimited(code, end string) (body, remainder string) {
	for i := 0; i < len(code); i++ {
		if code[i] == '\\' {
			i++
		} else if strings.HasPrefix(code[i:], end) {
			return code[:i], code[i+len(end):]
		}
	}
	return "", code
}

// tokenizeInterpolations returns the tokens of the expressions that are interpolated into the string literal body.
func tokenizeInterpolations(language, body string) (tokens []token) {
	open := map[string]string{"python": "{", "node": "${", "ruby": "#{"}[language]
	for open != "" {
		_, after, found := strings.Cut(body, open)
		if !found {
			break
		}
		var code string
		code, body, _ = strings.Cut(after, "}")
		tokens = append(tokens, tokenizeCode(language, code)...)
	}
	return tokens
}

func startsRegexp(language string, previous token) bool {
	if language != "node" && language != "perl" && language != "ruby" && language != "awk" {
		return false
	}
	if previous.kind == tokenIdentifier {
		return strings.Contains(" if unless and or not while split grep return ", " "+previous.text+" ")
	}
	return previous.kind == tokenSymbol && strings.Contains("(,=:[!&|?{};~", previous.text)
}

// skipPerlRegexp skips the operands of operator if it is s, tr, y, m or qr, and returns the code that follows them.
func skipPerlRegexp(operator, code string) (remainder string, ok bool) {
	parts := 0
	switch operator {
	case "s", "tr", "y":
		parts = 2
	case "m", "qr":
		parts = 1
	}
	if parts == 0 || code == "" || !strings.Contains("/|#!,@:{", code[:1]) {
		return code, false
	}
	end := strings.Replace(code[:1], "{", "}", 1)
	_, remainder = cutDelimited(code[1:], end)
	if parts == 1 {
		return remainder, true
	}
	replacement, remainder := cutDelimited(remainder, end)
	flags := remainder[:len(remainder)-len(strings.TrimLeft(remainder, "abcdefghijklmnopqrstuvwxyz"))]
	if strings.Contains(flags, "e") { // With the e flag, the replacement is evaluated as code.
		return replacement + ";" + remainder, true
	}
	return remainder, true
}
