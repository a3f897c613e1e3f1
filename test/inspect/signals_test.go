package inspect

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/osvtest"
	"offing/registry/policy"
)

func TestMetadataSignals_Npm(t *testing.T) {
	f := startFixture(t, "")
	f.publishRelease("established@1.0.0", 500, release{})
	for _, name := range []string{"fresh", "@scope/fresh", "sibling-core", "established-core", "platform-linux-x64"} {
		f.publishRelease(name+"@1.0.0", 12, release{})
	}
	dependsOn := func(name, spec string) release { return release{Dependencies: map[string]string{name: spec}} }
	publishedBy := func(user, repository string) release {
		return release{Extra: members{"_npmUser": []byte(user), "repository": []byte(repository)}}
	}
	const ana, bob, workflow = `{"name":"ana"}`, `{"name":"bob"}`, `{"name":"CI","trustedPublisher":{"id":"ci"}}`
	for name, test := range map[string]struct {
		previous, next release
		previousAge    int
		isSuspicious   bool
		expectedIDs    string
	}{
		"unchanged":        {release{Scripts: installScript}, release{Scripts: installScript}, 200, false, ""},
		"script":           {release{}, release{Scripts: installScript}, 200, true, "install-script"},
		"attested-script":  {release{Attested: true}, release{Attested: true, Scripts: installScript}, 200, true, "install-script"},
		"changed-script":   {release{Scripts: map[string]string{"install": "make"}}, release{Scripts: installScript}, 200, false, "script-changed"},
		"url":              {release{}, dependsOn("x", "https://files.test/x.tgz"), 200, true, "remote-dependency"},
		"optional-git":     {release{}, release{OptionalDependencies: map[string]string{"x": "github:a/b#1"}}, 200, true, "remote-dependency"},
		"new-commit":       {dependsOn("x", "a/b#1"), dependsOn("x", "a/b#2"), 200, false, ""},
		"young":            {release{}, dependsOn("fresh", "^1"), 200, true, "young-dependency"},
		"alias":            {dependsOn("established", "^1"), dependsOn("established", "npm:fresh@1"), 200, true, "young-dependency"},
		"missing":          {release{}, dependsOn("unregistered", "^1"), 200, true, "young-dependency"},
		"old-dependency":   {release{}, dependsOn("established", "^1"), 200, false, ""},
		"@scope/same":      {release{}, dependsOn("@scope/fresh", "^1"), 200, false, ""},
		"@other/scope":     {release{}, dependsOn("@scope/fresh", "^1"), 200, true, "young-dependency"},
		"known-scope":      {dependsOn("@scope/old", "^1"), dependsOn("@scope/fresh", "^1"), 200, false, ""},
		"platform":         {release{}, dependsOn("platform-linux-x64", "^1"), 200, false, ""},
		"sibling":          {release{}, dependsOn("sibling-core", "^1"), 200, false, "young-sibling"},
		"split-dependency": {dependsOn("established", "^1"), dependsOn("established-core", "^1"), 200, false, "young-sibling"},
		"provenance":       {release{Attested: true}, release{}, 200, true, "provenance-lost"},
		"trusted-lost":     {publishedBy(workflow, `""`), publishedBy(ana, `""`), 200, true, "provenance-lost new-publisher"},
		"trusted-gained":   {publishedBy(ana, `""`), publishedBy(workflow, `""`), 200, false, ""},
		"publisher":        {publishedBy(ana, `"a/b"`), publishedBy(bob, `{"url":"git+ssh://git@code.test/A/b.git"}`), 200, false, "new-publisher"},
		"dormant":          {release{}, release{}, 400, false, "dormant-package"},
		"takeover":         {publishedBy(ana, `""`), publishedBy(bob, `""`), 400, true, "dormant-package new-publisher"},
		"moved-repository": {publishedBy(ana, `"a/b"`), publishedBy(bob, `"c/b"`), 200, true, "new-publisher repository-changed"},
		"revival":          {publishedBy(ana, `"a/b"`), publishedBy(ana, `"c/b"`), 400, false, "dormant-package"},
		"monorepo":         {publishedBy(ana, `"a/b"`), publishedBy(ana, `"a/c"`), 400, false, "dormant-package"},
		"other-repository": {publishedBy(ana, `"a/b"`), publishedBy(ana, `"c/d"`), 400, true, "dormant-package repository-changed"},
		"early-changes":    {publishedBy(ana, `"a/b"`), publishedBy(bob, `"c/b"`), 20, false, "new-package"},
	} {
		f.publishRelease(name+"@1.0.0", test.previousAge, test.previous)
		f.publishRelease(name+"@1.0.1", 10, test.next)
		if f.isListed(name+"@1.0.1") == test.isSuspicious {
			t.Errorf("%s: the index does not reflect isSuspicious = %t", name, test.isSuspicious)
		}
		f.requireVerdict("npm:"+name+"@1.0.1", map[bool]policy.Kind{true: policy.Suspicious, false: policy.Allowed}[test.isSuspicious], strings.Fields(test.expectedIDs)...)
	}
}

