package brew_test

import (
	"bytes"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakebrew"
	"offing/registry/policy"
)

func TestMirror_HoldsNewBottleUntilMinimumAge(t *testing.T) {
	f := newFixture(t)
	old := f.homebrew.PublishFormula(fakebrew.Formula{Name: "libc++@3", Version: "3.1", Revision: 2, Rebuild: 1})
	first := f.startWithAgedIndex("")
	recent := f.putFormula("libc++@3", "3.2")
	second := f.publishIndex()
	signed := f.Clock.Now().Add(-10 * time.Minute)

	f.assertIndex(first)
	manifest := f.Get("/brew/v2/homebrew/core/libcxx/3/manifests/3.1_2-1", "Accept", "application/vnd.oci.image.index.v1+json", "Authorization", "Bearer QQ==")
	if !bytes.Contains(manifest.Body, []byte("3.1_2.x86_64_linux.1")) {
		t.Fatalf("unexpected manifest: status %d, body %s", manifest.Status, manifest.Body)
	}
	f.assertBottleServed(old, "Authorization", "Bearer QQ==")
	// A client that fell back to the public index requests the new bottle.
	f.assertBottleDenied(recent, "held until "+policy.FormatTime(signed.Add(7*day)))
	f.assertBottleDenied(f.putFormula("libc++@3", "3.3"), "in no signed index")
	if explanation := f.explainPackage("brew:libc++@3"); explanation.Version != "3.2" || explanation.Verdict != policy.Held || explanation.NewestAllowed != "3.1_2" || !explanation.Published.Equal(signed) {
		t.Errorf("unexpected explanation: %+v", explanation)
	}
	if live := f.Get(strings.Replace(indexPath, "/api/", "/api/live/", 1)); !bytes.Equal(live.Body, second) {
		t.Errorf("live index = %.200s, expected the newest one", live.Body)
	}
	etag := f.Get(indexPath).Header.Get("Etag")
	if resp := f.Get(indexPath, "If-None-Match", etag); resp.Status != http.StatusNotModified {
		t.Errorf("status of an unchanged index = %d, expected 304", resp.Status)
	}

	f.advanceAndPoll(7*day - 11*time.Minute)
	f.assertIndex(first)
	f.assertBottleDenied(recent, "held")
	f.Restart()
	f.advanceAndPoll(5 * time.Minute)
	f.assertIndex(second, "If-None-Match", etag)
	f.assertBottleServed(recent)
	f.assertBottleServed(old) // A superseded bottle is not withdrawn.
	if n := f.upstream.CountRequests("/download" + old.Blob); n != 1 {
		t.Errorf("the bottle was fetched %d times, expected once", n)
	}
	if requests := f.upstream.GetRequests(); !slices.ContainsFunc(requests, func(r fake.Request) bool { return r.Header.Get("If-None-Match") != "" }) {
		t.Error("no poll was conditional")
	}
}

