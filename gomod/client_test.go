package gomod_test

import (
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"offing/gomod"
	"offing/internal/client/check"
	"offing/internal/client/setup"
	"offing/internal/ecosystem"
	"offing/internal/testutil/builtin"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakego"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
)

// newGoShell returns a shell in an empty module, whose go command trusts the fake checksum database.
func (f *fixture) newGoShell() *mirrortest.Shell {
	testtool.RequireProgram(f.t, "go")
	sh := mirrortest.NewShell(f.t)
	sh.Setenv("GOSUMDB", f.proxy.VerifierKey)
	sh.Setenv("GOFLAGS", "-modcacherw")
	sh.WriteFile(filepath.Join(sh.Home, ".config/go/telemetry/mode"), "off") // Its child process would outlive the test.
	sh.WriteFile("go.mod", "module app.test\n\ngo 1.21\n")
	return sh
}

func assertCommandFails(t *testing.T, result mirrortest.Result, parts ...string) {
	t.Helper()
	if result.Code == 0 {
		t.Errorf("the command succeeded, expected a failure:\n%s", result.Output)
	}
	texttest.AssertContains(t, result.Output, parts...)
}

func TestGoCommand_ResolvesOnlyAllowedVersions(t *testing.T) {
	f := newFixture(t, `contact = "security@acme.test"`)
	f.publishModule("example.test/Base", "v1.0.0", 90*day)
	f.publishModule("example.test/Base", "v1.0.1", 80*day)
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-base", "Go", "example.test/Base", "0", "1.0.1", "CRITICAL"))
	f.proxy.PublishModule(fakego.Module{
		Path: demo, Version: "v1.0.0", Cached: f.Clock.Now().Add(-60 * day), Directives: "require example.test/Base v1.0.0",
		Files: map[string][]byte{"sub/sub.go": []byte("package sub\n\nimport _ \"example.test/Base\"\n")},
	})
	f.publishModule(demo, "v1.1.0", 30*day)
	f.publishModule(demo, "v1.2.0", day, "retract v1.1.0")
	f.publishModule("example.test/new", "v1.0.0", day)
	f.publishModule("example.test/untagged", oldPseudoVersion, 30*day)
	f.publishModule("example.test/untagged", newPseudoVersion, day)
	f.proxy.SetQuery("example.test/untagged", "stable", oldPseudoVersion)
	f.proxy.SetQuery("example.test/untagged", "main", newPseudoVersion)

	sh := f.newGoShell()
	sh.Setenv("GOPROXY", f.URL+"/go")
	sh.WriteFile("app.go", "package app\n\nimport _ \"example.test/demo/sub\"\n")
	assertCommandFails(t, sh.Run("go", "get", demo+"/sub"), "vulnerable (GHSA-base, critical", "Newest allowed version: v1.0.1")
	sh.MustRun("go", "get", "example.test/Base@latest", demo+"/sub")
	sh.MustRun("go", "mod", "tidy") // It reads the go.mod file of the vulnerable version.
	texttest.AssertContains(t, sh.MustRun("go", "list", "-m", "all").Output, demo+" v1.0.0", "example.test/Base v1.0.1")

	assertCommandFails(t, sh.Run("go", "get", demo+"@v1.2.0"), "held until", "offing request go:"+demo+"@v1.2.0", "security@acme.test")
	assertCommandFails(t, sh.Run("go", "get", "example.test/new"), "held until")
	assertCommandFails(t, sh.Run("go", "get", "example.test/untagged@main"), newPseudoVersion, "held until")
	texttest.AssertContains(t, sh.MustRun("go", "get", "example.test/untagged@stable").Output, oldPseudoVersion)
	if f.upstream.CountRequests("/sumdb/"+fakego.SumDBName+"/tile/") == 0 || !ecosystem.PathExists(filepath.Join(sh.Home, "go/pkg/sumdb", fakego.SumDBName)) {
		t.Error("the go command did not verify against the checksum database")
	}

	// After a warm-up of a new store, the project's graph and code are available without upstream.
	f.Storage = t.TempDir()
	f.Start(fmt.Sprintf("state_dir = %q", t.TempDir()))
	result, err := check.WarmCache(t.Context(), f.NewAPIClient(mirrortest.AdminToken), check.WarmOptions{Ecosystems: builtin.Ecosystems, Paths: []string{sh.Dir}})
	if err != nil || result.Stored != 3 || result.Versions != 3 {
		t.Errorf("warm result = %+v, %v; expected the three required versions", result, err)
	}
	removeFault := f.upstream.InjectFault("/", fake.RespondWithStatus(http.StatusInternalServerError))
	sh.Setenv("GOMODCACHE", t.TempDir())
	sh.MustRun("go", "mod", "download")
	sh.MustRun("go", "mod", "graph")
	removeFault()

	f.AdvanceClock(7 * day)
	texttest.AssertContains(t, sh.MustRun("go", "get", demo+"@latest").Output, "v1.0.0 => v1.2.0")
}

