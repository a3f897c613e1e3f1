package inspect

import (
	"slices"
	"strings"
)

const (
	// A name is imitated by one edit only if it has minEditLength characters, and by two inserted characters only if
	// it has minInsertionLength. Shorter names are similar by chance.
	minEditLength      = 5
	minInsertionLength = 8
)

var (
	languageWords = []string{"js", "node", "py", "python", "rs"}
	systemWords   = []string{"aix", "android", "darwin", "freebsd", "linux", "macos", "netbsd", "openbsd", "openharmony", "sunos", "wasi", "wasm32", "win32", "windows"}
)

// getScope returns the scope of a name of the form @scope/name, or "".
func getScope(name string) string {
	scope, _, _ := strings.Cut(name, "/")
	if scope, ok := strings.CutPrefix(scope, "@"); ok {
		return scope
	}
	return ""
}

func splitWords(name string) []string {
	return strings.FieldsFunc(strings.ToLower(name), func(r rune) bool { return strings.ContainsRune("-_./@", r) })
}

// isPlatformBuild reports whether name looks like that of a prebuilt binary, such as tool-linux-x64.
func isPlatformBuild(name string) bool {
	words := splitWords(name)
	return len(words) > 2 && slices.ContainsFunc(words[1:len(words)-1], func(word string) bool { return slices.Contains(systemWords, word) })
}

// hasSameFamily reports whether two names start with the same word, as serde and serde_core do. Anybody can register
// such a name.
func hasSameFamily(a, b string) bool {
	x, y := splitWords(a), splitWords(b)
	return len(x) > 0 && len(y) > 0 && x[0] == y[0]
}

// extendsName reports whether name consists of prefix and further words, as serde_core does for serde.
func extendsName(name, prefix string) bool {
	suffix, ok := strings.CutPrefix(name, prefix)
	return ok && strings.IndexAny(suffix, "-_") == 0
}

// isExemptDependency reports whether dependency is a platform build of the package called name, or is in the scope of that
// package or of one of its previous dependencies. Only a scope's owner can publish in it.
func isExemptDependency(name, dependency string, previous []string) bool {
	scope := getScope(dependency)
	isInScope := func(other string) bool { return getScope(other) == scope }
	return scope != "" && (isInScope(name) || slices.ContainsFunc(previous, isInScope)) || hasSameFamily(name, dependency) && isPlatformBuild(dependency)
}

// NewConfusionTest returns a predicate for the names that name could be mistaken for.
func NewConfusionTest(name string) func(target string) bool {
	const maxLengthDifference = len("python-")
	scope, words := getScope(name), splitWords(name)
	joined, sorted := strings.Join(words, ""), slices.Sorted(slices.Values(words))
	stem := strings.Join(slices.DeleteFunc(slices.Clone(words), func(word string) bool { return slices.Contains(languageWords, word) }), "")
	return func(target string) bool {
		if difference := len(name) - len(target); target == name || max(difference, -difference) > maxLengthDifference || scope != "" && scope == getScope(target) {
			return false
		}
		targetWords := splitWords(target)
		targetJoined := strings.Join(targetWords, "")
		slices.Sort(targetWords)
		switch {
		case joined == targetJoined || slices.Equal(sorted, targetWords):
			return true
		case len(targetJoined) < minEditLength:
			return false
		default:
			return stem == targetJoined || isMisspelling(joined, targetJoined, len(target) >= minInsertionLength && len(words) > 1 && len(words) == len(targetWords))
		}
	}
}

// isMisspelling reports whether one insertion, deletion, substitution or transposition turns target into name. If
// allowsPair is true, an insertion may have two characters.
func isMisspelling(name, target string, allowsPair bool) bool {
	prefixLength := 0
	for prefixLength < min(len(name), len(target)) && name[prefixLength] == target[prefixLength] {
		prefixLength++
	}
	followsDigit := prefixLength > 0 && isDigit(name[prefixLength-1])
	added, removed := name[prefixLength:], target[prefixLength:]
	for added != "" && removed != "" && added[len(added)-1] == removed[len(removed)-1] {
		added, removed = added[:len(added)-1], removed[:len(removed)-1]
	}
	switch {
	case len(added) <= 1 && len(removed) <= 1:
		return !followsDigit || added == "" || !isDigit(added[0]) // cuda12 and cuda13 are a numbered series.
	case len(added) == 2 && len(removed) == 2:
		return added[0] == removed[1] && added[1] == removed[0]
	default:
		return added == "rn" && removed == "m" || added == "vv" && removed == "w" || allowsPair && len(added) == 2 && removed == ""
	}
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }
