//go:build linux

package fault

import (
	"bytes"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/server/alert"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/testtool"
	"offing/registry/policy"
)

// cluster runs replicas of the binary on one bucket. Each ecosystem has the package lib@1.0.0, published 30 days ago.
type cluster struct {
	*fakeServices
	t          *testing.T
	protocols  []*protocol
	npm        *protocol
	advisories *osvtest.Export
}

var libBytes = generateArchive(1, 2000)

func newCluster(t *testing.T, env ...string) *cluster {
	f := &cluster{t: t, protocols: newProtocols(), advisories: osvtest.NewExport()}
	f.npm, f.fakeServices = f.protocols[0], newFakeServices(t, f.protocols, f.advisories, nil)
	f.env = append(f.env, env...)
	for _, p := range f.protocols {
		p.publish("lib", "1.0.0", time.Now().Add(-30*day), libBytes)
	}
	return f
}

// startReplica starts a replica with an empty local cache.
func (f *cluster) startReplica(address string) *mirrortest.Process {
	return startServer(f.t, address, f.env...)
}

func (f *cluster) startReplicas(count int) (all []*mirrortest.Process) {
	for range count {
		all = append(all, f.startReplica(mirrortest.FindFreeAddress(f.t)))
	}
	return all
}

func startServer(t *testing.T, address string, env ...string) *mirrortest.Process {
	shell := mirrortest.NewShell(t)
	for _, setting := range env {
		name, value, _ := strings.Cut(setting, "=")
		shell.Setenv(name, value)
	}
	p := shell.StartServerAt(address)
	p.WaitReady()
	return p
}

func getAddress(p *mirrortest.Process) string { return strings.TrimPrefix(p.URL, "http://") }

// startLoadBalancer starts nginx in front of replicas, and returns a client for it.
func startLoadBalancer(t *testing.T, replicas []*mirrortest.Process) *mirrortest.Client {
	program, dir, address := testtool.RequireProgram(t, "nginx"), t.TempDir(), mirrortest.FindFreeAddress(t)
	var servers, temps string
	for _, r := range replicas {
		servers += "server " + getAddress(r) + " max_fails=0; "
	}
	for _, kind := range []string{"client_body", "proxy", "fastcgi", "uwsgi", "scgi"} {
		temps += kind + "_temp_path " + kind + "; "
	}
	configPath := filepath.Join(dir, "nginx.conf")
	assertNoError(t, os.WriteFile(configPath, fmt.Appendf(nil, `daemon off; master_process off; pid nginx.pid; events {}
		http { access_log off; %s upstream offing { %s keepalive 32; }
			server { listen %s; keepalive_requests 1000000; location / {
				proxy_pass http://offing; proxy_http_version 1.1; proxy_buffering off;
				proxy_set_header Connection ""; proxy_set_header Host $http_host; } } }`, temps, servers, address), 0o600))
	cmd := exec.Command(program, "-p", dir, "-e", filepath.Join(dir, "error.log"), "-c", configPath)
	cmd.Stderr = t.Output()
	assertNoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	loadBalancer := mirrortest.NewClient(t, address)
	waitForSuccess(t, func() error { return checkReady(loadBalancer) })
	return loadBalancer
}

func checkResponseStatus(resp mirrortest.Response, status int) error {
	if resp.Status != status || resp.Err != nil {
		return errors.Join(fmt.Errorf("status = %d %s, expected %d", resp.Status, resp.ReasonPhrase, status), resp.Err)
	}
	return nil
}

func checkResponseBody(resp mirrortest.Response, content []byte) error {
	if err := checkResponseStatus(resp, http.StatusOK); err != nil || isPublishedFile(resp.Body, content) {
		return err
	}
	return fmt.Errorf("the body of %d bytes differs from the expected content", len(resp.Body))
}

