package identity

import (
	"context"
	"crypto/sha256"
	"errors"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"golang.org/x/time/rate"

	"offing/internal/lib/clock"
	"offing/internal/lib/failure"
	"offing/internal/lib/sanitize"
	"offing/registry"
	"offing/registry/policy"
	"offing/storage"
)

// freshSignInAge is how long after a sign-in the person's ID token has the rights that grant.
const freshSignInAge = 5 * time.Minute

// signingAlgorithms omits the symmetric algorithms, with which a public key could act as the secret.
var signingAlgorithms = []string{oidc.RS256, oidc.RS384, oidc.RS512, oidc.ES256, oidc.ES384, oidc.ES512, oidc.PS256, oidc.PS384, oidc.PS512, oidc.EdDSA}

// ErrRejected means that a token names a trusted issuer, and is invalid, has expired or matches no rule.
var ErrRejected = errors.New("the OIDC token was rejected")

// rejectionLog limits the log lines that callers without a valid token can cause.
var rejectionLog = rate.NewLimiter(1, 20)

// Service verifies OIDC tokens. Every exported field is required. It is safe for concurrent use.
type Service struct {
	// GetPolicy returns the policy of the current configuration.
	GetPolicy func() *Policy
	Transport http.RoundTripper
	Store     storage.Bucket
	Failures  *failure.Tracker
	Log       *slog.Logger
	Now       func() time.Time

	// sources maps an issuer's URL to its *keySource.
	sources sync.Map
}

// AuthenticateToken fills in caller if secret is a valid token of a trusted issuer. It returns false and no error if
// secret names no such issuer. It does not allocate for a token that it has verified before.
func (s *Service) AuthenticateToken(ctx context.Context, secret []byte, caller *registry.Caller) (bool, error) {
	p := s.GetPolicy()
	if len(p.issuers) == 0 {
		return false, nil
	}
	hash, now := sha256.Sum256(secret), s.Now()
	token, isCached := p.verified.Get(hash)
	if !isCached || !now.Before(token.expires) || token.source != nil && token.source.current.Load() != token.document {
		var err error
		if token, err = s.verifyToken(ctx, p, string(secret)); token == nil {
			return false, err
		}
		p.verified.Add(hash, token)
	}
	*caller = registry.Caller{Name: token.name, Ring: token.ring, Rights: token.ring.Can, Session: token.identity.Job, OIDC: &token.identity, CanCreateChild: true}
	if now.Sub(token.signedInAt).Abs() > freshSignInAge {
		if caller.Rights &^= policy.Granting; token.identity.IsPerson {
			caller.WithheldRights, caller.CanSignIn = token.ring.Can&policy.Granting, true
		}
	}
	return true, nil
}

// verifyToken returns nil and no error if encoded is not a token of one of the issuers of p.
func (s *Service) verifyToken(ctx context.Context, p *Policy, encoded string) (*verifiedToken, error) {
	payload, _ := decodeToken(encoded)
	issuerURL, _ := getIssuer(payload)
	issuer := p.issuers[issuerURL]
	if issuer == nil {
		return nil, nil
	}
	var source *keySource
	document := issuer.fileKeys
	if document == nil {
		source = s.getKeySource(issuerURL)
		if document = s.getDocument(ctx, source); document == nil {
			return nil, newIssuerUnavailableError(issuerURL)
		}
	}
	idToken, err := s.verifySignature(ctx, issuerURL, document, encoded)
	if _, isExpired := errors.AsType[*oidc.TokenExpiredError](err); err != nil && !isExpired && source != nil {
		// The issuer may have a new key.
		if refreshed := s.refreshKeys(ctx, source, minFetchInterval); refreshed != document {
			document = refreshed
			idToken, err = s.verifySignature(ctx, issuerURL, document, encoded)
		}
	}
	var claims claimSet
	if err == nil {
		claims, err = parseClaims(payload)
	}
	var token *verifiedToken
	if err == nil {
		token, err = p.mapClaims(issuer, claims)
	}
	if err != nil {
		if subject, _ := claims.getValue("sub"); rejectionLog.Allow() {
			s.Log.Warn("rejected an OIDC token", "issuer", issuerURL, "subject", sanitize.SanitizeText(subject, maxNameLength), "reason", sanitize.SanitizeText(err.Error(), 1000))
		}
		return nil, ErrRejected
	}
	token.expires, token.source, token.document = idToken.Expiry, source, document
	return token, nil
}

// verifySignature checks the signature, the issuer and the period of validity. mapClaims checks the audience.
func (s *Service) verifySignature(ctx context.Context, issuer string, document *issuerDocument, encoded string) (*oidc.IDToken, error) {
	options := &oidc.Config{SkipClientIDCheck: true, SupportedSigningAlgs: signingAlgorithms, Now: s.Now}
	return oidc.NewVerifier(issuer, &oidc.StaticKeySet{PublicKeys: document.publicKeys}, options).Verify(ctx, encoded)
}

func newIssuerUnavailableError(issuer string) error {
	return registry.NewUnavailableError(minFetchInterval, "the mirror cannot fetch the keys of the OIDC issuer %s; try again, or ask its operator to check the server log", issuer)
}

// Run refreshes the keys of every issuer until ctx is done.
func (s *Service) Run(ctx context.Context) {
	trusted := map[string]*trustedIssuer{}
	for {
		previous := trusted
		trusted = s.GetPolicy().issuers
		for address := range previous {
			if trusted[address] == nil {
				s.Failures.Clear(issuerFailure, address)
			}
		}
		for address, issuer := range trusted {
			if source := s.getKeySource(address); issuer.fileKeys == nil && s.getDocument(ctx, source) != nil {
				s.refreshKeys(ctx, source, keyRefreshInterval)
			}
		}
		if !clock.SleepFor(ctx, time.Second) {
			return
		}
	}
}
