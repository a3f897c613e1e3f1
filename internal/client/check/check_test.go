package check_test

import (
	"crypto/sha256"
	"encoding/json/v2"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"offing/internal/client/check"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

const day = 24 * time.Hour

// fixture is a user's shell and a mirror with the package "demo" in npm and PyPI. Version 1 is
// allowed, 2 is vulnerable, 3 is malware and 4 is held.
type fixture struct {
	*mirrortest.Mirror
	*mirrortest.Shell
	t                     *testing.T
	npm                   *fakenpm.Registry
	pypi                  *fakepypi.Registry
	npmServer, pypiServer *fake.Server
	oldPublishTime        time.Time
}

func newFixture(t *testing.T, settings string) *fixture {
	f := &fixture{Mirror: mirrortest.New(t), Shell: mirrortest.NewShell(t), t: t, npm: fakenpm.New(), pypi: fakepypi.New()}
	f.oldPublishTime = f.Clock.Now().Add(-60 * day)
	f.npmServer = f.AddUpstream("npm", f.npm, "/")
	f.pypiServer = f.AddUpstream("pypi", f.pypi, "/simple/")
	for n, published := range []time.Time{f.oldPublishTime, f.oldPublishTime, f.oldPublishTime, f.Clock.Now().Add(-day)} {
		version := fmt.Sprint(n+1, ".0.0")
		f.npm.PublishReleases(fakenpm.Release{Name: "demo", Version: version, Published: published})
		f.pypi.PublishFile(fakepypi.File{Project: "demo", Version: version, Published: published})
	}
	for _, ecosystem := range []string{"npm", "PyPI"} {
		f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-"+ecosystem, ecosystem, "demo", "2.0.0", "4.0.0", "HIGH"),
			osvtest.NewMalware("MAL-"+ecosystem, ecosystem, "demo", "3.0.0"))
	}
	f.Start(settings)
	f.Setenv("OFFING_SERVER", f.URL)
	return f
}

// assertCheck runs "offing check" with args, and asserts that it exits with code and prints each of texts.
func (f *fixture) assertCheck(args string, code int, texts ...string) string {
	f.t.Helper()
	result := f.Run(mirrortest.GetBinary(f.t), append([]string{"check"}, strings.Fields(args)...)...)
	if result.Code != code {
		f.t.Errorf("check %s exited with %d, expected %d:\n%s", args, result.Code, code, result.Output)
	}
	for _, text := range texts {
		if !strings.Contains(strings.Join(strings.Fields(result.Output), " "), text) {
			f.t.Errorf("check %s did not print %q:\n%s", args, text, result.Output)
		}
	}
	return result.Output
}

func buildPackageLock(pins ...string) string {
	var entries []string
	for n, pin := range pins {
		name, version, _ := strings.Cut(pin, "@")
		entries = append(entries, fmt.Sprintf(`"node_modules/alias%d": {"name": %q, "version": %q}`, n, name, version))
	}
	return "{\"lockfileVersion\": 3, \"packages\": {\n" + strings.Join(entries, ",\n") + "}}"
}

func TestCheck_ReportsAllFindingsInOneRun(t *testing.T) {
	f := newFixture(t, "")
	f.WriteFile("web app/package-lock.json", buildPackageLock("demo@1.0.0", "demo@2.0.0", "demo@3.0.0", "demo@4.0.0", "never@1.0.0"))
	f.WriteFile("requirements.txt", "Demo==4.0\nflask>=2.0\n")
	f.WriteFile("requirements-dev.txt", "-r requirements.txt\n")
	f.assertCheck("", 1, "npm:demo@2.0.0 vulnerable 1.0.0", "requirements.txt:1 pypi:demo@4.0 held 1.0.0", "pypi:flask not judged",
		"7 entries in", "1 allowed, 5 not allowed, 1 not judged")

	var report check.Report
	if err := json.Unmarshal([]byte(f.assertCheck("--json", 1)), &report); err != nil {
		t.Fatal(err)
	}
	var actual []string
	for _, finding := range report.Findings {
		actual = append(actual, fmt.Sprint(finding.FormatSubject(), " ", finding.Verdict, finding.Advisories, finding.Until.Sub(f.Clock.Now()).Round(day) == 6*day))
	}
	if diff := cmp.Diff([]string{
		"npm:demo@3.0.0 malware[GHSA-npm MAL-npm] false", "npm:demo@2.0.0 vulnerable[GHSA-npm] false",
		"pypi:demo@4.0 held[] true", "npm:demo@4.0.0 held[] true", "npm:never@1.0.0 absent[] false",
	}, actual); diff != "" || report.OK {
		t.Error(diff, report.OK)
	}
	f.assertCheck("--format sarif", 1, `"version": "2.1.0"`, `"ruleId": "malware", "level": "error"`, `"ruleId": "not-judged", "level": "note"`,
		`"uri": "web%20app/package-lock.json" }, "region": { "startLine": 4 }`)
}

