package storage_test

import (
	"context"
	"encoding/pem"
	"fmt"
	"io"
	"io/fs"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"offing/internal/testutil/s3test"
	"offing/internal/testutil/wait"
	"offing/storage"
	"offing/storage/s3"
)

// faultProxy is a reverse proxy for the S3 server. Its hook may modify a request, or write the response and return
// true.
type faultProxy struct {
	*httptest.Server
	hook     atomic.Pointer[requestHook]
	requests atomic.Int64
}

type requestHook func(http.ResponseWriter, *http.Request) bool

func (p *faultProxy) setHook(h requestHook) { p.hook.Store(&h) }

func forwardRequest(http.ResponseWriter, *http.Request) bool { return false }

func writeS3Error(w http.ResponseWriter, status int, code string) bool {
	w.WriteHeader(status)
	fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", code)
	return true
}

func respondUnavailable(w http.ResponseWriter, _ *http.Request) bool {
	return writeS3Error(w, http.StatusServiceUnavailable, "ServiceUnavailable")
}

func newFaultProxy(t *testing.T, opts *storage.Options, start func(http.Handler) *httptest.Server) *faultProxy {
	proxy := httputil.NewSingleHostReverseProxy(must(url.Parse(opts.Endpoint)))
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	f := &faultProxy{}
	f.setHook(forwardRequest)
	f.Server = start(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		f.requests.Add(1)
		if r.URL.Query().Has("x-id") { // Some S3 implementations reject this parameter.
			writeS3Error(w, http.StatusBadRequest, "InvalidArgument")
		} else if !(*f.hook.Load())(w, r) {
			proxy.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(f.Close)
	opts.Endpoint = f.URL
	return f
}

func TestS3(t *testing.T) {
	bucket := s3test.New(t)
	s3test.Setenv(t)
	var stores atomic.Int64
	newOptions := func(*testing.T) storage.Options {
		return storage.Options{Location: fmt.Sprintf("%s/team/%d/", bucket.Location, stores.Add(1)), Endpoint: bucket.Endpoint}
	}
	runConformance(t, newOptions)
	for name, test := range map[string]func(*testing.T, storage.Options){
		"ChecksumHeadersRejected": testRejectsChecksums, "AcceptEncodingRewritten": testAltersAcceptEncoding,
		"ExtraCAsAndProxy": testTransport, "OpenFailure": testOpenFailure,
		"SharedDownload": testSharedDownload, "TruncatedDownload": testTruncatedDownload,
		"Outage": testOutage, "Eviction": testEviction, "Repair": testRepair,
		"CommitDuringLoad": testCommitDuringLoad,
	} {
		t.Run(name, func(t *testing.T) { test(t, newOptions(t)) })
	}
	t.Run("NoPrefix", func(t *testing.T) {
		s := openStore(t, storage.Options{Location: bucket.NewBucket(t).Location, Endpoint: bucket.Endpoint})
		assertKeys(t, s.Objects, "blobs/", getBlobKey(storeBlob(t, s, "top")))
	})
}

// The test uses TLS, because the SDK sends checksums as trailers only over TLS.
func testRejectsChecksums(t *testing.T, opts storage.Options) {
	proxy := newFaultProxy(t, &opts, httptest.NewTLSServer)
	opts.HTTPClient = proxy.Client()
	var parts atomic.Int64
	proxy.setHook(func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Query().Has("partNumber") {
			parts.Add(1)
			var memory runtime.MemStats
			runtime.GC()
			if runtime.ReadMemStats(&memory); memory.HeapAlloc > 16<<20 {
				t.Errorf("%d bytes of memory are in use while a part is sent", memory.HeapAlloc)
			}
		}
		headers := strings.ToLower(fmt.Sprint(r.Header))
		for _, substring := range []string{"checksum", "trailer", "aws-chunked", "streaming-"} {
			if strings.Contains(headers, substring) {
				t.Errorf("the headers of a %s request contain %q", r.Method, substring)
				return writeS3Error(w, http.StatusNotImplemented, "NotImplemented")
			}
		}
		return false
	})
	s, other := openStore(t, opts), openStore(t, opts)
	for _, size := range []int64{1000, 200e6} {
		upload := must(s.Blobs.CreateUpload(""))
		must(io.CopyN(upload, rand.NewChaCha8([32]byte{}), size))
		d := must(upload.Commit())
		assertNoError(t, upload.Close())
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
		assertNoError(t, s.WaitForUploads(ctx))
		cancel()
		file, actual, err := other.Blobs.Open(t.Context(), d)
		assertNoError(t, err)
		file.Close()
		if actual != size {
			t.Errorf("uploaded %d bytes, downloaded %d", size, actual)
		}
	}
	if parts.Load() < 2 {
		t.Error("the large file was not sent in parts")
	}
}

func testAltersAcceptEncoding(t *testing.T, opts storage.Options) {
	proxy := newFaultProxy(t, &opts, httptest.NewServer)
	alter := func(header string) {
		proxy.setHook(func(_ http.ResponseWriter, r *http.Request) bool {
			r.Header.Set(header, "identity,gzip(gfe)")
			return false
		})
	}
	alter("Accept-Encoding")
	s := openStore(t, opts)
	assertNoError(t, storage.WriteAll(t.Context(), s.Objects, "a/b", []byte("c")))
	must(storage.ReadAll(t.Context(), s.Objects, "a/b"))
	assertKeys(t, s.Objects, "a/", "a/b")

	alter("Amz-Sdk-Request") // Control case: the server rejects a change to a signed header.
	_, err := storage.ReadAll(t.Context(), s.Objects, "a/b")
	assertError(t, err, storage.ErrUnavailable, "SignatureDoesNotMatch")
}

func testTransport(t *testing.T, opts storage.Options) {
	proxied := opts
	proxy := newFaultProxy(t, &proxied, httptest.NewServer)
	proxied.Endpoint = "http://s3.test"
	proxied.HTTPClient = &http.Client{Transport: &http.Transport{Proxy: http.ProxyURL(must(url.Parse(proxy.URL)))}}
	openStore(t, proxied)

	f := newFaultProxy(t, &opts, httptest.NewTLSServer)
	opts.HTTPClient = &http.Client{Transport: &http.Transport{}}
	_, err := s3.OpenStore(t.Context(), opts)
	assertError(t, err, storage.ErrUnavailable, fmt.Sprintf("issued by %q", f.Certificate().Issuer))
	bundle := filepath.Join(t.TempDir(), "ca.pem")
	assertNoError(t, os.WriteFile(bundle, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: f.Certificate().Raw}), 0o600))
	t.Setenv("AWS_CA_BUNDLE", bundle)
	openStore(t, opts)
}

