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

// RotateToken creates a token with the name and ring of the named token in.Name, and makes the existing one expire after
// in.Overlap.
func (s *Service) RotateToken(ctx context.Context, caller *registry.Caller, in api.Rotation) (rotated api.RotatedToken, err error) {
	if err := caller.RequireRight(policy.Admin); err != nil {
		return rotated, err
	}
	if in.Overlap < 0 || in.Lifetime < 0 {
		return rotated, registry.NewInvalidInputError("the overlap and the lifetime cannot be negative")
	}
	err = s.commitChange(ctx, caller, api.EventToken, "", func(b *changeBuilder) error {
		previous := b.state.FindValidTokens(b.Time, func(t *rules.Token) bool { return t.Parent == "" && strings.EqualFold(t.Name, in.Name) })
		if len(previous) == 0 {
			return registry.NewNotFoundError("there is no valid named token %.100q; see: offing token list", in.Name)
		}
		if slices.ContainsFunc(previous, s.ChangeLog.IsStaticToken) {
			return errStaticToken
		}
		newest := previous[len(previous)-1]
		token := &rules.Token{Name: newest.Name, Ring: newest.Ring, IsRoot: newest.IsRoot}
		if in.Lifetime != 0 || !newest.Expires.IsZero() {
			token.Expires = b.lifetimeStart.Add(cmp.Or(in.Lifetime, newest.Expires.Sub(newest.Created)))
		}
		rotated.IssuedToken = b.issueToken(token, "rotate")
		overlapEnd := b.lifetimeStart.Add(in.Overlap)
		for _, old := range previous {
			shortened := *old
			if !old.IsExpired(overlapEnd) {
				shortened.Expires = overlapEnd
				b.Tokens = append(b.Tokens, &shortened)
				b.addEvent(api.EventToken, "shorten", old.ID, old.Name+" until "+policy.FormatTime(overlapEnd))
			}
			rotated.PreviousExpires = shortened.Expires
		}
		return nil
	})
	return rotated, err
}

// listExpiringTokens returns the named tokens that expire soon and have no replacement.
func listExpiringTokens(state *rules.State, now time.Time) (expiring []*rules.Token) {
	newest := map[string]*rules.Token{}
	for _, token := range state.ListNamedTokens() {
		newest[token.Name] = token
	}
	for _, token := range newest {
		if described := token.ToAPI(); described.IsExpiring(now) {
			expiring = append(expiring, token)
		}
	}
	return expiring
}
