package inspect

import (
	"bytes"
	"crypto/rand"
	"encoding/hex"
	"net/http"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/wait"
	"offing/registry"
	"offing/registry/policy"
)

// publishHijack publishes name@1.0.1, whose only signal is in its content.
func (f *fixture) publishHijack(name string, ageInDays int) {
	f.publishRelease(name+"@1.0.0", 200, release{})
	f.publishFiles(name+"@1.0.1", ageInDays, obfuscatedCode, release{})
}

func (f *fixture) waitForAlert(text string) {
	f.t.Helper()
	wait.UntilTrue(f.t, "an alert says "+text, func() bool { return strings.Contains(f.GetLog(), text) })
}

func TestSuspicious_DeniedOnEveryRoute(t *testing.T) {
	f := startFixture(t, "")
	for _, name := range []string{"get", "range", "check", "warm"} {
		f.publishHijack(name, 10)
	}
	body := string(f.requireDownload("get@1.0.1", http.StatusForbidden).Body)
	for _, text := range []string{"suspicious", "obfuscation", "index.js:2", "Newest allowed version: 1.0.0", "offing request npm:get@1.0.1"} {
		if !strings.Contains(body, text) {
			t.Errorf("the denial lacks %q: %s", text, body)
		}
	}
	if response := f.Get("/npm"+formatTarballPath("range@1.0.1"), "Range", "bytes=0-"); response.Status != http.StatusForbidden {
		t.Errorf("range request: status %d", response.Status)
	}
	results, err := f.admin.CheckVersions(t.Context(), []registry.Spec{f.parseSpec("npm:check@1.0.1")})
	if err != nil || results[0].Verdict != policy.Suspicious || results[0].NearestAllowed != "1.0.0" || results[0].Signals[0].Line != 2 {
		t.Errorf("check: %+v, %v", results, err)
	}
	if result, err := f.admin.WarmVersion(t.Context(), api.WarmInput{Spec: f.parseSpec("npm:warm@1.0.1")}); err != nil || result.Verdict != policy.Suspicious {
		t.Errorf("warm: %+v, %v", result, err)
	}
	if page := f.Get("/dashboard/package?name=npm:get", "Authorization", "Bearer "+mirrortest.AdminToken); !bytes.Contains(page.Body, []byte("<code>index.js:2</code>")) {
		t.Errorf("the dashboard does not show the signal: %s", page.Body)
	}

	// The result is in the store, so another process hides the version without reading it.
	f.Restart()
	if f.isListed("get@1.0.1") || !f.isListed("get@1.0.0") || f.GetMetric("offing_scans_total") != 0 {
		t.Error("the stored result does not hide exactly the suspicious version")
	}
	f.AdvanceClock(81 * day)
	f.requireDownload("get@1.0.1", http.StatusOK)
}

func TestSuspicious_LargeFile(t *testing.T) {
	f := startFixture(t, "")
	padding := make([]byte, 1200<<10)
	_, _ = rand.Read(padding)
	large := files{"data.txt": hex.EncodeToString(padding)}
	f.publishRelease("large@1.0.0", 200, release{})
	f.publishFiles("large@1.0.1", 11, large, release{})
	f.publishFiles("large@1.0.2", 10, large.Merge(obfuscatedCode), release{})
	if response := f.requireDownload("large@1.0.1", http.StatusOK); !bytes.Equal(response.Body, f.npm.GetTarball("large", "1.0.1")) {
		t.Error("the inspected file differs from upstream's")
	}
	// On a slow machine the first response starts before the verdict, and is then aborted.
	if response := f.Get("/npm" + formatTarballPath("large@1.0.2")); response.Status != http.StatusForbidden && response.Err == nil {
		t.Errorf("the suspicious file was delivered with status %d", response.Status)
	}
	f.requireDownload("large@1.0.2", http.StatusForbidden)
}

