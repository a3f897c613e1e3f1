package mirrortest

import (
	"bytes"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"offing/internal/testutil/wait"
)

// waitTimeout limits every request and process. It only ends a test that hangs, and is not an assertion on speed.
const waitTimeout = 2 * time.Minute

// Response is an HTTP response with its complete body.
type Response struct {
	Status       int
	ReasonPhrase string
	Header       http.Header
	Body         []byte
	// Err is set if the request failed or the body was truncated. Status is 0 if no response arrived.
	Err error
}

// Client sends plain HTTP requests to a mirror. It uses no proxy, follows no redirects, and neither requests nor
// decodes compression. It is safe for concurrent use.
type Client struct {
	URL string // http://127.0.0.1:port

	t    testing.TB
	http *http.Client
}

// NewClient returns a client for the server at address, which has the form host:port.
func NewClient(t testing.TB, address string) *Client {
	c := &Client{URL: "http://" + address, t: t, http: &http.Client{
		Transport:     &http.Transport{DisableCompression: true, MaxIdleConnsPerHost: 64},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Timeout:       waitTimeout,
	}}
	t.Cleanup(c.http.CloseIdleConnections)
	return c
}

// CloseIdle closes the idle connections.
func (c *Client) CloseIdle() { c.http.CloseIdleConnections() }

// UseTransport replaces the client's transport, for example with one that trusts a TLS certificate.
func (c *Client) UseTransport(transport http.RoundTripper) { c.http.Transport = transport }

// Get requests path, which is an escaped path or a URL that starts with c.URL. header has alternating names and values.
func (c *Client) Get(path string, header ...string) Response {
	c.t.Helper()
	path = strings.TrimPrefix(path, c.URL)
	if !strings.HasPrefix(path, "/") || len(header)%2 != 0 {
		c.t.Fatalf("Get(%q, %q): expected a path on %s and header name-value pairs", path, header, c.URL)
	}
	req, err := http.NewRequest(http.MethodGet, c.URL+path, nil)
	if err != nil {
		c.t.Fatal(err)
	}
	for i := 0; i < len(header); i += 2 {
		req.Header.Add(header[i], header[i+1])
	}
	if host := req.Header.Get("Host"); host != "" {
		req.Host = host
	}
	return c.Do(req)
}

// Do sends req. If its URL has no host, the mirror's is used.
func (c *Client) Do(req *http.Request) Response {
	if req.URL.Host == "" {
		req.URL.Scheme, req.URL.Host, _ = strings.Cut(c.URL, "://")
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return Response{Err: err}
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	_, phrase, _ := strings.Cut(resp.Status, " ")
	return Response{Status: resp.StatusCode, ReasonPhrase: phrase, Header: resp.Header, Body: body, Err: err}
}

// GetMetric returns the sum of the samples of a metric that have all of labels, each written as `kind="file"`. It
// returns 0 if there are none.
func (c *Client) GetMetric(name string, labels ...string) float64 {
	c.t.Helper()
	resp := c.Get("/metrics")
	if resp.Status == http.StatusUnauthorized {
		resp = c.Get("/metrics", "Authorization", AdminToken)
	}
	if resp.Status != http.StatusOK {
		c.t.Fatalf("/metrics returned %d %s (%v)", resp.Status, resp.Body, resp.Err)
	}
	var sum float64
samples:
	for line := range strings.Lines(string(resp.Body)) {
		if !strings.HasPrefix(line, name+"{") && !strings.HasPrefix(line, name+" ") {
			continue
		}
		for _, label := range labels {
			if !strings.Contains(line, label) {
				continue samples
			}
		}
		value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
		if err != nil {
			c.t.Fatalf("invalid /metrics line %q: %v", line, err)
		}
		sum += value
	}
	return sum
}

// waitForOK waits until path returns status 200.
func (c *Client) waitForOK(path string, done <-chan struct{}) {
	c.t.Helper()
	c.waitWhileRunning(done, path+" returns status 200", func() bool { return c.Get(path).Status == http.StatusOK })
}

// waitWhileRunning calls wait.UntilTrue, but fails the test as soon as done is closed.
func (c *Client) waitWhileRunning(done <-chan struct{}, description string, condition func() bool) {
	c.t.Helper()
	wait.UntilTrue(c.t, description, func() bool {
		select {
		case <-done:
			if !condition() {
				c.t.Fatalf("the mirror exited while waiting until %s", description)
			}
			return true
		default:
			return condition()
		}
	})
}

// logBuffer collects a mirror's output. It is safe for concurrent use.
type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

// newLogBuffer returns a buffer whose tail is logged if the test fails.
func newLogBuffer(t testing.TB) *logBuffer {
	b := &logBuffer{}
	t.Cleanup(func() {
		if text := b.String(); t.Failed() && text != "" {
			t.Logf("the end of the mirror's log:\n%s", text[max(0, len(text)-6000):])
		}
	})
	return b
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}
