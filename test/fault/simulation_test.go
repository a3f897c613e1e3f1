//go:build linux

package fault

import (
	"bytes"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"time"

	"offing/internal/testutil/archivetest"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
)

const (
	// initialReleaseCount is the number of old releases in a new project. They are never removed, so the index is large
	// enough to be compressed, which gives it a checksum.
	initialReleaseCount = 8
	// streamedFileSize is large enough for the mirror to stream the file while it downloads it.
	streamedFileSize = 1200 << 10
)

// simulation applies each event to both the fake upstreams and the model. Only one goroutine may apply events.
type simulation struct {
	model
	random       *rand.Rand
	protocols    []*protocol
	osv          *osvtest.Export
	projectCount int
}

var ecosystemIDs = flag.String("ecosystems", "", "comma-separated IDs of the simulated ecosystems (default: all)")

func newSimulation(seed uint64, now func() time.Time, osv *osvtest.Export) *simulation {
	s := &simulation{now: now, getClockSkew: func(int) time.Duration { return 0 }, random: rand.New(rand.NewPCG(seed, 0)), protocols: append(newProtocols(), newGoProtocol(now)), osv: osv}
	if *ecosystemIDs != "" {
		s.protocols = slices.DeleteFunc(s.protocols, func(p *protocol) bool { return !slices.Contains(strings.Split(*ecosystemIDs, ","), p.id) })
	}
	osv.SetClock(now)
	for range 2 * len(s.protocols) {
		s.addProject()
	}
	return s
}

func pickRandom[T any](random *rand.Rand, items []T) T { return items[random.IntN(len(items))] }

// generateArchive returns a tarball with size incompressible bytes.
func generateArchive(seed uint64, size int) []byte {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(seed >> 24)}).Read(content)
	return archivetest.Files{"payload.bin": string(content)}.BuildTarGzip("package/")
}

// buildWheel returns the file that is published on PyPI for a result of generateArchive.
func buildWheel(content []byte) []byte {
	return archivetest.Files{"payload.bin": string(content)}.BuildZip()
}

// isPublishedFile reports whether body is the file that some protocol publishes for content.
func isPublishedFile(body, content []byte) bool {
	return bytes.Equal(body, content) || bytes.Equal(body, buildWheel(content))
}

// addProject adds a project, and drops the oldest so that at most ten remain.
func (s *simulation) addProject() {
	// The number is repeated, because inspection denies a new name that is one edit away from a delivered one.
	p := &project{protocol: s.protocols[s.projectCount%len(s.protocols)], name: fmt.Sprintf("project%dx%[1]dx%[1]d", s.projectCount)}
	s.projectCount++
	for range initialReleaseCount {
		s.publishRelease(p, 30)
	}
	s.publishRelease(p, 9)
	s.publishRelease(p, 2)
	s.applyEvent(func() { s.projects = append(slices.Clone(s.projects[max(len(s.projects)-9, 0):]), p) })
}

// publishRelease adds a release that is daysOld days and 12 hours old. The simulated time advances in whole days, so no
// release is ever within hours of its eligibleAt.
func (s *simulation) publishRelease(p *project, daysOld int) *release {
	size := pickRandom(s.random, []int{300, 300, 4 << 10, 4 << 10, 4 << 10, 20 << 10, 20 << 10, 200 << 10})
	if len(p.releases) == 0 || len(p.releases) > initialReleaseCount && s.random.IntN(8) == 0 {
		size = streamedFileSize
	}
	at := s.now().Add(-time.Duration(daysOld)*day - day/2)
	r := &release{version: fmt.Sprintf("1.%d.0", len(p.releases)), content: generateArchive(s.random.Uint64(), size)}
	s.applyEvent(func() {
		p.publish(p.name, r.version, at, r.content)
		if p.getLastRelease != nil {
			at, r.content = p.getLastRelease()
		}
		r.eligibleAt, r.maxDatingError = at.Add(minAge), p.maxDatingError
		r.publishTick, p.releases = s.tick, append(p.releases, r)
	})
	return r
}

