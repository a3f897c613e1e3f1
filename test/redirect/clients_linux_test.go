package redirect

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"crypto/sha512"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"testing"
	"testing/fstest"
	"time"

	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
	"offing/npm"
	"offing/pypi"
)

var (
	nodeProject   = map[string]string{"package.json": `{"name": "app", "version": "1.0.0", "dependencies": {"lib": "*"}}` + "\n"}
	pythonProject = map[string]string{"pyproject.toml": `[project]
name = "app"
version = "1.0.0"
requires-python = ">=3.10"
dependencies = ["py-lib"]
[tool.poetry]
package-mode = false
[tool.pdm]
distribution = false
`}
	rustProject = map[string]string{"Cargo.toml": "[package]\nname = 'app'\nedition = '2024'\n[dependencies]\ndep = '*'\n", "src/main.rs": ""}
)

// clientOutputs caches readClientOutput by script, because starting a client is slow.
var clientOutputs sync.Map

func readClientOutput(t *testing.T, script string) string {
	output, ok := clientOutputs.Load(script)
	if !ok {
		output = strings.TrimSpace(mirrortest.NewShell(t).MustRun("sh", "-c", script).Output)
		clientOutputs.Store(script, output)
	}
	return output.(string)
}

// getYarnRegistry and getPyPIFileRoot execute the clients, so they are independent of Offing's discovery.
func getYarnRegistry(t *testing.T) string {
	return readClientOutput(t, "yarn --silent config get registry 2>/dev/null")
}

func getPyPIFileRoot(t *testing.T) string {
	return "https://" + readClientOutput(t, "python3 -c 'from pip._internal.models.index import PyPI; print(PyPI.file_storage_domain)'")
}

// Each client creates a lockfile, installs from it with empty caches, and is refused once the version is held.
func TestRedirect_LockfilesArePortable(t *testing.T) {
	t.Parallel()
	m := startMirror(t, "")
	const poetry, pdm = "export POETRY_VIRTUALENVS_CREATE=false POETRY_KEYRING_ENABLED=false; ", "export PDM_CHECK_UPDATE=false; "
	const venv = `python3 -m venv --without-pip .venv; export VIRTUAL_ENV="$PWD/.venv"; `
	for _, c := range []struct {
		client, lockfile, lock, install, pkg string
		files                                map[string]string
		// getURL returns a public URL that the lockfile must contain. It is nil if the lockfile has no URLs.
		getURL func(*testing.T) string
		// modes are the commands that lock, install and are refused.
		modes string
	}{
		{"poetry", "poetry.lock", poetry + "poetry lock", venv + poetry + "poetry install", "pypi:py-lib", pythonProject, nil, "exec run run"},
		{"pdm", "pdm.lock", venv + pdm + "pdm lock", venv + pdm + "pdm install", "pypi:py-lib", pythonProject, nil, "exec run run"},
		{"uv", "uv.lock", "offing exec -- uv lock", "uv sync", "pypi:py-lib", pythonProject, getPyPIFileRoot, "run run run"},
		{"uv", "uv.lock", "uv lock", "uv sync --frozen", "pypi:py-lib", pythonProject, getPyPIFileRoot, "exec exec exec"},
		{"yarn", "yarn.lock", "yarn install", "yarn install", "npm:lib", nodeProject, getYarnRegistry, "run run run"},
		{"yarn4", "yarn.lock", "touch yarn.lock; yarn4 install", "yarn4 install", "npm:lib", nodeProject, nil, "run exec exec"},
		{"bun", "bun.lock", "bun install", "bun install", "npm:lib", nodeProject, nil, "run run run"},
		{"bun", "bun.lock", "bun install", "bun install", "npm:lib", nodeProject, nil, "exec exec exec"},
		{"deno", "deno.lock", "deno install", "deno install", "npm:lib", nodeProject, nil, "exec run run"},
		{"pnpm", "pnpm-lock.yaml", "pnpm install", "pnpm install", "npm:lib", nodeProject, nil, "run exec exec"},
		{"npm", "package-lock.json", "npm install", "npm install", "npm:lib", nodeProject, func(*testing.T) string { return npm.Protocol.GetDefaultUpstream() }, "exec run run"},
		{"cargo", "Cargo.lock", "cargo generate-lockfile", "cargo fetch", "crates:dep", rustProject, nil, "exec exec exec"},
	} {
		t.Run(c.client+" "+c.modes, func(t *testing.T) {
			t.Parallel()
			testtool.RequireProgram(t, c.client)
			modes := strings.Fields(c.modes)
			author := m.newUser(t, m.token, c.files)
			author.requireSuccess(modes[0], c.lock)
			lockfile := author.ReadFile(c.lockfile)
			texttest.AssertNotContains(t, lockfile, "127.0.0.1", "localhost", "2.0.0")
			if c.getURL != nil {
				texttest.AssertContains(t, lockfile, `"`+c.getURL(t)+"/")
			}
			files := maps.Clone(c.files)
			files[c.lockfile] = lockfile

			allowed, refused := m.newUser(t, m.token, files), m.newUser(t, m.strictToken, files)
			texttest.AssertContains(t, allowed.requireSuccess(modes[1], c.install), "0 refused", c.pkg+"@1.0.0")
			result := refused.runScript(modes[2], c.install)
			if texttest.AssertContains(t, result.Output, ": 0 installed", "@1.0.0"); result.Code == 0 {
				t.Errorf("exit status 0 for a held version:\n%s", result.Output)
			}
			for _, u := range []user{allowed, refused} {
				if actual := u.ReadFile(c.lockfile); actual != lockfile {
					t.Errorf("the lockfile changed from:\n%s\nto:\n%s", lockfile, actual)
				}
			}
		})
	}
}

