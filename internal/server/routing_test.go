package server_test

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	"offing/internal/testutil/mirrortest"
	"offing/registry"
)

func TestValidatePath_InvalidPathsNeverReachUpstream(t *testing.T) {
	m, upstream := startMirror(t, "")
	for _, path := range []string{
		"/npm/../metrics", "/npm/%2e%2e/metrics", "/npm/lib%2f..%2fother", "/npm/%252e%252e/lib", "/npm/%25252e%25252e/lib",
		"/npm/./lib", "/npm/lib/..", "/npm/lib%5c..", "/npm/lib%00", "/npm/lib%0d%0aX-Extra:1", "/npm/lib%250a", "/npm/lib%c2%85",
		"/npm/%c0%ae%c0%ae/lib", "/npm/%252e%252e/%25zz", "/pypi/simple/../lib/", "/crates/%2E%2E/x", "/../-/lib-1.0.0.tgz", "/x/../healthz",
	} {
		t.Run(path, func(t *testing.T) { assertResponse(t, m.Get(path), http.StatusBadRequest, "the path has") })
	}
	if requests := upstream.GetRequests(); len(requests) > 0 {
		t.Errorf("unexpected upstream requests: %v", requests)
	}
}

func TestResolveHost_LoopbackAcceptsOnlyLocalNames(t *testing.T) {
	m, _ := startMirror(t, "")
	for _, host := range []string{"localhost:1234", "LOCALHOST", "127.0.0.2:80", "[::1]:7447"} {
		assertResponse(t, m.Get("/npm/lib", "Host", host), http.StatusOK, `"http://`+host+"/npm/lib/-/lib-1.0.0.tgz")
	}
	for _, host := range []string{"other.test", "localhost.other.test", "127.0.0.1.other.test:7447"} {
		for _, path := range []string{"/npm/lib", "/metrics", "/api/v1/explain?package=npm:lib"} {
			assertResponse(t, m.Get(path, "Host", host), http.StatusForbidden, "set public_url")
		}
	}
	for _, host := range []string{"local'host", "localhost:http", "localhost:", "[localhost]", "::1"} {
		assertResponse(t, m.Get("/npm/lib", "Host", host), http.StatusBadRequest, "Host header")
	}
}

func TestResolveHost_NonLoopbackUsesHostHeader(t *testing.T) {
	// The socket stays on loopback, because the server's behaviour depends only on the listen key.
	m, _ := startMirror(t, "listen = '0.0.0.0:7447'\nanonymous = 'default'")
	assertResponse(t, m.Get("/npm/lib", "Host", "mirror.test:81", "X-Forwarded-Host", "other.test"), http.StatusOK, `"http://mirror.test:81/npm/lib/-/`)
}

func TestRouting_PublicURLPrefixIsOptional(t *testing.T) {
	for _, prefix := range []string{"/tools", "/a/b", "/npm", "/lib"} {
		t.Run(prefix, func(t *testing.T) {
			m, _ := startMirror(t, "anonymous = 'default'\npublic_url = 'https://mirror.test"+prefix+"'")
			for _, root := range []string{prefix, ""} {
				assertResponse(t, m.Get(root+"/npm/lib", "Host", "mirror.test"), http.StatusOK, `"https://mirror.test`+prefix+"/npm/lib/-/lib-1.0.0.tgz")
				assertResponse(t, m.Get(root+"/npm/@s%2fp"), http.StatusOK, `"https://mirror.test`+prefix+"/npm/@s/p/-/")
				assertResponse(t, m.Get(root+"/lib/-/lib-1.0.0.tgz"), http.StatusOK, "")
				assertResponse(t, m.Get(root+"/healthz"), http.StatusOK, "ok")
				assertResponse(t, m.Get(root+"/api/v1/explain?package=npm:lib@1.0.0"), http.StatusOK, `"allowed"`)
			}
			assertResponse(t, m.Get("/npm/lib", "Host", "other.test"), http.StatusForbidden, "other.test")
		})
	}
}

func TestRouting_TarballsAtRoot(t *testing.T) {
	m, _ := startMirror(t, "")
	for _, path := range []string{"/lib/-/lib-1.0.0.tgz", "/@s/p/-/p-1.0.0.tgz", "/npm/-/npm-1.0.0.tgz"} {
		atRoot, mounted := m.Get(path), m.Get("/npm"+path)
		assertResponse(t, atRoot, http.StatusOK, "")
		if len(atRoot.Body) == 0 || !bytes.Equal(atRoot.Body, mounted.Body) {
			t.Errorf("%s differs from the tarball below /npm/", path)
		}
	}
	assertResponse(t, m.Get("/lib/-/lib-2.0.0.tgz"), http.StatusForbidden, "held")
}

func TestValidateRequest_DetectsUpstreamLoop(t *testing.T) {
	m := mirrortest.New(t)
	self, err := url.Parse(m.URL)
	if err != nil {
		t.Fatal(err)
	}
	m.AddUpstream("pypi", httputil.NewSingleHostReverseProxy(self), "/pypi/simple/")
	m.Start("")
	assertResponse(t, m.Get("/pypi/simple/lib/"), http.StatusBadGateway, "leads back")
	if m.GetMetric("offing_http_requests_total", `status="508"`) == 0 {
		t.Error("no response had status 508")
	}
}

func TestValidateRequest_LimitsBodySize(t *testing.T) {
	m, upstream := startMirror(t, "limits.body = '1KiB'")
	const audit = "/npm/-/npm/v1/security/advisories/bulk"
	body := `{"lib":["1.0.0"]` + strings.Repeat(" ", 2048) + "}"
	for name, reader := range map[string]io.Reader{"declared": strings.NewReader(body), "chunked": io.MultiReader(strings.NewReader(body))} {
		t.Run(name, func(t *testing.T) {
			assertResponse(t, m.Do(newRequest(t, http.MethodPost, audit, reader)), http.StatusRequestEntityTooLarge, "limits.body")
		})
	}
	if requests := upstream.GetRequests(); len(requests) > 0 {
		t.Errorf("unexpected upstream requests: %v", requests)
	}
}

func TestGatewayURL_ReplacesPublicURLInLinks(t *testing.T) {
	m, _ := startMirror(t, "anonymous = 'default'\npublic_url = 'https://mirror.test/tools'")
	const gateway = "http://127.0.0.1:7447/"
	assertResponse(t, m.Get("/npm/lib", registry.BaseURLHeader, gateway), http.StatusOK, `"`+gateway+"npm/lib/-/lib-1.0.0.tgz")
	assertResponse(t, m.Get("/npm/lib"), http.StatusOK, `"https://mirror.test/tools/npm/lib/-/lib-1.0.0.tgz`)
	if actual := m.Get(heldTarball, registry.BaseURLHeader, gateway).Header.Get(registry.DenialHeader); !strings.HasPrefix(actual, "npm:lib@2.0.0") {
		t.Errorf("%s is %q, expected the denial starting at the package", registry.DenialHeader, actual)
	}
	for _, value := range []string{"", "http://other.test/", "https://127.0.0.1:1/", "http://127.0.0.1:1", "http://127.0.0.1:1/a/", "http://localhost:1@other.test/"} {
		assertResponse(t, m.Get("/npm/lib", registry.BaseURLHeader, value), http.StatusBadRequest, registry.BaseURLHeader)
	}
}
