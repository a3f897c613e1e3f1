package upstream

import (
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"offing/internal/lib/httpx"
	"offing/internal/testutil/fake"
)

func startServer(t *testing.T, opts Options, handler http.HandlerFunc) (*Server, *fake.Server) {
	t.Helper()
	origin := fake.StartServer(handler, time.Now)
	t.Cleanup(origin.Close)
	return newServer(t, newClient(t, opts), origin.URL, ""), origin
}

func writeHello(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") }

func TestGet_RetriesOnlyTransientFailures(t *testing.T) {
	for name, c := range map[string]struct {
		fault               fake.Fault
		retried, isNotFound bool
	}{
		"reset":                {fault: fake.ResetConnection, retried: true},
		"502":                  {fault: fake.RespondWithStatus(502), retried: true},
		"503":                  {fault: fake.RespondWithStatus(503), retried: true},
		"504":                  {fault: fake.RespondWithStatus(504), retried: true},
		"503 with Retry-After": {fault: fake.RespondWithRetryAfter(503, 60)},
		"500":                  {fault: fake.RespondWithStatus(500)},
		"429":                  {fault: fake.RespondWithStatus(429), retried: true},
		"403":                  {fault: fake.RespondWithStatus(403)},
		"404":                  {fault: fake.RespondWithStatus(404), isNotFound: true},
		"410":                  {fault: fake.RespondWithStatus(410), isNotFound: true},
		"truncated":            {fault: fake.TruncateBody},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, origin := startServer(t, Options{}, writeHello)
			origin.InjectFaultOnce("/", c.fault)
			body, err := readBody(t, server, server.BuildURL("a"))
			if c.retried && (err != nil || body != "hello") || !c.retried && (err == nil || origin.CountRequests("/") != 1) {
				t.Errorf("body %q and error %v after %d requests", body, err, origin.CountRequests("/"))
			}
			if IsNotFound(err) != c.isNotFound {
				t.Errorf("IsNotFound(%v) is %t", err, !c.isNotFound)
			}
		})
	}
}

func TestDo_RetriesGetButNotPost(t *testing.T) {
	server, origin := startServer(t, Options{UserAgent: "offing/1.2"}, writeHello)
	origin.InjectFault("/", fake.RespondWithStatus(http.StatusBadGateway))
	if _, err := readBody(t, server, server.BuildURL("read")); err == nil || origin.CountRequests("/read") != 2 {
		t.Errorf("error %v after %d requests, expected an error after 2", err, origin.CountRequests("/read"))
	}
	req, _ := http.NewRequest(http.MethodPost, server.BuildURL("post"), strings.NewReader("{}"))
	resp, err := server.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusBadGateway || origin.CountRequests("/post") != 1 {
		t.Errorf("status %d after %d requests, expected 502 after 1", resp.StatusCode, origin.CountRequests("/post"))
	}
	for _, r := range origin.GetRequests() {
		if r.Header.Get("User-Agent") != "offing/1.2" || len(r.Header["Via"]) != 1 {
			t.Errorf("%s has the headers %v, expected the User-Agent and one Via", r.Path, r.Header)
		}
	}
}

type transportFunc func(*http.Request) *http.Response

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) {
	resp := f(req)
	resp.Request = req
	return resp, nil
}

func TestGet_IdleTimeout(t *testing.T) {
	for name, fault := range map[string]fake.Fault{
		"before the header": fake.StallResponse,
		"within the body": func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			next.ServeHTTP(w, r)
			_ = http.NewResponseController(w).Flush()
			fake.StallResponse(w, r, next)
		},
	} {
		server, origin := startServer(t, Options{IdleTimeout: 100 * time.Millisecond}, writeHello)
		origin.InjectFault("/", fault)
		if _, err := readBody(t, server, server.BuildURL("a")); !errors.Is(err, httpx.ErrIdleTimeout) {
			t.Errorf("%s: error %v, expected an idle timeout", name, err)
		}
	}
}

func TestGet_SlowBodyDoesNotTimeOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := newClient(t, Options{IdleTimeout: 30 * time.Second})
		client.retry.next = transportFunc(func(req *http.Request) *http.Response {
			body, w := io.Pipe()
			go func() {
				for range 5 {
					time.Sleep(29 * time.Second)
					_, _ = io.WriteString(w, "x")
				}
				_ = w.CloseWithError(req.Context().Err())
			}()
			return &http.Response{StatusCode: http.StatusOK, Body: body}
		})
		server := newServer(t, client, "https://registry.test", "")
		if body, err := readBody(t, server, server.BuildURL("a")); err != nil || body != "xxxxx" {
			t.Errorf("body %q and error %v, expected xxxxx", body, err)
		}
	})
}

func TestIsOwnRequest_LoopThroughAnotherMirror(t *testing.T) {
	first, second := newClient(t, Options{}), newClient(t, Options{})
	// One server simulates both mirrors: /second requests /first.
	origin := fake.StartServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if second.IsOwnRequest(r) != (r.URL.Path == "/first") {
			t.Errorf("IsOwnRequest of the second mirror is wrong for %s", r.URL.Path)
		}
		if r.URL.Path == "/first" {
			if first.IsOwnRequest(r) {
				w.WriteHeader(http.StatusLoopDetected)
			}
			return
		}
		req, _ := http.NewRequestWithContext(WithVia(r.Context(), r), http.MethodGet, "http://"+r.Host+"/first", nil)
		resp, err := second.Do(req)
		if err != nil {
			t.Error(err)
			return
		}
		defer resp.Body.Close()
		w.WriteHeader(resp.StatusCode)
	}), time.Now)
	defer origin.Close()
	server := newServer(t, first, origin.URL, "")
	if _, err := readBody(t, server, server.BuildURL("second")); err == nil || !strings.Contains(err.Error(), "leads back to this mirror") {
		t.Errorf("error %v, expected a loop error", err)
	}
}
