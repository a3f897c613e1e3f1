//go:build linux

package fault

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
)

var fullSize = flag.Bool("full", false, "run the large packument and wheel tests at full size")

// startSingleServer starts the binary with a directory store, and with upstream as the registry of every ecosystem.
func startSingleServer(t *testing.T, upstream http.Handler, env ...string) *mirrortest.Process {
	root := newFaultServer(t, upstream, nil).URL + "/"
	return startServer(t, mirrortest.FindFreeAddress(t), append(env, "OFFING_OSV_SOURCE=off",
		"OFFING_NPM_UPSTREAM="+root, "OFFING_PYPI_UPSTREAM="+root+"simple/", "OFFING_CRATES_UPSTREAM="+root+"index/")...)
}

// getPeakRSS returns the peak resident set size of p in MiB.
func getPeakRSS(t *testing.T, p *mirrortest.Process) int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	assertNoError(t, err)
	_, suffix, _ := strings.Cut(string(status), "VmHWM:")
	kib, err := strconv.Atoi(strings.Fields(suffix)[0])
	assertNoError(t, err)
	return kib >> 10
}

func runConcurrently(count int, work func(i int)) {
	var wg sync.WaitGroup
	for i := range count {
		wg.Go(func() { work(i) })
	}
	wg.Wait()
}

func compressGzip(data []byte) []byte {
	var out bytes.Buffer
	w, _ := gzip.NewWriterLevel(&out, gzip.BestSpeed)
	_, _ = w.Write(data)
	w.Close()
	return out.Bytes()
}

func writeJSONResponse(w http.ResponseWriter, encoding string, body []byte) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Encoding", encoding)
	w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	w.Write(body)
}

// fetchDigest returns the SHA-256 of a response body without buffering it.
func fetchDigest(url, encoding string) (string, error) {
	req, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	req.Header.Set("Accept-Encoding", encoding)
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	hash := sha256.New()
	if _, err = io.Copy(hash, resp.Body); resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("unexpected status %s", resp.Status)
	}
	return fmt.Sprintf("%x", hash.Sum(nil)), err
}

// generatePackument returns a packument with 13 KB per version. The last ten versions are quarantined.
func generatePackument(name string, versions int) []byte {
	random := rand.New(rand.NewPCG(1, 1))
	var times []string
	out := fmt.Appendf(nil, `{"name":%q,"dist-tags":{"latest":"1.%d.0"},"versions":{`, name, versions-1)
	for v := range versions {
		start := len(out)
		out = fmt.Appendf(out, `"1.%d.0":{"name":%q,"version":"1.%[1]d.0","dist":{"tarball":"https://npm.test/%[1]d.tgz","shasum":"%040[1]x"},"devDependencies":{`, v, name)
		for d := 0; len(out)-start < 13_320; d++ {
			out = append(strconv.AppendInt(append(out, `"a-dependency-`...), int64(d), 10), `":"^1.`...)
			out = append(strconv.AppendInt(out, random.Int64N(20), 10), `.0",`...)
		}
		out = append(out[:len(out)-1], "}},"...)
		at := time.Now()
		if v < versions-10 {
			at = at.Add(-30 * day)
		}
		times = append(times, fmt.Sprintf(`"1.%d.0":%q`, v, at.UTC().Format(time.RFC3339)))
	}
	return fmt.Appendf(out[:len(out)-1], `},"time":{%s}}`, strings.Join(times, ","))
}

func TestMemory_LargePackument(t *testing.T) {
	versions, limitMiB := 600, 120
	if *fullSize {
		versions, limitMiB = 9000, 600
	}
	raw := generatePackument("huge", versions)
	for encoding, body := range map[string][]byte{"identity": raw, "gzip": compressGzip(raw)} {
		p := startSingleServer(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { writeJSONResponse(w, encoding, body) }))
		encodings, digests, startTime := []string{"gzip", "identity"}, make([]string, 20), time.Now()
		runConcurrently(len(digests), func(i int) {
			var err error
			if digests[i], err = fetchDigest(p.URL+"/npm/huge", encodings[i%2]); err != nil {
				t.Error(err)
			}
		})
		peakMiB := getPeakRSS(t, p)
		t.Logf("%d MB from upstream as %s, 20 clients: %s, peak %d MiB", len(raw)/1e6, encoding, time.Since(startTime).Round(time.Millisecond), peakMiB)
		if peakMiB >= limitMiB {
			t.Errorf("peak RSS exceeds the limit of %d MiB", limitMiB)
		}
		npm := newProtocols()[0]
		for kind := range encodings {
			resp, listed, err := npm.fetchVersions(p.Client, "huge", npm.formats[0], encodings[kind])
			if err != nil || len(listed) != versions-10 {
				t.Errorf("%d versions are listed: %v", len(listed), err)
			}
			expected := fmt.Sprintf("%x", sha256.Sum256(resp.Body))
			for i := kind; i < len(digests); i += 2 {
				if digests[i] != expected {
					t.Errorf("client %d received a different body", i)
				}
			}
		}
		p.Stop()
	}
}

