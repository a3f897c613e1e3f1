package server_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
)

func TestPrivateUpstream_NamesNeverReachPublicUpstream(t *testing.T) {
	m := mirrortest.New(t)
	old, now := m.Clock.Now().AddDate(-1, 0, 0), m.Clock.Now()
	publicNPM, privateNPM, publicPyPI, privatePyPI := fakenpm.New(), fakenpm.New(), fakepypi.New(), fakepypi.New()
	publicNPM.PublishReleases(fakenpm.Release{Name: "@acme/ui", Version: "99.0.0", Published: old}, fakenpm.Release{Name: "@acme/gone", Version: "99.0.0", Published: old})
	privateNPM.PublishReleases(fakenpm.Release{Name: "@acme/ui", Version: "1.0.0", Published: now})
	publicPyPI.PublishFile(fakepypi.File{Project: "acme-lib", Version: "99.0.0", Published: old})
	privatePyPI.PublishFile(fakepypi.File{Project: "acme-lib", Version: "1.0.0", Published: now})
	public := []*fake.Server{m.AddUpstream("npm", publicNPM, "/"), m.AddUpstream("pypi", publicPyPI, "/simple/")}
	privateNPMServer, privatePyPIServer := fake.StartServer(privateNPM, m.Clock.Now), fake.StartServer(privatePyPI, m.Clock.Now)
	defer privateNPMServer.Close()
	defer privatePyPIServer.Close()
	privatePyPIServer.InjectFault("/simple/acme-other/", func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		http.Redirect(w, r, public[1].URL+r.URL.Path, http.StatusFound)
	})
	m.Start(fmt.Sprintf(`anonymous = "default"
npm.private = [{ names = ["@acme/*"], upstream = %q, token = "npm-secret", min_age = "0s" }]
pypi.private = [{ names = ["Acme_*"], upstream = "%s/simple/", min_age = "0s" }]`, privateNPMServer.URL, privatePyPIServer.URL))

	assertOnlyPrivateVersions := func() {
		t.Helper()
		for _, path := range []string{"/npm/@acme%2fui", "/npm/%40acme/ui", "/pypi/simple/acme-lib/"} {
			resp := m.Get(path)
			if assertResponse(t, resp, http.StatusOK, "1.0.0"); strings.Contains(string(resp.Body), "99.0.0") {
				t.Errorf("%s has the public version", path)
			}
		}
	}
	assertOnlyPrivateVersions()
	assertResponse(t, m.Get("/npm/@acme/ui/-/ui-1.0.0.tgz"), http.StatusOK, "")
	assertResponse(t, m.Get("/npm/@acme%2fgone"), http.StatusNotFound, "")
	assertResponse(t, m.Get("/pypi/simple/acme-other/"), http.StatusBadGateway, "refused to follow")
	for _, path := range []string{
		"/npm/@ACME%2fui", "/npm/@acme/ui/-/ui-99.0.0.tgz", "/npm/-/v1/search?text=@acme/ui", "/npm/-/npm/v1/attestations/@acme%2fui@1.0.0",
		"/pypi/simple/Acme_Lib/", "/pypi/files/ACME.lib/acme_lib-99.0.0-py3-none-any.whl", "/api/v1/explain?package=pypi:Acme_Lib@99.0.0",
	} {
		m.Get(path)
	}
	m.Do(newRequest(t, http.MethodPost, "/npm/-/npm/v1/security/advisories/bulk", strings.NewReader(`{"@acme/ui":["1.0.0"],"lib":["1.0.0"]}`)))
	if actual := privateNPMServer.GetRequests()[0].Header.Get("Authorization"); actual != "Bearer npm-secret" {
		t.Errorf("the private upstream received the credentials %q", actual)
	}

	privateNPMServer.Close()
	privatePyPIServer.Close()
	m.AdvanceClock(m.Clock.Now().Sub(old))
	assertOnlyPrivateVersions()
	assertResponse(t, m.Get("/npm/@acme%2fnew"), http.StatusBadGateway, "")
	if audited := publicNPM.GetAuditedNames(); len(audited) != 1 || audited[0] != "lib" {
		t.Errorf("the public audit endpoint received %v", audited)
	}
	for _, upstream := range public {
		for _, request := range upstream.GetRequests() {
			if request.Method == http.MethodGet || request.Header.Get("Authorization") != "" {
				t.Errorf("unexpected request to the public upstream: %+v", request)
			}
		}
	}
}

func TestPrivateUpstream_RewrittenTokenFileNeedsNoSignal(t *testing.T) {
	m, tokenPath := mirrortest.New(t), filepath.Join(t.TempDir(), "token")
	private := fake.StartServer(fakenpm.New(), m.Clock.Now)
	defer private.Close()
	writeToken := func(text string) {
		if err := os.WriteFile(tokenPath, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	assertToken := func(expected string, expectedFailureCount float64) {
		t.Helper()
		assertResponse(t, m.Get("/npm/@acme%2fui"), http.StatusNotFound, "")
		requests := private.GetRequests()
		actual, failureCount := requests[len(requests)-1].Header.Get("Authorization"), m.GetMetric("offing_failures", `kind="token_file_invalid"`)
		if actual != "Bearer "+expected || failureCount != expectedFailureCount {
			t.Errorf("Authorization %q with %v failures, expected the token %q with %v", actual, failureCount, expected, expectedFailureCount)
		}
	}
	writeToken("secret-1\n")
	m.Start(fmt.Sprintf("anonymous = 'default'\nnpm.private = [{ names = ['@acme/*'], upstream = %q, token_file = %q }]", private.URL, tokenPath))
	assertToken("secret-1", 0)
	writeToken("\ufeffsecret-2\r\n")
	assertToken("secret-2", 0)
	for _, invalid := range []string{"", "secret-3\nsecret-4"} {
		writeToken(invalid)
		assertToken("secret-2", 1)
	}
	os.Remove(tokenPath)
	assertToken("secret-2", 1)
	writeToken("secret-5")
	assertToken("secret-5", 0)
	if strings.Contains(m.GetLog(), "secret-") {
		t.Error("the log contains a token")
	}
}
