//go:build unix

package outbox_test

import (
	"net/http/httptest"
	"strings"
	"testing"

	"offing/internal/agent/outbox"
	"offing/internal/agent/review"
	"offing/internal/config"
	"offing/internal/testutil/fakemodel"
	"offing/internal/testutil/texttest"
)

// testSecret has the format of a GitHub token. It is split so that secret scanners do not report this file.
const testSecret = "ghp" + "_" + "q7Wm2Zx9Lk4Vb8Nc1Rt6Yh3Jd5Fg0SaPe2Uo"

func TestPushBundles_SecretsAndAgentConfigHeld(t *testing.T) {
	const addAll = `; git add -A; git commit -qm Add`
	for name, c := range map[string]struct{ script, reason string }{
		"in the last commit":    {`echo "$SECRET" >a.js` + addAll, "in a.js"},
		"removed later":         {`echo "$SECRET" >a.js` + addAll + `; git rm -q a.js; git commit -qm Remove`, "in a.js"},
		"in a message":          {`commit a "Use $SECRET"`, "in a commit message"},
		"marked as binary":      {`echo '* -diff' >.gitattributes; printf '\0\1 %s\n' "$SECRET" >a.bin` + addAll, "in a.bin"},
		"in UTF-16":             {`echo "$SECRET" | iconv -t UTF-16LE >'a b.txt'` + addAll, "in a b.txt"},
		"across a chunk border": {`printf '%65520s%s\n' '' "$SECRET" >a.txt` + addAll, "in a.txt"},
		"in a merge": {`commit a; git switch -qc side main; commit b; git switch -q agent/work; git merge -q --no-commit side 2>/dev/null
			echo "$SECRET" >c` + addAll, "in c"},
		"private key":         {`printf -- '-----BEGIN %s-----\n%s\n' 'PRIVATE KEY' "${SECRET#*_}${SECRET#*_}" >key.pem` + addAll, "in key.pem"},
		"agent settings":      {`commit .claude/settings.json`, "configuration: .claude/settings.json"},
		"nested instructions": {`commit web/AGENTS.md`, "configuration: web/AGENTS.md"},
		"MCP servers":         {`commit .mcp.json`, "configuration: .mcp.json"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			f.runScript("SECRET=" + testSecret + "; " + c.script)
			f.putBundle()
			f.opts.Config.AllowCI = true
			before := f.listRemoteRefs()
			bundle := assertSingleBundle(t, f.pushBundles(nil), outbox.Held, c.reason)
			if f.listRemoteRefs() != before || strings.Contains(bundle.Reason, testSecret[4:]) {
				t.Fatalf("the bundle was pushed, or its reason has the secret: %s", bundle.Reason)
			}
			assertSingleBundle(t, f.pushBundles(confirmAll), outbox.Pushed, "")
		})
	}
}

func TestPushBundles_PublishedSecretNotHeld(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.runScript(`echo ` + testSecret + ` >fixture; commit fixture; git push -q origin HEAD:main; commit fixture`)
	f.putBundle()
	assertSingleBundle(t, f.pushBundles(nil), outbox.Pushed, "")
	f.runScript(`echo ` + testSecret + `X >>fixture; commit fixture`)
	f.putBundle()
	assertSingleBundle(t, f.pushBundles(nil), outbox.Held, "in fixture")
}

func TestPushBundles_ReviewerSeesEveryBundle(t *testing.T) {
	t.Setenv("OFFING_REVIEW_KEY", "test-key")
	safe := fakemodel.NewTextReply(`{"reasoning":"It is routine.","verdict":"safe"}`)
	model := fakemodel.New(safe, fakemodel.NewTextReply(`{"reasoning":"It adds a backdoor.","verdict":"unsafe"}`), fakemodel.Reply{Status: 400}, safe)
	server := httptest.NewServer(model)
	defer server.Close()
	cfg := review.NewConfig()
	cfg.Model, cfg.URL = "small", config.URL(server.URL)
	f := newFixture(t)
	f.opts.Reviewer = review.NewReviewer(cfg)
	for i, c := range []struct {
		script, expectedText string
		state                outbox.State
		reason               string
	}{
		{`commit a`, "+line of a", outbox.Pushed, ""},
		{`echo '* -diff' >.gitattributes; git add .; commit b`, "line of b", outbox.Held, "It adds a backdoor."},
		{`commit c`, "+line of c", outbox.Held, "the review failed"},
		{`commit d "Use ` + testSecret + `"`, "+line of d", outbox.Held, "in a commit message"},
	} {
		f.runScript(c.script)
		f.putBundle()
		assertSingleBundle(t, f.pushBundles(nil), c.state, c.reason)
		requests := model.GetRequests()
		if len(requests) != i+1 || strings.Contains(requests[i].User, testSecret) {
			t.Fatalf("expected %d requests without the secret, but there are %d", i+1, len(requests))
		}
		texttest.AssertContains(t, requests[i].User, c.expectedText)
	}
}