func testOpenFailure(t *testing.T, opts storage.Options) {
	opts.CacheDir = t.TempDir()
	proxy := newFaultProxy(t, &opts, httptest.NewServer)
	for step, request := range map[string]string{"write": "PUT /", "read": "GET /", "list": "list-type", "delete": "DELETE /"} {
		proxy.setHook(func(w http.ResponseWriter, r *http.Request) bool {
			return strings.Contains(r.Method+" "+r.RequestURI, request) && writeS3Error(w, http.StatusForbidden, "AccessDenied")
		})
		_, err := s3.OpenStore(t.Context(), opts)
		assertError(t, err, storage.ErrUnavailable, "cannot "+step)
	}
	proxy.setHook(forwardRequest)

	recorded := opts
	recorded.StateDir = t.TempDir()
	existing := openStore(t, recorded)
	proxy.setHook(func(w http.ResponseWriter, r *http.Request) bool {
		return r.Method == http.MethodPut && writeS3Error(w, http.StatusForbidden, "QuotaExceeded")
	})
	assertError(t, openStore(t, recorded).Err(), storage.ErrUnavailable, "QuotaExceeded")
	proxy.setHook(forwardRequest)
	assertNoError(t, existing.Objects.Delete(t.Context(), storage.FormatKey))
	_, err := s3.OpenStore(t.Context(), recorded)
	assertError(t, err, storage.ErrWrongStore, existing.ID)

	_, err = s3.OpenStore(t.Context(), storage.Options{Location: "s3://absent/prefix", Endpoint: opts.Endpoint})
	assertError(t, err, storage.ErrUnavailable, `the bucket "absent" does not exist`)
	_, err = s3.OpenStore(t.Context(), storage.Options{Location: opts.Location, Endpoint: "127.0.0.1:1"})
	assertError(t, err, nil, "must be a URL")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "wrong")
	_, err = s3.OpenStore(t.Context(), opts)
	assertError(t, err, storage.ErrUnavailable, "rejected the credentials")
}

