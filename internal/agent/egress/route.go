package egress

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"offing/internal/config"
)

// DummyKey replaces a route's API key in the sandbox.
const DummyKey = "offing-dummy-key-the-real-one-stays-outside"

// getRoutePresets returns the built-in routes by name. Each has one variant per authentication method; the first
// whose key variable is set is used.
func getRoutePresets() map[string][]RouteConfig {
	anthropic := RouteConfig{Upstream: "https://api.anthropic.com", URLEnv: "ANTHROPIC_BASE_URL", Allow: []Endpoint{
		"POST /v1/messages", "POST /v1/messages/count_tokens", "GET /v1/models/**",
	}}
	openAI := RouteConfig{Upstream: "https://api.openai.com/v1", URLEnv: "OPENAI_BASE_URL", Allow: []Endpoint{
		"POST /responses", "POST /responses/compact", "POST /chat/completions", "POST /embeddings", "GET /models/**",
	}}
	gitHub := RouteConfig{Upstream: "https://api.github.com", URLEnv: "GITHUB_API_URL", Allow: []Endpoint{
		"GET /repos/**", "GET /search/**", "GET /user", "GET /rate_limit",
	}}
	withKey := func(route RouteConfig, key config.VariableName, header HeaderName) RouteConfig {
		route.KeyEnv, route.Header = key, header
		return route
	}
	return map[string][]RouteConfig{
		"anthropic": {
			withKey(anthropic, "ANTHROPIC_API_KEY", "X-Api-Key"),
			withKey(anthropic, "ANTHROPIC_AUTH_TOKEN", "Authorization"),
			withKey(anthropic, "CLAUDE_CODE_OAUTH_TOKEN", "Authorization"),
		},
		"openai": {withKey(openAI, "OPENAI_API_KEY", "Authorization")},
		"github": {withKey(gitHub, "GITHUB_TOKEN", "Authorization"), withKey(gitHub, "GH_TOKEN", "Authorization")},
	}
}

// HasKey reports whether env has an API key for the named preset.
func HasKey(preset string, env func(string) string) bool {
	return slices.ContainsFunc(getRoutePresets()[preset], func(r RouteConfig) bool { return env(string(r.KeyEnv)) != "" })
}

// Route is a reverse proxy to one API that adds the API key to allowed requests.
type Route struct {
	RouteConfig
	Name string
	// StripPrefix is removed from the request path before the path is appended to Upstream.
	StripPrefix string
	// Key is the API key. It is empty only if the API requires none.
	Key string
	// ReadKey, if not nil, returns the key for each request in place of Key.
	ReadKey   func() (string, error)
	Transport http.RoundTripper
	Record    Recorder
	// IsOutsideRing denies every request, because the session is not in Ring.
	IsOutsideRing bool
	// Intercept, if not nil, is called for each request in place of send. It never sees the API key in a body.
	Intercept func(r *http.Request, send func(*http.Request) (*http.Response, error)) (*http.Response, error)
}

