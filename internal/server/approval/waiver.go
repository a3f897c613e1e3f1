package approval

import (
	"context"
	"slices"
	"strings"

	"offing/internal/api"
	"offing/registry"
	"offing/registry/policy"
)

// createWaiver creates an exception that waives in.Advisories for every version of pkg, including later ones.
func (s *Service) createWaiver(ctx context.Context, caller *registry.Caller, pkg policy.Package, in api.NewException) (rule *api.Rule, err error) {
	if err := s.requirePackageInRing(caller.Ring, pkg); err != nil {
		return nil, err
	}
	advisories, err := s.Planner.ListAdvisories(ctx, caller.Ring, pkg)
	if err != nil {
		return nil, err
	}
	grant := policy.Grant{Package: pkg}
	for _, id := range in.Advisories {
		cause, err := findWaivableCause(advisories, pkg, id)
		if err != nil {
			return nil, err
		}
		if !slices.Contains(grant.WaivedCauses, cause) {
			grant.WaivedCauses = append(grant.WaivedCauses, cause)
		}
	}
	err = s.commitRuleChange(ctx, caller, in.Ring, in.Reason, func(b *changeBuilder) error {
		expires, err := computeExpiry(b.lifetimeStart, in.Lifetime)
		if err == nil {
			rule, err = s.setException(b, &api.Rule{Action: policy.Allow, Ring: in.Ring, Expires: expires, Grants: []policy.Grant{grant}}, "allow", nil)
		}
		return err
	})
	return rule, err
}

// findWaivableCause returns the cause for the vulnerability among advisories that has id, in any case, as its ID or as
// an alias.
func findWaivableCause(advisories []policy.Advisory, pkg policy.Package, id string) (policy.Cause, error) {
	for _, advisory := range advisories {
		ids := append([]string{advisory.ID}, advisory.Aliases...)
		switch i := slices.IndexFunc(ids, func(known string) bool { return strings.EqualFold(known, strings.TrimSpace(id)) }); {
		case i >= 0 && advisory.Malware:
			return policy.Cause{}, registry.NewError(registry.ErrForbidden,
				"%s reports malware, which cannot be waived for every version; if you are sure that it is wrong, name one version of %s", ids[i], pkg)
		case i >= 0:
			return policy.Cause{Kind: policy.Vulnerable, Ref: ids[i]}, nil
		}
	}
	return policy.Cause{}, registry.NewInvalidInputError("no advisory %.100q affects a version of %s; see: offing explain %[2]s", id, pkg)
}
