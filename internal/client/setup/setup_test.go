package setup_test

import (
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"offing/internal/ecosystem"
	"offing/internal/testutil/builtin"

	"github.com/google/go-cmp/cmp"

	"offing/internal/client/setup"
	"offing/internal/testutil/testtool"
)

var (
	anonymousEndpoint = ecosystem.Endpoint{Server: "http://mirror.test:7447/tools"}
	tokenEndpoint     = ecosystem.Endpoint{Server: anonymousEndpoint.Server, Token: "offing_first"}
)

// fixture is a user with a temporary home directory and every package manager installed.
type fixture struct {
	ecosystem.User
	t *testing.T
}

func newFixture(t *testing.T, files map[string]string) fixture {
	if runtime.GOOS == "windows" {
		t.Skip("the test uses Unix paths and file modes")
	}
	f := fixture{ecosystem.User{Home: t.TempDir(), Getenv: func(string) string { return "" }, HasExecutable: func(string) bool { return true }}, t}
	for name, text := range files {
		f.writeFile(name, text)
	}
	return f
}

func (f fixture) assertNoError(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f fixture) getPath(name string) string { return filepath.Join(f.Home, name) }

func (f fixture) writeFile(name, text string) {
	f.assertNoError(os.MkdirAll(filepath.Dir(f.getPath(name)), 0o755))
	f.assertNoError(os.WriteFile(f.getPath(name), []byte(text), 0o644))
}

func (f fixture) readFile(name string) string {
	data, _ := os.ReadFile(f.getPath(name))
	return string(data)
}

// snapshotFiles returns the mode and content of every path in the home directory.
func (f fixture) snapshotFiles() map[string]string {
	all := map[string]string{}
	f.assertNoError(filepath.Walk(f.Home, func(path string, info fs.FileInfo, err error) error {
		name, _ := filepath.Rel(f.Home, path)
		all[name] = info.Mode().String() + " " + f.readFile(name)
		return err
	}))
	return all
}

func (f fixture) assertSnapshot(expected map[string]string) {
	f.t.Helper()
	if diff := cmp.Diff(expected, f.snapshotFiles()); diff != "" {
		f.t.Error(diff)
	}
}

func (f fixture) applyPlan(plan *setup.Plan, err error) {
	f.t.Helper()
	f.assertNoError(err)
	f.assertNoError(plan.ApplyEdits())
}

func (f fixture) assertFileContent(name, text string) {
	f.t.Helper()
	if actual := f.readFile(name); actual != text {
		f.t.Errorf("%s is %q, expected %q", name, actual, text)
	}
}

var existingConfigs = map[string]string{
	".npmrc":               "\ufeff; user comment\r\nregistry=https://old.test/\r\n//old.test/:_authToken=hunter2",
	".yarnrc.yml":          "npmAuthToken: hunter2\nunsafeHttpWhitelist: [a.test]\n",
	".bunfig.toml":         "[install]\nregistry = { url = 'https://old.test/', token = 'hunter2' } # user comment\n",
	".config/pip/pip.conf": "[global]\nindex_url: https://me:hunter2@old.test/\ntrusted-host = a.test\n",
	".config/uv/uv.toml":   "[[index]]\nurl = 'https://old.test/'\ndefault = true\n",
	".cargo/config":        "source.crates-io.replace-with = 'old'\n",
}

func TestUndo_RestoresOriginalFiles(t *testing.T) {
	for _, files := range []map[string]string{nil, existingConfigs} {
		f := newFixture(t, files)
		before := f.snapshotFiles()
		for _, endpoint := range []ecosystem.Endpoint{anonymousEndpoint, tokenEndpoint, {Server: "https://other.test", Token: "offing_second"}} {
			f.applyPlan(setup.PlanSetup(builtin.Ecosystems, f.User, "", endpoint))
			afterFirstRun := f.snapshotFiles()
			f.applyPlan(setup.PlanSetup(builtin.Ecosystems, f.User, "", endpoint))
			f.assertSnapshot(afterFirstRun)
		}
		for name, text := range f.snapshotFiles() {
			if strings.Contains(text, "mirror.test") || strings.Contains(text, tokenEndpoint.Token) {
				t.Errorf("%s still refers to the first mirror: %s", name, text)
			}
			if strings.Contains(text, "offing_second") && !strings.HasPrefix(text, "-rw------- ") {
				t.Errorf("%s contains the token and is readable by other users", name)
			}
		}
		f.applyPlan(setup.PlanUndo(f.User, ""))
		f.assertSnapshot(before)
	}
}

