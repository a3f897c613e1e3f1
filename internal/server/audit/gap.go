package audit

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"offing/internal/api"
)

const (
	// statePrefix contains the objects that describe the completeness of the log:
	//
	//	audit-state/gap-FROM-TO-CAUSE   empty; events in [FROM, TO], in Unix microseconds, may have been lost
	//	audit-state/writer-WRITER       a running writer's heartbeat
	//	audit-state/extent-WRITER-...   empty; the range of the writer's events that has been stored
	statePrefix = "audit-state/"
	gapPrefix   = statePrefix + "gap-"

	// maxListedGaps limits the gaps in one result.
	maxListedGaps = 100
)

// The kinds of failure that a Log records.
const (
	failureDamaged     = "audit_damaged"
	failureGap         = "audit_gap"
	failureQuota       = "audit_quota"
	failureSpool       = "audit_spool"
	failureUnconfirmed = "audit_unconfirmed"
	failureRevoked     = "revoked_token_used"
)

var reasonByCause = map[api.GapCause]string{
	api.GapMissing:     "a segment is missing from the store",
	api.GapDropped:     "events were dropped, because the store was unavailable and the backlog was full",
	api.GapCrash:       "a replica exited without saving its last events",
	api.GapUnconfirmed: "a replica has not confirmed that its events are in the store; it has crashed, or cannot reach the store",
	api.GapMultiple:    "there are several gaps; query a narrower time range to list them",
}

// allTime is the range of a query that has no time limits.
var allTime = timeRange{0, math.MaxInt64}

// newGap returns the gap between two times in Unix microseconds, which may be in either order.
func newGap(cause api.GapCause, a, b int64) api.Gap {
	from, to := timeRange{max(min(a, b), 0), max(a, b, 0)}.getBounds()
	return api.Gap{From: from, To: to, Cause: cause, Reason: cmp.Or(reasonByCause[cause], string(cause))}
}

func formatGapKey(g api.Gap) string {
	return fmt.Sprintf("%s%d-%d-%s", gapPrefix, g.From.UnixMicro(), g.To.UnixMicro(), g.Cause)
}

func parseGapKey(key string) (api.Gap, bool) {
	fields := strings.SplitN(strings.TrimPrefix(key, gapPrefix), "-", 3)
	if len(fields) != 3 {
		return api.Gap{}, false
	}
	from, _ := strconv.ParseInt(fields[0], 10, 64) // An invalid number fails the key comparison below.
	to, _ := strconv.ParseInt(fields[1], 10, 64)
	g := newGap(api.GapCause(fields[2]), from, to)
	return g, formatGapKey(g) == key && !toEncodableTime(g.To).IsZero()
}

// selectGaps returns the distinct gaps that overlap span, oldest first. It combines the oldest ones if there are more
// than maxListedGaps.
func selectGaps(gaps []api.Gap, span timeRange) []api.Gap {
	gaps = slices.DeleteFunc(gaps, func(g api.Gap) bool {
		return g.From.UnixMicro() > span.To || !g.To.IsZero() && g.To.UnixMicro() < span.From
	})
	slices.SortFunc(gaps, func(a, b api.Gap) int {
		return cmp.Or(a.From.Compare(b.From), a.To.Compare(b.To), cmp.Compare(a.Reason, b.Reason))
	})
	if gaps = slices.Compact(gaps); len(gaps) <= maxListedGaps {
		return gaps
	}
	oldest := gaps[:len(gaps)-maxListedGaps+1]
	combined := api.Gap{From: oldest[0].From, Cause: api.GapMultiple, Reason: reasonByCause[api.GapMultiple]}
	if !slices.ContainsFunc(oldest, func(g api.Gap) bool { return g.To.IsZero() }) {
		combined.To = slices.MaxFunc(oldest, func(a, b api.Gap) int { return a.To.Compare(b.To) }).To
	}
	return slices.Replace(gaps, 0, len(oldest), combined)
}

// addGapLocked queues g and its gap event for the store, and raises an alert. The caller must hold l.sealMu.
func (l *Log) addGapLocked(g api.Gap, reason string) {
	l.unstoredGaps = append(l.unstoredGaps, g)
	l.mu.Lock()
	l.pending = append(l.pending, pendingEvent{time: g.To, event: &api.Event{Kind: api.EventGap, Action: string(g.Cause), Reason: reason}})
	l.mu.Unlock()
	l.opts.Failures.Report(failureGap, string(g.Cause), g.FormatWarning()+" Queries report the interval. In an incident, check the clients' own logs for it.")
}

// listLocalGaps returns the gaps that are known only to this process.
func (l *Log) listLocalGaps() []api.Gap {
	l.sealMu.Lock()
	defer l.sealMu.Unlock()
	gaps := slices.Clone(l.unstoredGaps)
	if l.dropped.eventCount > 0 {
		gaps = append(gaps, newGap(api.GapDropped, l.dropped.span.From, l.dropped.span.To))
	}
	return gaps
}

// limitToLocalGaps returns the earliest of t and the starts of the local gaps. A checkpoint must not pass a gap that a
// crash would erase.
func (l *Log) limitToLocalGaps(t time.Time) time.Time {
	for _, g := range l.listLocalGaps() {
		if g.From.Before(t) {
			t = g.From
		}
	}
	return t
}