func TestSuspicious_OnlyAnExceptionLiftsIt(t *testing.T) {
	f := startFixture(t, "fast_track = \"1d\"\n[[overrides]]\npackages = [\"npm:lib\"]\nmin_age = \"0s\"\n[rings.lab]\n")
	f.publishHijack("lib", 2)
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "npm", "lib", "0", "1.0.1", "HIGH"))
	f.SyncOSV()
	f.requireDownload("lib@1.0.1", http.StatusForbidden)

	token, rule := f.CreateToken("analyst", "lab"), f.createException("npm:lib@1.0.1", "lab")
	if signals := rule.Grants[0].Signals; len(signals) != 1 || signals[0].File != "index.js" {
		t.Errorf("the exception records the signals %v", signals)
	}
	f.requireDownload("lib@1.0.1", http.StatusOK, token)
	// That delivery does not allow the version for another ring, or after the exception has ended.
	f.Restart()
	f.requireDownload("lib@1.0.1", http.StatusForbidden)
	_, err := f.admin.RevokeRule(t.Context(), api.Revocation{ID: rule.ID, Reason: "done"})
	f.requireNoError(err)
	f.requireDownload("lib@1.0.1", http.StatusForbidden, token)
}

func TestPlan_ShowsSignalsOfHeldVersions(t *testing.T) {
	f := startFixture(t, "")
	f.publishRelease("app@1.0.0", 200, release{})
	f.publishRelease("app@1.0.1", 1, release{Dependencies: map[string]string{"lib": "1.0.1"}})
	f.publishHijack("lib", 1)
	preview, err := f.admin.PreviewException(t.Context(), "npm:app@1.0.1", "")
	f.requireNoError(err)
	if len(preview.Versions) != 2 || len(preview.Versions[1].Signals) != 1 || len(preview.Blockers) != 1 {
		t.Fatalf("the plan does not show the suspicious dependency: %+v", preview)
	}
	f.createException("npm:app@1.0.1", "")
	f.requireDownload("app@1.0.1", http.StatusOK)
	f.requireDownload("lib@1.0.1", http.StatusForbidden)
}

func TestModes(t *testing.T) {
	f := startFixture(t, "inspect.mode = \"off\"")
	for _, name := range []string{"off", "report", "ring"} {
		f.publishHijack(name, 10)
	}
	f.requireVerdict("npm:off@1.0.1", policy.Allowed)
	f.requireDownload("off@1.0.1", http.StatusOK)

	f.requireNoError(f.ReloadConfig("inspect.mode = \"report\""))
	f.requireDownload("report@1.0.1", http.StatusOK)
	wait.UntilTrue(t, "the download is logged with its waiver", func() bool {
		page, err := f.admin.GetEventPage(t.Context(), api.EventFilter{Kinds: []api.EventKind{api.EventDownload}})
		return err == nil && len(page.Events) == 2 && strings.Contains(page.Events[0].Reason+page.Events[1].Reason, "allowed by report mode, though suspicious")
	})
	f.requireNoError(f.ReloadConfig("inspect.mode = \"enforce\"\nmode = \"report\"\n[rings.strict]\nmode = \"enforce\""))
	f.requireDownload("ring@1.0.1", http.StatusOK)

	// Versions that were delivered before inspection was enforced stay in use, and raise an alert.
	token := f.CreateToken("ci", "strict")
	f.Restart()
	f.requireDownload("ring@1.0.1", http.StatusForbidden, token)
	f.requireDownload("report@1.0.1", http.StatusOK, token)
	f.AdvanceClock(time.Hour)
	f.requireDownload("off@1.0.1", http.StatusOK, token)
	f.waitForAlert("offing block npm:off@1.0.1")
	f.requireVerdict("npm:off@1.0.1", policy.Allowed, "obfuscation")
	f.requireDownload("off@1.0.1", http.StatusOK, token)
}

func TestBackground_AlertsDuringQuarantine(t *testing.T) {
	f := startFixture(t, "")
	for _, name := range []string{"unused", "used"} {
		f.publishRelease(name+"@1.0.0", 200, release{})
		f.isListed(name + "@1.0.0")
	}
	f.requireDownload("used@1.0.0", http.StatusOK)
	f.AdvanceClock(2 * time.Hour)
	for _, name := range []string{"unused", "used"} {
		f.publishFiles(name+"@1.0.1", 0, obfuscatedCode, release{})
		f.isListed(name + "@1.0.1")
	}
	f.waitForAlert("npm:used@1.0.1 is suspicious")
	if count := f.npmUpstream.CountRequests("/unused/-/"); count != 0 {
		t.Errorf("fetched %d tarballs of a package that was never delivered", count)
	}
}

