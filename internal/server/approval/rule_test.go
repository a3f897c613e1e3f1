package approval_test

import (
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
	"offing/registry/policy"
)

func TestCreateException_IncludesHeldDependencies(t *testing.T) {
	f := newFixture(t, "")
	f.publishRelease("app@15.5.6", 30*day, "app-linux@15.5.6", "lib@^1.0.0")
	app := f.publishRelease("app@15.5.7", day, "app-linux@15.5.7", "lib@^1.0.0")
	app.OptionalDependencies, app.Scripts = map[string]string{"app-darwin": "15.5.7"}, map[string]string{"postinstall": "node x.js"}
	f.npm.PublishReleases(app)
	f.publishRelease("lib@1.1.0", day)
	f.publishRelease("app-linux@15.5.6", 30*day)
	for _, spec := range []string{"app-linux@15.5.7", "app-linux@15.5.8", "app-darwin@15.5.8", "helper@2.1.0"} {
		f.publishRelease(spec, day)
	}
	f.publishRelease("app-darwin@15.5.7", day, "helper@^2.0.0")
	f.publishRelease("helper@2.0.0", 2*day)

	preview := requireValue(f.NewAPIClient(f.approver).PreviewException(t.Context(), "npm:app@15.5.7", ""))(t)
	var previewed []string
	for _, v := range preview.Versions {
		previewed = append(previewed, v.Name+"@"+v.Version+map[bool]string{true: " new"}[v.IsNewDependency])
	}
	slices.Sort(previewed)
	if expected := []string{"app-darwin@15.5.7 new", "app-linux@15.5.7", "app@15.5.7", "helper@2.0.0 new"}; !slices.Equal(previewed, expected) {
		t.Errorf("previewed %q, expected %q", previewed, expected)
	}
	if !preview.Versions[0].AddsInstallScript {
		t.Error("AddsInstallScript is false")
	}
	if rule := f.createException("app@15.5.7"); len(rule.Grants) != 4 || rule.Author != "approver" || rule.Reason != "urgent" {
		t.Errorf("the rule is %+v", rule)
	}
	f.Restart()
	f.assertServed(f.agent, "app@15.5.7", "app-linux@15.5.7", "app-darwin@15.5.7", "helper@2.0.0")
	for _, spec := range []string{"app-linux@15.5.8", "app-darwin@15.5.8", "helper@2.1.0", "lib@1.1.0"} {
		f.assertDenied(f.human, spec, "held")
	}
}

func TestListRules_OmitsObsoleteException(t *testing.T) {
	f := newFixture(t, "")
	f.publishRelease("lib@4.3.1", 0)
	rule := requireValue(f.NewAPIClient(f.approver).CreateException(t.Context(), api.NewException{Package: "npm:lib@4.3.1", Reason: "urgent", Ring: "humans"}))(t)
	f.assertServed(f.human, "lib@4.3.1")
	f.assertDenied(f.agent, "lib@4.3.1", "held")
	if len(f.listRules()) != 1 {
		t.Fatal("the rule is not listed")
	}
	f.AdvanceClock(8 * day)
	f.publishRelease("lib@4.3.2", 0)
	if rules := f.listRules(); len(rules) != 0 {
		t.Errorf("an obsolete rule is listed: %+v", rules[0])
	}
	f.assertServed(f.human, "lib@4.3.1")
	f.assertDenied(f.human, "lib@4.3.2", "held")
	if log := requireValue(f.NewAPIClient(f.approver).ListEvents(t.Context(), api.EventFilter{Kinds: []api.EventKind{api.EventRule}}))(t); len(log) != 1 || log[0].ID != rule.ID {
		t.Errorf("the log has %+v", log)
	}
}

