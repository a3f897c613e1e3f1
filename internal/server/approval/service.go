// Package approval implements the operations on rules, approval requests and tokens. It authorizes each operation,
// writes its audit events, and appends the resulting change to a rules.ChangeLog.
package approval

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"offing/internal/api"
	"offing/internal/lib/failure"
	"offing/internal/lib/sanitize"
	"offing/internal/server/alert"
	"offing/internal/server/rules"
	"offing/registry"
	"offing/registry/policy"
)

const (
	maxReasonLength = 2000
	// urgentEventTimeout limits the time that an urgent change waits for its audit events.
	urgentEventTimeout = 400 * time.Millisecond
)

// Planner computes the exception that versions need.
type Planner interface {
	// PlanException returns the grants that allow specs in every one of rings. Unless skipDependencies is true, they
	// include the dependencies of specs that are below the minimum age.
	PlanException(ctx context.Context, rings []*policy.Ring, specs []registry.Spec, skipDependencies bool) (*registry.ExceptionPlan, error)
	// ListAdvisories returns the advisories that affect some version of pkg, which ring must admit.
	ListAdvisories(ctx context.Context, ring *policy.Ring, pkg policy.Package) ([]policy.Advisory, error)
}

// Service is safe for concurrent use. Every field is required. Each method that takes a caller checks its rights.
type Service struct {
	ChangeLog *rules.ChangeLog
	Planner   Planner
	Protocols []*registry.Descriptor
	// GetRings returns the rings of the current configuration, by name.
	GetRings func() map[string]*policy.Ring
	// RequiresSecondPerson returns the value of approval.require_second_person.
	RequiresSecondPerson func() bool
	// OnBlock is called at least once for each new block. It must not block.
	OnBlock func(*api.Rule)
	// CommitEvents returns once the audit events are durable.
	CommitEvents func(context.Context, ...api.Event) error
	RaiseAlert   func(alert.Alert)
	Now          func() time.Time
	Failures     *failure.Tracker

	// callers maps a caller key to its *callerState.
	callers sync.Map
}

// changeBuilder accumulates a change and its audit events.
type changeBuilder struct {
	rules.Change
	// state is the latest state, against which the change is validated.
	state *rules.State
	// lifetimeStart is the time from which the lifetime of a new token or exception counts.
	lifetimeStart time.Time
	// actor is the template for events. It identifies the author.
	actor  api.Event
	events []api.Event
}

// addEvent appends an audit event. The returned pointer is valid until the next call.
func (b *changeBuilder) addEvent(kind api.EventKind, action, id, subject string) *api.Event {
	event := b.actor
	event.Time, event.Kind, event.Action, event.ID, event.Subject, event.Reason = b.Time, kind, action, id, subject, b.Reason
	b.events = append(b.events, event)
	return &b.events[len(b.events)-1]
}

// commitChange calls build with the latest state, and stores the resulting change. If build fails or adds no event,
// nothing is stored.
func (s *Service) commitChange(ctx context.Context, caller *registry.Caller, kind api.EventKind, reason string, build func(*changeBuilder) error) error {
	if len(reason) > maxReasonLength {
		return registry.NewInvalidInputError("the reason exceeds %d bytes; shorten it, or link to the details", maxReasonLength)
	}
	unlock, err := s.lockCaller(ctx, caller)
	if err != nil {
		return err
	}
	defer unlock()
	state, err := s.ChangeLog.LoadLatestState(ctx)
	if err != nil {
		return err
	}
	b := &changeBuilder{state: state, lifetimeStart: s.ChangeLog.GetExpiryTime(), actor: api.NewCallerEvent(caller, kind)}
	b.Change = rules.Change{ID: rules.NewID(), Time: s.Now().UTC(), Author: b.actor.Identity, Reason: sanitize.MaskSecrets(strings.TrimSpace(reason))}
	if err := build(b); err != nil || len(b.events) == 0 {
		return err
	}
	// The events are written first, so that a crash cannot leave a change without them. Cancellation by the caller
	// must not separate the two writes either.
	ctx = context.WithoutCancel(ctx)
	priority := getPriority(caller, &b.Change)
	if err = s.commitEvents(ctx, b.events, priority); err == nil {
		err = s.ChangeLog.AppendChange(ctx, &b.Change, priority)
	}
	if err != nil {
		event := b.events[0]
		event.Action, event.Reason = "failed", "the store did not confirm this change: "+err.Error()
		_ = s.CommitEvents(ctx, event) // On failure the event stays queued until the store recovers.
		return registry.NewError(registry.ErrUnavailable, "the store did not confirm the change, so try again: %v", err)
	}
	if b.Request != nil {
		s.notifyApprovers(&api.Request{RequestDetails: api.RequestDetails(*b.Request)})
	}
	return nil
}

func getPriority(caller *registry.Caller, change *rules.Change) rules.Priority {
	switch {
	case caller.Rights&policy.Granting == 0 || !change.IsEmergencyAction():
		return rules.Normal
	case caller.Rights.HasAll(policy.Admin):
		return rules.AdminUrgent
	default:
		return rules.Urgent
	}
}

// commitEvents calls CommitEvents. For an urgent change, it ignores a failure or a timeout: the events stay queued, and
// the change itself stores its author and reason.
func (s *Service) commitEvents(ctx context.Context, events []api.Event, priority rules.Priority) error {
	if priority == rules.Normal {
		return s.CommitEvents(ctx, events...)
	}
	ctx, cancel := context.WithTimeout(ctx, urgentEventTimeout)
	defer cancel()
	_ = s.CommitEvents(ctx, events...)
	return nil
}

func (s *Service) getRing(name string) (*policy.Ring, error) {
	rings := s.GetRings()
	if ring := rings[name]; ring != nil {
		return ring, nil
	}
	return nil, registry.NewInvalidInputError("there is no ring %q; the rings are %s", name, strings.Join(slices.Sorted(maps.Keys(rings)), ", "))
}

// selectRings returns the ring with the given name, or all rings if name is empty.
func (s *Service) selectRings(name string) ([]*policy.Ring, error) {
	if name != "" {
		ring, err := s.getRing(name)
		return []*policy.Ring{ring}, err
	}
	return slices.SortedFunc(maps.Values(s.GetRings()), func(a, b *policy.Ring) int { return strings.Compare(a.Name, b.Name) }), nil
}

// isPackageInRing reports whether the package limits of ring, if it has any, include pkg.
func (s *Service) isPackageInRing(ring *policy.Ring, pkg policy.Package) bool {
	return len(ring.Limits) == 0 || slices.ContainsFunc(s.Protocols, func(p *registry.Descriptor) bool {
		return p.ID == pkg.Ecosystem && ring.AllowsPackage(func(pattern policy.Package) bool { return p.MatchesName(pattern, pkg.Name) })
	})
}

// canViewAll reports whether caller may see the requests and rules of other callers.
func canViewAll(caller *registry.Caller) bool {
	return caller.Rights&(policy.Audit|policy.Approve) != 0
}

func requireReason(reason string) error {
	if strings.TrimSpace(reason) == "" {
		return registry.NewInvalidInputError("a reason is required; pass --reason")
	}
	return nil
}
