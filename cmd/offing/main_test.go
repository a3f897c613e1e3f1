package main

import (
	"errors"
	"net/http"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"offing": main}) }

// TestCLI_Scripts runs the scripts in testdata. $MIRROR is a running mirror, $OTHER is an HTTP server that is not a
// mirror, $UNREACHABLE resets every connection, and $ADDRESS_IN_USE is the address of $OTHER. A mirror that a script
// starts uses only loopback upstreams.
func TestCLI_Scripts(t *testing.T) {
	m := mirrortest.New(t)
	now := m.Clock.Now()
	packages := fakenpm.New()
	packages.PublishReleases(
		fakenpm.Release{Name: "lib", Version: "0.9.0", Published: now.AddDate(0, -2, 0)},
		fakenpm.Release{Name: "lib", Version: "1.0.0", Published: now.AddDate(0, -1, 0)},
		fakenpm.Release{Name: "lib", Version: "2.0.0", Published: now.Add(-time.Hour)},
		fakenpm.Release{Name: "tool", Version: "1.0.0", Published: now.AddDate(0, -1, 0)},
		fakenpm.Release{Name: "tool", Version: "2.0.0", Published: now, Scripts: map[string]string{"install": "make"}, Dependencies: map[string]string{"part": "1.0.0"}},
		fakenpm.Release{Name: "tool", Version: "3.0.0", Published: now},
		fakenpm.Release{Name: "part", Version: "1.0.0", Published: now},
		fakenpm.Release{Name: "widget", Version: "1.0.0", Published: now.AddDate(0, -1, 0)},
		fakenpm.Release{Name: "widget", Version: "2.0.0", Published: now, Scripts: map[string]string{"install": "make"}},
	)
	upstream := m.AddUpstream("npm", packages, "/")
	advisory := osvtest.NewVulnerability("GHSA-test", "npm", "lib", "0", "1.0.0", "HIGH")
	advisory.Summary = "red \x1b[31m text"
	m.OSV.AddRecords(advisory)
	m.Start("contact = 'the security team'")

	other := fake.StartServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if token := r.Header.Get("Authorization"); token != "" {
			http.Error(w, `{"status":401,"error":"saw `+token+`"}`, http.StatusUnauthorized)
			return
		}
		_, _ = w.Write([]byte("{}"))
	}), time.Now)
	t.Cleanup(other.Close)
	unreachable := fake.StartServer(http.NotFoundHandler(), time.Now)
	unreachable.InjectFault("/", fake.ResetConnection)
	t.Cleanup(unreachable.Close)

	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			for name, value := range map[string]string{
				"MIRROR": m.URL, "OTHER": other.URL, "UNREACHABLE": unreachable.URL, "ADDRESS_IN_USE": strings.TrimPrefix(other.URL, "http://"),
				"RELEASE": now.Add(7*24*time.Hour - time.Hour).Format(time.RFC3339),
				"ADMIN":   mirrortest.AdminToken,
				"HOME":    env.WorkDir, "XDG_DATA_HOME": env.WorkDir, "OFFING_SERVER": m.URL,
				"OFFING_LISTEN": "127.0.0.1:0", "OFFING_OSV": unreachable.URL,
				"OFFING_NPM_UPSTREAM": upstream.URL, "OFFING_PYPI_UPSTREAM": unreachable.URL, "OFFING_CRATES_UPSTREAM": unreachable.URL,
			} {
				env.Setenv(name, value)
			}
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"exits": assertExitStatus, "capture": captureVariable},
	})
}

// assertExitStatus implements the script command "exits STATUS PROGRAM ARGS...".
func assertExitStatus(ts *testscript.TestScript, _ bool, args []string) {
	status := 0
	err := ts.Exec(args[1], args[2:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		status = exit.ExitCode()
	} else {
		ts.Check(err)
	}
	if strconv.Itoa(status) != args[0] {
		ts.Fatalf("exit status %d, expected %s", status, args[0])
	}
}

// captureVariable implements the script command "capture VARIABLE PATTERN". It sets VARIABLE to the first group of
// PATTERN in the last command's standard output.
func captureVariable(ts *testscript.TestScript, _ bool, args []string) {
	match := regexp.MustCompile(args[1]).FindStringSubmatch(ts.ReadFile("stdout"))
	if match == nil {
		ts.Fatalf("stdout does not match %s", args[1])
	}
	ts.Setenv(args[0], match[1])
}
