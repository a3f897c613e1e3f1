package redirect

import (
	"encoding/json/v2"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/ecosystem"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
	"offing/npm"
	"offing/pypi"
	"offing/registry"
)

// printStatus is a shell function that prints the HTTP status for its curl arguments, or 000.
const printStatus = `status() { curl -s -o /dev/null -w '%{http_code} ' "$@" || true; }; `

func TestRun_RegistryHostsCannotBeAllowed(t *testing.T) {
	t.Parallel()
	m := startMirror(t, "")
	u := m.newUser(t, m.token, nil)
	for _, root := range []string{getYarnRegistry(t), getPyPIFileRoot(t), npm.Protocol.GetDefaultUpstream()} {
		host := ecosystem.GetHostname(root)
		_, domain, _ := strings.Cut(host, ".")
		for _, entry := range []string{host, strings.ToUpper(host) + ".:443", "*." + domain} {
			result := u.runScript("run --allow "+entry, "echo command-executed")
			if result.Code != 2 || !strings.Contains(result.Output, "cannot be allowed") || strings.Contains(result.Output, "command-executed") {
				t.Errorf("--allow %s: exit status %d:\n%s", entry, result.Code, result.Output)
			}
		}
		texttest.AssertNotContains(t, u.requireSuccess("run", printStatus+"status "+root+"/x/y/z; status -X PUT "+root+"/lib; status "+root+":8443/"), "--allow")
	}
	// An entry in the configuration is ignored, and the host is still answered from the mirror.
	u.Setenv("OFFING_EGRESS_ALLOW", ecosystem.GetHostname(getYarnRegistry(t)))
	output := u.requireSuccess("run", printStatus+"for v in 1 2; do status "+getYarnRegistry(t)+"/lib/-/lib-$v.0.0.tgz; done")
	texttest.AssertContains(t, output, "cannot be allowed", "200 403 ")
}

func TestRedirect_PrivateHostIsNotRedirected(t *testing.T) {
	t.Parallel()
	m := startMirror(t, "")
	files := map[string]string{"package.json": nodeProject["package.json"], ".npmrc": "registry=https://private.test/\nfetch-retries=0\n"}
	for _, mode := range []string{"run", "exec"} {
		output := m.newUser(t, m.token, files).requireSuccess(mode, printStatus+`
status https://private.test/lib/-/lib-1.0.0.tgz; status https://private.test/packages/ab/cd/ef/py_lib-1.0.0-py3-none-any.whl
status -H 'Host: private.test' `+npm.Protocol.GetDefaultUpstream()+`/lib
if npm install; then exit 1; fi`)
		texttest.AssertContains(t, output, "000 000 403 ", "0 installed")
	}
	if events := m.listEvents(t); slices.ContainsFunc(events, func(e api.Event) bool { return e.Package != "" }) {
		t.Errorf("the mirror received a package name: %+v", events)
	}
	output := m.newUser(t, m.token, nil).requireSuccess("exec --redirect npm=regional.test", "curl -sSf https://regional.test/lib")
	texttest.AssertContains(t, output, "https://regional.test/lib/-/lib-1.0.0.tgz")
}

func TestRedirect_PrivateProjectHasNoPublicURL(t *testing.T) {
	t.Parallel()
	private := fakepypi.New()
	private.PublishFile(fakepypi.File{Project: "acme-lib", Version: "1.0", Published: time.Now().AddDate(0, -1, 0)})
	server := httptest.NewServer(private)
	defer server.Close()
	m := startMirror(t, fmt.Sprintf("[[pypi.private]]\nnames = ['acme-*']\nupstream = '%s/simple/'", server.URL))
	output := m.newUser(t, m.token, nil).requireSuccess("run", "curl -sSf "+pypi.Protocol.GetDefaultUpstream()+"acme-lib/")
	texttest.AssertContains(t, output, `href="http://127.0.0.1:7447/pypi/files/acme-lib/`)
}

// "offing setup --project" and "check --fix-urls=mirror" write the mirror's URL into a project.
func TestRun_MirrorURLsReachGateway(t *testing.T) {
	t.Parallel()
	m := startMirror(t, `public_url = "https://mirror.test/tools/"`)
	output := m.newUser(t, m.token, nil).requireSuccess("run", printStatus+`
curl -sSf $(curl -sSf `+m.URL+`/npm/lib | grep -o 'https://mirror.test/tools/[^"]*tgz') >/dev/null
status https://mirror.test/tools/npm/lib/-/lib-2.0.0.tgz; status https://mirror.test/tools/api/v1/tokens; status `+m.URL+`/metrics`)
	texttest.AssertContains(t, output, "403 403 403 ", "installed npm:lib@1.0.0")
}

