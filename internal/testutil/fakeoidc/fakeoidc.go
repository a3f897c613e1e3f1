// Package fakeoidc is an OpenID Connect issuer for tests and benchmarks. It signs any claims, as a CI platform does.
package fakeoidc

import (
	"crypto/rand"
	"crypto/rsa"
	"encoding/json/v2"
	"maps"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"
)

// Claims are the payload of a token.
type Claims = map[string]any

// Issuer serves a discovery document and a key set. Set URL to its server's URL before the first request.
type Issuer struct {
	URL string
	now func() time.Time
	key atomic.Pointer[rsa.PrivateKey]
}

// New returns an issuer whose tokens are valid for five minutes from now.
func New(now func() time.Time) *Issuer {
	issuer := &Issuer{now: now}
	issuer.RotateKey()
	return issuer
}

// RotateKey replaces the signing key, and withdraws the previous one.
func (i *Issuer) RotateKey() { i.key.Store(requireResult(rsa.GenerateKey(rand.Reader, 2048))) }

// GetKeySet returns the JSON Web Key Set.
func (i *Issuer) GetKeySet() []byte {
	return requireResult(json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: &i.key.Load().PublicKey, Use: "sig"}}}))
}

// SignToken returns a token with claims, which may replace the issuer, the expiry and the audience "offing".
func (i *Issuer) SignToken(claims Claims) string {
	payload := Claims{"iss": i.URL, "aud": "offing", "sub": "subject", "iat": i.now().Unix(), "exp": i.now().Add(5 * time.Minute).Unix()}
	maps.Copy(payload, claims)
	signer := requireResult(jose.NewSigner(jose.SigningKey{Algorithm: jose.RS256, Key: i.key.Load()}, nil))
	return requireResult(requireResult(signer.Sign(requireResult(json.Marshal(payload)))).CompactSerialize())
}

func (i *Issuer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	switch r.URL.Path {
	case "/.well-known/openid-configuration":
		w.Write(requireResult(json.Marshal(Claims{"issuer": i.URL, "jwks_uri": i.URL + "/keys"})))
	case "/keys":
		w.Write(i.GetKeySet())
	default:
		http.NotFound(w, r)
	}
}

func requireResult[T any](result T, err error) T {
	if err != nil {
		panic(err)
	}
	return result
}
