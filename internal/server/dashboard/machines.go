package dashboard

import (
	"cmp"
	"slices"

	"offing/internal/api"
	"offing/registry"
)

// machineWindow is how long a machine is listed after its last report.
const machineWindow = 30 * day

// machineRow is the last report of `offing doctor` on one machine.
type machineRow struct {
	api.Event
	// Cached has an event for each refused version in a cache.
	Cached []api.Event
}

type machinesPage struct {
	pagedRows[*machineRow]
	BypassedCount, CachedCount int
	IsTruncated                bool
}

func (d *Dashboard) loadMachines(r *pageRequest) (any, error) {
	filter := api.EventFilter{Kinds: []api.EventKind{api.EventDoctor}, Since: r.Now.Add(-machineWindow), Limit: maxGroupedEvents}
	events, isTruncated, err := searchNewestFirst(d.AuditLog.ViewFor(r.Caller), r, filter)
	// A client chooses its machine's name, so the key has the identity too. Otherwise one caller could hide another's report.
	getKey := func(e *api.Event) [2]string { return [2]string{registry.GetRootTokenName(e.Identity), e.Subject} }
	var rows []*machineRow
	rowByKey := map[[2]string]*machineRow{}
	for _, e := range events {
		if e.Action == api.DoctorSummary && rowByKey[getKey(&e)] == nil {
			rows = append(rows, &machineRow{Event: e})
			rowByKey[getKey(&e)] = rows[len(rows)-1]
		}
	}
	for _, e := range slices.Backward(events) {
		if row := rowByKey[getKey(&e)]; e.Action == api.DoctorCached && row != nil && row.ID == e.ID {
			row.Cached = append(row.Cached, e)
		}
	}
	result := machinesPage{IsTruncated: isTruncated}
	rows = slices.DeleteFunc(rows, func(row *machineRow) bool {
		return !r.matchesSearch(row.Subject, row.Identity, row.Verdict) && !slices.ContainsFunc(row.Cached, func(e api.Event) bool { return r.matchesSearch(e.FormatSpec()) })
	})
	for _, row := range rows {
		if result.CachedCount += min(len(row.Cached), 1); row.Verdict == api.DoctorBypassed {
			result.BypassedCount++
		}
	}
	slices.SortStableFunc(rows, func(a, b *machineRow) int {
		return cmp.Or(len(b.Cached)-len(a.Cached), cmp.Compare(a.Verdict, b.Verdict))
	})
	result.pagedRows = paginateRows(r, rows)
	return result, err
}
