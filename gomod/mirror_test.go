package gomod_test

import (
	"archive/zip"
	"bytes"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakego"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/registry"
	"offing/registry/policy"
)

func TestAdvisories_GraphFilesAndThreshold(t *testing.T) {
	f := newFixture(t, "")
	for minor := range 4 {
		f.publishModule(demo, fmt.Sprintf("v1.%d.0", minor), 30*day)
	}
	f.publishModule(demo, "v1.4.0", day)
	unscored := osvtest.NewVulnerability("GO-2026-1", "Go", demo, "1.1.0", "1.2.0", "")
	unscored.Aliases = []string{"GHSA-critical"}
	f.OSV.AddRecords(unscored,
		osvtest.NewVulnerability("GHSA-critical", "Go", demo+"/package", "0", "1.2.0", "CRITICAL"),
		osvtest.NewVulnerability("GHSA-high", "Go", demo, "0", "1.1.0", "HIGH"),
		osvtest.NewVulnerability("GHSA-held", "Go", demo, "1.4.0", "", "CRITICAL"),
		osvtest.NewMalware("MAL-2026-1", "Go", demo, "1.3.0"))

	f.assertListed("v1.0.0 v1.2.0")
	f.assertResponse(403, demoRoot+"v1.1.0.zip", "vulnerable (GO-2026-1, critical")
	f.assertResponse(200, demoRoot+"v1.1.0.mod")
	f.assertResponse(200, demoRoot+"v1.1.0.info")
	f.assertResponse(403, demoRoot+"v1.3.0.mod", "malware")
	f.assertResponse(403, demoRoot+"v1.4.0.mod", "held until")
	f.assertResponse(200, demoRoot+"v1.0.0.zip")
	if explanation := f.explainVersion(demo, "1.1.0"); explanation.Verdict != policy.Vulnerable {
		t.Errorf("verdict = %s, expected vulnerable", explanation.Verdict)
	}
	exposure, err := f.NewAPIClient("").FindExposure(t.Context(), api.ExposureQuery{Packages: []string{"go:" + demo}})
	if err != nil || len(exposure.Fetches) != 1 || exposure.Fetches[0].Version != "v1.0.0" {
		t.Errorf("exposure = %+v, %v; expected only the archive of v1.0.0", exposure, err)
	}

	f.Start("go.block = 'high'")
	f.assertResponse(403, demoRoot+"v1.0.0.zip", "GHSA-high")
}

func TestAdvisories_UnboundedRecordUsesRangeOfAlias(t *testing.T) {
	f := newFixture(t, "")
	f.publishModule(demo, "v1.0.0", 30*day)
	f.publishModule(demo, "v1.1.0", 30*day)
	unreviewed := osvtest.NewVulnerability("GO-2026-1", "Go", demo, "0", "", "")
	unreviewed.Aliases = []string{"GHSA-critical"}
	f.OSV.AddRecords(unreviewed, osvtest.NewVulnerability("GHSA-critical", "Go", demo, "0", "1.1.0", "CRITICAL"))
	f.assertListed("v1.1.0")
}

func TestAdvisories_LoadedOnFirstUse(t *testing.T) {
	f := newFixture(t, "")
	f.publishModule(demo, "v1.0.0", 30*day)
	hasGoRequest := func() bool {
		return slices.ContainsFunc(f.OSV.DrainRequests(), func(request string) bool { return strings.Contains(request, "/Go/") })
	}
	if f.SyncOSV(); hasGoRequest() || len(f.upstream.GetRequests()) > 0 {
		t.Error("an unused ecosystem caused requests")
	}
	f.assertResponse(200, demoRoot+"v1.0.0.zip")
	f.Restart()
	f.OSV.DrainRequests()
	if f.SyncOSV(); !hasGoRequest() {
		t.Error("the stored advisories are not synced after a restart")
	}
}

