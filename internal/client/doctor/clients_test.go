package doctor_test

import (
	"cmp"
	"encoding/json/v2"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"offing/internal/testutil/builtin"

	"offing/internal/client/doctor"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/testtool"
)

// clientCase is a real package manager and a project that depends on "lib" and, for npm, "@s/lib".
type clientCase struct {
	program, lockfile string
	files             map[string]string
	installArgs       string
	// hasPortableLockfile means that the lockfile has no mirror URL. frozenInstallArgs install from such a lockfile.
	hasPortableLockfile bool
	frozenInstallArgs   string
	// installsFromCache means that the package manager can install from its cache without a request.
	installsFromCache bool
	// reinstallArgs replace installArgs for an install that must keep the locked versions.
	reinstallArgs string
	// isProjectOnly and isUserOnly mean that the package manager has configuration in only that scope.
	isProjectOnly, isUserOnly bool
}

var (
	nodeProjectFiles = map[string]string{"package.json": `{"name":"app","version":"1.0.0","license":"MIT","dependencies":{"lib":"*","@s/lib":"*"}}`}
	pyprojectText    = "# Existing comment.\n[project]\nname = \"app\"\nversion = \"1\"\nrequires-python = \">=3.9\"\ndependencies = [\"lib\"]\n"

	clientCases = []clientCase{
		{program: "npm", lockfile: "package-lock.json", files: nodeProjectFiles, installArgs: "install --no-audit", hasPortableLockfile: true, frozenInstallArgs: "ci --no-audit", installsFromCache: true},
		{program: "pnpm", lockfile: "pnpm-lock.yaml", files: nodeProjectFiles, installArgs: "install", reinstallArgs: "install --frozen-lockfile --offline", hasPortableLockfile: true, installsFromCache: true},
		{program: "yarn", lockfile: "yarn.lock", files: nodeProjectFiles, installArgs: "install", installsFromCache: true},
		{program: "yarn4", lockfile: "yarn.lock", files: nodeProjectFiles, installArgs: "install", hasPortableLockfile: true, installsFromCache: true},
		{program: "bun", lockfile: "bun.lock", files: map[string]string{"package.json": nodeProjectFiles["package.json"], "bunfig.toml": "# Existing comment.\n"}, installArgs: "install", installsFromCache: true},
		{program: "deno", lockfile: "deno.lock", files: nodeProjectFiles, installArgs: "install", installsFromCache: true},
		{program: "pip", lockfile: "pylock.toml", installArgs: "lock --disable-pip-version-check lib", isUserOnly: true},
		{program: "uv", lockfile: "uv.lock", files: map[string]string{"pyproject.toml": pyprojectText}, installArgs: "sync", installsFromCache: true},
		{program: "poetry", lockfile: "poetry.lock", files: map[string]string{"pyproject.toml": pyprojectText + "[tool.poetry]\npackage-mode = false\n"}, installArgs: "lock", isProjectOnly: true},
		{
			program: "cargo", lockfile: "Cargo.lock", installArgs: "fetch", hasPortableLockfile: true, installsFromCache: true,
			files: map[string]string{"Cargo.toml": "[package]\nname = \"app\"\nedition = \"2021\"\n[dependencies]\nlib = \"*\"\n", "src/lib.rs": ""},
		},
	}
)

// fixture is a user's shell and a mirror. Each package has an allowed 1.0.0 and a held 1.1.0.
type fixture struct {
	*mirrortest.Mirror
	*mirrortest.Shell
	t      *testing.T
	offing string
	npm    *fake.Server
}

