package approval

import (
	"cmp"
	"slices"
	"strings"

	"offing/internal/api"
	"offing/registry"
	"offing/registry/policy"
)

// listOverrides returns the configuration's overrides that are visible to caller as rules, in order of precedence.
func (s *Service) listOverrides(caller *registry.Caller) (rules []*api.Rule) {
	rings := []*policy.Ring{caller.Ring}
	if canViewAll(caller) {
		rings, _ = s.selectRings("")
	}
	for _, ring := range rings {
		for _, override := range ring.Overrides {
			i := slices.IndexFunc(rules, func(rule *api.Rule) bool { return rule.ID == override.ID })
			if i < 0 {
				i, rules = len(rules), append(rules, s.buildOverrideRule(caller, override))
			}
			rules[i].Rings = append(rules[i].Rings, ring.Name)
		}
	}
	slices.SortFunc(rules, func(a, b *api.Rule) int { return cmp.Or(len(a.ID)-len(b.ID), strings.Compare(a.ID, b.ID)) })
	return slices.DeleteFunc(rules, func(rule *api.Rule) bool { return len(rule.Targets) == 0 })
}

func (s *Service) buildOverrideRule(caller *registry.Caller, override policy.Override) *api.Rule {
	minAge := policy.FormatDuration(override.MinAge)
	rule := &api.Rule{ID: override.ID, Action: policy.OverrideAge, Author: "configuration", Reason: "minimum age " + minAge, MinAge: minAge}
	for _, pattern := range override.Packages {
		// A pattern with a wildcard can cover a package of the ring without being one.
		if strings.Contains(pattern.Name, "*") || s.isPackageInRing(caller.Ring, pattern) {
			rule.Targets = append(rule.Targets, policy.Target{Package: pattern})
		}
	}
	return rule
}
