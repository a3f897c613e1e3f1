package crates_test

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/wait"
)

const (
	day       = 24 * time.Hour
	indexFile = "/crates/de/mo/demo"
)

func formatDownloadPath(version string) string { return "/crates/files/demo/" + version + "/download" }

// fixture is a mirror with a fake registry as its upstream. The helpers use the crate demo.
type fixture struct {
	*mirrortest.Mirror
	t        *testing.T
	registry *fakecrates.Registry
	upstream *fake.Server
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	f := &fixture{Mirror: mirrortest.New(t), t: t, registry: fakecrates.New()}
	f.upstream = f.AddUpstream("crates", f.registry, "/index/")
	f.Start(`contact = "security@acme.test"`)
	return f
}

func (f *fixture) newDemoCrate(version string, age time.Duration) fakecrates.Crate {
	return fakecrates.Crate{Name: "demo", Version: version, Published: f.Clock.Now().Add(-age)}
}

func (f *fixture) assertResponse(status int, path string, parts ...string) mirrortest.Response {
	f.t.Helper()
	resp := f.Get(path)
	if resp.Status != status || resp.Err != nil {
		f.t.Fatalf("%s: status %d, expected %d: %s (%v)", path, resp.Status, status, resp.Body, resp.Err)
	}
	assertContains(f.t, string(resp.Body), parts...)
	return resp
}

// assertHidden asserts that the served index equals upstream's, except that versions are marked as yanked.
func (f *fixture) assertHidden(versions ...string) {
	f.t.Helper()
	original := httptest.NewRecorder()
	f.registry.ServeHTTP(original, httptest.NewRequest(http.MethodGet, "/index/de/mo/demo", nil))
	var expected string
	for line := range strings.Lines(original.Body.String()) {
		for _, version := range versions {
			if strings.Contains(line, `"vers":"`+version+`"`) {
				line = strings.Replace(line, `"yanked":false`, `"yanked":true`, 1)
			}
		}
		expected += line
	}
	if actual := string(f.assertResponse(200, indexFile).Body); actual != expected {
		f.t.Fatalf("actual\n%sexpected\n%s", actual, expected)
	}
}

func assertContains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

func TestHeldVersion_IsYankedAndDenied(t *testing.T) {
	f := newFixture(t)
	content := f.registry.PublishCrate(f.newDemoCrate("1.0.0", 30*day))
	held := f.newDemoCrate("1.1.0", time.Hour)
	f.registry.PublishCrate(held)

	resp := f.assertResponse(403, formatDownloadPath("1.1.0"), "held until "+held.Published.Add(7*day).Format(time.RFC3339), "minimum age 7d", "1.0.0", "security@acme.test")
	assertContains(t, resp.Header.Get("Content-Type"), "text/plain")
	f.assertHidden("1.1.0")
	if !bytes.Equal(f.assertResponse(200, formatDownloadPath("1.0.0")).Body, content) {
		t.Error("the crate has the wrong bytes")
	}
	if f.upstream.CountRequests("/crates/demo/1.1.0") != 0 || f.upstream.CountRequests("/api/") != 0 {
		t.Errorf("upstream received a request for the held version or the API: %v", f.upstream.GetRequests())
	}
	f.AdvanceClock(7 * day)
	f.assertHidden()
	f.assertResponse(200, formatDownloadPath("1.1.0"))
}

func TestDownload_NameCaseAndBuildMetadata(t *testing.T) {
	f := newFixture(t)
	f.registry.PublishCrate(fakecrates.Crate{Name: "Foo_bar", Version: "1.1.0+b.1", Published: f.Clock.Now().Add(-30 * day)})
	f.assertResponse(200, "/crates/files/Foo_bar/1.1.0+b.1/download")
	f.assertResponse(200, "/crates/files/foo_bar/1.1.0%2Bb.1/download")
	f.assertResponse(404, "/crates/fo/o-/foo-bar")
	f.OSV.AddRecords(osvtest.NewMalware("MAL-2026-1", "crates.io", "foo-bar", "1.1.0"))
	f.SyncOSV()
	f.assertResponse(403, "/crates/files/Foo_bar/1.1.0+b.1/download", "MAL-2026-1")
}

