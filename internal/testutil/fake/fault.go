package fake

import (
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
)

// Fault handles a request instead of next, the server's normal handler.
type Fault func(w http.ResponseWriter, r *http.Request, next http.Handler)

// RespondWithStatus returns a Fault that responds with the status code.
func RespondWithStatus(code int) Fault {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		http.Error(w, http.StatusText(code), code)
	}
}

// RespondWithRetryAfter is like RespondWithStatus, and also sets the Retry-After header to seconds.
func RespondWithRetryAfter(code, seconds int) Fault {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		w.Header().Set("Retry-After", strconv.Itoa(seconds))
		RespondWithStatus(code)(w, r, next)
	}
}

// RespondWithBody returns a Fault that responds with status 200 and text, as a captive portal does.
func RespondWithBody(contentType, text string) Fault {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		w.Header().Set("Content-Type", contentType)
		_, _ = io.WriteString(w, text)
	}
}

// ResetConnection is a Fault that closes the connection with a TCP reset.
func ResetConnection(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}

// StallResponse is a Fault that sends nothing until the client disconnects or the server closes.
func StallResponse(_ http.ResponseWriter, r *http.Request, _ http.Handler) {
	<-r.Context().Done()
	panic(http.ErrAbortHandler)
}

// TruncateBody is a Fault that sends the normal header and half of the body, and then resets the connection.
func TruncateBody(w http.ResponseWriter, r *http.Request, next http.Handler) {
	body := sendHeader(w, r, next)
	_, _ = w.Write(body[:len(body)/2])
	_ = http.NewResponseController(w).Flush()
	ResetConnection(w, r, next)
}

// CorruptBody is a Fault that sends the normal response with one byte of the body inverted.
func CorruptBody(w http.ResponseWriter, r *http.Request, next http.Handler) {
	body := sendHeader(w, r, next)
	if len(body) > 0 {
		body[len(body)/2] ^= 0xff
	}
	_, _ = w.Write(body)
}

// sendHeader writes the header of next's response and returns its body. It removes conditional headers from r, because
// a 304 has no body to corrupt.
func sendHeader(w http.ResponseWriter, r *http.Request, next http.Handler) []byte {
	r = r.Clone(r.Context())
	r.Header.Del("If-None-Match")
	r.Header.Del("If-Modified-Since")
	recorder := httptest.NewRecorder()
	next.ServeHTTP(recorder, r)
	maps.Copy(w.Header(), recorder.Header())
	if r.Method != http.MethodHead {
		w.Header().Set("Content-Length", strconv.Itoa(recorder.Body.Len()))
	}
	w.WriteHeader(recorder.Code)
	return recorder.Body.Bytes()
}
