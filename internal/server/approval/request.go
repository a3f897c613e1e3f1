package approval

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"offing/internal/api"
	"offing/internal/lib/sanitize"
	"offing/internal/server/alert"
	"offing/internal/server/rules"
	"offing/registry"
	"offing/registry/policy"
)

const (
	// maxOpenRequests limits the open requests of a token and its children, so that an agent in a retry loop cannot
	// flood the approvers.
	maxOpenRequests = 20
	requestLifetime = defaultExceptionLifetime
)

// hasSameOwner reports whether two identities are the same named token or children of it.
func hasSameOwner(a, b string) bool {
	return registry.GetRootTokenName(a) == registry.GetRootTokenName(b)
}

// openRequest adds request to the change, and fills in its ID, author, reason and times.
func (b *changeBuilder) openRequest(request *api.Request) error {
	open := b.state.FindRequests(b.Time, func(r *api.Request) bool { return r.State == api.RequestOpen && hasSameOwner(r.Author, b.Author) })
	if owner := registry.GetRootTokenName(b.Author); len(open) >= maxOpenRequests && owner != registry.SystemName {
		return registry.NewError(registry.ErrQuotaExceeded,
			"%s has %d open requests, which is the limit; wait until some are resolved (offing requests)", owner, len(open))
	}
	request.ID, request.Author, request.Session, request.Reason = cmp.Or(request.ID, b.ID), b.Author, sanitize.MaskSecrets(b.actor.Session), b.Reason
	request.Created, request.Expires = b.Time, cmp.Or(request.Expires, b.Time.Add(requestLifetime))
	b.Request = (*rules.Request)(&request.RequestDetails)
	b.addRequestEvent(request, "request")
	return nil
}

// addRequestEvent adds one event for each requested version, so that an audit log search by package finds the request.
func (b *changeBuilder) addRequestEvent(request *api.Request, action string) {
	if request.Plan == nil {
		b.addEvent(api.EventRequest, action, request.ID, request.FormatSubject())
	}
	for _, spec := range request.ListVersions() {
		event := b.addEvent(api.EventRequest, action, request.ID, spec.String())
		event.Package, event.Version = spec.Package.String(), spec.Version
	}
}

// notifyApprovers returns a copy of request with its current state, and raises an alert if it is open. The alert's
// key suppresses duplicates.
func (s *Service) notifyApprovers(request *api.Request) *api.Request {
	request = s.ChangeLog.GetState().ResolveRequest(request.RequestDetails, s.Now())
	description := fmt.Sprintf("asks for %s: %s", request.FormatSubject(), request.Reason)
	if request.IsQuestion() {
		description = "has a " + request.FormatSubject()
	}
	if request.State == api.RequestOpen {
		s.RaiseAlert(alert.Alert{
			Key: "request-" + request.ID, Kind: "request", ID: request.ID,
			Package: request.Package, Version: request.Version, Identities: []string{request.Author},
			Text: fmt.Sprintf("%s %s. To answer: %s, or offing deny %s", request.Author, strings.TrimRight(description, "."), request.FormatApproveCommand(), request.ID),
		})
	}
	return request
}

func newVersionRequest(preview *api.ExceptionPreview, ring string) *api.Request {
	root := preview.Versions[0]
	return &api.Request{
		Ring: ring, Package: root.String(), Version: root.Version, Plan: &preview.ExceptionPlan, EligibleAt: getObsoleteTime(preview)}
}

func hasDeniedVersion(preview *api.ExceptionPreview) bool {
	return slices.ContainsFunc(preview.Versions, func(v *registry.PlannedVersion) bool { return v.IsDenied })
}

// CreateRequest opens one request for the versions of in, or returns the caller's existing open request for them. If no
// version is denied, the result has the state api.RequestUnnecessary and is not stored.
func (s *Service) CreateRequest(ctx context.Context, caller *registry.Caller, in api.NewRequest) (*api.Request, error) {
	specs, err := s.parseSpecs(append([]string{in.Package}, in.OtherPackages...))
	if err := cmp.Or(caller.RequireRight(policy.Request), err, requireReason(in.Reason)); err != nil {
		return nil, err
	}
	preview, err := s.PreviewException(ctx, caller, specs, caller.Ring.Name)
	if err != nil {
		return nil, err
	}
	request := newVersionRequest(preview, caller.Ring.Name)
	if !hasDeniedVersion(preview) {
		request.State = api.RequestUnnecessary
		return request, nil
	}
	err = s.commitChange(ctx, caller, api.EventRequest, in.Reason, func(b *changeBuilder) error {
		existing := b.state.FindRequests(b.Time, func(r *api.Request) bool {
			return r.State == api.RequestOpen && r.Author == b.Author && r.Ring == request.Ring && slices.Equal(r.ListVersions(), request.ListVersions())
		})
		if len(existing) > 0 {
			request = existing[0]
			return nil
		}
		return b.openRequest(request)
	})
	if err != nil {
		return nil, err
	}
	return s.notifyApprovers(request), nil
}

