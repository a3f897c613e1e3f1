package archive

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"offing/internal/lib/sanitize"
	"offing/registry/policy"
)

// The archive retains snapshotsPerMinAge snapshots across each ring's minimum age. For freezes and pins, it also
// retains one snapshot per historyInterval for historyRetention.
const (
	snapshotsPerMinAge = 21
	historyInterval    = 3 * 24 * time.Hour
	historyRetention   = 30 * 24 * time.Hour
)

// snapshotSelection is the result of selectSnapshot.
type snapshotSelection struct {
	// snapshots ends with the selected snapshot. The earlier ones are fallbacks in case it cannot be read.
	snapshots []Snapshot
	// coldStartUntil is set while no snapshot has reached the minimum age, even if selectSnapshot returns an error.
	coldStartUntil time.Time
}

// SelectSnapshots returns the snapshots that ring may be served, oldest first. Serve the last one that can be read.
func (p *Platform) SelectSnapshots(ring *policy.Ring) ([]Snapshot, error) {
	selection, err := p.selectSnapshot(p.state.Load(), ring)
	return selection.snapshots, err
}

// ListSnapshots is like SelectSnapshots, but applies no minimum age, freeze or pin.
func (p *Platform) ListSnapshots() ([]Snapshot, error) {
	s := p.state.Load()
	return s.snapshots, p.checkReady(s)
}

// selectSnapshot selects the newest snapshot that the policy allows for ring.
func (p *Platform) selectSnapshot(s *archiveState, ring *policy.Ring) (selection snapshotSelection, err error) {
	if err := p.checkReady(s); err != nil {
		return selection, err
	}
	checkAge, err := p.opts.NewAgeChecker(ring, s.confirmedAt)
	if err != nil {
		return selection, err
	}
	isAfterPin := func(snapshot Snapshot) bool {
		return !p.opts.Pin.IsZero() && FromUnixSeconds(snapshot.generatedAt).After(p.opts.Pin)
	}
	for i, snapshot := range slices.Backward(s.snapshots) {
		if !isAfterPin(snapshot) && checkAge(FromUnixSeconds(snapshot.generatedAt)).Kind == policy.Allowed {
			return snapshotSelection{snapshots: s.snapshots[:i+1]}, nil
		}
	}
	oldest := s.snapshots[0]
	verdict := checkAge(FromUnixSeconds(oldest.generatedAt))
	if slices.ContainsFunc(verdict.Findings, func(f policy.Finding) bool { return f.Kind == policy.Held }) {
		selection.coldStartUntil = policy.CeilSecond(verdict.EligibleAt)
	}
	switch {
	case isAfterPin(oldest):
		return selection, fmt.Errorf("the archive begins at %s, after brew.pin; move the pin, or import an older index", policy.FormatTime(FromUnixSeconds(oldest.generatedAt)))
	case p.opts.Strict || oldest.generatedAt != s.history.StartedAt:
		return selection, fmt.Errorf("the oldest index in the archive is %s; wait, or import an older index", verdict.FormatReason())
	}
	// During the cold start, serve the first index until a later one is allowed. Its bottles are still evaluated.
	selection.snapshots = s.snapshots[:1]
	return selection, nil
}

// checkReady returns an error unless s has a snapshot and a confirmation from upstream.
func (p *Platform) checkReady(s *archiveState) error {
	if s.history != nil && len(s.snapshots) > 0 && !s.confirmedAt.IsZero() {
		return nil
	}
	if err := p.health.Err(); err != nil {
		return fmt.Errorf("no index has been archived: %w", err)
	}
	return errors.New("the first index is being fetched; try again shortly")
}

