package upstream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"syscall"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"offing/internal/lib/clock"
	"offing/internal/lib/httpx"
)

const (
	// MaxRetryAfter limits Retry-After, so that one incorrect header cannot disable an upstream indefinitely.
	MaxRetryAfter = 10 * time.Minute
	// maxThrottleCount limits the remembered throttles, because upstream documents and redirects can name any host.
	maxThrottleCount = 1024
)

// retryTransport sets User-Agent and Via, and applies an idle timeout. It retries any request that upstream has rate
// limited, and a GET or HEAD once after a transient failure.
type retryTransport struct {
	next           http.RoundTripper
	userAgent, via string
	idleTimeout    time.Duration
	throttles      *lru.Cache[throttleKey, *throttle]
}

type throttleKey struct{ host, kind string }

type kindKey struct{}

// WithRequestKind labels the requests made with the returned context, for example as KindIndex. Upstreams limit each
// of their APIs separately, so a rate limit on one kind of request does not delay another.
func WithRequestKind(ctx context.Context, kind string) context.Context {
	return context.WithValue(ctx, kindKey{}, kind)
}

type viaKey struct{}

// WithVia forwards the Via header of incoming on the requests made with the returned context, so that a loop through
// several mirrors is detected.
func WithVia(ctx context.Context, incoming *http.Request) context.Context {
	if via := incoming.Header["Via"]; via != nil {
		return context.WithValue(ctx, viaKey{}, via)
	}
	return ctx
}

// RoundTrip modifies req, so the caller must pass a clone. If a rate limit outlasts maxThrottleWait, the error is a
// *StatusError.
func (t *retryTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx := req.Context()
	req.Header.Set("User-Agent", t.userAgent)
	via, _ := ctx.Value(viaKey{}).([]string)
	req.Header["Via"] = append(via[:len(via):len(via)], t.via)

	kind, _ := ctx.Value(kindKey{}).(string)
	hostThrottle := &throttle{}
	if existing, ok, _ := t.throttles.PeekOrAdd(throttleKey{req.URL.Host, kind}, hostThrottle); ok {
		hostThrottle = existing
	}
	for startedAt := time.Now(); ; {
		generation, err := hostThrottle.acquireSlot(ctx, startedAt)
		if err != nil {
			return nil, err
		}
		resp, err := t.sendWithTransientRetry(req)
		if err != nil || !newStatusError(resp).IsRateLimit() {
			hostThrottle.releaseSlot(generation, nil)
			return resp, err
		}
		rejection := newStatusError(resp)
		hostThrottle.releaseSlot(generation, rejection)
		discardResponse(resp)
		if req.GetBody != nil {
			req = req.Clone(ctx) // The transport may still be reading the previous body.
			req.Body, err = req.GetBody()
		}
		if err != nil || req.Body != nil && req.GetBody == nil || time.Since(startedAt) >= maxThrottleWait {
			return nil, rejection
		}
	}
}

func (t *retryTransport) sendWithTransientRetry(req *http.Request) (*http.Response, error) {
	resp, err := t.sendOnce(req)
	if req.Method != http.MethodGet && req.Method != http.MethodHead || !isTransient(resp, err) {
		return resp, err
	}
	if err == nil {
		discardResponse(resp)
	}
	time.Sleep(20*time.Millisecond + rand.N(60*time.Millisecond))
	return t.sendOnce(req)
}

// RetryWhileRateLimited calls attempt until its error is not an upstream's rate limit, or is one with a delay above
// maxDelay. It is for callers that can wait longer than a package manager does. If ctx ends first, the error wraps both
// the rate limit and ctx.Err().
func RetryWhileRateLimited(ctx context.Context, maxDelay time.Duration, attempt func() error) error {
	var rateLimitErr error
	for {
		err := attempt()
		status, ok := errors.AsType[*StatusError](err)
		switch {
		case ok && status.IsRateLimit() && status.RetryAfter <= maxDelay:
			if rateLimitErr = err; clock.SleepFor(ctx, max(status.RetryAfter, minPause)) {
				continue
			}
		case rateLimitErr == nil || ctx.Err() == nil || err == nil:
			return err
		}
		return fmt.Errorf("%w (%w)", rateLimitErr, ctx.Err())
	}
}

func isTransient(resp *http.Response, err error) bool {
	if err != nil {
		return errors.Is(err, syscall.ECONNRESET) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
	}
	return resp.StatusCode >= http.StatusBadGateway && resp.StatusCode <= http.StatusGatewayTimeout && parseRetryAfter(resp) == 0
}

func (t *retryTransport) sendOnce(req *http.Request) (*http.Response, error) {
	return httpx.IdleTimeoutTransport{Next: t.next, Timeout: t.idleTimeout}.RoundTrip(req)
}

// discardResponse closes resp. It reads a short body first, so that the connection can be reused.
func discardResponse(resp *http.Response) {
	if resp.ContentLength > 0 && resp.ContentLength <= 4<<10 {
		_, _ = io.Copy(io.Discard, resp.Body)
	}
	_ = resp.Body.Close()
}

func parseRetryAfter(resp *http.Response) time.Duration {
	if resp.StatusCode != http.StatusTooManyRequests && resp.StatusCode != http.StatusServiceUnavailable {
		return 0
	}
	value := resp.Header.Get("Retry-After")
	var wait time.Duration
	if seconds, err := strconv.ParseUint(value, 10, 31); err == nil {
		wait = time.Duration(seconds) * time.Second
	} else if at, err := http.ParseTime(value); err == nil {
		wait = time.Until(at)
	}
	return min(max(wait, 0), MaxRetryAfter)
}
