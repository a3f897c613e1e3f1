package maintenance_test

import (
	"errors"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/wait"
	"offing/registry/policy"
	"offing/storage"
)

func newBlock(name string) api.NewBlock {
	return api.NewBlock{Targets: []policy.Target{{Ecosystem: "npm", Name: name}}, Reason: "worm"}
}

func newClient(server *mirrortest.Process, token string) *api.Client {
	return &api.Client{Server: server.URL, Token: token}
}

// The commands run with another state_dir than the mirror's, as on a new machine.
func TestRecover_AcceptsLossOfMissingRule(t *testing.T) {
	runOnBothBackends(t, func(t *testing.T, f *fixture) {
		ctx, admin := t.Context(), f.NewAPIClient(mirrortest.AdminToken)
		f.npm.PublishReleases(fakenpm.Release{Name: "lib", Version: "1.0.0", Published: f.old})
		must(admin.CreateBlock(ctx, newBlock("lib")))
		objects := f.openBucket()
		key := f.listKeys(objects, "changes/")[0]
		token := f.CreateToken("agent", "default")
		f.Stop()
		panicOnError(objects.Delete(ctx, key))

		f.runCache(1, "verify", "missing change", "block npm:lib", "offing cache recover")
		f.StartWithoutWait("")
		f.assertStatus(http.StatusServiceUnavailable, getTarballPath("lib", "1.0.0"))
		f.assertStatus(http.StatusServiceUnavailable, "/readyz")
		f.runCache(0, "recover --reason backup --revoke-tokens", "lost: block npm:lib", "revoked: agent")
		f.runCache(0, "verify")
		f.Restart()
		f.assertStatus(http.StatusOK, getTarballPath("lib", "1.0.0"))
		if _, err := f.NewAPIClient(token).GetIdentity(ctx); !errors.Is(err, api.ErrNoToken) {
			t.Errorf("the revoked token returned %v, expected ErrNoToken", err)
		}
		if !strings.Contains(f.GetLog(), "kind=rule_log_incomplete") {
			t.Error("there was no alert")
		}
		isLogged := false
		for _, event := range must(admin.ListEvents(ctx, api.EventFilter{Kinds: []api.EventKind{api.EventRule}})) {
			isLogged = isLogged || event.Action == "lost" && event.Reason == "backup" && strings.Contains(event.Subject, "npm:lib")
		}
		if !isLogged {
			t.Error("the audit log does not record the loss")
		}
	})
}

func TestRecover_RepeatsRestrictionsAfterRestoreOrLoss(t *testing.T) {
	f := &fixture{t: t, sh: mirrortest.NewShell(t)}
	ctx, store, backup := t.Context(), f.sh.ResolvePath("store"), t.TempDir()
	for name, value := range map[string]string{"OFFING_STORAGE": store, "OFFING_OSV_SOURCE": "off", "OFFING_ADMIN_TOKEN": mirrortest.AdminToken} {
		f.sh.Setenv(name, value)
	}
	server := f.sh.StartServer()
	admin := newClient(server, mirrortest.AdminToken)
	token := must(admin.CreateTokens(ctx, []api.NewToken{{Name: "leaked", Ring: "default"}}))[0].Secret
	server.Stop()
	panicOnError(os.CopyFS(backup, os.DirFS(store)))
	server = f.sh.StartServer()
	admin = newClient(server, mirrortest.AdminToken)
	must(admin.RevokeToken(ctx, api.Revocation{ID: "leaked"}))
	must(admin.CreateBlock(ctx, newBlock("lib")))
	server.SendSignal(os.Kill)
	server.Wait()

	assertRestricted := func() {
		server := f.sh.StartServer()
		defer server.Stop()
		_, err := newClient(server, token).GetIdentity(ctx)
		if rules := must(newClient(server, mirrortest.AdminToken).ListRules(ctx, false)); !errors.Is(err, api.ErrNoToken) || len(rules) != 1 {
			t.Errorf("the revoked token returned %v, and the rules are %v", err, rules)
		}
	}
	panicOnError(errors.Join(os.RemoveAll(store), os.CopyFS(store, os.DirFS(backup))))
	f.runCache(1, "verify", "lacks 2 changes")
	f.runCache(0, "recover --reason backup", "2 changes restored, 0 lost")
	assertRestricted()

	panicOnError(os.RemoveAll(store))
	if result := f.sh.Run(mirrortest.GetBinary(t), "serve", "--listen", "127.0.0.1:0"); result.Code != 2 || !strings.Contains(result.Output, storage.FormatRecoverCommand(store)) {
		t.Fatalf("serve returned %+v, expected status 2 and the command that creates a store", result)
	}
	f.runCache(2, "recover --reason typo --storage typo", "there is no store")
	f.runCache(0, "recover --reason replaced", "lost: create token leaked")
	assertRestricted()
}

func TestVerify_CorruptRecordKeepsChangedDigest(t *testing.T) {
	f := newFixture(t, false)
	release, path := fakenpm.Release{Name: "lib", Version: "1.0.0", Published: f.old}, getTarballPath("lib", "1.0.0")
	f.npm.PublishReleases(release)
	f.assertStatus(http.StatusOK, path)
	release.Payload = []byte("other")
	f.npm.PublishReleases(release)
	f.AdvanceClock(time.Hour)
	wait.UntilTrue(t, "the changed file is held", func() bool { return f.Get(path).Status == http.StatusForbidden })
	for range 2 {
		f.Stop()
		corruptFile(findFile(t, f.Storage, "packages/npm/_lib/*.table"))
		f.runCache(0, "verify", "1 dropped")
		f.Clock.Advance(time.Hour)
		f.Restart()
		f.assertStatus(http.StatusForbidden, path)
	}
}