func TestUndo_PreservesLaterChanges(t *testing.T) {
	for _, runs := range []int{0, 1} {
		f := newFixture(t, map[string]string{".npmrc": "registry=https://old.test/\n"})
		f.applyPlan(setup.PlanSetup(builtin.Ecosystems, f.User, "", tokenEndpoint))
		f.writeFile(".npmrc", f.readFile(".npmrc")+"fund=false\n")
		f.writeFile(".cargo/config.toml", f.readFile(".cargo/config.toml")+"\n[build]\njobs = 2\n")
		f.writeFile(".yarnrc.yml", "# user comment\n"+f.readFile(".yarnrc.yml"))
		f.writeFile(".config/uv/uv.toml", "offline = true\n\n"+f.readFile(".config/uv/uv.toml"))
		for range runs {
			f.applyPlan(setup.PlanSetup(builtin.Ecosystems, f.User, "", tokenEndpoint))
		}
		f.writeFile(".yarnrc", "registry \"https://user.test/\"\n")
		f.assertNoError(os.Remove(f.getPath(".bunfig.toml")))
		f.applyPlan(setup.PlanUndo(f.User, ""))
		f.assertFileContent(".npmrc", "registry=https://old.test/\nfund=false\n")
		f.assertFileContent(".cargo/config.toml", "[build]\njobs = 2\n")
		f.assertFileContent(".yarnrc.yml", "# user comment\n")
		f.assertFileContent(".config/uv/uv.toml", "offline = true\n")
		f.assertFileContent(".yarnrc", "registry \"https://user.test/\"\n")
	}
}

func TestUndo_ProjectAndUserScopesAreIndependent(t *testing.T) {
	f := newFixture(t, map[string]string{"app/package.json": "{}", "app/Cargo.toml": "", "app/pyproject.toml": "[tool.poetry]\n", "app/uv.lock": "", "app/bun.lock": ""})
	before := f.snapshotFiles()
	f.applyPlan(setup.PlanSetup(builtin.Ecosystems, f.User, "", tokenEndpoint))
	f.applyPlan(setup.PlanSetup(builtin.Ecosystems, f.User, f.getPath("app"), tokenEndpoint))
	f.applyPlan(setup.PlanUndo(f.User, ""))
	f.assertFileContent(".npmrc", "//mirror.test:7447/tools/npm/:_authToken=offing_first\n//mirror.test:7447/tools/npm/:always-auth=true\n")
	for name, text := range f.snapshotFiles() {
		if strings.HasPrefix(name, "app") && strings.Contains(text, tokenEndpoint.Token) {
			t.Errorf("project file %s contains the token", name)
		}
	}
	if saved, err := setup.LoadSavedEndpoint(f.Home, f.getPath("app/src")); err != nil || saved != tokenEndpoint || len(setup.ListWatchedFiles(f.Home)) > 0 {
		t.Errorf("LoadSavedEndpoint = %v, %v; ListWatchedFiles = %v", saved, err, setup.ListWatchedFiles(f.Home))
	}
	f.applyPlan(setup.PlanUndo(f.User, f.getPath("app")))
	f.assertSnapshot(before)
}

func TestFormatDiff_MasksSecrets(t *testing.T) {
	f := newFixture(t, existingConfigs)
	plan, err := setup.PlanSetup(builtin.Ecosystems, f.User, "", tokenEndpoint)
	f.assertNoError(err)
	for _, edit := range plan.Edits {
		if diff := plan.FormatDiff(edit); !strings.Contains(diff, "\n+") || strings.Contains(diff, "hunter2") || strings.Contains(diff, tokenEndpoint.Token) {
			t.Error(diff)
		}
	}
}

