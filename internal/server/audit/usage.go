package audit

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"offing/internal/api"
	"offing/registry"
)

// Usage holds the event counts of a time range, by hour and caller.
type Usage struct {
	// Gaps are the intervals for which the counts may be too low.
	Gaps         []api.Gap
	from, to     time.Time
	hourlyCounts map[hourlyCountsKey]*hourlyCounts
}

// GetUsage counts the events from the start of the hour of since until now. It reads only segment headers, unless the
// view depends on more than the identity: in a ring that is limited to listed packages, or for an anonymous caller
// without the audit right.
func (v View) GetUsage(ctx context.Context, since time.Time) (*Usage, error) {
	usage := &Usage{from: since.UTC().Truncate(time.Hour), to: v.log.opts.Now().UTC()}
	matcher, err := v.newEventMatcher(api.EventFilter{Since: usage.from})
	if err != nil {
		return nil, err
	}
	usage.from = time.UnixMicro(matcher.span.From).UTC()
	needsEventScan := v.isPackageLimited() || !v.canViewOthers() && v.viewer.Name == registry.Anonymous
	gaps, err := v.runQuery(ctx, func(q *segmentQuery) error {
		var mu sync.Mutex
		sum := newSummary()
		usage.hourlyCounts = sum.hourlyCounts
		return q.readSegments(ctx, matcher.span.overlapsRange, func(_ *segment, r segmentReader) error {
			if !needsEventScan {
				o, err := r.readHeader()
				mu.Lock()
				defer mu.Unlock()
				if err == nil {
					sum.addHourlyCounts(slices.DeleteFunc(o.HourlyCounts, func(t *hourlyCounts) bool { return !matcher.mayMatchCounts(t) }))
				}
				return err
			}
			frames, err := matcher.readCandidateFrames(r)
			for i := 0; err == nil && i < len(frames); i++ {
				err = matcher.scanFrame(&frames[i], func(_ int64, _ int, e *api.Event) {
					mu.Lock()
					defer mu.Unlock()
					sum.countEvent(e.Time.UnixMicro(), e, e)
				})
			}
			return err
		})
	})
	usage.Gaps = selectGaps(gaps, matcher.span)
	return usage, err
}

// GetTotal returns the counts of the whole time range.
func (u *Usage) GetTotal() (total Counts) {
	for _, t := range u.hourlyCounts {
		total.addCounts(&t.Counts)
	}
	return total
}

// TimeBucket holds the counts of one interval of a series.
type TimeBucket struct {
	Start time.Time `json:"start"`
	Counts
}

// GetSeries returns the counts in buckets of length step, oldest first and including empty buckets. step is truncated
// to whole hours.
func (u *Usage) GetSeries(step time.Duration) []TimeBucket {
	step = max(step.Truncate(time.Hour), time.Hour)
	start := u.from.Truncate(step)
	series := make([]TimeBucket, max(u.to.Sub(start), 0)/step+1)
	for i := range series {
		series[i].Start = start.Add(time.Duration(i) * step)
	}
	for _, t := range u.hourlyCounts {
		// Clamp the index, because another replica's clock may be ahead.
		i := min(max(int(time.UnixMicro(t.From).Sub(start)/step), 0), len(series)-1)
		series[i].addCounts(&t.Counts)
	}
	return series
}

// Activity holds the counts of one identity, in total or in one session.
type Activity struct {
	Identity string `json:"identity"`
	Ring     string `json:"ring"`
	Session  string `json:"session,omitempty"`
	Counts
	First time.Time `json:"first"`
	Last  time.Time `json:"last"`
}

// ListIdentities returns the activity of each identity, most recently active first.
func (u *Usage) ListIdentities() []Activity {
	return u.groupActivity(func(t *hourlyCounts) (hourlyCountsKey, bool) {
		return hourlyCountsKey{Identity: t.Identity, Ring: t.Ring}, t.Identity != ""
	})
}

// ListSessions returns the activity of each session, most recently active first. A session has one row for each
// identity that used its ID.
func (u *Usage) ListSessions() []Activity {
	return u.groupActivity(func(t *hourlyCounts) (hourlyCountsKey, bool) {
		return hourlyCountsKey{Identity: t.Identity, Ring: t.Ring, Session: t.Session}, t.Session != ""
	})
}

func (u *Usage) groupActivity(keyOf func(*hourlyCounts) (hourlyCountsKey, bool)) []Activity {
	groups := newSummary()
	for _, t := range u.hourlyCounts {
		if key, ok := keyOf(t); ok {
			groups.addHourlyCounts([]*hourlyCounts{{key, t.Counts, t.timeRange}})
		}
	}
	var rows []Activity
	for _, t := range groups.hourlyCounts {
		first, last := t.getBounds()
		rows = append(rows, Activity{t.Identity, t.Ring, t.Session, t.Counts, first, last})
	}
	slices.SortFunc(rows, func(a, b Activity) int {
		return cmp.Or(b.Last.Compare(a.Last), cmp.Compare(a.Identity, b.Identity), cmp.Compare(a.Session, b.Session))
	})
	return rows
}
