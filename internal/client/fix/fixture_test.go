package fix_test

import (
	"encoding/json/v2"
	"fmt"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/client/check"
	"offing/internal/client/fix"
	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

// testRelease is published in every ecosystem. A dependency is NAME=VERSION or NAME>=VERSION.
type testRelease struct {
	name, version, dependencies string
	isHeld                      bool
}

// lockedReleases exist when the projects are locked, and laterReleases only when they are fixed.
var (
	lockedReleases = []testRelease{
		{"fresh", "1.0.0", "", false}, {"fresh", "1.1.0", "other>=1.0.0 core=1.1.0", false}, {"fresh", "1.2.0", "other>=1.0.1 dropped>=1.0.0 core=1.2.0", true},
		{"core", "1.1.0", "", false}, {"core", "1.2.0", "", true}, {"other", "1.0.1", "", false}, {"dropped", "1.0.0", "", false},
		{"parent", "1.0.0", "child=1.0.0", false}, {"child", "1.0.0", "", false},
		{"host", "1.0.0", "deep>=1.0.0 unfixed>=1.0.0", false}, {"deep", "1.0.0", "", false}, {"unfixed", "1.0.0", "other>=1.0.0", false},
		{"exact", "1.9.0", "", false}, {"exact", "2.0.0", "", true},
	}
	laterReleases = []testRelease{
		{"fresh", "1.0.5", "", false}, {"other", "1.5.0", "", false}, {"host", "1.1.0", "deep>=1.0.0 unfixed>=1.0.0", false},
		{"parent", "1.0.1", "child=1.0.0", false}, {"parent", "1.1.0", "child=1.0.1 added>=1.0.0", false}, {"parent", "1.2.0", "child=1.0.2", false},
		{"child", "1.0.1", "", false}, {"child", "1.0.2", "", false}, {"added", "1.0.0", "", false},
		{"deep", "1.0.1", "", false}, {"deep", "1.3.0", "", false},
	}
)

// scriptMarker is the file that every install script creates in the home directory.
const scriptMarker = "script-ran"

type testMirror struct {
	*mirrortest.Mirror
	npm    *fakenpm.Registry
	pypi   *fakepypi.Registry
	crates *fakecrates.Registry
	// npmURL is the root of the npm upstream.
	npmURL string
}

func newMirror(t *testing.T, releases ...testRelease) *testMirror {
	m := &testMirror{Mirror: mirrortest.New(t), npm: fakenpm.New(), pypi: fakepypi.New(), crates: fakecrates.New()}
	for _, r := range releases {
		published := time.Now().Truncate(24*time.Hour).AddDate(0, 0, -120)
		if r.isHeld {
			published = published.AddDate(0, 0, 116) // Some clients have a minimum age of their own.
		}
		node := fakenpm.Release{Name: r.name, Version: r.version, Published: published, Dependencies: map[string]string{},
			Scripts: map[string]string{"postinstall": "touch ~/" + scriptMarker}}
		python := fakepypi.File{Project: r.name, Version: r.version, Published: published}
		crate := fakecrates.Crate{Name: r.name, Version: r.version, Published: published}
		for dependency := range strings.FieldsSeq(r.dependencies) {
			split := strings.IndexAny(dependency, ">=")
			name, versionRange := dependency[:split], dependency[split:]
			node.Dependencies[name] = strings.TrimPrefix(versionRange, "=")
			python.Requires = append(python.Requires, strings.Replace(dependency, name+"=", name+"==", 1))
			crate.Deps = append(crate.Deps, fakecrates.Dep{Name: name, Req: versionRange})
		}
		m.npm.PublishReleases(node)
		m.pypi.PublishFile(python)
		m.crates.PublishCrate(crate)
	}
	m.npmURL = m.AddUpstream("npm", m.npm, "/").URL
	m.AddUpstream("pypi", m.pypi, "/simple/")
	m.AddUpstream("crates", m.crates, "/index/")
	return m
}

// startEnforcing starts m with advisories on child 1.0.0, deep 1.0.0 and every version of unfixed.
func (m *testMirror) startEnforcing() {
	for _, ecosystem := range []string{"npm", "PyPI", "crates.io"} {
		for name, fixed := range map[string]string{"child": "1.0.1", "deep": "1.0.1", "unfixed": ""} {
			m.OSV.AddRecords(osvtest.NewVulnerability("GHSA-"+name+"-"+ecosystem[:2], ecosystem, name, "0", fixed, "HIGH"))
		}
	}
	m.Start("[rings.ci]\n[rings.security]\ncan = ['approve']")
}

// project is a working directory, and a user of a mirror.
type project struct {
	*mirrortest.Shell
	t *testing.T
}

func newProject(t *testing.T, files map[string]string) project {
	p := project{mirrortest.NewShell(t), t}
	p.Setenv("npm_config_fetch_retries", "0")
	p.Setenv("POETRY_KEYRING_ENABLED", "false")
	for name, text := range files {
		p.WriteFile(name, text)
	}
	return p
}

func (p project) useMirror(m *testMirror, token string) {
	p.Setenv("OFFING_SERVER", m.URL)
	p.Setenv("OFFING_TOKEN", token)
}

// runRedirected runs a shell script under "offing exec".
func (p project) runRedirected(script string) {
	p.t.Helper()
	p.MustRun(mirrortest.GetBinary(p.t), "exec", "--", "sh", "-ec", script)
}

type checkOutput struct {
	check.Report
	Fix     fix.Result   `json:"fix"`
	Request *api.Request `json:"request"`
}

// runCheck runs "offing check --json" with args, and fails the test unless it exits with expectedCode.
func (p project) runCheck(expectedCode int, args ...string) (output checkOutput) {
	p.t.Helper()
	result := p.Run("sh", append([]string{"-c", `"$0" check --json "$@" >"$HOME/output.json"`, mirrortest.GetBinary(p.t)}, args...)...)
	text := p.ReadFile(p.Home + "/output.json")
	if err := json.Unmarshal([]byte(text), &output, api.DurationOptions); err != nil || result.Code != expectedCode {
		p.t.Fatalf("check %q: exit status %d, expected %d: %v\n%s\n%s", args, result.Code, expectedCode, err, result.Output, text)
	}
	return output
}

// formatChanges returns "NAME FROM>TO" for each change, without the ecosystem.
func formatChanges(changes []fix.Change) string {
	var parts []string
	for _, change := range changes {
		_, name, _ := strings.Cut(change.Package, ":")
		parts = append(parts, fmt.Sprintf("%s %s>%s", name, change.From, change.To))
	}
	return strings.Join(parts, ", ")
}

func assertEqual[T comparable](t *testing.T, subject string, actual, expected T) {
	t.Helper()
	if actual != expected {
		t.Errorf("%s:\n got      %v\n expected %v", subject, actual, expected)
	}
}
