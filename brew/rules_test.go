package brew_test

import (
	"bytes"
	"encoding/json/v2"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakebrew"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/wait"
	"offing/registry"
	"offing/registry/policy"
)

func TestMirror_RingsAndTokens(t *testing.T) {
	f := newFixture(t)
	first := f.homebrew.SignIndexAt(f.Clock.Now().Add(-15 * day))
	f.startMirror("[rings.agents]\nmin_age = '14d'")
	bottle := f.putFormula("xz", "1")
	second := f.publishIndex()
	f.advanceAndPoll(8 * day)
	agent := []string{"Authorization", "Bearer " + f.CreateToken("agent", "agents")}
	f.assertIndex(second)
	f.assertIndex(second, "Authorization", "Bearer offing_wrong")
	f.assertIndex(first, agent...)
	f.assertBottleDenied(bottle, "minimum age 14d", agent...)
	f.assertBottleServed(bottle, "Authorization", "Bearer "+f.CreateToken("person", "default"))
	if resp := f.Get("/brew"+bottle.Blob, "Authorization", "Bearer QQ=="); resp.Status != http.StatusUnauthorized {
		t.Errorf("status without a token = %d, expected 401", resp.Status)
	}
}

func TestMirror_AdvisoriesBlockWhenConfigured(t *testing.T) {
	f := newFixture(t)
	bottle := f.putFormula("xz", "1.2")
	f.homebrew.AddAdvisory("xz", osvtest.NewVulnerability("BREW-xz-1", "Homebrew", "xz", "0", "1.2_1", "HIGH"))
	f.startWithAgedIndex("")
	wait.UntilTrue(f.t, "the advisory is loaded", func() bool { return slices.Equal(f.explainPackage("brew:xz").Advisories, []string{"BREW-xz-1"}) })
	f.assertBottleServed(bottle)
	f.upstream.InjectFault("/api/advisories.json", fake.RespondWithStatus(http.StatusInternalServerError))
	f.startMirror("block = 'high'") // The stored copy of the feed is used.
	wait.UntilTrue(f.t, "the feed is loaded", func() bool { return f.Get("/brew"+bottle.Blob).Status != http.StatusServiceUnavailable })
	f.assertBottleDenied(bottle, "vulnerable (BREW-xz-1, high, fixed in 1.2_1)")
}

func TestMirror_ShrunkenFeedKeepsAdvisoriesUntilAccepted(t *testing.T) {
	f := newFixture(t)
	bottle := f.putFormula("xz", "5.6")
	f.homebrew.AddAdvisory("xz", osvtest.NewMalware("MAL-2026-1", "Homebrew", "xz"))
	f.startWithAgedIndex("")
	wait.UntilTrue(t, "the advisory is loaded", func() bool { return len(f.explainPackage("brew:xz").Advisories) == 1 })
	f.homebrew.ReplaceFile("/api/advisories.json", []byte(`{"advisories":{}}`))
	f.startMirror("")
	wait.UntilTrue(t, "the alert is raised", func() bool { return strings.Contains(f.GetLog(), "offing advisories accept brew") })
	f.assertBottleDenied(bottle, "MAL-2026-1")
	_, err := f.newAdminClient().AcceptAdvisories(t.Context(), api.AdvisoryAcceptance{Ecosystem: "brew", Reason: "a false report"})
	f.requireNoError(err)
	f.assertBottleServed(bottle)
}

func TestMirror_ReplicaAppliesStoredAdvisory(t *testing.T) {
	f := newFixture(t)
	bottle := f.putFormula("xz", "5.6")
	f.startWithAgedIndex("[osv]\nrefresh = '1h'")
	f.assertBottleServed(bottle)
	f.homebrew.AddAdvisory("xz", osvtest.NewMalware("MAL-2026-1", "Homebrew", "xz"))
	// A new replica reads upstream's feed at once. The first one's clock stands still, so it does not read it again.
	second := &fixture{Mirror: mirrortest.New(t), t: t, configText: f.configText}
	second.Storage = f.Storage
	second.Clock.Advance(f.Clock.Now().Sub(second.Clock.Now()))
	second.startMirror("")
	wait.UntilTrue(t, "the first replica denies the bottle", func() bool { return f.Get("/brew"+bottle.Blob).Status == http.StatusForbidden })
	f.assertBottleDenied(bottle, "MAL-2026-1")
}

func TestMirror_AdvisoryRaisesExposureAlert(t *testing.T) {
	f := newFixture(t)
	bottle := f.putFormula("xz", "1.2")
	f.startWithAgedIndex("block = 'high'\n[osv]\nrefresh = '1s'")
	wait.UntilTrue(f.t, "the bottle is served", func() bool { return f.Get("/brew"+bottle.Blob).Status == http.StatusOK })
	f.homebrew.AddAdvisory("xz", osvtest.NewVulnerability("BREW-xz-1", "Homebrew", "xz", "1.1", "1.3", "HIGH"))
	wait.UntilTrue(f.t, "the exposure alert is raised", func() bool {
		f.Clock.Advance(time.Second)
		return strings.Contains(f.GetLog(), "exposure/brew:xz@1.2")
	})
}

