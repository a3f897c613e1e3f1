package gomod_test

import (
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakego"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/texttest"
	"offing/registry"
)

const (
	day = 24 * time.Hour
	// demo is the module that most tests publish, and demoRoot the path of its files on the mirror.
	demo     = "example.test/demo"
	demoRoot = "/go/" + demo + "/@v/"
	// oldPseudoVersion and newPseudoVersion have commit times that are years old.
	oldPseudoVersion = "v0.0.0-20200101000000-aaaaaaaaaaaa"
	newPseudoVersion = "v0.0.0-20200202000000-bbbbbbbbbbbb"
)

// fixture is a mirror with a fake proxy as its upstream.
type fixture struct {
	*mirrortest.Mirror
	t        *testing.T
	proxy    *fakego.Proxy
	upstream *fake.Server
}

// newFixture starts a mirror with the additional TOML in configText.
func newFixture(t *testing.T, configText string) *fixture {
	t.Parallel()
	f := &fixture{Mirror: mirrortest.New(t), t: t}
	f.proxy = fakego.New(f.Clock.Now)
	f.upstream = f.AddUpstream("go", f.proxy, "")
	f.Start(f.proxy.FormatConfig(f.upstream.URL) + configText)
	return f
}

// publishModule publishes a version that the proxy first cached age ago, with a commit time that is years old.
func (f *fixture) publishModule(path, version string, age time.Duration, directives ...string) fakego.Module {
	now := f.Clock.Now()
	return f.proxy.PublishModule(fakego.Module{
		Path: path, Version: version, Cached: now.Add(-age), Committed: now.AddDate(-5, 0, 0), Directives: strings.Join(directives, "\n"),
	})
}

func (f *fixture) assertResponse(status int, path string, parts ...string) string {
	f.t.Helper()
	resp := f.Get(path)
	if resp.Status != status || resp.Err != nil {
		f.t.Fatalf("%s: status %d, expected %d: %.500q (%v)", path, resp.Status, status, resp.Body, resp.Err)
	}
	texttest.AssertContains(f.t, string(resp.Body), parts...)
	return string(resp.Body)
}

// assertListed asserts that the list of demo has exactly the space-separated versions.
func (f *fixture) assertListed(expected string) {
	f.t.Helper()
	if actual := strings.Join(strings.Fields(f.assertResponse(200, demoRoot+"list")), " "); actual != expected {
		f.t.Fatalf("listed versions = %q, expected %q", actual, expected)
	}
}

func (f *fixture) explainVersion(path, version string) *registry.Explanation {
	f.t.Helper()
	explanation, err := f.NewAPIClient("").ExplainPackage(f.t.Context(), registry.Spec{Ecosystem: "go", Name: path, Version: version})
	requireNoError(f.t, err)
	return explanation
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
