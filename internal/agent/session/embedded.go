package session

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"offing/internal/api"
	"offing/internal/config"
	"offing/internal/lib/sanitize"
)

// advisorySyncTimeout is how long a session waits for the advisory sync if stored advisories are available.
const advisorySyncTimeout = 10 * time.Second

// EmbeddedMirror is a mirror that runs in the session's process. It must accept anonymous requests for the host
// config.DefaultListen.
type EmbeddedMirror interface {
	// Serve serves listener until ctx is canceled, and then releases the mirror's resources.
	Serve(ctx context.Context, listener net.Listener) error
	// WaitForAdvisories returns the result of the first advisory sync of Serve.
	WaitForAdvisories(ctx context.Context) error
}

// startEmbeddedMirror serves a new embedded mirror on an in-memory listener and waits until it is ready.
func startEmbeddedMirror(ctx context.Context, opts *Options, sessionID string) (*mirrorConnection, error) {
	mirror, err := opts.NewEmbeddedMirror(ctx)
	if err != nil {
		return nil, err
	}
	listener := &pipeListener{conns: make(chan net.Conn), closed: make(chan struct{})}
	serveCtx, stop := context.WithCancel(context.WithoutCancel(ctx))
	serveResult := make(chan error, 1)
	go func() { serveResult <- mirror.Serve(serveCtx, listener) }()

	transport := &http.Transport{MaxIdleConnsPerHost: 64, DialContext: listener.DialContext}
	baseURL := &url.URL{Scheme: "http", Host: config.DefaultListen}
	client := &api.Client{Server: baseURL.String(), Session: sessionID, Transport: transport}
	c := &mirrorConnection{userClient: client, client: client, baseURL: baseURL, close: func(context.Context) error {
		transport.CloseIdleConnections()
		stop()
		return <-serveResult
	}}
	if err = waitUntilReady(ctx, mirror, client, opts.Messages); err == nil {
		c.identity, err = client.GetIdentity(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, c.close(ctx))
	}
	return c, nil
}

// waitUntilReady waits for the advisory sync, because the stored advisories may be days old. If the sync fails or
// exceeds advisorySyncTimeout and stored advisories exist, it writes a warning to messages and returns nil.
func waitUntilReady(ctx context.Context, mirror EmbeddedMirror, client *api.Client, messages io.Writer) error {
	syncCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	syncResult := make(chan error, 1)
	go func() { syncResult <- mirror.WaitForAdvisories(syncCtx) }()
	var syncErr error
	select {
	case syncErr = <-syncResult:
	case <-time.After(advisorySyncTimeout):
		if syncErr = fmt.Errorf("timed out after %s", advisorySyncTimeout); checkReady(ctx, client) != nil {
			syncErr = <-syncResult
		}
	}
	if err := checkReady(ctx, client); err != nil {
		return fmt.Errorf("the embedded mirror is not ready: %w", err)
	}
	if syncErr != nil {
		fmt.Fprintln(messages, "offing: starting with the stored advisories, because the sync failed:", sanitize.ReplaceUnprintable(syncErr.Error()))
	}
	return nil
}

// checkReady returns the body of /readyz as an error unless the status is 200.
func checkReady(ctx context.Context, client *api.Client) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, client.Server+"/readyz", nil)
	if err != nil {
		return err
	}
	resp, err := client.Transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = errors.New(strings.TrimSpace(string(body)))
	}
	return err
}

// pipeListener is an in-memory net.Listener.
type pipeListener struct {
	conns     chan net.Conn
	closed    chan struct{}
	closeOnce sync.Once
}

// DialContext connects to l, whatever the network and address.
func (l *pipeListener) DialContext(context.Context, string, string) (net.Conn, error) {
	client, server := net.Pipe()
	select {
	case l.conns <- loopbackConn{server}:
		return client, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *pipeListener) Close() error {
	l.closeOnce.Do(func() { close(l.closed) })
	return nil
}

func (*pipeListener) Addr() net.Addr { return loopbackConn{}.RemoteAddr() }

// loopbackConn reports 127.0.0.1 as its remote address, for the audit log.
type loopbackConn struct{ net.Conn }

func (loopbackConn) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)} }
