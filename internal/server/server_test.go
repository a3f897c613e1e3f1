package server_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"offing/internal/config"
	"offing/internal/server"
	"offing/internal/testutil/builtin"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

// startMirror starts a mirror whose npm packages each have an allowed version 1.0.0 and a held version 2.0.0.
func startMirror(t *testing.T, configText string) (*mirrortest.Mirror, *fake.Server) {
	t.Helper()
	m := mirrortest.New(t)
	upstream := m.AddUpstream("npm", newNPMRegistry(m.Clock.Now()), "/")
	m.Start(configText)
	return m, upstream
}

func newNPMRegistry(now time.Time) http.Handler {
	registry := fakenpm.New()
	for _, name := range []string{"lib", "@s/p", "npm"} {
		registry.PublishReleases(
			fakenpm.Release{Name: name, Version: "1.0.0", Published: now.AddDate(0, -1, 0)},
			fakenpm.Release{Name: name, Version: "2.0.0", Published: now.Add(-time.Hour)},
		)
	}
	return registry
}

func assertResponse(t *testing.T, resp mirrortest.Response, status int, text string) {
	t.Helper()
	if resp.Err != nil || resp.Status != status || !strings.Contains(string(resp.Body), text) {
		t.Errorf("got %d %q (%v), expected %d with %q", resp.Status, resp.Body, resp.Err, status, text)
	}
}

func newRequest(t *testing.T, method, path string, body io.Reader) *http.Request {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, path, body)
	if err != nil {
		t.Fatal(err)
	}
	return req
}

func TestReadiness_RequiresAdvisories(t *testing.T) {
	m := mirrortest.New(t)
	m.AddUpstream("npm", newNPMRegistry(m.Clock.Now()), "/")
	directory := filepath.Join(t.TempDir(), "osv")
	m.StartWithoutWait("osv.source = '" + directory + "'")
	assertResponse(t, m.Get("/healthz"), http.StatusOK, "ok")
	for _, path := range []string{"/readyz", "/npm/lib", "/npm/lib/-/lib-1.0.0.tgz", "/api/v1/explain?package=npm:lib"} {
		resp := m.Get(path)
		assertResponse(t, resp, http.StatusServiceUnavailable, "--osv off")
		if resp.Header.Get("Retry-After") == "" {
			t.Errorf("%s has no Retry-After", path)
		}
	}
	if err := m.OSV.WriteDir(directory); err != nil {
		t.Fatal(err)
	}
	m.SyncOSV()
	assertResponse(t, m.Get("/readyz"), http.StatusOK, "ready")
}

func TestReadiness_PartialAdvisoryExport(t *testing.T) {
	m, directory := mirrortest.New(t), t.TempDir()
	m.AddUpstream("npm", newNPMRegistry(m.Clock.Now()), "/")
	if err := errors.Join(m.OSV.WriteDir(directory), os.RemoveAll(filepath.Join(directory, "PyPI"))); err != nil {
		t.Fatal(err)
	}
	m.Start("osv.source = '" + directory + "'")
	assertResponse(t, m.Get("/readyz"), http.StatusOK, "but the PyPI advisories are not loaded")
	assertResponse(t, m.Get("/npm/lib"), http.StatusOK, "")
	assertResponse(t, m.Get("/pypi/simple/lib/"), http.StatusServiceUnavailable, "--osv")
}

func TestAdvisoriesOff_MinimumAgeStillApplies(t *testing.T) {
	m, _ := startMirror(t, "osv.source = 'off'")
	assertResponse(t, m.Get("/npm/lib/-/lib-1.0.0.tgz"), http.StatusOK, "")
	assertResponse(t, m.Get(heldTarball), http.StatusForbidden, "held")
	if requests := m.OSV.DrainRequests(); len(requests) > 0 {
		t.Errorf("unexpected OSV requests: %v", requests)
	}
}

func TestMetrics_ReportAdvisoriesStoreAndRequests(t *testing.T) {
	m, _ := startMirror(t, "")
	m.OSV.AddRecords(osvtest.NewMalware("MAL-1", "npm", "lib", "1.0.0"))
	m.AdvanceClock(time.Hour)
	assertResponse(t, m.Get("/nowhere"), http.StatusNotFound, "/pypi/simple/")
	for _, c := range []struct {
		name, label string
		expected    float64
	}{
		{"offing_advisories", `ecosystem="npm"`, 1},
		{"offing_advisories_synced_timestamp_seconds", `ecosystem="npm"`, float64(m.Clock.Now().Unix())},
		{"offing_store_up", "", 1},
		{"offing_http_requests_total", `status="404"`, 1},
	} {
		if actual := m.GetMetric(c.name, c.label); actual != c.expected {
			t.Errorf("%s{%s} is %v, expected %v", c.name, c.label, actual, c.expected)
		}
	}
}

func TestAPI_ErrorsAreJSON(t *testing.T) {
	m, _ := startMirror(t, "")
	assertResponse(t, m.Get("/api/v1/explain"), http.StatusBadRequest, `"error": "name a package`)
	assertResponse(t, m.Get("/api/v1/explain?package=gem:rails"), http.StatusBadRequest, `"status": 400`)
	assertResponse(t, m.Get("/api/v1/other"), http.StatusNotFound, `"status": 404`)
	assertResponse(t, m.Do(newRequest(t, http.MethodPost, "/api/v1/explain", nil)), http.StatusMethodNotAllowed, `"this route takes only GET"`)
}

func TestServe_ShutdownFinishesRequestsAndFlushes(t *testing.T) {
	m := mirrortest.New(t)
	upstream := m.AddUpstream("npm", newNPMRegistry(m.Clock.Now()), "/")
	env := map[string]string{
		"OFFING_STORAGE": m.Storage, "OFFING_OSV": "off",
		"OFFING_NPM_UPSTREAM": upstream.URL, "OFFING_PYPI_UPSTREAM": upstream.URL, "OFFING_CRATES_UPSTREAM": upstream.URL,
	}
	cfg := server.NewConfig(builtin.Ecosystems)
	err := config.Load(config.Sources{Env: func(name string) string { return env[name] }}, cfg.ListSections()...)
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(t.Context())
	first, err := server.New(ctx, server.Options{Config: cfg, Now: m.Clock.Now})
	if err != nil {
		t.Fatal(err)
	}
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	listener := &closeNotifyingListener{socket, make(chan struct{})}
	serveErr := make(chan error)
	go func() { serveErr <- first.Serve(ctx, listener) }()

	const tarball = "/lib/-/lib-1.0.0.tgz"
	upstream.InjectFaultOnce(tarball, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		stop()
		<-listener.closed
		next.ServeHTTP(w, r)
	})
	assertResponse(t, m.Do(newRequest(t, http.MethodGet, "http://"+socket.Addr().String()+"/npm"+tarball, nil)), http.StatusOK, "")
	if err := <-serveErr; err != nil {
		t.Fatal(err)
	}

	upstream.InjectFault("/", fake.RespondWithStatus(http.StatusInternalServerError))
	m.Start("")
	assertResponse(t, m.Get("/npm"+tarball), http.StatusOK, "")
}

type closeNotifyingListener struct {
	net.Listener
	closed chan struct{}
}

func (l *closeNotifyingListener) Close() error {
	defer close(l.closed)
	return l.Listener.Close()
}
