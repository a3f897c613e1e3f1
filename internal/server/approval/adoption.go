package approval

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"offing/internal/api"
	"offing/registry"
	"offing/registry/policy"
)

// adoptionConcurrency limits the versions that AdoptVersions plans at the same time.
const adoptionConcurrency = 16

// AdoptVersions creates one exception for the versions in in.Packages that are denied, or allowed only by report mode
// or a grace period. It waives vulnerabilities, and the minimum age of a version that the mirror has delivered.
func (s *Service) AdoptVersions(ctx context.Context, caller *registry.Caller, in api.Adoption) (result api.AdoptionResult, err error) {
	if err := caller.RequireRight(policy.Approve); err != nil {
		return result, err
	}
	specs := make([]registry.Spec, len(in.Packages))
	for i, text := range in.Packages {
		if specs[i], err = registry.ParseSpec(s.Protocols, text); err != nil {
			return result, err
		}
	}
	versions, errs := make([]*registry.PlannedVersion, len(specs)), make([]error, len(specs))
	var group errgroup.Group
	group.SetLimit(adoptionConcurrency)
	for i, spec := range specs {
		group.Go(func() error {
			versions[i], errs[i] = s.planAdoption(ctx, caller, spec, in.Ring)
			return nil
		})
	}
	_ = group.Wait()
	var adopted api.ExceptionPreview
	for i, version := range versions {
		if errs[i] != nil {
			result.Skipped = append(result.Skipped, fmt.Sprintf("%s: %v", specs[i], errs[i]))
		} else if version != nil {
			adopted.Versions = append(adopted.Versions, version)
		}
	}
	err = s.commitRuleChange(ctx, caller, in.Ring, cmp.Or(in.Reason, "already in use"), func(b *changeBuilder) error {
		expires, err := computeExpiry(b.lifetimeStart, in.Lifetime)
		rule := &api.Rule{Action: policy.Allow, Ring: in.Ring, Expires: expires, ObsoleteAt: getObsoleteTime(&adopted)}
		for _, version := range adopted.Versions {
			rule.Grants = append(rule.Grants, version.Grant)
		}
		if len(rule.Grants) > 0 && err == nil {
			result.Rule, err = s.setException(b, rule, "adopt", &adopted.ExceptionPlan)
		}
		return err
	})
	return result, err
}

// planAdoption returns spec with the grant that adopts it in ring. It returns nil if spec needs no adoption, and an
// error if an adoption cannot make it installable.
func (s *Service) planAdoption(ctx context.Context, caller *registry.Caller, spec registry.Spec, ring string) (*registry.PlannedVersion, error) {
	if err := s.requirePackageInRing(caller.Ring, spec.Package); err != nil {
		return nil, err
	}
	preview, err := s.buildPreview(ctx, []registry.Spec{spec}, ring, true)
	if err != nil {
		return nil, err
	}
	version := preview.Versions[0]
	if version.Verdict == policy.Allowed && !version.IsAllowedByMode {
		return nil, nil
	}
	isHeld := slices.Contains(version.WaivedCauses, policy.Cause{Kind: policy.Held})
	version.IsAdoption = true
	version.WaivedCauses = slices.DeleteFunc(version.WaivedCauses, func(c policy.Cause) bool {
		return c.Kind != policy.Vulnerable && (c.Kind != policy.Held || !version.IsDelivered)
	})
	switch {
	case version.Verdict.Compare(policy.Vulnerable) < 0 || checkMalware(preview.Versions, nil) != nil:
		return nil, fmt.Errorf("it is %s", version.Reason)
	case len(version.WaivedCauses) > 0:
		return version, nil
	case !isHeld || version.Verdict.Compare(policy.Held) < 0:
		return nil, fmt.Errorf("it is %s", version.Reason)
	default:
		return nil, fmt.Errorf("it is below the minimum age until %s, and this mirror has not delivered it; install it in report mode first, or: offing allow %s --reason WHY",
			policy.FormatTime(version.EligibleAt), spec)
	}
}
