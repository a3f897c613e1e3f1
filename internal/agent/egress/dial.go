package egress

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"golang.org/x/net/proxy"
)

const (
	dialTimeout = 30 * time.Second
	// fallbackDelay is how long a connection attempt runs before the next address is tried in parallel.
	fallbackDelay = 250 * time.Millisecond
)

var errInvalidUpstreamProxy = errors.New("the host's HTTP_PROXY or HTTPS_PROXY is not a valid URL")

// dialTarget connects to t, which must have passed checkTarget.
func (p *Proxy) dialTarget(ctx context.Context, t target) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	scheme := "https"
	if t.port == "80" {
		scheme = "http"
	}
	proxyURL, err := p.UpstreamProxy(&url.URL{Scheme: scheme, Host: t.String()})
	if err != nil {
		return nil, errInvalidUpstreamProxy
	}
	addrs, err := p.resolveAllowedAddrs(ctx, t)
	// Behind a corporate proxy, external names often do not resolve, so only a denial prevents using it.
	if _, denied := errors.AsType[*DeniedError](err); proxyURL != nil && !denied {
		return p.dialViaUpstreamProxy(ctx, proxyURL, t.String())
	}
	if err != nil {
		return nil, err
	}
	return p.dialAny(ctx, addrs, t.port)
}

// dialAny dials addrs with staggered starts and returns the first connection that succeeds.
func (p *Proxy) dialAny(ctx context.Context, addrs []netip.Addr, port string) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	conns, failures := make(chan net.Conn), make(chan error, len(addrs))
	dial := func(addr netip.Addr) {
		conn, err := p.Dial(ctx, "tcp", net.JoinHostPort(addr.String(), port))
		if err != nil {
			failures <- err
			return
		}
		select {
		case conns <- conn:
		case <-ctx.Done():
			_ = conn.Close()
			failures <- ctx.Err()
		}
	}
	for tried, failed := 0, 0; ; {
		if tried < len(addrs) {
			go dial(addrs[tried])
			tried++
		}
		select {
		case conn := <-conns:
			return conn, nil
		case err := <-failures:
			if failed++; failed == len(addrs) {
				return nil, err
			}
		case <-time.After(fallbackDelay):
		}
	}
}

// dialViaUpstreamProxy opens a tunnel to address, a host and port, through the host's proxy.
func (p *Proxy) dialViaUpstreamProxy(ctx context.Context, proxyURL *url.URL, address string) (net.Conn, error) {
	if strings.HasPrefix(proxyURL.Scheme, "socks5") {
		dialer, err := proxy.FromURL(proxyURL, proxy.Direct)
		if err != nil {
			return nil, err
		}
		return dialer.(proxy.ContextDialer).DialContext(ctx, "tcp", address)
	}
	defaultPort, ok := map[string]string{"http": "80", "https": "443"}[proxyURL.Scheme]
	if !ok {
		return nil, fmt.Errorf("the host's proxy has the scheme %s; expected http, https or socks5", proxyURL.Scheme)
	}
	conn, err := p.Dial(ctx, "tcp", net.JoinHostPort(proxyURL.Hostname(), cmp.Or(proxyURL.Port(), defaultPort)))
	if err != nil {
		return nil, err
	}
	if proxyURL.Scheme == "https" {
		conn = tls.Client(conn, &tls.Config{ServerName: proxyURL.Hostname()})
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: address}, Host: address, Header: http.Header{}}
	if password, _ := proxyURL.User.Password(); proxyURL.User != nil {
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(proxyURL.User.Username()+":"+password)))
	}
	reader := bufio.NewReader(conn)
	var response *http.Response
	if err = request.Write(conn); err == nil {
		response, err = http.ReadResponse(reader, request) //nolint:bodyclose // The body is the tunnel.
	}
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("the host's proxy responded with %s", response.Status)
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return prependBuffered(conn, reader), nil
}
