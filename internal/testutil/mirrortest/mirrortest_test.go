package mirrortest_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

func TestMirror_UsesClockConfigAndAdvisories(t *testing.T) {
	for _, store := range []string{"directory", "S3"} {
		t.Run(store, func(t *testing.T) {
			m := mirrortest.New(t)
			if store == "S3" {
				m.UseS3()
			}
			published := m.Clock.Now().Format(time.RFC3339)
			upstream := m.AddUpstream("npm", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				fmt.Fprintf(w, `{"name":"lib","dist-tags":{"latest":"1.0.0"},"time":{"1.0.0":%q},"versions":{"1.0.0":
					{"name":"lib","version":"1.0.0","dist":{"tarball":"http://%s/lib.tgz"}}}}`, published, r.Host)
			}), "/")
			assertDownload := func(status int, phrase string) {
				t.Helper()
				if resp := m.Get("/npm/lib/-/lib-1.0.0.tgz"); resp.Status != status || !strings.Contains(resp.ReasonPhrase, phrase) {
					t.Fatalf("got %d %s, expected %d and %q", resp.Status, resp.ReasonPhrase, status, phrase)
				}
			}
			m.Start("min_age = \"1d\"\n[osv]\nblock = \"malware\"\n[inspect]\nmode = \"off\"") // The tarball is not an archive.
			assertDownload(http.StatusForbidden, "held")
			m.AdvanceClock(25 * time.Hour)
			assertDownload(http.StatusOK, "OK")
			if actual := m.GetMetric("offing_downloads_total"); actual != 2 || m.GetMetric("offing_downloads_total", `verdict="held"`) != 1 {
				t.Errorf("counted %v downloads", actual)
			}

			upstream.Close()
			m.Restart()
			assertDownload(http.StatusOK, "OK")
			m.OSV.AddRecords(osvtest.NewMalware("MAL-2020-1", "npm", "lib"))
			m.SyncOSV()
			assertDownload(http.StatusForbidden, "MAL-2020-1")
		})
	}
}

func TestShell_IsolatesEnvironment(t *testing.T) {
	t.Setenv("npm_config_registry", "http://registry.test")
	shell := mirrortest.NewShell(t)
	shell.Setenv("GREETING", "hello")
	shell.WriteFile("a/script", `echo "$GREETING$npm_config_registry $HOME" >out; echo oops >&2; exit 3`)
	if actual := shell.Run("sh", "a/script"); actual != (mirrortest.Result{Output: "oops\n", Code: 3}) {
		t.Errorf("got %+v", actual)
	}
	if actual := shell.ReadFile("out"); actual != "hello "+shell.Home+"\n" {
		t.Errorf("the script wrote %q", actual)
	}
}
