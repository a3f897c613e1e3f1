package dashboard_test

import (
	"encoding/base64"
	"fmt"
	"html"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/wait"

	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/registry/policy"
)

const (
	day   = 24 * time.Hour
	rings = `
[rings.agents]
[rings.partners]
packages = ["npm:@acme/*"]
can = ["install", "audit"]
[rings.security]
can = ["audit", "approve"]
`
)

// fixture is a mirror with several rings and tokens. All package names are fictional.
type fixture struct {
	*mirrortest.Mirror
	t        *testing.T
	npm      *fakenpm.Registry
	upstream *fake.Server
	tokens   map[string]string
}

var packageNames = []string{"@acme/ui-kit", "quillmark", "tidepool-orm", "lanternfish-cli", "fernlog", "@acme/billing", "brisket-router"}

// newFixture starts a mirror whose upstream has a 60-day-old version 2.3.0 of each of packageNames.
func newFixture(t *testing.T, configText string) *fixture {
	f := &fixture{Mirror: mirrortest.New(t), t: t, npm: fakenpm.New(), tokens: map[string]string{}}
	f.upstream = f.AddUpstream("npm", f.npm, "/")
	for _, name := range packageNames {
		f.publishVersion(name, "2.3.0", 60*day)
	}
	f.Start(configText + rings)
	for name, ring := range map[string]string{"ci": "default", "web-team": "default", "night-agent": "agents", "partner": "partners", "on-call": "security"} {
		f.tokens[name] = f.CreateToken(name, ring)
	}
	return f
}

func (f *fixture) publishVersion(name, version string, age time.Duration) {
	f.npm.PublishReleases(fakenpm.Release{Name: name, Version: version, Published: f.Clock.Now().Add(-age)})
}

func (f *fixture) getClient(identity string) *api.Client { return f.NewAPIClient(f.tokens[identity]) }

func (f *fixture) assertNoError(_ any, err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f *fixture) assertDownloadStatus(identity, session, name, version string, status int) {
	f.t.Helper()
	resp := f.Get("/npm/"+strings.TrimPrefix(fakenpm.TarballPath(name, version), "/"), "Authorization", "Bearer "+f.tokens[identity], api.SessionHeader, session)
	if resp.Status != status {
		f.t.Fatalf("%s@%s: %d %s, expected %d", name, version, resp.Status, resp.ReasonPhrase, status)
	}
}

// reportAgentEvent advances the clock and reports e as the identity night-agent.
func (f *fixture) reportAgentEvent(session string, e api.Event) {
	f.t.Helper()
	f.Clock.Advance(7 * time.Second)
	e.Time, e.Session = f.Clock.Now(), session
	f.assertNoError(nil, f.getClient("night-agent").RecordEvents(f.t.Context(), []api.Event{e}))
	f.Clock.Advance(time.Second)
}

func (f *fixture) getBasicAuth(identity string) string {
	return "Basic " + base64.StdEncoding.EncodeToString([]byte("any:"+f.tokens[identity]))
}

// assertPageContains asserts a page's status and that it contains each of texts, and returns the page. A text that
// starts with "!" must be absent.
func (f *fixture) assertPageContains(identity, path string, status int, texts ...string) string {
	f.t.Helper()
	resp := f.Get(path, "Authorization", f.getBasicAuth(identity))
	page := html.UnescapeString(string(resp.Body))
	if resp.Status != status {
		f.t.Fatalf("%s for %s: status %d, expected %d:\n%s", path, identity, resp.Status, status, page)
	}
	for _, text := range texts {
		if text, absent := strings.CutPrefix(text, "!"); strings.Contains(page, text) == absent {
			f.t.Fatalf("%s for %s: text %q, expected absent=%v:\n%s", path, identity, text, absent, page)
		}
	}
	return page
}

