package registry

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"offing/registry/policy"
)

// Anonymous is the Caller.Name of a request without a token.
const Anonymous = "anonymous"

// The names of the mirror as the author of a change, and of the first token.
const (
	SystemName = "offing"
	AdminName  = "admin"
)

// ReservedNames cannot be the result of an OIDC rule.
var ReservedNames = []string{Anonymous, SystemName, AdminName}

// Caller is the authenticated sender of a request.
type Caller struct {
	// Name is the token's name, "parent/label" for a child token, the result of an OIDC rule, or Anonymous.
	Name   string
	Ring   *policy.Ring
	Rights policy.Rights
	// WithheldRights are the granting rights that the caller's holder has, but not with this credential. If CanSignIn is
	// true, a fresh sign-in provides them.
	WithheldRights policy.Rights
	CanSignIn      bool
	CanCreateChild bool
	// OIDC is nil unless the credential is an OIDC token.
	OIDC *OIDCIdentity
	// TokenID is empty unless the credential is an Offing token.
	TokenID       string
	RemoteAddress string
	UserAgent     string
	// Session identifies the agent run or CI job. It is empty unless the caller supplied it.
	Session string
}

// OIDCIdentity has what is needed to exchange an OIDC token for an Offing token.
type OIDCIdentity struct {
	// RuleID identifies the rule that has matched.
	RuleID string
	// Job is the ID of the CI job or the name of the pod, or empty.
	Job string
	// IsPerson is true for the result of a sign-in.
	IsPerson bool
	// Lifetime is the maximum lifetime of the Offing token.
	Lifetime time.Duration
}

// ErrSignInRequired is the cause of an error from RequireRight that a fresh sign-in resolves.
var ErrSignInRequired = errors.New("a fresh sign-in is required")

// GetRootTokenName returns the name of the token that the caller called callerName holds or descends from.
func GetRootTokenName(callerName string) string {
	name, _, _ := strings.Cut(callerName, "/")
	return name
}

// RequireRight returns an error of kind ErrForbidden unless the caller has right.
func (c *Caller) RequireRight(right policy.Rights) error {
	switch {
	case c.Rights.HasAll(right):
		return nil
	case c.CanSignIn && (c.Rights | c.WithheldRights).HasAll(right):
		message := fmt.Sprintf("the right %q needs a sign-in within the last five minutes, which the provider states in the claim auth_time", right)
		return &Error{Kind: ErrForbidden, Message: message, Cause: ErrSignInRequired}
	case c.Name == Anonymous:
		return NewError(ErrForbidden, "this needs a token with the right %q; put one in OFFING_TOKEN", right)
	default:
		return NewError(ErrForbidden, "%s, in ring %s, lacks the right %q; ask someone who has it", c.Name, c.Ring.Name, right)
	}
}
