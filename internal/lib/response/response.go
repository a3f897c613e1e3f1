// Package response serves in-memory HTTP response bodies with precomputed headers.
package response

import (
	"bytes"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/klauspost/compress/gzip"
)

var (
	// CacheControl forbids shared caches and requires revalidation, because every response depends on the caller and
	// on the time.
	CacheControl = []string{"private, no-cache"}
	gzipEncoding = []string{"gzip"}
)

// Cached is a response body with its header values. It is immutable.
type Cached struct {
	Body []byte
	// IsGzip is true if Body is compressed.
	IsGzip                           bool
	contentType, etag, contentLength []string
	// extraName is the name of a further header, or empty.
	extraName  string
	extraValue []string
}

// New returns a response. etag includes its quotes.
func New(body []byte, isGzip bool, contentType, etag string) *Cached {
	return &Cached{Body: body, IsGzip: isGzip, contentType: []string{contentType}, etag: []string{etag}, contentLength: []string{strconv.Itoa(len(body))}}
}

// WithHeader returns a copy of c that also has the header with the canonical name.
func (c *Cached) WithHeader(name, value string) *Cached {
	extended := *c
	extended.extraName, extended.extraValue = name, []string{value}
	return &extended
}

// EstimateSize returns the approximate memory use of the response and its cache key, in bytes.
func (c *Cached) EstimateSize() int64 { return int64(cap(c.Body)) + 600 }

// WriteResponse writes the response, or status 304 if r has its ETag. It decompresses the body unless acceptsGzip is true.
func (c *Cached) WriteResponse(w http.ResponseWriter, r *http.Request, acceptsGzip bool) {
	mustDecompress := c.IsGzip && !acceptsGzip
	header := w.Header()
	header["Cache-Control"] = CacheControl
	header["Etag"] = c.etag
	if mustDecompress {
		header["Etag"] = []string{"W/" + c.etag[0]}
	}
	if match := r.Header["If-None-Match"]; match != nil && strings.Contains(match[0], c.etag[0]) {
		w.WriteHeader(http.StatusNotModified)
		return
	}
	header["Content-Type"] = c.contentType
	if c.extraName != "" {
		header[c.extraName] = c.extraValue
	}
	if mustDecompress {
		if r.Method != http.MethodHead {
			_ = c.DecompressTo(w) // It fails only if the client has disconnected.
		}
		return
	}
	if c.IsGzip {
		header["Content-Encoding"] = gzipEncoding
	}
	header["Content-Length"] = c.contentLength
	w.Write(c.Body)
}

// DecompressTo writes the decompressed body to w. IsGzip must be true.
func (c *Cached) DecompressTo(w io.Writer) error {
	reader, err := gzip.NewReader(bytes.NewReader(c.Body))
	if err == nil {
		_, err = io.Copy(w, reader)
	}
	return err
}
