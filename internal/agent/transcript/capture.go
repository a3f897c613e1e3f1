package transcript

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/klauspost/compress/zstd"

	"offing/internal/api"
)

// maxBodySize limits the recorded part of a request or a response. It is above the request limits of both providers.
const maxBodySize = 64 << 20

// IsModelRequest reports whether a request for path continues a conversation with a model.
func IsModelRequest(method, path string) bool {
	return method == http.MethodPost && slices.ContainsFunc([]string{"/messages", "/chat/completions", "/responses", "/responses/compact"},
		func(suffix string) bool { return strings.HasSuffix(strings.TrimSuffix(path, "/"), suffix) })
}

// capturedBody copies the bytes that are read from a body.
type capturedBody struct {
	io.ReadCloser
	// mu is needed because a transport may still read a request's body after it has returned the response.
	mu      sync.Mutex
	data    []byte
	onClose func()
}

func (b *capturedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.data = append(b.data, p[:min(n, maxBodySize-len(b.data))]...)
	return n, err
}

func (b *capturedBody) Close() error {
	if b.onClose != nil {
		defer b.onClose()
	}
	return b.ReadCloser.Close()
}

func (b *capturedBody) getData() []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data
}

// RecordExchange returns the result of send. If r is a model request, it copies both bodies as they pass, and parses
// them only when the response's body is closed.
func (w *Writer) RecordExchange(r *http.Request, send func(*http.Request) (*http.Response, error)) (*http.Response, error) {
	if !IsModelRequest(r.Method, r.URL.Path) || r.Body == nil {
		return send(r)
	}
	request := &capturedBody{ReadCloser: r.Body, data: make([]byte, 0, min(max(r.ContentLength, 0), maxBodySize))}
	e := exchange{requestTime: time.Now(), requestEncoding: r.Header.Get("Content-Encoding")}
	r.Body = request
	resp, err := send(r)
	e.responseTime = time.Now()
	if err != nil {
		e.request, e.failure = request.getData(), err.Error()
		w.addExchange(&e)
		return nil, err
	}
	if e.isStream = strings.HasPrefix(resp.Header.Get("Content-Type"), "text/event-stream"); resp.StatusCode >= http.StatusMultipleChoices {
		e.failure = resp.Status
	}
	response := &capturedBody{ReadCloser: resp.Body}
	response.onClose = sync.OnceFunc(func() {
		e.request, e.response = request.getData(), response.getData()
		w.addExchange(&e)
	})
	resp.Body = response
	return resp, nil
}

// exchange is one request to a model with its response. responseTime is when the response began, because an agent may
// run a tool before the stream ends.
type exchange struct {
	request, response         []byte
	requestTime, responseTime time.Time
	requestEncoding           string
	isStream                  bool
	// failure is the status or the error of a request that the model did not process.
	failure string
}

func (e *exchange) decompressRequest() ([]byte, error) {
	var reader io.Reader
	var err error
	switch strings.ToLower(e.requestEncoding) {
	case "gzip":
		reader, err = gzip.NewReader(bytes.NewReader(e.request))
	case "zstd":
		reader, err = zstd.NewReader(bytes.NewReader(e.request), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(maxBodySize))
	default:
		return e.request, nil
	}
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(reader, maxBodySize))
}

// parseBodies returns the entries of the request and of the response, and the request's previous_response_id.
func (e *exchange) parseBodies() (request, response []api.Entry, previousID string) {
	data, decompressErr := e.decompressRequest()
	decoded, err := decodeObject(data)
	if err = cmp.Or(decompressErr, err); err == nil {
		request = parseRequest(decoded)
	} else if e.failure == "" {
		request = []api.Entry{{Kind: api.EntryPrompt, Text: fmt.Sprintf("[a request that could not be parsed: %v]\n%s", err, data)}}
	}
	if e.failure != "" {
		response = []api.Entry{{Kind: api.EntryError, Subject: e.failure, Text: string(e.response)}}
	} else {
		parser := parseResponse(e.response, e.isStream)
		response = append(parser.entries, api.Entry{Kind: api.EntryUsage, Subject: decoded.getString("model"), Usage: parser.getUsage(len(data))})
	}
	for i := range request {
		request[i].Time = e.requestTime
	}
	for i := range response {
		response[i].Time = e.responseTime
	}
	return request, response, decoded.getString("previous_response_id")
}

func (w *Writer) addExchange(e *exchange) {
	w.historyMu.Lock()
	defer w.historyMu.Unlock()
	w.AddEntries(w.history.addTurn(e.parseBodies())...)
}