func TestGoCommand_DownloadsToolchain(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("the fake toolchain is a shell script")
	}
	f := newFixture(t, "")
	// The go command requests toolchains from the domain of its checksum database.
	_, domain, _ := strings.Cut(ecosystem.GetHostname(gomod.Protocol.GetDefaultUpstream()), ".")
	for name, age := range map[string]int{"go1.99.0": 30, "go1.99.1": 1} {
		m := fakego.Module{Path: domain + "/toolchain", Version: fmt.Sprintf("v0.0.1-%s.%s-%s", name, runtime.GOOS, runtime.GOARCH), Cached: f.Clock.Now().AddDate(0, 0, -age)}
		m.Files = map[string][]byte{"bin/go": []byte("#!/bin/sh\necho fake " + name + "\n"), "bin/gofmt": nil, "pkg/tool/empty": nil, "lib/empty": nil}
		f.proxy.PublishModule(m)
	}
	sh := f.newGoShell()
	sh.Setenv("GOPROXY", f.URL+"/go")
	sh.Setenv("GOTOOLCHAIN", "go1.99.0")
	texttest.AssertContains(t, sh.MustRun("go", "version").Output, "fake go1.99.0")
	sh.Setenv("GOTOOLCHAIN", "go1.99.1")
	assertCommandFails(t, sh.Run("go", "version"), "held until")
}

func TestSetup_TokenRequiresTLS(t *testing.T) {
	f := newFixture(t, "[rings.ci]")
	f.publishModule(demo, "v1.0.0", 30*day)
	target, _ := url.Parse(f.URL)
	secure := httptest.NewTLSServer(httputil.NewSingleHostReverseProxy(target))
	defer secure.Close()
	sh, token := f.newGoShell(), f.CreateToken("ci", "ci")
	sh.WriteFile("ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw})))
	sh.Setenv("SSL_CERT_FILE", sh.ResolvePath("ca.pem"))
	runSetup := func(serverURL string) (notes string) {
		user := ecosystem.User{Home: sh.Home, Getenv: func(string) string { return "" }, HasExecutable: func(string) bool { return true }}
		plan, err := setup.PlanSetup(ecosystem.NewSet(gomod.New()), user, "", ecosystem.Endpoint{Server: serverURL, Token: token})
		requireNoError(t, err)
		requireNoError(t, plan.ApplyEdits())
		if info, err := os.Stat(plan.Edits[0].Path); err != nil || serverURL == secure.URL && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("the file with the token is missing or readable by others: %v, %v", info, err)
		}
		return strings.Join(plan.Notes, "\n")
	}

	texttest.AssertContains(t, runSetup(f.URL), "no token over plain HTTP", "offing exec")
	if actual := strings.TrimSpace(sh.MustRun("go", "env", "GOPROXY").Output); actual != f.URL+"/go" {
		t.Errorf("GOPROXY = %q, expected only the mirror", actual)
	}
	assertCommandFails(t, sh.Run("go", "get", demo), "401 Unauthorized")

	if notes := runSetup(secure.URL); notes != "" {
		t.Errorf("unexpected notes: %s", notes)
	}
	sh.MustRun("go", "get", demo)
	if result := sh.Run("go", "get", demo+"@v1.9.9"); result.Code == 0 || strings.Contains(result.Output, token) {
		t.Errorf("expected a failure that does not show the token:\n%s", result.Output)
	}
}