// newFixture starts a mirror with the configuration settings, and limits PATH to programs.
func newFixture(t *testing.T, settings string, programs ...string) *fixture {
	f := &fixture{Mirror: mirrortest.New(t), Shell: mirrortest.NewShell(t), t: t, offing: mirrortest.GetBinary(t)}
	bin := t.TempDir()
	for _, program := range programs {
		// A wrapper script is used instead of a symbolic link, because some programs inspect their own path.
		script := fmt.Sprintf("#!%s\nPATH='%s' exec '%s' \"$@\"\n", testtool.RequireProgram(t, "sh"), os.Getenv("PATH"), testtool.RequireProgram(t, program))
		if err := os.WriteFile(filepath.Join(bin, program), []byte(script), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	f.Setenv("PATH", bin)
	f.Setenv("PIP_CONFIG_FILE", "")
	f.Setenv("POETRY_KEYRING_ENABLED", "false")
	f.Setenv("POETRY_VIRTUALENVS_CREATE", "false")
	f.Setenv("YARN_ENABLE_TELEMETRY", "0")
	f.Setenv("npm_config_update_notifier", "false")

	packages, projects, crates := fakenpm.New(), fakepypi.New(), fakecrates.New()
	for i, days := range []int{30, 2} {
		version, published := fmt.Sprintf("1.%d.0", i), f.Clock.Now().AddDate(0, 0, -days)
		packages.PublishReleases(fakenpm.Release{Name: "lib", Version: version, Published: published}, fakenpm.Release{Name: "@s/lib", Version: version, Published: published})
		projects.PublishFile(fakepypi.File{Project: "lib", Version: version, Published: published})
		crates.PublishCrate(fakecrates.Crate{Name: "lib", Version: version, Published: published})
	}
	f.npm = f.AddUpstream("npm", packages, "/")
	f.AddUpstream("pypi", projects, "/simple/")
	f.AddUpstream("crates", crates, "/index/")
	f.Start(settings)
	return f
}

func (f *fixture) runClient(program, args string) mirrortest.Result {
	f.t.Helper()
	return f.MustRun("sh", "-c", program+" "+args)
}

func (f *fixture) runSetup(token string, args ...string) mirrortest.Result {
	f.t.Helper()
	args = append([]string{"setup", "--server", f.URL}, args...)
	if token == "" {
		return f.Run(f.offing, args...)
	}
	return f.Run("sh", append([]string{"-c", `echo "$0" | "$@" --token-stdin`, token, f.offing}, args...)...)
}

// runDoctor returns the report, and asserts that the exit status is consistent with it.
func (f *fixture) runDoctor(args ...string) (report doctor.Report, text string) {
	f.t.Helper()
	result := f.Run(f.offing, append([]string{"doctor", "--json"}, args...)...)
	if err := json.Unmarshal([]byte(result.Output), &report); err != nil || result.Code != min(len(report.Findings), 1) {
		f.t.Fatalf("doctor exited with %d: %v\n%s", result.Code, err, result.Output)
	}
	return report, result.Output
}

func assertContains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("expected %q in:\n%s", part, text)
		}
	}
}

// findFilesContaining returns the mode of each file below dir that contains text.
func findFilesContaining(dir, text string) map[string]fs.FileMode {
	modes := map[string]fs.FileMode{}
	_ = filepath.Walk(dir, func(path string, info fs.FileInfo, _ error) error {
		if data, _ := os.ReadFile(path); strings.Contains(string(data), text) {
			modes[path] = info.Mode().Perm()
		}
		return nil
	})
	return modes
}

const ringConfig = "[rings.devs]\ncan = [\"install\", \"request\"]\n"

func TestSetup_LifecycleWithRealClients(t *testing.T) {
	t.Parallel()
	for _, c := range clientCases {
		for _, mode := range []string{"user", "user with token", "project with token", "project"} {
			project := strings.HasPrefix(mode, "project")
			if project && c.isUserOnly || !project && c.isProjectOnly || mode == "project" && !c.isProjectOnly {
				continue
			}
			if c.program == "deno" && mode != "user" { // It reads the same files as npm.
				continue
			}
			// These read the token from the same lines of ~/.npmrc in either scope.
			if mode == "user with token" && slices.Contains([]string{"npm", "pnpm", "yarn"}, c.program) {
				continue
			}
			t.Run(c.program+"/"+mode, func(t *testing.T) {
				t.Parallel()
				var f *fixture
				var token string
				if strings.HasSuffix(mode, "token") {
					f = newFixture(t, ringConfig, c.program)
					token = f.CreateToken("dev", "devs")
				} else {
					f = newFixture(t, "", c.program)
				}
				var scope []string
				if project {
					scope = []string{"--project"}
				}
				f.assertLifecycle(c, token, scope)
			})
		}
	}
}

