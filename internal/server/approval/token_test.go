package approval_test

import (
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/server/rules"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/wait"
	"offing/registry/policy"
	"offing/registry/upstream"
)

func TestAuthenticate_AcceptsEveryClientScheme(t *testing.T) {
	f := newFixture(t, "")
	for _, header := range []string{"Bearer " + f.human, "bearer " + f.human, f.human, upstream.FormatBasicAuth("anyone", f.human), upstream.FormatBasicAuth(f.human, "")} {
		if resp := f.Get("/npm/-/whoami", "Authorization", header); !strings.Contains(string(resp.Body), `"human"`) {
			t.Errorf("%s: %d %s", header[:6], resp.Status, resp.Body)
		}
	}
	for _, request := range f.upstream.GetRequests() {
		if request.Header.Get("Authorization") != "" {
			t.Error("a client's token was sent upstream")
		}
	}
	f.Stop()
	requireValue(0, filepath.WalkDir(f.Storage, func(path string, d fs.DirEntry, err error) error {
		if content, _ := os.ReadFile(path); strings.Contains(string(content)+f.GetLog(), f.human) {
			t.Errorf("the secret is in %s or the log", path)
		}
		return err
	}))(t)
}

func TestAuthenticate_UnknownCallersGetIdentical401(t *testing.T) {
	f := newFixture(t, "")
	for _, path := range []string{
		"/npm/lib", "/npm/absent", "/npm/lib/-/lib-1.0.0.tgz", "/pypi/simple/x/", "/crates/config.json",
		"/", "/metrics", "/api/v1/rules", "/nowhere", "/npm/%2e%2e/x",
	} {
		for _, header := range []string{"", "Bearer " + rules.NewSecret(), "Basic !", "x"} {
			resp := f.Get(path, "Authorization", header)
			if resp.Status != http.StatusUnauthorized || string(resp.Body) != "Unauthorized\n" || resp.Header.Get("WWW-Authenticate") == "" {
				t.Errorf("%s with %q: %d %q", path, header, resp.Status, resp.Body)
			}
		}
	}
	if requests := f.upstream.GetRequests(); len(requests) > 0 || f.Get("/readyz").Status != http.StatusOK {
		t.Errorf("unexpected upstream requests %v, or /readyz requires a token", requests)
	}
}

func TestCreateChildToken_LimitedByParent(t *testing.T) {
	f := newFixture(t, "")
	other := f.startReplica()
	child := requireValue(f.NewAPIClient(f.approver).CreateChildToken(t.Context(), api.NewToken{Name: "job-1"}))(t).Secret
	if identity := requireValue(other.NewAPIClient(child).GetIdentity(t.Context()))(t); identity.Name != "approver/job-1" || identity.Rights != policy.Install|policy.Request|policy.Audit {
		t.Errorf("the child is %+v", identity)
	}
	assertAPIError(f.NewAPIClient(child).CreateChildToken(t.Context(), api.NewToken{Name: "x"}))(t, http.StatusForbidden, "named token")
	assertAPIError(f.NewAPIClient(f.agent).CreateChildToken(t.Context(), api.NewToken{Name: "x", Ring: "default"}))(t, http.StatusForbidden, "below it")
	assertAPIError(f.NewAPIClient(f.agent).RevokeToken(t.Context(), api.Revocation{ID: "human"}))(t, http.StatusForbidden, "admin")
	assertAPIError(f.NewAPIClient(f.approver).CreateTokens(t.Context(), []api.NewToken{{Name: "x", Ring: "security"}}))(t, http.StatusForbidden, "admin")

	requireValue(f.NewAPIClient(mirrortest.AdminToken).RevokeToken(t.Context(), api.Revocation{ID: "approver"}))(t)
	for _, token := range []string{f.approver, child} {
		wait.UntilTrue(t, "the revocation reaches the replica", func() bool { return other.fetchTarball(token, "lib@1.0.0").Status == http.StatusUnauthorized })
	}

	shortLived := requireValue(f.NewAPIClient(f.agent).CreateChildToken(t.Context(), api.NewToken{Name: "run", Lifetime: time.Minute}))(t).Secret
	f.assertServed(shortLived, "lib@1.0.0")
	f.AdvanceClock(time.Minute)
	if resp := f.fetchTarball(shortLived, "lib@1.0.0"); resp.Status != http.StatusUnauthorized {
		t.Errorf("an expired token got %d", resp.Status)
	}
}

