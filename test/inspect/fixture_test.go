package inspect

import (
	"encoding/json/jsontext"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/archivetest"
	"offing/internal/testutil/builtin"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/registry"
	"offing/registry/policy"
)

const day = 24 * time.Hour

type (
	release = fakenpm.Release
	members = map[string]jsontext.Value
	files   = archivetest.Files
)

var (
	installScript  = map[string]string{"postinstall": "node setup.js"}
	obfuscatedCode = files{"index.js": "// inert\n" + strings.Repeat("var _0x3f2a=a0_0x1b2c3d;", 12)}
	nativeCode     = files{"addon.node": "\x7fELF\x02\x01\x01" + strings.Repeat("\x00", 200)}
)

// fixture is a running mirror with an upstream for each ecosystem.
type fixture struct {
	*mirrortest.Mirror
	t           *testing.T
	npm         *fakenpm.Registry
	pypi        *fakepypi.Registry
	crates      *fakecrates.Registry
	npmUpstream *fake.Server
	admin       *api.Client
}

func startFixture(t *testing.T, configText string) *fixture {
	t.Helper()
	t.Parallel()
	f := &fixture{Mirror: mirrortest.New(t), t: t, npm: fakenpm.New(), pypi: fakepypi.New(), crates: fakecrates.New()}
	f.npmUpstream, f.admin = f.AddUpstream("npm", f.npm, "/"), f.NewAPIClient(mirrortest.AdminToken)
	f.AddUpstream("pypi", f.pypi, "/simple/")
	f.AddUpstream("crates", f.crates, "/index/")
	f.Start("anonymous = \"default\"\n" + configText)
	return f
}

func (f *fixture) getTimeAgo(days int) time.Time {
	return f.Clock.Now().Add(-time.Duration(days) * day)
}

// publishRelease publishes r as spec, which has the form NAME@VERSION.
func (f *fixture) publishRelease(spec string, ageInDays int, r release) {
	r.Name, r.Version, _ = strings.CutLast(spec, "@")
	r.Published = f.getTimeAgo(ageInDays)
	f.npm.PublishReleases(r)
}

// publishFiles is like publishRelease for a tarball that has extraFiles.
func (f *fixture) publishFiles(spec string, ageInDays int, extraFiles files, r release) {
	name, version, _ := strings.CutLast(spec, "@")
	r.Tarball = files{"package.json": fmt.Sprintf(`{"name":%q,"version":%q}`, name, version)}.Merge(extraFiles).BuildTarGzip("package/")
	f.publishRelease(spec, ageInDays, r)
}

func formatTarballPath(spec string) string {
	name, version, _ := strings.CutLast(spec, "@")
	return "/" + fakenpm.TarballPath(name, version)
}

// requireDownload requests the npm tarball spec, with token if there is one.
func (f *fixture) requireDownload(spec string, expectedStatus int, token ...string) mirrortest.Response {
	f.t.Helper()
	var header []string
	if token != nil {
		header = []string{"Authorization", "Bearer " + token[0]}
	}
	response := f.Get("/npm"+formatTarballPath(spec), header...)
	if response.Status != expectedStatus || response.Err != nil {
		f.t.Fatalf("download of %s: status %d, expected %d: %.500s (%v)", spec, response.Status, expectedStatus, response.Body, response.Err)
	}
	return response
}

func (f *fixture) isListed(spec string) bool {
	f.t.Helper()
	name, _, _ := strings.CutLast(spec, "@")
	response := f.Get("/npm/" + name)
	if response.Status != http.StatusOK {
		f.t.Fatalf("index of %s: status %d: %s", name, response.Status, response.Body)
	}
	return strings.Contains(string(response.Body), formatTarballPath(spec))
}

func (f *fixture) parseSpec(text string) registry.Spec {
	f.t.Helper()
	spec, err := registry.ParseSpec(builtin.Ecosystems.ListDescriptors(), text)
	f.requireNoError(err)
	return spec
}

// requireVerdict explains spec, and compares its verdict and the IDs of its signals, in order and without repeats.
func (f *fixture) requireVerdict(spec string, expected policy.Kind, expectedIDs ...string) *registry.Explanation {
	f.t.Helper()
	explanation, err := f.admin.ExplainPackage(f.t.Context(), f.parseSpec(spec))
	f.requireNoError(err)
	var ids []string
	for _, signal := range explanation.Signals {
		ids = append(ids, signal.ID)
	}
	if explanation.Verdict != expected || !slices.Equal(slices.Compact(ids), expectedIDs) {
		f.t.Errorf("%s is %s with %v, expected %s with %v", spec, explanation.Reason, explanation.Signals, expected, expectedIDs)
	}
	return explanation
}

func (f *fixture) createException(spec, ring string) *api.Rule {
	f.t.Helper()
	rule, err := f.admin.CreateException(f.t.Context(), api.NewException{Package: spec, Ring: ring, Reason: "reviewed"})
	f.requireNoError(err)
	return rule
}

func (f *fixture) requireNoError(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}
