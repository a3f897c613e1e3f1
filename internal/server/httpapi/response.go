package httpapi

import (
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"offing/registry"
)

// statusCounts counts responses by status code. An array avoids a lookup by label on the hot path.
type statusCounts [1000]atomic.Uint64

// responseWriter holds the state of one request in a single allocation, and counts its response status. It preserves
// the optional capabilities of net/http's writer, including sendfile.
type responseWriter struct {
	http.ResponseWriter
	request registry.Request
	caller  registry.Caller
	counts  *statusCounts
	started bool
	// conn is nil unless the request arrived over TCP.
	conn *deadlineConn
	// callerCount and releaseMemory are set by admitRequest. callerCount is nil unless the request was admitted.
	callerCount   *atomic.Int32
	releaseMemory func()
	// stallTimeout is zero on HTTP/1, where deadlineConn enforces the timeout.
	stallTimeout time.Duration
	// err is the error that a routeHandler returned.
	err error
}

// recordStatus counts status and marks the response as started. Only the first call has an effect.
func (w *responseWriter) recordStatus(status int) {
	if !w.started {
		w.started = true
		w.counts[status].Add(1)
	}
}

func (w *responseWriter) WriteHeader(status int) {
	w.recordStatus(status)
	w.ResponseWriter.WriteHeader(status)
}

func (w *responseWriter) Write(p []byte) (int, error) {
	w.recordStatus(http.StatusOK)
	if w.stallTimeout > 0 {
		return writeWithDeadline(w.ResponseWriter, p, w.stallTimeout)
	}
	if len(p) > httpBufferSize && w.conn != nil && w.request.TLS == nil { // TLS does its own framing into records.
		return w.conn.writeCoalesced(w.ResponseWriter, p)
	}
	return w.ResponseWriter.Write(p)
}

func (w *responseWriter) ReadFrom(r io.Reader) (int64, error) {
	w.recordStatus(http.StatusOK)
	// io.Copy would prefer the file's WriteTo method, which cannot reach the socket through this wrapper.
	if direct, ok := w.ResponseWriter.(io.ReaderFrom); ok {
		return direct.ReadFrom(r)
	}
	return io.Copy(struct{ io.Writer }{w}, r)
}

func (w *responseWriter) Flush() { _ = w.FlushError() }

// FlushError is called by http.ResponseController.
func (w *responseWriter) FlushError() error {
	w.recordStatus(http.StatusOK)
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *responseWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
