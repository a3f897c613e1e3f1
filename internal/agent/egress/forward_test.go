package egress_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"offing/internal/agent/egress"
)

// newScriptedFixture returns a proxy to a server that writes responses[path] verbatim. A "|" in
// a response closes the connection.
func newScriptedFixture(t *testing.T, responses map[string]string) *fixture {
	return newFixture(t, startServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		conn, stream, err := http.NewResponseController(w).Hijack()
		if err != nil {
			t.Error(err)
			return
		}
		defer conn.Close()
		for ; err == nil; r, err = http.ReadRequest(stream.Reader) {
			response, _, last := strings.Cut(responses[r.URL.Path], "|")
			if _, _ = io.WriteString(conn, response); last {
				return
			}
		}
	})), "203.0.113.7", "api.test")
}

func formatGet(path string) string {
	return "GET http://api.test" + path + " HTTP/1.1\r\nHost: api.test"
}

func TestProxy_ResponseFraming(t *testing.T) {
	const sized = "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n"
	for _, c := range []struct {
		response, expectedText string
		// dials is the number of upstream connections for this request and the next one.
		// It is 0 if the proxy closes the client's connection after the first response.
		dials int
	}{
		{sized + "first", "first", 1},
		{"HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n", "304", 1},
		{"HTTP/1.1 204 No Content\r\n\r\n", "204", 1},
		{"HTTP/1.1 200 OK\nContent-Length: 5\n\nfirst", "first", 1},
		{"HTTP/1.1 103 Early Hints\r\n\r\n" + sized + "first", "first", 1},
		{"HTTP/1.1 403 held until noon\r\nContent-Length: 0\r\n\r\n", "403 held until noon", 0},
		{"HTTP/1.1 403 Forbidden\r\nX-Reason: held until noon\r\nContent-Length: 0\r\n\r\n", "403 held until noon", 0},
		{"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nfi\r\n3\r\nrst\r\n0\r\n\r\n", "first", 1},
		{sized + "first|", "first", 2},
		{"HTTP/1.0 200 OK\r\n\r\nfirst|", "first", 2},
		{"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 5\r\n\r\nfirst", "502", 0},
		{"HTTP/1.1 101 Switching Protocols\r\n\r\n", "502", 0},
		{"HTTP/1.1 200 OK\r\nLong: " + strings.Repeat("x", 2<<20), "exceeded 1048576 bytes", 0},
		{"|", "502", 0},
	} {
		f := newScriptedFixture(t, map[string]string{"/first": c.response, "/next": sized + "again"})
		conn := dialAddress(t, f.address)
		if actual := sendRawRequest(t, conn, formatGet("/first")); !strings.Contains(actual, c.expectedText) {
			t.Errorf("%.80q: %s", c.response, actual)
		}
		if _, _, events := f.getObservations(); len(events) != 1 || events[0].Subject != "api.test:80/first" || events[0].Verdict != egress.VerdictPass {
			t.Errorf("%.80q: logged %+v", c.response, events)
		}
		if c.dials == 0 {
			if n, err := conn.Read(make([]byte, 1)); n != 0 || err == nil {
				t.Errorf("%.80q: the connection is still open", c.response)
			}
			continue
		}
		actual := sendRawRequest(t, conn, formatGet("/next"))
		if _, dialed, _ := f.getObservations(); !strings.Contains(actual, "again") || len(dialed) != c.dials {
			t.Errorf("%.80q: dial count = %d, second response = %s", c.response, len(dialed), actual)
		}
	}
}

func TestProxy_TruncatedResponse(t *testing.T) {
	for _, response := range []string{"Content-Length: 10\r\n\r\nshort|", "Transfer-Encoding: chunked\r\n\r\n5\r\nshort\r\n|"} {
		conn := dialAddress(t, newScriptedFixture(t, map[string]string{"/": "HTTP/1.1 200 OK\r\n" + response}).address)
		fmt.Fprint(conn, formatGet("/"), "\r\n\r\n")
		resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
		if err != nil {
			continue // The proxy aborted before it flushed the header.
		}
		if body, err := io.ReadAll(resp.Body); err == nil {
			t.Errorf("body %q was read without error from the truncated response %q", body, response)
		}
	}
}

