package egress_test

import (
	"bufio"
	"compress/gzip"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/iotest"

	"pgregory.net/rapid"

	"offing/internal/agent/egress"
	"offing/internal/api"
	"offing/internal/config"
	"offing/internal/testutil/builtin"
)

// fixture is a proxy with a fake resolver and a fake dialer. Every connection goes to one loopback server.
type fixture struct {
	address string
	proxy   *egress.Proxy

	mu               sync.Mutex
	resolved, dialed []string
	events           []api.Event
}

func (f *fixture) recordEvent(e api.Event) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.events = append(f.events, e)
}

func (f *fixture) getObservations() (resolved, dialed []string, events []api.Event) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.resolved), slices.Clone(f.dialed), slices.Clone(f.events)
}

func newFixture(t *testing.T, server *httptest.Server, addresses string, allow ...string) *fixture {
	f := &fixture{}
	list := make([]egress.Destination, len(allow))
	for i, text := range allow {
		assertNoError(t, list[i].UnmarshalText([]byte(text)))
	}
	f.proxy = egress.NewProxy(list, builtin.Ecosystems, f.recordEvent)
	f.proxy.UpstreamProxy = func(*url.URL) (*url.URL, error) { return nil, nil }
	f.proxy.Resolve = func(_ context.Context, host string) (addrs []netip.Addr, _ error) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.resolved = append(f.resolved, host)
		for text := range strings.FieldsSeq(addresses) {
			addrs = append(addrs, netip.MustParseAddr(text))
		}
		return addrs, nil
	}
	f.proxy.Dial = func(_ context.Context, _, address string) (net.Conn, error) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.dialed = append(f.dialed, address)
		return net.Dial("tcp", server.Listener.Addr().String())
	}
	f.address = serveOnLoopback(t, f.proxy)
	return f
}

// serveOnLoopback serves h with egress.Serve and returns its address.
func serveOnLoopback(t *testing.T, h http.Handler) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	assertNoError(t, err)
	go egress.Serve(t.Context(), listener, h)
	return listener.Addr().String()
}

func assertNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startServer(t *testing.T, h http.Handler) *httptest.Server {
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	return server
}

var echoHost = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, "reached ", r.Host) })

// sendRawRequest writes request verbatim. It returns the response's status line and, unless it opens a tunnel, its
// headers, body and trailers.
func sendRawRequest(t *testing.T, conn net.Conn, request string) string {
	t.Helper()
	_, err := io.WriteString(conn, request+"\r\n\r\n")
	assertNoError(t, err)
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	assertNoError(t, err)
	if strings.HasPrefix(request, "CONNECT") && resp.StatusCode == http.StatusOK {
		return resp.Status
	}
	body, err := io.ReadAll(resp.Body)
	assertNoError(t, err)
	return fmt.Sprintln(resp.Status, resp.Header, string(body), resp.Trailer)
}

