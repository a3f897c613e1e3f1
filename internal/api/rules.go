package api

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"offing/registry"
	"offing/registry/policy"
)

// Rule is an exception, a block, a freeze or, in a list, an override.
type Rule struct {
	policy.Rule
	// RequestID identifies the request whose approval created the rule. Denying that request cancels the rule.
	RequestID string `json:"request,omitempty"`
	// ObsoleteAt is when every version of the exception reaches the minimum age. It is zero unless the exception
	// waives only age.
	ObsoleteAt time.Time `json:"outgrown,omitzero"`
}

// IsPending reports whether r is an exception that was not created, because the request RequestID needs a second person.
func (r *Rule) IsPending() bool { return r.ID == "" && r.RequestID != "" }

// ListSubjects returns the rule's targets or grants in command-line syntax, or a description of its freeze.
func (r *Rule) ListSubjects() []string {
	var subjects []string
	for _, target := range r.Targets {
		subjects = append(subjects, registry.Spec{Package: target.Package, Version: target.Range}.String())
	}
	for _, grant := range r.Grants {
		subject := registry.Spec{Package: grant.Package, Version: grant.Version}.String()
		if grant.Version == "" {
			for _, cause := range grant.WaivedCauses {
				subject += " --advisory " + cause.Ref
			}
		}
		subjects = append(subjects, subject)
	}
	if r.Action == policy.Freeze {
		subjects = append(subjects, "everything after "+policy.FormatTime(r.At))
	}
	return subjects
}

// FormatRings returns the rings that the rule names, or "everyone".
func (r *Rule) FormatRings() string { return cmp.Or(r.Ring, strings.Join(r.Rings, ", "), "everyone") }

// FormatSubjects joins the first three of ListSubjects, followed by a count of the others.
func (r *Rule) FormatSubjects() string {
	const maxSubjects = 3
	subjects := r.ListSubjects()
	if len(subjects) <= maxSubjects {
		return strings.Join(subjects, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(subjects[:maxSubjects], ", "), len(subjects)-maxSubjects)
}

// ExceptionPreview is the exception that an approver reviews before creating it.
type ExceptionPreview struct {
	registry.ExceptionPlan
	// Hash covers the plan's digests and waived causes. See NewException.PreviewHash.
	Hash string `json:"seen"`
}

// IsNeeded reports whether the exception would waive any cause.
func (p *ExceptionPreview) IsNeeded() bool {
	return slices.ContainsFunc(p.Versions, func(v *registry.PlannedVersion) bool { return len(v.WaivedCauses) > 0 })
}

// NewException is the input for creating an exception.
type NewException struct {
	Package string `json:"package"`
	Reason  string `json:"reason"`
	// Ring is empty for all rings.
	Ring string `json:"ring,omitempty"`
	// Lifetime is the time until the exception expires. Zero selects 30 days.
	Lifetime time.Duration `json:"for,omitzero"`
	// Advisories are the IDs of the malware advisories to waive or, if Package has no version, of the vulnerabilities
	// to waive for every version.
	Advisories []string `json:"advisories,omitempty"`
	// PreviewHash is the Hash of the ExceptionPreview that the approver reviewed. If it is set and the plan has
	// changed since, the call fails.
	PreviewHash string `json:"seen,omitempty"`
}

// Adoption is the input for creating one exception for the versions that a project already uses.
type Adoption struct {
	Packages []string      `json:"packages"`
	Reason   string        `json:"reason,omitempty"`
	Ring     string        `json:"ring,omitempty"`
	Lifetime time.Duration `json:"for,omitzero"`
}

// AdoptionResult is the result of an Adoption.
type AdoptionResult struct {
	// Rule is nil if no version was adopted.
	Rule *Rule `json:"rule"`
	// Skipped names each version that was not adopted, with the reason.
	Skipped []string `json:"skipped,omitempty"`
}

// NewBlock is the input for creating a block.
type NewBlock struct {
	Targets []policy.Target `json:"targets"`
	Reason  string          `json:"reason"`
	Ring    string          `json:"ring,omitempty"`
}

// NewFreeze is the input for creating or revoking a freeze.
type NewFreeze struct {
	// At is the cutoff. Zero selects the current time minus the ring's minimum age.
	At     time.Time `json:"at,omitzero"`
	Reason string    `json:"reason,omitempty"`
	Ring   string    `json:"ring,omitempty"`
}

// Renewal is the input for extending an exception.
type Renewal struct {
	ID       string        `json:"id"`
	Reason   string        `json:"reason,omitempty"`
	Lifetime time.Duration `json:"for,omitzero"`
}

// Revocation is the input for revoking a rule or a token, or denying a request. For a token, ID may be its name.
type Revocation struct {
	ID     string `json:"id"`
	Reason string `json:"reason,omitempty"`
}

// ListRules returns the active rules or, if onlyExpiring is true, the exceptions that expire within a week.
func (c *Client) ListRules(ctx context.Context, onlyExpiring bool) ([]*Rule, error) {
	path := RulesPath
	if onlyExpiring {
		path += "?expiring=true"
	}
	return getJSON[[]*Rule](ctx, c, path)
}

// PreviewException returns the exception that spec needs in ring. An empty ring selects all rings.
func (c *Client) PreviewException(ctx context.Context, spec, ring string) (*ExceptionPreview, error) {
	return c.getPreview(ctx, url.Values{"package": {spec}, "ring": {ring}})
}

func (c *Client) getPreview(ctx context.Context, query url.Values) (*ExceptionPreview, error) {
	preview, err := getJSON[ExceptionPreview](ctx, c, PreviewPath+"?"+query.Encode())
	if err == nil && len(preview.Versions) == 0 {
		err = ErrNotOffing
	}
	return &preview, err
}

// CreateException creates an exception. It returns a nil rule if the version needs none.
func (c *Client) CreateException(ctx context.Context, in NewException) (*Rule, error) {
	return postJSON[*Rule](ctx, c, AllowPath, in)
}

// AdoptVersions allows the versions in in.Packages that are vulnerable, or held and already delivered.
func (c *Client) AdoptVersions(ctx context.Context, in Adoption) (AdoptionResult, error) {
	return postJSON[AdoptionResult](ctx, c, AdoptPath, in)
}

// CreateBlock creates a rule that denies in.Targets.
func (c *Client) CreateBlock(ctx context.Context, in NewBlock) (*Rule, error) {
	return postJSON[*Rule](ctx, c, BlockPath, in)
}

// CreateFreeze creates a rule that denies every file published after in.At.
func (c *Client) CreateFreeze(ctx context.Context, in NewFreeze) (*Rule, error) {
	return postJSON[*Rule](ctx, c, FreezePath, in)
}

// RevokeFreezes revokes the freezes of in.Ring, or all freezes if that is empty, and returns them.
func (c *Client) RevokeFreezes(ctx context.Context, in NewFreeze) ([]*Rule, error) {
	return postJSON[[]*Rule](ctx, c, ThawPath, in)
}

// RenewException replaces the exception in.ID with a copy that has a new expiry time.
func (c *Client) RenewException(ctx context.Context, in Renewal) (*Rule, error) {
	return postJSON[*Rule](ctx, c, RenewPath, in)
}

// RevokeRule revokes the rule in.ID, and returns it.
func (c *Client) RevokeRule(ctx context.Context, in Revocation) (*Rule, error) {
	return postJSON[*Rule](ctx, c, RevokeRulePath, in)
}
