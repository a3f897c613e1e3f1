package identity

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakeoidc"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/wait"
	"offing/registry/policy"
)

var webJob = fakeoidc.Claims{"repository": "acme/web", "run_id": "17"}

func TestJobToken_AcceptedInEveryForm(t *testing.T) {
	f := newFixture(t)
	f.Start(rings + f.formatJobIssuer("acme/*"))
	token := f.issuer.SignToken(webJob)
	encodeBasic := func(text string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(text)) }
	for _, header := range []string{"Bearer " + token, token, encodeBasic("user:" + token), encodeBasic(token + ":")} {
		if resp := f.Get(libFile, "Authorization", header); resp.Status != http.StatusOK {
			t.Errorf("%.20s: status %d, expected 200", header, resp.Status)
		}
	}
	events := requireResult(f.NewAPIClient(token).ListEvents(t.Context(), api.EventFilter{}))
	if len(events) != 4 || events[0].Identity != "acme/web" || events[0].Ring != "ci" || events[0].Session != "17" {
		t.Errorf("events = %+v, expected 4 downloads of acme/web in ring ci and session 17", events)
	}
	if count := f.issuerServer.CountRequests("/keys"); count != 1 {
		t.Errorf("the keys were fetched %d times, expected 1", count)
	}
	other := f.issuer.SignToken(fakeoidc.Claims{"repository": "acme/api"})
	if events := requireResult(f.NewAPIClient(other).ListEvents(t.Context(), api.EventFilter{})); len(events) != 0 {
		t.Errorf("another repository sees %+v", events)
	}
}

