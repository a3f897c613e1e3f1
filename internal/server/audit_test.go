package server_test

import (
	"encoding/json/v2"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/server/alert"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

// auditFixture is a mirror with a webhook. Its package lib has versions 1.3.0, 1.4.0 and 1.5.0, the last of which is
// held.
type auditFixture struct {
	*mirrortest.Mirror
	t      *testing.T
	npm    *fakenpm.Registry
	alerts chan alert.Alert
}

func startAuditFixture(t *testing.T, configText string) *auditFixture {
	t.Parallel()
	a := &auditFixture{Mirror: mirrortest.New(t), t: t, npm: fakenpm.New(), alerts: make(chan alert.Alert, 100)}
	for i, days := range []int{60, 30, 1} {
		a.npm.PublishReleases(fakenpm.Release{Name: "lib", Version: fmt.Sprintf("1.%d.0", 3+i), Published: a.Clock.Now().AddDate(0, 0, -days)})
	}
	receiver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var actual alert.Alert
		if err := json.UnmarshalRead(r.Body, &actual); err == nil {
			a.alerts <- actual
		}
	}))
	t.Cleanup(receiver.Close)
	a.AddUpstream("npm", a.npm, "/")
	a.Start(fmt.Sprintf("%s\n[webhook]\nurl = %q\n[rings.agents]\ncan = [\"install\", \"request\"]", configText, receiver.URL+"/hook?x=1"))
	return a
}

func (a *auditFixture) assertDownload(token, version string, status int, header ...string) {
	a.t.Helper()
	assertResponse(a.t, a.Get("/npm/lib/-/lib-"+version+".tgz", append(header, "Authorization", "Bearer "+token)...), status, "")
}

func (a *auditFixture) receiveAlert(kind string) alert.Alert {
	a.t.Helper()
	select {
	case actual := <-a.alerts:
		if actual.Kind != kind {
			a.t.Fatalf("got %+v, expected an alert of kind %s", actual, kind)
		}
		return actual
	case <-time.After(time.Minute):
		a.t.Fatalf("no alert of kind %s; the mirror logged:\n%s", kind, a.GetLog())
		return alert.Alert{}
	}
}

func (a *auditFixture) listEvents(token string, filter api.EventFilter) []api.Event {
	a.t.Helper()
	events, err := a.NewAPIClient(token).ListEvents(a.t.Context(), filter)
	if err != nil {
		a.t.Fatal(err)
	}
	return events
}

func (a *auditFixture) newShell(token string) (*mirrortest.Shell, func(args ...string) mirrortest.Result) {
	sh := mirrortest.NewShell(a.t)
	sh.Setenv("OFFING_SERVER", a.URL)
	sh.Setenv("OFFING_TOKEN", token)
	return sh, func(args ...string) mirrortest.Result { return sh.Run(mirrortest.GetBinary(a.t), args...) }
}

func assertOutput(t *testing.T, actual mirrortest.Result, code int, texts ...string) {
	t.Helper()
	if actual.Code != code || slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(actual.Output, text) }) {
		t.Errorf("got status %d, expected %d with %q:\n%s", actual.Code, code, texts, actual.Output)
	}
}

func TestAuditLog_ListsHiddenVersionForCaller(t *testing.T) {
	a := startAuditFixture(t, "")
	token := a.CreateToken("dev", "agents")
	sh, offing := a.newShell(token)
	assertOutput(t, offing("why"), 0, "No version was denied")
	sh.WriteFile("package.json", "{}")
	sh.WriteFile(".npmrc", fmt.Sprintf("registry=%s/npm/\n%s/npm/:_authToken=%s\n", a.URL, strings.TrimPrefix(a.URL, "http:"), token))
	sh.MustRun("npm", "install", "--no-audit", "lib@^1")
	assertResponse(t, a.Get("/npm/lib", "Authorization", "Bearer "+token), http.StatusOK, "1.4.0")
	a.assertDownload(token, "1.5.0", http.StatusForbidden)
	a.assertDownload(mirrortest.AdminToken, "1.3.0", http.StatusOK)

	log := offing("log", "--package", "npm:lib")
	assertOutput(t, log, 0, "npm:lib: 1.5.0 (held)", "npm:lib@1.4.0", "npm:lib@1.5.0 is held")
	if events := offing("log", "--json", "--kind", "download,hidden").Output; strings.Count(events, "\n") != 2 || !strings.Contains(events, `"client":"npm/`) {
		t.Errorf("expected one event of each kind:\n%s", events)
	}
	assertOutput(t, offing("why", "--all"), 0, "Refused", "Newest allowed version: 1.4.0", "Hidden", "npm:lib@1.5.0 is held until")
	assertOutput(t, offing("exposure", "npm:lib"), 1, "audit")
	assertOutput(t, offing("log", "--kind", "downloads"), 2, "not an event kind")
	assertOutput(t, offing("log", "--since", "3"), 2, "needs a unit")
}

