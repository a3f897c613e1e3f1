package api

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"offing/internal/lib/httpx"
	"offing/internal/lib/sanitize"
)

// Errors of a call that produced no API response. Test for them with errors.Is.
var (
	ErrNoServer  = errors.New("no mirror answers")
	ErrNotOffing = errors.New("the server does not answer as Offing does")
	ErrNoToken   = errors.New("the mirror requires a valid token")
)

// CallTimeout limits one HTTP call of a Client.
const CallTimeout = 2 * time.Minute

const maxResponseSize = 256 << 20

// getDefaultTransport repeats connection attempts early, so that "block" reaches a mirror under a connection flood.
var getDefaultTransport = sync.OnceValue(func() http.RoundTripper {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.DialContext = httpx.HedgeDial(transport.DialContext, 100*time.Millisecond, 8)
	return transport
})

// Client calls a mirror's API. Its methods return an error response as an *Error.
type Client struct {
	// Server is the mirror's root URL.
	Server string
	// Token is sent as a bearer token, unless it is empty.
	Token string
	// Session is sent in SessionHeader, unless it is empty.
	Session string
	// Transport sends the requests. If it is nil, a copy of http.DefaultTransport is used.
	Transport http.RoundTripper
	// SignIn, unless it is nil, is called at most once, if a call needs a fresh sign-in. Its result replaces Token, and the
	// call is repeated. Such a call must not be concurrent with another.
	SignIn func(context.Context, *Client) (string, error)
}

// getJSON sends a GET request to path, which is relative to Root, and decodes the response.
func getJSON[Out any](ctx context.Context, c *Client, path string) (out Out, err error) {
	err = c.callRoute(ctx, http.MethodGet, path, nil, &out)
	return out, err
}

// postJSON sends in to path, which is relative to Root, and decodes the response.
func postJSON[Out any](ctx context.Context, c *Client, path string, in any) (out Out, err error) {
	body, err := MarshalIndented(in)
	if err == nil {
		err = c.callRoute(ctx, http.MethodPost, path, body, &out)
	}
	return out, err
}

func (c *Client) callRoute(ctx context.Context, method, path string, body []byte, result any) error {
	err := c.sendRequest(ctx, method, path, body, result)
	if apiErr, ok := errors.AsType[*Error](err); !ok || !apiErr.NeedsSignIn || c.SignIn == nil {
		return err
	}
	token, err := c.SignIn(ctx, c)
	if err != nil {
		return err
	}
	c.Token, c.SignIn = token, nil
	return c.sendRequest(ctx, method, path, body, result)
}

func (c *Client) sendRequest(ctx context.Context, method, path string, body []byte, result any) error {
	req, err := http.NewRequestWithContext(ctx, method, strings.TrimRight(c.Server, "/")+Root+path, bytes.NewReader(body))
	if err != nil {
		return fmt.Errorf("%w: its address is not a URL", ErrNoServer)
	}
	req.Header.Set("Content-Type", "application/json")
	if c.Token != "" {
		req.Header.Set("Authorization", "Bearer "+c.Token)
	}
	if c.Session != "" {
		req.Header.Set(SessionHeader, sanitize.ReplaceUnprintable(c.Session))
	}
	// The API never redirects, and following a redirect could send the token to another server.
	rejectRedirect := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	resp, err := (&http.Client{Transport: cmp.Or(c.Transport, getDefaultTransport()), Timeout: CallTimeout, CheckRedirect: rejectRedirect}).Do(req)
	if err != nil {
		return fmt.Errorf("%w at %s: %w", ErrNoServer, req.URL.Host, errors.Unwrap(err))
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(io.LimitReader(resp.Body, maxResponseSize))
	if err != nil {
		return fmt.Errorf("read the response from %s: %w; try again", req.URL.Host, err)
	}

	if resp.StatusCode/100 == 2 && json.Unmarshal(data, result) == nil {
		return nil
	}
	var apiErr Error
	if json.Unmarshal(data, &apiErr) == nil && apiErr.Status == resp.StatusCode && apiErr.Summary != "" {
		return &apiErr
	}
	if resp.StatusCode == http.StatusUnauthorized {
		return ErrNoToken
	}
	return fmt.Errorf("%w: %s returned %s", ErrNotOffing, req.URL.Host, sanitize.ReplaceUnprintable(resp.Status))
}
