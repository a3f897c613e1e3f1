package dashboard_test

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/registry/policy"
)

func TestIncident_FromAlertToBlock(t *testing.T) {
	t.Parallel()
	f, ctx := newFixture(t, ""), t.Context()
	f.simulateDay()
	for i := range 6 {
		f.assertNoError(f.getClient("on-call").CreateException(ctx, api.NewException{Package: "npm:" + packageNames[i+1] + "@2.5.0", Reason: "routine", Lifetime: time.Hour}))
	}
	for _, text := range []string{"MAL-TEST-0412", "The exception for npm:" + packageNames[6] + "@2.5.0"} {
		f.waitForPageText("on-call", "/dashboard/alerts", text)
	}
	const command = "offing block npm:glint-color@1.0.7 --reason 'malware, MAL-TEST-0412'"
	pages := []string{"/", "/dashboard/alerts", "/dashboard/exposure?q=npm:glint-color@1.0.7", "/dashboard/package?name=npm:glint-color", "/dashboard/release?name=npm:glint-color@1.0.7"}
	for _, path := range pages {
		page := f.assertPageContains("on-call", path, ok, command)
		if routine := strings.Index(page, "<b>expiring</b>"); routine >= 0 && routine < strings.Index(page, command) {
			t.Errorf("%s shows a routine alert above the malware alert", path)
		}
	}
	f.assertPageContains("night-agent", pages[3], ok, "!offing block")
	f.assertNoError(f.getClient("on-call").CreateBlock(ctx, api.NewBlock{Targets: []policy.Target{newTarget("glint-color")}, Reason: "worm"}))
	for _, path := range pages {
		f.assertPageContains("on-call", path, ok, "!offing block npm:", ">blocked</span>")
	}
}

func TestRefusals_GroupedAndFiltered(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	f.simulateDay()
	f.assertPageContains("on-call", "/?last=24h", ok, `href="./dashboard/refusals?last=24h"><span>Refusals`)
	for query, texts := range map[string][]string{
		"":                      {"9 refusals", "glint-color", "fernlog", "night-agent</a>, <a"},
		"by=identity":           {"9 refusals", `data-label="Refusals">7<`, "and 2 more"},
		"by=verdict":            {`data-label="Refusals">8<`},
		"verdict=malware":       {"1 refusal ", "!fernlog"},
		"q=Brisket_Router+2.5":  {"2 refusals", "!fernlog"},
		"identity=night&q=fern": {"No refusal matches"},
	} {
		f.assertPageContains("on-call", "/dashboard/refusals?"+query, ok, texts...)
	}
}

func TestOverview_ShowsFailingFilesAndUnparsableIndexes(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	restore := f.upstream.InjectFault("/quillmark/-/", fake.RespondWithStatus(http.StatusForbidden))
	f.assertDownloadStatus("ci", "", "quillmark", "2.3.0", http.StatusBadGateway)
	f.assertPageContains("on-call", "/", ok, "!No failures", "Fetching the file failed for 1 package. The last was npm:quillmark", "403")
	f.assertPageContains("web-team", "/", ok, "Fetching the file failed", "!quillmark")
	restore()
	f.assertDownloadStatus("ci", "", "quillmark", "2.3.0", ok)
	f.assertPageContains("on-call", "/", ok, "No failures")

	f.upstream.InjectFault("/fernlog", fake.RespondWithBody("application/json", "<html>"))
	f.assertDownloadStatus("ci", "", "fernlog", "2.3.0", http.StatusBadGateway)
	f.assertPageContains("on-call", "/", ok, "!No failures", "Fetching the index failed for 1 package. The last was npm:fernlog")
}

func TestRequests_ShowCurrentPlanAndOnlyUsableCommands(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "[rings.leads]\ncan = ['install', 'request', 'approve']\n")
	f.tokens["lead"] = f.CreateToken("lead", "leads")
	f.publishVersion("fernlog", "2.4.0", time.Hour)
	f.assertNoError(f.getClient("lead").CreateRequest(t.Context(), api.NewRequest{Package: "npm:fernlog@2.4.0", Reason: "fix"}))
	f.assertPageContains("on-call", "/dashboard/requests", ok, "offing approve ", "!GHSA-test")
	f.assertPageContains("lead", "/dashboard/requests", ok, "!offing approve ", "offing deny ")
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-test-0003", "npm", "fernlog", "2.4.0", "", "HIGH"))
	f.SyncOSV()
	f.assertPageContains("on-call", "/dashboard/requests", ok, "GHSA-test-0003", ">vulnerable<")

	f.assertNoError(f.getClient("ci").CreateRequest(t.Context(), api.NewRequest{Package: "npm:fernlog@2.4.0", Reason: "fix"}))
	f.assertPageContains("ci", "/dashboard/requests", ok, "awaits an approver", "!offing approve ", "!offing deny ")
}

