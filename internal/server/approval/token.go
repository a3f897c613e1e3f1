package approval

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"offing/internal/api"
	"offing/internal/server/rules"
	"offing/registry"
	"offing/registry/policy"
)

const (
	defaultChildLifetime = time.Hour
	maxChildLifetime     = 7 * 24 * time.Hour
	// maxChildTokens limits the valid children of a token. maxStoredChildTokens also counts those that are revoked or
	// recently expired.
	maxChildTokens       = 1000
	maxStoredChildTokens = 10_000
)

var errNotParent = registry.NewError(registry.ErrForbidden, "only a named token or an OIDC identity can create a child token; put a named token in OFFING_TOKEN")

var errStaticToken = registry.NewError(registry.ErrConflict, "that token comes from OFFING_ADMIN_TOKEN; change the variable and restart the mirror")

// AddRootToken stores secret as the token that has every right.
func (s *Service) AddRootToken(ctx context.Context, secret string) error {
	return s.commitChange(ctx, newSystemCaller(""), api.EventToken, "first start", func(b *changeBuilder) error {
		token := rules.NewRootToken(secret)
		token.Author, token.Created = b.Author, b.Time
		b.Tokens = []*rules.Token{token}
		b.addEvent(api.EventToken, "create", token.ID, token.Name)
		return nil
	})
}

func validateTokenName(name string) error {
	const alphanumeric = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
	if name == "" || len(name) > 100 || !strings.Contains(alphanumeric, name[:1]) || strings.Trim(name, alphanumeric+"._@+-") != "" {
		return registry.NewInvalidInputError("%.100q cannot be a name: use up to 100 letters, digits and ._@+-, starting with a letter or digit", name)
	}
	return nil
}

// getRingIgnoringCase returns the ring called name, or else the only ring whose name differs from it in case.
func (s *Service) getRingIgnoringCase(name string) (*policy.Ring, error) {
	rings, _ := s.selectRings("")
	if matches := slices.DeleteFunc(rings, func(r *policy.Ring) bool { return !strings.EqualFold(r.Name, name) }); len(matches) == 1 {
		return matches[0], nil
	}
	return s.getRing(name)
}

// issueToken generates a secret for token, and adds token to the change.
func (b *changeBuilder) issueToken(token *rules.Token, action string) api.IssuedToken {
	secret := rules.NewSecret()
	token.ID, token.Hash, token.Author, token.Created = rules.NewID(), rules.HashSecret(secret), b.Author, b.Time
	b.Tokens = append(b.Tokens, token)
	b.addEvent(api.EventToken, action, token.ID, token.Name+" in ring "+token.Ring)
	return api.IssuedToken{Token: token.ToAPI(), Secret: secret}
}

// CreateTokens atomically creates one named token for each of inputs. Names are unique, ignoring case.
func (s *Service) CreateTokens(ctx context.Context, caller *registry.Caller, inputs []api.NewToken) (issued []api.IssuedToken, err error) {
	if err := caller.RequireRight(policy.Admin); err != nil {
		return nil, err
	}
	err = s.commitChange(ctx, caller, api.EventToken, "", func(b *changeBuilder) error {
		usedNames := map[string]bool{registry.Anonymous: true, registry.SystemName: true}
		for _, token := range b.state.FindValidTokens(b.Time, func(t *rules.Token) bool { return t.Parent == "" }) {
			usedNames[strings.ToLower(token.Name)] = true
		}
		for _, in := range inputs {
			ring, err := s.getRingIgnoringCase(in.Ring)
			if err = cmp.Or(validateTokenName(in.Name), err); err != nil {
				return err
			}
			if usedNames[strings.ToLower(in.Name)] {
				return registry.NewError(registry.ErrConflict,
					"the name %q is taken, so no token was created; choose another, or first run: offing token revoke %[1]s", in.Name)
			}
			usedNames[strings.ToLower(in.Name)] = true
			token := &rules.Token{Name: in.Name, Ring: ring.Name}
			if in.Lifetime != 0 {
				token.Expires = b.lifetimeStart.Add(in.Lifetime)
			}
			issued = append(issued, b.issueToken(token, "create"))
		}
		return nil
	})
	return issued, err
}

