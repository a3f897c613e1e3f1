package approval

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"offing/internal/api"
	"offing/registry"
	"offing/registry/policy"
)

const (
	defaultExceptionLifetime = 30 * 24 * time.Hour
	maxExceptionLifetime     = 366 * 24 * time.Hour
	// expiryWarningPeriod is how long before its expiry an exception raises an alert.
	expiryWarningPeriod = 7 * 24 * time.Hour
)

func computeExpiry(now time.Time, lifetime time.Duration) (time.Time, error) {
	if lifetime < 0 || lifetime > maxExceptionLifetime {
		return now, registry.NewInvalidInputError("an exception lasts a year at most; it can be renewed")
	}
	return now.Add(cmp.Or(lifetime, defaultExceptionLifetime)), nil
}

// isRuleActive reports whether rule is neither expired nor obsolete at now.
func isRuleActive(rule *api.Rule, now time.Time) bool {
	return !rule.IsExpired(now) && (rule.ObsoleteAt.IsZero() || now.Before(rule.ObsoleteAt))
}

// IsExpiring reports whether rule expires within expiryWarningPeriod, and before it becomes obsolete.
func (s *Service) IsExpiring(rule *api.Rule) bool {
	now := s.Now()
	return isRuleActive(rule, now) && rule.IsExpired(now.Add(expiryWarningPeriod)) && (rule.ObsoleteAt.IsZero() || rule.ObsoleteAt.After(rule.Expires))
}

// RenewException replaces the exception in.ID, which may have expired, with a copy that expires in.Lifetime from now.
func (s *Service) RenewException(ctx context.Context, caller *registry.Caller, in api.Renewal) (rule *api.Rule, err error) {
	err = s.commitRuleChange(ctx, caller, "", in.Reason, func(b *changeBuilder) (err error) {
		i := slices.IndexFunc(b.state.Rules, func(rule *api.Rule) bool { return strings.EqualFold(rule.ID, in.ID) })
		if i < 0 {
			return newRuleNotFoundError(in.ID)
		}
		renewed := *b.state.Rules[i]
		if renewed.Action != policy.Allow {
			return registry.NewError(registry.ErrConflict, "rule %s is a %s, which does not expire", in.ID, renewed.Action)
		}
		if renewed.Expires, err = computeExpiry(b.lifetimeStart, in.Lifetime); err != nil {
			return err
		}
		// Created is kept, because it bounds the findings that the original author could have reviewed.
		b.Cancels = []string{renewed.ID}
		rule, err = s.setException(b, &renewed, "renew", nil)
		return err
	})
	return rule, err
}