func TestPublishTime_RateLimitedAPIReturns503(t *testing.T) {
	f := newFixture(t)
	for _, crate := range []fakecrates.Crate{f.newDemoCrate("1.0.0", 30*day), f.newDemoCrate("1.1.0", time.Hour)} {
		crate.NoPubtime = true
		f.registry.PublishCrate(crate)
	}
	removeFault := f.upstream.InjectFault("/api/", fake.RespondWithRetryAfter(http.StatusTooManyRequests, 1))
	if resp := f.assertResponse(503, indexFile); resp.Header.Get("Retry-After") == "" {
		t.Errorf("no Retry-After in %v", resp.Header)
	}
	removeFault()
	wait.UntilTrue(t, "the publish times are fetched", func() bool { return f.Get(indexFile).Status != 503 })
	f.assertHidden("1.1.0")
	f.assertResponse(403, formatDownloadPath("1.1.0"), "published")

	requests := f.upstream.CountRequests("/api/")
	f.Restart()
	f.assertHidden("1.1.0")
	if f.upstream.CountRequests("/api/") != requests {
		t.Error("the publish times were fetched again after a restart")
	}
}

func TestPublishTime_FallsBackToFirstSeenTime(t *testing.T) {
	f := newFixture(t)
	f.registry.SetOptions(fakecrates.Options{NoAPI: true})
	f.registry.PublishCrate(fakecrates.Crate{Name: "demo", Version: "1.0.0"})
	f.registry.PublishCrate(fakecrates.Crate{Name: "demo", Version: "1.1.0", RawTime: "last year"})
	f.assertResponse(403, formatDownloadPath("1.0.0"), "age unknown")
	f.AdvanceClock(6 * day)
	f.Restart()
	f.assertHidden("1.0.0", "1.1.0")
	f.AdvanceClock(day)
	f.assertHidden()
}

func TestYank_DuringQuarantineIsPermanent(t *testing.T) {
	f := newFixture(t)
	f.registry.PublishCrate(f.newDemoCrate("1.0.0", 30*day))
	f.registry.PublishCrate(f.newDemoCrate("1.1.0", time.Hour))
	f.assertHidden("1.1.0")
	f.registry.SetYanked("demo", "1.0.0", true)
	f.registry.SetYanked("demo", "1.1.0", true)
	f.AdvanceClock(day)
	f.assertHidden()
	f.AdvanceClock(10 * day)
	f.assertResponse(200, formatDownloadPath("1.0.0"))
	f.assertResponse(403, formatDownloadPath("1.1.0"), "yanked")
}

func TestRoutes_ShortNamesAndInvalidInput(t *testing.T) {
	f := newFixture(t)
	for path, status := range map[string]int{
		"": 404, "demo": 404, "xx/yy/demo": 404, "de/mo/Demo": 404, "2/demo": 404, "3/b/abc": 404, "de/mo/de.mo": 400, "de/mo/%2e%2e": 400,
		"files/demo/1.0.0": 400, "files/demo/a/b/download": 400, "files/demo//download": 400, "files/de%20mo/1.0.0/download": 400,
	} {
		f.assertResponse(status, "/crates/"+path)
	}
	publish, _ := http.NewRequest(http.MethodPut, f.URL+"/crates/api/v1/crates/new", strings.NewReader("x"))
	if resp := f.Do(publish); resp.Status != 405 || !strings.Contains(string(resp.Body), "read-only") {
		t.Errorf("publish returned %d %s, expected 405", resp.Status, resp.Body)
	}
	if requests := f.upstream.GetRequests(); len(requests) != 0 {
		t.Errorf("upstream requests = %v, expected none", requests)
	}
	for name, path := range map[string]string{"a": "1/a", "ab": "2/ab", "abc": "3/a/abc", "files": "fi/le/files"} {
		f.registry.PublishCrate(fakecrates.Crate{Name: name, Version: "1.0.0", Published: f.Clock.Now()})
		f.assertResponse(200, "/crates/"+path, `"name":"`+name+`"`)
	}
}