func TestAdvisories_ExportWithoutGo(t *testing.T) {
	f := newFixture(t, "")
	directory := t.TempDir()
	f.OSV.AddRecords(osvtest.NewMalware("MAL-2026-1", "npm", "other"))
	f.SyncOSV() // The restarted mirror is ready with the stored advisories, before its first sync.
	requireNoError(t, f.OSV.WriteDir(directory))
	f.Start(fmt.Sprintf("osv.source = %q", directory))
	f.publishModule(demo, "v1.0.0", 30*day)
	f.assertResponse(503, demoRoot+"v1.0.0.zip", "the export has no Go advisories")
	if body := f.assertResponse(200, "/readyz"); strings.Contains(body, "Go") {
		t.Errorf("/readyz mentions Go: %s", body)
	}
	if _, err := f.NewAPIClient("").FindExposure(t.Context(), api.ExposureQuery{Advisories: []string{"MAL-2026-1"}}); err != nil {
		t.Errorf("an exposure query failed: %v", err)
	}
}

func TestRetractions_OfHiddenVersion(t *testing.T) {
	f := newFixture(t, "")
	f.publishModule(demo, "v1.0.0", 40*day)
	f.publishModule(demo, "v1.1.0", 30*day)
	f.publishModule(demo, "v1.1.1", day, "retract [v1.0.5, v1.1.0]")
	f.assertListed("v1.0.0")
	f.assertResponse(200, "/go/"+demo+"/@latest", "v1.0.0")
	f.assertResponse(200, demoRoot+"v1.1.0.zip")

	f.AdvanceClock(7 * day)
	f.assertListed("v1.0.0 v1.1.0 v1.1.1") // The go command now reads the retraction itself.
	f.OSV.AddRecords(osvtest.NewMalware("MAL-2026-1", "Go", demo, "1.1.1"))
	f.SyncOSV()
	f.assertListed("v1.0.0 v1.1.0")
}

func TestPseudoVersions_QueriesAndLatest(t *testing.T) {
	f := newFixture(t, "")
	f.publishModule(demo, oldPseudoVersion, 30*day)
	f.publishModule(demo, newPseudoVersion, day)
	f.assertListed("")
	f.assertResponse(403, "/go/"+demo+"/@latest", newPseudoVersion, "held until")

	f.proxy.SetQuery(demo, "Main", oldPseudoVersion)
	f.assertResponse(200, demoRoot+"!main.info", oldPseudoVersion)
	f.assertResponse(200, "/go/"+demo+"/@latest", oldPseudoVersion)
	f.proxy.SetQuery(demo, "Main", newPseudoVersion)
	f.assertResponse(403, demoRoot+"!main.info", "held until")
	f.assertResponse(404, demoRoot+"missing.info")

	f.AdvanceClock(day)
	f.assertListed("")
	f.assertResponse(200, demoRoot+oldPseudoVersion+".zip") // The list has never had it, which is no removal.
}

func TestRemoval_RequiresResponseForVersion(t *testing.T) {
	f := newFixture(t, "")
	for _, version := range []string{oldPseudoVersion, "v1.0.0", "v1.1.0"} {
		f.publishModule(demo, version, 30*day)
	}
	f.publishModule(demo, "v0.9.0", 30*day)
	f.proxy.RemoveVersion(demo, "v0.9.0") // The checksum database keeps it.
	f.assertResponse(404, demoRoot+"v0.9.0.zip")
	f.assertResponse(200, demoRoot+oldPseudoVersion+".zip")
	f.assertResponse(200, demoRoot+"v1.0.0.zip")
	f.assertListed("v1.0.0 v1.1.0")

	// The repository is deleted, and the proxy keeps serving its cached versions.
	removeFault := f.upstream.InjectFault("/"+demo+"/@v/list", fake.RespondWithStatus(http.StatusNotFound))
	f.AdvanceClock(2 * time.Hour)
	f.assertResponse(404, demoRoot+"list")
	f.assertResponse(200, demoRoot+"v1.0.0.zip")
	removeFault()

	f.AdvanceClock(2 * time.Hour)
	f.assertListed("v1.0.0 v1.1.0")
	f.proxy.RemoveVersion(demo, "v1.0.0")
	f.AdvanceClock(2 * time.Hour)
	f.assertResponse(403, demoRoot+"v1.0.0.zip", "removed upstream")

	f.upstream.InjectFault("/"+demo, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		http.Error(w, "SECURITY ERROR\nThe module is not served.", http.StatusForbidden)
	})
	f.AdvanceClock(day)
	f.assertResponse(403, demoRoot+oldPseudoVersion+".zip", "removed upstream")
	f.Restart()
	f.assertResponse(403, demoRoot+"v1.1.0.mod", "removed upstream")
}

