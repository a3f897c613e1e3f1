package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"
)

const issuer = "Offing Test Authority"

// certificateAuthority issues a certificate for any requested server name.
type certificateAuthority struct {
	file string // path of the CA certificate in PEM format
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

func newCertificateAuthority(t *testing.T) *certificateAuthority {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	a := &certificateAuthority{file: filepath.Join(t.TempDir(), "ca.pem"), key: key, cert: &x509.Certificate{
		Subject: pkix.Name{CommonName: issuer}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}}
	der, err := a.signCertificate(a.cert)
	if err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(a.file, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o600); err != nil {
		t.Fatal(err)
	}
	return a
}

func (a *certificateAuthority) signCertificate(cert *x509.Certificate) ([]byte, error) {
	cert.NotBefore, cert.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(time.Hour)
	return x509.CreateCertificate(rand.Reader, cert, a.cert, a.key.Public(), a.key)
}

func (a *certificateAuthority) getCertificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	der, err := a.signCertificate(&x509.Certificate{DNSNames: []string{hello.ServerName}})
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: a.key}, err
}

// gateway serves HTTPS for every host with one handler, and records the requested URLs.
type gateway struct {
	address string // on loopback

	mu   sync.Mutex
	urls []string
}

func newGateway(t *testing.T, ca *certificateAuthority, handler http.Handler) *gateway {
	t.Helper()
	g := &gateway{}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		g.mu.Lock()
		g.urls = append(g.urls, "https://"+r.Host+r.URL.EscapedPath())
		g.mu.Unlock()
		handler.ServeHTTP(w, r)
	}))
	server.TLS = &tls.Config{GetCertificate: ca.getCertificate}
	server.Config.ErrorLog = log.New(io.Discard, "", 0) // Some tests expect handshakes to fail.
	server.StartTLS()
	t.Cleanup(server.Close)
	g.address = server.Listener.Addr().String()
	return g
}

func (g *gateway) getRequestedURLs() []string {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Clone(g.urls)
}

// startProxy returns the URL of a CONNECT proxy that connects every tunnel to the gateway, regardless of the requested
// host, so that no connection leaves the machine.
func (g *gateway) startProxy(t *testing.T) string {
	t.Helper()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodConnect {
			t.Errorf("unexpected plain HTTP request: %s %s", r.Method, r.URL)
			http.Error(w, "only CONNECT", http.StatusMethodNotAllowed)
			return
		}
		gatewayConn, err := net.Dial("tcp", g.address)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer gatewayConn.Close()
		clientConn, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			t.Error(err)
			return
		}
		defer clientConn.Close()
		_, _ = io.WriteString(clientConn, "HTTP/1.1 200 OK\r\n\r\n")
		go func() {
			defer gatewayConn.Close()
			_, _ = io.Copy(gatewayConn, buffered)
		}()
		_, _ = io.Copy(clientConn, gatewayConn)
	}))
	t.Cleanup(server.Close)
	return server.URL
}
