package upstream

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"
)

// Under synctest, time starts at midnight on 1 January 2000 and advances only while goroutines sleep.

// newRateLimitedServer returns a server whose upstream responds with 429 and retryAfter unless isAccepted returns true.
func newRateLimitedServer(t *testing.T, retryAfter string, isAccepted func(*http.Request) bool) *Server {
	client := newClient(t, Options{})
	client.retry.next = transportFunc(func(req *http.Request) *http.Response {
		recorder := httptest.NewRecorder()
		if !isAccepted(req) {
			recorder.Header().Set("Retry-After", retryAfter)
			recorder.WriteHeader(http.StatusTooManyRequests)
		}
		return recorder.Result()
	})
	return newServer(t, client, "https://registry.test", "")
}

func sendGet(ctx context.Context, server *Server, address string) error {
	resp, err := server.Get(ctx, address, nil)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

func TestThrottle_RetriesAfterShortPause(t *testing.T) {
	for header, expected := range map[string]time.Duration{
		"3": 3 * time.Second, "Sat, 01 Jan 2000 00:00:10 GMT": 10 * time.Second,
		"": minPause, "0": minPause, "-1": minPause, "soon": minPause, "Fri, 31 Dec 1999 00:00:00 GMT": minPause,
	} {
		synctest.Test(t, func(t *testing.T) {
			var bodies []string
			server := newRateLimitedServer(t, header, func(req *http.Request) bool {
				body, _ := io.ReadAll(req.Body)
				bodies = append(bodies, string(body))
				return len(bodies) > 1
			})
			req, _ := http.NewRequest(http.MethodPost, server.BuildURL("audit"), strings.NewReader("query"))
			startedAt := time.Now()
			if _, err := server.Do(req); err != nil || strings.Join(bodies, " ") != "query query" {
				t.Errorf("Retry-After %q: error %v, request bodies %q", header, err, bodies)
			}
			if pause := time.Since(startedAt); pause < expected || pause > expected+minPause/4 {
				t.Errorf("Retry-After %q: paused for %s, expected %s", header, pause, expected)
			}
		})
	}
}

func TestThrottle_LongPauseCoversOneHostAndKind(t *testing.T) {
	for header, pause := range map[string]time.Duration{"60": time.Minute, "86400": MaxRetryAfter} {
		synctest.Test(t, func(t *testing.T) {
			requestCount := 0
			server := newRateLimitedServer(t, header, func(*http.Request) bool { requestCount++; return requestCount > 1 })
			searchCtx, address := WithRequestKind(t.Context(), "search"), server.BuildURL("a")
			for _, remaining := range []time.Duration{pause, pause - time.Second} {
				err := sendGet(searchCtx, server, address)
				if status, ok := errors.AsType[*StatusError](err); !ok || status.RetryAfter != remaining || requestCount != 1 {
					t.Errorf("error %#v after %d requests, expected a delay of %s after 1", err, requestCount, remaining)
				}
				time.Sleep(time.Second)
			}
			if err := errors.Join(sendGet(WithRequestKind(t.Context(), KindIndex), server, address), sendGet(searchCtx, server, "https://files.test/a")); err != nil {
				t.Errorf("another kind or host: %v", err)
			}
			time.Sleep(pause)
			if err := sendGet(searchCtx, server, address); err != nil {
				t.Errorf("after the pause: %v", err)
			}
		})
	}
}

func TestThrottle_BurstSucceedsWithinUpstreamLimit(t *testing.T) {
	const requestCount = 290
	for _, retryAfter := range []string{"", "1"} {
		for _, limit := range []string{"concurrency", "rate"} {
			synctest.Test(t, func(t *testing.T) {
				var inFlight, rejectionCount atomic.Int32
				limiter := rate.NewLimiter(20, 20)
				server := newRateLimitedServer(t, retryAfter, func(*http.Request) bool {
					defer inFlight.Add(-1)
					isAccepted := inFlight.Add(1) <= 8
					if limit == "rate" {
						isAccepted = limiter.Allow()
					}
					if time.Sleep(50 * time.Millisecond); !isAccepted {
						rejectionCount.Add(1)
					}
					return isAccepted
				})
				var wg sync.WaitGroup
				for range 29 {
					wg.Go(func() {
						for range requestCount / 29 {
							if err := sendGet(t.Context(), server, server.BuildURL("a")); err != nil {
								t.Errorf("%s limit, Retry-After %q: %v", limit, retryAfter, err)
							}
						}
					})
				}
				wg.Wait()
				if count := rejectionCount.Load(); count == 0 || count > requestCount/2 {
					t.Errorf("%s limit, Retry-After %q: upstream rejected %d requests, so concurrency was not reduced", limit, retryAfter, count)
				}
			})
		}
	}
}

func TestThrottle_StopsWaitingWhileEveryRequestIsRejected(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		requestCount, isAccepted := 0, false
		server := newRateLimitedServer(t, "", func(*http.Request) bool { requestCount++; return isAccepted })
		startedAt := time.Now()
		for range 100 {
			if status, ok := errors.AsType[*StatusError](sendGet(t.Context(), server, server.BuildURL("a"))); !ok || !status.IsRateLimit() {
				t.Fatalf("error %v, expected a rate limit", status)
			}
		}
		if elapsed := time.Since(startedAt); elapsed > maxThrottleWait || requestCount > 12 {
			t.Errorf("100 calls took %s and sent %d requests", elapsed, requestCount)
		}

		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		attempt := func() error { return sendGet(t.Context(), server, server.BuildURL("a")) }
		err := RetryWhileRateLimited(ctx, time.Minute, attempt)
		if _, ok := errors.AsType[*StatusError](err); !ok || !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("error %v, expected both the rate limit and the deadline", err)
		}
		isAccepted = true
		if err := RetryWhileRateLimited(t.Context(), time.Minute, attempt); err != nil {
			t.Errorf("after upstream has recovered: %v", err)
		}
	})
}
