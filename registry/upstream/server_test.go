package upstream

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"
)

// stubNetwork replaces the network, so that these tests never dial an address.
type stubNetwork struct {
	redirects map[string]string
	requests  []*http.Request
}

func (n *stubNetwork) RoundTrip(req *http.Request) (*http.Response, error) {
	n.requests = append(n.requests, req)
	recorder := httptest.NewRecorder()
	if to, ok := n.redirects[req.URL.String()]; ok {
		http.Redirect(recorder, req, to, http.StatusFound)
	}
	resp := recorder.Result()
	resp.Request = req
	return resp, nil
}

func newClient(t *testing.T, opts Options) *Client {
	t.Helper()
	client, err := New(opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(client.Close)
	return client
}

func newServer(t *testing.T, client *Client, root, authorization string) *Server {
	t.Helper()
	server, err := client.NewServer(root, authorization)
	if err != nil {
		t.Fatal(err)
	}
	return server
}

func newStubbedServer(t *testing.T, root, authorization string, redirects map[string]string) (*Server, *stubNetwork) {
	t.Helper()
	client, network := newClient(t, Options{}), &stubNetwork{redirects: redirects}
	client.retry.next = network
	return newServer(t, client, root, authorization), network
}

func readBody(t *testing.T, server *Server, address string) (string, error) {
	resp, err := server.Get(t.Context(), address, nil)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return string(body), err
}

// The same rules apply to a URL from a document and to one from a redirect.
func TestGet_URLAndCredentialRules(t *testing.T) {
	const root, start, secret = "http://registry.test/npm/", "http://registry.test/npm/start", "Bearer secret"
	for _, c := range []struct {
		address, authorization string
		isRejected             bool
	}{
		{address: "http://registry.test/files/a", authorization: secret},
		{address: "http://REGISTRY.test:80/files/a", authorization: secret},
		{address: "https://registry.test/a"},
		{address: "https://files.registry.test/a"},
		{address: "https://files.test/a"},
		{address: "http://registry.test:8080/a", isRejected: true},
		{address: "http://files.test/a", isRejected: true},
		{address: "http://registry.test@files.test/a", isRejected: true},
		{address: "ftp://registry.test/a", isRejected: true},
		{address: "file:///a", isRejected: true},
		{address: "https://169.254.7.7/a", isRejected: true},
		{address: "https://[::ffff:169.254.7.7]/a", isRejected: true},
		{address: "https://[fe80::7%25lo]/a", isRejected: true},
	} {
		for source, first := range map[string]string{"document": c.address, "redirect": start} {
			t.Run(source+" "+c.address, func(t *testing.T) {
				server, network := newStubbedServer(t, root, secret, map[string]string{start: c.address})
				_, err := readBody(t, server, first)
				requests := network.requests
				if first == start {
					requests = requests[1:]
				}
				if c.isRejected {
					if !errors.Is(err, ErrForbiddenURL) || len(requests) != 0 {
						t.Fatalf("error %v after %d requests, expected ErrForbiddenURL and no request", err, len(requests))
					}
					return
				}
				if err != nil || len(requests) != 1 {
					t.Fatalf("error %v after %d requests, expected one successful request", err, len(requests))
				}
				if actual := requests[0].Header.Get("Authorization"); actual != c.authorization {
					t.Errorf("Authorization is %q, expected %q", actual, c.authorization)
				}
				if actual := requests[0].Header.Get("Referer"); actual != "" {
					t.Errorf("Referer leaks %q", actual)
				}
				if requests[0].Context().Value(guardKey{}) == nil {
					t.Error("the request would be dialled without the link-local guard")
				}
			})
		}
	}
}

func TestGet_RejectsRedirectToHTTP(t *testing.T) {
	server, network := newStubbedServer(t, "https://registry.test", "Bearer secret",
		map[string]string{"https://registry.test/a": "http://registry.test:443/a"})
	if _, err := readBody(t, server, server.BuildURL("a")); !errors.Is(err, ErrForbiddenURL) || len(network.requests) != 1 {
		t.Errorf("error %v after %d requests, expected ErrForbiddenURL after one", err, len(network.requests))
	}
}

func TestNewServer_CredentialsInRootURL(t *testing.T) {
	server, network := newStubbedServer(t, "https://me:p%40ss@registry.test/npm", "", nil)
	if actual := server.BuildURL("@s%2fp"); actual != "https://registry.test/npm/@s%2fp" {
		t.Errorf("URL is %q", actual)
	}
	if _, err := readBody(t, server, server.BuildURL("a")); err != nil {
		t.Fatal(err)
	}
	if user, password, _ := network.requests[0].BasicAuth(); user != "me" || password != "p@ss" {
		t.Errorf("sent %q and %q", user, password)
	}
}

func TestNewServer_InvalidRootDoesNotLeakPassword(t *testing.T) {
	for _, root := range []string{"", "registry.test", "ftp://me:secret@registry.test", "https://me:secret@registry.test:x"} {
		if _, err := newClient(t, Options{}).NewServer(root, ""); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("NewServer(%q) returned %v, expected an error without the password", root, err)
		}
	}
}

func TestGet_RedirectLoopDoesNotLeakURL(t *testing.T) {
	const address = "https://registry.test/secret?signature=secret"
	server, _ := newStubbedServer(t, "https://registry.test", "", map[string]string{address: address})
	_, err := readBody(t, server, address)
	if err == nil || strings.Contains(err.Error(), "secret") || !strings.Contains(err.Error(), "registry.test") {
		t.Errorf("error is %v, expected one that names only the host", err)
	}
}

// The dialer calls rejectLinkLocal with the resolved address.
func TestRejectLinkLocal(t *testing.T) {
	for address, isRejected := range map[string]bool{
		"169.254.7.7": true, "::ffff:169.254.7.7": true, "fe80::7%lo": true, "224.0.0.7": true, "fd00:ec2::254": true,
		"127.0.0.1": false, "::1": false, "192.0.2.7": false, "fd00::7": false,
	} {
		err := rejectLinkLocal("tcp", netip.AddrPortFrom(netip.MustParseAddr(address), 443).String(), nil)
		if errors.Is(err, ErrForbiddenURL) != isRejected {
			t.Errorf("%s: error %v, expected rejected = %t", address, err, isRejected)
		}
	}
}