func TestProxy_BodySizes(t *testing.T) {
	content := make([]byte, 5<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	f := newFixture(t, startServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		size, _ := strconv.Atoi(r.URL.RawQuery)
		if r.URL.Path == "/sized" {
			w.Header().Set("Content-Length", r.URL.RawQuery)
		}
		_, _ = w.Write(content[:size])
	})), "203.0.113.7", "api.test")
	conn := dialAddress(t, f.address)
	responses := bufio.NewReader(conn)
	for _, size := range []int{0, 1, 4000, 4096, 65000, 65536, 70000, len(content), 3} {
		for _, path := range []string{"/sized?", "/chunked?"} {
			fmt.Fprint(conn, formatGet(path+strconv.Itoa(size)), "\r\n\r\n")
			resp, err := http.ReadResponse(responses, nil)
			assertNoError(t, err)
			if body, err := io.ReadAll(resp.Body); err != nil || !bytes.Equal(body, content[:size]) {
				t.Fatalf("%s%d: %d bytes, %v", path, size, len(body), err)
			}
		}
	}
}

// Each pipelined request is checked separately, and a request body is never parsed as a request.
func TestProxy_PipelinedRequests(t *testing.T) {
	f := newFixture(t, startServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprint(w, r.Host, " ", r.RequestURI, " ", r.Header["Kept"], r.Header["Proxy-Authorization"], r.Header["X-Forwarded-For"], " ", len(body))
	})), "203.0.113.7", "api.test", "two.test")
	const headers, unlisted = "\r\nkept: a\r\nKept: b\r\nproxy-authorization: x\r\nX-Forwarded-For: x\r\n", "GET http://other.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n"
	conn := dialAddress(t, f.address)
	fmt.Fprint(conn, formatGet("/a%2Fb?c=d"), headers, "\r\n", "GET http://two.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n",
		formatGet("/a%2Fb?c=d"), headers, "Content-Length: ", len(unlisted), "\r\n\r\n", unlisted, unlisted)
	responses := bufio.NewReader(conn)
	for _, expected := range []string{"api.test /a%2Fb?c=d [a b] [] [] 0", "two.test / [] [] [] 0", fmt.Sprint("api.test /a%2Fb?c=d [a b] [] [] ", len(unlisted)), "not on the egress list"} {
		resp, err := http.ReadResponse(responses, nil)
		assertNoError(t, err)
		if body, _ := io.ReadAll(resp.Body); !strings.Contains(string(body), expected) {
			t.Errorf("body = %q, expected %q", body, expected)
		}
	}
	if resolved, _, _ := f.getObservations(); strings.Join(resolved, " ") != "api.test two.test" {
		t.Errorf("resolved hosts = %q, expected only the two allowed hosts", resolved)
	}
}

func TestProxy_ClientDisconnectCancelsRequest(t *testing.T) {
	requested, ended := make(chan struct{}), make(chan struct{})
	f := newFixture(t, startServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/events" {
			fmt.Fprintln(w, "data: first")
			_ = http.NewResponseController(w).Flush()
		}
		requested <- struct{}{}
		<-r.Context().Done()
		ended <- struct{}{}
	})), "203.0.113.7", "api.test")
	for path, readResponse := range map[string]func(net.Conn){
		"/silent": func(net.Conn) {},
		"/events": func(conn net.Conn) {
			resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
			assertNoError(t, err)
			if line, err := bufio.NewReader(resp.Body).ReadString('\n'); line != "data: first\n" {
				t.Errorf("read %q: %v", line, err)
			}
		},
	} {
		conn := dialAddress(t, f.address)
		fmt.Fprint(conn, formatGet(path), "\r\n\r\n")
		<-requested
		readResponse(conn)
		assertNoError(t, conn.Close())
		<-ended
	}
}
