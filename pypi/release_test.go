package pypi_test

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"offing/internal/api"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

func TestServeRelease(t *testing.T) {
	m, upstream := mirrortest.New(t), fakepypi.New()
	old := m.Clock.Now().AddDate(0, -1, 0)
	upstream.PublishFile(fakepypi.File{Project: "lib", Version: "1.0", Published: old, Requires: []string{"dep>=1"}})
	upstream.PublishFile(fakepypi.File{Project: "lib", Version: "1.0", Published: m.Clock.Now(), Tag: "cp315-none-any"})
	upstream.PublishFile(fakepypi.File{Project: "lib", Version: "1.1", Published: old, Sdist: true})
	upstream.PublishFile(fakepypi.File{Project: "lib", Version: "1.2", Published: old, NoMetadata: true})
	upstream.PublishFile(fakepypi.File{Project: "recent", Version: "1.0", Published: m.Clock.Now()})
	upstream.PublishFile(fakepypi.File{Project: "lib", Version: "2.0", Published: m.Clock.Now()})
	routes := http.NewServeMux()
	routes.Handle("/", upstream)
	routes.HandleFunc("/pypi/lib/1.1/json", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"info": {"summary": "A library."}, "urls": [{"url": "https://files.test/cp315.whl"}]}`)
	})
	m.AddUpstream("pypi", routes, "/simple/")
	m.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "PyPI", "lib", "0", "1.1", "LOW"))
	m.Start("osv.block = 'high'")
	for _, c := range []struct {
		path         string
		status       int
		expectedText string
	}{
		{"Lib/1.0.0/json", http.StatusOK, `"requires_dist":["dep>=1"]`},
		{"lib/1.1/json", http.StatusOK, `"summary":"A library."`},
		{"lib/1.2/json", http.StatusOK, `"requires_dist":null`},
		{"lib/2.0/json", http.StatusForbidden, "held"},
		{"lib/3.0/json", http.StatusNotFound, "no version"},
		{"lib/1.0/json", http.StatusOK, `"vulnerabilities":[{"id":"GHSA-1"`},
		{"lib/json", http.StatusOK, `"info":{"name":"lib","version":"1.2"`},
		{"Lib/json/", http.StatusOK, `"releases":{"1.0":[{"filename":"lib-1.0-py3-none-any.whl","url":"` + m.URL + `/pypi/files/lib/`},
		{"recent/json", http.StatusForbidden, "held"},
		{"absent/json", http.StatusNotFound, "absent"},
		{"lib/1.0/x/json", http.StatusNotFound, "is not a version"},
	} {
		for _, prefix := range []string{"/pypi/pypi/", "/pypi/"} {
			resp := m.Get(prefix + c.path)
			body := string(resp.Body)
			if resp.Status != c.status || !strings.Contains(body, c.expectedText) || strings.Contains(body, "cp315") || strings.Contains(body, "lib-2.0-") && c.status == http.StatusOK {
				t.Errorf("%s: status %d, expected %d and %s without a held file:\n%s", prefix+c.path, resp.Status, c.status, c.expectedText, body)
			}
		}
	}
}

func TestAdoptedVersion_IsYankedOnlyAboveTheNewestAllowed(t *testing.T) {
	t.Parallel()
	m, upstream := mirrortest.New(t), fakepypi.New()
	for i, version := range []string{"1.0", "2.0", "3.0"} {
		upstream.PublishFile(fakepypi.File{Project: "lib", Version: version, Published: m.Clock.Now().AddDate(0, -9+i, 0)})
	}
	m.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "PyPI", "lib", "0", "2.0", "LOW"), osvtest.NewVulnerability("GHSA-2", "PyPI", "lib", "3.0", "", "LOW"))
	m.AddUpstream("pypi", upstream, "/simple/")
	m.Start("")
	if _, err := m.NewAPIClient(mirrortest.AdminToken).AdoptVersions(t.Context(), api.Adoption{Packages: []string{"pypi:lib@1.0", "pypi:lib@3.0"}}); err != nil {
		t.Fatal(err)
	}
	for version, expected := range map[string]string{"1.0/": `"yanked":false`, "3.0/": `"yanked":true`, "": `"version":"2.0"`} {
		if body := string(m.Get("/pypi/pypi/lib/" + version + "json").Body); !strings.Contains(body, expected) {
			t.Errorf("lib/%sjson lacks %s:\n%s", version, expected, body)
		}
	}
}
