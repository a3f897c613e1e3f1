package dashboard

import (
	"fmt"
	"strconv"
	"strings"

	"offing/internal/api"
	"offing/internal/lib/sanitize"
)

// maxListedDenials limits the denials at the top of a run's page.
const maxListedDenials = 20

type runPage struct {
	pagedRows[api.Entry]
	*api.Timeline
	Denials []api.Entry
}

func (d *Dashboard) loadRun(r *pageRequest) (any, error) {
	timeline, err := d.Runs.GetTimeline(r.Context(), r.Caller, r.GetParam("name"))
	if err != nil {
		return nil, err
	}
	result := runPage{pagedRows: paginateRows(r, timeline.Entries), Timeline: timeline}
	for _, entry := range timeline.Entries {
		if entry.IsDenial() && len(result.Denials) < maxListedDenials {
			result.Denials = append(result.Denials, entry)
		}
	}
	return result, nil
}

// BuildEntryLink returns the link to the entry of the current run whose Index is index.
func (r *pageRequest) BuildEntryLink(index int) string {
	return fmt.Sprintf("%s#entry-%d", r.BuildLink("page", strconv.Itoa((index-1)/pageSize+1)), index)
}

// sanitizeLines is sanitize.ReplaceUnprintable for text that keeps its line breaks.
func sanitizeLines(text string) string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		lines[i] = sanitize.ReplaceUnprintable(line)
	}
	return strings.Join(lines, "\n")
}
