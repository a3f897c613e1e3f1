//go:build unix

package fix_test

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
)

const (
	freshManifest = `{"dependencies": {"fresh": "^1.0.0"}}`
	freshLockfile = `{"lockfileVersion": 3, "packages": {"": {}, "node_modules/fresh": {"version": "1.2.0"}}}`
)

func startFullMirror(t *testing.T) *testMirror {
	m := newMirror(t, slices.Concat(lockedReleases, laterReleases)...)
	m.startEnforcing()
	return m
}

// replaceProgram puts a shell script called name first on PATH.
func (p project) replaceProgram(name, script string) {
	path := p.Home + "/bin/" + name
	p.WriteFile(path, "#!/bin/sh\n"+script)
	if err := os.Chmod(path, 0o755); err != nil {
		p.t.Fatal(err)
	}
	p.Setenv("PATH", p.Home+"/bin:"+os.Getenv("PATH"))
}

func TestFix_RestoresTheFiles(t *testing.T) {
	t.Parallel()
	m := startFullMirror(t)
	const damage = "echo x >package.json; echo x >package-lock.json; "
	writeLockfile := func(from, to string) string {
		return "echo '" + strings.Replace(freshLockfile, from, to, 1) + "' >package-lock.json"
	}
	for name, c := range map[string]struct{ script, message string }{
		"failure":        {damage + "echo no luck; exit 3", "no luck"},
		"interrupt":      {damage + "kill -INT $PPID; sleep 100", "interrupted"},
		"hangup":         {damage + "kill -HUP $PPID; sleep 100", "interrupted"},
		"invalid result": {damage, "not valid JSON"},
		"still refused":  {writeLockfile("", ""), "npm selected npm:fresh@1.2.0, which is held"},
		"newly refused":  {writeLockfile(`fresh": {"version": "1.2.0"`, `exact": {"version": "2.0.0"`), "npm selected npm:exact@2.0.0"},
		"mirror address": {writeLockfile(`"1.2.0"`, `"1.1.0", "resolved": "`+m.URL+`/npm/fresh/-/fresh-1.1.0.tgz"`), "wrote the mirror's address"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := newProject(t, map[string]string{"package.json": freshManifest, "package-lock.json": freshLockfile})
			p.useMirror(m, mirrortest.AdminToken)
			p.replaceProgram("npm", c.script)
			if result := p.Run(mirrortest.GetBinary(t), "check", "--fix"); result.Code != 2 || !strings.Contains(result.Output, c.message) {
				t.Errorf("exit status %d, expected 2 and %q:\n%s", result.Code, c.message, result.Output)
			}
			assertEqual(t, "the files", p.ReadFile("package.json")+p.ReadFile("package-lock.json"), freshManifest+freshLockfile)
		})
	}
}

// The lockfile has the mirror's URLs, or those of an upstream that is not the public registry.
func TestFix_KeepsTheRegistryOfTheLockfile(t *testing.T) {
	t.Parallel()
	m := startFullMirror(t)
	for _, root := range []string{m.URL + "/npm", m.npmURL} {
		lockfile := "# yarn lockfile v1\n\n\ndeep@^1.0.0:\n  version \"1.0.0\"\n  resolved \"" + root + "/deep/-/deep-1.0.0.tgz\"\n"
		p := newProject(t, map[string]string{"package.json": `{"dependencies": {"deep": "^1.0.0"}}`, "yarn.lock": lockfile})
		p.useMirror(m, mirrortest.AdminToken)
		p.runCheck(0, "--fix")
		if actual := p.ReadFile("yarn.lock"); !strings.Contains(actual, root+"/deep/-/deep-1.0.1.tgz") {
			t.Errorf("expected deep 1.0.1 from %s in:\n%s", root, actual)
		}
	}
}

