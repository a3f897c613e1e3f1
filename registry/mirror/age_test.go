package mirror_test

import (
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/wait"
	"offing/registry/policy"
)

func TestDenial_StatesRuleTimeAndNextStep(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("2.0.0", time.Hour)
	f.Start(`contact = "#security"`)
	published := f.Clock.Now().Add(-time.Hour)
	f.assertDenied("2.0.0", "minimum age 7d", "published "+policy.FormatTime(published), "held until "+policy.FormatTime(published.Add(7*day)),
		"Newest allowed version: 1.0.0", "offing request npm:lib@2.0.0", "#security")
	if n := f.upstream.CountRequests("/lib/-/"); n != 0 {
		t.Errorf("a held file was fetched %d times", n)
	}
	f.AdvanceClock(7*day - time.Hour - time.Second)
	f.assertListed("1.0.0")
	f.AdvanceClock(time.Second)
	f.assertListed("1.0.0", "2.0.0")

	f.Stop()
	f.Start(`min_age = "14d"`)
	f.assertDenied("2.0.0", "held") // The file is cached, and is evaluated anyway.
}

func TestAge_FirstSeenTimeSurvivesRestart(t *testing.T) {
	f := newFixture(t)
	missing, unreadable := f.newRelease("2.0.0", 0), f.newRelease("3.0.0", 0)
	missing.Published, unreadable.RawTime = time.Time{}, "last spring"
	f.npm.PublishReleases(missing, unreadable)
	f.Start("")
	f.assertDenied("2.0.0", "age unknown")
	f.assertDenied("3.0.0", "age unknown")
	f.AdvanceClock(6 * day)
	f.Restart()
	f.assertListed("1.0.0")
	f.AdvanceClock(day)
	f.assertListed("1.0.0", "2.0.0", "3.0.0")
	f.assertResponse("/npm/lib", http.StatusOK, `"2.0.0":"`+policy.FormatTime(f.Clock.Now().Add(-7*day))) // Yarn 4 requires a publish time.
}

func TestAge_PublishTimeReplacesFirstSeenTime(t *testing.T) {
	f := newFixture(t)
	release := f.newRelease("2.0.0", 20*day)
	undated := release
	undated.Published = time.Time{}
	f.npm.PublishReleases(undated)
	f.Start("")
	f.assertListed("1.0.0")
	f.npm.PublishReleases(release)
	f.AdvanceClock(2 * time.Hour)
	f.assertListed("1.0.0", "2.0.0")
}

func TestAge_RestartsWhenDigestChanges(t *testing.T) {
	f := newStartedFixture(t)
	f.assertListed("1.0.0")
	changed := f.newRelease("1.0.0", 30*day)
	changed.Payload = []byte("something else")
	f.npm.PublishReleases(changed)
	f.AdvanceClock(2 * time.Hour)
	f.Restart()
	f.assertDenied("1.0.0", "changed its contents")
	f.AdvanceClock(7 * day)
	f.assertListed("1.0.0")
}

func TestRemoval_DeniesCachedAndUncachedVersions(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("1.1.0", 20*day)
	f.publishVersion("2.0.0", day)
	f.Start("")
	f.assertListed("1.0.0", "1.1.0")
	f.npm.RemoveVersion("lib", "1.1.0")
	f.npm.RemoveVersion("lib", "2.0.0")
	f.AdvanceClock(8 * day)
	f.assertDenied("2.0.0", "removed upstream")
	f.assertDenied("1.1.0", "removed upstream")
	f.assertListed("1.0.0")
}

func TestRemoval_MissingPackageNeedsTwoResponses(t *testing.T) {
	f := newStartedFixture(t)
	f.assertListed("1.0.0")
	removeFault := f.upstream.InjectFault("/lib", fake.RespondWithStatus(http.StatusNotFound))
	f.AdvanceClock(2 * time.Hour)
	f.assertListed("1.0.0")
	f.AdvanceClock(2 * time.Hour)
	f.assertDenied("1.0.0", "removed upstream")
	f.assertResponse("/npm/lib", http.StatusForbidden, "removed upstream")
	removeFault()
	f.AdvanceClock(2 * time.Hour)
	f.assertListed("1.0.0")
}

func TestRemoval_WithdrawnPackageNeedsOneResponse(t *testing.T) {
	f := newStartedFixture(t)
	f.assertListed("1.0.0")
	f.npm.UnpublishPackage("lib")
	f.AdvanceClock(2 * time.Hour)
	f.assertDenied("1.0.0", "removed upstream")
}

func TestOutage_KeepsAllowedVersionsAndReleasesNone(t *testing.T) {
	for name, fault := range map[string]fake.Fault{
		"errors": fake.RespondWithStatus(http.StatusInternalServerError), "truncated": fake.TruncateBody, "hangs": fake.StallResponse,
		"invalid JSON": fake.RespondWithBody("application/json", `{"name":"lib","versions":{"2.0.0":{`),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			f.publishVersion("1.1.0", 6*day)
			f.publishVersion("2.0.0", day)
			f.npm.PublishReleases(fakenpm.Release{Name: "other", Version: "1.0.0"})
			f.Start("")
			f.assertListed("1.0.0")
			f.AdvanceClock(2 * day)
			f.assertListed("1.0.0", "1.1.0")

			f.upstream.InjectFault("/", fault)
			f.AdvanceClock(30 * day)
			f.Restart()
			f.assertListed("1.0.0", "1.1.0")
			f.assertDenied("2.0.0", "confirmed again")
			if name != "hangs" {
				f.assertResponse("/npm/other", http.StatusBadGateway)
				f.assertResponse(formatTarballPath("3.0.0"), http.StatusBadGateway)
			}
		})
	}
}

