package doctor_test

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"offing/internal/ecosystem"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

func (f *fixture) assertSetup(code int, args string, parts ...string) {
	f.t.Helper()
	result := f.runSetup("", strings.Fields(args)...)
	if assertContains(f.t, result.Output, parts...); result.Code != code {
		f.t.Errorf("setup %s exited with %d, expected %d:\n%s", args, result.Code, code, result.Output)
	}
}

func TestSetup_RedirectsOrReportsOtherRegistries(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "", "pnpm", "uv")
	f.runClient("pnpm", "config set registry "+f.npm.URL)
	f.WriteFile(filepath.Join(f.Home, ".config/pnpm/config.yaml"), "registries:\n  default: "+f.npm.URL+"\n")
	f.assertSetup(0, "", "auth.ini", "Verified to use the mirror: pnpm, uv.")

	uvConfig := filepath.Join(f.Home, ".config/uv/uv.toml")
	f.WriteFile(uvConfig, f.ReadFile(uvConfig)+"[[index]]\nurl = \"https://extra.test/simple/\"\n")
	f.WriteFile("package.json", "{}")
	f.WriteFile("pnpm-workspace.yaml", "registry: "+f.npm.URL+"\n")
	f.assertSetup(1, "", "uv: an extra index bypasses the mirror and uses https://extra.test", "pnpm: it gets packages from "+f.npm.URL)
	f.assertSetup(0, "--no-verify")
	f.assertSetup(0, "--project", "pnpm-workspace.yaml", "Verified to use the mirror: pnpm.") // The project does not use uv.
}

func TestSetup_Corepack(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "", "corepack")
	assertDownloadsFromMirror := func() {
		t.Helper()
		f.AdvanceClock(time.Minute) // The mirror remembers for that long that upstream lacks the name.
		previousCount := f.npm.CountRequests("/pnpm")
		if output := f.Run("sh", "-c", "corepack pnpm@9.0.0 --version").Output; f.npm.CountRequests("/pnpm") == previousCount {
			t.Errorf("Corepack did not use the mirror:\n%s", output)
		}
	}
	f.Dir = filepath.Join(f.Home, "app")
	f.WriteFile("package.json", "{}")
	f.assertSetup(0, "", "Verified to use the mirror: corepack.")
	assertDownloadsFromMirror()

	// In a project that pins its package manager, Corepack ignores the file in the home directory.
	f.WriteFile("package.json", `{"packageManager": "pnpm@9.0.0"}`)
	f.assertSetup(0, "", "corepack: it gets packages from the public registry")
	if report, text := f.runDoctor(); len(report.Findings) != 1 || report.Findings[0].Subject != "corepack" {
		t.Errorf("expected a finding for Corepack: %s", text)
	}
	if report, text := f.runDoctor("--fix"); len(report.Findings) > 0 || len(report.Changes) != 1 {
		t.Errorf("expected one change and no findings: %s", text)
	}
	assertDownloadsFromMirror()

	cachedRelease := filepath.Join(f.Home, ".cache/node/corepack/v1/pnpm/9.0.0")
	f.WriteFile(filepath.Join(cachedRelease, ".corepack"), "{}")
	f.OSV.AddRecords(osvtest.NewMalware("MAL-2026-1", "npm", "pnpm", "9.0.0"))
	f.SyncOSV()
	if _, text := f.runDoctor("--fix"); ecosystem.PathExists(cachedRelease) {
		t.Errorf("expected the eviction of %s: %s", cachedRelease, text)
	}
}

func TestSetup_NpmPublishNamesTheFlag(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "", "npm")
	f.assertSetup(0, "--no-verify")
	f.WriteFile("package.json", `{"name": "app", "version": "1.0.0"}`)
	if output := f.Run("sh", "-c", "npm publish").Output; !strings.Contains(output, "select its registry with --registry") || strings.Contains(output, "Unknown") {
		t.Errorf("expected the mirror's advice and no warning:\n%s", output)
	}
}

func TestDoctorFix_RepairsConfiguration(t *testing.T) {
	t.Parallel()
	f := newFixture(t, ringConfig, "pnpm", "uv")
	f.Setenv("OFFING_TOKEN", mirrortest.AdminToken)
	_, text := f.runDoctor("--fix", "--server", f.URL)
	if assertContains(t, text, "the mirror requires a token"); len(findFilesContaining(f.Home, f.URL)) > 0 {
		t.Errorf("doctor wrote files without a token for installs: %s", text)
	}
	f.Setenv("OFFING_TOKEN", "")
	token := f.CreateToken("dev", "devs")
	f.runSetup(token, "--no-verify")

	f.WriteFile(filepath.Join(f.Home, ".npmrc"), "@acme:registry=https://scoped.test/\n")
	f.WriteFile("package.json", "{}")
	f.WriteFile("pyproject.toml", pyprojectText)
	f.WriteFile(".npmrc", "registry=https://other.test/\n")
	if report, text := f.runDoctor("--fix"); len(report.Findings) != 1 || !strings.Contains(report.Findings[0].Problem, "scoped.test") {
		t.Errorf("expected only the private scope to remain: %s", text)
	}
	assertContains(t, f.ReadFile(filepath.Join(f.Home, ".npmrc")), token, "@acme:registry=https://scoped.test/")
	if assertContains(t, f.ReadFile(".npmrc"), "registry="+f.URL); f.ReadFile("pyproject.toml") != pyprojectText {
		t.Error("doctor changed pyproject.toml, although uv already used the mirror")
	}
	f.MustRun(f.offing, "setup", "--undo", "--project")
	assertContains(t, f.ReadFile(".npmrc"), "registry=https://other.test/")
}
