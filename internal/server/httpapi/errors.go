package httpapi

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"time"

	"offing/internal/api"
	"offing/internal/lib/flight"
	"offing/registry"
)

const (
	plainText = "text/plain; charset=utf-8"
	// statusClientClosedRequest is counted in the metrics, but never sent, if the client disconnects before its
	// response is complete.
	statusClientClosedRequest = 499
	// lingerTimeout limits the time that drainConn reads from a client that is still sending.
	lingerTimeout = 10 * time.Second
)

// errorFormatter has the contract of registry.Handler.FormatError.
type errorFormatter func(*registry.HTTPError, *registry.Request, http.Header) []byte

func selectErrorFormatter(target *mount, path string) errorFormatter {
	switch {
	case target != nil:
		return target.FormatError
	case isAPI(path):
		return api.FormatError
	default:
		return formatErrorAsText
	}
}

func formatErrorAsText(p *registry.HTTPError, _ *registry.Request, _ http.Header) []byte {
	return []byte(p.FormatText() + "\n")
}

// writeError sends the response for err, with a body from formatError. Every error response is written here.
func (s *Server) writeError(w *responseWriter, formatError errorFormatter, err error) {
	r := w.request.Request
	// Aborting the connection prevents the client from accepting a truncated or empty response as complete.
	if w.started || errors.Is(err, context.Canceled) && r.Context().Err() != nil {
		w.recordStatus(statusClientClosedRequest)
		panic(http.ErrAbortHandler)
	}
	httpErr := MapError(err)
	w.recordStatus(httpErr.Status)
	s.logError(&w.request, httpErr)
	if httpErr.Status == http.StatusInternalServerError {
		s.reportInternalError(err)
	}

	header := w.Header()
	// These headers describe the response that was not sent. Others, such as Allow, still apply.
	for _, name := range []string{"Accept-Ranges", "Content-Disposition", "Content-Encoding", "Content-Length", "Etag", "Last-Modified"} {
		header.Del(name)
	}
	header.Set("Content-Type", plainText)
	if httpErr == errUnauthenticated {
		header.Set("WWW-Authenticate", `Basic realm="Offing"`)
		formatError = formatErrorAsText
	}
	body := formatError(httpErr, &w.request, header)
	header.Set("Cache-Control", "no-store")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("X-Reason", httpErr.FormatLine())
	if denial, ok := errors.AsType[*registry.DeniedError](err); ok && w.request.ViaGateway {
		header.Set(registry.DenialHeader, (&registry.HTTPError{Summary: denial.FormatSummary()}).FormatLine())
	}
	if httpErr.RetryAfter > 0 {
		header.Set("Retry-After", strconv.Itoa(int((httpErr.RetryAfter+time.Second-1)/time.Second)))
	}
	if !s.writeWithReasonPhrase(w, httpErr, body) {
		header.Set("Content-Length", strconv.Itoa(len(body)))
		w.WriteHeader(httpErr.Status)
		_, _ = w.Write(body) // A write error cannot be reported to the client.
	}
}

// logError logs 403 and 5xx responses. It omits other 4xx responses and failed probes, which are routine, and
// rejections during overload or shutdown, when logging would add load.
func (s *Server) logError(r *registry.Request, httpErr *registry.HTTPError) {
	level, message := slog.LevelInfo, "refused"
	switch {
	case isOverloadError(httpErr) || httpErr == errStopping:
		return
	case httpErr.Status >= http.StatusInternalServerError && (r.Caller != nil || !isProbe(r.Path)):
		level, message = slog.LevelError, "failed"
	case httpErr.Status != http.StatusForbidden:
		return
	}
	const maxLength = 500
	path := r.URL.Path[:min(len(r.URL.Path), maxLength)]
	s.opts.Log.Log(r.Context(), level, message, "status", httpErr.Status, "path", path, "from", r.RemoteAddr, "reason", httpErr.FormatLine())
}

// handlePanic logs a panic that a request or a background task has recovered from.
func (s *Server) handlePanic(err *flight.PanicError) {
	s.opts.Log.Error("recovered a panic", "error", err, "stack", err.Stack)
	s.reportInternalError(err)
}

func (s *Server) reportInternalError(err error) {
	s.opts.Failures.Report("internal_error", "", fmt.Sprintf("The mirror failed to complete a request or a task: %.300s. See the errors in the server log, which has the stack of each panic.", err))
}

// writeWithReasonPhrase sends httpErr with its summary as the reason phrase, which is the only text that many clients
// print. net/http supports that only on a hijacked connection. It returns false without writing if the connection
// cannot be hijacked, as on HTTP/2.
func (s *Server) writeWithReasonPhrase(w *responseWriter, httpErr *registry.HTTPError, body []byte) bool {
	s.hijacked.Add(1)
	defer s.hijacked.Done()
	r, header := w.request.Request, w.Header()
	conn, buffers, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err != nil {
		return false
	}
	defer conn.Close()
	_ = conn.SetReadDeadline(time.Now().Add(lingerTimeout)) // If the connection is closed, the write fails too.

	header.Set("Date", time.Now().UTC().Format(http.TimeFormat))
	response := http.Response{
		StatusCode: httpErr.Status, Status: cmp.Or(httpErr.FormatLine(), http.StatusText(httpErr.Status)),
		ProtoMajor: 1, ProtoMinor: 1,
		Header: header, Close: true, Request: r,
		ContentLength: int64(len(body)), Body: io.NopCloser(bytes.NewReader(body)),
	}
	if response.Write(buffers) == nil && buffers.Flush() == nil && (r.ContentLength != 0 || buffers.Reader.Buffered() > 0) {
		drainConn(conn)
	}
	return true
}

// drainConn discards the data that the client is still sending. Closing a socket with unread data resets the
// connection, and the client would lose the response.
func drainConn(conn net.Conn) {
	if closer, ok := conn.(interface{ CloseWrite() error }); ok && closer.CloseWrite() != nil {
		return
	}
	_, _ = io.Copy(io.Discard, conn) // Copy returns when the client closes the connection, or at the read deadline.
}