func TestCheck_Strict(t *testing.T) {
	f := newFixture(t, "")
	for text, code := range map[string]int{
		"demo==1.0.0\n-e .": 0, "-i " + f.URL + "/pypi/simple/\ndemo==1.0.0": 0,
		"demo>=1.0.0": 1, "./demo": 1, "git+https://git.test/demo": 1, "-i https://other.test/simple\ndemo==1.0.0\nelse==1": 1,
	} {
		f.WriteFile("requirements.txt", text)
		f.assertCheck("", 0)
		f.assertCheck("--strict", code)
	}
}

func TestCheck_ErrorsFailTheRun(t *testing.T) {
	f := newFixture(t, "")
	f.assertCheck("", 2, "no lockfile")
	f.assertCheck("uv.lock", 2, "uv.lock")
	f.npmServer.InjectFault("/malformed", func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { fmt.Fprint(w, "<html>") })
	f.WriteFile("package-lock.json", buildPackageLock("demo@4.0.0", "malformed@1.0.0"))
	f.assertCheck("", 2, "npm:demo@4.0.0 held", "no verdict for 1 entry, such as npm:malformed@1.0.0")
	f.WriteFile("package-lock.json", buildPackageLock("demo@1.0.0"))
	f.assertCheck("", 0, "1 allowed")
	f.assertCheck("--max-size 10B", 2, "package-lock.json: the file exceeds the size limit of 10 B")
	f.WriteFile("yarn.lock", "")
	f.assertCheck("--format sarif", 2, `"executionSuccessful": false`, "yarn.lock: the file is empty")
	f.WriteFile("poetry.lock", "[[package]]\nname = 'demo'\nversion = '3.0.0'")
	f.WriteFile("requirements.txt", "not a requirement\ndemo==2.0.0")
	f.assertCheck("poetry.lock requirements.txt", 2, "the file is truncated", "pypi:demo@3.0.0 malware", "line 1 is not a requirement", "pypi:demo@2.0.0 vulnerable")
	f.npmServer.Close()
	f.assertCheck("package-lock.json --server "+f.npmServer.URL, 2, "no mirror answers")
}

func TestCheck_DeniedFileOfAllowedVersion(t *testing.T) {
	f := newFixture(t, "")
	heldFile, body := f.pypi.PublishFile(fakepypi.File{Project: "demo", Version: "1.0.0", Tag: "cp315-none-any", Published: f.Clock.Now().Add(-day)})
	for file, code := range map[string]int{heldFile: 1, "demo-1.0.0-py3-none-any.whl": 0} {
		f.WriteFile("pylock.toml", fmt.Sprintf("lock-version='1.0'\n[[packages]]\nname='demo'\nversion='1.0.0'\nwheels=[{url='%s/pypi/files/demo/%s'}]", f.URL, file))
		f.assertCheck("", code)
	}
	pin := fmt.Sprintf("demo==1.0.0 \\\n  --hash=sha256:%x", sha256.Sum256(body))
	f.WriteFile("requirements.txt", pin)
	f.assertCheck("requirements.txt", 1, "its file "+heldFile+" is held")
	f.WriteFile("requirements.txt", pin+" --hash sha256:"+strings.Repeat("0", 64))
	f.assertCheck("requirements.txt", 0)
}

