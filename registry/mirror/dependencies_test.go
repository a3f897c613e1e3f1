package mirror_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/osvtest"
)

// withoutInspection configures a mirror for which an added dependency is not suspicious.
const withoutInspection = "inspect.mode = \"off\"\n"

// publishWithPins publishes a version that pins 1.0.0 of other packages, the last of them optionally.
func (f *fixture) publishWithPins(name, version string, age time.Duration, pinned ...string) {
	release := f.newRelease(version, age)
	release.Name, release.Dependencies = name, map[string]string{}
	for i, dependency := range pinned {
		if i == len(pinned)-1 {
			release.OptionalDependencies = map[string]string{dependency: "1.0.0"}
		} else {
			release.Dependencies[dependency] = "1.0.0"
		}
	}
	f.npm.PublishReleases(release)
}

func TestDependencyHold_FollowsExactPins(t *testing.T) {
	f := newFixture(t)
	f.publishWithPins("lib", "1.2.5", 7*day+10*time.Minute, "never-existed", "child")
	f.publishWithPins("child", "1.0.0", 7*day+time.Hour, "lib", "grandchild") // This version is old enough, but pins its parent and a held version.
	f.publishWithPins("grandchild", "1.0.0", 7*day-time.Hour)
	f.Start(withoutInspection)
	f.assertListed("1.0.0")
	f.assertDenied("1.2.5", "it waits for npm:grandchild@1.0.0")
	f.AdvanceClock(time.Hour)
	f.assertListed("1.0.0", "1.2.5")
}

func TestDependencyHold_SkipsOlderVersions(t *testing.T) {
	f := newFixture(t)
	f.publishWithPins("lib", "1.2.5", 9*day+time.Minute, "child")
	f.publishWithPins("lib", "1.2.6", day, "child")
	f.publishWithPins("child", "1.0.0", day)
	f.Start(withoutInspection)
	f.assertListed("1.0.0", "1.2.5")
	if n := f.upstream.CountRequests("/child"); n != 0 {
		t.Errorf("%d requests for the pinned package", n)
	}
}

func TestDependencyHold_IgnoresUnreadableDependency(t *testing.T) {
	f := newFixture(t)
	f.publishWithPins("lib", "1.2.5", 7*day+time.Minute, "child")
	f.upstream.InjectFault("/child", fake.RespondWithStatus(http.StatusInternalServerError))
	f.Start(withoutInspection)
	f.assertListed("1.0.0", "1.2.5")
}

func TestFastTrack_CoversFixAndItsPins(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("2.0.0", 20*day)
	f.publishWithPins("lib", "2.0.1", 2*day+time.Hour, "child")
	f.publishWithPins("child", "1.0.0", 2*day)
	f.publishWithPins("child", "1.1.0", 2*day)
	f.publishVersion("2.1.0", 3*day)
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "npm", "lib", "2.0.0", "2.0.1", "high"))
	f.Start(withoutInspection + `fast_track = "48h"`)
	f.assertListed("1.0.0", "2.0.1")
	f.Restart()
	child := "/npm/" + strings.TrimPrefix(fakenpm.TarballPath("child", "1.0.0"), "/")
	f.assertResponse(child, http.StatusOK)
	f.assertResponse(strings.Replace(child, "1.0.0", "1.1.0", 1), http.StatusForbidden, "held")
	f.assertResponse("/api/v1/explain?package=npm:lib@2.0.1", http.StatusOK, "allowed by fast track", "GHSA-1")

	f.OSV.AddRecords(osvtest.NewMalware("MAL-2027-1", "npm", "lib", "2.0.1"))
	f.SyncOSV()
	f.assertDenied("2.0.1", "malware")
}

func TestUploadGroup_LeavesQuarantineWithItsPins(t *testing.T) {
	f, index := newFixture(t), fakepypi.New()
	f.AddUpstream("pypi", index, "/simple/")
	first := f.Clock.Now().Add(-7*day - 5*time.Minute)
	sdist, _ := index.PublishFile(fakepypi.File{Project: "lib", Version: "1.0", Published: first, Sdist: true})
	wheel, _ := index.PublishFile(fakepypi.File{Project: "lib", Version: "1.0", Published: first.Add(20 * time.Minute), Requires: []string{"core==1.0"}})
	late, _ := index.PublishFile(fakepypi.File{Project: "lib", Version: "1.0", Published: first.Add(7 * time.Hour), Tag: "cp314-none-any"})
	index.PublishFile(fakepypi.File{Project: "core", Version: "1.0", Published: first.Add(30 * time.Minute)})
	f.Start("")
	assertFilesListed := func(expected ...string) {
		t.Helper()
		page := string(f.Get("/pypi/simple/lib/").Body)
		if actual := strings.Count(page, "/pypi/files/"); actual != len(expected) || len(expected) > 0 && !strings.Contains(page, expected[len(expected)-1]) {
			t.Fatalf("expected %v in %s", expected, page)
		}
	}
	assertFilesListed()
	f.assertResponse("/pypi/files/lib/"+sdist, http.StatusForbidden, "waits for "+wheel)
	f.AdvanceClock(15 * time.Minute)
	assertFilesListed()
	f.assertResponse("/pypi/files/lib/"+sdist, http.StatusForbidden, "waits for pypi:core@1.0")
	f.AdvanceClock(10 * time.Minute)
	assertFilesListed(sdist, wheel)
	f.AdvanceClock(7 * time.Hour)
	assertFilesListed(sdist, wheel, late)
}