func TestRemoval_BeforeFirstDownload(t *testing.T) {
	f := newFixture(t, "")
	f.publishModule(demo, oldPseudoVersion, 30*day)
	f.assertResponse(200, demoRoot+oldPseudoVersion+".mod")
	f.proxy.RemoveVersion(demo, oldPseudoVersion)
	f.assertResponse(404, demoRoot+oldPseudoVersion+".zip", "no longer has")
}

func TestVerification_RejectsChangedContent(t *testing.T) {
	f := newFixture(t, "")
	large := map[string][]byte{"data": make([]byte, 1<<21)}
	published := f.proxy.PublishModule(fakego.Module{Path: demo, Version: "v1.0.0", Cached: f.Clock.Now().Add(-30 * day), Files: large})
	f.assertListed("v1.0.0")
	f.proxy.PublishModule(fakego.Module{Path: demo, Version: "v1.0.0", Directives: "// changed", Files: large})
	f.assertResponse(502, demoRoot+"v1.0.0.mod", "checksum mismatch")
	if resp := f.Get(demoRoot + "v1.0.0.zip"); resp.Status == 200 && (resp.Err == nil || len(resp.Body) >= len(published.Zip)) {
		t.Errorf("the changed archive was sent completely: %d bytes, error %v", len(resp.Body), resp.Err)
	}
	f.upstream.InjectFaultOnce("/"+demo+"/@v/v1.0.0.info", fake.RespondWithBody("application/json", `{"Version":"v1.0.1"}`))
	f.assertResponse(502, demoRoot+"v1.0.0.info", "v1.0.1")
	f.proxy.PublishModule(published)
	f.assertResponse(200, demoRoot+"v1.0.0.zip")
}

func TestVerification_AcceptsRecompressedArchive(t *testing.T) {
	f := newFixture(t, "")
	published := f.publishModule(demo, "v1.0.0", 30*day)
	f.assertResponse(200, demoRoot+"v1.0.0.zip")
	f.Stop()
	requireNoError(t, os.RemoveAll(filepath.Join(f.Storage, "blobs")))

	original, err := zip.NewReader(bytes.NewReader(published.Zip), int64(len(published.Zip)))
	requireNoError(t, err)
	var recompressed bytes.Buffer
	writer := zip.NewWriter(&recompressed)
	for _, file := range slices.Backward(original.File) {
		requireNoError(t, writer.Copy(file))
	}
	requireNoError(t, writer.Close())
	published.Zip = recompressed.Bytes()
	f.proxy.PublishModule(published)
	for range 2 {
		f.Restart()
		if f.assertResponse(200, demoRoot+"v1.0.0.zip") != string(published.Zip) {
			t.Error("the archive has the wrong bytes")
		}
	}
}