func TestPlanSetup_ErrorChangesNoFile(t *testing.T) {
	f := newFixture(t, map[string]string{".cargo/config.toml": "[build\n", "empty/a": "", "app/package.json": "{}", "package.json": "{}"})
	f.assertNoError(os.Symlink("../.npmrc", f.getPath("app/.npmrc")))
	before := f.snapshotFiles()
	for project, reason := range map[string]string{"": "config.toml: line 1", f.Home: "your home", f.getPath("empty"): "no package.json", f.getPath("app"): "outside the project"} {
		if _, err := setup.PlanSetup(builtin.Ecosystems, f.User, project, tokenEndpoint); err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("error is %v, expected it to contain %q", err, reason)
		}
	}
	f.assertSnapshot(before)
}

func TestPlanSetup_SymlinkToGitTrackedFile(t *testing.T) {
	f := newFixture(t, map[string]string{"dotfiles/npmrc": "fund=false\n"})
	f.assertNoError(os.Symlink("dotfiles/npmrc", f.getPath(".npmrc")))
	for _, args := range [][]string{{"init"}, {"add", "npmrc"}} {
		git := exec.Command(testtool.RequireProgram(t, "git"), args...)
		git.Dir, git.Env = f.getPath("dotfiles"), []string{"HOME=" + f.Home}
		f.assertNoError(git.Run())
	}
	if _, err := setup.PlanSetup(builtin.Ecosystems, f.User, "", tokenEndpoint); err == nil || !strings.Contains(err.Error(), "git tracks it") {
		t.Errorf("error is %v, expected a rejection of the tracked file", err)
	}
	f.applyPlan(setup.PlanSetup(builtin.Ecosystems, f.User, "", anonymousEndpoint))
	f.assertFileContent("dotfiles/npmrc", "fund=false\nregistry=http://mirror.test:7447/tools/npm/\nomit-lockfile-registry-resolved=true\n//mirror.test:7447/tools/npm/:_authToken=anonymous\n")
}

func TestDetectDrift_RestoresChangedSettings(t *testing.T) {
	f := newFixture(t, nil)
	assertDriftCount := func(files int) []setup.DriftedFile {
		t.Helper()
		changes, err := setup.DetectDrift(f.Home)
		if f.assertNoError(err); len(changes) != files {
			t.Fatalf("DetectDrift = %v, expected %d files", changes, files)
		}
		return changes
	}
	assertDriftCount(0)
	f.applyPlan(setup.PlanSetup(builtin.Ecosystems, f.User, "", tokenEndpoint))
	assertDriftCount(0)
	npmrc := f.readFile(".npmrc")
	f.writeFile(".npmrc", npmrc+"# later\nregistry=https://other.test/\n")
	f.assertNoError(os.Remove(f.getPath(".cargo/credentials.toml")))
	changes := assertDriftCount(2)
	for _, change := range changes {
		f.assertNoError(change.RestoreSettings())
	}
	assertDriftCount(0)
	f.assertFileContent(".npmrc", npmrc+"# later\nregistry="+tokenEndpoint.BuildURL("npm/")+"\n")
	if actual := f.snapshotFiles()[".cargo/credentials.toml"]; !strings.HasPrefix(actual, "-rw------- [registries.offing]") {
		t.Errorf("restored credentials file is %q, expected mode 0600 and the registry table", actual)
	}
	for _, path := range setup.ListWatchedFiles(f.Home) {
		if !builtin.Ecosystems.IsConfigFile(path) {
			t.Errorf("IsConfigFile(%q) = false for a file that setup wrote", path)
		}
	}

	f.applyPlan(setup.PlanUndo(f.User, ""))
	afterUndo := f.snapshotFiles()
	f.assertNoError(changes[0].RestoreSettings())
	assertDriftCount(0)
	f.assertSnapshot(afterUndo)
}

