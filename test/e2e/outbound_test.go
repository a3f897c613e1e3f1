package e2e

import (
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"testing"

	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/s3test"
)

// tlsFixture serves an npm registry, OSV and S3 over TLS. A mirror can reach them directly or through a proxy.
type tlsFixture struct {
	direct, proxied *gateway
	root            string
	ca              *certificateAuthority
	shell           *mirrortest.Shell
}

// newTLSFixture serves S3 only if bucket is not nil.
func newTLSFixture(t *testing.T, bucket *s3test.Bucket, noProxy string) *tlsFixture {
	t.Helper()
	routes := http.NewServeMux()
	routes.Handle("/osv/", http.StripPrefix("/osv", osvtest.NewExport()))
	routes.HandleFunc("/registry/lib", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"name":"lib","dist-tags":{"latest":"1.0.0"},"time":{"1.0.0":"2020-01-02T03:04:05Z"},
			"versions":{"1.0.0":{"name":"lib","version":"1.0.0","dist":{"tarball":"https://files.test/lib-1.0.0.tgz"}}}}`)
	})
	s := &tlsFixture{ca: newCertificateAuthority(t), shell: mirrortest.NewShell(t)}
	s.direct, s.proxied = newGateway(t, s.ca, routes), newGateway(t, s.ca, routes)
	// Go bypasses the proxy for "localhost" and loopback addresses. In uppercase the name is not exempt, but it still
	// resolves to loopback without DNS.
	_, port, _ := net.SplitHostPort(s.direct.address)
	s.root = "https://LOCALHOST:" + port
	s.shell.SetProxy(s.proxied.startProxy(t), noProxy)
	s.shell.Setenv("OFFING_NPM_UPSTREAM", s.root+"/registry/")
	s.shell.Setenv("OFFING_OSV_SOURCE", s.root+"/osv")
	if bucket == nil {
		return s
	}

	endpoint, err := url.Parse(bucket.Endpoint)
	if err != nil {
		t.Fatal(err)
	}
	routes.Handle("/", httputil.NewSingleHostReverseProxy(endpoint))
	s.shell.Setenv("OFFING_STORAGE", bucket.Location)
	s.shell.Setenv("OFFING_S3_ENDPOINT", s.root)
	for _, variable := range bucket.GetEnv() {
		name, value, _ := strings.Cut(variable, "=")
		s.shell.Setenv(name, value)
	}
	return s
}

func assertNamesIssuer(t *testing.T, source, text string) {
	t.Helper()
	if !strings.Contains(text, issuer) || !strings.Contains(text, "ca_files") {
		t.Errorf("%s does not contain the issuer and ca_files: %s", source, text)
	}
}

func TestOutbound_UsesProxyVariablesAndCAFiles(t *testing.T) {
	server := s3test.New(t)
	for name, c := range map[string]struct {
		noProxy string
		direct  bool
	}{
		"through the proxy": {noProxy: "other.test"},
		"under NO_PROXY":    {noProxy: "other.test,localhost", direct: true},
	} {
		t.Run(name, func(t *testing.T) {
			bucket := server.NewBucket(t)
			s := newTLSFixture(t, &bucket, c.noProxy)
			s.shell.Setenv("OFFING_CA_FILES", s.ca.file)
			mirror := s.shell.StartServer()
			mirror.WaitReady()
			if resp := mirror.Get("/npm/lib"); resp.Status != http.StatusOK {
				t.Errorf("the index request returned %d %s, expected 200", resp.Status, resp.Body)
			}
			mirror.Stop()

			used, unused := s.proxied.getRequestedURLs(), s.direct.getRequestedURLs()
			if c.direct {
				used, unused = unused, used
			}
			for _, path := range []string{"/registry/lib", "/osv/npm/", strings.TrimPrefix(bucket.Location, "s3:/") + "/"} {
				if !slices.ContainsFunc(used, func(address string) bool { return strings.HasPrefix(address, s.root+path) }) {
					t.Errorf("no request for %s; requests: %q", path, used)
				}
			}
			if len(unused) > 0 {
				t.Errorf("requests took the wrong route (direct or proxied): %q", unused)
			}
		})
	}

	t.Run("S3 without the CA", func(t *testing.T) {
		s := newTLSFixture(t, &server, "")
		result := s.shell.Run(mirrortest.GetBinary(t), "serve", "--listen", "127.0.0.1:0")
		if result.Code != 2 {
			t.Errorf("the mirror exited with %d", result.Code)
		}
		assertNamesIssuer(t, "the startup error", result.Output)
	})
}

func TestOutbound_UntrustedUpstreamErrorNamesIssuer(t *testing.T) {
	s := newTLSFixture(t, nil, "")
	mirror := s.shell.StartServer("--osv", "off")
	resp := mirror.Get("/npm/lib")
	if resp.Status != http.StatusBadGateway || len(s.proxied.getRequestedURLs()) > 0 {
		t.Errorf("status = %d with upstream requests %q, expected 502 with none", resp.Status, s.proxied.getRequestedURLs())
	}
	assertNamesIssuer(t, "the response", string(resp.Body))
}

func TestOutbound_UntrustedOSVErrorNamesIssuer(t *testing.T) {
	s := newTLSFixture(t, nil, "")
	mirror := s.shell.StartServer()
	mirror.WaitOutput(issuer)
	resp := mirror.Get("/npm/lib")
	if resp.Status != http.StatusServiceUnavailable || len(s.proxied.getRequestedURLs()) > 0 {
		t.Errorf("status = %d with upstream requests %q, expected 503 with none", resp.Status, s.proxied.getRequestedURLs())
	}
	assertNamesIssuer(t, "the log", mirror.GetOutput())
}
