package api

import (
	"context"
	"time"

	"offing/registry/policy"
)

// Identity describes the authenticated caller.
type Identity struct {
	Name    string        `json:"name"`
	Ring    string        `json:"ring"`
	Rights  policy.Rights `json:"can"`
	MinAge  string        `json:"min_age"`
	Contact string        `json:"contact,omitempty"`
	// Token is zero unless the credential is an Offing token. IsOIDC is true if it is an OIDC token.
	Token          Token `json:"token,omitzero"`
	IsOIDC         bool  `json:"oidc,omitzero"`
	CanCreateChild bool  `json:"can_create_child,omitzero"`
}

// OIDCTokenPrefix starts every JSON Web Token: it is the encoding of `{"`.
const OIDCTokenPrefix = "eyJ"

// Login describes how people sign in to the mirror.
type Login struct {
	Issuer   string   `json:"issuer"`
	ClientID string   `json:"client_id"`
	Scopes   []string `json:"scopes"`
}

// Token describes an access token. It has neither the secret nor its hash.
type Token struct {
	ID      string    `json:"id"`
	Name    string    `json:"name"`
	Ring    string    `json:"ring"`
	Author  string    `json:"author,omitempty"`
	Created time.Time `json:"created,omitzero"`
	Expires time.Time `json:"expires,omitzero"`
	// Parent is the ID of the token that created this child token, or of the OIDC rule that issued it.
	Parent string `json:"parent,omitempty"`
	// IsRoot is true for the admin token, which has every right.
	IsRoot bool `json:"first,omitzero"`
	// LastUsed is the time of the last request with the token or one of its children. Only ListTokens sets it.
	LastUsed time.Time `json:"last_used,omitzero"`
}

// IsExpiring reports whether t is valid at now, and in its last week and the last quarter of its lifetime.
func (t *Token) IsExpiring(now time.Time) bool {
	return now.Before(t.Expires) && t.Expires.Sub(now) <= min(7*24*time.Hour, t.Expires.Sub(t.Created)/4)
}

// Rotation is the input for replacing a named token.
type Rotation struct {
	Name string `json:"name"`
	// Overlap is the time for which the existing token stays valid.
	Overlap time.Duration `json:"overlap"`
	// Lifetime is zero for the lifetime that the existing token was created with.
	Lifetime time.Duration `json:"for,omitzero"`
}

// RotatedToken is the result of a Rotation.
type RotatedToken struct {
	IssuedToken
	PreviousExpires time.Time `json:"previous_expires"`
}

// NewToken is the input for creating a token. For a child token, Name is its label and Ring is optional.
type NewToken struct {
	Name string `json:"name"`
	Ring string `json:"ring,omitempty"`
	// Lifetime is the time until the token expires. Zero selects no expiry, or one hour for a child token.
	Lifetime time.Duration `json:"for,omitzero"`
}

// IssuedToken is a new token with its secret. The mirror cannot return the secret again.
type IssuedToken struct {
	Token
	Secret string `json:"token"`
}

// GetIdentity returns the caller's identity, ring and rights.
func (c *Client) GetIdentity(ctx context.Context) (Identity, error) {
	identity, err := getJSON[Identity](ctx, c, WhoamiPath)
	if err == nil && identity.Name == "" {
		err = ErrNotOffing
	}
	return identity, err
}

// GetLogin returns the mirror's identity provider. It needs no token.
func (c *Client) GetLogin(ctx context.Context) (Login, error) {
	return getJSON[Login](ctx, c, LoginPath)
}

// RotateToken replaces a named token.
func (c *Client) RotateToken(ctx context.Context, in Rotation) (RotatedToken, error) {
	return postJSON[RotatedToken](ctx, c, RotateTokenPath, in)
}

// ListTokens returns the valid tokens that the caller may revoke.
func (c *Client) ListTokens(ctx context.Context) ([]Token, error) {
	return getJSON[[]Token](ctx, c, TokensPath)
}

// CreateTokens atomically creates one token for each of inputs.
func (c *Client) CreateTokens(ctx context.Context, inputs []NewToken) ([]IssuedToken, error) {
	return postJSON[[]IssuedToken](ctx, c, TokensPath, inputs)
}

// CreateChildToken creates a short-lived child of the caller's token. For an OIDC token, in.Name is optional.
func (c *Client) CreateChildToken(ctx context.Context, in NewToken) (IssuedToken, error) {
	return postJSON[IssuedToken](ctx, c, ChildTokenPath, in)
}

// ReleaseToken is like RevokeToken, but returns once the mirror has received the request, and so cannot confirm the
// revocation. It is for a child token whose secret is being discarded.
func (c *Client) ReleaseToken(ctx context.Context, in Revocation) error {
	_, err := postJSON[[]Token](ctx, c, RevokeTokenPath+"?async=true", in)
	return err
}

// RevokeToken revokes the tokens whose name or ID is in.ID, which invalidates their children too.
func (c *Client) RevokeToken(ctx context.Context, in Revocation) ([]Token, error) {
	return postJSON[[]Token](ctx, c, RevokeTokenPath, in)
}
