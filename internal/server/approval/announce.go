package approval

import (
	"context"
	"fmt"
	"slices"
	"time"

	"offing/internal/api"
	"offing/internal/lib/clock"
	"offing/internal/server/alert"
	"offing/internal/server/rules"
	"offing/registry/policy"
)

// announcementWindow is the age up to which a change is announced after a start. The replica that stored it may have
// exited before it did so.
const announcementWindow = 24 * time.Hour

// Run announces each change of a rule, and each exception and token that is about to expire, until ctx is done. Every
// replica does so, and the alerts' keys suppress the duplicates.
func (s *Service) Run(ctx context.Context) {
	isAnnounced, startedAt := map[string]bool{}, s.Now()
	isNew := func(key string) bool {
		defer func() { isAnnounced[key] = true }()
		return !isAnnounced[key]
	}
	for clock.SleepFor(ctx, rules.PollInterval/3) {
		state := s.ChangeLog.GetState()
		for _, change := range state.ListChangesSince(startedAt.Add(-announcementWindow)) {
			if isNew("change-" + change.ID) {
				s.announceChange(state, change)
			}
		}
		for _, rule := range state.Rules {
			if s.IsExpiring(rule) && isNew("expiring-"+rule.ID) {
				s.RaiseAlert(alert.Alert{Key: "expiring-" + rule.ID, Kind: "expiring", ID: rule.ID, Text: fmt.Sprintf(
					"The exception for %s, by %s, expires at %s. To keep it: offing renew %s",
					rule.FormatSubjects(), rule.Author, policy.FormatTime(rule.Expires), rule.ID)})
			}
		}
		for _, token := range listExpiringTokens(state, s.Now()) {
			if isNew("expiring-" + token.ID) {
				s.RaiseAlert(alert.Alert{Key: "expiring-" + token.ID, Kind: "expiring", ID: token.ID, Identities: []string{token.Name}, Text: fmt.Sprintf(
					"The token %s expires at %s. To replace it: offing token rotate %[1]s", token.Name, policy.FormatTime(token.Expires))})
			}
		}
	}
}

// announceChange posts the rule that change creates, or else the rules that it revokes, to the webhook.
func (s *Service) announceChange(state *rules.State, change *rules.Change) {
	postNotice := func(verb string, rule *api.Rule, reason, nextStep string) {
		text := fmt.Sprintf("%s %s the rule %s: %s %s, for %s", change.Author, verb, rule.ID, rule.Action, rule.FormatSubjects(), rule.FormatRings())
		if !rule.Expires.IsZero() && nextStep != "" {
			text += ", until " + policy.FormatTime(rule.Expires)
		}
		if reason != "" {
			text += fmt.Sprintf(" (%s)", reason)
		}
		s.RaiseAlert(alert.Alert{Key: "rule/" + rule.ID + "/" + verb, Kind: alert.KindRule, ID: rule.ID, Identities: []string{change.Author}, Text: text + "." + nextStep})
	}
	if rule := (*api.Rule)(change.Rule); rule != nil {
		if postNotice("created", rule, rule.Reason, " To revoke it: offing revoke "+rule.ID); rule.Action == policy.Block {
			s.OnBlock(rule)
		}
		return
	}
	for _, earlier := range state.ListChangesSince(time.Time{}) {
		if rule := (*api.Rule)(earlier.Rule); rule != nil && (slices.Contains(change.Cancels, rule.ID) || change.Denies != "" && change.Denies == rule.RequestID) {
			postNotice("revoked", rule, change.Reason, "")
		}
	}
}
