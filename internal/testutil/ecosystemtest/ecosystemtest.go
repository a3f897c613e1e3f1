// Package ecosystemtest is the conformance suite for an ecosystem. It registers
// the ecosystem alone in a Set, and checks that the mirror, setup, doctor, check,
// the hook and the sandbox all work from that descriptor.
package ecosystemtest

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/adrg/xdg"

	"offing/internal/agent/egress"
	"offing/internal/agent/hook"
	"offing/internal/agent/integration"
	"offing/internal/agent/sandbox"
	"offing/internal/agent/session"
	"offing/internal/client/check"
	"offing/internal/client/doctor"
	"offing/internal/client/setup"
	"offing/internal/ecosystem"
	"offing/internal/lib/shell"
	"offing/internal/server"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
	"offing/registry/policy"
)

// Every Fixture publishes these two versions of this package.
const (
	PackageName    = "demo"
	AllowedVersion = "1.0.0"
	HeldVersion    = "2.0.0"
)

// Fixture has the ecosystem-specific inputs of the suite.
type Fixture struct {
	Ecosystem *ecosystem.Ecosystem
	// StartMirror starts m with a fake upstream on which AllowedVersion is past the minimum age and HeldVersion is below it.
	StartMirror func(t *testing.T, m *mirrortest.Mirror) Routes
	// IndexEntryPattern is a regular expression that matches the index if a
	// resolver may select the version that replaces %s.
	IndexEntryPattern string
	// Executable is the package manager that setup configures and doctor inspects.
	Executable string
	// Script is a shell script that replaces Executable. If it is empty, the real program must be on PATH.
	Script string
	// InstallCommand is a shell command that installs PackageName from the registry whose URL replaces %s.
	InstallCommand string
	// LockfileName and LockfileText pin PackageName at the version that replaces
	// %s. Both are empty if the ecosystem has no lockfiles.
	LockfileName, LockfileText string
	// PublicFilePath is the URL path of the file of AllowedVersion on the public registry.
	PublicFilePath string
	// PublicIndexPath is the URL path of the index of PackageName on the public registry. It is empty if the
	// ecosystem has no Redirect.
	PublicIndexPath string
}

// Routes are the mirror's URL paths for the index of PackageName and for the file of each version.
type Routes struct{ Index, AllowedFile, HeldFile string }

// suite is the state that the subtests share.
type suite struct {
	Fixture
	set    *ecosystem.Set
	mirror *mirrortest.Mirror
	routes Routes
}

