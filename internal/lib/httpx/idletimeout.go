// Package httpx has HTTP helpers that net/http lacks.
package httpx

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"time"
)

// ErrIdleTimeout is wrapped when a request transferred no data for the idle timeout.
var ErrIdleTimeout = errors.New("idle timeout")

// IdleTimeoutTransport cancels a request that transfers no data for Timeout.
// Unlike a deadline for the whole request, it does not limit the size of a body.
// Time between the caller's reads of the response body does not count.
type IdleTimeoutTransport struct {
	Next    http.RoundTripper
	Timeout time.Duration
}

// RoundTrip implements http.RoundTripper. After a timeout, it or the response
// body's Read returns an error that wraps ErrIdleTimeout.
func (t IdleTimeoutTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(req.Context())
	timer := time.AfterFunc(t.Timeout, func() { cancel(fmt.Errorf("%w: no data for %s", ErrIdleTimeout, t.Timeout)) })
	req = req.WithContext(ctx)
	// The transport may continue to read the request body after it returns.
	var hasResponse atomic.Bool
	if req.Body != nil && req.Body != http.NoBody {
		req.Body = requestBody{req.Body, func() {
			if !hasResponse.Load() {
				timer.Reset(t.Timeout)
			}
		}}
	}
	resp, err := t.Next.RoundTrip(req)
	hasResponse.Store(true)
	timer.Stop()
	if err != nil {
		defer cancel(nil)
		return nil, preferIdleTimeout(ctx, err)
	}
	resp.Body = &responseBody{resp.Body, ctx, cancel, timer, t.Timeout}
	return resp, nil
}

// preferIdleTimeout returns the idle timeout error if that canceled ctx, and
// otherwise err. Some transports return only context.Canceled.
func preferIdleTimeout(ctx context.Context, err error) error {
	if cause := context.Cause(ctx); errors.Is(cause, ErrIdleTimeout) {
		return cause
	}
	return err
}

type requestBody struct {
	io.ReadCloser
	onRead func()
}

func (b requestBody) Read(p []byte) (int, error) {
	b.onRead()
	return b.ReadCloser.Read(p)
}

// responseBody runs timer only during Read.
type responseBody struct {
	body    io.ReadCloser
	ctx     context.Context
	cancel  context.CancelCauseFunc
	timer   *time.Timer
	timeout time.Duration
}

func (b *responseBody) Read(p []byte) (int, error) {
	b.timer.Reset(b.timeout)
	n, err := b.body.Read(p)
	b.timer.Stop()
	if err != nil && !errors.Is(err, io.EOF) {
		err = preferIdleTimeout(b.ctx, err)
	}
	return n, err
}

func (b *responseBody) Close() error {
	defer b.cancel(nil)
	return b.body.Close()
}

// RoundTripperFunc adapts a function to http.RoundTripper.
type RoundTripperFunc func(*http.Request) (*http.Response, error)

// RoundTrip calls f.
func (f RoundTripperFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }
