package gomod_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakego"
	"offing/internal/testutil/wait"
)

const lookupRoot = "/sumdb/" + fakego.SumDBName + "/lookup/"

func TestAge_IgnoresCommitTime(t *testing.T) {
	f := newFixture(t, `contact = "security@acme.test"`)
	old := f.publishModule(demo, "v1.0.0", 365*day)
	f.publishModule(demo, "v1.1.0", 7*day+2*time.Hour)
	recent := f.publishModule(demo, "v1.2.0", day)
	f.proxy.PublishModule(fakego.Module{Path: demo, Version: "v0.9.0", Committed: old.Committed}) // Nobody has fetched it.

	if f.assertResponse(200, demoRoot+"v1.0.0.zip") != string(old.Zip) {
		t.Error("the archive has the wrong bytes")
	}
	if count := f.upstream.CountRequests("/" + demo + "/@v/list"); count != 0 {
		t.Errorf("an allowed download caused %d requests for the list", count)
	}
	for _, file := range []string{"v1.2.0.info", "v1.2.0.mod", "v1.2.0.zip", "v0.9.0.zip"} {
		f.assertResponse(403, demoRoot+file, "held until", "Newest allowed version: v1.1.0", "security@acme.test")
	}
	f.assertListed("v1.0.0 v1.1.0")
	f.assertResponse(200, "/go/"+demo+"/@latest", `"Version":"v1.1.0"`)
	if delay := f.explainVersion(demo, "v1.2.0").Published.Sub(recent.Cached); delay < 0 || delay > 2*time.Hour {
		t.Errorf("the publish time is %s after the first caching, expected at most two hours", delay)
	}
	if count := f.upstream.CountRequests("/" + demo + "/@v/v1.2.0.zip"); count != 0 {
		t.Errorf("upstream received %d requests for the held archive", count)
	}

	f.AdvanceClock(6*day + 2*time.Hour)
	f.assertListed("v1.0.0 v1.1.0 v1.2.0")
	f.AdvanceClock(day)
	f.assertResponse(200, demoRoot+"v0.9.0.zip")
}

// The list can name a tag long before the proxy fetches it, and the author can move the tag until then.
func TestAge_ListedVersionStartsWhenLogged(t *testing.T) {
	f := newFixture(t, "")
	f.publishModule(demo, "v1.0.0", 30*day)
	f.proxy.PublishModule(fakego.Module{Path: demo, Version: "v1.1.0"})
	removeFault := f.upstream.InjectFault(lookupRoot+demo+"@v1.1.0", fake.RespondWithStatus(http.StatusNotFound))
	f.assertListed("v1.0.0")
	f.assertResponse(404, demoRoot+"v1.1.0.zip")
	f.AdvanceClock(10 * day)
	f.assertListed("v1.0.0")
	removeFault()
	wait.UntilTrue(t, "the version is logged", func() bool { return f.Get(demoRoot+"v1.1.0.zip").Status != 404 })
	f.assertResponse(403, demoRoot+"v1.1.0.zip", "held until")
}

// A lookup of a feed entry creates its record if the database has not logged it. Such a number dates nothing.
func TestAge_UnloggedFeedEntryIsNoAnchor(t *testing.T) {
	f := newFixture(t, "")
	f.publishModule(demo, "v1.0.0", day)
	f.proxy.PublishModule(fakego.Module{Path: "unlogged.test/lib", Version: "v1.0.0"})
	entryTime := f.Clock.Now().Add(-100 * day)
	f.upstream.InjectFault("/index", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if since, _ := time.Parse(time.RFC3339, r.URL.Query().Get("since")); since.After(entryTime) {
			next.ServeHTTP(w, r)
			return
		}
		fmt.Fprintf(w, `{"Path":"unlogged.test/lib","Version":"v1.0.0","Timestamp":%q}`, entryTime.Format(time.RFC3339))
	})
	f.assertResponse(403, demoRoot+"v1.0.0.zip", "held until")
}

func TestAge_FeedOutage(t *testing.T) {
	f := newFixture(t, "")
	f.publishModule(demo, "v1.0.0", 30*day)
	f.publishModule("example.test/older", "v1.0.0", 31*day)
	f.publishModule("example.test/newer", "v1.0.0", 3*day)
	f.assertResponse(200, demoRoot+"v1.0.0.zip")

	removeFault := f.upstream.InjectFault("/index", fake.RespondWithBody("text/html", "<html>Sign in</html>"))
	f.Restart()
	f.assertResponse(200, "/go/example.test/older/@v/v1.0.0.zip") // A stored anchor covers it.
	f.assertResponse(503, "/go/example.test/newer/@v/v1.0.0.zip", "module index feed", "go.index")
	f.assertResponse(200, "/readyz")
	if f.GetMetric("offing_failures", `kind="module_feed_failed"`) == 0 {
		t.Error("the failure is not reported")
	}
	removeFault()
	wait.UntilTrue(t, "the feed is retried", func() bool { return f.Get("/go/example.test/newer/@v/v1.0.0.zip").Status == 403 })
}

func TestAge_WithoutFeedOrDatabase(t *testing.T) {
	for _, key := range []string{"index", "sumdb"} {
		t.Run(key, func(t *testing.T) {
			f := newFixture(t, "")
			f.Start("go." + key + " = 'off'")
			f.publishModule(demo, "v1.0.0", 365*day)
			f.assertResponse(403, demoRoot+"v1.0.0.mod", "held until")
			f.AdvanceClock(7 * day)
			f.Restart()
			f.assertResponse(200, demoRoot+"v1.0.0.zip")
			if count := f.upstream.CountRequests("/" + key); count != 0 {
				t.Errorf("upstream received %d requests for /%s", count, key)
			}
		})
	}
}

func TestAge_DenialDatesOnlyHighestVersions(t *testing.T) {
	f := newFixture(t, "")
	for minor := range 40 {
		f.publishModule(demo, fmt.Sprintf("v1.%d.0", minor), 30*day)
	}
	f.publishModule(demo, "v1.40.0", day)
	f.assertResponse(403, demoRoot+"v1.40.0.zip", "Newest allowed version: v1.39.0")
	if count := f.upstream.CountRequests(lookupRoot + demo + "@v1.8.0"); count != 0 {
		t.Error("the denial looked up a version below the 32 highest")
	}
	if hidden := f.explainVersion(demo, "").Hidden; len(hidden) != 1 {
		t.Errorf("hidden versions = %v, expected only v1.40.0", hidden)
	}
	lookupCount := f.upstream.CountRequests(lookupRoot)
	f.Restart()
	if versions := strings.Fields(f.assertResponse(200, demoRoot+"list")); len(versions) != 40 || f.upstream.CountRequests(lookupRoot) != lookupCount {
		t.Errorf("after a restart, the list has %d versions, expected 40 without a lookup", len(versions))
	}
}

func TestAge_IsPreciseWhileClockIsAhead(t *testing.T) {
	f := newFixture(t, "")
	module, actualTime := f.publishModule(demo, "v1.0.0", 10*day), f.Clock.Now()
	f.upstream.InjectFault(lookupRoot+demo+"@v1.0.0", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		w.Header().Set("Date", actualTime.Format(http.TimeFormat))
		next.ServeHTTP(w, r)
	})
	f.AdvanceClock(730 * day)
	if delay := f.explainVersion(demo, "v1.0.0").Published.Sub(module.Cached); delay < 0 || delay > day {
		t.Errorf("the publish time is %s after the first caching, expected at most a day", delay)
	}
}
