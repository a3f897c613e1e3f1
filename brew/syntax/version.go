package syntax

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// tokenRank orders the kinds of token in a version.
type tokenRank int8

const (
	rankAlpha tokenRank = iota
	rankBeta
	rankPre
	rankCandidate
	rankAbsent
	rankLetters
	rankPost
	rankPatch
	rankNumber
)

// token is one component of a version: a number, a word, or a release stage with its number.
type token struct {
	rank tokenRank
	text string // a word, or digits with no leading zero
}

// The capture groups of tokenPattern correspond to tokenRanks.
var (
	tokenPattern = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`(?i)(alpha\d*|a\d+)|(beta\d*|b\d+)|(pre\d*)|(rc\d*)|(p\d*)|(.post\d+)|(\d+)|([a-z]+)`)
	})
	tokenRanks = []tokenRank{rankAlpha, rankBeta, rankPre, rankCandidate, rankPatch, rankPost, rankNumber, rankLetters}
)

// tokenizeVersion splits version as Homebrew does. Zeros before a word or at the end are dropped, so 1.0rc1 equals
// 1rc1.
func tokenizeVersion(version string) (tokens []token) {
	trim := func() {
		for len(tokens) > 0 && tokens[len(tokens)-1] == (token{rank: rankNumber}) {
			tokens = tokens[:len(tokens)-1]
		}
	}
	for _, groups := range tokenPattern().FindAllStringSubmatch(version, -1) {
		t := token{tokenRanks[slices.Index(groups[1:], groups[0])], groups[0]}
		if t.rank != rankNumber {
			trim()
		}
		if t.rank != rankLetters {
			t.text = strings.TrimLeft(t.text[len(strings.TrimRight(t.text, digits)):], "0")
		}
		tokens = append(tokens, t)
	}
	trim()
	return tokens
}

const digits = "0123456789"

func compareNumbers(a, b string) int { return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b)) }

// SplitRevision splits "1.2_3" into the upstream version and Homebrew's revision number.
func SplitRevision(text string) (version, revision string) {
	remainder := strings.TrimRight(text, digits)
	if version, ok := strings.CutSuffix(remainder, "_"); ok && version != "" && remainder != text {
		return version, strings.TrimLeft(text[len(remainder):], "0")
	}
	return text, ""
}

// CompareVersions implements Homebrew's version order, including revisions. That order is cyclic between a word and a
// release stage (1a < 1rc1 < 1 < 1a); here the stage always sorts first.
func CompareVersions(a, b string) int {
	if a == b {
		return 0
	}
	a, revisionA := SplitRevision(a)
	b, revisionB := SplitRevision(b)
	left, right := tokenizeVersion(a), tokenizeVersion(b)
	getToken := func(tokens []token, i int) token {
		if i < len(tokens) {
			return tokens[i]
		}
		return token{rank: rankAbsent}
	}
	for i := range max(len(left), len(right)) {
		snapshot, y := getToken(left, i), getToken(right, i)
		order := cmp.Or(cmp.Compare(snapshot.rank, y.rank), compareNumbers(snapshot.text, y.text))
		if snapshot.rank == rankLetters && y.rank == rankLetters {
			order = cmp.Compare(snapshot.text, y.text)
		}
		if order != 0 {
			return order
		}
	}
	return compareNumbers(revisionA, revisionB)
}

// ParseRange parses a conjunction of comparisons, such as ">=5.6, <5.6.2". Homebrew defines no range syntax. A bound
// without a revision matches every revision, so that a block on 5.6.1 also denies 5.6.1_1.
func ParseRange(text string) (func(string) bool, error) {
	var predicates []func(string) bool
	for remainder := strings.TrimSpace(text); remainder != "" && remainder != "*"; remainder = strings.TrimLeft(remainder, ", ") {
		after := strings.TrimLeft(remainder, "<>=")
		orders, known := map[string][]int{"": {0}, "=": {0}, "==": {0}, "<": {-1}, "<=": {-1, 0}, ">": {1}, ">=": {0, 1}}[remainder[:len(remainder)-len(after)]]
		after = strings.TrimLeft(after, " ")
		end := strings.IndexAny(after+",", ", ")
		bound := after[:end]
		if remainder = after[end:]; !known || !IsIdentifier(bound, "._-+") {
			return nil, fmt.Errorf("%q is not a range of Homebrew versions: write one such as 5.6.1, 5.6.1_2 or >=5.6, <5.6.2", text)
		}
		baseVersion, _ := SplitRevision(bound)
		predicates = append(predicates, func(version string) bool {
			if baseVersion == bound {
				version, _ = SplitRevision(version)
			}
			return slices.Contains(orders, CompareVersions(version, bound))
		})
	}
	return func(version string) bool {
		return !slices.ContainsFunc(predicates, func(matches func(string) bool) bool { return !matches(version) })
	}, nil
}
