package identity

import (
	"context"
	"slices"

	"github.com/coreos/go-oidc/v3/oidc"
	"golang.org/x/oauth2"

	"offing/internal/api"
	"offing/registry"
)

// defaultScopes are requested in addition to "openid" if the issuer supports them.
var defaultScopes = []string{"email", "profile", "groups"}

// GetLogin returns the issuer and the client with which people sign in.
func (s *Service) GetLogin(ctx context.Context) (api.Login, error) {
	login, _, err := s.loadLogin(ctx)
	return login, err
}

func (s *Service) loadLogin(ctx context.Context) (api.Login, *issuerDocument, error) {
	issuer := s.GetPolicy().loginIssuer
	if issuer == nil {
		return api.Login{}, nil, registry.NewNotFoundError(`this mirror has no single sign-on; ask an admin for a token, and pass it to "offing setup --token-stdin"`)
	}
	document := s.getDocument(ctx, s.getKeySource(string(issuer.Issuer)))
	if document == nil {
		return api.Login{}, nil, newIssuerUnavailableError(string(issuer.Issuer))
	}
	login := api.Login{Issuer: string(issuer.Issuer), ClientID: issuer.ClientID, Scopes: []string{oidc.ScopeOpenID}}
	for _, scope := range slices.Concat(issuer.Scopes, defaultScopes) {
		isRequested := slices.Contains(issuer.Scopes, scope) || issuer.Scopes == nil && slices.Contains(document.Scopes, scope)
		if isRequested && !slices.Contains(login.Scopes, scope) {
			login.Scopes = append(login.Scopes, scope)
		}
	}
	return login, document, nil
}

// BrowserLogin is one sign-in by the authorization code flow with PKCE. The browser holds it between the two steps.
type BrowserLogin struct{ RedirectURL, State, Verifier string }

func (s *Service) newOAuthConfig(ctx context.Context, browser BrowserLogin) (*oauth2.Config, error) {
	login, document, err := s.loadLogin(ctx)
	if err != nil {
		return nil, err
	}
	endpoint := oauth2.Endpoint{AuthURL: document.AuthURL, TokenURL: document.TokenURL, AuthStyle: oauth2.AuthStyleInParams}
	return &oauth2.Config{ClientID: login.ClientID, Endpoint: endpoint, RedirectURL: browser.RedirectURL, Scopes: login.Scopes}, nil
}

// BuildLoginURL returns the provider's URL at which login starts.
func (s *Service) BuildLoginURL(ctx context.Context, login BrowserLogin) (string, error) {
	oauth, err := s.newOAuthConfig(ctx, login)
	if err != nil {
		return "", err
	}
	return oauth.AuthCodeURL(login.State, oauth2.S256ChallengeOption(login.Verifier)), nil
}

// CompleteLogin redeems the authorization code of login, and returns the person who has signed in.
func (s *Service) CompleteLogin(ctx context.Context, login BrowserLogin, code string) (*registry.Caller, error) {
	oauth, err := s.newOAuthConfig(ctx, login)
	if err != nil {
		return nil, err
	}
	tokens, err := oauth.Exchange(oidc.ClientContext(ctx, s.newHTTPClient()), code, oauth2.VerifierOption(login.Verifier))
	if err != nil {
		if rejectionLog.Allow() {
			s.Log.Warn("a sign-in to the dashboard failed; check that the client is public and has the redirect URI", "redirect_uri", login.RedirectURL, "error", err)
		}
		return nil, ErrRejected
	}
	idToken, _ := tokens.Extra("id_token").(string)
	caller := &registry.Caller{}
	if isValid, _ := s.AuthenticateToken(ctx, []byte(idToken), caller); !isValid {
		return nil, ErrRejected
	}
	return caller, nil
}
