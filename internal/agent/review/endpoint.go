package review

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"offing/internal/lib/textfile"
)

// Endpoint is the URL and the credential of a reviewer's requests.
type Endpoint struct {
	// Base is the URL up to and including the API version, and Path is the remainder.
	Base, Path string
	// Header is the name of the header for Key. Key may be empty, since a local server needs none.
	Header, Key string
}

// ResolveEndpoint reads the API key and normalises review.url, which may be a bare origin, end with the API version, or
// be the full request URL.
func (r *Reviewer) ResolveEndpoint() (Endpoint, error) {
	endpoint := Endpoint{Base: "https://api.anthropic.com", Path: "/messages", Header: "X-Api-Key"}
	if r.cfg.API == OpenAI {
		endpoint = Endpoint{Base: "https://api.openai.com", Path: "/chat/completions", Header: "Authorization"}
	}
	endpoint.Base = strings.TrimSuffix(strings.TrimRight(cmp.Or(string(r.cfg.URL), endpoint.Base), "/"), endpoint.Path)
	isBareOrigin := strings.Count(endpoint.Base, "/") == len("//")
	if isBareOrigin || r.cfg.API == Anthropic && !strings.HasSuffix(endpoint.Base, "/v1") {
		endpoint.Base += "/v1"
	}
	if r.cfg.KeyFile == "" {
		endpoint.Key = strings.TrimSpace(os.Getenv(r.cfg.KeyEnv))
		return endpoint, nil
	}
	key, err := textfile.ReadText(string(r.cfg.KeyFile))
	if err != nil {
		return Endpoint{}, fmt.Errorf("read review.key_file: %w", err)
	}
	endpoint.Key = strings.TrimSpace(string(key))
	return endpoint, nil
}
