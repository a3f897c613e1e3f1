package golden

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"offing/internal/testutil/fakebrew"
	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/wait"
)

const (
	adminToken     = "offing_adminadminadminadminadmin0"
	day            = 24 * time.Hour
	commandTimeout = time.Minute
)

// fixture runs the binary with an empty home directory and records its output.
type fixture struct {
	*transcript
	binary  string
	rootDir string
	workDir string
	env     []string // a later entry overrides an earlier one

	// The remaining fields are set by startUpstreams and startServer.
	npm            *fakenpm.Registry
	pypi           *fakepypi.Registry
	brew           *fakebrew.Registry
	osv            *osvtest.Export
	bottle         fakebrew.Bottle
	upstreamConfig string
	serverURL      string
	stopServer     func()
}

func newFixture(t *testing.T) *fixture {
	if runtime.GOOS != "linux" {
		t.Skip("the golden files contain Linux paths")
	}
	t.Parallel()
	f := &fixture{binary: mirrortest.GetBinary(t), rootDir: t.TempDir(), transcript: newTranscript(t)}
	f.workDir = f.resolvePath("work")
	for _, name := range []string{"home", "work", "tmp", "bin"} {
		assertNoError(t, os.Mkdir(f.resolvePath(name), 0o755))
	}
	f.addPlaceholder(f.rootDir, "<root>")
	f.addPlaceholder(f.binary, "<offing>")
	// The proxy rejects every request for a host other than loopback.
	proxyURL := f.serveHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		http.Error(w, "tests must not connect to "+r.Host, http.StatusForbidden)
	}))
	f.env = []string{
		"HOME=" + f.resolvePath("home"), "TMPDIR=" + f.resolvePath("tmp"), "PATH=" + f.resolvePath("bin"),
		"HTTP_PROXY=" + proxyURL, "HTTPS_PROXY=" + proxyURL, "NO_PROXY=127.0.0.1", "NO_COLOR=1",
		"OFFING_SERVER=" + proxyURL, // Never fall back to a mirror on the default port.
		"OFFING_INSPECT_MODE=off",   // The held lib@1.2.0 would be suspicious, and background scans would race with the transcript.
	}
	return f
}

// newServerFixture returns a fixture with a running server and the admin token in OFFING_TOKEN.
func newServerFixture(t *testing.T) *fixture {
	f := newFixture(t)
	f.startUpstreams()
	f.startServer("")
	return f
}

func (f *fixture) resolvePath(name string) string { return filepath.Join(f.rootDir, name) }

