package egress

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"

	"offing/internal/lib/relay"
)

// tlsHandshakeRecord is the first byte of a TLS connection.
const tlsHandshakeRecord = 0x16

// serveConnect handles a CONNECT request.
func (p *Proxy) serveConnect(w http.ResponseWriter, r *http.Request) {
	t, err := parseTarget(r.Host)
	if err == nil {
		err = p.checkTarget(t)
	}
	// Some clients also tunnel plain HTTP. Each request in such a tunnel has its own Host, so each is checked
	// separately.
	isPlainHTTP := t.port == "80"
	var server net.Conn
	if err == nil && !isPlainHTTP {
		// A client may half-close after its last byte, which would cancel the request's context.
		if server, err = p.dialTarget(context.WithoutCancel(r.Context()), t); err == nil {
			defer server.Close()
		}
	}
	if err != nil {
		p.Record.RecordAttempt(r.Method, r.Host, err)
		writeError(w, r, err)
		return
	}
	client, ok := acceptTunnel(w, r)
	if !ok {
		return
	}
	defer client.Close()
	if isPlainHTTP {
		p.serveTunneledHTTP(client)
		return
	}
	p.Record.RecordAttempt(r.Method, t.String(), nil)
	relay.CopyBidirectional(client, server, func() error {
		err := forwardClientHello(client, server, t)
		if _, denied := errors.AsType[*DeniedError](err); denied {
			p.Record.RecordAttempt(r.Method, t.String(), err)
		}
		return err
	})
}

// acceptTunnel responds to the CONNECT request r and returns its connection, which the caller must close.
func acceptTunnel(w http.ResponseWriter, r *http.Request) (client net.Conn, ok bool) {
	client, buffers, err := http.NewResponseController(w).Hijack()
	if err != nil {
		writeError(w, r, err)
		return nil, false
	}
	_, _ = io.WriteString(client, "HTTP/1.1 200 Connection established\r\n\r\n") // After a failure, the next read fails too.
	return prependBuffered(client, buffers.Reader), true
}

// ForwardPort forwards each connection from listener to address, an allowed loopback port of the host, until ctx is
// canceled. Clients bypass the proxy for loopback addresses, so these ports need their own listeners.
func (p *Proxy) ForwardPort(ctx context.Context, listener net.Listener, address string) {
	relay.AcceptConnections(ctx, listener, func(client net.Conn) {
		defer client.Close()
		server, err := p.Dial(ctx, "tcp", address)
		if p.Record.RecordAttempt(http.MethodConnect, address, err); err == nil {
			defer server.Close()
			relay.CopyBidirectional(client, server, nil)
		}
	})
}

// forwardClientHello reads the client's first bytes and forwards them to server, unless they are a TLS ClientHello
// whose server name differs from t.host. Many hosts share an IP address, and the server name selects among them.
func forwardClientHello(client, server net.Conn, t target) error {
	var consumed bytes.Buffer
	first := make([]byte, 1)
	if _, err := io.ReadFull(client, first); err != nil {
		return nil // The client sent nothing, and the following copy ends in the same way.
	}
	consumed.Write(first)
	switch {
	case first[0] == tlsHandshakeRecord:
		name, ok := readServerName(client, io.MultiReader(bytes.NewReader(first), io.TeeReader(client, &consumed)))
		if !ok || name != t.host && (name != "" || !t.addr.IsValid()) {
			_, _ = client.Write([]byte{0x15, 3, 3, 0, 2, 2, 49}) // TLS alert: fatal, access_denied.
			return NewDeniedError("the TLS server name %q does not match the tunnel's host %s", name, t.host)
		}
	case t.port == "443":
		return NewDeniedError("a tunnel to port 443 must carry TLS")
	}
	_, err := server.Write(consumed.Bytes())
	return err
}

// readServerName parses a ClientHello from reader and returns its server name. ok is false if the data is not a
// ClientHello.
func readServerName(conn net.Conn, reader io.Reader) (name string, ok bool) {
	errStopHandshake := errors.New("ClientHello parsed")
	_ = tls.Server(readOnlyConn{conn, reader}, &tls.Config{
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			name, ok = strings.ToLower(hello.ServerName), true
			return nil, errStopHandshake
		},
	}).Handshake()
	return name, ok
}

// readOnlyConn reads from reader instead of Conn, and discards writes.
type readOnlyConn struct {
	net.Conn
	reader io.Reader
}

func (c readOnlyConn) Read(p []byte) (int, error) { return c.reader.Read(p) }
func (readOnlyConn) Write(p []byte) (int, error)  { return len(p), nil }

// serveTunneledHTTP serves the plain HTTP requests in a tunnel as proxy requests. It returns when the connection is
// closed.
func (p *Proxy) serveTunneledHTTP(client net.Conn) {
	serveConnection(client, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.URL.Scheme, r.URL.Host = "http", r.Host
		ForwardRequest(w, r, p.forwardRequest)
	}))
}

// serveConnection serves the HTTP requests on conn with handler. It returns when conn is closed.
func serveConnection(conn net.Conn, handler http.Handler) {
	closed := make(chan struct{})
	_ = newServer(handler).Serve(&singleConnListener{conn: &closeNotifyConn{Conn: conn, onClose: sync.OnceFunc(func() { close(closed) })}})
	<-closed
}

type closeNotifyConn struct {
	net.Conn
	onClose func()
}

func (c *closeNotifyConn) Close() error {
	defer c.onClose()
	return c.Conn.Close()
}

func (c *closeNotifyConn) CloseWrite() error { return relay.CloseWrite(c.Conn) }
