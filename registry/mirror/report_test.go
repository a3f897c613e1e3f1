package mirror_test

import (
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/wait"
)

// assertPageVersions asserts that the dashboard page lists the expected versions and verdicts, in order.
func (f *fixture) assertPageVersions(page string, expected ...string) {
	f.t.Helper()
	resp := f.Get("/dashboard/" + page)
	var actual []string
	for _, row := range regexp.MustCompile(`(?s)<tr>\s*<td.*?<code>(.*?)</code>.*?class="badge \w+">(\w+)`).FindAllStringSubmatch(string(resp.Body), -1) {
		actual = append(actual, strings.Join(row[1:], " "))
	}
	if resp.Status != http.StatusOK || !slices.Equal(actual, expected) {
		f.t.Fatalf("%s: status %d with %q, expected %q", page, resp.Status, actual, expected)
	}
}

func TestListQuarantined_SurvivesRestartWithoutUpstream(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("1.1.0", 6*day)
	f.publishVersion("1.2.0", 2*day)
	f.publishVersion("1.3.0", 3*day)
	f.OSV.AddRecords(osvtest.NewMalware("MAL-1", "npm", "lib", "1.3.0"))
	f.Start("")
	f.assertPageVersions("quarantine")
	f.assertListed("1.0.0")
	f.assertPageVersions("quarantine", "1.1.0 held", "1.2.0 held", "1.3.0 malware")

	f.Restart()
	requestCount := f.upstream.CountRequests("/")
	f.assertPageVersions("quarantine", "1.1.0 held", "1.2.0 held", "1.3.0 malware")
	if now := f.upstream.CountRequests("/"); now != requestCount {
		t.Errorf("upstream received %d requests", now-requestCount)
	}

	f.AdvanceClock(2 * day)
	f.assertListed("1.0.0", "1.1.0")
	f.assertPageVersions("quarantine", "1.2.0 held", "1.3.0 malware")
}

func TestListQuarantined_OmitsUnusedPackage(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("2.0.0", day)
	f.Start("min_age = '29d'")
	f.assertListed("1.0.0")
	for range 2 {
		f.assertPageVersions("quarantine", "2.0.0 held")
		f.AdvanceClock(10 * day)
	}
	f.assertPageVersions("quarantine")
}

func TestListQuarantined_MarksLateFileAsPartial(t *testing.T) {
	f, projects := newFixture(t), fakepypi.New()
	projects.PublishFile(fakepypi.File{Project: "tool", Version: "1.0", Published: f.Clock.Now().Add(-30 * day)})
	projects.PublishFile(fakepypi.File{Project: "tool", Version: "1.0", Tag: "cp313-none-any", Published: f.Clock.Now().Add(-time.Hour)})
	f.AddUpstream("pypi", projects, "/simple/")
	f.Start("")
	f.assertPageVersions("package?name=pypi:Tool", "1.0 allowed")
	f.assertPageVersions("quarantine", "1.0 held")
	f.assertResponse("/dashboard/quarantine", http.StatusOK, "some files only")
}

func TestGetPackageReport_ListsVersionsNewestFirst(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("0.9.1", 10*day)
	f.publishVersion("1.1.0", 20*day)
	f.publishVersion("2.0.0", day)
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "npm", "lib", "1.0.0", "1.1.0", "HIGH"), osvtest.NewMalware("MAL-1", "npm", "removed"))
	f.Start("")
	f.assertPageVersions("package?name=npm:lib", "2.0.0 held", "0.9.1 allowed", "1.1.0 allowed", "1.0.0 vulnerable")

	f.npm.RemoveVersion("lib", "0.9.1")
	f.AdvanceClock(2 * day)
	f.assertPageVersions("package?name=npm:lib", "2.0.0 held", "0.9.1 removed", "1.1.0 allowed", "1.0.0 vulnerable")
	f.assertResponse("/dashboard/package?name=npm:removed", http.StatusForbidden, "MAL-1")
	f.assertResponse("/dashboard/package?name=npm:typo", http.StatusNotFound, "spelling")

	f.upstream.InjectFault("/", fake.RespondWithStatus(http.StatusInternalServerError))
	f.AdvanceClock(2 * day)
	wait.UntilTrue(t, "the overview names the failing upstream", func() bool {
		f.Get("/npm/lib")
		return strings.Contains(string(f.Get("/").Body), "Upstream, npm")
	})
}
