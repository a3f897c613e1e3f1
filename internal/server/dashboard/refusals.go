package dashboard

import (
	"cmp"
	"slices"

	"offing/internal/api"
	"offing/registry/policy"
)

// refusalGroupings are the values of the query parameter by. The first is the default.
var refusalGroupings = []string{"package", "identity", "verdict"}

// refusalGroup summarises the refusals that have one version and verdict, one identity, or one verdict.
type refusalGroup struct {
	// Event is the newest refusal.
	api.Event
	Count                          int
	Verdicts, Packages, Identities valueSet
}

// valueSet counts distinct values, and keeps the first few for display.
type valueSet struct {
	Shown []string
	all   map[string]bool
}

func (s *valueSet) addValue(value string) {
	if s.all == nil {
		s.all = map[string]bool{}
	}
	if !s.all[value] && len(s.Shown) < maxCardRows {
		s.Shown = append(s.Shown, value)
	}
	s.all[value] = true
}

// CountOmitted returns the number of values that are not in Shown.
func (s valueSet) CountOmitted() int { return len(s.all) - len(s.Shown) }

type refusalsPage struct {
	pagedRows[*refusalGroup]
	By           string
	Groupings    []navLink
	Verdicts     []policy.Kind
	RefusalCount int
	IsTruncated  bool
}

func (d *Dashboard) loadRefusals(r *pageRequest) (any, error) {
	result := refusalsPage{By: refusalGroupings[max(slices.Index(refusalGroupings, r.GetParam("by")), 0)]}
	for _, by := range refusalGroupings {
		result.Groupings = append(result.Groupings, navLink{"By " + by, r.BuildLink("by", by), by == result.By})
	}
	result.Verdicts = slices.DeleteFunc(slices.Clone(policy.Kinds), func(kind policy.Kind) bool { return kind == policy.Allowed })
	filter := api.EventFilter{Kinds: []api.EventKind{api.EventRefusal}, Verdict: r.GetParam("verdict"), Since: r.getPeriodStart(), Limit: maxGroupedEvents}
	events, isTruncated, err := searchNewestFirst(d.AuditLog.ViewFor(r.Caller), r, filter)
	var groups []*refusalGroup
	groupByKey := map[string]*refusalGroup{}
	for _, e := range events {
		if !matchesTerms(r.GetParam("q"), e.FormatSpec()) || !matchesTerms(r.GetParam("identity"), e.Identity) {
			continue
		}
		key := e.Verdict
		switch result.By {
		case "package":
			key += " " + e.FormatSpec()
		case "identity":
			key = e.Identity
		}
		group := groupByKey[key]
		if group == nil {
			group = &refusalGroup{Event: e}
			groups, groupByKey[key] = append(groups, group), group
		}
		group.Count++
		result.RefusalCount++
		group.Verdicts.addValue(e.Verdict)
		group.Packages.addValue(e.FormatSpec())
		group.Identities.addValue(e.Identity)
	}
	slices.SortStableFunc(groups, func(a, b *refusalGroup) int {
		return cmp.Or(policy.Kind(a.Verdict).Compare(policy.Kind(b.Verdict)), b.Count-a.Count)
	})
	result.pagedRows, result.IsTruncated = paginateRows(r, groups), isTruncated
	return result, err
}
