package dashboard

import (
	"context"
	"slices"
	"time"

	"offing/internal/api"
	"offing/internal/server/httpapi"
	"offing/registry"
	"offing/registry/policy"
)

// maxRuleSubjects limits the packages that are shown for one rule, because a block can list thousands.
const maxRuleSubjects = 8

// planTimeout limits the time that the page spends on the current plans of the open requests.
const planTimeout = 10 * time.Second

type requestsPage struct {
	pagedRows[*requestRow]
	Closed []*api.Request
}

// requestRow is an open request. CurrentPlan is what an approval would allow now, or nil if PlanError has the cause.
type requestRow struct {
	*api.Request
	CurrentPlan *registry.ExceptionPlan
	PlanError   string
	// ApproveCommand is empty if the viewer cannot approve the request.
	ApproveCommand string
}

func (d *Dashboard) loadRequests(r *pageRequest) (any, error) {
	var open []*requestRow
	var closed []*api.Request
	for _, request := range d.Approvals.ListRequests(r.Context(), r.Caller, true) {
		if request.State == api.RequestOpen {
			open = append(open, &requestRow{Request: request})
		} else {
			closed = append(closed, request)
		}
	}
	result := requestsPage{paginateRows(r, open), takeFirst(closed, 4*maxCardRows)}
	ctx, cancel := context.WithTimeout(r.Context(), planTimeout)
	defer cancel()
	for _, row := range result.Rows {
		isApprovable := true
		if row.Plan != nil {
			if preview, err := d.Approvals.PlanRequest(ctx, row.Request, row.Ring); err != nil {
				row.PlanError, isApprovable = httpapi.MapError(err).Summary, false
			} else {
				// An approval of malware fails unless it names the advisory, which no page should make easy.
				row.CurrentPlan = &preview.ExceptionPlan
				isApprovable = !slices.ContainsFunc(preview.Versions, func(v *registry.PlannedVersion) bool { return v.Verdict == policy.Malware })
			}
		}
		if isApprovable && r.CanApprove() && d.Approvals.CanApprove(r.Caller, row.Request) {
			row.ApproveCommand = row.FormatApproveCommand()
		}
	}
	return result, nil
}

type ruleRow struct {
	*api.Rule
	ShownSubjects []string
	OmittedCount  int
	Expiring      bool
}

func (d *Dashboard) loadRules(r *pageRequest) (any, error) {
	var rows []ruleRow
	for _, rule := range d.Approvals.ListRules(r.Context(), r.Caller) {
		subjects := rule.ListSubjects()
		if !r.matchesSearch(rule.ID, string(rule.Action), rule.Author, rule.FormatRings(), rule.Reason) {
			if subjects = slices.DeleteFunc(subjects, func(subject string) bool { return !r.matchesSearch(subject) }); len(subjects) == 0 {
				continue
			}
		}
		shown := takeFirst(subjects, maxRuleSubjects)
		rows = append(rows, ruleRow{rule, shown, len(rule.ListSubjects()) - len(shown), d.Approvals.IsExpiring(rule)})
	}
	return paginateRows(r, rows), nil
}
