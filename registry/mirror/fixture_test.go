package mirror_test

import (
	"encoding/json/v2"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
)

const day = 24 * time.Hour

// fixture is a whole server with a fake npm upstream, which represents every ecosystem.
type fixture struct {
	*mirrortest.Mirror
	t        *testing.T
	npm      *fakenpm.Registry
	upstream *fake.Server
}

// newFixture publishes lib 1.0.0 with an age of 30 days. It does not start the server.
func newFixture(t *testing.T) *fixture {
	f := &fixture{Mirror: mirrortest.New(t), t: t, npm: fakenpm.New()}
	f.upstream = f.AddUpstream("npm", f.npm, "/")
	f.publishVersion("1.0.0", 30*day)
	return f
}

func newStartedFixture(t *testing.T) *fixture {
	f := newFixture(t)
	f.Start("")
	return f
}

func (f *fixture) newRelease(version string, age time.Duration) fakenpm.Release {
	return fakenpm.Release{Name: "lib", Version: version, Published: f.Clock.Now().Add(-age)}
}

func (f *fixture) publishVersion(version string, age time.Duration) {
	f.npm.PublishReleases(f.newRelease(version, age))
}

// publishLargeVersion publishes an allowed version with size incompressible bytes, and returns its tarball.
func (f *fixture) publishLargeVersion(version string, size int) []byte {
	release := f.newRelease(version, 30*day)
	release.Payload = make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(release.Payload)
	f.npm.PublishReleases(release)
	return f.npm.GetTarball("lib", version)
}

func formatTarballPath(version string) string { return "/npm/lib/-/lib-" + version + ".tgz" }

func (f *fixture) listVersions(name string) []string {
	f.t.Helper()
	resp := f.Get("/npm/" + name)
	var packument struct {
		Versions map[string]struct{} `json:"versions"`
	}
	if err := json.Unmarshal(resp.Body, &packument); err != nil || resp.Status != http.StatusOK {
		f.t.Fatalf("index: %d %s (%v)", resp.Status, resp.Body, err)
	}
	return slices.Sorted(maps.Keys(packument.Versions))
}

// assertListed asserts that the index lists exactly versions, and that each can be downloaded.
func (f *fixture) assertListed(versions ...string) {
	f.t.Helper()
	if actual := f.listVersions("lib"); !slices.Equal(actual, versions) {
		f.t.Fatalf("the index lists %v, expected %v", actual, versions)
	}
	for _, version := range versions {
		f.assertServed(version)
	}
}

func (f *fixture) assertServed(version string) {
	f.t.Helper()
	resp := f.Get(formatTarballPath(version))
	if resp.Status != http.StatusOK || resp.Err != nil || string(resp.Body) != string(f.npm.GetTarball("lib", version)) {
		f.t.Fatalf("%s: %d %s, %d bytes, %v", version, resp.Status, resp.ReasonPhrase, len(resp.Body), resp.Err)
	}
}

func (f *fixture) assertDenied(version string, reasons ...string) {
	f.t.Helper()
	f.assertResponse(formatTarballPath(version), http.StatusForbidden, reasons...)
}

func (f *fixture) assertResponse(path string, status int, texts ...string) {
	f.t.Helper()
	resp := f.Get(path)
	if resp.Status != status {
		f.t.Fatalf("%s: %d %s, expected %d", path, resp.Status, resp.ReasonPhrase, status)
	}
	for _, text := range texts {
		if !strings.Contains(resp.ReasonPhrase+string(resp.Body), text) {
			f.t.Fatalf("%s: %q is not in %s", path, text, resp.Body)
		}
	}
}
