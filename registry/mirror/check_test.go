package mirror_test

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/registry"
	"offing/registry/policy"
)

func TestCheckVersions_FetchesEachPackageOnce(t *testing.T) {
	m, upstream := mirrortest.New(t), fakenpm.New()
	server := m.AddUpstream("npm", upstream, "/")
	for _, version := range []string{"0.9.0", "0.9.1", "1.0.0", "1.0.1", "1.0.2-rc.1", "1.0.2", "1.0.3"} {
		upstream.PublishReleases(fakenpm.Release{Name: "a", Version: version, Published: m.Clock.Now().Add(-1000 * time.Hour)})
	}
	upstream.PublishReleases(fakenpm.Release{Name: "a", Version: "1.1.0", Published: m.Clock.Now().Add(-time.Hour)})
	m.OSV.AddRecords(osvtest.NewVulnerability("GHSA-a", "npm", "a", "1.0.1", "1.0.2", "HIGH"),
		osvtest.NewMalware("MAL-a", "npm", "a", "0.9.1", "6.6.6"), osvtest.NewMalware("MAL-removed", "npm", "removed"))
	m.Start("")

	cases := []struct {
		ecosystem, name, version string
		verdict                  policy.Kind
		nearest                  string
		absent                   bool
	}{
		{"npm", "a", "1.0.0", policy.Allowed, "", false},
		{"npm", "a", "1.0.1", policy.Vulnerable, "1.0.2", false},
		{"npm", "a", "0.9.1", policy.Malware, "0.9.0", false},
		{"npm", "a", "1.1.0", policy.Held, "1.0.3", false},
		{"npm", "a", "6.6.6", policy.Malware, "1.0.3", false},
		{"npm", "a", "1.0.9", "", "1.0.3", true},
		{"npm", "removed", "1.0.0", policy.Malware, "", false},
		{"npm", "never", "1.0.0", "", "", true},
		{"npm", "a", "", "", "", false},
		{"npm", "../a", "1.0.0", "", "", false},
		{"gems", "a", "1.0.0", "", "", false},
	}
	var specs []registry.Spec
	for _, c := range cases {
		specs = append(specs, registry.Spec{Ecosystem: c.ecosystem, Name: c.name, Version: c.version})
	}
	results, err := m.NewAPIClient("").CheckVersions(t.Context(), specs)
	if err != nil {
		t.Fatal(err)
	}
	if n := server.CountRequests("/a") - server.CountRequests("/a/-/"); n != 1 {
		t.Errorf("upstream received %d requests for the package", n)
	}
	for i, c := range cases {
		actual := results[i]
		if actual.Verdict != c.verdict || actual.NearestAllowed != c.nearest || actual.Absent != c.absent || actual.Reason == "" || actual.Until.IsZero() == (c.verdict == policy.Held) {
			t.Errorf("%s: got %#v", specs[i], actual)
		}
	}

	locations, err := m.NewAPIClient("").LocateVersions(t.Context(), specs[1:3])
	if err != nil || locations.Versions[0].Files[0].URL == "" || locations.Versions[1].Files[0].URL != "" {
		t.Errorf("expected a URL for the vulnerable version and none for malware: %+v, %v", locations, err)
	}
}

func TestCheckVersions_RetriesRateLimitedUpstream(t *testing.T) {
	f := newFixture(t)
	var specs []registry.Spec
	for i := range 290 {
		release := f.newRelease("1.0.0", 30*day)
		release.Name = fmt.Sprint("lib", i)
		f.npm.PublishReleases(release)
		specs = append(specs, registry.Spec{Ecosystem: "npm", Name: release.Name, Version: release.Version})
	}
	var requestCount atomic.Int32
	f.upstream.InjectFault("/", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if requestCount.Add(1)%50 == 0 {
			w.WriteHeader(http.StatusTooManyRequests)
		} else {
			next.ServeHTTP(w, r)
		}
	})
	f.Start("")
	results, err := f.NewAPIClient("").CheckVersions(t.Context(), specs)
	if err != nil {
		t.Fatal(err)
	}
	for _, result := range results {
		if result.Verdict != policy.Allowed {
			t.Fatalf("%s: %s", result.Spec, result.Reason)
		}
	}
}
