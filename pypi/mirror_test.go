package pypi_test

import (
	"bytes"
	"encoding/json/v2"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

const (
	day         = 24 * time.Hour
	projectPage = "/pypi/simple/demo/"
	files       = "/pypi/files/demo/"
)

// fixture is a mirror with a fake index as its upstream. The helpers use the project demo.
type fixture struct {
	*mirrortest.Mirror
	t        *testing.T
	index    *fakepypi.Registry
	upstream *fake.Server
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	f := &fixture{Mirror: mirrortest.New(t), t: t, index: fakepypi.New()}
	f.upstream = f.AddUpstream("pypi", f.index, "/simple/")
	f.Start(`contact = "security@acme.test"`)
	return f
}

// publishWheel publishes a wheel with the given age and returns its file name.
func (f *fixture) publishWheel(version string, age time.Duration) string {
	name, _ := f.index.PublishFile(fakepypi.File{Project: "demo", Version: version, Published: f.Clock.Now().Add(-age)})
	return name
}

func (f *fixture) assertStatus(status int, path string, header ...string) mirrortest.Response {
	f.t.Helper()
	resp := f.Get(path, header...)
	if resp.Status != status || resp.Err != nil {
		f.t.Fatalf("%s: status %d, expected %d: %s (%v)", path, resp.Status, status, resp.Body, resp.Err)
	}
	return resp
}

// assertListed asserts that the JSON and HTML pages both list exactly names.
func (f *fixture) assertListed(names ...string) fakepypi.Page {
	f.t.Helper()
	var p fakepypi.Page
	if err := json.Unmarshal(f.assertStatus(200, projectPage, "Accept", fakepypi.JSONType).Body, &p); err != nil {
		f.t.Fatal(err)
	}
	var inJSON, inHTML []string
	for _, file := range p.Files {
		inJSON = append(inJSON, file.Filename)
	}
	for _, match := range regexp.MustCompile(`>([^<]+)</a>`).FindAllSubmatch(f.assertStatus(200, projectPage).Body, -1) {
		inHTML = append(inHTML, string(match[1]))
	}
	if !slices.Equal(inJSON, names) || !slices.Equal(inHTML, names) {
		f.t.Fatalf("JSON lists %v and HTML %v, expected %v", inJSON, inHTML, names)
	}
	return p
}

// refreshAfter advances the clock by d, and by at least enough that the next request waits for a page refresh.
func (f *fixture) refreshAfter(d time.Duration) { f.AdvanceClock(max(d, 2*time.Hour)) }

func assertContains(t *testing.T, text string, parts ...string) {
	t.Helper()
	// Clients wrap long lines and draw boxes around their messages.
	flat := strings.Join(strings.Fields(strings.ReplaceAll(text, "│", "")), " ")
	for _, part := range parts {
		if !strings.Contains(flat, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

func TestMinAge_AppliesPerFile(t *testing.T) {
	f := newFixture(t)
	published := f.Clock.Now().Add(-365*day + 123456*time.Microsecond)
	old, _ := f.index.PublishFile(fakepypi.File{Project: "demo", Version: "1.0", Published: published})
	added, _ := f.index.PublishFile(fakepypi.File{Project: "demo", Version: "1.0", Tag: "cp314-abi3-any", Published: f.Clock.Now()})
	held := f.publishWheel("2.0", time.Hour)

	p := f.assertListed(old)
	if file := p.Files[0]; file.UploadTime != published.Format("2006-01-02T15:04:05.000000Z") || file.URL != f.URL+files+old || !slices.Equal(p.Versions, []string{"1.0"}) {
		t.Errorf("unexpected page: %+v", p)
	}
	asJSON, asHTML := f.assertStatus(200, projectPage, "Accept", fakepypi.JSONType), f.assertStatus(200, projectPage)
	if asJSON.Header.Get("ETag") == asHTML.Header.Get("ETag") || !slices.Contains(strings.Split(strings.Join(asHTML.Header.Values("Vary"), ", "), ", "), "Accept") {
		t.Errorf("expected distinct ETags and Vary: Accept; headers are %v and %v", asJSON.Header, asHTML.Header)
	}
	f.assertStatus(200, files+old)
	f.assertStatus(403, files+added)

	f.refreshAfter(7 * day)
	f.assertListed(old, added, held)
	f.assertStatus(200, files+added)
}

func TestHeldFile_DeniedOnEveryRoute(t *testing.T) {
	f := newFixture(t)
	f.publishWheel("1.0", 30*day)
	held := files + f.publishWheel("2.0", time.Hour)
	published := f.Clock.Now().Add(-time.Hour)

	resp := f.assertStatus(403, held)
	reasons := []string{"held until " + published.Add(7*day).Format(time.RFC3339), "minimum age 7d", published.Format(time.RFC3339), "1.0", "security@acme.test"}
	assertContains(t, string(resp.Body), reasons...)
	assertContains(t, resp.ReasonPhrase, reasons...)
	assertContains(t, resp.Header.Get("Content-Type"), "text/plain")

	var problem struct {
		Detail string `json:"detail"`
	}
	resp = f.assertStatus(403, held+".metadata", "User-Agent", "uv/0.12.0")
	if err := json.Unmarshal(resp.Body, &problem); err != nil || resp.Header.Get("Content-Type") != "application/problem+json" {
		t.Errorf("expected problem details for uv; header %v, body %s, error %v", resp.Header, resp.Body, err)
	}
	assertContains(t, problem.Detail, reasons...)

	f.assertStatus(403, held, "Range", "bytes=-100")
	head, _ := http.NewRequest(http.MethodHead, f.URL+held, nil)
	if resp := f.Do(head); resp.Status != 403 {
		t.Errorf("HEAD status = %d, expected 403", resp.Status)
	}
	if n := f.upstream.CountRequests("/packages/"); n != 0 {
		t.Errorf("upstream received %d file requests, expected none", n)
	}
}

func TestDownload_MetadataHeadAndRange(t *testing.T) {
	f := newFixture(t)
	old := f.Clock.Now().Add(-30 * day)
	_, content := f.index.PublishFile(fakepypi.File{Project: "demo", Version: "1.0+cpu", Published: old, Requires: []string{"other>=1"}})
	withoutMetadata, _ := f.index.PublishFile(fakepypi.File{Project: "demo", Version: "1.1", Published: old, NoMetadata: true})
	fileURL := f.assertListed("demo-1.0+cpu-py3-none-any.whl", withoutMetadata).Files[0].URL

	head, _ := http.NewRequest(http.MethodHead, fileURL, nil)
	if resp := f.Do(head); resp.Status != 200 || len(resp.Body) != 0 {
		t.Errorf("HEAD returned %d with %d bytes, expected 200 with no body", resp.Status, len(resp.Body))
	}
	if actual := f.assertStatus(206, fileURL, "Range", "bytes=-100").Body; !bytes.Equal(actual, content[len(content)-100:]) {
		t.Error("the range has the wrong bytes")
	}
	if actual := f.assertStatus(200, files+"demo-1.0+cpu-py3-none-any.whl").Body; !bytes.Equal(actual, content) {
		t.Error("the file has the wrong bytes")
	}
	assertContains(t, string(f.assertStatus(200, fileURL+".metadata").Body), "Requires-Dist: other>=1")
	f.assertStatus(404, files+withoutMetadata+".metadata")
	if n := f.upstream.CountRequests("/packages/"); n != 2 {
		t.Errorf("upstream served %d files, expected the wheel and its metadata", n)
	}
}

func TestPage_EmptyWhenAllFilesHidden(t *testing.T) {
	f := newFixture(t)
	f.publishWheel("1.0", time.Hour)
	f.assertListed()
	assertContains(t, string(f.assertStatus(200, projectPage).Body), "held until")
}

func TestAdvisory_MatchesEquivalentVersions(t *testing.T) {
	f := newFixture(t)
	good := f.publishWheel("0.9", 30*day)
	var flagged []string
	for _, name := range []string{"demo-1.0-py3-none-any.whl", "Demo-1.0.0.zip", "demo-1.0.win32-py2.7.exe", "demo-1.0-2.tar.gz", "demo-1.0-fixed.tar.gz"} {
		f.index.PublishFile(fakepypi.File{Project: "demo", Version: "1.0", Filename: name, Published: f.Clock.Now().Add(-30 * day)})
		flagged = append(flagged, name)
	}
	f.index.PublishFile(fakepypi.File{Project: "demo", Version: "1.0", Filename: "demo-current.tar.gz", Published: f.Clock.Now().Add(-30 * day)})
	f.assertListed(append([]string{good}, flagged...)...)
	f.assertStatus(200, files+flagged[0])

	f.OSV.AddRecords(osvtest.NewMalware("MAL-2026-1", "PyPI", "Demo", "1.0.0"))
	f.SyncOSV()
	f.assertListed(good)
	for _, name := range flagged {
		assertContains(t, string(f.assertStatus(403, files+name).Body), "MAL-2026-1")
	}
	f.assertStatus(404, files+"demo-current.tar.gz")
}

func TestPublishTime_FallsBackToJSONAPI(t *testing.T) {
	f := newFixture(t)
	f.index.SetOptions(fakepypi.Options{HTMLOnly: true})
	old, held := f.publishWheel("1.0", 30*day), f.publishWheel("2.0", time.Hour)
	if actual, expected := f.assertListed(old).Files[0].UploadTime, f.Clock.Now().Add(-30*day).Format(time.RFC3339); actual != expected {
		t.Errorf("upload time = %q, expected %q", actual, expected)
	}
	f.assertStatus(200, files+old)
	assertContains(t, string(f.assertStatus(403, files+held).Body), "published")
}

func TestPublishTime_FallsBackToFirstSeenTime(t *testing.T) {
	for name, options := range map[string]fakepypi.Options{"unreadable": {}, "absent": {HTMLOnly: true, NoJSONAPI: true}} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.index.SetOptions(options)
			file, _ := f.index.PublishFile(fakepypi.File{Project: "demo", Version: "1.0", RawTime: "last year"})
			assertContains(t, string(f.assertStatus(403, files+file).Body), "age unknown")
			f.refreshAfter(6 * day)
			f.Restart()
			f.assertListed()
			f.refreshAfter(day)
			if actual := f.assertListed(file).Files[0].UploadTime; actual != "" {
				t.Errorf("upload time = %s, expected none", actual)
			}
		})
	}
}

func TestYank_DuringQuarantineIsPermanent(t *testing.T) {
	f := newFixture(t)
	old, held := f.publishWheel("1.0", 30*day), f.publishWheel("2.0", time.Hour)
	f.assertListed(old)
	f.index.YankVersion("demo", "1.0", "broken")
	f.index.YankVersion("demo", "2.0", "compromised")
	f.refreshAfter(day)
	f.assertListed(old)
	f.refreshAfter(10 * day)
	if actual := f.assertListed(old).Files[0].Yanked; actual != "broken" {
		t.Errorf("yanked = %v, expected the upstream reason", actual)
	}
	f.assertStatus(200, files+old)
	assertContains(t, string(f.assertStatus(403, files+held).Body), "yanked")
}

func TestUpstreamQuarantine_DeniesCachedFiles(t *testing.T) {
	f := newFixture(t)
	file := files + f.publishWheel("1.0", 30*day)
	f.assertStatus(200, file)
	f.index.QuarantineProject("demo")
	f.refreshAfter(0)
	f.assertListed()
	assertContains(t, string(f.assertStatus(403, file).Body), "removed")
}

func TestRefresh_InvalidPageKeepsPreviousPage(t *testing.T) {
	for name, text := range map[string]string{
		"truncated":  `<html><body><a href="demo-0.1.tar.gz">demo-0.1.tar.gz</a>`,
		"error page": `<html><body>Down for maintenance</body></html>`,
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			old := f.publishWheel("1.0", 30*day)
			f.assertListed(old)
			f.upstream.InjectFault("/simple/", fake.RespondWithBody("text/html", text))
			f.refreshAfter(0)
			f.assertListed(old)
			f.assertStatus(200, files+old)
			f.assertStatus(502, "/pypi/simple/other/")
		})
	}
}

