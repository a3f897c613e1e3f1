package maintenance_test

// testdata/format1 is a store that a mirror wrote with the fake upstreams, and the fake Homebrew's public key. It
// represents users' existing stores, so never regenerate it. A new format adds a directory next to it.

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/server/maintenance"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakebrew"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/storage"
	"offing/storage/retention"
)

// These tokens are valid only in the format 1 store.
const (
	agentToken   = "offing_h232l6yl7pwnmgnuabaucuql6i"
	revokedToken = "offing_cgejysiavk4m6b4kxkinpzbr2p"
)

// format1WrittenAt is the first-seen time of the store's packages. Its last write was two hours later.
var format1WrittenAt = time.Date(2026, 6, 1, 12, 0, 0, 0, time.UTC)

func copyFormat1Store(t *testing.T) string {
	dir := t.TempDir()
	panicOnError(os.CopyFS(dir, os.DirFS("testdata/format1/store")))
	return dir
}

func TestFormat1_ServesVerdictsWithoutUpstream(t *testing.T) {
	m, ctx := mirrortest.New(t), t.Context()
	m.Storage = copyFormat1Store(t)
	m.Clock.SetTime(format1WrittenAt.Add(3 * time.Hour))
	m.OSV.SetFault(osvtest.Down)
	down := fake.StartServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) }), m.Clock.Now)
	defer down.Close()
	m.Start(fmt.Sprintf("[rings.agents]\nmin_age = '14d'\n[brew]\napi = '%s'\nbottles = '%[1]s'\nkey = '%s'\nplatforms = []",
		down.URL, must(filepath.Abs("testdata/format1/brew.pem"))))
	admin := m.NewAPIClient(mirrortest.AdminToken)

	downloads := must(admin.ListEvents(ctx, api.EventFilter{Package: "npm:evil", Kinds: []api.EventKind{"download"}}))
	if len(downloads) != 1 || downloads[0].Identity != "agent" || !downloads[0].Time.Equal(format1WrittenAt) {
		t.Errorf("the downloads of evil are %+v", downloads)
	}
	if open := must(admin.ListRequests(ctx, false)); len(open) != 1 || open[0].FormatSubject() != "npm:lib@1.2.0" || open[0].State != api.RequestOpen {
		t.Errorf("the open requests are %+v", open)
	}
	if _, err := m.NewAPIClient(revokedToken).GetIdentity(ctx); !errors.Is(err, api.ErrNoToken) {
		t.Errorf("the revoked token returned %v, expected ErrNoToken", err)
	}

	for _, c := range []struct {
		token, name, version, verdict string
		until                         time.Duration
	}{
		{agentToken, "lib", "1.0.0", "allowed", 0},
		{mirrortest.AdminToken, "lib", "1.1.0", "held", 0}, // listed, but not stored, so it cannot be inspected
		{agentToken, "lib", "1.1.0", "held", 4 * day},
		{mirrortest.AdminToken, "undated", "1.0.0", "held", 7 * day},             // counted from the first-seen time
		{mirrortest.AdminToken, "swapped", "1.0.0", "held", 7*day + 2*time.Hour}, // counted from the digest change
		{agentToken, "pulled", "1.0.0", "removed", 0},
		{agentToken, "blocked", "1.0.0", "blocked", 0}, // a rule in the change log's snapshot
		{agentToken, "weak", "1.0.0", "vulnerable", 0},
		{agentToken, "evil", "1.0.0", "malware", 0},
		{agentToken, "granted", "1.0.0", "allowed", 0},
		{agentToken, "approved", "1.0.0", "allowed", 0},
		{mirrortest.AdminToken, "approved", "1.0.0", "held", 6 * day},
	} {
		actual := must(m.NewAPIClient(c.token).ExplainPackage(ctx, newSpec("npm", c.name, c.version)))
		if string(actual.Verdict) != c.verdict || c.until > 0 && !actual.Until.Equal(format1WrittenAt.Add(c.until)) {
			t.Errorf("%+v: the verdict is %s until %v: %s", c, actual.Verdict, actual.Until, actual.Reason)
		}
	}

	const bottle = "70fb7ad9ab88839b3039bda5efef03cf96c62a5aa3e533dc494a6f13474bd600"
	get := func(path string) mirrortest.Response {
		return m.Get(path, "Authorization", "Bearer "+mirrortest.AdminToken)
	}
	for path, text := range map[string]string{
		"/npm/lib": `"1.1.0"`, "/npm/@scope/Name": `"1.0.0"`, getTarballPath("lib", "1.0.0"): "\x1f\x8b", getTarballPath("granted", "1.0.0"): "\x1f\x8b",
		"/pypi/simple/tool/": "tool-1.0-py3-none-any.whl", "/pypi/files/tool/tool-1.0-py3-none-any.whl.metadata": "Name: tool",
		"/crates/pa/rt/part": `"1.0.0"`, "/crates/files/part/1.0.0/download": "\x1f\x8b",
		"/brew" + fakebrew.IndexPath(fakebrew.Platform): bottle, "/brew/v2/homebrew/core/xz/manifests/5.0": bottle,
	} {
		if resp := get(path); resp.Status != http.StatusOK || !bytes.Contains(resp.Body, []byte(text)) {
			t.Errorf("GET %s returned %d, expected 200 and %q: %.200q", path, resp.Status, text, resp.Body)
		}
	}
	if body := get("/brew/v2/homebrew/core/xz/blobs/sha256:" + bottle).Body; fmt.Sprintf("%x", sha256.Sum256(body)) != bottle {
		t.Errorf("the bottle does not match its digest: %.200q", body)
	}

	m.Clock.Advance(20 * day)
	for _, path := range []string{getTarballPath("evil", "1.0.0"), getTarballPath("pulled", "1.0.0"), getTarballPath("swapped", "1.0.0"), getTarballPath("lib", "1.2.0")} {
		if resp := get(path); resp.Status != http.StatusForbidden {
			t.Errorf("GET %s returned %d with stale data, expected 403", path, resp.Status)
		}
	}
	m.Stop()
	if strings.Contains(m.GetLog(), "damaged") || strings.Contains(m.GetLog(), "corrupt") || strings.Contains(m.GetLog(), "kind=exposure") {
		t.Errorf("an object was unreadable, or an alert was sent again:\n%s", m.GetLog())
	}
}

