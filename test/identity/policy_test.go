package identity

import (
	"encoding/json/v2"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/wait"
	"offing/registry/policy"
)

// startWithWebhook starts the mirror, and returns a function that waits for a post whose severity, kind and text,
// separated by spaces, contain each of parts.
func (f *fixture) startWithWebhook(configText string) (waitForPost func(parts ...string)) {
	var mu sync.Mutex
	var posts []string
	receiver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var post map[string]any
		requireResult(0, json.UnmarshalRead(r.Body, &post))
		mu.Lock()
		defer mu.Unlock()
		posts = append(posts, fmt.Sprint(post["severity"], " ", post["kind"], " ", post["text"]))
	}))
	f.t.Cleanup(receiver.Close)
	f.Start(fmt.Sprintf("webhook.url = %q\n%s", receiver.URL, configText))
	return func(parts ...string) {
		f.t.Helper()
		wait.UntilTrue(f.t, fmt.Sprintf("the webhook receives %q", parts), func() bool {
			mu.Lock()
			defer mu.Unlock()
			return slices.ContainsFunc(posts, func(post string) bool {
				return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(post, part) })
			})
		})
	}
}

func TestRotateToken_OverlapWarningAndLastUse(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	waitForPost := f.startWithWebhook(rings)
	admin := f.NewAPIClient(mirrortest.AdminToken)
	old := requireResult(admin.CreateTokens(ctx, []api.NewToken{{Name: "build", Ring: "ci", Lifetime: 40 * 24 * time.Hour}}))[0]
	f.AdvanceClock(34 * 24 * time.Hour)
	waitForPost("low expiring", "offing token rotate build")
	child := requireResult(f.NewAPIClient(old.Secret).CreateChildToken(ctx, api.NewToken{Name: "job", Lifetime: 72 * time.Hour}))

	if _, err := f.NewAPIClient(old.Secret).RotateToken(ctx, api.Rotation{Name: "build"}); err == nil {
		t.Error("a token without the admin right rotated itself")
	}
	rotated := requireResult(admin.RotateToken(ctx, api.Rotation{Name: "Build", Overlap: time.Hour}))
	f.AdvanceClock(59 * time.Minute)
	f.assertStatus("a child during the overlap", child.Secret, http.StatusOK)
	usedAt := f.Clock.Now()
	f.Restart()
	tokens := slices.DeleteFunc(requireResult(admin.ListTokens(ctx)), func(token api.Token) bool { return token.Name != "build" })
	if len(tokens) != 2 || !tokens[0].LastUsed.Equal(usedAt) || !tokens[0].Expires.Equal(rotated.PreviousExpires) ||
		!tokens[1].LastUsed.IsZero() || tokens[1].Ring != "ci" || tokens[1].Expires.Sub(tokens[1].Created) != 40*24*time.Hour {
		t.Errorf("tokens = %+v, expected the old one, last used at %s, and an unused one for 40 days", tokens, usedAt)
	}
	f.assertStatus("during the overlap", old.Secret, http.StatusOK)
	f.AdvanceClock(time.Minute)
	f.assertStatus("after the overlap", old.Secret, http.StatusUnauthorized)
	f.assertStatus("a child after the overlap", child.Secret, http.StatusUnauthorized)
	f.assertStatus("the new token", rotated.Secret, http.StatusOK)
}

