package gomod

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"offing/registry/upstream"
)

// maxErrorBodySize limits the bytes that are read from an error response.
const maxErrorBodySize = 1 << 10

// sendRequest requests path below the root of server, and returns a response with status 200. The public proxy reports
// a module that was taken down as a 403 with a fixed text, which is returned as a 410.
func sendRequest(ctx context.Context, server *upstream.Server, path string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, server.BuildURL(path), nil)
	if err != nil {
		return nil, err
	}
	resp, err := server.Do(req)
	if err != nil || resp.StatusCode == http.StatusOK {
		return resp, err
	}
	defer resp.Body.Close()
	status := resp.StatusCode
	if body, _ := io.ReadAll(io.LimitReader(resp.Body, maxErrorBodySize)); status == http.StatusForbidden && bytes.HasPrefix(body, []byte("SECURITY ERROR")) {
		status = http.StatusGone
	}
	return nil, &upstream.StatusError{Host: req.URL.Host, Status: status}
}

// document is a small upstream response.
type document struct {
	body []byte
	// earliest and latest are the result of upstream.GetResponseTimeBounds.
	earliest, latest time.Time
}

// fetchDocument returns the response to path. It fails if the body is longer than maxSize bytes.
func fetchDocument(ctx context.Context, server *upstream.Server, path string, maxSize int64, now time.Time) (result document, err error) {
	result.earliest, result.latest = now, now
	resp, err := sendRequest(upstream.WithRequestKind(ctx, upstream.KindIndex), server, path)
	if err != nil {
		return result, err
	}
	defer resp.Body.Close()
	result.earliest, result.latest = upstream.GetResponseTimeBounds(resp, now)
	if result.body, err = io.ReadAll(io.LimitReader(resp.Body, maxSize+1)); err == nil && int64(len(result.body)) > maxSize {
		err = fmt.Errorf("the response from %s is longer than %d bytes", resp.Request.URL.Host, maxSize)
	}
	return result, err
}
