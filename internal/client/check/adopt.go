package check

import (
	"cmp"
	"context"
	"fmt"

	"offing/internal/api"
	"offing/registry"
	"offing/registry/policy"
)

// adoptVersions requests one exception for the versions in results. The mirror selects those that need it, because
// another ring may deny a version that the caller's ring allows.
func (r *Report) adoptVersions(ctx context.Context, client *api.Client, adoption api.Adoption, results []registry.CheckResult) error {
	for _, result := range results {
		if result.Verdict != "" && result.Verdict.Compare(policy.Vulnerable) >= 0 {
			adoption.Packages = append(adoption.Packages, result.String())
		}
	}
	adoption.Reason = cmp.Or(adoption.Reason, "already in use when it was checked")
	adopted, err := client.AdoptVersions(ctx, adoption)
	if err != nil {
		return err
	}
	if rule := adopted.Rule; rule != nil && rule.IsPending() {
		r.Changes = append(r.Changes, fmt.Sprintf("Requested the adoption of %s. Another approver can run: offing approve %s", rule.FormatSubjects(), rule.RequestID))
	} else if rule != nil {
		r.Changes = append(r.Changes, fmt.Sprintf("Adopted %s until %s. To undo: offing revoke %s",
			formatEntryCount(len(rule.Grants)), policy.FormatTime(rule.Expires), rule.ID))
	} else if len(adopted.Skipped) == 0 {
		r.Changes = append(r.Changes, "There is no vulnerable or held version to adopt.")
	}
	for _, reason := range adopted.Skipped {
		r.Changes = append(r.Changes, "Not adopted: "+reason)
	}
	return nil
}