func TestCargo_InstallsOnlyAllowedVersions(t *testing.T) {
	testtool.RequireProgram(t, "cargo")
	f := newFixture(t)
	for _, crate := range []fakecrates.Crate{f.newDemoCrate("1.0.0", 60*day), f.newDemoCrate("1.1.0", 30*day), f.newDemoCrate("1.2.0", time.Hour)} {
		crate.Deps = []fakecrates.Dep{{Name: "Base_lib", Req: "^0.1"}}
		f.registry.PublishCrate(crate)
	}
	f.registry.PublishCrate(fakecrates.Crate{Name: "Base_lib", Version: "0.1.0+b.1", Published: f.Clock.Now().Add(-90 * day)})
	f.OSV.AddRecords(osvtest.NewVulnerability("RUSTSEC-2026-1", "crates.io", "demo", "1.1.0", "1.2.0", "HIGH"))
	f.SyncOSV()

	sh := mirrortest.NewShell(t)
	writeProject := func(index, requirement string) {
		sh.WriteFile(".cargo/config.toml", fmt.Sprintf("[source.crates-io]\nreplace-with = \"offing\"\n[registries.offing]\nindex = \"sparse+%s\"\n", index))
		sh.WriteFile("Cargo.toml", fmt.Sprintf("[package]\nname = \"app\"\nedition = \"2021\"\n[dependencies]\ndemo = %q\n", requirement))
	}
	assertCommandFails := func(result mirrortest.Result, parts ...string) {
		t.Helper()
		if result.Code == 0 {
			t.Errorf("the command succeeded, expected a failure:\n%s", result.Output)
		}
		assertContains(t, result.Output, parts...)
	}
	mirror := f.URL + "/crates/"
	sh.WriteFile("src/lib.rs", "pub use demo::VERSION;\n")
	writeProject(mirror, "1")
	assertContains(t, sh.MustRun("cargo", "check").Output, "Checking demo v1.0.0", "Checking Base_lib v0.1.0+b.1")
	if lock := sh.ReadFile("Cargo.lock"); strings.Contains(lock, f.URL) {
		t.Errorf("the lockfile contains the mirror's URL:\n%s", lock)
	}
	writeProject(mirror, "=1.2.0")
	assertCommandFails(sh.Run("cargo", "update"), "version 1.2.0 is yanked")

	for _, pinned := range [][2]string{{"1.1.0", "RUSTSEC-2026-1"}, {"1.2.0", "held until"}} {
		writeProject(f.upstream.URL+"/index/", "1")
		sh.MustRun("cargo", "update", "demo", "--precise", pinned[0])
		writeProject(mirror, "1")
		assertCommandFails(sh.Run("cargo", "fetch", "--locked"), "403", pinned[1], "security@acme.test")
	}
	assertContains(t, sh.MustRun("cargo", "update").Output, "Downgrading demo v1.2.0 -> v1.0.0")

	f.AdvanceClock(7 * day)
	assertContains(t, sh.MustRun("cargo", "update").Output, "Updating demo v1.0.0 -> v1.2.0")
	assertContains(t, sh.MustRun("cargo", "fetch").Output, "Downloaded demo v1.2.0")
}

func TestCargo_SearchAndInfoShowAllowedVersions(t *testing.T) {
	testtool.RequireProgram(t, "cargo")
	f := newFixture(t)
	f.registry.PublishCrate(f.newDemoCrate("1.0.0", 30*day))
	f.registry.PublishCrate(f.newDemoCrate("1.1.0", time.Hour))
	f.registry.PublishCrate(fakecrates.Crate{Name: "demo-held", Version: "1.0.0", Published: f.Clock.Now()})
	f.registry.PublishCrate(fakecrates.Crate{Name: "demo-private", Version: "1.0.0", Published: f.Clock.Now().Add(-30 * day)})
	f.Start("crates.private = [{names = ['demo-private'], upstream = 'https://private.test/'}]")
	sh := mirrortest.NewShell(t)
	sh.WriteFile(".cargo/config.toml", "source.crates-io.replace-with = 'offing'\n[registries.offing]\ncredential-provider = 'cargo:token'\nindex = 'sparse+"+f.URL+"/crates/'\n")
	sh.Setenv("CARGO_REGISTRIES_OFFING_TOKEN", f.CreateToken("dev", "default"))

	assertContains(t, sh.Run("cargo", "search", "demo").Output, "--registry offing")
	output := sh.MustRun("cargo", "search", "demo", "--registry", "offing").Output
	if assertContains(t, output, `demo = "1.0.0"`); strings.Contains(output, "demo-") {
		t.Errorf("the results have a held or private crate:\n%s", output)
	}
	assertContains(t, sh.MustRun("cargo", "info", "demo", "--registry", "offing").Output, "version: 1.0.0")
	assertContains(t, sh.Run("cargo", "search", "Demo_private", "--registry", "offing").Output, "names a private crate")
	if count := f.upstream.CountRequests("/api/"); count != 1 {
		t.Errorf("upstream received %d searches, expected 1", count)
	}
	f.upstream.InjectFault("/api/", fake.RespondWithStatus(http.StatusNotFound))
	assertContains(t, sh.Run("cargo", "search", "demo", "--registry", "offing").Output, "has no search API")
}
