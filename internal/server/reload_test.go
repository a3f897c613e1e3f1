package server_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"offing/internal/api"
	"offing/internal/testutil/mirrortest"
)

func TestAuthenticate_OnlySingleUserMirrorNeedsNoToken(t *testing.T) {
	for configText, status := range map[string]int{
		"":                                  http.StatusOK,
		"listen = '0.0.0.0:1'":              http.StatusUnauthorized,
		"public_url = 'http://mirror.test'": http.StatusUnauthorized,
		"[rings.agents]":                    http.StatusUnauthorized,
		"[[pypi.private]]\nnames = ['acme-*']\nupstream = 'http://127.0.0.1:1/simple/'": http.StatusUnauthorized,
		"anonymous = 'agents'\n[rings.agents]":                                          http.StatusOK,
		"anonymous = 'auditors'\nrings.auditors.can = ['audit']":                        http.StatusForbidden,
	} {
		t.Run(configText, func(t *testing.T) {
			m, _ := startMirror(t, configText)
			assertResponse(t, m.Get("/npm/lib"), status, "")
			assertResponse(t, m.Get("/npm/lib", "Authorization", "Bearer for-another-registry"), status, "")
			assertResponse(t, m.Get("/npm/lib", "Authorization", "Bearer offing_revoked"), http.StatusUnauthorized, "")
		})
	}
}

func TestReloadConfig_IsAtomic(t *testing.T) {
	m, _ := startMirror(t, "")
	if err := m.ReloadConfig("min_age = '1m'\ncontact = 'security team'"); err != nil {
		t.Fatal(err)
	}
	assertResponse(t, m.Get(heldTarball), http.StatusOK, "")
	if err := m.ReloadConfig("min_age = '2h'"); err != nil {
		t.Fatal(err)
	}
	assertResponse(t, m.Get(heldTarball), http.StatusForbidden, "security team")
	if err := m.ReloadConfig("min_age = '1m'\nrefresh = '1h'"); err == nil || !strings.Contains(err.Error(), `"refresh"`) {
		t.Errorf("got %v, expected an error that names refresh", err)
	}
	assertResponse(t, m.Get(heldTarball), http.StatusForbidden, "minimum age 2h")
}

func TestAuthenticate_ProxyHeadersRequireTrustedProxy(t *testing.T) {
	for trusted, isTrusted := range map[string]bool{"127.0.0.0/8": true, "192.0.2.1": false} {
		t.Run(trusted, func(t *testing.T) {
			m, _ := startMirror(t, "rings.viewers.can = ['install', 'audit', 'approve']\n[proxy]\nuser_header = 'x-user'\nring = 'viewers'\ntrusted = '"+trusted+"'")
			signedIn := m.Get("/api/v1/whoami", "X-User", "viewer@corp.test")
			if isTrusted {
				assertResponse(t, signedIn, http.StatusOK, `"can": "install,audit"`)
			} else {
				assertResponse(t, signedIn, http.StatusUnauthorized, "")
			}
			assertResponse(t, m.Get("/npm/lib", "X-User", "viewer@corp.test"), http.StatusUnauthorized, "")

			m.Get(heldTarball, "Authorization", mirrortest.AdminToken, "X-Forwarded-For", "203.0.113.1, 198.51.100.7")
			events, err := m.NewAPIClient(mirrortest.AdminToken).ListEvents(t.Context(), api.EventFilter{Kinds: []api.EventKind{api.EventRefusal}})
			expected := map[bool]string{true: "198.51.100.7", false: "127.0.0.1"}[isTrusted]
			if err != nil || len(events) != 1 || events[0].Source != expected {
				t.Errorf("got %+v, %v; expected the source %s", events, err, expected)
			}
		})
	}
}

func TestServe_TLSFromFiles(t *testing.T) {
	certServer := httptest.NewTLSServer(nil) // Only its certificate is used.
	certServer.Close()
	key, err := x509.MarshalPKCS8PrivateKey(certServer.TLS.Certificates[0].PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	file := filepath.Join(t.TempDir(), "bundle.pem")
	bundle := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certServer.Certificate().Raw}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	if err := os.WriteFile(file, bundle, 0o600); err != nil {
		t.Fatal(err)
	}
	m := mirrortest.New(t)
	m.AddUpstream("npm", newNPMRegistry(m.Clock.Now()), "/")
	m.StartWithoutWait("osv.source = 'off'\ntls = { cert = '" + file + "', key = '" + file + "' }")

	roots := x509.NewCertPool()
	roots.AddCert(certServer.Certificate())
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}}
	defer client.CloseIdleConnections()
	root := strings.Replace(m.URL, "http:", "https:", 1)
	for path, expected := range map[string]string{"/npm/lib": root + "/npm/lib/-/lib-1.0.0.tgz", heldTarball: "held until"} {
		resp, err := client.Get(root + path)
		if err != nil {
			t.Fatal(err)
		}
		body, _ := io.ReadAll(resp.Body)
		resp.Body.Close()
		if !strings.Contains(string(body), expected) {
			t.Errorf("%s: %s %s", path, resp.Status, body)
		}
	}
}

func TestReloadConfig_ReplacesHookRules(t *testing.T) {
	m, _ := startMirror(t, "hook.rules.mail.command = 'mailer'")
	assertResponse(t, m.Get(api.Root+api.HookConfigPath), http.StatusOK, "mailer")
	if err := m.ReloadConfig("hook.rules.mail.command = 'sendmail'"); err != nil {
		t.Fatal(err)
	}
	assertResponse(t, m.Get(api.Root+api.HookConfigPath), http.StatusOK, "sendmail")
}