func TestCheck_FindsMalwareInEverySyntax(t *testing.T) {
	f := newFixture(t, "")
	f.Setenv("DEMO_VERSION", "3.0.0")
	resolved := func(version, address string) string {
		return fmt.Sprintf(`{"packages": {"node_modules/demo": {"version": %q, "resolved": "https://files.test/%s"}}}`, version, address)
	}
	for n, c := range [][2]string{
		{"requirements.txt", "demo==1.0.0\n# a page break\fdemo==3.0.0"},
		{"requirements.txt", "demo==1.0.0 # see C:\\notes\\\ndemo==3.0.0"},
		{"requirements.txt", "demo==${DEMO_VERSION} -C key=value"},
		{"pylock.toml", "lock-version = '1.0'\n[[packages]]\nname = 'demo'\nwheels = [{url = 'https://files.test/demo-3.0.0-py3-none-any.whl'}]"},
		{"yarn.lock", "__metadata: {}\na: {resolution: 'demo@patch:demo@patch%3Ademo@npm%253A3.0.0%23a.patch#b.patch'}"},
		{"requirements.txt", "other @ https://files.test/demo-3.0.0-py3-none-any.whl"},
		{"requirements.txt", "https://files.test/Demo-3.0.0.tar.gz#sha256=00"},
		{"package-lock.json", resolved("3.0.0", "download/demo/3.0.0/archive")},
		{"package-lock.json", resolved("1.0.0", "demo/-/demo-3.0.0.tgz")},
		{"package-lock.json", `{"lockfileVersion": 2, "packages": {"": {}}, "dependencies": {"demo": {"version": "3.0.0"}}}`},
		{"pnpm-lock.yaml", "lockfileVersion: '9.0'\npackages: {demo@3.0.0: {}}"},
		{"yarn.lock", "__metadata: {}\n'demo@npm:3': {resolution: 'demo@npm:3.0.0'}"},
		{"poetry.lock", "[[package]]\nname = 'demo'\nversion = '3.0.0'\n[metadata]\n"},
		{"uv.lock", "version = 1\n[[package]]\nname = 'demo'\nversion = '3.0.0'\nsource.url = 'https://files.test/demo-3.0.0.tar.gz'"},
	} {
		path := fmt.Sprint(n, "/", c[0])
		f.WriteFile(path, c[1])
		f.assertCheck(path, 1, ":demo@3.0.0 malware")
	}
	f.WriteFile("package-lock.json", resolved("1.0.0", "download/demo/1.0.0/archive"))
	f.assertCheck("package-lock.json", 0, "0 allowed, 0 not allowed, 1 not judged")
}

func TestCheck_NonUpstreamEntriesAreNotAllowed(t *testing.T) {
	f := newFixture(t, "")
	f.WriteFile("requirements.txt", "demo==1.0.0")
	f.assertCheck("--strict", 0)
	f.WriteFile("requirements.txt", "--no-index -f ./wheels\ndemo==1.0.0")
	f.assertCheck("--strict requirements.txt", 1, "from a local directory")
	f.WriteFile("yarn.lock", "demo@1:\n  version 1.0.0\n  resolved https://other.test/demo/-/demo-1.0.0.tgz\n  integrity sha512-"+strings.Repeat("A", 86)+"==\n")
	f.assertCheck("yarn.lock --public-host other.test", 0, "its digest differs from that of upstream's", "0 allowed")
}

func TestCheck_Adopt(t *testing.T) {
	for _, mode := range []string{"enforce", "report"} {
		f := newFixture(t, fmt.Sprintf("mode = %q", mode))
		f.WriteFile("package-lock.json", buildPackageLock("demo@2.0.0", "demo@3.0.0"))
		f.assertCheck("--adopt", 1, "approve")
		f.Setenv("OFFING_TOKEN", mirrortest.AdminToken)
		f.assertCheck("--adopt --for 2d", 1, "Adopted 1 entry", "npm:demo@3.0.0 malware", "npm:demo@2.0.0 allowed allowed by")

		f.Stop()
		f.Start(`mode = "enforce"`)
		f.WriteFile("package-lock.json", buildPackageLock("demo@2.0.0"))
		f.assertCheck("--strict", 0, "GHSA-npm")
		f.assertCheck("--adopt", 0, "no vulnerable or held version")
		for version, status := range map[string]int{"2.0.0": http.StatusOK, "3.0.0": http.StatusForbidden} {
			if actual := f.Get("/npm/demo/-/demo-" + version + ".tgz").Status; actual != status {
				t.Errorf("%s mode: download of %s has status %d, expected %d", mode, version, actual, status)
			}
		}
		f.AdvanceClock(3 * day)
		f.assertCheck("", 1, "npm:demo@2.0.0 vulnerable")
	}
}
