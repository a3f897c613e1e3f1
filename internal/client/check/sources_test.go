package check_test

import (
	"crypto/sha512"
	"encoding/base64"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

const anyIntegrity = "sha512-AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=="

// privateProjects each lock version 1.0.0 of one package from a private source. The first file is the lockfile, and
// NAME stands for the package's name.
var privateProjects = [][]string{
	{"package-lock.json", `{"packages": {"node_modules/NAME": {"version": "1.0.0", "resolved": "https://corp.test/NAME/-/NAME-1.0.0.tgz", "integrity": "` + anyIntegrity + `"}}}`},
	{"package-lock.json", `{"packages": {"node_modules/NAME": {"version": "1.0.0", "resolved": "https://corp.test/builds/latest.tgz"}}}`},
	{"package-lock.json", `{"packages": {"node_modules/NAME": {"version": "1.0.0", "resolved": "file:vendor/NAME-1.0.0.tgz"}}}`},
	{"package-lock.json", `{"packages": {"node_modules/@s/NAME": {"version": "1.0.0"}}}`, ".npmrc", "@s:registry = \"https://corp.test/\"\n"},
	{"package-lock.json", `{"packages": {"node_modules/@user/NAME": {"version": "1.0.0"}}}`},
	{"package-lock.json", `{"packages": {"node_modules/NAME": {"version": "1.0.0"}}}`, ".npmrc", "registry=https://corp.test/\n"},
	{"pnpm-lock.yaml", "lockfileVersion: '9.0'\npackages: {'NAME@work:1.0.0': {}}"},
	{"pnpm-lock.yaml", "lockfileVersion: '9.0'\npackages: {'@s/NAME@1.0.0': {}}", "pnpm-workspace.yaml", "registries:\n  https://corp.test/: {scopes: ['@s']}\n"},
	{"yarn.lock", "__metadata: {}\na: {resolution: '@s/NAME@npm:1.0.0'}", ".yarnrc.yml", "npmScopes: {s: {npmRegistryServer: 'https://corp.test'}}"},
	{"yarn.lock", "__metadata: {}\na: {resolution: 'NAME@https://corp.test/a.tgz', version: 1.0.0}"},
	{"bun.lock", `{"lockfileVersion": 1, "packages": {"a": ["NAME@https://corp.test/NAME-1.0.0.tgz", {}]}}`},
	{"deno.lock", `{"version": "5", "npm": {"NAME@1.0.0": {"tarball": "https://corp.test/NAME/-/NAME-1.0.0.tgz"}}}`},
	{"requirements.txt", "--extra-index-url https://corp.test/simple\nNAME==1.0.0"},
	{"requirements.txt", "./wheels/NAME-1.0.0-py3-none-any.whl"},
	{"uv.lock", "version = 1\n[[package]]\nname = 'NAME'\nversion = '1.0.0'\nsource.registry = 'https://corp.test/simple'\nsdist.url = 'https://corp.test/NAME-1.0.0.tar.gz'"},
	{"uv.lock", "version = 1\n[[package]]\nname = 'NAME'\nversion = '1.0.0'\nsource.registry = 'wheels'"},
	{"poetry.lock", "[[package]]\nname = 'NAME'\nversion = '1.0.0'\nsource = {type = 'legacy', url = 'https://corp.test/simple'}\n[metadata]"},
	{"pdm.lock", "[metadata]\n[[package]]\nname = 'NAME'\nversion = '1.0.0'", "pyproject.toml", "[[tool.pdm.source]]\nname = 'corp'\nurl = 'https://corp.test/simple'"},
	{"Pipfile.lock", `{"_meta": {"sources": [{"name": "corp", "url": "https://${TOKEN}@corp.test/simple"}]}, "default": {"NAME": {"version": "==1.0.0", "index": "corp"}}}`},
}

func TestCheck_PrivateNamesAreEvaluatedAndNotDisclosed(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	f.WriteFile(filepath.Join(f.Home, ".npmrc"), "@user:registry=https://corp.test/\n")
	for i, name := range []string{"secret_flagged", "@s/secret_flagged", "@user/secret_flagged"} {
		f.OSV.AddRecords(osvtest.NewVulnerability(fmt.Sprint("GHSA-private-", i), "npm", name, "0", "2.0.0", "HIGH"))
	}
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-private-pypi", "PyPI", "secret-flagged", "0", "2.0.0", "HIGH"))
	f.SyncOSV()
	for _, name := range []string{"secret_clean", "secret_flagged"} {
		for i, files := range privateProjects {
			for n := 0; n < len(files); n += 2 {
				f.WriteFile(fmt.Sprint(name, "/", i, "/", files[n]), strings.ReplaceAll(files[n+1], "NAME", name))
			}
		}
	}
	f.Setenv("OFFING_TOKEN", mirrortest.AdminToken)
	for _, flag := range []string{"", "--fix-urls=mirror", "--fix-urls=public", "--adopt"} {
		f.assertCheck("secret_clean "+flag, 0, fmt.Sprintf("0 allowed, 0 not allowed, %d not judged", len(privateProjects)), "add --public-host corp.test")
		f.assertCheck("secret_flagged "+flag, 1, fmt.Sprintf("0 allowed, %d not allowed, 0 not judged", len(privateProjects)))
	}
	f.MustRun(mirrortest.GetBinary(t), "cache", "warm")
	f.MustRun(mirrortest.GetBinary(t), "block", "npm:secret_c*", "--reason", "test")
	f.assertCheck("secret_clean/0", 1, "npm:secret_clean@1.0.0 blocked")
	if requests := append(f.npmServer.GetRequests(), f.pypiServer.GetRequests()...); len(requests) > 0 {
		t.Errorf("upstream received %+v", requests)
	}
}

func TestCheck_VendorURLLayouts(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	f.npm.PublishReleases(fakenpm.Release{Name: "@s/lib", Version: "1.0.0", Published: f.oldPublishTime})
	formatEntry := func(name, version, fileURL string) string {
		sum := sha512.Sum512(f.npm.GetTarball(name, version))
		return fmt.Sprintf(`"node_modules/%s": {"version": %q, "resolved": %q, "integrity": "sha512-%s"}`, name, version, fileURL, base64.StdEncoding.EncodeToString(sum[:]))
	}
	writeLock := func(entries ...string) {
		f.WriteFile("package-lock.json", `{"packages": {`+strings.Join(entries, ",\n")+"}}")
	}
	writeLock(formatEntry("demo", "4.0.0", "https://cnpm.test/demo/download/demo-4.0.0.tgz?cache=0&other_urls=x"),
		formatEntry("@s/lib", "1.0.0", "https://packages.test/download/@s/lib/1.0.0/0123abcd"))
	f.assertCheck("--fix-urls=mirror", 0, "was not rewritten: its name may be private to cnpm.test", "2 not judged")
	f.assertCheck("--public-host cnpm.test,https://Packages.test/", 1, "npm:demo@4.0.0 held", "1 allowed")
	// The mirror now knows that both names are public.
	f.assertCheck("--fix-urls=mirror", 1, "rewrote 2 entries", "npm:demo@4.0.0 held", "1 allowed")
	if lock := f.ReadFile("package-lock.json"); !strings.Contains(lock, f.URL+`/npm/demo/-/demo-4.0.0.tgz"`) || !strings.Contains(lock, f.URL+"/npm/@s/lib/-/lib-1.0.0.tgz") {
		t.Errorf("expected the mirror's URLs in:\n%s", lock)
	}
	writeLock(strings.Replace(formatEntry("demo", "2.0.0", "https://cnpm.test/demo/download/demo-2.0.0.tgz"), "2.0.0", "1.0.0", 3))
	f.assertCheck("--fix-urls=mirror", 0, "has a different digest", "0 allowed")
}

func TestCheck_LocalVersionLabels(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	f.pypi.PublishFile(fakepypi.File{Project: "tensorlib", Version: "2.1.2+cpu", Published: f.oldPublishTime})
	f.pypi.PublishFile(fakepypi.File{Project: "tensorlib", Version: "2.1.2+gpu", Published: f.Clock.Now().Add(-day)})
	f.pypi.PublishFile(fakepypi.File{Project: "tensorlib", Version: "2.2+cpu", Published: f.Clock.Now().Add(-day)})
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-tensor", "PyPI", "tensorlib", "2.0", "2.1.1", "CRITICAL"))
	f.SyncOSV()
	const vendorPin = "--extra-index-url https://vendor.test/whl\ntensorlib==2.1.0+cpu"
	for _, c := range []struct {
		requirements, expected string
		code                   int
	}{
		{vendorPin, "tensorlib@2.1.0+cpu vulnerable", 1}, // The mirror has no record of the name yet.
		{"tensorlib==2.1.2", "1 allowed", 0},
		{vendorPin, "tensorlib@2.1.0+cpu vulnerable 2.1.2+cpu", 1},
		{"tensorlib==2.2.0", "tensorlib@2.2.0 held", 1},
		{"tensorlib==2.1.2+rocm", "absent", 1},
	} {
		f.WriteFile("requirements.txt", c.requirements)
		f.assertCheck("", c.code, c.expected)
	}
}
