package mirror_test

import (
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	"offing/internal/testutil/osvtest"
)

func (f *fixture) assertParseAndRenderCounts(parses, renders float64) {
	f.t.Helper()
	if p, r := f.GetMetric("offing_index_parses_total"), f.GetMetric("offing_index_renders_total"); p != parses || r != renders {
		f.t.Fatalf("%v parses and %v renders, expected %v and %v", p, r, parses, renders)
	}
}

func TestServeIndex_ParsesOnceAndRendersOncePerChange(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("1.1.0", 20*day)
	f.publishVersion("2.0.0", day)
	other := f.newRelease("1.0.0", 30*day)
	other.Name = "other"
	f.npm.PublishReleases(other)
	f.Start("")
	requestBothIndexes := func() {
		f.listVersions("lib")
		f.listVersions("other")
	}
	var wg sync.WaitGroup
	for range 100 {
		wg.Go(func() { f.Get("/npm/lib") })
	}
	wg.Wait()
	if n := f.upstream.CountRequests("/lib"); n != 1 {
		t.Errorf("concurrent clients caused %d upstream requests", n)
	}
	requestBothIndexes()
	f.assertParseAndRenderCounts(2, 2)

	f.AdvanceClock(2 * time.Hour) // Upstream responds with 304.
	requestBothIndexes()
	f.assertParseAndRenderCounts(2, 2)

	f.OSV.AddRecords(osvtest.NewMalware("MAL-2027-1", "npm", "lib", "1.1.0"))
	f.SyncOSV()
	requestBothIndexes()
	f.assertParseAndRenderCounts(2, 3)

	f.AdvanceClock(7 * day)
	requestBothIndexes()
	f.assertParseAndRenderCounts(2, 4)
}

func TestServeIndex_ETagFollowsFilteredBody(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("2.0.0", day)
	f.Start("")
	for _, encoding := range []string{"gzip", "gzip;q=0"} {
		first := f.Get("/npm/lib", "Accept-Encoding", encoding)
		if compressed := first.Header.Get("Content-Encoding") == "gzip"; compressed != (encoding == "gzip") {
			t.Errorf("%s: compressed is %v", encoding, compressed)
		}
		if revalidated := f.Get("/npm/lib", "Accept-Encoding", encoding, "If-None-Match", first.Header.Get("Etag")); revalidated.Status != http.StatusNotModified {
			t.Errorf("%s: got %d for an unchanged index", encoding, revalidated.Status)
		}
	}
	etag := f.Get("/npm/lib").Header.Get("Etag")
	f.AdvanceClock(7 * day)
	if resp := f.Get("/npm/lib", "If-None-Match", etag); resp.Status != http.StatusOK {
		t.Errorf("got %d after a version reached the minimum age", resp.Status)
	}
}

func TestServeIndex_EvictedPackageIsReadFromStore(t *testing.T) {
	f := newFixture(t)
	const packages = 30
	for i := range packages {
		for _, age := range []time.Duration{30 * day, day} {
			release := f.newRelease(fmt.Sprintf("%d.0.0", 100-age/day), age)
			release.Name = fmt.Sprint("p", i)
			f.npm.PublishReleases(release)
		}
	}
	f.Start("limits.memory = '8KiB'")
	for range 2 {
		for i := range packages {
			if actual := f.listVersions(fmt.Sprint("p", i)); len(actual) != 1 || actual[0] != "70.0.0" {
				t.Fatalf("p%d lists %v", i, actual)
			}
		}
	}
	if requestCount, parses := f.upstream.CountRequests("/p"), f.GetMetric("offing_index_parses_total"); requestCount != packages || parses <= packages {
		t.Errorf("%d upstream requests and %v parses", requestCount, parses)
	}
}
