package pypi_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/testtool"
	"offing/registry/policy"
)

// clientFixture is a shell whose client uses a mirror. The project demo has an allowed version 1.0, a malicious 1.5 and
// a held 2.0. Each depends on the project base, which is published as an sdist for pip.
type clientFixture struct {
	*fixture
	*mirrortest.Shell
	indexURL string
}

func newClientFixture(t *testing.T, client string) *clientFixture {
	testtool.RequireProgram(t, client)
	f := &clientFixture{fixture: newFixture(t), Shell: mirrortest.NewShell(t)}
	f.indexURL = f.URL + "/pypi/simple/"
	for version, age := range map[string]time.Duration{"1.0": 60 * day, "1.5": 30 * day, "2.0": time.Hour} {
		f.index.PublishFile(fakepypi.File{Project: "demo", Version: version, Published: f.Clock.Now().Add(-age), Requires: []string{"base"}, RequiresPython: ">=3.8"})
	}
	f.index.PublishFile(fakepypi.File{Project: "base", Version: "0.1", Published: f.Clock.Now().Add(-90 * day), Sdist: client == "pip"})
	f.OSV.AddRecords(osvtest.NewMalware("MAL-2026-1", "PyPI", "demo", "1.5"))
	f.SyncOSV()
	return f
}

// denialReasons maps each hidden version to a substring of its denial.
var denialReasons = map[string]string{"1.5": "MAL-2026-1", "2.0": "held until"}

func (f *clientFixture) assertCommandFails(result mirrortest.Result, parts ...string) {
	f.t.Helper()
	if result.Code == 0 {
		f.t.Errorf("the command succeeded, expected a failure:\n%s", result.Output)
	}
	assertContains(f.t, result.Output, parts...)
}

// writePyproject writes a pyproject.toml with one dependency, followed by extraTOML.
func (f *clientFixture) writePyproject(requirement, extraTOML string) {
	f.WriteFile("pyproject.toml", fmt.Sprintf("[project]\nname = \"app\"\nversion = \"1\"\nrequires-python = \">=3.9\"\ndependencies = [%q]\n%s", requirement, extraTOML))
}

func TestPip_InstallsOnlyAllowedVersions(t *testing.T) {
	f := newClientFixture(t, "pip")
	f.Setenv("PIP_INDEX_URL", f.indexURL)
	install := func(args ...string) []string {
		return append([]string{"install", "--no-cache-dir", "--disable-pip-version-check", "--upgrade", "--target", "site"}, args...)
	}
	assertContains(t, f.MustRun("pip", install("demo")...).Output, "Successfully installed base-0.1 demo-1.0")
	for version, reason := range denialReasons {
		f.assertCommandFails(f.Run("pip", install("demo=="+version)...), "No matching distribution found for demo=="+version, "(from versions: 1.0)")
		f.WriteFile("locked.txt", "demo @ "+f.URL+files+"demo-"+version+"-py3-none-any.whl\n")
		f.assertCommandFails(f.Run("pip", install("-r", "locked.txt")...), "403", reason, "security@acme.test")
	}
	f.refreshAfter(7 * day)
	assertContains(t, f.MustRun("pip", install("--no-deps", "demo")...).Output, "Successfully installed demo-2.0")
}

func TestPip_CannotInstallLocalVersionOfDeniedVersion(t *testing.T) {
	f := newClientFixture(t, "pip")
	for _, version := range []string{"2.12.0+cpu", "2.13.0+cpu"} {
		f.publishWheel(version, 30*day)
	}
	record := osvtest.NewVulnerability("PYSEC-1", "PyPI", "demo", "2.12.0", "", "HIGH")
	record.Affected[0].Ranges[0].Events = append(record.Affected[0].Ranges[0].Events, osvtest.Event{LastAffected: "2.12.0"})
	f.OSV.AddRecords(record)
	f.SyncOSV()
	target := policy.Target{Ecosystem: "pypi", Name: "demo", Range: "2.13.0"}
	if _, err := f.NewAPIClient(mirrortest.AdminToken).CreateBlock(t.Context(), api.NewBlock{Targets: []policy.Target{target}, Reason: "bad"}); err != nil {
		t.Fatal(err)
	}
	f.assertCommandFails(f.Run("pip", "download", "--disable-pip-version-check", "--index-url", f.indexURL, "demo>=2.12"), "(from versions: 1.0)")
	assertContains(t, string(f.assertStatus(403, files+"demo-2.12.0+cpu-py3-none-any.whl").Body), "PYSEC-1")
	assertContains(t, string(f.assertStatus(403, files+"demo-2.13.0+cpu-py3-none-any.whl").Body), "blocked")
}