func (s *Service) parseSpecs(texts []string) (specs []registry.Spec, err error) {
	specs = make([]registry.Spec, len(texts))
	for i, text := range texts {
		if specs[i], err = registry.ParseSpec(s.Protocols, text); err != nil {
			return nil, err
		}
	}
	return specs, nil
}

// RequestFix opens a request for the version fix on behalf of the mirror, at most once for each ring.
func (s *Service) RequestFix(ctx context.Context, ring string, fix registry.Spec, reason string) error {
	preview, err := s.buildPreview(ctx, []registry.Spec{fix}, ring, false)
	if err != nil || !hasDeniedVersion(preview) {
		return err
	}
	request := newVersionRequest(preview, ring)
	request.ID = rules.HashSecret(ring + " " + request.FormatSubject())[:10] // Concurrent replicas derive the same ID.
	return s.commitChange(ctx, newSystemCaller(ring), api.EventRequest, reason, func(b *changeBuilder) error {
		if len(b.state.FindRequests(b.Time, func(r *api.Request) bool { return r.ID == request.ID })) > 0 {
			return nil
		}
		return b.openRequest(request)
	})
}

// SubmitCall opens a request for a tool call, or returns the status of the existing one. If that is approved,
// SubmitCall consumes the approval.
func (s *Service) SubmitCall(ctx context.Context, caller *registry.Caller, in api.NewCall) (pending api.PendingCall, err error) {
	const maxSummaryLength, maxNameLength = 16 << 10, 200
	if err := caller.RequireRight(policy.Request); err != nil {
		return pending, err
	}
	if in.Digest == "" || len(in.Summary) > maxSummaryLength || max(len(in.Tool), len(in.Digest)) > maxNameLength {
		return pending, registry.NewInvalidInputError("a tool call requires a digest, and a summary of at most %d bytes", maxSummaryLength)
	}
	call := api.ToolCall{Tool: in.Tool, Summary: sanitize.MaskSecrets(in.Summary), Digest: in.Digest}
	request := &api.Request{Ring: caller.Ring.Name, Call: &call}
	err = s.commitChange(ctx, caller, api.EventRequest, in.Reason, func(b *changeBuilder) error {
		existing := b.state.FindRequests(b.Time, func(r *api.Request) bool {
			isCurrent := r.State == api.RequestOpen || r.State == api.RequestApproved ||
				r.State == api.RequestDenied && b.Time.Sub(r.ResolvedAt) < rules.CallApprovalLifetime
			return isCurrent && r.Call != nil && *r.Call == call && hasSameOwner(r.Author, b.Author)
		})
		if len(existing) == 0 {
			return b.openRequest(request)
		}
		if request = existing[0]; request.State == api.RequestApproved {
			b.Consumes, pending.Pass = request.ID, true
			b.addRequestEvent(request, "spend")
		}
		return nil
	})
	if err != nil {
		return api.PendingCall{}, err
	}
	if pending.Pass {
		// If two replicas consume an approval concurrently, at least one of them reads both changes. Neither can
		// tell which came first, so a call passes only if its change is the only one.
		state, err := s.ChangeLog.LoadLatestState(ctx)
		if err != nil {
			return api.PendingCall{}, err
		}
		pending.Pass = state.GetConsumeCount(request.ID) == 1
	}
	pending.ID, pending.Denied = request.ID, s.notifyApprovers(request).State == api.RequestDenied
	return pending, nil
}

// canViewRequest reports whether request is visible to caller: its author, the owner of the author's parent token, or
// an auditor or approver. The package limits of the caller's ring apply.
func (s *Service) canViewRequest(caller *registry.Caller, request *api.Request) bool {
	isOwn := request.Author == caller.Name || registry.GetRootTokenName(request.Author) == caller.Name
	if request.Plan == nil {
		return isOwn || canViewAll(caller) && len(caller.Ring.Limits) == 0 // A tool call can involve any package.
	}
	return (isOwn || canViewAll(caller)) &&
		!slices.ContainsFunc(request.ListVersions(), func(spec registry.Spec) bool { return !s.isPackageInRing(caller.Ring, spec.Package) })
}

// ListRequests returns the requests that are visible to caller, newest first: the open ones, or all if includeClosed
// is true.
func (s *Service) ListRequests(ctx context.Context, caller *registry.Caller, includeClosed bool) []*api.Request {
	return s.ChangeLog.LoadRecentState(ctx).FindRequests(s.Now(), func(r *api.Request) bool {
		return (includeClosed || r.State == api.RequestOpen) && s.canViewRequest(caller, r)
	})
}

// GetRequest returns the request with the given id. A request that is not visible to caller is reported as not found.
func (s *Service) GetRequest(ctx context.Context, caller *registry.Caller, id string) (*api.Request, error) {
	return s.findRequest(s.ChangeLog.LoadRecentState(ctx), caller, id)
}

func (s *Service) findRequest(state *rules.State, caller *registry.Caller, id string) (*api.Request, error) {
	matches := state.FindRequests(s.Now(), func(r *api.Request) bool { return strings.EqualFold(r.ID, id) && s.canViewRequest(caller, r) })
	if len(matches) == 0 {
		return nil, registry.NewNotFoundError("there is no request %.100q; see: offing requests", id)
	}
	return matches[0], nil
}
