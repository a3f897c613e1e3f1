package osv

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"offing/internal/lib/httpx"
)

const (
	archiveName = "all.zip"
	listName    = "modified_id.csv"

	// idleTimeout cancels a request that receives no data for this long.
	idleTimeout = time.Minute
	// probeTimeout is shorter, because every sync starts with a probe: it limits how long a hung request delays
	// detecting that the source has recovered.
	probeTimeout = 15 * time.Second
	// A file modified within timeGranularity may change again without a new modification time.
	timeGranularity = 2 * time.Second
)

var errNotModified = errors.New("not modified")

// fileFingerprint detects that a file has changed. The zero value means unknown.
type fileFingerprint struct {
	ETag     string `json:"etag,omitempty"`
	Modified string `json:"modified,omitempty"`
	Size     int64  `json:"size,omitzero"`
}

func (s fileFingerprint) isUnchanged(other fileFingerprint) bool {
	return s != fileFingerprint{} && s == other
}

// exportSource reads one ecosystem's files of an export. For a missing file, its methods return an error that wraps
// fs.ErrNotExist.
type exportSource interface {
	// probeArchive returns the archive's fingerprint without reading it.
	probeArchive(ctx context.Context) (fileFingerprint, error)
	// readFile returns a file of at most limit bytes, or errNotModified if its fingerprint equals known.
	readFile(ctx context.Context, name string, known fileFingerprint, limit int64) ([]byte, fileFingerprint, error)
	// openArchive returns the archive as a file, which the caller must pass to closeArchive. It reports the progress of
	// a download in bytes.
	openArchive(ctx context.Context, progress func(done, total int64)) (*os.File, fileFingerprint, error)
	closeArchive(*os.File)
	// getLocation returns the path or URL of a file, without credentials.
	getLocation(name string) string
}

func newSource(root, ecosystem string, client httpDoer) exportSource {
	if u, err := url.Parse(root); err == nil && (u.Scheme == "http" || u.Scheme == "https") {
		return httpSource{u.JoinPath(ecosystem), client}
	}
	return dirSource(filepath.Join(root, ecosystem))
}

type dirSource string

func (f dirSource) getLocation(name string) string { return filepath.Join(string(f), name) }

func (f dirSource) openFile(name string) (*os.File, fileFingerprint, error) {
	file, err := os.Open(f.getLocation(name))
	if err != nil {
		return nil, fileFingerprint{}, stripLocation(err)
	}
	info, err := file.Stat()
	if err != nil || time.Since(info.ModTime()).Abs() < timeGranularity {
		return file, fileFingerprint{}, nil //nolint:nilerr // An unknown fingerprint only causes another read.
	}
	return file, fileFingerprint{Modified: info.ModTime().UTC().Format(time.RFC3339Nano), Size: info.Size()}, nil
}

func (f dirSource) probeArchive(context.Context) (fileFingerprint, error) {
	file, s, err := f.openFile(archiveName)
	if err == nil {
		f.closeArchive(file)
	}
	return s, err
}

func (f dirSource) readFile(_ context.Context, name string, known fileFingerprint, limit int64) ([]byte, fileFingerprint, error) {
	file, s, err := f.openFile(name)
	if err != nil {
		return nil, s, err
	}
	defer f.closeArchive(file)
	if s.isUnchanged(known) {
		return nil, s, errNotModified
	}
	data, err := io.ReadAll(io.LimitReader(file, limit+1))
	if int64(len(data)) > limit {
		return nil, s, errTooLarge
	}
	return data, s, err
}

func (f dirSource) openArchive(context.Context, func(done, total int64)) (*os.File, fileFingerprint, error) {
	return f.openFile(archiveName)
}

func (dirSource) closeArchive(file *os.File) { _ = file.Close() }

type httpDoer = interface {
	Do(*http.Request) (*http.Response, error)
}

type httpSource struct {
	root   *url.URL
	client httpDoer
}

// statusError is an unexpected HTTP status code.
type statusError int

func (e statusError) Error() string {
	return fmt.Sprintf("HTTP %d %s", int(e), http.StatusText(int(e)))
}

// Is also treats 403 as fs.ErrNotExist, because a bucket that denies listing returns it for a missing object.
func (e statusError) Is(target error) bool {
	return target == fs.ErrNotExist && (e == http.StatusNotFound || e == http.StatusGone || e == http.StatusForbidden)
}

func (s httpSource) getLocation(name string) string {
	u := s.root.JoinPath(name)
	u.User, u.RawQuery = nil, ""
	return u.String()
}

func (s httpSource) probeArchive(ctx context.Context) (fileFingerprint, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, probeTimeout, fmt.Errorf("no response within %s", probeTimeout))
	defer cancel()
	fingerprint, err := s.fetchFile(ctx, fileRequest{method: http.MethodHead, name: archiveName, limit: maxArchiveSize, destination: io.Discard})
	if _, hasResponse := errors.AsType[statusError](err); hasResponse {
		return fileFingerprint{}, nil // Some servers do not support HEAD. The download reports a real failure.
	}
	return fingerprint, err
}

func (s httpSource) readFile(ctx context.Context, name string, known fileFingerprint, limit int64) ([]byte, fileFingerprint, error) {
	var body bytes.Buffer
	fingerprint, err := s.fetchFile(ctx, fileRequest{method: http.MethodGet, name: name, known: known, limit: limit, destination: &body})
	return body.Bytes(), fingerprint, err
}