func TestRules_ArePostedAndBlockReportsExposure(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-test-0001", "npm", "lib", "1.1.0", "", "LOW"))
	waitForPost := f.startWithWebhook(rings)
	admin := f.NewAPIClient(mirrortest.AdminToken)
	f.assertStatus("before the block", f.CreateToken("build", "ci"), http.StatusOK)
	requireResult(admin.CreateException(ctx, api.NewException{Package: "npm:lib@1.1.0", Reason: "reviewed"}))
	requireResult(admin.CreateException(ctx, api.NewException{Package: "npm:lib", Advisories: []string{"GHSA-test-0001"}, Reason: "unused code"}))
	requireResult(admin.CreateFreeze(ctx, api.NewFreeze{Reason: "worm"}))
	requireResult(admin.RevokeFreezes(ctx, api.NewFreeze{}))
	for _, ring := range []string{"agents", ""} {
		requireResult(admin.CreateBlock(ctx, api.NewBlock{Targets: []policy.Target{{Ecosystem: "npm", Name: "l*"}}, Ring: ring, Reason: "stolen token"}))
	}
	f.Restart() // The announcements must survive an exit.
	for _, text := range []string{"allow npm:lib@1.1.0", "allow npm:lib --advisory GHSA-test-0001", "freeze everything after", "revoked the rule", "block npm:l*"} {
		waitForPost("low rule admin", text)
	}
	waitForPost("critical exposure npm:lib@1.0.0 is blocked by admin", "fetched by build")
	if alerts := requireResult(admin.ListEvents(ctx, api.EventFilter{Kinds: []api.EventKind{api.EventAlert}})); len(alerts) != 1 {
		t.Errorf("alerts = %+v, expected one, for the block that applies to the ring ci", alerts)
	}
}

func TestRequireSecondPerson_EveryExceptionNeedsAnotherApprover(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-test-0001", "npm", "lib", "0", "1.1.0", "LOW"))
	f.Start("anonymous = 'default'\napproval.require_second_person = true\n" + rings)
	admin, ana, bo := f.NewAPIClient(mirrortest.AdminToken), f.NewAPIClient(f.CreateToken("ana", "security")), f.NewAPIClient(f.CreateToken("bo", "security"))
	var first *api.Rule
	for i, propose := range []func() (*api.Rule, error){
		func() (*api.Rule, error) {
			return ana.CreateException(ctx, api.NewException{Package: "npm:lib@1.1.0", Reason: "fix", Lifetime: 48 * time.Hour})
		},
		func() (*api.Rule, error) {
			return ana.RenewException(ctx, api.Renewal{ID: first.ID, Lifetime: 48 * time.Hour})
		},
		func() (*api.Rule, error) {
			adopted, err := ana.AdoptVersions(ctx, api.Adoption{Packages: []string{"npm:lib@1.0.0"}, Lifetime: 48 * time.Hour})
			return adopted.Rule, err
		},
		func() (*api.Rule, error) {
			return ana.CreateException(ctx, api.NewException{Package: "npm:lib", Advisories: []string{"GHSA-test-0001"}, Reason: "unused", Lifetime: 48 * time.Hour})
		},
	} {
		pending := requireResult(propose())
		if rules := requireResult(ana.ListRules(ctx, false)); !pending.IsPending() || len(rules) != i {
			t.Fatalf("proposal %d: %+v with %d rules, expected a request and no new rule", i, pending, len(rules))
		}
		for name, client := range map[string]*api.Client{"its author": ana, "the creator of the author's token": admin} {
			if _, err := client.ApproveRequest(ctx, api.Approval{ID: pending.RequestID}); err == nil {
				t.Fatalf("proposal %d was approved by %s", i, name)
			}
		}
		preview := requireResult(bo.PreviewRequest(ctx, pending.RequestID, ""))
		approved := requireResult(bo.ApproveRequest(ctx, api.Approval{ID: pending.RequestID, PreviewHash: preview.Hash}))
		rules := requireResult(ana.ListRules(ctx, false))
		rule := rules[slices.IndexFunc(rules, func(rule *api.Rule) bool { return rule.ID == approved.RuleID })]
		if rule.FormatSubjects() != pending.FormatSubjects() || rule.Ring != "" || !rule.Expires.Equal(pending.Expires) || rule.Grants[0].IsAdoption != (i == 2) {
			t.Errorf("proposal %d: rule = %+v, expected %+v", i, rule, pending)
		}
		first = rule
	}
	requireResult(ana.CreateFreeze(ctx, api.NewFreeze{At: f.Clock.Now().AddDate(-1, 0, 0)}))
	anonymous := requireResult(f.NewAPIClient("").CreateRequest(ctx, api.NewRequest{Package: "npm:lib@1.0.0", Reason: "from ana, without her token"}))
	if _, err := ana.ApproveRequest(ctx, api.Approval{ID: anonymous.ID}); err == nil || !strings.Contains(err.Error(), "anonymous") {
		t.Errorf("approving an anonymous request: error = %v", err)
	}
}