func TestReplicas_ThreeBehindNginx(t *testing.T) {
	var mu sync.Mutex
	var alerts []alert.Alert
	webhook := newFaultServer(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var a alert.Alert
		if err := json.UnmarshalRead(r.Body, &a); err == nil && a.Kind == "exposure" && a.Package == "npm:malicious" {
			mu.Lock()
			defer mu.Unlock()
			alerts = append(alerts, a)
		}
	}), nil)
	f := newCluster(t, "OFFING_OSV_REFRESH=1s", "OFFING_WEBHOOK_URL="+webhook.URL, "OFFING_LIMITS_STOP_DELAY=1s")
	for _, name := range []string{"blocked", "malicious"} {
		f.npm.publish(name, "1.0.0", time.Now().Add(-30*day), libBytes)
	}
	f.npm.publish("undated", "1.0.0", time.Time{}, libBytes)
	large := generateArchive(2, streamedFileSize)
	f.npm.publish("large", "1.0.0", time.Now().Add(-30*day), large)
	replicas := f.startReplicas(3)
	loadBalancer, ctx := startLoadBalancer(t, replicas), t.Context()
	file := func(name string) string { return f.npm.getFilePath(name, "1.0.0") }
	waitOnAllReplicas := func(attempt func(*mirrortest.Client) error) {
		t.Helper()
		for _, r := range replicas {
			waitForSuccess(t, func() error { return attempt(r.Client) })
		}
	}

	t.Log("first-seen time")
	getFirstSeen := func(c *mirrortest.Client) string {
		return regexp.MustCompile(`first seen \S+Z`).FindString(c.Get(file("undated")).ReasonPhrase)
	}
	firstSeen := getFirstSeen(loadBalancer)
	time.Sleep(1100 * time.Millisecond) // A replica that recorded its own first-seen time would now report a later second.
	for i, r := range replicas {
		if actual := getFirstSeen(r.Client); actual != firstSeen || firstSeen == "" {
			t.Errorf("replica %d reports %q, expected %q", i, actual, firstSeen)
		}
	}

	t.Log("rules")
	waitOnAllReplicas(func(c *mirrortest.Client) error { return checkResponseBody(c.Get(file("blocked")), libBytes) })
	_, err := newAdminClient(loadBalancer).CreateBlock(ctx, api.NewBlock{Targets: []policy.Target{{Ecosystem: "npm", Name: "blocked"}}, Reason: "a test"})
	assertNoError(t, err)
	waitOnAllReplicas(func(c *mirrortest.Client) error {
		return checkResponseStatus(c.Get(file("blocked")), http.StatusForbidden)
	})
	f.npm.publish("recent", "1.0.0", time.Now(), libBytes)
	_, err = newAdminClient(loadBalancer).CreateException(ctx, api.NewException{Package: "npm:recent@1.0.0", Reason: "a test"})
	assertNoError(t, err)
	for range replicas {
		assertNoError(t, checkResponseBody(loadBalancer.Get(file("recent")), libBytes)) // The exception applies immediately on every replica.
	}

	t.Log("tokens and audit")
	issued, err := newAdminClient(loadBalancer).CreateTokens(ctx, []api.NewToken{{Name: "builder", Ring: "default"}})
	assertNoError(t, err)
	for _, r := range replicas {
		assertNoError(t, checkResponseBody(r.Get(file("malicious"), "Authorization", issued[0].Secret), libBytes))
	}
	waitOnAllReplicas(func(c *mirrortest.Client) error {
		events, err := newAdminClient(c).ListEvents(ctx, api.EventFilter{Identity: "builder", Kinds: []api.EventKind{api.EventDownload}})
		if err == nil && len(events) != len(replicas) {
			err = fmt.Errorf("the audit log has %d downloads, expected one for each replica", len(events))
		}
		return err
	})
	_, err = newAdminClient(loadBalancer).RevokeToken(ctx, api.Revocation{ID: "builder"})
	assertNoError(t, err)
	waitOnAllReplicas(func(c *mirrortest.Client) error {
		return checkResponseStatus(c.Get(file("malicious"), "Authorization", issued[0].Secret), http.StatusUnauthorized)
	})

	t.Log("an alert")
	f.advisories.AddRecords(osvtest.NewMalware("MAL-2026-1", "npm", "malicious"))
	waitOnAllReplicas(func(c *mirrortest.Client) error {
		return checkResponseStatus(c.Get(file("malicious")), http.StatusForbidden)
	})
	getAlerts := func() []alert.Alert {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(alerts)
	}
	waitForSuccess(t, func() error {
		if len(getAlerts()) == 0 {
			return errors.New("no alert was delivered")
		}
		return nil
	})

	t.Log("a rolling restart")
	var responseCount atomic.Int64
	loadCtx, stop := context.WithCancel(ctx)
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	for i := range 12 {
		clients.Go(func() {
			for p := f.protocols[i%len(f.protocols)]; loadCtx.Err() == nil && !t.Failed(); responseCount.Add(3) {
				for _, err := range []error{
					checkResponseStatus(loadBalancer.Get(p.getIndexPath("lib")), http.StatusOK),
					checkResponseBody(loadBalancer.Get(p.getFilePath("lib", "1.0.0")), libBytes),
					checkResponseBody(loadBalancer.Get(file("large")), large),
				} {
					if err != nil {
						t.Errorf("request failed during the restart: %v", err)
					}
				}
			}
		})
	}
	for i, r := range replicas {
		r.SendSignal(syscall.SIGTERM)
		if result := r.Wait(); result.Code != 0 {
			t.Errorf("replica %d exited with %d", i, result.Code)
		}
		replicas[i] = f.startReplica(getAddress(r))
	}
	stop()
	clients.Wait()
	t.Logf("%d responses during the restart", responseCount.Load())
	for _, r := range replicas {
		defer r.Wait()
		defer r.SendSignal(syscall.SIGTERM)
	}

	t.Log("a new replica with only the bucket available")
	for _, l := range append(f.upstreams, f.osv) {
		l.injectFault(fake.ResetConnection)
	}
	f.env = append(f.env, "OFFING_LIMITS_STOP_DELAY=0s")
	newReplica := f.startReplica(mirrortest.FindFreeAddress(t))
	for _, p := range f.protocols {
		if _, versions, err := p.fetchVersions(newReplica.Client, "lib", p.formats[0], "gzip"); err != nil || len(versions) != 1 {
			t.Errorf("%s lists %v: %v", p.id, versions, err)
		}
		assertNoError(t, checkResponseBody(newReplica.Get(p.getFilePath("lib", "1.0.0")), libBytes))
	}
	for _, name := range []string{"blocked", "malicious"} {
		assertNoError(t, checkResponseStatus(newReplica.Get(file(name)), http.StatusForbidden))
	}
	assertNoError(t, checkResponseStatus(newReplica.Get(file("lib"), "Authorization", issued[0].Secret), http.StatusUnauthorized))
	if actual := getFirstSeen(newReplica.Client); actual != firstSeen {
		t.Errorf("the new replica reports %q, expected %q", actual, firstSeen)
	}

	all := getAlerts()
	t.Logf("the alert was delivered %d times", len(all))
	if slices.ContainsFunc(all, func(a alert.Alert) bool { return a.Key != all[0].Key || a.Key == "" }) {
		t.Errorf("deliveries of one alert have different keys: %+v", all)
	}
}