func testSharedDownload(t *testing.T, opts storage.Options) {
	d := storeBlob(t, openStore(t, opts), "popular")
	proxy := newFaultProxy(t, &opts, httptest.NewServer)
	s := openStore(t, opts)
	proxy.requests.Store(0)
	first, cancelFirst := context.WithCancel(t.Context())
	release := make(chan struct{})
	proxy.setHook(func(http.ResponseWriter, *http.Request) bool {
		cancelFirst()
		<-release
		return false
	})
	_, _, err := s.Blobs.Open(first, d)
	var wg sync.WaitGroup
	for range 100 {
		wg.Go(func() { assertBlob(t, s, "popular") })
	}
	close(release)
	wg.Wait()
	assertError(t, err, context.Canceled)
	for range 500 {
		assertBlob(t, s, "popular")
		s.Blobs.RecordUse(d)
	}
	if n := proxy.requests.Load(); n != 1 {
		t.Fatalf("%d requests to S3, expected 1", n)
	}
}

func testCommitDuringLoad(t *testing.T, opts storage.Options) {
	proxy := newFaultProxy(t, &opts, httptest.NewServer)
	s := openStore(t, opts)
	arrived := make(chan struct{})
	proxy.setHook(func(w http.ResponseWriter, r *http.Request) bool {
		if r.Method != http.MethodGet || !strings.Contains(r.URL.Path, "blobs/") {
			return false
		}
		close(arrived)
		<-t.Context().Done()
		return writeS3Error(w, http.StatusNotFound, "NoSuchKey")
	})
	go func() { _, _, _ = s.Blobs.Open(t.Context(), computeDigest("late")) }()
	<-arrived
	commitBlob(t, s, "late")
	assertBlob(t, s, "late")
}

func testTruncatedDownload(t *testing.T, opts storage.Options) {
	d := storeBlob(t, openStore(t, opts), "complete")
	proxy := newFaultProxy(t, &opts, httptest.NewServer)
	s := openStore(t, opts)
	proxy.setHook(func(w http.ResponseWriter, r *http.Request) bool {
		if r.Method != http.MethodGet || !strings.Contains(r.URL.Path, "blobs/") {
			return false
		}
		w.Header().Set("Content-Length", "8")
		fmt.Fprint(w, "comp")
		return true
	})
	assertError(t, getOpenError(t, s, d), storage.ErrUnavailable)
	proxy.setHook(forwardRequest)
	assertBlob(t, s, "complete")
}

