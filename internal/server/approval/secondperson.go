package approval

import (
	"slices"

	"offing/internal/api"
	"offing/internal/server/rules"
	"offing/registry"
	"offing/registry/policy"
)

// setException adds the exception rule to the change and returns it. If a second person is required, it opens a request
// for rule instead, and returns rule with no ID and with the request's ID in RequestID. plan describes the grants, and
// may be nil.
func (s *Service) setException(b *changeBuilder, rule *api.Rule, action string, plan *registry.ExceptionPlan) (*api.Rule, error) {
	if !s.RequiresSecondPerson() {
		return b.setRule(rule, action), nil
	}
	if plan == nil {
		plan = &registry.ExceptionPlan{}
		for _, grant := range rule.Grants {
			plan.Versions = append(plan.Versions, &registry.PlannedVersion{Grant: grant, Verdict: grant.WaivedCauses[0].Kind, Reason: "waives " + formatCauses(grant)})
		}
	}
	request := &api.Request{Ring: rule.Ring, Package: plan.Versions[0].String(), Version: plan.Versions[0].Version, Plan: plan, EligibleAt: rule.ObsoleteAt}
	// By default, an approval lasts as long as its request would have stayed open.
	request.Expires = b.Time.Add(rule.Expires.Sub(b.lifetimeStart))
	if b.Cancels = nil; b.Reason == "" {
		b.Reason = rule.Reason
	}
	if err := b.openRequest(request); err != nil {
		return nil, err
	}
	rule.ID, rule.RequestID, rule.Author, rule.Reason = "", request.ID, b.Author, b.Reason
	return rule, nil
}

func formatCauses(grant policy.Grant) (text string) {
	for i, cause := range grant.WaivedCauses {
		if i > 0 {
			text += ", "
		}
		if text += string(cause.Kind); cause.Ref != "" {
			text += " (" + cause.Ref + ")"
		}
	}
	return text
}

// hasFixedGrants reports whether request is for a waiver or an adoption. Its approval creates the grants that it lists,
// because planning its versions again would waive more.
func hasFixedGrants(request *api.Request) bool {
	return slices.ContainsFunc(request.Plan.Versions, func(v *registry.PlannedVersion) bool { return v.Version == "" || v.IsAdoption })
}

// checkSecondPerson returns an error if approver may be the person who made request.
func (s *Service) checkSecondPerson(state *rules.State, approver string, request *api.Request) error {
	requester := registry.GetRootTokenName(request.Author)
	switch approver = registry.GetRootTokenName(approver); {
	case request.IsQuestion(): // An answer grants nothing.
		return nil
	case requester == approver:
		return registry.NewError(registry.ErrForbidden, "you cannot approve your own request, or that of your child token; ask another approver")
	case !s.RequiresSecondPerson() || request.Plan == nil:
		return nil
	case requester == registry.Anonymous:
		return registry.NewError(registry.ErrForbidden, "an anonymous request does not count as a second person (approval.require_second_person); "+
			"open it under your name with offing allow, and ask another approver")
	case state.HasCreatedToken(requester, approver) || state.HasCreatedToken(approver, requester):
		return registry.NewError(registry.ErrForbidden, "%s and %s do not count as two people, because one created the other's token "+
			"(approval.require_second_person); ask another approver", approver, requester)
	}
	return nil
}