func dialAddress(t *testing.T, address string) net.Conn {
	conn, err := net.Dial("tcp", address)
	assertNoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func formatConnect(target string) string { return "CONNECT " + target + " HTTP/1.1\r\nHost: " + target }

func TestProxy_DestinationChecks(t *testing.T) {
	server := startServer(t, echoHost)
	const public = "203.0.113.7"
	type test struct{ allow, target, addresses, expectedText, dials string }
	tests := []test{
		{"api.test", "API.test.:443", public, "200", public + ":443"},
		{"*.api.test:8443", "a.b.api.test:8443", public, "200", public + ":8443"},
		{"*.api.test", "evilapi.test:443", "", "--allow evilapi.test,", ""},
		{"api.test", "api.test:22", "", `allow = ["api.test:22"]`, ""},
		{"api.test", "api.test:443", "10.0.0.5", "--allow 10.0.0.5,", ""},
		{"api.test", "api.test:443", "127.0.0.1 ::ffff:192.168.0.1 ::1 fc00::1 0.0.0.0 100.64.0.1 64:ff9b::a00:1", "private address", ""},
		{"api.test", "api.test:443", "10.0.0.5 " + public, "200", public + ":443"},
		{"api.test 10.0.0.5", "api.test:443", "10.0.0.5", "200", "10.0.0.5:443"},
		{"[::1]:9", "[0::1]:9", "", "200", "[::1]:9"},
		{"localhost:9", "localhost:9", "", "200", "127.0.0.1:9"},
		{"api.test 169.254.7.7", "api.test:443", public + " 169.254.7.7", "link-local", ""},
		{"169.254.7.7", "169.254.7.7:443", "", "link-local", ""},
		{"169.254.7.7", "[::ffff:169.254.7.7]:443", "", "link-local", ""},
		{"fe80::7", "[fe80::7]:443", "", "link-local", ""},
		{"64:ff9b::a9fe:707", "[64:ff9b::a9fe:707]:443", "", "link-local", ""},
		{"127.0.0.1", "2130706433:443", "", "not a host", ""},
	}
	for _, e := range builtin.Ecosystems.ListEcosystems() {
		for _, host := range e.ListPublicHosts() {
			tests = append(tests, test{host, strings.ToUpper(host) + ".:443", "", "public package registry", ""})
		}
	}
	for _, c := range tests {
		f := newFixture(t, server, c.addresses, strings.Fields(c.allow)...)
		actual := sendRawRequest(t, dialAddress(t, f.address), formatConnect(c.target))
		resolved, dialed, events := f.getObservations()
		if !strings.Contains(actual, c.expectedText) || strings.Join(dialed, " ") != c.dials || len(resolved) != min(len(c.addresses), 1) {
			t.Errorf("%+v: resolved = %q, dialed = %q, response = %s", c, resolved, dialed, actual)
		}
		if c.dials == "" && (!strings.HasPrefix(actual, "403") || len(events) != 1 || events[0].Verdict != egress.VerdictDeny) {
			t.Errorf("%+v: events = %+v, response = %s", c, events, actual)
		}
	}
}

func TestProxy_ServerNameMustMatchTunnel(t *testing.T) {
	server := httptest.NewTLSServer(echoHost)
	defer server.Close()
	f := newFixture(t, server, "203.0.113.7", "api.test", "other.test", "api.test:8443", "203.0.113.7")
	for _, c := range []struct {
		target, name string
		isAllowed    bool
	}{
		{"api.test:443", "API.test", true}, {"api.test:443", "other.test", false}, {"api.test:443", "", false},
		{"api.test:8443", "other.test", false}, {"203.0.113.7:443", "", true}, {"203.0.113.7:443", "api.test", false},
	} {
		conn := dialAddress(t, f.address)
		sendRawRequest(t, conn, formatConnect(c.target))
		secure := tls.Client(conn, &tls.Config{ServerName: c.name, InsecureSkipVerify: true})
		if err := secure.Handshake(); (err == nil) != c.isAllowed {
			t.Errorf("%+v: %v", c, err)
		} else if c.isAllowed && !strings.Contains(sendRawRequest(t, secure, "GET / HTTP/1.1\r\nHost: x"), "reached") {
			t.Errorf("%+v: no response through the tunnel", c)
		}
	}
	conn := dialAddress(t, f.address)
	sendRawRequest(t, conn, formatConnect("api.test:443"))
	_, _ = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
	if actual, _ := io.ReadAll(conn); len(actual) > 0 {
		t.Errorf("plain HTTP on port 443 received %q, expected no response", actual)
	}
}

func TestProxy_PlainHTTPCheckedPerRequest(t *testing.T) {
	f := newFixture(t, startServer(t, echoHost), "203.0.113.7", "api.test")
	for request, expectedText := range map[string]string{
		"GET http://api.test/a HTTP/1.1\r\nHost: other.test":                  "reached api.test",
		"GET http://other.test/a HTTP/1.1\r\nHost: api.test":                  "403",
		"GET http://api.test/lib/-/lib-1.0.0.tgz HTTP/1.1\r\nHost: api.test":  "package file",
		"GET /a HTTP/1.1\r\nHost: api.test":                                   "this is a proxy",
		"POST http://other.test/ HTTP/1.1\r\nHost: x\r\nContent-Length: 1000": "403",
	} {
		if actual := sendRawRequest(t, dialAddress(t, f.address), request); !strings.Contains(actual, expectedText) {
			t.Errorf("%q: %s", request, actual)
		}
	}
	conn := dialAddress(t, f.address)
	sendRawRequest(t, conn, formatConnect("api.test:80"))
	first, second := sendRawRequest(t, conn, "GET / HTTP/1.1\r\nHost: api.test"), sendRawRequest(t, conn, "GET / HTTP/1.1\r\nHost: other.test")
	if !strings.Contains(first, "reached api.test") || !strings.HasPrefix(second, "403") {
		t.Errorf("responses through a tunnel: %s%s", first, second)
	}
}

func TestProxy_UsesUpstreamProxy(t *testing.T) {
	inner := newFixture(t, startServer(t, echoHost), "203.0.113.7", "api.test:81")
	f := newFixture(t, startServer(t, inner.proxy), "", "api.test:81")
	f.proxy.UpstreamProxy = func(*url.URL) (*url.URL, error) { return url.Parse("http://proxy.test:3128") }
	actual := sendRawRequest(t, dialAddress(t, f.address), "GET http://api.test:81/ HTTP/1.1\r\nHost: x")
	if _, dialed, _ := f.getObservations(); !strings.Contains(actual, "reached api.test:81") || !slices.Equal(dialed, []string{"proxy.test:3128"}) {
		t.Errorf("dialed = %q, response = %s", dialed, actual)
	}
}

const realKey = "the-real-key"

func startRoute(t *testing.T, name string, env map[string]string, upstream http.HandlerFunc) string {
	r, err := egress.NewRoute(name, egress.RouteConfig{Upstream: config.URL(startServer(t, upstream).URL + "/base/")}, func(name string) string { return env[name] })
	assertNoError(t, err)
	r.Transport, r.Record = &http.Transport{DisableKeepAlives: true}, func(e api.Event) {
		if strings.Contains(fmt.Sprint(e), realKey) {
			t.Errorf("the audit event contains the key: %+v", e)
		}
	}
	return serveOnLoopback(t, r)
}

func TestRoute_AddsKeyToAllowedRequestsOnly(t *testing.T) {
	redirectTarget := startServer(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("a redirect was followed") }))
	address := startRoute(t, "github", map[string]string{"GH_TOKEN": realKey + "\n"}, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+realKey || r.Header.Get("X-Http-Method-Override") != "" || r.Method != http.MethodGet {
			t.Errorf("unexpected upstream request: %s %v", r.Method, r.Header)
		}
		if strings.HasSuffix(r.URL.Path, "/moved") {
			http.Redirect(w, r, redirectTarget.URL, http.StatusTemporaryRedirect)
		}
		fmt.Fprint(w, "received ", r.URL)
	})
	for request, expectedText := range map[string]string{
		"GET /repos/a/b?page=2":        "received /base/repos/a/b?page=2",
		"GET http://other.test/user":   "received /base/user",
		"GET /repos/moved":             "307",
		"DELETE /repos/a/b":            `add "DELETE /repos/a/b" to allow under [egress.routes.github]`,
		"GET /user/keys":               "403",
		"GET /repository":              "403",
		"GET /repos/../user/keys":      "403",
		"GET /repos/%2e%2e/user/keys":  "403",
		"GET /repos/%252e%252e/keys":   "403",
		"GET /repos/..;/user/keys":     "403",
		"GET /repos/a/b?_method=PATCH": "403",
	} {
		actual := sendRawRequest(t, dialAddress(t, address), request+" HTTP/1.1\r\nHost: x\r\nAuthorization: token dummy\r\nX-HTTP-Method-Override: DELETE")
		if !strings.Contains(actual, expectedText) {
			t.Errorf("%s: %s", request, actual)
		}
	}
}

