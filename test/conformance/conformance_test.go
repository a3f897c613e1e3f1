// Package conformance_test runs the ecosystem conformance suite on the built-in ecosystems and on a toy ecosystem.
package conformance_test

import (
	"bytes"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"offing/brew"
	"offing/crates"
	"offing/internal/testutil/ecosystemtest"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakebrew"
	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/wait"
	"offing/npm"
	"offing/pypi"
)

const (
	packageName    = ecosystemtest.PackageName
	allowedVersion = ecosystemtest.AllowedVersion
	heldVersion    = ecosystemtest.HeldVersion
)

// listPublishTimes returns the publish time of each version, given the default minimum age of seven days.
func listPublishTimes(m *mirrortest.Mirror) map[string]time.Time {
	return map[string]time.Time{allowedVersion: m.Clock.Now().AddDate(0, 0, -30), heldVersion: m.Clock.Now().AddDate(0, 0, -1)}
}

// newRoutes returns Routes whose file paths are filePathFormat with each version.
func newRoutes(indexPath, filePathFormat string) ecosystemtest.Routes {
	return ecosystemtest.Routes{Index: indexPath, AllowedFile: fmt.Sprintf(filePathFormat, allowedVersion), HeldFile: fmt.Sprintf(filePathFormat, heldVersion)}
}

func TestConformance_Npm(t *testing.T) {
	ecosystemtest.RunSuite(t, ecosystemtest.Fixture{
		Ecosystem: npm.New(),
		StartMirror: func(_ *testing.T, m *mirrortest.Mirror) ecosystemtest.Routes {
			upstream := fakenpm.New()
			for version, published := range listPublishTimes(m) {
				upstream.PublishReleases(fakenpm.Release{Name: packageName, Version: version, Published: published})
			}
			m.AddUpstream("npm", upstream, "/")
			m.Start("")
			return newRoutes("/npm/demo", "/npm/demo/-/demo-%s.tgz")
		},
		IndexEntryPattern: `"tarball":"[^"]*demo-%s`,
		Executable:        "npm",
		InstallCommand:    "npm install --registry %s demo",
		LockfileName:      "package-lock.json",
		LockfileText:      `{"lockfileVersion": 3, "packages": {"node_modules/demo": {"version": %q}}}`,
		PublicFilePath:    "/demo/-/demo-1.0.0.tgz",
		PublicIndexPath:   "/demo",
	})
}

func TestConformance_PyPI(t *testing.T) {
	ecosystemtest.RunSuite(t, ecosystemtest.Fixture{
		Ecosystem: pypi.New(),
		StartMirror: func(_ *testing.T, m *mirrortest.Mirror) ecosystemtest.Routes {
			upstream := fakepypi.New()
			for version, published := range listPublishTimes(m) {
				upstream.PublishFile(fakepypi.File{Project: packageName, Version: version, Published: published})
			}
			m.AddUpstream("pypi", upstream, "/simple/")
			m.Start("")
			return newRoutes("/pypi/simple/demo/", "/pypi/files/demo/demo-%s-py3-none-any.whl")
		},
		IndexEntryPattern: `href="[^"]*demo-%s-`,
		Executable:        "uv",
		InstallCommand:    "uv pip install --index-url %s demo",
		LockfileName:      "requirements.txt",
		LockfileText:      "demo==%s\n",
		PublicFilePath:    "/packages/ab/cd/0123/demo-1.0.0-py3-none-any.whl",
		PublicIndexPath:   "/simple/demo/",
	})
}

func TestConformance_Crates(t *testing.T) {
	ecosystemtest.RunSuite(t, ecosystemtest.Fixture{
		Ecosystem: crates.New(),
		StartMirror: func(_ *testing.T, m *mirrortest.Mirror) ecosystemtest.Routes {
			upstream := fakecrates.New()
			for version, published := range listPublishTimes(m) {
				upstream.PublishCrate(fakecrates.Crate{Name: packageName, Version: version, Published: published})
			}
			m.AddUpstream("crates", upstream, "/index/")
			m.Start("")
			return newRoutes("/crates/de/mo/demo", "/crates/files/demo/%s/download")
		},
		IndexEntryPattern: `"vers":"%s".*"yanked":false`,
		Executable:        "cargo",
		InstallCommand:    "cargo install --index sparse+%s demo",
		LockfileName:      "Cargo.lock",
		LockfileText:      "version = 4\n[[package]]\nname = 'demo'\nversion = %q\nsource = 'sparse+" + crates.Protocol.GetDefaultUpstream() + "'\n",
		PublicFilePath:    "/crates/demo/demo-1.0.0.crate",
		PublicIndexPath:   "/de/mo/demo",
	})
}

func TestConformance_Homebrew(t *testing.T) {
	ecosystemtest.RunSuite(t, ecosystemtest.Fixture{
		Ecosystem:         brew.New(),
		StartMirror:       startHomebrewMirror,
		IndexEntryPattern: `%s`,
		Executable:        "brew",
		// The script imitates how "brew config" reads brew.env and prints it.
		Script:         `cat "$HOME/.homebrew/brew.env" 2> /dev/null | sed 's/=/: /'`,
		InstallCommand: "HOMEBREW_ARTIFACT_DOMAIN=%s brew install demo",
		PublicFilePath: "/v2/homebrew/core/demo/blobs/sha256:00",
	})
}

// startHomebrewMirror makes the mirror archive two signed indexes, because a
// Homebrew index lists only the current version of a formula.
func startHomebrewMirror(t *testing.T, m *mirrortest.Mirror) ecosystemtest.Routes {
	upstream := fakebrew.New(m.Clock.Now)
	server := fake.StartServer(upstream, m.Clock.Now)
	t.Cleanup(server.Close)
	keyFile := filepath.Join(t.TempDir(), "key.pem")
	if err := os.WriteFile(keyFile, fakebrew.PublicKey(), 0o600); err != nil {
		t.Fatal(err)
	}
	routes := ecosystemtest.Routes{Index: "/brew" + fakebrew.IndexPath(fakebrew.Platform)}

	routes.AllowedFile = "/brew" + upstream.PublishFormula(fakebrew.Formula{Name: packageName, Version: allowedVersion}).Blob
	upstream.SignIndexAt(listPublishTimes(m)[allowedVersion])
	m.Start(fmt.Sprintf("[brew]\napi = '%s/api'\nbottles = '%[1]s'\nkey = '%s'\nplatforms = []", server.URL, keyFile))
	wait.UntilTrue(t, "the first index is archived", func() bool { return bytes.Contains(m.Get(routes.Index).Body, []byte(allowedVersion)) })

	routes.HeldFile = "/brew" + upstream.PublishFormula(fakebrew.Formula{Name: packageName, Version: heldVersion}).Blob
	upstream.SignIndex()
	m.Clock.Advance(10 * time.Minute)
	wait.UntilTrue(t, "the second index is archived", func() bool {
		m.Get(routes.Index)
		resp := m.Get(routes.HeldFile)
		return resp.Status == http.StatusForbidden && bytes.Contains(resp.Body, []byte(heldVersion))
	})
	return routes
}
