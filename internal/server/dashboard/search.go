package dashboard

import (
	"cmp"
	"slices"
	"strings"
	"unicode"

	"github.com/agnivade/levenshtein"

	"offing/internal/api"
	"offing/registry"
	"offing/registry/policy"
)

// maxSearchMatches limits the packages that a search shows.
const maxSearchMatches = 25

// searchResult has the packages that resemble a query, among those that the viewer may know of.
type searchResult struct {
	Name, Version string
	// Matches are sorted by similarity, and MatchCount includes those that are omitted.
	Matches    []searchMatch
	MatchCount int
	// Unseen are the packages that the query could name, if it is the name of none of Matches.
	Unseen []policy.Package
	// IsAdvisory is true if the query is the ID of an advisory that the mirror has.
	IsAdvisory bool
}

type searchMatch struct {
	policy.Package
	// distance is 0 for the same name, 1 for another spelling of it, 2 for a name that contains it, and more otherwise.
	distance int
	// Release is the spelling of the queried version in this package, or empty if the package lacks it.
	Release string
}

// foldText returns the letters and digits of text in lower case, so that a search ignores case and punctuation.
func foldText(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) || unicode.IsDigit(r) {
			return unicode.ToLower(r)
		}
		return -1
	}, text)
}

// normalizeQuery rewrites "npm: axios 1.14.1" as "npm:axios@1.14.1".
func normalizeQuery(text string) string {
	text = strings.Replace(strings.Trim(strings.Join(strings.Fields(text), " "), "\"'`"), ": ", ":", 1)
	if name, version, ok := strings.Cut(text, " "); ok && !strings.Contains(name[min(1, len(name)):], "@") {
		return name + "@" + strings.TrimLeft(version, "@= ")
	}
	return text
}

func (d *Dashboard) loadSearch(r *pageRequest) (any, error) {
	result, err := d.searchPackages(r, r.GetParam("q"))
	if err == nil && r.CanAudit() && api.IsAdvisoryID(r.GetParam("q")) {
		_, err := d.Finder.FindExposure(r.Context(), r.Caller, api.ExposureQuery{Advisories: []string{r.GetParam("q")}})
		result.IsAdvisory = err == nil
	}
	return result, err
}

// searchPackages looks for text, with or without an ecosystem and a version. It does not contact upstream.
func (d *Dashboard) searchPackages(r *pageRequest, text string) (*searchResult, error) {
	text = normalizeQuery(text)
	if text == "" || len(text) > registry.MaxSpecLength {
		return nil, registry.NewInvalidInputError("enter a package, such as axios or npm:axios 1.14.1, or an advisory")
	}
	descriptors, result := d.Protocols, &searchResult{}
	prefix, remainder, _ := strings.Cut(text, ":")
	if spec, err := registry.ParseSpec(d.Protocols, text); err == nil {
		prefix, remainder = spec.Ecosystem, strings.TrimPrefix(spec.String(), spec.Ecosystem+":")
	}
	if i := slices.IndexFunc(d.Protocols, func(p *registry.Descriptor) bool { return strings.EqualFold(p.ID, prefix) }); i >= 0 && remainder != "" {
		descriptors, text = d.Protocols[i:i+1], remainder
	}
	result.Name, result.Version, _ = strings.Cut(strings.Replace(text[1:], "==", "@", 1), "@")
	result.Name = text[:1] + result.Name
	isVisible, err := d.getPackageVisibility(r)
	for i := 0; err == nil && i < len(descriptors); i++ {
		err = d.addMatches(r, result, descriptors[i], isVisible)
	}
	slices.SortFunc(result.Matches, func(a, b searchMatch) int {
		return cmp.Or(a.distance-b.distance, len(a.Name)-len(b.Name), cmp.Compare(a.String(), b.String()))
	})
	if result.MatchCount = len(result.Matches); result.MatchCount > 0 && result.Matches[0].distance == 0 {
		result.Unseen = nil
	}
	result.Matches = takeFirst(result.Matches, maxSearchMatches)
	for i := 0; i < len(result.Matches) && result.Version != ""; i++ {
		if release := d.findRelease(r.getStoredReport(result.Matches[i].Package), result.Version); release != nil {
			result.Matches[i].Release = release.Version
		}
	}
	return result, err
}

// addMatches adds the packages of one ecosystem that resemble result.Name.
func (d *Dashboard) addMatches(r *pageRequest, result *searchResult, descriptor *registry.Descriptor, isVisible func(policy.Package) bool) error {
	exact := policy.Package{Ecosystem: descriptor.ID}
	if name, err := descriptor.CanonicalizeName(result.Name); err == nil {
		if exact.Name = name; isVisible(exact) && r.getStoredReport(exact) != nil {
			result.Matches = append(result.Matches, searchMatch{Package: exact})
		} else {
			result.Unseen = append(result.Unseen, exact)
		}
	}
	names, err := d.Queries.Metadata.ListKnownNames(r.Context(), descriptor.ID)
	if err != nil {
		return err
	}
	target := foldText(result.Name)
	maxEditCount := min(len(target)/4, 2)
	for name := range names {
		match, folded := searchMatch{Package: policy.Package{Ecosystem: descriptor.ID, Name: name}}, foldText(name)
		switch {
		case name == exact.Name || target == "":
		case folded == target:
			match.distance = 1
		case strings.Contains(folded, target):
			match.distance = 2
		case max(len(folded)-len(target), len(target)-len(folded)) <= maxEditCount:
			if editCount := levenshtein.ComputeDistance(folded, target); editCount <= maxEditCount {
				match.distance = 2 + editCount
			}
		}
		if match.distance > 0 && isVisible(match.Package) {
			result.Matches = append(result.Matches, match)
		}
	}
	return nil
}

// getPackageVisibility returns a function that reports whether the viewer may learn that the mirror has seen a package.
// Without the audit right, that holds only for the packages in the viewer's own recent events.
func (d *Dashboard) getPackageVisibility(r *pageRequest) (func(policy.Package) bool, error) {
	if r.CanAudit() {
		return func(pkg policy.Package) bool { return d.Queries.IsAdmitted(r.Caller.Ring, pkg) }, nil
	}
	return d.getOwnPackages(r, api.EventDownload, api.EventHidden, api.EventRefusal)
}

// getOwnPackages returns a function that reports whether a recent event of the viewer, of one of kinds, names a package.
func (d *Dashboard) getOwnPackages(r *pageRequest, kinds ...api.EventKind) (func(policy.Package) bool, error) {
	events, _, err := searchNewestFirst(d.AuditLog.ViewFor(r.Caller), r, api.EventFilter{Kinds: kinds, Since: r.Now.Add(-ownEventsWindow), Limit: maxPageEvents})
	isRequested := map[string]bool{}
	for _, e := range events {
		isRequested[e.Package] = true
	}
	return func(pkg policy.Package) bool { return isRequested[pkg.String()] }, err
}