// The file URL in a new uv.lock must be the one that the public registry lists, not only one on its host.
func TestRedirect_PyPILinksHaveUpstreamPaths(t *testing.T) {
	t.Parallel()
	m := startMirror(t, "")
	name, content := m.pypi.PublishFile(fakepypi.File{Project: "a-2-b", Version: "1.0", Sdist: true, Filename: "a-2-b-1.0.tar.gz", Published: time.Now().AddDate(0, -1, 0)})
	digest := fmt.Sprintf("%x", sha256.Sum256(content))
	fileURL := fmt.Sprintf("%s/packages/%s/%s/%s/%s", getPyPIFileRoot(t), digest[:2], digest[2:4], digest[4:], name)
	output := m.newUser(t, m.token, nil).requireSuccess("exec", fmt.Sprintf("curl -sSf %sa-2-b/; curl -sSf %s | sha256sum", pypi.Protocol.GetDefaultUpstream(), fileURL))
	texttest.AssertContains(t, output, `href="`+fileURL+"#sha256=", digest+"  -")
}

func TestRedirect_Corepack(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "corepack")
	m := startMirror(t, "")
	var tarball bytes.Buffer
	compressor := gzip.NewWriter(&tarball)
	archive := tar.NewWriter(compressor)
	content := fstest.MapFS{"package/package.json": {Data: []byte("{}"), Mode: 0o644}, "package/bin/yarn.js": {Data: []byte("console.log('yarn executed')"), Mode: 0o644}}
	if err := errors.Join(archive.AddFS(content), archive.Close(), compressor.Close()); err != nil {
		t.Fatal(err)
	}
	m.npm.PublishReleases(fakenpm.Release{Name: "yarn", Version: "1.22.0", Published: time.Now().AddDate(0, -1, 0), Tarball: tarball.Bytes()})
	manifest := fmt.Sprintf(`{"packageManager": "yarn@1.22.0+sha512.%x"}`, sha512.Sum512(tarball.Bytes()))
	files := map[string]string{"package.json": manifest}
	for _, mode := range []string{"run", "exec"} {
		allowed := m.newUser(t, m.token, files)
		texttest.AssertContains(t, allowed.requireSuccess(mode, "corepack yarn"), "yarn executed", "installed npm:yarn@1.22.0")
		if actual := allowed.ReadFile("package.json"); actual != manifest {
			t.Errorf("package.json changed to %s", actual)
		}
	}
	result := m.newUser(t, m.strictToken, files).runScript("run", "corepack yarn")
	if texttest.AssertContains(t, result.Output, "0 installed", "refused   npm:yarn@1.22.0"); result.Code == 0 {
		t.Errorf("exit status 0 for a held version:\n%s", result.Output)
	}
}

func TestRun_TrustStores(t *testing.T) {
	t.Parallel()
	m := startMirror(t, "")
	indexURL := npm.Protocol.GetDefaultUpstream() + "/lib"
	files := map[string]string{
		"Fetch.java": `void main(String[] args) throws Exception { System.out.write(java.net.URI.create(args[0]).toURL().openStream().readAllBytes()); }`,
	}
	for program, script := range map[string]string{
		"curl":    `env -i https_proxy=$https_proxy curl -sSf "$URL"`,
		"node":    `node -e 'fetch(process.env.URL).then(r => r.text()).then(console.log)'`,
		"python3": `python3 -c 'import os, urllib.request as r; print(r.urlopen(os.environ["URL"]).read().decode())'`,
		"java":    `java -Djavax.net.ssl.trustStorePassword=changeit -XX:TieredStopAtLevel=1 Fetch.java "$URL"`,
	} {
		t.Run(program, func(t *testing.T) {
			t.Parallel()
			testtool.RequireProgram(t, program)
			texttest.AssertContains(t, m.newUser(t, m.token, files).requireSuccess("run --env URL="+indexURL, script), indexURL+"/-/lib-1.0.0.tgz")
		})
	}
}
