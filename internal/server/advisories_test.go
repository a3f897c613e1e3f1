package server_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/wait"
)

func TestAcceptAdvisories_RemovesRecordsOfShrunkenExport(t *testing.T) {
	a := startAuditFixture(t, "osv.refresh = '1s'")
	agentToken, admin := a.CreateToken("agent", "agents"), a.NewAPIClient(mirrortest.AdminToken)
	acceptance := api.AdvisoryAcceptance{Ecosystem: "npm", Reason: "a false report"}
	assertRejected := func(client *api.Client, acceptance api.AdvisoryAcceptance, cause string) {
		t.Helper()
		if _, err := client.AcceptAdvisories(t.Context(), acceptance); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("AcceptAdvisories(%+v) returned %v, expected an error that contains %q", acceptance, err, cause)
		}
	}
	a.OSV.AddRecords(osvtest.NewMalware("MAL-1", "npm", "lib", "1.4.0"))
	a.SyncOSV()
	assertRejected(admin, acceptance, "nothing to accept")

	a.OSV.RemoveRecord("MAL-1")
	if text := a.receiveAlert("advisories_shrunk").Text; !strings.Contains(text, "offing advisories accept npm") {
		t.Errorf("the alert names no next step: %s", text)
	}
	assertRejected(a.NewAPIClient(agentToken), acceptance, "admin")
	assertRejected(admin, api.AdvisoryAcceptance{Ecosystem: "npm"}, "--reason")
	assertRejected(admin, api.AdvisoryAcceptance{Ecosystem: "gems", Reason: "x"}, "does not serve")
	a.assertDownload(agentToken, "1.4.0", http.StatusForbidden)

	if accepted, err := admin.AcceptAdvisories(t.Context(), acceptance); err != nil || accepted.PreviousCount != 1 || accepted.Count != 0 {
		t.Fatalf("AcceptAdvisories returned %+v, %v", accepted, err)
	}
	a.assertDownload(agentToken, "1.4.0", http.StatusOK)
	page, err := admin.GetEventPage(t.Context(), api.EventFilter{Kinds: []api.EventKind{api.EventRule}})
	if err != nil || len(page.Events) != 1 || page.Events[0].Action != "accept" || page.Events[0].Reason != acceptance.Reason {
		t.Errorf("the rule events are %+v (%v), expected the acceptance", page.Events, err)
	}
}

func TestMaxAge_OldExportHoldsLaterVersions(t *testing.T) {
	t.Parallel()
	m, npm := mirrortest.New(t), fakenpm.New()
	getPastTime := func(days int) time.Time { return m.Clock.Now().AddDate(0, 0, -days) }
	npm.PublishReleases(fakenpm.Release{Name: "lib", Version: "1.0.0", Published: getPastTime(61)}, fakenpm.Release{Name: "lib", Version: "2.0.0", Published: getPastTime(20)})
	m.AddUpstream("npm", npm, "/")
	m.OSV.SetClock(func() time.Time { return getPastTime(60) })
	m.Start("")
	assertResponse(t, m.Get("/npm/lib/-/lib-1.0.0.tgz"), http.StatusOK, "")
	assertResponse(t, m.Get("/npm/lib/-/lib-2.0.0.tgz"), http.StatusForbidden, "osv.max_age")
	wait.UntilTrue(t, "the failure is active", func() bool { return m.GetMetric("offing_failures", `kind="advisories_expired"`) == 1 })
	m.Start("osv.max_age = '90d'")
	assertResponse(t, m.Get("/npm/lib/-/lib-2.0.0.tgz"), http.StatusOK, "")
	m.Start("osv.max_age = '7d'")
	m.OSV.SetClock(m.Clock.Now)
	m.SyncOSV()
	assertResponse(t, m.Get("/npm/lib/-/lib-2.0.0.tgz"), http.StatusOK, "")
}

func TestPrivatePackage_PublicMalwareRaisesOneAlert(t *testing.T) {
	private := fakenpm.New()
	old := time.Now().AddDate(-1, 0, 0)
	private.PublishReleases(fakenpm.Release{Name: "@acme/ui", Version: "1.0.0", Published: old}, fakenpm.Release{Name: "@acme/ui", Version: "2.0.0", Published: old})
	privateServer := fake.StartServer(private, time.Now)
	t.Cleanup(privateServer.Close)
	a := startAuditFixture(t, fmt.Sprintf("anonymous = 'default'\nnpm.private = [{ names = ['@acme/*'], upstream = %q }]", privateServer.URL))
	assertResponse(t, a.Get("/npm/@acme/ui/-/ui-2.0.0.tgz"), http.StatusOK, "")
	record := osvtest.NewMalware("MAL-1", "npm", "@acme/ui")
	a.OSV.AddRecords(record)
	a.SyncOSV()
	assertResponse(t, a.Get("/npm/@acme/ui/-/ui-1.0.0.tgz"), http.StatusOK, "")
	a.receiveAlert("dependency_confusion")

	record.Affected = slices.Clone(record.Affected)
	record.Affected[0].Versions = []string{"2.0.0"}
	a.OSV.AddRecords(record)
	a.SyncOSV()
	assertResponse(t, a.Get("/npm/@acme/ui/-/ui-1.0.0.tgz"), http.StatusOK, "")
	assertResponse(t, a.Get("/npm/@acme/ui/-/ui-2.0.0.tgz"), http.StatusForbidden, "MAL-1")
	if actual := a.receiveAlert("exposure"); actual.Version != "2.0.0" {
		t.Errorf("the exposure alert is %+v, expected one for 2.0.0", actual)
	}
	exposure, err := a.NewAPIClient(mirrortest.AdminToken).FindExposure(t.Context(), api.ExposureQuery{Advisories: []string{"MAL-1"}})
	if err != nil || len(exposure.Fetches) != 1 || exposure.Fetches[0].Version != "2.0.0" || len(a.alerts) > 0 {
		t.Errorf("the exposure is %+v (%v), with %d further alerts; expected only 2.0.0", exposure, err, len(a.alerts))
	}
}