func (f *fixture) assertLifecycle(c clientCase, token string, scope []string) {
	t := f.t
	if c.program == "pip" && f.Run("sh", "-c", "pip lock --help").Code != 0 {
		testtool.SkipOrFail(t, "this pip is too old to write a lockfile; .ci/install installs a newer one")
	}
	for name, text := range c.files {
		f.WriteFile(name, text)
	}
	if result := f.runSetup(token, scope...); result.Code != 0 {
		t.Fatal(result.Output)
	}
	assertContains(t, f.runSetup("", append(scope, "--no-verify")...).Output, "Nothing to change.")
	if token != "" {
		for path, mode := range findFilesContaining(f.Home, token) {
			if mode != 0o600 {
				t.Errorf("%s contains the token and has mode %v, expected 0600", path, mode)
			}
		}
	}

	if output := f.runClient(c.program, c.installArgs).Output; strings.Contains(output, "Unknown") {
		t.Errorf("the package manager reports an unknown setting:\n%s", output)
	}
	lock := f.ReadFile(c.lockfile)
	if !strings.Contains(lock, "1.0.0") || strings.Contains(lock, "1.1.0") || c.hasPortableLockfile && strings.Contains(lock, "127.0.0.1") {
		t.Errorf("expected a lockfile with 1.0.0, without 1.1.0, and without the mirror URL if it is portable:\n%s", lock)
	}
	if token != "" && len(findFilesContaining(f.Dir, token)) > 0 {
		t.Errorf("project files contain the token: %v", findFilesContaining(f.Dir, token))
	}
	f.Setenv("OFFING_TOKEN", token)
	f.MustRun(f.offing, "check", "--server", f.URL, "--strict")
	f.Setenv("OFFING_TOKEN", "")
	if report, text := f.runDoctor(); len(report.Findings) > 0 || len(report.Clients) != 1 || !report.Clients[0].Mirrored || !report.Layers[0].On {
		t.Errorf("expected one mirrored client and no findings after setup: %s", text)
	}
	if token != "" {
		return // The remaining steps do not depend on the token.
	}

	if c.frozenInstallArgs != "" { // A user without the mirror installs from upstream.
		otherUser := mirrortest.NewShell(t)
		otherUser.WriteFile("package.json", c.files["package.json"])
		otherUser.WriteFile(c.lockfile, lock)
		otherUser.MustRun(c.program, append(strings.Fields(c.frozenInstallArgs), "--registry", f.npm.URL)...)
	}
	if c.installsFromCache {
		for i, target := range [][2]string{{"npm", "lib"}, {"npm", "@s/lib"}, {"PyPI", "lib"}, {"crates.io", "lib"}} {
			f.OSV.AddRecords(osvtest.NewMalware(fmt.Sprint("MAL-2026-", i), target[0], target[1], "1.0.0"))
		}
		f.SyncOSV()
		report, text := f.runDoctor()
		if len(report.Findings) != 1 || report.Findings[0].Kind != "cache" {
			t.Errorf("expected one cache finding for the cached malware: %s", text)
		}
		if assertContains(t, text, ":lib@1.0.0 is", "MAL-2026-"); c.files["package.json"] != "" {
			assertContains(t, text, "npm:@s/lib@1.0.0 is")
		}
		f.assertEviction(c)
	}

	f.MustRun(f.offing, append([]string{"setup", "--undo"}, scope...)...)
	for name, text := range c.files {
		if actual := f.ReadFile(name); actual != text && name != "package.json" { // Yarn 4 reformats package.json.
			t.Errorf("undo did not restore %s:\n%s", name, actual)
		}
	}
	if report, text := f.runDoctor("--server", f.URL); report.Clients[0].Mirrored || !slices.ContainsFunc(report.Findings, func(finding doctor.Finding) bool { return finding.Kind == "registry" }) {
		t.Errorf("expected a registry finding after undo: %s", text)
	}
}

