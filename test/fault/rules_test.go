//go:build linux

package fault

import (
	"context"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/mirrortest"
	"offing/registry/policy"
)

// rule is a block or an exception in the model.
type rule struct {
	// id and expires are zero until the creation is acknowledged. A block does not expire.
	id      string
	expires time.Time
	release *release

	creation, revocation ruleChange
}

// ruleChange is a request that changes a rule. If it was sent and not acknowledged, it may or may not have been stored.
type ruleChange struct {
	isSent bool
	// ackTick is zero until the replica ackReplica acknowledges the change.
	ackTick, ackReplica int
}

// isVisible reports whether the replica of a request must have applied c.
func (c ruleChange) isVisible(state requestState) bool {
	return c.ackTick > 0 && (c.ackTick < state.lastSync.tick || c.ackTick <= state.sent.tick && c.ackReplica == state.replica)
}

// mayApply reports whether exception, which may be nil, may have been in force for a request.
func (m *model) mayApply(exception *rule, state requestState) bool {
	if exception == nil || exception.revocation.isVisible(state) {
		return false
	}
	// Simulated days pass in seconds, so a replica whose clock is behind cannot know that one has passed.
	return exception.expires.IsZero() || state.sent.time.Before(exception.expires) || m.lastClockBehindTick >= state.lastSync.tick
}

// mustApply reports whether exception, which may be nil, must have been in force for a request.
func (m *model) mustApply(exception *rule, state requestState) bool {
	return exception != nil && exception.creation.isVisible(state) && !exception.revocation.isSent &&
		m.now().Before(exception.expires) && m.lastClockAheadTick < state.lastSync.tick
}

func newAdminClient(c *mirrortest.Client) *api.Client {
	return &api.Client{Server: c.URL, Token: mirrortest.AdminToken}
}

// recordCreation records the result of the request that created added through replica.
func (s *simulation) recordCreation(added *rule, replica int, created *api.Rule, err error) {
	if err == nil && created != nil {
		s.applyEvent(func() {
			added.id, added.expires, added.creation = created.ID, created.Expires, ruleChange{true, s.tick, replica}
			s.rules = append(s.rules, added)
		})
	}
}

// blockRelease creates a block through one replica.
func (s *simulation) blockRelease(ctx context.Context, p *project, r *release, replica int, client *mirrortest.Client) {
	s.applyEvent(func() {
		s.markDenied(r, "blocked")
		r.block = &rule{release: r, creation: ruleChange{isSent: true}}
	})
	target := policy.Target{Ecosystem: p.id, Name: p.namePrefix + p.name, Range: r.version}
	created, err := newAdminClient(client).CreateBlock(ctx, api.NewBlock{Targets: []policy.Target{target}, Reason: "a test"})
	s.recordCreation(r.block, replica, created, err)
}

// allowRelease creates an exception for the held release r through one replica. It expires in the middle of a
// simulated day, after lifetimeDays whole days.
func (s *simulation) allowRelease(ctx context.Context, p *project, r *release, lifetimeDays, replica int, client *mirrortest.Client) {
	s.applyEvent(func() { r.exception = &rule{release: r, creation: ruleChange{isSent: true}} })
	created, err := newAdminClient(client).CreateException(ctx, api.NewException{
		Package: p.formatSpec(p.name, r.version), Reason: "a test", Lifetime: time.Duration(lifetimeDays)*day + day/2,
	})
	s.recordCreation(r.exception, replica, created, err)
}

// revokeException revokes the acknowledged exception through one replica.
func (s *simulation) revokeException(ctx context.Context, exception *rule, replica int, client *mirrortest.Client) {
	s.applyEvent(func() { exception.revocation.isSent = true })
	if _, err := newAdminClient(client).RevokeRule(ctx, api.Revocation{ID: exception.id}); err == nil {
		s.applyEvent(func() { exception.revocation = ruleChange{true, s.tick, replica} })
	}
}

// isActive reports whether the acknowledged rule r has not been revoked, and still affects its release at now.
func (r *rule) isActive(now time.Time) bool {
	return !r.revocation.isSent && (r.expires.IsZero() || now.Before(r.expires) && now.Before(r.release.eligibleAt))
}

// listLostRules returns a description of each acknowledged rule and revocation that the replica of client lacks.
func (s *simulation) listLostRules(ctx context.Context, client *mirrortest.Client) (lost []string, err error) {
	listed, err := newAdminClient(client).ListRules(ctx, false)
	if err != nil {
		return nil, err
	}
	isListed := map[string]bool{}
	for _, r := range listed {
		isListed[r.ID] = true
	}
	for _, r := range s.rules {
		if isListed[r.id] && r.revocation.ackTick > 0 {
			lost = append(lost, "the revocation of "+r.id)
		} else if !isListed[r.id] && r.isActive(s.now()) {
			lost = append(lost, "the rule "+r.id)
		}
	}
	return lost, nil
}
