package egress

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"offing/internal/api"
	"offing/internal/lib/relay"
	"offing/registry"
)

// errorResponse is an error response with a custom reason phrase, which is all that many clients print.
type errorResponse struct {
	status       int
	reasonPhrase string
	header       http.Header
	body         []byte
}

func (e *errorResponse) Error() string { return e.reasonPhrase }

// getReasonPhrase returns the reason phrase of resp. HTTP/2 has none, so the mirror also sends it in X-Reason.
func getReasonPhrase(resp *http.Response) string {
	return cmp.Or(resp.Header.Get("X-Reason"), strings.TrimSpace(strings.TrimPrefix(resp.Status, strconv.Itoa(resp.StatusCode))))
}

// preserveReasonPhrase converts an error response with a custom reason phrase to an *errorResponse,
// because httputil.ReverseProxy would replace the phrase.
func preserveReasonPhrase(resp *http.Response) error {
	phrase := getReasonPhrase(resp)
	if resp.StatusCode < http.StatusBadRequest || phrase == "" || phrase == http.StatusText(resp.StatusCode) {
		return nil
	}
	body, err := io.ReadAll(io.LimitReader(resp.Body, 1<<20))
	if err != nil {
		return err
	}
	return &errorResponse{resp.StatusCode, phrase, resp.Header, body}
}

// newErrorResponse maps err to an HTTP response.
func newErrorResponse(err error) *errorResponse {
	if response, ok := errors.AsType[*errorResponse](err); ok {
		return response
	}
	httpErr := &registry.HTTPError{Status: http.StatusBadGateway, Summary: "offing: " + err.Error()}
	if _, denied := errors.AsType[*DeniedError](err); denied {
		httpErr.Status = http.StatusForbidden
	}
	response := &errorResponse{status: httpErr.Status, reasonPhrase: httpErr.FormatLine(), header: http.Header{"X-Content-Type-Options": {"nosniff"}}}
	response.body = api.FormatError(httpErr, nil, response.header)
	return response
}

// writeError writes the response for err and closes the connection. A custom reason phrase requires hijacking it.
func writeError(w http.ResponseWriter, r *http.Request, err error) {
	if errors.Is(err, context.Canceled) {
		panic(http.ErrAbortHandler)
	}
	response := newErrorResponse(err)
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		http.Error(w, response.reasonPhrase, response.status)
		return
	}
	defer conn.Close()
	response.writeTo(conn, r)
}

// writeTo writes e to conn as the final response, in reply to r.
func (e *errorResponse) writeTo(conn net.Conn, r *http.Request) {
	_ = conn.SetDeadline(time.Now().Add(10 * time.Second)) // If the connection is closed, the write reports it.
	var buffer bytes.Buffer
	_ = (&http.Response{
		StatusCode: e.status, Status: e.reasonPhrase, ProtoMajor: 1, ProtoMinor: 1, Header: e.header, Close: true,
		Request: r, ContentLength: int64(len(e.body)), Body: io.NopCloser(bytes.NewReader(e.body)),
	}).Write(&buffer)
	// Closing a socket with unread data sends a TCP reset, and the client would lose the response.
	if _, err := buffer.WriteTo(conn); err == nil && r.ContentLength != 0 {
		if relay.CloseWrite(conn) == nil {
			_, _ = io.Copy(io.Discard, conn)
		}
	}
}
