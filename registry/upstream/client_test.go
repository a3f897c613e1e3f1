package upstream

import (
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestNew_TrustsOnlyConfiguredCAs(t *testing.T) {
	origin := httptest.NewUnstartedServer(http.HandlerFunc(writeHello))
	origin.Config.ErrorLog = log.New(io.Discard, "", 0)
	origin.StartTLS()
	defer origin.Close()

	without := newServer(t, newClient(t, Options{}), origin.URL, "")
	issuer := origin.Certificate().Issuer.String()
	if _, err := readBody(t, without, origin.URL); err == nil || !strings.Contains(err.Error(), issuer) || !strings.Contains(err.Error(), "ca_files") {
		t.Errorf("error is %v, expected one that names %s and ca_files", err, issuer)
	}

	text := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: origin.Certificate().Raw}))
	for name, content := range map[string]string{"LF": text, "CRLF": strings.ReplaceAll(text, "\n", "\r\n")} {
		client, err := New(Options{CACertificates: map[string][]byte{name: []byte(content)}})
		if err != nil {
			t.Errorf("%s: %v", name, err)
			continue
		}
		if body, err := readBody(t, newServer(t, client, origin.URL, ""), origin.URL); err != nil || body != "hello" {
			t.Errorf("%s: body %q, error %v; expected hello", name, body, err)
		}
		client.Close()
	}
}

func TestNew_InvalidCAFile(t *testing.T) {
	if _, err := New(Options{CACertificates: map[string][]byte{"ca.pem": []byte("not a certificate")}}); err == nil || !strings.Contains(err.Error(), "ca.pem") {
		t.Errorf("error is %v, expected one that names the file", err)
	}
}
