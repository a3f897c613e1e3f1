package e2e

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

func assertResult(t *testing.T, actual mirrortest.Result, code int, texts ...string) {
	t.Helper()
	for _, text := range append(texts, "") {
		if actual.Code != code || !strings.Contains(actual.Output, text) {
			t.Fatalf("exit status %d, expected %d and output containing %q:\n%s", actual.Code, code, text, actual.Output)
		}
	}
}

func TestWorkflow_DenialApprovalAndExposure(t *testing.T) {
	m, packages := mirrortest.New(t), fakenpm.New()
	packages.PublishReleases(
		fakenpm.Release{Name: "lib", Version: "1.0.0", Published: m.Clock.Now().AddDate(0, -1, 0)},
		fakenpm.Release{Name: "lib", Version: "2.0.0", Published: m.Clock.Now().Add(-time.Hour), Dependencies: map[string]string{"part": "2.0.0"}},
		fakenpm.Release{Name: "part", Version: "2.0.0", Published: m.Clock.Now().Add(-time.Hour)},
	)
	m.AddUpstream("npm", packages, "/")
	deliveries := make(chan string, 100)
	receiver := fake.StartServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if !strings.Contains(string(body), `"kind":"rule"`) {
			deliveries <- string(body)
		}
	}), m.Clock.Now)
	defer receiver.Close()
	assertWebhookContains := func(texts ...string) {
		t.Helper()
		select {
		case body := <-deliveries:
			assertResult(t, mirrortest.Result{Output: body}, 0, texts...)
		case <-time.After(time.Minute):
			t.Fatalf("timed out waiting for a webhook delivery containing %q", texts)
		}
	}
	m.Start("webhook = { url = '" + receiver.URL + "', secret = 's' }\n[rings.agents]\n[rings.security]\ncan = ['audit', 'approve']")

	offing := mirrortest.GetBinary(t)
	newUserShell := func(token string) *mirrortest.Shell {
		sh := mirrortest.NewShell(t)
		sh.Setenv("OFFING_SERVER", m.URL)
		sh.Setenv("OFFING_TOKEN", token)
		sh.WriteFile("package.json", `{"name":"app","version":"1.0.0"}`)
		sh.WriteFile(".npmrc", "registry="+m.URL+"/npm/\n"+strings.TrimPrefix(m.URL, "http:")+"/npm/:_authToken="+token+"\naudit=false\nupdate-notifier=false\n")
		return sh
	}
	agentToken := m.CreateToken("night-agent", "agents")
	agent, approver := newUserShell(agentToken), newUserShell(m.CreateToken("on-call", "security"))

	// Disabling the client's own minimum release age has no effect on the mirror.
	assertResult(t, agent.Run("npm", "install", "lib@2.0.0", "--min-release-age=0"), 1, "held until", "offing request")
	assertResult(t, agent.Run(offing, "why"), 0, "npm:lib", "2.0.0")
	requestResult := agent.Run(offing, "request", "npm:lib@2.0.0", "--reason", "the task needs it")
	assertResult(t, requestResult, 0, "npm:part@2.0.0")
	id := regexp.MustCompile(`offing approve (\w+)`).FindStringSubmatch(requestResult.Output)[1]
	assertWebhookContains("night-agent", id)
	assertResult(t, agent.Run(offing, "approve", id), 1, "lacks the right")

	assertResult(t, approver.Run(offing, "approve", id), 0, "Approved")
	assertResult(t, agent.Run("npm", "install", "lib@2.0.0"), 0, "added 2 packages")

	m.OSV.AddRecords(osvtest.NewMalware("MAL-2027-1", "npm", "lib", "2.0.0"))
	m.SyncOSV()
	cleanCheckout := newUserShell(agentToken)
	cleanCheckout.WriteFile("package.json", agent.ReadFile("package.json"))
	cleanCheckout.WriteFile("package-lock.json", agent.ReadFile("package-lock.json"))
	assertResult(t, cleanCheckout.Run("npm", "ci"), 1, "flagged as malware (MAL-2027-1)")
	assertWebhookContains("night-agent", "MAL-2027-1")
	assertResult(t, approver.Run(offing, "exposure", "MAL-2027-1"), 0, "night-agent", "npm:lib")
}

func TestServe_InitialTokenAndReloadOnSIGHUP(t *testing.T) {
	notFoundServer := fake.StartServer(http.NotFoundHandler(), time.Now)
	defer notFoundServer.Close()
	sh := mirrortest.NewShell(t)
	sh.Setenv("XDG_DATA_HOME", sh.Home)
	const upstreams = "osv.source = 'off'\nnpm.upstream = '%[1]s'\npypi.upstream = '%[1]s'\ncrates.upstream = '%[1]s'\n"
	writeConfig := func(extraConfig string) {
		sh.WriteFile("offing.toml", strings.ReplaceAll(upstreams, "%[1]s", notFoundServer.URL)+extraConfig)
	}
	writeConfig("")
	mirror := sh.StartServer("--config", "offing.toml")
	file := filepath.Join(sh.Home, "offing", "admin-token")
	mirror.WaitOutput(file)
	if info, err := os.Stat(file); err != nil || info.Mode().Perm() != 0o600 {
		t.Fatalf("stat the token file: %v, %v, expected mode 0600", info, err)
	}
	token := strings.TrimSpace(sh.ReadFile(file))
	if strings.Contains(mirror.GetOutput(), token) {
		t.Error("the token is in the log")
	}
	sh.Setenv("OFFING_SERVER", mirror.URL)
	sh.Setenv("OFFING_TOKEN", token)
	createToken := func(name string) mirrortest.Result {
		return sh.Run(mirrortest.GetBinary(t), "token", "create", name, "--ring", "agents")
	}
	assertResult(t, createToken("a"), 2, `no ring "agents"`)

	writeConfig("[rings.agents]")
	mirror.SendSignal(syscall.SIGHUP)
	mirror.WaitOutput("configuration reloaded")
	writeConfig("[rings.other]\nmin_age = '1s'")
	mirror.SendSignal(syscall.SIGHUP)
	mirror.WaitOutput("the previous configuration remains active")
	assertResult(t, createToken("a"), 0, "offing_")
}