func TestSignals_PyPIAndCrates(t *testing.T) {
	f := startFixture(t, "")
	publish := func(project, version string, ageInDays int, file fakepypi.File) string {
		file.Project, file.Version, file.Published = project, version, f.getTimeAgo(ageInDays)
		filename, _ := f.pypi.PublishFile(file)
		return filename
	}
	publish("fresh", "1.0", 12, fakepypi.File{})
	for project, test := range map[string]struct {
		previous, next fakepypi.File
		expected       policy.Kind
		expectedID     string
	}{
		"young":      {fakepypi.File{}, fakepypi.File{Requires: []string{"Fresh>=1"}}, policy.Suspicious, "young-dependency"},
		"kept":       {fakepypi.File{Requires: []string{"fresh"}}, fakepypi.File{Requires: []string{"fresh"}}, policy.Allowed, ""},
		"provenance": {fakepypi.File{Attested: true}, fakepypi.File{}, policy.Suspicious, "provenance-lost"},
		"source":     {fakepypi.File{}, fakepypi.File{Sdist: true}, policy.Allowed, "source-only"},
	} {
		publish(project, "1.0", 200, test.previous)
		publish(project, "1.1", 10, test.next)
		f.requireVerdict("pypi:"+project+"@1.1", test.expected, strings.Fields(test.expectedID)...)
	}

	// One suspicious wheel denies the other files of its version, and a late file of a delivered version is inspected.
	startupWheel := files{"start.pth": "import os\n", "hooked-1.0.dist-info/METADATA": "Name: hooked\nVersion: 1.0\n"}.BuildZip()
	sdist := publish("hooked", "1.0", 200, fakepypi.File{Sdist: true})
	if response := f.Get("/pypi/files/hooked/" + sdist); response.Status != http.StatusOK {
		t.Fatalf("sdist: status %d: %s", response.Status, response.Body)
	}
	f.AdvanceClock(9 * day)
	wheel, other := publish("hooked", "1.0", 8, fakepypi.File{Content: startupWheel}), publish("hooked", "1.0", 8, fakepypi.File{Tag: "py2-none-any"})
	for _, request := range []struct {
		filename string
		status   int
	}{{wheel, http.StatusForbidden}, {other, http.StatusForbidden}, {sdist, http.StatusOK}} {
		if response := f.Get("/pypi/files/hooked/" + request.filename); response.Status != request.status {
			t.Errorf("%s: status %d, expected %d: %s", request.filename, response.Status, request.status, response.Body)
		}
	}

	f.crates.PublishCrate(fakecrates.Crate{Name: "macro1", Version: "1.0.0", Published: f.getTimeAgo(11)})
	f.crates.PublishCrate(fakecrates.Crate{Name: "array", Version: "1.0.0", Published: f.getTimeAgo(200)})
	f.crates.PublishCrate(fakecrates.Crate{Name: "array", Version: "1.0.1", Published: f.getTimeAgo(10), Deps: []fakecrates.Dep{{Name: "macro1", Req: "1"}}})
	f.crates.SetYanked("array", "1.0.0", true)
	f.requireVerdict("crates:array@1.0.1", policy.Suspicious, "young-dependency", "yanked-versions")
}