// writeFile writes a file below rootDir and returns its absolute path.
func (f *fixture) writeFile(name, content string) string {
	f.t.Helper()
	path := f.resolvePath(name)
	assertNoError(f.t, os.MkdirAll(filepath.Dir(path), 0o755))
	assertNoError(f.t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

func (f *fixture) readFile(name string) []byte {
	f.t.Helper()
	content, err := os.ReadFile(f.resolvePath(name))
	assertNoError(f.t, err)
	return content
}

func (f *fixture) serveHandler(handler http.Handler) (url string) {
	server := httptest.NewServer(handler)
	f.t.Cleanup(server.Close)
	return server.URL
}

// startUpstreams starts fake registries with at least one package for each verdict.
func (f *fixture) startUpstreams() {
	old, recent := f.startTime.Add(-100*day), f.startTime.Add(-day)
	f.npm = fakenpm.New()
	f.npm.PublishReleases(
		fakenpm.Release{Name: "lib", Version: "1.0.0", Published: old},
		fakenpm.Release{Name: "lib", Version: "1.1.0", Published: f.startTime.Add(-10 * day)},
		fakenpm.Release{Name: "lib", Version: "1.2.0", Published: recent,
			Dependencies: map[string]string{"dependency": "^1.0.0"}, Scripts: map[string]string{"postinstall": "true"}},
		fakenpm.Release{Name: "dependency", Version: "1.0.0", Published: f.startTime.Add(-2 * day)},
		fakenpm.Release{Name: "recent", Version: "1.0.0", Published: recent},
		fakenpm.Release{Name: "recent", Version: "2.0.0", Published: recent},
		fakenpm.Release{Name: "prerelease", Version: "1.0.0-rc.1", Published: old},
		fakenpm.Release{Name: "@scope/Name", Version: "1.0.0", Published: old},
		fakenpm.Release{Name: "undated", Version: "1.0.0"},
		fakenpm.Release{Name: "malicious", Version: "1.0.0", Published: old},
		fakenpm.Release{Name: "vulnerable", Version: "1.0.0", Published: old},
		fakenpm.Release{Name: "vulnerable", Version: "1.0.1", Published: old},
		fakenpm.Release{Name: "removed", Version: "1.0.0", Published: old},
		fakenpm.Release{Name: "removed", Version: "1.0.1", Published: old},
	)
	f.pypi = fakepypi.New()
	f.pypi.PublishFile(fakepypi.File{Project: "tool", Version: "1.0", Published: old, RequiresPython: ">=3.9"})
	f.pypi.PublishFile(fakepypi.File{Project: "tool", Version: "1.0", Published: recent, Sdist: true})
	f.pypi.PublishFile(fakepypi.File{Project: "tool", Version: "2.0", Published: recent})
	crates := fakecrates.New()
	crates.PublishCrate(fakecrates.Crate{Name: "part", Version: "1.0.0", Published: old})
	crates.PublishCrate(fakecrates.Crate{Name: "part", Version: "1.1.0", Published: recent})
	f.brew = fakebrew.New(time.Now)
	f.brew.PublishFormula(fakebrew.Formula{Name: "zlib", Version: "1.3", Created: old, Tag: "all", Revision: 1, Rebuild: 1, Scheme: 1})
	f.bottle = f.brew.PublishFormula(fakebrew.Formula{Name: "xz", Version: "5.0", Created: old, Dependencies: []string{"zlib"}})
	f.brew.AddAlias("lzma", "xz")
	f.brew.SetCask("editor", "1.0")
	f.brew.SignIndexAt(f.startTime.Add(-time.Minute))

	vulnerability := osvtest.NewVulnerability("GHSA-test-0001", "npm", "vulnerable", "0", "1.0.1", "HIGH")
	vulnerability.Aliases, vulnerability.Summary = []string{"CVE-2026-0001"}, "Prototype pollution"
	f.osv = osvtest.NewExport()
	f.osv.AddRecords(vulnerability, osvtest.NewMalware("MAL-2026-1", "npm", "malicious", "1.0.0"))

	brewURL := f.serveHandler(f.brew)
	f.upstreamConfig = fmt.Sprintf(`
storage = %q
osv.source = %q
npm.upstream = "%s/"
pypi.upstream = "%s/simple/"
crates.upstream = "%s/index/"
go.upstream = "https://proxy.test/"
maven.upstream = "https://maven.test/"
brew = {api = "%s/api", bottles = %[6]q, key = %q, platforms = ["x86_64_linux"]}
rings.agents = {min_age = "14d", contact = "security@example.test"}
`, f.resolvePath("store"), f.serveHandler(f.osv), f.serveHandler(f.npm), f.serveHandler(f.pypi), f.serveHandler(crates),
		brewURL, f.writeFile("brew.pem", string(fakebrew.PublicKey())))
}

// startServer runs `offing serve` until stopServer or the end of the test, and waits until it is ready.
// extraConfig is appended to the configuration file, and extraEnv applies to the server only.
func (f *fixture) startServer(extraConfig string, extraEnv ...string) {
	f.t.Helper()
	configPath := f.writeFile("offing.toml", f.upstreamConfig+extraConfig)
	address := mirrortest.FindFreeAddress(f.t)
	f.serverURL = "http://" + address
	f.addPlaceholder(address, "<mirror>")
	// The default state_dir is below the client's state directory, which other tests record.
	extraEnv = append(extraEnv, "OFFING_ADMIN_TOKEN="+adminToken, "OFFING_STATE_DIR="+f.resolvePath("server-state"))
	f.stopServer = f.startProcess("serve.log", extraEnv, "serve", "--config", configPath, "--listen", address)
	f.env = append(f.env, "OFFING_SERVER="+f.serverURL, "OFFING_TOKEN="+adminToken)
	wait.UntilTrue(f.t, "/readyz returns 200", func() bool {
		response, err := http.Get(f.serverURL + "/readyz")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	})
}

// startProcess runs the binary in the background. Its standard output goes to outputName, below rootDir.
// The returned function sends SIGTERM and waits for the process; it also runs when the test ends.
func (f *fixture) startProcess(outputName string, extraEnv []string, args ...string) (stop func()) {
	f.t.Helper()
	output, err := os.Create(f.resolvePath(outputName))
	assertNoError(f.t, err)
	defer output.Close()
	var stderr bytes.Buffer
	ctx, cancel := context.WithCancel(context.Background())
	command := f.newCommand(ctx, extraEnv, args)
	command.Stdout, command.Stderr = output, &stderr
	command.Cancel = func() error { return command.Process.Signal(syscall.SIGTERM) }
	stop = sync.OnceFunc(func() {
		cancel()
		_ = command.Wait() // The error is always the cancellation.
		if f.t.Failed() {
			f.t.Logf("standard error of offing %s:\n%s", args[0], &stderr)
		}
	})
	f.t.Cleanup(stop)
	assertNoError(f.t, command.Start())
	return stop
}

func (f *fixture) newCommand(ctx context.Context, extraEnv, args []string) *exec.Cmd {
	command := exec.CommandContext(ctx, f.binary, args...)
	command.Dir, command.Env, command.WaitDelay = f.workDir, slices.Concat(f.env, extraEnv), commandTimeout
	return command
}

// invocation is the input of one run of the binary, apart from its arguments.
type invocation struct {
	env   []string
	stdin string
}

type commandResult struct {
	stdout, stderr []byte
	exitCode       int
}

func (f *fixture) runCommand(input invocation, args ...string) commandResult {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.t.Context(), commandTimeout)
	defer cancel()
	var stdout, stderr bytes.Buffer
	command := f.newCommand(ctx, input.env, args)
	command.Stdin, command.Stdout, command.Stderr = strings.NewReader(input.stdin), &stdout, &stderr
	if err := command.Run(); err != nil {
		if _, exited := errors.AsType[*exec.ExitError](err); !exited || ctx.Err() != nil {
			f.t.Fatalf("offing %q: %v\n%s", args, err, &stderr)
		}
	}
	return commandResult{stdout.Bytes(), stderr.Bytes(), command.ProcessState.ExitCode()}
}

// recordCommand is recordInvocation with no standard input and no extra variables.
func (f *fixture) recordCommand(commandLine string) []byte {
	f.t.Helper()
	return f.recordInvocation(invocation{}, strings.Fields(commandLine)...)
}

// recordExitCode runs a command that has no JSON output, and records its exit code.
func (f *fixture) recordExitCode(commandLine string) {
	f.t.Helper()
	f.writeHeading("offing %s", commandLine)
	f.writeLine("exit %d", f.runCommand(invocation{}, strings.Fields(commandLine)...).exitCode)
}

// recordInvocation runs the binary, records its exit code and the JSON on its standard output, and returns that output.
func (f *fixture) recordInvocation(input invocation, args ...string) []byte {
	f.t.Helper()
	result := f.runCommand(input, args...)
	f.registerIDs(result.stdout)
	f.writeHeading("offing %s", strings.Join(args, " "))
	f.writeLine("exit %d", result.exitCode)
	f.writeJSON(result.stdout)
	if len(result.stderr) > 0 {
		f.t.Logf("offing %q: %s", args, result.stderr)
	}
	return result.stdout
}

type httpResult struct {
	status int
	header http.Header
	body   []byte
}

// sendRequest sends a request such as "GET /npm/lib". headers are pairs of a name and a value.
func (f *fixture) sendRequest(token, requestLine, body string, headers ...string) httpResult {
	f.t.Helper()
	method, path, _ := strings.Cut(requestLine, " ")
	request, err := http.NewRequestWithContext(f.t.Context(), method, f.serverURL+path, strings.NewReader(body))
	assertNoError(f.t, err)
	request.Header.Set("User-Agent", "golden/1")
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	if body != "" {
		request.Header.Set("Content-Type", "application/json")
	}
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	response, err := http.DefaultClient.Do(request)
	assertNoError(f.t, err)
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	assertNoError(f.t, err)
	return httpResult{response.StatusCode, response.Header, content}
}

// callAPI sends a request such as "GET whoami" to a route below /api/v1/.
func (f *fixture) callAPI(token, requestLine, body string) httpResult {
	f.t.Helper()
	result := f.sendRequest(token, strings.Replace(requestLine, " ", " /api/v1/", 1), body)
	f.registerIDs(result.body)
	return result
}

// mustCallAPI is callAPI for a request that must succeed. It returns the response body.
func (f *fixture) mustCallAPI(token, requestLine, body string) []byte {
	f.t.Helper()
	result := f.callAPI(token, requestLine, body)
	if result.status != http.StatusOK {
		f.t.Fatalf("%s: status = %d, expected 200\n%s", requestLine, result.status, result.body)
	}
	return result.body
}

// recordAPI is callAPI, and records the status, content type and body of the response.
func (f *fixture) recordAPI(token, requestLine, body string) []byte {
	f.t.Helper()
	result := f.callAPI(token, requestLine, body)
	f.writeHeading("%s", strings.TrimSpace(requestLine+" "+body))
	f.writeLine("%d %s", result.status, result.header.Get("Content-Type"))
	if result.header.Get("Content-Type") == "application/json" {
		f.writeJSON(result.body)
	}
	return result.body
}

// createToken creates a token in the ring "agents" and returns its secret.
func (f *fixture) createToken(name string) string {
	f.t.Helper()
	return getString(f.t, f.mustCallAPI(adminToken, "POST tokens", fmt.Sprintf(`[{"name":%q,"ring":"agents"}]`, name)), 0, "token")
}

// generateTraffic requests an index, an allowed file and a denied file, in the session "job-1".
func (f *fixture) generateTraffic(token string) {
	f.t.Helper()
	for _, path := range []string{"/npm/lib", "/npm/lib/-/lib-1.0.0.tgz", "/npm/lib/-/lib-1.2.0.tgz"} {
		f.sendRequest(token, "GET "+path, "", "Offing-Session", "job-1")
	}
}

var idPattern = regexp.MustCompile(`"(?:id|rule)": ?"([a-z2-7]{10})"`)

// registerIDs gives each random rule, request or token ID in a JSON document a placeholder.
func (f *fixture) registerIDs(document []byte) {
	for _, match := range idPattern.FindAllSubmatch(document, -1) {
		f.addPlaceholder(string(match[1]), "<id>")
	}
}
