package maven_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"offing/internal/ecosystem"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakemaven"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/texttest"
	"offing/maven"
)

const (
	day     = 24 * time.Hour
	libName = "org.demo:lib"
)

// fixture is a whole server with a fake default repository.
type fixture struct {
	*mirrortest.Mirror
	t          *testing.T
	repository *fakemaven.Repository
	upstream   *fake.Server
}

// newFixture publishes libName 1.0 with an age of 30 days, and 2.0 with an age of one day. It does not start the server.
func newFixture(t *testing.T) *fixture {
	t.Parallel()
	f := &fixture{Mirror: mirrortest.New(t), t: t, repository: fakemaven.New()}
	f.UseEcosystems(ecosystem.NewSet(maven.New()))
	f.upstream = f.AddUpstream("maven", f.repository, "/")
	f.repository.PublishReleases(f.newRelease(libName, "1.0", 30*day), f.newRelease(libName, "2.0", day))
	return f
}

func (f *fixture) newRelease(name, version string, age time.Duration, dependencies ...string) fakemaven.Release {
	return fakemaven.Release{Name: name, Version: version, Published: f.Clock.Now().Add(-age), Dependencies: dependencies}
}

// startRepository starts another upstream with releases.
func (f *fixture) startRepository(releases ...fakemaven.Release) *fake.Server {
	repository := fakemaven.New()
	repository.PublishReleases(releases...)
	server := fake.StartServer(repository, f.Clock.Now)
	f.t.Cleanup(server.Close)
	return server
}

// assertResponse requests path, which is relative to the mount, and requires the status and each of parts in the body.
func (f *fixture) assertResponse(path string, status int, parts ...string) mirrortest.Response {
	f.t.Helper()
	resp := f.Get("/maven/" + path)
	if resp.Status != status || resp.Err != nil {
		f.t.Errorf("%s: status %d %s, error %v; expected status %d", path, resp.Status, resp.ReasonPhrase, resp.Err, status)
	} else {
		texttest.AssertContains(f.t, string(resp.Body), parts...)
	}
	return resp
}

// assertListedVersions requires the metadata of name to list exactly versions.
func (f *fixture) assertListedVersions(name string, versions ...string) {
	f.t.Helper()
	text := strings.Join(strings.Fields(string(f.assertResponse(fakemaven.MetadataPath(name), http.StatusOK).Body)), "")
	highest := versions[len(versions)-1]
	texttest.AssertContains(f.t, text, "<latest>"+highest+"</latest><release>"+highest+"</release><versions><version>"+
		strings.Join(versions, "</version><version>")+"</version></versions>")
}

func formatLibPath(version, suffix string) string {
	return fakemaven.FilePath(libName, version, suffix)
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
