package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

const day = 24 * time.Hour

// newRolloutMirror starts a mirror in report mode. In each ecosystem, every version of "legacy" that satisfies ^1.0.0 is
// vulnerable, the highest version of "recent" is held, and "unfixed" is vulnerable in every version.
func newRolloutMirror(t *testing.T) (m *mirrortest.Mirror, npmUpstreamURL string) {
	m = mirrortest.New(t)
	npm, pypi, crates := fakenpm.New(), fakepypi.New(), fakecrates.New()
	for _, release := range []struct {
		name, version string
		age           time.Duration
	}{{"legacy", "1.0.0", 90 * day}, {"legacy", "2.0.0", 60 * day}, {"recent", "1.0.0", 60 * day}, {"recent", "1.1.0", 2 * day}, {"unfixed", "1.0.0", 60 * day}} {
		published := m.Clock.Now().Add(-release.age)
		npm.PublishReleases(fakenpm.Release{Name: release.name, Version: release.version, Published: published})
		pypi.PublishFile(fakepypi.File{Project: release.name, Version: release.version, Published: published})
		crates.PublishCrate(fakecrates.Crate{Name: release.name, Version: release.version, Published: published})
	}
	for i, ecosystem := range []string{"npm", "PyPI", "crates.io"} {
		m.OSV.AddRecords(
			osvtest.NewVulnerability(fmt.Sprint("GHSA-legacy-", i), ecosystem, "legacy", "0", "2.0.0", "HIGH"),
			osvtest.NewVulnerability(fmt.Sprint("GHSA-unfixed-", i), ecosystem, "unfixed", "0", "", "HIGH"))
	}
	npmUpstreamURL = m.AddUpstream("npm", npm, "/").URL
	m.AddUpstream("pypi", pypi, "/simple/")
	m.AddUpstream("crates", crates, "/index/")
	m.Start("mode = 'report'\nanonymous = 'default'")
	return m, npmUpstreamURL
}

// newRolloutProject returns a project with empty client caches, and with the lockfiles of source unless that is nil.
func newRolloutProject(t *testing.T, m *mirrortest.Mirror, source *mirrortest.Shell) *mirrortest.Shell {
	sh := mirrortest.NewShell(t)
	sh.Setenv("OFFING_SERVER", m.URL)
	sh.Setenv("UV_DEFAULT_INDEX", m.URL+"/pypi/simple/")
	sh.Setenv("UV_PYTHON_DOWNLOADS", "never")
	sh.WriteFile(".npmrc", "registry="+m.URL+"/npm/\nomit-lockfile-registry-resolved=true\naudit=false\nupdate-notifier=false\n")
	sh.WriteFile(".cargo/config.toml", "source.crates-io.replace-with = 'offing'\nregistries.offing.index = 'sparse+"+m.URL+"/crates/'\n")
	sh.WriteFile("package.json", `{"name":"app","version":"1.0.0","dependencies":{"legacy":"^1.0.0","recent":"^1.1.0","unfixed":"^1.0.0"}}`)
	sh.WriteFile("pyproject.toml", "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.9'\ndependencies = ['legacy<2', 'recent>=1.1', 'unfixed']\n")
	sh.WriteFile("Cargo.toml", "[package]\nname = 'app'\nedition = '2024'\n[dependencies]\nlegacy = '1'\nrecent = '1.1'\nunfixed = '1'\n")
	sh.WriteFile("src/lib.rs", "")
	for _, name := range lockfileNames {
		if source != nil {
			sh.WriteFile(name, source.ReadFile(name))
		}
	}
	return sh
}

var lockfileNames = []string{"package-lock.json", "pnpm-lock.yaml", "uv.lock", "Cargo.lock"}

// TestRollout_ReportAdoptEnforce follows docs/rollout.md.
func TestRollout_ReportAdoptEnforce(t *testing.T) {
	t.Parallel()
	m, npmUpstreamURL := newRolloutMirror(t)
	offing, project := mirrortest.GetBinary(t), newRolloutProject(t, m, nil)
	project.MustRun("pnpm", "install", "--lockfile-only")
	project.MustRun("npm", "install")
	project.MustRun("uv", "sync")
	project.MustRun("cargo", "fetch")

	project.Setenv("OFFING_TOKEN", mirrortest.AdminToken)
	assertResult(t, project.Run(offing, "log", "--waived"), 0, "npm:recent", "pypi:legacy", "crates:unfixed")
	assertResult(t, project.Run(offing, "check", "--adopt", "--reason", "in use before the rollout", "--for", "30d"), 0, "Adopted 9 entries")
	if err := m.ReloadConfig("mode = 'enforce'\nosv.grace = '7d'"); err != nil {
		t.Fatal(err)
	}

	checkout := newRolloutProject(t, m, project)
	assertResult(t, checkout.Run(offing, "check"), 0, "0 not allowed")
	checkout.MustRun("npm", "ci")
	checkout.MustRun("uv", "sync", "--locked")
	checkout.MustRun("cargo", "fetch", "--locked")
	outdated := checkout.Run("npm", "outdated", "--json")
	assertResult(t, outdated, 1, `"legacy"`, `"latest": "2.0.0"`)
	assertResult(t, checkout.Run("npm", "outdated", "--json", "--registry", npmUpstreamURL), 1, outdated.Output)
	checkout.MustRun("npm", "update")
	checkout.MustRun("uv", "sync", "--upgrade")
	checkout.MustRun("cargo", "update")
	for _, name := range []string{"uv.lock", "Cargo.lock"} {
		if checkout.ReadFile(name) != project.ReadFile(name) {
			t.Errorf("the update changed %s, although upstream has no other version in range:\n%s", name, checkout.ReadFile(name))
		}
	}
	assertResult(t, mirrortest.Result{Output: checkout.ReadFile("node_modules/recent/index.js")}, 0, "recent@1.1.0")

	if err := os.RemoveAll(checkout.ResolvePath("node_modules")); err != nil {
		t.Fatal(err)
	}
	checkout.MustRun("pnpm", "install", "--frozen-lockfile")
	outdated = checkout.Run("pnpm", "outdated", "--format", "json")
	if assertResult(t, outdated, 1, `"legacy"`, `"latest": "2.0.0"`); strings.Contains(outdated.Output, `"recent"`) {
		t.Errorf("pnpm reports an adopted version as outdated:\n%s", outdated.Output)
	}
}
