package approval

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json/v2"
	"fmt"
	"slices"
	"time"

	"offing/internal/api"
	"offing/registry"
	"offing/registry/policy"
)

// PreviewException returns the exception that specs need in ring, or in all rings if ring is empty. Only an approver
// may preview a ring other than its own.
func (s *Service) PreviewException(ctx context.Context, caller *registry.Caller, specs []registry.Spec, ring string) (*api.ExceptionPreview, error) {
	if ring != caller.Ring.Name {
		if err := caller.RequireRight(policy.Approve); err != nil {
			return nil, err
		}
	}
	for _, spec := range specs {
		if err := s.requirePackageInRing(caller.Ring, spec.Package); err != nil {
			return nil, err
		}
	}
	return s.buildPreview(ctx, specs, ring, false)
}

func (s *Service) requirePackageInRing(ring *policy.Ring, pkg policy.Package) error {
	if !s.isPackageInRing(ring, pkg) {
		return registry.NewError(registry.ErrForbidden, "ring %s is limited to other packages than %s", ring.Name, pkg)
	}
	return nil
}

// buildPreview plans the exception for specs, with no authorization check. It fails if one of them is blocked.
func (s *Service) buildPreview(ctx context.Context, specs []registry.Spec, ring string, skipDependencies bool) (*api.ExceptionPreview, error) {
	rings, err := s.selectRings(ring)
	if err != nil {
		return nil, err
	}
	plan, err := s.Planner.PlanException(ctx, rings, specs, skipDependencies)
	if err != nil {
		return nil, err
	}
	return newPreview(plan)
}

func newPreview(plan *registry.ExceptionPlan) (*api.ExceptionPreview, error) {
	hash := sha256.New()
	for _, version := range plan.Versions {
		if version.Verdict == policy.Blocked {
			return nil, registry.NewError(registry.ErrForbidden, "%s is %s, and no exception overrides a block; see: offing rules", version.GetSpec(), version.Reason)
		}
		if err := json.MarshalWrite(hash, version.Grant, json.Deterministic(true)); err != nil {
			return nil, err
		}
	}
	return &api.ExceptionPreview{ExceptionPlan: *plan, Hash: fmt.Sprintf("%.12x", hash.Sum(nil))}, nil
}

// getObsoleteTime returns when every version that preview waives reaches the minimum age. It returns zero if preview
// waives a cause other than age.
func getObsoleteTime(preview *api.ExceptionPreview) (obsoleteAt time.Time) {
	for _, version := range preview.Versions {
		if slices.ContainsFunc(version.WaivedCauses, func(c policy.Cause) bool { return !c.IsAgeHold() }) {
			return time.Time{}
		}
		if len(version.WaivedCauses) > 0 && version.EligibleAt.After(obsoleteAt) {
			obsoleteAt = version.EligibleAt
		}
	}
	return obsoleteAt
}

// buildException returns the rule for preview with the options of in, or nil if no exception is needed.
func buildException(preview *api.ExceptionPreview, in api.NewException, now time.Time) (*api.Rule, error) {
	if in.PreviewHash != "" && in.PreviewHash != preview.Hash {
		return nil, registry.NewError(registry.ErrConflict, "the files or their findings have changed since the preview; review them again")
	}
	if err := checkMalware(preview.Versions, in.Advisories); err != nil || !preview.IsNeeded() {
		return nil, err
	}
	expires, err := computeExpiry(now, in.Lifetime)
	rule := &api.Rule{Action: policy.Allow, Ring: in.Ring, Expires: expires, ObsoleteAt: getObsoleteTime(preview)}
	for _, version := range preview.Versions {
		if len(version.WaivedCauses) > 0 {
			rule.Grants = append(rule.Grants, version.Grant)
		}
	}
	return rule, err
}

// checkMalware checks that advisoryIDs names every malware advisory on versions, and no advisory that affects none of
// them. It skips the dependencies, because a plan includes only those that are denied for age alone.
func checkMalware(versions []*registry.PlannedVersion, advisoryIDs []string) error {
	requested := slices.DeleteFunc(slices.Clone(versions), func(v *registry.PlannedVersion) bool { return v.NeededBy != "" })
	for _, id := range advisoryIDs {
		if !slices.ContainsFunc(requested, func(v *registry.PlannedVersion) bool {
			return slices.ContainsFunc(v.Advisories, func(a policy.Advisory) bool { return a.HasID(id) })
		}) {
			return registry.NewInvalidInputError("no advisory %.100q covers %s; see: offing explain %[2]s", id, requested[0].GetSpec())
		}
	}
	for _, version := range requested {
		for _, a := range version.Advisories {
			if a.Malware && !slices.ContainsFunc(advisoryIDs, a.HasID) {
				return registry.NewError(registry.ErrForbidden,
					"%s is flagged as malware, so nothing was allowed; if you are sure that the record is wrong, add --advisory %s", version.GetSpec(), a.ID)
			}
		}
	}
	return nil
}

// CreateException creates an exception for in.Package and its dependencies that are below the minimum age. It returns
// a nil rule if all of them are already allowed. If in.Package has no version, it waives in.Advisories for all versions.
func (s *Service) CreateException(ctx context.Context, caller *registry.Caller, in api.NewException) (rule *api.Rule, err error) {
	spec, err := registry.ParseSpec(s.Protocols, in.Package)
	if err := cmp.Or(caller.RequireRight(policy.Approve), err, requireReason(in.Reason)); err != nil {
		return nil, err
	}
	if spec.Version == "" && len(in.Advisories) > 0 {
		return s.createWaiver(ctx, caller, spec.Package, in)
	}
	preview, err := s.PreviewException(ctx, caller, []registry.Spec{spec}, in.Ring)
	if err != nil {
		return nil, err
	}
	err = s.commitRuleChange(ctx, caller, in.Ring, in.Reason, func(b *changeBuilder) (err error) {
		if rule, err = buildException(preview, in, b.lifetimeStart); rule != nil && err == nil {
			rule, err = s.setException(b, rule, "allow", &preview.ExceptionPlan)
		}
		return err
	})
	return rule, err
}
