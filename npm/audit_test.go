package npm_test

import (
	"net/http"
	"slices"
	"testing"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
)

func TestPnpm_Audit(t *testing.T) {
	t.Parallel()
	f := startWithPackage(t, "lib", "")
	f.registry.AddAdvisory("lib", fakenpm.Advisory{ID: 1, URL: "https://advisories.test/GHSA-1", Title: "Prototype pollution", Severity: "high", VulnerableVersions: "<1.0.1"})
	sh := f.newProject(`"lib":"^1.0.0"`)
	sh.MustRun("pnpm", "install", "--lockfile-only")
	assertCommandFails(t, sh.Run("pnpm", "audit"), "Prototype pollution")
}

func TestTreeAudit_TranslatesToBulkAudit(t *testing.T) {
	t.Parallel()
	f := startWithPackage(t, "lib", "")
	f.registry.AddAdvisory("lib", fakenpm.Advisory{ID: 1, URL: "https://advisories.test/GHSA-1", Severity: "high", VulnerableVersions: ">=1.0.0 <1.0.1"})
	f.registry.AddAdvisory("lib", fakenpm.Advisory{ID: 2, Severity: "low", VulnerableVersions: "<0.5.0"})
	// The tree has the form that pnpm 10 sends: each child of the root is a project.
	tree := []byte(`{"dependencies":{"packages__secret":{"version":"1.0.0","dependencies":{"empty":null,
		"lib":{"version":"2.0.0","integrity":"x"},"parent":{"version":"1.0.0","dependencies":{"lib":{"version":"1.0.0"}}}}}}}`)
	const path = "/npm/-/npm/v1/security/audits"
	for _, route := range []string{path, path + "/quick"} {
		assertResponse(t, f.sendRequest("POST", route, tree), http.StatusOK, `"module_name":"lib"`, `"github_advisory_id":"GHSA-1"`, `"patched_versions":">=1.0.1"`,
			`"findings":[{"version":"1.0.0","paths":["packages__secret>parent>lib"]}]`, `"high":1,"info":0,"low":0`)
	}
	if names := f.registry.GetAuditedNames(); slices.Contains(names, "packages__secret") {
		t.Errorf("upstream received the name of a project: %q", names)
	}
	assertResponse(t, f.sendRequest("POST", path, []byte(`{"dependencies":[]}`)), http.StatusBadRequest, "a tree of")
	f.upstream.InjectFault("/-/npm/v1/security", fake.RespondWithStatus(http.StatusNotFound))
	assertResponse(t, f.sendRequest("POST", path, tree), http.StatusBadGateway)
}
