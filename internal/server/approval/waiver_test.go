package approval_test

import (
	"net/http"
	"strings"
	"testing"

	"offing/internal/api"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/registry"
	"offing/registry/policy"
)

func TestWaiver_CoversOneAdvisoryInEveryVersion(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	f.publishRelease("other@1.0.0", 30*day)
	advisory := osvtest.NewVulnerability("GHSA-1", "npm", "lib", "0", "", "high")
	advisory.Aliases = []string{"CVE-1"}
	f.OSV.AddRecords(advisory, osvtest.NewVulnerability("GHSA-other", "npm", "other", "0", "", "high"))
	f.SyncOSV()
	createWaiver := func(token, id string) (*api.Rule, error) {
		return f.NewAPIClient(token).CreateException(t.Context(), api.NewException{Package: "npm:lib", Advisories: []string{id}, Reason: "unused", Lifetime: 60 * day})
	}
	assertAPIError(createWaiver(f.human, "GHSA-1"))(t, http.StatusForbidden, "approve")
	assertAPIError(createWaiver(f.approver, "GHSA-other"))(t, http.StatusBadRequest, "no advisory")
	if rule := requireValue(createWaiver(f.approver, "cve-1"))(t); rule.FormatSubjects() != "npm:lib --advisory CVE-1" {
		t.Errorf("the waiver is listed as %q", rule.FormatSubjects())
	}
	f.Restart()
	f.assertServed(f.agent, "lib@1.0.0")
	f.assertDenied(f.agent, "other@1.0.0", "GHSA-other")

	for _, spec := range []string{"lib@1.1.0", "lib@1.2.0", "lib@1.3.0"} {
		f.publishRelease(spec, 0)
	}
	f.assertDenied(f.human, "lib@1.1.0", "it is held")
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-2", "npm", "lib", "1.2.0", "1.3.0", "low"), osvtest.NewMalware("MAL-1", "npm", "lib", "1.3.0"))
	f.AdvanceClock(8 * day)
	f.assertServed(f.human, "lib@1.1.0")
	f.assertDenied(f.human, "lib@1.2.0", "GHSA-2")
	assertAPIError(createWaiver(f.approver, "MAL-1"))(t, http.StatusForbidden, "malware")
	f.assertDenied(f.human, "lib@1.3.0", "malware")
	f.AdvanceClock(60 * day)
	f.assertDenied(f.human, "lib@1.0.0", "GHSA-1")
}

func TestOverrides_ChangeOnlyTheMinimumAge(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "overrides = [{packages = ['npm:@types/*'], min_age = '1d'}]\n")
	f.publishRelease("@types/a@1.0.0", 2*day)
	f.publishRelease("@types/flagged@1.0.0", 2*day)
	f.publishRelease("@types/pinning@1.0.0", 4*day, "dep@1.0.0")
	f.publishRelease("dep@1.0.0", 4*day)
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "npm", "@types/flagged", "0", "", "high"))
	f.SyncOSV()
	f.assertServed(f.human, "@types/a@1.0.0")
	f.assertDenied(f.agent, "@types/a@1.0.0", "minimum age 14d")
	f.assertDenied(f.human, "@types/flagged@1.0.0", "GHSA-1")
	f.assertDenied(f.human, "@types/pinning@1.0.0", "waits for npm:dep@1.0.0")

	explanation := requireValue(f.NewAPIClient(f.human).ExplainPackage(t.Context(), registry.Spec{Ecosystem: "npm", Name: "@types/a"}))(t)
	if explanation.MinAge != "1d" || explanation.Override != "override-1" {
		t.Errorf("the explanation omits the override: %+v", explanation)
	}
	if rules := f.listRules(); len(rules) != 1 || rules[0].Action != policy.OverrideAge || rules[0].FormatRings() != "default, humans, security" {
		t.Errorf("rules = %+v, expected the override", rules)
	}
	if rules := requireValue(f.NewAPIClient(f.agent).ListRules(t.Context(), false))(t); len(rules) != 0 {
		t.Errorf("rules = %+v, expected none for a ring with its own minimum age", rules)
	}
	for _, page := range []string{"rules", "package?name=npm:@types/a"} {
		if resp := f.Get("/dashboard/"+page, "Authorization", f.human); !strings.Contains(string(resp.Body), ">override-1<") {
			t.Errorf("the page %s omits the override: %d %s", page, resp.Status, resp.Body)
		}
	}
	assertAPIError(f.NewAPIClient(f.approver).RevokeRule(t.Context(), api.Revocation{ID: "override-1"}))(t, http.StatusConflict, "[[overrides]]")

	if err := f.ReloadConfig("overrides = []"); err != nil {
		t.Fatal(err)
	}
	f.assertDenied(f.human, "@types/a@1.0.0", "minimum age 7d")
}

func TestAdoptVersions_CoversHeldVersionsOnlyIfDelivered(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "mode = 'report'\n")
	f.publishRelease("lib@1.1.0", day)
	f.publishRelease("lib@1.2.0", day)
	f.assertServed(f.human, "lib@1.1.0")
	adoption := api.Adoption{Packages: []string{"npm:lib@1.0.0", "npm:lib@1.1.0", "npm:lib@1.2.0"}}
	result := requireValue(f.NewAPIClient(f.approver).AdoptVersions(t.Context(), adoption))(t)
	if result.Rule.FormatSubjects() != "npm:lib@1.1.0" || len(result.Skipped) != 1 || !strings.Contains(result.Skipped[0], "has not delivered") {
		t.Errorf("adopted %s, and skipped %q", result.Rule.FormatSubjects(), result.Skipped)
	}
	if result := requireValue(f.NewAPIClient(f.approver).AdoptVersions(t.Context(), adoption))(t); result.Rule != nil {
		t.Errorf("adopted %s twice", result.Rule.FormatSubjects())
	}
	if err := f.ReloadConfig("mode = 'enforce'"); err != nil {
		t.Fatal(err)
	}
	f.assertServed(f.agent, "lib@1.1.0")
	f.assertDenied(f.human, "lib@1.2.0", "held")
}

func TestCreateTokens_RingNameIgnoresCase(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "[rings.Twin]\n[rings.twin]")
	admin := f.NewAPIClient(mirrortest.AdminToken)
	issued := requireValue(admin.CreateTokens(t.Context(), []api.NewToken{{Name: "a", Ring: "Humans"}, {Name: "b", Ring: "Twin"}}))(t)
	if issued[0].Ring != "humans" || issued[1].Ring != "Twin" {
		t.Errorf("the tokens are in the rings %s and %s", issued[0].Ring, issued[1].Ring)
	}
	f.assertServed(issued[0].Secret, "lib@1.0.0")
	assertAPIError(admin.CreateTokens(t.Context(), []api.NewToken{{Name: "c", Ring: "TWIN"}}))(t, http.StatusBadRequest, "there is no ring")
}
