//go:build linux

package fault

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"offing/internal/testutil/mirrortest"
)

func TestLimits_ExceededReturnsRetryAfter(t *testing.T) {
	for _, key := range []string{"requests", "fetches"} {
		m, npm := mirrortest.New(t), newProtocols()[0]
		upstream := m.AddUpstream("npm", npm.upstream, "/")
		for i := range 4 {
			npm.publish(fmt.Sprint("lib", i), "1.0.0", m.Clock.Now().Add(-30*day), libBytes)
		}
		m.Start("limits." + key + " = 2")
		assertNoError(t, checkResponseBody(m.Get(npm.getFilePath("lib0", "1.0.0")), libBytes))
		unblock, arrived := make(chan struct{}), make(chan struct{})
		removeFault := upstream.InjectFault("/", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			arrived <- struct{}{}
			<-unblock
			next.ServeHTTP(w, r)
		})
		for _, name := range []string{"lib1", "lib2"} {
			sendRawRequests(t, m.Client, npm.getIndexPath(name), 1)
			<-arrived
		}
		removeFault()
		resp, cached := m.Get(npm.getIndexPath("lib3")), m.Get(npm.getFilePath("lib0", "1.0.0"))
		if resp.Status != http.StatusServiceUnavailable || resp.Header.Get("Retry-After") != "1" || !strings.Contains(resp.ReasonPhrase, "limits."+key) {
			t.Errorf("%s: %d %s, %v", key, resp.Status, resp.ReasonPhrase, resp.Header)
		}
		if err := checkReady(m.Client); err != nil || key == "fetches" && cached.Status != http.StatusOK {
			t.Errorf("%s: status of a cached file = %d, readiness error = %v", key, cached.Status, err)
		}
		close(unblock)
		waitForSuccess(t, func() error { return checkResponseStatus(m.Get(npm.getIndexPath("lib3")), http.StatusOK) })
	}
}

func TestLimits_StalledClientIsDisconnected(t *testing.T) {
	npm, content := newProtocols()[0], generateArchive(6, 12<<20)
	npm.publish("large", "1.0.0", time.Now().Add(-30*day), content)
	npm.publish("lib", "1.0.0", time.Now().Add(-30*day), generateArchive(7, 100<<10))
	cert, key, tlsTransport := writeCertificate(t)
	for _, scheme := range []string{"http", "https"} {
		m := mirrortest.New(t)
		m.AddUpstream("npm", npm.upstream, "/")
		if scheme == "http" {
			m.Start("limits.stall = '1s'")
			// The cases are an uncached file, a stored file, and many small pipelined responses.
			for i, name := range []string{"large", "large", "lib"} {
				sendRawRequests(t, m.Client, npm.getFilePath(name, "1.0.0"), 200)
				waitForSuccess(t, func() error {
					if m.GetMetric("offing_downloads_total") <= float64(i) {
						return errors.New("the download has not started")
					}
					return nil
				})
				waitForMetric(t, m.Client, "offing_http_requests_in_flight", 1)
			}
			continue
		}
		// With HTTP/2, one stream can stall while the connection stays active.
		m.StartWithoutWait(fmt.Sprintf("limits.stall = '1s'\ntls.cert = %q\ntls.key = %q", cert, key))
		root := strings.Replace(m.URL, "http", scheme, 1)
		m.UseTransport(tlsTransport)
		m.URL = root
		waitForSuccess(t, func() error { return checkReady(m.Client) })
		stalled, err := (&http.Client{Transport: tlsTransport}).Get(root + npm.getFilePath("large", "1.0.0"))
		assertNoError(t, err)
		if stalled.ProtoMajor != 2 || stalled.StatusCode != http.StatusOK {
			t.Fatalf("response = %s %s, expected HTTP/2 and 200", stalled.Proto, stalled.Status)
		}
		waitForMetric(t, m.Client, "offing_http_requests_in_flight", 1)
		stalled.Body.Close()
	}
}

// writeCertificate writes httptest's certificate and key to files, and returns their paths and a transport that trusts
// the certificate.
func writeCertificate(t *testing.T) (cert, key string, transport http.RoundTripper) {
	s := httptest.NewUnstartedServer(nil)
	s.EnableHTTP2 = true
	s.StartTLS()
	s.Close()
	der, err := x509.MarshalPKCS8PrivateKey(s.TLS.Certificates[0].PrivateKey)
	assertNoError(t, err)
	cert, key = filepath.Join(t.TempDir(), "cert.pem"), filepath.Join(t.TempDir(), "key.pem")
	assertNoError(t, os.WriteFile(cert, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.Certificate().Raw}), 0o600))
	assertNoError(t, os.WriteFile(key, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), 0o600))
	return cert, key, s.Client().Transport
}

func TestShutdown_ReadinessFailsBeforeListenerCloses(t *testing.T) {
	npm := newProtocols()[0]
	npm.publish("lib", "1.0.0", time.Now().Add(-30*day), libBytes)
	p := startSingleServer(t, npm.upstream, "OFFING_LIMITS_STOP_DELAY=1h")
	defer p.SendSignal(syscall.SIGKILL)
	p.SendSignal(syscall.SIGTERM)
	waitForSuccess(t, func() error { return checkResponseStatus(p.Get("/readyz"), http.StatusServiceUnavailable) })
	assertNoError(t, checkResponseStatus(p.Get("/healthz"), http.StatusOK))
	resp, err := http.Get(p.URL + npm.getFilePath("lib", "1.0.0"))
	assertNoError(t, err)
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK || !resp.Close {
		t.Errorf("status = %s and Close = %t, expected 200 and true", resp.Status, resp.Close)
	}
}
