package mirror_test

import (
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"offing/internal/testutil/fake"
)

// listStoredFiles returns the paths of the store's files under prefix.
func (f *fixture) listStoredFiles(prefix string) (paths []string) {
	_ = filepath.WalkDir(filepath.Join(f.Storage, prefix), func(path string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() {
			paths = append(paths, path)
		}
		return nil
	})
	return paths
}

func TestServeFile_CorruptContentIsNeitherStoredNorCompleted(t *testing.T) {
	for name, fault := range map[string]fake.Fault{"truncated": fake.TruncateBody, "corrupt": fake.CorruptBody} {
		for _, size := range []int{20 << 10, 3 << 20} {
			t.Run(fmt.Sprint(name, size), func(t *testing.T) {
				f := newFixture(t)
				f.publishLargeVersion("1.1.0", size)
				f.Start("")
				removeFault := f.upstream.InjectFault("/lib/-/", fault)
				resp := f.Get(formatTarballPath("1.1.0"))
				aborted := size > 1<<20 && resp.Err != nil && len(resp.Body) < size
				if resp.Status != http.StatusBadGateway && !aborted {
					t.Errorf("got %d with %d bytes, %v", resp.Status, len(resp.Body), resp.Err)
				}
				if resp := f.Get(formatTarballPath("1.1.0"), "Range", "bytes=0-99"); resp.Status != http.StatusBadGateway {
					t.Errorf("a range of an unverified file got %d", resp.Status)
				}
				if blobs := f.listStoredFiles("blobs"); len(blobs) > 0 {
					t.Errorf("stored %v", blobs)
				}
				removeFault()
				f.assertServed("1.1.0")
			})
		}
	}
}