func TestRoutes_RedirectAndRejectInvalidInput(t *testing.T) {
	f := newFixture(t)
	for _, path := range []string{"My_Demo/", "my-demo", "my.demo"} {
		if actual := f.assertStatus(301, "/pypi/simple/"+path).Header.Get("Location"); actual != f.URL+"/pypi/simple/my-demo/" {
			t.Errorf("%s redirects to %s", path, actual)
		}
	}
	for path, status := range map[string]int{
		"simple/-a/": 400, "simple/a%20b/": 400, "simple/a/b/": 400, "simple/%2e%2e/": 400, "simple/" + strings.Repeat("a", 300) + "/": 400,
		"files/demo/": 400, "files/demo/a/b.whl": 400, "files/a%3Fb/a-1.zip": 400, "files/demo/..%2Fa.zip": 400,
		"simple/": 404, "": 404, "pypi/demo/xml": 404,
	} {
		f.assertStatus(status, "/pypi/"+path)
	}
	upload, _ := http.NewRequest(http.MethodPost, f.URL+"/pypi/", strings.NewReader("x"))
	if resp := f.Do(upload); resp.Status != 405 || !strings.Contains(resp.ReasonPhrase, "read-only") {
		t.Errorf("upload returned %d %s, expected 405", resp.Status, resp.ReasonPhrase)
	}
	if requests := f.upstream.GetRequests(); len(requests) != 0 {
		t.Errorf("upstream requests = %v, expected none", requests)
	}
	f.assertStatus(404, "/pypi/simple/absent/")
}

func TestGracePeriod_VersionIsYankedAndDownloadable(t *testing.T) {
	f := newFixture(t)
	f.Start("[osv]\ngrace = \"3d\"")
	file := f.publishWheel("1.0", 30*day)
	f.assertStatus(200, files+file)
	f.AdvanceClock(time.Minute)
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-test-test-test", "PyPI", "demo", "0", "1.1", "HIGH"))
	f.SyncOSV()
	if reason, _ := f.assertListed(file).Files[0].Yanked.(string); !strings.Contains(reason, "already pin it") {
		t.Errorf("unexpected yank reason %q", reason)
	}
	f.assertStatus(200, files+file)
	f.refreshAfter(4 * day)
	f.assertListed()
	f.assertStatus(403, files+file)
}