// The client trusts only the server's own certificate, so the request fails if the proxy terminates TLS.
func TestRedirect_OtherTrafficIsNotIntercepted(t *testing.T) {
	t.Parallel()
	m := startMirror(t, "")
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "reached", r.Header["Proxy-Authorization"], " ")
	})
	secure, plain := httptest.NewTLSServer(handler), httptest.NewServer(handler)
	defer secure.Close()
	defer plain.Close()
	u := m.newUser(t, m.token, map[string]string{"ca.pem": string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}))})
	script := fmt.Sprintf("curl -sSf --noproxy '' --capath /none --cacert ca.pem %s; curl -sSf --noproxy '' %s", secure.URL, plain.URL)
	for _, mode := range []string{"exec", fmt.Sprintf("run --allow %s --allow %s", secure.Listener.Addr(), plain.Listener.Addr())} {
		texttest.AssertContains(t, u.requireSuccess(mode, script), "reached[] reached[] ")
	}
	// The user's own CA stays trusted, and NO_PROXY cannot exempt a registry.
	u.Setenv("SSL_CERT_FILE", u.ResolvePath("ca.pem"))
	u.SetProxy("", "*")
	texttest.AssertContains(t, u.requireSuccess("exec", "curl -sSf "+secure.URL+"; curl -sSf "+npm.Protocol.GetDefaultUpstream()+"/lib"), "reached", "lib-1.0.0.tgz")
}

func TestExec_ProxyRequiresPasswordForRegistries(t *testing.T) {
	t.Parallel()
	m := startMirror(t, "")
	u := m.newUser(t, m.token, nil)
	output := u.requireSuccess("exec", `fetch() { curl -s -o /dev/null -w '%{http_connect} ' --proxy "$@" || true; }
for proxy in "$HTTPS_PROXY" "${HTTPS_PROXY#*@}" "offing:wrong@${HTTPS_PROXY#*@}"; do fetch "$proxy" `+npm.Protocol.GetDefaultUpstream()+`/lib; done
curl -s http://other.test/; cat "$(dirname "$SSL_CERT_FILE")"/* | grep -c PRIVATE || true; dirname "$SSL_CERT_FILE" >directory`)
	texttest.AssertContains(t, output, "200 407 407 a test may not reach other.test\n0\n") // The shell's own proxy sends that text.
	if dir := strings.TrimSpace(u.ReadFile("directory")); ecosystem.PathExists(dir) {
		t.Errorf("%s was not removed", dir)
	}
}

func TestExec_ExitStatusAndAudit(t *testing.T) {
	t.Parallel()
	m := startMirror(t, "")
	u := m.newUser(t, m.token, map[string]string{"plain": ""})
	for arguments, expected := range map[string]int{
		"--|sh|-c|exit 42": 42, "--|sh|-c|kill -9 $$": 137, "--|no-such-command": 127, "--|./plain": 126, "--": 2, "--redirect|brew=x.test|true": 2,
		"--|sh|-c|trap 'kill $!; exit 7' TERM; sleep 60 & kill $PPID; wait": 7, "--server|127.0.0.1:1|true": 2,
	} {
		if result := u.Run(mirrortest.GetBinary(t), append([]string{"exec"}, strings.Split(arguments, "|")...)...); result.Code != expected {
			t.Errorf("%s: exit status = %d, expected %d:\n%s", arguments, result.Code, expected, result.Output)
		}
	}
	// After setup, the mirror and the token are the saved ones, and uv is configured with the mirror's URL.
	u = m.newUser(t, m.token, pythonProject)
	u.requireSuccess("exec", "uv lock")
	u.MustRun("sh", "-c", `printenv OFFING_TOKEN | "$0" setup --token-stdin --no-verify`, mirrortest.GetBinary(t))
	u.Setenv("OFFING_SERVER", "")
	u.Setenv("OFFING_TOKEN", "")
	u.requireSuccess("exec", "uv sync --frozen")
	if events := m.listEvents(t); !slices.ContainsFunc(events, func(e api.Event) bool {
		return e.Kind == api.EventDownload && e.Package == "pypi:py-lib" && strings.HasPrefix(e.Session, "exec-")
	}) {
		t.Errorf("no download event of an exec session in: %+v", events)
	}
	texttest.AssertContains(t, u.Run(mirrortest.GetBinary(t), "check").Output, "offing exec")
	texttest.AssertContains(t, u.Run(mirrortest.GetBinary(t), "setup", "--print", "ci").Output, "offing exec")
}

