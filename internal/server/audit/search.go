package audit

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"offing/internal/api"
	"offing/registry"
)

// The events of one result have at most maxResultBytes in their stored encoding, or maxOwnResultBytes for a caller
// without the audit right.
const (
	maxResultBytes    = 48 << 20
	maxOwnResultBytes = 8 << 20
)

func (v View) getMaxResultBytes() int {
	if v.canViewOthers() {
		return maxResultBytes
	}
	return maxOwnResultBytes
}

type hit struct {
	*api.Event
	writer string
	number int64
	size   int
}

func sortHits(hits []hit) []api.Event {
	slices.SortFunc(hits, compareHits)
	events := make([]api.Event, len(hits))
	for i, h := range hits {
		events[i] = *h.Event
	}
	return events
}

func compareHits(a, b hit) int {
	return cmp.Or(a.Time.Compare(b.Time), cmp.Compare(a.writer, b.writer), cmp.Compare(a.number, b.number))
}

// hitCollector keeps the newest hits, up to limit hits and maxBytes. It is safe for concurrent use.
type hitCollector struct {
	limit, maxBytes int

	mu   sync.Mutex
	hits []hit
	size int
	// newestDiscarded has no Event until a hit has been discarded. Every retained hit is newer.
	newestDiscarded hit
}

func (c *hitCollector) addHits(hits []hit) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, h := range hits {
		if c.newestDiscarded.Event == nil || compareHits(h, c.newestDiscarded) > 0 {
			c.hits, c.size = append(c.hits, h), c.size+h.size
		}
	}
	if len(c.hits) <= c.limit && c.size <= c.maxBytes {
		return
	}
	slices.SortFunc(c.hits, compareHits)
	n := 0
	for ; len(c.hits)-n > c.limit || c.size > c.maxBytes; n++ {
		c.newestDiscarded, c.size = c.hits[n], c.size-c.hits[n].size
	}
	c.hits = slices.Delete(c.hits, 0, n)
}

func (c *hitCollector) acceptsRange(span timeRange) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.newestDiscarded.Event == nil || span.To >= c.newestDiscarded.Time.UnixMicro()
}

// SearchEvents returns the newest events that match f, oldest first, up to f.Limit and the view's size limit.
func (v View) SearchEvents(ctx context.Context, f api.EventFilter) (page api.EventPage, err error) {
	matcher, err := v.newEventMatcher(f)
	if err != nil {
		return page, err
	}
	span := matcher.span
	gaps, err := v.runQuery(ctx, func(q *segmentQuery) error {
		page.Next = api.EventCursor{}
		for _, s := range q.segments {
			page.Next[s.writer] = s.end
		}
		slices.SortFunc(q.segments, func(a, b segment) int { return cmp.Compare(b.span.To, a.span.To) })
		collector := &hitCollector{limit: matcher.Limit, maxBytes: v.getMaxResultBytes()}
		shouldRead := func(span timeRange) bool { return span.overlapsRange(matcher.span) && collector.acceptsRange(span) }
		err := q.readSegments(ctx, shouldRead, func(s *segment, r segmentReader) error {
			frames, err := matcher.readCandidateFrames(r)
			for i, start := len(frames)-1, s.end; err == nil && i >= 0; i-- {
				if start -= frames[i].Lines; shouldRead(frames[i].timeRange) {
					var hits []hit
					err = matcher.scanFrame(&frames[i], func(index int64, size int, e *api.Event) { hits = append(hits, hit{e, s.writer, start + index, size}) })
					collector.addHits(hits)
				}
			}
			return err
		})
		if page.Events, page.More = sortHits(collector.hits), collector.newestDiscarded.Event != nil; page.More {
			span.From = collector.newestDiscarded.Time.UnixMicro()
		}
		return err
	})
	page.Gaps = selectGaps(gaps, span)
	return page, err
}

// FollowEvents returns the events after a cursor that match f, each exactly once. A page ends at the first frame
// boundary after f.Limit events or maxOwnResultBytes, and its Next cursor continues from there.
func (v View) FollowEvents(ctx context.Context, f api.EventFilter, after api.EventCursor) (page api.EventPage, err error) {
	matcher, err := v.newEventMatcher(f)
	if err != nil {
		return page, err
	}
	gaps, err := v.runQuery(ctx, func(q *segmentQuery) error {
		page = api.EventPage{Next: api.EventCursor{}}
		maps.Copy(page.Next, after)
		var hits []hit
		pageSize, deferredWriter := 0, ""
		isPageFull := func() bool { return len(hits) >= matcher.Limit || pageSize >= maxOwnResultBytes }
		for _, s := range q.segments {
			next := page.Next[s.writer]
			// A listing can miss a concurrently written segment and still include its successor, so wait before
			// skipping over a gap. The writer's later segments wait too, because the cursor would pass this one.
			if s.first > next && time.Since(s.modified).Abs() < 5*time.Second {
				deferredWriter = s.writer
			}
			if s.end <= next || s.writer == deferredWriter {
				continue
			}
			if page.More = isPageFull(); page.More {
				break
			}
			reached := s.end
			err := q.readSegment(ctx, &s, func(r segmentReader) error {
				frames, err := matcher.readCandidateFrames(r)
				for i, start := 0, s.first+s.skip; err == nil && i < len(frames); i, start = i+1, start+frames[i].Lines {
					if page.More = isPageFull(); page.More {
						reached = start
						break
					}
					if start+frames[i].Lines > next {
						err = matcher.scanFrame(&frames[i], func(index int64, size int, e *api.Event) {
							if start+index >= next {
								hits, pageSize = append(hits, hit{e, s.writer, start + index, size}), pageSize+size
							}
						})
					}
				}
				return err
			})
			if err != nil {
				return err
			}
			if page.Next[s.writer] = reached; page.More {
				break
			}
		}
		page.Events = sortHits(hits)
		return nil
	})
	page.Gaps = selectGaps(gaps, matcher.span)
	return page, err
}

// ListRecentDenials returns the caller's refusal events within window, followed by its hidden events. Each group is
// deduplicated and sorted newest first.
func (l *Log) ListRecentDenials(ctx context.Context, caller *registry.Caller, window time.Duration) (api.EventPage, error) {
	unprivileged := *caller
	unprivileged.Rights = 0
	view, since := l.ViewFor(&unprivileged), l.opts.Now().Add(-window)
	refused, err := view.SearchEvents(ctx, api.EventFilter{Kinds: []api.EventKind{api.EventRefusal}, Since: since})
	if err != nil {
		return api.EventPage{}, err
	}
	// Hidden events are deduplicated, so an event from before the window may represent a request inside it.
	hidden, err := view.SearchEvents(ctx, api.EventFilter{Kinds: []api.EventKind{api.EventHidden}, Since: since.Add(-hiddenDedupInterval), Limit: 10 * api.DefaultEventLimit})
	if err != nil {
		return api.EventPage{}, err
	}
	page := api.EventPage{More: refused.More || hidden.More, Gaps: selectGaps(slices.Concat(refused.Gaps, hidden.Gaps), allTime)}
	seen := map[string]bool{}
	for _, e := range slices.Backward(slices.Concat(hidden.Events, refused.Events)) {
		key := e.Package
		if e.Kind == api.EventRefusal {
			key = "refused " + e.FormatSpec()
		}
		if !seen[key] {
			page.Events = append(page.Events, e)
		}
		seen[key] = true
	}
	return page, nil
}
