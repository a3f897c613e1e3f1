// Package upstream sends every outbound HTTP request: to registries, OSV, S3 and webhooks.
package upstream

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"syscall"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/net/http/httpproxy"
)

// Options configure a Client.
type Options struct {
	UserAgent string
	// CACertificates maps file names to PEM certificates, which are trusted in addition to the system's.
	CACertificates map[string][]byte
	// IdleTimeout cancels a request that transfers no data for this long. Default: 30 s.
	IdleTimeout time.Duration
}

// Client is the shared outbound HTTP client. It is safe for concurrent use.
type Client struct {
	transport *http.Transport
	retry     *retryTransport
}

// New returns a Client. It reads the proxy environment variables once, during this call.
func New(opts Options) (*Client, error) {
	roots, err := loadRoots(opts.CACertificates)
	if err != nil {
		return nil, err
	}
	if opts.IdleTimeout == 0 {
		opts.IdleTimeout = 30 * time.Second
	}
	proxy := httpproxy.FromEnvironment().ProxyFunc()
	dialer := &net.Dialer{Timeout: 10 * time.Second}
	guarded := &net.Dialer{Timeout: dialer.Timeout, Control: rejectLinkLocal}
	transport := &http.Transport{
		Proxy: func(r *http.Request) (*url.URL, error) { return proxy(r.URL) },
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			if ctx.Value(guardKey{}) != nil {
				return guarded.DialContext(ctx, network, address)
			}
			return dialer.DialContext(ctx, network, address)
		},
		TLSClientConfig:     &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12},
		TLSHandshakeTimeout: 10 * time.Second,
		ForceAttemptHTTP2:   true,
		HTTP2:               &http.HTTP2Config{SendPingTimeout: 10 * time.Second, PingTimeout: 5 * time.Second},
		MaxIdleConnsPerHost: 64,
		IdleConnTimeout:     90 * time.Second,
		ReadBufferSize:      32 << 10,
	}
	throttles, _ := lru.New[throttleKey, *throttle](maxThrottleCount) // It fails only for a capacity below one.
	return &Client{transport: transport, retry: &retryTransport{
		next:        transport,
		userAgent:   opts.UserAgent,
		via:         "1.1 offing-" + strings.ToLower(rand.Text()[:12]),
		idleTimeout: opts.IdleTimeout,
		throttles:   throttles,
	}}, nil
}

func loadRoots(files map[string][]byte) (*x509.CertPool, error) {
	if len(files) == 0 {
		return nil, nil // A nil pool selects the system's roots, which are loaded on first use.
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, fmt.Errorf("load the system's certificate authorities: %w", err)
	}
	for file, pem := range files {
		if !roots.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("CA file %s contains no PEM certificate", file)
		}
	}
	return roots, nil
}

// Do sends req to a configured URL, such as OSV's or a webhook's. It applies the redirect rules of Server.Do.
func (c *Client) Do(req *http.Request) (*http.Response, error) {
	return (&Server{client: c, root: req.URL}).Do(req)
}

// NewPlainClient returns a client that shares only c's transport, with its proxy and CA certificates. It is for a
// library that signs and retries its own requests.
func (c *Client) NewPlainClient() *http.Client { return &http.Client{Transport: c.transport} }

// IsOwnRequest reports whether the incoming request r has this client's Via token, which means a request loop, directly
// or through other mirrors.
func (c *Client) IsOwnRequest(r *http.Request) bool {
	for _, via := range r.Header["Via"] {
		if strings.Contains(via, c.retry.via) {
			return true
		}
	}
	return false
}

// Close closes idle connections.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// ErrForbiddenURL is wrapped when the mirror does not follow a URL from an upstream document or redirect.
var ErrForbiddenURL = errors.New("refused to follow upstream's address")

// guardKey marks a request whose host name must not resolve to a link-local address. S3 requests are not marked,
// because their credentials may come from such an address.
type guardKey struct{}

func rejectLinkLocal(_, address string, _ syscall.RawConn) error {
	if addr, err := netip.ParseAddrPort(address); err == nil && IsLinkLocal(addr.Addr()) {
		return fmt.Errorf("%w: %s is link-local", ErrForbiddenURL, addr.Addr())
	}
	return nil
}

// IsLinkLocal reports whether addr is link-local or EC2's IPv6 metadata address. Cloud metadata services use these
// addresses.
func IsLinkLocal(addr netip.Addr) bool {
	addr = addr.Unmap()
	return addr.IsLinkLocalUnicast() || addr.IsLinkLocalMulticast() || addr == netip.MustParseAddr("fd00:ec2::254")
}
