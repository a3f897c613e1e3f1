package rules

import (
	"strings"

	"offing/registry"
	"offing/registry/policy"
)

// Scope is the part of the configuration on which the validity and the rights of a token depend.
type Scope struct {
	Rings map[string]*policy.Ring
	// OIDCRules is keyed by the Parent of the exchanged tokens that each rule has issued.
	OIDCRules map[string]OIDCRule
}

// OIDCRule is a rule that maps OIDC tokens to Ring. IsLogin is true if people sign in at its issuer.
type OIDCRule struct {
	Ring    *policy.Ring
	IsLogin bool
}

// AuthenticateToken reports whether secret belongs to a token that is valid in scope, and if so fills in caller. For a
// valid token it fails while a change is unreadable or missing, because that change may be a revocation. It does no I/O,
// and allocates only at a token's first use.
func (l *ChangeLog) AuthenticateToken(secret []byte, scope *Scope, caller *registry.Caller) (bool, error) {
	incompleteErr, s := l.checkComplete(), l.state.Load()
	token, isRevoked := s.findBySecret(secret)
	if token == nil || isRevoked {
		return false, nil
	}
	parent, now := token, l.GetExpiryTime()
	if !token.CanCreateChild() {
		parent = s.GetParentToken(token.Parent)
	}
	if parent == nil || token.IsExpired(now) || parent.IsExpired(now) {
		return false, nil
	}
	ring, parentRing, rule := scope.Rings[token.Ring], scope.Rings[parent.Ring], scope.OIDCRules[parent.Parent]
	if ring == nil || parentRing == nil || parent.IsExchanged() && rule.Ring == nil {
		return false, nil
	}
	if incompleteErr != nil {
		return false, incompleteErr
	}
	*caller = registry.Caller{Name: token.Name, Ring: ring, Rights: parentRing.Can, TokenID: token.ID, CanCreateChild: token == parent}
	if parent.IsRoot {
		caller.Rights = policy.AllRights
	} else if parent.IsExchanged() {
		caller.Rights &= rule.Ring.Can
	}
	if token.Parent != "" {
		caller.Rights &= ring.Can &^ policy.Granting
		caller.Session = strings.TrimPrefix(strings.TrimPrefix(token.Name, token.Author), "/")
	}
	if token == parent && rule.IsLogin {
		caller.WithheldRights, caller.CanSignIn = rule.Ring.Can&policy.Granting, true
	}
	l.lastUses.recordUse(parent.ID, now.Unix())
	return true, nil
}

// IdentifyToken returns the token of secret even if it is revoked or expired, or nil if it is unknown. A child token is
// unknown from an hour after its expiry.
func (l *ChangeLog) IdentifyToken(secret []byte) *Token {
	token, _ := l.state.Load().findBySecret(secret)
	return token
}

// HasExpired reports whether token or its parent has expired. A rotation can make a parent expire before its child.
func (l *ChangeLog) HasExpired(token *Token) bool {
	parent, now := l.state.Load().GetParentToken(token.Parent), l.GetExpiryTime()
	return token.IsExpired(now) || parent != nil && parent.IsExpired(now)
}

// NeedsRootToken reports whether the log is complete, has no static token, and has never stored a root token.
func (l *ChangeLog) NeedsRootToken() bool {
	return l.staticToken == nil && !l.state.Load().hadRootToken && l.checkComplete() == nil
}

// IsStaticToken reports whether token is the root token from OFFING_ADMIN_TOKEN.
func (l *ChangeLog) IsStaticToken(token *Token) bool { return token == l.staticToken }
