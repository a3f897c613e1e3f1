// Package login obtains OpenID Connect (OIDC) tokens: a job's from its CI platform, and a person's by a sign-in.
package login

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"offing/internal/api"
	"offing/internal/lib/textfile"
)

const (
	// defaultAudience is never taken from the mirror, which could otherwise obtain a job's token for another service.
	defaultAudience = "offing"
	requestTimeout  = 30 * time.Second
	maxResponseSize = 1 << 20
)

// IsOIDCToken reports whether token has the form of a JSON Web Token.
func IsOIDCToken(token string) bool {
	return strings.HasPrefix(token, api.OIDCTokenPrefix) && strings.Count(token, ".") == 2
}

// FetchJobToken returns the OIDC token of the CI job or pod that the environment describes, or "" if there is none.
func FetchJobToken(ctx context.Context, getenv func(string) string) (string, error) {
	if token := strings.TrimSpace(getenv("OFFING_OIDC_TOKEN")); token != "" {
		return token, nil
	}
	if path := getenv("OFFING_OIDC_TOKEN_FILE"); path != "" {
		text, err := textfile.ReadText(path)
		if err != nil {
			return "", fmt.Errorf("OFFING_OIDC_TOKEN_FILE: %w", err)
		}
		return strings.TrimSpace(string(text)), nil
	}
	address, secret := getenv("ACTIONS_ID_TOKEN_REQUEST_URL"), getenv("ACTIONS_ID_TOKEN_REQUEST_TOKEN")
	if address == "" || secret == "" {
		return "", nil
	}
	token, err := fetchGitHubToken(ctx, address, secret, cmp.Or(getenv("OFFING_OIDC_AUDIENCE"), defaultAudience))
	if err != nil {
		return "", fmt.Errorf("request the job's OIDC token from GitHub Actions: %w; run the job again, or set OFFING_TOKEN", err)
	}
	return token, nil
}

func fetchGitHubToken(ctx context.Context, address, secret, audience string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return "", err
	}
	req.URL.RawQuery = strings.TrimPrefix(req.URL.RawQuery+"&audience="+url.QueryEscape(audience), "&")
	req.Header.Set("Authorization", "Bearer "+secret)
	resp, err := (&http.Client{Timeout: requestTimeout}).Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	var body struct {
		Value string `json:"value"`
	}
	if err := json.UnmarshalRead(io.LimitReader(resp.Body, maxResponseSize), &body); err != nil || body.Value == "" {
		return "", fmt.Errorf("the response has status %d and no token", resp.StatusCode)
	}
	return body.Value, nil
}
