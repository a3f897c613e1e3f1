package audit

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"offing/internal/api"
	"offing/internal/lib/flight"
)

const (
	readConcurrency = 8
	// maxConcurrentQueries applies separately to the callers with and without the audit right.
	maxConcurrentQueries = 4
)

// segmentQuery is one attempt to read the log. It skips damaged segments, and records each as a gap.
type segmentQuery struct {
	log *Log
	// segments covers all events, including this replica's unstored ones.
	segments []segment

	mu   sync.Mutex
	gaps []api.Gap
}

// runQuery calls read, and returns the gaps of the whole log and of the damaged segments that it read, for selectGaps.
// If a concurrent merge deletes a segment, read is called again, so it must reset its state on each call.
func (v View) runQuery(ctx context.Context, read func(*segmentQuery) error) (gaps []api.Gap, err error) {
	l := v.log
	if v.viewer != nil {
		slots := l.ownQuerySlots
		if v.canViewOthers() {
			slots = l.auditorQuerySlots
		}
		if err := slots.Acquire(ctx, 1); err != nil {
			return nil, err
		}
		defer slots.Release(1)
	}
	for range 4 {
		// Each snapshot precedes the listing that its items move to, so that a concurrent write is in at least one.
		local := l.sealPending()
		q := &segmentQuery{log: l, gaps: l.listLocalGaps()}
		state, stateErr := l.readState(ctx)
		if stateErr != nil {
			return nil, stateErr
		}
		stored, listErr := l.listSegments(ctx)
		if listErr != nil {
			return nil, listErr
		}
		q.segments, _ = selectCoveringSegments(slices.Concat(local, stored))
		q.gaps = slices.Concat(q.gaps, state.gaps, l.findMissingSegments(q.segments, state.extents, time.Time{}))
		for _, w := range state.staleWriters {
			q.gaps = append(q.gaps, w.gap)
		}
		if err = read(q); !errors.Is(err, fs.ErrNotExist) {
			return q.gaps, err
		}
	}
	return nil, err
}

// readSegments calls read for q.segments concurrently, starting them in order. shouldRead is evaluated just before each
// one starts.
func (q *segmentQuery) readSegments(ctx context.Context, shouldRead func(timeRange) bool, read func(*segment, segmentReader) error) error {
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(readConcurrency)
	for i := range q.segments {
		if s := &q.segments[i]; groupCtx.Err() == nil && shouldRead(s.span) {
			group.Go(func() (err error) {
				defer flight.RecoverPanic(&err)
				return q.readSegment(groupCtx, s, func(r segmentReader) error { return read(s, r) })
			})
		}
	}
	return cmp.Or(group.Wait(), ctx.Err())
}

func (q *segmentQuery) readSegment(ctx context.Context, s *segment, read func(segmentReader) error) error {
	err := q.log.readSegment(ctx, s, read)
	if !errors.Is(err, errCorrupt) {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.gaps = append(q.gaps, newDamageGap(s))
	return nil
}
