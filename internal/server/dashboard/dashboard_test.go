package dashboard_test

import (
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakebrew"
	"offing/internal/testutil/mirrortest"
	"offing/registry/policy"
)

const ok = http.StatusOK

// paths lists every page. The parameters refer to data that simulateDay creates.
var paths = []string{
	"/", "/dashboard/quarantine", "/dashboard/package?name=npm:fernlog", "/dashboard/requests", "/dashboard/rules",
	"/dashboard/exposure", "/dashboard/exposure?q=npm:*", "/dashboard/activity", "/dashboard/identity?name=night-agent",
	"/dashboard/sessions", "/dashboard/session?name=run-7f3a91", "/dashboard/alerts", "/dashboard/refusals", "/dashboard/machines",
	"/dashboard/search?q=fern+2.3.0", "/dashboard/release?name=npm:quillmark@2.3.1",
}

func TestDashboard_Pages(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	f.assertPageContains("ci", "/", ok, "Configure your package managers", "offing setup --server "+f.URL, f.URL+"/pypi/simple/")
	f.simulateDay()

	t.Log("the overview shows the event counts")
	for _, period := range []string{"24h", "7d", "30d", "nonsense"} {
		f.assertPageContains("on-call", "/?last="+period, ok, "!Configure your package managers", "Downloads</span><b>4<", "Refusals</span><b>9<",
			"agent actions</span><b>1<", "quarantine</span><b>6<", "requests</span><b>2<", "MAL-TEST-0412", "UTC: 4</title>")
	}

	t.Log("each open request shows its approve command")
	open, err := f.getClient("on-call").ListRequests(t.Context(), false)
	f.assertNoError(nil, err)
	f.assertPageContains("on-call", "/dashboard/requests", ok, "offing approve "+open[0].ID, "offing approve "+open[1].ID, "git push --force")
	f.assertNoError(f.getClient("on-call").DenyRequest(t.Context(), api.Revocation{ID: open[0].ID, Reason: "Not today."}))
	f.assertPageContains("on-call", "/dashboard/requests", ok, "!offing approve "+open[0].ID, "Not today.")

	t.Log("a session's events are in chronological order")
	_, remainder, _ := strings.Cut(f.assertPageContains("on-call", "/dashboard/session?name=run-7f3a91", ok), `class="timeline"`)
	for _, text := range []string{"upgrade-router", "npm install<", "4 files", "brisket-router@latest", ">refusal<", "paste.test:443", "status 0"} {
		var found bool
		if _, remainder, found = strings.Cut(remainder, text); !found {
			t.Fatalf("%q is missing or out of order", text)
		}
	}

	t.Log("exposure accepts a package or an advisory, and an invalid query is an error, not an empty result")
	f.assertPageContains("on-call", "/dashboard/exposure?q=MAL-TEST-0412", ok, "1 identity", "night-agent", "!quillmark")
	f.assertPageContains("on-call", "/dashboard/exposure?q=npm:fernlog", ok, "no download")
	f.assertPageContains("on-call", "/dashboard/exposure?q=CVE-0000-1", http.StatusNotFound, "no current advisory")
	f.assertPageContains("on-call", "/dashboard/exposure?q=gem:rails", http.StatusBadRequest, "gem")
	f.assertPageContains("on-call", "/dashboard/package?name=lib", http.StatusBadRequest, "npm:")

	t.Log("a viewer sees only what the API would return to it")
	f.assertPageContains("night-agent", "/dashboard/exposure?q=npm:*", http.StatusForbidden, "audit")
	f.assertPageContains("night-agent", "/dashboard/quarantine", ok, "brisket-router", "!fernlog")
	f.assertPageContains("ci", "/dashboard/session?name=run-7f3a91", ok, "no events", "!npm install")
	f.assertPageContains("partner", "/dashboard/quarantine", ok, "@acme/billing")
	f.assertPageContains("partner", "/dashboard/package?name=npm:quillmark", http.StatusForbidden, "!2.5.0")
	f.assertPageContains("on-call", "/dashboard/package?name=npm:unasked", http.StatusNotFound, "no client has requested")
	for _, path := range paths {
		for identity, hidden := range map[string][]string{
			"ci":      {"web-team", "nested routes", "git push", "paste.test", "lanternfish"},
			"partner": {"brisket-router", "glint-color", "wormwood", "git push", "paste.test", "lanternfish"},
		} {
			page := string(f.Get(path, "Authorization", f.getBasicAuth(identity)).Body)
			for _, text := range hidden {
				if strings.Contains(page, text) {
					t.Errorf("%s shows %q to %s", path, text, identity)
				}
			}
		}
		if resp := f.Get(path); resp.Status != http.StatusUnauthorized {
			t.Errorf("%s without a token: status %d, expected 401", path, resp.Status)
		}
	}

	f.assertNoError(f.getClient("on-call").CreateFreeze(t.Context(), api.NewFreeze{Ring: "agents", Reason: "Active worm."}))
	f.assertPageContains("night-agent", "/", ok, "Frozen for ring agents", "Active worm.")
	f.assertPageContains("ci", "/", ok, "!Frozen")
}

