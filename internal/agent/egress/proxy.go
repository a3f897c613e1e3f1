package egress

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"time"

	"golang.org/x/net/http/httpproxy"

	"offing/internal/api"
	"offing/internal/ecosystem"
)

// Recorder adds an event to the audit log. It must be safe for concurrent use.
type Recorder func(api.Event)

// Verdicts of an egress event.
const (
	VerdictPass = "pass"
	VerdictDeny = "deny"
)

// RecordAttempt records the result of one request. The verdict is VerdictDeny only if err is a *DeniedError; an
// allowed request that fails has VerdictPass.
func (record Recorder) RecordAttempt(action, subject string, err error) {
	event := api.Event{Kind: api.EventEgress, Action: action, Subject: subject, Verdict: VerdictPass}
	if err != nil {
		event.Reason = err.Error()
	}
	if _, denied := errors.AsType[*DeniedError](err); denied {
		event.Verdict = VerdictDeny
	}
	record(event)
}

// Proxy is an HTTP proxy that connects only to the destinations in Allow. Its fields must not change after its first
// use.
type Proxy struct {
	Allow []Destination
	// Ecosystems identifies the public registries and package files, which are always denied.
	Ecosystems *ecosystem.Set
	Record     Recorder
	// AllowAll replaces Allow and Ecosystems: every request that is not redirected is forwarded.
	AllowAll bool

	// Redirector may be nil. Otherwise Authority issues the certificates for its hosts.
	Redirector Redirector
	Authority  *Authority
	// Password, unless it is empty, is the proxy password that a redirected request must have.
	Password string

	Resolve func(ctx context.Context, host string) ([]netip.Addr, error)
	Dial    func(ctx context.Context, network, address string) (net.Conn, error)
	// UpstreamProxy returns the host's proxy for a URL, or nil to connect directly.
	UpstreamProxy func(*url.URL) (*url.URL, error)

	httpTransport *http.Transport
}

// NewProxy returns a proxy that uses the system's resolver, network and proxy variables.
func NewProxy(allow []Destination, ecosystems *ecosystem.Set, record Recorder) *Proxy {
	p := &Proxy{
		Allow:      allow,
		Ecosystems: ecosystems,
		Record:     record,
		Resolve: func(ctx context.Context, host string) ([]netip.Addr, error) {
			return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		},
		Dial:          new(net.Dialer).DialContext,
		UpstreamProxy: httpproxy.FromEnvironment().ProxyFunc(),
	}
	p.httpTransport = &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			t, err := parseTarget(address)
			if err != nil {
				return nil, err
			}
			return p.dialTarget(ctx, t)
		},
		DisableCompression:     true,
		MaxIdleConnsPerHost:    16,
		IdleConnTimeout:        time.Minute,
		MaxResponseHeaderBytes: 1 << 20,
	}
	return p
}

// ServeHTTP handles CONNECT requests and requests for absolute http URLs.
func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch handler, t := p.findRedirect(r); {
	case handler != nil:
		p.serveRedirect(w, r, t, handler)
	case p.AllowAll:
		p.servePassthrough(w, r)
	case r.Method == http.MethodConnect:
		p.serveConnect(w, r)
	default:
		ForwardRequest(w, r, p.forwardRequest)
	}
}

var errNotProxyRequest = NewDeniedError("this is a proxy; request an absolute http:// URL, or use CONNECT for https")

// forwardRequest checks and sends a plain HTTP request. It sets the Host header from the URL, ignoring the value
// that the client sent.
func (p *Proxy) forwardRequest(r *http.Request) (resp *http.Response, err error) {
	if err = p.checkURL(r.URL); err == nil {
		r.Host = r.URL.Host
		resp, err = p.httpTransport.RoundTrip(r)
	}
	p.Record.RecordAttempt(r.Method, getHostPort(r.URL)+r.URL.EscapedPath(), err)
	return resp, err
}

// checkURL returns a *DeniedError unless a plain HTTP request for u is allowed.
func (p *Proxy) checkURL(u *url.URL) error {
	if u.Scheme != "http" {
		return errNotProxyRequest
	}
	t, err := parseTarget(getHostPort(u))
	if err == nil {
		err = p.checkTarget(t)
	}
	if err == nil && p.Ecosystems.IsPublicURL(u) {
		err = NewDeniedError("the URL is a package file; install it from the public registry or the mirror")
	}
	return err
}

// getHostPort returns the host:port of an http URL.
func getHostPort(u *url.URL) string { return net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "80")) }