func TestCreateException_WaivesOnlyPreviewedCauses(t *testing.T) {
	for reason, applyChange := range map[string]func(*fixture){
		"removed upstream": func(f *fixture) { f.npm.RemoveVersion("lib", "2.0.0") },
		"vulnerable": func(f *fixture) {
			f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "npm", "lib", "2.0.0", "", "low"))
		},
		"frozen": func(f *fixture) {
			requireValue(f.NewAPIClient(f.approver).CreateFreeze(f.t.Context(), api.NewFreeze{}))(f.t)
		},
		"changed its contents": func(f *fixture) {
			release := f.publishRelease("lib@2.0.0", day)
			release.Payload = []byte("other")
			f.npm.PublishReleases(release)
		},
	} {
		t.Run(reason, func(t *testing.T) {
			f := newFixture(t, "")
			f.publishRelease("lib@2.0.0", day)
			f.createException("lib@2.0.0")
			f.assertServed(f.human, "lib@2.0.0")
			applyChange(f)
			f.AdvanceClock(2 * time.Hour)
			f.assertDenied(f.human, "lib@2.0.0", reason)
		})
	}
}

func TestCreateException_RejectsStalePreview(t *testing.T) {
	f := newFixture(t, "")
	f.publishRelease("lib@2.0.0", day)
	preview := requireValue(f.NewAPIClient(f.approver).PreviewException(t.Context(), "npm:lib@2.0.0", ""))(t)
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "npm", "lib", "2.0.0", "", "low"))
	f.SyncOSV()
	assertAPIError(f.NewAPIClient(f.approver).CreateException(t.Context(), api.NewException{Package: "npm:lib@2.0.0", Reason: "r", PreviewHash: preview.Hash}))(t, http.StatusConflict, "review them again")
}

func TestCreateException_MalwareRequiresAdvisoryID(t *testing.T) {
	f := newFixture(t, "")
	f.OSV.AddRecords(osvtest.NewMalware("MAL-2027-1", "npm", "lib", "1.0.0"))
	f.SyncOSV()
	plain := api.NewException{Package: "npm:lib@1.0.0", Reason: "wrong record"}
	assertAPIError(f.NewAPIClient(f.approver).CreateException(t.Context(), plain))(t, http.StatusForbidden, "--advisory MAL-2027-1")
	if adopted := requireValue(f.NewAPIClient(f.approver).AdoptVersions(t.Context(), api.Adoption{Packages: []string{plain.Package}}))(t); adopted.Rule != nil || len(adopted.Skipped) != 1 {
		t.Errorf("adopted %+v", adopted)
	}
	f.assertDenied(f.human, "lib@1.0.0", "malware")
	f.createException("lib@1.0.0", "MAL-2027-1")
	f.assertServed(f.human, "lib@1.0.0")
}

func TestAdoptVersions_ListedAsDeprecated(t *testing.T) {
	f := newFixture(t, "")
	f.publishRelease("lib@1.0.1", 20*day)
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "npm", "lib", "0", "1.0.1", "high"))
	f.SyncOSV()
	rule := requireValue(f.NewAPIClient(f.approver).AdoptVersions(t.Context(), api.Adoption{Packages: []string{"npm:lib@1.0.0"}, Lifetime: 10 * day}))(t).Rule
	f.assertServed(f.agent, "lib@1.0.0")
	if index := f.Get("/npm/lib", "Authorization", f.agent); !strings.Contains(string(index.Body), `"deprecated":"Offing`) {
		t.Errorf("the index does not deprecate the adopted version: %s", index.Body)
	}

	expiring := func() int { return len(requireValue(f.NewAPIClient(f.approver).ListRules(t.Context(), true))(t)) }
	if expiring() != 0 {
		t.Error("the rule is listed as expiring 10 days before its expiry")
	}
	f.AdvanceClock(4 * day)
	if expiring() != 1 {
		t.Error("the rule is not listed as expiring 6 days before its expiry")
	}
	wait.UntilTrue(t, "the expiry alert is logged", func() bool { return strings.Contains(f.GetLog(), "offing renew "+rule.ID) })
	f.AdvanceClock(6 * day)
	f.assertDenied(f.agent, "lib@1.0.0", "vulnerable")
	requireValue(f.NewAPIClient(f.approver).RenewException(t.Context(), api.Renewal{ID: rule.ID}))(t)
	f.assertServed(f.agent, "lib@1.0.0")
}