func TestDashboard_ReadOnlyAndNotCacheable(t *testing.T) {
	t.Parallel()
	m := mirrortest.New(t)
	m.Start("")
	header := m.Get("/").Header
	if policy := header.Get("Content-Security-Policy"); !strings.Contains(policy, "default-src 'none'") || strings.Contains(policy, "unsafe") {
		t.Errorf("Content-Security-Policy = %q, expected default-src 'none' and no unsafe source", policy)
	}
	if caching := header.Get("Cache-Control"); caching != "private, no-store" {
		t.Errorf("Cache-Control = %q, expected private, no-store", caching)
	}
	post, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, "/dashboard/requests", nil)
	if resp := m.Do(post); resp.Status != http.StatusMethodNotAllowed {
		t.Errorf("POST: status %d, expected 405", resp.Status)
	}
}

func TestDashboard_LinksStayUnderSubPath(t *testing.T) {
	t.Parallel()
	for _, prefix := range []string{"/tools/offing", "/dashboard"} {
		f := newFixture(t, "public_url = 'https://mirror.test"+prefix+"'\n")
		f.assertDownloadStatus("ci", "job", "quillmark", "2.3.0", ok)
		f.assertPageContains("on-call", "/dashboard/rules", ok, "<h1>Rules") // A reverse proxy may strip the prefix.
		page := f.assertPageContains("on-call", prefix, ok, `<base href="`+prefix+`/">`)
		base, _ := url.Parse(prefix + "/")
		for _, link := range regexp.MustCompile(`(?:href|src)="([^"]*)"`).FindAllStringSubmatch(page, -1) {
			to, err := base.Parse(link[1])
			if f.assertNoError(nil, err); !strings.HasPrefix(to.String(), prefix+"/") {
				t.Errorf("link %s is outside %s", link[1], prefix)
			}
			f.assertPageContains("on-call", to.String(), ok)
		}
	}
}

func TestDashboard_Pagination(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	var events []api.Event
	var targets []policy.Target
	for i := range 2050 {
		events = append(events, api.Event{Kind: api.EventCall, Time: f.Clock.Now(), Session: fmt.Sprintf("job-%04d", i)})
		targets = append(targets, newTarget(fmt.Sprintf("worm-%04d", i)))
	}
	f.assertNoError(nil, f.getClient("ci").RecordEvents(t.Context(), events))
	f.assertNoError(f.getClient("on-call").CreateBlock(t.Context(), api.NewBlock{Targets: targets, Reason: "Spreading."}))

	f.assertPageContains("ci", "/dashboard/sessions?page=-1", ok, "1–100 of 2,050", "job-0099", "!job-0100", "!Previous")
	f.assertPageContains("ci", "/dashboard/sessions?page=999", ok, "2,001–2,050 of 2,050", "job-2049", "!Next")
	f.assertPageContains("ci", "/dashboard/sessions?q=JOB-1&last=24h", ok, "of 1,000", "?last=24h&page=2&q=JOB-1")
	f.assertPageContains("ci", "/dashboard/rules", ok, "and 2,042 more", "!worm-2000")
	f.assertPageContains("ci", "/dashboard/rules?q=worm-2000", ok, "npm:worm-2000<")
}

func TestOverview_StoreUnavailable(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	f.assertDownloadStatus("ci", "", "quillmark", "2.3.0", ok)
	f.assertNoError(nil, os.Rename(f.Storage, f.Storage+".moved"))
	// Replace the directory with a file. A concurrent write may recreate the directory, so retry.
	for os.WriteFile(f.Storage, nil, 0o600) != nil {
		_ = os.RemoveAll(f.Storage)
	}
	defer func() {
		f.assertNoError(nil, os.Remove(f.Storage))
		f.assertNoError(nil, os.Rename(f.Storage+".moved", f.Storage))
	}()
	f.waitForPageText("ci", "/", "<b>Store:</b> Unavailable")
	f.assertPageContains("ci", "/", ok, "The audit log cannot be read", "!Configure your package managers", "!Downloads</span>")
	f.assertPageContains("ci", "/dashboard/activity", http.StatusServiceUnavailable, "!No activity")
}

func TestOverview_Health(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	f.assertPageContains("ci", "/", ok, "Synced just now", "!Homebrew,", "!Report mode")
	f.Clock.Advance(3 * day)
	f.assertPageContains("ci", "/", ok, "Synced 3 days ago. No version leaves quarantine")

	homebrew, key := fakebrew.New(f.Clock.Now), filepath.Join(t.TempDir(), "key")
	homebrew.PublishFormula(fakebrew.Formula{Name: "tern", Version: "1.0"})
	homebrew.SignIndex()
	upstream := fake.StartServer(homebrew, f.Clock.Now)
	defer upstream.Close()
	f.assertNoError(nil, os.WriteFile(key, fakebrew.PublicKey(), 0o600))
	f.Stop()
	f.Start(fmt.Sprintf("mode = 'report'\nosv.source = 'off'\n[brew]\napi = '%s/api'\nbottles = '%[1]s'\nkey = '%s'\n", upstream.URL, key))
	f.assertPageContains("ci", "/", ok, "Report mode", "Known malware is not denied")
	f.assertNoError(nil, f.ReloadConfig("mode = 'enforce'"))
	f.Get("/brew" + fakebrew.IndexPath(fakebrew.Platform))
	f.waitForPageText("ci", "/", "Cold start: no index reaches the minimum age until")
	f.assertPageContains("ci", "/dashboard/package?name=brew:tern", ok, "<code>1.0</code>")
}
