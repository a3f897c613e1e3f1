// Package rules stores rules, tokens and approval requests as a log of immutable changes, and keeps the state that
// results from them in memory. A change refers to earlier ones by ID, so replicas reach the same state in any order.
package rules

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"time"

	"offing/internal/api"
	"offing/registry"
	"offing/registry/policy"
)

// Change is one entry of the log.
//
// The types in this file define the stored format. They are separate from the API's types because decoding rejects
// unknown members: renaming a JSON member here makes existing stores unreadable.
type Change struct {
	ID     string    `json:"id"`
	Time   time.Time `json:"time"`
	Author string    `json:"author"`
	Reason string    `json:"reason,omitempty"`

	Rule *Rule `json:"rule,omitempty"`
	// Tokens may repeat a named token with an earlier expiry, which then applies.
	Tokens  []*Token `json:"tokens,omitempty"`
	Request *Request `json:"request,omitempty"`
	// Approves, Denies and Consumes are request IDs. Running an approved tool call consumes its approval.
	Approves string `json:"approves,omitempty"`
	Denies   string `json:"denies,omitempty"`
	Consumes string `json:"spends,omitempty"`
	// Cancels has the IDs of the rules and tokens that the change revokes.
	Cancels []string `json:"cancels,omitempty"`
}

// NewID returns a random ID that is short enough to type.
func NewID() string { return strings.ToLower(rand.Text()[:10]) }

func (c *Change) isValid() bool { return c != nil && c.ID != "" && !slices.Contains(c.Tokens, nil) }

func (c *Change) getKey() string { return c.ID }

// getExpiry returns the latest expiry of c.Tokens if all of them are child tokens, and otherwise zero. Each CI job adds
// such a change, and the audit log keeps the record of it.
func (c *Change) getExpiry() (expiry time.Time) {
	for _, token := range c.Tokens {
		if token.Parent == "" {
			return time.Time{}
		}
		if token.Expires.After(expiry) {
			expiry = token.Expires
		}
	}
	return expiry
}

// RevokeTokens adds the revocation of tokens to c. If all are child tokens, it also lists them without their hashes, so
// that c expires with them.
func (c *Change) RevokeTokens(tokens []*Token) {
	areChildren := !slices.ContainsFunc(tokens, func(t *Token) bool { return t.Parent == "" })
	for _, token := range tokens {
		if c.Cancels = append(c.Cancels, token.ID); areChildren {
			c.Tokens = append(c.Tokens, &Token{ID: token.ID, Name: token.Name, Ring: token.Ring, Expires: token.Expires, Parent: token.Parent})
		}
	}
}

// isGrant reports whether c creates an exception or a token, or approves a request.
func (c *Change) isGrant() bool {
	return c.Rule != nil && c.Rule.Action == policy.Allow || c.Approves != "" || len(c.Tokens) > 0 && len(c.Cancels) == 0
}

// IsEmergencyAction reports whether c is a block, a freeze, a denial or a revocation.
func (c *Change) IsEmergencyAction() bool {
	return !c.isGrant() && (c.Rule != nil || c.Denies != "" || len(c.Cancels) > 0)
}

// Rule is the stored form of api.Rule, and is convertible to it.
type Rule struct {
	policy.Rule
	RequestID  string    `json:"request,omitempty"`
	ObsoleteAt time.Time `json:"outgrown,omitzero"`
}

// Request is the stored form of api.RequestDetails, and is convertible to it.
type Request struct {
	ID         string                  `json:"id"`
	Author     string                  `json:"author"`
	Ring       string                  `json:"ring"`
	Session    string                  `json:"session,omitempty"`
	Reason     string                  `json:"reason"`
	Created    time.Time               `json:"created"`
	Expires    time.Time               `json:"expires"`
	Package    string                  `json:"package,omitempty"`
	Version    string                  `json:"version,omitempty"`
	Plan       *registry.ExceptionPlan `json:"proposal,omitempty"`
	EligibleAt time.Time               `json:"matures,omitzero"`
	Call       *api.ToolCall           `json:"call,omitempty"`
}

// Token is the stored form of api.Token.
type Token struct {
	ID   string `json:"id"`
	Name string `json:"name"`
	Ring string `json:"ring"`
	// Hash is the result of HashSecret. The secret itself is never stored.
	Hash    string    `json:"hash,omitempty"`
	Author  string    `json:"author,omitempty"`
	Created time.Time `json:"created,omitzero"`
	Expires time.Time `json:"expires,omitzero"`
	Parent  string    `json:"parent,omitempty"`
	IsRoot  bool      `json:"first,omitzero"`
}

// OIDCRulePrefix starts the Parent of an exchanged token.
const OIDCRulePrefix = "oidc:"

// IsExchanged reports whether t was issued for an OIDC token. It is stored and pruned like a child token.
func (t *Token) IsExchanged() bool { return strings.HasPrefix(t.Parent, OIDCRulePrefix) }

// CanCreateChild reports whether t is a named or an exchanged token.
func (t *Token) CanCreateChild() bool { return t.Parent == "" || t.IsExchanged() }

// IsExpired reports whether t has expired at now.
func (t *Token) IsExpired(now time.Time) bool { return !t.Expires.IsZero() && !now.Before(t.Expires) }

func (t *Token) decodeHash() (hash [sha256.Size]byte, ok bool) {
	decoded, err := hex.DecodeString(t.Hash)
	copy(hash[:], decoded)
	return hash, err == nil && len(decoded) == sha256.Size
}

// ToAPI returns t without its hash.
func (t *Token) ToAPI() api.Token {
	return api.Token{ID: t.ID, Name: t.Name, Ring: t.Ring, Author: t.Author, Created: t.Created, Expires: t.Expires, Parent: t.Parent, IsRoot: t.IsRoot}
}

// SecretPrefix starts every generated secret, so that secret scanners can detect a leaked one.
const SecretPrefix = "offing_"

// NewSecret returns a token secret with 130 random bits.
func NewSecret() string { return SecretPrefix + strings.ToLower(rand.Text()) }

// HashSecret returns the SHA-256 of secret in hex. Secrets are random, so a password hash would add no security.
func HashSecret(secret string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(secret))) }

// NewRootToken returns the admin token for secret. Its ID derives from secret, so every replica computes the same one.
func NewRootToken(secret string) *Token {
	hash := HashSecret(secret)
	return &Token{ID: HashSecret(hash)[:10], Name: registry.AdminName, Ring: policy.DefaultRing, Hash: hash, IsRoot: true}
}
