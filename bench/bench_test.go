package main

import (
	"bytes"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

func newTestBenchmark(t *testing.T, seed uint64) *benchmark {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	t.Setenv("HOME", t.TempDir())
	t.Setenv("LocalAppData", t.TempDir())
	b, err := newBenchmark(t.Context(), options{seed: seed, upstreamAddress: "127.0.0.1:0"})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(b.Close)
	b.now = time.Date(2026, 6, 1, 0, 0, 0, 0, time.UTC)
	return b
}

func publishAndFetchIndex(t *testing.T, b *benchmark, s packageSpec) (*testPackage, *httpResponse) {
	t.Helper()
	p, err := b.publishNewPackage(s)
	if err != nil {
		t.Fatal(err)
	}
	response, err := b.sendRequest(b.origin.asServer().newIndexRequest(p))
	if err != nil {
		t.Fatal(err)
	}
	return p, response
}

func TestPublishNewPackage_IsDeterministicForSeed(t *testing.T) {
	for _, s := range []packageSpec{npm10KB, {ecosystem: pypi, versionCount: 6}, crates300} {
		index := func(seed uint64) []byte {
			b := newTestBenchmark(t, seed)
			_, response := publishAndFetchIndex(t, b, s)
			return bytes.ReplaceAll(response.body, []byte(b.origin.url), nil)
		}
		if first := index(1); !bytes.Equal(first, index(1)) || bytes.Equal(first, index(2)) {
			t.Errorf("%s: expected identical indexes for the same seed and different ones for another seed", s.ecosystem)
		}
	}
}

func TestPublishPackument_SizeAndEntropy(t *testing.T) {
	b := newTestBenchmark(t, 7)
	for _, s := range []packageSpec{npm10KB, npm1MB, npm15MB} {
		_, response := publishAndFetchIndex(t, b, s)
		if fraction := float64(len(response.body)) / float64(s.indexSize); fraction < 0.85 || fraction > 1.15 {
			t.Errorf("index size = %d bytes, expected about %d", len(response.body), s.indexSize)
		}
		const entropy = 64 + 20 + 71 + 20 // integrity, shasum, signature and commit
		if len(response.raw) < s.versionCount*entropy {
			t.Errorf("%d versions compress to %d bytes", s.versionCount, len(response.raw))
		}
	}
}

func TestVerifyResponses_RejectsWrongContent(t *testing.T) {
	b := newTestBenchmark(t, 1)
	for _, s := range []packageSpec{npm10KB, {ecosystem: pypi, versionCount: 6}, crates300} {
		p, unfiltered := publishAndFetchIndex(t, b, s)
		allowed, quarantined, flagged := p.allowed, p.quarantined, p.flagged
		for _, c := range []struct {
			name     string
			allowed  []string
			ageOnly  bool
			expected string
		}{
			{"quarantined version listed", append(flagged[:2:2], allowed...), false, "must be hidden"},
			{"quarantined version listed by a peer", allowed, true, "must be hidden"},
			{"flagged version listed", append(quarantined[:len(quarantined):len(quarantined)], allowed...), false, "must be hidden"},
			{"flagged version listed by a peer", append(quarantined[:len(quarantined):len(quarantined)], allowed...), true, ""},
			{"allowed version missing", []string{"9.9.9"}, false, "0 files of 9.9.9"},
		} {
			p.allowed = c.allowed
			if err := p.verifyIndex(unfiltered.body, c.ageOnly); (err == nil) != (c.expected == "") || err != nil && !strings.Contains(err.Error(), c.expected) {
				t.Errorf("%s, %s: error = %v, expected %q", s.ecosystem, c.name, err, c.expected)
			}
		}
	}

	p, _ := publishAndFetchIndex(t, b, npm10KB)
	if _, err := b.getFile(p, b.origin.asServer().newTarballRequest(p, p.getNewestAllowed())); err != nil {
		t.Error(err)
	}
	if _, err := b.getFile(p, b.origin.asServer().newTarballRequest(p, p.quarantined[0])); err == nil || !strings.Contains(err.Error(), "digest mismatch") {
		t.Errorf("error for the file of another version = %v, expected a digest mismatch", err)
	}
}

func TestParseWrkOutput(t *testing.T) {
	const report = `Running 1s test @ http://127.0.0.1:8080/
  1 threads and 16 connections
  Thread Stats   Avg      Stdev     Max   +/- Stdev
    Latency   412.10us  310.55us   6.01ms   91.20%
    Req/Sec    38.11k     2.10k   41.02k    72.73%
  41702 requests in 1.10s, 63.21MB read
ERRORS
Requests/sec:  37911.42
Transfer/sec:     57.46MB
`
	for _, c := range []struct {
		errors      string
		expected    wrkStats
		validStatus int // the expected status for which verifyStatuses succeeds, or 0
	}{
		{"", wrkStats{41702, 0, 0, 37911.42}, http.StatusOK},
		{"  Non-2xx or 3xx responses: 41702", wrkStats{41702, 41702, 0, 37911.42}, http.StatusForbidden},
		{"  Non-2xx or 3xx responses: 3", wrkStats{41702, 3, 0, 37911.42}, 0},
		{"  Socket errors: connect 1, read 20, write 300, timeout 4000", wrkStats{41702, 0, 4321, 37911.42}, 0},
	} {
		actual, err := parseWrkOutput(strings.Replace(report, "ERRORS", c.errors, 1))
		if err != nil || actual != c.expected {
			t.Errorf("%q: stats = %+v, %v, expected %+v", c.errors, actual, err, c.expected)
		}
		for _, status := range []int{http.StatusOK, http.StatusForbidden} {
			if err := actual.verifyStatuses(status); (err == nil) != (status == c.validStatus) {
				t.Errorf("%q, verifyStatuses(%d) = %v", c.errors, status, err)
			}
		}
	}
	if _, err := parseWrkOutput("unable to connect to 127.0.0.1:8080 Connection refused\n"); err == nil {
		t.Error("parseWrkOutput accepted output without totals")
	}
}

func TestCompareRow_ReportsRatioWithoutWarmUp(t *testing.T) {
	current, baseline := &benchmark{}, &benchmark{}
	costs := map[*benchmark][]float64{current: {1000, 10, 10, 20}, baseline: {1, 9, 9, 9}}
	measure := func(b *benchmark) (result, error) {
		cost := costs[b][0]
		costs[b] = costs[b][1:]
		return result{value: fmt.Sprint(cost), cost: cost}, nil
	}
	actual, err := compareRow(row{measure: measure}, 3, current, baseline)
	expectedCells := []cell{{"95% interval", "45% to 90%"}, {"Current", "10"}, {"Baseline", "9"}}
	if err != nil || actual.value != "90%" || actual.meetsTarget || !slices.Equal(actual.extraCells, expectedCells) {
		t.Errorf("compareRow = %+v, %v, expected a missed target at 90%% with cells %v", actual, err, expectedCells)
	}
}

func TestSelectSuites_OnlyMatchesWideRows(t *testing.T) {
	for _, s := range selectSuites(listSuites(), nil, false) {
		if s.wide {
			t.Errorf("%s runs by default", s.name)
		}
	}
	selected := selectSuites(listSuites(), regexp.MustCompile("^forms/pypi-html$"), false)
	if len(selected) != 1 || len(selected[0].rows) != 1 {
		t.Errorf("selected %v, expected one row", selected)
	}
}