func TestExposure_MalwareRaisesOneAlert(t *testing.T) {
	a := startAuditFixture(t, "")
	a.assertDownload(a.CreateToken("agent", "agents"), "1.4.0", http.StatusOK)
	a.assertDownload(a.CreateToken("other", "agents"), "1.3.0", http.StatusOK)
	record := osvtest.NewMalware("MAL-2026-1", "npm", "lib", "1.4.0")
	record.Aliases = []string{"GHSA-abcd-efgh-ijkl"}
	a.OSV.AddRecords(record)
	a.SyncOSV()
	actual := a.receiveAlert("exposure")
	if !slices.Equal(actual.Identities, []string{"agent"}) || actual.Version != "1.4.0" || !strings.Contains(actual.Text, "malware (MAL-2026-1). It was fetched by agent") {
		t.Errorf("got %+v", actual)
	}
	assertResponse(t, a.Get("/metrics", "Authorization", "Bearer "+mirrortest.AdminToken), http.StatusOK, `offing_alerts_total{kind="exposure"} 1`)
	if !strings.Contains(a.GetLog(), "fetched by agent") {
		t.Errorf("the log does not contain the alert:\n%s", a.GetLog())
	}

	// A version that is flagged while the mirror is stopped raises an alert at startup, and earlier alerts are not
	// repeated.
	a.Stop()
	a.OSV.AddRecords(osvtest.NewMalware("MAL-2026-2", "npm", "lib", "1.3.0"))
	a.Start("")
	a.SyncOSV()
	if actual := a.receiveAlert("exposure"); !slices.Equal(actual.Identities, []string{"other"}) {
		t.Errorf("got %+v", actual)
	}
	if events := a.listEvents(mirrortest.AdminToken, api.EventFilter{Kinds: []api.EventKind{api.EventAlert}}); len(events) != 2 {
		t.Errorf("got %+v", events)
	}

	sh, offing := a.newShell(mirrortest.AdminToken)
	byAlias := offing("exposure", "ghsa-ABCD-efgh-ijkl")
	if assertOutput(t, byAlias, 0, "npm:lib@1.4.0, malware (MAL-2026-1)", "agent", "sha512:"); strings.Contains(byAlias.Output, "other") {
		t.Errorf("the output includes an unaffected identity:\n%s", byAlias.Output)
	}
	sh.WriteFile("worm.txt", "\ufeff# the list\r\nnpm:l*@<1.4\r\nMAL-2026-1\r\n")
	assertOutput(t, offing("exposure", "--from", "worm.txt", "--json"), 0, `"identity": "agent"`, `"identity": "other"`)
	assertOutput(t, offing("exposure", "npm:lib@1.5.0"), 0, "no matching download")
	assertOutput(t, offing("exposure", "CVE-2026-404"), 2, "has no current advisory")
}

func TestExposure_RemovalRaisesAlert(t *testing.T) {
	a := startAuditFixture(t, "")
	token := a.CreateToken("agent", "agents")
	a.assertDownload(token, "1.4.0", http.StatusOK)
	a.npm.RemoveVersion("lib", "1.4.0")
	a.AdvanceClock(2 * time.Hour)
	a.assertDownload(token, "1.4.0", http.StatusForbidden)
	if actual := a.receiveAlert("exposure"); actual.Key != "exposure/npm:lib@1.4.0/removed" || !slices.Equal(actual.Identities, []string{"agent"}) {
		t.Errorf("got %+v", actual)
	}
}

func TestExposure_RequestsHeldFix(t *testing.T) {
	a := startAuditFixture(t, "")
	a.assertDownload(a.CreateToken("agent", "agents"), "1.4.0", http.StatusOK)
	a.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "npm", "lib", "1.4.0", "1.5.0", "HIGH"))
	a.SyncOSV()
	a.receiveAlert("exposure")
	a.receiveAlert("request")
	requests, err := a.NewAPIClient(mirrortest.AdminToken).ListRequests(t.Context(), false)
	if err != nil || len(requests) != 1 || requests[0].Ring != "agents" || !strings.Contains(requests[0].FormatSubject(), "npm:lib@1.5.0") {
		t.Errorf("got %+v, %v", requests, err)
	}
}