// Only the archive of the nearest version shows that it is suspicious.
func TestFix_SkipsASuspiciousVersion(t *testing.T) {
	t.Parallel()
	m, scripted := newMirror(t), fakenpm.New()
	scripted.PublishReleases(fakenpm.Release{Name: "fresh", Version: "1.1.0", Scripts: map[string]string{"postinstall": "node index.js"}})
	m.npm.PublishReleases(
		fakenpm.Release{Name: "fresh", Version: "1.0.0", Published: time.Now().AddDate(-1, 0, 0)},
		fakenpm.Release{Name: "fresh", Version: "1.1.0", Published: time.Now().AddDate(0, 0, -10), Tarball: scripted.GetTarball("fresh", "1.1.0")},
		fakenpm.Release{Name: "fresh", Version: "1.2.0", Published: time.Now()})
	m.Start("")
	p := newProject(t, map[string]string{"package.json": freshManifest, "package-lock.json": freshLockfile})
	p.useMirror(m, "")
	assertEqual(t, "changes", formatChanges(p.runCheck(0, "--fix").Fix.Changes), "fresh 1.2.0>1.0.0")
}

func TestFix_RequirementsKeepTheirLayout(t *testing.T) {
	t.Parallel()
	m := startFullMirror(t)
	m.pypi.PublishFile(fakepypi.File{Project: "source", Version: "1.0", Sdist: true, Published: time.Now().AddDate(-1, 0, 0)})
	m.pypi.PublishFile(fakepypi.File{Project: "source", Version: "1.1", Sdist: true, Published: time.Now()})
	const included = "\ufeff# pins\r\nFresh[fast] == 1.2.0 ; python_version >= '3' and os_name != \"x\"  # why\r\nsource==1.1\r\nhost>=1\r\n"
	p := newProject(t, map[string]string{"requirements.txt": "-r base.txt\ndeep==1.0.0", "base.txt": included})
	p.useMirror(m, mirrortest.AdminToken)
	p.runCheck(0, "--fix")
	assertEqual(t, "requirements.txt", p.ReadFile("requirements.txt"), "-r base.txt\ndeep==1.0.1")
	assertEqual(t, "base.txt", p.ReadFile("base.txt"), strings.NewReplacer("1.2.0", "1.1.0", "==1.1", "==1.0").Replace(included))
}

// Poetry builds a source archive that it can download, so the proxy must deny it.
func TestFix_DeniesSourceArchives(t *testing.T) {
	t.Parallel()
	m := startFullMirror(t)
	name, _ := m.pypi.PublishFile(fakepypi.File{Project: "source", Version: "1.0", Sdist: true, Published: time.Now().AddDate(-1, 0, 0)})
	p := newProject(t, map[string]string{"poetry.lock": "[[package]]\nname = 'deep'\nversion = '1.0.0'\n[metadata]\n"})
	p.useMirror(m, mirrortest.AdminToken)
	p.replaceProgram("poetry", "curl -sS "+m.URL+"/pypi/files/source/"+name+"; exit 1")
	if errors := p.runCheck(2, "--fix").Errors; len(errors) != 1 || !strings.Contains(errors[0], "does not build source archives") {
		t.Errorf("got the errors %q, expected the denial", errors)
	}
}

func TestCheckRequest_OneApprovalGrantsWhatRemains(t *testing.T) {
	t.Parallel()
	m := startFullMirror(t)
	p := newProject(t, map[string]string{
		"requirements.txt": "unfixed==1.0.0\nother==1.0.1\n",
		"pylock.toml":      "lock-version = '1.0'\n[[packages]]\nname = 'exact'\nversion = '2.0.0'\n",
	})
	developerToken, binary := m.CreateToken("ada", "default"), mirrortest.GetBinary(t)
	p.useMirror(m, developerToken)
	assertEqual(t, "the exit status without --reason", p.Run(binary, "check", "--request").Code, 2)
	output := p.runCheck(1, "--fix", "--request", "--reason", "the release needs them")
	assertEqual(t, "the request", output.Request.FormatSubject(), "pypi:exact@2.0.0 and 1 more")
	if edits := output.Fix.Edits; len(edits) != 1 || edits[0].File != "pylock.toml" || edits[0].New != "exact 1.9.0" {
		t.Errorf("got the edits %+v, expected one for the lockfile that has no updater", edits)
	}

	p.useMirror(m, m.CreateToken("eve", "security"))
	if approval := p.MustRun(binary, "approve", output.Request.ID).Output; !strings.Contains(approval, "Still refused in these rings: ci\n") {
		t.Errorf("approve does not name the ring ci:\n%s", approval)
	}
	p.useMirror(m, developerToken)
	p.runCheck(0)
	p.useMirror(m, m.CreateToken("build", "ci"))
	p.runCheck(1)
}