func TestUV_InstallsOnlyAllowedVersions(t *testing.T) {
	f := newClientFixture(t, "uv")
	f.Setenv("UV_NO_CACHE", "1")
	f.Setenv("UV_PYTHON", testtool.RequireProgram(t, "python3"))
	f.Setenv("UV_DEFAULT_INDEX", f.indexURL)
	f.writePyproject("demo", "")
	locking := f.MustRun("uv", "lock", "--exclude-newer", f.Clock.Now().Format(time.RFC3339)).Output
	if strings.Contains(locking, "warning") {
		t.Errorf("uv printed a warning:\n%s", locking)
	}
	assertContains(t, f.ReadFile("uv.lock"), f.URL+files+"demo-1.0-py3-none-any.whl", `upload-time = "`+f.Clock.Now().Add(-60*day).Format(time.RFC3339))
	assertContains(t, f.MustRun("uv", "sync", "--frozen").Output, "+ demo==1.0")

	for version, reason := range denialReasons {
		f.writePyproject("demo=="+version, "")
		f.assertCommandFails(f.Run("uv", "lock"), "no version of demo=="+version)

		// Lock against upstream and rewrite the URLs, to simulate a lockfile from a mirror with a less strict policy.
		f.MustRun("uv", "lock", "--default-index", f.upstream.URL+"/simple/")
		lock := f.ReadFile("uv.lock")
		for field := range strings.SplitSeq(lock, `"`) {
			if strings.HasSuffix(field, ".whl") {
				project, _, _ := strings.Cut(filepath.Base(field), "-")
				lock = strings.ReplaceAll(lock, field, f.URL+"/pypi/files/"+project+"/"+filepath.Base(field))
			}
		}
		f.WriteFile("uv.lock", strings.ReplaceAll(lock, f.upstream.URL, f.URL+"/pypi"))
		f.assertCommandFails(f.Run("uv", "sync", "--frozen"), "403", reason, "security@acme.test")
		if err := os.Remove(f.ResolvePath("uv.lock")); err != nil {
			t.Fatal(err)
		}
	}
	f.refreshAfter(7 * day)
	f.writePyproject("demo", "")
	assertContains(t, f.MustRun("uv", "sync").Output, "+ demo==2.0")
}

// Without a .metadata file, uv sends HEAD, and then either range requests or a plain GET.
func TestUV_ReadsMetadataFromColdAndStoredWheel(t *testing.T) {
	f := newClientFixture(t, "uv")
	f.index.PublishFile(fakepypi.File{Project: "plain", Version: "1.0", Published: f.Clock.Now().Add(-30 * day), Requires: []string{"base"}, NoMetadata: true})
	f.WriteFile("requirements.in", "plain\n")
	for range 2 {
		result := f.MustRun("uv", "pip", "compile", "--no-cache", "--python", testtool.RequireProgram(t, "python3"), "--default-index", f.indexURL, "requirements.in")
		assertContains(t, result.Output, "plain==1.0", "base==0.1")
	}
}

func TestPoetry_InstallsOnlyAllowedVersions(t *testing.T) {
	f := newClientFixture(t, "poetry")
	f.Setenv("POETRY_KEYRING_ENABLED", "false")
	// Create the virtual environment in advance, because Poetry takes seconds to do so.
	f.MustRun("python3", "-m", "venv", "--without-pip", ".venv")
	source := func(index string) string {
		return fmt.Sprintf("[tool.poetry]\npackage-mode = false\n[[tool.poetry.source]]\nname = \"mirror\"\nurl = %q\n", index)
	}
	f.writePyproject("demo==2.0", source(f.indexURL))
	f.assertCommandFails(f.Run("poetry", "lock", "--no-cache"), "doesn't match any versions")
	f.writePyproject("demo", source(f.indexURL))
	assertContains(t, f.MustRun("poetry", "install", "--no-cache").Output, "Installing demo (1.0)")

	lock := f.ReadFile("poetry.lock")
	for version := range denialReasons {
		f.WriteFile("poetry.lock", strings.NewReplacer(`version = "1.0"`, `version = "`+version+`"`, "demo-1.0", "demo-"+version).Replace(lock))
		f.assertCommandFails(f.Run("poetry", "install", "--no-cache"), "Unable to find installation candidates for demo ("+version+")")
	}
	f.refreshAfter(7 * day)
	assertContains(t, f.MustRun("poetry", "update", "--no-cache").Output, "Updating demo (1.0 -> 2.0)")
}
