package audit

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"time"

	"offing/storage"
)

const (
	compactionInterval, idleCompactionInterval = 10 * time.Second, 15 * time.Minute
	// mergeGracePeriod is how long the inputs of a merge are kept, because a concurrent listing may have missed the
	// merged segment's key.
	mergeGracePeriod = 20 * time.Second
	// A writer that has stored nothing for writerIdleTimeout may have exited, so other replicas merge its segments.
	writerIdleTimeout = 10 * time.Minute

	// The limits of a merged segment.
	maxSegmentEvents = 1 << 17
	maxSegmentBytes  = 16 << 20
	maxMergeInputs   = 256
)

// CompactSegments verifies segments, deletes those that are expired or already merged, and merges small ones. It may
// run concurrently with readers and with other replicas.
func (l *Log) CompactSegments(ctx context.Context) error { return l.compactSegmentsAt(ctx, time.Now()) }

// compactSegmentsAt implements CompactSegments. now is compared with object modification times, so it is the real time
// and not Options.Now.
func (l *Log) compactSegmentsAt(ctx context.Context, now time.Time) error {
	listedAt := time.Now()
	listed, err := l.listSegments(ctx)
	if err != nil {
		return err
	}
	if err := l.verifySegments(ctx, listed); err != nil {
		return err
	}
	active, merged := selectCoveringSegments(listed)
	cutoff := l.getRetentionCutoff()
	byWriter := map[string][]segment{}
	var obsolete []segment
	for _, s := range active {
		if s.span.To < cutoff {
			obsolete = append(obsolete, s)
		} else if _, isDamaged := l.verifier.getCondition(&s); !isDamaged {
			byWriter[s.writer] = append(byWriter[s.writer], s)
		}
	}
	for _, part := range merged {
		if part.span.To < cutoff || l.isSupersededBy(part, byWriter[part.writer], now) {
			obsolete = append(obsolete, part)
		}
	}
	errs := []error{l.maintainState(ctx, active, listedAt)}
	for writer, segments := range byWriter {
		isWriterIdle := now.Sub(segments[len(segments)-1].modified) > writerIdleTimeout
		if writer != l.writerID && !isWriterIdle {
			continue
		}
		for _, group := range l.planMerges(segments, isWriterIdle) {
			// A missing input was merged and deleted by another replica, and a corrupt one has been recorded.
			if err := l.mergeSegments(ctx, group); !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, errCorrupt) {
				errs = append(errs, err)
			}
		}
	}
	for _, s := range obsolete {
		if err := l.opts.Store.Delete(ctx, s.getKey()); err != nil {
			return err
		}
	}
	return errors.Join(errs...)
}

// getRetentionCutoff returns the time, in Unix microseconds, before which events may be deleted.
func (l *Log) getRetentionCutoff() int64 {
	if l.opts.Retention == 0 || l.opts.RetentionClock == nil {
		return 0
	}
	return l.opts.RetentionClock.GetEarliestNow().Add(-l.opts.Retention).UnixMicro()
}

// getRetentionInterval returns the length, in microseconds, of the intervals that neither a merged segment nor an extent
// spans, so that retention can delete them whole.
func (l *Log) getRetentionInterval() int64 {
	return min(cmp.Or(l.opts.Retention, 24*time.Hour), 24*time.Hour).Microseconds()
}

// isSupersededBy reports whether part is contained in a segment of active that is intact and older than
// mergeGracePeriod.
func (l *Log) isSupersededBy(part segment, active []segment, now time.Time) bool {
	for _, container := range active {
		if container.first <= part.first && part.end <= container.end {
			isIntact, _ := l.verifier.getCondition(&container)
			return isIntact && now.Sub(container.modified) > mergeGracePeriod
		}
	}
	return false
}

// planMerges returns the groups of consecutive segments of one writer that should be merged.
func (l *Log) planMerges(segments []segment, isWriterIdle bool) (groups [][]segment) {
	maxSpan := l.getRetentionInterval()
	for len(segments) > 0 {
		n, eventCount, size := 1, segments[0].countEvents(), segments[0].size
		for ; n < min(len(segments), maxMergeInputs); n++ {
			s := &segments[n]
			if s.first+s.skip != segments[n-1].end || s.span.To/maxSpan != segments[0].span.To/maxSpan || eventCount+s.countEvents() > maxSegmentEvents || size+s.size > maxSegmentBytes {
				break
			}
			eventCount, size = eventCount+s.countEvents(), size+s.size
		}
		group, minGroupSize := segments[:n], 2
		if segments = segments[n:]; len(segments) == 0 && !isWriterIdle {
			// The writer is still appending. Rewrite a segment only if the merge at least doubles its size.
			for minGroupSize = 4; len(group) > 0 && 2*group[0].countEvents() > eventCount; group = group[1:] {
				eventCount -= group[0].countEvents()
			}
		}
		if len(group) >= minGroupSize {
			groups = append(groups, group)
		}
	}
	return groups
}

func (l *Log) mergeSegments(ctx context.Context, group []segment) error {
	b := newSegmentBuilder()
	group[0].skip = 0 // Read all of the first segment, so that the result supersedes it.
	for i := range group {
		if err := l.readSegment(ctx, &group[i], b.addSegment); err != nil {
			return err
		}
	}
	s := b.finishSegment(group[0].writer, group[0].first)
	for i := range group {
		s.span.extendRange(group[i].span) // A key's range can exceed that of the events; see sealPending.
	}
	return storage.WriteAll(ctx, l.opts.Store, s.getKey(), s.data)
}