// pruneSnapshots deletes the snapshots that no ring will need, and the blobs of snapshots that no ring is served now.
// The caller holds p.mu.
func (p *Platform) pruneSnapshots(ctx context.Context) {
	s := p.state.Load()
	if len(s.snapshots) == 0 {
		return
	}
	newest := s.snapshots[len(s.snapshots)-1]
	served, keep := map[Snapshot]bool{newest: true}, map[Snapshot]bool{}
	// keepOnePerInterval retains the last snapshot of each interval. Intervals are aligned to the Unix epoch, so that
	// replicas agree.
	keepOnePerInterval := func(interval time.Duration, since int64) {
		intervalSeconds := max(int64(interval/time.Second), 1)
		for i, snapshot := range s.snapshots[:len(s.snapshots)-1] {
			keep[snapshot] = keep[snapshot] || snapshot.generatedAt >= since && snapshot.generatedAt/intervalSeconds != s.snapshots[i+1].generatedAt/intervalSeconds
		}
	}
	retentionStart := newest.generatedAt - int64(historyRetention/time.Second)
	keepOnePerInterval(historyInterval, retentionStart)
	keep[s.snapshots[0]] = s.snapshots[0].generatedAt >= retentionStart
	for _, ring := range p.opts.ListRings() {
		checkAge, err := p.opts.NewAgeChecker(ring, s.confirmedAt)
		if err != nil {
			return // The ring's selection is unknown, so nothing can be deleted safely.
		}
		if selection, err := p.selectSnapshot(s, ring); err == nil {
			served[selection.snapshots[len(selection.snapshots)-1]] = true
		}
		// After a thaw, or when the pin is removed, age alone determines the selection.
		newestEligible := s.snapshots[0]
		for _, snapshot := range s.snapshots {
			if !checkAge(FromUnixSeconds(snapshot.generatedAt)).EligibleAt.After(s.confirmedAt) {
				newestEligible = snapshot
			}
		}
		keep[newestEligible] = true
		if ring.MinAge > 0 {
			keepOnePerInterval(ring.MinAge/snapshotsPerMinAge, newestEligible.generatedAt)
		}
	}
	next := *s
	next.snapshots = nil
	for _, snapshot := range s.snapshots {
		if keep[snapshot] || served[snapshot] || p.opts.Store.Immutable.Delete(ctx, p.FormatSnapshotKey(snapshot)) != nil {
			next.snapshots = append(next.snapshots, snapshot)
		}
		// After startup it is unknown which blobs exist, so try to delete each unserved one once.
		if !served[snapshot] && (p.served == nil || p.served[snapshot]) {
			_ = p.opts.Store.Blobs.Delete(ctx, snapshot.plainSum.ToDigest()) // `cache gc` removes a blob whose deletion fails.
			_ = p.opts.Store.Blobs.Delete(ctx, snapshot.gzipSum.ToDigest())
		}
	}
	p.served = served
	p.setState(&next)
}

// Status is the state of one platform's archive for one ring.
type Status struct {
	Platform string `json:"platform"`
	// Serving is the signed generation time of the index that the ring is served. If it is zero, Problem gives the
	// reason.
	Serving time.Time `json:"serving,omitzero"`
	// ColdStartUntil is set while no index has reached the minimum age. Until then casks are not delayed in full.
	ColdStartUntil time.Time `json:"warming_until,omitzero"`
	// Newest is the generation time of the newest known index. Confirmed is when upstream last confirmed it.
	Newest    time.Time `json:"newest,omitzero"`
	Confirmed time.Time `json:"confirmed,omitzero"`
	Indexes   int       `json:"indexes"`
	// Problem is also set while polls are failing.
	Problem string `json:"problem,omitempty"`
}

// GetStatus returns one Status per platform, without I/O. The result is empty while Homebrew is not in use.
func (a *Archive) GetStatus(ring *policy.Ring) []Status {
	var statuses []Status
	archiving := slices.ContainsFunc(a.listPlatforms(), func(p *Platform) bool { return p.state.Load().history != nil })
	for _, p := range a.listPlatforms() {
		s := p.state.Load()
		if a.opts.UsesDefaultPlatforms && archiving && s.history == nil && p.isAbsentUpstream() {
			continue
		}
		status := Status{Platform: p.name, Confirmed: s.confirmedAt, Indexes: len(s.snapshots)}
		if s.history != nil {
			status.Newest = FromUnixSeconds(s.history.Head.GeneratedAt)
		}
		selection, err := p.selectSnapshot(s, ring)
		if status.ColdStartUntil = selection.coldStartUntil; err == nil {
			status.Serving = FromUnixSeconds(selection.snapshots[len(selection.snapshots)-1].generatedAt)
		}
		if err == nil {
			err = p.health.Err()
		}
		if err != nil {
			status.Problem = sanitize.ReplaceUnprintable(err.Error())
		}
		statuses = append(statuses, status)
	}
	return statuses
}