func TestMirror_WithdrawnVersions(t *testing.T) {
	f := newFixture(t)
	bottles := map[string]fakebrew.Bottle{}
	for _, name := range []string{"lowered", "rescheduled", "rehashed", "disabled", "removed", "renamed", "rebuilt", "revised", "disabled-later", "retagged"} {
		bottles[name] = f.putFormula(name, "5.6.1")
	}
	older := f.putFormula("xz", "5.4.6")
	f.startWithAgedIndex("")
	bad := f.putFormula("xz", "5.6.0")
	f.publishIndex()
	for _, bottle := range bottles {
		f.assertBottleServed(bottle) // Cache the bottle.
	}
	f.putFormula("xz", "5.4.7")
	f.putFormula("lowered", "5.4")
	f.homebrew.RemoveFormula("removed")
	f.homebrew.RenameFormula("renamed", "successor")
	for _, formula := range []fakebrew.Formula{
		{Name: "rescheduled", Scheme: 1, Rebuild: 1}, {Name: "rehashed", Payload: []byte("x")}, {Name: "disabled", Disabled: f.Clock.Now().Add(-day)},
		{Name: "successor"}, {Name: "rebuilt", Rebuild: 1}, {Name: "revised", Revision: 1}, {Name: "disabled-later", Disabled: f.Clock.Now().Add(90 * day)}, {Name: "retagged", Tag: "all"},
	} {
		formula.Version = "5.6.1"
		f.homebrew.PublishFormula(formula)
	}
	f.publishIndex()
	for _, name := range []string{"lowered", "rescheduled", "rehashed", "disabled", "removed"} {
		f.assertBottleDenied(bottles[name], "removed upstream")
	}
	for _, name := range []string{"renamed", "rebuilt", "revised", "disabled-later", "retagged"} {
		f.assertBottleServed(bottles[name])
	}

	// A higher version does not restore the withdrawn one, even after it reaches the minimum age.
	f.putFormula("xz", "5.6.2")
	f.putFormula("removed", "5.6.1")
	f.publishIndex()
	f.Restart()
	f.advanceAndPoll(8 * day)
	f.assertBottleDenied(bad, "removed upstream")
	f.assertBottleServed(older)
	f.assertBottleServed(bottles["removed"]) // Homebrew lists the same digest again.
	if explanation := f.explainPackage("brew:xz@5.6.0"); explanation.Verdict != policy.Removed || !strings.Contains(explanation.Reason, "went back to 5.4.7") {
		t.Errorf("unexpected explanation: %+v", explanation)
	}
}

func TestMirror_DiscoversBottleRegistryFromAPI(t *testing.T) {
	f := newFixture(t)
	bottle := f.putFormula("xz", "5.4")
	f.configText = strings.Replace(f.configText, "bottles = ", "# ", 1)
	f.startWithAgedIndex("")
	blob := "/brew" + bottle.Blob
	if resp := f.Get(blob); resp.Status != http.StatusBadGateway || !bytes.Contains(resp.Body, []byte("set brew.bottles")) {
		t.Errorf("status %d, body %s; expected 502 with a hint about brew.bottles", resp.Status, resp.Body)
	}
	f.upstream.InjectFault("/api/formula/ca-certificates.json", fake.RespondWithBody("application/json", `{"bottle":{"stable":{"root_url":"`+f.upstream.URL+`/v2/homebrew/core"}}}`))
	f.assertBottleServed(bottle)
}

func TestMirror_PortableRubyExemptionIsNotABypass(t *testing.T) {
	f := newFixture(t)
	withdrawn := f.putFormula("xz", "2")
	f.startWithAgedIndex("")
	f.assertBottleServed(withdrawn)
	f.putFormula("xz", "1")
	f.publishIndex()
	f.assertBottleServed(f.putFormula("portable-ruby", "4.0.6"), "Authorization", "Bearer QQ==")
	f.assertBottleServed(f.putFormula("portable-ruby", "4.0.7"))
	withdrawn.Blob = strings.Replace(withdrawn.Blob, "/xz/", "/portable-ruby/", 1)
	f.assertBottleDenied(withdrawn, "not brew's portable Ruby")
	withdrawn.Blob = strings.Replace(withdrawn.Blob, "/portable-ruby/", "/filler/", 1)
	f.assertBottleDenied(withdrawn, "in no signed index")

	// Simulate a registry that serves any blob under any name, with a bottle that is not indexed yet.
	recent := f.putFormula("xz", "3")
	recent.Blob = strings.Replace(recent.Blob, "/xz/", "/portable-ruby/", 1)
	f.homebrew.ReplaceFile(recent.Blob, recent.Body)
	f.assertBottleDenied(recent, "not brew's portable Ruby")
}

func TestMirror_LogsDenialOfUnindexedBottle(t *testing.T) {
	f := newFixture(t)
	f.putFormula("libc++@3", "1")
	f.startWithAgedIndex("")
	f.assertBottleDenied(f.putFormula("libc++@3", "2"), "in no signed index")
	page, err := f.NewAPIClient("").ListRecentDenials(t.Context(), time.Hour)
	if err != nil || !slices.ContainsFunc(page.Events, func(e api.Event) bool {
		return e.Package == "brew:libc++@3" && strings.Contains(e.Reason, "age unknown")
	}) {
		t.Errorf("denial events = %+v, error = %v; expected one for an unknown age", page.Events, err)
	}
}