func TestBaseline_Selection(t *testing.T) {
	f := startFixture(t, "")
	// A backport is compared with its own line, and not with the release that precedes it by date.
	f.publishRelease("lines@1.0.0", 300, release{Scripts: installScript})
	f.publishRelease("lines@2.0.0", 200, release{})
	f.publishRelease("lines@1.0.1", 10, release{Scripts: installScript})
	f.requireVerdict("npm:lines@1.0.1", policy.Allowed)

	// A second release does not inherit acceptance from a suspicious one, until an exception allows that.
	f.publishRelease("twice@1.0.0", 200, release{})
	f.publishRelease("twice@1.0.1", 11, release{Scripts: installScript})
	f.publishRelease("twice@1.0.2", 10, release{Scripts: installScript})
	f.requireVerdict("npm:twice@1.0.2", policy.Suspicious, "install-script")
	f.createException("npm:twice@1.0.1", "")
	f.requireVerdict("npm:twice@1.0.2", policy.Allowed)

	// The same holds for content that nobody has requested, and for old malware.
	f.publishRelease("hidden@1.0.0", 200, release{})
	for patch := range 4 {
		f.publishFiles(fmt.Sprint("hidden@1.1.", patch), 20-patch, obfuscatedCode, release{})
	}
	f.requireDownload("hidden@1.1.3", http.StatusForbidden)
	if count := f.npmUpstream.CountRequests("/hidden/-/"); count != 3 {
		t.Errorf("fetched %d tarballs, expected the release, its baseline and the trusted release", count)
	}
	f.publishRelease("relapse@1.0.0", 300, release{})
	f.publishRelease("relapse@1.0.1", 200, release{Scripts: installScript})
	f.publishRelease("relapse@1.0.2", 10, release{Scripts: installScript})
	f.requireVerdict("npm:relapse@1.0.2", policy.Allowed)
	f.OSV.AddRecords(osvtest.NewMalware("MAL-1", "npm", "relapse", "1.0.1"))
	f.SyncOSV()
	f.requireVerdict("npm:relapse@1.0.2", policy.Suspicious, "install-script")

	// Without publish times, one old change does not deny all later versions.
	f.npm.PublishReleases(release{Name: "undated", Version: "1.0.0"}, release{Name: "undated", Version: "2.0.0", Scripts: installScript}, release{Name: "undated", Version: "3.0.0", Scripts: installScript})
	f.requireVerdict("npm:undated@3.0.0", policy.Held)
}

func TestBaseline_FetchedOnlyIfNeeded(t *testing.T) {
	f := startFixture(t, "")
	f.publishRelease("plain@1.0.0", 200, release{})
	f.publishRelease("plain@1.0.1", 10, release{})
	f.requireDownload("plain@1.0.1", http.StatusOK)
	if count := f.npmUpstream.CountRequests("/plain/-/"); count != 1 {
		t.Errorf("fetched %d tarballs, expected 1", count)
	}
	f.publishRelease("grown@1.0.0", 400, release{})
	f.publishFiles("grown@1.0.1", 10, files{"data.txt": strings.Repeat("a\n", 300_000)}, release{})
	f.requireVerdict("npm:grown@1.0.1", policy.Suspicious, "dormant-package", "size-jump")

	f.publishFiles("native@1.0.0", 10, nativeCode, release{})
	f.requireVerdict("npm:native@1.0.0", policy.Suspicious, "new-package", "native-executable")
	f.publishFiles("native-linux-x64@1.0.0", 10, nativeCode, release{})
	f.requireVerdict("npm:native-linux-x64@1.0.0", policy.Allowed, "new-package")
}

func TestConfusableName(t *testing.T) {
	path := filepath.Join(t.TempDir(), "names.txt")
	if err := os.WriteFile(path, []byte("\ufeff# Popular\r\nnpm:express\r\nwebpack # any ecosystem\r\npypi:request_lib\r\n"), 0o644); err != nil {
		t.Fatal(err)
	}
	f := startFixture(t, fmt.Sprintf("inspect.popular_names = %q", path))
	f.publishRelease("lodash@1.0.0", 900, release{})
	f.publishRelease("lodahs@1.0.0", 10, release{})
	f.requireVerdict("npm:lodash@1.0.0", policy.Allowed)
	f.requireVerdict("npm:lodahs@1.0.0", policy.Allowed, "new-package") // A request alone does not establish a name.
	f.requireDownload("lodash@1.0.0", http.StatusOK)
	f.requireDownload("lodahs@1.0.0", http.StatusForbidden)

	f.Restart()
	for name, expectedIDs := range map[string]string{"lodashh": "confusable-name new-package", "exprezs": "confusable-name new-package", "web-pack": "confusable-name new-package", "request-lob": "new-package", "webpack": "new-package"} {
		f.publishRelease(name+"@1.0.0", 1, release{})
		f.requireVerdict("npm:"+name+"@1.0.0", map[bool]policy.Kind{true: policy.Held, false: policy.Suspicious}[expectedIDs == "new-package"], strings.Fields(expectedIDs)...)
	}
	f.publishRelease("loadash@1.0.0", 200, release{})
	f.publishRelease("loadash@1.0.1", 10, release{})
	f.requireVerdict("npm:loadash@1.0.1", policy.Allowed)
}
