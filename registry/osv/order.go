package osv

import (
	"regexp"
	"strconv"
	"strings"
	"sync"

	"offing/internal/lib/ascii"

	"github.com/google/osv-scalibr/semantic"
)

// maxVersionLength is npm's limit, the highest of any registry.
const maxVersionLength = 256

// versionOrder parses and compares the versions of one ecosystem.
type versionOrder struct {
	ecosystem string
	custom    func(a, b string) int // if set, replaces the order of package semantic
}

type version struct {
	text   string
	parsed semantic.Version // nil with a custom order
}

var (
	// releasePrefix matches a leading release number, but not the leading digits of a commit hash.
	releasePrefix = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`^v?(?:(\d+(?:\.\d+)+)|(\d+)[-._+])`)
	})
	// lowestPEP440 sorts above every invalid version in the PEP 440 order.
	lowestPEP440 = sync.OnceValue(func() semantic.Version {
		lowest, _ := semantic.ParsePyPIVersion("0.dev0") // A valid constant.
		return lowest
	})
)

// parseVersion reports false if text has no well-defined position in the order. Package semantic accepts any text and
// sorts invalid versions below all valid ones, where most ranges would miss them.
func (o versionOrder) parseVersion(text string) (version, bool) {
	if text == "" || len(text) > maxVersionLength {
		return version{}, false
	}
	if o.custom != nil {
		return version{text: text}, true
	}
	parsed, err := semantic.Parse(text, o.ecosystem)
	if err != nil {
		return version{}, false
	}
	v := version{text, parsed}
	switch parsed.(type) {
	case semantic.PyPIVersion:
		return v, o.compareVersions(v, version{parsed: lowestPEP440()}) >= 0
	case semantic.SemverVersion:
		return v, isSemver(text)
	}
	return v, true
}

// isSemver reports whether text has the form [v]N[.N[.N]][-LABEL][+LABEL].
func isSemver(text string) bool {
	text, build, hasBuild := strings.Cut(strings.TrimPrefix(text, "v"), "+")
	release, prerelease, hasPrerelease := strings.Cut(text, "-")
	for number := range strings.SplitSeq(release, ".") {
		if number == "" || strings.Trim(number, "0123456789") != "" {
			return false
		}
	}
	return strings.Count(release, ".") <= 2 && (!hasPrerelease || ascii.IsToken(prerelease, ".-")) && (!hasBuild || ascii.IsToken(build, ".-"))
}

// getPublicVersion returns v without its PEP 440 local label, as in 2.12.0+cpu. It reports false if v has none.
func (o versionOrder) getPublicVersion(v version) (version, bool) {
	public, _, isLocal := strings.Cut(v.text, "+")
	if _, isPEP440 := v.parsed.(semantic.PyPIVersion); !isLocal || !isPEP440 {
		return version{}, false
	}
	return o.parseVersion(public)
}

func (o versionOrder) compareVersions(a, b version) int {
	if o.custom != nil {
		return o.custom(a.text, b.text)
	}
	c, _ := a.parsed.Compare(b.parsed) // Compare fails only for versions of different ecosystems.
	return c
}

// bound is a version in a record's range. It may be invalid, such as "2.6.0-NA". Such an inexact bound represents every
// version that starts with its release number.
type bound struct {
	text  string
	exact bool
	at    version // the sort position
	// An inexact bound is in the interval [from, until).
	from, until version
}

// parseBound reports false if text is invalid and does not start with a release number.
func (o versionOrder) parseBound(text string) (bound, bool) {
	if v, ok := o.parseVersion(text); ok {
		return bound{text: text, exact: true, at: v, from: v}, true
	}
	match := releasePrefix().FindStringSubmatch(text)
	if match == nil || o.custom != nil {
		return bound{}, false
	}
	release, lowestSuffix := match[1]+match[2], "-0"
	at, okAt := o.parseVersion(release)
	if _, isPEP440 := at.parsed.(semantic.PyPIVersion); isPEP440 {
		lowestSuffix = ".dev0"
	}
	dot := strings.LastIndex(release, ".") + 1
	last, err := strconv.ParseUint(release[dot:], 10, 63)
	from, okFrom := o.parseVersion(release + lowestSuffix)
	until, okUntil := o.parseVersion(release[:dot] + strconv.FormatUint(last+1, 10) + lowestSuffix)
	return bound{text: text, at: at, from: from, until: until}, err == nil && okAt && okFrom && okUntil
}
