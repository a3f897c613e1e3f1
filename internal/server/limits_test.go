package server_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"offing/internal/api"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/wait"
	"offing/registry"
)

// openConnection sends text on a new connection, which stays open until the test ends.
func openConnection(t *testing.T, m *mirrortest.Mirror, text string) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(m.URL, "http://"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	if _, err := io.WriteString(conn, text); err != nil {
		t.Fatal(err)
	}
	return conn
}

func assertAdminCanFreeze(t *testing.T, m *mirrortest.Mirror) {
	t.Helper()
	if _, err := m.NewAPIClient(mirrortest.AdminToken).CreateFreeze(t.Context(), api.NewFreeze{Reason: "incident"}); err != nil {
		t.Errorf("freeze failed: %v", err)
	}
}

func TestConnections_UnfinishedHeadersAreEvicted(t *testing.T) {
	m, _ := startMirror(t, "")
	header := "GET /npm/lib HTTP/1.1\r\nHost: localhost\r\nPadding: " + strings.Repeat("x", 10<<10)
	for range 300 {
		openConnection(t, m, header)
	}
	wait.UntilTrue(t, "a connection is evicted", func() bool { return m.GetMetric("offing_failures", `kind="overload"`) > 0 })
	assertAdminCanFreeze(t, m)
}

func TestAdmission_AdminIsAdmittedAtRequestLimit(t *testing.T) {
	m, _ := startMirror(t, "limits.requests = 2")
	for range 2 {
		conn := openConnection(t, m, "POST /api/v1/check HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n")
		if line, err := bufio.NewReader(conn).ReadString('\n'); !strings.Contains(line, "100 Continue") {
			t.Fatalf("response = %q, %v; expected 100 Continue", line, err)
		}
	}
	assertResponse(t, m.Get("/npm/lib"), http.StatusServiceUnavailable, "limits.requests")
	assertAdminCanFreeze(t, m)
}

func TestReadBody_RejectsTooManyElements(t *testing.T) {
	m, _ := startMirror(t, "")
	for path, testCase := range map[string]struct{ member, element, expected string }{
		api.EventsPath: {"events", `{}`, "more than 500 elements"},
		api.CheckPath:  {"versions", `{"ecosystem":"npm"}`, "more than 50000 elements"},
		api.LocatePath: {"versions", `{}`, "which is the limit for"},
	} {
		body := fmt.Sprintf(`{%q:[%s{}]}`, testCase.member, strings.Repeat(testCase.element+",", api.MaxBatchSize))
		request, _ := http.NewRequest(http.MethodPost, api.Root+path, strings.NewReader(body))
		assertResponse(t, m.Do(request), http.StatusBadRequest, testCase.expected)
	}
}

func TestQueries_LargeResultsArriveInSeveralResponses(t *testing.T) {
	const fileCount, specCount = 200, 300
	m := mirrortest.New(t)
	m.AddUpstream("pypi", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		// The source distribution is allowed. Wheels without an upload time are held.
		fmt.Fprint(w, `{"files":[{"filename":"lib-1.0.tar.gz","url":"sdist","upload-time":"2020-01-01T00:00:00Z"}`)
		for i := range fileCount - 1 {
			fmt.Fprintf(w, `,{"filename":"lib-1.0-py3-none-platform%d.whl","url":"wheel%[1]d"}`, i)
		}
		fmt.Fprint(w, "]}")
	}), "/index/")
	m.Start("")
	specs := slices.Repeat([]registry.Spec{{Ecosystem: "pypi", Name: "lib", Version: "1.0"}}, specCount)
	body, _ := api.MarshalIndented(api.VersionList{Versions: specs})
	postSpecs := func(path string) mirrortest.Response {
		request, _ := http.NewRequest(http.MethodPost, api.Root+path, strings.NewReader(string(body)))
		return m.Do(request)
	}
	assertResponse(t, postSpecs(api.LocatePath), http.StatusUnprocessableEntity, "locate fewer versions")
	if response := postSpecs(api.CheckPath); response.Status != http.StatusOK || len(response.Body) > 1<<20 {
		t.Errorf("check returned status %d and %d bytes, expected 200 and at most 1 MiB", response.Status, len(response.Body))
	}

	client := m.NewAPIClient("")
	locations, err := client.LocateVersions(t.Context(), specs)
	if err != nil || len(locations.Versions) != specCount || len(locations.Versions[specCount-1].Files) != fileCount {
		t.Errorf("LocateVersions returned %d versions, %v", len(locations.Versions), err)
	}
	results, err := client.CheckVersions(t.Context(), specs[:20])
	if err != nil || slices.ContainsFunc(results, func(r registry.CheckResult) bool { return len(r.DeniedFiles) != fileCount-1 }) {
		t.Errorf("CheckVersions returned an incomplete result, or the error %v", err)
	}
}
