package fake_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
)

const text = "0123456789"

func startServer(t *testing.T, now func() time.Time) *fake.Server {
	server := fake.StartServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", `"1"`)
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(text))
	}), now)
	t.Cleanup(server.Close)
	return server
}

// sendConditionalGet sends a request that results in a 304 unless a fault applies.
func sendConditionalGet(ctx context.Context, url string) (*http.Response, string, error) {
	req, _ := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	req.Header.Set("If-None-Match", `"1"`)
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return resp, string(body), err
}

func TestInjectFault_AppliesByPathUntilRemoved(t *testing.T) {
	clock := fake.NewClock(time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC))
	server := startServer(t, clock.Now)
	assertStatus := func(path string, status int) {
		t.Helper()
		clock.Advance(time.Hour)
		resp, _, err := sendConditionalGet(t.Context(), server.URL+path)
		if err != nil || resp.StatusCode != status || resp.Header.Get("Date") != clock.Now().Format(http.TimeFormat) {
			t.Fatalf("%s: response %v, error %v; expected status %d with Date %s", path, resp, err, status, clock.Now())
		}
	}
	remove := server.InjectFault("/a%2f", fake.RespondWithStatus(500))
	server.InjectFaultOnce("/a", fake.RespondWithRetryAfter(429, 1))
	assertStatus("/b", 304)
	assertStatus("/a%2fb", 429)
	assertStatus("/a%2fb", 500)
	assertStatus("/a/b", 304)
	remove()
	assertStatus("/a%2fb", 304)
	if actual := server.CountRequests("/a%2f"); actual != 3 || len(server.GetRequests()) != 5 {
		t.Errorf("counted %d of %d requests, expected 3 of 5", actual, len(server.GetRequests()))
	}
}

func TestFaults_CorruptResponse(t *testing.T) {
	server := startServer(t, time.Now)
	server.InjectFaultOnce("/", fake.CorruptBody)
	if _, body, err := sendConditionalGet(t.Context(), server.URL); err != nil || len(body) != len(text) || body == text {
		t.Errorf("CorruptBody: body %q, error %v", body, err)
	}
	for name, fault := range map[string]fake.Fault{"Truncate": fake.TruncateBody, "Reset": fake.ResetConnection} {
		server.InjectFaultOnce("/", fault)
		if _, body, err := sendConditionalGet(t.Context(), server.URL); err == nil || !strings.HasPrefix(text[:len(text)/2], body) {
			t.Errorf("%s: body %q, error %v", name, body, err)
		}
	}
	server.InjectFault("/", fake.StallResponse)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, _, err := sendConditionalGet(ctx, server.URL); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("StallResponse: error %v, expected a timeout", err)
	}
}
