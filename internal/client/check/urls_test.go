package check_test

import (
	"fmt"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/testtool"
)

// assertRoundTrip calls lock to generate the lockfile name from upstream and from the mirror, and
// asserts that --fix-urls converts each into the other.
func (f *fixture) assertRoundTrip(name, public, mirror string, lock func(root string)) {
	f.t.Helper()
	lockfiles := map[string]string{}
	for _, root := range []string{public, mirror} {
		_ = os.Remove(f.ResolvePath(name))
		_ = os.RemoveAll(f.ResolvePath("node_modules"))
		lock(root)
		lockfiles[root] = f.ReadFile(name)
	}
	f.assertCheck(name+" --strict", 0, "2 allowed")
	f.assertCheck(name+" --fix-urls=public", 0, "rewrote 2 entries to public URLs", "bypasses the mirror")
	if diff := cmp.Diff(lockfiles[public], f.ReadFile(name)); diff != "" {
		f.t.Errorf("%s after --fix-urls=public:\n%s", name, diff)
	}
	f.assertCheck(name+" --strict", 1, "bypass", "--fix-urls=mirror")
	f.assertCheck(name+" --strict --fix-urls=mirror", 0)
	f.assertCheck(name+" --fix-urls=mirror", 0, "No URL needed")
	if diff := cmp.Diff(lockfiles[mirror], f.ReadFile(name)); diff != "" {
		f.t.Errorf("%s after --fix-urls=mirror:\n%s", name, diff)
	}
}

func TestFixURLs_MatchesJavaScriptClients(t *testing.T) {
	for name, command := range map[string][]string{
		"package-lock.json": {"npm", "install", "--package-lock-only", "--no-audit"},
		"yarn.lock":         {"yarn", "install"},
		"bun.lock":          {"bun", "install", "--no-cache"},
	} {
		t.Run(name, func(t *testing.T) {
			testtool.RequireProgram(t, command[0])
			t.Parallel()
			f := newFixture(t, "")
			f.npm.PublishReleases(fakenpm.Release{Name: "@scope/lib", Version: "1.0.0", Published: f.oldPublishTime})
			f.WriteFile("package.json", `{"name": "app", "dependencies": {"alias": "npm:demo@1.0.0", "@scope/lib": "1.0.0"}}`)
			f.assertRoundTrip(name, f.npmServer.URL+"/", f.URL+"/npm/", func(root string) {
				f.WriteFile(".yarnrc", fmt.Sprintf("registry %q\ndisable-self-update-check true\n", root))
				f.MustRun(command[0], append(command[1:], "--registry", root)...)
			})
		})
	}
}

func TestFixURLs_MatchesUV(t *testing.T) {
	testtool.RequireProgram(t, "uv")
	f := newFixture(t, "")
	f.Setenv("UV_NO_CACHE", "1")
	f.Setenv("UV_PYTHON", testtool.RequireProgram(t, "python3"))
	for _, sdist := range []bool{false, true} {
		f.pypi.PublishFile(fakepypi.File{Project: "my-lib", Version: "1.0+local", Sdist: sdist, Published: f.oldPublishTime})
	}
	f.WriteFile("pyproject.toml", "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.9'\ndependencies = ['demo==1.0.0', 'My_Lib']\n")
	public, mirror := f.pypiServer.URL+"/simple/", f.URL+"/pypi/simple/"
	f.assertRoundTrip("uv.lock", public, mirror, func(root string) { f.MustRun("uv", "lock", "--default-index", root) })
	f.MustRun("uv", "sync", "--locked", "--default-index", mirror)
	f.assertRoundTrip("pylock.toml", public, mirror, func(root string) {
		_ = os.Remove(f.ResolvePath("uv.lock"))
		f.MustRun("uv", "export", "--no-header", "--output-file", "pylock.toml", "--default-index", root)
	})
}

func TestFixURLs_SkipsUnsafeRewrites(t *testing.T) {
	private := fakenpm.New()
	server := httptest.NewServer(private)
	t.Cleanup(server.Close)
	f := newFixture(t, fmt.Sprintf("anonymous = 'default'\n[[npm.private]]\nnames = ['acme-*']\nupstream = %q", server.URL))
	private.PublishReleases(fakenpm.Release{Name: "acme-lib", Version: "1.0.0", Published: f.oldPublishTime})
	entry := func(root, name, version, hash string) string {
		return fmt.Sprintf("%s@%s:\n  version %[2]q\n  resolved \"%s/%[1]s/-/%[1]s-%[2]s.tgz%[4]s\"\n", name, version, root, hash)
	}
	for _, c := range []struct {
		lock, target string
		code         int
		reason       string
	}{
		{entry(f.URL+"/npm", "acme-lib", "1.0.0", ""), "public", 0, "it is a private package"},
		{entry(f.URL+"/npm", "demo", "3.0.0", ""), "public", 2, "malware"},
		{entry("https://other.test", "demo", "1.0.0", ""), "mirror", 0, "has no digest"},
		{entry("https://other.test", "demo", "1.0.0", "") + "  integrity sha512-" + strings.Repeat("A", 86) + "==\n", "mirror", 0, "a different digest"},
	} {
		f.WriteFile("yarn.lock", c.lock)
		if output := f.assertCheck("--public-host other.test --fix-urls="+c.target, c.code, c.reason); f.ReadFile("yarn.lock") != c.lock || strings.Contains(output, server.URL) {
			t.Errorf("expected an unchanged lockfile and no private upstream URL in the output; lockfile:\n%s\noutput:\n%s", f.ReadFile("yarn.lock"), output)
		}
	}
}
