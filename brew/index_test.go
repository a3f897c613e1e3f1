package brew_test

import (
	"bytes"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakebrew"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/wait"
	"offing/registry"
	"offing/registry/policy"
)

func TestMirror_ColdStart(t *testing.T) {
	f := newFixture(t)
	startedAt := f.Clock.Now()
	aged := f.homebrew.PublishFormula(fakebrew.Formula{Name: "aged", Version: "1", Created: startedAt.Add(-30 * day)})
	recent := f.homebrew.PublishFormula(fakebrew.Formula{Name: "young", Version: "1", Created: startedAt.Add(-5 * day)})
	undated := f.putFormula("undated", "1")
	first := f.homebrew.SignIndex()
	f.startMirror("")
	forged := f.homebrew.PublishFormula(fakebrew.Formula{Name: "aged", Version: "2", Created: startedAt.Add(-30 * day)})
	f.publishIndex()

	f.assertIndex(first)
	f.assertBottleServed(aged)
	f.assertBottleDenied(recent, "held until "+policy.FormatTime(startedAt.Add(2*day)))
	f.assertBottleDenied(undated, "held until "+policy.FormatTime(startedAt.Add(7*day)))
	f.assertBottleDenied(forged, "held") // Only bottles in the first index use their own creation time.
	if explanation := f.explainPackage("brew:aged@1"); explanation.Verdict != policy.Allowed || !strings.Contains(explanation.Reason, "warming up until "+policy.FormatTime(startedAt.Add(7*day))) {
		t.Errorf("unexpected explanation: %+v", explanation)
	}
	if s := f.getStatus(); len(s) != 1 || !s[0].ColdStartUntil.Equal(startedAt.Add(7*day)) || !s[0].Serving.Equal(startedAt) {
		t.Errorf("unexpected status: %+v", s)
	}

	f.startMirror("cold_start = 'strict'")
	f.assertNoIndex("held until")
	f.assertBottleDenied(aged, "held")
	f.advanceAndPoll(7 * day)
	f.assertBottleServed(undated)
	if s := f.getStatus(); !s[0].ColdStartUntil.IsZero() || strings.Contains(f.explainPackage("brew:aged@1").Reason, "warming") {
		t.Errorf("the cold start has not ended: %+v", s)
	}
}

func TestMirror_ImportsIndex(t *testing.T) {
	f := newFixture(t)
	kept, withdrawn := f.putFormula("kept", "1"), f.putFormula("xz", "5.6.1")
	old := f.homebrew.SignIndexAt(f.Clock.Now().Add(-9 * day))
	f.putFormula("xz", "5.4.6")
	f.homebrew.SignIndex()
	f.startMirror("")
	f.assertBottleDenied(kept, "held")
	f.startMirror(fmt.Sprintf("import = ['%s']", f.writeTempFile(append([]byte("\ufeff"), old...))))
	f.assertIndex(old)
	f.assertBottleServed(kept)
	f.assertBottleDenied(withdrawn, "removed upstream")
}

func TestMirror_RejectsInvalidIndexes(t *testing.T) {
	for expected, corruptIndex := range map[string]func(*fixture, []byte) []byte{
		"signature does not match": func(_ *fixture, index []byte) []byte {
			return bytes.Replace(index, []byte("MIT"), []byte("BSD"), 1)
		},
		"another platform": func(f *fixture, _ []byte) []byte {
			other := fakebrew.New(f.Clock.Now, "arm64_tahoe")
			other.PublishFormula(fakebrew.Formula{Name: "xz", Version: "1"})
			return other.SignIndex()
		},
		"older than the archived index": func(f *fixture, _ []byte) []byte { return f.homebrew.SignIndexAt(f.Clock.Now().Add(-20 * day)) },
		"in the future":                 func(f *fixture, _ []byte) []byte { return f.homebrew.SignIndexAt(f.Clock.Now().Add(20 * day)) },
		"not a signed index":            func(*fixture, []byte) []byte { return []byte("<html>Sign in to the network</html>") },
		"missing or truncated":          func(_ *fixture, index []byte) []byte { return index[:200] },
	} {
		t.Run(expected, func(t *testing.T) {
			f := newFixture(t)
			first := f.startWithAgedIndex("")
			held := f.putFormula("xz", "1")
			f.publishIndex()
			unsigned := f.putFormula("xz", "2")
			f.homebrew.ReplaceFile(fakebrew.IndexPath(fakebrew.Platform), corruptIndex(f, f.homebrew.SignIndex()))
			f.Clock.Advance(8 * day)
			f.fetchIndex()
			f.assertAlert(expected)
			f.assertIndex(first)
			f.assertBottleDenied(held, "can be confirmed again")
			f.assertBottleDenied(unsigned, "in no signed index")
			if s := f.getStatus(); s[0].Indexes != 2 || !strings.Contains(s[0].Problem, expected) {
				t.Errorf("unexpected status: %+v", s)
			}
		})
	}
}

