package egress

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"time"

	"offing/internal/lib/relay"

	"golang.org/x/net/http/httpproxy"
)

// NewPassthroughProxy returns a proxy with AllowAll set. It honours the process's proxy variables, including ALL_PROXY.
func NewPassthroughProxy(record Recorder) *Proxy {
	environment, fallback := httpproxy.FromEnvironment(), cmp.Or(os.Getenv("ALL_PROXY"), os.Getenv("all_proxy"))
	environment.HTTPProxy, environment.HTTPSProxy = cmp.Or(environment.HTTPProxy, fallback), cmp.Or(environment.HTTPSProxy, fallback)
	p := &Proxy{AllowAll: true, Record: record, Dial: new(net.Dialer).DialContext, UpstreamProxy: environment.ProxyFunc()}
	p.httpTransport = &http.Transport{
		Proxy: func(r *http.Request) (*url.URL, error) { return p.UpstreamProxy(r.URL) },
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			return p.Dial(ctx, network, address)
		},
		DisableCompression: true, IdleConnTimeout: time.Minute,
	}
	return p
}

// servePassthrough forwards r without checking or recording it. It requires p.Password only if the host's proxy has
// credentials, so that programs without proxy authentication keep their network access.
func (p *Proxy) servePassthrough(w http.ResponseWriter, r *http.Request) {
	destination := r.URL
	if r.Method == http.MethodConnect {
		destination = &url.URL{Scheme: "https", Host: r.Host}
	}
	proxyURL, err := p.UpstreamProxy(destination)
	switch {
	case err != nil:
		writeError(w, r, errInvalidUpstreamProxy)
	case !r.URL.IsAbs() && r.Method != http.MethodConnect:
		writeError(w, r, errNotProxyRequest)
	case proxyURL != nil && proxyURL.User != nil && !p.authenticateClient(w, r):
	case r.Method == http.MethodConnect:
		p.servePassthroughTunnel(w, r, proxyURL)
	default:
		(&httputil.ReverseProxy{
			Rewrite:   func(request *httputil.ProxyRequest) { request.Out.URL.RawQuery = request.In.URL.RawQuery },
			Transport: p.httpTransport, ModifyResponse: preserveReasonPhrase, ErrorHandler: writeError, ErrorLog: discardLogger,
		}).ServeHTTP(w, r)
	}
}

// servePassthroughTunnel connects r to its destination, through proxyURL unless that is nil.
func (p *Proxy) servePassthroughTunnel(w http.ResponseWriter, r *http.Request, proxyURL *url.URL) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), dialTimeout)
	defer cancel()
	var server net.Conn
	var err error
	if proxyURL != nil {
		server, err = p.dialViaUpstreamProxy(ctx, proxyURL, r.Host)
	} else {
		server, err = p.Dial(ctx, "tcp", r.Host)
	}
	if err != nil {
		writeError(w, r, err)
		return
	}
	defer server.Close()
	if client, ok := acceptTunnel(w, r); ok {
		defer client.Close()
		relay.CopyBidirectional(client, server, nil)
	}
}
