package approval_test

import (
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
)

const day = 24 * time.Hour

const ringConfig = `
[rings.agents]
min_age = "14d"
[rings.humans]
[rings.security]
can = ["install", "request", "audit", "approve"]
`

// fixture is a mirror with three rings and a token in each. Its upstream has lib@1.0.0, published 30 days ago.
type fixture struct {
	*mirrortest.Mirror
	t        *testing.T
	npm      *fakenpm.Registry
	upstream *fake.Server

	agent, human, approver string
}

func newFixture(t *testing.T, configText string) *fixture {
	f := &fixture{Mirror: mirrortest.New(t), t: t, npm: fakenpm.New()}
	f.upstream = f.AddUpstream("npm", f.npm, "/")
	f.publishRelease("lib@1.0.0", 30*day)
	f.Start(configText + ringConfig)
	f.agent, f.human, f.approver = f.CreateToken("agent", "agents"), f.CreateToken("human", "humans"), f.CreateToken("approver", "security")
	return f
}

func splitSpec(spec string) (name, version string) {
	name, version, _ = strings.CutLast(spec, "@")
	return name, version
}

// publishRelease publishes spec, written name@version, at age before now. Each dependency is written name@range.
func (f *fixture) publishRelease(spec string, age time.Duration, dependencies ...string) fakenpm.Release {
	release := fakenpm.Release{Published: f.Clock.Now().Add(-age), Dependencies: map[string]string{}}
	release.Name, release.Version = splitSpec(spec)
	for _, dependency := range dependencies {
		name, versionRange := splitSpec(dependency)
		release.Dependencies[name] = versionRange
	}
	f.npm.PublishReleases(release)
	return release
}

func (f *fixture) fetchTarball(token, spec string) mirrortest.Response {
	return f.Get("/npm/"+strings.TrimPrefix(fakenpm.TarballPath(splitSpec(spec)), "/"), "Authorization", "Bearer "+token)
}

func (f *fixture) assertServed(token string, specs ...string) {
	f.t.Helper()
	for _, spec := range specs {
		if resp := f.fetchTarball(token, spec); resp.Status != http.StatusOK {
			f.t.Fatalf("%s: %d %s", spec, resp.Status, resp.ReasonPhrase)
		}
	}
}

func (f *fixture) assertDenied(token, spec, reason string) {
	f.t.Helper()
	if resp := f.fetchTarball(token, spec); resp.Status != http.StatusForbidden || !strings.Contains(resp.ReasonPhrase, reason) {
		f.t.Fatalf("%s: %d %s, expected 403 with %q", spec, resp.Status, resp.ReasonPhrase, reason)
	}
}

func (f *fixture) createException(spec string, advisories ...string) *api.Rule {
	f.t.Helper()
	return requireValue(f.NewAPIClient(f.approver).CreateException(f.t.Context(), api.NewException{Package: "npm:" + spec, Reason: "urgent", Advisories: advisories}))(f.t)
}

func (f *fixture) createRequest(token, spec string) *api.Request {
	f.t.Helper()
	return requireValue(f.NewAPIClient(token).CreateRequest(f.t.Context(), api.NewRequest{Package: "npm:" + spec, Reason: "the build needs it"}))(f.t)
}

func (f *fixture) listRules() []*api.Rule {
	return requireValue(f.NewAPIClient(f.approver).ListRules(f.t.Context(), false))(f.t)
}

// startReplica starts another mirror on the same store and upstream.
func (f *fixture) startReplica() *fixture {
	other := *f
	other.Mirror = mirrortest.New(f.t)
	other.Clock.SetTime(f.Clock.Now())
	other.Storage = f.Storage
	other.Start("npm.upstream = '" + f.upstream.URL + "'" + ringConfig)
	return &other
}

func requireValue[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

// assertAPIError returns a function that checks that err is an *api.Error with status and a summary that contains text.
func assertAPIError[T any](_ T, err error) func(t *testing.T, status int, text string) {
	return func(t *testing.T, status int, text string) {
		t.Helper()
		if apiErr, ok := errors.AsType[*api.Error](err); !ok || apiErr.Status != status || !strings.Contains(apiErr.Summary, text) {
			t.Fatalf("got %v, expected %d with %q", err, status, text)
		}
	}
}