func TestCreateFreeze_AppliesUntilRevoked(t *testing.T) {
	f := newFixture(t, "")
	f.publishRelease("lib@1.1.0", 10*day)
	f.publishRelease("lib@1.2.0", 9*day)
	requireValue(f.NewAPIClient(f.approver).CreateFreeze(t.Context(), api.NewFreeze{At: f.Clock.Now().Add(-11 * day), Reason: "worm"}))(t)
	f.createException("lib@1.2.0")
	f.AdvanceClock(29 * day)
	f.Restart()
	f.assertServed(f.agent, "lib@1.0.0", "lib@1.2.0")
	f.assertDenied(f.agent, "lib@1.1.0", "frozen")
	requireValue(f.NewAPIClient(f.approver).RevokeFreezes(t.Context(), api.NewFreeze{}))(t)
	f.assertServed(f.agent, "lib@1.1.0")
}

func (f *fixture) createBlock(targets ...policy.Target) *api.Rule {
	return requireValue(f.NewAPIClient(f.approver).CreateBlock(f.t.Context(), api.NewBlock{Targets: targets, Reason: "worm"}))(f.t)
}

func newNPMTarget(name, versions string) policy.Target {
	return policy.Target{Ecosystem: "npm", Name: name, Range: versions}
}

func TestCreateBlock_CoversScopesAndRangesOnEveryReplica(t *testing.T) {
	f := newFixture(t, "")
	for _, spec := range []string{"lib@2.0.0-rc.1", "lib@2.0.0", "@s/a@1.0.0", "@s2/a@1.0.0"} {
		f.publishRelease(spec, 30*day)
	}
	other := f.startReplica()
	other.assertServed(f.human, "lib@2.0.0", "@s/a@1.0.0")

	rule := f.createBlock(newNPMTarget("@s/*", ""), newNPMTarget("lib", ">1.0.0"))
	for _, spec := range []string{"lib@2.0.0-rc.1", "lib@2.0.0", "@s/a@1.0.0"} {
		f.assertDenied(f.human, spec, "blocked by approver (rule "+rule.ID+": worm)")
	}
	f.assertServed(f.human, "lib@1.0.0", "@s2/a@1.0.0")
	assertAPIError(f.NewAPIClient(f.approver).CreateException(t.Context(), api.NewException{Package: "npm:lib@2.0.0", Reason: "r"}))(t, http.StatusForbidden, "no exception overrides a block")
	wait.UntilTrue(t, "the block reaches the replica", func() bool { return other.fetchTarball(f.human, "@s/a@1.0.0").Status == http.StatusForbidden })

	requireValue(other.NewAPIClient(f.approver).RevokeRule(t.Context(), api.Revocation{ID: rule.ID}))(t)
	wait.UntilTrue(t, "the revocation reaches the first mirror", func() bool { return f.fetchTarball(f.human, "@s/a@1.0.0").Status == http.StatusOK })
}

func TestCreateException_AppliesImmediatelyOnOtherReplica(t *testing.T) {
	f := newFixture(t, "")
	f.publishRelease("lib@2.0.0", day)
	other := f.startReplica()
	other.assertDenied(f.human, "lib@2.0.0", "held")
	f.createException("lib@2.0.0")
	other.assertServed(f.human, "lib@2.0.0")
}

