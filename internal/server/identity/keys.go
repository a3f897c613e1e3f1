package identity

import (
	"bytes"
	"context"
	"crypto"
	"crypto/sha256"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/go-jose/go-jose/v4"

	"offing/internal/lib/flight"
	"offing/internal/lib/httpx"
	"offing/storage"
)

const (
	// keyPrefix contains the last document of each issuer, so that a replica can start during the issuer's outage.
	keyPrefix = "oidc/"
	// keyRefreshInterval bounds the time for which a key is accepted after the issuer has withdrawn it.
	keyRefreshInterval = 15 * time.Minute
	// minFetchInterval limits the fetches that tokens with an unknown signature can cause.
	minFetchInterval = 10 * time.Second
	fetchTimeout     = 10 * time.Second
	maxDocumentSize  = 1 << 20

	issuerFailure = "oidc_issuer_unavailable"
)

// issuerDocument has the members of an issuer's discovery document and key set that the mirror uses. It is immutable.
type issuerDocument struct {
	AuthURL  string           `json:"authorization_endpoint,omitempty"`
	TokenURL string           `json:"token_endpoint,omitempty"`
	KeysURL  string           `json:"jwks_uri,omitempty"`
	Scopes   []string         `json:"scopes_supported,omitempty"`
	Keys     []jsontext.Value `json:"keys"`

	encoded    []byte
	publicKeys []crypto.PublicKey
}

// parseDocument decodes a stored document or a JSON Web Key Set. It skips the keys that cannot verify a signature.
func parseDocument(data []byte) (*issuerDocument, error) {
	document := &issuerDocument{encoded: data}
	if err := json.Unmarshal(data, document); err != nil {
		return nil, fmt.Errorf("it is not a JSON Web Key Set: %w", err)
	}
	for _, encoded := range document.Keys {
		if key := (jose.JSONWebKey{}); key.UnmarshalJSON(encoded) == nil && key.IsPublic() && key.Use != "enc" {
			document.publicKeys = append(document.publicKeys, key.Key)
		}
	}
	if len(document.publicKeys) == 0 {
		return nil, errors.New("the JSON Web Key Set has no public signing key")
	}
	return document, nil
}

// keySource holds the current document of one issuer. It outlives reloads of the configuration.
type keySource struct {
	issuer string
	// current keeps its address until the document changes. It is nil until one is known.
	current   atomic.Pointer[issuerDocument]
	fetchedAt atomic.Pointer[time.Time]
	jobs      flight.Group
}

func (s *Service) getKeySource(issuer string) *keySource {
	source, _ := s.sources.LoadOrStore(issuer, &keySource{issuer: issuer})
	return source.(*keySource)
}

// refreshKeys fetches the document of source unless that was tried within maxAge, and returns the current one, or nil.
func (s *Service) refreshKeys(ctx context.Context, source *keySource, maxAge time.Duration) *issuerDocument {
	_, _ = source.jobs.JoinOrStart(func() error { // The job reports its own failure.
		now := s.Now()
		if last := source.fetchedAt.Load(); last != nil && now.Sub(*last).Abs() < maxAge {
			return nil
		}
		source.fetchedAt.Store(&now)
		if err := s.updateDocument(context.WithoutCancel(ctx), source); err != nil {
			s.Failures.Set(issuerFailure, source.issuer, fmt.Sprintf("The keys of the OIDC issuer %s cannot be fetched: %.300v. The mirror accepts "+
				"the keys that it already has. Check oidc.issuer, ca_files and the mirror's network access.", source.issuer, err))
		} else {
			s.Failures.Clear(issuerFailure, source.issuer)
		}
		return nil
	}).Wait(ctx)
	return source.current.Load()
}

// getDocument returns the document of source, or nil. It waits for the issuer only if none is in memory or stored.
func (s *Service) getDocument(ctx context.Context, source *keySource) *issuerDocument {
	if source.current.Load() == nil && source.fetchedAt.Load() == nil {
		ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
		defer cancel()
		data, _ := storage.ReadAll(ctx, s.Store, source.getStoreKey()) // An absent or damaged copy is fetched again.
		stored, _ := parseDocument(data)
		source.current.CompareAndSwap(nil, stored)
	}
	if document := source.current.Load(); document != nil {
		return document
	}
	return s.refreshKeys(ctx, source, minFetchInterval)
}

func (k *keySource) getStoreKey() string {
	return fmt.Sprintf("%s%.16x.json", keyPrefix, sha256.Sum256([]byte(k.issuer)))
}

func (s *Service) updateDocument(ctx context.Context, source *keySource) error {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	data, err := fetchDocument(ctx, s.newHTTPClient(), source.issuer)
	if previous := source.current.Load(); err != nil || previous != nil && bytes.Equal(previous.encoded, data) {
		return err
	}
	document, err := parseDocument(data)
	if err == nil {
		source.current.Store(document)
		_ = storage.WriteAll(ctx, s.Store, source.getStoreKey(), data) // The store reports its own failures.
	}
	return err
}

// fetchDocument returns the encoded issuerDocument of issuer.
func fetchDocument(ctx context.Context, client *http.Client, issuer string) ([]byte, error) {
	provider, err := oidc.NewProvider(oidc.ClientContext(ctx, client), issuer)
	if err != nil {
		return nil, err
	}
	var document issuerDocument
	if err := provider.Claims(&document); err != nil {
		return nil, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, document.KeysURL, nil)
	if err != nil {
		return nil, err
	}
	resp, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	var keySet issuerDocument
	if err := json.UnmarshalRead(resp.Body, &keySet); err != nil || resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s returned status %d and no key set", document.KeysURL, resp.StatusCode)
	}
	document.Keys = keySet.Keys
	return json.Marshal(&document)
}

// newHTTPClient returns a client that rejects insecure URLs, also after a redirect, and limits each response's size.
func (s *Service) newHTTPClient() *http.Client {
	return &http.Client{Timeout: fetchTimeout, Transport: httpx.RoundTripperFunc(func(req *http.Request) (*http.Response, error) {
		if !isSecureURL(req.URL) {
			return nil, errors.New("the URL does not use https")
		}
		resp, err := s.Transport.RoundTrip(req)
		if err == nil {
			resp.Body = http.MaxBytesReader(nil, resp.Body, maxDocumentSize)
		}
		return resp, err
	})}
}