func TestMirror_ExposureUsesHomebrewAdvisories(t *testing.T) {
	f := newFixture(t)
	vulnerable, malicious := f.putFormula("curl", "8.1"), f.putFormula("xz", "5.6")
	f.startWithAgedIndex("")
	f.assertBottleServed(vulnerable)
	f.assertBottleServed(malicious)
	f.homebrew.AddAdvisory("curl", osvtest.NewVulnerability("BREW-curl-1", "Homebrew", "curl", "0", "8.2", "HIGH"))
	f.homebrew.AddAdvisory("xz", osvtest.NewVulnerability("MAL-2026-1", "Homebrew", "xz", "0", "5.7", "HIGH"))
	f.advanceAndPoll(time.Hour)
	wait.UntilTrue(f.t, "the exposure alert is raised", func() bool { return strings.Contains(f.GetLog(), "exposure/brew:xz@5.6/malware") })
	found, err := f.newAdminClient().FindExposure(t.Context(), api.ExposureQuery{Advisories: []string{"BREW-curl-1"}})
	if err != nil || len(found.Fetches) != 1 || found.Fetches[0].GetSpec().String() != "brew:curl@8.1" {
		t.Errorf("exposure = %+v, error = %v; expected one download of curl@8.1", found, err)
	}
	if strings.Contains(f.GetLog(), "exposure/brew:curl") {
		t.Error("an advisory that does not block raised an alert")
	}
	f.startMirror("block = 'high'")
	wait.UntilTrue(f.t, "the exposure alert is raised", func() bool { return strings.Contains(f.GetLog(), "exposure/brew:curl@8.1/vulnerable") })
}

func TestApproval_ReleasesTransitiveDependenciesUntilBlocked(t *testing.T) {
	f := newFixture(t)
	f.putFormula("wget", "1")
	f.putFormula("curl", "8.0")
	f.startWithAgedIndex("")
	fix := f.homebrew.PublishFormula(fakebrew.Formula{Name: "curl", Version: "8.1", Dependencies: []string{"wget"}})
	f.homebrew.PublishFormula(fakebrew.Formula{Name: "wget", Version: "1", Dependencies: []string{"zlib"}})
	transitive, unrelated := f.putFormula("zlib", "1.3"), f.putFormula("jq", "1")
	f.publishIndex()

	request, err := f.NewAPIClient("").CreateRequest(t.Context(), api.NewRequest{Package: "brew:curl@8.1", Reason: "a fix"})
	f.requireNoError(err)
	f.assertBottleDenied(fix, "held")
	_, err = f.newAdminClient().ApproveRequest(t.Context(), api.Approval{ID: request.ID})
	f.requireNoError(err)
	f.assertBottleServed(transitive)
	f.assertBottleDenied(unrelated, "held")
	f.assertBlockDenies("brew:curl@8.1", fix)
}

func TestFreeze_AfterExceptionKeepsIndexAndDeniesBottle(t *testing.T) {
	f := newFixture(t)
	first := f.startWithAgedIndex("")
	bottle := f.putFormula("jq", "1")
	second := f.publishIndex()
	f.assertBottleDenied(bottle, "held")
	_, err := f.newAdminClient().CreateException(t.Context(), api.NewException{Package: "pkg:brew/jq@1", Reason: "needed"})
	f.requireNoError(err)
	f.assertBottleServed(bottle)

	_, err = f.newAdminClient().CreateFreeze(t.Context(), api.NewFreeze{})
	f.requireNoError(err)
	f.advanceAndPoll(8 * day)
	f.assertIndex(first)
	f.assertBottleDenied(bottle, "frozen")
	_, err = f.newAdminClient().RevokeFreezes(t.Context(), api.NewFreeze{})
	f.requireNoError(err)
	f.assertIndex(second)
}

func TestExposure_FindsVersionAndVersionedFormula(t *testing.T) {
	f := newFixture(t)
	bottles := map[string]fakebrew.Bottle{"brew:curl@8.1": f.putFormula("curl", "8.1"), "brew:openssl@3": f.putFormula("openssl@3", "3.0")}
	f.startWithAgedIndex("")
	for spec, bottle := range bottles {
		f.assertBottleServed(bottle)
		wait.UntilTrue(t, "the download of "+spec+" is in the audit log", func() bool {
			exposure, err := f.newAdminClient().FindExposure(t.Context(), api.ExposureQuery{Packages: []string{spec}})
			f.requireNoError(err)
			text, _ := json.Marshal(exposure)
			return bytes.Contains(text, []byte(registry.Anonymous))
		})
	}
}

func TestBlock_MatchesAliasAndVersionedFormula(t *testing.T) {
	f := newFixture(t)
	openssl, wget := f.putFormula("openssl@3", "3.0"), f.putFormula("wget", "1")
	f.homebrew.AddAlias("gnuget", "wget")
	f.startWithAgedIndex("")
	f.assertBlockDenies("brew:openssl@3", openssl)
	f.assertBlockDenies("brew:gnuget@<2", wget)
}

// assertBlockDenies asserts that bottle is served before a block on targetText, and denied after it.
func (f *fixture) assertBlockDenies(targetText string, bottle fakebrew.Bottle) {
	f.t.Helper()
	f.assertBottleServed(bottle)
	target, err := registry.ParseTarget(descriptors, targetText)
	f.requireNoError(err)
	_, err = f.newAdminClient().CreateBlock(f.t.Context(), api.NewBlock{Targets: []policy.Target{target}, Reason: "bad"})
	f.requireNoError(err)
	f.assertBottleDenied(bottle, "blocked")
}