func TestPolicy_IsAuditedAndDisagreementAlerts(t *testing.T) {
	f := newFixture(t)
	f.Start("npm.token = 'upstream-secret'\n" + rings)
	requireResult(0, f.ReloadConfig("min_age = '1w'"))
	requireResult(0, f.ReloadConfig("min_age = '1d'\nrings.ci.osv.block = 'any'\n[hook.rules.push]\ncommand = 'git push'\nverdict = 'deny'"))
	if err := f.ReloadConfig("refresh = '1m'"); err == nil {
		t.Fatal("a key that requires a restart was reloaded")
	}
	events := requireResult(f.NewAPIClient(mirrortest.AdminToken).ListEvents(t.Context(), api.EventFilter{Kinds: []api.EventKind{api.EventPolicy}}))
	for i, expected := range []string{"start the store has no previous policy", "reload no change", "min_age: 7d -> 1d; rings.ci.osv.block: unset -> any", "failed "} {
		if actual := events[i].Action + " " + events[i].Reason; !strings.Contains(actual, expected) || (events[i].ID == events[0].ID) != (i < 2) {
			t.Errorf("event %d = %q with the hash %s, expected %q", i, actual, events[i].ID, expected)
		}
	}
	if !strings.Contains(events[2].Reason, "hook.rules.push") {
		t.Errorf("the changes lack the hook's rule: %s", events[2].Reason)
	}

	other := mirrortest.New(t)
	other.Storage, other.Clock = f.Storage, f.Clock
	other.Start("")
	wait.UntilTrue(t, "a replica reports the disagreement", func() bool {
		f.Clock.Advance(time.Second)
		return f.GetMetric("offing_failures", `kind="policy_mismatch"`)+other.GetMetric("offing_failures", `kind="policy_mismatch"`) > 0
	})
	for _, event := range requireResult(f.NewAPIClient(mirrortest.AdminToken).ListEvents(t.Context(), api.EventFilter{})) {
		if strings.Contains(event.Reason, "upstream-secret") {
			t.Errorf("an event has a secret: %+v", event)
		}
	}
}

func TestReload_ReplacesPrivateUpstreams(t *testing.T) {
	f := newFixture(t)
	public := fakenpm.New()
	public.PublishReleases(fakenpm.Release{Name: "lib", Version: "1.0.0", Published: f.Clock.Now().AddDate(0, -6, 0)})
	publicServer := f.AddUpstream("npm", public, "/")
	f.Start("anonymous = 'default'")
	assertVersion := func(expected string) {
		t.Helper()
		if body := string(f.Get("/npm/lib").Body); !strings.Contains(body, `"latest":"`+expected) {
			t.Fatalf("the index lacks the version %s: %s", expected, body)
		}
	}
	assertVersion("1.0.0")
	publicCount := publicServer.CountRequests("/lib")

	private := fakenpm.New()
	private.PublishReleases(fakenpm.Release{Name: "lib", Version: "7.0.0", Published: f.Clock.Now().AddDate(0, -6, 0)})
	privateServer := fake.StartServer(private, f.Clock.Now)
	defer privateServer.Close()
	for _, token := range []string{"first", "second"} {
		requireResult(0, f.ReloadConfig(fmt.Sprintf("[[npm.private]]\nnames = ['lib']\nupstream = %q\ntoken = %q", privateServer.URL, token)))
		f.AdvanceClock(time.Hour)
		assertVersion("7.0.0")
		if requests := privateServer.GetRequests(); requests[len(requests)-1].Header.Get("Authorization") != "Bearer "+token {
			t.Errorf("the private upstream did not receive the token %q", token)
		}
	}
	if err := f.ReloadConfig("[[npm.private]]\nnames = ['other']\nupstream = 'http://127.0.0.1:1'\ntoken_file = 'absent'"); err == nil {
		t.Error("a reload with a missing token_file succeeded")
	}
	assertVersion("7.0.0")
	if count := publicServer.CountRequests("/lib"); count != publicCount {
		t.Errorf("the public upstream received %d requests for the private name", count-publicCount)
	}
	requireResult(0, f.ReloadConfig("npm.private = []"))
	assertVersion("1.0.0")
}
