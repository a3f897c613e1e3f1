package identity

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"offing/internal/api"
	"offing/internal/client/setup"
	"offing/internal/testutil/browsertest"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/wait"
	"offing/registry/policy"
)

// loginFixture adds a real OpenID provider, a browser and a user's machine.
type loginFixture struct {
	*fixture
	shell    *mirrortest.Shell
	tab      context.Context
	accounts string
	// passwordCount is the number of times that the provider has asked for a password.
	passwordCount int
}

func newLoginFixture(t *testing.T) *loginFixture {
	f := &loginFixture{fixture: newFixture(t), accounts: t.TempDir(), shell: mirrortest.NewShell(t), tab: browsertest.NewTab(t)}
	for name, groups := range map[string]string{"ana": "staff,security", "bo": "staff"} {
		requireResult(0, os.WriteFile(filepath.Join(f.accounts, name), []byte(groups), 0o600))
	}
	address := mirrortest.FindFreeAddress(t)
	_, port, _ := net.SplitHostPort(address)
	provider := exec.CommandContext(t.Context(), "node", "testdata/provider.mjs", testtool.RequireNodeModule(t, "oidc-provider"), port, f.URL, f.accounts)
	requireResult(0, provider.Start())
	t.Cleanup(func() { _ = provider.Wait() })
	client := mirrortest.NewClient(t, address)
	wait.UntilTrue(t, "the provider has started", func() bool { return client.Get("/jwks").Status == http.StatusOK })
	f.Start(rings + fmt.Sprintf(`[[oidc]]
issuer = "http://%s"
audience = "offing-jobs"
client_id = "offing"
rules = [{claims = {groups = "security"}, ring = "security", name = "{email}"}, {claims = {groups = "staff"}, ring = "default", name = "{email}"}]`, address))
	f.shell.Setenv("OFFING_SERVER", f.URL)
	f.shell.Setenv("BROWSER", "true")
	return f
}

func (f *loginFixture) evaluateScript(script string) string {
	result, _ := chromedp.Run(f.tab, chromedp.Evaluate[string](script)) // It fails during a navigation.
	return result
}

// submitForms answers the provider's forms as account, until the page contains text.
func (f *loginFixture) submitForms(account, text string) {
	f.t.Helper()
	var page string
	defer func() {
		if f.t.Failed() {
			f.t.Logf("the last page: %s", page)
		}
	}()
	wait.UntilTrue(f.t, "the page contains "+text, func() bool {
		page = f.evaluateScript(fmt.Sprintf(`(() => {
			const form = document.querySelector("form[method=post]");
			if (document.readyState != "complete" || window.isSubmitted) return "";
			if (!form) return document.body.innerText;
			if (form.login) [form.login.value, form.password.value] = [%q, "any"];
			window.isSubmitted = true;
			form.submit();
			return form.login ? "password" : "";
		})()`, account))
		if page == "password" {
			f.passwordCount++
		}
		return strings.Contains(page, text)
	})
}

// runWithSignIn runs offing, opens the URL that it prints, and signs in as account until the page contains text.
func (f *loginFixture) runWithSignIn(account, text, arguments string) mirrortest.Result {
	f.t.Helper()
	f.shell.WriteFile("output", "")
	command, done := fmt.Sprintf("%s %s >output 2>&1", mirrortest.GetBinary(f.t), arguments), make(chan mirrortest.Result, 1)
	go func() { done <- f.shell.Run("sh", "-c", command) }()
	var address string
	wait.UntilTrue(f.t, "the command prints a URL", func() bool {
		address = regexp.MustCompile(`http://\S+(auth|device)\?\S+`).FindString(f.shell.ReadFile("output"))
		return address != "" || len(done) > 0
	})
	if address != "" {
		requireResult(0, chromedp.Do(f.tab, chromedp.Navigate(address)))
		f.submitForms(account, text)
	}
	result := <-done
	result.Output = f.shell.ReadFile("output")
	return result
}

func (f *loginFixture) assertResult(result mirrortest.Result, code int, text string) {
	f.t.Helper()
	if result.Code != code || !strings.Contains(result.Output, text) {
		f.t.Fatalf("exit code %d, expected %d and %q in:\n%s", result.Code, code, text, result.Output)
	}
}

func (f *loginFixture) getSavedToken() string {
	return requireResult(setup.LoadSavedEndpoint(f.shell.Home, "")).Token
}

const returnText = "return to the terminal"

