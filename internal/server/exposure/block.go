package exposure

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"offing/internal/api"
	"offing/internal/server/alert"
	"offing/internal/server/audit"
	"offing/registry/policy"
)

// maxBlockAlerts limits the versions for which one block raises an alert each, because a pattern can match thousands.
const maxBlockAlerts = 20

// checkBlock raises an alert for each version that rule blocks, and that was downloaded in a ring to which it applies.
func (m *Monitor) checkBlock(ctx context.Context, rule *api.Rule) error {
	selection, err := audit.NewTargetSelection(m.protocols, rule.Targets...)
	if err != nil {
		return nil // A replica with other ecosystems has created the rule, and checks it.
	}
	rings, versionCount := m.GetRings(), 0
	err = m.forEachVersion(ctx, selection.GetVersionPredicate, func(fetches []api.Fetch, gaps []api.Gap) error {
		exposed := slices.DeleteFunc(slices.Clone(fetches), func(f api.Fetch) bool { return !rule.AppliesTo(cmp.Or(rings[f.Ring], rings[policy.DefaultRing])) })
		if len(exposed) > 0 {
			if versionCount++; versionCount <= maxBlockAlerts {
				m.RaiseAlert(buildAlert(exposed, gaps, "blocked/"+rule.ID, fmt.Sprintf("is blocked by %s (%s)", rule.Author, rule.Reason), nil))
			}
		}
		return nil
	})
	if versionCount > maxBlockAlerts {
		m.RaiseAlert(alert.Alert{Key: "exposure//blocked/" + rule.ID, Kind: "exposure", ID: rule.ID, Text: fmt.Sprintf(
			"The block %s covers %d more versions that were downloaded. For who and when, pass its targets to offing exposure: %s",
			rule.ID, versionCount-maxBlockAlerts, rule.FormatSubjects())})
	}
	return err
}
