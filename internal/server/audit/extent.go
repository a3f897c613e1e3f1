package audit

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"offing/internal/api"
	"offing/storage"
)

// An extent is an empty object that names the range of events that a writer has stored in one retention interval. It is
// represented as a segment without content, and its key has the same fields. Without it, nothing would show that the
// writer's oldest or newest segments are missing.
const extentPrefix = statePrefix + "extent-"

// maxSegmentOverlap is the time by which the ranges of consecutive segments can overlap, because an event gets its time
// before it is queued, and a segment's range ends when it has been encoded.
const maxSegmentOverlap = time.Second

func formatExtentKey(extent segment) string {
	return extentPrefix + strings.TrimSuffix(strings.TrimPrefix(extent.getKey(), keyPrefix), keySuffix)
}

func parseExtent(o storage.Object) (segment, bool) {
	fields, isExtent := strings.CutPrefix(o.Key, extentPrefix)
	extent, ok := parseSegment(storage.Object{Key: keyPrefix + fields + keySuffix, Modified: o.Modified})
	return extent, isExtent && ok
}

// extentID identifies an extent by its writer and the start of its retention interval, in Unix microseconds.
type extentID struct {
	writer        string
	intervalStart int64
}

// trackedExtent is an extent of this process, with the key under which it was last stored.
type trackedExtent struct {
	segment
	storedKey string
}

// addToExtentLocked records that the events of s are in the store. The caller must hold l.sealMu.
func (l *Log) addToExtentLocked(s *segment) {
	id := extentID{s.writer, s.span.To - s.span.To%l.getRetentionInterval()}
	extent, exists := l.extents[id]
	if !exists {
		extent.segment = segment{writer: s.writer, first: s.first}
	}
	extent.first, extent.end = min(extent.first, s.first), max(extent.end, s.end)
	extent.span.extendRange(timeRange{max(s.span.From, id.intervalStart), s.span.To})
	l.extents[id] = extent
}

// listUnstoredExtents returns the extents that have grown since they were last stored.
func (l *Log) listUnstoredExtents() map[extentID]trackedExtent {
	l.sealMu.Lock()
	extents := maps.Clone(l.extents)
	l.sealMu.Unlock()
	maps.DeleteFunc(extents, func(_ extentID, e trackedExtent) bool { return e.storedKey == formatExtentKey(e.segment) })
	return extents
}

// storeExtents replaces each stored extent that has grown. It must not be called concurrently.
func (l *Log) storeExtents(ctx context.Context) error {
	for id, extent := range l.listUnstoredExtents() {
		key := formatExtentKey(extent.segment)
		err := storage.WriteAll(ctx, l.opts.Store, key, nil)
		if err == nil && extent.storedKey != "" {
			err = l.opts.Store.Delete(ctx, extent.storedKey)
		}
		if err != nil {
			return err
		}
		l.sealMu.Lock()
		l.extents[id] = trackedExtent{l.extents[id].segment, key}
		l.sealMu.Unlock()
	}
	return nil
}

// findMissingSegments returns a gap for each range of sequence numbers that is in none of active, a result of
// selectCoveringSegments, but is in one of extents or between two segments of a writer. It ignores a range that retention
// can explain, and one whose only evidence was modified after storedBefore, unless that is zero.
func (l *Log) findMissingSegments(active, extents []segment, storedBefore time.Time) (gaps []api.Gap) {
	// Each bound of an extent acts as a segment without events.
	segments, hasExtent := slices.Clone(active), map[string]bool{}
	for _, e := range extents {
		hasExtent[e.writer] = true
		segments = append(segments,
			segment{writer: e.writer, first: e.first, end: e.first, span: timeRange{e.span.From, e.span.From}, modified: e.modified},
			segment{writer: e.writer, first: e.end, end: e.end, span: timeRange{e.span.To, e.span.To}, modified: e.modified})
	}
	slices.SortFunc(segments, func(a, b segment) int {
		return cmp.Or(cmp.Compare(a.writer, b.writer), cmp.Compare(a.first, b.first), cmp.Compare(b.end, a.end))
	})
	var previous segment
	for _, next := range segments {
		if previous.writer == next.writer && previous.end >= next.end {
			continue
		}
		g := newGap(api.GapMissing, previous.span.To, next.span.From)
		g.From, g.To = g.From.Add(-maxSegmentOverlap), g.To.Add(maxSegmentOverlap)
		// A writer's segments expire in order, so the missing ones cannot expire before previous does. That does not hold
		// after a clock step, or for the client-reported events of a release that wrote no extents.
		expiryBound := previous.span.To
		if previous.span.To > next.span.To || !hasExtent[next.writer] {
			expiryBound = g.From.Add(-maxReportedEventAge).UnixMicro()
		}
		isSettled := storedBefore.IsZero() || !next.modified.After(storedBefore)
		if previous.writer == next.writer && previous.end < next.first && isSettled && expiryBound > l.getRetentionCutoff() {
			gaps = append(gaps, g)
		}
		previous = next
	}
	return gaps
}
