package server_test

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/wait"
)

func (a *auditFixture) listSegmentFiles() []string {
	files, _ := filepath.Glob(filepath.Join(a.Storage, "audit", "*.zst"))
	return files
}

func (a *auditFixture) assertPage(path string, text string) {
	a.t.Helper()
	assertResponse(a.t, a.Get(path, "Authorization", "Bearer "+mirrortest.AdminToken), http.StatusOK, text)
}

func TestExposure_ContinuesPastTruncatedSegment(t *testing.T) {
	a := startAuditFixture(t, "")
	a.assertDownload(mirrortest.AdminToken, "1.3.0", http.StatusOK)
	a.Stop()
	for _, path := range a.listSegmentFiles()[1:] { // The first segment has only the start event.
		if err := os.Truncate(path, 20); err != nil {
			t.Fatal(err)
		}
	}
	a.Start("")
	a.receiveAlert("audit_damaged")
	a.assertDownload(a.CreateToken("agent", "agents"), "1.4.0", http.StatusOK)
	a.OSV.AddRecords(osvtest.NewMalware("MAL-2026-1", "npm", "lib"))
	a.SyncOSV()
	if actual := a.receiveAlert("exposure"); !slices.Equal(actual.Identities, []string{"agent"}) || !actual.Incomplete {
		t.Errorf("got %+v", actual)
	}

	const warning = "The audit log may be incomplete from"
	a.assertPage("/metrics", `offing_failures{kind="audit_damaged"} 1`)
	a.assertPage("/", "Failure audit_damaged")
	for _, page := range []string{"/", "/dashboard/exposure?q=npm:lib", "/dashboard/activity", "/dashboard/identity?name=agent", "/dashboard/session?name=s"} {
		a.assertPage(page, warning)
	}
	_, offing := a.newShell(mirrortest.AdminToken)
	assertOutput(t, offing("exposure", "npm:lib@1.3.0"), 0, warning, "there may have been one")
	assertOutput(t, offing("exposure", "npm:lib", "--json"), 0, `"cause": "damaged"`)
	assertOutput(t, offing("log"), 0, warning, "npm:lib@1.4.0")
	assertOutput(t, offing("why"), 0, warning)
}

func TestAuditLog_SurvivesClockStepAcrossRestart(t *testing.T) {
	a := startAuditFixture(t, "")
	a.assertDownload(mirrortest.AdminToken, "1.4.0", http.StatusOK)
	a.Stop()
	a.Clock.Advance(730 * 24 * time.Hour)
	a.StartWithoutWait("")
	wait.UntilTrue(t, "the clock step is reported", func() bool { return strings.Contains(a.GetLog(), "kind=clock_step") })
	if events := a.listEvents(mirrortest.AdminToken, api.EventFilter{Kinds: []api.EventKind{api.EventDownload}}); len(events) != 1 {
		t.Errorf("got %+v", events)
	}
}

func TestAuditLog_DeletesExpiredEvents(t *testing.T) {
	a := startAuditFixture(t, "[audit]\nretention = \"1s\"")
	a.assertDownload(mirrortest.AdminToken, "1.4.0", http.StatusOK)
	wait.UntilTrue(t, "the start and the download are stored", func() bool { return len(a.listSegmentFiles()) > 1 })
	a.Clock.Advance(time.Minute)
	wait.UntilTrue(t, "the segment is deleted", func() bool { return len(a.listSegmentFiles()) == 0 })
}

func TestRecordEvents_EnforcesQuotaAndEventCount(t *testing.T) {
	a := startAuditFixture(t, "[audit]\nquota = \"1MiB\"")
	token := a.CreateToken("agent", "agents")
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, a.URL+api.Root+api.EventsPath, strings.NewReader(`{"events":[`+strings.Repeat("{},", 500_000)+"{}]}"))
	if err != nil {
		t.Fatal(err)
	}
	request.Header.Set("Authorization", "Bearer "+token)
	assertResponse(t, a.Do(request), http.StatusBadRequest, "500")

	child, err := a.NewAPIClient(token).CreateChildToken(t.Context(), api.NewToken{Name: "job"})
	if err != nil {
		t.Fatal(err)
	}
	events := slices.Repeat([]api.Event{{Kind: api.EventCall, Subject: strings.Repeat("x ", 2000)}}, 100)
	if err := a.NewAPIClient(token).RecordEvents(t.Context(), events); err != nil {
		t.Fatal(err)
	}
	err = a.NewAPIClient(child.Secret).RecordEvents(t.Context(), events)
	if apiErr, ok := errors.AsType[*api.Error](err); !ok || apiErr.Status != http.StatusTooManyRequests || !strings.Contains(apiErr.Summary, "audit.quota") {
		t.Errorf("error = %v, expected status 429", err)
	}
	a.receiveAlert("audit_quota")
	a.assertDownload(token, "1.4.0", http.StatusOK)
}

func TestAuditLog_RecordsRevokedAndExpiredTokens(t *testing.T) {
	a := startAuditFixture(t, "")
	admin := a.NewAPIClient(mirrortest.AdminToken)
	tokens, err := admin.CreateTokens(t.Context(), []api.NewToken{{Name: "brief", Ring: "agents", Lifetime: time.Minute}, {Name: "leaked", Ring: "agents"}})
	if err == nil {
		_, err = admin.RevokeToken(t.Context(), api.Revocation{ID: "leaked"})
	}
	if err != nil {
		t.Fatal(err)
	}
	a.Clock.Advance(2 * time.Minute)
	for range 3 {
		for _, secret := range []string{tokens[0].Secret, tokens[1].Secret, "offing_unknown"} {
			a.assertDownload(secret, "1.4.0", http.StatusUnauthorized)
		}
	}
	events := slices.DeleteFunc(a.listEvents(mirrortest.AdminToken, api.EventFilter{}), func(e api.Event) bool { return e.Action != "rejected" })
	if len(events) != 2 || events[0].Subject != "brief" || !strings.Contains(events[0].Reason, "expired") || events[1].Subject != "leaked" || events[1].Source != "127.0.0.1" {
		t.Errorf("got %+v", events)
	}
	if actual := a.receiveAlert("revoked_token_used"); !strings.Contains(actual.Text, "leaked") {
		t.Errorf("got %+v", actual)
	}
}

func TestExposure_RepeatsRemovalCheckForRestoredSegment(t *testing.T) {
	a := startAuditFixture(t, "")
	a.assertDownload(mirrortest.AdminToken, "1.4.0", http.StatusOK)
	a.Stop()
	segment := a.listSegmentFiles()[0]
	if err := os.Rename(segment, segment+".backup"); err != nil {
		t.Fatal(err)
	}
	a.Start("")
	a.npm.RemoveVersion("lib", "1.4.0")
	a.AdvanceClock(2 * time.Hour)
	a.assertDownload(mirrortest.AdminToken, "1.4.0", http.StatusForbidden)
	a.Stop()
	if err := os.Rename(segment+".backup", segment); err != nil || len(a.alerts) > 0 {
		t.Fatalf("error = %v, with %d alerts before the segment is restored", err, len(a.alerts))
	}
	a.Start("")
	if actual := a.receiveAlert("exposure"); actual.Key != "exposure/npm:lib@1.4.0/removed" {
		t.Errorf("got %+v", actual)
	}
}
