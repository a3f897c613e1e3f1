package lockfiles

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// The long options of a requirements file, including those that only older releases of pip accept.
const (
	optionsWithValue = "--requirement --constraint --editable --index-url --pypi-url --extra-index-url --find-links --no-binary --only-binary " +
		"--all-releases --only-final --trusted-host --use-feature --hash --config-settings --global-option --install-option"
	optionsWithoutValue = "--no-index --prefer-binary --require-hashes --no-require-hashes --pre"
)

var shortOptions = map[byte]string{'r': "--requirement", 'c': "--constraint", 'e': "--editable", 'i': "--index-url", 'f': "--find-links", 'C': "--config-settings"}

// option is an option of a requirements file. name is its full long name.
type option struct{ name, value string }

// parseOptions parses text as Python's optparse does: a long option may be abbreviated, a value may be attached, and a
// word that is neither an option nor its value is ignored.
func parseOptions(text string) (options []option, err error) {
	words, err := splitWords(text)
	for i := 0; i < len(words) && err == nil && words[i] != "--"; i++ {
		var o option
		var hasValue bool
		switch word := words[i]; {
		case strings.HasPrefix(word, "--"):
			o.name, o.value, hasValue = strings.Cut(word, "=")
		case len(word) > 1 && word[0] == '-':
			o.name, o.value, hasValue = cmp.Or(shortOptions[word[1]], word[:2]), strings.TrimPrefix(word[2:], "="), len(word) > 2
		case word == "-":
			return nil, errInvalidRequirement
		default:
			continue
		}
		if o.name, err = expandOptionName(o.name); err == nil && !hasValue && !strings.Contains(optionsWithoutValue+" ", o.name+" ") {
			if i++; i == len(words) {
				return nil, fmt.Errorf("has no value for the option %s", o.name)
			}
			o.value = words[i]
		}
		options = append(options, o)
	}
	return options, err
}

// expandOptionName returns the long option that equals prefix, or else the only one that starts with it.
func expandOptionName(prefix string) (string, error) {
	var matches []string
	for name := range strings.FieldsSeq(optionsWithValue + " " + optionsWithoutValue) {
		if name == prefix {
			return name, nil
		}
		// pip no longer has --install-option, so it does not make "--in" ambiguous.
		if strings.HasPrefix(name, prefix) && name != "--install-option" {
			matches = append(matches, name)
		}
	}
	if len(matches) != 1 {
		return "", fmt.Errorf("has the option %.60s, which is unknown or ambiguous; use a full name from pip's documentation", prefix)
	}
	return matches[0], nil
}

// splitWords splits text as Python's shlex.split does. Unlike a shell, it gives no meaning to "$", ";" or "&".
func splitWords(text string) (words []string, err error) {
	var word []byte
	var quote byte
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case quote != 0 && c == quote:
			quote = 0
		case quote == 0 && (c == '"' || c == '\''):
			quote, word = c, slices.Grow(word, 1) // An empty quoted string is a word, so word must not be nil.
		case quote == 0 && c == ' ':
			if word != nil {
				words, word = append(words, string(word)), nil
			}
		case c == '\\' && i+1 < len(text) && (quote == 0 || quote == '"' && (text[i+1] == '"' || text[i+1] == '\\')):
			i++
			word = append(word, text[i])
		default:
			word = append(word, c)
		}
	}
	if quote != 0 {
		return nil, errors.New("has an unclosed quotation mark")
	}
	if word != nil {
		words = append(words, string(word))
	}
	return words, nil
}