func TestRoute_RedactsKeyInResponse(t *testing.T) {
	address := startRoute(t, "anthropic", map[string]string{"ANTHROPIC_API_KEY": realKey}, func(w http.ResponseWriter, r *http.Request) {
		key := r.Header.Get("X-Api-Key")
		w.Header().Set("Echo", key)
		switch r.URL.RawQuery {
		case "gzip":
			w.Header().Set("Content-Encoding", "gzip")
			compressor := gzip.NewWriter(w)
			defer compressor.Close()
			fmt.Fprint(compressor, key)
		case "early":
			w.WriteHeader(http.StatusEarlyHints)
		case "trailer":
			w.Header().Set("Trailer", "Late")
			fmt.Fprint(w, key[:4])
			w.(http.Flusher).Flush()
			fmt.Fprint(w, key[4:])
			w.Header().Set("Late", key)
		default:
			conn, _, _ := w.(http.Hijacker).Hijack()
			defer conn.Close()
			fmt.Fprintf(conn, map[string]string{"phrase": "HTTP/1.1 401 bad key %s\r\n\r\n", "garbage": "%s\r\n\r\n"}[r.URL.RawQuery], key)
		}
	})
	for _, variant := range []string{"gzip", "early", "trailer", "phrase", "garbage"} {
		actual := sendRawRequest(t, dialAddress(t, address), "GET /v1/models?"+variant+" HTTP/1.1\r\nHost: x\r\nAccept-Encoding: gzip")
		if strings.Contains(actual, realKey) || !strings.Contains(actual, egress.DummyKey) || strings.Contains(actual, "Content-Encoding") {
			t.Errorf("%s: %s", variant, actual)
		}
	}
}

func TestRoute_StreamsResponse(t *testing.T) {
	received := make(chan struct{})
	address := startRoute(t, "openai", map[string]string{"OPENAI_API_KEY": realKey}, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, "data: first")
		w.(http.Flusher).Flush()
		<-received
	})
	defer close(received)
	resp, err := http.Post("http://"+address+"/responses", "application/json", strings.NewReader("{}"))
	assertNoError(t, err)
	defer resp.Body.Close()
	if line, err := bufio.NewReader(resp.Body).ReadString('\n'); line != "data: first\n" {
		t.Errorf("read %q: %v", line, err)
	}
}

func TestReplaceInResponse_MatchesReplaceAll(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text, from := rapid.StringMatching(`[ab]{0,40}`).Draw(t, "text"), rapid.StringMatching(`[ab]{1,5}`).Draw(t, "from")
		wrapReader := rapid.SampledFrom([]func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader, iotest.DataErrReader}).Draw(t, "pace")
		resp, err := egress.ReplaceInResponse(&http.Response{Body: io.NopCloser(wrapReader(strings.NewReader(text)))}, from, "XYZ")
		if err != nil {
			t.Fatal(err)
		}
		if actual, err := io.ReadAll(resp.Body); err != nil || string(actual) != strings.ReplaceAll(text, from, "XYZ") {
			t.Fatalf("body = %q, error = %v", actual, err)
		}
	})
}