func TestChangeLog_UnreadableChangeFailsClosed(t *testing.T) {
	f := newFixture(t, "")
	before := requireValue(filepath.Glob(filepath.Join(f.Storage, "changes", "*")))(t)
	f.createBlock(newNPMTarget("lib", ""))
	f.Stop()
	file := slices.DeleteFunc(requireValue(filepath.Glob(filepath.Join(f.Storage, "changes", "*")))(t), func(f string) bool { return slices.Contains(before, f) })[0]
	good := requireValue(os.ReadFile(file))(t)
	requireValue(0, os.WriteFile(file, []byte(strings.Replace(string(good), `"lib"`, `"lid"`, 1)), 0o600))(t)

	f.StartWithoutWait("")
	for _, resp := range []mirrortest.Response{f.fetchTarball(f.human, "lib@1.0.0"), f.Get("/readyz")} {
		if resp.Status != http.StatusServiceUnavailable {
			t.Errorf("got %d %s", resp.Status, resp.ReasonPhrase)
		}
	}
	requireValue(0, os.WriteFile(file, good, 0o600))(t)
	wait.UntilTrue(t, "the restored block applies", func() bool { return f.fetchTarball(f.human, "lib@1.0.0").Status == http.StatusForbidden })
}

func TestChangeLog_CompactionKeepsEveryChange(t *testing.T) {
	f := newFixture(t, "")
	const blocks = 205
	for range blocks {
		f.createBlock(newNPMTarget("other", ""))
	}
	wait.UntilTrue(t, "a snapshot replaces the changes", func() bool {
		return len(requireValue(filepath.Glob(filepath.Join(f.Storage, "changes", "*")))(t)) < 20
	})
	if actual := len(f.startReplica().listRules()); actual != blocks {
		t.Errorf("a new replica has %d rules", actual)
	}
}

func TestRuleChanges_RestrictedToRingPackages(t *testing.T) {
	f := newFixture(t, "[rings.team]\npackages = ['npm:@s/*']\ncan = ['install', 'audit', 'approve']\n")
	ctx, team, approver := t.Context(), f.NewAPIClient(f.CreateToken("lead", "team")), f.NewAPIClient(f.approver)
	block := func(name string) api.NewBlock {
		return api.NewBlock{Targets: []policy.Target{{Ecosystem: "npm", Name: name}}, Reason: "worm"}
	}
	const limited = "ring team is limited"
	f.publishRelease("lib@2.0.0", day)
	f.publishRelease("helper@1.0.0", day)
	f.publishRelease("@s/app@1.0.0", day, "helper@1.0.0")
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "npm", "lib", "0", "1.0.1", "HIGH"))
	f.SyncOSV()

	assertAPIError(team.RenewException(ctx, api.Renewal{ID: f.createException("lib@2.0.0").ID}))(t, http.StatusForbidden, limited)
	assertAPIError(team.CreateException(ctx, api.NewException{Package: "npm:@s/app@1.0.0", Reason: "urgent"}))(t, http.StatusForbidden, limited)
	f.assertDenied(f.human, "helper@1.0.0", "held")
	if adopted := requireValue(team.AdoptVersions(ctx, api.Adoption{Packages: []string{"npm:lib@1.0.0"}}))(t); adopted.Rule != nil {
		t.Errorf("adopted a version outside the ring: %+v", adopted.Rule)
	}
	f.assertDenied(f.human, "lib@1.0.0", "vulnerable")
	assertAPIError(team.CreateBlock(ctx, block("@s*")))(t, http.StatusForbidden, limited)
	assertAPIError(team.RevokeRule(ctx, api.Revocation{ID: requireValue(approver.CreateBlock(ctx, block("lib")))(t).ID}))(t, http.StatusForbidden, limited)
	requireValue(approver.CreateFreeze(ctx, api.NewFreeze{}))(t)
	assertAPIError(team.RevokeFreezes(ctx, api.NewFreeze{}))(t, http.StatusForbidden, limited)
	assertAPIError(team.FindExposure(ctx, api.ExposureQuery{Packages: []string{"npm:lib"}}))(t, http.StatusForbidden, limited)

	requireValue(team.RevokeRule(ctx, api.Revocation{ID: requireValue(team.CreateBlock(ctx, block("@s/a*")))(t).ID}))(t)
	requireValue(team.CreateFreeze(ctx, api.NewFreeze{Ring: "team"}))(t)
	requireValue(team.RevokeFreezes(ctx, api.NewFreeze{Ring: "team"}))(t)
}
