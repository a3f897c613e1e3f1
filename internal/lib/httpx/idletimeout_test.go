package httpx

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// slowReader returns one byte per delay, and ctx.Err() once ctx is canceled.
type slowReader struct {
	ctx    context.Context
	source io.Reader
	delay  time.Duration
}

func (r slowReader) Read(p []byte) (int, error) {
	select {
	case <-r.ctx.Done():
		return 0, r.ctx.Err()
	case <-time.After(r.delay):
		return r.source.Read(p[:1])
	}
}

func TestIdleTimeoutTransport(t *testing.T) {
	const timeout, short, long = 10 * time.Second, 9 * time.Second, 11 * time.Second
	for name, test := range map[string]struct {
		uploadDelay, downloadDelay, callerDelay time.Duration
		expected                                error
	}{
		"slow upload":      {uploadDelay: short},
		"slow download":    {downloadDelay: short},
		"slow caller":      {callerDelay: long},
		"stalled upload":   {uploadDelay: long, expected: ErrIdleTimeout},
		"stalled download": {downloadDelay: long, expected: ErrIdleTimeout},
	} {
		synctest.Test(t, func(t *testing.T) {
			echo := RoundTripperFunc(func(req *http.Request) (*http.Response, error) {
				body, err := io.ReadAll(slowReader{req.Context(), req.Body, test.uploadDelay})
				return &http.Response{Body: io.NopCloser(slowReader{req.Context(), strings.NewReader(string(body)), test.downloadDelay})}, err
			})
			req, _ := http.NewRequestWithContext(t.Context(), http.MethodPut, "http://server.test/", strings.NewReader("hello"))
			var body []byte
			resp, err := IdleTimeoutTransport{Next: echo, Timeout: timeout}.RoundTrip(req)
			if err == nil {
				defer resp.Body.Close()
				body, err = io.ReadAll(slowReader{t.Context(), resp.Body, test.callerDelay})
			}
			if !errors.Is(err, test.expected) || err == nil && string(body) != "hello" {
				t.Errorf("%s: body %q and error %v, expected error %v", name, body, err, test.expected)
			}
		})
	}
}
