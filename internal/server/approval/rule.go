package approval

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"offing/internal/api"
	"offing/internal/server/rules"
	"offing/registry"
	"offing/registry/policy"
)

// setRule adds rule to the change, fills in its ID, author, reason and creation time, and returns it.
func (b *changeBuilder) setRule(rule *api.Rule, action string) *api.Rule {
	rule.ID, rule.Author, rule.Reason = b.ID, b.Author, cmp.Or(b.Reason, rule.Reason)
	rule.Created = cmp.Or(rule.Created, b.Time)
	b.Rule = (*rules.Rule)(rule)
	b.addRuleEvents(rule, action)
	return rule
}

// addRuleEvents adds one event for each subject of rule, so that an audit log search by package finds the rule.
func (b *changeBuilder) addRuleEvents(rule *api.Rule, action string) {
	scope := " for " + cmp.Or(rule.Ring, "everyone")
	if !rule.Expires.IsZero() {
		scope += " until " + policy.FormatTime(rule.Expires)
	}
	for i, subject := range rule.ListSubjects() {
		event := b.addEvent(api.EventRule, action, rule.ID, subject+scope)
		switch rule.Action {
		case policy.Block:
			event.Package, event.Version = rule.Targets[i].String(), rule.Targets[i].Range
		case policy.Allow:
			event.Package, event.Version = rule.Grants[i].String(), rule.Grants[i].Version
		}
	}
}

// commitRuleChange calls commitChange for an approver. It also checks that ring, unless empty, exists, and that
// caller may manage every rule that the change creates or cancels.
func (s *Service) commitRuleChange(ctx context.Context, caller *registry.Caller, ring, reason string, build func(*changeBuilder) error) error {
	if err := caller.RequireRight(policy.Approve); err != nil {
		return err
	}
	if _, err := s.selectRings(ring); err != nil {
		return err
	}
	return s.commitChange(ctx, caller, api.EventRule, reason, func(b *changeBuilder) error {
		if err := build(b); err != nil {
			return err
		}
		isForbiddenCancellation := func(rule *api.Rule) bool {
			return slices.Contains(b.Cancels, rule.ID) && !s.canManageRule(caller.Ring, &rule.Rule)
		}
		if b.Request != nil && slices.ContainsFunc(b.Request.Plan.ListRequested(), func(spec registry.Spec) bool { return !s.isPackageInRing(caller.Ring, spec.Package) }) ||
			b.Rule != nil && !s.canManageRule(caller.Ring, &b.Rule.Rule) || slices.ContainsFunc(b.state.Rules, isForbiddenCancellation) {
			return registry.NewError(registry.ErrForbidden,
				"ring %s is limited to some packages, and that rule covers others; use --ring %[1]s, or ask an approver who has no such limit", caller.Ring.Name)
		}
		return nil
	})
}

// canManageRule reports whether an approver in ring may create or cancel rule. If ring has package limits, rule must
// apply only within that ring or only to its packages.
func (s *Service) canManageRule(ring *policy.Ring, rule *policy.Rule) bool {
	if scope := s.GetRings()[rule.Ring]; len(ring.Limits) == 0 || scope != nil && scope.IsWithin(ring.Name) {
		return true
	}
	return rule.Action != policy.Freeze &&
		!slices.ContainsFunc(rule.Targets, func(t policy.Target) bool { return !s.isPackageInRing(ring, t.Package) }) &&
		!slices.ContainsFunc(rule.Grants, func(g policy.Grant) bool { return !s.isPackageInRing(ring, g.Package) })
}

// CreateBlock creates one rule that denies all of in.Targets.
func (s *Service) CreateBlock(ctx context.Context, caller *registry.Caller, in api.NewBlock) (rule *api.Rule, err error) {
	// Each target is parsed again, because an invalid or non-canonical one would match no package.
	targets := make([]policy.Target, len(in.Targets))
	for i, target := range in.Targets {
		if targets[i], err = registry.ParseTarget(s.Protocols, registry.Spec{Package: target.Package, Version: target.Range}.String()); err != nil {
			return nil, err
		}
	}
	err = s.commitRuleChange(ctx, caller, in.Ring, in.Reason, func(b *changeBuilder) error {
		if len(targets) == 0 {
			return registry.NewInvalidInputError("name at least one package to block")
		}
		rule = b.setRule(&api.Rule{Action: policy.Block, Ring: in.Ring, Targets: targets}, "block")
		return requireReason(in.Reason)
	})
	return rule, err
}