// assertEviction asserts that, after "doctor --fix", installing the locked malware needs a download that the mirror denies.
func (f *fixture) assertEviction(c clientCase) {
	if report, text := f.runDoctor("--fix"); len(report.Findings) > 0 || !strings.Contains(text, ":lib@1.0.0 from the cache of "+c.program) {
		f.t.Errorf("expected an eviction and no findings: %s", text)
	}
	for _, installed := range []string{"node_modules", ".venv", ".yarn", ".pnp.cjs"} {
		_ = os.RemoveAll(f.ResolvePath(installed))
	}
	if result := f.Run("sh", "-c", c.program+" "+cmp.Or(c.reinstallArgs, c.installArgs)); result.Code == 0 {
		f.t.Errorf("the malware was installed again:\n%s", result.Output)
	}
}

// The sandbox uses both mechanisms. Each must suffice alone, except that cargo has no environment variable.
func TestSetup_FilesAndEnvVarsEachSuffice(t *testing.T) {
	t.Parallel()
	programs := []string{"npm", "pnpm", "yarn", "yarn4", "bun", "pip", "uv", "cargo"}
	files := newFixture(t, "", programs...)
	for name, data := range builtin.Ecosystems.BuildConfigFiles(files.URL) {
		files.WriteFile(filepath.Join(files.Home, name), string(data))
	}
	shell := newFixture(t, "", programs[:7]...)
	for _, variable := range builtin.Ecosystems.BuildEnvVars(shell.URL) {
		name, value, _ := strings.Cut(variable, "=")
		shell.Setenv(name, value)
	}
	for _, f := range []*fixture{files, shell} {
		if report, text := f.runDoctor("--server", f.URL); len(report.Findings) > 0 || len(report.Clients) < 7 {
			t.Error(text)
		}
	}
}

func TestSetup_ShellSnippetConfiguresCargo(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "", "cargo")
	for name, text := range clientCases[len(clientCases)-1].files {
		f.WriteFile(name, text)
	}
	assertContains(t, f.MustRun("sh", "-c", `eval "$("$0" setup --print --server "$1")" && cargo fetch`, f.offing, f.URL).Output, "lib v1.0.0")
}

func TestDoctor_ReportsBypasses(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "", "npm", "pnpm", "yarn", "yarn4", "bun", "pip", "uv", "cargo")
	f.runSetup("", "--no-verify")
	f.WriteFile("package.json", "{}")
	f.WriteFile(".npmrc", "@acme:registry=https://user:hunter2@scoped.test/\n")
	f.WriteFile(".yarnrc.yml", "npmScopes:\n  acme:\n    npmRegistryServer: https://scoped.test/\n")
	f.WriteFile("uv.toml", "[[index]]\nurl = \"https://extra.test/simple/\"\n")
	f.WriteFile(".cargo/config.toml", "[registries.other]\nindex = \"sparse+https://other.test/\"\n")
	f.WriteFile("yarn.lock", "# yarn lockfile v1\n\nlib@1:\n  version \"1.0.0\"\n  resolved \"https://direct.test/lib/-/lib-1.0.0.tgz\"\n")
	pipConf := filepath.Join(f.Home, ".config/pip/pip.conf")
	f.WriteFile(pipConf, f.ReadFile(pipConf)+"extra-index-url =\n  https://extra.test/simple/\n")
	f.Setenv("PIP_INDEX_URL", "https://user:hunter2@variable.test/simple/")
	f.Setenv("BUN_CONFIG_REGISTRY", "https://variable.test/npm/")
	f.WriteFile(filepath.Join(f.Home, ".yarnrc"), "")

	report, text := f.runDoctor()
	for _, expected := range [][3]string{
		{"setting", "npm", "scoped.test"}, {"setting", "pnpm", "scoped.test"}, {"setting", "yarn", "scoped.test"}, {"setting", "yarn4", "scoped.test"},
		{"setting", "bun", "scoped.test"}, {"variable", "bun", "BUN_CONFIG_REGISTRY"}, {"variable", "pip", "PIP_INDEX_URL"},
		{"setting", "pip", "extra.test"}, {"setting", "uv", "extra.test"}, {"setting", "cargo", "other.test"},
		{"lockfile", "yarn.lock", "bypass"}, {"drift", ".yarnrc", "registry"},
	} {
		if !slices.ContainsFunc(report.Findings, func(finding doctor.Finding) bool {
			return finding.Kind == expected[0] && filepath.Base(finding.Subject) == expected[1] && strings.Contains(finding.Problem, expected[2]) && finding.Fix != ""
		}) {
			t.Errorf("expected a finding that matches %q", expected)
		}
	}
	if strings.Contains(text, "hunter2") || t.Failed() {
		t.Error(text)
	}
}