// CreateChildToken creates a short-lived child of the caller's token. The child has at most the rights and the
// remaining lifetime of its parent. For an OIDC token it creates an exchanged token, which outlives the OIDC token.
func (s *Service) CreateChildToken(ctx context.Context, caller *registry.Caller, in api.NewToken) (issued api.IssuedToken, err error) {
	ring, err := s.getRingIgnoringCase(cmp.Or(in.Ring, caller.Ring.Name))
	if in.Name != "" || caller.OIDC == nil {
		err = cmp.Or(err, validateTokenName(in.Name))
	}
	if err != nil {
		return issued, err
	}
	if !caller.CanCreateChild {
		return issued, errNotParent
	}
	if !ring.IsWithin(caller.Ring.Name) && !caller.Rights.HasAll(policy.Admin) {
		return issued, registry.NewError(registry.ErrForbidden, "a child token must be in ring %s or a ring below it", caller.Ring.Name)
	}
	if in.Lifetime < 0 || in.Lifetime > maxChildLifetime {
		return issued, registry.NewInvalidInputError("a child token lasts %s at most; for a longer lifetime, ask an admin for a named token", policy.FormatDuration(maxChildLifetime))
	}
	if err := s.checkChildRate(caller); err != nil {
		return issued, err
	}
	err = s.commitChange(ctx, caller, api.EventToken, "", func(b *changeBuilder) error {
		child := &rules.Token{Ring: ring.Name}
		if oidc := caller.OIDC; oidc != nil {
			child.Name = strings.Join(slices.DeleteFunc([]string{caller.Name, oidc.Job, in.Name}, func(part string) bool { return part == "" }), "/")
			child.Parent, child.Expires = oidc.RuleID, b.lifetimeStart.Add(min(cmp.Or(in.Lifetime, oidc.Lifetime), oidc.Lifetime))
		} else if parent := b.state.GetParentToken(caller.TokenID); parent != nil {
			child.Name, child.Parent, child.Expires = parent.Name+"/"+in.Name, parent.ID, b.lifetimeStart.Add(cmp.Or(in.Lifetime, defaultChildLifetime))
			if parent.IsExpired(child.Expires) {
				child.Expires = parent.Expires
			}
		} else {
			return errNotParent
		}
		if valid, stored := b.state.CountChildTokens(child.Parent, caller.Name, b.Time); valid >= maxChildTokens {
			return registry.NewError(registry.ErrQuotaExceeded, "%s has %d valid child tokens; use shorter lifetimes, or revoke some", caller.Name, valid)
		} else if stored >= maxStoredChildTokens {
			return registry.NewError(registry.ErrQuotaExceeded, "%s has %d child tokens that are revoked or valid, or expired in the last hour; use shorter lifetimes", caller.Name, stored)
		}
		issued = b.issueToken(child, "mint")
		return nil
	})
	return issued, err
}

// canManageToken reports whether caller may list and revoke token: an admin, the token's parent or, unless it is a named
// token, the token itself.
func canManageToken(caller *registry.Caller, token *rules.Token) bool {
	return caller.Rights.HasAll(policy.Admin) || token.Parent != "" && (token.Parent == caller.TokenID || token.ID == caller.TokenID)
}

// ListTokens returns the valid tokens that caller may manage.
func (s *Service) ListTokens(ctx context.Context, caller *registry.Caller) ([]api.Token, error) {
	if caller.TokenID == "" || caller.CanSignIn && caller.WithheldRights.HasAll(policy.Admin) {
		if err := caller.RequireRight(policy.Admin); err != nil {
			return nil, err
		}
	}
	tokens, lastUses := []api.Token{}, s.ChangeLog.LoadLastUses(ctx)
	for _, token := range s.ChangeLog.LoadRecentState(ctx).FindValidTokens(s.Now(), func(t *rules.Token) bool { return canManageToken(caller, t) }) {
		described := token.ToAPI()
		described.LastUsed = lastUses[token.ID]
		tokens = append(tokens, described)
	}
	return tokens, nil
}

// RevokeToken revokes the tokens whose name, OIDC identity or ID is in.ID, which invalidates their children too.
func (s *Service) RevokeToken(ctx context.Context, caller *registry.Caller, in api.Revocation) (revoked []api.Token, err error) {
	err = s.commitChange(ctx, caller, api.EventToken, in.Reason, func(b *changeBuilder) error {
		tokens := b.state.FindValidTokens(b.Time, func(t *rules.Token) bool {
			return (strings.EqualFold(t.Name, in.ID) || t.IsExchanged() && strings.EqualFold(t.Author, in.ID) || t.ID == in.ID) && canManageToken(caller, t)
		})
		if len(tokens) == 0 {
			return cmp.Or(caller.RequireRight(policy.Admin), error(registry.NewNotFoundError("there is no valid token %q; see: offing token list", in.ID)))
		}
		if tokens = slices.DeleteFunc(tokens, s.ChangeLog.IsStaticToken); len(tokens) == 0 {
			return errStaticToken
		}
		b.RevokeTokens(tokens)
		for _, token := range tokens {
			revoked = append(revoked, token.ToAPI())
			b.addEvent(api.EventToken, "revoke", token.ID, token.Name)
		}
		return nil
	})
	return revoked, err
}