func TestVerify_CoversEveryObjectFormat(t *testing.T) {
	f := &fixture{t: t, sh: mirrortest.NewShell(t)}
	dir := copyFormat1Store(t)
	f.sh.Setenv("OFFING_STORAGE", dir)
	if intact := runCacheJSON[maintenance.VerifyResult](f, 0, "verify"); !intact.OK || len(intact.CorruptObjects) > 0 || len(intact.Checked) != 9 {
		t.Fatalf("verify reported %+v, expected 9 kinds and no corruption", intact)
	}
	dropped := []string{"blobs/*/*/*", "packages/*/*/*.index", "packages/*/*/*.table", "osv/npm/index-*", "osv/npm/sync-*", "brew/advisories"}
	kept := []string{"changes/snapshot-*", "audit/*", "brew/platforms/*/index.*", "brew/platforms/*/ledger.*"}
	corrupted := map[string]bool{}
	for _, pattern := range slices.Concat(dropped, kept) {
		corruptFile(findFile(t, dir, pattern))
		corrupted[findFile(t, dir, pattern)] = slices.Contains(kept, pattern)
	}
	f.runCache(1, "verify", "0 repaired, 6 dropped, 4 left damaged", "restore it from a backup")
	for path, isKept := range corrupted {
		if _, err := os.Stat(path); (err == nil) != isKept {
			t.Errorf("%s: %v", path, err)
		}
	}
	f.runCache(2, "gc --max-size 1B", "stopped after 0 files", "changes/snapshot-")
}

func TestCollectGarbage_DeletesOnlyBlobs(t *testing.T) {
	dir, ctx := copyFormat1Store(t), t.Context()
	store := must(storage.Open(ctx, storage.Options{Location: dir}))
	defer store.Close(ctx)
	f := &fixture{t: t}
	records := []string{"packages/", "osv/", "changes/", "audit/", "alerts/", "brew/"}
	before := f.listKeys(store.Objects, records...)
	blob := must(store.Blobs.List(ctx))[0].Digest
	panicOnError(os.Chtimes(findFile(t, dir, "blobs/*/*/"+blob.GetHex()), format1WrittenAt, format1WrittenAt))
	if used := must(store.Blobs.List(ctx))[0].LastUse; used.Format(time.DateOnly) != "2027-01-04" {
		t.Errorf("LastUse is %v, expected 2027-01-04", used)
	}
	// The exceptions expire within 31 days, but only if the store's clock confirms that they have passed.
	for _, c := range []struct {
		after, storeClock time.Duration
		remaining         int
	}{{day, 0, 2}, {730 * day, 0, 2}, {31 * day, 30 * day, 0}} {
		panicOnError(storage.WriteAll(ctx, store.Objects, retention.Key, []byte(format1WrittenAt.Add(c.storeClock).Format(time.RFC3339))))
		must(maintenance.CollectGarbage(ctx, store, objectFormats, maintenance.GCOptions{MaxSize: 1, Now: format1WrittenAt.Add(c.after)}))
		if remaining := f.listKeys(store.Objects, "blobs/"); len(remaining) != c.remaining || !slices.Equal(before, f.listKeys(store.Objects, records...)) {
			t.Errorf("after %v, the blobs are %v and the records %v", c.after, remaining, f.listKeys(store.Objects, records...))
		}
	}
}

func TestOpen_RejectsNewerFormat(t *testing.T) {
	sh := mirrortest.NewShell(t)
	newer := storage.FormatVersion + 1
	sh.WriteFile("store/format", fmt.Sprintln(newer))
	for _, args := range []string{"serve --listen 127.0.0.1:0 --osv off", "cache verify", "cache gc --max-size 1B"} {
		result := sh.Run(mirrortest.GetBinary(t), strings.Fields(args+" --storage store")...)
		if result.Code != 2 || !strings.Contains(result.Output, fmt.Sprint("it is format ", newer)) || !strings.Contains(result.Output, "upgrade offing") {
			t.Errorf("%s returned %+v, expected status 2 and a format error", args, result)
		}
	}
	if entries := must(filepath.Glob(sh.ResolvePath("store/[a-z]*"))); len(entries) != 1 {
		t.Errorf("the store was modified and contains %v", entries)
	}
}
