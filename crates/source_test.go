package crates

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/wait"
	"offing/registry"
	"offing/registry/upstream"
	"offing/storage/digest"
)

func newTestSource(t *testing.T, h http.HandlerFunc) (*source, *fake.Server) {
	fakeServer := fake.StartServer(h, time.Now)
	t.Cleanup(fakeServer.Close)
	client, err := upstream.New(upstream.Options{UserAgent: "test"})
	if err != nil {
		t.Fatal(err)
	}
	server, err := client.NewServer(fakeServer.URL, "")
	if err != nil {
		t.Fatal(err)
	}
	return newSource(server).(*source), fakeServer
}

var testFile = registry.File{Version: "1.0.0+b", Location: "Foo_bar", Digest: digest.Digest("sha256:" + sum)}

func TestFileURL_UsesIndexConfig(t *testing.T) {
	for dl, expected := range map[string]string{
		"https://dl.test/c": "https://dl.test/c/Foo_bar/1.0.0+b/download",
		"https://dl.test/{prefix}/{lowerprefix}/{crate}-{version}?s={sha256-checksum}": "https://dl.test/Fo/o_/fo/o_/Foo_bar-1.0.0+b?s=" + sum,
	} {
		s, fakeServer := newTestSource(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintf(w, `{"dl":%q,"api":null}`, dl) })
		for range 2 {
			if actual, err := s.ResolveFileURL(t.Context(), "foo_bar", testFile); actual != expected {
				t.Errorf("URL = %q (%v), expected %q", actual, err, expected)
			}
		}
		if n := fakeServer.CountRequests("/config.json"); n != 1 {
			t.Errorf("config.json was fetched %d times, expected once", n)
		}
	}
}

func TestIndexConfig_StaleCopyUsedDuringRefresh(t *testing.T) {
	s, fakeServer := newTestSource(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"dl":"https://new.test"}`) })
	removeFault := fakeServer.InjectFault("/", fake.RespondWithStatus(http.StatusNotFound))
	if _, err := s.ResolveFileURL(t.Context(), "foo_bar", testFile); err == nil || upstream.IsNotFound(err) {
		t.Errorf("error for a missing config.json = %v, expected one that is not a 404", err)
	}
	s.cachedConfig.Store(&indexConfig{Download: "https://old.test", fetchedAt: time.Now().Add(-indexConfigTTL)})
	if actual, err := s.ResolveFileURL(t.Context(), "foo_bar", testFile); !strings.HasPrefix(actual, "https://old.test/") {
		t.Errorf("URL = %q (%v), expected the cached config.json to be used", actual, err)
	}
	removeFault()
	wait.UntilTrue(t, "config.json is refreshed", func() bool {
		actual, _ := s.ResolveFileURL(t.Context(), "foo_bar", testFile)
		return strings.HasPrefix(actual, "https://new.test/")
	})
}

func TestPublishTimes_PaginatedAndRateLimited(t *testing.T) {
	t.Parallel()
	s, fakeServer := newTestSource(t, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.RequestURI() {
		case "/config.json":
			fmt.Fprintf(w, `{"dl":"x","api":"http://%s"}`, r.Host)
		case "/api/v1/crates/a/versions":
			fmt.Fprint(w, `{"versions":[{"num":"2.0.0","created_at":"2021-01-01T01:00:00.5+01:00"},{"num":"1.5.0","created_at":null}],"meta":{"next_page":"?seek=x"}}`)
		default:
			fmt.Fprint(w, `{"versions":[{"num":"1.0.0","created_at":"2020-01-01T00:00:00Z"}],"meta":{"next_page":null}}`)
		}
	})
	fakeServer.InjectFaultOnce("/api/", fake.RespondWithRetryAfter(http.StatusTooManyRequests, 1))
	dates, err := s.FetchPublishTimes(t.Context(), "a")
	if err != nil || len(dates) != 2 || !dates["2.0.0"].Equal(time.Date(2021, 1, 1, 0, 0, 0, 5e8, time.UTC)) || dates["1.0.0"].Year() != 2020 {
		t.Fatalf("publish times = %v, error = %v", dates, err)
	}

	// With the next token reserved, a caller whose deadline is under a second must not reach upstream.
	s.apiLimiter.Reserve()
	ctx, cancel := context.WithTimeout(t.Context(), apiRequestInterval/10)
	defer cancel()
	if _, err := s.FetchPublishTimes(ctx, "a"); err == nil || fakeServer.CountRequests("/api/") != 3 {
		t.Errorf("error = %v after %d requests, expected an error after 3", err, fakeServer.CountRequests("/api/"))
	}
}

func TestServeConfig_RequiresAuthForAuthenticatedCaller(t *testing.T) {
	const start = `{"dl":"https://mirror.test/crates/files/{crate}/{version}/download","api":"https://mirror.test/crates"`
	for caller, expected := range map[string]string{"anonymous": start + "}", "ci": start + `,"auth-required":true}`} {
		w := httptest.NewRecorder()
		serveConfig(w, &registry.Request{BaseURL: "https://mirror.test/crates/", Caller: &registry.Caller{Name: caller}})
		if w.Body.String() != expected {
			t.Errorf("config.json for %s = %s", caller, w.Body)
		}
	}
}
