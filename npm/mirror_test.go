package npm_test

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/registry/policy"
)

const (
	day               = 24 * time.Hour
	abbreviatedAccept = "application/vnd.npm.install-v1+json; q=1.0, application/json; q=0.8, */*"
	auditRoute        = "/npm/-/npm/v1/security/advisories/bulk"
)

// fixture is a mirror with a fake registry as its upstream.
type fixture struct {
	*mirrortest.Mirror
	t        *testing.T
	registry *fakenpm.Registry
	upstream *fake.Server
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{Mirror: mirrortest.New(t), t: t, registry: fakenpm.New()}
	f.upstream = f.AddUpstream("npm", f.registry, "/")
	return f
}

func (f *fixture) publishVersion(name, version string, age time.Duration) {
	f.registry.PublishReleases(fakenpm.Release{Name: name, Version: version, Published: f.Clock.Now().Add(-age), Attested: true})
}

// startWithPackage starts a mirror with a package whose version 1.0.0 is allowed and whose version 1.1.0 is held.
func startWithPackage(t *testing.T, name, configText string) *fixture {
	f := newFixture(t)
	f.publishVersion(name, "1.0.0", 30*day)
	f.publishVersion(name, "1.1.0", time.Hour)
	f.Start(configText)
	return f
}

type manifest struct {
	Version string
	Dist    struct {
		Tarball      string
		Attestations struct{ URL string }
	}
}

type packument struct {
	Tags     map[string]string `json:"dist-tags"`
	Versions map[string]manifest
	Time     map[string]time.Time
}

func (p packument) joinVersions() string {
	return strings.Join(slices.Sorted(maps.Keys(p.Versions)), " ")
}

func decodeResponse[T any](t *testing.T, resp mirrortest.Response) (value T) {
	t.Helper()
	if err := json.Unmarshal(resp.Body, &value); err != nil || resp.Status != http.StatusOK {
		t.Fatalf("status %d, body %s, error %v; expected 200 and JSON", resp.Status, resp.Body, err)
	}
	return value
}

func assertResponse(t *testing.T, resp mirrortest.Response, status int, substrings ...string) {
	t.Helper()
	if resp.Status != status {
		t.Errorf("expected status %d, actual %d with body %.300q (%v)", status, resp.Status, resp.Body, resp.Err)
	}
	assertContains(t, string(resp.Body), substrings...)
}

func assertContains(t *testing.T, text string, substrings ...string) {
	t.Helper()
	for _, substring := range substrings {
		if !strings.Contains(text, substring) {
			t.Errorf("%q is missing from:\n%s", substring, text)
		}
	}
}

