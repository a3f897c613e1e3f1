package e2e

import (
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"runtime"
	"slices"
	"strings"
	"testing"

	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

// publicRegistries maps the SHA-256 of each public registry's origin, as printed by `printf %s https://host |
// sha256sum`, to a placeholder. The repository contains no registry's host name. The origins were taken from the
// clients, independently of the mirror's code.
var publicRegistries = map[string]string{
	// The default of "registry" in npm's @npmcli/config.
	"036b43b16792c643378e95923ed2f4cc78e800de141b764aeea70d47580396df": "<npm>",
	// PyPI in pip's _internal/models/index.py.
	"b4c93a4591f5e6ddfc66b8a35a37ab125d5d352002bffbc5e9293a87fe06a8ca": "<pypi>",
	// The sparse index in the Cargo book, "Registry Index".
	"e723a12577fbf232f61fa2f369c25bdd066942ff48480fd9d0e89d9c31200f75": "<crates>",
}

// The bucket that OSV's "Data sources" page lists under "Data dumps".
const (
	osvHost   = "storage.googleapis.com"
	osvBucket = "/osv-vulnerabilities"
)

// maskRegistryOrigin replaces the origin of a public registry in address by its placeholder.
func maskRegistryOrigin(address string) string {
	u, err := url.Parse(address)
	if err != nil {
		return address
	}
	if name, ok := publicRegistries[fmt.Sprintf("%x", sha256.Sum256([]byte("https://"+u.Host)))]; ok {
		return name + u.EscapedPath()
	}
	return address
}

func TestServe_DefaultUpstreamURLs(t *testing.T) {
	const tarball, sdist, crate, old = "a tarball", "an sdist", "a crate", "2020-01-02T03:04:05Z"
	responses := map[string]string{
		"<npm>/lib": `{"name":"lib","dist-tags":{"latest":"1.0.0"},"time":{"1.0.0":"` + old + `"},
			"versions":{"1.0.0":{"name":"lib","version":"1.0.0","dist":{"tarball":"https://files.test/lib-1.0.0.tgz"}}}}`,
		"https://files.test/lib-1.0.0.tgz": tarball,

		"<pypi>/simple/some-lib/": fmt.Sprintf(`{"meta":{"api-version":"1.1"},"name":"some-lib","versions":["1.0"],"files":[
			{"filename":"some_lib-1.0.tar.gz","url":"https://files.test/ab/some_lib-1.0.tar.gz","hashes":{"sha256":"%x"},
			"size":%d,"upload-time":%q}]}`, sha256.Sum256([]byte(sdist)), len(sdist), old),
		"https://files.test/ab/some_lib-1.0.tar.gz": sdist,

		"<crates>/config.json": `{"dl":"https://files.test/crates"}`,
		"<crates>/so/me/some_crate": fmt.Sprintf(
			`{"name":"some_crate","vers":"1.0.0","deps":[],"cksum":"%x","features":{},"yanked":false,"pubtime":%q}`+"\n",
			sha256.Sum256([]byte(crate)), old),
		"https://files.test/crates/some_crate/1.0.0/download": crate,
	}
	advisories := osvtest.NewExport()
	advisories.AddRecords(osvtest.NewMalware("MAL-1", "npm", "other"), osvtest.NewMalware("MAL-2", "PyPI", "other"))
	export := http.StripPrefix(osvBucket, advisories)
	ca := newCertificateAuthority(t)
	upstreams := newGateway(t, ca, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		address := maskRegistryOrigin("https://" + r.Host + r.URL.EscapedPath())
		body, ok := responses[address]
		switch {
		case r.Host == osvHost:
			export.ServeHTTP(w, r)
		case !ok:
			t.Errorf("unexpected request for %s", address)
			http.NotFound(w, r)
		case strings.HasPrefix(address, "<pypi>"):
			w.Header().Set("Content-Type", "application/vnd.pypi.simple.v1+json")
			fallthrough
		default:
			_, _ = io.WriteString(w, body)
		}
	}))

	shell := mirrortest.NewShell(t)
	shell.SetProxy(upstreams.startProxy(t), "")
	if runtime.GOOS == "linux" {
		shell.Setenv("SSL_CERT_FILE", ca.file) // The server then runs with no configuration at all.
	} else {
		shell.Setenv("OFFING_CA_FILES", ca.file)
	}
	mirror := shell.StartServer()
	mirror.WaitReady()
	for path, file := range map[string]string{
		"/npm/lib/-/lib-1.0.0.tgz":                 tarball,
		"/pypi/files/some-lib/some_lib-1.0.tar.gz": sdist,
		"/crates/files/some_crate/1.0.0/download":  crate,
	} {
		if resp := mirror.Get(path); resp.Status != http.StatusOK || string(resp.Body) != file {
			t.Errorf("GET %s returned %d %s, expected the file", path, resp.Status, resp.Body)
		}
	}
	if result := mirror.Stop(); result.Code != 0 && runtime.GOOS != "windows" {
		t.Errorf("the mirror exited with %d", result.Code)
	}

	var requestedURLs []string
	for _, address := range upstreams.getRequestedURLs() {
		requestedURLs = append(requestedURLs, maskRegistryOrigin(address))
	}
	expectedURLs := slices.Collect(maps.Keys(responses))
	for _, ecosystem := range []string{"npm", "PyPI", "crates.io"} {
		expectedURLs = append(expectedURLs, "https://"+osvHost+osvBucket+"/"+ecosystem+"/all.zip")
	}
	for _, address := range expectedURLs {
		if !slices.Contains(requestedURLs, address) {
			t.Errorf("no request for %s; requests: %q", address, requestedURLs)
		}
	}
}
