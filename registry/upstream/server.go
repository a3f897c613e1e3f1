package upstream

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// Server is one upstream: a root URL and its credentials.
type Server struct {
	client        *Client
	root          *url.URL
	authorization string
	// getAuthorization, unless it is nil, overrides authorization with a non-empty result.
	getAuthorization func() string
	deniedRoots      []*url.URL
	discovery        *discovery // nil unless root is a placeholder
}

// FormatBasicAuth returns the Authorization header value for user and password.
func FormatBasicAuth(user, password string) string {
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(user+":"+password))
}

// WithAuthorizationSource returns a copy of s that calls getAuthorization for the Authorization header of each request.
// An empty result selects the credentials of s.
func (s *Server) WithAuthorizationSource(getAuthorization func() string) *Server {
	authorized := *s
	authorized.getAuthorization = getAuthorization
	return &authorized
}

// selectAuthorization returns the current value of the Authorization header, or the empty string.
func (s *Server) selectAuthorization() string {
	if s.getAuthorization == nil {
		return s.authorization
	}
	return cmp.Or(s.getAuthorization(), s.authorization)
}

// WithDeniedOrigins returns a copy of s that rejects URLs of the other upstreams at roots. It rejects an upstream's
// whole site (see getSite). If s is on the same site, it rejects only that upstream's origin, and if s has the same
// origin, only its path.
func (s *Server) WithDeniedOrigins(roots ...string) *Server {
	restricted := *s
	for _, root := range roots {
		if u, err := url.Parse(root); err == nil {
			restricted.deniedRoots = append(restricted.deniedRoots, u)
		}
	}
	return &restricted
}

func (s *Server) isDenied(u *url.URL) bool {
	if strings.HasPrefix(getOrigin(u)+u.Path, getOrigin(s.root)+s.root.Path) && s.root.Path != "/" {
		return false
	}
	return slices.ContainsFunc(s.deniedRoots, func(other *url.URL) bool {
		switch {
		case getOrigin(other) == getOrigin(s.root):
			return getOrigin(u) == getOrigin(other) && other.Path != s.root.Path && len(other.Path) > 1 && strings.HasPrefix(u.Path, other.Path)
		case getSite(other) == getSite(s.root):
			return getOrigin(u) == getOrigin(other)
		default:
			return getSite(u) == getSite(other)
		}
	})
}

// getSite returns the last two labels of u's host name, or u's origin if the host is an IP address.
func getSite(u *url.URL) string {
	if _, err := netip.ParseAddr(u.Hostname()); err == nil {
		return getOrigin(u)
	}
	labels := strings.Split(strings.TrimSuffix(strings.ToLower(u.Hostname()), "."), ".")
	return strings.Join(labels[max(len(labels)-2, 0):], ".")
}

// NewServer returns the upstream at root. authorization is the value of the Authorization header. If it is empty, a
// user and password in root are used.
func (c *Client) NewServer(root, authorization string) (*Server, error) {
	u, err := url.Parse(strings.TrimSuffix(root, "/") + "/")
	if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, errors.New("an upstream must be an http or https URL")
	}
	if u.User != nil && authorization == "" {
		password, _ := u.User.Password()
		authorization = FormatBasicAuth(u.User.Username(), password)
	}
	u.User = nil
	return &Server{client: c, root: u, authorization: authorization}, nil
}

// BuildURL returns the URL of path, which must be escaped, below the root. The URL contains no credentials.
func (s *Server) BuildURL(path string) string { return s.root.String() + path }

// Get sends a GET request to address. header may be nil. A status other than 200 or 304 is returned as a *StatusError.
func (s *Server) Get(ctx context.Context, address string, header http.Header) (*http.Response, error) {
	return s.sendRead(ctx, http.MethodGet, address, header)
}

// Head is like Get for a HEAD request, and returns the response's header.
func (s *Server) Head(ctx context.Context, address string) (http.Header, error) {
	resp, err := s.sendRead(ctx, http.MethodHead, address, nil)
	if err != nil {
		return nil, err
	}
	return resp.Header, resp.Body.Close()
}

func (s *Server) sendRead(ctx context.Context, method, address string, header http.Header) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, address, nil)
	if err != nil {
		return nil, fmt.Errorf("%w: it is not a URL", ErrForbiddenURL)
	}
	if header != nil {
		req.Header = header
	}
	resp, err := s.Do(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode != http.StatusOK && resp.StatusCode != http.StatusNotModified {
		discardResponse(resp)
		return nil, newStatusError(resp)
	}
	return resp, nil
}

// Do sends req and follows redirects. Each URL must be on the root's origin or use https, and must not be link-local.
// Credentials are sent only to the root's origin.
func (s *Server) Do(req *http.Request) (*http.Response, error) {
	if s.discovery != nil {
		return s.discovery.sendRequest(s, req)
	}
	resp, err := (&http.Client{Transport: validatingTransport{s}}).Do(req)
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		// Omit the URL, because a webhook URL or a presigned URL is a secret.
		return nil, fmt.Errorf("request to %s: %w", req.URL.Host, wrapWithIssuer(wrapped.Err))
	}
	return resp, err
}

type validatingTransport struct{ *Server }

func (t validatingTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	isRootOrigin := getOrigin(req.URL) == getOrigin(t.root)
	if !isRootOrigin && req.URL.Scheme != "https" {
		return nil, fmt.Errorf("%w: %s is neither https nor on %s", ErrForbiddenURL, getOrigin(req.URL), getOrigin(t.root))
	}
	if addr, err := netip.ParseAddr(req.URL.Hostname()); err == nil && IsLinkLocal(addr) {
		return nil, fmt.Errorf("%w: %s is link-local", ErrForbiddenURL, addr)
	}
	if t.isDenied(req.URL) {
		return nil, fmt.Errorf("%w: a private upstream leads to the public one at %s; turn its fallback off", ErrForbiddenURL, req.URL.Host)
	}
	req = req.Clone(context.WithValue(req.Context(), guardKey{}, true))
	req.Header.Del("Referer")
	if !isRootOrigin {
		req.Header.Del("Authorization")
	} else if authorization := t.selectAuthorization(); authorization != "" {
		req.Header.Set("Authorization", authorization)
	}
	return t.client.retry.RoundTrip(req)
}

func getOrigin(u *url.URL) string {
	port := "80"
	if u.Scheme == "https" {
		port = "443"
	}
	return u.Scheme + "://" + strings.ToLower(u.Hostname()) + ":" + cmp.Or(u.Port(), port)
}