// NewRoute completes routeConfig from the preset of the same name and reads the API key from env. If routeConfig has
// no upstream, the user's base URL variable takes precedence over the preset's upstream, because the key belongs to
// that URL.
func NewRoute(name string, routeConfig RouteConfig, env func(string) string) (*Route, error) {
	candidates, isPreset := getRoutePresets()[name]
	if !isPreset {
		if routeConfig.Upstream == "" || routeConfig.KeyEnv == "" || routeConfig.URLEnv == "" || len(routeConfig.Allow) == 0 {
			return nil, fmt.Errorf("route %q is not a preset (%s), so [egress.routes.%[1]s] must set upstream, key_env, url_env and allow",
				name, strings.Join(slices.Sorted(maps.Keys(getRoutePresets())), ", "))
		}
		candidates = []RouteConfig{{Header: "Authorization"}}
	}
	var keyVariables []string
	for _, preset := range candidates {
		r := &Route{Name: name, RouteConfig: routeConfig}
		r.KeyEnv, r.URLEnv, r.Header = cmp.Or(r.KeyEnv, preset.KeyEnv), cmp.Or(r.URLEnv, preset.URLEnv), cmp.Or(r.Header, preset.Header)
		if r.Key = strings.TrimSpace(env(string(r.KeyEnv))); r.Key == "" {
			keyVariables = append(keyVariables, string(r.KeyEnv))
			continue
		}
		if !httpguts.ValidHeaderFieldValue(r.Key) {
			return nil, fmt.Errorf("route %q: %s contains a control character; set it to the key only", name, r.KeyEnv)
		}
		if baseURL := env(string(r.URLEnv)); baseURL != "" && r.Upstream == "" {
			if err := r.Upstream.UnmarshalText([]byte(baseURL)); err != nil {
				return nil, fmt.Errorf("%s: %w", r.URLEnv, err)
			}
		}
		if r.Upstream = cmp.Or(r.Upstream, preset.Upstream); len(r.Allow) == 0 {
			r.Allow = preset.Allow
		}
		return r, nil
	}
	// key_env may mistakenly contain the key itself, so its value is never printed.
	if routeConfig.KeyEnv != "" {
		keyVariables = []string{"the variable named by egress.routes." + name + ".key_env"}
	}
	return nil, fmt.Errorf("route %q has no API key; set %s on the host", name, strings.Join(keyVariables, " or "))
}

func (r *Route) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	ForwardRequest(w, req, func(req *http.Request) (*http.Response, error) {
		if r.Intercept != nil {
			return r.Intercept(req, r.forwardRequest)
		}
		return r.forwardRequest(req)
	})
}

func (r *Route) forwardRequest(req *http.Request) (resp *http.Response, err error) {
	subject := r.Name + " " + req.URL.EscapedPath()
	defer func() { r.Record.RecordAttempt(req.Method, subject, err) }()
	path, err := ValidatePath(req.URL)
	if err != nil {
		return nil, err
	}
	if r.IsOutsideRing {
		return nil, NewDeniedError("route %s is limited to the ring %s, which does not contain this run", r.Name, r.Ring)
	}
	if !slices.ContainsFunc(r.Allow, func(e Endpoint) bool { return e.MatchesRequest(req.Method, path) }) {
		return nil, NewDeniedError("route %s does not allow this request; to allow it, add %q to allow under [egress.routes.%[1]s]", r.Name, req.Method+" "+path)
	}
	base, err := url.Parse(strings.TrimRight(string(r.Upstream), "/"))
	if err != nil {
		return nil, NewDeniedError("the route's upstream is not a valid URL")
	}
	// Send the decoded path that was checked, so that the upstream cannot interpret an encoded slash differently.
	req.URL, req.Host = &url.URL{Scheme: base.Scheme, Host: base.Host, Path: base.Path + strings.TrimPrefix(path, r.StripPrefix), RawQuery: req.URL.RawQuery}, ""
	// Remove client credentials, method and path overrides, and ranges and encodings, which could hide the key from
	// ReplaceInResponse.
	for _, name := range []string{
		"Authorization", "X-Api-Key", "Cookie", "Range", "Accept-Encoding", "Accept-Charset",
		"X-Http-Method-Override", "X-Http-Method", "X-Method-Override", "X-Original-Url", "X-Rewrite-Url",
	} {
		req.Header.Del(name)
	}
	if req.URL.Query().Has("_method") {
		return nil, NewDeniedError("the query parameter _method is not allowed")
	}
	key := r.Key
	if r.ReadKey != nil {
		if key, err = r.ReadKey(); err != nil {
			return nil, err
		}
	}
	if key == "" {
		return r.Transport.RoundTrip(req)
	}
	value := key
	if strings.EqualFold(string(r.Header), "Authorization") {
		value = "Bearer " + value
	}
	req.Header.Set(string(r.Header), value)
	if resp, err = r.Transport.RoundTrip(req); err != nil {
		// The error may quote a malformed response that contains the key.
		return nil, fmt.Errorf("request to %s failed: %s", base.Host, strings.ReplaceAll(err.Error(), key, DummyKey))
	}
	resp.Header.Del("Set-Cookie")
	return ReplaceInResponse(resp, key, DummyKey)
}
