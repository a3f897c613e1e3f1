package fix_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/ecosystem"
	"offing/internal/testutil/archivetest"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
)

const (
	nodeManifest = `{
	"name": "app",
	"private": true,
	"scripts": {
		"preinstall": "touch ~/` + scriptMarker + `"
	},
	"workspaces": [
		"packages/*"
	],
	"dependencies": {
		"fresh": "^1.1.0",
		"host": "^1.0.0",
		"old-fresh": "npm:fresh@~1.0.0"
	}
}
`
	memberManifest = `{
	"name": "member",
	"version": "1.0.0",
	"dependencies": {
		"exact": "2.0.0",
		"parent": "^1.0.0"
	}
}
`
	pythonManifest = `[project]
name = "app"
version = "1.0.0"
requires-python = ">=3.10"
dependencies = [
  "exact==2.0.0",
  "fresh>=1", "host", "parent<2",
]
[tool.poetry]
package-mode = false
`
	rustManifest = `[package]
name = "app"
edition = "2024"
[dependencies]
fresh = "1"
host = "1"
exact = { version = "=2.0.0" }
parent = "1"
`
	expectedChanges = "added >1.0.0, child 1.0.0>1.0.1, core 1.2.0>1.1.0, deep 1.0.0>1.0.1, dropped 1.0.0>, fresh 1.2.0>1.1.0, parent 1.0.0>1.1.0"
)

// Each client locks a project elsewhere. --fix must move fresh and core down, deep up to its nearest fix, and parent up to the
// first version that pins a fixed child. It must keep host, other and old-fresh, which have newer versions, and exact and unfixed,
// which cannot move.
func TestFix_RealClients(t *testing.T) {
	t.Parallel()
	allReleases := slices.Concat(lockedReleases, laterReleases)
	origin, lenient, m := newMirror(t, lockedReleases...), newMirror(t, allReleases...), newMirror(t, allReleases...)
	origin.Start("mode = 'report'")
	lenient.Start("mode = 'report'")
	m.startEnforcing()
	token := m.CreateToken("ada", "default")
	node := map[string]string{"package.json": nodeManifest, "packages/member/package.json": memberManifest, "pnpm-workspace.yaml": "packages: ['packages/*']\n"}
	python := map[string]string{"pyproject.toml": pythonManifest}
	const nodeEdit, pythonEdit = `packages/member/package.json:5 "exact": "1.9.0",`, `pyproject.toml:6 "exact==1.9.0",`
	for _, c := range []struct {
		client, lockfile string
		files            map[string]string
		// verify must fail or change the lockfile unless that is complete and matches the manifest.
		lock, verify, edit string
	}{
		{"poetry", "poetry.lock", python, "POETRY_VIRTUALENVS_CREATE=false poetry lock", "poetry check --lock", pythonEdit},
		{"npm", "package-lock.json", node, "npm install --package-lock-only --ignore-scripts --no-audit", "npm ci --ignore-scripts --no-audit", nodeEdit},
		{"yarn", "yarn.lock", node, "yarn install --ignore-scripts; rm -rf node_modules packages/*/node_modules", "yarn install --ignore-scripts", nodeEdit},
		{"yarn4", "yarn.lock", node, "touch yarn.lock; yarn4 install --mode=update-lockfile", "yarn4 install --immutable --mode=skip-build", nodeEdit},
		{"pnpm", "pnpm-lock.yaml", node, "pnpm install --lockfile-only --ignore-scripts", "pnpm install --frozen-lockfile --ignore-scripts", nodeEdit},
		{"bun", "bun.lock", node, "bun install --lockfile-only --ignore-scripts", "bun install --frozen-lockfile --ignore-scripts; bun install --lockfile-only", nodeEdit},
		{"uv", "uv.lock", python, "uv lock", "uv sync --locked", pythonEdit},
		{
			"pip", "requirements.txt", map[string]string{"requirements.in": "exact==2.0.0\nfresh\nhost\nparent\n"},
			"uv pip compile --generate-hashes --output-file requirements.txt requirements.in",
			"uv venv; uv pip install --require-hashes -r requirements.txt", "requirements.in:1 exact==1.9.0",
		},
		{
			"cargo", "Cargo.lock", map[string]string{"Cargo.toml": rustManifest, "src/main.rs": ""},
			"cargo generate-lockfile", "cargo fetch --locked", `Cargo.toml:7 exact = { version = "=1.9.0" }`,
		},
	} {
		t.Run(c.client, func(t *testing.T) {
			t.Parallel()
			testtool.RequireProgram(t, c.client)
			p := newProject(t, c.files)
			p.useMirror(origin, "")
			p.runRedirected(c.lock)
			p.useMirror(m, token)
			// setup selects the mirror's URL in every client, which must not reach the lockfile.
			p.MustRun("sh", "-c", `echo "$OFFING_TOKEN" | "$0" setup --no-verify --token-stdin`, mirrortest.GetBinary(t))

			output := p.runCheck(1, "--fix")
			expected := expectedChanges
			if c.client == "pip" {
				expected = strings.Replace(expected, "dropped 1.0.0>, ", "", 1)
			}
			assertEqual(t, "changes", formatChanges(output.Fix.Changes), expected)
			assertEqual(t, "refused, fixed and remaining entries", [3]int{output.Fix.RefusedCount, output.Fix.FixedCount, len(output.Findings)}, [3]int{6, 4, 2})
			var edits []string
			for _, edit := range output.Fix.Edits {
				edits = append(edits, fmt.Sprintf("%s:%d %s", edit.File, edit.Line, edit.New))
			}
			assertEqual(t, "edits", strings.Join(edits, "\n"), c.edit)
			for name, text := range c.files {
				assertEqual(t, name, p.ReadFile(name), text)
			}
			lockfile := p.ReadFile(c.lockfile)
			if strings.Contains(lockfile, "127.0.0.1") || strings.Contains(lockfile, "offing") {
				t.Errorf("the lockfile has a local address:\n%s", lockfile)
			}
			for _, path := range []string{p.Home + "/" + scriptMarker, p.ResolvePath("node_modules"), p.ResolvePath("packages/member/node_modules"), p.ResolvePath(".venv")} {
				assertEqual(t, path+" exists", ecosystem.PathExists(path), false)
			}

			checkout := newProject(t, c.files)
			checkout.WriteFile(c.lockfile, lockfile)
			checkout.useMirror(lenient, "")
			checkout.runRedirected(c.verify)
			assertEqual(t, "the lockfile after an install", checkout.ReadFile(c.lockfile), lockfile)
		})
	}
}

