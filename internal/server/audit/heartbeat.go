package audit

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"

	"offing/internal/api"
	"offing/storage"
)

// A running writer repeatedly rewrites its heartbeat object with the time before which all its events are in the
// store, and deletes the object when it stops. A stale heartbeat tells other replicas that events may be missing, even
// if the writer's disk is lost.
const (
	heartbeatPrefix   = statePrefix + "writer-"
	heartbeatInterval = 2 * time.Second
	// A heartbeat is reported as a gap after staleAge, and as a failure after failureAge. After abandonedAge it is
	// replaced by a gap of that length.
	staleAge     = 3 * heartbeatInterval
	failureAge   = time.Minute
	abandonedAge = 24 * time.Hour
	// After idleDelay without an event or a change in S3, the heartbeat slows down and ends with idleSuffix. idleDelay
	// exceeds the time in which compaction merges and deletes the last segments.
	idleDelay             = 45 * time.Second
	idleHeartbeatInterval = time.Minute
	idleStaleAge          = idleHeartbeatInterval + staleAge
	idleSuffix            = " idle"
)

// heartbeatTimes holds monotonic times, which are zero before the first heartbeat.
type heartbeatTimes struct {
	// last is the last write, and checkedAt the last time at which none was overdue.
	last, checkedAt time.Time
	isIdle          bool
	// connectedAt is the start of the current uninterrupted series of heartbeats.
	connectedAt time.Time
}

func (l *Log) isIdle() bool {
	l.sealMu.Lock()
	defer l.sealMu.Unlock()
	return min(time.Since(l.sealedAt), time.Since(l.opts.GetActivity().ChangedAt)) > idleDelay
}

// writeHeartbeat confirms the events up to the last Flush, unless it did so within the current interval.
func (l *Log) writeHeartbeat(ctx context.Context) error {
	isIdle, interval, suffix := l.isIdle(), heartbeatInterval, ""
	l.sealMu.Lock()
	times, storedThrough := l.heartbeat, l.storedThrough
	l.sealMu.Unlock()
	if isIdle {
		suffix = idleSuffix
	}
	if isIdle && times.isIdle {
		interval = idleHeartbeatInterval
	}
	if time.Since(times.last) >= interval {
		if err := l.storeExtents(ctx); err != nil {
			return err
		}
		content := l.limitToLocalGaps(storedThrough).UTC().Format(time.RFC3339Nano) + suffix + "\n"
		if err := storage.WriteAll(ctx, l.opts.Store, heartbeatPrefix+l.writerID, []byte(content)); err != nil {
			return err
		}
		if time.Since(times.checkedAt) > heartbeatInterval || times.isIdle && l.opts.GetActivity().DisruptedAt.After(times.last) {
			times.connectedAt = time.Now()
		}
		times.last, times.isIdle = time.Now(), isIdle
	}
	times.checkedAt = time.Now()
	l.sealMu.Lock()
	defer l.sealMu.Unlock()
	l.heartbeat = times
	return nil
}

// staleWriter is another writer whose heartbeat is overdue.
type staleWriter struct {
	key string
	gap api.Gap
	age time.Duration
}

// storedState is the content of statePrefix.
type storedState struct {
	gaps         []api.Gap
	extents      []segment
	staleWriters []staleWriter
	// now is the time on the store's clock.
	now time.Time
	// connectedFor is how long this writer's own heartbeats have succeeded.
	connectedFor time.Duration
}

func (l *Log) readState(ctx context.Context) (state storedState, err error) {
	l.sealMu.Lock()
	times, ignoredWriters := l.heartbeat, append(slices.Clone(l.recoveredWriters), l.writerID)
	l.sealMu.Unlock()
	objects, err := l.opts.Store.List(ctx, statePrefix)
	if err != nil {
		return state, fmt.Errorf("list the audit log: %w", err)
	}
	state.now = time.Now()
	if i := slices.IndexFunc(objects, func(o storage.Object) bool { return o.Key == heartbeatPrefix+l.writerID }); i >= 0 && time.Since(times.checkedAt) < staleAge {
		state.now, state.connectedFor = objects[i].Modified.Add(time.Since(times.last)), time.Since(times.connectedAt)
	}
	for _, o := range objects {
		if g, ok := parseGapKey(o.Key); ok {
			state.gaps = append(state.gaps, g)
		} else if extent, ok := parseExtent(o); ok {
			state.extents = append(state.extents, extent)
		}
		// A heartbeat from before this writer connected is stale too, because its writer may have exited in the outage.
		writer, isHeartbeat := strings.CutPrefix(o.Key, heartbeatPrefix)
		age := state.now.Sub(o.Modified)
		if !isHeartbeat || slices.Contains(ignoredWriters, writer) || age.Abs() < min(staleAge, state.connectedFor) {
			continue
		}
		data, err := storage.ReadAll(ctx, l.opts.Store, o.Key)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return state, fmt.Errorf("read the audit log: %w", err)
		}
		text, isIdle := strings.CutSuffix(strings.TrimSpace(string(data)), idleSuffix)
		if isIdle && age.Abs() < min(idleStaleAge, state.connectedFor) {
			continue
		}
		from, err := time.Parse(time.RFC3339Nano, text)
		if err != nil {
			from = o.Modified
		}
		gap := api.Gap{From: from.UTC(), Cause: api.GapUnconfirmed, Reason: reasonByCause[api.GapUnconfirmed]}
		state.staleWriters = append(state.staleWriters, staleWriter{o.Key, gap, age})
	}
	return state, nil
}

// maintainState deletes expired gaps and extents, reports stale writers, and stores a gap for each abandoned writer and
// for each segment that is missing from active, whose listing started at listedAt.
func (l *Log) maintainState(ctx context.Context, active []segment, listedAt time.Time) error {
	state, err := l.readState(ctx)
	if err != nil {
		return err
	}
	var errs []error
	for _, g := range state.gaps {
		if g.To.UnixMicro() < l.getRetentionCutoff() {
			errs = append(errs, l.opts.Store.Delete(ctx, formatGapKey(g)))
		}
	}
	for _, extent := range state.extents {
		if extent.span.To < l.getRetentionCutoff() {
			errs = append(errs, l.opts.Store.Delete(ctx, formatExtentKey(extent)))
		}
	}
	// A listing can miss a segment that is being written or merged, so only an old break counts.
	for _, g := range l.findMissingSegments(active, state.extents, state.now.Add(-failureAge-time.Since(listedAt))) {
		if !slices.Contains(state.gaps, g) && !slices.Contains(l.listLocalGaps(), g) {
			l.sealMu.Lock()
			l.addGapLocked(g, g.FormatWarning())
			l.sealMu.Unlock()
		}
	}
	for _, w := range state.staleWriters {
		switch {
		case min(w.age, state.connectedFor) < failureAge:
		case w.age < abandonedAge:
			l.opts.Failures.Report(failureUnconfirmed, w.key, w.gap.FormatWarning()+" Restart that replica with the same state_dir, or restore its access to the store.")
		default:
			g := newGap(api.GapCrash, w.gap.From.UnixMicro(), w.gap.From.Add(abandonedAge).UnixMicro())
			if err = storage.WriteAll(ctx, l.opts.Store, formatGapKey(g), nil); err == nil {
				err = l.opts.Store.Delete(ctx, w.key)
			}
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