func (f *fixture) sendRequest(method, path string, body []byte, header ...string) mirrortest.Response {
	req, err := http.NewRequest(method, f.URL+path, bytes.NewReader(body))
	if err != nil {
		f.t.Fatal(err)
	}
	for pair := range slices.Chunk(header, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	return f.Do(req)
}

func compressText(text string) []byte {
	var out bytes.Buffer
	compressor := gzip.NewWriter(&out)
	_, _ = compressor.Write([]byte(text))
	_ = compressor.Close()
	return out.Bytes()
}

func TestPackument_OmitsHeldVersionInBothFormats(t *testing.T) {
	f := startWithPackage(t, "lib", "")
	abbreviated, full := f.Get("/npm/lib", "Accept", abbreviatedAccept), f.Get("/npm/lib")
	for _, resp := range []mirrortest.Response{abbreviated, full} {
		doc := decodeResponse[packument](t, resp)
		if doc.joinVersions() != "1.0.0" || doc.Tags["latest"] != "1.0.0" || !doc.Time["1.1.0"].Equal(f.Clock.Now().Add(-time.Hour)) {
			t.Errorf("packument = %s, expected only version 1.0.0", resp.Body)
		}
		if vary := strings.Split(strings.Join(resp.Header.Values("Vary"), ", "), ", "); !slices.Contains(vary, "Accept") {
			t.Errorf("Vary = %q, expected it to include Accept", vary)
		}
	}
	if etag := abbreviated.Header.Get("ETag"); etag == "" || etag == full.Header.Get("ETag") {
		t.Errorf("ETag = %q, expected a distinct value for each format", etag)
	}
	assertContains(t, abbreviated.Header.Get("Content-Type"), "install-v1")
	if n := f.upstream.CountRequests("/lib"); n != 1 {
		t.Errorf("upstream received %d requests, expected 1", n)
	}
}

func TestLatestTag_FallsBackOnEveryRoute(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("lib", "3.0.0", 90*day)
	f.publishVersion("lib", "4.0.0", 60*day)
	f.registry.PublishReleases(fakenpm.Release{Name: "lib", Version: "3.2.0-preview", Published: f.Clock.Now().Add(-50 * day), Deprecated: "no"})
	f.publishVersion("lib", "3.0.1", time.Hour)
	f.Start("")
	for route, actual := range map[string]string{
		"packument": decodeResponse[packument](t, f.Get("/npm/lib")).Tags["latest"],
		"dist-tags": decodeResponse[map[string]string](t, f.Get("/npm/-/package/lib/dist-tags"))["latest"],
		"manifest":  decodeResponse[manifest](t, f.Get("/npm/lib/latest")).Version,
	} {
		if actual != "3.0.0" {
			t.Errorf("latest on the %s route = %q, expected 3.0.0", route, actual)
		}
	}
	assertResponse(t, f.Get("/npm/lib/9.9.9"), http.StatusNotFound, "9.9.9")
}

func TestHeldVersion_EveryRouteReturnsReason(t *testing.T) {
	f := startWithPackage(t, "@s/p", `contact = "security@example.test"`)
	published := f.Clock.Now().Add(-time.Hour)
	for _, path := range []string{"/npm/@s%2fp/1.1.0", "/npm/@s/p/-/p-1.1.0.tgz", "/@s/p/-/p-1.1.0.tgz", "/npm/-/npm/v1/attestations/@s%2fp@1.1.0"} {
		resp := f.Get(path)
		var body struct{ Error string }
		if err := json.Unmarshal(resp.Body, &body); err != nil || resp.Status != http.StatusForbidden {
			t.Fatalf("%s: %d %q", path, resp.Status, resp.Body)
		}
		for _, text := range []string{body.Error, resp.Header.Get("Npm-Notice"), resp.ReasonPhrase} {
			assertContains(t, text, "held until "+policy.FormatTime(published.Add(7*day)), policy.FormatTime(published), "7d", "1.0.0", "security@example.test")
		}
	}
	if n := f.upstream.CountRequests("/@s/p/-/") + f.upstream.CountRequests("/-/"); n != 0 {
		t.Errorf("upstream received %d requests for the held version", n)
	}
}

func TestRoutes_AcceptEveryNameEncoding(t *testing.T) {
	f := startWithPackage(t, "@s/p-1", "")
	for _, name := range []string{"@s%2fp-1", "@s%2Fp-1", "@s/p-1", "%40s%2Fp-1", "%40s/p-1"} {
		if actual := decodeResponse[packument](t, f.Get("/npm/"+name)).Versions["1.0.0"].Dist.Tarball; actual != f.URL+"/npm/@s/p-1/-/p-1-1.0.0.tgz" {
			t.Errorf("%s: unexpected tarball URL %q", name, actual)
		}
		assertResponse(t, f.Get("/npm/"+name+"/1.0.0"), http.StatusOK, `"version":"1.0.0"`)
		assertResponse(t, f.Get("/npm/-/package/"+name+"/dist-tags"), http.StatusOK, `{"latest":"1.0.0"}`)
		for _, path := range []string{"/npm/" + name + "/-/p-1-1.0.0.tgz", "/npm/" + name + "/-/@s/p-1-1.0.0.tgz", "/" + name + "/-/p-1-1.0.0.tgz"} {
			if resp := f.Get(path); !bytes.Equal(resp.Body, f.registry.GetTarball("@s/p-1", "1.0.0")) {
				t.Errorf("%s: %d %q", path, resp.Status, resp.Body)
			}
		}
	}
	for _, name := range []string{"-", "npm", "Old", "old"} {
		f.publishVersion(name, "1.0.0-a+b", 30*day)
		tarball := decodeResponse[packument](t, f.Get("/npm/"+name)).Versions["1.0.0-a+b"].Dist.Tarball
		if resp := f.Get(tarball); !bytes.Equal(resp.Body, f.registry.GetTarball(name, "1.0.0-a+b")) {
			t.Errorf("%s: %d %q", tarball, resp.Status, resp.Body)
		}
	}
}

func TestPackument_URLsUsePublicURL(t *testing.T) {
	f := startWithPackage(t, "@s/p", "public_url = \"https://mirror.test/tools/\"\nanonymous = \"default\"")
	resp := f.Get("/tools/npm/@s%2fp")
	dist := decodeResponse[packument](t, resp).Versions["1.0.0"].Dist
	if dist.Tarball != "https://mirror.test/tools/npm/@s/p/-/p-1.0.0.tgz" || bytes.Contains(resp.Body, []byte("127.0.0.1")) ||
		dist.Attestations.URL != "https://mirror.test/tools/npm/-/npm/v1/attestations/@s%2fp@1.0.0" {
		t.Errorf("packument = %s, expected URLs under public_url", resp.Body)
	}
	if requests := f.upstream.GetRequests(); len(requests) != 1 || requests[0].Path != "/@s%2fp" {
		t.Errorf("upstream requests = %v, expected one for /@s%%2fp", requests)
	}
	assertResponse(t, f.Get(strings.TrimPrefix(dist.Tarball, "https://mirror.test")), http.StatusOK)
	assertResponse(t, f.Get(strings.TrimPrefix(dist.Attestations.URL, "https://mirror.test")), http.StatusOK, "predicateType")
}

func TestEndpoints_PingWhoamiAndKeys(t *testing.T) {
	f := startWithPackage(t, "lib", "")
	assertResponse(t, f.Get("/npm/-/ping?write=true"), http.StatusOK, "{}")
	assertResponse(t, f.Get("/npm/-/whoami"), http.StatusOK, `{"username":"anonymous"}`)
	assertResponse(t, f.Get("/npm/-/npm/v1/keys"), http.StatusOK, "SHA256:fake")
	f.upstream.InjectFaultOnce("/-/npm/v1/keys", fake.RespondWithStatus(http.StatusNotFound))
	assertResponse(t, f.Get("/npm/-/npm/v1/keys"), http.StatusNotFound, "signing keys")
	f.upstream.InjectFaultOnce("/-/npm/v1/keys", fake.RespondWithBody("text/html", "<html>"))
	assertResponse(t, f.Get("/npm/-/npm/v1/keys"), http.StatusBadGateway)
}

func TestSearch_ReturnsOnlyAllowedVersions(t *testing.T) {
	f := startWithPackage(t, "lib", "")
	f.publishVersion("lib-recent", "1.0.0", time.Hour)
	f.publishVersion("lib-broken", "1.0.0", 30*day)
	f.upstream.InjectFault("/lib-broken", fake.RespondWithBody("application/json", "{"))
	type searchResult struct {
		Name, Version string
		Date          time.Time
	}
	page := decodeResponse[struct {
		Objects []struct{ Package searchResult }
	}](t, f.Get("/npm/-/v1/search?text=lib&size=20"))
	if len(page.Objects) != 1 || page.Objects[0].Package != (searchResult{"lib", "1.0.0", f.Clock.Now().Add(-30 * day)}) {
		t.Errorf("search results = %+v, expected only lib@1.0.0", page)
	}
	assertResponse(t, f.Get("/npm/-/v1/search?text=recent"), http.StatusOK, `"objects":[]`)
	assertResponse(t, f.Get("/npm/-/v1/search?text=broken"), http.StatusBadGateway)
}

func TestAudit_FailsOnInvalidUpstreamResponse(t *testing.T) {
	f := startWithPackage(t, "lib", "")
	f.registry.AddAdvisory("lib", fakenpm.Advisory{ID: 1, Title: "Prototype pollution"})
	const query = `{"lib":["1.0.0"],"clean":["1.0.0"]}`
	assertResponse(t, f.sendRequest("POST", auditRoute, []byte(query)), http.StatusOK, "Prototype pollution")
	assertResponse(t, f.sendRequest("POST", auditRoute, compressText(query), "Content-Encoding", "gzip", "Authorization", "Bearer secret", "Cookie", "a=secret"), http.StatusOK, "Prototype pollution")
	for _, request := range f.upstream.GetRequests() {
		if request.Header.Get("Authorization")+request.Header.Get("Cookie") != "" {
			t.Errorf("upstream received client credentials: %v", request.Header)
		}
	}
	for _, fault := range []fake.Fault{
		fake.RespondWithStatus(http.StatusNotFound), fake.RespondWithBody("text/html", "<html>"), fake.RespondWithBody("application/json", "null"),
		fake.RespondWithBody("application/json", ""), fake.RespondWithBody("application/json", `{"error":"down"}`), fake.TruncateBody, fake.RespondWithStatus(http.StatusInternalServerError),
	} {
		removeFault := f.upstream.InjectFault("/-/npm/v1/security", fault)
		assertResponse(t, f.sendRequest("POST", auditRoute, []byte(query)), http.StatusBadGateway, "audit")
		removeFault()
	}
}

func TestRoutes_InvalidInputNeverReachesUpstream(t *testing.T) {
	f := startWithPackage(t, "lib", "")
	for path, status := range map[string]int{
		"/npm/.hidden": 400, "/npm/a%20b": 400, "/npm/@s": 400, "/npm/a%3Fb": 400, "/npm/@s%2f..": 400, "/npm/%2e%2e/lib": 400,
		"/npm/" + strings.Repeat("a", 300): 400, "/npm/a%22/-/a%22-1.0.0.tgz": 400, "/npm/-/package/_a/dist-tags": 400,
		"/npm/-/npm/v1/attestations/lib": 400, "/npm/-/npm/v1/attestations/lib@1%3Fx": 400, "/npm/-/npm/v1/attestations/a%3Fb@1.0.0": 400, "/npm/-/v1/search": 400,
		"/npm/lib/-/other-1.0.0.tgz": 404, "/npm/lib/-/lib-.tgz": 404, "/npm/lib/-/lib-1.0.0.zip": 404, "/npm/lib/1.0.0/more": 404, "/npm/-/all": 404,
	} {
		if resp := f.Get(path); resp.Status != status || !json.Valid(resp.Body) {
			t.Errorf("%s: expected status %d, actual %d with body %s", path, status, resp.Status, resp.Body)
		}
	}
	for _, body := range []string{"", "null", "[]", `{"lib":"1.0.0"}`, `{"lib":[`} {
		assertResponse(t, f.sendRequest("POST", auditRoute, []byte(body)), http.StatusBadRequest, "audit request")
	}
	assertResponse(t, f.sendRequest("POST", auditRoute, []byte("{}"), "Content-Encoding", "gzip"), http.StatusBadRequest)
	assertResponse(t, f.sendRequest("POST", auditRoute, compressText(strings.Repeat(" ", 17<<20)), "Content-Encoding", "gzip"), http.StatusRequestEntityTooLarge, "too large after decompression")
	for path, method := range map[string]string{"/npm/lib": "PUT", "/npm/lib/-rev/1": "DELETE", "/npm/-/v1/login": "POST", "/npm/-/package/lib/dist-tags/next": "PUT"} {
		assertResponse(t, f.sendRequest(method, path, []byte("{}")), http.StatusMethodNotAllowed, "read-only", "--registry")
	}
	if requests := f.upstream.GetRequests(); len(requests) > 0 {
		t.Errorf("upstream requests = %v, expected none", requests)
	}
}
