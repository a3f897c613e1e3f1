package server_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/mirrortest"
)

const heldTarball = "/npm/lib/-/lib-2.0.0.tgz"

// sendRawRequest writes all of request before it reads, as Python's clients do, and returns the raw response.
func sendRawRequest(t *testing.T, m *mirrortest.Mirror, request string) string {
	t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(m.URL, "http://"))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if _, err := io.WriteString(conn, request); err != nil {
		t.Fatal(err)
	}
	response, err := io.ReadAll(conn)
	if err != nil {
		t.Fatal(err)
	}
	return string(response)
}

func TestWriteError_DenialHasReasonInBodyHeaderAndStatusLine(t *testing.T) {
	m, _ := startMirror(t, `contact = "Sécurité\r\nX-Extra: 1"`)
	resp := m.Get(heldTarball)
	assertResponse(t, resp, http.StatusForbidden, "held")
	if !strings.Contains(resp.ReasonPhrase, "held") || strings.TrimSpace(resp.ReasonPhrase) != resp.Header.Get("X-Reason") {
		t.Errorf("phrase %q, X-Reason %q", resp.ReasonPhrase, resp.Header.Get("X-Reason"))
	}
	for name, expected := range map[string]string{"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "Content-Type": "application/json", "X-Extra": ""} {
		if actual := resp.Header.Get(name); actual != expected {
			t.Errorf("%s is %q, expected %q", name, actual, expected)
		}
	}
}

func TestLogError_OnlyDenialsAndServerErrors(t *testing.T) {
	m, upstream := startMirror(t, "")
	upstream.InjectFault("/broken", fake.RespondWithBody("application/json", "{"))
	for _, path := range []string{"/npm/lib/-/lib-1.0.0.tgz", "/nowhere", heldTarball, "/npm/broken"} {
		m.Get(path)
	}
	for text, expected := range map[string]bool{
		"path=/npm/lib/-/lib-1.0.0.tgz": false, "nowhere": false,
		"msg=refused status=403 path=" + heldTarball: true, "msg=failed status=502 path=/npm/broken": true,
	} {
		if strings.Contains(m.GetLog(), text) != expected {
			t.Errorf("log contains %q: expected %v", text, expected)
		}
	}
}

func TestWriteError_HeadResponseHasNoBody(t *testing.T) {
	m, _ := startMirror(t, "")
	response := sendRawRequest(t, m, "HEAD "+heldTarball+" HTTP/1.1\r\nHost: localhost\r\n\r\n")
	head, body, _ := strings.Cut(response, "\r\n\r\n")
	length := fmt.Sprintf("Content-Length: %d\r\n", len(m.Get(heldTarball).Body))
	if !strings.HasPrefix(head, "HTTP/1.1 403 ") || !strings.Contains(head, length) || body != "" {
		t.Errorf("got %q", response)
	}
}

func TestWriteError_UnreadRequestBody(t *testing.T) {
	m, _ := startMirror(t, "")
	const size = 12 << 20
	head := fmt.Sprintf("PUT /npm/lib HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n", size)
	for name, request := range map[string]string{
		"sent at once":    head + "\r\n" + strings.Repeat("x", size),
		"waiting for 100": head + "Expect: 100-continue\r\n\r\n",
	} {
		t.Run(name, func(t *testing.T) {
			resp, err := http.ReadResponse(bufio.NewReader(strings.NewReader(sendRawRequest(t, m, request))), nil)
			if err != nil {
				t.Fatal(err)
			}
			defer resp.Body.Close()
			body, err := io.ReadAll(resp.Body)
			if err != nil || resp.StatusCode != http.StatusMethodNotAllowed || resp.Header.Get("Allow") == "" || !bytes.Contains(body, []byte("publish")) {
				t.Errorf("got %s, %v, %s, %v", resp.Status, resp.Header, body, err)
			}
		})
	}
}