func TestServeFile_ConcurrentClientsShareOneFetch(t *testing.T) {
	f := newFixture(t)
	content := f.publishLargeVersion("1.1.0", 3<<20)
	finish := make(chan struct{})
	f.upstream.InjectFault("/lib/-/", func(rw http.ResponseWriter, r *http.Request, next http.Handler) {
		recorder := httptest.NewRecorder()
		next.ServeHTTP(recorder, r)
		rw.Header().Set("Content-Length", fmt.Sprint(recorder.Body.Len()))
		_, _ = rw.Write(recorder.Body.Next(2 << 20))
		<-finish
		_, _ = rw.Write(recorder.Body.Bytes())
	})
	f.Start("")

	// Every client receives its first bytes before upstream finishes the response.
	bodies := make([]io.ReadCloser, 30)
	var wg sync.WaitGroup
	for i := range bodies {
		wg.Go(func() {
			resp, err := http.Get(f.URL + formatTarballPath("1.1.0"))
			if err != nil {
				t.Error(err)
				return
			}
			bodies[i] = resp.Body
			if _, err := io.CopyN(io.Discard, resp.Body, 1000); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if t.Failed() {
		t.FailNow()
	}
	bodies[0].Close()
	close(finish)
	for _, body := range bodies[1:] {
		if remainder, err := io.ReadAll(body); err != nil || !bytes.Equal(remainder, content[1000:]) {
			t.Errorf("got %d bytes, %v", len(remainder), err)
		}
		body.Close()
	}
	if all, files := f.upstream.CountRequests("/lib"), f.upstream.CountRequests("/lib/-/"); all != 2 || files != 1 {
		t.Errorf("%d requests went upstream, %d of them for the file; expected one for it and one for its index", all, files)
	}
}

func TestServeFile_WarmDownloadParsesNoIndex(t *testing.T) {
	f := newStartedFixture(t)
	f.assertListed("1.0.0")
	f.Restart()
	requestCount := f.upstream.CountRequests("/")
	for range 500 {
		f.assertServed("1.0.0")
	}
	if parses := f.GetMetric("offing_index_parses_total"); parses != 0 || f.upstream.CountRequests("/") != requestCount {
		t.Errorf("%v parses, %d upstream requests", parses, f.upstream.CountRequests("/")-requestCount)
	}
}

func TestServeFile_UnknownFileRefreshesRecord(t *testing.T) {
	f := newStartedFixture(t)
	f.assertListed("1.0.0")
	f.publishVersion("2.0.0", 0)
	f.assertDenied("2.0.0", "held")
}

func TestServeFile_PinsFirstDigest(t *testing.T) {
	f := newFixture(t)
	release := f.newRelease("1.0.0", 30*day)
	release.NoDigest = true
	f.npm.PublishReleases(release)
	f.Start("")
	f.assertServed("1.0.0")

	f.Stop()
	if err := os.RemoveAll(filepath.Join(f.Storage, "blobs")); err != nil {
		t.Fatal(err)
	}
	release.Payload = []byte("something else")
	f.npm.PublishReleases(release)
	f.Start("")
	f.AdvanceClock(2 * time.Hour)
	f.assertResponse(formatTarballPath("1.0.0"), http.StatusBadGateway, "sha256:")
}

func TestStore_CorruptObjectIsRepaired(t *testing.T) {
	for _, suffix := range []string{".index", ".table", ""} {
		t.Run("corrupt"+suffix, func(t *testing.T) {
			f := newFixture(t)
			f.publishLargeVersion("1.1.0", 2<<20)
			f.Start("")
			f.assertListed("1.0.0", "1.1.0")
			f.Stop()
			corruptedCount := 0
			for _, path := range append(f.listStoredFiles("blobs"), f.listStoredFiles("packages")...) {
				if data, err := os.ReadFile(path); err == nil && strings.HasSuffix(path, suffix) {
					data[len(data)/2] ^= 1
					if os.WriteFile(path, data, 0o600) == nil {
						corruptedCount++
					}
				}
			}
			if corruptedCount == 0 {
				t.Fatal("nothing was stored")
			}
			f.Start("")
			f.assertListed("1.0.0", "1.1.0")
		})
	}
}

func TestLimits_ErrorNamesConfigurationKey(t *testing.T) {
	f := newFixture(t)
	f.publishLargeVersion("1.1.0", 200<<10)
	oversized := f.newRelease("1.0.0", 30*day)
	oversized.Name, oversized.Deprecated = "bomb", strings.Repeat("x", 1<<20)
	f.npm.PublishReleases(oversized)
	f.Start("[limits]\nfile = '100KiB'\nindex = '100KiB'")
	f.assertResponse(formatTarballPath("1.1.0"), http.StatusBadGateway, "limits.file")
	f.assertResponse("/npm/bomb", http.StatusBadGateway, "limits.index")
}

func TestServeFile_HeadFetchesNothing(t *testing.T) {
	f := newFixture(t)
	content := f.publishLargeVersion("1.1.0", 2<<20)
	f.Start("")
	head, _ := http.NewRequest(http.MethodHead, formatTarballPath("1.1.0"), nil)
	for range 10 {
		if resp := f.Do(head); resp.Status != http.StatusOK || resp.Header.Get("Content-Length") != "" || resp.Header.Get("Accept-Ranges") != "" {
			t.Fatalf("status %d, header %v; expected 200 with neither a length nor ranges", resp.Status, resp.Header)
		}
	}
	f.Restart()
	if count, blobs := f.upstream.CountRequests("/lib/-/"), f.listStoredFiles("blobs"); count > 0 || len(blobs) > 0 {
		t.Errorf("%d file requests went upstream, and %v were stored", count, blobs)
	}
	f.assertServed("1.1.0")
	if resp := f.Do(head); resp.Header.Get("Content-Length") != fmt.Sprint(len(content)) || resp.Header.Get("Accept-Ranges") != "bytes" {
		t.Errorf("header %v, expected the length and ranges of the stored file", resp.Header)
	}
}

func TestServeFile_RevalidatesStaleRecordFirst(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("1.1.0", 20*day)
	f.publishVersion("1.2.0", 20*day)
	f.Start(`refresh = "1m"`)
	f.assertListed("1.0.0", "1.1.0", "1.2.0")

	f.npm.RemoveVersion("lib", "1.1.0")
	f.AdvanceClock(10 * time.Minute)
	f.assertDenied("1.1.0", "removed upstream")

	f.npm.RemoveVersion("lib", "1.2.0")
	f.AdvanceClock(10 * time.Minute)
	f.assertResponse("/api/v1/explain?package=npm:lib@1.2.0", http.StatusOK, "removed upstream")

	f.upstream.InjectFault("/", fake.StallResponse)
	f.AdvanceClock(10 * time.Minute)
	f.assertServed("1.0.0")
	f.assertServed("1.0.0")
	if count := f.GetMetric("offing_vain_waits_total", `for="upstream"`); count != 1 {
		t.Errorf("%v downloads waited for the stalled upstream, expected 1", count)
	}
}

func TestServeFile_LongRateLimitIsAFailureOfFilesOnly(t *testing.T) {
	f := newStartedFixture(t)
	f.upstream.InjectFault("/lib/-/", fake.RespondWithRetryAfter(http.StatusTooManyRequests, 300))
	f.assertResponse(formatTarballPath("1.0.0"), http.StatusServiceUnavailable, "rate limiting")
	if count := f.GetMetric("offing_failures", `kind="upstream_rate_limited"`); count != 1 {
		t.Errorf("%v active failures, expected 1", count)
	}
	f.assertResponse("/npm/unpublished", http.StatusNotFound)
}
