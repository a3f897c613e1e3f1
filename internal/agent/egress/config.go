package egress

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"offing/internal/config"

	"golang.org/x/net/http/httpguts"
)

// Config is the [egress] section: the network access of a sandbox.
type Config struct {
	Allow []Destination `toml:"allow"`
	// Redirect lists additional hosts that are answered from the mirror, such as a regional copy of a public registry.
	Redirect []RedirectRule `toml:"redirect"`
	// Routes are the credential routes, by name.
	Routes map[string]RouteConfig `toml:"routes"`
}

// Destination is a host with an optional port, in canonical form. The host is a name, an IP address, or "*."
// followed by a domain.
type Destination string

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Destination) UnmarshalText(text []byte) error {
	host, port := Destination(text).SplitHostPort()
	host = strings.TrimSuffix(strings.ToLower(host), ".")
	if addr, err := netip.ParseAddr(host); err == nil && addr.Zone() == "" {
		host = addr.Unmap().String()
	} else if !isHostName(strings.TrimPrefix(host, "*.")) {
		return errors.New(`expected a host with an optional port, such as "example.com", "*.example.com" or "10.0.0.5:5432"`)
	}
	if port == "" {
		*d = Destination(host)
		return nil
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return errors.New("expected a host and a port from 1 to 65535, with no scheme or path")
	}
	*d = Destination(net.JoinHostPort(host, strconv.FormatUint(number, 10)))
	return nil
}

// SplitHostPort returns the host without brackets, and the port or "".
func (d Destination) SplitHostPort() (host, port string) {
	if host, port, err := net.SplitHostPort(string(d)); err == nil {
		return host, port
	}
	return strings.TrimSuffix(strings.TrimPrefix(string(d), "["), "]"), ""
}

// isHostName rejects names whose last label is numeric, because resolvers parse them as IP addresses.
func isHostName(name string) bool {
	labels := strings.Split(name, ".")
	last := labels[len(labels)-1]
	return len(name) <= 253 && !slices.Contains(labels, "") && strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789._-") == "" &&
		strings.Trim(last, "0123456789") != "" && !strings.HasPrefix(last, "0x")
}

// RouteConfig is an [egress.routes.NAME] section. Unset fields default to the preset of the same name.
type RouteConfig struct {
	Upstream config.URL `toml:"upstream"`
	// KeyEnv is the variable that contains the API key on the host and DummyKey in the sandbox. URLEnv is the
	// variable that receives the route's base URL in the sandbox.
	KeyEnv config.VariableName `toml:"key_env"`
	URLEnv config.VariableName `toml:"url_env"`
	// Header is the request header for the key. In Authorization the key is sent as a bearer token.
	Header HeaderName `toml:"header"`
	Allow  []Endpoint `toml:"allow"`
	// Ring limits the route to one ring and its descendants. Empty means all rings.
	Ring string `toml:"ring"`
}

// HeaderName is the name of an HTTP header.
type HeaderName string

// UnmarshalText implements encoding.TextUnmarshaler.
func (h *HeaderName) UnmarshalText(text []byte) error {
	if !httpguts.ValidHeaderFieldName(string(text)) {
		return errors.New(`expected a header name, such as "X-Api-Key"`)
	}
	*h = HeaderName(text)
	return nil
}

// Endpoint is a method and a path pattern, such as "GET /repos/*/*/issues/**". * matches one segment, and a trailing
// ** matches any number of segments.
type Endpoint string

// UnmarshalText implements encoding.TextUnmarshaler.
func (e *Endpoint) UnmarshalText(text []byte) error {
	words := strings.Fields(string(text))
	if len(words) != 2 || !httpguts.ValidHeaderFieldName(words[0]) || words[1][0] != '/' || strings.Contains(words[1], "?") {
		return errors.New(`expected a method and a path, such as "POST /v1/messages" or "GET /repos/acme/**"`)
	}
	for segment := range strings.SplitSeq(strings.TrimSuffix(words[1], "/**"), "/") {
		if segment != "*" && strings.Contains(segment, "*") {
			return fmt.Errorf("%q: * must be a complete segment, and ** must be the last segment", segment)
		}
	}
	*e = Endpoint(strings.ToUpper(words[0]) + " " + words[1])
	return nil
}

// MatchesRequest reports whether method and path, which must be clean, match e. A GET endpoint also matches HEAD.
func (e Endpoint) MatchesRequest(method, path string) bool {
	endpointMethod, pattern, _ := strings.Cut(string(e), " ")
	if method != endpointMethod && (method != "HEAD" || endpointMethod != "GET") {
		return false
	}
	pattern, hasWildcardSuffix := strings.CutSuffix(pattern, "/**")
	patterns, segments := strings.Split(pattern, "/"), strings.Split(path, "/")
	if hasWildcardSuffix && len(segments) > len(patterns) {
		segments = segments[:len(patterns)]
	}
	return slices.EqualFunc(patterns, segments, func(p, s string) bool { return p == s || p == "*" && s != "" })
}