func TestLogin_InstallsAndGrantsOnlyAfterFreshSignIn(t *testing.T) {
	f := newLoginFixture(t)
	f.assertResult(f.runWithSignIn("ana", returnText, "login --no-verify"), 0, "Signed in as ana@acme.test, in ring security")
	token := f.getSavedToken()
	f.shell.WriteFile("package.json", `{"dependencies": {"lib": "^1.0.0"}}`)
	f.shell.MustRun("npm", "install", "--no-audit")
	f.waitForDownload("ana@acme.test")
	if _, err := f.NewAPIClient(token).CreateFreeze(t.Context(), api.NewFreeze{}); err == nil {
		t.Fatal("the token in the clients' configuration created a rule")
	}

	t.Log("granting asks for the password again, although the browser has a session")
	f.assertResult(f.runWithSignIn("ana", returnText, "allow npm:lib@1.1.0 --reason reviewed"), 0, "allow npm:lib@1.1.0")
	rules := requireResult(f.NewAPIClient(token).ListRules(t.Context(), false))
	if f.passwordCount != 2 || len(rules) != 1 || rules[0].Author != "ana@acme.test" || f.getSavedToken() != token {
		t.Errorf("%d passwords and the rules %+v, expected 2 and one rule by ana@acme.test, with the saved token unchanged", f.passwordCount, rules)
	}

	t.Log("an ID token does not grant once the sign-in is old")
	f.Clock.Advance(15 * time.Minute)
	f.assertResult(f.runWithSignIn("ana", returnText, "freeze"), 1, "within the last five minutes")

	t.Log("logout revokes the token, and the clients still use the mirror")
	f.assertResult(f.shell.Run(mirrortest.GetBinary(t), "logout"), 0, "Signed out")
	f.assertStatus("after logout", token, http.StatusUnauthorized)
	if npmrc := f.shell.ReadFile(filepath.Join(f.shell.Home, ".npmrc")); strings.Contains(npmrc, token) || !strings.Contains(npmrc, f.URL) {
		t.Errorf(".npmrc has the token, or lacks the mirror:\n%s", npmrc)
	}

	t.Log("the dashboard uses the same provider, and returns to the requested page")
	requireResult(0, chromedp.Do(f.tab, chromedp.Navigate(f.URL+"/dashboard/rules?q=lib")))
	f.submitForms("ana", "Sign in with your account")
	f.evaluateScript(`document.querySelector("a.button").click(), ""`)
	f.submitForms("ana", "Viewing as ana@acme.test in ring security")
	if actual := f.evaluateScript(`location.href + " " + document.cookie.includes("offing")`); actual != f.URL+"/dashboard/rules?q=lib false" {
		t.Errorf("the location and the cookie's visibility are %q", actual)
	}
	f.evaluateScript(`document.querySelector("footer a").click(), ""`)
	f.submitForms("ana", "Sign in with your account")
	if tokens := requireResult(f.NewAPIClient(mirrortest.AdminToken).ListTokens(t.Context())); len(tokens) != 1 {
		t.Errorf("tokens after signing out = %+v, expected only the admin's", tokens)
	}
}

func TestLogin_DeviceFlowAndRemoval(t *testing.T) {
	f := newLoginFixture(t)
	f.assertResult(f.runWithSignIn("bo", "Success", "login --device --no-verify"), 0, "Signed in as bo@acme.test, in ring default")
	token := f.getSavedToken()
	agent := requireResult(f.NewAPIClient(token).CreateChildToken(t.Context(), api.NewToken{Name: "run", Ring: "agents", Lifetime: 48 * time.Hour}))
	if identity := requireResult(f.NewAPIClient(agent.Secret).GetIdentity(t.Context())); identity.Ring != "agents" || identity.Rights != policy.Install|policy.Request {
		t.Errorf("the child's identity = %+v", identity)
	}
	f.assertResult(f.shell.Run(mirrortest.GetBinary(t), "freeze"), 1, `lacks the right "approve"`)

	t.Log("the cookie is accepted only by the dashboard's pages, and a forged callback signs nobody in")
	for path, expected := range map[string]int{"/": http.StatusOK, "/api/v1/whoami": http.StatusUnauthorized, libFile: http.StatusUnauthorized, "/dashboard/callback?code=x&state=": http.StatusUnauthorized} {
		if status := f.Get(path, "Cookie", "offing_session="+token).Status; status != expected {
			t.Errorf("%s: status %d, expected %d", path, status, expected)
		}
	}

	t.Log("a person whom the provider has removed from the group cannot sign in, and the token expires")
	requireResult(0, os.WriteFile(filepath.Join(f.accounts, "bo"), []byte("alumni"), 0o600))
	f.assertResult(f.runWithSignIn("bo", returnText, "login --no-verify"), 2, "rejected the OIDC token")
	f.AdvanceClock(12 * time.Hour)
	f.assertStatus("after 12 hours", token, http.StatusUnauthorized)
	f.assertStatus("its child", agent.Secret, http.StatusUnauthorized)
}