func TestMemory_ConcurrentLargePackuments(t *testing.T) {
	const count = 64
	raw := generatePackument("huge", 600)
	p := startSingleServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		start, suffix := fmt.Sprintf(`{"name":%q,`, r.URL.Path[1:]), raw[len(`{"name":"huge",`):]
		w.Header().Set("Content-Length", strconv.Itoa(len(start)+len(suffix)))
		w.Write([]byte(start))
		w.Write(suffix)
	}), "OFFING_LIMITS_MEMORY=32MiB")
	runConcurrently(count, func(i int) {
		if _, err := fetchDigest(fmt.Sprint(p.URL, "/npm/huge", i), "gzip"); err != nil {
			t.Error(err)
		}
	})
	peakMiB, totalMiB := getPeakRSS(t, p), count*len(raw)>>20
	t.Logf("%d MiB of indexes at once: peak %d MiB", totalMiB, peakMiB)
	if peakMiB >= totalMiB/2 {
		t.Error("peak RSS is at least half of the total size of the indexes")
	}
}

func TestMemory_LargeWheel(t *testing.T) {
	blocks, block := 128, generateArchive(5, 1<<20)[:1<<20]
	if *fullSize {
		blocks = 2048
	}
	write := func(w io.Writer) {
		for range blocks {
			_, _ = w.Write(block)
		}
	}
	hash := sha256.New()
	write(hash)
	const name = "huge-1.0-py3-none-any.whl"
	expected := fmt.Sprintf("%x", hash.Sum(nil))
	p := startSingleServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, name) {
			w.Header().Set("Content-Length", strconv.Itoa(blocks<<20))
			write(w)
			return
		}
		w.Header().Set("Content-Type", fakepypi.JSONType)
		fmt.Fprintf(w, `{"meta":{"api-version":"1.1"},"name":"huge","files":[{"filename":%q,"url":%[1]q,"hashes":{"sha256":%q},"upload-time":"2020-01-01T00:00:00Z"}]}`, name, expected)
	}))
	assertNoError(t, checkResponseStatus(p.Get("/pypi/simple/huge/"), http.StatusOK))
	before, startTime := getPeakRSS(t, p), time.Now()
	for range 2 { // The first iteration fetches from the upstream, and the second reads the store.
		runConcurrently(2, func(int) {
			if actual, err := fetchDigest(p.URL+"/pypi/files/huge/"+name, "identity"); err != nil || actual != expected {
				t.Errorf("digest = %s, error = %v", actual, err)
			}
		})
	}
	added := getPeakRSS(t, p) - before
	t.Logf("four downloads of %d MiB: %s, peak RSS grew by %d MiB", blocks, time.Since(startTime).Round(time.Millisecond), added)
	if added >= 50 {
		t.Error("peak RSS grew by 50 MiB or more")
	}
}

func TestMemory_DecompressionBombsAreRejected(t *testing.T) {
	// Each body decompresses to 4 GiB. The gzip trailer of oversized declares a size above the limit, and that of
	// understated declares 1 MiB.
	understated := bytes.Repeat(compressGzip(bytes.Repeat([]byte(" "), 1<<20)), 4096)
	oversized := append(bytes.Clone(understated[:len(understated)-4]), 0xff, 0xff, 0xff, 0xff)
	p := startSingleServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, "oversized") {
			writeJSONResponse(w, "gzip", oversized)
		} else {
			writeJSONResponse(w, "gzip", understated)
		}
	}))
	protocols, startTime := newProtocols(), time.Now()
	runConcurrently(6, func(i int) {
		path := protocols[i%3].getIndexPath([]string{"understated", "oversized"}[i%2])
		if resp := p.Get(path); resp.Status != http.StatusBadGateway || !strings.Contains(resp.ReasonPhrase, "limits.index") {
			t.Errorf("%s: %d %s", path, resp.Status, resp.ReasonPhrase)
		}
	})
	peakMiB := getPeakRSS(t, p)
	t.Logf("six concurrent decompression bombs: %s, peak %d MiB", time.Since(startTime).Round(time.Millisecond), peakMiB)
	if peakMiB > 128 {
		t.Error("peak RSS exceeds 128 MiB, so a body was decompressed into memory")
	}
}

func TestLoad_TwoThousandConnections(t *testing.T) {
	npm := newProtocols()[0]
	npm.publish("lib", "1.0.0", time.Now().Add(-30*day), libBytes)
	unblock := make(chan struct{})
	release := sync.OnceFunc(func() { close(unblock) })
	p := startSingleServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		<-unblock
		npm.upstream.ServeHTTP(w, r)
	}))
	defer release()
	path, conns := npm.getFilePath("lib", "1.0.0"), make([]net.Conn, 2000)
	for i := range conns {
		conns[i] = sendRawRequests(t, p.Client, path, 3)
	}
	waitForMetric(t, p.Client, "offing_http_requests_in_flight", float64(len(conns)+1))
	release()
	for _, conn := range conns {
		for in, i := bufio.NewReader(conn), 0; i < 3; i++ {
			resp, err := http.ReadResponse(in, nil)
			assertNoError(t, err)
			body, err := io.ReadAll(resp.Body)
			assertNoError(t, checkResponseBody(mirrortest.Response{Status: resp.StatusCode, Body: body, Err: err}, libBytes))
		}
	}
	t.Logf("peak %d MiB", getPeakRSS(t, p))
}
