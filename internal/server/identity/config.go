// Package identity authenticates callers by OpenID Connect (OIDC): it verifies the tokens of CI platforms and identity
// providers, and maps their claims to a name and a ring.
package identity

import (
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	"offing/internal/config"
	"offing/internal/config/ringconfig"
)

// The default and maximum of IssuerConfig.Lifetime.
const (
	defaultJobLifetime   = 6 * time.Hour
	defaultLoginLifetime = 12 * time.Hour
	maxLifetime          = 7 * 24 * time.Hour
)

// IssuerConfig is an [[oidc]] section.
type IssuerConfig struct {
	Issuer   config.URL `toml:"issuer"`
	Audience string     `toml:"audience"`
	// ClientID is set if people sign in at this issuer.
	ClientID string `toml:"client_id"`
	// Scopes are requested at sign-in. The default is those of defaultScopes that the issuer supports.
	Scopes []string `toml:"scopes"`
	// Lifetime limits the Offing tokens for which the issuer's tokens are exchanged.
	Lifetime config.Interval `toml:"lifetime"`
	// KeysFile is a JSON Web Key Set, for an issuer that the mirror cannot reach.
	KeysFile config.Path  `toml:"keys_file"`
	Rules    []RuleConfig `toml:"rules"`
}

// RuleConfig is an [[oidc.rules]] section.
type RuleConfig struct {
	// Claims maps the name of a claim to a pattern, in which * matches any text.
	Claims map[string]string `toml:"claims"`
	Ring   string            `toml:"ring"`
	// Name is the caller's name, in which {CLAIM} is replaced by the value of a claim.
	Name string `toml:"name"`
}

// ValidateConfig returns a *config.KeyError for the first invalid section of issuers.
func ValidateConfig(issuers []IssuerConfig, rings *ringconfig.Config) error {
	for i, issuer := range issuers {
		address, err := url.Parse(string(issuer.Issuer))
		switch {
		case err != nil || !isSecureURL(address) || address.User != nil:
			return config.NewKeyError("oidc.issuer", string(issuer.Issuer), `section %d needs the issuer's https URL, exactly as in the claim "iss" of its tokens`, i+1)
		case issuer.Audience == "":
			return config.NewKeyError("oidc.audience", "", `section %d needs an audience, such as "offing"; otherwise a token for any other service would be accepted`, i+1)
		case len(issuer.Rules) == 0:
			return config.NewKeyError("oidc.rules", "", "section %d has no rule, so it accepts no token; add [[oidc.rules]] below it", i+1)
		case time.Duration(issuer.Lifetime) > maxLifetime:
			return config.NewKeyError("oidc.lifetime", issuer.Lifetime.String(), "use at most %s", config.Duration(maxLifetime))
		case issuer.ClientID != "" && issuer.KeysFile != "":
			return config.NewKeyError("oidc.keys_file", string(issuer.KeysFile), "sign-in needs an issuer that the mirror can reach; remove keys_file or client_id")
		case slices.ContainsFunc(issuers[:i], func(other IssuerConfig) bool { return other.Issuer == issuer.Issuer }):
			return config.NewKeyError("oidc.issuer", string(issuer.Issuer), "two sections have this issuer; move all its rules to one")
		case issuer.ClientID != "" && slices.ContainsFunc(issuers[:i], func(other IssuerConfig) bool { return other.ClientID != "" }):
			return config.NewKeyError("oidc.client_id", issuer.ClientID, "people sign in at one issuer; remove client_id from the other sections")
		}
		for j, rule := range issuer.Rules {
			if err := rule.validateRule(fmt.Sprintf("rule %d of %s", j+1, issuer.Issuer), rings); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *RuleConfig) validateRule(label string, rings *ringconfig.Config) error {
	patterns := slices.Collect(maps.Values(r.Claims))
	_, nameErr := expandName(r.Name, func(string) (string, error) { return "x", nil })
	switch {
	case !slices.ContainsFunc(patterns, func(pattern string) bool { return strings.Trim(pattern, "*/") != "" }):
		return config.NewKeyError("oidc.rules.claims", "", `%s would match every token of the issuer; set claims, as in claims = { repository = "acme/*" }`, label)
	case slices.Contains(patterns, ""):
		return config.NewKeyError("oidc.rules.claims", "", "%s has a claim with an empty value; write a pattern, or remove the claim", label)
	case r.Ring == "":
		return config.NewKeyError("oidc.rules.ring", "", "%s needs a ring", label)
	case nameErr != nil:
		return config.NewKeyError("oidc.rules.name", r.Name, `%s needs a name such as "{repository}" or "{email}": %w`, label, nameErr)
	}
	return rings.ValidateRingName("oidc.rules.ring", r.Ring)
}

// isSecureURL reports whether a response from address cannot be forged on the network.
func isSecureURL(address *url.URL) bool {
	return address.Scheme == "https" || address.Scheme == "http" && config.IsLoopbackHost(address.Hostname())
}
