//go:build linux

package fault

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

// A wait for the upstream times out after at most 1.5 s. All waits for the store end one second after it stops
// responding, which allows up to three timeouts.
func TestOutage_CachedInstallTimesOutOnce(t *testing.T) {
	const packages = 30
	clocks, file := newClocks(t)
	protocols := newProtocols()
	npm, s := protocols[0], newFakeServices(t, protocols, osvtest.NewExport(), clocks.getTime)
	for i := range packages {
		npm.publish(fmt.Sprint("lib", i), "1.0.0", clocks.getTime().Add(-30*day), libBytes)
	}
	r := startReplica(t, 0, file, s.env...)
	// install requests every package sequentially when all indexes are due for revalidation, and returns the number of
	// waits that timed out.
	install := func(phase string) (upstream, store float64) {
		clocks.offset.Add(int64(2 * time.Hour))
		waits := func(dependency string) float64 { return r.GetMetric("offing_vain_waits_total", `for="`+dependency+`"`) }
		upstream, store, startTime := -waits("upstream"), -waits("store"), time.Now()
		for i := range packages {
			assertNoError(t, checkResponseStatus(r.Get(npm.getIndexPath(fmt.Sprint("lib", i))), http.StatusOK))
			assertNoError(t, checkResponseBody(r.Get(npm.getFilePath(fmt.Sprint("lib", i), "1.0.0")), libBytes))
		}
		t.Logf("%s: %s", phase, time.Since(startTime).Round(time.Millisecond))
		return upstream + waits("upstream"), store + waits("store")
	}
	install("cold")
	install("no fault")

	removeFault := s.s3.injectHang()
	defer removeFault()
	if _, waits := install("S3 hangs"); waits > 3 {
		t.Errorf("%v waits for the store timed out, expected at most 3", waits)
	}
	removeFault()
	waitForMetric(t, r.Client, "offing_unsaved_packages", 0)

	// A new process has no package record in memory, and would read each one from S3.
	old := r.process.Load()
	assertNoError(t, old.Kill())
	waitForSuccess(t, func() error { return checkReady(r.Client) })
	var abandoned atomic.Int64
	restore := s.s3.injectFault(func(_ http.ResponseWriter, req *http.Request, _ http.Handler) {
		if req.Method == http.MethodGet {
			<-req.Context().Done()
			abandoned.Add(1)
		}
		panic(http.ErrAbortHandler)
	})
	assertNoError(t, checkResponseBody(r.Get(npm.getFilePath("lib0", "1.0.0")), libBytes))
	if abandoned.Load() > 0 {
		t.Error("the first download after a restart blocked until an S3 request timed out")
	}
	install("S3 hangs after a restart")
	restore()
	s.s3.CloseClientConnections()
	waitForMetric(t, r.Client, "offing_unsaved_packages", 0)
	waitForMetric(t, r.Client, "offing_store_up", 1)
	install("after recovery")

	defer s.upstreams[0].injectHang()()
	if waits, _ := install("upstream hangs"); waits > 1 {
		t.Errorf("%v waits for the upstream timed out, expected at most 1", waits)
	}
	audit, err := http.NewRequest(http.MethodPost, r.URL+"/npm/-/npm/v1/security/advisories/bulk", strings.NewReader(`{"lib0":["1.0.0"]}`))
	assertNoError(t, err)
	audit.Header.Set("Npm-Command", "install")
	if resp := r.Do(audit); resp.Status != http.StatusGatewayTimeout || !strings.Contains(resp.ReasonPhrase, "deadline") {
		t.Errorf("the audit request of an install did not time out with 504: %d %s", resp.Status, resp.ReasonPhrase)
	}
}

func TestOutage_NpmInstallWhileUpstreamHangs(t *testing.T) {
	m, npm := mirrortest.New(t), fakenpm.New()
	upstream := m.AddUpstream("npm", npm, "/")
	npm.PublishReleases(fakenpm.Release{Name: "lib", Version: "1.0.0", Published: m.Clock.Now().Add(-30 * day)})
	m.Start("")
	install := func(phase string) {
		shell, startTime := mirrortest.NewShell(t), time.Now()
		shell.MustRun("npm", "install", "--audit", "--no-update-notifier", "--registry", m.URL+"/npm/", "lib")
		t.Logf("%s: %s", phase, time.Since(startTime).Round(time.Millisecond))
	}
	install("no fault")
	m.AdvanceClock(2 * time.Hour)
	upstream.InjectFault("/", fake.StallResponse)
	install("upstream hangs")
	if log := m.GetLog(); !strings.Contains(log, "audit: ") || strings.Contains(log, "idle timeout") {
		t.Error("the audit request did not end at its short timeout")
	}
}