func TestChecksumDB_RejectsUnverifiedRecords(t *testing.T) {
	f := newFixture(t, "")
	f.publishModule(demo, "v1.0.0", 30*day)
	f.publishModule(demo, "v1.1.0", day)
	readLookup := func(proxy *fakego.Proxy, version string) string {
		server := fake.StartServer(proxy, f.Clock.Now)
		defer server.Close()
		return string(mirrortest.NewClient(t, strings.TrimPrefix(server.URL, "http://")).Get(lookupRoot + demo + "@" + version).Body)
	}
	otherProxy := fakego.New(f.Clock.Now)
	otherProxy.PublishModule(fakego.Module{Path: demo, Version: "v1.1.0"})
	_, record, _ := strings.Cut(readLookup(f.proxy, "v1.1.0"), "\n")
	for response, expected := range map[string]string{
		"0\n" + record:                   "does not match the signed tree",
		"99\n" + record:                  "outside the signed tree",
		readLookup(f.proxy, "v1.0.0"):    "lacks the version's hashes",
		readLookup(otherProxy, "v1.1.0"): "not signed with the key",
	} {
		f.upstream.InjectFaultOnce(lookupRoot+demo+"@v1.1.0", fake.RespondWithBody("text/plain", response))
		f.assertResponse(502, demoRoot+"v1.1.0.zip", expected)
	}
	f.assertResponse(403, demoRoot+"v1.1.0.zip", "held until")
}

func TestChecksumDB_ReachedThroughUpstream(t *testing.T) {
	f := newFixture(t, "")
	f.Start(fmt.Sprintf("go.sumdb = %q", f.proxy.VerifierKey))
	published := f.publishModule(demo, "v1.0.0", 30*day)
	f.publishModule(demo, "v1.1.0", day)
	f.assertResponse(200, "/go"+lookupRoot+demo+"@v1.0.0", published.FormatSums())
	f.assertResponse(403, "/go"+lookupRoot+demo+"@v1.1.0", "held until")
	f.assertResponse(200, "/go/sumdb/sum.test/supported")
	f.assertResponse(404, "/go/sumdb/other.test/supported")
	f.assertResponse(404, "/go/sumdb/sum.test/tile/8/data/000")
}

func TestPrivateUpstream_NamesStayPrivate(t *testing.T) {
	f := newFixture(t, "")
	private := fakego.New(f.Clock.Now)
	server := fake.StartServer(private, f.Clock.Now)
	t.Cleanup(server.Close)
	private.PublishModule(fakego.Module{Path: "corp.test/team/lib", Version: "v1.0.0"})
	f.Start(fmt.Sprintf("anonymous = 'default'\n[[go.private]]\nnames = ['corp.test/team/lib']\nupstream = %q\ntoken = 'secret'\nmin_age = '0s'", server.URL))

	f.assertResponse(200, "/go/corp.test/team/lib/@v/list", "v1.0.0")
	f.assertResponse(200, "/go/corp.test/team/lib/@v/v1.0.0.zip")
	for _, prefix := range []string{"corp.test", "corp.test/team", "corp.test/team/lib/package", "corp.test/!team/lib"} {
		for _, path := range []string{"/@v/list", "/@v/v1.0.0.info", "/@v/main.info", "/@latest"} {
			f.assertResponse(404, "/go/"+prefix+path)
		}
	}
	f.assertResponse(404, "/go"+lookupRoot+"corp.test/team/lib@v1.0.0", "GONOSUMDB")
	if requests := f.upstream.GetRequests(); len(requests) != 0 {
		t.Errorf("the public upstream received %v", requests)
	}
	if actual := server.GetRequests()[0].Header.Get("Authorization"); actual != "Bearer secret" {
		t.Errorf("Authorization = %q, expected the token", actual)
	}
	f.assertResponse(404, "/go/corp.test/public/@v/list")
	if f.upstream.CountRequests("/corp.test/public") != 1 {
		t.Error("a name beside the private ones did not reach the public upstream")
	}
}