func TestOutage_ReleasesResumeAfterRecovery(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("2.0.0", day)
	f.Start("")
	f.assertListed("1.0.0")
	removeFault := f.upstream.InjectFault("/", fake.RespondWithStatus(http.StatusInternalServerError))
	f.AdvanceClock(8 * day)
	f.assertListed("1.0.0")
	removeFault()
	wait.UntilTrue(t, "2.0.0 is listed", func() bool { return len(f.listVersions("lib")) == 2 })
}

func TestAge_StaleAdvisoriesReleaseNothing(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("2.0.0", day)
	f.Start("")
	f.OSV.SetFault(osvtest.Down)
	f.Clock.Advance(8 * day)
	f.assertListed("1.0.0")
	f.OSV.SetFault(osvtest.Healthy)
	f.SyncOSV()
	f.assertListed("1.0.0", "2.0.0")
}

func TestAge_LocalClockStepReleasesNothing(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("2.0.0", day)
	upstreamDate := f.Clock.Now().UTC().Format(http.TimeFormat)
	f.upstream.InjectFault("/", func(rw http.ResponseWriter, r *http.Request, next http.Handler) {
		rw.Header().Set("Date", upstreamDate)
		next.ServeHTTP(rw, r)
	})
	f.Start("")
	f.AdvanceClock(365 * day)
	f.assertListed("1.0.0")
}

func TestAdvisory_AppliesToCachedFiles(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("1.1.0", 20*day)
	f.Start("")
	f.assertListed("1.0.0", "1.1.0")
	f.OSV.AddRecords(osvtest.NewMalware("MAL-2027-1", "npm", "lib", "1.1.0", "6.6.6"))
	f.SyncOSV()
	f.assertListed("1.0.0")
	f.assertDenied("1.1.0", "malware", "MAL-2027-1")
	f.assertDenied("6.6.6", "malware") // Upstream removed this version before the mirror's first fetch.
	f.assertResponse(formatTarballPath("7.0.0"), http.StatusNotFound)
	f.OSV.WithdrawRecord("MAL-2027-1")
	f.SyncOSV()
	f.assertListed("1.0.0", "1.1.0")
}

func TestDenial_StatesWhenFixLeavesQuarantine(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("1.0.1", 2*day)
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "npm", "lib", "0", "1.0.1", "high"))
	f.Start("")
	f.assertDenied("1.0.0", "The fix, 1.0.1, is held until "+policy.FormatTime(f.Clock.Now().Add(5*day)), "offing request npm:lib@1.0.1")
}

func TestRevalidation_DetectsRemoval(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("1.1.0", 20*day)
	f.Start(`refresh = "1s"`)
	f.assertListed("1.0.0", "1.1.0")
	f.Restart()
	f.npm.RemoveVersion("lib", "1.1.0")
	f.AdvanceClock(time.Minute)
	wait.UntilTrue(t, "the removal is logged", func() bool { return strings.Contains(f.GetLog(), "upstream removed a version") })
	f.assertDenied("1.1.0", "removed upstream")
}

// With limits.memory at one byte, only the last package's record stays in memory.
func TestRevalidation_UnchangedIndexWritesNothing(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("1.1.0", 20*day)
	f.npm.PublishReleases(fakenpm.Release{Name: "other", Version: "1.0.0", Published: f.Clock.Now().Add(-20 * day)})
	const configText = "refresh = '1s'\nlimits.memory = '1B'"
	f.Start(configText)
	f.assertListed("1.0.0", "1.1.0")
	f.listVersions("other")
	f.Restart()
	listRecords := func() string {
		paths, _ := filepath.Glob(filepath.Join(f.Storage, "packages", "*", "*", "*.table"))
		return strings.Join(paths, " ")
	}
	before := listRecords()
	for range 3 {
		count := f.upstream.CountRequests("/lib")
		f.Clock.Advance(time.Minute)
		wait.UntilTrue(t, "lib is revalidated", func() bool { return f.upstream.CountRequests("/lib") > count })
	}
	if after := listRecords(); after != before || before == "" {
		t.Errorf("the records changed from %s to %s", before, after)
	}
	f.npm.RemoveVersion("lib", "1.1.0")
	f.Clock.Advance(time.Minute)
	wait.UntilTrue(t, "the removal is logged", func() bool { return strings.Contains(f.GetLog(), "upstream removed a version") })
}

func TestServeIndex_MissingNameIsLookedUpOncePerMinute(t *testing.T) {
	f := newStartedFixture(t)
	for _, expected := range []int{1, 2} {
		for range 3 {
			f.assertResponse("/npm/absent", http.StatusNotFound, "spelling")
		}
		if actual := f.upstream.CountRequests("/absent"); actual != expected {
			t.Errorf("upstream received %d requests, expected %d", actual, expected)
		}
		f.AdvanceClock(time.Minute)
	}
}