func (s httpSource) openArchive(ctx context.Context, progress func(done, total int64)) (*os.File, fileFingerprint, error) {
	file, err := os.CreateTemp("", "offing-osv-*.zip")
	if err != nil {
		// Do not wrap err: a missing temporary directory must not match fs.ErrNotExist, which means a missing export.
		return nil, fileFingerprint{}, errors.New("cannot create a temporary file (check TMPDIR): " + err.Error())
	}
	// Where the OS allows it, unlink the open file now, so that a crash leaves no file behind.
	_ = os.Remove(file.Name())
	fingerprint, err := s.fetchFile(ctx, fileRequest{method: http.MethodGet, name: archiveName, limit: maxArchiveSize, destination: file, progress: progress})
	if err != nil {
		s.closeArchive(file)
		return nil, fileFingerprint{}, err
	}
	return file, fingerprint, nil
}

func (httpSource) closeArchive(file *os.File) {
	_ = file.Close()
	_ = os.Remove(file.Name())
}

type fileRequest struct {
	method, name string
	known        fileFingerprint
	limit        int64
	destination  io.Writer
	progress     func(done, total int64) // may be nil
}

// fetchFile copies a file to r.destination, and verifies its length and checksum.
func (s httpSource) fetchFile(ctx context.Context, r fileRequest) (fileFingerprint, error) {
	req, err := http.NewRequestWithContext(ctx, r.method, s.root.JoinPath(r.name).String(), nil)
	if err != nil {
		return fileFingerprint{}, stripLocation(err)
	}
	// The export is public, so intermediate caches may otherwise serve it for an hour.
	req.Header.Set("Cache-Control", "no-cache")
	if r.known.ETag != "" {
		req.Header.Set("If-None-Match", r.known.ETag)
	} else if r.known.Modified != "" {
		req.Header.Set("If-Modified-Since", r.known.Modified)
	}
	resp, err := httpx.IdleTimeoutTransport{Next: httpx.RoundTripperFunc(s.client.Do), Timeout: idleTimeout}.RoundTrip(req)
	if err != nil {
		return fileFingerprint{}, stripLocation(err)
	}
	defer func() { _ = resp.Body.Close() }()
	switch {
	case resp.StatusCode == http.StatusNotModified && r.known != fileFingerprint{}:
		return r.known, errNotModified
	case resp.StatusCode != http.StatusOK:
		return fileFingerprint{}, statusError(resp.StatusCode)
	case resp.ContentLength > r.limit:
		return fileFingerprint{}, errTooLarge
	case r.method == http.MethodHead:
		return getFingerprint(resp.Header), nil
	}

	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	var done int64
	counter := onWrite(func(n int) {
		if done += int64(n); r.progress != nil && resp.ContentLength > 0 {
			r.progress(done, resp.ContentLength)
		}
	})
	if _, err := io.Copy(io.MultiWriter(r.destination, sum, counter), io.LimitReader(resp.Body, r.limit+1)); err != nil {
		return fileFingerprint{}, fmt.Errorf("%w: %w", errCorrupt, err)
	}
	if done > r.limit {
		return fileFingerprint{}, errTooLarge
	}
	if expected, ok := parseCRC32C(resp); ok && expected != sum.Sum32() {
		return fileFingerprint{}, fmt.Errorf("%w: its CRC32C is %08x, and X-Goog-Hash says %08x", errCorrupt, sum.Sum32(), expected)
	}
	return getFingerprint(resp.Header), nil
}

func getFingerprint(h http.Header) fileFingerprint {
	modified, errModified := http.ParseTime(h.Get("Last-Modified"))
	now, errNow := http.ParseTime(h.Get("Date"))
	// File servers derive the ETag from the modification time, so it is equally unreliable.
	if errModified == nil && errNow == nil && now.Sub(modified).Abs() < timeGranularity {
		return fileFingerprint{}
	}
	return fileFingerprint{ETag: h.Get("ETag"), Modified: h.Get("Last-Modified")}
}

// parseCRC32C returns the checksum in Cloud Storage's X-Goog-Hash header. It covers the stored bytes, so it does not
// apply to an object that was decompressed in transit.
func parseCRC32C(resp *http.Response) (uint32, bool) {
	if resp.Header.Get("X-Goog-Stored-Content-Encoding") == "gzip" {
		return 0, false
	}
	for part := range strings.SplitSeq(strings.Join(resp.Header.Values("X-Goog-Hash"), ","), ",") {
		if encoded, ok := strings.CutPrefix(strings.TrimSpace(part), "crc32c="); ok {
			if sum, err := base64.StdEncoding.DecodeString(encoded); err == nil && len(sum) == crc32.Size {
				return binary.BigEndian.Uint32(sum), true
			}
		}
	}
	return 0, false
}

// stripLocation removes the path or URL from err. Callers add a location that has no credentials.
func stripLocation(err error) error {
	if e, ok := errors.AsType[*url.Error](err); ok {
		return e.Err
	}
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		return e.Err
	}
	return err
}

type onWrite func(n int)

func (f onWrite) Write(p []byte) (int, error) {
	f(len(p))
	return len(p), nil
}