func TestIsConfigFile_PathVariants(t *testing.T) {
	t.Setenv("CARGO_HOME", "/opt/rust")
	for path, expected := range map[string]bool{
		".npmrc": true, `C:\Users\a\AppData\Roaming\pip\PIP.INI`: true, "a/.cargo/../.cargo/config.toml": true, "/opt/rust/config.toml": true,
		"config.toml": false, "pyproject.toml": false, "notes.npmrc": false, "": false,
	} {
		if builtin.Ecosystems.IsConfigFile(path) != expected {
			t.Errorf("IsConfigFile(%q): expected %v", path, expected)
		}
	}
	if !setup.IsJournalFile("/home/a/.local/state/offing/Setup.json") || setup.IsJournalFile("/home/a/setup.json") {
		t.Error("IsJournalFile must match the journal's path suffix and nothing else")
	}
}

func TestPlanSetup_BrewCurlrcPrintsDenialReason(t *testing.T) {
	f := newFixture(t, nil)
	f.applyPlan(setup.PlanSetup(builtin.Ecosystems, f.User, "", anonymousEndpoint))
	curlrc := f.getPath(".homebrew/offing.curlrc")
	f.assertFileContent(".homebrew/brew.env", "HOMEBREW_API_DOMAIN="+anonymousEndpoint.Server+"/brew/api\nHOMEBREW_ARTIFACT_DOMAIN="+anonymousEndpoint.Server+"/brew\n"+
		"HOMEBREW_ARTIFACT_DOMAIN_NO_FALLBACK=1\nHOMEBREW_CURLRC="+curlrc+"\n")
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Reason", "held until Friday")
		w.WriteHeader(http.StatusForbidden)
	}))
	defer server.Close()
	out, _ := exec.Command(testtool.RequireProgram(t, "curl"), "--disable", "--config", curlrc, "--noproxy", "*", "--silent", "--fail", server.URL).CombinedOutput()
	if string(out) != "held until Friday\n" {
		t.Errorf("curl printed %q", out)
	}
}

func TestPlanSetup_UpdatesHigherPrecedenceSettings(t *testing.T) {
	f := newFixture(t, map[string]string{
		".bunfig.toml":         "[install.registry]\nurl = 'https://old.test/' # user comment\npassword = 'hunter2'\n",
		".config/pip/pip.conf": "[global]\ntrusted-host = mirror.test:7447\nindex-url = x\n[install]\nindex_url = https://old.test/\n",
	})
	before := f.snapshotFiles()
	f.applyPlan(setup.PlanSetup(builtin.Ecosystems, f.User, "", tokenEndpoint))
	f.assertFileContent(".bunfig.toml", "[install.registry]\nurl = \""+anonymousEndpoint.BuildURL("npm/")+"\" # user comment\npassword = \"\"\ntoken = \"offing_first\"\n")
	f.applyPlan(setup.PlanSetup(builtin.Ecosystems, f.User, "", anonymousEndpoint))
	f.assertFileContent(".config/pip/pip.conf", "[global]\ntrusted-host = mirror.test:7447\nindex-url = "+anonymousEndpoint.BuildURL("pypi/simple/")+"\n[install]\nindex_url = "+anonymousEndpoint.BuildURL("pypi/simple/")+"\n")
	if strings.Contains(f.readFile(".bunfig.toml"), tokenEndpoint.Token) {
		t.Error(".bunfig.toml keeps the token after setup without a token")
	}
	f.applyPlan(setup.PlanUndo(f.User, ""))
	f.assertSnapshot(before)
}

func TestPlanSetup_RejectsUnscopedCredentials(t *testing.T) {
	f := newFixture(t, map[string]string{".npmrc": "registry=https://old.test/\n_authToken = hunter2\n", "app/package.json": "{}"})
	for _, project := range []string{"", f.getPath("app")} {
		if _, err := setup.PlanSetup(builtin.Ecosystems, f.User, project, anonymousEndpoint); err == nil || !strings.Contains(err.Error(), "without a registry prefix") || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("project %q: %v", project, err)
		}
	}
}