// simulateWeek generates a week of downloads, at most maxDownloadsPerStep in each six hours.
func (f *fixture) simulateWeek(maxDownloadsPerStep int) {
	random := rand.New(rand.NewPCG(1, 2))
	f.publishVersion("quillmark", "2.4.0", 0)
	f.publishVersion("fernlog", "2.2.0", 200*day)
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-test-0001", "npm", "fernlog", "0", "2.3.0", "HIGH"))
	for range 26 {
		f.AdvanceClock(6 * time.Hour)
		now := f.Clock.Now().UTC()
		load := []float64{0.15, 0.7, 1, 0.4}[now.Hour()/6] * (0.7 + 0.3*random.Float64())
		if now.Weekday() == time.Saturday || now.Weekday() == time.Sunday {
			load /= 3
		}
		for range int(load * float64(maxDownloadsPerStep)) {
			identity, session := "web-team", ""
			if random.IntN(3) > 0 {
				identity, session = "ci", fmt.Sprintf("build-%d", 4000+now.YearDay()*4+now.Hour()/6)
			}
			f.assertDownloadStatus(identity, session, packageNames[random.IntN(len(packageNames))], "2.3.0", http.StatusOK)
			if random.IntN(45) == 0 {
				f.assertDownloadStatus(identity, session, "fernlog", "2.2.0", http.StatusForbidden)
			}
		}
	}
}

// simulateDay generates an agent run, two requests, two rules, and a malware advisory for a downloaded version.
func (f *fixture) simulateDay() {
	ctx, run := f.t.Context(), "run-7f3a91"
	for i, name := range packageNames {
		f.publishVersion(name, "2.5.0", time.Duration(i+1)*19*time.Hour+time.Duration(i)*1033*time.Second)
		f.assertDownloadStatus("web-team", "", name, "2.5.0", http.StatusForbidden)
	}
	f.publishVersion("glint-color", "1.0.7", 9*day)
	f.AdvanceClock(47 * time.Minute)
	f.reportAgentEvent(run, api.Event{Kind: api.EventRun, Action: "start", Subject: "agent --task upgrade-router", Reason: "in /srv/shop"})
	f.reportAgentEvent(run, api.Event{Kind: api.EventCall, Action: "Bash", Subject: "npm install", Verdict: "pass"})
	for _, name := range packageNames[1:4] {
		f.assertDownloadStatus("night-agent", run, name, "2.3.0", http.StatusOK)
	}
	f.assertDownloadStatus("night-agent", run, "glint-color", "1.0.7", http.StatusOK)
	f.reportAgentEvent(run, api.Event{Kind: api.EventCall, Action: "Bash", Subject: "npm install brisket-router@latest", Verdict: "pass"})
	f.Get("/npm/brisket-router", "Authorization", "Bearer "+f.tokens["night-agent"], api.SessionHeader, run)
	f.assertDownloadStatus("night-agent", run, "brisket-router", "2.5.0", http.StatusForbidden)
	f.reportAgentEvent(run, api.Event{Kind: api.EventEgress, Action: "connect", Subject: "paste.test:443", Verdict: "deny", Reason: "it is not in egress.allow"})
	f.assertNoError(f.getClient("night-agent").CreateRequest(ctx, api.NewRequest{Package: "npm:brisket-router@2.5.0", Reason: "The task needs its fix for nested routes."}))
	f.assertNoError(f.getClient("night-agent").SubmitCall(ctx, api.NewCall{Tool: "Bash", Summary: "git push --force origin main", Digest: strings.Repeat("ab", 32), Reason: "It rewrites a shared branch."}))
	f.reportAgentEvent(run, api.Event{Kind: api.EventRun, Action: "exit", Subject: "agent", Reason: "status 0 after 48s"})

	f.assertNoError(f.getClient("on-call").CreateException(ctx, api.NewException{Package: "npm:@acme/ui-kit@2.5.0", Reason: "Our own release.", Lifetime: 3 * day}))
	f.assertNoError(f.getClient("on-call").CreateBlock(ctx, api.NewBlock{Targets: []policy.Target{newTarget("@wormwood/*")}, Reason: "The scope was taken over."}))
	f.OSV.AddRecords(osvtest.NewMalware("MAL-TEST-0412", "npm", "glint-color", "1.0.7"))
	f.AdvanceClock(25 * time.Minute)
	f.waitForPageText("on-call", "/dashboard/exposure", "MAL-TEST-0412")
	f.AdvanceClock(6 * time.Minute)
	f.assertDownloadStatus("ci", "build-4021", "glint-color", "1.0.7", http.StatusForbidden)
	f.Clock.Advance(3 * time.Minute)
}

func (f *fixture) waitForPageText(identity, path, text string) {
	f.t.Helper()
	wait.UntilTrue(f.t, path+" contains "+text, func() bool { return strings.Contains(f.assertPageContains(identity, path, http.StatusOK), text) })
}

func newTarget(name string) policy.Target {
	return policy.Target{Ecosystem: "npm", Name: name}
}