func TestException_CoversVersionAndRequirements(t *testing.T) {
	f := newFixture(t, "")
	f.publishModule("example.test/base", newPseudoVersion, 2*day)
	f.publishModule(demo, "v1.0.0", day, "require example.test/base "+newPseudoVersion)
	admin, spec := f.NewAPIClient(mirrortest.AdminToken), "go:"+demo+"@v1.0.0"
	preview, err := admin.PreviewException(t.Context(), spec, "") // It downloads the .mod files, which pins their digests.
	requireNoError(t, err)
	_, err = admin.CreateException(t.Context(), api.NewException{Package: spec, Reason: "test", PreviewHash: preview.Hash})
	requireNoError(t, err)
	for _, suffix := range []string{".info", ".mod", ".zip"} {
		f.assertResponse(200, demoRoot+"v1.0.0"+suffix)
		f.assertResponse(200, "/go/example.test/base/@v/"+newPseudoVersion+suffix)
	}
}

func TestRingLimits_ApplyToEveryRoute(t *testing.T) {
	f := newFixture(t, "anonymous = 'limited'\n[rings.limited]\npackages = ['go:other.test/*']")
	for _, path := range []string{demoRoot + "list", demoRoot + "v1.0.0.mod", demoRoot + "main.info", "/go/" + demo + "/@latest", "/go" + lookupRoot + demo + "@v1.0.0"} {
		f.assertResponse(403, path, "limited to other packages")
	}
	if requests := f.upstream.GetRequests(); len(requests) != 0 {
		t.Errorf("upstream received %v", requests)
	}
}

func TestRoutes_CaseEncodingAndInvalidInput(t *testing.T) {
	f := newFixture(t, "")
	f.publishModule("example.test/Upper/v2", "v2.0.0-RC1", 30*day)
	f.publishModule(demo, "v3.0.0+incompatible", 30*day)
	for path, status := range map[string]int{
		"example.test/!upper/v2/@v/v2.0.0-!r!c1.zip": 200, "example.test/upper/v2/@v/v2.0.0-!r!c1.zip": 404, demo + "/@v/v3.0.0+incompatible.zip": 200,
		"": 404, demo: 404, demo + "/@v/": 404, demo + "/@v/v1.0.zip": 404, demo + "/@v/v3.0.0.zip": 404, demo + "/@v/v1.0.0.tar": 404,
		demo + "/@v/v9.9.9+incompatible.mod": 404, demo + "/@v/a%3Fb.info": 400, "nodot/@v/list": 400, "example.test/!!a/@v/list": 400,
	} {
		f.assertResponse(status, "/go/"+path)
	}
	upload, _ := http.NewRequest(http.MethodPut, f.URL+demoRoot+"v1.0.0.zip", strings.NewReader("x"))
	if resp := f.Do(upload); resp.Status != 405 {
		t.Errorf("PUT returned %d, expected 405", resp.Status)
	}
	f.upstream.InjectFault("/portal.test/", fake.RespondWithBody("text/html", "<html>Sign in</html>"))
	f.assertResponse(502, "/go/portal.test/lib/@v/list", "not a list of versions")
}

func TestOutage_ServesWarmedVersions(t *testing.T) {
	f := newFixture(t, "")
	f.publishModule(demo, "v1.0.0", 30*day)
	f.publishModule(demo, "v1.1.0", 6*day)
	result, err := f.NewAPIClient(mirrortest.AdminToken).WarmVersion(t.Context(), api.WarmInput{Spec: registry.Spec{Ecosystem: "go", Name: demo, Version: "v1.0.0"}})
	if err != nil || result.FetchedCount != 3 {
		t.Fatalf("warm result = %+v, %v; expected three fetched files", result, err)
	}
	f.assertListed("v1.0.0")
	f.upstream.InjectFault("/", fake.RespondWithStatus(http.StatusInternalServerError))
	f.Restart()
	f.AdvanceClock(2 * day)
	for _, suffix := range []string{".info", ".mod", ".zip"} {
		f.assertResponse(200, demoRoot+"v1.0.0"+suffix)
	}
	f.assertListed("v1.0.0")
	f.assertResponse(403, demoRoot+"v1.1.0.zip", "confirmed again")
	f.assertResponse(502, demoRoot+oldPseudoVersion+".zip")
}
