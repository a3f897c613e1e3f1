package main

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/klauspost/compress/gzip"

	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
)

const throttleDelay = 100 * time.Millisecond

// origin is the upstream of every mirror: three fake registries at one address. It is safe for concurrent use.
type origin struct {
	url    string
	npm    *fakenpm.Registry
	pypi   *fakepypi.Registry
	crates *fakecrates.Registry
	// isThrottled delays each document by throttleDelay and limits it to about 25 MB/s.
	isThrottled atomic.Bool
	documents   sync.Map // URL path to *document; takes precedence over the fake registries
	osv         atomic.Pointer[http.Dir]
}

// A document is a precomputed response, so that the upstream uses almost no CPU time during a measurement.
type document struct {
	body          []byte
	isGzippedJSON bool
	etag          string
	fetchCount    atomic.Int64
}

func newOrigin(url string) *origin {
	return &origin{url: url, npm: fakenpm.New(), pypi: fakepypi.New(), crates: fakecrates.New()}
}

func (b *benchmark) startOrigin() error {
	listener, err := net.Listen("tcp", b.upstreamAddress)
	if err != nil {
		return fmt.Errorf("-upstream: %w", err)
	}
	b.origin = newOrigin("http://" + listener.Addr().String())
	server := &http.Server{Handler: b.origin, ReadHeaderTimeout: time.Minute}
	go func() { _ = server.Serve(listener) }() // If it exits early, requests fail and report the problem.
	b.addCleanup(func() { server.Close() })
	return nil
}

func (o *origin) putFile(path string, body []byte) {
	o.documents.Store(path, &document{body: body, etag: fmt.Sprintf(`"%x"`, sha256.Sum256(body))})
}

var gzipWriterPool = sync.Pool{New: func() any { return gzip.NewWriter(nil) }}

func (o *origin) putJSON(path string, body []byte) {
	var compressed bytes.Buffer
	gzipWriter := gzipWriterPool.Get().(*gzip.Writer)
	defer gzipWriterPool.Put(gzipWriter)
	gzipWriter.Reset(&compressed)
	_, _ = gzipWriter.Write(body) // A bytes.Buffer never returns a write error.
	gzipWriter.Close()
	o.documents.Store(path, &document{body: compressed.Bytes(), isGzippedJSON: true, etag: fmt.Sprintf(`W/"%x"`, sha256.Sum256(compressed.Bytes()))})
}

// getFetchCount returns the number of requests for the document at path.
func (o *origin) getFetchCount(path string) int64 {
	if found, ok := o.documents.Load(path); ok {
		return found.(*document).fetchCount.Load()
	}
	return 0
}

func (o *origin) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if found, ok := o.documents.Load(r.URL.Path); ok {
		found.(*document).writeResponse(w, r, o.isThrottled.Load())
		return
	}
	switch firstSegment, _, _ := strings.Cut(r.URL.Path[min(1, len(r.URL.Path)):], "/"); {
	case firstSegment == "simple" || firstSegment == "packages" || firstSegment == "pypi":
		o.pypi.ServeHTTP(w, r)
	case firstSegment == "index" || firstSegment == "crates" || firstSegment == "api":
		o.crates.ServeHTTP(w, r)
	case firstSegment == "osv" && o.osv.Load() != nil:
		http.StripPrefix("/osv", http.FileServer(o.osv.Load())).ServeHTTP(w, r)
	default:
		o.npm.ServeHTTP(w, r)
	}
}

func (d *document) writeResponse(w http.ResponseWriter, r *http.Request, isThrottled bool) {
	d.fetchCount.Add(1)
	w.Header().Set("ETag", d.etag)
	if r.Header.Get("If-None-Match") == d.etag {
		w.WriteHeader(http.StatusNotModified)
		return
	}
	body := d.body
	w.Header().Set("Content-Type", cmp.Or(map[bool]string{true: "application/json"}[d.isGzippedJSON], "application/octet-stream"))
	if d.isGzippedJSON && strings.Contains(r.Header.Get("Accept-Encoding"), "gzip") {
		w.Header().Set("Content-Encoding", "gzip")
	} else if d.isGzippedJSON {
		body, _ = decompressGzip(body) // putJSON wrote valid gzip.
	}
	w.Header().Set("Content-Length", fmt.Sprint(len(body)))
	if !isThrottled {
		w.Write(body)
		return
	}
	time.Sleep(throttleDelay)
	for chunk := range slices.Chunk(body, 256<<10) {
		if _, err := w.Write(chunk); err != nil {
			return
		}
		time.Sleep(10 * time.Millisecond)
	}
}