func TestFailure_IsRetriedAndNeverAllowed(t *testing.T) {
	f := startFixture(t, "")
	f.publishRelease("established@1.0.0", 500, release{})
	f.publishFiles("baseline@1.0.0", 200, obfuscatedCode, release{})
	f.publishFiles("baseline@1.0.1", 10, obfuscatedCode, release{})
	f.publishRelease("lookup@1.0.0", 200, release{})
	f.publishRelease("lookup@1.0.1", 10, release{Dependencies: map[string]string{"established": "1"}})
	for spec, failingPath := range map[string]string{"baseline@1.0.1": formatTarballPath("baseline@1.0.0"), "lookup@1.0.1": "/established"} {
		removeFault := f.npmUpstream.InjectFault(failingPath, fake.RespondWithStatus(http.StatusInternalServerError))
		f.requireDownload(spec, http.StatusBadGateway)
		if explanation := f.requireVerdict("npm:"+spec, policy.Held); !explanation.Until.IsZero() || !strings.Contains(explanation.Reason, "500") {
			t.Errorf("%s is %s until %v", spec, explanation.Reason, explanation.Until)
		}
		if results, err := f.admin.CheckVersions(t.Context(), []registry.Spec{f.parseSpec("npm:" + spec)}); err != nil || results[0].Verdict != "" {
			t.Errorf("check of %s: %+v, %v", spec, results, err)
		}
		removeFault()
		f.requireDownload(spec, http.StatusOK)
	}

	// If the baseline is gone for good, everything in the release counts as added.
	f.publishFiles("gone@1.0.0", 200, obfuscatedCode, release{})
	f.publishFiles("gone@1.0.1", 10, obfuscatedCode, release{})
	f.npmUpstream.InjectFault(formatTarballPath("gone@1.0.0"), fake.RespondWithStatus(http.StatusNotFound))
	f.requireVerdict("npm:gone@1.0.1", policy.Suspicious, "obfuscation")
}

func TestReplacedContent_IsInspectedAgain(t *testing.T) {
	f := startFixture(t, "min_age = \"0s\"")
	f.publishRelease("lib@1.0.0", 200, release{})
	f.publishRelease("lib@1.0.1", 10, release{})
	f.requireDownload("lib@1.0.1", http.StatusOK)
	f.AdvanceClock(time.Hour)
	f.publishFiles("lib@1.0.1", 10, obfuscatedCode, release{})
	f.requireDownload("lib@1.0.1", http.StatusForbidden)
}

func TestNewPackages_OneApprovalCoversTheTree(t *testing.T) {
	f := startFixture(t, "[rings.agents]\nnew_packages = \"request\"")
	agent := f.CreateToken("agent", "agents")
	dependsOn := func(name string) release { return release{Dependencies: map[string]string{name: "^1.0.0"}} }
	f.publishRelease("app@1.0.0", 300, dependsOn("known"))
	f.publishRelease("known@1.0.0", 300, dependsOn("leaf"))
	f.publishRelease("leaf@1.0.0", 300, release{})
	f.publishRelease("leaf@1.1.0", 200, dependsOn("deep"))
	f.publishRelease("leaf@1.2.0", 1, release{})
	f.publishRelease("deep@1.0.0", 300, release{})
	f.publishRelease("invented@1.0.0", 300, release{})

	f.requireDownload("known@1.0.0", http.StatusForbidden, agent)
	f.requireDownload("known@1.0.0", http.StatusOK)
	f.requireDownload("known@1.0.0", http.StatusOK, agent)
	if body := string(f.requireDownload("app@1.0.0", http.StatusForbidden, agent).Body); !strings.Contains(body, "never delivered") || !strings.Contains(body, "offing request npm:app@1.0.0") {
		t.Errorf("the denial does not explain itself: %s", body)
	}
	request, err := f.NewAPIClient(agent).CreateRequest(t.Context(), api.NewRequest{Package: "npm:app@1.0.0", Reason: "needed"})
	f.requireNoError(err)
	if request.State != api.RequestOpen || len(request.Plan.Versions) != 3 {
		t.Fatalf("the request is %s for %d versions, expected open for 3", request.State, len(request.Plan.Versions))
	}
	_, err = f.admin.ApproveRequest(t.Context(), api.Approval{ID: request.ID})
	f.requireNoError(err)
	for spec, status := range map[string]int{"app@1.0.0": 200, "leaf@1.0.0": 200, "leaf@1.1.0": 200, "deep@1.0.0": 200, "leaf@1.2.0": 403, "invented@1.0.0": 403} {
		f.requireDownload(spec, status, agent)
	}
}
