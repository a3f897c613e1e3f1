package approval

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"offing/internal/api"
	"offing/internal/server/rules"
	"offing/registry"
	"offing/registry/policy"
)

// getApprovableRequest returns the request in.ID if caller may approve it. It must be open, unless in extends an
// approved exception to other rings.
func (s *Service) getApprovableRequest(state *rules.State, caller *registry.Caller, in api.Approval) (*api.Request, error) {
	if err := caller.RequireRight(policy.Approve); err != nil {
		return nil, err
	}
	request, err := s.findRequest(state, caller, in.ID)
	if err == nil {
		err = s.checkSecondPerson(state, caller.Name, request)
	}
	switch {
	case err != nil:
		return nil, err
	case request.State == api.RequestApproved && request.Plan != nil && (in.Everyone || in.Ring != "") && s.Now().Before(request.Expires):
	case request.State != api.RequestOpen:
		return nil, registry.NewError(registry.ErrConflict, "request %s is no longer open: it is %s", request.ID, request.State)
	case request.IsQuestion() && strings.TrimSpace(in.Reason) == "":
		return nil, registry.NewInvalidInputError("request %s is a question, which needs an answer: %s", request.ID, request.FormatApproveCommand())
	}
	return request, nil
}

// PreviewRequest returns the exception that the versions of the request id need in ring, or in all rings if ring is empty.
func (s *Service) PreviewRequest(ctx context.Context, caller *registry.Caller, id, ring string) (*api.ExceptionPreview, error) {
	request, err := s.GetRequest(ctx, caller, id)
	if err != nil {
		return nil, err
	}
	if ring != request.Ring {
		if err := caller.RequireRight(policy.Approve); err != nil {
			return nil, err
		}
	}
	return s.PlanRequest(ctx, request, ring)
}

// PlanRequest returns the exception that an approval of request for ring would create now. It checks no rights, so
// request must be visible to the caller.
func (s *Service) PlanRequest(ctx context.Context, request *api.Request, ring string) (*api.ExceptionPreview, error) {
	if request.Plan == nil {
		return nil, registry.NewInvalidInputError("request %s is for a tool call, which needs no exception", request.ID)
	}
	if hasFixedGrants(request) {
		return newPreview(request.Plan)
	}
	return s.buildPreview(ctx, request.ListVersions(), ring, false)
}

// CanApprove reports whether ApproveRequest would accept the open request from a caller who has the approve right.
func (s *Service) CanApprove(caller *registry.Caller, request *api.Request) bool {
	return s.checkSecondPerson(s.ChangeLog.GetState(), caller.Name, request) == nil
}

// ApproveRequest approves the request in.ID. For versions, it plans the exception again and creates it.
func (s *Service) ApproveRequest(ctx context.Context, caller *registry.Caller, in api.Approval) (*api.Request, error) {
	request, err := s.getApprovableRequest(s.ChangeLog.LoadRecentState(ctx), caller, in)
	if err != nil {
		return nil, err
	}
	options := api.NewException{Ring: in.GetExceptionRing(request), Lifetime: cmp.Or(in.Lifetime, request.Expires.Sub(request.Created)), Advisories: in.Advisories, PreviewHash: in.PreviewHash}
	var preview *api.ExceptionPreview
	var ruleID string
	if request.Plan != nil {
		if preview, err = s.PlanRequest(ctx, request, options.Ring); err != nil {
			return nil, err
		}
	}
	err = s.commitRuleChange(ctx, caller, options.Ring, in.Reason, func(b *changeBuilder) error {
		if _, err := s.getApprovableRequest(b.state, caller, in); err != nil {
			return err
		}
		b.Approves = request.ID
		b.addRequestEvent(request, "approve")
		if preview == nil {
			return nil
		}
		rule, err := buildException(preview, options, b.lifetimeStart)
		if rule != nil {
			rule.RequestID, rule.Reason = request.ID, fmt.Sprintf("%s asked: %s", request.Author, request.Reason)
			ruleID = b.setRule(rule, "allow").ID
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	if request, err = s.findRequest(s.ChangeLog.GetState(), caller, in.ID); err == nil {
		request.RuleID, request.RefusedRings = ruleID, s.listRefusedRings(ctx, request.ListVersions())
	}
	return request, err
}

// listRefusedRings returns the names of the rings that may install packages, and in which one of specs is denied or
// cannot be evaluated. It ignores the packages that are outside a ring's limits.
func (s *Service) listRefusedRings(ctx context.Context, specs []registry.Spec) (names []string) {
	for name, ring := range s.GetRings() {
		admitted := slices.DeleteFunc(slices.Clone(specs), func(spec registry.Spec) bool { return spec.Version == "" || !s.isPackageInRing(ring, spec.Package) })
		if len(admitted) == 0 || !ring.Can.HasAll(policy.Install) {
			continue
		}
		if preview, err := s.buildPreview(ctx, admitted, name, false); err != nil || hasDeniedVersion(preview) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// DenyRequest denies the request in.ID. If the request was approved, this cancels its exception.
func (s *Service) DenyRequest(ctx context.Context, caller *registry.Caller, in api.Revocation) (*api.Request, error) {
	err := s.commitRuleChange(ctx, caller, "", in.Reason, func(b *changeBuilder) error {
		request, err := s.findRequest(b.state, caller, in.ID)
		if err == nil && request.State != api.RequestDenied {
			b.Denies = request.ID
			b.addRequestEvent(request, "deny")
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return s.findRequest(s.ChangeLog.GetState(), caller, in.ID)
}