func TestMirror_UpstreamOutage(t *testing.T) {
	f := newFixture(t, fakebrew.Platform, "arm64_tahoe")
	old := f.putFormula("xz", "1")
	first := f.homebrew.SignIndexAt(f.Clock.Now().Add(-8 * day))
	f.Start(f.configText + "platforms = ['x86_64_linux', 'arm64_tahoe']")
	f.advanceAndPoll(0)
	recent := f.putFormula("xz", "2")
	second := f.publishIndex()
	f.assertBottleServed(old)
	f.Get("/brew" + old.Manifest)

	f.upstream.InjectFault("/api/internal/packages.arm64_tahoe", fake.RespondWithStatus(http.StatusInternalServerError))
	removeFault := f.upstream.InjectFault("/", fake.RespondWithStatus(http.StatusInternalServerError))
	f.Clock.Advance(8 * day)
	f.Restart()
	f.assertIndex(first)
	f.assertBottleServed(old)
	f.assertBottleDenied(recent, "can be confirmed again")
	if resp := f.Get("/brew" + old.Manifest); resp.Status != http.StatusOK {
		t.Errorf("status of a stored manifest = %d, expected 200", resp.Status)
	}
	for _, path := range []string{"", "formula.jws.json", "formula/xz.rb", "internal/packages.arm64_linux.jws.json", "internal/packages..jws.json"} {
		if resp := f.Get("/brew/api/" + path); resp.Status != http.StatusOK || !bytes.HasPrefix(resp.Body, []byte("Offing has no index")) {
			t.Errorf("%q: status %d, body %s; expected 200 with an error text", path, resp.Status, resp.Body)
		}
	}

	removeFault()
	f.Clock.Advance(time.Hour)
	wait.UntilTrue(f.t, "the new index is served", func() bool { return bytes.Equal(f.fetchIndex(), second) })
	f.assertBottleServed(recent)
	// A confirmation for one platform does not release another platform's bottle.
	f.assertBottleDenied(f.homebrew.GetBottle("arm64_tahoe", "xz"), "can be confirmed again")
}

func TestMirror_WithdrawnCaskAndPin(t *testing.T) {
	f := newFixture(t)
	f.homebrew.SetCask("editor", "1.0")
	first := f.startWithAgedIndex("")
	f.homebrew.SetCask("editor", "1.1")
	f.publishIndex()
	pin := policy.FormatTime(f.Clock.Now().Add(-10*time.Minute - time.Second))
	f.homebrew.SetCask("editor", "1.0")
	f.publishIndex()
	f.assertAlert("withdrew the cask editor 1.1")
	f.assertAlert(pin)
	f.startMirror("pin = " + pin)
	f.advanceAndPoll(8 * day)
	f.assertIndex(first)
}

func TestMirror_PollsOnlyAfterFirstRequest(t *testing.T) {
	f := newFixture(t)
	f.homebrew.SignIndex()
	f.Start("refresh = '1s'\n" + f.configText + "platforms = []")
	f.Clock.Advance(time.Hour)
	if _, err := f.newAdminClient().ExplainPackage(t.Context(), registry.Spec{Ecosystem: "brew", Name: "xz"}); err == nil || !strings.Contains(err.Error(), "[brew]") {
		t.Errorf("explain error = %v, expected a hint about [brew]", err)
	}
	f.Restart()
	if requests := f.upstream.GetRequests(); len(requests) > 0 {
		t.Fatalf("upstream requests = %v, expected none", requests)
	}
	f.fetchIndex()
	f.Stop()
	f.Clock.Advance(time.Hour)
	f.homebrew.SignIndex()
	f.Restart()
	wait.UntilTrue(f.t, "a background poll has finished", func() bool {
		s := f.getStatus()
		return len(s) == 1 && s[0].Newest.Equal(f.Clock.Now())
	})
}

func TestMirror_NoAlertForMissingPlatform(t *testing.T) {
	f := newFixture(t)
	f.homebrew.SignIndex()
	f.Start(f.configText)
	wait.UntilTrue(f.t, "only one platform is reported", func() bool { all := f.getStatus(); return len(all) == 1 && all[0].Platform == fakebrew.Platform })
	f.advanceAndPoll(2 * day)
	if strings.Contains(f.GetLog(), "msg=alert") {
		t.Error(f.GetLog())
	}
}