func TestCreateTokens_IsAtomic(t *testing.T) {
	f := newFixture(t, "")
	admin := f.NewAPIClient(mirrortest.AdminToken)
	assertAPIError(admin.CreateTokens(t.Context(), []api.NewToken{{Name: "a", Ring: "humans"}, {Name: "Agent", Ring: "agents"}}))(t, http.StatusConflict, "taken")
	assertAPIError(admin.CreateTokens(t.Context(), []api.NewToken{{Name: "a/b", Ring: "humans"}}))(t, http.StatusBadRequest, "cannot be a name")
	if tokens := requireValue(admin.ListTokens(t.Context()))(t); len(tokens) != 4 || strings.Contains(string(f.Get("/api/v1/tokens", "Authorization", mirrortest.AdminToken).Body), "hash") {
		t.Errorf("the tokens are %+v", tokens)
	}
}

func TestAuthorize_BrowserCannotChangeRules(t *testing.T) {
	f := newFixture(t, "")
	for name, header := range map[string]http.Header{
		"signed in": {"Authorization": {upstream.FormatBasicAuth("", f.approver)}},
		"a script":  {"Authorization": {"Bearer " + f.approver}, "Origin": {f.URL}},
	} {
		req := requireValue(http.NewRequest(http.MethodPost, "/api/v1/rules/freeze", strings.NewReader("{}")))(t)
		req.Header = header
		if resp := f.Do(req); resp.Status != http.StatusForbidden || len(f.listRules()) != 0 {
			t.Errorf("%s: %d %s", name, resp.Status, resp.Body)
		}
	}
}

func TestRings_IndexIsFilteredPerRing(t *testing.T) {
	f := newFixture(t, "[rings.docs]\nparent = 'agents'\npackages = ['npm:@docs/*']\n")
	f.publishRelease("lib@2.0.0", 10*day)
	f.publishRelease("@docs/site@1.0.0", 20*day)
	f.publishRelease("@docs/site@2.0.0", 10*day)
	docs := f.CreateToken("docs", "docs")
	f.assertDenied(docs, "lib@1.0.0", "limited to other packages")
	if f.upstream.CountRequests("/lib") != 0 {
		t.Error("a package outside the ring was requested upstream")
	}
	f.assertServed(docs, "@docs/site@1.0.0")
	f.assertDenied(docs, "@docs/site@2.0.0", "minimum age 14d")

	for range 2 {
		for token, expected := range map[string]bool{f.human: true, f.agent: false} {
			resp := f.Get("/npm/lib", "Authorization", token)
			if strings.Contains(string(resp.Body), "lib-2.0.0.tgz") != expected || !strings.Contains(resp.Header.Get("Cache-Control"), "private") {
				t.Fatalf("got %v %s", resp.Header, resp.Body)
			}
		}
	}
	f.createBlock(newNPMTarget("lib", ""))
	if rules := requireValue(f.NewAPIClient(docs).ListRules(t.Context(), false))(t); len(rules) != 0 {
		t.Errorf("a limited ring can list a rule for %v", rules[0].ListSubjects())
	}
}

func TestCreateChildToken_RateLimitDoesNotAffectOtherCallers(t *testing.T) {
	f := newFixture(t, "")
	agent, child := f.NewAPIClient(f.agent), api.NewToken{Name: "job", Lifetime: time.Nanosecond}
	grandchild := f.NewAPIClient(requireValue(agent.CreateChildToken(t.Context(), api.NewToken{Name: "first"}))(t).Secret)
	assertAPIError(grandchild.CreateChildToken(t.Context(), child))(t, http.StatusForbidden, "named token")
	for range 999 {
		requireValue(agent.CreateChildToken(t.Context(), child))(t)
	}
	assertAPIError(agent.CreateChildToken(t.Context(), child))(t, http.StatusTooManyRequests, "too fast")
	wait.UntilTrue(t, "the alert is logged", func() bool { return strings.Contains(f.GetLog(), "kind=child_token_rate") })
	requireValue(f.NewAPIClient(f.human).CreateChildToken(t.Context(), child))(t)
	f.Clock.Advance(time.Second)
	requireValue(agent.CreateChildToken(t.Context(), child))(t)
}
