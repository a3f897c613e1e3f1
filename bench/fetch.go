package main

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"net/http"
	"time"

	"github.com/klauspost/compress/gzip"
)

type header = map[string]string

// A request is a GET request and its expected response status.
type request struct {
	url    string
	header header
	status int
	script string // path of a Lua script that makes wrk vary the URL path
}

func (r request) withHeader(key, value string) request {
	merged := header{}
	maps.Copy(merged, r.header)
	merged[key], r.header = value, merged
	return r
}

// An httpResponse is a completely read response.
type httpResponse struct {
	header                    http.Header
	raw, body                 []byte // before and after decompression
	timeToFirstByte, duration time.Duration
}

func (r *httpResponse) isGzipped() bool { return r.header.Get("Content-Encoding") == "gzip" }

var httpClient = &http.Client{Timeout: 3 * time.Minute, Transport: &http.Transport{DisableCompression: true, MaxIdleConnsPerHost: connectionCount}}

// sendRequest sends r and returns an error unless the response has r.status. It is safe for concurrent use.
func (b *benchmark) sendRequest(r request) (*httpResponse, error) {
	req, err := http.NewRequestWithContext(b.ctx, http.MethodGet, r.url, nil)
	if err != nil {
		return nil, err
	}
	for key, value := range r.header {
		req.Header.Set(key, value)
	}
	req.Host = r.header["Host"]
	start := time.Now()
	resp, err := httpClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	response := &httpResponse{header: resp.Header}
	var raw bytes.Buffer
	_, _ = io.CopyN(&raw, resp.Body, 1) // The next read returns the same error.
	response.timeToFirstByte = time.Since(start)
	raw.Grow(int(max(resp.ContentLength, 0)) + bytes.MinRead)
	_, err = raw.ReadFrom(resp.Body)
	response.duration, response.raw, response.body = time.Since(start), raw.Bytes(), raw.Bytes()
	if err == nil && response.isGzipped() && len(response.raw) > 0 {
		response.body, err = decompressGzip(response.raw)
	}
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", r.url, err)
	}
	if resp.StatusCode != r.status {
		return nil, fmt.Errorf("%s: status %d, expected %d: %.200q", r.url, resp.StatusCode, r.status, response.body)
	}
	return response, nil
}

func decompressGzip(compressed []byte) ([]byte, error) {
	reader, err := gzip.NewReader(bytes.NewReader(compressed))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(reader)
}