func TestReplicas_ServeVersionListedByAnother(t *testing.T) {
	clocks, file := newClocks(t)
	protocols := newProtocols()
	s := newFakeServices(t, protocols, osvtest.NewExport(), clocks.getTime)
	for _, p := range protocols {
		p.publish("lib", "1.0.0", clocks.getTime().Add(-30*day), libBytes)
		p.publish("lib", "2.0.0", clocks.getTime().Add(-day), libBytes)
	}
	first := startReplica(t, 0, file, append(s.env, "OFFING_OSV_REFRESH=1s")...)
	second := startReplica(t, 1, file, s.env...) // This replica does not sync advisories again during the test.
	for _, p := range protocols {
		assertNoError(t, checkResponseBody(second.Get(p.getFilePath("lib", "1.0.0")), libBytes))
		assertNoError(t, checkResponseStatus(second.Get(p.getFilePath("lib", "2.0.0")), http.StatusForbidden))
	}
	clocks.offset.Add(int64(10 * day))
	for i, p := range protocols {
		waitForSuccess(t, func() error {
			if _, versions, _ := p.fetchVersions(first.Client, "lib", p.formats[0], "gzip"); len(versions) != 2 {
				return fmt.Errorf("%s lists %v", p.id, versions)
			}
			return nil
		})
		waitForMetric(t, first.Client, "offing_unsaved_packages", 0)
		// Only the file's content stays available, so the second replica cannot confirm the version with upstream.
		s.upstreams[i].injectFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			if r.Method != http.MethodGet || !strings.Contains(r.URL.Path, "2.0.0") {
				fake.RespondWithStatus(http.StatusInternalServerError)(w, r, next)
				return
			}
			next.ServeHTTP(w, r)
		})
		assertNoError(t, checkResponseBody(second.Get(p.getFilePath("lib", "2.0.0")), libBytes))
	}
}