// Homebrew is not installable here, so a script imitates how "brew config" reads brew.env and prints it.
func TestDoctor_Homebrew(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	f.WriteFile("bin/brew", "#!"+testtool.RequireProgram(t, "sh")+"\nwhile IFS== read -r name value; do echo \"$name: $value\"; done < $HOME/.homebrew/brew.env\n")
	if err := os.Chmod(f.ResolvePath("bin/brew"), 0o755); err != nil {
		t.Fatal(err)
	}
	f.Setenv("PATH", f.ResolvePath("bin"))
	f.runSetup("")
	if report, text := f.runDoctor(); len(report.Findings) > 0 || !report.Clients[0].Mirrored {
		t.Error(text)
	}
	env := filepath.Join(f.Home, ".homebrew/brew.env")
	f.WriteFile(env, f.ReadFile(env)+"HOMEBREW_ARTIFACT_DOMAIN_NO_FALLBACK=false\nHOMEBREW_API_DOMAIN=https://other.test\nHOMEBREW_BOTTLE_DOMAIN=https://other.test\nHOMEBREW_NO_INSTALL_FROM_API=1\n")
	_, text := f.runDoctor()
	assertContains(t, text, "NO_FALLBACK is not set", "API_DOMAIN does not point to the mirror", "BOTTLE_DOMAIN bypasses", "FROM_API bypasses")
}

func TestSetup_TokenValidationAndMasking(t *testing.T) {
	t.Parallel()
	f := newFixture(t, ringConfig, "uv")
	token := f.CreateToken("dev", "devs")
	for input, reason := range map[string]string{"": "requires a token", mirrortest.AdminToken: "can grant", token + "x": "rejected the token", "two words": "invalid characters", " ": "contains no token"} {
		result := f.runSetup(input)
		if assertContains(t, result.Output, reason); result.Code != 2 {
			t.Errorf("%q: exit status %d, expected 2", input, result.Code)
		}
	}
	diff := f.runSetup(token, "--dry-run").Output
	assertContains(t, diff, "+[[index]]", "[masked]")
	if remaining, _ := os.ReadDir(f.Home); len(remaining) > 0 {
		t.Errorf("rejected and dry runs wrote files: %v", remaining)
	}
	f.runSetup(token)
	output := diff + f.runSetup("", "--undo", "--dry-run", "--json").Output
	for target, part := range map[string]string{"shell": "export PIP_INDEX_URL=", "dockerfile": "ENV ", "ci": "offing why", "brew": "x-reason", "agent": "younger than 7d"} {
		text := f.MustRun(f.offing, "setup", "--print", target).Output
		assertContains(t, text, part)
		output += text
	}
	if strings.Contains(output, token) {
		t.Errorf("the output contains the token:\n%s", output)
	}
}

func TestDoctor_ReportsLayers(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "")
	listActiveLayers := func() (names []string) {
		report, _ := f.runDoctor("--server", f.URL)
		for _, layer := range report.Layers {
			if layer.On {
				names = append(names, layer.Name)
			}
		}
		return names
	}
	if actual := listActiveLayers(); !slices.Equal(actual, []string{"mirror"}) {
		t.Errorf("active layers before installing the hook: %v", actual)
	}
	f.WriteFile("the hook.toml", "[review]\nmodel = \"reviewer\"\nurl = \"http://127.0.0.1:9\"\n")
	f.MustRun(f.offing, "hook", "install", "--only", "claude", "--config", "the hook.toml")
	f.Setenv("OFFING_RUN", "1")
	f.Stop()
	if actual := listActiveLayers(); !slices.Equal(actual, []string{"hook:claude", "reviewer", "run"}) {
		t.Errorf("active layers with the hook installed and the mirror stopped: %v", actual)
	}
}
