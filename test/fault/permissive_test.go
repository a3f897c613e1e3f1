//go:build linux

package fault

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

// TestModel_DetectsPermissiveMirror shows that the model used by TestFaults detects each kind of violation.
func TestModel_DetectsPermissiveMirror(t *testing.T) {
	m := mirrortest.New(t)
	s := newSimulation(1, m.Clock.Now, m.OSV)
	m.Start(addUpstreams(m, s.protocols) + "min_age = '1h'\nosv.source = 'off'")
	clients := []*mirrortest.Client{m.Client}
	for _, p := range s.projects[:len(s.protocols)] {
		s.flagAsMalware(p, p.releases[1])
		p.publish(p.name, p.releases[2].version, m.Clock.Now().Add(-30*day), generateArchive(9, 100))
		s.blockRelease(t.Context(), p, p.releases[3], 0, m.Client)
		_, err := newAdminClient(m.Client).RevokeRule(t.Context(), api.Revocation{ID: s.rules[len(s.rules)-1].id})
		assertNoError(t, err)
		s.blockRelease(t.Context(), p, &release{version: p.releases[4].version}, 0, m.Client)
		s.applyEvent(func() {})
		s.applyEvent(func() { s.lastSync = logicalTime{s.tick, s.now()} })

		for i, expected := range map[int]string{
			1: "although flagged", 2: "wrong content", 3: "although blocked", 4: "denied although allowed", len(p.releases) - 1: "although held",
		} {
			if _, err := s.fetchAndCheckFile(p, p.releases[i], s.captureRequestState(0), clients); err == nil || !strings.Contains(err.Error(), expected) {
				t.Errorf("%s: model error = %v, expected %q", p.id, err, expected)
			}
		}
		if _, err := s.fetchAndCheckFile(p, p.releases[5], s.captureRequestState(0), clients); err != nil {
			t.Errorf("the model rejected a correct response: %v", err)
		}
		if _, _, err := s.fetchAndCheckIndex(p, s.captureRequestState(0), clients, p.formats[0], "gzip"); err == nil || !strings.Contains(err.Error(), "listed although flagged") {
			t.Errorf("%s: model error for the index = %v, expected a listed flagged version", p.id, err)
		}
	}
}

func startSimulatedMirror(t *testing.T, s *simulation) *mirrortest.Mirror {
	m := mirrortest.New(t)
	m.Start(addUpstreams(m, s.protocols))
	return m
}

// The second mirror has an empty store, so it behaves like one that has silently lost every rule and event.
func TestModel_DetectsLostRulesAndEvents(t *testing.T) {
	ctx, s := t.Context(), newSimulation(1, time.Now, osvtest.NewExport())
	intact, empty, p := startSimulatedMirror(t, s), startSimulatedMirror(t, s), s.projects[0]
	allowed, revoked := s.publishRelease(p, 0), s.publishRelease(p, 0)
	s.blockRelease(ctx, p, p.releases[1], 0, intact.Client)
	s.allowRelease(ctx, p, allowed, 1, 0, intact.Client)
	s.allowRelease(ctx, p, revoked, 1, 0, intact.Client)
	s.applyEvent(func() {})
	s.applyEvent(func() { s.lastSync = logicalTime{s.tick, s.now()} })
	// The model records a revocation that the mirror never received.
	s.applyEvent(func() { revoked.exception.revocation = ruleChange{true, s.tick, 0} })
	for _, c := range []struct {
		mirror        *mirrortest.Mirror
		release       *release
		expectedError string
	}{{intact, allowed, "<nil>"}, {intact, revoked, "served although held"}, {empty, allowed, "denied although allowed"}} {
		if _, err := s.fetchAndCheckFile(p, c.release, s.captureRequestState(0), []*mirrortest.Client{c.mirror.Client}); !strings.Contains(fmt.Sprint(err), c.expectedError) {
			t.Errorf("model error = %v, expected %s", err, c.expectedError)
		}
	}

	for mirror, expected := range map[*mirrortest.Mirror][]string{
		intact: {"the revocation of " + revoked.exception.id},
		empty:  {"the rule " + p.releases[1].block.id, "the rule " + allowed.exception.id},
	} {
		if lost, err := s.listLostRules(ctx, mirror.Client); err != nil || !slices.Equal(lost, expected) {
			t.Errorf("lost rules = %v, error = %v; expected %v", lost, err, expected)
		}
	}

	intact.Restart()
	for mirror, expected := range map[*mirrortest.Mirror]int{intact: 0, empty: 2} {
		if c, err := s.downloads.compareWithAuditLog(ctx, mirror.Client); err != nil || len(c.unmarkedLost) != expected || c.unmarkedExposureCount != expected || c.recordedCount != 2-expected {
			t.Errorf("comparison = %+v, error = %v; expected %d of 2 events to be lost", c, err, expected)
		}
	}
	first := s.downloads.completed[0]
	if c := s.downloads.compareWithEvents(nil, []api.Gap{{From: first.earliest, To: first.earliest}}); c.markedLostCount != 1 || len(c.avoidableLost) != 1 || len(c.unmarkedLost) != 1 {
		t.Errorf("comparison = %+v, expected a gap to mark only the download inside it", c)
	}
}
