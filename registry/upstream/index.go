package upstream

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/dustin/go-humanize"

	"offing/internal/lib/memcache"
	"offing/registry"
)

// estimatedIndexSize is the memory reserved for a large index whose response has no Content-Length.
const estimatedIndexSize = 4 << 20

// ErrUnexpectedNotModified is returned for a 304 response to a request without a validator.
var ErrUnexpectedNotModified = errors.New("upstream responded with status 304 to an unconditional request")

// FetchIndex implements registry.MetadataSource.FetchMetadata for an upstream with one index per package. It requests
// the escaped path below the root with the given Accept header, and handles validators, content encoding and limits.
func (s *Server) FetchIndex(ctx context.Context, path, accept string, options registry.FetchOptions) (registry.Metadata, error) {
	metadata := registry.Metadata{ConfirmedAt: options.Now, SeenAt: options.Now}
	if err := options.Lease.BeginRequest(); err != nil {
		return metadata, err
	}
	header := http.Header{"Accept": {accept}, "Accept-Encoding": {"gzip"}}
	if previous := options.Previous; previous.ETag != "" {
		header.Set("If-None-Match", previous.ETag)
	} else if previous.LastModified != "" {
		header.Set("If-Modified-Since", previous.LastModified)
	}
	resp, err := s.Get(WithRequestKind(ctx, KindIndex), s.BuildURL(path), header)
	if err != nil {
		return metadata, err
	}
	defer resp.Body.Close()
	metadata.ConfirmedAt, metadata.SeenAt = GetResponseTimeBounds(resp, options.Now)
	if resp.StatusCode != http.StatusNotModified {
		metadata.Index, err = readEncodedIndex(ctx, resp, options)
	} else if options.Previous.Hash == "" {
		err = ErrUnexpectedNotModified
	}
	return metadata, err
}

func readEncodedIndex(ctx context.Context, resp *http.Response, options registry.FetchOptions) (*registry.EncodedIndex, error) {
	encoding := strings.ToLower(resp.Header.Get("Content-Encoding"))
	if encoding != "" && encoding != "identity" && encoding != "gzip" {
		return nil, fmt.Errorf("the index has the content encoding %q, which was not requested", encoding)
	}
	var body io.Reader = resp.Body
	if resp.ContentLength > options.MaxIndexSize {
		return nil, NewIndexSizeError(options.MaxIndexSize)
	} else if resp.ContentLength < 0 {
		body = &reservingReader{Reader: body, reserve: func() error { return options.Lease.ReserveMemory(ctx, estimatedIndexSize) }}
	} else if err := options.Lease.ReserveMemory(ctx, resp.ContentLength); err != nil {
		return nil, err
	}
	hash := sha256.New()
	data, err := ReadIndexBody(io.TeeReader(body, hash), resp.ContentLength, options.MaxIndexSize)
	if err != nil {
		return nil, err
	}
	finalURL := resp.Request.URL.Clone()
	finalURL.User = nil
	return &registry.EncodedIndex{Body: data,
		Hash:         hex.EncodeToString(hash.Sum(nil)),
		Gzip:         encoding == "gzip" || HasGzipHeader(data),
		ETag:         resp.Header.Get("Etag"),
		LastModified: resp.Header.Get("Last-Modified"),
		ContentType:  resp.Header.Get("Content-Type"),
		URL:          finalURL.String()}, nil
}

// HasGzipHeader reports whether body starts with gzip's magic number. Some registries and proxies compress a text
// document and omit Content-Encoding.
func HasGzipHeader(body []byte) bool { return bytes.HasPrefix(body, []byte("\x1f\x8b")) }

// reservingReader calls reserve once, after more than memcache.MaxUnreservedSize bytes have been read.
type reservingReader struct {
	io.Reader
	bytesRead int
	reserve   func() error
}

func (r *reservingReader) Read(p []byte) (int, error) {
	if reserve := r.reserve; reserve != nil && r.bytesRead > memcache.MaxUnreservedSize {
		r.reserve = nil
		if err := reserve(); err != nil {
			return 0, err
		}
	}
	n, err := r.Reader.Read(p)
	r.bytesRead += n
	return n, err
}

// ReadIndexBody reads r to its end, and fails after maxSize bytes. It allocates once if expectedSize is correct.
func ReadIndexBody(r io.Reader, expectedSize, maxSize int64) (data []byte, err error) {
	limited := io.LimitReader(r, maxSize+1)
	if expectedSize > 0 {
		buffer := bytes.NewBuffer(make([]byte, 0, min(expectedSize, maxSize)+bytes.MinRead))
		_, err = buffer.ReadFrom(limited)
		data = buffer.Bytes()
	} else {
		data, err = io.ReadAll(limited)
	}
	if int64(len(data)) > maxSize {
		return nil, NewIndexSizeError(maxSize)
	}
	return data, err
}

// NewIndexSizeError returns the error for an index that is larger than maxSize bytes.
func NewIndexSizeError(maxSize int64) error {
	return fmt.Errorf("the index is over the limit of %s; raise limits.index if it is genuine", humanize.IBytes(uint64(maxSize)))
}
