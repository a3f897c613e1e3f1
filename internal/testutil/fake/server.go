package fake

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"time"
)

// Request is a request that a Server received.
type Request struct {
	Method string
	Path   string // escaped, without the query
	Header http.Header
}

// Server serves a handler on loopback. It is safe for concurrent use.
type Server struct {
	URL string // http://127.0.0.1:port

	handler http.Handler
	now     func() time.Time
	server  *httptest.Server
	cancel  context.CancelFunc

	mu       sync.Mutex
	requests []Request
	faults   []*injection
}

type injection struct {
	prefix string
	fault  Fault
	once   bool
}

// StartServer starts a server for handler. now supplies the Date header of each response.
func StartServer(handler http.Handler, now func() time.Time) *Server {
	ctx, cancel := context.WithCancel(context.Background())
	s := &Server{handler: handler, now: now, cancel: cancel}
	s.server = httptest.NewUnstartedServer(http.HandlerFunc(s.serveRequest))
	s.server.Config.BaseContext = func(net.Listener) context.Context { return ctx }
	s.server.Start()
	s.URL = s.server.URL
	return s
}

// Close stops the server and closes its connections. It is idempotent.
func (s *Server) Close() {
	s.server.CloseClientConnections()
	s.cancel()
	s.server.Close()
}

// GetRequests returns every request so far, oldest first.
func (s *Server) GetRequests() []Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

// CountRequests returns how many requests had an escaped path that starts with pathPrefix.
func (s *Server) CountRequests(pathPrefix string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := 0
	for _, r := range s.requests {
		if strings.HasPrefix(r.Path, pathPrefix) {
			n++
		}
	}
	return n
}

// InjectFault applies f to each request whose escaped path starts with pathPrefix, until remove is called. If several
// faults match, the most recently injected one applies.
func (s *Server) InjectFault(pathPrefix string, f Fault) (remove func()) {
	return s.addFault(&injection{prefix: pathPrefix, fault: f})
}

// InjectFaultOnce applies f to the next matching request only. The mirror retries a read after a connection reset or a
// 502, 503 or 504, so a single one of those is not visible to its clients.
func (s *Server) InjectFaultOnce(pathPrefix string, f Fault) {
	s.addFault(&injection{prefix: pathPrefix, fault: f, once: true})
}

func (s *Server) addFault(in *injection) (remove func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.faults = append(s.faults, in)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.faults = slices.DeleteFunc(s.faults, func(other *injection) bool { return other == in })
	}
}

func (s *Server) serveRequest(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Date", s.now().UTC().Format(http.TimeFormat))
	if fault := s.recordRequest(r); fault != nil {
		fault(w, r, s.handler)
		return
	}
	s.handler.ServeHTTP(w, r)
}

// recordRequest records r and returns the fault that applies to it, or nil.
func (s *Server) recordRequest(r *http.Request) Fault {
	path := r.URL.EscapedPath()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.requests = append(s.requests, Request{Method: r.Method, Path: path, Header: r.Header.Clone()})
	for i, in := range slices.Backward(s.faults) {
		if !strings.HasPrefix(path, in.prefix) {
			continue
		}
		if in.once {
			s.faults = slices.Delete(s.faults, i, i+1)
		}
		return in.fault
	}
	return nil
}