func TestDashboard_HelpRedirectAndNotFound(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	expected := f.Get("/dashboard/rules", "Accept", "text/html")
	if expected.Status != http.StatusUnauthorized || expected.Header.Get("WWW-Authenticate") == "" || !strings.Contains(string(expected.Body), "as the password") {
		t.Fatalf("without a token: %d %v %s", expected.Status, expected.Header, expected.Body)
	}
	f.assertNoError(f.NewAPIClient(mirrortest.AdminToken).RevokeToken(t.Context(), api.Revocation{ID: "web-team"}))
	for _, token := range []string{"wrong", "offing_unknown", f.tokens["web-team"]} {
		for _, path := range []string{"/", "/dashboard/package?name=npm:fernlog", "/dashboard/missing"} {
			if actual := f.Get(path, "Accept", "text/html", "Authorization", token); actual.Status != expected.Status || string(actual.Body) != string(f.Get(path, "Accept", "text/html").Body) {
				t.Errorf("%s with %s: %d %s", path, token, actual.Status, actual.Body)
			}
		}
	}
	for _, path := range []string{"/dashboard", "/dashboard/"} {
		if resp := f.Get(path); resp.Status != http.StatusSeeOther || resp.Header.Get("Location") != f.URL+"/" {
			t.Errorf("%s: %d to %q, expected a redirect to the overview", path, resp.Status, resp.Header.Get("Location"))
		}
	}
	f.assertPageContains("ci", "/dashboard/rulez", http.StatusNotFound, "no such page", `href="./dashboard/rules"`)
}

func TestSearch_ToleratesSpellingAndReportsUnknownNames(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	f.simulateDay()
	requestCount := f.upstream.CountRequests("/")
	for query, texts := range map[string][]string{
		"npm:tidepool-orm 2.3.0": {"tidepool-orm", ">allowed<", "!never seen"},
		"Tidepool_ORM":           {"Similar names", "tidepool-orm"},
		"tidepool-orm":           {"tidepool-orm", "!never seen", "!is an advisory"},
		"quilmark":               {"never seen the name quilmark", "quillmark"},
		"pkg:npm/fernlog@9.9":    {"has no version 9.9"},
		"@acme/ui-kit@2.5.0":     {"@acme/ui-kit", "<code>2.5.0"},
		"pypi:widget_12":         {"never seen the name widget-12"},
		"mal-test-0412":          {"is an advisory"},
	} {
		f.assertPageContains("on-call", "/dashboard/search?q="+url.QueryEscape(query), ok, texts...)
	}
	f.assertPageContains("on-call", "/dashboard/exposure?q=npm:tidepool-orm+2.3.0", ok, "night-agent")
	f.assertPageContains("on-call", "/dashboard/exposure?q=tidepool-orm", ok, "Show downloads", "!no current advisory")
	f.assertPageContains("on-call", "/dashboard/exposure?q=npm:tidepool-orm@9.0.0", ok, "has no version 9.0.0")
	f.assertPageContains("on-call", "/dashboard/package?name=npm:fernlog@9.0.0", ok, "has no version 9.0.0")
	f.assertPageContains("ci", "/dashboard/search?q=fernlo", ok, "You have not requested", "!fernlog")
	if count := f.upstream.CountRequests("/") - requestCount; count != 0 {
		t.Errorf("the searches sent %d requests upstream", count)
	}
}

func TestRelease_ShowsSignalsAndCodeOnlyToApprovers(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	f.publishSuspiciousVersion()
	const path = "/dashboard/release?name=npm:quillmark@2.3.1"
	f.assertPageContains("ci", path, ok, ">suspicious<", "install-script", "differences are not shown", "!collectKeys")
	f.assertPageContains("on-call", path, ok, "install-script", "Compared with 2.3.0", "+collectKeys()", "offing block npm:quillmark@2.3.1")
	f.assertPageContains("on-call", "/dashboard/release?name=npm:quillmark@3.0.0", http.StatusNotFound, "has no version")
}

func (f *fixture) publishSuspiciousVersion() {
	f.npm.PublishReleases(fakenpm.Release{
		Name: "quillmark", Version: "2.3.1", Published: f.Clock.Now().Add(-10 * day),
		Scripts: map[string]string{"postinstall": "node setup.js"}, Files: map[string]string{"setup.js": "collectKeys()\n"},
	})
}

func (f *fixture) reportMachine(identity, machine, verdict string, cachedVersions ...string) {
	f.Clock.Advance(time.Minute)
	summary := api.Event{Kind: api.EventDoctor, Action: api.DoctorSummary, ID: fmt.Sprint(f.Clock.Now().Unix()), Subject: machine, Verdict: verdict, Reason: "uses the mirror: npm"}
	events := []api.Event{summary}
	for _, version := range cachedVersions {
		events = append(events, api.Event{Kind: api.EventDoctor, Action: api.DoctorCached, ID: summary.ID, Subject: machine, Verdict: "malware", Package: "npm:glint-color", Version: version})
	}
	f.assertNoError(nil, f.getClient(identity).RecordEvents(f.t.Context(), events))
}

func TestMachines_ShowLastReportOfEach(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	f.reportMachine("web-team", "ana@laptop", api.DoctorBypassed, "1.0.6")
	f.reportMachine("web-team", "ana@laptop", api.DoctorConfigured, "1.0.7")
	f.reportMachine("ci", "ana@laptop", api.DoctorConfigured)
	f.assertPageContains("on-call", "/dashboard/machines", ok, "Machines</span><b>2<", "bypass</span><b>0<", "cache</span><b>1<", "1.0.7", "!1.0.6")
	f.assertPageContains("ci", "/dashboard/machines", ok, "Machines</span><b>1<", "!glint-color")
}
