package redirect

import (
	"path/filepath"
	"slices"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fakego"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
)

// The go command sends no token to a mirror without TLS, so the session must add it.
func TestGoCommand_UsesTokenOfSession(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "go")
	m, proxy := &testMirror{Mirror: mirrortest.New(t)}, fakego.New(time.Now)
	proxy.PublishModule(fakego.Module{Path: "example.test/lib", Version: "v1.0.0", Cached: time.Now().AddDate(0, 0, -30)})
	proxy.PublishModule(fakego.Module{Path: "example.test/lib", Version: "v1.1.0", Cached: time.Now().AddDate(0, 0, -1)})
	m.Start(proxy.FormatConfig(m.AddUpstream("go", proxy, "").URL) + "[rings.ci]")
	for _, command := range []string{"run", "exec"} {
		u := m.newUser(t, m.CreateToken(command, "ci"), map[string]string{"go.mod": "module app.test\n\ngo 1.21\n"})
		u.Setenv("GOSUMDB", proxy.VerifierKey)
		u.WriteFile(filepath.Join(u.Home, ".config/go/env"), "GOPROXY="+m.URL+"/go\n")
		output := u.requireSuccess(command, "go telemetry off; go get -modcacherw example.test/lib; ! go get example.test/lib@v1.1.0")
		texttest.AssertContains(t, output, "added example.test/lib v1.0.0", "held until")
		if !slices.ContainsFunc(m.listEvents(t), func(e api.Event) bool {
			return e.Kind == api.EventDownload && e.Version == "v1.0.0" && e.Ring == "ci" && e.Session != ""
		}) {
			t.Errorf("offing %s: the audit log has no download with the token's ring", command)
		}
	}
}
