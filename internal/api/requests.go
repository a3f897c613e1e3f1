package api

import (
	"context"
	"fmt"
	"net/url"
	"time"

	"offing/registry"
	"offing/registry/policy"
)

// RequestState is the current state of a Request.
type RequestState string

// The values of RequestState.
const (
	RequestOpen     RequestState = "open"
	RequestApproved RequestState = "approved"
	RequestDenied   RequestState = "denied"
	// RequestUnnecessary means that the version was already allowed, or has since reached the minimum age.
	RequestUnnecessary RequestState = "needless"
	RequestExpired     RequestState = "expired"
	// RequestConsumed means that the approved tool call has run.
	RequestConsumed RequestState = "spent"
)

// Request is a request for the approval of versions or of one tool call, with its current state.
type Request struct {
	RequestDetails
	State RequestState `json:"state,omitempty"`
	// ResolvedBy, ResolvedAt and Resolution are the author, time and reason of the approval or denial.
	ResolvedBy string    `json:"answered_by,omitempty"`
	ResolvedAt time.Time `json:"answered,omitzero"`
	Resolution string    `json:"answer,omitempty"`
	// RuleID identifies the exception that the approval created.
	RuleID string `json:"rule,omitempty"`
	// RefusedRings are the rings in which a requested version is still denied. Only ApproveRequest sets it.
	RefusedRings []string `json:"refused_rings,omitempty"`
}

// RequestDetails is the part of a Request that is fixed at its creation.
type RequestDetails struct {
	ID      string    `json:"id"`
	Author  string    `json:"author"`
	Ring    string    `json:"ring"`
	Session string    `json:"session,omitempty"`
	Reason  string    `json:"reason"`
	Created time.Time `json:"created"`
	Expires time.Time `json:"expires"`

	// Package, which has the form "npm:axios", and Version name the first requested version.
	Package string `json:"package,omitempty"`
	Version string `json:"version,omitempty"`
	// Plan is the exception that the versions needed when the request was created.
	Plan *registry.ExceptionPlan `json:"proposal,omitempty"`
	// EligibleAt is when the request becomes unnecessary. It is zero unless age is the only cause of denial.
	EligibleAt time.Time `json:"matures,omitzero"`
	Call       *ToolCall `json:"call,omitempty"`
}

// ListVersions returns the requested versions. A tool call has none.
func (r *Request) ListVersions() []registry.Spec {
	if r.Plan == nil {
		return nil
	}
	return r.Plan.ListRequested()
}

// CountOtherVersions returns the number of requested versions after the first.
func (r *Request) CountOtherVersions() int { return max(0, len(r.ListVersions())-1) }

// FormatSubject returns the requested versions or tool call as text.
func (r *Request) FormatSubject() string {
	if r.Call != nil {
		return r.Call.Tool + ": " + r.Call.Summary
	}
	if count := r.CountOtherVersions(); count > 0 {
		return fmt.Sprintf("%s@%s and %d more", r.Package, r.Version, count)
	}
	if r.Plan != nil && r.Version == "" {
		return (&Rule{Grants: []policy.Grant{r.Plan.Versions[0].Grant}}).FormatSubjects()
	}
	return r.Package + "@" + r.Version
}

// ToolCall is an agent's tool call that requires approval.
type ToolCall struct {
	Tool    string `json:"tool"`
	Summary string `json:"summary"`
	// Digest identifies the exact call.
	Digest string `json:"digest"`
}

// NewRequest is the input for requesting one or more versions.
type NewRequest struct {
	Package string `json:"package"`
	// OtherPackages are further versions that the same approval grants.
	OtherPackages []string `json:"other_packages,omitempty"`
	Reason        string   `json:"reason"`
}

// NewCall is the input for requesting a tool call. It has the fields of ToolCall and a reason.
type NewCall struct {
	Tool    string `json:"tool"`
	Summary string `json:"summary"`
	Digest  string `json:"digest"`
	Reason  string `json:"reason,omitempty"`
}

// PendingCall is the approval status of a tool call.
type PendingCall struct {
	// ID identifies the Request.
	ID string `json:"id"`
	// Pass is true in at most one response for each approval.
	Pass   bool `json:"pass"`
	Denied bool `json:"denied"`
}

// Approval is the input for approving a request. The exception applies to the requester's ring, unless Ring or
// Everyone is set. The remaining fields are documented in NewException.
type Approval struct {
	ID          string        `json:"id"`
	Reason      string        `json:"reason,omitempty"`
	Ring        string        `json:"ring,omitempty"`
	Everyone    bool          `json:"everyone,omitzero"`
	Lifetime    time.Duration `json:"for,omitzero"`
	Advisories  []string      `json:"advisories,omitempty"`
	PreviewHash string        `json:"seen,omitempty"`
}

// GetExceptionRing returns the ring that the exception for request applies to, or "" for all rings.
func (a *Approval) GetExceptionRing(request *Request) string {
	if a.Everyone || a.Ring != "" {
		return a.Ring
	}
	return request.Ring
}

// validateRequest passes on the results of a call, and rejects a response that has no state.
func validateRequest(request Request, err error) (*Request, error) {
	if err != nil {
		return nil, err
	}
	if request.State == "" {
		return nil, ErrNotOffing
	}
	return &request, nil
}

// CreateRequest requests approval of versions. If all of them are already allowed, the state is RequestUnnecessary.
func (c *Client) CreateRequest(ctx context.Context, in NewRequest) (*Request, error) {
	return validateRequest(postJSON[Request](ctx, c, RequestsPath, in))
}

// ListRequests returns the requests that are visible to the caller: the open ones, or all if includeClosed is true.
func (c *Client) ListRequests(ctx context.Context, includeClosed bool) ([]*Request, error) {
	path := RequestsPath
	if includeClosed {
		path += "?all=true"
	}
	return getJSON[[]*Request](ctx, c, path)
}

// GetRequest returns the request with the given id.
func (c *Client) GetRequest(ctx context.Context, id string) (*Request, error) {
	return validateRequest(getJSON[Request](ctx, c, RequestsPath+"/"+url.PathEscape(id)))
}

// PreviewRequest returns the exception that the versions of the request id need in ring. An empty ring selects all rings.
func (c *Client) PreviewRequest(ctx context.Context, id, ring string) (*ExceptionPreview, error) {
	return c.getPreview(ctx, url.Values{"request": {id}, "ring": {ring}})
}

// SubmitCall creates or finds the request for a tool call, and consumes its approval if it has one.
func (c *Client) SubmitCall(ctx context.Context, in NewCall) (PendingCall, error) {
	return postJSON[PendingCall](ctx, c, SubmitCallPath, in)
}

// ApproveRequest approves the request in.ID, and returns its new state.
func (c *Client) ApproveRequest(ctx context.Context, in Approval) (*Request, error) {
	return validateRequest(postJSON[Request](ctx, c, ApprovePath, in))
}

// DenyRequest denies the request in.ID, and returns its new state.
func (c *Client) DenyRequest(ctx context.Context, in Revocation) (*Request, error) {
	return validateRequest(postJSON[Request](ctx, c, DenyPath, in))
}
