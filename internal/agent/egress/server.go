package egress

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"time"
)

// Serve serves handler on listener until ctx is canceled. It then closes the listener and all
// connections, and returns once the interrupted requests have been recorded.
func Serve(ctx context.Context, listener net.Listener, handler http.Handler) {
	var inFlight sync.RWMutex
	server := newServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Do not wait for tunnels: they are recorded when they open, and the peer decides when they end.
		if r.Method != http.MethodConnect {
			inFlight.RLock()
			defer inFlight.RUnlock()
		}
		handler.ServeHTTP(w, r)
	}))
	server.BaseContext = func(net.Listener) context.Context { return ctx }
	context.AfterFunc(ctx, func() { _ = server.Close() })
	_ = server.Serve(listener)
	inFlight.Lock()
	defer inFlight.Unlock()
}

// newServer returns a server that logs nothing, because the sandboxed command owns the terminal.
func newServer(handler http.Handler) *http.Server {
	return &http.Server{Handler: handler, ReadHeaderTimeout: time.Minute, ErrorLog: discardLogger}
}

var discardLogger = log.New(io.Discard, "", 0)

// singleConnListener is a net.Listener that returns conn once.
type singleConnListener struct {
	conn     net.Conn
	accepted bool
}

func (s *singleConnListener) Accept() (net.Conn, error) {
	if s.accepted {
		return nil, net.ErrClosed
	}
	s.accepted = true
	return s.conn, nil
}

func (s *singleConnListener) Close() error   { return nil }
func (s *singleConnListener) Addr() net.Addr { return s.conn.LocalAddr() }
