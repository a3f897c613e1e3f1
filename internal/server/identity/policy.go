package identity

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"offing/internal/lib/textfile"
	"offing/internal/server/rules"
	"offing/registry"
	"offing/registry/policy"
)

// maxCachedTokens limits the verified tokens in memory.
const maxCachedTokens = 20_000

// Policy is the result of the [[oidc]] sections of one configuration. It is safe for concurrent use.
type Policy struct {
	// Rules has every rule by its ID.
	Rules   map[string]rules.OIDCRule
	issuers map[string]*trustedIssuer
	// loginIssuer is nil if no issuer has a client ID.
	loginIssuer *trustedIssuer
	verified    *lru.Cache[[sha256.Size]byte, *verifiedToken]
}

type trustedIssuer struct {
	IssuerConfig
	// ruleIDs is parallel to Rules.
	ruleIDs []string
	// fileKeys is nil unless KeysFile is set.
	fileKeys *issuerDocument
}

// verifiedToken is the caller that a token identifies.
type verifiedToken struct {
	name     string
	ring     *policy.Ring
	identity registry.OIDCIdentity
	expires  time.Time
	// signedInAt is zero unless the token is a person's, and states the time of the sign-in.
	signedInAt time.Time
	// The result is valid while document is the current one of source. source is nil for keys from a file.
	source   *keySource
	document *issuerDocument
}

// NewPolicy reads the key files of issuers, which must have passed ValidateConfig.
func NewPolicy(issuers []IssuerConfig, rings map[string]*policy.Ring) (*Policy, error) {
	p := &Policy{Rules: map[string]rules.OIDCRule{}, issuers: map[string]*trustedIssuer{}}
	p.verified, _ = lru.New[[sha256.Size]byte, *verifiedToken](maxCachedTokens) // It fails only for a size below 1.
	for _, cfg := range issuers {
		issuer := &trustedIssuer{IssuerConfig: cfg}
		if p.issuers[string(cfg.Issuer)] = issuer; cfg.ClientID != "" {
			p.loginIssuer = issuer
		}
		for _, rule := range cfg.Rules {
			// Any change of a rule changes its ID, which ends the tokens that were issued under it.
			id := rules.OIDCRulePrefix + rules.HashSecret(fmt.Sprintf("%q %q %q %q", cfg.Issuer, cfg.Audience, cfg.ClientID, rule))[:16]
			issuer.ruleIDs, p.Rules[id] = append(issuer.ruleIDs, id), rules.OIDCRule{Ring: rings[rule.Ring], IsLogin: cfg.ClientID != ""}
		}
		if cfg.KeysFile == "" {
			continue
		}
		text, err := textfile.ReadText(string(cfg.KeysFile))
		if err == nil {
			issuer.fileKeys, err = parseDocument(text)
		}
		if err != nil {
			return nil, fmt.Errorf("oidc.keys_file: %s: %w", cfg.KeysFile, err)
		}
	}
	return p, nil
}

// HasLogin reports whether people can sign in.
func (p *Policy) HasLogin() bool { return p.loginIssuer != nil }

// mapClaims applies the first matching rule of issuer to the claims of a token whose signature is valid.
func (p *Policy) mapClaims(issuer *trustedIssuer, claims claimSet) (*verifiedToken, error) {
	isPerson := issuer.ClientID != "" && slices.Contains(claims["aud"], issuer.ClientID)
	if !isPerson && !slices.Contains(claims["aud"], issuer.Audience) {
		return nil, fmt.Errorf("its audience is %.200q, expected %q", claims["aud"], issuer.Audience)
	}
	// Some providers let a user enter any address.
	if slices.Contains(claims["email_verified"], "false") {
		delete(claims, "email")
	}
	i := slices.IndexFunc(issuer.Rules, func(rule RuleConfig) bool { return claims.matchesPatterns(rule.Claims) })
	if i < 0 {
		return nil, fmt.Errorf("no rule matches its claims, which are %s", slices.Sorted(maps.Keys(claims)))
	}
	name, err := expandName(issuer.Rules[i].Name, claims.getValue)
	if err != nil {
		return nil, fmt.Errorf("rule %d: %w", i+1, err)
	}
	token := &verifiedToken{name: name, ring: p.Rules[issuer.ruleIDs[i]].Ring}
	token.identity = registry.OIDCIdentity{RuleID: issuer.ruleIDs[i], Job: claims.getJob(), Lifetime: cmp.Or(time.Duration(issuer.Lifetime), defaultJobLifetime)}
	if isPerson {
		token.identity.IsPerson, token.identity.Lifetime = true, cmp.Or(time.Duration(issuer.Lifetime), defaultLoginLifetime)
		text, _ := claims.getValue("auth_time")
		if seconds, err := strconv.ParseFloat(text, 64); err == nil {
			token.signedInAt = time.Unix(int64(seconds), 0)
		}
	}
	return token, nil
}