func TestReplicas_ConcurrentRequestsFetchOncePerReplica(t *testing.T) {
	f := newCluster(t)
	content := generateArchive(3, 3<<20)
	f.npm.publish("cold", "1.0.0", time.Now().Add(-30*day), content)
	replicas := f.startReplicas(2)

	for _, testCase := range []struct {
		path    string
		clients int
	}{{f.npm.getIndexPath("cold"), 100}, {f.npm.getFilePath("cold", "1.0.0"), 50}} {
		f.upstreams[0].faultCount.Store(0)
		unblock := make(chan struct{})
		removeFault := f.upstreams[0].injectFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			select {
			case <-unblock:
				next.ServeHTTP(w, r)
			case <-r.Context().Done():
			}
		})
		first := sendRawRequests(t, replicas[0].Client, testCase.path, 1)
		waitForMetric(t, replicas[0].Client, "offing_fetches_in_flight", 1)
		var clients sync.WaitGroup
		for i := 1; i < testCase.clients; i++ {
			clients.Go(func() {
				resp := replicas[i%2].Get(testCase.path)
				if err := checkResponseStatus(resp, http.StatusOK); err != nil || strings.HasSuffix(testCase.path, ".tgz") && !bytes.Equal(resp.Body, content) {
					t.Errorf("%s: %d bytes, %v", testCase.path, len(resp.Body), err)
				}
			})
		}
		for _, r := range replicas {
			waitForMetric(t, r.Client, "offing_http_requests_in_flight", float64(testCase.clients/2+1))
		}
		first.Close()
		waitForMetric(t, replicas[0].Client, "offing_http_requests_in_flight", float64(testCase.clients/2))
		close(unblock)
		clients.Wait()
		removeFault()
		if fetches := f.upstreams[0].faultCount.Load(); fetches > 2 {
			t.Errorf("%s was fetched %d times", testCase.path, fetches)
		}
	}
}

func TestReplicas_CachedDownloadsDoNotReadS3(t *testing.T) {
	f := newCluster(t)
	large := generateArchive(4, 300<<10)
	f.npm.publish("large", "1.0.0", time.Now().Add(-30*day), large)
	downloads := func(p *mirrortest.Process, times int) {
		for range times {
			assertNoError(t, checkResponseBody(p.Get(f.npm.getFilePath("large", "1.0.0")), large))
			for _, protocol := range f.protocols {
				assertNoError(t, checkResponseBody(p.Get(protocol.getFilePath("lib", "1.0.0")), libBytes))
			}
		}
	}
	first := f.startReplicas(1)[0]
	downloads(first, 1)
	first.Stop()

	var reads atomic.Int64
	f.s3.injectFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		// Rules and alerts are polled independently of client requests.
		if target := r.URL.Path + "/" + r.URL.Query().Get("prefix"); r.Method != http.MethodPut &&
			(strings.Contains(target, "/blobs/") || strings.Contains(target, "/packages/")) {
			reads.Add(1)
		}
		next.ServeHTTP(w, r)
	})
	second := f.startReplicas(1)[0]
	downloads(second, 1)
	waitForMetric(t, second.Client, "offing_unsaved_packages", 0)
	if reads.Swap(0) == 0 {
		t.Fatal("the proxy counted no reads by the replica with an empty cache")
	}
	downloads(second, 125)
	if n := reads.Load(); n > 0 {
		t.Errorf("500 cached downloads made %d reads", n)
	}
}
