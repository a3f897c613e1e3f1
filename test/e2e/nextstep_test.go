package e2e

import (
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

// stepPattern matches a command that a denial prints. The match ends before the full stop of its sentence.
var stepPattern = regexp.MustCompile(`offing ((?:request|allow|revoke) .*? --reason WHY|approve \w+)`)

// stepFixture is a mirror with one denied package for each remediation, and a caller for each set of rights.
type stepFixture struct {
	*mirrortest.Mirror
	t      *testing.T
	npm    *fakenpm.Registry
	shell  *mirrortest.Shell
	tokens map[string]string
}

func newStepFixture(t *testing.T) *stepFixture {
	t.Parallel()
	f := &stepFixture{Mirror: mirrortest.New(t), t: t, npm: fakenpm.New(), shell: mirrortest.NewShell(t), tokens: map[string]string{}}
	f.AddUpstream("npm", f.npm, "/")
	f.Start("[rings.developer]\n[rings.build]\ncan = ['install']\n[rings.approver]\ncan = ['install', 'request', 'approve']")
	for _, ring := range []string{"developer", "build", "approver"} {
		f.tokens[ring] = f.CreateToken(ring, ring)
	}
	f.shell.Setenv("OFFING_SERVER", f.URL)
	return f
}

func (f *stepFixture) publishVersion(name, version string, age time.Duration) {
	f.npm.PublishReleases(fakenpm.Release{Name: name, Version: version, Published: f.Clock.Now().Add(-age)})
}

func (f *stepFixture) fetchTarball(caller, name, version string) mirrortest.Response {
	return f.Get("/npm/"+strings.TrimPrefix(fakenpm.TarballPath(name, version), "/"), "Authorization", f.tokens[caller])
}

// runOffing passes arguments to the binary through a shell, as a user who pastes them does.
func (f *stepFixture) runOffing(caller, arguments string) mirrortest.Result {
	f.t.Helper()
	f.shell.Setenv("OFFING_TOKEN", f.tokens[caller])
	return f.shell.Run("bash", "-c", `"$0" `+arguments, mirrortest.GetBinary(f.t))
}

// followSteps runs the first command in text, and then the one that it prints, if any. The approver runs a command
// that the text attributes to one, and caller runs every other.
func (f *stepFixture) followSteps(caller, text string) {
	f.t.Helper()
	match := stepPattern.FindStringSubmatchIndex(text)
	if match == nil {
		f.t.Fatalf("no command in: %s", text)
	}
	if prefix := text[:match[0]]; strings.Contains(prefix, "An approver can") || strings.Contains(prefix, "with the approve right") {
		caller = "approver"
	}
	result := f.runOffing(caller, text[match[2]:match[3]])
	if assertResult(f.t, result, 0); strings.HasPrefix(text[match[2]:], "request") {
		f.followSteps(caller, result.Output)
	}
}

func TestNextStep_MakesTheVersionInstallable(t *testing.T) {
	f := newStepFixture(t)
	addAdvisory := func(name, fixed string) {
		f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-"+name, "npm", name, "0", fixed, "HIGH"))
		f.SyncOSV()
	}
	for _, c := range []struct {
		name, caller string
		age          time.Duration
		prepare      func(name string)
		// expectedStep is printed for version 1.0.0, and makes installableVersion installable.
		expectedStep, installableVersion string
	}{
		{"held(1)", "developer", day, nil, "To ask for an exception: offing request 'npm:held(1)@1.0.0' --reason WHY.", "1.0.0"},
		{"held-2", "build", day, nil, "An approver can create an exception: offing allow npm:held-2@1.0.0", "1.0.0"},
		{"held-3", "approver", day, nil, "To create an exception: offing allow npm:held-3@1.0.0", "1.0.0"},
		{"unfixed", "developer", 30 * day, func(name string) { f.publishVersion(name, "1.1.0", 20*day); addAdvisory(name, "") },
			"offing allow npm:unfixed --advisory GHSA-unfixed", "1.1.0"},
		{"fixed", "developer", 30 * day, func(name string) { f.publishVersion(name, "1.0.1", day); addAdvisory(name, "1.0.1") },
			"offing request npm:fixed@1.0.1", "1.0.1"},
		{"blocked", "developer", 30 * day, func(name string) { f.runOffing("approver", "block npm:"+name+" --reason worm") },
			"An approver can end it: offing revoke ", "1.0.0"},
		{"frozen", "developer", 10 * day, func(string) {
			f.runOffing("approver", "freeze --at "+f.Clock.Now().Add(-15*day).Format(time.RFC3339))
		}, "offing request npm:frozen@1.0.0", "1.0.0"},
	} {
		if f.publishVersion(c.name, "1.0.0", c.age); c.prepare != nil {
			c.prepare(c.name)
		}
		denial := f.fetchTarball(c.caller, c.name, "1.0.0").ReasonPhrase
		assertResult(t, mirrortest.Result{Output: denial}, 0, c.expectedStep)
		assertResult(t, f.runOffing(c.caller, "explain 'npm:"+c.name+"@1.0.0'"), 1, c.expectedStep)
		f.followSteps(c.caller, denial)
		if resp := f.fetchTarball(c.caller, c.name, c.installableVersion); resp.Status != http.StatusOK {
			t.Errorf("after following %q: %d %s", denial, resp.Status, resp.ReasonPhrase)
		}
	}
}

func TestNextStep_IndexNoticeAndWhyNameRealVersions(t *testing.T) {
	f := newStepFixture(t)
	for _, name := range []string{"lib", "other"} {
		f.publishVersion(name, "1.0.0", 30*day)
		f.publishVersion(name, "1.1.0", day)
	}
	f.publishVersion("lib", "1.2.0", time.Hour)
	f.OSV.AddRecords(osvtest.NewMalware("MAL-1", "npm", "lib", "1.2.0"))
	f.SyncOSV()

	f.followSteps("developer", string(f.Get("/npm/lib", "Authorization", f.tokens["developer"]).Body))
	f.Get("/npm/other", "Authorization", f.tokens["developer"])
	f.followSteps("developer", f.runOffing("developer", "why").Output)
	for _, name := range []string{"lib", "other"} {
		if resp := f.fetchTarball("developer", name, "1.1.0"); resp.Status != http.StatusOK {
			t.Errorf("%s@1.1.0: %d %s", name, resp.Status, resp.ReasonPhrase)
		}
	}
	f.publishVersion("only-held", "1.0.0", day)
	f.publishVersion("usable", "1.0.0", 30*day)
	f.publishVersion("usable", "1.1.0", day)
	for _, path := range []string{"/npm/usable", "/npm/only-held"} {
		f.Get(path, "Authorization", f.tokens["build"], "Accept", "application/vnd.npm.install-v1+json", "Pacote-Req-Type", "packument", "Npm-Command", "ci")
	}
	if output := f.runOffing("build", "why").Output; !strings.Contains(output, "npm:only-held@1.0.0") || strings.Contains(output, "usable") {
		t.Errorf("why must list only the package that has no allowed version:\n%s", output)
	}
	if denial := f.fetchTarball("developer", "lib", "1.2.0").ReasonPhrase; stepPattern.MatchString(denial) || !strings.Contains(denial, "offing check --fix") {
		t.Errorf("the denial of malware must suggest a replacement, and no exception: %s", denial)
	}
}

func TestNpmCI_WithoutResolvedURLIsRefusedForThePinnedVersion(t *testing.T) {
	f := newStepFixture(t)
	for _, name := range []string{"listed", "deleted"} {
		f.publishVersion(name, "1.0.0", 30*day)
		f.publishVersion(name, "1.0.1", 20*day)
		f.publishVersion(name, "2.0.0", day)
		f.OSV.AddRecords(osvtest.NewMalware("MAL-"+name, "npm", name, "1.0.0"))
	}
	f.npm.RemoveVersion("deleted", "1.0.0")
	f.SyncOSV()
	f.shell.WriteFile(".npmrc", "registry="+f.URL+"/npm/\n"+strings.TrimPrefix(f.URL, "http:")+"/npm/:_authToken="+f.tokens["developer"]+"\nupdate-notifier=false\n")
	for i, name := range []string{"listed", "deleted"} {
		dependencies := `"dependencies":{"` + name + `":"^1.0.0"}`
		f.shell.WriteFile("package.json", "{"+dependencies+"}")
		f.shell.WriteFile("package-lock.json", `{"lockfileVersion":3,"packages":{"":{`+dependencies+`},"node_modules/`+name+`":{"version":"1.0.0"}}}`)
		assertResult(t, f.shell.Run("npm", "ci"), 1, "npm:"+name+"@1.0.0: it is flagged as malware", "offing check --fix")
		if output := f.runOffing("developer", "why").Output; !strings.HasPrefix(output, "Refused\n  npm:"+name+"@1.0.0 is flagged") || strings.Contains(output, "2.0.0") {
			t.Errorf("why must start with the refused entry, and list no hidden version:\n%s", output)
		}
		if count := f.GetMetric("offing_downloads_total", `verdict="malware"`); count != float64(i+1) {
			t.Errorf("%v refused downloads are counted, expected %d", count, i+1)
		}
	}
	assertResult(t, f.runOffing("developer", "check --fix"), 0, "1.0.1")
	f.shell.MustRun("npm", "ci")
}
