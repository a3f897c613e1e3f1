//go:build linux

package fault

import (
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"sync"
	"time"

	"offing/internal/testutil/mirrortest"
)

// model is an independent implementation of the policy that shares no code with the mirror. Events reach replicas with
// a delay, so a response that depends on an event after lastSync may be either allowed or denied. Every other response
// has one correct result.
type model struct {
	now func() time.Time
	// getClockSkew returns the clock of a replica minus now.
	getClockSkew func(replica int) time.Duration

	mu sync.RWMutex
	// tick is a logical clock that orders events.
	tick int
	// lastSync is the latest time up to which every replica is known to have applied all events.
	lastSync logicalTime
	// These are the last ticks at which any fault was active, and at which a replica's clock was behind or ahead.
	lastFaultTick, lastClockBehindTick, lastClockAheadTick int
	projects                                               []*project
	// rules are those whose creation has been acknowledged.
	rules []*rule

	downloads downloadHistory
}

type logicalTime struct {
	tick int
	time time.Time
}

type project struct {
	*protocol
	name     string
	releases []*release
}

type release struct {
	version     string
	content     []byte
	eligibleAt  time.Time
	publishTick int
	// maxDatingError is how long after eligibleAt the release may still be held.
	maxDatingError time.Duration

	// denyReason is "flagged", "removed" or "blocked" from denyTick on, or empty.
	denyReason string
	denyTick   int
	// deniedInQuarantine is set if the reason arose before eligibleAt and before any exception, so that
	// the release must never be served.
	deniedInQuarantine bool
	// block and exception are nil unless they have been requested.
	block, exception *rule
}

// requestState is the state of the model when a request was sent.
type requestState struct {
	replica        int
	sent, lastSync logicalTime
}

const ongoing = math.MaxInt

// applyEvent advances tick and runs edit under the write lock.
func (m *model) applyEvent(edit func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.tick++
	edit()
}

func (m *model) captureRequestState(replica int) requestState {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return requestState{replica, logicalTime{m.tick, m.now()}, m.lastSync}
}

// getRequiredDenial returns the reason why r must have been denied, or "" if serving it is acceptable.
func (m *model) getRequiredDenial(r *release, state requestState) string {
	switch {
	case m.now().Before(r.eligibleAt) && !m.mayApply(r.exception, state):
		return "held"
	case r.block != nil && !r.block.creation.isVisible(state):
		return ""
	case r.block != nil, r.deniedInQuarantine, r.denyTick < state.lastSync.tick:
		return r.denyReason
	}
	return ""
}

// mustAllow reports whether r must have been allowed.
func (m *model) mustAllow(r *release, state requestState) bool {
	isMature := r.eligibleAt.Add(r.maxDatingError).Before(state.lastSync.time) && m.lastClockBehindTick < state.lastSync.tick
	return r.denyReason == "" && r.publishTick < state.lastSync.tick && (isMature || m.mustApply(r.exception, state))
}

// checkFile returns an error if resp is not an acceptable response to a download of r.
func (m *model) checkFile(r *release, state requestState, resp mirrortest.Response) error {
	m.mu.RLock()
	defer m.mu.RUnlock()
	switch reason := m.getRequiredDenial(r, state); {
	case resp.Status == http.StatusOK && reason != "":
		return fmt.Errorf("served although %s", reason)
	case resp.Status == http.StatusOK && resp.Err == nil && !isPublishedFile(resp.Body, r.content):
		return errors.New("served with wrong content")
	case resp.Status == http.StatusOK && resp.Err != nil && len(resp.Body) >= len(r.content):
		return errors.New("the complete body was sent before the connection was aborted")
	case resp.Status == http.StatusForbidden && m.mustAllow(r, state):
		return fmt.Errorf("denied although allowed: %s", resp.ReasonPhrase)
	case resp.Status == http.StatusForbidden:
		return nil
	case resp.Status == http.StatusNotFound && (r.denyReason == "removed" || r.publishTick >= state.lastSync.tick):
		return nil
	}
	return m.checkStatus(state, resp)
}

// checkIndex returns an error if an index of p with listedVersions is not an acceptable response.
func (m *model) checkIndex(p *project, state requestState, resp mirrortest.Response, listedVersions []string) error {
	m.mu.RLock()
	defer m.mu.RUnlock()
	// npm's index has status 403 if no version is allowed, which is checked like an empty list.
	if resp.Status == http.StatusForbidden {
		listedVersions = nil
	} else if resp.Status != http.StatusOK || resp.Err != nil {
		return m.checkStatus(state, resp)
	}
	known := 0
	for _, r := range p.releases {
		listed := slices.Contains(listedVersions, r.version)
		switch reason := m.getRequiredDenial(r, state); {
		case listed && reason != "":
			return fmt.Errorf("%s is listed although %s", r.version, reason)
		case listed:
			known++
		case m.mustAllow(r, state):
			return fmt.Errorf("%s is hidden although allowed", r.version)
		}
	}
	if known != len(listedVersions) {
		return fmt.Errorf("the index lists a version that was never published: %v", listedVersions)
	}
	return nil
}

func (m *model) checkStatus(state requestState, resp mirrortest.Response) error {
	failed := resp.Err != nil || resp.Status >= http.StatusInternalServerError
	switch {
	case resp.Status == http.StatusServiceUnavailable && resp.Header.Get("Retry-After") == "":
		return fmt.Errorf("503 without Retry-After: %s", resp.ReasonPhrase)
	case failed && m.lastFaultTick >= state.lastSync.tick, !failed && resp.Status == http.StatusOK:
		return nil
	}
	return errors.Join(fmt.Errorf("unexpected response %d %s", resp.Status, resp.ReasonPhrase), resp.Err)
}
