package audit

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"offing/internal/api"
)

func TestSearchEvents_FrameFilterMissesNoEvent(t *testing.T) {
	f, random, ctx := newFixture(), rand.New(rand.NewPCG(1, 0)), t.Context()
	l, expectedCounts := f.openLog(Options{}), map[[2]string]int{}
	for i := range 6000 {
		event := api.Event{Kind: api.EventRefusal, Package: fmt.Sprint("npm:p", random.IntN(500)), Version: "1.0.0", Verdict: "held", Reason: strings.Repeat(`"verdict":"x `, 60)}
		if i%2500 == 0 {
			event.Verdict = "malware"
		}
		l.AddEvents(event)
		expectedCounts[[2]string{event.Package, ""}]++
		expectedCounts[[2]string{"", event.Verdict}]++
		expectedCounts[[2]string{"npm:p*", event.Verdict}]++
		if i%1000 == 0 {
			mustSucceed(l.Flush(ctx))
		}
	}
	mustSucceed(l.Flush(ctx))
	mustSucceed(l.CompactSegments(ctx))
	for _, key := range [][2]string{{"npm:p7", ""}, {"npm:p499", ""}, {"", "held"}, {"", "malware"}, {"npm:p*", "malware"}, {"", "x"}} {
		page := mustGet(l.ViewAll().SearchEvents(ctx, api.EventFilter{Package: key[0], Verdict: key[1], Limit: 10_000}))
		if len(page.Events) != expectedCounts[key] {
			t.Errorf("%q matched %d events, expected %d", key, len(page.Events), expectedCounts[key])
		}
	}
	if filter := newFrameFilter([]byte(`{"package":"npm:a","verdict":"held"}`)); filter.mayContain("npm:b") || !filter.mayContain("npm:a") {
		t.Errorf("the filter %x does not distinguish packages", filter)
	}
}