// The package without a wheel has a build backend that declares its dependencies. --fix must keep its entry, move its
// held dependency, and not run the backend.
func TestFix_PythonPackageWithoutWheel(t *testing.T) {
	t.Parallel()
	const backend = `import os
def prepare_metadata_for_build_wheel(directory, config_settings=None):
    open(os.path.expanduser("~/` + scriptMarker + `"), "w").close()
    os.mkdir(directory + "/legacy-1.0.dist-info")
    with open(directory + "/legacy-1.0.dist-info/METADATA", "w") as file:
        file.write("Metadata-Version: 2.1\nName: legacy\nVersion: 1.0\nRequires-Dist: core>=1\nRequires-Dist: other; os_name == 'nt'\n")
        file.write("Provides-Extra: cli\nRequires-Dist: dropped<2; extra == 'cli'\n")
    return "legacy-1.0.dist-info"
`
	archive := archivetest.Files{
		"PKG-INFO": "Metadata-Version: 1.1\nName: legacy\nVersion: 1.0\n", "backend.py": backend,
		"pyproject.toml": "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n",
	}.BuildTarGzip("legacy-1.0/")
	lenient, m := newMirror(t, lockedReleases...), newMirror(t, lockedReleases...)
	for _, mirror := range []*testMirror{lenient, m} {
		mirror.pypi.PublishFile(fakepypi.File{Project: "legacy", Version: "1.0", Published: time.Now().AddDate(-1, 0, 0).Truncate(time.Hour), Sdist: true, Content: archive})
	}
	lenient.Start("mode = 'report'")
	m.Start("")
	manifest := "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.10'\ndependencies = ['legacy[cli]']\n[tool.poetry]\npackage-mode = false\n"
	for client, verify := range map[string]string{"uv": "uv lock --locked", "poetry": "poetry check --lock"} {
		t.Run(client, func(t *testing.T) {
			t.Parallel()
			testtool.RequireProgram(t, client)
			p := newProject(t, map[string]string{"pyproject.toml": manifest})
			p.useMirror(lenient, "")
			p.runRedirected("POETRY_VIRTUALENVS_CREATE=false " + client + " lock; rm ~/" + scriptMarker)
			getEntry := func() string {
				_, entry, _ := strings.Cut(p.ReadFile(client+".lock"), "[[package]]\nname = \"legacy\"")
				entry, _, _ = strings.Cut(entry, "[[package]]")
				return entry
			}
			entry := getEntry()
			p.useMirror(m, "")
			assertEqual(t, "changes", formatChanges(p.runCheck(0, "--fix").Fix.Changes), "core 1.2.0>1.1.0")
			assertEqual(t, "the backend ran", ecosystem.PathExists(p.Home+"/"+scriptMarker), false)
			assertEqual(t, "the entry lists its dependency", strings.Contains(entry, "dropped"), true)
			assertEqual(t, "the entry", getEntry(), entry)
			p.runRedirected(verify)
		})
	}
}