// pickUndeniedRelease returns a random release without a denyReason, and publishes one if necessary. It skips a
// release with an unacknowledged exception, which could still be created and waive the new reason too.
func (s *simulation) pickUndeniedRelease() (*project, *release) {
	p := pickRandom(s.random, s.projects)
	if r := pickRandom(s.random, p.releases[initialReleaseCount:]); r.denyReason == "" && (r.exception == nil || r.exception.id != "") {
		return p, r
	}
	return p, s.publishRelease(p, 4+s.random.IntN(5))
}

func (s *simulation) markDenied(r *release, reason string) {
	r.denyReason, r.denyTick, r.deniedInQuarantine = reason, s.tick, reason != "blocked" && r.exception == nil && s.now().Before(r.eligibleAt)
}

func (s *simulation) flagAsMalware(p *project, r *release) {
	s.applyEvent(func() {
		s.markDenied(r, "flagged")
		s.osv.AddRecords(osvtest.NewMalware(fmt.Sprintf("MAL-2026-%d", s.tick), p.osv, p.namePrefix+p.name, r.version))
	})
}

func (s *simulation) removeRelease(p *project, r *release) {
	s.applyEvent(func() {
		s.markDenied(r, "removed")
		p.remove(p.name, r.version)
	})
}

// simulateInstall reads an index from a random replica and downloads listed files from random replicas. One time in
// eight it skips the index and downloads a recent release, as with a lockfile. It passes every response and the
// model's error for it to report.
func (m *model) simulateInstall(random *rand.Rand, replicas []*mirrortest.Client, report func(mirrortest.Response, error)) {
	m.mu.RLock()
	p := pickRandom(random, m.projects)
	releases := p.releases
	m.mu.RUnlock()
	selected := []*release{pickRandom(random, releases[initialReleaseCount:])}
	if random.IntN(8) > 0 {
		listedVersions, resp, err := m.fetchAndCheckIndex(p, m.captureRequestState(random.IntN(len(replicas))), replicas, pickRandom(random, p.formats), pickRandom(random, []string{"gzip", "identity"}))
		report(resp, err)
		selected = nil
		for range 4 {
			// Large files are chosen less often, as in real installs.
			if r := pickRandom(random, releases); slices.Contains(listedVersions, r.version) && random.IntN(len(r.content)) < 20<<10 {
				selected = append(selected, r)
			}
		}
	}
	for _, r := range selected {
		report(m.fetchAndCheckFile(p, r, m.captureRequestState(random.IntN(len(replicas))), replicas))
	}
}

func (m *model) fetchAndCheckIndex(p *project, state requestState, replicas []*mirrortest.Client, f indexFormat, encoding string) ([]string, mirrortest.Response, error) {
	resp, listedVersions, err := p.fetchVersions(replicas[state.replica], p.name, f, encoding)
	if err == nil {
		err = m.checkIndex(p, state, resp, listedVersions)
	}
	if err != nil {
		err = fmt.Errorf("replica %d, index of %s:%s: %w", state.replica, p.id, p.name, err)
	}
	return listedVersions, resp, err
}

func (m *model) fetchAndCheckFile(p *project, r *release, state requestState, replicas []*mirrortest.Client) (mirrortest.Response, error) {
	getReplicaTime := func() time.Time { return m.now().Add(m.getClockSkew(state.replica)) }
	userAgent, sentAt := m.downloads.newUserAgent(), getReplicaTime()
	resp := replicas[state.replica].Get(p.getFilePath(p.name, r.version), "User-Agent", userAgent)
	if resp.Status == http.StatusOK && resp.Err == nil {
		m.downloads.addDownload(userAgent, p.formatSpec(p.name, r.version), state.replica, sentAt, getReplicaTime())
	}
	if err := m.checkFile(r, state, resp); err != nil {
		return resp, fmt.Errorf("replica %d, %s:%s@%s: %w", state.replica, p.id, p.name, r.version, err)
	}
	return resp, nil
}

// checkConverged returns an error if a replica's indexes do not yet reflect all events up to syncPoint.
func (m *model) checkConverged(replicas []*mirrortest.Client, replica int, syncPoint logicalTime) error {
	for _, p := range m.projects {
		_, resp, err := m.fetchAndCheckIndex(p, requestState{replica, syncPoint, syncPoint}, replicas, p.formats[0], "identity")
		if err == nil && (resp.Status != http.StatusOK || resp.Err != nil) {
			err = fmt.Errorf("%s: %d %s", p.name, resp.Status, resp.ReasonPhrase)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