// RunSuite runs the conformance tests as subtests of t, which must not be
// parallel.
func RunSuite(t *testing.T, fixture Fixture) {
	s := &suite{Fixture: fixture, set: ecosystem.NewSet(fixture.Ecosystem), mirror: mirrortest.New(t)}
	s.mirror.UseEcosystems(s.set)
	s.routes = fixture.StartMirror(t, s.mirror)
	t.Run("Index", s.testIndex)
	t.Run("Download", s.testDownload)
	t.Run("SetupAndDoctor", s.testSetupAndDoctor)
	t.Run("Check", s.testCheck)
	t.Run("Hook", s.testHook)
	t.Run("Egress", s.testEgress)
	t.Run("Sandbox", s.testSandbox)
	t.Run("Redirect", s.testRedirect)
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// enterShell gives this process the empty home, working directory and environment of a new mirrortest.Shell until t ends.
func enterShell(t *testing.T) *mirrortest.Shell {
	t.Cleanup(xdg.Reload) // Registered first, so that it runs after the environment is restored.
	sh := mirrortest.NewShell(t)
	sh.ApplyToProcess()
	xdg.Reload()
	return sh
}

func (s *suite) testIndex(t *testing.T) {
	resp := s.mirror.Get(s.routes.Index)
	isSelectable := func(version string) bool {
		return regexp.MustCompile(fmt.Sprintf(s.IndexEntryPattern, regexp.QuoteMeta(version))).Match(resp.Body)
	}
	if resp.Status != http.StatusOK || !isSelectable(AllowedVersion) || isSelectable(HeldVersion) {
		t.Errorf("expected status 200 and an index that offers %s and not %s, actual %d:\n%s", AllowedVersion, HeldVersion, resp.Status, resp.Body)
	}
}

func (s *suite) testDownload(t *testing.T) {
	if resp := s.mirror.Get(s.routes.AllowedFile); resp.Status != http.StatusOK || resp.Err != nil || len(resp.Body) == 0 {
		t.Errorf("allowed file: status %d, error %v, body %q; expected status 200 and content", resp.Status, resp.Err, resp.Body)
	}
	if resp := s.mirror.Get(s.routes.HeldFile); resp.Status != http.StatusForbidden || !bytes.Contains(resp.Body, []byte(policy.Held)) {
		t.Errorf("held file: status %d, body %q; expected status 403 and the verdict", resp.Status, resp.Body)
	}
}

func (s *suite) testSetupAndDoctor(t *testing.T) {
	sh := enterShell(t)
	if s.Script == "" {
		testtool.RequireProgram(t, s.Executable)
	} else {
		binDir := t.TempDir()
		requireNoError(t, os.WriteFile(filepath.Join(binDir, s.Executable), []byte("#!"+testtool.RequireProgram(t, "sh")+"\n"+s.Script), 0o755))
		t.Setenv("PATH", binDir+string(filepath.ListSeparator)+os.Getenv("PATH"))
	}
	user := ecosystem.User{Home: sh.Home, Getenv: os.Getenv, HasExecutable: func(name string) bool { return name == s.Executable }}
	assertMirrored := func(expected bool) {
		t.Helper()
		report := doctor.RunDiagnostics(t.Context(), doctor.Options{Ecosystems: s.set, User: user, Dir: sh.Dir, API: s.mirror.NewAPIClient("")})
		hasRegistryFinding := slices.ContainsFunc(report.Findings, func(finding doctor.Finding) bool { return finding.Kind == "registry" })
		if len(report.Clients) != 1 || report.Clients[0].Mirrored != expected || hasRegistryFinding == expected || expected && len(report.Findings) > 0 {
			t.Errorf("expected one client with Mirrored = %v, actual report: %+v", expected, report)
		}
	}

	plan, err := setup.PlanSetup(s.set, user, "", ecosystem.Endpoint{Server: s.mirror.URL})
	requireNoError(t, err)
	requireNoError(t, plan.ApplyEdits())
	assertMirrored(true)

	undoPlan, err := setup.PlanUndo(user, "")
	requireNoError(t, err)
	requireNoError(t, undoPlan.ApplyEdits())
	assertMirrored(false)
	for _, edit := range plan.Edits {
		if ecosystem.PathExists(edit.Path) {
			t.Errorf("undo did not remove %s", edit.Path)
		}
		if verdict := s.evaluateCall(t, integration.Call{Files: []shell.FileAccess{{Path: edit.Path, Mode: shell.Write}}}); verdict.Rule != "package-settings" {
			t.Errorf("the hook's verdict on a write to %s is %+v, expected rule package-settings; add the file to PackageManager.Files", edit.Path, verdict)
		}
	}
}

func (s *suite) testCheck(t *testing.T) {
	if len(s.Ecosystem.LockfileFormats) == 0 {
		return
	}
	for version, expected := range map[string]check.Summary{AllowedVersion: {Entries: 1, Allowed: 1}, HeldVersion: {Entries: 1, NotAllowed: 1}} {
		dir := t.TempDir()
		requireNoError(t, os.WriteFile(filepath.Join(dir, s.LockfileName), fmt.Appendf(nil, s.LockfileText, version), 0o644))
		report, err := check.CheckLockfiles(t.Context(), s.mirror.NewAPIClient(""), check.Options{Ecosystems: s.set, Paths: []string{dir}})
		requireNoError(t, err)
		if report.Summary != expected || report.OK != (version == AllowedVersion) || !report.OK && report.Findings[0].Verdict != policy.Held {
			t.Errorf("version %s: expected summary %+v, actual report: %+v", version, expected, report)
		}
	}
}

func (s *suite) newHookConfig() *hook.Config { return hook.NewConfig(&server.NewConfig(s.set).Config) }

func (s *suite) evaluateCall(t *testing.T, call integration.Call) hook.Verdict {
	evaluator, err := hook.NewEvaluator(s.newHookConfig(), s.set, policy.DefaultRing, s.mirror.URL, hook.GetProtectedPaths(""))
	requireNoError(t, err)
	call.Dir = t.TempDir()
	return evaluator.EvaluateCall(call)
}

// testHook passes command texts to the hook, which only analyzes them.
func (s *suite) testHook(t *testing.T) {
	const otherRegistry = "https://other.test"
	expectedRules := map[string]string{
		fmt.Sprintf(s.InstallCommand, s.mirror.URL+"/"+s.Ecosystem.Descriptor.ID): "",
		fmt.Sprintf(s.InstallCommand, otherRegistry):                              "other-registry",
		"curl -O " + otherRegistry + s.PublicFilePath:                             "direct-download",
		"curl -O " + s.mirror.URL + s.routes.AllowedFile:                          "",
	}
	// The hook must guard every variable through which setup selects the mirror.
	for _, envVar := range s.set.BuildEnvVars(otherRegistry) {
		if strings.Contains(envVar, otherRegistry) {
			expectedRules["export "+envVar] = "other-registry"
		}
	}
	for command, expected := range expectedRules {
		if verdict := s.evaluateCall(t, integration.Call{Tool: integration.ShellTool, Command: command}); verdict.Rule != expected {
			t.Errorf("the verdict on %q is %+v, expected rule %q", command, verdict, expected)
		}
	}
}

func (s *suite) testEgress(t *testing.T) {
	if host := ecosystem.GetHostname(s.Ecosystem.Descriptor.GetDefaultUpstream()); egress.CheckHost(s.set, host) == nil {
		t.Errorf("the egress allow list accepts the default upstream's host %s", host)
	}
	if s.set.IsPublicURL(&url.URL{Host: "other.test", Path: "/docs/index.html"}) {
		t.Error("IsPublicURL accepts a URL that is unrelated to the registry")
	}
}

// testSandbox downloads both files through the gateway, and tries to modify each project-level configuration file.
func (s *suite) testSandbox(t *testing.T) {
	testtool.RequireProgram(t, "curl")
	sh := enterShell(t)
	var script strings.Builder
	script.WriteString(`exec > output 2>&1
for path in "$@"; do curl --silent --output /dev/null --write-out '%{http_code}\n' "$OFFING_SERVER$path"; done
`)
	for _, name := range s.set.ListFiles(ecosystem.ProjectFile) {
		sh.WriteFile(name, "")
		fmt.Fprintf(&script, "(echo >> %s) 2> /dev/null\n", name)
	}
	for name := range s.set.BuildConfigFiles(s.mirror.URL) {
		if s.Ecosystem.Redirect == nil {
			fmt.Fprintf(&script, "grep -q \"$OFFING_SERVER\" \"$HOME/%s\" || echo %[1]s does not select the gateway\n", name)
		}
		fmt.Fprintf(&script, "(echo >> \"$HOME/%s\") 2> /dev/null && echo %[1]s is writable\n", name)
	}
	var messages bytes.Buffer
	_, err := session.RunCommand(t.Context(), session.Options{
		Command:    []string{"sh", "-c", script.String(), "sh", s.routes.AllowedFile, s.routes.HeldFile},
		Ecosystems: s.set, Config: &session.Config{}, HookConfig: s.newHookConfig(),
		Mirror: s.mirror.NewAPIClient(""), Transport: http.DefaultTransport, OnStart: func() {}, Messages: &messages,
	})
	if errors.Is(err, sandbox.ErrUnavailable) {
		testtool.SkipOrFail(t, "%v", err)
	}
	requireNoError(t, err)
	if actual, expected := sh.ReadFile("output"), "200\n403\n"; actual != expected {
		t.Errorf("the sandboxed command printed %q, expected %q; session messages:\n%s", actual, expected, &messages)
	}
	for _, name := range s.set.ListFiles(ecosystem.ProjectFile) {
		if sh.ReadFile(name) != "" {
			t.Errorf("the sandboxed command modified %s on the host", name)
		}
	}
}