func TestJobToken_InvalidIsRejectedEvenIfAnonymousIsAllowed(t *testing.T) {
	f := newFixture(t)
	f.Start("anonymous = 'default'\n" + rings + f.formatJobIssuer("a*"))
	impostor := fakeoidc.New(f.Clock.Now)
	impostor.URL = f.issuer.URL
	valid := f.issuer.SignToken(webJob)
	payload := strings.Split(valid, ".")[1]
	for description, token := range map[string]string{
		"another audience":   f.issuer.SignToken(fakeoidc.Claims{"repository": "acme/web", "aud": "cloud"}),
		"no matching rule":   f.issuer.SignToken(fakeoidc.Claims{"repository": "other/web"}),
		"no such claim":      f.issuer.SignToken(nil),
		"a reserved name":    f.issuer.SignToken(fakeoidc.Claims{"repository": "admin/web"}),
		"two names":          f.issuer.SignToken(fakeoidc.Claims{"repository": []string{"acme/a", "acme/b"}}),
		"a control sequence": f.issuer.SignToken(fakeoidc.Claims{"repository": "acme/\x1b[2J"}),
		"no expiry":          f.issuer.SignToken(fakeoidc.Claims{"repository": "acme/web", "exp": 0}),
		"not yet valid":      f.issuer.SignToken(fakeoidc.Claims{"repository": "acme/web", "nbf": f.Clock.Now().Add(time.Hour).Unix()}),
		"another key":        impostor.SignToken(webJob),
		"no signature":       base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"none"}`)) + "." + payload + ".",
	} {
		f.assertStatus(description, token, http.StatusUnauthorized)
	}
	f.assertStatus("a token of another service", f.issuer.SignToken(fakeoidc.Claims{"iss": "https://other.test"}), http.StatusOK)
	f.assertStatus("valid", valid, http.StatusOK)
	f.Clock.Advance(6 * time.Minute)
	f.assertStatus("cached and expired", valid, http.StatusUnauthorized)
	if log := f.GetLog(); !strings.Contains(log, `msg="rejected an OIDC token"`) || strings.Contains(log, payload) {
		t.Errorf("the log lacks the reason for a rejection, or has a token:\n%s", log)
	}
}

func TestJobToken_KeyRotationAndIssuerOutage(t *testing.T) {
	f := newFixture(t)
	f.Start(rings + f.formatJobIssuer("acme/*"))
	old := f.issuer.SignToken(webJob)
	f.assertStatus("first key", old, http.StatusOK)
	f.issuer.RotateKey()
	f.Clock.Advance(time.Minute)
	f.assertStatus("new key", f.issuer.SignToken(webJob), http.StatusOK)
	for range 20 {
		f.assertStatus("withdrawn key", old, http.StatusUnauthorized)
	}
	if count := f.issuerServer.CountRequests("/keys"); count != 2 {
		t.Errorf("the keys were fetched %d times, expected 2", count)
	}

	f.issuerServer.InjectFault("/", fake.RespondWithStatus(http.StatusBadGateway))
	f.Restart()
	f.assertStatus("stored key after a restart", f.issuer.SignToken(webJob), http.StatusOK)
	wait.UntilTrue(t, "the outage is a failure", func() bool { return f.GetMetric("offing_failures", `kind="oidc_issuer_unavailable"`) == 1 })
}

func TestJobToken_KeysFromFile(t *testing.T) {
	f := newFixture(t)
	path := filepath.Join(t.TempDir(), "keys.json")
	requireResult(0, os.WriteFile(path, append([]byte("\ufeff"), f.issuer.GetKeySet()...), 0o600))
	f.Start(rings + strings.Replace(f.formatJobIssuer("acme/*"), "audience", fmt.Sprintf("keys_file = %q\naudience", path), 1))
	f.assertStatus("key from the file", f.issuer.SignToken(webJob), http.StatusOK)
	if count := f.issuerServer.CountRequests("/"); count != 0 {
		t.Errorf("the issuer received %d requests, expected 0", count)
	}
}

func TestExchangedToken_LifetimeRightsAndRevocation(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.Start(strings.Replace(rings, `can = ["install"]`, `can = ["install", "approve"]`, 1) + f.formatJobIssuer("acme/*"))
	exchange := func() api.IssuedToken {
		return requireResult(f.NewAPIClient(f.issuer.SignToken(webJob)).CreateChildToken(ctx, api.NewToken{Lifetime: 48 * time.Hour}))
	}
	fresh := f.issuer.SignToken(fakeoidc.Claims{"repository": "acme/web", "auth_time": f.Clock.Now().Unix()})
	job := exchange()
	child := requireResult(f.NewAPIClient(job.Secret).CreateChildToken(ctx, api.NewToken{Name: "step"}))
	if job.Name != "acme/web/17" || job.Expires.Sub(job.Created) != 6*time.Hour || child.Name != "acme/web/17/step" {
		t.Errorf("tokens = %+v and %+v, expected acme/web/17 for 6h and its child", job.Token, child.Token)
	}
	for _, token := range []string{fresh, job.Secret, child.Secret} {
		if identity := requireResult(f.NewAPIClient(token).GetIdentity(ctx)); identity.Rights != policy.Install {
			t.Errorf("%s has the rights %s, expected only install", identity.Name, identity.Rights)
		}
	}
	if _, err := f.NewAPIClient(child.Secret).CreateChildToken(ctx, api.NewToken{Name: "nested"}); err == nil {
		t.Error("a child token created a token")
	}
	if _, err := f.NewAPIClient(job.Secret).CreateChildToken(ctx, api.NewToken{Name: "wider", Ring: "default"}); err == nil {
		t.Error("a job created a token outside its ring")
	}

	f.AdvanceClock(30 * time.Minute)
	f.Restart()
	f.assertStatus("after the OIDC token has expired", child.Secret, http.StatusOK)
	requireResult(f.NewAPIClient(mirrortest.AdminToken).RevokeToken(ctx, api.Revocation{ID: "acme/web"}))
	f.assertStatus("revoked by identity", job.Secret, http.StatusUnauthorized)
	f.assertStatus("child of the revoked token", child.Secret, http.StatusUnauthorized)

	job = exchange()
	f.AdvanceClock(6 * time.Hour)
	f.assertStatus("expired", job.Secret, http.StatusUnauthorized)

	job = exchange()
	requireResult(0, f.ReloadConfig(f.formatJobIssuer("acme/api")))
	f.assertStatus("its rule has changed", job.Secret, http.StatusUnauthorized)
}

func TestConfigCheck_RejectsUnsafeOIDCSections(t *testing.T) {
	t.Parallel()
	shell := mirrortest.NewShell(t)
	const valid = "[[oidc]]\nissuer = 'https://issuer.test'\naudience = 'offing'\n[[oidc.rules]]\nclaims = { repository = 'acme/*' }\nring = 'default'\nname = '{repository}'\n"
	for expected, replacement := range map[string][2]string{
		"is valid":                {"", ""},
		"needs an audience":       {"audience = 'offing'", ""},
		"would match every token": {"claims = { repository = 'acme/*' }", ""},
		"every token":             {"acme/*", "*/*"},
		"https URL":               {"https:", "http:"},
		"no such ring":            {"default", "ci"},
		"pair of braces":          {"{repository}'", "{repository'"},
		"needs a name":            {"name = '{repository}'", ""},
		"absent.json":             {"audience =", "keys_file = 'absent.json'\naudience ="},
		"absent-token":            {"[[oidc]]", "[npm]\ntoken_file = 'absent-token'\n[[oidc]]"},
	} {
		shell.WriteFile("offing.toml", strings.Replace(valid, replacement[0], replacement[1], 1))
		result := shell.Run(mirrortest.GetBinary(t), "config", "check", "--config", "offing.toml")
		if !strings.Contains(result.Output, expected) || (result.Code == 0) != (expected == "is valid") {
			t.Errorf("%q: exit code %d, expected %q in:\n%s", replacement, result.Code, expected, result.Output)
		}
	}
	if entries, _ := os.ReadDir(shell.Home); len(entries) != 0 {
		t.Errorf("the command created %v", entries)
	}
}