func TestAuditLog_ReportModeRecordsWaivedCauses(t *testing.T) {
	a := startAuditFixture(t, `mode = "report"`)
	a.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "npm", "lib", "0", "1.4.0", "HIGH"))
	a.SyncOSV()
	for _, version := range []string{"1.3.0", "1.4.0", "1.5.0"} {
		a.assertDownload(mirrortest.AdminToken, version, http.StatusOK)
	}
	events := a.listEvents(mirrortest.AdminToken, api.EventFilter{Waived: true})
	if len(events) != 2 || events[0].Waived[0].Ref != "GHSA-1" || !strings.HasPrefix(events[1].Reason, "allowed by report mode, though held") {
		t.Errorf("got %+v", events)
	}
	// The advisory that was waived at download time raises no alert. If it did, that alert would arrive first.
	a.OSV.AddRecords(osvtest.NewMalware("MAL-1", "npm", "lib", "1.4.0"))
	a.SyncOSV()
	if actual := a.receiveAlert("exposure"); actual.Version != "1.4.0" {
		t.Errorf("got %+v", actual)
	}
	found, err := a.NewAPIClient(mirrortest.AdminToken).FindExposure(t.Context(), api.ExposureQuery{Advisories: []string{"GHSA-1"}})
	if err != nil || len(found.Fetches) != 1 || found.Fetches[0].Version != "1.3.0" {
		t.Errorf("got %+v, %v", found, err)
	}
}

func TestRecordEvents_SetsIdentityTruncatesAndMasks(t *testing.T) {
	a := startAuditFixture(t, "")
	token, earlier := a.CreateToken("agent", "agents"), a.Clock.Now().Add(-time.Hour).Truncate(time.Second)
	if err := a.NewAPIClient(token).RecordEvents(t.Context(), []api.Event{{Kind: api.EventCall}, {Kind: api.EventDownload}}); err == nil {
		t.Error("a client-reported download event was accepted")
	}
	err := a.NewAPIClient(token).RecordEvents(t.Context(), []api.Event{
		{Kind: api.EventCall, Time: earlier, Identity: "admin", Ring: "default", Session: "s", Subject: "echo " + token + " " + strings.Repeat("x", 100_000)},
		{Kind: api.EventEgress, Time: earlier.AddDate(1, 0, 0), Session: "s"},
	})
	if err != nil {
		t.Fatal(err)
	}
	a.assertDownload(token, "1.4.0", http.StatusOK, "User-Agent", "tool/1 "+token+strings.Repeat(" x", 9000), api.SessionHeader, "s")
	a.Restart()
	events := a.listEvents(token, api.EventFilter{Session: "s"})
	if len(events) != 3 || !events[0].Time.Equal(earlier) || events[1].Time.After(a.Clock.Now()) {
		t.Fatalf("got %+v", events)
	}
	for _, e := range events {
		if text := fmt.Sprint(e); e.Identity != "agent" || e.Ring != "agents" || strings.Contains(text, token) || len(text) > 5000 {
			t.Errorf("got %.500s", text)
		}
	}
}

func TestAlerts_MissingStore(t *testing.T) {
	a := startAuditFixture(t, "")
	a.assertDownload(mirrortest.AdminToken, "1.4.0", http.StatusOK)
	if err := os.Rename(a.Storage, a.Storage+".moved"); err != nil {
		t.Fatal(err)
	}
	a.assertDownload(mirrortest.AdminToken, "1.4.0", http.StatusOK)
	a.receiveAlert("store")
	if err := os.Rename(a.Storage+".moved", a.Storage); err != nil {
		t.Fatal(err)
	}
	if events := a.listEvents(mirrortest.AdminToken, api.EventFilter{Kinds: []api.EventKind{api.EventDownload}}); len(events) != 2 {
		t.Errorf("got %+v", events)
	}
}

func TestAuditLog_SessionTimelineIncludesInferredDownloads(t *testing.T) {
	a := startAuditFixture(t, "")
	agent, other := a.CreateToken("agent", "agents"), a.CreateToken("other", "agents")
	call := func(session, verdict string) {
		a.Clock.Advance(time.Second)
		if err := a.NewAPIClient(agent).RecordEvents(t.Context(), []api.Event{{Time: a.Clock.Now(), Kind: api.EventCall, Session: session, Verdict: verdict}}); err != nil {
			t.Fatal(err)
		}
		a.Clock.Advance(time.Second)
	}
	a.assertDownload(agent, "1.3.0", http.StatusOK)
	call("first", "pass")
	a.assertDownload(other, "1.3.0", http.StatusOK)
	call("second", "deny")
	a.assertDownload(agent, "1.5.0", http.StatusForbidden)
	call("second", "pass")
	a.assertDownload(agent, "1.4.0", http.StatusOK)
	a.Clock.Advance(time.Hour)
	a.assertDownload(agent, "1.3.0", http.StatusOK)

	for session, expected := range map[string]string{"first": "call, refusal 1.5.0?", "second": "call, call, download 1.4.0?"} {
		var actual []string
		for _, e := range a.listEvents(mirrortest.AdminToken, api.EventFilter{Session: session}) {
			actual = append(actual, strings.TrimSpace(fmt.Sprint(e.Kind, " ", e.Version))+map[bool]string{true: "?"}[e.Inferred])
		}
		if strings.Join(actual, ", ") != expected {
			t.Errorf("%s: got %q, expected %s", session, actual, expected)
		}
	}
}