func testOutage(t *testing.T, opts storage.Options) {
	ctx := t.Context()
	other := openStore(t, opts)
	proxy := newFaultProxy(t, &opts, httptest.NewServer)
	opts.CacheDir, opts.CacheSize = t.TempDir(), 10
	s := openStore(t, opts)
	assertNoError(t, storage.WriteAll(ctx, s.Immutable, "p/put", []byte("1")))
	assertNoError(t, storage.WriteAll(ctx, other.Immutable, "p/read", []byte("2")))
	must(storage.ReadAll(ctx, s.Immutable, "p/read"))

	proxy.setHook(respondUnavailable)
	assertKeys(t, s.Immutable, "p/", "p/put", "p/read")
	must(storage.ReadAll(ctx, s.Immutable, "p/read"))
	assertError(t, s.Err(), storage.ErrUnavailable)
	_, err := s.Immutable.List(ctx, "q/")
	assertError(t, err, storage.ErrUnavailable)
	proxy.setHook(func(w http.ResponseWriter, r *http.Request) bool {
		if r.Method != http.MethodHead {
			t.Errorf("%s %s was sent during a known outage", r.Method, r.URL)
		}
		return respondUnavailable(w, r)
	})
	assertError(t, storage.WriteAll(ctx, s.Immutable, "p/lost", nil), storage.ErrUnavailable)
	assertError(t, getOpenError(t, s, computeDigest("unknown")), storage.ErrUnavailable)
	contents := []string{"pending and over the limit", "pending too"}
	for _, content := range contents {
		commitBlob(t, s, content)
	}
	for _, content := range contents {
		assertBlob(t, s, content)
	}
	canceledCtx, cancel := context.WithCancel(ctx)
	cancel()
	assertError(t, s.Close(canceledCtx), storage.ErrUnavailable, "pending: 2")

	proxy.setHook(forwardRequest)
	s = openStore(t, opts)
	assertNoError(t, s.WaitForUploads(ctx))
	assertCachedBlobs(t, s)

	proxy.setHook(respondUnavailable)
	commitBlob(t, s, "retried")
	wait.UntilTrue(t, "the upload fails", func() bool { return s.Err() != nil })
	proxy.setHook(forwardRequest)
	wait.UntilTrue(t, "the store is healthy", func() bool { return s.Err() == nil })
	assertNoError(t, s.Close(ctx))
	for _, content := range append(contents, "retried") {
		assertBlob(t, other, content)
	}
}

// assertCachedBlobs checks that the local cache has exactly the blobs with the given contents.
func assertCachedBlobs(t *testing.T, s *testStore, contents ...string) {
	t.Helper()
	var expected []string
	for _, content := range contents {
		expected = append(expected, s.getLocalPath(getBlobKey(computeDigest(content))))
	}
	slices.Sort(expected)
	if actual := must(filepath.Glob(s.getLocalPath("blobs/*/*/*"))); !slices.Equal(actual, expected) {
		t.Fatalf("the cache contains %q, expected %q", actual, expected)
	}
}

func testEviction(t *testing.T, opts storage.Options) {
	opts.CacheDir, opts.CacheSize = t.TempDir(), 12
	s := openStore(t, opts)
	a := storeBlob(t, s, "aaaa")
	storeBlob(t, s, "bbbb")
	storeBlob(t, s, "cccc")
	s.Blobs.RecordUse(a)
	assertNoError(t, s.Close(t.Context()))
	s = openStore(t, opts)
	storeBlob(t, s, "dddd")
	assertCachedBlobs(t, s, "aaaa", "cccc", "dddd")
	assertBlob(t, s, "bbbb")
	assertCachedBlobs(t, s, "aaaa", "dddd", "bbbb")
	storeBlob(t, s, "larger than the whole cache")
	assertBlob(t, s, "larger than the whole cache")
	assertCachedBlobs(t, s, "aaaa", "dddd", "bbbb")

	assertNoError(t, os.RemoveAll(s.getLocalPath("")))
	assertBlob(t, s, "aaaa")
	opts.Location += "other"
	assertError(t, getOpenError(t, openStore(t, opts), a), fs.ErrNotExist)
}

func testRepair(t *testing.T, opts storage.Options) {
	s := openStore(t, opts)
	d := storeBlob(t, s, "good")
	corruptLocal := func() error { return os.WriteFile(s.getLocalPath(getBlobKey(d)), []byte("evil"), 0o600) }
	for _, corruption := range []func() error{
		corruptLocal,
		func() error {
			return storage.WriteAll(t.Context(), s.Objects, getBlobKey(d), []byte("evil"))
		},
		func() error { return s.Objects.Delete(t.Context(), getBlobKey(d)) },
	} {
		assertNoError(t, corruption())
		assertCondition(t, s, d, storage.Repaired)
		assertCondition(t, s, d, storage.Intact)
	}
	assertNoError(t, corruptLocal())
	assertBlob(t, s, "good")
}
