package inspect

import (
	"errors"
	"net/http"
	"strings"
	"testing"

	"offing/internal/api"
	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/osvtest"
	"offing/registry"
	"offing/registry/policy"
)

// requireDiff returns the diff of spec, or nil after the expected error status.
func (f *fixture) requireDiff(client *api.Client, spec string, request registry.DiffRequest, expectedStatus int) *registry.ReleaseDiff {
	f.t.Helper()
	request.Spec = f.parseSpec(spec)
	diff, err := client.DiffRelease(f.t.Context(), request)
	if apiErr, ok := errors.AsType[*api.Error](err); ok && apiErr.Status == expectedStatus {
		return nil
	} else if err != nil || expectedStatus != http.StatusOK {
		f.t.Fatalf("diff of %s: got %v, expected status %d", spec, err, expectedStatus)
	}
	return diff
}

func TestDiff_OnlyApproverReadsRefusedCode(t *testing.T) {
	f := startFixture(t, "")
	f.publishFiles("lib@0.9.0", 300, nil, release{})
	f.publishFiles("lib@1.0.0", 200, files{"old.js": "vulnerable"}, release{})
	f.publishFiles("lib@1.0.1", 100, nil, release{})
	f.publishFiles("lib@1.0.2", 20, obfuscatedCode, release{})
	f.publishFiles("lib@1.0.3", 1, files{"new.js": "held"}, release{})
	f.publishFiles("lib@1.0.4", 1, nil, release{})
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-1", "npm", "lib", "1.0.0", "1.0.1", "HIGH"), osvtest.NewMalware("MAL-1", "npm", "lib", "1.0.4"))
	f.SyncOSV()
	anonymous := f.NewAPIClient("")

	// The first request for 1.0.2 finds it allowed until the archive has been inspected.
	for _, spec := range []string{"npm:lib@1.0.2", "npm:lib@1.0.3", "npm:lib@1.0.0"} {
		f.requireDiff(anonymous, spec, registry.DiffRequest{}, http.StatusForbidden)
	}
	f.requireDiff(anonymous, "npm:lib@1.0.1", registry.DiffRequest{BaselineVersion: "1.0.3"}, http.StatusForbidden)
	if diff := f.requireDiff(anonymous, "npm:lib@1.0.1", registry.DiffRequest{}, http.StatusOK); diff.BaselineVersion != "0.9.0" || len(diff.Warnings) != 1 || len(diff.Changes) != 1 {
		t.Errorf("expected a comparison that skips the vulnerable version, got %+v", diff)
	}

	diff := f.requireDiff(f.admin, "npm:lib@1.0.2", registry.DiffRequest{}, http.StatusOK)
	if diff.Verdict != policy.Suspicious || len(diff.Signals) != 1 || diff.Signals[0].File != "index.js" || diff.Signals[0].Line != 2 || !strings.Contains(diff.Changes[1].Patch, "+var _0x3f2a") {
		t.Errorf("got %+v for the suspicious release", diff)
	}
	diff = f.requireDiff(f.admin, "npm:lib@1.0.3", registry.DiffRequest{PathPattern: "*.js"}, http.StatusOK)
	if diff.Verdict != policy.Held || diff.BaselineVersion != "1.0.1" || len(diff.Changes) != 1 || !strings.HasSuffix(diff.Changes[0].Patch, "+held\n") {
		t.Errorf("got %+v for the held release", diff)
	}
	f.requireDiff(f.admin, "npm:lib@1.0.4", registry.DiffRequest{}, http.StatusForbidden)
	f.requireDiff(f.admin, "npm:lib@1.0.1", registry.DiffRequest{BaselineVersion: "1.0.4"}, http.StatusForbidden)
	f.requireDiff(f.admin, "npm:lib@1.0.1", registry.DiffRequest{BaselineVersion: "7.0.0"}, http.StatusNotFound)

	// A diff is no delivery, which would exempt the release from its signals.
	f.requireDownload("lib@1.0.2", http.StatusForbidden)
}

func TestDiff_PyPIAndCrates(t *testing.T) {
	f := startFixture(t, "")
	for version, ageInDays := range map[string]int{"1.0.0": 200, "1.1.0": 20} {
		for _, isSdist := range []bool{true, false} {
			f.pypi.PublishFile(fakepypi.File{Project: "lib", Version: version, Published: f.getTimeAgo(ageInDays), Sdist: isSdist})
		}
		f.crates.PublishCrate(fakecrates.Crate{Name: "lib", Version: version, Published: f.getTimeAgo(ageInDays)})
	}
	for _, c := range []struct{ spec, file, expectedBaseline, expectedManifest string }{
		{"pypi:lib", "", "lib-1.0.0-py3-none-any.whl", ".dist-info/METADATA"},
		{"pypi:lib@1.1", "lib-1.1.0.tar.gz", "lib-1.0.0.tar.gz", "PKG-INFO"},
		{"crates:lib@1.1.0", "", "1.0.0", "Cargo.toml"},
		{"crates:lib@1.0.0", "", "", "Cargo.toml"},
	} {
		diff := f.requireDiff(f.NewAPIClient(""), c.spec, registry.DiffRequest{File: c.file}, http.StatusOK)
		if manifest := diff.Changes[0]; diff.BaselineFile != c.expectedBaseline || manifest.Path != c.expectedManifest || (manifest.Status == registry.FileAdded) != (c.expectedBaseline == "") {
			t.Errorf("%s: got %+v", c.spec, diff)
		}
	}
	f.requireDiff(f.admin, "pypi:lib@1.1.0", registry.DiffRequest{File: "lib-1.0.0.tar.gz"}, http.StatusNotFound)
}