// With no client installed, the hosts come from the mirror's copies of the real Yarn and pip, and are then saved.
func TestRun_DiscoversHostsFromMirror(t *testing.T) {
	t.Parallel()
	m := startMirror(t, `inspect.mode = "off"`) // Each archive has only the file that names the host.
	u, published := m.newUser(t, m.token, nil), time.Now().AddDate(0, -1, 0)
	u.MustRun("sh", "-ec", `grep 'exports.YARN_REGISTRY =' "$(dirname "$(realpath "$(command -v yarn)")")/../lib/cli.js" >cli.js; tar -czf yarn.tgz cli.js
python3 -c 'import pip._internal.models.index as m, zipfile; z = zipfile.ZipFile("pip.whl", "w"); z.write(m.__file__, "pip/_internal/models/index.py"); z.close()'`)
	m.npm.PublishReleases(fakenpm.Release{Name: "yarn", Version: "1.22.0", Published: published, Tarball: []byte(u.ReadFile("yarn.tgz"))})
	m.pypi.PublishFile(fakepypi.File{Project: "pip", Version: "26.0", Published: published, Content: []byte(u.ReadFile("pip.whl"))})
	binary := mirrortest.GetBinary(t)
	u.Setenv("PATH", u.Home)
	for _, token := range []string{m.token, m.strictToken} { // The second ring holds both packages.
		u.Setenv("OFFING_TOKEN", token)
		for _, root := range []string{getYarnRegistry(t), getPyPIFileRoot(t)} {
			texttest.AssertContains(t, u.Run(binary, "run", "--allow", ecosystem.GetHostname(root), "--", "/bin/true").Output, "cannot be allowed")
		}
	}
}

func TestDoctor_YarnDefaultRegistry(t *testing.T) {
	t.Parallel()
	m := startMirror(t, "")
	u := m.newUser(t, m.token, nodeProject)
	u.requireSuccess("exec", "yarn install")
	binary, binDir := mirrortest.GetBinary(t), t.TempDir()
	u.MustRun("sh", "-c", `for program in yarn node; do ln -s "$(command -v $program)" "$0"; done`, binDir)
	u.Setenv("OFFING_TOKEN", mirrortest.AdminToken)
	u.Setenv("PATH", binDir) // doctor runs every package manager that it finds.
	u.MustRun(binary, "block", "npm:lib", "--reason", "test")
	texttest.AssertContains(t, u.Run(binary, "doctor").Output, "its cache has versions that the mirror denies", "npm:lib@1.0.0 is blocked", "offing exec")
}

// A proxy in .npmrc would bypass the mirror, and a cafile would make npm reject the session's certificate.
func TestExec_OverridesNpmNetworkConfig(t *testing.T) {
	t.Parallel()
	m := startMirror(t, "")
	u := m.newUser(t, m.token, nil)
	u.WriteFile(filepath.Join(u.Home, "ca.pem"), "")
	u.WriteFile(filepath.Join(u.Home, ".npmrc"), "cafile=~/ca.pem\nhttps-proxy=http://127.0.0.1:1\n")
	texttest.AssertContains(t, u.requireSuccess("exec", "npm view lib version"), "1.0.0")
}

// If pip can be neither found nor downloaded, the file host comes from the mirror's metadata, but only if its upstream is the public
// registry. The server answers the API calls of that discovery, and passes the others to the mirror.
func TestExec_DiscoversFileHostFromMetadata(t *testing.T) {
	t.Parallel()
	m := startMirror(t, "")
	mirrorURL, _ := url.Parse(m.URL)
	for upstream, expected := range map[string]string{pypi.Protocol.GetDefaultUpstream(): "1 installed", "https://files.test/simple/": "0 installed"} {
		routes := http.NewServeMux()
		routes.Handle("/", httputil.NewSingleHostReverseProxy(mirrorURL))
		routes.HandleFunc(api.Root+api.NewestPath, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			_ = json.MarshalWrite(w, registry.NewestVersion{Package: "pypi:pip", Version: "1.0"})
		})
		routes.HandleFunc(api.Root+api.LocatePath, func(w http.ResponseWriter, r *http.Request) {
			var input api.VersionList
			_ = json.UnmarshalRead(r.Body, &input)
			location := registry.VersionLocation{Files: []registry.FileLocation{{URL: "https://files.test/packages/pip.whl"}}}
			w.Header().Set("Content-Type", "application/json")
			_ = json.MarshalWrite(w, api.Locations{
				Mirror: m.URL, Upstreams: map[string]string{"pypi": upstream}, Versions: slices.Repeat([]registry.VersionLocation{location}, len(input.Versions)),
			})
		})
		server := httptest.NewServer(routes)
		t.Cleanup(server.Close)
		u, binary, curl := m.newUser(t, m.token, nil), mirrortest.GetBinary(t), testtool.RequireProgram(t, "curl")
		u.Setenv("PATH", u.Home)
		result := u.Run(binary, "exec", "--server", server.URL, "--", curl, "-so", os.DevNull, "https://files.test/packages/ab/cd/ef/py_lib-1.0.0-py3-none-any.whl")
		texttest.AssertContains(t, result.Output, expected)
	}
}

func TestDoctor_AcceptsRedirectedRegistries(t *testing.T) {
	t.Parallel()
	m := startMirror(t, "")
	u := m.newUser(t, m.token, pythonProject)
	output := u.requireSuccess("run", `uv lock; mkdir /tmp/bin; ln -s "$(command -v uv)" "$(command -v offing)" /tmp/bin; PATH=/tmp/bin; offing doctor`)
	texttest.AssertContains(t, output, "uses the mirror", "Findings: 0")
}
