package server

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"offing/internal/config"
	"offing/internal/testutil/builtin"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/osvtest"
)

// discardWriter is a ResponseWriter that does not allocate.
type discardWriter struct {
	header        http.Header
	status, bytes int
}

func (w *discardWriter) Header() http.Header    { return w.header }
func (w *discardWriter) WriteHeader(status int) { w.status = status }
func (w *discardWriter) Write(p []byte) (int, error) {
	w.bytes += len(p)
	return len(p), nil
}

// The limit includes authentication, advisories, a hidden version and the audit log.
func TestWarmPath_AllocatesAtMostOnce(t *testing.T) {
	old, recent := time.Now().AddDate(0, -1, 0), time.Now()
	npm, pypi, crates := fakenpm.New(), fakepypi.New(), fakecrates.New()
	npm.PublishReleases(fakenpm.Release{Name: "lib", Version: "1.0.0", Published: old}, fakenpm.Release{Name: "lib", Version: "2.0.0", Published: recent})
	wheel, _ := pypi.PublishFile(fakepypi.File{Project: "lib", Version: "1.0", Published: old})
	crates.PublishCrate(fakecrates.Crate{Name: "libs", Version: "1.0.0", Published: old})
	export := osvtest.NewExport()
	export.AddRecords(osvtest.NewVulnerability("GHSA-1", "npm", "lib", "0", "1.0.0", "high"))
	serve := func(h http.Handler) string {
		f := fake.StartServer(h, time.Now)
		t.Cleanup(f.Close)
		return f.URL
	}
	env := map[string]string{
		"OFFING_STORAGE": t.TempDir(), "OFFING_OSV": serve(export),
		"OFFING_NPM_UPSTREAM": serve(npm), "OFFING_PYPI_UPSTREAM": serve(pypi) + "/simple/", "OFFING_CRATES_UPSTREAM": serve(crates) + "/index/",
	}
	cfg := NewConfig(builtin.Ecosystems)
	err := config.Load(config.Sources{Env: func(name string) string { return env[name] }}, cfg.ListSections()...)
	if err != nil {
		t.Fatal(err)
	}
	// Serve is never called, so no background work adds allocations.
	s, err := New(t.Context(), Options{Config: cfg, AdminToken: "secret"})
	if err != nil {
		t.Fatal(err)
	}
	defer s.store.Close(t.Context())
	defer s.mirror.Close(t.Context())
	if err := s.SyncAdvisories(t.Context()); err != nil {
		t.Fatal(err)
	}

	for _, path := range []string{
		"/npm/lib", "/npm/lib/-/lib-1.0.0.tgz", "/pypi/simple/lib/", "/pypi/files/lib/" + wheel,
		"/crates/li/bs/libs", "/crates/files/libs/1.0.0/download",
	} {
		w, r := &discardWriter{header: http.Header{}}, httptest.NewRequest(http.MethodGet, "http://localhost"+path, nil)
		r.Header = http.Header{"Authorization": {"Bearer secret"}, "Accept-Encoding": {"gzip"}}
		if s.http.ServeHTTP(w, r); w.status > http.StatusOK || w.bytes == 0 {
			t.Fatalf("%s returned %d", path, w.status)
		}
		if allocations := testing.AllocsPerRun(20_000, func() { s.http.ServeHTTP(w, r) }); allocations > 1 {
			t.Errorf("%s: %v allocations per request, expected at most 1", path, allocations)
		}
	}
}
