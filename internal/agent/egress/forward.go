package egress

import (
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"

	"offing/internal/lib/httpx"
)

// ForwardRequest passes a copy of r to send, which may modify it, and writes the response to w.
// It streams both bodies, follows no redirects, and preserves the reason phrase of an error
// response. If send returns a *DeniedError the status is 403; for any other error it is 502.
func ForwardRequest(w http.ResponseWriter, r *http.Request, send func(*http.Request) (*http.Response, error)) {
	(&httputil.ReverseProxy{
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.RawQuery = p.In.URL.RawQuery
			p.Out.Header.Del("Upgrade") // Traffic after a protocol upgrade could not be checked.
			p.Out.Header.Del("Connection")
		},
		// The context of out would forward 1xx responses directly, bypassing send.
		Transport:      httpx.RoundTripperFunc(func(out *http.Request) (*http.Response, error) { return send(out.WithContext(r.Context())) }),
		ModifyResponse: preserveReasonPhrase,
		ErrorHandler:   writeError,
		BufferPool:     copyBufferPool{},
		ErrorLog:       discardLogger,
	}).ServeHTTP(w, r)
}

type copyBufferPool struct{}

const bufferSize = 256 << 10

var bufferPool = sync.Pool{New: func() any { return new([bufferSize]byte) }}

func (copyBufferPool) Get() []byte  { return bufferPool.Get().(*[bufferSize]byte)[:] }
func (copyBufferPool) Put(b []byte) { bufferPool.Put((*[bufferSize]byte)(b)) }

// ValidatePath returns u.Path, or a *DeniedError if a server could normalize it to a different path.
func ValidatePath(u *url.URL) (string, error) {
	path := u.Path
	ambiguous := !strings.HasPrefix(path, "/") || strings.Contains(path, "//") || strings.ContainsAny(path, `\;%`) ||
		strings.ContainsFunc(path, func(c rune) bool { return c < ' ' })
	for segment := range strings.SplitSeq(path, "/") {
		ambiguous = ambiguous || segment == "." || segment == ".."
	}
	if ambiguous {
		return "", NewDeniedError(`the path must not contain an empty, "." or ".." segment, a backslash, a semicolon or double encoding`)
	}
	return path, nil
}
