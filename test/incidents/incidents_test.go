package incidents

import (
	"cmp"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/mirrortest"
	"offing/registry"
	"offing/registry/policy"
)

// leadTime is the time from the delivery of the previous releases to the start of the incidents.
const leadTime = 2 * day

// probe is one attempt to install the releases of an attack.
type probe struct {
	incident *incident
	attack   attack
	paths    []string
}

// TestIncidents_StoppedByMirror fails if the set of incidents that reach a victim changes. With -v, it logs what stops
// each of the others. The mirror has no advisories.
func TestIncidents_StoppedByMirror(t *testing.T) {
	for name, c := range map[string]struct {
		config          string
		minStoppedCount int
		expectedMisses  []string
	}{
		"default":        {"", 29, []string{"node-ipc, 2022", "evm-units, 2025", "faster_log, 2025"}},
		"no minimum age": {`min_age = "0s"`, 22, []string{"node-ipc, 2022", "@solana/web3.js, 2024", "ultralytics, 2024", "evm-units, 2025", "faster_log, 2025", "num2words, 2025", "onering, 2026"}},
		// Without inspection, the fixtures must give the result that the descriptions predict for the minimum age alone.
		"no inspection": {"[inspect]\nmode = 'off'", 25, []string{"event-stream, 2018", "node-ipc, 2022", "ctx, 2022", "rustdecimal, 2022", "evm-units, 2025", "faster_log, 2025", "PhantomRaven, 2025"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			incidents := listIncidents()
			missTimes, reasons := replayIncidents(t, c.config, incidents)
			var misses []string
			for _, i := range incidents {
				if elapsed, isMissed := missTimes[i.title]; isMissed {
					misses = append(misses, i.title)
					t.Logf("%s: delivered after %s", i.title, policy.FormatDuration(elapsed))
				} else {
					t.Logf("%s: %s", i.title, strings.Join(slices.Sorted(maps.Keys(reasons[i.title])), ", "))
				}
			}
			if !slices.Equal(misses, c.expectedMisses) || len(incidents) != 32 || len(incidents)-len(misses) < c.minStoppedCount {
				t.Errorf("of %d incidents, these reached a victim: %q; expected %q", len(incidents), misses, c.expectedMisses)
			}
		})
	}
}

// replayIncidents starts all incidents at once, and tries each attack just after its publication, just after the
// default minimum age, and at the end of its exposure. By title, it returns the time of the first attempt that
// succeeded, and the verdicts and signals of the denials.
func replayIncidents(t *testing.T, config string, incidents []incident) (missTimes map[string]time.Duration, reasons map[string]map[string]bool) {
	m := mirrortest.New(t)
	u := startUpstreams(m, m.Clock.Now().Add(leadTime))
	m.Start(config)
	for _, i := range incidents {
		var paths []string
		for _, r := range i.previous {
			paths = append(paths, u.publishRelease(t, i.ecosystem, r))
		}
		for _, path := range paths {
			if resp := m.Get(path); resp.Status != http.StatusOK || resp.Err != nil {
				t.Fatalf("%s: the previous release %s was not delivered: %d %s", i.title, path, resp.Status, resp.Body)
			}
		}
	}

	probesByTime := map[time.Duration][]probe{}
	for _, i := range incidents {
		for _, a := range i.attacks {
			p := probe{incident: &i, attack: a}
			for _, r := range a.releases {
				p.paths = append(p.paths, u.publishRelease(t, i.ecosystem, r))
			}
			for _, elapsed := range slices.Compact([]time.Duration{time.Minute, min(7*day+hour, a.exposure), a.exposure}) {
				probesByTime[elapsed] = append(probesByTime[elapsed], p)
			}
		}
		for _, r := range i.previous {
			if i.withdrawsPrevious {
				u.withdrawRelease(i.ecosystem, r)
			}
		}
	}

	missTimes, reasons = map[string]time.Duration{}, map[string]map[string]bool{}
	for _, elapsed := range slices.Sorted(maps.Keys(probesByTime)) {
		m.AdvanceClock(u.startTime.Add(elapsed).Sub(m.Clock.Now()))
		for _, p := range probesByTime[elapsed] {
			title := p.incident.title
			if reasons[title] == nil {
				reasons[title] = map[string]bool{}
			}
			if p.installReleases(t, m, reasons[title]) {
				missTimes[title] = cmp.Or(missTimes[title], elapsed)
			}
		}
	}
	return missTimes, reasons
}

// installReleases reports whether the mirror delivers every release of the attack. If not, it adds the reasons.
func (p probe) installReleases(t *testing.T, m *mirrortest.Mirror, reasons map[string]bool) bool {
	for index, r := range p.attack.releases {
		resp := m.Get(p.paths[index])
		if resp.Status == http.StatusOK && resp.Err == nil {
			continue
		}
		spec := registry.Spec{Ecosystem: p.incident.ecosystem, Name: r.name, Version: r.version}
		explanation, err := m.NewAPIClient("").ExplainPackage(t.Context(), spec)
		if err != nil || resp.Status != http.StatusForbidden || explanation.Verdict != policy.Held && explanation.Verdict != policy.Suspicious {
			t.Fatalf("%s: got %d %s, explained as %+v, %v; expected a held or suspicious release", spec, resp.Status, resp.Body, explanation, err)
		}
		reasons[string(explanation.Verdict)] = true
		for _, signal := range explanation.Signals {
			reasons[signal.ID] = true
		}
		return false
	}
	return true
}
