package identity

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakeoidc"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/wait"
)

const rings = `
[rings.ci]
can = ["install"]
[rings.agents]
[rings.security]
can = ["install", "request", "audit", "approve"]
`

var libFile = "/npm/" + fakenpm.TarballPath("lib", "1.0.0")

// fixture is a mirror whose package lib has the allowed version 1.0.0 and the held version 1.1.0.
type fixture struct {
	*mirrortest.Mirror
	t            *testing.T
	issuer       *fakeoidc.Issuer
	issuerServer *fake.Server
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	f, npm := &fixture{Mirror: mirrortest.New(t), t: t}, fakenpm.New()
	npm.PublishReleases(
		fakenpm.Release{Name: "lib", Version: "1.0.0", Published: f.Clock.Now().AddDate(0, -6, 0)},
		fakenpm.Release{Name: "lib", Version: "1.1.0", Published: f.Clock.Now().Add(-time.Hour)})
	f.AddUpstream("npm", npm, "/")
	f.issuer = fakeoidc.New(f.Clock.Now)
	f.issuerServer = fake.StartServer(f.issuer, f.Clock.Now)
	f.issuer.URL = f.issuerServer.URL
	t.Cleanup(f.issuerServer.Close)
	return f
}

func (f *fixture) formatJobIssuer(pattern string) string {
	return fmt.Sprintf("[[oidc]]\nissuer = %q\naudience = 'offing'\n[[oidc.rules]]\nclaims = { repository = %q }\nring = 'ci'\nname = '{repository}'\n", f.issuer.URL, pattern)
}

func (f *fixture) assertStatus(description, token string, expected int) {
	f.t.Helper()
	if resp := f.Get(libFile, "Authorization", "Bearer "+token); resp.Status != expected {
		f.t.Errorf("%s: status %d %s, expected %d", description, resp.Status, resp.ReasonPhrase, expected)
	}
}

// waitForDownload waits until the exposure report of lib has an identity that starts with prefix.
func (f *fixture) waitForDownload(prefix string) {
	f.t.Helper()
	wait.UntilTrue(f.t, "the exposure report names "+prefix, func() bool {
		exposure := requireResult(f.NewAPIClient(mirrortest.AdminToken).FindExposure(f.t.Context(), api.ExposureQuery{Packages: []string{"npm:lib"}}))
		for _, row := range exposure.Fetches {
			if strings.HasPrefix(row.Identity, prefix) {
				return true
			}
		}
		return false
	})
}

func requireResult[T any](result T, err error) T {
	if err != nil {
		panic(err)
	}
	return result
}