// CreateFreeze creates a rule that denies every file newer than in.At.
func (s *Service) CreateFreeze(ctx context.Context, caller *registry.Caller, in api.NewFreeze) (rule *api.Rule, err error) {
	err = s.commitRuleChange(ctx, caller, in.Ring, in.Reason, func(b *changeBuilder) error {
		ring, err := s.getRing(cmp.Or(in.Ring, policy.DefaultRing))
		if err == nil {
			cutoff := cmp.Or(in.At, b.Time.Add(-ring.MinAge)).UTC()
			rule = b.setRule(&api.Rule{Action: policy.Freeze, Ring: in.Ring, At: cutoff}, "freeze")
		}
		return err
	})
	return rule, err
}

// RevokeFreezes cancels the freezes of in.Ring, or all freezes if that is empty, and returns them.
func (s *Service) RevokeFreezes(ctx context.Context, caller *registry.Caller, in api.NewFreeze) ([]*api.Rule, error) {
	return s.cancelRules(ctx, caller, in.Ring, "thaw", in.Reason, func(rule *api.Rule) bool {
		return rule.Action == policy.Freeze && (in.Ring == "" || rule.Ring == in.Ring)
	})
}

// RevokeRule cancels the rule in.ID, and returns it.
func (s *Service) RevokeRule(ctx context.Context, caller *registry.Caller, in api.Revocation) (*api.Rule, error) {
	cancelled, err := s.cancelRules(ctx, caller, "", "revoke", in.Reason, func(rule *api.Rule) bool { return strings.EqualFold(rule.ID, in.ID) })
	if err != nil {
		return nil, err
	}
	if len(cancelled) == 0 {
		return nil, newRuleNotFoundError(in.ID)
	}
	return cancelled[0], nil
}

func newRuleNotFoundError(id string) error {
	if strings.HasPrefix(id, policy.OverrideIDPrefix) {
		return registry.NewError(registry.ErrConflict, "an override is part of the mirror's configuration; edit [[overrides]] there, and send SIGHUP")
	}
	return registry.NewNotFoundError("there is no rule %.100q; see: offing rules", id)
}

func (s *Service) cancelRules(ctx context.Context, caller *registry.Caller, ring, action, reason string, matches func(*api.Rule) bool) ([]*api.Rule, error) {
	cancelled := []*api.Rule{}
	err := s.commitRuleChange(ctx, caller, ring, reason, func(b *changeBuilder) error {
		for _, rule := range b.state.Rules {
			if matches(rule) {
				b.Cancels, cancelled = append(b.Cancels, rule.ID), append(cancelled, rule)
				b.addRuleEvents(rule, action)
			}
		}
		return nil
	})
	return cancelled, err
}

// ListRules returns the active rules that are visible to caller, newest first: those that apply to its ring, or all
// for an auditor or approver. Packages outside the limits of its ring are omitted. The overrides come last.
func (s *Service) ListRules(ctx context.Context, caller *registry.Caller) []*api.Rule {
	ring, now := caller.Ring, s.Now()
	visible := []*api.Rule{}
	for _, stored := range slices.Backward(s.ChangeLog.LoadRecentState(ctx).Rules) {
		if !isRuleActive(stored, now) || !canViewAll(caller) && !stored.AppliesTo(ring) {
			continue
		}
		rule := *stored
		rule.Targets = slices.DeleteFunc(slices.Clone(rule.Targets), func(t policy.Target) bool { return !s.isPackageInRing(ring, t.Package) })
		rule.Grants = slices.DeleteFunc(slices.Clone(rule.Grants), func(g policy.Grant) bool { return !s.isPackageInRing(ring, g.Package) })
		if len(rule.ListSubjects()) > 0 {
			visible = append(visible, &rule)
		}
	}
	return append(visible, s.listOverrides(caller)...)
}
