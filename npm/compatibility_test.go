package npm_test

import (
	"bytes"
	"compress/gzip"
	"crypto/sha512"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/osvtest"
)

// installFromLockfile runs `npm ci` for one locked version whose tarball was recorded at resolvedURL.
func (f *fixture) installFromLockfile(name, version, resolvedURL string) {
	f.t.Helper()
	sum := sha512.Sum512(f.registry.GetTarball(name, version))
	dependency := fmt.Sprintf("%q:%q", name, version)
	sh := f.newProject(dependency)
	sh.WriteFile("package-lock.json", fmt.Sprintf(
		`{"lockfileVersion":3,"packages":{"":{"dependencies":{%s}},"node_modules/%s":{"version":%q,"resolved":%q,"integrity":"sha512-%s"}}}`,
		dependency, name, version, resolvedURL, base64.StdEncoding.EncodeToString(sum[:])))
	sh.MustRun("npm", "ci", "--replace-registry-host=always")
	assertInstalled(f.t, sh, name, version)
}

func (f *fixture) assertReasonPhrase(path string, expected int, texts ...string) {
	f.t.Helper()
	resp := f.Get(path)
	if resp.Status != expected {
		f.t.Errorf("%s: %d %s, expected %d", path, resp.Status, resp.ReasonPhrase, expected)
	}
	assertContains(f.t, resp.ReasonPhrase, texts...)
}

func TestTarball_LegacyNameIsEvaluatedAsItsVersion(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.publishVersion("widget", "3001.1.0-dev", 30*day)
	f.publishVersion("widget", "0.2.0", 30*day)
	f.publishVersion("widget", "0.3.0-beta", time.Hour)
	toLegacy := strings.NewReplacer("widget-3001.1.0-dev.tgz", "widget-3001.0001.0000-dev.tgz", "widget-0.2.0.tgz", "widget-0.2.tgz")
	toCurrent := strings.NewReplacer("3001.0001.0000", "3001.1.0", "0.2.tgz", "0.2.0.tgz")
	f.upstream.InjectFault("/", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		r.Header.Del("Accept-Encoding")
		if r.URL.Path = toCurrent.Replace(r.URL.Path); r.URL.Path != "/widget" {
			next.ServeHTTP(w, r)
			return
		}
		recorder := httptest.NewRecorder()
		next.ServeHTTP(recorder, r)
		_, _ = toLegacy.WriteString(w, recorder.Body.String())
	})
	f.Start("")
	const legacyPath = "/npm/widget/-/widget-3001.0001.0000-dev.tgz"
	f.installFromLockfile("widget", "3001.1.0-dev", f.URL+legacyPath)
	f.assertReasonPhrase("/npm/widget/-/widget-0.2.tgz", http.StatusOK)
	f.assertReasonPhrase("/npm/widget/-/widget-0.3.0beta.tgz", http.StatusForbidden, "widget@0.3.0-beta", "held")
	for _, unlisted := range []string{"0.2.0+build", "3001.0001.0001-dev", "dev"} {
		f.assertReasonPhrase("/npm/widget/-/widget-"+unlisted+".tgz", http.StatusNotFound)
	}
	f.OSV.AddRecords(osvtest.NewMalware("MAL-2026-1", "npm", "widget", "3001.1.0-dev"))
	f.SyncOSV()
	f.assertReasonPhrase(legacyPath, http.StatusForbidden, "widget@3001.1.0-dev", "MAL-2026-1")
}

func TestTarball_PathOfAnotherRegistryIsIgnored(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for _, name := range []string{"lib", "@s/lib", "-"} {
		f.publishVersion(name, "1.0.0", 30*day)
		f.publishVersion(name, "1.1.0", time.Hour)
	}
	f.Start("")
	f.installFromLockfile("@s/lib", "1.0.0", "https://artifactory.test/artifactory/api/npm/npm-virtual/@s/lib/-/@s/lib-1.0.0.tgz")
	// npm 10 does not prepend the mirror's own path.
	for _, prefix := range []string{"/npm/artifactory/api/npm/npm-virtual/", "/artifactory/api/npm/npm-virtual/", "/repository/npm-group/", "/api/npm/all/"} {
		for _, name := range []string{"lib", "@s/lib", "-"} {
			if resp := f.Get(prefix + fakenpm.TarballPath(name, "1.0.0")); !bytes.Equal(resp.Body, f.registry.GetTarball(name, "1.0.0")) {
				t.Errorf("%s below %s: %d %s", name, prefix, resp.Status, resp.ReasonPhrase)
			}
			f.assertReasonPhrase(prefix+fakenpm.TarballPath(name, "1.1.0"), http.StatusForbidden, "npm:"+name+"@1.1.0", "held")
		}
	}
}

func TestUpstream_GzipWithoutContentEncoding(t *testing.T) {
	t.Parallel()
	f := startWithPackage(t, "lib", "")
	f.registry.AddAdvisory("lib", fakenpm.Advisory{ID: 1, URL: "https://advisories.test/1", Title: "Prototype pollution", Severity: "high", VulnerableVersions: "<=1.0.0"})
	f.upstream.InjectFault("/", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if strings.HasSuffix(r.URL.Path, ".tgz") {
			next.ServeHTTP(w, r)
			return
		}
		r.Header.Del("Accept-Encoding")
		recorder := httptest.NewRecorder()
		next.ServeHTTP(recorder, r)
		compressor := gzip.NewWriter(w)
		defer compressor.Close()
		w.Header().Set("Content-Type", "application/json")
		_, _ = recorder.Body.WriteTo(compressor)
	})
	sh := f.newProject(`"lib":"^1.0.0"`)
	sh.MustRun("npm", "install")
	assertCommandFails(t, sh.Run("npm", "audit"), "Prototype pollution")
}

func TestSearch_RateLimitDoesNotPauseInstalls(t *testing.T) {
	f := startWithPackage(t, "lib", "")
	f.upstream.InjectFault("/-/v1/search", fake.RespondWithRetryAfter(http.StatusTooManyRequests, 300))
	f.assertReasonPhrase("/npm/-/v1/search?text=lib", http.StatusServiceUnavailable, "rate limiting")
	f.assertReasonPhrase("/npm/lib/-/lib-1.0.0.tgz", http.StatusOK)
}
