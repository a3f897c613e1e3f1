package httpapi

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"offing/internal/lib/failure"
	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/policy"
	"offing/registry/upstream"
)

// readerFromWriter records the argument of ReadFrom, which net/http's writer passes to sendfile.
type readerFromWriter struct {
	http.ResponseWriter
	source io.Reader
}

func (w *readerFromWriter) ReadFrom(r io.Reader) (int64, error) {
	w.source = r
	return 0, nil
}

// copyHandler copies file to every response.
type copyHandler struct {
	registry.Handler
	file io.Reader
}

func (c copyHandler) ServeRequest(w http.ResponseWriter, _ *registry.Request) error {
	_, err := io.Copy(w, c.file)
	return err
}

func newTestServer(t *testing.T, handler registry.Handler) *Server {
	t.Helper()
	access := &Access{AllowAnonymous: true, AnonymousCaller: registry.Caller{Rights: policy.Install}}
	s, err := New(Options{
		Mounts:       []Mount{{&registry.Descriptor{ID: "npm"}, handler}},
		Services:     &Services{},
		GetAccess:    func() *Access { return access },
		IsOwnRequest: func(*http.Request) bool { return false },
		IsLoopback:   true, MaxRequests: 1, StallTimeout: time.Minute, Metrics: prometheus.NewRegistry(),
	})
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestServeHTTP_AllocatesOnceAndKeepsSendfile(t *testing.T) {
	file := io.LimitReader(strings.NewReader("bytes"), 5)
	s := newTestServer(t, copyHandler{file: file})
	w, r := &readerFromWriter{}, httptest.NewRequest(http.MethodGet, "http://localhost:7447/npm/@s%2fp/-/p-1.0.0.tgz", nil)
	if allocations := testing.AllocsPerRun(100, func() { s.ServeHTTP(w, r) }); allocations > 1 {
		t.Errorf("%v allocations per request, expected at most 1", allocations)
	}
	if w.source != file {
		t.Error("the file was not passed to the connection's ReadFrom")
	}
}

// panicHandler panics in every request: in a task if isInTask is true, and otherwise in the request's goroutine.
type panicHandler struct{ isInTask bool }

func (h panicHandler) ServeRequest(_ http.ResponseWriter, r *registry.Request) error {
	parseIndex := func() (int, error) { panic("parser bug") }
	if !h.isInTask {
		_, _ = parseIndex()
	}
	_, err := flight.Start(parseIndex).Wait(r.Context())
	return upstream.WrapError(err)
}

func (panicHandler) FormatError(err *registry.HTTPError, r *registry.Request, header http.Header) []byte {
	return formatErrorAsText(err, r, header)
}

func TestServe_PanicReturns500AndLogsStack(t *testing.T) {
	for _, isInTask := range []bool{false, true} {
		var log bytes.Buffer
		var failures failure.Tracker
		s := newTestServer(t, panicHandler{isInTask})
		s.opts.Log, s.opts.Failures = slog.New(slog.NewTextHandler(&log, nil)), &failures
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		serving := flight.Start(func() (struct{}, error) { return struct{}{}, s.Serve(ctx, listener) })
		response, err := http.Get("http://" + listener.Addr().String() + "/npm/lib")
		cancel()
		<-serving.Done()
		if err != nil {
			t.Fatal(err)
		}
		response.Body.Close()
		if response.StatusCode != http.StatusInternalServerError || strings.Contains(response.Status, "goroutine") {
			t.Errorf("isInTask = %t: status = %q, expected 500 without a stack", isInTask, response.Status)
		}
		if !strings.Contains(log.String(), "panicHandler.ServeRequest") || len(failures.ListActive()) != 1 {
			t.Errorf("isInTask = %t: expected a stack and one failure; log = %s, failures = %v", isInTask, &log, failures.ListActive())
		}
	}
}
