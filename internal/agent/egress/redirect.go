package egress

import (
	"bufio"
	"crypto/subtle"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"
)

// handshakeDelay separates the ClientHello from the response. Node.js 26 discards a socket that is readable when it is
// assigned to a request, which Yarn 1 does just after it has sent the ClientHello. Only on loopback can a response
// arrive that early, and Yarn then waits three seconds before it retries.
const handshakeDelay = 10 * time.Millisecond

// Redirector selects the destinations that a Proxy answers with a handler. The proxy never resolves or dials them.
type Redirector interface {
	// FindHandler returns the handler for host and port, or nil if the destination is not redirected. isAllowed is
	// true if the proxy would otherwise connect to it. It must be safe for concurrent use.
	FindHandler(host, port string, isAllowed bool) http.Handler
}

// RedirectRule is an element of egress.redirect, in the form ECOSYSTEM=HOST.
type RedirectRule string

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *RedirectRule) UnmarshalText(text []byte) error {
	rule := RedirectRule(strings.TrimSuffix(strings.ToLower(string(text)), "."))
	if id, host := rule.SplitRule(); id == "" || !isHostName(host) {
		return errors.New(`expected an ecosystem and a host name, such as "npm=registry.example.com"`)
	}
	*r = rule
	return nil
}

// SplitRule returns the ecosystem ID and the host.
func (r RedirectRule) SplitRule() (ecosystemID, host string) {
	ecosystemID, host, _ = strings.Cut(string(r), "=")
	return ecosystemID, host
}

// findRedirect returns the handler for the destination of the proxy request r, or nil if it is not redirected.
func (p *Proxy) findRedirect(r *http.Request) (http.Handler, target) {
	hostPort := r.Host
	if r.Method != http.MethodConnect {
		hostPort = getHostPort(r.URL)
	}
	t, err := parseTarget(hostPort)
	if err != nil || p.Redirector == nil {
		return nil, t
	}
	return p.Redirector.FindHandler(t.host, t.port, p.AllowAll || p.isAllowed(t)), t
}

// authenticateClient reports whether r has p.Password as its proxy password, and otherwise responds with 407.
func (p *Proxy) authenticateClient(w http.ResponseWriter, r *http.Request) bool {
	_, password, _ := (&http.Request{Header: http.Header{"Authorization": r.Header["Proxy-Authorization"]}}).BasicAuth()
	if p.Password == "" || subtle.ConstantTimeCompare([]byte(password), []byte(p.Password)) == 1 {
		return true
	}
	w.Header().Set("Proxy-Authenticate", `Basic realm="offing"`)
	http.Error(w, "offing: this request requires the user name and password in HTTPS_PROXY", http.StatusProxyAuthRequired)
	return false
}

// serveRedirect answers the proxy request r, and all requests in its tunnel, with handler.
func (p *Proxy) serveRedirect(w http.ResponseWriter, r *http.Request, t target, handler http.Handler) {
	if !p.authenticateClient(w, r) {
		return
	}
	if r.Method != http.MethodConnect {
		handler.ServeHTTP(w, r)
		return
	}
	client, ok := acceptTunnel(w, r)
	if !ok {
		return
	}
	defer client.Close()
	reader := bufio.NewReader(client)
	first, err := reader.Peek(1)
	if err != nil {
		return
	}
	conn := prependBuffered(client, reader)
	if first[0] == tlsHandshakeRecord {
		if conn, err = p.terminateTLS(conn, t); err != nil {
			p.Record.RecordAttempt(r.Method, t.String(), err)
			return
		}
	}
	serveConnection(conn, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if host, _ := Destination(strings.ToLower(r.Host)).SplitHostPort(); strings.TrimSuffix(host, ".") != t.host {
			writeError(w, r, NewDeniedError("the Host header does not match the tunnel's host %s", t.host))
			return
		}
		handler.ServeHTTP(w, r)
	}))
}

// terminateTLS performs the server's handshake for t.host. It returns a *DeniedError, so that the session's summary
// shows the remedy, if the client rejects the certificate with an alert.
func (p *Proxy) terminateTLS(conn net.Conn, t target) (net.Conn, error) {
	config, err := p.Authority.getServerConfig(t.host)
	if err != nil {
		return nil, err
	}
	time.Sleep(handshakeDelay)
	secure := tls.Server(conn, config)
	if err = secure.Handshake(); err == nil {
		return secure, nil
	}
	if alert, ok := errors.AsType[*net.OpError](err); ok && alert.Op == "remote error" {
		return nil, NewDeniedError("a client rejected this session's certificate for %s; configure it to trust the file in SSL_CERT_FILE", t.host)
	}
	return nil, fmt.Errorf("TLS handshake: %w", err)
}
