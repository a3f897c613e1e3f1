package api

import (
	"encoding/json/v2"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"offing/registry"
)

func newTestClient(t *testing.T, handler http.HandlerFunc) *Client {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return &Client{Server: server.URL, Token: "secret"}
}

func TestClient_ClassifiesErrorResponses(t *testing.T) {
	for name, test := range map[string]struct {
		status   int
		body     string
		expected error
	}{
		"bare 401":        {http.StatusUnauthorized, "Unauthorized\n", ErrNoToken},
		"HTML page":       {http.StatusOK, "<html>", ErrNotOffing},
		"unrelated JSON":  {http.StatusOK, "{}", ErrNotOffing},
		"redirect":        {http.StatusFound, "", ErrNotOffing},
		"status mismatch": {http.StatusBadGateway, `{"status":403,"error":"denied"}`, ErrNotOffing},
	} {
		t.Run(name, func(t *testing.T) {
			callCount := 0
			client := newTestClient(t, func(w http.ResponseWriter, _ *http.Request) {
				callCount++
				w.Header().Set("Location", "/moved")
				w.WriteHeader(test.status)
				_, _ = io.WriteString(w, test.body)
			})
			if _, err := client.GetIdentity(t.Context()); !errors.Is(err, test.expected) || callCount != 1 {
				t.Errorf("got %v after %d calls, expected %v after 1", err, callCount, test.expected)
			}
		})
	}
}

func TestCheckVersions_ResubmitsPendingVersionsUntilNoProgress(t *testing.T) {
	var batchSizes []int
	client := newTestClient(t, func(w http.ResponseWriter, r *http.Request) {
		var in VersionList
		if err := json.UnmarshalRead(r.Body, &in); err != nil {
			t.Error(err)
		}
		batchSizes = append(batchSizes, len(in.Versions))
		// Each call completes its first version, except that version 3 never completes.
		var out CheckResponse
		for i, spec := range in.Versions {
			out.Results = append(out.Results, registry.CheckResult{Spec: spec, Pending: i > 0 || spec.Version == "3"})
		}
		_ = json.MarshalWrite(w, out)
	})
	results, err := client.CheckVersions(t.Context(), []registry.Spec{{Version: "1"}, {Version: "2"}, {Version: "3"}})
	if err != nil || results[0].Pending || results[1].Pending || !results[2].Pending || !slices.Equal(batchSizes, []int{3, 2, 1}) {
		t.Errorf("got %+v, %v with batch sizes %v; expected only version 3 pending after batches of 3, 2 and 1", results, err, batchSizes)
	}
}
