// Package index renders, compresses and caches filtered indexes. Each format is rendered once for each change of the
// upstream index or of its verdicts, so a warm request is one lookup.
package index

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"io"
	"sync"

	"github.com/klauspost/compress/gzip"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"offing/internal/lib/memcache"
	"offing/internal/lib/response"
	"offing/registry"
	"offing/registry/evaluate"
	"offing/registry/policy"
	"offing/storage/digest"
)

// Options configure a Cache.
type Options struct {
	// Pool holds the responses, of which ResponseMemory bytes are guaranteed.
	Pool           *memcache.Pool
	ResponseMemory int64
	// RenderMemory limits the total size of the indexes that are being rendered, in bytes.
	RenderMemory int64
	Metrics      prometheus.Registerer
}

// Cache holds rendered indexes. It is safe for concurrent use.
type Cache struct {
	backgroundCtx context.Context
	responses     *memcache.Cache[cacheKey, *response.Cached]
	renderLimiter memcache.Limiter
	renderCounts  *prometheus.CounterVec
	// maxUncompressedSize is the size above which an index is cached in gzip even for a client that does not accept it.
	maxUncompressedSize int64
}

// Request identifies one rendering of an index.
type Request struct {
	Result *evaluate.Result
	// Source describes the upstream index from which Result's files came.
	Source      *registry.IndexInfo
	Format      registry.IndexFormat
	BaseURL     string
	AcceptsGzip bool
	// PinnedVisibility, unless it is empty, is a result of Result.ComputePinnedVisibility, and replaces the files' own.
	PinnedVisibility string
}

// cacheKey has every value on which a rendered index depends.
type cacheKey struct {
	pkg              policy.Package
	sourceHash       string
	summaryKey       [sha256.Size]byte
	format           registry.IndexFormat
	baseURL          string
	isGzip           bool
	pinnedVisibility string
}

// New returns an empty Cache. Renderings, which requests share, run until ctx ends.
func New(ctx context.Context, opts Options) *Cache {
	return &Cache{
		backgroundCtx:       ctx,
		responses:           memcache.New[cacheKey, *response.Cached](opts.Pool, opts.ResponseMemory),
		renderLimiter:       memcache.NewLimiter(opts.RenderMemory),
		maxUncompressedSize: opts.ResponseMemory / 3,
		renderCounts: promauto.With(opts.Metrics).NewCounterVec(
			prometheus.CounterOpts{Name: "offing_index_renders_total", Help: "Filtered indexes rendered."}, []string{"ecosystem"}),
	}
}

// AddEcosystem creates the ecosystem's counter, so that it is exported before the first rendering.
func (c *Cache) AddEcosystem(ecosystem string) { c.renderCounts.WithLabelValues(ecosystem) }

func (c *Cache) buildKey(r Request) cacheKey {
	isGzip := r.AcceptsGzip || r.Source.Size > c.maxUncompressedSize
	return cacheKey{r.Result.Package, r.Source.Hash, r.Result.GetSummary().Key, r.Format, r.BaseURL, isGzip, r.PinnedVisibility}
}

// FindResponse returns the cached response for r.
func (c *Cache) FindResponse(r Request) (*response.Cached, bool) {
	return c.responses.GetValue(c.buildKey(r))
}