func TestMirror_ReplicasConverge(t *testing.T) {
	f := newFixture(t)
	f.startWithAgedIndex("")
	replica := *f
	replica.Mirror = mirrortest.New(t)
	replica.Storage = f.Storage
	replica.Clock.SetTime(f.Clock.Now())
	replica.startMirror("")

	// Each replica sees an index that the other misses.
	withdrawn, kept := f.putFormula("xz", "2"), f.putFormula("jq", "1")
	f.publishIndex()
	publishedAt := f.explainPackage("brew:jq").Published
	f.putFormula("xz", "1")
	replica.Clock.SetTime(f.Clock.Now())
	newest := f.homebrew.SignIndex()
	replica.advanceAndPoll(0)
	f.upstream.InjectFault("/api/", fake.RespondWithStatus(http.StatusInternalServerError))
	replica.assertBottleDenied(withdrawn, "removed upstream")
	if explanation := replica.explainPackage("brew:jq"); !explanation.Published.Equal(publishedAt) {
		t.Errorf("the replicas disagree on the publish time: %s and %s", publishedAt, explanation.Published)
	}
	f.assertBottleDenied(withdrawn, "removed upstream")
	f.assertBottleDenied(kept, "held")
	if live := f.Get(strings.Replace(indexPath, "/api/", "/api/live/", 1)); !bytes.Equal(live.Body, newest) {
		t.Errorf("live index = %.200s, expected the newest one", live.Body)
	}
}

func TestMirror_S3Store(t *testing.T) {
	f := newSerialFixture(t)
	f.UseS3()
	old := f.putFormula("libc++@3", "1")
	f.startWithAgedIndex("")
	recent := f.putFormula("libc++@3", "2")
	second := f.publishIndex()
	f.assertBottleServed(old)
	f.assertBottleDenied(recent, "held")
	f.Start(fmt.Sprintf("[s3]\ncache_dir = '%s'", t.TempDir())) // Use an empty local cache.
	f.advanceAndPoll(7 * day)
	f.assertIndex(second)
	f.assertBottleServed(recent)
}

func TestMirror_PrunesSnapshotsAndKeepsMinimumAge(t *testing.T) {
	f := newFixture(t)
	f.startWithAgedIndex("")
	var served time.Time
	const step = 5 * time.Hour
	for i := range int(45 * day / step) {
		f.putFormula("xz", fmt.Sprint(i))
		f.Clock.Advance(step)
		f.homebrew.SignIndex()
		f.advanceAndPoll(10 * time.Minute)
		s := f.getStatus()[0]
		age := f.Clock.Now().Sub(s.Serving)
		if age < 7*day || time.Duration(i)*step > 8*day && age > 7*day+8*time.Hour+2*step || s.Serving.Before(served) || s.Indexes > 34 {
			t.Fatalf("at step %d the index is %s old, and the previous one was signed at %s: %+v", i, age, served, s)
		}
		served = s.Serving
	}
	f.Stop()
	files := 0
	for _, directory := range []string{"brew", "blobs"} {
		f.requireNoError(filepath.WalkDir(filepath.Join(f.Storage, directory), func(_ string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				files++
			}
			return err
		}))
	}
	if files > 42 {
		t.Errorf("the store has %d files, expected at most 42", files)
	}
}

func TestMirror_RecoversFromCorruptHistory(t *testing.T) {
	f := newFixture(t)
	withdrawn, kept := f.putFormula("xz", "2"), f.putFormula("jq", "1")
	first := f.startWithAgedIndex("")
	f.putFormula("xz", "1")
	f.publishIndex()
	f.Stop()
	historyPaths, _ := filepath.Glob(filepath.Join(f.Storage, "brew", "platforms", "*", "ledger.*"))
	f.requireNoError(os.WriteFile(historyPaths[0], []byte("corrupt"), 0o600))
	f.Restart()
	f.assertIndex(first)
	f.assertBottleServed(kept)
	f.assertBottleDenied(withdrawn, "removed upstream")
}

func TestExplain_ReportsUpstreamFailureWhileArchiveIsEmpty(t *testing.T) {
	f := newFixture(t)
	f.upstream.InjectFault("/", fake.RespondWithStatus(http.StatusInternalServerError))
	f.startMirror("")
	_, err := f.newAdminClient().ExplainPackage(t.Context(), registry.Spec{Ecosystem: "brew", Name: "xz"})
	if err == nil || !strings.Contains(err.Error(), "upstream failed: no index has been archived") {
		t.Errorf("explain error = %v, expected an upstream failure", err)
	}
}

// brew parses these documents as JSON and reads only their "analytics" member, if there is one.
func TestAPI_InfoReceivesEmptyObject(t *testing.T) {
	f := newFixture(t)
	f.startWithAgedIndex("")
	for _, path := range []string{"formula/filler.json", "formula/libc++@3.json", "cask/editor.json", "live/formula/filler.json"} {
		if resp := f.Get("/brew/api/" + path); resp.Status != http.StatusOK || string(resp.Body) != "{}\n" {
			t.Errorf("%q: status %d, body %s; expected 200 with an empty object", path, resp.Status, resp.Body)
		}
	}
}
