package egress

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"
)

// ReplaceInResponse returns a copy of resp with from replaced by to in the status, the headers and the body. The body
// is streamed, and trailers are dropped. from must not be empty. A compressed body is an error.
func ReplaceInResponse(resp *http.Response, from, to string) (*http.Response, error) {
	if encoding := resp.Header.Get("Content-Encoding"); encoding != "" && encoding != "identity" {
		return nil, errors.Join(errors.New("the response has a Content-Encoding that was not requested"), resp.Body.Close())
	}
	changed := *resp
	changed.Status, changed.Header, changed.Trailer = strings.ReplaceAll(resp.Status, from, to), http.Header{}, nil
	for name, values := range resp.Header {
		if name == "Content-Length" || strings.Contains(strings.ToLower(name), strings.ToLower(from)) {
			continue
		}
		for _, value := range values {
			changed.Header.Add(name, strings.ReplaceAll(value, from, to))
		}
	}
	changed.ContentLength = -1
	changed.Body = &replacingReader{ReadCloser: resp.Body, from: []byte(from), to: []byte(to)}
	return &changed, nil
}

// replacingReader replaces from with to in a stream. It buffers only a suffix that could be the start of a match, so
// that server-sent events are not delayed.
type replacingReader struct {
	io.ReadCloser
	from, to             []byte
	partialMatch, output []byte
	err                  error
}

func (r *replacingReader) Read(p []byte) (int, error) {
	for len(r.output) == 0 && r.err == nil && len(p) > 0 {
		var n int
		n, r.err = r.ReadCloser.Read(p)
		text := append(r.partialMatch, p[:n]...)
		for index := bytes.Index(text, r.from); index >= 0; index = bytes.Index(text, r.from) {
			r.output = append(append(r.output, text[:index]...), r.to...)
			text = text[index+len(r.from):]
		}
		keep := min(len(text), len(r.from)-1)
		for keep > 0 && (errors.Is(r.err, io.EOF) || !bytes.HasSuffix(text, r.from[:keep])) {
			keep--
		}
		r.output = append(r.output, text[:len(text)-keep]...)
		r.partialMatch = append(r.partialMatch[:0], text[len(text)-keep:]...)
	}
	n := copy(p, r.output)
	if r.output = r.output[n:]; len(r.output) > 0 {
		return n, nil
	}
	return n, r.err
}