// RenderResponse renders and caches the response for r, once for all concurrent callers. loadIndex returns the parsed
// index that r.Source describes. If the format consists of one denied file, the error is a registry.DeniedError.
func (c *Cache) RenderResponse(ctx context.Context, r Request, loadIndex func(context.Context) (*registry.Index, error)) (*response.Cached, error) {
	key := c.buildKey(r)
	return c.responses.GetOrBuild(ctx, key, func() (*response.Cached, int64, error) {
		// Rendering keeps the parsed index in memory even if its own cache evicts it.
		memory := memcache.Reservation{Limiter: c.renderLimiter}
		defer memory.ReleaseMemory()
		if err := memory.ReserveMemory(c.backgroundCtx, r.Source.Size); err != nil {
			return nil, 0, err
		}
		index, err := loadIndex(c.backgroundCtx)
		if err != nil {
			return nil, 0, err
		}
		body, err := renderBody(r, index, key.isGzip)
		if err != nil {
			return nil, 0, err
		}
		c.renderCounts.WithLabelValues(key.pkg.Ecosystem).Inc()
		rendered := response.New(body, key.isGzip, r.Format.ContentType, computeETag(r.Format.ContentType, body))
		if name := r.Result.Descriptor.ChecksumHeader; name != "" {
			rendered = rendered.WithHeader(name, computeSHA1(rendered))
		}
		return rendered, rendered.EstimateSize(), nil
	})
}

func renderBody(r Request, index *registry.Index, isGzip bool) ([]byte, error) {
	result, summary := r.Result, r.Result.GetSummary()
	view := &registry.View{BaseURL: r.BaseURL, Notice: summary.Notice, GetNewestAllowed: summary.GetNewestAllowed, Files: make([]registry.FileView, len(index.Files))}
	for i := range index.Files {
		if file, ok := result.FileList.FindFileWithHint(index.Files[i].Name, i); ok {
			view.Files[i] = result.GetFileView(file)
			if r.PinnedVisibility != "" {
				view.Files[i].Visibility = registry.Visibility(r.PinnedVisibility[file])
			}
		}
	}
	body, err := encodeBody(isGzip, func(w *bufio.Writer) error { return index.Document.RenderIndex(w, r.Format, view) })
	if hidden, ok := errors.AsType[registry.HiddenFileError](err); ok {
		if file, ok := result.FileList.FindFile(index.Files[hidden].Name); ok && result.GetVisibility(file) != registry.Visible {
			return nil, result.NewEvaluator().BuildDenial(&result.Files[file])
		}
		return nil, registry.NewNotFoundError("the %s header excludes that version of %s", registry.PinsHeader, result.Package)
	}
	return body, err
}

// computeETag hashes the filtered body, which can change while upstream's index does not, and the content type, which
// distinguishes formats.
func computeETag(contentType string, body []byte) string {
	hash := sha256.New()
	hash.Write([]byte(contentType))
	hash.Write(body)
	return `"` + base64.RawURLEncoding.EncodeToString(hash.Sum(nil)[:15]) + `"`
}

// computeSHA1 returns the hexadecimal SHA-1 of the decompressed body of rendered.
func computeSHA1(rendered *response.Cached) string {
	digester := digest.NewDigester("sha1")
	if rendered.IsGzip {
		_ = rendered.DecompressTo(digester) // encodeBody wrote valid gzip.
	} else {
		_, _ = digester.Write(rendered.Body)
	}
	return digester.GetDigest().GetHex()
}

// encoder is the reusable state of one rendering.
type encoder struct {
	buffer     *bufio.Writer
	compressor *gzip.Writer
}

var encoders = sync.Pool{New: func() any {
	compressor, _ := gzip.NewWriterLevel(io.Discard, gzip.BestSpeed) // It fails only for an invalid level.
	return &encoder{bufio.NewWriterSize(io.Discard, 64<<10), compressor}
}}

// encodeBody returns the output of write, compressed if isGzip is true.
func encodeBody(isGzip bool, write func(*bufio.Writer) error) ([]byte, error) {
	e := encoders.Get().(*encoder)
	defer encoders.Put(e)
	var output bytes.Buffer
	e.buffer.Reset(&output)
	if isGzip {
		e.compressor.Reset(&output)
		e.buffer.Reset(e.compressor)
	}
	err := errors.Join(write(e.buffer), e.buffer.Flush())
	if isGzip {
		err = errors.Join(err, e.compressor.Close())
	}
	return bytes.Clone(output.Bytes()), err
}
